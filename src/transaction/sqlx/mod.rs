//! The fenced transaction, on the app's own sqlx pool.
//!
//! It wraps a transaction that sqlx began, so that sqlx makes a savepoint of any that the app nests in it.

mod driver;
mod error;

use std::ops::{Deref, DerefMut};

use pgfleet_actors::mail::Taken;
use pgfleet_actors::pass::Loan;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use self::driver::{Connection, DriverError, Selected};
pub use self::driver::{SqlxConnection, SqlxPool};
pub use self::error::SqlxTransactionError;
use self::error::SqlxTransactionError::{Checkpoint, ClaimLost, OutcomeUnknown, Unavailable};
use super::connections::{QUICK, SLOW};
use super::fence::{Fence, LOAD_CHECKPOINT, SAVE_CHECKPOINT, SUSPEND, storable};
use crate::store::Schema;
use crate::store::command::{self, Value, Values};
use crate::{Error, RowMessage, Tick, TransactionError};

const ENDED_BY_SQLX: &str =
    "sqlx rolled the fenced transaction back, because a nested begin() failed or was dropped";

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
///
/// # Panics
///
/// If a nested `begin()` fails or is dropped before it returns, sqlx rolls the whole transaction back.
/// Further statements would each commit on their own, unfenced, so `&mut *tx` panics from then on.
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
        for _ in 0..3 {
            why = match timeout(SLOW, begin_in_turn(tick, pool)).await {
                Ok(Ok(inner)) => {
                    let Some(fence) = Fence::new(tick) else {
                        P::give_back(inner);
                        return Err(ClaimLost);
                    };
                    let _loan = tick.pass.note_loan();
                    let mut tx = Self { fence, inner: Some(inner), is_mid_call: false, _loan };
                    let Err(why) = tx.open().await else { return Ok(tx) };
                    // That closes the connection, so that the pool opens another.
                    tx.inner = None;
                    why
                }
                Ok(Err(error)) if error.is_from_pool() => {
                    return Err(Unavailable(error.to_string()));
                }
                // A pool that does not test its connections hands out dead ones.
                Ok(Err(error)) => error.to_string(),
                Err(_) => {
                    return Err(Unavailable(format!("the pool gave no connection in {SLOW:?}")));
                }
            };
        }
        Err(Unavailable(why))
    }

    /// Names the transaction, or says why its connection is of no use.
    async fn open(&mut self) -> Result<(), String> {
        let sql = format!("{}; SHOW transaction_read_only", self.fence.opening_sql());
        let answer = timeout(QUICK, self.connection().batch(sql)).await;
        match answer.map_err(|_| format!("no answer in {QUICK:?}"))?.as_deref() {
            Ok([role, is_read_only]) if is_read_only == "off" => {
                self.fence.began_as(Some(role));
                Ok(())
            }
            // After a failover it leads to the old server, whose checkpoints are stale.
            Ok(_) => Err("the server is read-only".into()),
            Err(error) => Err(error.to_string()),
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

    pub(crate) async fn answer(&mut self, mail: &Taken, reply: &str) -> Result<(), Error> {
        let (sql, params) = self.fence.answer_sql(mail, reply);
        let outcome = self.select_as_first_role(&sql, params).await;
        self.fence.note_answer(mail, outcome.map(drop).map_err(SqlxTransactionError::into_answer))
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
        self.check_usable()?;
        let (switch, sql) = self.fence.under_first_role(sql);
        self.is_mid_call = true;
        let both = async {
            self.connection().batch(switch).await?;
            self.connection().select(sql, params).await
        };
        let answer = timeout(SLOW, both).await;
        let answer = answer.map_err(|_| Unavailable(format!("no answer in {SLOW:?}")))?;
        self.is_mid_call = false;
        answer.map_err(|error| SqlxTransactionError::refused(error, &self.fence.tick))
    }

    fn connection(&mut self) -> &mut P::Connection {
        self.inner.as_mut().expect("only taken when the transaction is consumed")
    }

    fn check_usable(&mut self) -> Result<(), SqlxTransactionError<P::Error>> {
        if !self.connection().has_transaction() {
            // A helper that kept its `&mut PgConnection` may have gone on writing.
            return Err(OutcomeUnknown(format!(
                "{ENDED_BY_SQLX}; any statement since then has committed on its own"
            )));
        }
        if self.is_mid_call {
            return Err(Unavailable("an earlier call in this transaction was cut short".into()));
        }
        Ok(())
    }

    /// Commits, if the claim still stands. `Ok` means that it did.
    pub async fn commit(self) -> Result<(), SqlxTransactionError<P::Error>> {
        self.record_and_commit(None).await
    }

    /// Commits, along with the record of the firing or batch that has this receipt.
    pub(crate) async fn record_and_commit(
        mut self,
        receipt: Option<&str>,
    ) -> Result<(), SqlxTransactionError<P::Error>> {
        self.check_usable()?;
        // sqlx believes that its transaction is still open. The chained one is empty, and is there
        // for sqlx to roll back as it returns the connection to the pool.
        let sql = format!("{} AND CHAIN", self.fence.commit_sql(receipt));
        self.fence.committing = true;
        let error = match timeout(SLOW, self.connection().batch(sql)).await {
            Ok(Ok(_)) => {
                self.inner.take().into_iter().for_each(P::give_back);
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
            if let Ok(Err(second)) = timeout(QUICK, self.connection().batch(sql)).await
                && let ClaimLost = SqlxTransactionError::refused(second, &self.fence.tick)
            {
                return ClaimLost;
            }
        }
        SqlxTransactionError::refused(error, &self.fence.tick)
    }

    /// Rolls back, and waits for the server to say so. Dropping does the same in the background.
    pub async fn rollback(mut self) {
        if let Ok(true) = timeout(QUICK, roll_back(self.connection())).await {
            self.inner.take().into_iter().for_each(P::give_back);
            self.fence.ended();
        }
    }
}

async fn begin_in_turn<P: SqlxPool>(tick: &Tick, pool: &P) -> Result<P::Transaction, P::Error> {
    let _place = tick.connections.sqlx_turns.wait(&tick.pass, pool.size()).await;
    pool.begin().await
}

/// Returns whether the server confirmed it.
async fn roll_back(connection: &mut impl Connection) -> bool {
    // The error of a statement that was dropped would pass for the rollback's.
    connection.drain().await;
    // As in `commit`, sqlx is left an empty transaction to end.
    connection.has_transaction() && connection.batch("ROLLBACK; BEGIN".into()).await.is_ok()
}

/// Runs a row message on a connection of the app.
pub(crate) async fn send_in(
    schema: &Schema,
    connection: &mut impl SqlxConnection,
    message: impl RowMessage,
) -> Result<u64, Error> {
    let query = |sql, params| async move {
        let selected = connection.as_connection().select(sql, params).await;
        Ok(selected.map_err(error::translate)?.number)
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
        let connection = self.connection();
        assert!(
            connection.has_transaction(),
            "{ENDED_BY_SQLX}, so no further statement may run in it"
        );
        connection
    }
}

impl<P: SqlxPool> Drop for SqlxTransaction<P> {
    fn drop(&mut self) {
        if let Some(mut inner) = self.inner.take() {
            self.fence.abandon(async move {
                let has_ended = roll_back(&mut *inner).await;
                if has_ended {
                    P::give_back(inner);
                }
                has_ended
            });
        }
    }
}

impl<P: SqlxPool> std::fmt::Debug for SqlxTransaction<P> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SqlxTransaction").field("tick", &self.fence.tick).finish_non_exhaustive()
    }
}
