//! The pool's calls to the store. One runs at a time, so each answer meets the state that it was
//! asked in, apart from listings, stops and reports.

use std::collections::BTreeSet;
use std::future::pending;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;
use futures_util::future::{Either, select};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until};

use super::PoolActor;
use super::outbox::Releases;
use super::reports::store_before_release;
use crate::alarm::earliest;
use crate::outage::Lane;
use crate::row::RowId;
use crate::store::{Attempt, Granted, LeaseId, Report, Store};
use crate::{Error, Event, Lease};

/// The most rows in one statement.
pub(super) const BATCH: usize = 5000;

/// How long in all a call may take if a listing misses something meanwhile. The call may have gone
/// to a server that will never answer, and the resync that finds lost claims waits behind it.
const HURRIED_DEADLINE: Duration = Duration::from_secs(2);

/// The state of the pool's line to the store, and the calls that it owes.
#[derive(Default)]
pub(super) struct Line {
    busy: bool,
    failures: u32,
    retry_at: Option<Instant>,
    epoch: u32,
    owes_drain: bool,
    owes_resync: bool,
    /// A listing missed something, and no resync has made up for that yet. Wakes may be unheard
    /// of, and if the database went back in time, claims may be lost or revived.
    missed: bool,
    last_call_was_resync: bool,
    /// Holds the call that is under way to [`HURRIED_DEADLINE`].
    hurry: Option<oneshot::Sender<()>>,
    /// The member whose rows must be read before any are passed to it.
    pub(super) heir: Option<LeaseId>,
}

impl Line {
    pub(super) fn is_busy(&self) -> bool {
        self.busy
    }

    /// Whether the database holds no claim that the pool does not know of.
    pub(super) fn is_settled(&self) -> bool {
        !(self.busy || self.owes_drain || self.owes_resync)
    }

    pub(super) fn resync(&mut self) {
        self.owes_resync = true;
    }

    /// A listing missed something. It also shows that the database answers, so the resync does not
    /// wait out earlier failures.
    pub(super) fn resync_at_once(&mut self) {
        (self.owes_resync, self.missed, self.last_call_was_resync) = (true, true, false);
        (self.failures, self.retry_at) = (0, None);
        if let Some(hurry) = self.hurry.take() {
            let _ = hurry.send(());
        }
    }

    pub(super) fn change_lease(&mut self) {
        let Self { busy, failures, epoch, .. } = *self;
        *self = Self { busy, failures, epoch, hurry: self.hurry.take(), ..Self::default() };
    }

    pub(super) fn pause(&mut self, draining: bool) {
        self.owes_drain |= draining;
        // Only a success can tell that an outage is over.
        self.owes_resync |= self.failures > 0;
        self.heir = None;
    }
}

/// Waits for an answer, but only until [`HURRIED_DEADLINE`] if `hurried` fires.
async fn unless_hurried<T>(
    answer: impl Future<Output = Result<T, Error>>,
    hurried: oneshot::Receiver<()>,
) -> Result<T, Error> {
    let deadline = Instant::now() + HURRIED_DEADLINE;
    let too_late = async {
        match hurried.await {
            Ok(()) => sleep_until(deadline).await,
            Err(_) => pending().await,
        }
    };
    match select(pin!(answer), pin!(too_late)).await {
        Either::Left((answer, _)) => answer,
        Either::Right(_) => Err(Error::Unavailable(format!(
            "no answer in {HURRIED_DEADLINE:?}, while another connection works"
        ))),
    }
}

impl PoolActor {
    pub(super) fn next_call_at(&self) -> Option<Instant> {
        let write = self.line.retry_at.or(self.outbox.next_release()).filter(|_| !self.line.busy);
        earliest([self.backoff.next_batch(), write, self.next_report_at()])
    }

    /// Makes the most urgent call. Peers must know of a drain before they see its releases, or
    /// they would leave the rows to this replica's share.
    pub(super) fn call_next(&mut self, ctx: &mut Context<Self>) {
        let now = Instant::now();
        self.line.retry_at.take_if(|at| *at <= now);
        if self.line.busy || self.line.retry_at.is_some() {
            return;
        }
        // A lost claim may already run elsewhere, so this comes first. If it keeps failing, it
        // takes turns with the releases.
        let resync_first = self.line.missed && !self.line.last_call_was_resync;
        if let Some(lease) = self.lease.clone().filter(|_| resync_first) {
            return self.resync(lease, ctx);
        }
        if let Some(lease) = self.lease.clone().filter(|_| self.line.owes_drain) {
            return self.drain(lease.id, ctx);
        }
        let (releases, reports) = self.outbox.releases(now, BATCH);
        if !releases.is_empty() {
            return self.release(releases, reports, ctx);
        }
        let Some(lease) = self.lease.clone() else { return };
        if self.line.owes_resync {
            self.resync(lease, ctx);
        } else if self.backoff.has_due() && lease.is_live() {
            self.claim(lease, now, ctx);
        } else if let Some(heir) = self.line.heir.take() {
            let call = async move |store: Rc<dyn Store>| store.rows_held(heir).await;
            self.call(ctx, call, move |this, rows, _| {
                rows.into_iter().for_each(|rows| this.shed_for(lease.id, heir, rows));
            });
        }
    }

    /// Runs one call. `then` gets `None` if it failed, and so has an unknown outcome.
    fn call<T: 'static>(
        &mut self,
        ctx: &mut Context<Self>,
        call: impl AsyncFnOnce(Rc<dyn Store>) -> Result<T, Error> + 'static,
        then: impl FnOnce(&mut Self, Option<T>, &mut Context<Self>) + 'static,
    ) {
        let (hurry, hurried) = oneshot::channel();
        self.line.busy = true;
        self.line.hurry = Some(hurry);
        self.line.last_call_was_resync = false;
        let store = self.replica.store.clone();
        let answer = async move { unless_hurried(call(store), hurried).await };
        ctx.spawn(answer.into_actor(self).map(|answer, this, ctx| {
            let answer = this.replica.observe(Lane::Claims, answer).ok();
            let (line, replica) = (&mut this.line, &this.replica);
            line.busy = false;
            line.failures = if answer.is_some() { 0 } else { line.failures.saturating_add(1) };
            let was_hurried = line.hurry.take().is_none();
            if answer.is_none() {
                let wait = replica.backoff(&replica.config.database_retry, line.failures);
                line.retry_at = (!was_hurried).then(|| Instant::now() + wait);
                line.owes_resync = this.lease.is_some();
            }
            then(this, answer, ctx);
            this.early_wakes.clear();
            this.reported_meanwhile.clear();
            this.publish_gauges();
            this.step(ctx);
        }));
    }

    fn drain(&mut self, lease: LeaseId, ctx: &mut Context<Self>) {
        self.line.owes_drain = false;
        self.call(
            ctx,
            async move |store| store.drain(lease).await,
            move |this, done, _| {
                let current = this.lease.as_ref().is_some_and(|own| own.id == lease);
                this.line.owes_drain |= done.is_none() && current;
            },
        );
    }

    fn release(&mut self, releases: Releases, reports: Vec<Report>, ctx: &mut Context<Self>) {
        let claims: Vec<_> = releases.iter().map(|&((_, token), reason)| (token, reason)).collect();
        let patience = self.release_patience();
        let call = async move |store: Rc<dyn Store>| {
            let reported = match reports.is_empty() {
                true => None,
                false => Some(store_before_release(&*store, &reports, patience).await),
            };
            Ok((reported, store.release(&claims).await?))
        };
        self.call(ctx, call, move |this, answer, _| {
            if let Some((reported, locked)) = answer {
                reported.into_iter().for_each(|outcome| this.reported_before_release(outcome));
                let now = Instant::now();
                this.outbox.released(&releases, &locked, now);
                for &((row, _), _) in &releases {
                    this.consider(row);
                    if this.refused.remove(&row) {
                        this.backoff.withdraw(row);
                        this.declined(row, now);
                    }
                }
            }
        });
    }

    fn resync(&mut self, lease: Arc<Lease>, ctx: &mut Context<Self>) {
        self.line.owes_resync = false;
        self.line.epoch = self.line.epoch.saturating_add(1);
        let (id, epoch) = (lease.id, self.line.epoch);
        let missed = std::mem::take(&mut self.line.missed);
        self.call(
            ctx,
            async move |store| store.resync(id, epoch).await,
            move |this, claims, ctx| match claims {
                Some(claims) => this.adopt(claims, missed, &lease, ctx),
                None => this.line.missed |= missed,
            },
        );
        self.line.last_call_was_resync = true;
    }

    fn claim(&mut self, lease: Arc<Lease>, now: Instant, ctx: &mut Context<Self>) {
        let rows = self.backoff.take(BATCH, || self.replica.draw());
        let room = self.kinds.iter().map(|(kind, tally)| (kind.clone(), tally.room()));
        let attempt = Rc::new(Attempt {
            lease: lease.id,
            epoch: self.line.epoch,
            overdue: rows
                .iter()
                .copied()
                .filter(|&row| self.backoff.is_overdue(row, now))
                .collect(),
            room: room.filter(|(_, room)| *room > 0).collect(),
            rows,
        });
        let sent = attempt.clone();
        self.call(
            ctx,
            async move |store| store.claim(&sent).await,
            move |this, granted, ctx| match granted {
                Some(granted) => this.claimed(&attempt, granted, &lease, ctx),
                None => attempt.rows.iter().for_each(|&row| this.backoff.hasten(row)),
            },
        );
    }

    fn claimed(
        &mut self,
        attempt: &Attempt,
        granted: Granted,
        lease: &Arc<Lease>,
        ctx: &mut Context<Self>,
    ) {
        let now = Instant::now();
        let left: BTreeSet<_> = granted.left.into_iter().collect();
        for claim in granted.claims {
            if self.backoff.is_overdue(claim.row, now) {
                self.settle.took_back(now);
            }
            self.accept(claim, lease, ctx);
        }
        for &id in &attempt.rows {
            if left.contains(&id) {
                self.left(id, now);
            } else {
                self.declined(id, now);
            }
        }
    }

    fn left(&mut self, id: RowId, now: Instant) {
        let Some(tally) = self.rows.get(&id).and_then(|row| self.kinds.get(&row.kind)) else {
            return;
        };
        tally.kind.metrics.left.increment(1);
        self.backoff.left(id, now);
        // A listing that came during the attempt may have made room.
        if tally.room() > 0 {
            self.backoff.hasten(id);
        }
    }

    /// Does nothing for a row that no longer waits, as one that has just started.
    fn declined(&mut self, id: RowId, now: Instant) {
        let replica = &self.replica;
        let (policy, jitter) = (&replica.config.claim_retry, replica.config.jitter_fraction);
        let Some((streak, at)) = self.backoff.declined(id, now, policy, jitter, || replica.draw())
        else {
            return;
        };
        let Some(row) = self.rows.get(&id) else { return };
        self.claims_declined += 1;
        if let Some(tally) = self.kinds.get(&row.kind) {
            tally.kind.metrics.declined.increment(1);
        }
        let (kind, key, retry_in) = (&*row.kind, &*row.key, at - now);
        tracing::debug!(kind, key, streak, ?retry_in, "declined");
        replica.emit(|| Event::Declined { kind: kind.into(), key: key.into(), streak, retry_in });
    }
}
