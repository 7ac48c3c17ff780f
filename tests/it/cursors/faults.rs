//! Handlers that fail, answers that are lost, and holders and servers that die.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::processes::process::{self, Process, Signal, say};
use crate::support::fleet::holds;
use crate::support::proxy::{Loss, Proxy};

#[tokio::test]
async fn a_batch_that_fails_or_panics_or_is_kept_is_rolled_back_and_comes_again() {
    let (db, sql) = database().await;
    insert(&sql, 4).await;
    let attempts = Arc::new(AtomicU32::new(0));
    let counted = attempts.clone();
    let worker = cursor::worker(move |batch| {
        let attempt = counted.fetch_add(1, Ordering::SeqCst);
        async move {
            project(&batch).await?;
            match attempt {
                1 => return Err("the broker is down".into()),
                2 => panic!("a bug in the handler"),
                3 => drop(batch.transaction().await?.batch_execute("SELECT 1 / 0").await),
                4 => drop(tokio::spawn(async move {
                    tokio::task::yield_now().await;
                    drop(batch);
                })),
                _ => {}
            }
            Ok(())
        }
    });
    let fleet = replica(db.url(), "a", LONG).worker(eager("follow"), worker).start().await.unwrap();
    declare(&fleet, "x", Cursor::new("event").batch_size(2)).await;
    delivers(&sql, "x", 1..=4).await;
    // After its first failure, the second batch comes in two halves.
    assert_eq!(attempts.load(Ordering::SeqCst), 7);
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_batch_whose_commit_is_not_answered_does_not_come_again() {
    let (db, sql) = database().await;
    insert(&sql, 6).await;
    let proxy = Proxy::start(db.port());
    let fleet = start(replica(&db.url_via(proxy.port()), "a", LONG)).await;
    let trap = proxy.lose_reply("_commit(", Loss::Cut);
    declare(&fleet, "x", Cursor::new("event").batch_size(2)).await;
    delivers(&sql, "x", 1..=6).await;
    assert!(trap.sprung());
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_statement_that_hangs_does_not_hold_up_a_stop() {
    let (db, sql) = database().await;
    let builder = replica(db.url(), "a", LONG);
    let config = crate::support::fleet::quick(LONG).drain_timeout(LONG);
    let fleet = start(builder.config(config)).await;
    declare(&fleet, "x", Cursor::new("event")).await;
    ticks_pass(&fleet, 1).await;
    sql.batch_execute("BEGIN; LOCK event").await.unwrap();
    let waiting =
        "SELECT count(*) FROM pg_locks WHERE relation = 'event'::regclass AND NOT granted";
    eventually("a blocked tick", async || value::<i64>(&sql, waiting).await, |&n| n > 0).await;
    let stop = tokio::time::timeout(Duration::from_secs(20), fleet.shutdown());
    stop.await.expect("the pass waited for its statement's deadline").unwrap();
}

#[tokio::test]
async fn rows_are_not_skipped_when_a_crash_makes_the_server_use_transaction_ids_again() {
    // With more WAL than this, the server notes its next transaction id every 15 s.
    let server = pgfleet::testing::TempPostgres::builder()
        .setting("wal_writer_delay", "10s")
        .setting("wal_level", "minimal")
        .setting("max_wal_senders", "0")
        .setting("autovacuum", "off");
    let (mut db, sql) = with_tables(TestDb::private_with(server).await).await;
    let proxy = Proxy::start(db.port());
    let fleet = following(&db.url_via(proxy.port())).await;
    insert(&sql, 1).await;
    delivers(&sql, "x", [1]).await;
    // These never reach the disk, but the idle cursor's snapshot moves past them.
    sql.batch_execute("CHECKPOINT").await.unwrap();
    for _ in 0..100 {
        sql.batch_execute("BEGIN; SELECT pg_current_xact_id(); ROLLBACK").await.unwrap();
    }
    let used = value::<String>(&sql, "SELECT pg_snapshot_xmax(pg_current_snapshot())::text").await;
    ticks_pass(&fleet, 2).await;

    // The replica sees nothing of the outage but a dead connection.
    proxy.all().stall();
    db.server_mut().crash().unwrap();
    db.server_mut().restart().unwrap();
    let sql = db.client().await;
    let id = value::<i64>(&sql, "INSERT INTO event DEFAULT VALUES RETURNING id").await;
    let reused = format!("SELECT xid < '{used}' FROM event WHERE id = {id}");
    assert!(value::<bool>(&sql, &reused).await);
    proxy.heal();
    delivers(&sql, "x", [1, id]).await;
    fleet.shutdown().await.unwrap();
}

/// Commits `rows` rows in small transactions that dawdle, and rolls others back in between.
async fn write(sql: &Client, writer: usize, mut rows: u32, random: &mut StdRng) {
    while rows > 0 {
        let size = random.random_range(1..=50).min(rows);
        let dawdle = if random.random_ratio(1, 50) { 100 } else { random.random_range(0..8) };
        let commits = !random.random_ratio(1, 8);
        let begin = format!(
            "BEGIN; INSERT INTO event (tenant) SELECT '{writer}' FROM generate_series(1, {size})"
        );
        sql.batch_execute(&begin).await.unwrap();
        tokio::time::sleep(Duration::from_millis(dawdle)).await;
        sql.batch_execute(if commits { "COMMIT" } else { "ROLLBACK" }).await.unwrap();
        rows -= if commits { size } else { 0 };
    }
}

#[tokio::test]
async fn eight_writers_rows_are_projected_once_while_holders_are_killed() {
    const KILLS: u32 = 5;
    const ROUND: u32 = 100_000 / KILLS;
    if let Some(url) = process::role::<String>().unwrap() {
        let fleet = start(replica(&url, "doomed", Duration::from_secs(2))).await;
        declare(&fleet, "x", Cursor::new("event").batch_size(100)).await;
        holds(&fleet, &["x"]).await;
        say(&true);
        std::future::pending::<()>().await;
    }
    let (db, sql) = database().await;
    let mut writers = Vec::new();
    for seed in 0..8 {
        writers.push((db.client().await, StdRng::seed_from_u64(seed)));
    }
    let straggler = db.client().await;
    for round in 0..KILLS {
        let mut command = process::again(&db.url()).unwrap();
        let entry =
            "cursors::faults::eight_writers_rows_are_projected_once_while_holders_are_killed";
        command.args(["--exact", entry, "--nocapture"]);
        let mut holder = Process::<bool>::spawn(command).unwrap();
        within("the child to take over", holder.hear()).await.unwrap();
        // One row is sure to be in flight across the kill.
        straggler.batch_execute("BEGIN; INSERT INTO event DEFAULT VALUES").await.unwrap();
        let writing = writers.iter_mut().enumerate();
        let writing = writing.map(|(n, (sql, random))| write(sql, n, ROUND / 8, random));
        let killing = async {
            let written = "SELECT last_value FROM projection_n_seq";
            let projected = async || value::<i64>(&sql, written).await;
            let halfway = i64::from(round * ROUND + ROUND / 2);
            eventually("half of the round", projected, |&rows| rows >= halfway).await;
            holder.signal(Signal::KILL).unwrap();
        };
        tokio::join!(futures_util::future::join_all(writing), killing);
        straggler.batch_execute("COMMIT").await.unwrap();
    }
    let fleet = start(replica(db.url(), "last", LONG)).await;
    eventually_eq("the lag", async || lag(&sql, "x").await, 0).await;
    fleet.shutdown().await.unwrap();

    let count =
        async |rows: &str| value::<i64>(&sql, &format!("SELECT count(*) FROM ({rows}) r")).await;
    assert_eq!(count("SELECT FROM event").await, 100_005);
    assert_eq!(count("SELECT FROM projection").await, 100_005);
    assert_eq!(count("SELECT id FROM event EXCEPT SELECT id FROM projection").await, 0);
    assert!(count("SELECT DISTINCT token FROM projection").await >= KILLS.into());
    let out_of_order = |within: &str| {
        format!(
            "SELECT FROM (SELECT id < lag(id) OVER ({within} ORDER BY n) AS late
                          FROM projection JOIN event USING (id)) r WHERE late"
        )
    };
    assert!(count(&out_of_order("")).await > 0, "no transaction committed late");
    assert_eq!(count(&out_of_order("PARTITION BY tenant")).await, 0);
}

#[tokio::test]
async fn a_wake_after_a_failed_batch_finds_the_rows_that_came_since() {
    let (db, sql) = database().await;
    insert(&sql, 1).await;
    sql.batch_execute("ALTER TABLE projection ADD CONSTRAINT closed CHECK (false)").await.unwrap();
    let fleet = start(replica(db.url(), "a", LONG)).await;
    let hourly = Declare::new("follow", "x").poll_rate(std::time::Duration::from_secs(3600));
    fleet.send(hourly.config(Cursor::new("event"))).await.unwrap();
    let failures = async || value::<i64>(&sql, "SELECT failures FROM pgfleet.worker_state").await;
    eventually_eq("the failures", failures, 1).await;

    insert(&sql, 1).await;
    let mend = "ALTER TABLE projection DROP CONSTRAINT closed; SELECT pgfleet.wake('follow', 'x')";
    sql.batch_execute(mend).await.unwrap();
    delivers(&sql, "x", 1..=2).await;
}
