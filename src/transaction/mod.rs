//! The fenced transaction.
//!
//! BEGIN names the transaction after its lease, so that a sweep can end it if this process
//! freezes. The fence and COMMIT travel in one message, so that a frozen process cannot sit on the
//! fence's locks. Neither costs a round trip.
//!
//! A pass may switch to a role that has no rights on our schema. So each of our statements runs
//! under the role that the transaction began with, and leaves the pass its own.

mod connections;
mod error;
mod turns;

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};

use deadpool_postgres::Object;
use futures_util::future::join;
use postgres_protocol::escape::escape_literal;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, IsolationLevel, Row};

pub(crate) use self::connections::Connections;
use self::connections::{Name, QUICK, SLOW};
pub use self::error::TransactionError;
use self::error::is_refusal;
use crate::borrowed::Lent;
use crate::connect::describe;
use crate::{StopReason, Tick};

/// A transaction that cannot commit after the next claim on its slot, nor after its row's removal.
///
/// It dereferences to a pooled client, so it has tokio-postgres's query methods and deadpool's
/// `prepare_cached`. Give [`client`](Self::client) to a helper that takes tokio-postgres's
/// `GenericClient`, and `&*tx` to one that takes deadpool's. Savepoints are fine, but do not send
/// `COMMIT` yourself or set `application_name`: that goes around the fence. `SET LOCAL ROLE` is fine
/// too, and that role needs no rights on pgfleet's schema.
///
/// Dropping it rolls it back, at any point, and the pool never gets a dirty connection.
#[must_use = "a transaction rolls back unless it is committed"]
pub struct Transaction {
    tick: Tick,
    lent: Option<Lent>,
    name: Name,
    /// The role that it began with, as a string literal.
    first_role: String,
    committing: bool,
    suspends: AtomicBool,
}

impl Transaction {
    pub(crate) async fn begin(
        tick: &Tick,
        isolation: Option<IsolationLevel>,
    ) -> Result<Self, TransactionError> {
        // A task that outlives its pass could otherwise keep the claim locked, commit after commit,
        // and so keep it from being released.
        if tick.pass.hold().is_given_up() {
            return Err(TransactionError::ClaimLost);
        }
        let level = match isolation {
            None => "",
            Some(IsolationLevel::ReadUncommitted | IsolationLevel::ReadCommitted) => {
                " ISOLATION LEVEL READ COMMITTED"
            }
            Some(IsolationLevel::RepeatableRead) => " ISOLATION LEVEL REPEATABLE READ",
            Some(_) => " ISOLATION LEVEL SERIALIZABLE",
        };
        let name = tick.connections.name(tick);
        let sql = format!("BEGIN{level}; SET LOCAL application_name = '{}'; SHOW role", name.text);
        let (lent, role) = tick.connections.open(tick, &sql).await?;
        Ok(Self {
            tick: tick.clone(),
            lent: Some(lent),
            name,
            first_role: escape_literal(role.as_deref().unwrap_or("none")),
            committing: false,
            suspends: false.into(),
        })
    }

    /// The connection that the transaction runs on.
    pub fn client(&self) -> &Client {
        self
    }

    /// Reads this slot's checkpoint as [`Tick::checkpoint`] does, but inside the transaction.
    pub async fn checkpoint<T: DeserializeOwned>(&self) -> Result<Option<T>, TransactionError> {
        let row = self.call("_load_checkpoint($1)::text", None).await?;
        parse_checkpoint(row.try_get(0).map_err(TransactionError::Aborted)?)
    }

    /// Saves this slot's checkpoint, up to 1 MiB as JSON, if the transaction commits.
    /// [`Tick::checkpoint`] reads it, here or on the next holder. A row with no limit has none.
    pub async fn save_checkpoint<T: Serialize + ?Sized>(
        &self,
        value: &T,
    ) -> Result<(), TransactionError> {
        let json = serde_json::to_string(value).map_err(TransactionError::Checkpoint)?;
        self.call("_save_checkpoint($1, $2::jsonb)", Some(&json)).await.map(drop)
    }

    /// Suspends this row, if the transaction commits. The instance stops when the pass ends.
    pub async fn suspend(&self, reason: &str) -> Result<(), TransactionError> {
        self.call("_suspend($1, $2)", Some(&reason.replace('\0', "\u{fffd}"))).await?;
        self.suspends.store(true, Ordering::Relaxed);
        Ok(())
    }

    async fn call(&self, function: &str, text: Option<&str>) -> Result<Row, TransactionError> {
        let switch = format!(
            "SELECT pg_catalog.set_config('pgfleet.role', pg_catalog.current_setting('role'), true); \
             SET LOCAL role = {}",
            self.first_role
        );
        let sql = format!(
            "SELECT {}.{function}, \
             pg_catalog.set_config('role', pg_catalog.current_setting('pgfleet.role'), true)",
            self.tick.connections.schema
        );
        let params = [(&self.tick.token() as _, Type::INT8), (&text as _, Type::TEXT)];
        // Both are sent at the first poll, so a call that is dropped still switches back.
        let both = join(self.batch_execute(&switch), self.query_typed_one(&sql, &params));
        match timeout(SLOW, both).await {
            Ok((switched, done)) => {
                switched.and(done).map_err(|error| TransactionError::refused(error, &self.tick))
            }
            Err(_) => Err(TransactionError::Unavailable(format!("no answer in {SLOW:?}"))),
        }
    }

    /// Commits, if the claim still stands. `Ok` means that it did.
    pub async fn commit(mut self) -> Result<(), TransactionError> {
        // The deferred triggers fire first, under the pass's own role.
        let sql = format!(
            "SET CONSTRAINTS ALL IMMEDIATE; SET LOCAL role = {}; SELECT {}._hold({}, true); COMMIT",
            self.first_role,
            self.tick.connections.schema,
            self.tick.token()
        );
        // On a connection that is already closed, nothing is sent.
        self.committing = !self.is_closed();
        let error = match timeout(SLOW, self.batch_execute(&sql)).await {
            Ok(Ok(())) => {
                self.ended();
                if *self.suspends.get_mut() {
                    self.tick.pass.cancel(StopReason::Suspended);
                }
                return Ok(());
            }
            Ok(Err(error)) if is_refusal(&error) || !self.committing => error,
            Ok(Err(error)) => return Err(TransactionError::OutcomeUnknown(describe(&error))),
            Err(_) => {
                return Err(TransactionError::OutcomeUnknown(format!("no answer in {SLOW:?}")));
            }
        };
        self.committing = false;
        Err(self.explain(error).await)
    }

    fn ended(&mut self) {
        if let Some(lent) = self.lent.take() {
            self.tick.connections.recycle(lent, &self.name);
        }
    }

    /// Above READ COMMITTED, a lost claim shows as a failure to serialize. A fresh look tells.
    async fn explain(&self, error: tokio_postgres::Error) -> TransactionError {
        if error.code() == Some(&SqlState::T_R_SERIALIZATION_FAILURE) {
            let sql = format!(
                "ROLLBACK; SELECT {}._claim_of({})",
                self.tick.connections.schema,
                self.tick.token()
            );
            if let Ok(Err(second)) = timeout(QUICK, self.batch_execute(&sql)).await
                && let lost @ TransactionError::ClaimLost =
                    TransactionError::refused(second, &self.tick)
            {
                return lost;
            }
        }
        TransactionError::refused(error, &self.tick)
    }

    /// Rolls back, and waits for the server to say so. Dropping does the same in the background.
    pub async fn rollback(mut self) {
        if let Ok(Ok(())) = timeout(QUICK, self.batch_execute("ROLLBACK")).await {
            self.ended();
        }
    }
}

pub(crate) fn parse_checkpoint<T: DeserializeOwned>(
    json: Option<&str>,
) -> Result<Option<T>, TransactionError> {
    json.map(serde_json::from_str).transpose().map_err(TransactionError::Checkpoint)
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
            let committing = self.committing.then(|| self.tick.token());
            self.tick.connections.abandon(lent, std::mem::take(&mut self.name), committing);
        }
    }
}

impl std::fmt::Debug for Transaction {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Transaction").field("tick", &self.tick).finish_non_exhaustive()
    }
}
