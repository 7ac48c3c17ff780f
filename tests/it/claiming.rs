//! Who gets which row: targets, declines, scopes and the manager row.

use std::time::Duration;

use futures_util::future::join_all;
use pgfleet::{
    Builder, Declare, Fleet, Health, MANAGER_KIND, Reconcile, ReplicaState, RetryPolicy,
    RunnerConfig, Target,
};

use crate::support::db::TestDb;
use crate::support::fleet::{LONG, holds, quick, replica, status, value};
use crate::support::wait::{eventually, eventually_eq};

async fn idle(builder: Builder) -> Fleet {
    builder.worker_fn("k", |_| async { Ok(()) }).start().await.unwrap()
}

#[tokio::test]
async fn racing_claimants_fill_each_target_and_never_exceed_it() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let fleets = join_all((0..5).map(|n| idle(replica(db.url(), &n.to_string(), LONG)))).await;
    let target = |n: u32| if n % 5 == 4 { Target::NoLimit } else { Target::Replicas(n % 5) };
    let rows = (0..200).map(|n| Declare::new("k", n.to_string()).target(target(n)));
    fleets[0].send(Declare::many(rows)).await.unwrap();

    let wrong = "SELECT count(*) FROM pgfleet.worker_state WHERE cardinality(holders) <> coalesce(target, $N)";
    for (stopped, fleet) in fleets.iter().enumerate().take(3) {
        let wrong = wrong.replace("$N", &(5 - stopped).to_string());
        eventually_eq("rows off their target", async || value::<i64>(&sql, &wrong).await, 0).await;
        fleet.shutdown().await.unwrap();
    }
    let over = "SELECT count(*) FROM pgfleet.worker JOIN (
                    SELECT kind, key, sum(CASE event WHEN 'claimed' THEN 1 ELSE -1 END)
                               OVER (PARTITION BY key ORDER BY at) AS claims
                    FROM pgfleet.history) h USING (kind, key)
                WHERE claims > target";
    assert_eq!(value::<i64>(&sql, over).await, 0);
}

#[tokio::test]
async fn a_declined_claim_neither_waits_on_a_lock_nor_writes() {
    // Transaction ids span the server.
    let db = TestDb::private().await;
    let (sql, locker) = (db.client().await, db.client().await);
    let holder = idle(replica(db.url(), "holder", LONG)).await;
    holder.send(Declare::new("k", "x")).await.unwrap();
    holds(&holder, &["x"]).await;
    let often = RetryPolicy::new(Duration::from_millis(10), Duration::from_millis(10));
    let loser = idle(replica(db.url(), "loser", LONG).config(quick(LONG).claim_retry(often))).await;
    let declines = async |least| {
        let declined = async || status(&loser).await.claims_declined;
        eventually("declines", declined, |&declined| declined >= least).await
    };
    let so_far = declines(1).await;

    let lock_all =
        "BEGIN; LOCK pgfleet.worker, pgfleet.slot, pgfleet.lease, pgfleet.change IN EXCLUSIVE MODE;
                    SELECT pgfleet._lock_claims(), pg_current_xact_id()";
    locker.batch_execute(lock_all).await.unwrap();
    let next_xid = "SELECT pg_snapshot_xmax(pg_current_snapshot())::text";
    let before: String = value(&sql, next_xid).await;
    declines(so_far + 50).await;
    assert_eq!(value::<String>(&sql, next_xid).await, before);
}

#[tokio::test]
async fn a_manager_sees_its_chain_and_nothing_else() {
    let db = TestDb::new().await;
    let scopes = ["", "e", "eu", "eu/orders", "eu/orders/big", "eu/users", "europe", "us"];
    let row = |scope| Declare::new("k", scope).scope(scope).target(Target::NoLimit);
    let root = idle(replica(db.url(), "root", LONG)).await;
    root.send(Declare::many(scopes.map(row))).await.unwrap();
    holds(&root, &scopes).await;

    let chains: [(_, &[_]); 3] = [
        ("eu", &["", "eu", "eu/orders", "eu/orders/big", "eu/users"]),
        ("eu/orders", &["", "eu", "eu/orders", "eu/orders/big"]),
        ("europe", &["", "europe"]),
    ];
    let mut fleets = Vec::new();
    for (scope, chain) in chains {
        let fleet = idle(replica(db.url(), scope, LONG).scope(scope)).await;
        assert_eq!(holds(&fleet, chain).await.rows_listed, chain.len());
        fleets.push(fleet);
    }

    root.send(Declare::new("k", "europe").scope("eu/users")).await.unwrap();
    holds(&fleets[2], &[""]).await;
}

#[tokio::test]
async fn replicas_beyond_the_manager_rows_target_stand_by_and_take_over() {
    let db = TestDb::new().await;
    let first = idle(replica(db.url(), "first", LONG)).await;
    let rows = [Declare::new(MANAGER_KIND, "").target(1), Declare::new("k", "x")];
    first.send(Declare::many(rows)).await.unwrap();
    first.send(Reconcile).await.unwrap();
    holds(&first, &["x"]).await;

    let soon = RunnerConfig::default().retry_delay(Duration::from_millis(200));
    let second = idle(replica(db.url(), "second", LONG).runner_config(soon)).await;
    second.send(Declare::new("k", "y")).await.unwrap();
    holds(&first, &["x", "y"]).await;
    assert_eq!(status(&second).await.state, ReplicaState::Standby);

    first.shutdown().await.unwrap();
    assert_eq!(holds(&second, &["x", "y"]).await.state, ReplicaState::Active);
}

async fn end_claims(fleet: &pgfleet::Fleet, sql: &tokio_postgres::Client) {
    fleet.send(pgfleet::Suspend::kind("k")).await.unwrap();
    crate::support::holder::until(sql, "NOT EXISTS (SELECT FROM pgfleet.instance)").await;
}

#[tokio::test]
async fn history_is_swept_once_it_is_past_its_retention() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let fleet = idle(replica(db.url(), "a", LONG)).await;
    fleet.send(Declare::many(["old", "new"].map(|key| Declare::new("k", key)))).await.unwrap();
    holds(&fleet, &["new", "old"]).await;
    end_claims(&fleet, &sql).await;

    let age = "UPDATE pgfleet.claim_log SET at = at - CASE key WHEN 'old' THEN interval '25 h' ELSE '23 h' END";
    sql.batch_execute(age).await.unwrap();
    let keys = async || {
        value::<Vec<String>>(&sql, "SELECT array_agg(DISTINCT key) FROM pgfleet.history").await
    };
    eventually_eq("the history", keys, ["new"]).await;
}

#[tokio::test]
async fn the_longest_retention_among_the_replicas_applies() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let keeping = async |name, hours: u64| {
        let config = quick(LONG).history_retention(Duration::from_secs(hours * 3600));
        idle(replica(db.url(), name, LONG).config(config)).await
    };
    let long = keeping("long", 48).await;
    long.send(Declare::many(["old", "new"].map(|key| Declare::new("k", key)))).await.unwrap();
    holds(&long, &["new", "old"]).await;
    end_claims(&long, &sql).await;
    let short = keeping("short", 1).await;

    let age = "UPDATE pgfleet.claim_log SET at = at - CASE key WHEN 'old' THEN interval '49 h' ELSE '47 h' END";
    sql.batch_execute(age).await.unwrap();
    short.send(Reconcile).await.unwrap();
    let aged = "SELECT ARRAY(SELECT key FROM pgfleet.history WHERE at < now() - interval '1 h')";
    let keys = async || value::<Vec<String>>(&sql, aged).await;
    eventually_eq("the history", keys, ["new"]).await;
    short.send(Reconcile).await.unwrap();
    assert_eq!(keys().await, ["new"]);

    // It outlasts a restart, but not a day.
    long.shutdown().await.unwrap();
    sql.batch_execute("SELECT pgfleet._tidy(0)").await.unwrap();
    assert_eq!(keys().await, ["new"]);
    let later = "UPDATE pgfleet.horizon SET retention_asked_at = now() - interval '25 h'";
    sql.batch_execute(later).await.unwrap();
    eventually_eq("the history", keys, [""; 0]).await;
}

#[tokio::test]
async fn rows_are_still_claimed_while_tidying_fails() {
    let db = TestDb::new().await;
    let fleet = idle(replica(db.url(), "a", LONG)).await;
    let broken = "DROP FUNCTION pgfleet._prune_changes; UPDATE pgfleet.horizon SET marked_at = now() - interval '1 h'";
    db.client().await.batch_execute(broken).await.unwrap();

    fleet.send(Declare::new("k", "x")).await.unwrap();
    assert_eq!(holds(&fleet, &["x"]).await.health, Health::Healthy);
}
