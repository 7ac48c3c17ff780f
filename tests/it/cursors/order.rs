//! Which rows arrive, and in what order.

use super::*;

#[tokio::test]
async fn id_100_is_delivered_once_when_it_commits_long_after_id_101() {
    let (db, sql) = database().await;
    let fleet = following(db.url()).await;
    insert(&sql, 99).await;
    let slow = db.client().await;
    slow.batch_execute("BEGIN; SAVEPOINT inner_one").await.unwrap();
    insert(&slow, 1).await;
    insert(&sql, 1).await;
    delivers(&sql, "x", (1..=99).chain([101])).await;
    ticks_pass(&fleet, 5).await;
    fleet.shutdown().await.unwrap();

    let fleet = following(db.url()).await;
    ticks_pass(&fleet, 2).await;
    slow.batch_execute("COMMIT").await.unwrap();
    delivers(&sql, "x", (1..=99).chain([101, 100])).await;
    ticks_pass(&fleet, 3).await;
    assert_eq!(delivered(&sql, "x").await.len(), 101);
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn versions_arrive_in_order_when_the_older_transaction_writes_the_later_one() {
    let (db, sql) = database().await;
    let older = db.client().await;
    older.batch_execute("BEGIN; SELECT pg_current_xact_id()").await.unwrap();
    insert(&sql, 1).await;
    insert(&older, 1).await;
    older.batch_execute("COMMIT").await.unwrap();
    assert_eq!(value::<i64>(&sql, "SELECT id FROM event ORDER BY xid LIMIT 1").await, 2);

    let fleet = start(replica(db.url(), "a", LONG)).await;
    declare(&fleet, "x", Cursor::new("event").batch_size(1)).await;
    delivers(&sql, "x", [1, 2]).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn neither_a_rollback_nor_an_idle_transaction_stalls_the_cursor() {
    let (db, sql) = database().await;
    let idle = db.client().await;
    idle.batch_execute("BEGIN; SELECT pg_current_xact_id()").await.unwrap();
    let fleet = following(db.url()).await;
    insert(&sql, 1).await;
    sql.batch_execute("BEGIN; INSERT INTO event DEFAULT VALUES; ROLLBACK").await.unwrap();
    insert(&sql, 1).await;
    delivers(&sql, "x", [1, 3]).await;
    insert(&sql, 1).await;
    delivers(&sql, "x", [1, 3, 4]).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn cursors_follow_one_table_independently_from_the_beginning_or_the_present() {
    let (db, sql) = database().await;
    let slow = db.client().await;
    slow.batch_execute("BEGIN; INSERT INTO event DEFAULT VALUES").await.unwrap();
    insert(&sql, 2).await;
    let fleet = following(db.url()).await;
    declare(&fleet, "present", Cursor::new("event").start(Start::Present)).await;
    declare(&fleet, "b", Cursor::new("event").filter("tenant", "b")).await;
    delivers(&sql, "x", [2, 3]).await;
    let started = "SELECT count(*) FROM pgfleet.checkpoint WHERE key = 'present'";
    eventually_eq("its checkpoint", async || value::<i64>(&sql, started).await, 1).await;
    fleet.shutdown().await.unwrap();

    slow.batch_execute("INSERT INTO event (tenant) VALUES ('b'); COMMIT").await.unwrap();
    let fleet = following(db.url()).await;
    delivers(&sql, "x", [2, 3, 1, 4]).await;
    delivers(&sql, "present", [1, 4]).await;
    delivers(&sql, "b", [4]).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_checkpoint_set_by_hand_replays_the_rows_above_an_id() {
    let (db, sql) = database().await;
    insert(&sql, 4).await;
    let fleet = following(db.url()).await;
    delivers(&sql, "x", 1..=4).await;
    set_checkpoint(&sql, "x", r#"'{"after_id": 2}'"#).await;
    delivers(&sql, "x", [1, 2, 3, 4, 3, 4]).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_second_slot_fails_visibly_and_delivers_nothing_twice() {
    let (db, sql) = database().await;
    insert(&sql, 3).await;
    let (a, b) = (following(db.url()).await, start(replica(db.url(), "b", LONG)).await);
    // Only a row from an upgrade or a backup can have this target.
    let as_stored = "ALTER TABLE pgfleet.worker DISABLE TRIGGER check_target;
                     UPDATE pgfleet.worker SET target = 2 WHERE key = 'x'";
    sql.batch_execute(as_stored).await.unwrap();
    fails_with(&sql, "x", "set the row's target to 1").await;
    delivers(&sql, "x", 1..=3).await;
    a.shutdown().await.unwrap();
    b.shutdown().await.unwrap();
}

/// A cursor reads ahead while it records a batch, which must not hide what the handler did.
#[tokio::test]
async fn a_row_that_the_handler_deletes_is_not_in_the_next_batch() {
    const NOTE_AND_DELETE: &str = "WITH gone AS (DELETE FROM event WHERE id = $1::bigint + 1)
                                   INSERT INTO projection (key, id) VALUES ('x', $1)";
    for is_fenced in [true, false] {
        let (db, sql) = database().await;
        insert(&sql, 40).await;
        let own = std::sync::Arc::new(db.client().await);
        let worker = cursor::worker(move |batch: Batch<Event>| {
            let own = own.clone();
            async move {
                let id = batch.rows()[0].id;
                match is_fenced {
                    true => batch.transaction().await?.execute(NOTE_AND_DELETE, &[&id]).await?,
                    false => own.execute(NOTE_AND_DELETE, &[&id]).await?,
                };
                Ok(())
            }
        });
        let builder = replica(db.url(), "a", LONG).worker(eager("follow"), worker);
        let fleet = builder.start().await.unwrap();
        declare(&fleet, "x", Cursor::new("event").batch_size(1)).await;
        delivers(&sql, "x", (1..=40).step_by(2)).await;
    }
}
