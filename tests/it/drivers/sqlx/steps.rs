//! Firings and batches that write through sqlx.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use pgfleet::cursor::{self, Batch};
use pgfleet::schedule::{self, Firing};
use pgfleet::{BoxError, Fleet, Remove, SqlxTransactionError, StopReason, TransactionError};

use super::pool::{pool, write};
use super::sqlx::{Executor, PgPool};
use crate::drivers::{Event, cursor_on_events, five_events, schedule_three_years_behind};
use crate::support::db::TestDb;
use crate::support::fleet::value;
use crate::support::holder::{entries, ledger};

#[tokio::test]
async fn a_batch_is_recorded_with_its_writes_or_not_at_all() {
    async fn handle(batch: Batch<Event>, pool: PgPool, attempt: u32) -> Result<(), BoxError> {
        // Each call gives the same transaction.
        for event in batch.rows() {
            write(&mut *batch.sqlx_transaction(&pool).await?, event.id).await?;
        }
        match attempt {
            1 => Err("failed after writing".into()),
            2 => {
                let mut tx = batch.sqlx_transaction(&pool).await?;
                tx.execute("SELECT 1 / 0").await.unwrap_err();
                Ok(())
            }
            3 => Ok(batch.sqlx_transaction(&pool).await?.execute("ROLLBACK").await.map(drop)?),
            _ => Ok(()),
        }
    }
    let db = TestDb::new().await;
    let (sql, pool, attempts) = (five_events(&db).await, pool(db.url(), 1), AtomicU32::new(0));
    let worker = cursor::worker(move |batch| {
        handle(batch, pool.clone(), attempts.fetch_add(1, Ordering::Relaxed))
    });
    let mut cursor = cursor_on_events(Fleet::builder(db.url()).worker("job", worker)).await;
    for error in ["failed after writing", "the transaction was aborted", "ended its fenced"] {
        let failure = cursor.tick().await.unwrap_err().to_string();
        assert!(failure.contains(error), "{failure}");
        assert_eq!(entries(&sql).await, [1, 2]);
    }
    for _ in 0..2 {
        cursor.tick().await.unwrap();
        assert_eq!(entries(&sql).await, [1, 2, 3, 4, 5]);
    }
}

#[tokio::test]
async fn a_firing_is_recorded_with_its_writes_or_not_at_all() {
    let db = TestDb::new().await;
    let (sql, pool) = (ledger(&db).await, pool(db.url(), 1));
    let attempts = Arc::new(AtomicU32::new(0));
    let worker = schedule::worker(move |firing: Firing| {
        let (pool, attempt) = (pool.clone(), attempts.fetch_add(1, Ordering::Relaxed));
        async move {
            let mut tx = firing.sqlx_transaction(&pool).await?;
            write(&mut tx, firing.time().year().into()).await?;
            if attempt == 1 { Err("failed after writing".into()) } else { Ok(()) }
        }
    });
    let mut yearly =
        schedule_three_years_behind(Fleet::builder(db.url()).worker("job", worker)).await;
    yearly.tick().await.unwrap_err();
    assert_eq!(entries(&sql).await, [2001]);
    for _ in 0..2 {
        yearly.tick().await.unwrap();
        assert_eq!(entries(&sql).await, [2001, 2002, 2003]);
    }
}

#[tokio::test]
async fn a_handler_gets_only_one_transaction() {
    async fn handle(batch: Batch<Event>, pool: PgPool) -> Result<(), BoxError> {
        let first = batch.rows()[0].id;
        if first == 1 {
            let mut tx = batch.sqlx_transaction(&pool).await?;
            write(&mut tx, first).await?;
            assert!(matches!(batch.transaction().await, Err(TransactionError::SecondTransaction)));
            let again = batch.sqlx_transaction(&pool).await;
            assert!(matches!(again, Err(SqlxTransactionError::SecondTransaction)));
        } else {
            batch
                .transaction()
                .await?
                .execute("INSERT INTO ledger (n) VALUES ($1)", &[&first])
                .await?;
            let other = batch.sqlx_transaction(&pool).await;
            assert!(matches!(other, Err(SqlxTransactionError::SecondTransaction)));
        }
        assert!(matches!(batch.receipt(), Err(TransactionError::SecondTransaction)));
        Ok(())
    }
    let db = TestDb::new().await;
    let (sql, pool) = (five_events(&db).await, pool(db.url(), 2));
    let worker = cursor::worker(move |batch| handle(batch, pool.clone()));
    cursor_on_events(Fleet::builder(db.url()).worker("job", worker)).await.tick().await.unwrap();
    assert_eq!(entries(&sql).await, [1, 3, 5]);
}

#[tokio::test]
async fn a_handler_may_suspend_or_remove_its_own_row() {
    for removes in [false, true] {
        let db = TestDb::new().await;
        let (sql, pool) = (ledger(&db).await, pool(db.url(), 1));
        let worker = schedule::worker(move |firing: Firing| {
            let pool = pool.clone();
            async move {
                let mut tx = firing.sqlx_transaction(&pool).await?;
                write(&mut tx, firing.time().year().into()).await?;
                match removes {
                    true => drop(tx.send(Remove::new("job", "x")).await?),
                    false => tx.suspend("once is enough").await?,
                }
                Ok(())
            }
        });
        let builder = Fleet::builder(db.url()).worker("job", worker);
        let stopped = schedule_three_years_behind(builder).await.tick().await.unwrap_err();
        if !removes {
            assert_eq!(stopped.downcast_ref(), Some(&StopReason::Suspended));
        }
        let running = "SELECT count(*) FROM pgfleet.worker WHERE kind = 'job' AND NOT suspended";
        assert_eq!(value::<i64>(&sql, running).await, 0);
        assert_eq!(entries(&sql).await, [2001]);
    }
}
