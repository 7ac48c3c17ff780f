//! An error's source, whether it is worth retrying, and the text that is stored for it.

use std::error::Error as _;

use pgfleet::{BoxError, Declare, Event, Subscribe, Suspend, Tick, TransactionError};
use tokio_postgres::IsolationLevel::Serializable;
use tokio_postgres::error::SqlState;

use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica};
use crate::support::holder::{Holder, entries, ledger, write, writing};
use crate::support::wait::{eventually_eq, within};

#[tokio::test]
async fn an_abort_has_the_drivers_error_as_its_source_and_only_a_passing_one_is_retryable() {
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    let (_a, tick) = Holder::of_x(db.url()).await;
    let mut skewed = Vec::new();
    for n in [1, 2] {
        let tx = tick.transaction_with(Serializable).await.unwrap();
        entries(&tx).await;
        write(&tx, &tick, n).await.unwrap();
        skewed.push(tx);
    }
    skewed.remove(0).commit().await.unwrap();
    let conflict = skewed.remove(0).commit().await.unwrap_err();
    let source: &tokio_postgres::Error = conflict.source().unwrap().downcast_ref().unwrap();
    assert_eq!(source.code(), Some(&SqlState::T_R_SERIALIZATION_FAILURE));
    assert!(conflict.is_retryable());

    sql.batch_execute("ALTER TABLE ledger ADD UNIQUE (n) INITIALLY DEFERRED").await.unwrap();
    assert!(!writing(&tick, 1).await.commit().await.unwrap_err().is_retryable());

    let tx = tick.transaction().await.unwrap();
    tx.save_checkpoint("text").await.unwrap();
    let mistyped = tx.checkpoint::<i64>().await.unwrap_err();
    assert!(mistyped.source().unwrap().is::<serde_json::Error>() && !mistyped.is_retryable());

    tx.batch_execute("SELECT pg_terminate_backend(pg_backend_pid())").await.unwrap_err();
    eventually_eq("the connection's end", async || tx.is_closed(), true).await;
    assert!(tx.commit().await.unwrap_err().is_retryable());

    assert!(!TransactionError::ClaimLost.is_retryable());
    assert!(!TransactionError::OutcomeUnknown("no answer".into()).is_retryable());
    assert!(TransactionError::Unavailable("no answer".into()).is_retryable());
}

#[tokio::test]
async fn a_message_that_met_a_lock_is_retryable_and_one_for_a_missing_row_is_not() {
    let db = TestDb::new().await;
    let fleet = replica(db.url(), "a", LONG).start().await.unwrap();
    fleet.send(Declare::new("job", "x")).await.unwrap();
    let (locker, app) = (db.client().await, db.client().await);
    locker.batch_execute("BEGIN; SELECT FROM pgfleet.worker FOR UPDATE").await.unwrap();
    app.batch_execute("SET lock_timeout = '10ms'").await.unwrap();
    let locked = fleet.send_in(&app, Suspend::new("job", "x")).await.unwrap_err();
    assert!(locked.is_retryable());
    let source: &tokio_postgres::Error = locked.source().unwrap().downcast_ref().unwrap();
    assert_eq!(source.code(), Some(&SqlState::LOCK_NOT_AVAILABLE));
    assert!(!fleet.send_in(&app, Suspend::new("job", "y")).await.unwrap_err().is_retryable());
    fleet.shutdown().await.unwrap();
}

/// Stands in the chain of sources in the place of the error that it wraps.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct AppError(TransactionError);

async fn fail(tick: Tick) -> Result<(), BoxError> {
    let tx = tick.transaction().await?;
    tx.batch_execute("INSERT INTO once VALUES (1), (1)").await?;
    match tick.key() {
        "aborted" => tx.commit().await?,
        "wrapped" => tx.commit().await.map_err(AppError)?,
        "driver" => tx.batch_execute("SELECT 1 / 0").await?,
        "config" => tick.config::<bool>().map(drop)?,
        _ => {
            tx.save_checkpoint(&7).await?;
            tx.checkpoint::<bool>().await?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_failure_gives_its_cause_once() {
    let db = TestDb::new().await;
    let table = "CREATE TABLE once (n integer UNIQUE INITIALLY DEFERRED)";
    db.client().await.batch_execute(table).await.unwrap();
    let fleet = replica(db.url(), "a", LONG).worker_fn("job", fail).start().await.unwrap();
    let mut events = fleet.send(Subscribe).await.unwrap();
    let aborted = "the transaction was aborted: duplicate key value violates unique constraint \
                   \"once_n_key\"";
    for (row, expected) in [
        ("aborted", aborted),
        ("wrapped", aborted),
        ("driver", "db error: ERROR: division by zero"),
        ("config", "the row's config is not valid: invalid type: map, expected a boolean"),
        ("checkpoint", "the checkpoint is not valid: invalid type: integer, expected a boolean"),
    ] {
        fleet.send(Declare::new("job", row)).await.unwrap();
        let error = loop {
            match within("a failure", events.recv()).await.unwrap() {
                Event::Failed { key, error, .. } if key == row => break error,
                _ => {}
            }
        };
        assert_eq!(error, expected);
    }
    fleet.shutdown().await.unwrap();
}
