//! The [`InstanceActor`]: one for each claim, which builds its row's worker and ticks it.
//!
//! ```text
//! Idle ──▶ Queued ──▶ Building ──▶ Ticking ──▶ Idle ──▶ InStopHook ──▶ Idle ──▶ Stopped
//! ```
//!
//! `Queued` is skipped if the kind has no concurrency limit, `Building` if there is a worker, and
//! `Ticking` if no tick is due or the build failed. The stop hook also runs when the worker is
//! replaced, and the instance then goes on.
//!
//! It ticks at fixed times, whether or not the last pass found work. A pass has no way to report that it was
//! idle, because slowing it down would save the database nothing: if a row's `poll_rate` is under a minute, a
//! successful tick sends no statement. Its timings only go to counters in memory, which the pool's summarizer
//! collects.
//!
//! An instance that only waits for its next tick is kept small. Whatever else it may need belongs in its agenda.

mod agenda;
mod alarms;
mod cadence;
mod dispatch;
mod group;
mod job;
mod journal;
mod order;
mod outcome;
mod waiting;

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use actix::prelude::*;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;

use self::agenda::{BuildPurpose, Building, LazyAgenda, State, Ticking, Wake};
use self::alarms::AlarmTime;
use self::cadence::Cadence;
use self::group::Shared;
pub(crate) use self::group::{Instances, Notice, Notices};
use self::job::{IdleWorker, Job, Task};
use self::journal::Journal;
pub(crate) use self::order::Order;
use self::waiting::Waiting;
use crate::model::{Details, RowId, StopReason, earliest};
use crate::replica::Registered;
use crate::store::{Arrival, Claim, MailRange, RunOutcome};
use crate::worker::{HeldClaim, WorkerContext};

/// The time that a stop hook gets even if the pass used up the deadline.
const HOOK_GRACE: Duration = Duration::from_secs(1);

/// Decides when the worker is built, ticked and dropped. Each of those is a job that runs on the
/// app's runtime, one at a time. The worker is moved into the job, and comes back with its result.
///
/// A replica may have hundreds of thousands of these, so a test limits their size.
pub(crate) struct InstanceActor {
    shared: Rc<Shared>,
    kind: Arc<Registered>,
    row: RowId,
    /// The claim, and the config that the worker was built from.
    context: WorkerContext,
    worker: Option<IdleWorker>,
    agenda: LazyAgenda,
    cadence: Cadence,
    alarm: Option<AlarmTime>,
    is_alarm_queued: bool,
    journal: Journal,
    /// Whether every failure of the streak was of a build ahead of a tick, so that a successful
    /// build ends it.
    only_builds_failed: bool,
    /// Whether the claim is a sick replica's trial whose first success is yet to be reported.
    on_trial: bool,
}

impl InstanceActor {
    /// `draw` is a random number from 0 up to 1, which places its first tick in the start window.
    fn new(
        shared: Rc<Shared>,
        kind: Arc<Registered>,
        held: Arc<HeldClaim>,
        claim: Claim,
        details: Details,
        draw: f64,
    ) -> Self {
        let (now, mut past) = (Instant::now(), claim.past);
        let on_trial = held.made_while_sick;
        let only_builds_failed = past.failures > 0 && past.only_builds_failed;
        let passes_failed = past.failures > 0 && !only_builds_failed;
        // A long-running row has no cadence to keep, only the backoff of a failed pass.
        if kind.options.long_running && !passes_failed {
            past.since_run = None;
        }
        let start_window = kind.options.start_window.min(details.poll_rate);
        let spread = start_window.mul_f64(draw);
        // A row that was moved here because it kept failing is tried at once.
        let retry_now = claim.arrival == Arrival::Failing && past.failures > 0;
        let backoff = match retry_now {
            true => Duration::ZERO,
            false => outcome::backoff(&shared.replica, &kind, past.failures),
        };
        let mut cadence = Cadence::new(now, details.poll_rate, spread, past, backoff);
        if retry_now && passes_failed {
            cadence.make_due(now);
        }
        let build_wait = if retry_now { Duration::ZERO } else { spread.max(backoff) };
        let build_wait = build_wait.max(past.retry_in.unwrap_or_default());
        let mut agenda = LazyAgenda::default();
        agenda.build_at = (!passes_failed).then_some(now + build_wait);
        agenda.due_tick_at = kind.factory.builds_schedules().then_some(now + build_wait);
        agenda.wake = claim.woken.map(|mark| Wake { arrived: now, mark });
        agenda.mail_tick_at =
            (claim.has_mail && held.mailbox.announce(MailRange::ALL)).then_some(now);
        Self {
            shared,
            kind,
            row: claim.row,
            context: WorkerContext::new(held, details.config),
            worker: None,
            agenda,
            cadence,
            alarm: None,
            is_alarm_queued: false,
            journal: Journal::default(),
            only_builds_failed,
            on_trial,
        }
    }

    /// Does whatever is due, and sets the alarm. It runs after every order, alarm and job.
    fn step(&mut self, now: Instant, ctx: &mut Context<Self>) {
        let drop_reason = self.reason_to_drop_worker();
        if matches!(self.agenda.state, State::Queued(_)) && drop_reason.is_some() {
            self.agenda.state = State::Idle;
        }
        if matches!(self.agenda.state, State::Idle) {
            match (drop_reason, self.worker.take_if(|_| drop_reason.is_some())) {
                (Some(reason), Some(worker)) => self.start_stop_hook(worker, reason, now),
                _ => self.start_what_is_due(now),
            }
        } else {
            self.check_deadlines(now);
        }
        if let Some(at) = self.next_alarm(now) {
            self.set_alarm(at);
        }
        if matches!(self.agenda.state, State::Stopped) {
            ctx.stop();
        }
        self.agenda.free_if_empty();
    }

    fn reason_to_drop_worker(&self) -> Option<StopReason> {
        self.agenda.stop.or(self.agenda.rebuild)
    }

    fn next_tick(&self) -> Instant {
        self.next_tick_with(self.agenda.wake.as_ref())
    }

    fn next_tick_with(&self, wake: Option<&Wake>) -> Instant {
        let woken = wake.map(|wake| wake.arrived);
        self.cadence.next(earliest([woken, self.agenda.mail_tick_at, self.agenda.due_tick_at]))
    }

    /// Gives a schedule an extra tick at this time, in place of any that it has asked for.
    fn tick_schedule_at(&mut self, at: Instant) {
        if self.kind.factory.builds_schedules() {
            self.agenda.due_tick_at = Some(at);
        }
    }

    fn next_alarm(&self, now: Instant) -> Option<Instant> {
        match &self.agenda.state {
            State::Idle => earliest([Some(self.next_tick()), self.agenda.build_at]),
            State::Building(building) => earliest([building.long_at, self.agenda.deadline]),
            // Most passes are quick. Setting the alarm for the next tick already saves setting
            // it a second time when the pass ends.
            State::Ticking(ticking) => {
                let next = Some(self.cadence.next(None)).filter(|&next| next > now);
                let next = next.filter(|_| now - ticking.began < self.cadence.rate());
                earliest([next, ticking.long_at, self.agenda.deadline])
            }
            State::InStopHook => self.agenda.deadline,
            State::Queued(_) | State::Stopped => None,
        }
    }

    fn start_what_is_due(&mut self, now: Instant) {
        if let Some(reason) = self.agenda.stop {
            self.agenda.state = State::Stopped;
            return self.notify(Notice::Stopped { row: self.row, reason });
        }
        if self.agenda.rebuild.take().is_some() {
            self.context = self.context.for_next_worker(self.agenda.new_config.take());
            self.agenda.deadline = None;
        }
        if self.next_tick() > now && self.agenda.build_at.is_none_or(|at| at > now) {
            return;
        }
        match self.kind.permits.clone() {
            Some(permits) => self.agenda.state = State::Queued(Box::pin(permits.acquire_owned())),
            None => self.start_build_or_tick(None, now),
        }
    }

    fn start_build_or_tick(&mut self, permit: Option<OwnedSemaphorePermit>, now: Instant) {
        let due = self.next_tick();
        match self.worker.take() {
            None => self.start_build(permit, now),
            Some(worker) if due <= now => {
                self.start_tick(Task::Tick { worker, due, permit }, now);
            }
            // A longer `poll_rate` has moved the tick while the instance was queued.
            Some(worker) => {
                (self.worker, self.agenda.state, self.agenda.build_at) =
                    (Some(worker), State::Idle, None);
            }
        }
    }

    /// The cadence does not move on until the tick starts. So if the build is interrupted by a new
    /// config, the tick is still due for the next worker.
    fn start_build(&mut self, permit: Option<OwnedSemaphorePermit>, now: Instant) {
        let purpose = if self.next_tick() <= now {
            self.context.claim().busy.store(true, Relaxed);
            self.context.claim().mailbox.begin_pass();
            BuildPurpose::ForTick(self.agenda.wake.take())
        } else {
            BuildPurpose::AheadOfTick
        };
        self.agenda.build_at = None;
        let long_at = Some(now + self.long_after());
        self.agenda.state = State::Building(Building { began: now, purpose, permit, long_at });
        self.dispatch(Task::Build);
    }

    fn start_tick(&mut self, tick: Task, now: Instant) {
        self.cadence.advance(now);
        self.context.claim().ticks.fetch_add(1, Relaxed);
        self.context.claim().busy.store(true, Relaxed);
        self.agenda.due_tick_at = None;
        let is_for_mail = self.agenda.mail_tick_at.take().is_some();
        self.context
            .claim()
            .is_regular_tick
            .store(self.agenda.wake.is_none() && !is_for_mail, Relaxed);
        self.context.claim().mailbox.begin_pass();
        let long_at = Some(now + self.long_after());
        let is_in_doubt = self.context.claim().failures.load(Relaxed) > 0 || self.on_trial;
        let says_healthy = is_in_doubt.then(|| Box::pin(self.context.await_health()) as _);
        let wake = self.agenda.wake.take();
        self.agenda.state = State::Ticking(Ticking { began: now, wake, long_at, says_healthy });
        self.dispatch(tick);
    }

    fn start_stop_hook(&mut self, worker: IdleWorker, reason: StopReason, now: Instant) {
        self.context.cancel(reason);
        self.context.clear_abort();
        let deadline =
            self.agenda.deadline.unwrap_or(now + self.shared.replica.config.drain_timeout);
        self.agenda.deadline = Some(deadline.max(now + HOOK_GRACE));
        self.agenda.state = State::InStopHook;
        self.dispatch(Task::Stop(worker, reason));
    }

    fn dispatch(&mut self, task: Task) {
        let HeldClaim { kind, key, token, .. } = self.context.claim();
        let span = tracing::info_span!(parent: None, "pass", kind = &**kind, key = &**key, token = token.0);
        self.context.reset_clocks();
        let job = Job { kind: self.kind.clone(), context: self.context.clone(), task };
        self.agenda.job = Some(self.shared.dispatcher.run(job, span));
    }

    fn notify(&self, notice: Notice) {
        self.shared.notices.borrow_mut().push(notice);
    }

    /// Drops the running job if it is past its deadline, and notices if it has run for long.
    fn check_deadlines(&mut self, now: Instant) {
        if self.agenda.deadline.take_if(|deadline| *deadline <= now).is_some() {
            self.context.abort();
            self.warn_of_dropped_job();
        }
        let (long_after, is_building) =
            (self.long_after(), matches!(self.agenda.state, State::Building(_)));
        let (State::Building(Building { began, long_at, .. })
        | State::Ticking(Ticking { began, long_at, .. })) = &mut self.agenda.state
        else {
            return;
        };
        if long_at.take_if(|at| *at <= now).is_none() {
            return;
        }
        let may_be_stuck = is_building || !self.kind.options.long_running;
        let (began, waited) = (*began, self.context.waited());
        if may_be_stuck && !waited.is_zero() && now < began + long_after + waited {
            *long_at = Some((began + long_after + waited).max(now + Duration::from_secs(1)));
        } else if is_building {
            self.report_overlong(RunOutcome::StuckInConstructor, began, now);
        } else {
            self.pass_ran_long(began, now);
        }
    }
}

impl Actor for InstanceActor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.spawn(Waiting);
        self.step(Instant::now(), ctx);
    }
}

impl Drop for InstanceActor {
    fn drop(&mut self) {
        self.clear_alarm();
        if matches!(self.agenda.state, State::Stopped) {
            return;
        }
        self.context.cancel(StopReason::FleetDied);
        self.context.abort();
        self.shared.replica.die("an instance's actor ended unexpectedly");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_instance_stays_small() {
        assert!(size_of::<InstanceActor>() <= 152, "{} bytes", size_of::<InstanceActor>());
    }
}
