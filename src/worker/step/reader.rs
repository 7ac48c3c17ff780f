//! A schedule's or a cursor's own statements: unprepared, and with a time-out.

use std::time::Duration;

use tokio::time::timeout;
use tokio_postgres::Row;

use crate::pg::{Params, answered, borrow};
use crate::{BoxError, Tick};

const PATIENCE: Duration = Duration::from_secs(30);

/// Runs one worker's statements, which must be safe to repeat.
#[derive(Default)]
pub(crate) struct Reader {
    /// Each one doubles the deadline, so that a statement that really needs long gets there.
    time_outs: u32,
}

impl Reader {
    pub(crate) async fn query(
        &mut self,
        tick: &Tick,
        sql: &str,
        params: &Params,
    ) -> Result<Vec<Row>, BoxError> {
        let patience = PATIENCE * (1 << self.time_outs.min(8));
        // A statement that is too slow is not tried again. Its connection closes, so that no borrower
        // waits behind it.
        let run = borrow(&tick.claim, Duration::MAX, |lent| async move {
            let Ok(outcome) = timeout(patience, params.query(lent.client(), sql)).await else {
                return Ok(None);
            };
            let answer = answered(outcome)?;
            lent.give_back();
            Ok(Some(answer))
        });
        let answer = tokio::select! {
            biased;
            reason = tick.cancelled() => return Err(reason.into()),
            answer = run => answer?,
        };
        self.time_outs += u32::from(answer.is_none());
        Ok(answer.ok_or_else(|| format!("the database gave no answer in {patience:?}"))??)
    }

    /// Restores the first deadline, after a tick that went through.
    pub(crate) fn reset(&mut self) {
        self.time_outs = 0;
    }

    /// For a statement that always selects one row.
    pub(crate) async fn query_one(
        &mut self,
        tick: &Tick,
        sql: &str,
        params: &Params,
    ) -> Result<Row, BoxError> {
        Ok(self.query(tick, sql, params).await?.pop().ok_or("the statement selected no row")?)
    }
}
