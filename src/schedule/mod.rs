//! Workers that fire on a cron expression. Needs the `schedule` feature.
//!
//! Each row of the kind is one schedule, with a [`Schedule`] as its config. What the handler
//! writes in [`Firing::transaction`] happens exactly once for each firing, across crashes and
//! handoffs. Anything else that it does happens at least once.
//!
//! ```no_run
//! use pgfleet::schedule::{self, Firing, Schedule};
//! use pgfleet::{BoxError, Declare, Fleet};
//!
//! async fn report(firing: Firing) -> Result<(), BoxError> {
//!     let day = firing.time().date().to_string();
//!     let tx = firing.transaction().await?;
//!     tx.execute("INSERT INTO report VALUES ($1, $2)", &[&firing.key(), &day]).await?;
//!     Ok(())
//! }
//!
//! # async fn run(url: &str) -> Result<(), BoxError> {
//! let fleet = Fleet::builder(url).worker("report", schedule::worker(report)).start().await?;
//! let nightly = Schedule::new("0 2 * * *")?.time_zone("America/New_York")?;
//! fleet.send(Declare::new("report", "acme").config(nightly)).await?;
//! # Ok(()) }
//! ```
//!
//! A firing runs at its time, by the database's clock, whatever the row's `poll_rate`. A new
//! expression counts from when it was written. A firing that fails is retried for the same time
//! before any later one runs, and [`Missed`] says what becomes of those that fell due meanwhile.
//! [`Fire`](crate::Fire) asks for an extra one.
//!
//! The retries come after the waits that the kind's `tick_retry` sets. They continue after a crash, a handoff or a
//! config change, under every [`Missed`] policy.
//!
//! Nothing fires early, whatever a replica's clock says. Between firings a replica estimates the database's time from
//! its last reading, and a tick with nothing due sends no statement. All rows of a kind share that reading, and a tick
//! renews it once it is ten minutes old. That limits how late a firing can be if the clocks drift apart or the
//! database's clock jumps.

mod clock;
mod config;
mod expression;
mod field;
mod firing;
mod on_time;
mod producer;
mod progress;
mod reading;
mod spelling;
#[cfg(test)]
mod tests;
mod timetable;

use std::future::{Ready, ready};
use std::sync::{Arc, Once};

/// The crate of the times in this module.
pub use jiff;

#[doc(hidden)]
pub use self::config::StoredSchedule;
pub use self::config::{Missed, Schedule};
pub use self::firing::Firing;
#[doc(hidden)]
pub use self::producer::Producer;
use self::producer::Shared;
use crate::worker::step::check_first_slot;
use crate::{BoxError, Claimed};

/// Makes a kind's rows schedules that run `handler`. Give the result to
/// [`Builder::worker`](crate::Builder::worker).
pub fn worker<F, Fut>(
    handler: F,
) -> impl Fn(Claimed<StoredSchedule>) -> Ready<Result<Producer<F>, BoxError>> + Send + Sync + 'static
where
    F: Fn(Firing) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<(), BoxError>> + Send,
{
    let shared =
        Arc::new(Shared { handler, starter: Arc::default(), spelling_warning: Once::new() });
    move |row| {
        let checked = check_first_slot(&row, "schedule");
        ready(checked.map(|()| Producer::new(shared.clone(), row.config.0.for_key(&row.key))))
    }
}
