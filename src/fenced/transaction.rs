//! The fenced transaction on tokio-postgres.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use deadpool_postgres::Object;
use futures_util::FutureExt;
use pgfleet_actors::worker::mail::Taken;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, IsolationLevel, Row, Statement, ToStatement};

use super::connections::PROMPT_TIMEOUT;
use super::ending::Open;
use super::pooled::{Pooled, begin, prepare};
use super::{FencedClaim, TransactionError};
use crate::pg::borrow;
use crate::{Error, RowMessage};

/// A transaction that cannot commit after the next claim on its slot, nor after its row's removal.
///
/// It dereferences to a pooled client, so it has all of tokio-postgres's query methods. Give
/// [`client`](Self::client) to a helper that takes tokio-postgres's
/// `GenericClient`, and `&*tx` to one that takes deadpool's. Savepoints are fine. So is
/// `SET LOCAL ROLE`, and that role needs no rights on pgfleet's schema. A pass that sends `COMMIT` itself
/// gets [`Invalid`](super::FencedError::Invalid) from then on.
///
/// Its checkpoint and its answers to mail are sent with the commit, and cost no round trip. Once the
/// pass has taken the client or run a statement without parameters, it may have made a savepoint. They
/// then cost one round trip in all, which asks whether any was rolled back.
///
/// Dropping it rolls it back, at any point, and the pool never gets a dirty connection.
///
/// The checkpoints and replies in one transaction may add up to 256 MiB. After a statement has failed, roll back before
/// you answer mail or save a checkpoint, as either would be undone.
///
/// On the fleet's own pool, when no pooler is in between, a connection's first transaction takes two more round trips
/// to prepare the commit. If the app drops those statements, as `DISCARD ALL` does, one commit is
/// [`Aborted`](super::FencedError::Aborted) and may be tried again. The fleet then prepares no more.
#[must_use = "a transaction rolls back unless it is committed"]
pub struct Transaction {
    open: Open<Pooled>,
    may_have_savepoint: AtomicBool,
}

/// Passes on the client's methods that take parameters. A statement with any is no savepoint command.
macro_rules! statements {
    ($($name:ident$(<$generic:ident>)?($statement:ty, $param:ty) -> $answer:ty;)*) => {$(
        #[doc = concat!("As [`Client::", stringify!($name), "`].")]
        pub async fn $name$(<$generic: ?Sized + ToStatement>)?(
            &self,
            statement: &$statement,
            params: &[$param],
        ) -> Result<$answer, tokio_postgres::Error> {
            let client = if params.is_empty() { self.client() } else { self.unmarked_client() };
            client.$name(statement, params).await
        }
    )*};
}

impl Transaction {
    pub(crate) async fn begin(
        claim: &FencedClaim,
        isolation: Option<IsolationLevel>,
    ) -> Result<Self, TransactionError> {
        let level = match isolation {
            None => "",
            Some(IsolationLevel::ReadUncommitted | IsolationLevel::ReadCommitted) => {
                " ISOLATION LEVEL READ COMMITTED"
            }
            Some(IsolationLevel::RepeatableRead) => " ISOLATION LEVEL REPEATABLE READ",
            Some(_) => " ISOLATION LEVEL SERIALIZABLE",
        };
        claim.wait_for_last_commit().await?;
        let open = borrow(claim, PROMPT_TIMEOUT, |mut lent| async move {
            if let Err(refusal) = claim.check_may_begin() {
                lent.give_back();
                return Ok(Err(refusal));
            }
            let is_prepared = prepare(&mut lent, &claim.connections).await?;
            let name = claim.connections.name(claim);
            let to_role = begin(&lent, format!("BEGIN{level}; {}", name.opening_sql())).await?;
            Ok(to_role.map_err(TransactionError::Aborted).map(|to_role| {
                lent.session.to_role = Some(to_role.clone());
                Open::new(claim, Pooled { lent, is_prepared }, name, to_role)
            }))
        });
        Ok(Self { open: open.await??, may_have_savepoint: false.into() })
    }

    /// The connection that the transaction runs on.
    pub fn client(&self) -> &Client {
        self
    }

    /// The same, for a statement that is no savepoint command.
    fn unmarked_client(&self) -> &Client {
        self.open.connection().lent.client()
    }

    statements! {
        execute<T>(T, &(dyn ToSql + Sync)) -> u64;
        query<T>(T, &(dyn ToSql + Sync)) -> Vec<Row>;
        query_one<T>(T, &(dyn ToSql + Sync)) -> Row;
        query_opt<T>(T, &(dyn ToSql + Sync)) -> Option<Row>;
        execute_typed(str, (&(dyn ToSql + Sync), Type)) -> u64;
        query_typed(str, (&(dyn ToSql + Sync), Type)) -> Vec<Row>;
        query_typed_one(str, (&(dyn ToSql + Sync), Type)) -> Row;
        query_typed_opt(str, (&(dyn ToSql + Sync), Type)) -> Option<Row>;
    }

    /// Prepares a statement once for each connection, as deadpool's `prepare_cached` does.
    pub async fn prepare_cached(&self, query: &str) -> Result<Statement, tokio_postgres::Error> {
        self.open.connection().lent.client().prepare_cached(query).await
    }

    /// Reads this slot's checkpoint as [`Tick::checkpoint`](crate::Tick::checkpoint) does, but inside the transaction.
    pub async fn checkpoint<T: DeserializeOwned>(&self) -> Result<Option<T>, TransactionError> {
        self.open.fence.checkpoint(self.open.connection()).await
    }

    /// Saves this slot's checkpoint, up to 1 MiB as JSON, if the transaction commits.
    /// [`Tick::checkpoint`](crate::Tick::checkpoint) reads it, here or on the next holder. A row with no limit has none.
    ///
    /// It is sent with the commit, which reports any error in storing it. A rollback to an earlier savepoint undoes it.
    pub async fn save_checkpoint<T: Serialize + ?Sized>(
        &self,
        value: &T,
    ) -> Result<(), TransactionError> {
        self.open.fence.save_checkpoint(value)?;
        self.mark_pending();
        Ok(())
    }

    /// Suspends this row, if the transaction commits. The instance stops when the pass ends.
    pub async fn suspend(&self, reason: &str) -> Result<(), TransactionError> {
        self.open.fence.suspend(self.open.connection(), reason).await
    }

    /// Sends a message that changes rows, which takes effect if the transaction commits. The answer
    /// is as from [`Fleet::send`](crate::Fleet::send).
    pub async fn send(&self, message: impl RowMessage) -> Result<u64, Error> {
        self.open.fence.send(self.open.connection(), message).await
    }

    pub(crate) async fn answer(&self, mail: &Taken, reply: Arc<str>) -> Result<(), Error> {
        let answered = self.open.fence.answer(self.open.connection(), mail, reply).await;
        self.mark_pending();
        answered
    }

    /// It cannot wait for the pass's next statement, as the pass may have kept the client.
    fn mark_pending(&self) {
        let mut pending = self.open.fence.pending.lock();
        if self.may_have_savepoint.load(Ordering::Relaxed)
            && let Some(marker) = pending.take_marker()
        {
            // The driver queues a statement when it is first polled.
            self.unmarked_client().batch_execute(&marker).now_or_never();
        }
    }

    /// Commits, if the claim still stands. `Ok` means that it did.
    pub async fn commit(self) -> Result<(), TransactionError> {
        self.open.commit(None).await
    }

    /// Commits, along with the record of the firing or batch that has this receipt.
    pub(crate) async fn record_and_commit(self, receipt: &str) -> Result<(), TransactionError> {
        self.open.commit(Some(receipt)).await
    }

    /// Rolls back, and waits for the server to say so. Dropping does the same in the background.
    pub async fn rollback(self) {
        self.open.rollback().await;
    }
}

impl Deref for Transaction {
    type Target = Object;

    fn deref(&self) -> &Object {
        self.may_have_savepoint.store(true, Ordering::Relaxed);
        self.mark_pending();
        self.open.connection().lent.client()
    }
}

impl std::fmt::Debug for Transaction {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.open.fence.claim.describe("Transaction", f)
    }
}
