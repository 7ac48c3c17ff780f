//! The public views, and the public functions for operators.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use pgfleet::testing::TestInstance;
use pgfleet::{
    Builder, Declare, Fleet, Kind, MANAGER_KIND, RetryAfter, Suspend, Target, Tick, Wake,
};
use tokio_postgres::Client;

use crate::support::db::TestDb;
use crate::support::fleet::{LONG, holds, replica, value};
use crate::support::wait::eventually_eq;

fn idle(db: &TestDb, name: &str) -> Builder {
    replica(db.url(), name, LONG).worker_fn("sync", |_: Tick| async { Ok(()) })
}

/// A claim that no fleet stands behind, so that nothing renews or sweeps its lease.
async fn hold(db: &TestDb, name: &str, row: Declare) -> TestInstance {
    TestInstance::claim(idle(db, name), row).await.unwrap()
}

async fn expire(sql: &Client, name: &str) {
    let expire = "UPDATE pgfleet.lease SET expires_at = clock_timestamp() WHERE name = $1";
    assert_eq!(sql.execute(expire, &[&name]).await.unwrap(), 1);
}

async fn activate(sql: &Client, name: &str) {
    let activate = "UPDATE pgfleet.lease SET active_since = clock_timestamp() WHERE name = $1";
    assert_eq!(sql.execute(activate, &[&name]).await.unwrap(), 1);
}

async fn states(sql: &Client) -> String {
    let line = "concat_ws(' ', key, state, nullif(array_to_string(holders, '+'), ''))";
    let all = format!("SELECT string_agg({line}, ', ' ORDER BY key) FROM pgfleet.worker_state");
    value(sql, &all).await
}

async fn since(sql: &Client, key: &str) -> SystemTime {
    value(sql, &format!("SELECT since FROM pgfleet.worker_state WHERE key = '{key}'")).await
}

async fn now(sql: &Client) -> SystemTime {
    value(sql, "SELECT clock_timestamp()").await
}

#[tokio::test]
async fn an_old_failure_on_a_slot_with_no_holder_does_not_hide_that_the_row_is_short() {
    let db = TestDb::new().await;
    let (sql, _held) =
        (db.client().await, hold(&db, "a", Declare::new("sync", "x").target(2)).await);
    let fail = "INSERT INTO pgfleet.slot (worker_id, slot, kind, failures)
                SELECT id, $1::integer, kind, 5 FROM pgfleet.worker WHERE key = 'x'
                ON CONFLICT (worker_id, slot) DO UPDATE SET failures = excluded.failures";
    for (slot, expected) in [(1, "x short a"), (0, "x failing a")] {
        sql.execute(fail, &[&slot]).await.unwrap();
        assert_eq!(states(&sql).await, expected);
    }
}

#[tokio::test]
async fn each_row_has_the_first_state_that_fits() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let fleet = idle(&db, "a").scope("eu").start().await.unwrap();
    let rows = [
        Declare::new("sync", "1"),
        Declare::new("sync", "2").target(2),
        Declare::new("sync", "3").target(Target::NoLimit),
        Declare::new("sync", "4").target(0),
        Declare::new("sync", "5").target(0),
        Declare::new("sync", "6").scope("us"),
        Declare::new("mail", "7"),
    ];
    fleet.send(Declare::many(rows)).await.unwrap();
    let before = now(&sql).await;
    fleet.send(Suspend::new("sync", "5")).await.unwrap();
    holds(&fleet, &["1", "2", "3"]).await;
    assert_eq!(
        states(&sql).await,
        "1 running a, 2 short a, 3 running a, 4 disabled, 5 suspended, 6 unserved, 7 unserved"
    );
    assert!(since(&sql, "7").await < before && before < since(&sql, "5").await);
    let claimed = "SELECT claimed_at FROM pgfleet.instance WHERE key = '1'";
    assert_eq!(since(&sql, "1").await, value::<SystemTime>(&sql, claimed).await);

    // With no manager allowed, the replica stands by: it could run the rows, and does not.
    let before = now(&sql).await;
    fleet.send(Declare::new(MANAGER_KIND, "eu").target(0)).await.unwrap();
    let short = "1 short, 2 short, 3 short, 4 disabled, 5 suspended, 6 unserved, 7 unserved";
    eventually_eq("the states", async || states(&sql).await, short).await;
    assert!(since(&sql, "1").await > before);
    let standing = async || value::<String>(&sql, "SELECT state FROM pgfleet.replica").await;
    eventually_eq("the replica", standing, "standby").await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_row_is_failing_since_its_first_failure_and_keeps_its_error_afterwards() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let broken = Arc::new(AtomicBool::new(true));
    let is_broken = broken.clone();
    let pass = move |_: Tick| {
        let error = RetryAfter::new(Duration::from_millis(1), "busy");
        std::future::ready(if is_broken.load(Ordering::SeqCst) {
            Err(error.into())
        } else {
            Ok(())
        })
    };
    let fleet = replica(db.url(), "a", LONG).worker_fn("sync", pass).start().await.unwrap();
    fleet.send(Declare::new("sync", "x").poll_rate(Duration::from_millis(10))).await.unwrap();
    eventually_eq("the state", async || states(&sql).await, "x failing a").await;
    let first = since(&sql, "x").await;
    let again = "SELECT failures > 1 AND last_error_at > since FROM pgfleet.worker_state";
    eventually_eq("a second failure", async || value::<bool>(&sql, again).await, true).await;
    assert_eq!(since(&sql, "x").await, first);

    broken.store(false, Ordering::SeqCst);
    fleet.send(Wake::new("sync", "x")).await.unwrap();
    eventually_eq("the state", async || states(&sql).await, "x running a").await;
    assert!(since(&sql, "x").await > first);
    let record = "SELECT failures || ' ' || last_error FROM pgfleet.worker_state";
    assert_eq!(value::<String>(&sql, record).await, "0 retry after 1ms: busy");
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn the_views_are_true_with_no_replica_left_to_sweep() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let _a = hold(&db, "a", Declare::new("sync", "x").target(2)).await;
    let _b = hold(&db, "b", Declare::new("sync", "x")).await;
    assert_eq!(states(&sql).await, "x running a+b");
    expire(&sql, "a").await;
    assert_eq!(states(&sql).await, "x short b");
    expire(&sql, "b").await;
    assert_eq!(states(&sql).await, "x unserved");

    let last = value::<SystemTime>(&sql, "SELECT max(expires_at) FROM pgfleet.replica").await;
    assert_eq!(since(&sql, "x").await, last);
    let replicas = "SELECT string_agg(state || ' ' || instances, ', ') FROM pgfleet.replica";
    assert_eq!(value::<String>(&sql, replicas).await, "expired 0, expired 0");
    let loads = "SELECT bool_and(weight = '{}' AND load = '{}') FROM pgfleet.replica";
    assert!(value::<bool>(&sql, loads).await);
    assert_eq!(value::<i64>(&sql, "SELECT count(*) FROM pgfleet.instance").await, 0);
    assert_eq!(value::<i64>(&sql, "SELECT pgfleet.drain('a')").await, 0);
}

#[tokio::test]
async fn a_row_with_no_limit_follows_the_live_replicas() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let everywhere = || Declare::new("sync", "x").target(Target::NoLimit);
    let _a = hold(&db, "a", everywhere()).await;
    let _b = hold(&db, "b", everywhere()).await;
    let _c = hold(&db, "c", Declare::new("sync", "y")).await;
    activate(&sql, "a").await;
    activate(&sql, "b").await;
    assert_eq!(states(&sql).await, "x running b+a, y running c");

    let before = now(&sql).await;
    activate(&sql, "c").await;
    assert_eq!(states(&sql).await, "x short b+a, y running c");
    assert!(since(&sql, "x").await > before);
    expire(&sql, "c").await;

    let fail = "UPDATE pgfleet.slot SET failures = 1
                WHERE token = (SELECT token FROM pgfleet.instance WHERE replica = 'b')";
    sql.batch_execute(fail).await.unwrap();
    assert_eq!(states(&sql).await, "x failing b+a, y short");
    expire(&sql, "b").await;
    assert_eq!(states(&sql).await, "x running a, y short");
}

#[tokio::test]
async fn a_waiting_row_has_the_reason_of_the_replica_that_comes_nearest_to_taking_it() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let reason = async || {
        let row =
            "SELECT concat_ws(' ', state, wait_reason) FROM pgfleet.worker_state WHERE key = 'x'";
        value::<String>(&sql, row).await
    };
    let change = async |columns: &str| {
        let update = format!("UPDATE pgfleet.worker SET {columns} WHERE key = 'x'");
        sql.batch_execute(&update).await.unwrap();
    };
    let in_eu = async |name, row| {
        TestInstance::claim(idle(&db, name).label("region", "eu"), row).await.unwrap()
    };
    let elsewhere = idle(&db, "far").scope("us").label("region", "eu").start().await.unwrap();
    let row = Declare::new("sync", "x").scope("eu").requires([("region", "eu")]).weight(5);
    elsewhere.send(row).await.unwrap();
    assert_eq!(reason().await, "unserved no_replica");
    let _bare = hold(&db, "bare", Declare::new("sync", "y").scope("eu")).await;
    activate(&sql, "bare").await;
    assert_eq!(reason().await, "unserved missing_labels");
    let _idle = in_eu("idle", Declare::new("sync", "z").scope("eu")).await;
    assert_eq!(reason().await, "short standby");

    let small = replica(db.url(), "small", LONG).label("region", "eu");
    let small = small.worker_fn(Kind::new("sync").max_weight(4), async |_: Tick| Ok(()));
    let small = small.start().await.unwrap();
    assert_eq!(reason().await, "short no_room");
    activate(&sql, "idle").await;
    assert_eq!(reason().await, "short pending");
    let _holder = in_eu("holder", Declare::new("sync", "x")).await;
    assert_eq!(reason().await, "running");

    // The holder itself is no candidate for the second slot.
    change("target = 2").await;
    expire(&sql, "idle").await;
    activate(&sql, "holder").await;
    assert_eq!(reason().await, "short no_room");
    small.shutdown().await.unwrap();
    assert_eq!(reason().await, "short missing_labels");
    // With no limit, it is short of no replica that lacks its labels.
    change("target = NULL").await;
    assert_eq!(reason().await, "running");
    change("target = 2").await;
    expire(&sql, "bare").await;
    assert_eq!(reason().await, "short no_replica");
    change("suspended = true").await;
    assert_eq!(reason().await, "suspended");
    elsewhere.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_row_is_unserved_since_it_came_to_require_a_label() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let _a = hold(&db, "a", Declare::new("sync", "x")).await;
    sql.batch_execute("INSERT INTO pgfleet.worker (kind, key) VALUES ('sync', 'y')").await.unwrap();
    let before = now(&sql).await;
    let require = r#"UPDATE pgfleet.worker SET requires = '{"gpu": "yes"}' WHERE key = 'y'"#;
    sql.batch_execute(require).await.unwrap();
    assert_eq!(states(&sql).await, "x running a, y unserved");
    assert!(since(&sql, "y").await > before);
}

#[tokio::test]
async fn a_claim_shows_once_whether_its_row_is_there_removed_or_restored() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let _a = hold(&db, "a", Declare::new("sync", "x")).await;
    let shown = async || {
        let both = "SELECT string_agg(line, ', ' ORDER BY line) FROM (
                        SELECT concat_ws(' ', key, replica, event) AS line FROM pgfleet.history
                        UNION ALL SELECT concat_ws(' ', key, replica, 'removed', removed) FROM pgfleet.instance) lines";
        value::<String>(&sql, both).await
    };
    assert_eq!(shown().await, "x a claimed, x a removed f");
    sql.batch_execute(
        "INSERT INTO pgfleet.worker_removal SELECT id, kind, key FROM pgfleet.worker",
    )
    .await
    .unwrap();
    assert_eq!(shown().await, "x a claimed, x a removed f");
    sql.batch_execute("DELETE FROM pgfleet.worker").await.unwrap();
    assert_eq!(shown().await, "x a claimed, x a removed t");
}

#[tokio::test]
async fn a_claim_that_was_lost_by_its_rows_removal_ends_as_removed() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let kept = hold(&db, "a", Declare::new("sync", "kept")).await;
    let gone = hold(&db, "b", Declare::new("sync", "gone")).await;
    sql.batch_execute("DELETE FROM pgfleet.worker WHERE key = 'gone'").await.unwrap();
    gone.lose_claim().await.unwrap();
    kept.lose_claim().await.unwrap();
    let reasons =
        "SELECT string_agg(key || ': ' || reason, ', ' ORDER BY key) FROM pgfleet.history";
    assert_eq!(value::<String>(&sql, reasons).await, "gone: removed, kept: claim lost");
}

#[tokio::test]
async fn the_runs_are_read_once_though_their_table_was_empty_when_the_statement_was_planned() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let _a = hold(&db, "a", Declare::new("sync", "x")).await;
    let rows =
        "INSERT INTO pgfleet.worker (kind, key) SELECT 'sync', n FROM generate_series(1, 2000) n";
    for statement in [rows, "VACUUM ANALYZE pgfleet.worker, pgfleet.recent_success"] {
        sql.batch_execute(statement).await.unwrap();
    }
    sql.batch_execute("BEGIN; DECLARE runs CURSOR FOR SELECT count(*) FROM pgfleet.run")
        .await
        .unwrap();
    let first_runs = "INSERT INTO pgfleet.recent_success
                      SELECT id, 0, 1, 1, ARRAY[now()], '{1}', '{a}' FROM pgfleet.worker";
    db.client().await.batch_execute(first_runs).await.unwrap();
    assert_eq!(value::<i64>(&sql, "FETCH runs").await, 0);
    let scans = "SELECT pg_stat_get_xact_numscans('pgfleet.recent_success'::regclass)";
    assert_eq!(value::<i64>(&sql, scans).await, 1);
}

#[tokio::test]
async fn one_row_and_one_page_of_a_view_read_few_pages_of_the_tables() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let _a = hold(&db, "a", Declare::new("sync", "x")).await;
    let fill = "
        SET search_path = pgfleet;
        INSERT INTO worker (kind, key) SELECT 'sync', n FROM generate_series(1, 30000) n;
        INSERT INTO claim_log (claimed_at, token, slot, event, kind, key)
            SELECT clock_timestamp(), -id, 0, 'released', kind, key FROM worker;
        INSERT INTO slot (worker_id, slot, kind, token, lease_id)
            SELECT id, 0, kind, id, (SELECT id FROM lease) FROM worker WHERE key <> 'x';
        INSERT INTO recent_success SELECT id, 0, 1, 1, ARRAY[now()], '{1}', '{a}' FROM worker;
        ANALYZE worker, slot, claim_log, recent_success";
    sql.batch_execute(fill).await.unwrap();
    for view in ["instance", "history", "worker_state", "run"] {
        let order = if view == "history" { "at DESC, token DESC" } else { "kind, key" };
        for choice in ["WHERE kind = 'sync' AND key = '7'", &format!("ORDER BY {order} LIMIT 5")] {
            let explain =
                format!("EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) SELECT * FROM {view} {choice}");
            let plan = &value::<serde_json::Value>(&sql, &explain).await[0]["Plan"];
            let pages = |what| plan[format!("Shared {what} Blocks")].as_u64().unwrap();
            // The smallest of the tables has over 400.
            assert!(pages("Hit") + pages("Read") < 250, "{view} {choice}: {plan:#}");
        }
    }
}

#[tokio::test]
async fn drain_reaches_every_live_replica_of_the_name() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let twins = [idle(&db, "a").start().await.unwrap(), idle(&db, "a").start().await.unwrap()];
    twins[0].send(Declare::new("sync", "x").target(2)).await.unwrap();
    eventually_eq("the state", async || states(&sql).await, "x running a+a").await;

    assert_eq!(value::<i64>(&sql, "SELECT pgfleet.drain('b')").await, 0);
    assert_eq!(value::<i64>(&sql, "SELECT pgfleet.drain('a')").await, 2);
    eventually_eq("the state", async || states(&sql).await, "x unserved").await;
    let reasons = "SELECT string_agg(reason, ' ') FROM pgfleet.history WHERE event = 'released'";
    assert_eq!(value::<String>(&sql, reasons).await, "drain drain");
    for fleet in twins.iter().map(Fleet::shutdown) {
        fleet.await.unwrap();
    }
}

#[tokio::test]
async fn set_checkpoint_waits_for_the_holder_to_be_gone() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let held = hold(&db, "a", Declare::new("sync", "x")).await;
    let token: i64 = value(&sql, "SELECT token FROM pgfleet.instance").await;
    let outcome =
        async |call: &str| match sql.batch_execute(&format!("SELECT pgfleet.{call}")).await {
            Ok(()) => "ok".to_owned(),
            Err(error) => error.code().unwrap().code().to_owned(),
        };
    assert_eq!(outcome("set_checkpoint('sync', 'y', '1')").await, "P0002");
    assert_eq!(outcome("set_checkpoint('sync', 'x', '1', -1)").await, "22023");
    assert_eq!(outcome("set_checkpoint('sync', 'x', '1')").await, "55000");
    sql.batch_execute("UPDATE pgfleet.worker SET suspended = true").await.unwrap();
    assert_eq!(outcome("set_checkpoint('sync', 'x', '1')").await, "55006");

    // A holder that is only frozen must not overwrite the new value later.
    expire(&sql, "a").await;
    assert_eq!(outcome("set_checkpoint('sync', 'x', '1')").await, "ok");
    assert_eq!(outcome(&format!("save_checkpoint({token}, '2')")).await, "PF001");
    assert_eq!(outcome("set_checkpoint('sync', 'x', '3', slot => 1)").await, "22023");
    sql.batch_execute("UPDATE pgfleet.worker SET target = 2").await.unwrap();
    assert_eq!(outcome("set_checkpoint('sync', 'x', '3', slot => 1)").await, "ok");
    assert_eq!(held.checkpoint().await.unwrap(), Some(1));
    assert_eq!(outcome("set_checkpoint('sync', 'x', NULL)").await, "ok");
    let left = "SELECT string_agg(slot || '=' || value::text, ' ') FROM pgfleet.checkpoint";
    assert_eq!(value::<String>(&sql, left).await, "1=3");
}
