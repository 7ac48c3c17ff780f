//! A cursor that starts at the present.

use super::*;

const DECLARE: &str = r#"INSERT INTO pgfleet.worker (kind, key, poll_rate, config)
                         VALUES ('follow', 'x', '20 ms', '{"follow": "event", "start": "present"}')"#;
const ADD_XID: &str = "ALTER TABLE event ADD xid xid8 NOT NULL DEFAULT pg_current_xact_id(); CREATE INDEX ON event (xid)";

#[tokio::test]
async fn the_present_is_the_declaration_and_includes_the_declaring_transaction() {
    let (db, sql) = database().await;
    Fleet::builder(db.url()).start().await.unwrap().shutdown().await.unwrap();
    let declaring = db.client().await;
    declaring.batch_execute("BEGIN; INSERT INTO event DEFAULT VALUES").await.unwrap();
    insert(&sql, 1).await;
    declaring.batch_execute(&format!("{DECLARE}; COMMIT")).await.unwrap();
    insert(&sql, 1).await;
    assert_eq!((lag(&sql, "x").await, passed(&sql).await), (2, vec![2]));
    let fleet = start(replica(db.url(), "a", LONG)).await;
    delivers(&sql, "x", [1, 3]).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn rows_that_get_their_xid_column_after_the_declaration_are_not_new() {
    let (db, sql) = database().await;
    Fleet::builder(db.url()).start().await.unwrap().shutdown().await.unwrap();
    insert(&sql, 2).await;
    for step in ["ALTER TABLE event DROP xid", DECLARE, ADD_XID] {
        sql.batch_execute(step).await.unwrap();
    }
    insert(&sql, 1).await;
    let fleet = start(replica(db.url(), "a", LONG)).await;
    delivers(&sql, "x", [3]).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_row_from_another_cluster_that_comes_before_the_first_tick_hides_no_other() {
    let (db, sql) = database().await;
    Fleet::builder(db.url()).start().await.unwrap().shutdown().await.unwrap();
    let foreign = "INSERT INTO event (xid) VALUES ('4000000000')";
    for step in [foreign, DECLARE, "INSERT INTO event DEFAULT VALUES", foreign] {
        sql.batch_execute(step).await.unwrap();
    }
    let fleet = start(replica(db.url(), "a", LONG)).await;
    delivers(&sql, "x", [3, 2]).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_change_to_the_xid_column_before_the_first_tick_does_not_move_the_start() {
    let (db, sql) = database().await;
    Fleet::builder(db.url()).start().await.unwrap().shutdown().await.unwrap();
    let new_row = "INSERT INTO event DEFAULT VALUES";
    for step in [new_row, DECLARE, new_row, "GRANT SELECT (xid) ON event TO PUBLIC", new_row] {
        sql.batch_execute(step).await.unwrap();
    }
    assert_eq!(passed(&sql).await, [1]);
    let fleet = start(replica(db.url(), "a", LONG)).await;
    delivers(&sql, "x", [2, 3]).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn rows_that_get_their_xid_column_in_the_declaring_transaction_are_not_new() {
    let (db, sql) = database().await;
    Fleet::builder(db.url()).start().await.unwrap().shutdown().await.unwrap();
    insert(&sql, 2).await;
    let migration = format!("ALTER TABLE event DROP xid; {ADD_XID}; {DECLARE}");
    sql.batch_execute(&migration).await.unwrap();
    insert(&sql, 1).await;
    assert_eq!((lag(&sql, "x").await, passed(&sql).await), (1, vec![1, 2]));
}
