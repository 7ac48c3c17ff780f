//! What schedules and cursors share: a handler's run that ends in a checkpoint.

mod checkpoint;
mod reader;
#[cfg(any(feature = "sqlx-0_8", feature = "sqlx-0_9"))]
mod sqlx;

use std::sync::OnceLock;

use tokio::sync::OnceCell;

pub(crate) use self::checkpoint::{Checkpoint, StepError, TableIncarnation};
pub(crate) use self::reader::Reader;
#[cfg(any(feature = "sqlx-0_8", feature = "sqlx-0_9"))]
pub use self::sqlx::SqlxTransactionRef;
use crate::pg::{Params, quote};
use crate::{BoxError, Claimed, Tick, Transaction, TransactionError};

/// One run of a handler, with a fenced transaction that opens only when asked for.
pub(crate) struct Step {
    pub(crate) tick: Tick,
    /// The argument of the SQL function that records the step.
    receipt: String,
    driver: OnceLock<Driver>,
    transaction: OnceCell<Transaction>,
    #[cfg(any(feature = "sqlx-0_8", feature = "sqlx-0_9"))]
    sqlx: self::sqlx::Slot,
}

/// What the handler writes through. Only one transaction can record the step, so it chooses once.
#[derive(Clone, Copy, PartialEq)]
enum Driver {
    TokioPostgres,
    #[cfg(any(feature = "sqlx-0_8", feature = "sqlx-0_9"))]
    Sqlx,
    /// The handler has the receipt, and commits a transaction of its own.
    Other,
}

impl Step {
    fn new(tick: &Tick, receipt: String) -> Self {
        Self {
            tick: tick.for_handler(),
            receipt,
            driver: OnceLock::new(),
            transaction: OnceCell::new(),
            #[cfg(any(feature = "sqlx-0_8", feature = "sqlx-0_9"))]
            sqlx: Default::default(),
        }
    }

    /// Returns false if the handler has chosen another.
    fn choose(&self, driver: Driver) -> bool {
        *self.driver.get_or_init(|| driver) == driver
    }

    /// Whether the handler took neither a transaction nor a receipt.
    pub(crate) fn is_unused(&self) -> bool {
        self.driver.get().is_none()
    }

    fn gave_receipt(&self) -> bool {
        self.driver.get() == Some(&Driver::Other)
    }

    pub(crate) async fn transaction(&self) -> Result<&Transaction, TransactionError> {
        if !self.choose(Driver::TokioPostgres) {
            return Err(TransactionError::SecondTransaction);
        }
        self.transaction.get_or_try_init(|| Transaction::begin(&self.tick.claim, None)).await
    }

    pub(crate) fn receipt(&self) -> Result<String, TransactionError> {
        let receipt = self.choose(Driver::Other).then(|| self.receipt.clone());
        receipt.ok_or(TransactionError::SecondTransaction)
    }

    /// Records the step in the transaction that the handler opened, or else in a new one, and commits.
    async fn commit(self) -> Result<(), StepError> {
        #[cfg(any(feature = "sqlx-0_8", feature = "sqlx-0_9"))]
        if let Some(tx) = self.sqlx.into_open() {
            return tx.record_and_commit(self.receipt).await.map_err(StepError::Unsure);
        }
        let tx = match self.transaction.into_inner() {
            Some(tx) => tx,
            None => Transaction::begin(&self.tick.claim, None)
                .await
                .map_err(|e| StepError::NotRecorded(e.into()))?,
        };
        tx.record_and_commit(&self.receipt).await.map_err(|error| StepError::Unsure(error.into()))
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
