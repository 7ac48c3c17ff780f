//! Checkpoints that are shared with version 0.1.0, and with later versions.

use serde_json::{Value, json};

use super::partitions::partitioned;
use super::*;

async fn stored(sql: &Client) -> Value {
    value(sql, "SELECT value FROM pgfleet.checkpoint WHERE key = 'x'").await
}

/// How version 0.1.0 names the table `event`. It takes any other text for a restore.
const IDENTITY: &str = "SELECT concat_ws('/', (pg_control_system()).system_identifier,
    (SELECT oid FROM pg_database WHERE datname = current_database()), 'event'::regclass::oid)";

#[tokio::test]
async fn fields_of_a_later_version_are_tolerated_but_a_typing_error_is_not() {
    let (db, sql) = database().await;
    insert(&sql, 2).await;
    let fleet = following(db.url()).await;
    delivers(&sql, "x", 1..=2).await;
    let mut later = stored(&sql).await;
    later["shards"] = json!({"of": 4});
    later["window"] = json!({"to": later["seen"], "last_id": 2, "began": "today"});
    set_checkpoint(&sql, "x", &format!("'{later}'")).await;
    assert_eq!(lag(&sql, "x").await, 0);
    insert(&sql, 1).await;
    delivers(&sql, "x", 1..=3).await;

    set_checkpoint(&sql, "x", r#"'{"afterid": 3}'"#).await;
    refuses(&sql, "unknown field `afterid`").await;
    assert_eq!(delivered(&sql, "x").await, [1, 2, 3]);
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_checkpoint_has_only_the_fields_that_the_first_version_reads() {
    let (db, sql) = partitioned().await;
    sql.batch_execute("ALTER SEQUENCE event_id_seq CACHE 10").await.unwrap();
    insert(&sql, 1).await;
    let fleet = following(db.url()).await;
    delivers(&sql, "x", [3]).await;
    set_checkpoint(&sql, "x", r#"'{"after_id": 2}'"#).await;
    delivers(&sql, "x", [3, 3]).await;
    let stored = stored(&sql).await;
    let mut fields: Vec<_> = stored.as_object().unwrap().keys().collect();
    fields.sort();
    assert_eq!(fields, ["after_id", "highest_id", "identity", "seen", "table", "window"]);
    assert_eq!(stored["identity"], value::<String>(&sql, IDENTITY).await);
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
