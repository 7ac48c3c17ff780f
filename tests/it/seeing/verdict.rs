//! The verdict: each cause once, with the rows that it explains, and what `check` makes of it.

use pgfleet::Fleet;
use pgfleet::inspect::{Check, Level, Trouble, Verdict};
use tokio_postgres::Client;

use super::observer;
use crate::support::cli::{ok, run};
use crate::support::db::TestDb;

/// Three active replicas, with leases of an hour, that hold `rows` rows of the kind `sync`. The third runs `mail` too.
async fn fleet_of(rows: u32) -> (TestDb, Fleet, Client) {
    let (db, fleet) = observer().await;
    let sql = db.client().await;
    let setup = format!(
        "SET search_path = pgfleet;
         SELECT _claim_manager((_join('web-' || n, '', CASE n WHEN 3 THEN '{{sync,mail}}' ELSE '{{sync}}' END::text[],
                                      '{{}}', 3600000000, NULL, '', '{{}}', 1, '{{}}', 3)).new_id) FROM generate_series(1, 3) n;
         INSERT INTO worker (kind, key) SELECT 'sync', n FROM generate_series(1, {rows}) n UNION ALL SELECT 'mail', 2;
         INSERT INTO slot (worker_id, slot, kind, token, lease_id)
         SELECT w.id, 0, kind, row_number() OVER (), l.id FROM worker w JOIN lease l ON kind = ANY (kinds)
         WHERE CASE WHEN kind = ANY (kinds) THEN name = 'web-' || key::integer % 3 + 1 END;
         INSERT INTO lease_load SELECT lease_id, kind, count(*), count(*), 0, 0, count(*) FROM slot GROUP BY 1, 2"
    );
    sql.batch_execute(&setup).await.unwrap();
    (db, fleet, sql)
}

async fn after(fleet: &Fleet, sql: &Client, change: &str) -> Verdict {
    sql.batch_execute(change).await.unwrap();
    fleet.inspect().overview(&Check::new()).await.unwrap().verdict
}

fn causes(verdict: &Verdict) -> Vec<(Level, Trouble, u64)> {
    verdict.findings.iter().map(|finding| (finding.level, finding.trouble, finding.rows)).collect()
}

#[tokio::test]
async fn silence_is_a_warning_while_another_replica_can_take_over_and_a_problem_otherwise() {
    let (db, fleet, sql) = fleet_of(9).await;
    let silence = |name| {
        format!("UPDATE lease SET expires_at = now() + interval '20 min' WHERE name = '{name}'")
    };
    assert_eq!(ok(db.url(), "check").await, "OK: 10 of 10 rows running\n");

    let verdict = after(&fleet, &sql, &silence("web-1")).await;
    assert_eq!(causes(&verdict), [(Level::Warning, Trouble::ReplicasSilent, 0)]);
    assert!(ok(db.url(), "check").await.starts_with("WARNING: web-1 has been silent for 40m"));
    assert!(verdict.tally.ends_with(" rows in all"), "{verdict:?}");

    let needs_its_label = r#"UPDATE lease SET labels = '{"gpu": "1"}' WHERE name = 'web-1'; UPDATE worker SET requires = '{"gpu": "1"}' WHERE key = '3'"#;
    assert_eq!(after(&fleet, &sql, needs_its_label).await.level, Level::Problem);
    sql.batch_execute("UPDATE worker SET requires = '{}'").await.unwrap();

    let verdict = after(&fleet, &sql, &silence("web-3")).await;
    assert_eq!(causes(&verdict), [(Level::Problem, Trouble::ReplicasSilent, 0)]);
    for (line, code) in
        [("check", 1), ("check --kind mail", 1), ("check --kind sync", 0), ("check --grace 1s", 0)]
    {
        assert_eq!(run(db.url(), line).await.code, code, "{line}");
    }

    // Their leases end one after another.
    let verdict =
        after(&fleet, &sql, "UPDATE lease SET expires_at = now() WHERE name = 'web-2'").await;
    assert_eq!(causes(&verdict), [(Level::Problem, Trouble::ReplicasSilent, 3)]);
    assert!(verdict.headline.starts_with("all 3 replicas have been silent"), "{verdict:?}");
}

#[tokio::test]
async fn what_has_become_of_the_replicas_explains_every_row_that_waits() {
    for (change, trouble, headline) in [
        (
            "UPDATE lease SET expires_at = now() - interval '1 hour'",
            Trouble::ReplicasStopped,
            "all 3 replicas stopped 2h ago",
        ),
        (
            "SELECT _give_back(id) FROM lease",
            Trouble::ReplicasStopped,
            "no replica is up, and no row has run for ",
        ),
        (
            "SELECT drain(name) FROM lease; UPDATE slot SET lease_id = NULL",
            Trouble::ReplicasDraining,
            "every replica is draining",
        ),
        (
            "UPDATE worker SET suspended = true WHERE kind = 'pgfleet.manager'; UPDATE lease SET active_since = NULL; UPDATE slot SET lease_id = NULL",
            Trouble::ManagerSuspended,
            "the manager row of the root scope has been suspended for ",
        ),
    ] {
        let (db, fleet, sql) = fleet_of(29).await;
        let verdict = after(&fleet, &sql, change).await;
        assert_eq!(causes(&verdict), [(Level::Problem, trouble, 30)], "{change}");
        let (status, check) = (ok(db.url(), "status").await, run(db.url(), "check").await);
        for said in [&verdict.headline, &status, &check.out] {
            assert!(said.contains(headline) && !said.contains("unserved"), "{said}");
        }
        assert!(check.code == 1 && check.out.contains("next: "), "{check:?}");
    }
}

#[tokio::test]
async fn rows_that_fail_with_one_error_are_one_finding_and_hide_no_other() {
    let (_db, fleet, sql) = fleet_of(60).await;
    let fail = "UPDATE slot SET failures = 1, failing_since = now() - interval '1 hour' * (token % 4), last_error = CASE
                    WHEN token <= 40 THEN 'connection refused; that was try 1 at mail ' || token WHEN token <= 45 THEN '401' ELSE 'odd ' || token END
                WHERE token <= 47;
                INSERT INTO worker (kind, key, requires) VALUES ('new', 'a', '{}'), ('newer', 'b', '{}'), ('sync', 'c', '{\"gpu\": \"1\"}')";
    let verdict = after(&fleet, &sql, fail).await;
    let found = verdict
        .findings
        .iter()
        .map(|one| (one.trouble, one.error.as_deref(), one.rows, !one.examples.is_empty()));
    let expected = [
        (Trouble::Failing, Some("connection refused"), 40, true),
        (Trouble::Failing, Some("401"), 5, true),
        (Trouble::Failing, None, 2, true),
        (Trouble::NoReplica, None, 2, true),
        (Trouble::MissingLabels, None, 1, true),
    ];
    assert_eq!(Vec::from_iter(found), expected);
    assert_eq!(
        (&*verdict.headline, &*verdict.tally),
        ("5 things are wrong", "50 of 64 rows not running well")
    );
    assert!(
        verdict.findings[0].summary.ends_with("with the same error, the first for 3h"),
        "{verdict:?}"
    );
}

#[tokio::test]
async fn of_a_flood_the_count_is_exact_and_the_rest_is_said_to_be_of_a_sample() {
    let (_db, fleet, sql) = fleet_of(11_000).await;
    let fail = "UPDATE slot SET failures = 1, failing_since = now() - interval '2 hours', last_error = 'refused' WHERE kind = 'sync';
                INSERT INTO worker (kind, key) VALUES ('new', 'a')";
    let verdict = after(&fleet, &sql, fail).await;
    assert_eq!(
        causes(&verdict),
        [(Level::Problem, Trouble::Failing, 11_000), (Level::Problem, Trouble::NoReplica, 1)]
    );
    assert_eq!(
        verdict.findings[0].summary,
        "11,000 rows of sync are failing (a sample all have this error), some for 2h"
    );
}

#[tokio::test]
async fn a_paused_limit_and_a_sick_replica_are_warnings() {
    let (db, fleet, sql) = fleet_of(3).await;
    let change = r#"INSERT INTO shared_limit (name, rate) VALUES ('vendor', 1); SELECT pause_limit('vendor', '10 min');
                    UPDATE lease SET health = '{"sick_in": ["sync"]}' WHERE name = 'web-2'"#;
    let verdict = after(&fleet, &sql, change).await;
    assert_eq!(
        causes(&verdict),
        [(Level::Warning, Trouble::ReplicasSick, 0), (Level::Warning, Trouble::LimitPaused, 0)]
    );
    let check = ok(db.url(), "check").await;
    assert!(
        check.starts_with("WARNING: rows of sync fail on web-2")
            && check.contains("the limit vendor is paused for 9m"),
        "{check}"
    );
}

#[tokio::test]
async fn a_suspended_manager_row_explains_only_the_rows_of_its_scope() {
    let (_db, fleet, sql) = fleet_of(3).await;
    let change = "UPDATE worker SET scope = 'b' WHERE kind <> 'pgfleet.manager'; UPDATE lease SET active_since = NULL; UPDATE slot SET lease_id = NULL;
                  INSERT INTO worker (kind, key, scope, suspended) VALUES ('pgfleet.manager', 'a', 'a', true)";
    let expected =
        [(Level::Problem, Trouble::Standby, 4), (Level::Warning, Trouble::ManagerSuspended, 0)];
    assert_eq!(causes(&after(&fleet, &sql, change).await), expected);
    let mistyped = fleet.inspect().overview(&Check::new().kind("snyc")).await.unwrap().verdict;
    assert_eq!((mistyped.level, &*mistyped.headline), (Level::Problem, "no row matches"));
}
