//! One schedule's passes: the regular firings that are due, and then the requested ones.

use std::sync::{Arc, Once};
use std::time::Duration;

use jiff::Timestamp;
use pgfleet_actors::store::Fired;

use super::clock::Local;
use super::on_time::{OnTime, Starter};
use super::progress::{Due, Progress};
use super::reading::Reading;
use super::timetable::Timetable;
use super::{Firing, Missed, Schedule};
use crate::worker::Sort;
use crate::worker::step::{Checkpoint, Reader, StepError};
use crate::{BoxError, Tick, Worker};

/// The most regular firings in one pass, and the most requested ones.
const BATCH: usize = 100;

/// How soon a worker whose config is out of date looks again, unless it has been replaced by then.
const OUTDATED_WAIT: Duration = Duration::from_secs(1);

/// What the rows of one kind share on one replica.
pub(super) struct Shared<F> {
    pub(super) handler: F,
    pub(super) starter: Arc<Starter>,
    pub(super) spelling_warning: Once,
}

/// The [`Worker`] behind one schedule's row, as [`worker`](super::worker) builds it.
pub struct Producer<F> {
    shared: Arc<Shared<F>>,
    schedule: Schedule,
    reader: Reader,
    /// Set by a pass that has left nothing to do. After any other, the next pass starts from the
    /// stored checkpoint, so a commit of unknown outcome needs no case of its own.
    idle: Option<Idle>,
    /// When the last pass began, if its requested firings may have kept a regular one waiting.
    /// That wait must not make the regular one a missed one.
    held_up_since: Option<Timestamp>,
}

/// Until the next firing is due, only a wake gives a tick something to do.
struct Idle {
    /// What is stored.
    progress: Progress,
    expression_set_at: Timestamp,
}

impl<F, Fut> Producer<F>
where
    F: Fn(Firing) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<(), BoxError>> + Send,
{
    pub(super) fn new(shared: Arc<Shared<F>>, schedule: Schedule) -> Self {
        Self { shared, schedule, reader: Reader::default(), idle: None, held_up_since: None }
    }

    fn may_be_due(&self, progress: &Progress) -> bool {
        self.shared.starter.clock.may_have_reached(progress.due_at(), Local::now())
    }

    /// Runs the next firing if it is on time, which takes fewer statements than a whole pass.
    /// Returns `None` if a whole pass is needed.
    async fn fire_on_time(&self, tick: &Tick, idle: Idle) -> Result<Option<Idle>, BoxError> {
        let (schedule, set_at) = (&self.schedule, idle.expression_set_at);
        let timetable = Timetable { schedule, set_at, earlier: Vec::new() };
        match self.shared.starter.begin(tick, &timetable, &idle.progress).await {
            OnTime::Begun { mut checkpoint, mut progress } => {
                if let Some(due) = progress.take_pending(&timetable) {
                    self.fire(tick, &mut checkpoint, &progress, due).await?;
                }
                Ok(Some(Idle { progress, ..idle }))
            }
            OnTime::NotYet => Ok(Some(idle)),
            OnTime::Otherwise => Ok(None),
        }
    }

    /// Runs what is due by the stored checkpoint. Unless that leaves the row idle, it asks for a tick.
    async fn whole_pass(&mut self, tick: &Tick) -> Result<Option<Idle>, BoxError> {
        let (mut checkpoint, stored) = Checkpoint::load::<Progress>(tick).await?;
        let mut reading = Reading::take(&mut self.reader, &self.shared.starter.clock, tick).await?;
        if reading.is_worker_outdated {
            tick.claim.context.tick_within(OUTDATED_WAIT);
            return Ok(None);
        }
        self.check_spelling(tick, reading.was_accepted)?;
        let Reading { now, expression_set_at, poll_rate, was_accepted, .. } = reading;

        let (mut progress, timetable) =
            Progress::resume(stored.clone(), &self.schedule, expression_set_at, &reading.earlier);
        let held_up = now.duration_since(self.held_up_since.take().unwrap_or(now).min(now));
        progress.choose(&timetable, now, poll_rate.saturating_add(held_up));
        if stored.as_ref() != Some(&progress) {
            progress.request = None;
            checkpoint.save(tick, &progress).await?;
        }
        let mut has_fired = false;
        for _ in 0..BATCH {
            let Some(due) = progress.take_pending(&timetable) else { break };
            // The other policies go by how late it is, and `now` may be long past.
            if self.schedule.missed == Missed::All {
                progress.choose(&timetable, now, poll_rate);
            }
            self.fire(tick, &mut checkpoint, &progress, due).await?;
            has_fired = true;
        }

        for place in 0..BATCH {
            // A request may have been withdrawn during the last firing.
            if has_fired && reading.request.is_some() {
                reading = Reading::take(&mut self.reader, &self.shared.starter.clock, tick).await?;
            }
            let Some(time) = reading.request else { break };
            // Each pass runs at least one, or a schedule that is always behind would run none.
            if reading.is_worker_outdated || place > 0 && self.may_be_due(&progress) {
                break;
            }
            self.held_up_since = Some(now);
            progress.request = Some(time);
            self.fire(tick, &mut checkpoint, &progress, Due { time, missed: 0 }).await?;
            has_fired = true;
        }
        if !self.may_be_due(&progress) {
            self.held_up_since = None;
        }
        // A backlog is worked off in passes of bounded length, so that other rows get their turn.
        if progress.has_pending() || reading.request.is_some() {
            tick.claim.context.tick_within(Duration::ZERO);
            return Ok(None);
        }
        if progress.due_at() == Timestamp::MAX && !was_accepted && timetable.was_set_too_late() {
            return Err("the schedule will never fire: its last time had passed when it was set; \
                        give it a later time, or remove the row"
                .into());
        }
        Ok(Some(Idle { progress, expression_set_at }))
    }

    fn check_spelling(&self, tick: &Tick, was_accepted: bool) -> Result<(), BoxError> {
        match self.schedule.check_spelling() {
            Err(error) if was_accepted => {
                self.shared.spelling_warning.call_once(|| {
                    tracing::warn!(
                        kind = tick.kind(),
                        key = tick.key(),
                        %error,
                        "the schedule keeps its times, but a new one with its spelling is refused. \
                         Other rows of the kind may have such a spelling too"
                    );
                });
                Ok(())
            }
            checked => Ok(checked?),
        }
    }

    /// Runs the handler, and records `progress` in its transaction.
    async fn fire(
        &self,
        tick: &Tick,
        checkpoint: &mut Checkpoint,
        progress: &Progress,
        due: Due,
    ) -> Result<(), BoxError> {
        if let Some(reason) = tick.stop_reason() {
            return Err(reason.into());
        }
        let fired = Fired { time: due.time.try_into()?, missed: due.missed };
        let is_requested = progress.request.is_some();
        let run = |step| async move {
            (self.shared.handler)(Firing::new(step, &self.schedule, due, is_requested)?).await
        };
        let (context, item) = (&tick.claim.context, tick.claim.context.begin_item());
        checkpoint.advance(tick, progress, run).await.map_err(StepError::into_cause)?;
        context.note_firing(item, fired);
        Ok(())
    }
}

impl<F, Fut> Worker for Producer<F>
where
    F: Fn(Firing) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<(), BoxError>> + Send,
{
    const SORT: Sort = Sort::Schedule;

    async fn tick(&mut self, tick: Tick) -> Result<(), BoxError> {
        tick.claim.context.time_only_items();
        // Every request comes with a wake.
        let may_have_requests = !tick.claim.context.claim().is_regular_tick();
        self.idle = match self.idle.take().filter(|_| !may_have_requests) {
            Some(idle) if !self.may_be_due(&idle.progress) => Some(idle),
            Some(idle) if self.held_up_since.is_none() => self.fire_on_time(&tick, idle).await?,
            _ => None,
        };
        if self.idle.is_none() {
            self.idle = self.whole_pass(&tick).await?;
        }
        if let Some(idle) = &self.idle {
            tick.claim
                .context
                .tick_within(self.shared.starter.clock.time_until(idle.progress.due_at()));
        }
        Ok(())
    }
}

impl<F> std::fmt::Debug for Producer<F> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Producer").field("schedule", &self.schedule).finish_non_exhaustive()
    }
}
