//! Deleting in batches, and what happens between asking `passed` and deleting.

use super::*;

/// Runs `body` after each `DELETE` on `event`, with its rows in `gone`.
async fn after_each_delete(sql: &Client, body: &str) {
    let create = format!(
        "CREATE FUNCTION deleted() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body}; RETURN NULL; END $$;
         CREATE TRIGGER deleted AFTER DELETE ON event REFERENCING OLD TABLE AS gone
             FOR EACH STATEMENT EXECUTE FUNCTION deleted()"
    );
    sql.batch_execute(&create).await.unwrap();
}

/// 25,000 rows that a cursor has passed, and one that it has not.
async fn many_passed() -> (TestDb, Client) {
    let (db, sql) = database().await;
    insert(&sql, 25_000).await;
    let fleet = start(replica(db.url(), "a", LONG)).await;
    declare(&fleet, "x", Cursor::new("event").batch_size(25_000)).await;
    delivers(&sql, "x", 1..=25_000).await;
    fleet.shutdown().await.unwrap();
    insert(&sql, 1).await;
    (db, sql)
}

#[tokio::test]
async fn many_rows_are_deleted_in_small_transactions_with_the_oldest_first() {
    let (_db, sql) = many_passed().await;
    sql.batch_execute("CREATE TABLE batch (xid xid8, last bigint)").await.unwrap();
    after_each_delete(&sql, "INSERT INTO batch SELECT pg_current_xact_id(), max(id) FROM gone")
        .await;
    assert_eq!(prune(&sql, "event").await.unwrap(), 25_000);
    let batches = "SELECT ARRAY(SELECT max(last) FROM batch GROUP BY xid ORDER BY xid)";
    assert_eq!(value::<Vec<i64>>(&sql, batches).await, [10_000, 20_000, 25_000]);
}

#[tokio::test]
async fn a_cursor_that_is_declared_during_a_long_delete_keeps_its_remaining_rows() {
    let (_db, sql) = many_passed().await;
    let declare = r#"INSERT INTO pgfleet.worker (kind, key, config)
        VALUES ('follow', 'late', '{"follow": "event", "filter": {"id": 15000}}') ON CONFLICT DO NOTHING"#;
    after_each_delete(&sql, declare).await;
    assert_eq!(prune(&sql, "event").await.unwrap(), 24_999);
    let left = "SELECT ARRAY(SELECT id FROM event ORDER BY id)";
    assert_eq!(value::<Vec<i64>>(&sql, left).await, [15_000, 25_001]);
}

#[tokio::test]
async fn an_earlier_answer_selects_no_row_that_has_since_come_to_be_needed() {
    let changes = [
        r#"INSERT INTO pgfleet.worker (kind, key, config) VALUES ('audit', 'y', '{"follow": "event"}')"#,
        "SELECT pgfleet.set_checkpoint('follow', 'x', NULL)",
        "CREATE TABLE side (LIKE event); INSERT INTO side SELECT 0, xid, 'b' FROM event;
         DELETE FROM event; ALTER TABLE side INHERIT event",
        "ALTER TABLE event RENAME TO previous; CREATE TABLE event AS SELECT 0::bigint AS id, xid FROM previous",
    ];
    for change in changes {
        let (db, sql) = database().await;
        insert(&sql, 1).await;
        let fleet = delivered_up_to(&db, &sql, 1).await;
        fleet.send(Suspend::new("follow", "x")).await.unwrap();
        fleet.shutdown().await.unwrap();
        let earlier = cursor::passed(&sql, "pgfleet", "event").await.unwrap();
        let select = format!("SELECT FROM event WHERE {}", earlier.condition());
        let selected = async || sql.execute(&select, &[earlier.parameter()]).await.unwrap();
        assert_eq!(selected().await, 1);
        sql.batch_execute(change).await.unwrap();
        assert_eq!(selected().await, 0, "{change}");
        assert_eq!(earlier.delete(&sql).await.unwrap(), 0, "{change}");
    }
}
