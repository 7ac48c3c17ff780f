//! A step's transaction, when the handler writes through sqlx.

use std::any::Any;
use std::ops::{Deref, DerefMut};

use futures_util::future::BoxFuture;
use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard};

use super::{Driver, Step};
use crate::FencedError::SecondTransaction;
use crate::{BoxError, Error, RowMessage, SqlxPool, SqlxTransaction, SqlxTransactionError};

/// Holds the transaction between the handler's calls, whichever version of sqlx it is on.
#[derive(Default)]
pub(super) struct Slot(Mutex<Option<Box<dyn Open>>>);

impl Slot {
    pub(super) fn into_open(self) -> Option<Box<dyn Open>> {
        self.0.into_inner()
    }
}

pub(super) trait Open: Any + Send {
    fn record_and_commit(
        self: Box<Self>,
        receipt: String,
    ) -> BoxFuture<'static, Result<(), BoxError>>;
}

impl<P: SqlxPool> Open for SqlxTransaction<P> {
    fn record_and_commit(
        self: Box<Self>,
        receipt: String,
    ) -> BoxFuture<'static, Result<(), BoxError>> {
        Box::pin(async move { Ok(SqlxTransaction::record_and_commit(*self, &receipt).await?) })
    }
}

impl Step {
    pub(crate) async fn sqlx_transaction<P: SqlxPool>(
        &self,
        pool: &P,
    ) -> Result<SqlxTransactionRef<'_, P>, SqlxTransactionError<P::Error>> {
        if !self.choose(Driver::Sqlx) {
            return Err(SecondTransaction);
        }
        // Waiting would hang a handler that still has the result of its last call.
        let mut slot = self.sqlx.0.try_lock().map_err(|_| SecondTransaction)?;
        if slot.is_none() {
            *slot = Some(Box::new(SqlxTransaction::begin(&self.tick.claim, pool).await?));
        }
        let tx = MutexGuard::try_map(slot, |slot| {
            let open: &mut dyn Any = slot.as_deref_mut()?;
            open.downcast_mut()
        });
        tx.map(SqlxTransactionRef).map_err(|_| SecondTransaction)
    }
}

/// The [`SqlxTransaction`] that records a firing or a batch. It commits when the handler returns
/// `Ok`, so it has no `commit`. Needs the feature `sqlx-0_9` or `sqlx-0_8`.
///
/// It dereferences to a `PgConnection`, so sqlx's queries and macros take `&mut *tx`.
pub struct SqlxTransactionRef<'a, P: SqlxPool>(pub(crate) MappedMutexGuard<'a, SqlxTransaction<P>>);

impl<P: SqlxPool> SqlxTransactionRef<'_, P> {
    /// As [`SqlxTransaction::suspend`].
    pub async fn suspend(&mut self, reason: &str) -> Result<(), SqlxTransactionError<P::Error>> {
        self.0.suspend(reason).await
    }

    /// As [`SqlxTransaction::send`].
    pub async fn send(&mut self, message: impl RowMessage) -> Result<u64, Error> {
        self.0.send(message).await
    }
}

impl<P: SqlxPool> Deref for SqlxTransactionRef<'_, P> {
    type Target = P::Connection;

    fn deref(&self) -> &P::Connection {
        &self.0
    }
}

impl<P: SqlxPool> DerefMut for SqlxTransactionRef<'_, P> {
    fn deref_mut(&mut self) -> &mut P::Connection {
        &mut self.0
    }
}

impl<P: SqlxPool> std::fmt::Debug for SqlxTransactionRef<'_, P> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}
