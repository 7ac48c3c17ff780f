//! `TestInstance`, as an app's own tests use it.

use std::io;

use pgfleet::testing::TestInstance;
use pgfleet::{
    BoxError, Builder, Claimed, Declare, Error, Fleet, StopReason, Tick, TransactionError, Worker,
};
use tokio::sync::mpsc;

use crate::support::db::TestDb;
use crate::support::fleet::value;

/// Adds its config to its checkpoint, and says at its end how often it ticked.
struct Adder {
    step: i64,
    ticks: u32,
    farewell: mpsc::UnboundedSender<(u32, StopReason)>,
}

impl Worker for Adder {
    async fn tick(&mut self, tick: Tick) -> Result<(), BoxError> {
        self.ticks += 1;
        let sum = tick.checkpoint::<i64>().await?.unwrap_or(0) + self.step;
        let tx = tick.transaction().await?;
        tx.save_checkpoint(&sum).await?;
        Ok(tx.commit().await?)
    }

    async fn stop(&mut self, reason: StopReason) {
        self.farewell.send((self.ticks, reason)).unwrap();
    }
}

fn adder(db: &TestDb) -> (Builder, mpsc::UnboundedReceiver<(u32, StopReason)>) {
    let (farewell, farewells) = mpsc::unbounded_channel();
    let build = move |row: Claimed<i64>| {
        std::future::ready(Ok(Adder { step: row.config, ticks: 0, farewell: farewell.clone() }))
    };
    (Fleet::builder(db.url()).worker("add", build), farewells)
}

fn row() -> Declare {
    Declare::new("add", "x").config(5)
}

#[tokio::test]
async fn one_worker_serves_every_tick_and_the_next_holder_goes_on_from_its_checkpoint() {
    let db = TestDb::new().await;
    let (builder, mut farewells) = adder(&db);
    // Spawned, to show that the futures are `Send`.
    let first = tokio::spawn(async move {
        let mut instance = TestInstance::claim(builder, row()).await.unwrap();
        assert_eq!(instance.checkpoint::<i64>().await.unwrap(), None);
        instance.set_checkpoint(&100).await.unwrap();
        instance.tick().await.unwrap();
        instance.tick().await.unwrap();
        instance.stop(StopReason::Rebalance).await;
    });
    first.await.unwrap();
    assert_eq!(farewells.try_recv(), Ok((2, StopReason::Rebalance)));

    for sum in [115, 120] {
        let mut next = TestInstance::claim(adder(&db).0, row()).await.unwrap();
        next.tick().await.unwrap();
        assert_eq!(next.checkpoint().await.unwrap(), Some(sum));
    }
}

#[tokio::test]
async fn setting_the_checkpoint_replaces_a_worker_that_may_have_kept_the_old_one() {
    let db = TestDb::new().await;
    let (builder, mut farewells) = adder(&db);
    let mut instance = TestInstance::claim(builder, row()).await.unwrap();
    instance.tick().await.unwrap();
    instance.set_checkpoint(&100).await.unwrap();
    assert_eq!(farewells.try_recv(), Ok((1, StopReason::Moved)));
    instance.tick().await.unwrap();
    assert_eq!(instance.checkpoint().await.unwrap(), Some(105));
}

#[tokio::test]
async fn a_lost_claim_meets_the_fence_and_frees_the_row() {
    let db = TestDb::new().await;
    let mut old = TestInstance::claim(adder(&db).0, row()).await.unwrap();
    old.tick().await.unwrap();
    old.lose_claim().await.unwrap();
    let mut new = TestInstance::claim(adder(&db).0, row()).await.unwrap();

    let fenced = old.tick().await.unwrap_err();
    assert!(matches!(fenced.downcast_ref(), Some(TransactionError::ClaimLost)), "{fenced}");
    assert_eq!(old.tick().await.unwrap_err().downcast_ref(), Some(&StopReason::ClaimLost));
    new.tick().await.unwrap();
    assert_eq!(old.checkpoint().await.unwrap(), Some(10));
}

#[tokio::test]
async fn the_sql_fence_honours_the_claim_until_it_is_lost() {
    let db = TestDb::new().await;
    let builder = Fleet::builder(db.url()).worker_fn("log", |tick: Tick| async move {
        let token = tick.token();
        let sql = format!("SELECT pgfleet.fence({token}); INSERT INTO log DEFAULT VALUES");
        Ok(tick.connection().await?.batch_execute(&sql).await?)
    });
    let mut instance = TestInstance::claim(builder, Declare::new("log", "x")).await.unwrap();
    let sql = instance.pool().get().await.unwrap();
    sql.batch_execute("CREATE TABLE log ()").await.unwrap();
    instance.tick().await.unwrap();
    instance.lose_claim().await.unwrap();
    let error = instance.tick().await.unwrap_err().downcast::<tokio_postgres::Error>().unwrap();
    assert_eq!(error.code().unwrap().code(), "PF001");
    assert_eq!(instance.tick().await.unwrap_err().downcast_ref(), Some(&StopReason::ClaimLost));
    assert_eq!(value::<i64>(&sql, "SELECT count(*) FROM log").await, 1);
}

#[tokio::test]
async fn no_pass_runs_after_one_that_suspended_or_removed_its_row_through_sql() {
    for (change, expected) in [
        ("UPDATE pgfleet.worker SET suspended = true", Some(StopReason::Suspended)),
        ("DELETE FROM pgfleet.worker", Some(StopReason::Removed)),
        ("BEGIN; UPDATE pgfleet.worker SET suspended = true; ROLLBACK", None),
    ] {
        let db = TestDb::new().await;
        let builder = Fleet::builder(db.url()).worker_fn("quit", move |tick: Tick| async move {
            Ok(tick.connection().await?.batch_execute(change).await?)
        });
        let mut instance = TestInstance::claim(builder, Declare::new("quit", "x")).await.unwrap();
        instance.tick().await.unwrap();
        let reason = instance.tick().await.err().map(|error| *error.downcast().unwrap());
        assert_eq!(reason, expected, "{change}");
    }
}

#[tokio::test]
async fn a_long_pass_is_told_to_stop_and_its_own_error_comes_back() {
    let db = TestDb::new().await;
    let builder = Fleet::builder(db.url()).worker_fn("socket", |tick: Tick| async move {
        Err(io::Error::other(tick.cancelled().await.to_string()).into())
    });
    let mut instance = TestInstance::claim(builder, Declare::new("socket", "x")).await.unwrap();
    let error = instance.tick_until(async { StopReason::Drain }).await.unwrap_err();
    assert_eq!(error.downcast::<io::Error>().unwrap().to_string(), "drain");
}

#[tokio::test]
async fn a_row_that_cannot_run_is_refused_with_the_cause() {
    let db = TestDb::new().await;
    let refusal = async |builder, row| match TestInstance::claim(builder, row).await {
        Err(Error::Invalid(why)) => why,
        other => panic!("{other:?}"),
    };
    let mut held = TestInstance::claim(adder(&db).0, row().config("five")).await.unwrap();
    assert!(held.tick().await.unwrap_err().to_string().contains("config is not valid"));
    assert!(refusal(adder(&db).0, row()).await.contains("target is filled"));
    assert!(refusal(adder(&db).0, Declare::new("sub", "x")).await.contains("no kind \"sub\""));
    assert!(refusal(adder(&db).0.scope("eu"), row().scope("us")).await.contains("scope"));
    let suspend = "UPDATE pgfleet.worker SET suspended = true";
    db.client().await.batch_execute(suspend).await.unwrap();
    assert!(refusal(adder(&db).0, row()).await.contains("suspended"));
}

#[cfg(feature = "schedule")]
#[tokio::test]
async fn a_schedule_fires_at_once_from_an_old_checkpoint() {
    use pgfleet::schedule::{self, Firing, Schedule};

    let db = TestDb::new().await;
    let report = |firing: Firing| async move {
        Ok(firing.transaction().await?.batch_execute("INSERT INTO log DEFAULT VALUES").await?)
    };
    let builder = Fleet::builder(db.url()).worker("report", schedule::worker(report));
    let yearly = Declare::new("report", "x").config(Schedule::new("0 2 1 7 *").unwrap());
    let mut instance = TestInstance::claim(builder, yearly).await.unwrap();
    let sql = db.client().await;
    sql.batch_execute("CREATE TABLE log ()").await.unwrap();
    instance.set_checkpoint(&serde_json::json!({"after": "2000-01-01T00:00:00Z"})).await.unwrap();
    for _ in 0..2 {
        instance.tick().await.unwrap();
        assert_eq!(value::<i64>(&sql, "SELECT count(*) FROM log").await, 1);
    }
}
