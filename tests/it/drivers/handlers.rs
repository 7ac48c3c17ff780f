//! What the handler of a firing or a batch may not do, as it would not happen exactly once.

use pgfleet::cursor::{self, Batch};
use pgfleet::schedule::{self, Firing};
use pgfleet::{BoxError, Fleet, Tell, Tick};
use tokio_postgres::IsolationLevel;

use super::{Event, cursor_on_events, five_events, schedule_three_years_behind};
use crate::support::db::TestDb;
use crate::support::holder::{entries, write};

async fn assert_gives_no_transaction(tick: &Tick) {
    for error in [
        tick.transaction().await.unwrap_err().to_string(),
        tick.transaction_with(IsolationLevel::Serializable).await.unwrap_err().to_string(),
        tick.send(Tell::new("job", "x", 1)).await.unwrap_err().to_string(),
    ] {
        assert!(error.contains("would be repeated"), "{error}");
    }
}

#[tokio::test]
async fn a_batchs_tick_gives_no_transaction_and_its_transaction_saves_no_checkpoint() {
    let db = TestDb::new().await;
    let sql = five_events(&db).await;
    let worker = cursor::worker(async |batch: Batch<Event>| -> Result<(), BoxError> {
        assert_gives_no_transaction(batch.tick()).await;
        let tx = batch.transaction().await?;
        let error = tx.save_checkpoint(&1).await.unwrap_err().to_string();
        assert!(error.contains("its own position"), "{error}");
        write(tx, batch.tick(), batch.rows()[0].id).await
    });
    cursor_on_events(Fleet::builder(db.url()).worker("job", worker)).await.tick().await.unwrap();
    assert_eq!(entries(&sql).await, [1, 3, 5]);
}

#[tokio::test]
async fn a_firings_tick_gives_no_transaction() {
    let db = TestDb::new().await;
    let sql = five_events(&db).await;
    let worker = schedule::worker(async |firing: Firing| -> Result<(), BoxError> {
        assert_gives_no_transaction(firing.tick()).await;
        write(firing.transaction().await?, firing.tick(), firing.time().year().into()).await
    });
    let builder = Fleet::builder(db.url()).worker("job", worker);
    schedule_three_years_behind(builder).await.tick().await.unwrap();
    assert_eq!(entries(&sql).await, [2001, 2002, 2003]);
}
