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
//!
//! # Rewinding and skipping
//!
//! A [`Rewind`](crate::Rewind) goes back to the table's oldest row, whatever the cursor's [`Start`] is. These rules hold
//! for it, for the SQL function `rewind` and for `pgfleet rewind`:
//!
//! - Its check for deleted rows finds pruning from the oldest row on, but can miss rows that were deleted from the
//!   middle. Below the beginning of the cursor's [record](#rows-with-an-old-xid), it takes a table whose ids begin above
//!   1 for one that was pruned.
//! - It refuses if its transaction has already written to a table that is not empty now, since a batch may have written
//!   there meanwhile. So rewind first.
//! - Its transaction must be at `READ COMMITTED`, and not one of the cursor's own batches. It needs a replica's grants.
//! - A slow batch that has locked the projection can make the transaction fail with a deadlock. Then run it again.
//!
//! To skip rows, suspend the cursor's row, call the SQL function `set_checkpoint` with `{"after_id": N}`, and resume it.
//! If ids [rise](Cursor::id_column), the sequence's current value must be at least `N`. If they do not, rows that are
//! inserted after the cursor's next tick are delivered whatever their ids. With a checkpoint of NULL, the cursor starts
//! again from the beginning, or under [`Start::Present`] from its next tick.
//!
//! # What a cursor costs
//!
//! Idle cursors on one table cost little more than one does, because on each replica they share a statement that asks
//! whether the table has any new row. A cursor that filters on several columns shares it only if an index begins with
//! the `xid` column. A regular tick reuses the last answer if that is younger than both a second and a quarter of the
//! `poll_rate`, so a row that commits just before a tick may wait for the next one. A tick that was woken always looks
//! for itself. If you rename a column that an idle cursor uses, it may report that only when the table next gets a row.
//!
//! A cursor stores a checkpoint when it first starts. After that a tick that finds no rows writes nothing, with three
//! exceptions. It stores a lower count when it finds that [counted](#rows-with-an-old-xid) rows were deleted. After a
//! restore, if it relies on `xmin`, it stores its checkpoint when the cluster's transaction ids pass a restored row's
//! `xid`. And an idle shard reads the table's highest id once a minute, and stores its checkpoint if that id has grown.
//! Comparing the table with the record of delivered ids takes one more statement for every 15 or more that look for rows.
//!
//! A backlog drains in linear time, and its ids take at most 1 MiB of memory at once. If the handler has taken neither
//! a transaction nor a receipt, the cursor reads the next batch on a second connection while it records this one.
//! Behind a pooler it prepares no statement, so it works with PgBouncer in transaction mode.
//!
#![doc = include_str!("existing_table.md")]
//!
#![doc = include_str!("unusual_rows.md")]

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
/// Each row of the table is read into a `T` from its JSON form (`row_to_json`), with a field for each
/// column. So times, uuids and enums arrive as strings, and `bytea` as hex. No number is rounded on the
/// way, even inside arrays, composites, `json` and `jsonb`:
///
/// - A `String`, or a type whose name ends in `Decimal`, gets the digits, such as `"12.50"`.
/// - An `f64` or `f32` gets the nearest value, or NaN or an infinity if the column holds that. A number beyond its
///   range is an error.
/// - A [`serde_json::Value`] gets a number if it can hold it exactly, and otherwise a string of the digits, such as
///   `"99999999999999.99"`. NaN and the infinities are strings.
///
/// Inside untagged enums and `flatten` fields, numbers have the same limits as in a [checkpoint](crate::Tick::checkpoint). A row that cannot be
/// read as a `T` counts as one that the handler fails on. It is retried after the waits that the kind's
/// `tick_retry` sets.
///
/// With a backlog, a pass delivers batch after batch, and checks between them whether it has been told to stop. After
/// 5 s it ends and the next follows at once, so the kind's `timeout` should be longer than that. If one of the cursor's
/// own statements gets no answer in 30 s, the pass fails, and the next attempt gets twice as long. Postgres keeps
/// running the abandoned statement unless `client_connection_check_interval` is set.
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
    ///
    /// Until the first call the handler holds no connection, and may take as long as it needs.
    pub async fn transaction(&self) -> Result<&Transaction, TransactionError> {
        self.step.transaction().await
    }

    /// As [`transaction`](Self::transaction), on a connection from the app's own sqlx pool. Needs the
    /// feature `sqlx-0_9` or `sqlx-0_8`.
    ///
    /// Dropping the result does not end the transaction. Once it is dropped, the next call gives the
    /// same transaction again, whichever pool it is given.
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
    /// A handler that takes the receipt must commit such a transaction before it returns `Ok`. So one with
    /// nothing to write should not take it. docs/drivers.md has an example, and what each outcome leads to.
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
