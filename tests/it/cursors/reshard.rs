//! Changing the number of a cursor's shards.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pgfleet::{Error, Remove, Resume, Suspend};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::restore::restore;
use super::shards::{TENANTS, all_delivered_once, declare_shards};
use super::*;

async fn reshard(url: &str, of: u32) -> Result<bool, Error> {
    // An app may call it from any task, so its future must be `Send`.
    fn send<F: Future + Send>(future: F) -> F {
        future
    }
    send(cursor::reshard(&mut connect(url).await, "pgfleet", "follow", "x", "tenant", of)).await
}

async fn insert_many_tenants(sql: &Client, rows: u32) {
    let insert =
        format!("INSERT INTO event (tenant) SELECT n % 23 FROM generate_series(1, {rows}) n");
    sql.batch_execute(&insert).await.unwrap();
}

async fn keys(sql: &Client, condition: &str) -> Vec<String> {
    let keys = format!(
        "SELECT key FROM pgfleet.worker WHERE kind = 'follow' AND {condition} ORDER BY key"
    );
    value(sql, &format!("SELECT ARRAY({keys})")).await
}

async fn total_lag(sql: &Client) -> i64 {
    let mut total = 0;
    for key in keys(sql, "true").await {
        total += lag(sql, &key).await as i64;
    }
    total
}

/// Checks that the rows of each tenant, apart from `late`, were delivered in the order of their ids.
async fn each_tenant_is_in_order(sql: &Client) {
    let swapped = "SELECT ARRAY(SELECT id FROM (
        SELECT id, lag(id) OVER (PARTITION BY tenant ORDER BY n) AS before
        FROM projection JOIN event USING (id) WHERE tenant <> 'late') pairs WHERE id < before)";
    assert_eq!(value::<Vec<i64>>(sql, swapped).await, [0; 0]);
}

#[tokio::test]
async fn shards_grow_and_shrink_under_writers_with_every_row_once_and_each_key_in_order() {
    let (db, sql) = database().await;
    let (a, b) =
        tokio::join!(start(replica(db.url(), "a", LONG)), start(replica(db.url(), "b", LONG)));
    insert_many_tenants(&sql, 300).await;
    declare(&a, "x", Cursor::new("event").batch_size(7)).await;
    let (done, writer, slow) = (AtomicBool::new(false), db.client().await, db.client().await);
    let write = async {
        while !done.load(Ordering::Relaxed) {
            insert_many_tenants(&writer, 23).await;
            tokio::time::sleep(FAST * 3).await;
        }
    };
    let change = async {
        for of in [3, 6, 4, 1, 5] {
            let count = async || value::<i64>(&sql, "SELECT count(*) FROM projection").await;
            let before = count().await;
            slow.batch_execute("BEGIN; INSERT INTO event (tenant) VALUES ('late')").await.unwrap();
            eventually("some progress", count, |&now| now > before + 40).await;
            // Every replica may ask for it at its start.
            let (one, other) = tokio::join!(reshard(db.url(), of), reshard(db.url(), of));
            assert_ne!(one.unwrap(), other.unwrap());
            slow.batch_execute("COMMIT").await.unwrap();
            assert_eq!(keys(&sql, "NOT suspended").await.len(), of as usize);
        }
        done.store(true, Ordering::Relaxed);
    };
    tokio::join!(write, change);
    all_delivered_once(&sql).await;
    each_tenant_is_in_order(&sql).await;

    let inherits = "SELECT count(*) FROM pgfleet.checkpoint WHERE value ? 'inherited'";
    eventually_eq("the old positions", async || value::<i64>(&sql, inherits).await, 0).await;
    let rows = value::<i64>(&sql, "SELECT count(*) FROM event").await;
    assert_eq!(passed(&sql).await.len() as i64, rows);
    a.shutdown().await.unwrap();
    b.shutdown().await.unwrap();
}

/// Leaves three shards with no replica: one done, one halfway through a window, one yet to run.
async fn uneven_shards(db: &TestDb, sql: &Client) -> i64 {
    insert_many_tenants(sql, 200).await;
    let worker = cursor::worker(|batch: Batch<Event>| async move {
        let is_stuck = batch.key() == "x/1" && batch.rows()[0].id > 100;
        if is_stuck { Err("stuck".into()) } else { project(&batch).await }
    });
    let fleet = replica(db.url(), "a", LONG).worker(eager("follow"), worker).start().await.unwrap();
    let shards = Cursor::new("event").batch_size(5).shards("follow", "x", "tenant", 3);
    let shards = shards.zip([1, 1, 0]).map(|(row, target)| row.poll_rate(FAST).target(target));
    fleet.send(Declare::many(shards)).await.unwrap();
    fails_with(sql, "x/1", "stuck").await;
    eventually_eq("the first shard's lag", async || lag(sql, "x/0").await, 0).await;
    fleet.shutdown().await.unwrap();
    sql.batch_execute("UPDATE pgfleet.worker SET target = 1 WHERE key = 'x/2'").await.unwrap();
    insert_many_tenants(sql, 30).await;
    230 - value::<i64>(sql, "SELECT count(*) FROM projection").await
}

#[tokio::test]
async fn shards_at_different_places_are_changed_again_and_again_with_no_replica_up() {
    let (db, sql) = database().await;
    let waiting = uneven_shards(&db, &sql).await;
    let mut client = db.client().await;
    for (by, of) in [("tenant", 6), ("id", 5), ("tenant", 3), ("tenant", 2)] {
        assert_eq!(cursor::reshard(&mut client, "pgfleet", "follow", "x", by, of).await, Ok(true));
        assert_eq!(total_lag(&sql).await, waiting, "{of} by {by}");
        let delivered: Vec<i64> = value(&sql, "SELECT array_agg(id) FROM projection").await;
        assert!(passed(&sql).await.iter().all(|id| delivered.contains(id)));
    }
    assert_eq!(reshard(db.url(), 2).await, Ok(false));
    let fleet = start(replica(db.url(), "b", LONG)).await;
    all_delivered_once(&sql).await;
    each_tenant_is_in_order(&sql).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_restore_just_before_or_after_a_change_loses_and_repeats_nothing() {
    for ids_rise in [true, false] {
        let (old, new) = tokio::join!(TestDb::private(), TestDb::private());
        let (old, sql) = with_tables(old).await;
        if !ids_rise {
            sql.batch_execute("ALTER TABLE event ALTER id SET CYCLE").await.unwrap();
        }
        use_transaction_ids(&sql, 1500).await;
        let waiting = uneven_shards(&old, &sql).await;
        reshard(old.url(), 4).await.unwrap();

        let url = restore(&old, &new, "copy").await;
        let sql = connect(&url).await;
        insert_many_tenants(&sql, 30).await;
        assert_eq!(total_lag(&sql).await, waiting + 30);
        let refusal = reshard(&url, 3).await.unwrap_err().to_string();
        assert!(refusal.contains("yet to catch up after a restore"), "{refusal}");
        let fleet = start(replica(&url, "b", LONG)).await;
        all_delivered_once(&sql).await;

        // Each shard now goes by an id of its own, below which rows are the old cluster's.
        let after_ids = "SELECT count(DISTINCT value -> 'after_id') FROM pgfleet.checkpoint";
        assert!(value::<i64>(&sql, after_ids).await > 1);
        eventually("the change", async || reshard(&url, 3).await, Result::is_ok).await.unwrap();
        insert_many_tenants(&sql, 30).await;
        all_delivered_once(&sql).await;
        use_transaction_ids(&sql, 2000).await;
        insert_many_tenants(&sql, 30).await;
        all_delivered_once(&sql).await;
        each_tenant_is_in_order(&sql).await;
        fleet.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn an_id_that_one_shard_was_told_to_skip_to_skips_no_row_of_another() {
    let (db, sql) = with_tables(TestDb::private().await).await;
    let fleet = start(replica(db.url(), "a", LONG)).await;
    let slow = db.client().await;
    slow.batch_execute("BEGIN; INSERT INTO event (tenant) VALUES ('f')").await.unwrap();
    sql.batch_execute(TENANTS).await.unwrap();
    declare_shards(&fleet, Cursor::new("event"), 2).await;
    all_delivered_once(&sql).await;
    set_checkpoint(&sql, "x/1", r#"'{"after_id": 5}'"#).await;
    let has_run = "SELECT value ->> 'seen' IS NOT NULL FROM pgfleet.checkpoint WHERE key = 'x/1'";
    eventually_eq("the shard to run", async || value::<bool>(&sql, has_run).await, true).await;
    fleet.shutdown().await.unwrap();

    // Row 1 is the other shard's. The change waits for its commit, and then sees that it would be lost.
    let mut change = std::pin::pin!(reshard(db.url(), 3));
    assert!(timeout(Duration::from_secs(2), &mut change).await.is_err());
    slow.batch_execute("COMMIT").await.unwrap();
    let refusal = change.await.unwrap_err().to_string();
    assert!(refusal.contains("\"x/0\"") && refusal.contains("yet to catch up"), "{refusal}");
    assert_eq!(keys(&sql, "NOT suspended").await, ["x/0", "x/1"]);

    let fleet = start(replica(db.url(), "b", LONG)).await;
    all_delivered_once(&sql).await;
    assert_eq!(reshard(db.url(), 3).await, Ok(true));
    sql.batch_execute(TENANTS).await.unwrap();
    all_delivered_once(&sql).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_change_waits_for_a_running_batch_and_is_finished_by_the_next_call_if_dropped() {
    let (db, sql) = database().await;
    sql.batch_execute(TENANTS).await.unwrap();
    let (gate, (sender, mut begun)) =
        (Arc::new(Semaphore::new(0)), tokio::sync::mpsc::unbounded_channel());
    let held = gate.clone();
    let worker = cursor::worker(move |batch| {
        let (gate, _) = (held.clone(), sender.send(()));
        async move {
            project(&batch).await?;
            Ok(gate.acquire().await.map(drop)?)
        }
    });
    let fleet = replica(db.url(), "a", LONG).worker(eager("follow"), worker).start().await.unwrap();
    declare(&fleet, "x", Cursor::new("event")).await;
    within("a batch", begun.recv()).await;
    tokio::select! {
        outcome = reshard(db.url(), 2) => panic!("it did not wait: {outcome:?}"),
        () = async {
            eventually_eq("a suspension", async || keys(&sql, "suspended").await, ["x"]).await;
            tokio::time::sleep(Duration::from_millis(500)).await;
        } => {}
    }
    assert_eq!(keys(&sql, "suspended_reason = 'resharding'").await, ["x"]);
    gate.add_permits(10);
    assert_eq!(reshard(db.url(), 2).await, Ok(true));
    sql.batch_execute(TENANTS).await.unwrap();
    all_delivered_once(&sql).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_commit_of_a_holder_whose_lease_has_expired_is_not_overlooked() {
    let (db, sql) = database().await;
    sql.batch_execute(TENANTS).await.unwrap();
    let fleet = following(db.url()).await;
    delivers(&sql, "x", 1..=4).await;
    fleet.shutdown().await.unwrap();
    // The holder is past the fence, which locks its row, with a batch that an older checkpoint lacks.
    let holder = db.client().await;
    let newest: String = value(&sql, "SELECT value::text FROM pgfleet.checkpoint").await;
    set_checkpoint(&sql, "x", "NULL").await;
    sql.batch_execute("UPDATE pgfleet.worker SET suspended = true, suspended_reason = 'resharding' WHERE key = 'x'")
        .await
        .unwrap();
    let commit_soon = format!(
        "BEGIN; INSERT INTO pgfleet.saved_checkpoint (worker_id, slot, value)
         SELECT id, 0, '{newest}' FROM pgfleet.worker WHERE key = 'x' FOR KEY SHARE"
    );
    holder.batch_execute(&commit_soon).await.unwrap();
    let commit = async {
        let waits = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
        eventually_eq("the change to wait", async || value::<i64>(&sql, waits).await, 1).await;
        holder.batch_execute("COMMIT").await.unwrap();
    };
    assert_eq!(tokio::join!(reshard(db.url(), 2), commit).0, Ok(true));
    assert_eq!(total_lag(&sql).await, 0);
}

#[tokio::test]
async fn a_change_mends_an_edit_and_keeps_the_rows_settings_and_a_suspension() {
    let (db, sql) = database().await;
    sql.batch_execute(TENANTS).await.unwrap();
    let fleet = start(replica(db.url(), "a", LONG)).await;
    assert_eq!(reshard(db.url(), 2).await, Ok(false), "there is no such cursor yet");
    declare_shards(&fleet, Cursor::new("event").batch_size(9), 2).await;
    all_delivered_once(&sql).await;
    declare_shards(&fleet, Cursor::new("event").batch_size(9), 3).await;
    fails_with(&sql, "x/2", "would be delivered twice").await;
    fleet.send(Declare::new("follow", "x/1").weight(7)).await.unwrap();
    fleet.send(Suspend::new("follow", "x/0").reason("incident")).await.unwrap();

    assert_eq!(reshard(db.url(), 4).await, Ok(true));
    let kept =
        "suspended_reason = 'incident' AND poll_rate = '20 ms' AND config -> 'batch_size' = '9'";
    assert_eq!(keys(&sql, kept).await, ["x/0", "x/1", "x/2", "x/3"]);
    assert_eq!(keys(&sql, "weight = 7").await, ["x/1"]);
    fleet.send(Resume::kind("follow")).await.unwrap();
    sql.batch_execute(TENANTS).await.unwrap();
    all_delivered_once(&sql).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_change_that_could_lose_or_repeat_rows_is_refused_and_stops_nothing() {
    let (db, sql) = database().await;
    sql.batch_execute(TENANTS).await.unwrap();
    let fleet = start(replica(db.url(), "a", LONG)).await;
    declare_shards(&fleet, Cursor::new("event"), 4).await;
    all_delivered_once(&sql).await;
    let refuses = async |by, of, reason| {
        let mut client = db.client().await;
        let refusal =
            cursor::reshard(&mut client, "pgfleet", "follow", "x", by, of).await.unwrap_err();
        assert!(refusal.to_string().contains(reason), "{refusal}");
        assert_eq!(keys(&sql, "suspended").await, [""; 0]);
    };
    refuses("tenant", 0, "the number of shards is 0").await;
    refuses("xid", 2, "has no hash").await;
    declare(&fleet, "x/3", Cursor::new("event").shard("tenant", 3, 4).filter("tenant", "c")).await;
    refuses("tenant", 2, "its table, columns or filter differ").await;
    fleet.send(Remove::new("follow", "x/3")).await.unwrap();
    refuses("tenant", 2, "shard 3 of 4 by \"tenant\" has no row \"x/3\"").await;
    declare(&fleet, "x/7", Cursor::new("event").shard("tenant", 2, 4)).await;
    delivers(&sql, "x/7", [3]).await;
    refuses("tenant", 2, "which overlaps the row \"x/2\"").await;
    fleet.shutdown().await.unwrap();
}
