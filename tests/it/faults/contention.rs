//! The app's own transactions, at work on the same tables.

use std::time::Duration;

use futures_util::future::join_all;
use pgfleet::{Declare, Drain, Fleet, Remove, Resume, SetTarget, Suspend, Wake};
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use tokio_postgres::Client;
use tracing::Level;

use crate::support::db::TestDb;
use crate::support::fleet::{LONG, holds, replica, value};
use crate::support::holder::{Holder, job, ledger, stepping, steps_go_on, until};
use crate::support::logs::Logs;

const ROWS: usize = 30;

fn row(key: usize) -> Declare {
    job(&key.to_string()).poll_rate(Duration::from_millis(200))
}

async fn churn(fleet: &Fleet, seed: u64) {
    let mut rng = SmallRng::seed_from_u64(seed);
    for _ in 0..60 {
        let mut keys = Vec::from_iter(0..ROWS);
        keys.shuffle(&mut rng);
        let (key, target) = (keys[0].to_string(), rng.random_range(0..3));
        let some = keys[..ROWS / 2].iter().map(|&key| row(key).target(target));
        let sent = match rng.random_range(0..8) {
            0 | 1 => fleet.send(Declare::many(some)).await,
            2 => fleet.send(Declare::exactly("job", some)).await,
            3 => fleet.send(Remove::new("job", key).if_exists()).await,
            4 => fleet.send(Suspend::new("job", key).if_exists()).await,
            5 => fleet.send(Resume::kind("job")).await,
            6 => fleet.send(SetTarget::kind("job", target)).await,
            _ => fleet.send(Wake::kind("job")).await,
        };
        sent.unwrap();
        fleet.send(pgfleet::Reconcile).await.unwrap();
    }
}

#[tokio::test]
async fn rows_that_change_while_replicas_claim_them_cause_no_deadlock_and_cost_no_lease() {
    let db = TestDb::private().await;
    let (sql, logs) = (db.client().await, Logs::capture());
    let fleets = join_all(["a", "b", "c"].map(|name| {
        let fenced = async |tick: pgfleet::Tick| {
            // A row that is being removed refuses the commit, which is no failure of this test.
            let _ = tick.transaction().await?.commit().await;
            Ok(())
        };
        replica(db.url(), name, Duration::from_secs(6)).worker_fn("job", fenced).start()
    }));
    let fleets: Vec<_> = fleets.await.into_iter().map(Result::unwrap).collect();
    let leases: Vec<i64> = value(&sql, "SELECT ARRAY(SELECT id FROM pgfleet.replica)").await;
    join_all((0..).zip(&fleets).map(|(seed, fleet)| churn(fleet, seed))).await;

    fleets[0].send(Declare::many((0..ROWS).map(|key| row(key).target(2)))).await.unwrap();
    fleets[0].send(Resume::kind("job")).await.unwrap();
    let settled = format!(
        "SELECT count(*) = {ROWS} FROM pgfleet.worker_state WHERE cardinality(holders) = 2"
    );
    until(&sql, &settled).await;
    let first_leases = "SELECT count(*) FROM pgfleet.replica WHERE id = ANY ($1)";
    assert_eq!(sql.query_one(first_leases, &[&leases]).await.unwrap().get::<_, i64>(0), 3);
    let log = db.server().log().unwrap();
    assert!(!log.contains("deadlock detected"), "{log}");
    let warnings = logs.at_least(Level::WARN);
    assert!(warnings.is_empty(), "{warnings:#?}");
}

/// Has the change feed pruned as a minute's passing would.
async fn a_minute_passes(sql: &Client) {
    sql.batch_execute("UPDATE pgfleet.horizon SET marked_at = now() - interval '1 hour'")
        .await
        .unwrap();
    until(sql, "SELECT marked_at > now() - interval '1 minute' FROM pgfleet.horizon").await;
}

#[tokio::test]
async fn an_open_transaction_holds_nothing_up_and_is_seen_when_it_commits() {
    let db = TestDb::new().await;
    let (sql, app, logs) = (db.client().await, db.client().await, Logs::capture());
    let (mut a, _) = Holder::of_x(db.url()).await;
    a.run("changed").await;
    a.run("removed").await;
    app.batch_execute("BEGIN").await.unwrap();
    a.fleet.send_in(&app, job("declared")).await.unwrap();
    a.fleet.send_in(&app, Suspend::new("job", "changed")).await.unwrap();
    a.fleet.send_in(&app, Remove::new("job", "removed")).await.unwrap();
    a.fleet.send_in(&app, Wake::new("job", "x")).await.unwrap();

    let b = Holder::start(replica(db.url(), "b", LONG)).await;
    b.fleet.send(Declare::many(["x", "y", "changed", "removed"].map(job))).await.unwrap();
    b.fleet.send(Wake::kind("job")).await.unwrap();
    a.fleet.send(Drain).await.unwrap();
    holds(&b.fleet, &["changed", "removed", "x", "y"]).await;
    for _ in 0..3 {
        a_minute_passes(&sql).await;
    }

    app.batch_execute("COMMIT").await.unwrap();
    holds(&b.fleet, &["declared", "x", "y"]).await;
    let warnings = logs.at_least(Level::WARN);
    assert!(warnings.is_empty(), "{warnings:#?}");
}

/// How many pages the statement touches, once its plans are cached. Unlike time, that does not
/// depend on the machine's load.
async fn pages(sql: &Client, statement: &str) -> u64 {
    sql.batch_execute(statement).await.unwrap();
    let explain = format!("EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {statement}");
    let plan: serde_json::Value = value(sql, &explain).await;
    ["Shared Hit Blocks", "Shared Read Blocks"]
        .map(|key| plan[0]["Plan"][key].as_u64().unwrap())
        .iter()
        .sum()
}

#[tokio::test]
async fn reconciles_and_renewals_stay_quick_under_an_old_snapshot() {
    let db = TestDb::private().await;
    let (sql, reader) = (db.client().await, db.client().await);
    let (mut a, _) = Holder::of_x(db.url()).await;
    reader
        .batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pg_current_xact_id()")
        .await
        .unwrap();
    // Three hours of renewals at the default TTL, and ten times as many changes.
    let hours = "DO $$ BEGIN FOR renewal IN 1..1080 LOOP
                     PERFORM pgfleet._renew(id) FROM pgfleet.lease;
                     INSERT INTO pgfleet.change (what) SELECT 'members' FROM generate_series(1, 10);
                     COMMIT;
                 END LOOP; END $$";
    sql.batch_execute(hours).await.unwrap();
    a_minute_passes(&sql).await;
    a_minute_passes(&sql).await;
    assert_eq!(value::<i64>(&sql, "SELECT count(*) FROM pgfleet.change").await, 0);

    let mark: String =
        value(&sql, "SELECT pg_current_snapshot() || '@' || pgfleet._server_run()").await;
    let lease: i64 = value(&sql, "SELECT id FROM pgfleet.replica").await;
    let renewal = pages(&sql, &format!("SELECT pgfleet._renew({lease})")).await;
    let reconcile = pages(
        &sql,
        &format!("SELECT pgfleet._listing({lease}, '{mark}', false, 86400000000, true)"),
    )
    .await;
    assert!(renewal < 150 && reconcile < 150, "{renewal} and {reconcile} pages");
    assert_eq!(a.run("y").await.key(), "y");
}

#[tokio::test]
async fn tidying_works_under_a_publication_of_all_tables() {
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    sql.batch_execute("CREATE PUBLICATION everything FOR ALL TABLES").await.unwrap();
    let config = crate::support::fleet::quick(LONG).history_retention(Duration::ZERO);
    let a = stepping(Fleet::builder(db.url()).config(config)).await;
    a.send(job("x")).await.unwrap();
    steps_go_on(&sql, 1).await;
    a.send(pgfleet::Suspend::new("job", "x")).await.unwrap();
    a_minute_passes(&sql).await;
    until(&sql, "NOT EXISTS (SELECT FROM pgfleet.history)").await;
    a.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_drain_that_is_not_yet_committed_holds_no_lease_up() {
    let db = TestDb::new().await;
    let (sql, open) = (db.client().await, db.client().await);
    let (holder, _) = Holder::of_x(db.url()).await;

    open.batch_execute("BEGIN; SELECT pgfleet.drain('a')").await.unwrap();
    sql.batch_execute("SELECT FROM pgfleet.lease FOR UPDATE NOWAIT").await.unwrap();
    open.batch_execute("COMMIT").await.unwrap();
    holds(&holder.fleet, &[]).await;
}
