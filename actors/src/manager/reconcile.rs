//! The reconcile. The timer, a notification and the app's request all enter this one path.
//!
//! It is also how a replica finds out that the database went back in time: the next listing says
//! that it missed something. The lease is then renewed, and the pool reads its claims again.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use super::Manager;
use super::pacer::Pacer;
use crate::messages::Reconcile;
use crate::model::{RowId, StopReason, earliest};
use crate::pool::{BeginAudit, Listed, MayHaveClaims, Missed, WantListed};
use crate::replica::alarm::{Alarm, Alarmed};
use crate::replica::outage::Lane;
use crate::store::{Listing, Mark, Notification, Request, Standing, Store};
use crate::{Error, Lease, ReplicaState};

/// How often the pool checks its rows and claims, in case a change slipped past the feed.
const AUDIT_INTERVAL: Duration = Duration::from_secs(300);

/// How often a listing brings the count of freed claims, from which the pool declines its retries.
const COUNT_INTERVAL: Duration = Duration::from_secs(4);

type Waiter = oneshot::Sender<Result<(), Error>>;

#[derive(Default)]
pub(super) struct Reconciler {
    pacer: Pacer,
    /// Those who asked since the last reconcile began.
    waiters: Vec<Waiter>,
    running: bool,
    since: Option<Mark>,
    /// `None` after a failure, which is followed by an audit.
    audit_at: Option<Instant>,
    count_at: Option<Instant>,
    /// Rows that the pool has asked to have listed again.
    list_again: Vec<RowId>,
    failures: u32,
    /// When the present lease was taken.
    joined_at: Option<Instant>,
    /// A new lease makes no reconcile before this, as the last one found the wrong schema.
    schema_retry_at: Option<Instant>,
    /// The renewal that makes up for those that the database may have lost.
    extra_renewal: Option<SpawnHandle>,
    /// When a standby next tries the manager row.
    next_attempt: Option<Instant>,
    /// Since when a standby has had no claims.
    claimless_since: Option<Instant>,
    /// Whether the pool has asked for the members with every listing.
    wants_members: bool,
    pub(super) completed: u64,
}

impl Reconciler {
    fn is_audit_due(&self, now: Instant) -> bool {
        self.audit_at.is_none_or(|at| at <= now)
    }

    /// Forgets what was listed under an earlier lease.
    pub(super) fn start_over(&mut self, now: Instant) {
        self.since = None;
        self.joined_at = Some(now);
        self.pacer.wait_until(self.schema_retry_at.take().map_or(now, |at| at.max(now)));
    }
}

/// What one reconcile sets out to do.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Steps {
    /// List, and claim the manager row if that claim turns out to be gone.
    ListFirst,
    /// Claim the manager row, and list everything if that succeeds.
    ClaimFirst,
    /// List and nothing else, for a replica that claims no rows but may still have some.
    ListOnly,
}

/// There is no listing if the first step is to claim, and that claim is declined.
async fn reconcile(
    store: Rc<dyn Store>,
    request: Request,
    steps: Steps,
) -> Result<(Standing, Option<Listing>), Error> {
    let mut first_listing = None;
    if steps != Steps::ClaimFirst {
        let listing = store.reconcile(&request).await?;
        if steps == Steps::ListOnly || listing.standing != Standing::Unclaimed {
            return Ok((listing.standing, Some(listing)));
        }
        first_listing = Some(listing);
    }
    // A deleted manager row or a changed target stops nothing if a new claim is to be had.
    match store.claim_manager(request.lease).await? {
        Standing::Managing => {
            let listing = store.reconcile(&request).await?;
            Ok((listing.standing, Some(listing)))
        }
        standing => Ok((standing, first_listing)),
    }
}

impl Manager {
    /// Begins a reconcile if one is wanted and may begin, and otherwise sets the alarm for it.
    pub(super) fn step(&mut self, ctx: &mut Context<Self>) {
        self.step_crash_watch(ctx);
        let (now, reconciler) = (Instant::now(), &mut self.reconciler);
        if reconciler.running {
            return;
        }
        let Some(lease) = self.lease.clone() else {
            let error = Error::Unavailable("the replica has no lease at the moment".into());
            return reconciler
                .waiters
                .drain(..)
                .for_each(|waiter| drop(waiter.send(Err(error.clone()))));
        };
        let asked = !reconciler.waiters.is_empty();
        let Some(due) = asked.then_some(now).or(reconciler.pacer.due()) else { return };
        // A `Reconcile` would have a standby try the manager row before its time.
        let waits = self.state == ReplicaState::Standby
            && reconciler.next_attempt.is_some_and(|at| now < at);
        match reconciler.pacer.not_before().map_or(due, |not_before| due.max(not_before)) {
            at if at > now => self.alarm.set(at, ctx),
            _ if asked => self.begin(self.steps(), lease, now, ctx),
            _ if waits => self.begin(Steps::ListOnly, lease, now, ctx),
            _ => ctx.notify(Reconcile),
        }
    }

    fn steps(&self) -> Steps {
        match self.state {
            ReplicaState::Draining => Steps::ListOnly,
            ReplicaState::Joining | ReplicaState::Standby => Steps::ClaimFirst,
            _ => Steps::ListFirst,
        }
    }

    fn begin(&mut self, steps: Steps, lease: Arc<Lease>, now: Instant, ctx: &mut Context<Self>) {
        let reconciler = &mut self.reconciler;
        reconciler.running = true;
        reconciler.pacer.begin(now);
        reconciler.next_attempt.take_if(|_| steps != Steps::ListOnly);
        let waiters = std::mem::take(&mut reconciler.waiters);
        let count_freed = reconciler.count_at.is_none_or(|at| at <= now);
        if count_freed {
            reconciler.count_at = Some(now + COUNT_INTERVAL);
        }
        let request = Request {
            lease: lease.id,
            since: reconciler.since.clone().filter(|_| steps != Steps::ClaimFirst),
            again: std::mem::take(&mut reconciler.list_again),
            count_freed,
            members: reconciler.wants_members
                || steps != Steps::ListOnly && reconciler.is_audit_due(now),
            sessions: self.replica.config.crash_grace.is_some(),
            history_retention: self.replica.config.history_retention,
        };
        let answer = reconcile(self.replica.store.clone(), request, steps);
        ctx.spawn(answer.into_actor(self).map(move |answer, this, ctx| {
            this.reconciler.running = false;
            let outcome = this.finish(answer, steps, lease, now, ctx);
            waiters.into_iter().for_each(|waiter| drop(waiter.send(outcome.clone())));
            this.step(ctx);
        }));
    }

    fn finish(
        &mut self,
        answer: Result<(Standing, Option<Listing>), Error>,
        steps: Steps,
        lease: Arc<Lease>,
        began: Instant,
        ctx: &mut Context<Self>,
    ) -> Result<(), Error> {
        let (replica, now) = (self.replica.clone(), Instant::now());
        if let (Err(error), Some(_)) = (&answer, &self.ready) {
            replica.end(Err(error.clone()));
            return Err(error.clone());
        }
        let answer = replica.observe(Lane::Reconcile, answer);
        let (standing, mut listing) =
            answer.inspect_err(|error| self.fail(error, &lease, now, ctx))?;
        self.announce_ready();
        self.reconciler.failures = 0;
        if !self.holds(&lease) {
            return Ok(());
        }
        self.reconciler.completed += 1;
        if let Some(session_states) = listing.as_mut().and_then(|listing| listing.sessions.take()) {
            self.take_session_states(session_states);
        }
        replica.metrics.reconcile_duration.record(now - began);
        self.reconciler.pacer.carry_on(replica.jitter(replica.config.reconcile_interval));
        if let Some(listing) = &listing {
            self.reconciler.since = Some(listing.mark.clone());
            self.reconciler.pacer.deliver_mail_at(listing.due_in.map(|wait| now + wait));
        }
        let missed = listing.as_ref().is_some_and(|listing| listing.missed);
        if missed && standing != Standing::Expired {
            self.make_up_for_lost_renewals(lease.clone(), now, ctx);
            self.replica.limits.notify(crate::store::LimitNews::Changed);
        }
        match (standing, listing) {
            (Standing::Expired, _) => {
                lease.lapse();
                self.lose_lease(ctx);
            }
            _ if self.draining.is_some() => {}
            (Standing::Draining, _) => self.drain(StopReason::Drain),
            _ if steps == Steps::ListOnly => self.go_on_listing(missed, began, ctx),
            (Standing::Managing, Some(listing)) => {
                self.enter(ReplicaState::Active);
                self.pool.do_send(Listed(lease, listing));
                self.audit_if_due(missed, began);
            }
            _ => self.stand_by(now),
        }
        if missed && self.state != ReplicaState::Active {
            self.pool.do_send(Missed);
        }
        Ok(())
    }

    /// A listing that missed something has brought every row, and the claims are read after it, so
    /// it serves as an audit.
    fn audit_if_due(&mut self, missed: bool, began: Instant) {
        if missed || self.reconciler.is_audit_due(began) {
            self.reconciler.audit_at = Some(began + self.replica.jitter(AUDIT_INTERVAL));
            if !missed {
                self.pool.do_send(BeginAudit);
            }
        }
    }

    fn holds(&self, lease: &Lease) -> bool {
        self.lease.as_ref().is_some_and(|own| own.id == lease.id)
    }

    fn fail(&mut self, error: &Error, lease: &Lease, now: Instant, ctx: &mut Context<Self>) {
        let (reconciler, replica) = (&mut self.reconciler, &self.replica);
        reconciler.failures = reconciler.failures.saturating_add(1);
        reconciler.audit_at = None;
        let retry_at = now + replica.backoff(&replica.config.database_retry, reconciler.failures);
        reconciler.pacer.wait_until(retry_at);
        // The schema was dropped or replaced by an older one, and the lease went with it.
        if matches!(error, Error::Schema(_)) {
            reconciler.schema_retry_at = Some(retry_at);
            lease.lapse();
            if self.holds(lease) {
                self.lose_lease(ctx);
            }
        }
    }

    /// A database that went back in time may have lost renewals, and would then let the lease
    /// expire while this replica still trusts it.
    fn make_up_for_lost_renewals(
        &mut self,
        lease: Arc<Lease>,
        now: Instant,
        ctx: &mut Context<Self>,
    ) {
        // The record of its session may be lost too, which a renewal on that session puts back.
        if self.replica.config.crash_grace.is_some() {
            return lease.renew_soon();
        }
        // A lease's first listing always says that it missed something, but a lease this young
        // has had no renewal to lose.
        let young = self.replica.config.instance_ttl / 10;
        if self.reconciler.joined_at.is_some_and(|at| now < at + young) {
            return;
        }
        let (replica, keeper) = (self.replica.clone(), self.keeper.clone());
        // If the lease has expired, the next reconcile says so.
        let renewal = async move {
            let mut failures = 0_u32;
            while lease.is_live() && keeper.renew_once(lease.clone()).await.is_err() {
                failures = failures.saturating_add(1);
                sleep(replica.backoff(&replica.config.database_retry, failures)).await;
            }
        };
        let renewal = ctx.spawn(renewal.into_actor(self));
        if let Some(earlier) = self.reconciler.extra_renewal.replace(renewal) {
            ctx.cancel_future(earlier);
        }
    }

    fn stand_by(&mut self, now: Instant) {
        if self.state != ReplicaState::Standby {
            self.reconciler.claimless_since = None;
        }
        self.enter(ReplicaState::Standby);
        self.pause(StopReason::Standby, now + self.replica.config.drain_timeout);
        let wait = self.replica.backoff(&self.replica.runner.policy(), 1);
        self.reconciler.next_attempt = Some(now + wait);
        self.pace_standby(now);
    }

    /// A replica that has gone on standby goes on listing until it has had no claims for a TTL.
    /// After that, any copy of the database that has its claims also has its lease as expired.
    fn go_on_listing(&mut self, missed: bool, began: Instant, ctx: &mut Context<Self>) {
        let (reconciler, config) = (&mut self.reconciler, &self.replica.config);
        let next = began + self.replica.jitter(config.reconcile_interval);
        if missed {
            // Its claim on the manager row may have revived, which an attempt uses or frees.
            reconciler.next_attempt = earliest([reconciler.next_attempt, Some(next)]);
            reconciler.claimless_since = None;
        } else if reconciler.claimless_since.is_some_and(|at| at + config.instance_ttl < began) {
            reconciler.since = None;
        }
        self.pace_standby(next);
        ctx.spawn(self.pool.send(MayHaveClaims).into_actor(self).map(|answer, this, _| {
            let since = &mut this.reconciler.claimless_since;
            *since = matches!(answer, Ok(false)).then(|| since.unwrap_or_else(Instant::now));
        }));
    }

    /// A standby lists between its attempts only while it has a mark to go on from.
    fn pace_standby(&mut self, next_listing: Instant) {
        let reconciler = &mut self.reconciler;
        let due =
            earliest([reconciler.next_attempt, reconciler.since.as_ref().map(|_| next_listing)]);
        reconciler.pacer.wait_until(due.unwrap_or(next_listing));
    }
}

impl Alarmed for Manager {
    fn alarm(&mut self) -> &mut Alarm {
        &mut self.alarm
    }

    fn ring(&mut self, ctx: &mut Context<Self>) {
        self.step(ctx);
    }
}

impl Handler<Reconcile> for Manager {
    type Result = ResponseFuture<Result<(), Error>>;

    fn handle(&mut self, _: Reconcile, ctx: &mut Context<Self>) -> Self::Result {
        if self.replica.kinds.is_empty() {
            return Box::pin(async { Ok(()) });
        }
        let (waiter, done) = oneshot::channel();
        self.reconciler.waiters.push(waiter);
        self.step(ctx);
        Box::pin(async { done.await.unwrap_or(Err(Error::Stopped)) })
    }
}

impl Handler<WantListed> for Manager {
    type Result = ();

    fn handle(&mut self, wanted: WantListed, _: &mut Context<Self>) {
        match wanted {
            WantListed::Members(wanted) => self.reconciler.wants_members = wanted,
            WantListed::Rows(rows) => self.reconciler.list_again.extend(rows),
        }
    }
}

/// Something changed. It does not say what, and only brings the next look forward.
pub(super) struct Notified(pub(super) Notification);

impl Message for Notified {
    type Result = ();
}

impl Handler<Notified> for Manager {
    type Result = ();

    fn handle(&mut self, Notified(notification): Notified, ctx: &mut Context<Self>) {
        let (own, pacer) = (self.lease.as_ref().map(|lease| lease.id), &mut self.reconciler.pacer);
        match notification {
            Notification::Reply(address) => return self.replica.mail.notify_of_reply(address),
            Notification::Limit(news) => return self.replica.limits.notify(news),
            // It claims nothing more, and its own releases would have it list again and again.
            _ if self.draining.is_some() => return,
            Notification::ForLease(id) | Notification::Ask(id) if Some(id) != own => return,
            Notification::Change | Notification::ForLease(_) => pacer.notified(Instant::now()),
            Notification::LoneChange => pacer.notified_of_lone_change(Instant::now()),
            Notification::Ask(_) | Notification::AskUnheld => pacer.asked(Instant::now()),
        }
        self.step(ctx);
    }
}
