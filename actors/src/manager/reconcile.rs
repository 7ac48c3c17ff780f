//! The reconcile. The timer, a notification and the app's request all enter this one path.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::Manager;
use super::pacer::Pacer;
use crate::alarm::{Alarm, Alarmed};
use crate::messages::Reconcile;
use crate::outage::Lane;
use crate::pass::StopReason;
use crate::pool::Listed;
use crate::store::{Listing, Mark, Request, Standing, Store};
use crate::{Error, Lease, ReplicaState};

/// How often everything is read again, in case a change slipped past the feed.
const REREAD: Duration = Duration::from_secs(300);

type Waiter = oneshot::Sender<Result<(), Error>>;

#[derive(Default)]
pub(super) struct Reconciler {
    pacer: Pacer,
    /// Those who asked since the last reconcile began.
    waiters: Vec<Waiter>,
    running: bool,
    since: Option<Mark>,
    reread_at: Option<Instant>,
    failures: u32,
    pub(super) completed: u64,
}

impl Reconciler {
    /// Forgets what was listed under an earlier lease.
    pub(super) fn start_over(&mut self, now: Instant) {
        self.since = None;
        self.pacer.wait_until(now);
    }
}

/// Claims the manager row if need be, and lists. There is no listing for a standby.
async fn reconcile(
    store: Rc<dyn Store>,
    request: Request,
    claim_first: bool,
) -> Result<(Standing, Option<Listing>), Error> {
    if !claim_first {
        let listing = store.reconcile(&request).await?;
        if listing.standing != Standing::Unclaimed {
            return Ok((listing.standing, Some(listing)));
        }
    }
    // A deleted manager row or a changed target stops nothing if a new claim is to be had.
    match store.claim_manager(request.lease).await? {
        Standing::Managing => {
            let listing = store.reconcile(&request).await?;
            Ok((listing.standing, Some(listing)))
        }
        standing => Ok((standing, None)),
    }
}

impl Manager {
    /// Begins a reconcile if one is wanted and may begin, and otherwise sets the alarm for it.
    pub(super) fn step(&mut self, ctx: &mut Context<Self>) {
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
        match reconciler.pacer.not_before().map_or(due, |not_before| due.max(not_before)) {
            at if at > now => self.alarm.set(at, ctx),
            _ if asked => self.begin(lease, now, ctx),
            _ => ctx.notify(Reconcile),
        }
    }

    fn begin(&mut self, lease: Arc<Lease>, now: Instant, ctx: &mut Context<Self>) {
        let reconciler = &mut self.reconciler;
        reconciler.running = true;
        reconciler.pacer.begin(now);
        let waiters = std::mem::take(&mut reconciler.waiters);
        let request = Request {
            lease: lease.id,
            since: reconciler.since.clone(),
            all_rows: reconciler.reread_at.is_none_or(|at| at <= now),
            members: self.replica.wants_members.get(),
            history_retention: self.replica.config.history_retention,
        };
        let claim_first = matches!(self.state, ReplicaState::Joining | ReplicaState::Standby);
        let (store, draining) = (self.replica.store.clone(), self.draining.is_some());
        let answer = async move {
            match draining {
                true => {
                    store.reconcile(&request).await.map(|listing| (listing.standing, Some(listing)))
                }
                false => reconcile(store, request, claim_first).await,
            }
        };
        ctx.spawn(answer.into_actor(self).map(move |answer, this, ctx| {
            this.reconciler.running = false;
            let outcome = this.finish(answer, lease, now, ctx);
            waiters.into_iter().for_each(|waiter| drop(waiter.send(outcome.clone())));
            this.step(ctx);
        }));
    }

    fn finish(
        &mut self,
        answer: Result<(Standing, Option<Listing>), Error>,
        lease: Arc<Lease>,
        began: Instant,
        ctx: &mut Context<Self>,
    ) -> Result<(), Error> {
        let (replica, now) = (self.replica.clone(), Instant::now());
        if let (Err(error), Some(_)) = (&answer, &self.ready) {
            replica.end(Err(error.clone()));
            return Err(error.clone());
        }
        let (standing, listing) = replica.observe(Lane::Reconcile, answer).inspect_err(|_| {
            let reconciler = &mut self.reconciler;
            reconciler.failures = reconciler.failures.saturating_add(1);
            reconciler.reread_at = None;
            let wait = replica.backoff(&replica.config.database_retry, reconciler.failures);
            reconciler.pacer.wait_until(now + wait);
        })?;
        self.announce_ready();
        self.reconciler.failures = 0;
        if self.lease.as_ref().is_none_or(|own| own.id != lease.id) {
            return Ok(());
        }
        self.reconciler.completed += 1;
        replica.metrics.reconcile_duration.record(now - began);
        self.reconciler.pacer.carry_on(replica.jitter(replica.config.reconcile_interval));
        if let Some(listing) = &listing {
            self.reconciler.since = Some(listing.mark.clone());
            if listing.complete {
                self.reconciler.reread_at = Some(now + replica.jitter(REREAD));
            }
        }
        match (standing, listing) {
            (Standing::Expired, _) => {
                lease.lapse();
                self.lose_lease(ctx);
            }
            _ if self.draining.is_some() => {}
            (Standing::Draining, _) => self.drain(StopReason::Drain),
            (Standing::Managing, Some(listing)) => {
                self.enter(ReplicaState::Active);
                self.pool.do_send(Listed(lease, listing));
            }
            _ => self.stand_by(now),
        }
        Ok(())
    }

    fn stand_by(&mut self, now: Instant) {
        self.enter(ReplicaState::Standby);
        self.pause(StopReason::Standby, now + self.replica.config.drain_timeout);
        self.reconciler.since = None;
        self.reconciler
            .pacer
            .wait_until(now + self.replica.backoff(&self.replica.runner.policy(), 1));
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

/// Something changed. It carries no data, and only brings the next reconcile forward.
pub(super) struct Notified;

impl Message for Notified {
    type Result = ();
}

impl Handler<Notified> for Manager {
    type Result = ();

    fn handle(&mut self, _: Notified, ctx: &mut Context<Self>) {
        self.reconciler.pacer.notified(Instant::now());
        self.step(ctx);
    }
}
