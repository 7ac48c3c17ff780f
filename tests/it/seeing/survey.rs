//! The survey of all rows must give the view's answers, with the view's rights.

use pgfleet::Fleet;
use pgfleet::inspect::{Check, Inspector, Query, Row, State};
use tokio_postgres::Client;

use super::observer;
use crate::support::db::TestDb;
use crate::support::fleet::value;

/// Leases that are live, expired, draining or standing by, and rows with any mix of settings, claims,
/// failures and stuck passes. Every time is an hour or a second ago, so a grace of 10 minutes parts them.
const RANDOM_FLEET: &str = r#"
    SET search_path = pgfleet; SET jit = off;
    TRUNCATE lease, lease_load, slot, claim_log, incident; DELETE FROM worker;
    CREATE OR REPLACE FUNCTION pg_temp.pick(VARIADIC options text[]) RETURNS text LANGUAGE sql
        AS 'SELECT options[1 + floor(random() * cardinality(options))]';
    CREATE OR REPLACE FUNCTION pg_temp.lately() RETURNS timestamptz LANGUAGE sql
        AS $$ SELECT now() - pg_temp.pick('1 hour', '1 hour', '1 second')::interval $$;
    SET session_replication_role = replica;
    INSERT INTO lease (name, scope, kinds, pinned, ttl, expires_at, draining, labels, ceilings, version, format, active_since)
    SELECT pg_temp.pick('a', 'b', 'c'), pg_temp.pick('', '', 'eu'), pg_temp.pick('{x}', '{y}', '{x,y}')::text[], '{}', '1 hour',
           CASE WHEN random() < 0.8 THEN now() + '1 hour' ELSE pg_temp.lately() END, random() < 0.15,
           pg_temp.pick('{}', '{"gpu": "1"}')::jsonb, pg_temp.pick('{}', '{"x": 3}', '{"x": 3, "y": 1}')::jsonb, '', 3,
           CASE WHEN random() < 0.8 THEN pg_temp.lately() END
    FROM generate_series(1, floor(random() * 6)::integer);
    INSERT INTO worker (kind, key, scope, target, suspended, requires, weight, switched_at)
    SELECT pg_temp.pick('x', 'x', 'y', 'z'), 'row-' || n, pg_temp.pick('', 'eu', 'eu/a', 'us'), pg_temp.pick('1', '1', '2', '3', '0', NULL)::integer,
           random() < 0.1, pg_temp.pick('{}', '{}', '{"gpu": "1"}')::jsonb, pg_temp.pick('1', '2', '5')::integer, pg_temp.lately()
    FROM generate_series(1, 120) n;
    INSERT INTO slot (worker_id, lease_id, slot, kind, token, claimed_at)
    SELECT w, l, CASE WHEN target IS NULL THEN -l ELSE row_number() OVER (PARTITION BY w ORDER BY l) - (w % 5 > 0)::integer END,
           kind, row_number() OVER (), pg_temp.lately()
    FROM (SELECT w.id AS w, l.id AS l, w.kind, w.target, random() AS luck
          FROM worker w JOIN lease l ON w.kind = ANY (l.kinds) ORDER BY w.key, l.id) pairs WHERE luck < 0.5;
    INSERT INTO lease_load (lease_id, kind, weight, slots, changes) SELECT id, 'x', floor(random() * 4), 0, 0 FROM lease;
    INSERT INTO claim_log (at, event, kind, key, slot, token) SELECT pg_temp.lately(), 'released', kind, key, 0, id FROM worker WHERE random() < 0.3;
    UPDATE slot SET failures = 2, failing_since = pg_temp.lately(), last_error = 'no' WHERE random() < 0.25;
    UPDATE slot SET lease_id = NULL, freed_at = pg_temp.lately() WHERE slot >= 0 AND random() < 0.2;
    INSERT INTO incident (worker_id, token, number, sequence, slot, count, first_at, at, duration, outcome, stuck_in)
    SELECT worker_id, token, 1, 1, slot, 1, now(), pg_temp.lately(), pg_temp.pick('1 s', NULL)::interval, 'stuck', 'pass'
    FROM slot WHERE random() < 0.2;
    RESET session_replication_role"#;

const IS_AMISS: &str = "state IN ('failing', 'short', 'unserved')";

async fn in_view(sql: &Client, condition: &str) -> Vec<String> {
    value(
        sql,
        &format!("SELECT ARRAY(SELECT key FROM worker_state WHERE {condition} ORDER BY kind, key)"),
    )
    .await
}

/// On small pages, which the survey finds.
async fn found(inspector: &Inspector, query: Query<Row>) -> Vec<String> {
    let pages = super::paging::all(inspector, query.limit(25)).await;
    pages.into_iter().map(|row| row.key).collect()
}

#[tokio::test]
async fn the_survey_agrees_with_the_view_on_random_fleets() {
    let (db, fleet) = observer().await;
    let (sql, inspector) = (db.client().await, fleet.inspect());
    let (mut stuck, mut without_room) = (0, 0);
    for seed in 1..=20 {
        sql.batch_execute(&format!("SELECT setseed({seed} / 100.0); {RANDOM_FLEET}"))
            .await
            .unwrap();
        let count = async |condition: &str| in_view(&sql, condition).await.len() as u64;
        let overview = inspector.overview(&Check::new()).await.unwrap();
        for &state in State::ALL {
            let expected = in_view(&sql, &format!("state = '{state}'")).await;
            let counted: u64 = overview.kinds.iter().map(|kind| kind.in_state(state)).sum();
            assert_eq!(counted, expected.len() as u64, "seed {seed}, {state}");
            assert_eq!(
                found(&inspector, Query::<Row>::new().states([state])).await,
                expected,
                "seed {seed}, {state}"
            );
        }
        let problem = format!("({IS_AMISS} OR stuck_since IS NOT NULL)");
        assert_eq!(overview.problem_rows, count(&problem).await, "seed {seed}");
        let findings = overview.verdict.findings.iter();
        let explained: u64 = findings.map(|finding| finding.rows).sum();
        assert_eq!(explained, overview.problem_rows, "seed {seed}: {:#?}", overview.verdict);
        assert_eq!(overview.stuck_rows, count("stuck_since IS NOT NULL").await, "seed {seed}");
        assert_eq!(
            overview.rows_without_room,
            count(&format!("{problem} AND wait_reason = 'no_room'")).await,
            "seed {seed}"
        );
        (stuck, without_room) =
            (stuck + overview.stuck_rows, without_room + overview.rows_without_room);

        let narrowed =
            Query::<Row>::new().problems().kind("x").scope("eu").search("W-1").replica("a");
        let condition = format!(
            "{problem} AND kind = 'x' AND scope LIKE 'eu%' AND key LIKE '%w-1%' AND 'a' = ANY (holders)"
        );
        assert_eq!(
            found(&inspector, narrowed).await,
            in_view(&sql, &condition).await,
            "seed {seed}"
        );

        let check = Check::new().grace(std::time::Duration::from_secs(600));
        let lasting = format!(
            "{IS_AMISS} AND since < now() - interval '10 min' OR stuck_since < now() - interval '10 min'"
        );
        assert_eq!(
            inspector.overview(&check).await.unwrap().problem_rows,
            count(&lasting).await,
            "seed {seed}"
        );
    }
    assert!(stuck > 0 && without_room > 0, "the fleets have too little variety");
}

#[tokio::test]
async fn the_survey_agrees_with_the_view_when_too_many_rows_are_amiss_to_look_up() {
    let (db, fleet) = observer().await;
    let (sql, inspector) = (db.client().await, fleet.inspect());
    let flood = "INSERT INTO worker (kind, key) SELECT 'flood', n FROM generate_series(1, 10000) n";
    sql.batch_execute(&format!("SELECT setseed(0.5); {RANDOM_FLEET}; {flood}")).await.unwrap();

    let problems = in_view(&sql, &format!("{IS_AMISS} OR stuck_since IS NOT NULL")).await;
    let overview = inspector.overview(&Check::new()).await.unwrap();
    assert_eq!(overview.problem_rows, problems.len() as u64);
    let failing = in_view(&sql, "state = 'failing'").await;
    assert!(!failing.is_empty(), "the fleet has too little variety");
    assert_eq!(found(&inspector, Query::<Row>::new().states([State::Failing])).await, failing);
}

#[tokio::test]
async fn the_survey_agrees_with_the_view_on_one_large_kind_in_one_scope() {
    let (db, fleet) = observer().await;
    let sql = db.client().await;
    let large = RANDOM_FLEET.replace("generate_series(1, 120)", "generate_series(1, 2400)");
    sql.batch_execute(&format!("SELECT setseed(0.5); {large}")).await.unwrap();
    assert!(in_view(&sql, "kind = 'x'").await.len() > 1000, "the kind is too small");

    let chosen = "kind = 'x' AND scope LIKE 'eu%'";
    let problems = format!("{chosen} AND ({IS_AMISS} OR stuck_since IS NOT NULL)");
    let overview = fleet.inspect().overview(&Check::new().kind("x").scope("eu")).await.unwrap();
    assert_eq!(overview.problem_rows, in_view(&sql, &problems).await.len() as u64);
    let running = in_view(&sql, &format!("{chosen} AND state = 'running'")).await;
    assert_eq!(overview.kinds[0].running, running.len() as u64);
}

#[tokio::test]
async fn the_survey_shows_a_role_no_more_than_the_view_does() {
    let db = TestDb::private().await;
    Fleet::builder(db.url()).start().await.unwrap();
    let admin = db.client().await;
    let setup = "CREATE ROLE guest LOGIN PASSWORD 'pw'; GRANT USAGE ON SCHEMA pgfleet TO guest;
                 INSERT INTO pgfleet.worker (kind, key) VALUES ('sync', 'private')";
    admin.batch_execute(setup).await.unwrap();
    let guest = crate::support::db::connect(&db.url_as("guest", "pw")).await;
    let sees = async || {
        let calls = "SELECT pgfleet._count_rows_as_owner(NULL, NULL, '0', false, 8) IS NOT NULL,
                            pgfleet._find_rows_as_owner(NULL, NULL, NULL, NULL, NULL, false, false, NULL, 8) IS NOT NULL";
        let row = guest.query_one(calls, &[]).await.unwrap();
        (row.get(0), row.get(1))
    };
    assert_eq!(sees().await, (false, false));
    admin.batch_execute("GRANT SELECT ON pgfleet.worker_state TO guest").await.unwrap();
    assert_eq!(sees().await, (true, true));
    // Postgres 14 has no such option.
    if value::<i32>(&admin, "SELECT current_setting('server_version_num')::integer").await
        >= 150_000
    {
        admin
            .batch_execute("ALTER VIEW pgfleet.worker_state SET (security_invoker)")
            .await
            .unwrap();
        assert_eq!(sees().await, (false, false));
    }
}
