//! The [`InstanceActor`]: one for each claim, which builds its row's worker and ticks it.
//!
//! ```text
//! Idle ──▶ Queued ──▶ Building ──▶ Ticking ──▶ Idle ──▶ InStopHook ──▶ Idle ──▶ Stopped
//! ```
//!
//! `Queued` is skipped if the kind has no concurrency limit, `Building` if there is a worker, and
//! `Ticking` if no tick is due or the build failed. The stop hook also runs when the worker is
//! replaced, and the instance then goes on.

mod agenda;
mod alarms;
mod cadence;
mod dispatch;
mod health;
mod job;
mod journal;
mod order;
mod outcome;
mod shared;

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use actix::prelude::*;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::JoinError;
use tokio::time::Instant;
use tracing::{Instrument, Span};

use self::agenda::{BuildPurpose, Building, LazyAgenda, State, Ticking, Wake};
use self::alarms::AlarmTime;
use self::cadence::Cadence;
use self::job::{IdleWorker, Job, JobResult, Task, panic_failure};
use self::journal::Journal;
pub(crate) use self::order::Order;
pub(crate) use self::shared::{Notice, Shared};
use crate::model::{Details, RowId, StopReason};
use crate::replica::Registered;
use crate::replica::alarm::earliest;
use crate::store::{Arrival, Claim, RunOutcome};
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
    journal: Journal,
    /// Whether every failure of the streak was of a build ahead of a tick, so that a successful
    /// build ends it.
    only_builds_failed: bool,
    /// Whether the claim is a sick replica's trial whose first success is yet to be reported.
    on_trial: bool,
}

impl InstanceActor {
    pub(crate) fn new(
        shared: Rc<Shared>,
        kind: Arc<Registered>,
        held: Arc<HeldClaim>,
        claim: Claim,
        details: Details,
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
        let spread = start_window.mul_f64(shared.replica.draw());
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
        agenda.mail_tick_at = (claim.has_mail && held.mailbox.announce(None)).then_some(now);
        Self {
            shared,
            kind,
            row: claim.row,
            context: WorkerContext::new(held, details.config),
            worker: None,
            agenda,
            cadence,
            alarm: None,
            journal: Journal::default(),
            only_builds_failed,
            on_trial,
        }
    }

    /// Does whatever is due, and sets the alarm. It runs after every order, alarm and job.
    fn step(&mut self, ctx: &mut Context<Self>) {
        let now = Instant::now();
        let drop_reason = self.reason_to_drop_worker();
        if let (State::Queued(waiting), Some(_)) = (&self.agenda.state, drop_reason) {
            ctx.cancel_future(*waiting);
            self.agenda.state = State::Idle;
        }
        if matches!(self.agenda.state, State::Idle) {
            match (drop_reason, self.worker.take_if(|_| drop_reason.is_some())) {
                (Some(reason), Some(worker)) => self.start_stop_hook(worker, reason, now, ctx),
                _ => self.start_what_is_due(now, ctx),
            }
        } else {
            self.check_deadlines(now);
        }
        if let Some(at) = self.next_alarm(now) {
            self.set_alarm(at, ctx);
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
            State::Building(building) => {
                let overlong_at = building.began + self.long_after();
                earliest([
                    (!building.reported_overlong).then_some(overlong_at),
                    self.agenda.deadline,
                ])
            }
            // Most passes are quick. Setting the alarm for the next tick already saves setting
            // it a second time when the pass ends.
            State::Ticking(ticking) => {
                let next = Some(self.cadence.next(None)).filter(|&next| next > now);
                let next = next.filter(|_| now - ticking.began < self.cadence.rate());
                earliest([next, ticking.long_at, self.agenda.deadline])
            }
            State::InStopHook(_) => self.agenda.deadline,
            State::Queued(_) | State::Stopped => None,
        }
    }

    fn start_what_is_due(&mut self, now: Instant, ctx: &mut Context<Self>) {
        if let Some(reason) = self.agenda.stop {
            self.agenda.state = State::Stopped;
            self.shared.pool.do_send(Notice::Stopped { row: self.row, reason });
            return ctx.stop();
        }
        if self.agenda.rebuild.take().is_some() {
            self.context = self.context.for_next_worker(self.agenda.new_config.take());
            self.agenda.deadline = None;
        }
        if self.next_tick() > now && self.agenda.build_at.is_none_or(|at| at > now) {
            return;
        }
        let Some(permits) = self.kind.permits.clone() else {
            return self.start_build_or_tick(None, now, ctx);
        };
        let waiting = permits.acquire_owned().into_actor(self).map(|permit, this, ctx| {
            if matches!(this.agenda.state, State::Queued(waiting) if waiting == ctx.handle()) {
                this.start_build_or_tick(permit.ok(), Instant::now(), ctx);
                this.step(ctx);
            }
        });
        self.agenda.state = State::Queued(ctx.spawn(waiting));
    }

    fn start_build_or_tick(
        &mut self,
        permit: Option<OwnedSemaphorePermit>,
        now: Instant,
        ctx: &mut Context<Self>,
    ) {
        let due = self.next_tick();
        match self.worker.take() {
            None => self.start_build(permit, now, ctx),
            Some(worker) if due <= now => {
                self.start_tick(Task::Tick { worker, due, permit }, now, ctx);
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
    fn start_build(
        &mut self,
        permit: Option<OwnedSemaphorePermit>,
        now: Instant,
        ctx: &mut Context<Self>,
    ) {
        let purpose = if self.next_tick() <= now {
            self.context.claim().busy.store(true, Relaxed);
            self.context.claim().mailbox.begin_pass();
            BuildPurpose::ForTick(self.agenda.wake.take())
        } else {
            BuildPurpose::AheadOfTick
        };
        self.agenda.build_at = None;
        self.agenda.state =
            State::Building(Building { began: now, purpose, permit, reported_overlong: false });
        self.await_job(self.dispatch(Task::Build), ctx);
    }

    fn start_tick(&mut self, tick: Task, now: Instant, ctx: &mut Context<Self>) {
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
        self.agenda.state =
            State::Ticking(Ticking { began: now, wake: self.agenda.wake.take(), long_at });
        self.await_pass(self.dispatch(tick), ctx);
    }

    fn dispatch(&self, task: Task) -> impl Future<Output = JobResult> + use<> {
        let Shared { dispatcher, replica, .. } = &*self.shared;
        let job = Job { kind: self.kind.clone(), context: self.context.clone(), task };
        dispatcher.run(job, self.span(), &replica.runtime)
    }

    fn start_stop_hook(
        &mut self,
        worker: IdleWorker,
        reason: StopReason,
        now: Instant,
        ctx: &mut Context<Self>,
    ) {
        let replica = &self.shared.replica;
        self.context.cancel(reason);
        let deadline = self.agenda.deadline.unwrap_or(now + replica.config.drain_timeout);
        self.agenda.deadline = Some(deadline.max(now + HOOK_GRACE));
        let hook = replica.runtime.spawn(job::stop_hook(worker, reason).instrument(self.span()));
        self.agenda.state = State::InStopHook(hook.abort_handle());
        let failure =
            |error: JoinError| error.try_into_panic().ok().map(|panic| panic_failure(&*panic));
        self.await_job(async move { hook.await.map_err(failure) }, ctx);
    }

    fn await_job(&self, job: impl Future<Output = JobResult> + 'static, ctx: &mut Context<Self>) {
        ctx.spawn(job.into_actor(self).map(|result, this, ctx| {
            this.finish_job(result, ctx);
            this.step(ctx);
        }));
    }

    fn span(&self) -> Span {
        let HeldClaim { kind, key, token, .. } = self.context.claim();
        tracing::info_span!(parent: None, "pass", kind = &**kind, key = &**key, token = token.0)
    }

    /// Drops the running job if it is past its deadline, and notices if it has run for long.
    fn check_deadlines(&mut self, now: Instant) {
        if self.agenda.deadline.take_if(|deadline| *deadline <= now).is_some() {
            match &self.agenda.state {
                State::InStopHook(hook) => hook.abort(),
                _ => self.context.abort(),
            }
            self.warn_of_dropped_job();
        }
        let long_after = self.long_after();
        match &mut self.agenda.state {
            State::Building(Building { began, reported_overlong, .. })
                if !*reported_overlong && *began + long_after <= now =>
            {
                *reported_overlong = true;
                let began = *began;
                self.report_overlong(RunOutcome::StuckInConstructor, began, now);
            }
            State::Ticking(ticking) if ticking.long_at.is_some_and(|at| at <= now) => {
                ticking.long_at = None;
                let began = ticking.began;
                self.pass_ran_long(began, now);
            }
            _ => {}
        }
    }
}

impl Actor for InstanceActor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.listen_for_alarms(ctx);
        self.step(ctx);
    }
}

impl Drop for InstanceActor {
    fn drop(&mut self) {
        self.clear_alarm();
        match &self.agenda.state {
            State::Stopped => return,
            State::InStopHook(hook) => hook.abort(),
            _ => {}
        }
        self.context.cancel(StopReason::FleetDied);
        self.context.abort();
        self.shared.replica.die("an instance's actor ended unexpectedly");
    }
}

#[cfg(test)]
mod tests {
    use actix::dev::ContextFut;

    use super::*;

    /// tokio adds 104 bytes to a task's future, and rounds the sum up to a multiple of 128.
    #[test]
    fn an_instances_task_takes_640_bytes() {
        let future = size_of::<ContextFut<InstanceActor, Context<InstanceActor>>>();
        assert!(future <= 640 - 104, "{future} bytes");
    }
}
