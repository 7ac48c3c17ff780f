//! The checkpoint that is kept in memory never lets work be skipped or repeated.

use pgfleet::{BoxError, Claimed, Tick, Worker};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica};
use crate::support::holder::{Holder, entries, job, ledger, step, token_of, writing};
use crate::support::wait::within;

const LOSE_LAST_STEP: &str =
    "DELETE FROM ledger WHERE n = 2; UPDATE pgfleet.saved_checkpoint SET value = '1'";

#[tokio::test]
async fn work_on_a_checkpoint_that_a_failover_took_back_does_not_commit() {
    let db = TestDb::new().await;
    let (sql, (_a, tick)) = (ledger(&db).await, Holder::of_x(db.url()).await);
    step(tick.clone()).await.unwrap();
    for saves in [true, false] {
        step(tick.clone()).await.unwrap();
        sql.batch_execute(LOSE_LAST_STEP).await.unwrap();
        assert_eq!(tick.checkpoint().await.unwrap(), Some(2));
        // Neither a second read nor a transaction that rolls back has checked it.
        tick.checkpoint::<i64>().await.unwrap();
        writing(&tick, 3).await.rollback().await;
        let tx = writing(&tick, 3).await;
        if saves {
            tx.save_checkpoint(&3).await.unwrap();
        }
        let error = tx.commit().await.unwrap_err();
        assert!(error.to_string().contains("read it again") && !error.is_retryable(), "{error}");
    }
    step(tick).await.unwrap();
    assert_eq!(entries(&sql).await, [1, 2]);
}

#[tokio::test]
async fn a_pass_that_finds_nothing_to_do_reads_the_database_next() {
    let db = TestDb::new().await;
    let (sql, (_a, tick)) = (ledger(&db).await, Holder::of_x(db.url()).await);
    step(tick.clone()).await.unwrap();
    step(tick.clone()).await.unwrap();
    sql.batch_execute(LOSE_LAST_STEP).await.unwrap();
    tick.checkpoint::<i64>().await.unwrap();
    assert_eq!(tick.checkpoint().await.unwrap(), Some(1));
}

struct HandOver(UnboundedSender<Tick>);

impl Worker for HandOver {
    async fn tick(&mut self, tick: Tick) -> Result<(), BoxError> {
        self.0.send(tick.clone())?;
        Err(tick.cancelled().await.into())
    }
}

#[tokio::test]
async fn a_save_through_sql_is_seen_however_the_worker_got_its_token() {
    let db = TestDb::new().await;
    let (sql, (hand_over, mut ticks)) = (ledger(&db).await, unbounded_channel());
    let build = move |_: Claimed| std::future::ready(Ok(HandOver(hand_over.clone())));
    let mut a = Holder::start(replica(db.url(), "a", LONG).worker("built", build)).await;
    a.fleet.send(pgfleet::Declare::new("built", "x")).await.unwrap();
    a.fleet.send(job("x")).await.unwrap();
    let built = within("a pass", ticks.recv()).await.unwrap();
    for (tick, token) in [(built, token_of as fn(&Tick) -> i64), (a.tick().await, Tick::token)] {
        step(tick.clone()).await.unwrap();
        sql.execute("SELECT pgfleet.save_checkpoint($1, '7')", &[&token(&tick)]).await.unwrap();
        assert_eq!(tick.checkpoint().await.unwrap(), Some(7));
    }
}
