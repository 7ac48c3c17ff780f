//! The checkpoint of a schedule or a cursor, which only ever moves on from the value last seen.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::{RawValue, to_raw_value};

use super::Step;
use crate::fenced::parse_checkpoint;
use crate::{BoxError, Tick, TransactionError};

/// What is stored, as far as this worker knows.
pub(crate) struct Checkpoint {
    stored: Option<Box<RawValue>>,
    /// For a cursor, what must still hold when it commits.
    pub(crate) table: Option<TableIncarnation>,
}

/// A table, with what the SQL function `_table_incarnation` said of it.
#[derive(Serialize)]
pub(crate) struct TableIncarnation {
    pub(crate) name: String,
    pub(crate) background_pid: Option<i32>,
    pub(crate) incarnation: String,
}

/// What the SQL function `record_progress` reads. It expects the token first.
#[derive(Serialize)]
struct Receipt<'a> {
    token: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    from: Option<&'a RawValue>,
    to: &'a RawValue,
    #[serde(skip_serializing_if = "Option::is_none")]
    table: Option<&'a TableIncarnation>,
}

/// Why a step failed.
pub(crate) enum StepError {
    /// No commit was sent, so the checkpoint is as it was.
    NotRecorded(BoxError),
    /// The checkpoint must be loaded again.
    Unsure(BoxError),
}

impl StepError {
    pub(crate) fn into_cause(self) -> BoxError {
        let (Self::NotRecorded(cause) | Self::Unsure(cause)) = self;
        cause
    }
}

impl Checkpoint {
    pub(crate) async fn load<T: DeserializeOwned>(
        tick: &Tick,
    ) -> Result<(Self, Option<T>), TransactionError> {
        let stored = tick.checkpoint::<Box<RawValue>>().await?;
        let value = parse_checkpoint(stored.as_deref().map(RawValue::get))?;
        Ok((Self { stored, table: None }, value))
    }

    /// For a value that a statement of this pass has just stored.
    #[cfg(feature = "schedule")]
    pub(crate) fn just_stored(value: Box<RawValue>) -> Self {
        Self { stored: Some(value), table: None }
    }

    /// Stores `value` in a transaction of its own.
    pub(crate) async fn save(
        &mut self,
        tick: &Tick,
        value: &impl Serialize,
    ) -> Result<(), BoxError> {
        self.advance(tick, value, |_| async { Ok(()) }).await.map_err(StepError::into_cause)
    }

    /// Runs the handler, and stores `value` in the transaction that it wrote in. If the handler
    /// fails, that transaction is rolled back.
    pub(crate) async fn advance<Fut>(
        &mut self,
        tick: &Tick,
        value: &impl Serialize,
        handler: impl FnOnce(Arc<Step>) -> Fut,
    ) -> Result<(), StepError>
    where
        Fut: Future<Output = Result<(), BoxError>>,
    {
        let unwritable = |error| StepError::NotRecorded(TransactionError::Checkpoint(error).into());
        let to = to_raw_value(value).map_err(unwritable)?;
        let (from, table) = (self.stored.as_deref(), self.table.as_ref());
        let receipt = Receipt { token: tick.claim.token(), from, to: &to, table };
        let receipt = serde_json::to_string(&receipt).map_err(unwritable)?;
        let step = Arc::new(Step::new(tick, receipt));
        let handled = handler(step.clone()).await;
        if step.gave_receipt() {
            check_recorded(tick, &to, handled).await.map_err(StepError::Unsure)?;
        } else {
            handled.map_err(StepError::NotRecorded)?;
            // Whoever still had it could write on the connection after the commit, unfenced.
            let kept =
                "the handler kept its firing or batch after it returned, so nothing was committed";
            Arc::into_inner(step)
                .ok_or_else(|| StepError::NotRecorded(kept.into()))?
                .commit()
                .await?;
        }
        self.stored = Some(to);
        Ok(())
    }
}

/// Many drivers report success for the COMMIT of an aborted transaction, so a handler's `Ok` does not
/// prove that its receipt was recorded.
async fn check_recorded(
    tick: &Tick,
    expected: &RawValue,
    handled: Result<(), BoxError>,
) -> Result<(), BoxError> {
    // This is also how the instance learns of a lost claim, as it cannot read the driver's error.
    let stored = tick.checkpoint::<serde_json::Value>().await;
    handled?;
    if stored? != Some(pgfleet_actors::json::from_str(expected.get())?) {
        return Err("the handler took a receipt and returned Ok, but no transaction that called \
                    record_progress with it has committed; it will be run again"
            .into());
    }
    Ok(())
}
