//! The one statement with which a schedule looks at the database's clock, its row and its requests.

use std::time::SystemTime;

use jiff::{SignedDuration, Timestamp};

use super::clock::{Clock, Local};
use super::producer::BATCH;
use crate::step::{Params, Reader, quote};
use crate::{BoxError, Tick};

/// The database's time, and the row as it is then.
pub(super) struct Reading {
    pub(super) now: Timestamp,
    pub(super) expression_set_at: Timestamp,
    pub(super) poll_rate: SignedDuration,
    /// Whether the time of the next firing is stored beside the checkpoint. Version 0.1.0 and
    /// `set_checkpoint` clear it.
    pub(super) has_due_at: bool,
    /// The requested firings that this pass may run, oldest first.
    pub(super) requests: Vec<Timestamp>,
    /// Whether others may be waiting, which another pass must run.
    pub(super) has_more_requests: bool,
}

impl Reading {
    pub(super) async fn take(
        reader: &mut Reader,
        clock: &Clock,
        tick: &Tick,
    ) -> Result<Self, BoxError> {
        let (schema, mut params) = (quote(tick.schema()), Params::default());
        let sql = format!(
            "SELECT clock_timestamp(), coalesce(expression_set_at, configured_at),
                    (extract(epoch FROM poll_rate) * 1e6)::bigint, coalesce(expression_set_at, configured_at)::text,
                    (SELECT due_at FROM {schema}.saved_checkpoint WHERE worker_id = id AND slot = 0) IS NOT NULL,
                    requests, CASE WHEN requests <> '{{}}' THEN config::text END
             FROM {schema}.worker,
             LATERAL (SELECT ARRAY(SELECT asked_at FROM {schema}.fire_request
                                   WHERE worker_id = id ORDER BY asked_at LIMIT {BATCH}) AS requests OFFSET 0) waiting
             WHERE kind = {} AND key = {}",
            params.add(tick.kind()),
            params.add(tick.key()),
        );
        let asked = Local::now();
        let row = reader.query(tick, &sql, &params).await?.pop().ok_or("the row is gone")?;
        reader.reset();
        let now = row.try_get::<_, SystemTime>(0)?.try_into()?;
        clock.set(asked, now);
        let set_at = row.try_get::<_, SystemTime>(1).ok().and_then(|at| at.try_into().ok());
        let Some(expression_set_at) = set_at else {
            let written: &str = row.try_get(3)?;
            return Err(format!(
                "the row's configured_at is {written}, and firings cannot count from that; \
                 set it to a date, such as now()"
            )
            .into());
        };
        let mut requests: Vec<SystemTime> = row.try_get(5)?;
        let mut has_more_requests = requests.len() == BATCH;
        // A request may have come with new data, so it is left for the worker that is built from that.
        if row.try_get::<_, Option<&str>>(6)?.is_some_and(|config| config != tick.pass.config()) {
            requests.clear();
            has_more_requests = true;
        }
        Ok(Self {
            now,
            expression_set_at,
            poll_rate: SignedDuration::from_micros(row.try_get(2)?),
            has_due_at: row.try_get(4)?,
            requests: requests.into_iter().map(Timestamp::try_from).collect::<Result<_, _>>()?,
            has_more_requests,
        })
    }
}
