//! What schedules and cursors share: a handler's run that ends in a checkpoint.
//!
//! Like them, it uses only what an app could: [`Tick`], [`Transaction`] and the public SQL.

mod sql;

use std::sync::Arc;

pub(crate) use postgres_protocol::escape::escape_identifier as quote;
use tokio::sync::OnceCell;

pub(crate) use self::sql::{Params, Reader};
use crate::{BoxError, Claimed, Tick, Transaction, TransactionError};

/// One run of a handler, with a fenced transaction that opens only when asked for.
pub(crate) struct Step {
    pub(crate) tick: Tick,
    transaction: OnceCell<Transaction>,
}

impl Step {
    /// Runs the handler, and returns the transaction to record its progress in: the one that it
    /// opened, or else a new one. If the handler fails, what it wrote is rolled back.
    pub(crate) async fn run<Fut>(
        tick: &Tick,
        handler: impl FnOnce(Arc<Self>) -> Fut,
    ) -> Result<Transaction, BoxError>
    where
        Fut: Future<Output = Result<(), BoxError>>,
    {
        let step = Arc::new(Self { tick: tick.clone(), transaction: OnceCell::new() });
        handler(step.clone()).await?;
        // Whoever still had it could write on the connection after the commit, unfenced.
        let step = Arc::into_inner(step).ok_or(
            "the handler kept its firing or batch after it returned, so nothing was committed",
        )?;
        match step.transaction.into_inner() {
            Some(transaction) => Ok(transaction),
            None => Ok(tick.transaction().await?),
        }
    }

    pub(crate) async fn transaction(&self) -> Result<&Transaction, TransactionError> {
        self.transaction.get_or_try_init(|| self.tick.transaction()).await
    }
}

/// Each slot has a checkpoint of its own, so a second one would do everything again.
pub(crate) fn check_first_slot<C>(row: &Claimed<C>, what: &str) -> Result<(), BoxError> {
    match row.slot {
        Some(0) => Ok(()),
        _ => {
            Err(format!("a {what} runs on one replica at a time; set the row's target to 1").into())
        }
    }
}

/// Asks for another tick straight after this one. A backlog is worked off in passes of bounded
/// length, so that a changed config applies and other rows get their turn.
pub(crate) async fn tick_again(reader: &mut Reader, tick: &Tick) -> Result<(), BoxError> {
    let mut params = Params::default();
    let (kind, key) = (params.add(tick.kind()), params.add(tick.key()));
    let sql = format!("SELECT {}.wake({kind}, {key})", quote(tick.schema()));
    reader.query(tick, &sql, &params).await.map(drop)
}
