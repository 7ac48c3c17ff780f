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
//! A firing runs at the row's first tick after its time, by the database's clock. A new or changed
//! expression counts from when it was written. A firing that fails is retried for the same time
//! before any later one runs, and [`Missed`] says what becomes of those that fell due meanwhile.

mod clock;
mod config;
mod expression;
mod field;
mod progress;
#[cfg(test)]
mod tests;
mod warnings;

use std::future::{Ready, ready};
use std::sync::Arc;
use std::time::SystemTime;

/// The crate of the times in this module.
pub use jiff;
use jiff::{SignedDuration, Timestamp, ZonedDateTime};

use self::clock::{Clock, Local};
pub use self::config::{Missed, Schedule};
use self::progress::Progress;
use self::warnings::Warnings;
use crate::step::{
    Checkpoint, Params, Reader, Step, StepError, check_first_slot, quote, tick_again,
};
use crate::{BoxError, Claimed, Tick, Transaction, TransactionError, Worker};

/// The most firings in one pass.
const BATCH: usize = 100;

/// Makes a kind's rows schedules that run `handler`. Give the result to
/// [`Builder::worker`](crate::Builder::worker).
pub fn worker<F, Fut>(
    handler: F,
) -> impl Fn(Claimed<Schedule>) -> Ready<Result<Producer<F>, BoxError>> + Send + Sync + 'static
where
    F: Fn(Firing) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<(), BoxError>> + Send,
{
    let (handler, clock) = (Arc::new(handler), Arc::new(Clock::default()));
    let warnings = Arc::new(Warnings::default());
    move |row| {
        warnings.check(&row.kind, &row.key, &row.config.expression);
        ready(check_first_slot(&row, "schedule").map(|()| Producer {
            handler: handler.clone(),
            clock: clock.clone(),
            warnings: warnings.clone(),
            schedule: row.config,
            reader: Reader::default(),
            idle_until: None,
        }))
    }
}

/// One scheduled time of one row, as the handler gets it.
pub struct Firing {
    step: Arc<Step>,
    time: ZonedDateTime,
    system_time: SystemTime,
}

impl Firing {
    /// The row's key.
    pub fn key(&self) -> &str {
        self.step.tick.key()
    }

    /// The scheduled time, in the schedule's zone. It is the same at every retry.
    pub fn time(&self) -> &ZonedDateTime {
        &self.time
    }

    /// The scheduled time, in the type that tokio-postgres takes for a `timestamptz`.
    pub fn system_time(&self) -> SystemTime {
        self.system_time
    }

    /// The tick that this firing runs in, for its token and its signal to stop.
    pub fn tick(&self) -> &Tick {
        &self.step.tick
    }

    /// The fenced transaction that records this firing. It opens at the first call, and commits
    /// when the handler returns `Ok`. The row's checkpoint is the schedule's own: do not save one.
    /// A statement that fails aborts it, so put one that may fail in a savepoint.
    pub async fn transaction(&self) -> Result<&Transaction, TransactionError> {
        self.step.transaction().await
    }

    /// As [`transaction`](Self::transaction), on a connection from the app's own sqlx pool. Needs the
    /// feature `sqlx-0_9` or `sqlx-0_8`.
    ///
    /// Dropping the result does not end the transaction. Once it is dropped, the next call gives the
    /// same transaction again.
    #[cfg(any(feature = "sqlx-0_8", feature = "sqlx-0_9"))]
    pub async fn sqlx_transaction<P: crate::SqlxPool>(
        &self,
        pool: &P,
    ) -> Result<crate::SqlxTransactionRef<'_, P>, crate::SqlxTransactionError<P::Error>> {
        self.step.sqlx_transaction(pool).await
    }

    /// For any other driver: the text to pass to the SQL function `record_progress`, as the first
    /// statement of the handler's own transaction. What that writes then happens exactly once.
    ///
    /// A handler that takes the receipt must commit such a transaction before it returns `Ok`.
    pub fn receipt(&self) -> Result<String, TransactionError> {
        self.step.receipt()
    }
}

impl std::fmt::Debug for Firing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Firing").field("tick", self.tick()).field("time", &self.time).finish()
    }
}

/// The [`Worker`] behind one schedule's row, as [`worker`] builds it.
#[doc(hidden)]
pub struct Producer<F> {
    handler: Arc<F>,
    clock: Arc<Clock>,
    warnings: Arc<Warnings>,
    schedule: Schedule,
    reader: Reader,
    /// All that is kept between ticks. A tick with work to do starts from the stored checkpoint,
    /// so a commit of unknown outcome needs no case of its own.
    idle_until: Option<Timestamp>,
}

/// The database's time, and the row as it is then.
struct Reading {
    now: Timestamp,
    configured_at: Timestamp,
    poll_rate: SignedDuration,
}

impl<F: Send + Sync> Producer<F> {
    async fn read(&mut self, tick: &Tick) -> Result<Reading, BoxError> {
        let mut params = Params::default();
        let sql = format!(
            "SELECT clock_timestamp(), configured_at, (extract(epoch FROM poll_rate) * 1e6)::bigint,
                    configured_at::text
             FROM {}.worker WHERE kind = {} AND key = {}",
            quote(tick.schema()),
            params.add(tick.kind()),
            params.add(tick.key()),
        );
        let asked = Local::now();
        let row = self.reader.query(tick, &sql, &params).await?.pop().ok_or("the row is gone")?;
        self.reader.reset();
        let now = row.try_get::<_, SystemTime>(0)?.try_into()?;
        self.clock.set(asked, now);
        let configured_at = row.try_get::<_, SystemTime>(1).ok().and_then(|at| at.try_into().ok());
        let Some(configured_at) = configured_at else {
            let written: &str = row.try_get(3)?;
            return Err(format!(
                "the row's configured_at is {written}, and firings cannot count from that; \
                 set it to a date, such as now()"
            )
            .into());
        };
        Ok(Reading { now, configured_at, poll_rate: SignedDuration::from_micros(row.try_get(2)?) })
    }
}

impl<F, Fut> Worker for Producer<F>
where
    F: Fn(Firing) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<(), BoxError>> + Send,
{
    async fn tick(&mut self, tick: Tick) -> Result<(), BoxError> {
        if self.idle_until.is_some_and(|due| !self.clock.may_have_reached(due, Local::now())) {
            return Ok(());
        }
        self.idle_until = None;
        let (mut checkpoint, stored) = Checkpoint::load::<Progress>(&tick).await?;
        let Reading { now, configured_at, poll_rate } = self.read(&tick).await?;
        let mut progress = Progress::resume(stored.clone(), &self.schedule, configured_at);
        progress.choose(&self.schedule, now, poll_rate);
        if stored.as_ref() != Some(&progress) {
            checkpoint.save(&tick, &progress).await?;
        }
        let mut fired = 0;
        while let Some(time) = progress.pending.take() {
            if let Some(reason) = tick.stop_reason() {
                return Err(reason.into());
            }
            if fired == BATCH {
                return tick_again(&mut self.reader, &tick).await;
            }
            let system_time = time.try_into()?;
            let time = time.to_zoned_datetime(self.schedule.zone.clone());
            // The other policies go by how late it is, and `now` may be long past.
            if self.schedule.missed == Missed::All {
                progress.choose(&self.schedule, now, poll_rate);
            }
            let fire = |step| (self.handler)(Firing { step, time, system_time });
            checkpoint.advance(&tick, &progress, fire).await.map_err(StepError::into_cause)?;
            fired += 1;
        }
        let due = progress.due_at(&self.schedule);
        if due == Timestamp::MAX && self.schedule.next_after(configured_at).is_none() {
            let what = "the schedule will never fire: its last time was before it was declared";
            self.warnings.warn(tick.kind(), tick.key(), what.to_owned());
        }
        self.idle_until = Some(due);
        Ok(())
    }
}

impl<F> std::fmt::Debug for Producer<F> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Producer").field("schedule", &self.schedule).finish_non_exhaustive()
    }
}
