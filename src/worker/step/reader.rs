//! A schedule's or a cursor's own statements: unprepared, and with a time-out.

use std::time::Duration;

use futures_util::TryStreamExt;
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
        self.query_as(tick, sql, params, |row| row).await
    }

    /// Converts each row as it arrives, while the server works on the next ones.
    pub(crate) async fn query_as<T>(
        &mut self,
        tick: &Tick,
        sql: &str,
        params: &Params,
        convert: fn(Row) -> T,
    ) -> Result<Vec<T>, BoxError> {
        let patience = PATIENCE * (1 << self.time_outs.min(8));
        // A statement that is too slow is not tried again. Its connection closes, so that no borrower
        // waits behind it.
        let run = borrow(&tick.claim, Duration::MAX, |lent| async move {
            let read = async {
                let rows = lent.client().query_typed_raw(sql, params.typed().into_vec()).await?;
                rows.map_ok(convert).try_collect().await
            };
            let Ok(outcome) = timeout(patience, read).await else {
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
