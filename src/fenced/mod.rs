//! The fenced transaction, on tokio-postgres. The fence costs it no round trip.

mod claim;
mod connections;
mod database;
mod error;
mod fence;
#[cfg(any(feature = "sqlx-0_8", feature = "sqlx-0_9"))]
pub(crate) mod sqlx;
mod turns;

use std::ops::Deref;

use deadpool_postgres::Object;
use futures_util::future::join;
use pgfleet_actors::json;
use pgfleet_actors::worker::mail::Taken;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, IsolationLevel, Row, SimpleQueryMessage};

pub(crate) use self::claim::FencedClaim;
pub(crate) use self::connections::Connections;
use self::connections::{BLOCKING_TIMEOUT, PROMPT_TIMEOUT};
#[cfg(any(feature = "sqlx-0_8", feature = "sqlx-0_9"))]
pub use self::error::SqlxTransactionError;
pub use self::error::{FencedError, TransactionError};
use self::fence::{
    ENDED_BY_PASS, Fence, LOAD_CHECKPOINT, SAVE_CHECKPOINT, SUSPEND, TAKE_MARK, refuse_if_escaped,
    storable,
};
use crate::pg::{DriverError, Lent, Params, TypedParams, silence};
use crate::store::command;
use crate::{Error, RowMessage};

/// A transaction that cannot commit after the next claim on its slot, nor after its row's removal.
///
/// It dereferences to a pooled client, so it has tokio-postgres's query methods and deadpool's
/// `prepare_cached`. Give [`client`](Self::client) to a helper that takes tokio-postgres's
/// `GenericClient`, and `&*tx` to one that takes deadpool's. Savepoints are fine. So is
/// `SET LOCAL ROLE`, and that role needs no rights on pgfleet's schema. A pass that sends `COMMIT` itself
/// gets [`Invalid`](FencedError::Invalid) from then on.
///
/// Dropping it rolls it back, at any point, and the pool never gets a dirty connection.
#[must_use = "a transaction rolls back unless it is committed"]
pub struct Transaction {
    fence: Fence,
    lent: Option<Lent>,
}

impl Transaction {
    pub(crate) async fn begin(
        claim: &FencedClaim,
        isolation: Option<IsolationLevel>,
    ) -> Result<Self, TransactionError> {
        let mut fence = Fence::new(claim)?;
        let level = match isolation {
            None => "",
            Some(IsolationLevel::ReadUncommitted | IsolationLevel::ReadCommitted) => {
                " ISOLATION LEVEL READ COMMITTED"
            }
            Some(IsolationLevel::RepeatableRead) => " ISOLATION LEVEL REPEATABLE READ",
            Some(_) => " ISOLATION LEVEL SERIALIZABLE",
        };
        let sql = || format!("BEGIN{level}; {}", fence.opening_sql());
        let (lent, role) = claim.connections.open(claim, sql).await?;
        fence.began_as(role.as_deref());
        Ok(Self { fence, lent: Some(lent) })
    }

    /// For a pass that has just written through the pool as `role`, so that neither the role nor
    /// whether the server is read-only needs a statement.
    pub(crate) async fn begin_after_write(
        claim: &FencedClaim,
        role: &str,
    ) -> Result<Self, TransactionError> {
        let mut fence = Fence::new(claim)?;
        let sql = || format!("BEGIN; {}", fence.naming_sql());
        let lent = claim.connections.open_after_write(claim, sql).await?;
        fence.began_as(Some(role));
        Ok(Self { fence, lent: Some(lent) })
    }

    /// The connection that the transaction runs on.
    pub fn client(&self) -> &Client {
        self
    }

    /// Reads this slot's checkpoint as [`Tick::checkpoint`](crate::Tick::checkpoint) does, but inside the transaction.
    pub async fn checkpoint<T: DeserializeOwned>(&self) -> Result<Option<T>, TransactionError> {
        let row = self.call(LOAD_CHECKPOINT, None).await?;
        parse_checkpoint(row.try_get(0).map_err(TransactionError::Aborted)?)
    }

    /// Saves this slot's checkpoint, up to 1 MiB as JSON, if the transaction commits.
    /// [`Tick::checkpoint`](crate::Tick::checkpoint) reads it, here or on the next holder. A row with no limit has none.
    pub async fn save_checkpoint<T: Serialize + ?Sized>(
        &self,
        value: &T,
    ) -> Result<(), TransactionError> {
        let json = self.fence.checkpoint_json(value)?;
        self.call(SAVE_CHECKPOINT, Some(&json)).await.map(drop)
    }

    /// Suspends this row, if the transaction commits. The instance stops when the pass ends.
    pub async fn suspend(&self, reason: &str) -> Result<(), TransactionError> {
        self.call(SUSPEND, Some(&storable(reason))).await?;
        self.fence.note_suspension();
        Ok(())
    }

    /// Sends a message that changes rows, which takes effect if the transaction commits. The answer
    /// is as from [`Fleet::send`](crate::Fleet::send).
    pub async fn send(&self, message: impl RowMessage) -> Result<u64, Error> {
        let query = |sql: String, params: Params| async move {
            let answer = self.select(&sql, &params.typed()).await;
            command::count(&answer.map_err(TransactionError::into_answer)?)
        };
        command::check_and_apply(self.fence.schema(), message, query).await
    }

    pub(crate) async fn answer(&self, mail: &Taken, reply: &str) -> Result<(), Error> {
        let (sql, params) = self.fence.answer_sql(mail, reply);
        let outcome = self.select(&sql, &params.typed()).await;
        self.fence.note_answer(mail, outcome.map(drop).map_err(TransactionError::into_answer))
    }

    async fn call(&self, function: &str, text: Option<&str>) -> Result<Row, TransactionError> {
        let params = [(&self.fence.claim.token() as _, Type::INT8), (&text as _, Type::TEXT)];
        self.select(&format!("SELECT {}.{function}", self.fence.schema()), &params).await
    }

    async fn select(&self, sql: &str, params: &TypedParams<'_>) -> Result<Row, TransactionError> {
        let (switch, sql) = self.fence.under_first_role(sql);
        // Both are sent at the first poll, so a call that is dropped still switches back.
        let both = join(self.batch_execute(&switch), self.query_typed_one(&sql, params));
        match timeout(BLOCKING_TIMEOUT, both).await {
            Ok((switched, done)) => switched
                .and(done)
                .map_err(|error| TransactionError::refused(error, &self.fence.claim)),
            Err(_) => Err(TransactionError::Unavailable(silence(BLOCKING_TIMEOUT))),
        }
    }

    /// Commits, if the claim still stands. `Ok` means that it did.
    pub async fn commit(self) -> Result<(), TransactionError> {
        self.record_and_commit(None).await
    }

    /// Commits, along with the record of the firing or batch that has this receipt.
    pub(crate) async fn record_and_commit(
        mut self,
        receipt: Option<&str>,
    ) -> Result<(), TransactionError> {
        let sql = self.fence.commit_sql(receipt);
        // On a connection that is already closed, nothing is sent.
        self.fence.committing = !self.is_closed();
        let error = match timeout(BLOCKING_TIMEOUT, self.batch_execute(&sql)).await {
            Ok(Ok(())) => {
                self.give_back();
                self.fence.committed();
                return Ok(());
            }
            Ok(Err(error)) if error.is_refusal() || !self.fence.committing => error,
            Ok(Err(error)) => return Err(TransactionError::OutcomeUnknown(error.into_cause())),
            Err(_) => {
                return Err(TransactionError::OutcomeUnknown(silence(BLOCKING_TIMEOUT)));
            }
        };
        self.fence.committing = false;
        Err(self.explain(error).await)
    }

    fn give_back(&mut self) {
        if let Some(lent) = self.lent.take() {
            lent.give_back();
        }
    }

    async fn explain(self, error: tokio_postgres::Error) -> TransactionError {
        if error.sqlstate() == Some(ENDED_BY_PASS) {
            let claim = self.fence.claim.clone();
            self.rollback().await;
            return refuse_if_escaped(&claim).err().unwrap_or(FencedError::Aborted(error));
        }
        if error.code() == Some(&SqlState::T_R_SERIALIZATION_FAILURE) {
            let sql = format!("ROLLBACK; {}", self.fence.fresh_look_sql());
            if let Ok(Err(second)) = timeout(PROMPT_TIMEOUT, self.batch_execute(&sql)).await
                && let lost @ TransactionError::ClaimLost =
                    TransactionError::refused(second, &self.fence.claim)
            {
                return lost;
            }
        }
        TransactionError::refused(error, &self.fence.claim)
    }

    /// Rolls back, and waits for the server to say so. Dropping does the same in the background.
    pub async fn rollback(mut self) {
        if let Ok(Some(mark)) = timeout(PROMPT_TIMEOUT, roll_back(&self)).await {
            self.fence.rolled_back(&mark);
            self.give_back();
        }
    }
}

/// Gives the mark, if the server confirmed the rollback.
async fn roll_back(client: &Client) -> Option<String> {
    let answer = client.simple_query(&format!("ROLLBACK; {TAKE_MARK}")).await.ok()?;
    answer.iter().find_map(|message| match message {
        SimpleQueryMessage::Row(row) => row.get(0).map(str::to_owned),
        _ => None,
    })
}

pub(crate) fn parse_checkpoint<T: DeserializeOwned>(
    text: Option<&str>,
) -> Result<Option<T>, TransactionError> {
    text.map(json::from_str).transpose().map_err(FencedError::Checkpoint)
}

impl Deref for Transaction {
    type Target = Object;

    fn deref(&self) -> &Object {
        self.lent.as_ref().expect("only taken when the transaction is consumed").client()
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        if let Some(lent) = self.lent.take() {
            self.fence.abandon(async move {
                let mark = roll_back(lent.client()).await?;
                lent.give_back();
                Some(mark)
            });
        }
    }
}

impl std::fmt::Debug for Transaction {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.fence.claim.describe("Transaction", f)
    }
}
