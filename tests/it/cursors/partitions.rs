//! Tables that join the followed one, as partitions or as children.

use super::*;

const JOINED: &str = "has joined public.event with rows";
const ATTACH: &str = "ALTER TABLE event ATTACH PARTITION side FOR VALUES IN ('side')";

/// `event` in partitions by tenant, and beside it a table `side` with the ids 1 and 2.
pub(super) async fn partitioned() -> (TestDb, Client) {
    let (db, sql) = database().await;
    let create = "DROP TABLE event;
        CREATE TABLE event (id bigserial, xid xid8 NOT NULL DEFAULT pg_current_xact_id(),
            tenant text NOT NULL DEFAULT 'a') PARTITION BY LIST (tenant);
        CREATE INDEX ON event (id); CREATE INDEX ON event (xid);
        CREATE TABLE first PARTITION OF event FOR VALUES IN ('a');
        CREATE TABLE side (LIKE event INCLUDING DEFAULTS);
        INSERT INTO side (tenant) VALUES ('side'), ('side')";
    sql.batch_execute(create).await.unwrap();
    (db, sql)
}

/// A replica whose cursor has delivered the row with id 3.
async fn following_past_side(db: &TestDb, sql: &Client) -> Fleet {
    insert(sql, 1).await;
    let fleet = following(db.url()).await;
    delivers(sql, "x", [3]).await;
    fleet
}

#[tokio::test]
async fn the_rows_of_a_filled_partition_are_delivered() {
    let nested =
        "CREATE TABLE middle PARTITION OF event FOR VALUES IN ('side') PARTITION BY RANGE (id);
                  ALTER TABLE middle ATTACH PARTITION side DEFAULT";
    let from_another_cluster = format!("UPDATE side SET xid = '4000000000'; {ATTACH}");
    for attach in [ATTACH, nested, &from_another_cluster] {
        let (db, sql) = partitioned().await;
        let fleet = following_past_side(&db, &sql).await;
        sql.batch_execute(attach).await.unwrap();
        delivers(&sql, "x", [3, 1, 2]).await;
        fleet.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn a_partition_that_is_attached_while_no_cursor_runs_is_noticed_and_can_be_passed_over() {
    let (db, sql) = partitioned().await;
    // The attaching transaction is still open when the cursor stores its checkpoint.
    let slow = db.client().await;
    slow.batch_execute(&format!("BEGIN; SAVEPOINT nested; {ATTACH}")).await.unwrap();
    following_past_side(&db, &sql).await.shutdown().await.unwrap();
    let earlier = cursor::passed(&sql, "pgfleet", "event").await.unwrap();
    slow.batch_execute("COMMIT").await.unwrap();
    assert_eq!(earlier.delete(&sql).await.unwrap(), 1);

    forget_delivered_ids(&sql).await;
    insert(&sql, 1).await;
    let fleet = following(db.url()).await;
    refuses(&sql, JOINED).await;
    accept(&sql).await;
    delivers(&sql, "x", [3, 4]).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_partition_is_delivered_although_its_ids_are_below_a_checkpoint_set_by_hand() {
    let (db, sql) = partitioned().await;
    let fleet = following_past_side(&db, &sql).await;
    set_checkpoint(&sql, "x", r#"'{"after_id": 2}'"#).await;
    delivers(&sql, "x", [3, 3]).await;
    sql.batch_execute(ATTACH).await.unwrap();
    let error = refuses(&sql, JOINED).await;
    sql.batch_execute(statement_in(&error)).await.unwrap();
    delivers(&sql, "x", [3, 3, 1, 2]).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn partitions_come_and_go_without_a_stop_while_no_row_is_in_doubt() {
    let (db, sql) = partitioned().await;
    let fleet = following_past_side(&db, &sql).await;
    let changes = [
        "CREATE TABLE second PARTITION OF event FOR VALUES IN ('b');
         INSERT INTO event (tenant) VALUES ('b')",
        // A reader locks the parent first, so any other order can deadlock with the cursor.
        "LOCK TABLE event; ALTER TABLE second RENAME TO renamed; DROP TABLE first;
         INSERT INTO event (tenant) VALUES ('b')",
        &format!("UPDATE side SET xid = pg_current_xact_id(); {ATTACH}"),
    ];
    for (change, count) in changes.into_iter().zip([2, 3, 5]) {
        sql.batch_execute(change).await.unwrap();
        delivers(&sql, "x", [3, 4, 5, 1, 2].into_iter().take(count)).await;
    }
    let errors = "SELECT max(last_error) FROM pgfleet.worker_state";
    assert_eq!(value::<Option<String>>(&sql, errors).await, None);
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn rows_that_a_partition_gained_while_it_was_detached_are_not_lost() {
    let (db, sql) = partitioned().await;
    sql.batch_execute(ATTACH).await.unwrap();
    let fleet = following(db.url()).await;
    delivers(&sql, "x", 1..=2).await;
    let detach =
        "ALTER TABLE event DETACH PARTITION side; INSERT INTO side (tenant) VALUES ('side')";
    sql.batch_execute(detach).await.unwrap();
    ticks_pass(&fleet, 2).await;
    sql.batch_execute(ATTACH).await.unwrap();
    delivers(&sql, "x", 1..=3).await;

    // This time the cursor stores a checkpoint while the partition is away.
    sql.batch_execute(detach).await.unwrap();
    insert(&sql, 1).await;
    delivers(&sql, "x", [1, 2, 3, 5]).await;
    sql.batch_execute(ATTACH).await.unwrap();
    let error = refuses(&sql, JOINED).await;
    sql.batch_execute(&format!("{} WHERE id = 4", statement_in(&error))).await.unwrap();
    accept(&sql).await;
    delivers(&sql, "x", [1, 2, 3, 5, 4]).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_child_with_ids_that_were_delivered_stops_the_cursor() {
    let (db, sql) = database().await;
    let create = "CREATE TABLE side (LIKE event INCLUDING DEFAULTS);
                  INSERT INTO side (id) VALUES (1), (3); SELECT setval('event_id_seq', 2)";
    sql.batch_execute(create).await.unwrap();
    let fleet = following_past_side(&db, &sql).await;
    sql.batch_execute("ALTER TABLE side INHERIT event").await.unwrap();
    let error = refuses(&sql, JOINED).await;
    sql.batch_execute(statement_in(&error)).await.unwrap();
    delivers(&sql, "x", [3, 1, 3]).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_foreign_partition_is_refused() {
    let (db, sql) = partitioned().await;
    let create =
        "CREATE FOREIGN DATA WRAPPER nothing; CREATE SERVER nowhere FOREIGN DATA WRAPPER nothing;
                  CREATE FOREIGN TABLE far PARTITION OF event FOR VALUES IN ('far') SERVER nowhere";
    sql.batch_execute(create).await.unwrap();
    let fleet = following(db.url()).await;
    refuses(&sql, "public.far is a foreign table").await;
    sql.batch_execute("ALTER TABLE event DETACH PARTITION far").await.unwrap();
    insert(&sql, 1).await;
    delivers(&sql, "x", [3]).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_first_child_that_joins_inside_a_savepoint_is_noticed() {
    let (db, sql) = database().await;
    let create = "CREATE TABLE side (LIKE event INCLUDING DEFAULTS);
                  INSERT INTO side (id) SELECT nextval('event_id_seq') FROM generate_series(1, 2)";
    sql.batch_execute(create).await.unwrap();
    let slow = db.client().await;
    slow.batch_execute("BEGIN; SAVEPOINT nested; ALTER TABLE side INHERIT event").await.unwrap();
    let fleet = following_past_side(&db, &sql).await;
    slow.batch_execute("COMMIT").await.unwrap();
    delivers(&sql, "x", [3, 1, 2]).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn rows_that_are_moved_out_of_a_default_partition_are_not_delivered_again() {
    let (db, sql) = partitioned().await;
    let fill = "TRUNCATE side; CREATE TABLE rest PARTITION OF event DEFAULT;
                INSERT INTO event (tenant) VALUES ('side'), ('side'), ('side')";
    sql.batch_execute(fill).await.unwrap();
    let fleet = following(db.url()).await;
    delivers(&sql, "x", 3..=5).await;
    let split = format!(
        "LOCK event; WITH moved AS (DELETE FROM rest RETURNING *) INSERT INTO side TABLE moved; {ATTACH}"
    );
    sql.batch_execute(&split).await.unwrap();
    insert(&sql, 1).await;
    delivers(&sql, "x", 3..=6).await;
    fleet.shutdown().await.unwrap();
}
