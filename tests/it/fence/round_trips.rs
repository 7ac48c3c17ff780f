//! How often each of the main jobs waits for the database.

use std::sync::Arc;
use std::time::Duration;

use deadpool_postgres::{Manager, Pool};
use pgfleet::cursor::{self, Batch, Cursor};
use pgfleet::schedule::{self, Firing, Missed, Schedule};
use pgfleet::{Ask, BoxError, Builder, Declare, Tell, Transaction};
use tokio::sync::mpsc::unbounded_channel;
use tokio_postgres::NoTls;

use super::pending::mails;
use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica};
use crate::support::holder::{Holder, impatient, ledger};
use crate::support::proxy::Proxy;
use crate::support::wait::within;

/// A slow way to a database that has the ledger, on which round trips are counted.
pub struct FarPasses {
    proxy: Arc<Proxy>,
    pub url: String,
}

impl FarPasses {
    pub async fn start(db: &TestDb) -> Self {
        ledger(db).await;
        let proxy = Proxy::start(db.port());
        proxy.all().delay_replies(Duration::from_millis(20));
        Self { url: db.url_via(proxy.port()), proxy: proxy.into() }
    }

    /// A replica whose passes alone go this way.
    fn replica(&self, db: &TestDb) -> Builder {
        let pool = Pool::builder(Manager::new(self.url.parse().unwrap(), NoTls)).max_size(1);
        replica(db.url(), "a", LONG).pool(pool.build().unwrap())
    }

    /// The fewest that `job` takes. The first try connects and prepares, and on a busy machine two
    /// messages that are sent together may count as two.
    pub async fn round_trips(&self, mut job: impl AsyncFnMut()) -> usize {
        let mut fewest = usize::MAX;
        for _ in 0..5 {
            let before = self.proxy.round_trips();
            job().await;
            fewest = fewest.min(self.proxy.round_trips() - before);
        }
        fewest
    }

    /// A handler's call, and a future for the fewest round trips from one such call to the next.
    fn meter(&self) -> (impl Fn() + Clone + use<>, impl Future<Output = usize> + use<>) {
        let (proxy, (count, mut counts)) = (self.proxy.clone(), unbounded_channel());
        let fewest = async move {
            let mut seen = Vec::new();
            while seen.len() < 5 {
                seen.push(within("a call of the handler", counts.recv()).await.unwrap());
            }
            seen.windows(2).map(|pair| pair[1] - pair[0]).min().unwrap()
        };
        (move || count.send(proxy.round_trips()).unwrap_or_default(), fewest)
    }
}

async fn insert(tx: &Transaction) -> Result<(), BoxError> {
    let insert = tx.prepare_cached("INSERT INTO ledger (n) VALUES ($1)").await?;
    tx.execute(&insert, &[&1_i64]).await?;
    Ok(())
}

#[tokio::test]
async fn the_guides_pattern_takes_three_with_any_checkpoint_and_any_number_of_answers() {
    let db = TestDb::new().await;
    let far = FarPasses::start(&db).await;
    let mut a = Holder::start(far.replica(&db)).await;
    let tick = a.run("x").await;
    for checkpoint in [serde_json::json!(1), "a string".into()] {
        let pass = async || {
            let mails = mails::<5>(&a, &tick).await;
            tick.checkpoint::<serde_json::Value>().await.unwrap();
            let tx = tick.transaction().await.unwrap();
            insert(&tx).await.unwrap();
            tx.save_checkpoint(&checkpoint).await.unwrap();
            for mail in &mails {
                mail.reply_in(&tx, &checkpoint).await.unwrap();
            }
            tx.commit().await.unwrap();
        };
        assert_eq!(far.round_trips(pass).await, 3);
    }
}

#[tokio::test]
async fn a_firing_that_is_on_time_takes_four() {
    let db = TestDb::new().await;
    let far = FarPasses::start(&db).await;
    let (note_call, between_calls) = far.meter();
    let worker = schedule::worker(move |firing: Firing| {
        note_call();
        async move { insert(firing.transaction().await?).await }
    });
    let fleet = far.replica(&db).worker(impatient(), worker).start().await.unwrap();
    let schedule = Schedule::new("* * * * * *").unwrap().missed(Missed::All);
    fleet.send(Declare::new("job", "x").config(schedule)).await.unwrap();
    assert_eq!(between_calls.await, 4);
}

#[tokio::test]
async fn a_batch_of_a_backlog_takes_four() {
    let db = TestDb::new().await;
    let far = FarPasses::start(&db).await;
    let (note_call, between_calls) = far.meter();
    let events = "CREATE TABLE event (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
                                      xid xid8 NOT NULL DEFAULT pg_current_xact_id());
                  CREATE INDEX ON event (xid); INSERT INTO event SELECT FROM generate_series(1, 20)";
    db.client().await.batch_execute(events).await.unwrap();
    let worker = cursor::worker(move |batch: Batch<serde_json::Value>| {
        note_call();
        async move { insert(batch.transaction().await?).await }
    });
    let row = Declare::new("job", "x").config(Cursor::new("event").batch_size(2));
    let fleet = far.replica(&db).worker("job", worker).start().await.unwrap();
    fleet.send(row).await.unwrap();
    assert_eq!(between_calls.await, 4);
}

#[tokio::test]
async fn a_tell_takes_its_sender_one_and_an_ask_two() {
    let db = TestDb::new().await;
    let (far, (_a, tick)) = (FarPasses::start(&db).await, Holder::of_x(db.url()).await);
    let sender = pgfleet::Fleet::builder(&far.url).start().await.unwrap();
    let answer =
        async || within("mail", tick.receive::<i64>()).await.unwrap().done().await.unwrap();
    let tell = async || {
        sender.send(Tell::new("job", "x", 1)).await.unwrap();
        answer().await;
    };
    assert_eq!(far.round_trips(tell).await, 1);
    let ask = async || tokio::join!(sender.ask(Ask::<()>::new("job", "x", 1)), answer()).0.unwrap();
    assert_eq!(far.round_trips(ask).await, 2);
}
