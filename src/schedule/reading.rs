//! The one statement with which a schedule looks at the database's clock, its row and its requests.

use std::time::SystemTime;

use jiff::{SignedDuration, Timestamp};

use super::clock::{Clock, Local};
use super::progress::Earlier;
use crate::pg::{Params, quote};
use crate::worker::step::Reader;
use crate::{BoxError, Tick};

/// The version of the schema since which a spelling that misleads is refused.
const REFUSING_SINCE: u32 = 3;

/// The database's time, and the row as it is then.
pub(super) struct Reading {
    pub(super) now: Timestamp,
    pub(super) expression_set_at: Timestamp,
    /// The row's expressions before that, oldest first.
    pub(super) earlier: Vec<Earlier>,
    /// Whether the expression was accepted before the schema had that version, and so keeps its times.
    pub(super) was_accepted: bool,
    pub(super) poll_rate: SignedDuration,
    /// The oldest requested firing.
    pub(super) request: Option<Timestamp>,
    /// Whether the row has a newer config than the worker, and that may matter: its expression may be
    /// another, or a request may have come with new data.
    pub(super) is_worker_outdated: bool,
}

impl Reading {
    pub(super) async fn take(
        reader: &mut Reader,
        clock: &Clock,
        tick: &Tick,
    ) -> Result<Self, BoxError> {
        let (schema, mut params) = (quote(tick.schema()), Params::default());
        let sql = format!(
            "SELECT clock_timestamp(), set_at, set_at::text AS written,
                    CASE WHEN {schema}._converts_to_utf8(earlier_expressions::text) THEN earlier_expressions::text END AS earlier_expressions,
                    set_at < (SELECT applied_at FROM {schema}.migration WHERE version = {REFUSING_SINCE}) AS was_accepted,
                    {schema}._micros(poll_rate) AS poll_rate, request,
                    CASE WHEN num_nonnulls(request, earlier_expressions) > 0 THEN config::text END AS config
             FROM {schema}.worker, coalesce(expression_set_at, configured_at) AS set_at,
             LATERAL (SELECT min(asked_at) AS request FROM {schema}.fire_request WHERE worker_id = id) waiting
             WHERE kind = {} AND key = {}",
            params.add(tick.kind()),
            params.add(tick.key()),
        );
        let asked = Local::now();
        let row = reader.query(tick, &sql, &params).await?.pop().ok_or("the row is gone")?;
        reader.reset();
        let now = row.try_get::<_, SystemTime>(0)?.try_into()?;
        clock.set(asked, now);
        let set_at = row.try_get::<_, SystemTime>("set_at").ok().and_then(|at| at.try_into().ok());
        let Some(expression_set_at) = set_at else {
            let written: &str = row.try_get("written")?;
            return Err(format!(
                "the row's configured_at is {written}, and firings cannot count from that; \
                 set it to a date, such as now()"
            )
            .into());
        };
        let earlier: Option<&str> = row.try_get("earlier_expressions")?;
        let request: Option<SystemTime> = row.try_get("request")?;
        let config: Option<&str> = row.try_get("config")?;
        Ok(Self {
            now,
            expression_set_at,
            earlier: earlier.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default(),
            was_accepted: row.try_get::<_, Option<bool>>("was_accepted")? == Some(true),
            poll_rate: SignedDuration::from_micros(row.try_get("poll_rate")?),
            request: request.map(Timestamp::try_from).transpose()?,
            is_worker_outdated: config.is_some_and(|config| config != tick.claim.context.config()),
        })
    }
}
