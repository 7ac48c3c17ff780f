//! One schedule's passes: the regular firings that are due, and then the requested ones.

use std::sync::Arc;

use jiff::Timestamp;
use tokio::time::Instant;

use super::clock::{Clock, Local};
use super::on_time::{self, OnTime};
use super::progress::Progress;
use super::reading::Reading;
use super::warnings::Warnings;
use super::{Firing, Missed, Schedule};
use crate::step::{Checkpoint, Reader, ScheduleStep, StepError, tick_again};
use crate::{BoxError, Tick, Worker};

/// The most regular firings in one pass, and the most requested ones.
pub(super) const BATCH: usize = 100;

/// The [`Worker`] behind one schedule's row, as [`worker`](super::worker) builds it.
pub struct Producer<F> {
    handler: Arc<F>,
    clock: Arc<Clock>,
    warnings: Arc<Warnings>,
    schedule: Schedule,
    reader: Reader,
    /// Set by a pass that has left nothing to do. After any other, the next pass starts from the
    /// stored checkpoint, so a commit of unknown outcome needs no case of its own.
    idle: Option<Idle>,
    /// When the last pass began, if its requested firings may have kept a regular one waiting.
    /// That wait must not make the regular one a missed one.
    held_up_since: Option<Timestamp>,
}

struct Idle {
    /// Until then, only a wake gives a tick something to do.
    until: Timestamp,
    /// What is stored.
    progress: Progress,
}

impl<F, Fut> Producer<F>
where
    F: Fn(Firing) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<(), BoxError>> + Send,
{
    pub(super) fn new(
        handler: Arc<F>,
        clock: Arc<Clock>,
        warnings: Arc<Warnings>,
        schedule: Schedule,
    ) -> Self {
        let reader = Reader::default();
        Self { handler, clock, warnings, schedule, reader, idle: None, held_up_since: None }
    }

    fn may_be_due(&self, time: Timestamp) -> bool {
        self.clock.may_have_reached(time, Local::now())
    }

    /// Runs the next firing if it is on time, which takes fewer statements than a whole pass. Returns
    /// whether that has left nothing to do.
    async fn fire_on_time(&mut self, tick: &Tick, idle: Idle) -> Result<bool, BoxError> {
        let found =
            on_time::begin(&mut self.reader, &self.clock, tick, &self.schedule, &idle.progress);
        self.idle = match found.await {
            OnTime::Begun { mut checkpoint, done, time } => {
                self.fire(tick, &mut checkpoint, &done, time, false).await?;
                Some(Idle { until: done.due_at(&self.schedule), progress: done })
            }
            OnTime::NotYet => Some(idle),
            OnTime::Otherwise => None,
        };
        Ok(self.idle.is_some())
    }

    /// Runs the handler, and records `progress` in its transaction.
    async fn fire(
        &self,
        tick: &Tick,
        checkpoint: &mut Checkpoint,
        progress: &Progress,
        time: Timestamp,
        is_requested: bool,
    ) -> Result<(), BoxError> {
        if let Some(reason) = tick.stop_reason() {
            return Err(reason.into());
        }
        checkpoint.schedule = Some(self.step(progress, is_requested.then_some(time)));
        let run = |step| async move {
            (self.handler)(Firing::new(step, &self.schedule, time, is_requested)?).await
        };
        let began = Instant::now();
        checkpoint.advance(tick, progress, run).await.map_err(StepError::into_cause)?;
        tick.pass.note_firing(began);
        Ok(())
    }

    fn step(&self, progress: &Progress, request: Option<Timestamp>) -> ScheduleStep {
        let due = progress.due_at(&self.schedule);
        ScheduleStep {
            due_at: if due == Timestamp::MAX { "infinity".into() } else { due.to_string() },
            request: request.map(|time| time.to_string()),
        }
    }
}

impl<F, Fut> Worker for Producer<F>
where
    F: Fn(Firing) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<(), BoxError>> + Send,
{
    async fn tick(&mut self, tick: Tick) -> Result<(), BoxError> {
        tick.pass.count_firings_as_runs();
        // Every request comes with a wake.
        let may_have_requests = !tick.pass.hold().is_regular_tick();
        if !may_have_requests && self.idle.as_ref().is_some_and(|idle| !self.may_be_due(idle.until))
        {
            return Ok(());
        }
        if let Some(idle) =
            self.idle.take().filter(|_| !may_have_requests && self.held_up_since.is_none())
            && self.fire_on_time(&tick, idle).await?
        {
            return Ok(());
        }
        let (mut checkpoint, stored) = Checkpoint::load::<Progress>(&tick).await?;
        let reading = Reading::take(&mut self.reader, &self.clock, &tick).await?;
        let Reading { now, expression_set_at, poll_rate, .. } = reading;

        let mut progress = Progress::resume(stored.clone(), &self.schedule, expression_set_at);
        let held_up = now.duration_since(self.held_up_since.take().unwrap_or(now).min(now));
        progress.choose(&self.schedule, now, poll_rate.saturating_add(held_up));
        if stored.as_ref() != Some(&progress) || !reading.has_due_at {
            checkpoint.schedule = Some(self.step(&progress, None));
            checkpoint.save(&tick, &progress).await?;
        }
        for _ in 0..BATCH {
            let Some(time) = progress.pending.take() else { break };
            // The other policies go by how late it is, and `now` may be long past.
            if self.schedule.missed == Missed::All {
                progress.choose(&self.schedule, now, poll_rate);
            }
            self.fire(&tick, &mut checkpoint, &progress, time, false).await?;
        }

        let due = progress.due_at(&self.schedule);
        let mut has_more = progress.pending.is_some() || reading.has_more_requests;
        for (place, &time) in reading.requests.iter().enumerate() {
            // Each pass runs at least one, or a schedule that is always behind would run none.
            if place > 0 && self.may_be_due(due) {
                has_more = true;
                break;
            }
            self.held_up_since = Some(now);
            self.fire(&tick, &mut checkpoint, &progress, time, true).await?;
        }
        if !self.may_be_due(due) {
            self.held_up_since = None;
        }
        if has_more {
            return tick_again(&mut self.reader, &tick).await;
        }
        if due == Timestamp::MAX && self.schedule.next_after(expression_set_at).is_none() {
            let what = "the schedule will never fire: its last time was before it was declared";
            self.warnings.warn(tick.kind(), tick.key(), what.to_owned());
        }
        self.idle = Some(Idle { until: due, progress });
        Ok(())
    }
}

impl<F> std::fmt::Debug for Producer<F> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Producer").field("schedule", &self.schedule).finish_non_exhaustive()
    }
}
