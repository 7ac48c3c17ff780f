//! Lag, and which rows every cursor has passed.

mod deleting;
mod followers;
mod imports;

use pgfleet::{Error, Remove, Retire, Suspend};

use super::*;
use crate::support::fleet::holds;

#[tokio::test]
async fn a_row_is_passed_only_when_every_declared_cursor_has_delivered_it() {
    let (db, sql) = database().await;
    let fleet = start(replica(db.url(), "a", LONG)).await;
    let slow = db.client().await;
    slow.batch_execute("BEGIN; INSERT INTO event DEFAULT VALUES").await.unwrap();
    insert(&sql, 2).await;
    assert_eq!(passed(&sql).await, [0; 0], "no cursor follows the table yet");

    declare(&fleet, "x", Cursor::new("event")).await;
    declare(&fleet, "paused", Cursor::new(("public", "event"))).await;
    delivers(&sql, "paused", 2..=3).await;
    fleet.send(Suspend::new("follow", "paused")).await.unwrap();
    holds(&fleet, &["x"]).await;
    delivers(&sql, "x", 2..=3).await;
    slow.batch_execute("INSERT INTO event DEFAULT VALUES; COMMIT").await.unwrap();
    delivers(&sql, "x", [2, 3, 1, 4]).await;
    assert_eq!((lag(&sql, "x").await, lag(&sql, "paused").await), (0, 2));
    assert_eq!(passed(&sql).await, [2, 3]);

    fleet.send(Declare::new("unserved", "new").config(Cursor::new("event"))).await.unwrap();
    assert_eq!(cursor::lag(&sql, "pgfleet", "unserved", "new").await.unwrap(), 4);
    assert_eq!(passed(&sql).await, [0; 0]);
    fleet.send(Remove::new("unserved", "new")).await.unwrap();

    let found = cursor::passed(&sql, "pgfleet", "event").await.unwrap();
    assert_eq!(found.delete(&sql).await.unwrap(), 2);
    fleet.send(pgfleet::Resume::new("follow", "paused")).await.unwrap();
    delivers(&sql, "paused", [2, 3, 1, 4]).await;
    assert_eq!(passed(&sql).await, [1, 4]);
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_retired_cursor_holds_its_rows_back_until_it_goes_on_or_is_removed() {
    let (db, sql) = database().await;
    let fleet = following(db.url()).await;
    let present = || Cursor::new("event").start(Start::Present);
    declare(&fleet, "old", present()).await;
    for last in [1, 3] {
        insert(&sql, 1).await;
        delivers(&sql, "old", 1..=last).await;
        fleet.send(Retire::new("follow", "old")).await.unwrap();
        insert(&sql, 1).await;
        delivers(&sql, "x", 1..=last + 1).await;
        let most = async || passed(&sql).await.pop();
        eventually_eq("the last passed row", most, Some(last)).await;
        if last == 1 {
            assert_eq!(prune(&sql, "event").await, Ok(1));
            declare(&fleet, "old", present()).await;
        }
    }
    fleet.send(Remove::new("follow", "old")).await.unwrap();
    assert_eq!(passed(&sql).await, [2, 3, 4]);
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_filtered_cursor_holds_back_only_its_own_rows() {
    let (db, sql) = database().await;
    let rows = "INSERT INTO event (tenant) VALUES ('a'), ('stuck'), ('nobody'), ('a')";
    sql.batch_execute(rows).await.unwrap();
    let fleet = start(replica(db.url(), "a", LONG)).await;
    let of = |tenant| Cursor::new("event").filter("tenant", tenant);
    declare(&fleet, "a", of("a")).await;
    declare(&fleet, "idle", of("idle")).await;
    fleet.send(Declare::new("follow", "stuck").config(of("stuck")).target(0)).await.unwrap();
    delivers(&sql, "a", [1, 4]).await;
    assert_eq!(passed(&sql).await, [1, 4]);
    assert_eq!((lag(&sql, "idle").await, lag(&sql, "stuck").await), (0, 1));

    declare(&fleet, "x", Cursor::new("event")).await;
    delivers(&sql, "x", 1..=4).await;
    assert_eq!(passed(&sql).await, [1, 3, 4]);
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_window_that_is_half_delivered_is_half_passed() {
    let (db, sql) = database().await;
    insert(&sql, 5).await;
    let worker = cursor::worker(|batch: Batch<Event>| async move {
        if batch.rows()[0].id > 2 { Err("no further".into()) } else { Ok(()) }
    });
    let fleet = replica(db.url(), "a", LONG).worker("follow", worker).start().await.unwrap();
    declare(&fleet, "x", Cursor::new("event").batch_size(2)).await;
    fails_with(&sql, "x", "no further").await;
    assert_eq!((passed(&sql).await, lag(&sql, "x").await), (vec![1, 2], 3));
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn an_unknown_row_or_a_broken_config_is_an_error_rather_than_a_guess() {
    let (db, sql) = database().await;
    let fleet = Fleet::builder(db.url()).start().await.unwrap();
    let unknown = cursor::lag(&sql, "pgfleet", "follow", "x").await;
    assert!(matches!(unknown, Err(Error::UnknownRow { .. })), "{unknown:?}");
    let typo = serde_json::json!({"follow": "event", "strat": "present"});
    fleet.send(Declare::new("follow", "x").config(typo)).await.unwrap();
    let error = cursor::passed(&sql, "pgfleet", "event").await.unwrap_err().to_string();
    assert!(error.contains("row \"x\" of kind \"follow\" is not a valid cursor"), "{error}");
    fleet.shutdown().await.unwrap();
}

/// Has the cursor `x` deliver the rows of `event` up to this id, and returns a fleet that runs nothing.
async fn delivered_up_to(db: &TestDb, sql: &Client, last: i64) -> Fleet {
    let fleet = following(db.url()).await;
    delivers(sql, "x", 1..=last).await;
    fleet.shutdown().await.unwrap();
    Fleet::builder(db.url()).start().await.unwrap()
}

async fn prune(sql: &Client, table: &str) -> Result<u64, Error> {
    cursor::passed(sql, "pgfleet", table).await?.delete(sql).await
}
