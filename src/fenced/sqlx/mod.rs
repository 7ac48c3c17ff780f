//! The fenced transaction, on the app's own sqlx pool.
//!
//! It wraps a transaction that sqlx began, so that sqlx makes a savepoint of any that the app nests in it.
//!
//! If such a nested `begin()` fails, sqlx rolls the whole transaction back, and each later statement
//! would commit on its own. So while the transaction is open, its session is read-only by default.

mod begun;
mod driver;

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use pgfleet_actors::worker::mail::Taken;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::begun::{Begun, ENDED_BY_SQLX};
use self::driver::DriverConnection;
pub use self::driver::{SqlxConnection, SqlxPool};
use super::ending::Open;
use super::wire::Message;
use super::{FencedClaim, SqlxTransactionError};
use crate::pg::DriverError;
use crate::schema::Schema;
use crate::store::command;
use crate::{Error, RowMessage};

/// As [`Transaction`](crate::Transaction), on a connection from the app's own sqlx pool. `P` is
/// `sqlx::PgPool`. Needs the feature `sqlx-0_9` or `sqlx-0_8`.
///
/// It dereferences to a `PgConnection`, so sqlx's queries and macros take `&mut *tx`.
///
/// ```no_run
/// # use pgfleet::{BoxError, Tick};
/// async fn count(tick: Tick, pool: sqlx::PgPool) -> Result<(), BoxError> {
///     let mut tx = tick.sqlx_transaction(&pool).await?;
///     let next = tx.checkpoint::<i64>().await?.unwrap_or(0) + 1;
///     sqlx::query("INSERT INTO counted VALUES ($1)").bind(next).execute(&mut *tx).await?;
///     tx.save_checkpoint(&next).await?;
///     Ok(tx.commit().await?)
/// }
/// ```
///
/// Give `&mut tx` to a function that takes `&mut PgConnection`. With `sqlx::Connection` in scope, `tx.begin()` makes a
/// savepoint, which suits a function that takes sqlx's `Transaction`. `SET TRANSACTION ISOLATION LEVEL` works as the
/// first statement. `SET LOCAL ROLE` is fine too, and that role needs no rights on pgfleet's schema.
///
/// After a statement has failed, roll back before you answer mail or save a checkpoint. Either would be undone, and
/// your next statement would fail in its place.
///
/// Dropping it rolls it back. If the server does not confirm that within a second, pgfleet closes the connection and
/// ends its backend.
///
/// A kind never has more passes queued at your pool than the pool has connections. So a backlog of firings delays the
/// app's own requests only until each connection has been used about once.
///
/// # Round trips
///
/// Its checkpoint and its answers to mail are sent with the commit. Give them after your own statements, as a statement
/// that follows them could be a rollback to a savepoint. That costs one more round trip each time, and one at the commit.
///
/// A checkpoint or reply that has a string in it, or is over 20 bytes, is sent as a parameter, because the text of a
/// statement that fails is logged. That costs one more round trip in all, or two if your statements are not prepared.
///
/// # Panics
///
/// If a nested `begin()` fails or is dropped before it returns, sqlx rolls the whole transaction back.
/// `&mut *tx` panics from then on, and a function that already has the connection finds it read-only.
///
/// pgfleet cannot make the session read-only behind a pooler, whose sessions other clients share, or if you have turned
/// off sqlx's `extra_float_digits`, by which it knows a direct connection. There, such a function's later statements
/// commit unfenced, so return the error of `begin()`.
#[must_use = "a transaction rolls back unless it is committed"]
pub struct SqlxTransaction<P: SqlxPool>(Open<Begun<P>>);

impl<P: SqlxPool> SqlxTransaction<P> {
    pub(crate) async fn begin(
        claim: &FencedClaim,
        pool: &P,
    ) -> Result<Self, SqlxTransactionError<P::Error>> {
        begun::begin(claim, pool).await.map(Self)
    }

    /// As [`Transaction::checkpoint`](crate::Transaction::checkpoint).
    pub async fn checkpoint<T: DeserializeOwned>(
        &mut self,
    ) -> Result<Option<T>, SqlxTransactionError<P::Error>> {
        let (fence, wire) = self.0.parts();
        fence.checkpoint(wire).await
    }

    /// As [`Transaction::save_checkpoint`](crate::Transaction::save_checkpoint).
    pub async fn save_checkpoint<T: Serialize + ?Sized>(
        &mut self,
        value: &T,
    ) -> Result<(), SqlxTransactionError<P::Error>> {
        let (fence, wire) = self.0.parts();
        wire.make_idle().await?;
        fence.save_checkpoint(value)
    }

    /// Suspends this row, if the transaction commits. The instance stops when the pass ends.
    pub async fn suspend(&mut self, reason: &str) -> Result<(), SqlxTransactionError<P::Error>> {
        let (fence, wire) = self.0.parts();
        fence.suspend(wire, reason).await
    }

    /// As [`Transaction::send`](crate::Transaction::send).
    pub async fn send(&mut self, message: impl RowMessage) -> Result<u64, Error> {
        let (fence, wire) = self.0.parts();
        fence.send(wire, message).await
    }

    pub(crate) async fn answer(&mut self, mail: &Taken, reply: Arc<str>) -> Result<(), Error> {
        let (fence, wire) = self.0.parts();
        wire.make_idle().await.map_err(SqlxTransactionError::into_answer)?;
        fence.answer(wire, mail, reply).await
    }

    /// Commits, if the claim still stands. `Ok` means that it did. Unlike sqlx's own commit, it returns
    /// an error if an earlier statement in the transaction failed.
    pub async fn commit(self) -> Result<(), SqlxTransactionError<P::Error>> {
        self.0.commit(None).await
    }

    /// Commits, along with the record of the firing or batch that has this receipt.
    pub(crate) async fn record_and_commit(
        self,
        receipt: &str,
    ) -> Result<(), SqlxTransactionError<P::Error>> {
        self.0.commit(Some(receipt)).await
    }

    /// Rolls back, and waits for the server to say so. Dropping does the same in the background.
    pub async fn rollback(self) {
        self.0.rollback().await;
    }
}

/// Runs a row message on a connection of the app.
pub(crate) async fn send_in(
    schema: &Schema,
    connection: &mut impl SqlxConnection,
    message: impl RowMessage,
) -> Result<u64, Error> {
    let query = |sql, params| async move {
        let count = connection.as_connection().send(Message { sql, params }, false).await;
        Ok(count.map_err(DriverError::into_answer)?.bigint)
    };
    command::check_and_apply(schema, message, query).await
}

impl<P: SqlxPool> Deref for SqlxTransaction<P> {
    type Target = P::Connection;

    fn deref(&self) -> &P::Connection {
        &self.0.connection().tx
    }
}

impl<P: SqlxPool> DerefMut for SqlxTransaction<P> {
    fn deref_mut(&mut self) -> &mut P::Connection {
        let (fence, begun) = self.0.parts();
        assert!(
            begun.tx.has_transaction(),
            "{ENDED_BY_SQLX}, so no further statement may run in it"
        );
        if let Some(marker) = fence.pending.lock().take_marker() {
            begun.queue(marker);
        }
        &mut begun.tx
    }
}

impl<P: SqlxPool> std::fmt::Debug for SqlxTransaction<P> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fence.claim.describe("SqlxTransaction", f)
    }
}
