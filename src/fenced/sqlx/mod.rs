//! The fenced transaction, on the app's own sqlx pool.
//!
//! It wraps a transaction that sqlx began, so that sqlx makes a savepoint of any that the app nests in it.
//!
//! If such a nested `begin()` fails, sqlx rolls the whole transaction back, and each later statement
//! would commit on its own. So while the transaction is open, its session is read-only by default.

mod driver;

use std::ops::{Deref, DerefMut};

use futures_util::FutureExt;
use pgfleet_actors::json;
use pgfleet_actors::worker::Loan;
use pgfleet_actors::worker::mail::Taken;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use self::driver::{DriverConnection, Selected};
pub use self::driver::{SqlxConnection, SqlxPool};
use super::FencedClaim;
use super::connections::{BLOCKING_TIMEOUT, PROMPT_TIMEOUT};
use super::database::IDENTIFY;
use super::error::FencedError::{Aborted, Checkpoint, ClaimLost, OutcomeUnknown, Unavailable};
use super::error::SqlxTransactionError;
use super::fence::{
    ENDED_BY_PASS, Fence, LOAD_CHECKPOINT, SAVE_CHECKPOINT, SUSPEND, TAKE_MARK, refuse_if_escaped,
    storable,
};
use crate::pg::{DriverError, Lender, Params, Value, borrow, silence};
use crate::schema::Schema;
use crate::store::command;
use crate::{Cause, Error, RowMessage};

/// Makes the session read-only by default, unless it is a pooler's, which other clients share.
///
/// sqlx sets `extra_float_digits` as it logs in, and a pooler does not pass that on. `pg_settings` is
/// slow, so the session keeps the answer.
const MAKE_READ_ONLY: &str = "SELECT CASE WHEN coalesce(\
         nullif(pg_catalog.current_setting('pgfleet.is_direct', true), ''), \
         pg_catalog.set_config('pgfleet.is_direct', (SELECT (source = 'client')::text \
             FROM pg_catalog.pg_settings WHERE name = 'extra_float_digits'), false))::boolean \
     THEN pg_catalog.set_config('default_transaction_read_only', 'on', false) ELSE '' END";

const MAKE_WRITABLE: &str = "RESET default_transaction_read_only";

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
/// `SET LOCAL ROLE` is fine too. Dropping it rolls it back.
///
/// # Panics
///
/// If a nested `begin()` fails or is dropped before it returns, sqlx rolls the whole transaction back.
/// `&mut *tx` panics from then on, and a function that already has the connection finds it read-only.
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
        claim: &FencedClaim,
        pool: &P,
    ) -> Result<Self, SqlxTransactionError<P::Error>> {
        claim.connections.settle_doubts(claim).await.map_err(Unavailable)?;
        let lender = SqlxLender { claim, pool };
        let opened = borrow(&lender, PROMPT_TIMEOUT, |begun| async move {
            let inner = begun?;
            let fence = match Fence::new(claim) {
                Ok(fence) => fence,
                Err(refusal) => {
                    P::give_back(inner);
                    return Ok(Err(refusal));
                }
            };
            Self::open(inner, fence).await.map(Ok)
        });
        let (tx, database) = opened.await??;
        claim.connections.database.check(&database).await.map(|()| tx)
    }

    /// Names the transaction and returns it with the database that it is in. If the connection is of
    /// no use, dropping `inner` closes it.
    async fn open(mut inner: P::Transaction, mut fence: Fence) -> Result<(Self, String), Cause> {
        let _loan = fence.claim.context.note_loan();
        // The chained transaction has no snapshot yet, and stays writable.
        let sql = format!(
            "SHOW transaction_read_only; {IDENTIFY}; {MAKE_READ_ONLY}; COMMIT AND CHAIN; {}",
            fence.opening_sql()
        );
        match inner.batch(sql).await.map_err(DriverError::into_cause)?.as_slice() {
            [is_read_only, database, _, role] if is_read_only == "off" => {
                fence.began_as(Some(role));
                Ok((
                    Self { fence, inner: Some(inner), is_mid_call: false, _loan },
                    database.clone(),
                ))
            }
            // After a failover it leads to the old server, whose checkpoints are stale.
            _ => Err("the server is read-only".into()),
        }
    }

    /// As [`Transaction::checkpoint`](crate::Transaction::checkpoint).
    pub async fn checkpoint<T: DeserializeOwned>(
        &mut self,
    ) -> Result<Option<T>, SqlxTransactionError<P::Error>> {
        let text = self.call(LOAD_CHECKPOINT, None).await?.text;
        text.as_deref().map(json::from_str).transpose().map_err(Checkpoint)
    }

    /// As [`Transaction::save_checkpoint`](crate::Transaction::save_checkpoint).
    pub async fn save_checkpoint<T: Serialize + ?Sized>(
        &mut self,
        value: &T,
    ) -> Result<(), SqlxTransactionError<P::Error>> {
        let json = self.fence.checkpoint_json(value)?;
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
        let params = Params(vec![Value::BigInt(Some(self.fence.claim.token())), Value::Text(text)]);
        let sql = format!("SELECT {}.{function}", self.fence.schema());
        self.select_as_first_role(&sql, params).await
    }

    async fn select_as_first_role(
        &mut self,
        sql: &str,
        params: Params,
    ) -> Result<Selected, SqlxTransactionError<P::Error>> {
        self.check_usable()?;
        let (switch, sql) = self.fence.under_first_role(sql);
        self.is_mid_call = true;
        let both = async {
            self.connection().batch(switch).await?;
            self.connection().select(sql, params).await
        };
        let answer = timeout(BLOCKING_TIMEOUT, both).await;
        let answer = answer.map_err(|_| Unavailable(silence(BLOCKING_TIMEOUT)))?;
        self.is_mid_call = false;
        answer.map_err(|error| SqlxTransactionError::refused(error, &self.fence.claim))
    }

    fn connection(&mut self) -> &mut P::Connection {
        self.inner.as_mut().expect("only taken when the transaction is consumed")
    }

    fn check_usable(&mut self) -> Result<(), SqlxTransactionError<P::Error>> {
        if !self.connection().has_transaction() {
            // Behind a pooler, a helper that kept its `&mut PgConnection` may have gone on writing.
            return Err(OutcomeUnknown(ENDED_BY_SQLX.into()));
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
        let sql = format!("{MAKE_WRITABLE}; {} AND CHAIN", self.fence.commit_sql(receipt));
        self.fence.committing = true;
        let error = match timeout(BLOCKING_TIMEOUT, self.connection().batch(sql)).await {
            Ok(Ok(_)) => {
                self.inner.take().into_iter().for_each(P::give_back);
                self.fence.committed();
                return Ok(());
            }
            Ok(Err(error)) if error.is_refusal() => error,
            Ok(Err(error)) => return Err(OutcomeUnknown(error.into_cause())),
            Err(_) => return Err(OutcomeUnknown(silence(BLOCKING_TIMEOUT))),
        };
        self.fence.committing = false;
        Err(self.explain(error).await)
    }

    async fn explain(mut self, error: P::Error) -> SqlxTransactionError<P::Error> {
        if error.sqlstate() == Some(ENDED_BY_PASS) {
            let claim = self.fence.claim.clone();
            self.rollback().await;
            return refuse_if_escaped(&claim).err().unwrap_or(Aborted(error));
        }
        if error.sqlstate() == Some("40001") {
            let sql = format!("ROLLBACK; BEGIN; {}", self.fence.fresh_look_sql());
            if let Ok(Err(second)) = timeout(PROMPT_TIMEOUT, self.connection().batch(sql)).await
                && let ClaimLost = SqlxTransactionError::refused(second, &self.fence.claim)
            {
                return ClaimLost;
            }
        }
        SqlxTransactionError::refused(error, &self.fence.claim)
    }

    /// Rolls back, and waits for the server to say so. Dropping does the same in the background.
    pub async fn rollback(mut self) {
        if let Ok(Some(mark)) = timeout(PROMPT_TIMEOUT, roll_back(self.connection())).await {
            self.fence.rolled_back(&mark);
            self.inner.take().into_iter().for_each(give_back_rolled_back::<P>);
        }
    }
}

struct SqlxLender<'a, P> {
    claim: &'a FencedClaim,
    pool: &'a P,
}

impl<P: SqlxPool> Lender for SqlxLender<'_, P> {
    /// A pool that does not test its connections hands out dead ones, on which BEGIN fails.
    type Connection = Result<P::Transaction, Cause>;
    type Error = SqlxTransactionError<P::Error>;

    async fn lend(&self) -> Result<Self::Connection, Self::Error> {
        let queue = self.claim.connections.sqlx_turns.queue(self.pool.size());
        let turn = queue.turn(Some(&self.claim.context));
        let begun = queue.wait(turn.map(Ok), self.pool.begin(), DriverError::masked);
        match begun.await.map_err(Unavailable)? {
            Err(error) if P::gave_none(&error) => Err(Unavailable(error.into_cause())),
            begun => Ok(begun.map_err(DriverError::into_cause)),
        }
    }

    fn discard(&self, why: Cause) -> Self::Error {
        Unavailable(why)
    }
}

/// Gives the mark, if the server confirmed the rollback.
async fn roll_back(connection: &mut impl DriverConnection) -> Option<String> {
    // The error of a statement that was dropped would pass for the rollback's.
    connection.drain().await;
    // As in `commit`, sqlx is left an empty transaction to end.
    let sql = format!("ROLLBACK; BEGIN; {TAKE_MARK}; {MAKE_WRITABLE}; COMMIT AND CHAIN");
    connection.batch(sql).await.ok()?.pop()
}

/// Closes the connection instead if sqlx would not end the empty transaction.
fn give_back_rolled_back<P: SqlxPool>(tx: P::Transaction) {
    if tx.has_transaction() {
        P::give_back(tx);
    }
}

/// Runs a row message on a connection of the app.
pub(crate) async fn send_in(
    schema: &Schema,
    connection: &mut impl SqlxConnection,
    message: impl RowMessage,
) -> Result<u64, Error> {
    let query = |sql, params| async move {
        let selected = connection.as_connection().select(sql, params).await;
        Ok(selected.map_err(DriverError::into_answer)?.number)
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
                let mark = roll_back(&mut *inner).await?;
                give_back_rolled_back::<P>(inner);
                Some(mark)
            });
        }
    }
}

impl<P: SqlxPool> std::fmt::Debug for SqlxTransaction<P> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.fence.claim.describe("SqlxTransaction", f)
    }
}
