//! Firings and batches that are recorded through the public SQL, as any driver can.

use std::sync::Arc;

use diesel::r2d2::{ConnectionManager, Pool};
use pgfleet::cursor::{self, Batch};
use pgfleet::schedule::{self, Firing};
use pgfleet::testing::TestInstance;
use pgfleet::{BoxError, Declare, Fleet, StopReason};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{Mutex, mpsc, oneshot};
use tokio_postgres::Client;

use super::{Event, cursor_on_events, diesel_example, five_events, schedule_three_years_behind};
use crate::support::db::TestDb;
use crate::support::fleet::value;
use crate::support::holder::{entries, ledger, until_blocked};
use crate::support::wait::within;

/// Begins a transaction, records the receipt, and writes the numbers to the ledger.
async fn apply(
    client: &Client,
    receipt: &str,
    numbers: &[i64],
) -> Result<(), tokio_postgres::Error> {
    client.batch_execute("ROLLBACK; BEGIN").await?;
    client.execute("SELECT pgfleet.record_progress($1)", &[&receipt]).await?;
    client
        .execute("INSERT INTO ledger (n) SELECT unnest($1::bigint[])", &[&numbers])
        .await
        .map(drop)
}

#[track_caller]
fn sqlstate(outcome: Result<(), tokio_postgres::Error>) -> String {
    outcome.unwrap_err().code().unwrap().code().to_owned()
}

/// A batch whose handler has taken the receipt, and waits for the test to give its result.
struct Handling {
    receipt: String,
    ids: Vec<i64>,
    result: oneshot::Sender<Result<(), BoxError>>,
}

impl Handling {
    async fn commit(&self, client: &Client) -> Result<(), tokio_postgres::Error> {
        apply(client, &self.receipt, &self.ids).await?;
        client.batch_execute("COMMIT").await
    }
}

struct Puppet {
    cursor: TestInstance,
    batches: mpsc::UnboundedReceiver<Handling>,
}

impl Puppet {
    async fn claim(db: &TestDb) -> Self {
        let (hand_over, batches) = mpsc::unbounded_channel();
        let worker = cursor::worker(move |batch: Batch<Event>| {
            let hand_over = hand_over.clone();
            async move {
                let (result, given) = oneshot::channel();
                let ids = batch.rows().iter().map(|event| event.id).collect();
                let _ = hand_over.send(Handling { receipt: batch.receipt()?, ids, result });
                given.await?
            }
        });
        let cursor = cursor_on_events(Fleet::builder(db.url()).worker("job", worker)).await;
        Self { cursor, batches }
    }

    /// Runs a pass, in which `act` stands for the handler.
    async fn tick(
        &mut self,
        mut act: impl AsyncFnMut(&Handling) -> Result<(), BoxError>,
    ) -> Result<(), String> {
        let handle = async {
            while let Some(batch) = self.batches.recv().await {
                let result = act(&batch).await;
                let _ = batch.result.send(result);
            }
        };
        tokio::select! {
            outcome = within("the pass", self.cursor.tick()) => outcome.map_err(|error| error.to_string()),
            () = handle => unreachable!("the worker has a sender"),
        }
    }

    async fn catch_up(&mut self, client: &Client) {
        self.tick(async |batch| Ok(batch.commit(client).await?)).await.unwrap();
        assert_eq!(entries(client).await, [1, 2, 3, 4, 5]);
    }
}

#[tokio::test]
async fn a_batch_that_committed_is_not_repeated_though_its_handler_then_failed() {
    let db = TestDb::new().await;
    let (sql, mut puppet) = (five_events(&db).await, Puppet::claim(&db).await);
    let failed = puppet.tick(async |batch| {
        batch.commit(&sql).await?;
        Err("the reply was lost".into())
    });
    assert_eq!(failed.await.unwrap_err(), "the reply was lost");
    puppet.catch_up(&sql).await;
}

#[tokio::test]
async fn a_batch_that_did_not_commit_is_repeated_though_its_handler_returned_ok() {
    let db = TestDb::new().await;
    let (sql, mut puppet) = (five_events(&db).await, Puppet::claim(&db).await);
    let failed = puppet.tick(async |batch| {
        apply(&sql, &batch.receipt, &batch.ids).await?;
        sql.batch_execute("SELECT 1 / 0").await.unwrap_err();
        Ok(sql.batch_execute("COMMIT").await?)
    });
    assert!(failed.await.unwrap_err().contains("no transaction that called record_progress"));
    puppet.catch_up(&sql).await;
}

#[tokio::test]
async fn an_abandoned_attempt_cannot_commit_after_its_retry() {
    let db = TestDb::new().await;
    let (sql, mut puppet) = (five_events(&db).await, Puppet::claim(&db).await);
    let mut abandoned = String::new();
    let failed = puppet.tick(async |batch| {
        abandoned = batch.receipt.clone();
        Err("timed out".into())
    });
    failed.await.unwrap_err();
    puppet.catch_up(&sql).await;
    assert_eq!(sqlstate(apply(&sql, &abandoned, &[1, 2]).await), "PF002");
}

#[tokio::test]
async fn a_retry_cannot_commit_after_an_abandoned_attempt_that_was_still_open() {
    let db = TestDb::new().await;
    let (sql, mut puppet) = (five_events(&db).await, Puppet::claim(&db).await);
    let (straggler, watcher) = (db.client().await, db.client().await);
    // The first batch inserts the checkpoint, and the second updates it.
    for _ in 0..2 {
        let failed = puppet.tick(async |batch| {
            apply(&straggler, &batch.receipt, &batch.ids).await?;
            Err("timed out".into())
        });
        failed.await.unwrap_err();
        let retry = puppet.tick(async |batch| {
            let (retried, ()) = tokio::join!(batch.commit(&sql), async {
                until_blocked(&watcher).await;
                straggler.batch_execute("COMMIT").await.unwrap();
            });
            Err(sqlstate(retried).into())
        });
        assert_eq!(retry.await.unwrap_err(), "PF002");
    }
    puppet.catch_up(&sql).await;
}

#[tokio::test]
async fn a_receipt_is_refused_once_its_table_was_rewritten_or_its_claim_is_lost() {
    let db = TestDb::new().await;
    let (sql, mut puppet) = (five_events(&db).await, Puppet::claim(&db).await);
    let rewritten = puppet.tick(async |batch| {
        sql.batch_execute("VACUUM FULL event").await?;
        Err(sqlstate(batch.commit(&sql).await).into())
    });
    assert_eq!(rewritten.await.unwrap_err(), "PF002");

    let other = db.client().await;
    let lost = puppet.tick(async |batch| {
        apply(&sql, &batch.receipt, &batch.ids).await?;
        other.batch_execute("DELETE FROM pgfleet.slot WHERE kind = 'job'").await?;
        Err(sqlstate(sql.batch_execute("COMMIT").await).into())
    });
    assert_eq!(lost.await.unwrap_err(), "PF001");
    let stopped = puppet.cursor.tick().await.unwrap_err();
    assert_eq!(stopped.downcast_ref(), Some(&StopReason::ClaimLost));
    assert_eq!(entries(&sql).await, [0; 0]);
}

/// Postgres 18 lists such a client like a background process. Once process ids have wrapped
/// around, it may have the lowest of them.
#[tokio::test]
async fn a_client_that_gives_up_its_login_is_not_taken_for_a_crash() {
    let db = TestDb::new().await;
    let sql = five_events(&db).await;
    let mut login = TcpStream::connect(("127.0.0.1", db.port())).await.unwrap();
    let startup_message = b"\0\0\0\x17\0\x03\0\0user\0postgres\0\0";
    login.write_all(startup_message).await.unwrap();
    assert_eq!(login.read_u8().await.unwrap(), b'R', "the server asks for a password");

    let mut puppet = Puppet::claim(&db).await;
    let mut login = Some(login);
    let pass = puppet.tick(async |batch| {
        if let Some(mut login) = login.take() {
            login.shutdown().await?;
            login.read_to_end(&mut Vec::new()).await?;
        }
        Ok(batch.commit(&sql).await?)
    });
    pass.await.unwrap();
    assert_eq!(entries(&sql).await, [1, 2, 3, 4, 5]);
}

#[tokio::test]
async fn a_receipt_is_refused_outside_a_transaction() {
    let db = TestDb::new().await;
    let (sql, mut puppet) = (five_events(&db).await, Puppet::claim(&db).await);
    let alone = puppet.tick(async |batch| {
        let call = sql.execute("SELECT pgfleet.record_progress($1)", &[&batch.receipt]).await;
        Err(sqlstate(call.map(drop)).into())
    });
    assert_eq!(alone.await.unwrap_err(), "25P01");
    puppet.catch_up(&sql).await;
}

#[tokio::test]
async fn text_that_is_no_receipt_is_refused() {
    let db = TestDb::new().await;
    let (sql, _puppet) = (five_events(&db).await, Puppet::claim(&db).await);
    for text in [None, Some(""), Some("17"), Some("{}")] {
        let call = sql.execute("SELECT pgfleet.record_progress($1)", &[&text]).await;
        assert_eq!(sqlstate(call.map(drop)), "22023", "{text:?}");
    }
}

#[tokio::test]
async fn each_firing_takes_effect_once_though_every_handler_fails_after_its_commit() {
    let db = TestDb::new().await;
    let (sql, client) = (ledger(&db).await, Arc::new(Mutex::new(db.client().await)));
    let worker = schedule::worker(move |firing: Firing| {
        let client = client.clone();
        async move {
            let client = client.lock().await;
            apply(&client, &firing.receipt()?, &[firing.time().year().into()]).await?;
            client.batch_execute("COMMIT").await?;
            Err("the reply was lost".into())
        }
    });
    let mut yearly =
        schedule_three_years_behind(Fleet::builder(db.url()).worker("job", worker)).await;
    for _ in 0..3 {
        yearly.tick().await.unwrap_err();
    }
    yearly.tick().await.unwrap();
    assert_eq!(entries(&sql).await, [2001, 2002, 2003]);
}

#[tokio::test]
async fn the_manuals_diesel_example_runs() {
    assert!(include_str!("../../../docs/drivers.md").contains(include_str!("diesel_example.rs")));
    let db = TestDb::new().await;
    let sql = five_events(&db).await;
    let tables = "CREATE TABLE shipment (order_id bigint); CREATE TABLE sync_log (tenant text)";
    sql.batch_execute(tables).await.unwrap();
    let pool = Pool::builder().max_size(1).build(ConnectionManager::new(db.url())).unwrap();

    let for_cursor = pool.clone();
    let ship = cursor::worker(move |batch| diesel_example::ship(batch, for_cursor.clone()));
    let mut cursor = cursor_on_events(Fleet::builder(db.url()).worker("job", ship)).await;
    cursor.tick().await.unwrap();
    cursor.tick().await.unwrap();
    let shipped = "SELECT array_agg(order_id ORDER BY order_id) FROM shipment";
    assert_eq!(value::<Vec<i64>>(&sql, shipped).await, [1, 2, 3, 4, 5]);

    let sync = move |tick| diesel_example::sync(tick, pool.clone());
    let builder = Fleet::builder(db.url()).worker_fn("sync", sync);
    let mut poller = TestInstance::claim(builder, Declare::new("sync", "acme")).await.unwrap();
    poller.tick().await.unwrap();
    poller.lose_claim().await.unwrap();
    assert!(poller.tick().await.unwrap_err().to_string().contains("is lost"));
    assert_eq!(value::<i64>(&sql, "SELECT count(*) FROM sync_log").await, 1);
}
