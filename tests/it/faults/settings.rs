//! Databases whose defaults are not the usual ones.

use std::time::Duration;

use pgfleet::{Drain, Suspend};
use tokio::time::sleep;
use tokio_postgres::Client;
use tracing::Level;

use crate::support::db::TestDb;
use crate::support::fleet::{LONG, holds, replica, value};
use crate::support::holder::{
    Holder, SHORT, history, job, ledger, stepping, steps_go_on, until, until_blocked, writing,
};
use crate::support::logs::Logs;

/// Applies to the connections that are made from now on.
async fn set_defaults(db: &TestDb, sql: &Client, settings: &[&str]) {
    for setting in settings {
        sql.batch_execute(&format!("ALTER DATABASE {} SET {setting}", db.name())).await.unwrap();
    }
}

/// Migrates, claims, steps and hands over, all without a warning.
async fn a_handoff_works(db: &TestDb, sql: &Client) {
    let logs = Logs::capture();
    let start = |name| stepping(replica(db.url(), name, LONG));
    let (a, b) = tokio::join!(start("a"), start("b"));
    let awkward = r"it's \' \\ \n";
    a.send(job(awkward)).await.unwrap();
    a.send(job("slow").poll_rate(Duration::from_micros(90_061_000_001))).await.unwrap();
    steps_go_on(sql, 1).await;
    a.send(Drain).await.unwrap();
    holds(&b, &[awkward, "slow"]).await;
    steps_go_on(sql, 1).await;
    let exact = "SELECT poll_rate = '25:01:01.000001' FROM pgfleet.worker WHERE key = 'slow'";
    assert!(value::<bool>(sql, exact).await);
    a.shutdown().await.unwrap();
    b.shutdown().await.unwrap();
    let warnings = logs.at_least(Level::WARN);
    assert!(warnings.is_empty(), "{warnings:#?}");
}

#[tokio::test]
async fn the_search_path_and_the_formats_change_nothing() {
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    let decoys = "CREATE SCHEMA app; CREATE TABLE app.worker (); CREATE TABLE app.claim ();
                  CREATE TABLE app.lease (); CREATE TABLE app.migration (); CREATE TABLE app.change ();
                  CREATE FUNCTION app.now() RETURNS timestamptz RETURN 'epoch'::timestamptz;
                  CREATE FUNCTION app.clock_timestamp() RETURNS timestamptz RETURN app.now()";
    sql.batch_execute(decoys).await.unwrap();
    let settings = [
        "search_path = app, pg_catalog",
        "IntervalStyle = sql_standard",
        "DateStyle = 'SQL, DMY'",
        "TimeZone = 'Pacific/Chatham'",
        "standard_conforming_strings = off",
        "backslash_quote = off",
        "array_nulls = off",
        "transform_null_equals = on",
        "extra_float_digits = -15",
        "client_encoding = LATIN1",
        "quote_all_identifiers = on",
    ];
    set_defaults(&db, &sql, &settings).await;
    a_handoff_works(&db, &sql).await;
}

#[tokio::test]
async fn the_default_isolation_level_changes_nothing() {
    for level in ["repeatable read", "serializable"] {
        let db = TestDb::new().await;
        let sql = ledger(&db).await;
        let isolation = format!("default_transaction_isolation = '{level}'");
        set_defaults(&db, &sql, &[&isolation, "default_transaction_deferrable = on"]).await;
        a_handoff_works(&db, &sql).await;
    }
}

#[tokio::test]
async fn short_statement_and_lock_timeouts_do_not_bind_the_library() {
    let db = TestDb::new().await;
    let (sql, app) = (ledger(&db).await, db.client().await);
    set_defaults(&db, &sql, &["statement_timeout = '1s'", "lock_timeout = '1ms'"]).await;
    let start = |name| Holder::start(replica(db.url(), name, LONG));
    let (a, _b) = tokio::join!(start("a"), start("b"));
    a.fleet.send(job("x")).await.unwrap();
    until(&sql, "SELECT state = 'running' FROM pgfleet.worker_state").await;

    app.batch_execute("BEGIN; LOCK pgfleet.worker").await.unwrap();
    let suspend = a.fleet.send(Suspend::new("job", "x"));
    let (suspended, reconciled, ()) =
        tokio::join!(suspend, a.fleet.send(pgfleet::Reconcile), async {
            until_blocked(&sql).await;
            sleep(Duration::from_millis(1200)).await;
            app.batch_execute("COMMIT").await.unwrap();
        });
    assert_eq!((suspended, reconciled), (Ok(1), Ok(())));
}

#[tokio::test]
async fn idle_timeouts_cost_no_lease() {
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    let settings = ["idle_session_timeout = '600ms'", "idle_in_transaction_session_timeout = '1s'"];
    set_defaults(&db, &sql, &settings).await;
    // Each renewal must connect first, which takes a loaded machine a while.
    let mut a = Holder::start(replica(db.url(), "a", SHORT * 2)).await;
    let tick = a.run("x").await;
    writing(&tick, 1).await.commit().await.unwrap();
    let idle = writing(&tick, 2).await;
    until(&sql, "SELECT max(renewals) > 1 FROM pgfleet.lease").await;

    assert!(matches!(idle.commit().await, Err(pgfleet::TransactionError::Aborted(_))));
    writing(&tick, 3).await.commit().await.unwrap();
    a.run("y").await;
    assert_eq!(history(&sql).await, "a claimed, a claimed");
}

#[tokio::test]
async fn a_short_transaction_timeout_does_not_bind_the_library() {
    let db = TestDb::new().await;
    let (sql, app) = (db.client().await, db.client().await);
    sql.batch_execute(crate::support::backup::FORMAT_1).await.unwrap();
    // Before Postgres 17 there is no such setting, and the library must not ask for it.
    if value(&sql, "SELECT current_setting('transaction_timeout', true) IS NOT NULL").await {
        set_defaults(&db, &sql, &["transaction_timeout = '1s'"]).await;
    }
    let hold_up = async || {
        sleep(Duration::from_millis(1500)).await;
        app.batch_execute("COMMIT").await.unwrap();
    };
    app.batch_execute("BEGIN; LOCK pgfleet.worker").await.unwrap();
    let ((a, _), ()) = tokio::join!(Holder::of_x(db.url()), hold_up());

    app.batch_execute("BEGIN; LOCK pgfleet.worker").await.unwrap();
    let (suspended, reconciled, _, ()) = tokio::join!(
        a.fleet.send(Suspend::new("job", "x")),
        async {
            sql.batch_execute("INSERT INTO pgfleet.change (what) VALUES ('members')")
                .await
                .unwrap();
            a.fleet.send(pgfleet::Reconcile).await
        },
        crate::support::cli::ok(db.url(), "workers"),
        hold_up()
    );
    assert_eq!((suspended, reconciled), (Ok(1), Ok(())));
}

#[tokio::test]
async fn a_transaction_that_wakes_and_declares_can_be_prepared() {
    let server =
        pgfleet::testing::TempPostgres::builder().setting("max_prepared_transactions", "2");
    let db = TestDb::private_with(server).await;
    let (sql, (a, _)) = (db.client().await, Holder::of_x(db.url()).await);
    sql.batch_execute("BEGIN; SELECT pgfleet.wake('job', 'x')").await.unwrap();
    a.fleet.send_in(&sql, job("y")).await.unwrap();
    // A NOTIFY that follows another closely is left out anyway.
    sleep(Duration::from_millis(200)).await;
    sql.batch_execute("prepare\n transaction 'both'").await.unwrap();
    sql.batch_execute("COMMIT PREPARED 'both'").await.unwrap();
    holds(&a.fleet, &["x", "y"]).await;
}
