//! The one statement with which a schedule begins a firing that is on time.
//!
//! It stands in for loading the checkpoint, reading the clock and storing the firing as pending.
//! Whenever anything is not as the last pass left it, it does nothing, and a whole pass follows.

use std::time::SystemTime;

use jiff::Timestamp;
use serde_json::value::to_raw_value;

use super::clock::{Clock, Local};
use super::progress::Progress;
use super::timetable::Timetable;
use crate::pg::{Params, quote};
use crate::worker::step::{Checkpoint, Reader};
use crate::{BoxError, Tick};

pub(super) enum OnTime {
    /// `progress` is stored, with the firing as pending.
    Begun { checkpoint: Box<Checkpoint>, progress: Progress },
    /// By the database's clock, it is not due.
    NotYet,
    /// It is late, the checkpoint or the expression is another, or the statement failed.
    Otherwise,
}

pub(super) async fn begin(
    reader: &mut Reader,
    clock: &Clock,
    tick: &Tick,
    timetable: &Timetable<'_>,
    stored: &Progress,
) -> OnTime {
    let Some((begun, on_time)) = stored.when_on_time(timetable) else { return OnTime::Otherwise };
    let attempt = async {
        let (value, mut params) = (to_raw_value(&begun)?, Params::default());
        let sql = format!(
            "SELECT * FROM {}._begin_firing({}, {}, {}, {}, {}, {})",
            quote(tick.schema()),
            params.add(tick.claim.token()),
            params.add(to_raw_value(stored)?),
            params.add(&value),
            params.add(timetable.set_at),
            params.add(on_time.start),
            params.add(on_time.end),
        );
        let asked = Local::now();
        let row = reader.query_one(tick, &sql, &params).await?;
        let now: Timestamp = row.try_get::<_, SystemTime>("clock")?.try_into()?;
        clock.set(asked, now);
        Ok::<_, BoxError>(if row.try_get("has_begun")? {
            let checkpoint = Box::new(Checkpoint::just_stored(value));
            OnTime::Begun { checkpoint, progress: begun }
        } else if now < on_time.start {
            OnTime::NotYet
        } else {
            OnTime::Otherwise
        })
    };
    attempt.await.unwrap_or(OnTime::Otherwise)
}
