//! What a cursor costs, counted in statements and in rows read rather than in time.

use super::*;
use crate::support::proxy::Proxy;

/// How many rows and index entries of the table have been read, once the readers have left.
async fn reads(sql: &Client, table: &str) -> i64 {
    let others = "SELECT count(*) FROM pg_stat_activity
                  WHERE datname = current_database() AND pid <> pg_backend_pid() AND usesysid IS NOT NULL";
    eventually_eq("other connections", async || value::<i64>(sql, others).await, 0).await;
    let count = format!("SELECT (SELECT seq_tup_read FROM pg_stat_user_tables WHERE relname = '{table}')
                      + (SELECT sum(idx_tup_read)::bigint FROM pg_stat_user_indexes WHERE relname = '{table}')");
    // Before Postgres 15 the counts arrive by way of another process.
    let mut last = -1;
    let settled = async || {
        tokio::time::sleep(Duration::from_millis(300)).await;
        let now = value::<i64>(sql, &count).await;
        Some(now).filter(|&now| std::mem::replace(&mut last, now) == now)
    };
    eventually("the statistics to settle", settled, Option::is_some).await.unwrap()
}

#[tokio::test]
async fn an_idle_tick_is_one_statement_and_writes_nothing() {
    let (db, sql) = database().await;
    insert(&sql, 3).await;
    // Only passes go through the proxy.
    let proxy = Proxy::start(db.port());
    let through = Fleet::builder(db.url_via(proxy.port())).listen(false).start().await.unwrap();
    let fleet = start(replica(db.url(), "a", LONG).pool(through.pool().clone())).await;
    let row = Declare::new("follow", "x").poll_rate(Duration::from_secs(3600));
    fleet.send(row.config(Cursor::new("event").filter("tenant", "a"))).await.unwrap();
    delivers(&sql, "x", 1..=3).await;
    let idle_after = async |ticks| {
        let instance = async || crate::support::fleet::status(&fleet).await.instances.remove(0);
        eventually("the pass to end", instance, |row| row.ticks == ticks && !row.busy).await;
    };
    idle_after(1).await;

    // Every statement outside a transaction ends in the protocol's Sync message.
    let sent = || (proxy.requests(b"S\0\0\0\x04"), proxy.requests("BEGIN"));
    let (statements, transactions) = sent();
    for ticks in 2..=6 {
        sql.batch_execute(
            "INSERT INTO event (tenant) VALUES ('b'); SELECT pgfleet.wake('follow', 'x')",
        )
        .await
        .unwrap();
        idle_after(ticks).await;
    }
    assert_eq!(sent(), (statements + 5, transactions));
    fleet.shutdown().await.unwrap();
    through.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_backlog_drains_at_once_and_reads_each_row_a_few_times_whatever_the_statistics() {
    let fills = [
        "INSERT INTO event SELECT FROM generate_series(1, 30000)",
        // Statistics that are stale, and more gaps than one listing holds.
        "INSERT INTO event DEFAULT VALUES; ANALYZE event;
         INSERT INTO event (id) SELECT generate_series(3, 140000, 2)",
        "INSERT INTO event DEFAULT VALUES; ANALYZE event;
         INSERT INTO event (id) SELECT generate_series(3, 1500000, 100)",
    ];
    for fill in fills {
        let (db, sql) = database().await;
        sql.batch_execute(fill).await.unwrap();
        let ids =
            value::<Vec<i64>>(&db.client().await, "SELECT array_agg(id ORDER BY id) FROM event")
                .await;
        let before = reads(&sql, "event").await;
        let fleet = start(replica(db.url(), "a", LONG)).await;
        let row = Declare::new("follow", "x").poll_rate(Duration::from_secs(3600));
        fleet.send(row.config(Cursor::new("event").batch_size(1000))).await.unwrap();
        delivers(&sql, "x", ids.iter().copied()).await;
        fleet.shutdown().await.unwrap();
        let per_row = (reads(&sql, "event").await - before) / ids.len() as i64;
        assert!((2..=6).contains(&per_row), "{per_row} reads for each row of {fill}");
    }
}

/// A cursor that starts at the present reads so many of the newest ids, once.
const READ_AT_THE_FIRST_TICK: i64 = 10_000;

#[tokio::test]
async fn a_small_window_or_a_selective_filter_does_not_read_the_big_table_around_it() {
    for analyze in ["", "ANALYZE event"] {
        let (db, sql) = database().await;
        let (setup, slow) = (db.client().await, db.client().await);
        slow.batch_execute("BEGIN; INSERT INTO event (tenant) VALUES ('rare')").await.unwrap();
        insert(&setup, 50_000).await;
        setup.batch_execute(analyze).await.unwrap();
        let fleet = start(replica(db.url(), "a", LONG)).await;
        declare(&fleet, "x", Cursor::new("event").start(Start::Present).batch_size(2)).await;
        declare(
            &fleet,
            "rare",
            Cursor::new("event").start(Start::Present).filter("tenant", "rare"),
        )
        .await;
        let started = async || value::<i64>(&sql, "SELECT count(*) FROM pgfleet.checkpoint").await;
        eventually_eq("checkpoints", started, 2).await;
        ticks_pass(&fleet, 10).await;
        slow.batch_execute("INSERT INTO event (tenant) VALUES ('rare'); COMMIT").await.unwrap();
        delivers(&sql, "x", [1, 50_002]).await;
        delivers(&sql, "rare", [1, 50_002]).await;
        fleet.shutdown().await.unwrap();
        drop((setup, slow));
        let read = reads(&sql, "event").await - 2 * READ_AT_THE_FIRST_TICK;
        assert!((4..1000).contains(&read), "{read} reads after {analyze:?}");
    }
}

#[tokio::test]
async fn a_backlog_yields_to_a_stop_and_the_next_holder_carries_on_inside_the_window() {
    let (db, sql) = database().await;
    insert(&sql, 100).await;
    let worker = cursor::worker(|batch| async move {
        project(&batch).await?;
        if batch.rows()[0].id == 11 {
            batch.tick().cancelled().await;
        }
        Ok(())
    });
    let a = replica(db.url(), "a", LONG).worker(eager("follow"), worker).start().await.unwrap();
    declare(&a, "x", Cursor::new("event").batch_size(10)).await;
    delivers(&sql, "x", 1..=10).await;
    a.shutdown().await.unwrap();
    assert!(delivered(&sql, "x").await.len() <= 20);

    insert(&sql, 1).await;
    let b = start(replica(db.url(), "b", LONG)).await;
    delivers(&sql, "x", 1..=101).await;
    b.shutdown().await.unwrap();
}

#[tokio::test]
async fn checking_a_new_partition_does_not_read_the_others() {
    let (db, sql) = super::partitions::partitioned().await;
    insert(&db.client().await, 20_000).await;
    let fleet = start(replica(db.url(), "a", LONG)).await;
    declare(&fleet, "x", Cursor::new("event").start(Start::Present)).await;
    let started = async || value::<i64>(&sql, "SELECT count(*) FROM pgfleet.checkpoint").await;
    eventually_eq("the checkpoint", started, 1).await;
    let grow = "CREATE TABLE second PARTITION OF event FOR VALUES IN ('b');
                INSERT INTO event (tenant) VALUES ('b')";
    sql.batch_execute(grow).await.unwrap();
    delivers(&sql, "x", [20_003]).await;
    fleet.shutdown().await.unwrap();
    let read = reads(&sql, "first").await - READ_AT_THE_FIRST_TICK;
    assert!(read < 1000, "{read} reads");
}
