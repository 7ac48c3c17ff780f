//! A backlog or a bad row stalls nothing else.

use std::time::Duration;

use futures_util::future::join_all;
use pgfleet::{Declare, Reconcile, TransactionError};
use tokio_postgres::error::SqlState;

use crate::support::cli::{json, ok, run};
use crate::support::db::{TestDb, connect};
use crate::support::fleet::{LONG, holds, replica, value};
use crate::support::holder::{Holder, job, until};
use crate::support::passes::fails_with;
use crate::support::wait::eventually;

#[tokio::test]
async fn commits_stop_waiting_for_a_removal_that_stays_open() {
    let db = TestDb::new().await;
    let (sql, app) = (db.client().await, db.client().await);
    let mut a = Holder::start(replica(db.url(), "a", LONG)).await;
    let (first, second, other) = (a.run("1").await, a.run("2").await, a.run("other").await);
    app.batch_execute("BEGIN; DELETE FROM pgfleet.worker WHERE key IN ('1', '2')").await.unwrap();

    // A sleep shows as a call of this function, whatever the machine's load.
    let counted = "CREATE SEQUENCE public.sleeps;
        CREATE FUNCTION pgfleet.pg_sleep(seconds numeric) RETURNS void
        BEGIN ATOMIC SELECT nextval('public.sleeps'); SELECT pg_catalog.pg_sleep(seconds); END";
    sql.batch_execute(counted).await.unwrap();
    let sleeps =
        async || value::<Option<i64>>(&sql, "SELECT pg_sequence_last_value('sleeps')").await;
    let is_refused = async |tick: &pgfleet::Tick| {
        let refused = tick.transaction().await.unwrap().commit().await;
        let Err(TransactionError::Aborted(error)) = refused else { panic!("{refused:?}") };
        assert_eq!(error.code(), Some(&SqlState::LOCK_NOT_AVAILABLE));
    };
    is_refused(&first).await;
    let slept = sleeps().await;
    assert!(slept.is_some(), "the first commit gives the other transaction a moment to end");

    join_all([&first, &second].map(is_refused)).await;
    sql.execute("SELECT pgfleet.fence($1)", &[&second.token()]).await.unwrap_err();
    assert_eq!(sleeps().await, slept);
    other.transaction().await.unwrap().commit().await.unwrap();
}

#[tokio::test]
async fn a_backlog_of_wakes_is_worked_off_in_bounded_statements() {
    const WAKES: i64 = 130_000;
    let db = TestDb::private().await;
    let sql = db.client().await;
    ok(db.url(), "migrate").await;
    ok(db.url(), "declare job x").await;
    ok(db.url(), "declare unserved x").await;
    // What so many transactions that each woke both rows would leave.
    let backlog = format!(
        "SET session_replication_role = replica;
         INSERT INTO pgfleet.wake_request SELECT id, n::text::xid8 FROM pgfleet.worker, generate_series(3, {WAKES} + 2) n;
         INSERT INTO pgfleet.change SELECT xid, 'wake', ARRAY[worker_id] FROM pgfleet.wake_request;
         RESET session_replication_role;
         CREATE TABLE deletions (count bigint);
         CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
         $$ BEGIN INSERT INTO public.deletions SELECT count(*) FROM gone; RETURN NULL; END $$;
         CREATE TRIGGER note AFTER DELETE ON pgfleet.wake_request REFERENCING OLD TABLE AS gone EXECUTE FUNCTION note();
         CREATE TRIGGER note AFTER DELETE ON pgfleet.change REFERENCING OLD TABLE AS gone EXECUTE FUNCTION note()"
    );
    sql.batch_execute(&backlog).await.unwrap();
    let pass = format!(
        "DO $$ BEGIN FOR n IN 1..{WAKES} LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$"
    );
    sql.batch_execute(&pass).await.unwrap();

    let a = replica(db.url(), "a", LONG).worker_fn("job", async |_| Ok(())).start().await.unwrap();
    a.send(Declare::new("job", "new")).await.unwrap();
    holds(&a, &["new", "x"]).await;
    until(&sql, "EXISTS (SELECT FROM deletions WHERE count > 0)").await;
    let left = async || {
        sql.batch_execute("UPDATE pgfleet.horizon SET marked_at = '2000-01-01'").await.unwrap();
        a.send(Reconcile).await.unwrap();
        let left = "SELECT (SELECT count(*) FROM pgfleet.wake_request) + (SELECT count(*) FROM pgfleet.change)";
        value::<i64>(&sql, left).await
    };
    eventually("the backlog to go", left, |&left| left <= 2).await;
    let most: i64 = value(&sql, "SELECT max(count) FROM deletions").await;
    assert!(most <= 50_000, "one statement deleted {most}");
    let stands = "SELECT count(*) FROM pgfleet.wake_request JOIN pgfleet.worker ON id = worker_id WHERE kind = 'unserved'";
    assert_eq!(value::<i64>(&sql, stands).await, 1);
}

#[tokio::test]
async fn a_report_that_hangs_holds_up_no_claim_and_no_release() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let failing = replica(db.url(), "a", LONG).worker_fn("job", async |_| Err("no".into()));
    let a = failing.start().await.unwrap();
    let hang = "CREATE FUNCTION hang() RETURNS trigger LANGUAGE plpgsql AS
                $$ BEGIN PERFORM pg_sleep(3600); RETURN NULL; END $$;
                CREATE TRIGGER hang BEFORE INSERT ON pgfleet.incident EXECUTE FUNCTION hang()";
    sql.batch_execute(hang).await.unwrap();
    a.send(job("x")).await.unwrap();
    let hanging =
        "FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'";
    until(&sql, &format!("EXISTS (SELECT {hanging})")).await;

    a.send(job("y")).await.unwrap();
    holds(&a, &["x", "y"]).await;
    a.send(pgfleet::Suspend::new("job", "x")).await.unwrap();
    until(&sql, "SELECT array_agg(key::text) = '{y}' FROM pgfleet.instance").await;
}

#[tokio::test]
async fn a_reconcile_that_is_far_behind_lists_afresh_instead_of_reading_the_backlog() {
    let db = TestDb::new().await;
    let (sql, (a, _)) = (db.client().await, Holder::of_x(db.url()).await);
    let look = "SELECT mark, missed FROM pgfleet.lease, pgfleet._listing(id, $1, false, 86400000000, false)";
    let mark: String = sql.query_one(look, &[&None::<&str>]).await.unwrap().get(0);
    assert!(!sql.query_one(look, &[&mark]).await.unwrap().get::<_, bool>(1));

    let backlog = "INSERT INTO pgfleet.change (what, ids)
                   SELECT 'wake', array_agg(-n) FROM generate_series(1, 300000) n GROUP BY n / 1000;
                   INSERT INTO pgfleet.worker (kind, key) VALUES ('job', 'y')";
    sql.batch_execute(backlog).await.unwrap();
    assert!(sql.query_one(look, &[&mark]).await.unwrap().get::<_, bool>(1));
    holds(&a.fleet, &["x", "y"]).await;
}

#[tokio::test]
async fn a_dead_replicas_claims_are_freed_in_batches_and_rows_of_other_kinds_are_passed_over() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    ok(db.url(), "migrate").await;
    let died = "
        INSERT INTO pgfleet.worker (kind, key) SELECT 'big', n FROM generate_series(1, 55000) n;
        INSERT INTO pgfleet.worker (kind, key) VALUES ('job', 'x');
        SELECT pgfleet._claim_picks(new_id, 0, NULL, ids, ids, ids, picks, '{25000, 1}')
        FROM pgfleet._join('dead', '', '{big, job}', '{}', 300000000, NULL, '', '{}', 1, '{}', 3),
             (SELECT array_agg(id) AS ids, array_agg(1 + (kind = 'job')::integer) AS picks FROM pgfleet.worker) declared;
        UPDATE pgfleet.lease SET expires_at = '2000-01-01'";
    sql.batch_execute(died).await.unwrap();
    let claims = async || {
        value::<i64>(&sql, "SELECT count(*) FROM pgfleet.slot WHERE lease_id IS NOT NULL").await
    };
    assert_eq!(claims().await, 25_001);
    sql.batch_execute("SELECT pgfleet._sweep()").await.unwrap();
    assert_eq!(claims().await, 15_001);

    let a = Holder::start(replica(db.url(), "a", LONG).listen(false)).await;
    holds(&a.fleet, &["x"]).await;
    until(&sql, "SELECT count(*) = 1 FROM pgfleet.replica").await;
    let expired = "SELECT count(*) FROM pgfleet.history WHERE event = 'expired'";
    assert_eq!(value::<i64>(&sql, expired).await, 25_001);
}

#[tokio::test]
async fn a_row_whose_text_is_not_utf8_fails_alone_and_is_named() {
    // In the second encoding, this byte stands for no character.
    for (encoding, byte) in [("SQL_ASCII", "e9"), ("WIN1252", "81")] {
        let db = TestDb::new().await;
        let name = format!("{}_encoded", db.name());
        let create = format!("CREATE DATABASE {name} ENCODING '{encoding}' TEMPLATE template0");
        db.client().await.batch_execute(&create).await.unwrap();
        let url = format!("{}_encoded", db.url());
        let sql = connect(&url).await;
        ok(&url, "migrate").await;
        let rows = format!(
            r#"INSERT INTO pgfleet.worker (kind, key, config) VALUES
               ('job', E'caf\x{byte}', '{{}}'), ('job', 'odd config', E'"\x{byte}"'), ('job', 'café', '"é"')"#
        );
        sql.batch_execute(&rows).await.unwrap();

        let mut a = Holder::start(replica(&url, "a", LONG)).await;
        let tick = a.tick().await;
        assert_eq!((tick.key(), &*tick.config::<String>().unwrap()), ("café", "é"));
        assert_eq!(a.run("later").await.key(), "later");
        fails_with(&sql, "odd config", "config is not valid UTF-8").await;
        until(&sql, "SELECT count(*) = 2 FROM pgfleet.worker_state WHERE state = 'failing'").await;
        let check = run(&url, "check").await;
        assert!(check.code == 1 && check.out.contains("key is not valid UTF-8"), "{check:?}");
        assert!(check.out.contains("caf\u{fffd}"), "{check:?}");
        let workers = json(&url, "workers").await;
        assert_eq!(workers.as_array().unwrap().len(), 4);
        assert!(workers.to_string().contains("café"), "{workers}");
        assert!(a.is_quiet());
        a.fleet.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn the_cli_lists_rows_whose_times_are_beyond_any_clock() {
    let db = TestDb::new().await;
    let (sql, (a, _)) = (db.client().await, Holder::of_x(db.url()).await);
    a.fleet.send(job("y").poll_rate(Duration::from_secs(1))).await.unwrap();
    let rows = "INSERT INTO pgfleet.worker (kind, key, suspended, configured_at, switched_at)
                SELECT 'odd', at || suspended, suspended, at::timestamptz, at::timestamptz
                FROM unnest('{infinity, -infinity, 20000-01-01, 0044-03-15 BC}'::text[]) at,
                     unnest('{true, false}'::boolean[]) suspended";
    sql.batch_execute(rows).await.unwrap();
    assert_eq!(ok(db.url(), "workers").await.lines().count(), 1 + 10);
    assert_eq!(json(db.url(), "workers").await.as_array().unwrap().len(), 10);
    assert!(ok(db.url(), "status").await.contains("4 rows of odd are waiting for a replica"));
    let check = run(db.url(), "check --kind odd --grace 5m").await;
    assert!(check.code == 1 && check.out.contains("4 of 8"), "{check:?}");
}
