//! Workers that follow an append-only table, such as an outbox or an event log.
//!
//! Each row of the kind is one cursor, with a [`Cursor`] as its config. The table needs an integer
//! id from a sequence, and the id of the transaction that wrote each row:
//!
//! ```sql
//! CREATE TABLE outbox (
//!     id    bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
//!     xid   xid8 NOT NULL DEFAULT pg_current_xact_id(),
//!     topic text NOT NULL
//! );
//! CREATE INDEX ON outbox (xid);
//! ```
//!
//! ```no_run
//! use pgfleet::cursor::{self, Batch, Cursor};
//! use pgfleet::{BoxError, Declare, Fleet};
//!
//! #[derive(serde::Deserialize)]
//! struct Event {
//!     topic: String,
//! }
//!
//! async fn count(batch: Batch<Event>) -> Result<(), BoxError> {
//!     let tx = batch.transaction().await?;
//!     for event in batch.rows() {
//!         tx.execute("UPDATE topic SET events = events + 1 WHERE name = $1", &[&event.topic]).await?;
//!     }
//!     Ok(())
//! }
//!
//! # async fn run(url: &str) -> Result<(), BoxError> {
//! let fleet = Fleet::builder(url).worker("count", cursor::worker(count)).start().await?;
//! fleet.send(Declare::new("count", "all").config(Cursor::new("outbox"))).await?;
//! # Ok(()) }
//! ```
//!
//! No committed row is skipped, however late it commits, and a row that committed before another
//! was inserted comes first. What the handler writes in [`Batch::transaction`] happens exactly once
//! for each row, across crashes and handoffs. Anything else that it does happens at least once.
//!
//! To share one table among several replicas, split its cursor with [`Cursor::shards`].
//!
//! If the handler fails, the cursor finds the row that it fails on, and its error names that. Nothing overtakes
//! the row, unless an operator or [`Kind::set_aside_after`](crate::Kind::set_aside_after) sets it aside.
//! [`Rewind`](crate::Rewind) has a cursor deliver its rows again.
//!
//! A cursor that cannot be sure of this stops, and its row's error says why and how to go on.

mod bad_rows;
mod checkpoint;
mod config;
mod deliver;
mod executor;
mod progress;
mod restore;
mod runner;
mod shards;
mod table;

use std::future::{Ready, ready};
use std::sync::Arc;

use serde::de::DeserializeOwned;

pub use self::config::{Cursor, Start, Table};
pub use self::progress::lag::lag;
#[cfg(feature = "inspect")]
pub(crate) use self::progress::lag::lag_up_to;
pub use self::progress::passed::{Passed, passed};
#[doc(hidden)]
pub use self::runner::CursorWorker;
pub use self::shards::reshard::reshard;
use crate::worker::step::{Step, check_first_slot};
use crate::{BoxError, Claimed, Tick, Transaction, TransactionError};

/// Makes a kind's rows cursors that give `handler` their batches. Give the result to
/// [`Builder::worker`](crate::Builder::worker).
///
/// Each row of the table is read into a `T` from its JSON form, with a field for each column. No
/// number is rounded on the way: one that a [`serde_json::Value`] cannot hold arrives as a string.
pub fn worker<T, F, Fut>(
    handler: F,
) -> impl Fn(Claimed<Cursor>) -> Ready<Result<CursorWorker<T, F>, BoxError>> + Send + Sync + 'static
where
    T: DeserializeOwned + Send + 'static,
    F: Fn(Batch<T>) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<(), BoxError>> + Send,
{
    let handler = Arc::new(handler);
    move |row| {
        let checked = check_first_slot(&row, "cursor").and_then(|()| Ok(row.config.check()?));
        ready(checked.map(|()| CursorWorker::new(handler.clone(), row.config)))
    }
}

/// The next rows of the table, as the handler gets them.
pub struct Batch<T = serde_json::Value> {
    step: Arc<Step>,
    rows: Vec<T>,
}

impl<T> Batch<T> {
    /// The key of the cursor's row.
    pub fn key(&self) -> &str {
        self.step.tick.key()
    }

    /// The rows, in id order. There is at least one.
    pub fn rows(&self) -> &[T] {
        &self.rows
    }

    /// The tick that this batch runs in, for its token and its signal to stop. It gives no transaction
    /// and sends no message, as those would not record the batch.
    pub fn tick(&self) -> &Tick {
        &self.step.tick
    }

    /// The fenced transaction that records this batch. It opens at the first call, and commits
    /// when the handler returns `Ok`. The row's checkpoint is the cursor's own, so it saves no other.
    /// A statement that fails aborts it, so put one that may fail in a savepoint.
    pub async fn transaction(&self) -> Result<&Transaction, TransactionError> {
        self.step.transaction().await
    }

    /// As [`transaction`](Self::transaction), on a connection from the app's own sqlx pool. Needs the
    /// feature `sqlx-0_9` or `sqlx-0_8`.
    ///
    /// Dropping the result does not end the transaction. Once it is dropped, the next call gives the
    /// same transaction again.
    #[cfg(any(feature = "sqlx-0_8", feature = "sqlx-0_9"))]
    pub async fn sqlx_transaction<P: crate::SqlxPool>(
        &self,
        pool: &P,
    ) -> Result<crate::SqlxTransactionRef<'_, P>, crate::SqlxTransactionError<P::Error>> {
        self.step.sqlx_transaction(pool).await
    }

    /// For any other driver: the text to pass to the SQL function `record_progress`, as the first
    /// statement of the handler's own transaction. What that writes then happens exactly once.
    ///
    /// A handler that takes the receipt must commit such a transaction before it returns `Ok`.
    pub fn receipt(&self) -> Result<String, TransactionError> {
        self.step.receipt()
    }
}

// The rows may hold anything.
impl<T> std::fmt::Debug for Batch<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Batch").field("tick", self.tick()).field("rows", &self.rows.len()).finish()
    }
}
