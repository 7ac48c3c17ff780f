//! The [`PoolActor`]: diffs the listing against what runs, claims what is missing, and backs off
//! when a claim is declined.

mod backoff;
mod balance;
mod calls;
mod diff;
mod outbox;
mod pause;
mod reports;
mod settle;
mod shares;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use actix::prelude::*;
use tokio::sync::oneshot;
use tokio::time::Instant;

use self::backoff::Backoff;
use self::calls::Line;
use self::outbox::Outbox;
pub(crate) use self::pause::{Await, CountClaims, MayHaveClaims, Missed, Pause, Until};
use self::reports::Reporter;
use self::settle::Settle;
use self::shares::{Demand, Part};
use crate::alarm::{Alarm, Alarmed};
use crate::instance::{InstanceActor, Order};
use crate::pass::{Hold, StopReason};
use crate::replica::{Registered, Replica};
use crate::row::{Row, RowId, Token};
use crate::store::{Listing, Mark, Member, Record};
use crate::{BackoffStatus, Event, InstanceStatus, Lease, Status};

pub(crate) struct PoolActor {
    replica: Rc<Replica>,
    lease: Option<Arc<Lease>>,
    /// Why it claims nothing, if so.
    paused: Option<StopReason>,
    rows: BTreeMap<RowId, Row>,
    held: BTreeMap<RowId, Held>,
    kinds: BTreeMap<Arc<str>, Tally>,
    backoff: Backoff,
    outbox: Outbox,
    line: Line,
    reporter: Reporter,
    /// The highest token of all the claims that it has started or refused.
    highest_token: Option<Token>,
    /// Claims whose reports were stored while a call was under way, whose answer may be older.
    reported_meanwhile: BTreeSet<Token>,
    /// Wakes that came while a claim was under way, and that its answer may be too old to know of.
    early_wakes: BTreeMap<RowId, Mark>,
    /// Rows whose claim the listing did not allow. Until it changes, the next would go the same way.
    refused: BTreeSet<RowId>,
    members: Vec<Member>,
    settle: Settle,
    alarm: Alarm,
    waiters: Vec<(Until, oneshot::Sender<()>)>,
    claims_won: u64,
    claims_declined: u64,
}

/// A claim with its instance.
struct Held {
    hold: Arc<Hold>,
    instance: Addr<InstanceActor>,
    stopping: bool,
}

/// The pool's counts for one kind.
struct Tally {
    kind: Arc<Registered>,
    demand: Demand,
    /// Rows that should run somewhere.
    wanted: u64,
    instances: u64,
    /// Slots held by instances that are not stopping.
    slots: u64,
    parts: Vec<Part>,
    share: u64,
}

impl Tally {
    fn room(&self) -> u64 {
        self.share.saturating_sub(self.slots)
    }
}

impl PoolActor {
    pub(crate) fn new(replica: Rc<Replica>) -> Self {
        let tally = |kind: &Arc<Registered>| Tally {
            kind: kind.clone(),
            demand: Demand::default(),
            wanted: 0,
            instances: 0,
            slots: 0,
            parts: Vec::new(),
            share: 0,
        };
        Self {
            kinds: replica.kinds.iter().map(|(name, kind)| (name.clone(), tally(kind))).collect(),
            replica,
            lease: None,
            paused: Some(StopReason::Standby),
            rows: BTreeMap::new(),
            held: BTreeMap::new(),
            backoff: Backoff::default(),
            outbox: Outbox::default(),
            line: Line::default(),
            reporter: Reporter::default(),
            highest_token: None,
            reported_meanwhile: BTreeSet::new(),
            early_wakes: BTreeMap::new(),
            refused: BTreeSet::new(),
            members: Vec::new(),
            settle: Settle::default(),
            alarm: Alarm::default(),
            waiters: Vec::new(),
            claims_won: 0,
            claims_declined: 0,
        }
    }

    /// Every handler ends here: it makes the next call, and sets the one timer.
    fn step(&mut self, ctx: &mut Context<Self>) {
        // Not only after a listing: the news of a claim can come before the claim's own answer.
        self.replica.wants_members.set(self.has_surplus());
        self.call_next(ctx);
        self.report_next(ctx);
        if let Some(at) = self.next_call_at() {
            self.alarm.set(at, ctx);
        }
        if self.held.is_empty() {
            let released = !self.may_have_claims();
            let done = |(until, _): &mut (Until, _)| *until == Until::Stopped || released;
            for (_, waiter) in self.waiters.extract_if(.., done) {
                let _ = waiter.send(());
            }
        }
    }

    fn may_have_claims(&self) -> bool {
        !(self.held.is_empty() && self.outbox.unreleased() == 0 && self.line.is_settled())
    }

    fn publish_gauges(&self) {
        for tally in self.kinds.values() {
            tally.kind.metrics.instances.set(tally.instances as f64);
            tally.kind.metrics.backing_off.set(tally.wanted.saturating_sub(tally.instances) as f64);
        }
    }

    fn set_lease(&mut self, lease: Option<Arc<Lease>>) {
        if lease.as_ref().map(|lease| lease.id) != self.lease.as_ref().map(|lease| lease.id) {
            self.line.change_lease();
            self.lease = lease;
        }
    }

    /// Tells an instance to stop. Its claim is released when it has.
    fn stop(&mut self, row: RowId, reason: StopReason, deadline: Option<Instant>) {
        let Some(held) = self.held.get_mut(&row) else { return };
        held.instance.do_send(Order::Stop(reason, deadline));
        if !std::mem::replace(&mut held.stopping, true)
            && let Some(tally) = self.kinds.get_mut(&held.hold.kind)
        {
            tally.slots -= u64::from(held.hold.slot.is_some());
        }
    }

    fn usual_deadline(&self) -> Option<Instant> {
        Some(Instant::now() + self.replica.config.drain_timeout)
    }
}

impl Actor for PoolActor {
    type Context = Context<Self>;
}

impl Drop for PoolActor {
    fn drop(&mut self) {
        self.replica.die("its pool's actor ended unexpectedly");
    }
}

impl Alarmed for PoolActor {
    fn alarm(&mut self) -> &mut Alarm {
        &mut self.alarm
    }

    fn ring(&mut self, ctx: &mut Context<Self>) {
        ctx.notify(RetryClaim);
    }
}

/// The next attempt of the rows that are due. One message serves them all.
struct RetryClaim;

impl Message for RetryClaim {
    type Result = ();
}

impl Handler<RetryClaim> for PoolActor {
    type Result = ();

    fn handle(&mut self, _: RetryClaim, ctx: &mut Context<Self>) {
        self.backoff.advance(Instant::now());
        self.step(ctx);
    }
}

/// A reconcile's result. The first under a lease, or after a [`Pause`], is complete.
pub(crate) struct Listed(pub(crate) Arc<Lease>, pub(crate) Listing);

impl Message for Listed {
    type Result = ();
}

impl Handler<Listed> for PoolActor {
    type Result = ();

    fn handle(&mut self, Listed(lease, listing): Listed, ctx: &mut Context<Self>) {
        self.set_lease(Some(lease));
        self.paused = None;
        self.take_in(listing);
        self.publish_gauges();
        self.step(ctx);
    }
}

/// An instance has something to store.
pub(crate) struct InstanceReport {
    pub(crate) token: Token,
    pub(crate) record: Option<Record>,
    pub(crate) woken: Option<Mark>,
}

impl Message for InstanceReport {
    type Result = ();
}

impl Handler<InstanceReport> for PoolActor {
    type Result = ();

    fn handle(&mut self, report: InstanceReport, ctx: &mut Context<Self>) {
        self.outbox.report(report.token, report.record, report.woken);
        self.step(ctx);
    }
}

/// An instance's worker is dropped, so its claim can go.
pub(crate) struct InstanceStopped {
    pub(crate) row: RowId,
    pub(crate) reason: StopReason,
}

impl Message for InstanceStopped {
    type Result = ();
}

impl Handler<InstanceStopped> for PoolActor {
    type Result = ();

    fn handle(
        &mut self,
        InstanceStopped { row, reason }: InstanceStopped,
        ctx: &mut Context<Self>,
    ) {
        let Some(Held { hold, stopping, .. }) = self.held.remove(&row) else { return };
        if let Some(tally) = self.kinds.get_mut(&hold.kind) {
            tally.instances -= 1;
            tally.slots -= u64::from(!stopping && hold.slot.is_some());
        }
        let (kind, key, token) = (&*hold.kind, &*hold.key, hold.token.0);
        tracing::debug!(kind, key, token, %reason, "stopped");
        self.replica.emit(|| Event::Stopped { kind: kind.into(), key: key.into(), token, reason });
        hold.given_up.store(true, Relaxed);
        self.outbox.release(row, hold.token, reason);
        self.step(ctx);
    }
}

/// Asks the pool to fill in its part of a status.
pub(crate) struct Describe(pub(crate) Status);

impl Message for Describe {
    type Result = Status;
}

impl Handler<Describe> for PoolActor {
    type Result = MessageResult<Describe>;

    fn handle(&mut self, Describe(status): Describe, _: &mut Context<Self>) -> Self::Result {
        let now = Instant::now();
        let instances = self.held.values().map(|Held { hold, stopping, .. }| InstanceStatus {
            kind: hold.kind.to_string(),
            key: hold.key.to_string(),
            slot: hold.slot,
            token: hold.token.0,
            ticks: hold.ticks.load(Relaxed),
            failures: hold.failures.load(Relaxed),
            busy: hold.busy.load(Relaxed),
            stopping: *stopping,
        });
        let declined = self.backoff.iter().filter(|(_, waiting)| waiting.streak > 0);
        let backing_off = declined.filter_map(|(id, waiting)| {
            self.rows.get(&id).map(|row| BackoffStatus {
                kind: row.kind.to_string(),
                key: row.key.to_string(),
                streak: waiting.streak,
                retry_in: waiting.at.unwrap_or(now).saturating_duration_since(now),
            })
        });
        MessageResult(Status {
            rows_listed: self.rows.len(),
            instances: instances.collect(),
            backing_off: backing_off.collect(),
            claims_won: self.claims_won,
            claims_declined: self.claims_declined,
            ..status
        })
    }
}
