//! The fenced transaction, on the app's own sqlx pool.
//!
//! It wraps a transaction that sqlx began, so that sqlx makes a savepoint of any that the app nests in it.

mod driver;
mod error;

use std::ops::{Deref, DerefMut};

use pgfleet_actors::pass::Loan;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use self::driver::{Connection, DriverError, Selected};
pub use self::driver::{SqlxConnection, SqlxPool};
pub use self::error::SqlxTransactionError;
use self::error::SqlxTransactionError::{Checkpoint, ClaimLost, OutcomeUnknown, Unavailable};
use super::connections::{QUICK, SLOW};
use super::fence::{Fence, LOAD_CHECKPOINT, RECORD_PROGRESS, SAVE_CHECKPOINT, SUSPEND, storable};
use crate::store::Schema;
use crate::store::command::{self, Value, Values};
use crate::{Error, RowMessage, Tick, TransactionError};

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
/// `tx.begin()` makes a savepoint, and `SET TRANSACTION ISOLATION LEVEL` works as the first statement.
/// `SET LOCAL ROLE` is fine too. Do not send `COMMIT` yourself or set `application_name`: that goes
/// around the fence. Dropping it rolls it back.
#[must_use = "a transaction rolls back unless it is committed"]
pub struct SqlxTransaction<P: SqlxPool> {
    fence: Fence,
    inner: Option<P::Transaction>,
    /// One of our calls began and did not end, so the pass's role may not have been restored.
    is_mid_call: bool,
    _loan: Loan,
}

impl<P: SqlxPool> SqlxTransaction<P> {
    pub(crate) async fn begin(
        tick: &Tick,
        pool: &P,
    ) -> Result<Self, SqlxTransactionError<P::Error>> {
        tick.connections.settle_doubts(tick).await.map_err(|error| match error {
            TransactionError::Unavailable(why) => Unavailable(why),
            other => Unavailable(other.to_string()),
        })?;
        let mut why = String::new();
        // A pool that does not test its connections hands out dead ones.
        for _ in 0..3 {
            let Ok(begun) = timeout(SLOW, begin_in_turn(tick, pool)).await else {
                return Err(Unavailable(format!("the pool gave no connection in {SLOW:?}")));
            };
            let opened = match begun? {
                Ok(inner) => Self::open(tick, inner).await?,
                Err(error) => Err(error),
            };
            match opened {
                Ok(tx) => return Ok(tx),
                Err(error) if error.is_from_pool() => return Err(Unavailable(error.to_string())),
                Err(error) => why = error.to_string(),
            }
        }
        Err(Unavailable(why))
    }

    /// The inner error is one that another connection may not have.
    async fn open(
        tick: &Tick,
        inner: P::Transaction,
    ) -> Result<Result<Self, P::Error>, SqlxTransactionError<P::Error>> {
        let fence = Fence::new(tick).ok_or(ClaimLost)?;
        let sql = format!("{}; SHOW transaction_read_only", fence.opening_sql());
        let _loan = tick.pass.note_loan();
        let mut tx = Self { fence, inner: Some(inner), is_mid_call: false, _loan };
        let answer = timeout(QUICK, tx.batch(sql)).await;
        match answer.map_err(|_| Unavailable(format!("no answer in {QUICK:?}")))? {
            Ok(shown) if shown.last().is_some_and(|is_read_only| is_read_only == "off") => {
                tx.fence.began_as(shown.first().map(String::as_str));
                Ok(Ok(tx))
            }
            // After a failover it leads to the old server, whose checkpoints are stale.
            Ok(_) => Err(Unavailable("the sqlx pool leads to a read-only server".into())),
            Err(error) => Ok(Err(error)),
        }
    }

    /// As [`Transaction::checkpoint`](crate::Transaction::checkpoint).
    pub async fn checkpoint<T: DeserializeOwned>(
        &mut self,
    ) -> Result<Option<T>, SqlxTransactionError<P::Error>> {
        let json = self.call(LOAD_CHECKPOINT, None).await?.text;
        json.as_deref().map(serde_json::from_str).transpose().map_err(Checkpoint)
    }

    /// As [`Transaction::save_checkpoint`](crate::Transaction::save_checkpoint).
    pub async fn save_checkpoint<T: Serialize + ?Sized>(
        &mut self,
        value: &T,
    ) -> Result<(), SqlxTransactionError<P::Error>> {
        let json = serde_json::to_string(value).map_err(Checkpoint)?;
        self.call(SAVE_CHECKPOINT, Some(json)).await.map(drop)
    }

    /// Suspends this row, if the transaction commits. The instance stops when the pass ends.
    pub async fn suspend(&mut self, reason: &str) -> Result<(), SqlxTransactionError<P::Error>> {
        self.call(SUSPEND, Some(storable(reason))).await?;
        self.fence.note_suspension();
        Ok(())
    }

    /// As [`Transaction::send`](crate::Transaction::send).
    pub async fn send(&mut self, message: impl RowMessage) -> Result<u64, Error> {
        let schema = self.fence.schema().clone();
        let query = |sql: String, params| async move {
            let selected = self.select_as_first_role(&sql, params).await;
            Ok(selected.map_err(SqlxTransactionError::into_answer)?.number)
        };
        command::check_and_apply(&schema, message, query).await
    }

    /// Records a firing or a batch, and commits.
    pub(crate) async fn record_and_commit(
        mut self,
        receipt: String,
    ) -> Result<(), SqlxTransactionError<P::Error>> {
        self.call(RECORD_PROGRESS, Some(receipt)).await?;
        self.commit().await
    }

    async fn call(
        &mut self,
        function: &str,
        text: Option<String>,
    ) -> Result<Selected, SqlxTransactionError<P::Error>> {
        let params = Values(vec![Value::BigInt(Some(self.fence.tick.token())), Value::Text(text)]);
        let sql = format!("SELECT {}.{function}", self.fence.schema());
        self.select_as_first_role(&sql, params).await
    }

    async fn select_as_first_role(
        &mut self,
        sql: &str,
        params: Values,
    ) -> Result<Selected, SqlxTransactionError<P::Error>> {
        self.check_not_mid_call()?;
        let (switch, sql) = self.fence.under_first_role(sql);
        self.is_mid_call = true;
        let both = async {
            self.batch(switch).await?;
            self.select(sql, params).await
        };
        let answer = timeout(SLOW, both).await;
        let answer = answer.map_err(|_| Unavailable(format!("no answer in {SLOW:?}")))?;
        self.is_mid_call = false;
        answer.map_err(|error| SqlxTransactionError::refused(error, &self.fence.tick))
    }

    fn check_not_mid_call(&self) -> Result<(), SqlxTransactionError<P::Error>> {
        match self.is_mid_call {
            true => Err(Unavailable("an earlier call in this transaction was cut short".into())),
            false => Ok(()),
        }
    }

    /// Commits, if the claim still stands. `Ok` means that it did.
    pub async fn commit(mut self) -> Result<(), SqlxTransactionError<P::Error>> {
        self.check_not_mid_call()?;
        // sqlx believes that its transaction is still open. The chained one is empty, and is there
        // for sqlx to roll back as it returns the connection to the pool.
        let sql = format!("{} AND CHAIN", self.fence.commit_sql());
        self.fence.committing = true;
        let error = match timeout(SLOW, self.batch(sql)).await {
            Ok(Ok(_)) => {
                self.inner = None;
                self.fence.committed();
                return Ok(());
            }
            Ok(Err(error)) if error.is_refusal() => error,
            Ok(Err(error)) => return Err(OutcomeUnknown(error.to_string())),
            Err(_) => return Err(OutcomeUnknown(format!("no answer in {SLOW:?}"))),
        };
        self.fence.committing = false;
        Err(self.explain(error).await)
    }

    async fn explain(&mut self, error: P::Error) -> SqlxTransactionError<P::Error> {
        if error.server_error().is_some_and(|(sqlstate, _)| sqlstate == "40001") {
            let sql = format!("ROLLBACK; BEGIN; {}", self.fence.fresh_look_sql());
            if let Ok(Err(second)) = timeout(QUICK, self.batch(sql)).await
                && let ClaimLost = SqlxTransactionError::refused(second, &self.fence.tick)
            {
                return ClaimLost;
            }
        }
        SqlxTransactionError::refused(error, &self.fence.tick)
    }

    /// Rolls back, and waits for the server to say so. Dropping does the same in the background.
    pub async fn rollback(mut self) {
        // As in `commit`, sqlx is left an empty transaction to end.
        if let Ok(Ok(_)) = timeout(QUICK, self.batch("ROLLBACK AND CHAIN".into())).await {
            self.inner = None;
            self.fence.ended();
        }
    }
}

/// The inner error is the pool's own.
async fn begin_in_turn<P: SqlxPool>(
    tick: &Tick,
    pool: &P,
) -> Result<Result<P::Transaction, P::Error>, SqlxTransactionError<P::Error>> {
    let _place = tick.connections.turns.wait(&tick.pass, pool.size()).await;
    // It is never dropped halfway, as sqlx 0.8 would then put a connection back into the pool with
    // its transaction open.
    let begun = tick.connections.runtime.spawn(pool.clone().begin()).await;
    begun.map_err(|error| Unavailable(error.to_string()))
}

/// Runs a row message on a connection of the app.
pub(crate) async fn send_in(
    schema: &Schema,
    connection: &mut impl SqlxConnection,
    message: impl RowMessage,
) -> Result<u64, Error> {
    let query = |sql, params| async move {
        let selected = connection.as_connection().select(sql, params).await;
        Ok(selected.map_err(|error| error::translate(&error))?.number)
    };
    command::check_and_apply(schema, message, query).await
}

impl<P: SqlxPool> Deref for SqlxTransaction<P> {
    type Target = P::Connection;

    fn deref(&self) -> &P::Connection {
        self.inner.as_ref().expect("only taken when the transaction is consumed")
    }
}

impl<P: SqlxPool> DerefMut for SqlxTransaction<P> {
    fn deref_mut(&mut self) -> &mut P::Connection {
        self.inner.as_mut().expect("only taken when the transaction is consumed")
    }
}

impl<P: SqlxPool> Drop for SqlxTransaction<P> {
    fn drop(&mut self) {
        if let Some(inner) = self.inner.take() {
            self.fence.abandon(P::rollback(inner));
        }
    }
}

impl<P: SqlxPool> std::fmt::Debug for SqlxTransaction<P> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SqlxTransaction").field("tick", &self.fence.tick).finish_non_exhaustive()
    }
}
