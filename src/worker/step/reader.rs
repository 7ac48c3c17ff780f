//! A schedule's or a cursor's own statements: unprepared, and with a time-out.

use std::time::Duration;

use tokio::time::timeout;
use tokio_postgres::Row;

use crate::pg::{DriverError, Params};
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
        let outcome = tokio::select! {
            biased;
            reason = tick.cancelled() => return Err(reason.into()),
            outcome = timeout(patience, on_live_connection(tick, sql, params)) => outcome,
        };
        self.time_outs += u32::from(outcome.is_err());
        outcome.map_err(|_| format!("the database gave no answer in {patience:?}"))?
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

/// A pool hands out dead connections, so a broken one is not yet a failure.
async fn on_live_connection(tick: &Tick, sql: &str, params: &Params) -> Result<Vec<Row>, BoxError> {
    let mut attempts = 0;
    loop {
        attempts += 1;
        // If the statement is abandoned, the connection closes, so that no borrower waits behind it.
        let lent = tick.connections.lend(tick).await?;
        let outcome = params.query(lent.client(), sql).await;
        let is_broken = outcome.as_ref().is_err_and(|error| !error.is_plain_error());
        if !is_broken {
            lent.give_back();
        }
        if !is_broken || attempts == 3 {
            return Ok(outcome?);
        }
    }
}
