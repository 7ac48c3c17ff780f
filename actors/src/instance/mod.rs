//! The [`InstanceActor`]: one for each claim, which ticks its row, idle or not.

mod cadence;
mod dispatch;
mod job;
mod outcome;

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use actix::prelude::*;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::{AbortHandle, JoinError};
use tokio::time::Instant;
use tracing::{Instrument, Span};

use self::cadence::Cadence;
pub(crate) use self::dispatch::Dispatcher;
use self::job::{Ended, Job, Parked, panicked};
use crate::alarm::{Alarm, Alarmed, earliest};
use crate::pass::{Hold, Pass, StopReason};
use crate::pool::{InstanceStopped, PoolActor};
use crate::replica::{Registered, Replica};
use crate::row::{Row, RowId};
use crate::store::{Claim, Mark};

/// The time that a stop hook gets even if the pass used up the deadline.
const HOOK_GRACE: Duration = Duration::from_secs(1);

/// What the pool tells an instance.
pub(crate) enum Order {
    /// The row as it is now.
    Update(Row),
    /// One extra tick, which answers the wakes up to this mark.
    Wake(Mark),
    /// Stop; drop the pass if it still runs at the deadline.
    Stop(StopReason, Option<Instant>),
}

impl Message for Order {
    type Result = ();
}

/// Decides when the worker is built, ticked and dropped. The work itself runs as one job at a
/// time on the app's runtime, and the worker travels with it.
pub(crate) struct InstanceActor {
    replica: Rc<Replica>,
    kind: Arc<Registered>,
    pool: Addr<PoolActor>,
    row: RowId,
    hold: Arc<Hold>,
    /// The row's config now. The worker's own is in `pass`.
    config: Arc<str>,
    pass: Pass,
    worker: Option<Parked>,
    state: State,
    cadence: Cadence,
    alarm: Alarm,
    /// When to build the worker ahead of a far-off tick, so that a bad config shows soon.
    build_at: Option<Instant>,
    /// Whether the failure streak is only of such builds, so that a successful one ends it.
    only_builds_failed: bool,
    wake: Option<(Instant, Mark)>,
    /// Why the worker must be replaced before the next tick.
    rebuild: Option<StopReason>,
    stop: Option<StopReason>,
    /// When the running job is cut off.
    deadline: Option<Instant>,
}

enum State {
    Idle,
    /// Waiting for its turn under the kind's concurrency limit.
    Queued(SpawnHandle),
    /// Building the worker ahead of its tick. It has when that began, until it is reported as overlong.
    Building(Option<Instant>),
    Ticking(Ticking),
    /// The stop hook runs.
    Retiring(AbortHandle),
    Stopped,
}

struct Ticking {
    began: Instant,
    /// The wake that this pass answers.
    wake: Option<(Instant, Mark)>,
    /// When it has run long enough to be reported, or if long-running, to count as healthy.
    long_at: Option<Instant>,
    /// Whether it has been reported as overlong.
    reported: bool,
}

impl InstanceActor {
    pub(crate) fn new(
        replica: Rc<Replica>,
        kind: Arc<Registered>,
        pool: Addr<PoolActor>,
        row: &Row,
        claim: Claim,
        hold: Arc<Hold>,
    ) -> Self {
        let (now, mut past) = (Instant::now(), claim.past);
        if kind.options.long_running && past.failures == 0 {
            past.since_run = None;
        }
        let spread = kind.options.start_window.min(row.poll_rate).mul_f64(replica.draw());
        let backoff = outcome::backoff(&replica, &kind, past.failures);
        Self {
            row: row.id,
            config: row.config.clone(),
            pass: Pass::new(hold.clone(), row.config.clone()),
            worker: None,
            state: State::Idle,
            cadence: Cadence::new(now, row.poll_rate, spread, past, backoff),
            alarm: Alarm::default(),
            build_at: (past.failures == 0).then_some(now + spread),
            only_builds_failed: false,
            wake: claim.woken.map(|mark| (now, mark)),
            rebuild: None,
            stop: None,
            deadline: None,
            replica,
            kind,
            pool,
            hold,
        }
    }

    /// The one path: every order, alarm and finished job ends here.
    fn step(&mut self, ctx: &mut Context<Self>) {
        let now = Instant::now();
        let leaving = self.stop.or(self.rebuild);
        if let (State::Queued(turn), Some(_)) = (&self.state, leaving) {
            ctx.cancel_future(*turn);
            self.state = State::Idle;
        }
        if matches!(self.state, State::Idle) {
            match (leaving, self.worker.take_if(|_| leaving.is_some())) {
                (Some(reason), Some(worker)) => self.retire(worker, reason, now, ctx),
                _ => self.start_what_is_due(now, ctx),
            }
        } else {
            self.watch(now);
        }
        if let Some(at) = self.next_alarm(now) {
            self.alarm.set(at, ctx);
        }
    }

    fn next_tick(&self) -> Instant {
        self.cadence.next(self.wake.as_ref().map(|(at, _)| *at))
    }

    fn next_alarm(&self, now: Instant) -> Option<Instant> {
        match &self.state {
            State::Idle => earliest([Some(self.next_tick()), self.build_at]),
            // Arming for the next tick now saves arming twice when the pass is quick.
            State::Ticking(ticking) => {
                let next = Some(self.cadence.next(None)).filter(|&next| next > now);
                let next = next.filter(|_| now - ticking.began < self.cadence.rate());
                earliest([next, ticking.long_at, self.deadline])
            }
            State::Building(began) => {
                earliest([began.map(|at| at + self.long_after()), self.deadline])
            }
            State::Retiring(_) => self.deadline,
            State::Queued(_) | State::Stopped => None,
        }
    }

    fn start_what_is_due(&mut self, now: Instant, ctx: &mut Context<Self>) {
        if let Some(reason) = self.stop {
            self.state = State::Stopped;
            self.pool.do_send(InstanceStopped { row: self.row, reason });
            return ctx.stop();
        }
        if self.rebuild.take().is_some() {
            self.pass = Pass::new(self.hold.clone(), self.config.clone());
            self.deadline = None;
        }
        if self.next_tick() > now && self.build_at.is_none_or(|at| at > now) {
            return;
        }
        let Some(permits) = self.kind.permits.clone() else { return self.begin(None, now, ctx) };
        let turn = permits.acquire_owned().into_actor(self).map(|permit, this, ctx| {
            if matches!(this.state, State::Queued(turn) if turn == ctx.handle()) {
                this.begin(permit.ok(), Instant::now(), ctx);
                this.step(ctx);
            }
        });
        self.state = State::Queued(ctx.spawn(turn));
    }

    /// Starts a pass if one is due, and otherwise only builds the worker.
    fn begin(
        &mut self,
        permit: Option<OwnedSemaphorePermit>,
        now: Instant,
        ctx: &mut Context<Self>,
    ) {
        let due = Some(self.next_tick()).filter(|&due| due <= now);
        self.build_at = None;
        self.state = State::Building(Some(now));
        if due.is_some() {
            self.cadence.advance(now);
            self.hold.ticks.fetch_add(1, Relaxed);
            self.hold.busy.store(true, Relaxed);
            let long_at = Some(now + self.long_after());
            let wake = self.wake.take();
            self.state = State::Ticking(Ticking { began: now, wake, long_at, reported: false });
        }
        if self.worker.is_none() {
            self.pass.begin_build();
        }
        let (kind, parked, pass) = (self.kind.clone(), self.worker.take(), self.pass.clone());
        let job = Job { kind, parked, pass, due, permit };
        self.follow(self.replica.dispatcher.run(job, self.span(), &self.replica.runtime), ctx);
    }

    fn retire(
        &mut self,
        worker: Parked,
        reason: StopReason,
        now: Instant,
        ctx: &mut Context<Self>,
    ) {
        self.pass.cancel(reason);
        let deadline = self.deadline.unwrap_or(now + self.replica.config.drain_timeout);
        self.deadline = Some(deadline.max(now + HOOK_GRACE));
        let hook = self.replica.runtime.spawn(job::retire(worker, reason).instrument(self.span()));
        self.state = State::Retiring(hook.abort_handle());
        let failure = |error: JoinError| error.try_into_panic().ok().map(|panic| panicked(&*panic));
        self.follow(async move { hook.await.map_err(failure) }, ctx);
    }

    fn follow(&self, job: impl Future<Output = Ended> + 'static, ctx: &mut Context<Self>) {
        ctx.spawn(job.into_actor(self).map(|ended, this, ctx| {
            this.finish(ended);
            this.step(ctx);
        }));
    }

    fn span(&self) -> Span {
        let Hold { kind, key, token, .. } = &*self.hold;
        tracing::info_span!(parent: None, "pass", kind = &**kind, key = &**key, token = token.0)
    }

    /// Looks at the running job's deadlines.
    fn watch(&mut self, now: Instant) {
        if self.deadline.take_if(|deadline| *deadline <= now).is_some() {
            match &self.state {
                State::Retiring(hook) => hook.abort(),
                _ => self.pass.halt(),
            }
            self.warn_of_cut_off();
        }
        if let State::Ticking(ticking) = &mut self.state
            && ticking.long_at.take_if(|at| *at <= now).is_some()
        {
            self.ran_long(now);
        }
        if let State::Building(Some(began)) = self.state
            && began + self.long_after() <= now
        {
            self.state = State::Building(None);
            self.warn_of_overlong(now - began);
        }
    }

    fn update(&mut self, row: Row, now: Instant) {
        if row.poll_rate != self.cadence.rate() {
            self.cadence.set_rate(now, row.poll_rate);
        }
        if row.config == self.config {
            return;
        }
        self.config = row.config;
        self.rebuild = Some(StopReason::ConfigChanged);
        self.build_at = Some(self.cadence.retry_at().unwrap_or(now));
        // The new config may be the correction, so it need not wait out the backoff.
        if self.hold.failures.load(Relaxed) > 0 && !self.only_builds_failed {
            self.cadence.hurry(now);
        }
        // A build may hang on the old config. If it was for a tick, that tick is still owed.
        let (long_running, was_building) = (self.kind.options.long_running, self.pass.end_build());
        if long_running || (was_building && matches!(self.state, State::Ticking(_))) {
            self.cadence.hurry(now);
        }
        if long_running || was_building {
            self.interrupt(
                StopReason::ConfigChanged,
                Some(now + self.replica.config.drain_timeout),
            );
        }
    }

    fn interrupt(&mut self, reason: StopReason, deadline: Option<Instant>) {
        self.pass.cancel(reason);
        self.deadline = earliest([self.deadline, deadline]);
    }

    fn order_stop(&mut self, reason: StopReason, deadline: Option<Instant>) {
        // The hook must learn that the row may run elsewhere, whatever it was first stopped for.
        let lost = matches!(reason, StopReason::LeaseLost | StopReason::ClaimLost);
        self.stop = self.stop.filter(|_| !lost).or(Some(reason));
        self.interrupt(reason, deadline);
    }
}

impl Actor for InstanceActor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.step(ctx);
    }
}

impl Alarmed for InstanceActor {
    fn alarm(&mut self) -> &mut Alarm {
        &mut self.alarm
    }

    fn ring(&mut self, ctx: &mut Context<Self>) {
        self.step(ctx);
    }
}

impl Handler<Order> for InstanceActor {
    type Result = ();

    fn handle(&mut self, order: Order, ctx: &mut Context<Self>) {
        let now = Instant::now();
        match order {
            Order::Update(row) => self.update(row, now),
            Order::Wake(mark) => {
                self.wake = Some((self.wake.take().map_or(now, |(at, _)| at), mark))
            }
            Order::Stop(reason, deadline) => self.order_stop(reason, deadline),
        }
        self.step(ctx);
    }
}

impl Drop for InstanceActor {
    fn drop(&mut self) {
        match &self.state {
            State::Stopped => return,
            State::Retiring(hook) => hook.abort(),
            _ => {}
        }
        self.pass.cancel(StopReason::FleetDied);
        self.pass.halt();
        self.replica.die("an instance's actor ended unexpectedly");
    }
}
