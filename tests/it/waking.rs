//! `wake` from SQL: after the commit, never lost, and never in another caller's way.

use std::future::poll_fn;
use std::time::Duration;

use pgfleet::{Builder, Declare, Fleet, Reconcile};
use serde_json::json;
use tokio_postgres::AsyncMessage::Notification;
use tokio_postgres::NoTls;

use crate::support::db::TestDb;
use crate::support::fleet::{LONG, holds, quick, replica, value};
use crate::support::recorder::{Call, Recorder};
use crate::support::wait::{eventually_eq, within};

const WAKE: &str = "SELECT pgfleet.wake('k', 'x')";
const HOUR: Duration = Duration::from_secs(3600);

/// A replica that holds an hourly row, which has had its first tick.
async fn holder(builder: Builder) -> (Fleet, Recorder) {
    let (builder, mut calls) = Recorder::register(builder, "k");
    let fleet = builder.start().await.unwrap();
    fleet.send(Declare::new("k", "x").poll_rate(HOUR)).await.unwrap();
    calls.skip_to(Call::Tick).await;
    (fleet, calls)
}

#[tokio::test]
async fn a_wake_comes_by_notification_once_its_transaction_commits() {
    let db = TestDb::new().await;
    let (sql, open) = (db.client().await, db.client().await);
    let never_polls = quick(LONG).reconcile_interval(HOUR);
    let (fleet, mut calls) = holder(replica(db.url(), "a", LONG).config(never_polls)).await;

    sql.batch_execute(&format!("BEGIN; {WAKE}; ROLLBACK")).await.unwrap();
    open.batch_execute(&format!("BEGIN; {WAKE}; {WAKE}")).await.unwrap();
    fleet.send(Reconcile).await.unwrap();
    assert_eq!(holds(&fleet, &["x"]).await.instances[0].ticks, 1);

    assert!(within("a second caller", value::<bool>(&sql, WAKE)).await);
    calls.expect([Call::Tick]).await;
    open.batch_execute("COMMIT").await.unwrap();
    calls.expect([Call::Tick]).await;
    assert!(!value::<bool>(&sql, "SELECT pgfleet.wake('k', 'unknown')").await);
}

#[tokio::test]
async fn a_wake_comes_by_polling_when_notifications_are_off() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let (_fleet, mut calls) = holder(replica(db.url(), "a", LONG).listen(false)).await;
    sql.batch_execute("UPDATE pgfleet.setting SET notify = false").await.unwrap();

    let (listener, mut connection) = tokio_postgres::connect(db.url(), NoTls).await.unwrap();
    let first_heard = tokio::spawn(async move {
        match poll_fn(|cx| connection.poll_message(cx)).await {
            Some(Ok(Notification(heard))) => heard.payload().to_owned(),
            other => panic!("{other:?}"),
        }
    });
    listener.batch_execute("LISTEN pgfleet").await.unwrap();
    sql.batch_execute(WAKE).await.unwrap();
    calls.expect([Call::Tick]).await;
    sql.batch_execute("NOTIFY pgfleet, 'the end'").await.unwrap();
    assert_eq!(within("a notification", first_heard).await.unwrap(), "the end");
}

#[tokio::test]
async fn wakes_stand_while_nobody_holds_the_row_and_merge_into_one_tick() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    holder(replica(db.url(), "a", LONG)).await.0.shutdown().await.unwrap();
    for _ in 0..3 {
        sql.batch_execute(WAKE).await.unwrap();
    }
    // Two rounds of tidying: one marks the wakes, and the next folds them.
    for _ in 0..2 {
        sql.batch_execute("UPDATE pgfleet.horizon SET marked_at = now() - interval '2 min'")
            .await
            .unwrap();
        sql.batch_execute("SELECT pgfleet._tidy(0)").await.unwrap();
    }
    let standing = async || value::<i64>(&sql, "SELECT count(*) FROM pgfleet.wake_request").await;
    assert_eq!(standing().await, 1);

    let (builder, mut calls) = Recorder::register(replica(db.url(), "b", LONG), "k");
    let heir = builder.start().await.unwrap();
    calls.expect([Call::Build(json!({})), Call::Tick]).await;
    eventually_eq("the standing wakes", &standing, 0).await;
    assert_eq!(holds(&heir, &["x"]).await.instances[0].ticks, 1);
}
