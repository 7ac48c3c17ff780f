//! Rows that arrive with a transaction id which the cursor has gone past.

use super::*;

const STAGING: &str = "CREATE TABLE staging (LIKE event INCLUDING DEFAULTS);
                       ALTER TABLE staging ALTER id SET DEFAULT nextval('event_id_seq')";

#[tokio::test]
async fn imported_rows_are_delivered_and_are_not_passed_until_then() {
    let (db, sql) = database().await;
    insert(&sql, 3).await;
    let stage = format!("{STAGING}; INSERT INTO staging SELECT FROM generate_series(4, 6)");
    sql.batch_execute(&stage).await.unwrap();
    insert(&sql, 1).await;
    let fleet = following(db.url()).await;
    delivers(&sql, "x", [1, 2, 3, 7]).await;
    fleet.shutdown().await.unwrap();

    sql.batch_execute("INSERT INTO event TABLE staging").await.unwrap();
    assert_eq!((passed(&sql).await, lag(&sql, "x").await), (vec![1, 2, 3, 7], 3));
    let fleet = following(db.url()).await;
    delivers(&sql, "x", [1, 2, 3, 7, 4, 5, 6]).await;

    let copy = "INSERT INTO event (xid, tenant) SELECT xid, tenant FROM event WHERE id < 3";
    sql.batch_execute(copy).await.unwrap();
    delivers(&sql, "x", [1, 2, 3, 7, 4, 5, 6, 8, 9]).await;
    assert_eq!(passed(&sql).await, Vec::from_iter(1..=9));
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn rows_whose_xid_is_a_constant_are_delivered_once_to_each_filter_and_shard() {
    for constant in ["3", "4000000000"] {
        let (db, sql) = database().await;
        let fleet = start(replica(db.url(), "a", LONG)).await;
        declare(&fleet, "a", Cursor::new("event").filter("tenant", "a")).await;
        declare(&fleet, "s", Cursor::new("event").shard("id", 0, 1).batch_size(2)).await;
        let change = format!("ALTER TABLE event ALTER xid SET DEFAULT '{constant}'");
        sql.batch_execute(&change).await.unwrap();
        for round in 1..=2 {
            sql.batch_execute("INSERT INTO event (tenant) VALUES ('a'), ('b'), ('a')")
                .await
                .unwrap();
            delivers(&sql, "a", [1, 3, 4, 6].into_iter().take(2 * round)).await;
            delivers(&sql, "s", (1..).take(3 * round)).await;
        }
        fleet.shutdown().await.unwrap();
    }
}

/// Delivers the odd ids up to 399, which are more runs than a checkpoint lists.
async fn following_odd_ids(db: &TestDb, sql: &Client) -> Fleet {
    sql.batch_execute("INSERT INTO event (id) SELECT generate_series(1, 399, 2)").await.unwrap();
    let fleet = following(db.url()).await;
    delivers(sql, "x", (1..400).step_by(2)).await;
    fleet
}

#[tokio::test]
async fn a_row_among_ids_that_were_only_counted_stops_the_cursor_until_it_has_a_new_xid() {
    let (db, sql) = database().await;
    following_odd_ids(&db, &sql).await.shutdown().await.unwrap();
    let swap = "INSERT INTO event (id, xid) VALUES (2, '3'); DELETE FROM event WHERE id = 3";
    sql.batch_execute(swap).await.unwrap();
    let refusal = cursor::passed(&sql, "pgfleet", "event").await.unwrap_err().to_string();
    assert!(refusal.contains("1 or more that the cursor has not delivered"), "{refusal}");

    let fleet = following(db.url()).await;
    let error = refuses(&sql, "1 or more that the cursor has not delivered").await;
    let latest = error.split_once("written last: ").unwrap().1.split_once(';').unwrap().0;
    let renew = format!("UPDATE event SET xid = pg_current_xact_id() WHERE id IN ({latest})");
    sql.batch_execute(&renew).await.unwrap();
    delivers(&sql, "x", (1..400).step_by(2).chain([2])).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn updates_and_deletes_stop_nothing_and_earlier_deletes_hide_no_row() {
    let (db, sql) = database().await;
    let fleet = following_odd_ids(&db, &sql).await;
    let stored = async || value::<String>(&sql, "SELECT value::text FROM pgfleet.checkpoint").await;
    let before = stored().await;
    assert!(before.len() < 2000, "{before}");
    let change = "UPDATE event SET tenant = 'b'; DELETE FROM event WHERE id < 100";
    sql.batch_execute(change).await.unwrap();
    eventually("a lower count", stored, |now| *now != before).await;
    let error = "SELECT max(last_error) FROM pgfleet.worker_state";
    assert_eq!(value::<Option<String>>(&sql, error).await, None);

    sql.batch_execute("INSERT INTO event (id, xid) VALUES (2, '3')").await.unwrap();
    refuses(&sql, "1 or more that the cursor has not delivered").await;
    accept(&sql).await;
    insert_ids(&sql, &[400]).await;
    delivers(&sql, "x", (1..400).step_by(2).chain([400])).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn rows_that_were_staged_before_a_start_at_the_present_are_delivered_when_they_come() {
    let (db, sql) = database().await;
    insert(&sql, 1).await;
    let stage = format!("{STAGING}; INSERT INTO staging SELECT FROM generate_series(2, 3)");
    sql.batch_execute(&stage).await.unwrap();
    insert(&sql, 1).await;
    let fleet = start(replica(db.url(), "a", LONG)).await;
    declare(&fleet, "x", Cursor::new("event").start(Start::Present)).await;
    insert(&sql, 1).await;
    delivers(&sql, "x", [5]).await;
    fleet.shutdown().await.unwrap();

    sql.batch_execute("INSERT INTO event TABLE staging").await.unwrap();
    assert_eq!(passed(&sql).await, [1, 4, 5]);
    let fleet = start(replica(db.url(), "a", LONG)).await;
    delivers(&sql, "x", [5, 2, 3]).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_shard_that_stops_at_imported_rows_gives_the_statement_that_delivers_them() {
    let (db, sql) = database().await;
    let fill = |table, rows| {
        format!(
            "INSERT INTO {table} (tenant) SELECT (ARRAY['f', 'g', 'a', 'c'])[n % 4 + 1] FROM generate_series(1, {rows}) n"
        )
    };
    let stage = [STAGING.into(), fill("event", 20), fill("staging", 30), fill("event", 20)];
    sql.batch_execute(&stage.join(";")).await.unwrap();
    let fleet = start(replica(db.url(), "a", LONG)).await;
    super::shards::declare_shards(&fleet, Cursor::new("event"), 2).await;
    super::shards::all_delivered_once(&sql).await;
    fleet.shutdown().await.unwrap();

    // As if the other shard's record had long been reduced to a count.
    let blur = r#"UPDATE pgfleet.saved_checkpoint SET value = jsonb_set(value, '{delivered}', '{"unknown_to": 70, "spans": []}')
                  WHERE value #>> '{shard,index}' = '1';
                  INSERT INTO event TABLE staging;
                  UPDATE event SET xid = pg_current_xact_id() WHERE id IN (SELECT id FROM staging)
                     AND tenant IN (SELECT e.tenant FROM event e JOIN projection p USING (id) WHERE p.key = 'x/1')"#;
    sql.batch_execute(blur).await.unwrap();
    let fleet = start(replica(db.url(), "a", LONG)).await;
    let error = fails_with(&sql, "x/0", "another shard may have delivered").await;
    sql.batch_execute(statement_in(&error)).await.unwrap();
    super::shards::all_delivered_once(&sql).await;
    fleet.shutdown().await.unwrap();
}
