//! Checkpoints that are set by hand, or that earlier formats stored.

use serde_json::{Value, json};

use super::partitions::partitioned;
use super::*;

async fn stored(sql: &Client) -> Value {
    value(sql, "SELECT value FROM pgfleet.checkpoint WHERE key = 'x'").await
}

/// How a checkpoint names the table `event`.
pub(super) const IDENTITY: &str = "SELECT concat_ws('/', (pg_control_system()).system_identifier,
    (SELECT oid FROM pg_database WHERE datname = current_database()), 'event'::regclass::oid)";

#[tokio::test]
async fn a_typing_error_in_a_checkpoint_does_not_start_the_cursor_over() {
    let (db, sql) = database().await;
    insert(&sql, 2).await;
    let fleet = following(db.url()).await;
    delivers(&sql, "x", 1..=2).await;
    set_checkpoint(&sql, "x", r#"'{"afterid": 2}'"#).await;
    refuses(&sql, "afterid").await;
    set_checkpoint(&sql, "x", r#"'{"copies_up_to": 2}'"#).await;
    refuses(&sql, "only `copies_up_to`").await;
    assert_eq!(delivered(&sql, "x").await, [1, 2]);
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn an_after_id_that_is_added_to_a_checkpoint_skips_the_rows_up_to_it() {
    let (db, sql) = database().await;
    insert(&sql, 1).await;
    let fleet = following(db.url()).await;
    delivers(&sql, "x", [1]).await;
    fleet.shutdown().await.unwrap();
    insert(&sql, 3).await;
    let mut edited = stored(&sql).await;
    edited["after_id"] = json!(3);
    set_checkpoint(&sql, "x", &format!("'{edited}'")).await;
    let fleet = following(db.url()).await;
    delivers(&sql, "x", [1, 4]).await;
    assert_eq!(passed(&sql).await, [1, 2, 3, 4]);
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_checkpoint_of_the_first_version_goes_on_inside_its_window_and_notices_a_partition() {
    let (db, sql) = partitioned().await;
    let snapshot = async || value::<String>(&sql, "SELECT pg_current_snapshot()::text").await;
    insert(&sql, 1).await;
    let seen = snapshot().await;
    let grow = "CREATE TABLE second PARTITION OF event FOR VALUES IN ('b');
                INSERT INTO event (tenant) VALUES ('b'), ('b')";
    sql.batch_execute(grow).await.unwrap();
    let old = json!({
        "table": "public.event", "identity": value::<String>(&sql, IDENTITY).await,
        "after_id": null, "highest_id": 4, "seen": seen,
        "window": {"to": snapshot().await, "last_id": 4},
    });
    insert(&sql, 1).await;
    let fleet = start(replica(db.url(), "a", LONG)).await;
    fleet.send(Declare::new("follow", "x").config(Cursor::new("event")).target(0)).await.unwrap();
    set_checkpoint(&sql, "x", &format!("'{old}'")).await;
    sql.batch_execute("UPDATE pgfleet.worker SET target = 1, poll_rate = '20 ms'").await.unwrap();
    delivers(&sql, "x", [5, 6]).await;
    fleet.shutdown().await.unwrap();

    set_checkpoint(&sql, "x", &format!("'{old}'")).await;
    sql.batch_execute("ALTER TABLE event ATTACH PARTITION side DEFAULT").await.unwrap();
    let fleet = following(db.url()).await;
    refuses(&sql, "public.side has joined").await;
    fleet.shutdown().await.unwrap();
}
