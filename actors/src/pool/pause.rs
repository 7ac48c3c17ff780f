//! The messages that pause the pool, and those that a paused pool gets.

use std::sync::Arc;

use actix::prelude::*;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::PoolActor;
use super::backoff::Backoff;
use crate::Lease;
use crate::pass::StopReason;

impl PoolActor {
    fn is_draining(&self) -> bool {
        matches!(self.paused, Some(StopReason::Drain | StopReason::Shutdown))
    }
}

/// Stops every instance, and claims nothing until the next listing.
pub(crate) struct Pause {
    /// The lease, unless it is lost.
    pub(crate) lease: Option<Arc<Lease>>,
    pub(crate) reason: StopReason,
    pub(crate) deadline: Instant,
}

impl Message for Pause {
    type Result = ();
}

impl Handler<Pause> for PoolActor {
    type Result = ();

    fn handle(&mut self, Pause { lease, reason, deadline }: Pause, ctx: &mut Context<Self>) {
        self.set_lease(lease);
        self.paused = Some(reason);
        for row in self.held.keys().copied().collect::<Vec<_>>() {
            self.stop(row, reason, Some(deadline));
        }
        self.rows.clear();
        self.backoff = Backoff::default();
        for tally in self.kinds.values_mut() {
            (tally.demand, tally.wanted) = Default::default();
        }
        if self.lease.is_some() {
            self.line.pause(self.is_draining());
        }
        self.publish_gauges();
        self.step(ctx);
    }
}

/// A listing missed something while the pool is paused. The database may have gone back in time,
/// and so have lost the drain, or revived claims that were released.
pub(crate) struct Missed;

impl Message for Missed {
    type Result = ();
}

impl Handler<Missed> for PoolActor {
    type Result = ();

    fn handle(&mut self, _: Missed, ctx: &mut Context<Self>) {
        if self.lease.is_some() {
            self.line.pause(self.is_draining());
            self.line.resync_at_once();
        }
        self.step(ctx);
    }
}

/// What an [`Await`] waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Until {
    /// No instance runs.
    Stopped,
    /// No claim stands either.
    Released,
}

/// Asks to be told when a paused pool has got this far.
pub(crate) struct Await(pub(crate) Until, pub(crate) oneshot::Sender<()>);

impl Message for Await {
    type Result = ();
}

impl Handler<Await> for PoolActor {
    type Result = ();

    fn handle(&mut self, Await(until, waiter): Await, ctx: &mut Context<Self>) {
        self.waiters.retain(|(_, waiter)| !waiter.is_closed());
        self.waiters.push((until, waiter));
        self.step(ctx);
    }
}

/// Asks how many instances run, and how many more claims wait for their release.
pub(crate) struct CountClaims;

impl Message for CountClaims {
    type Result = (usize, usize);
}

impl Handler<CountClaims> for PoolActor {
    type Result = MessageResult<CountClaims>;

    fn handle(&mut self, _: CountClaims, _: &mut Context<Self>) -> Self::Result {
        MessageResult((self.held.len(), self.outbox.unreleased()))
    }
}

/// Asks whether any claim may still stand, counting those that a failed call may have made.
pub(crate) struct MayHaveClaims;

impl Message for MayHaveClaims {
    type Result = bool;
}

impl Handler<MayHaveClaims> for PoolActor {
    type Result = bool;

    fn handle(&mut self, _: MayHaveClaims, _: &mut Context<Self>) -> bool {
        self.may_have_claims()
    }
}
