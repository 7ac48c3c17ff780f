//! The messages between the Manager and the pool.

use std::sync::Arc;

use actix::prelude::*;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::PoolActor;
use super::state::Pool;
use crate::model::{RowId, StopReason};
use crate::store::Listing;
use crate::{Lease, Status};

/// A reconcile's result. The first under a lease, or after a [`Pause`], has every row.
pub(crate) struct Listed(pub(crate) Arc<Lease>, pub(crate) Listing);

impl Message for Listed {
    type Result = ();
}

impl Handler<Listed> for PoolActor {
    type Result = ();

    fn handle(&mut self, Listed(lease, listing): Listed, ctx: &mut Context<Self>) {
        self.step(ctx, |pool, moment| pool.take_listing(lease, listing, moment));
        self.publish_gauges();
    }
}

/// Asks the Manager for more than the news.
pub(crate) enum WantListed {
    /// Whether every listing should bring the members, changed or not.
    Members(bool),
    /// The next listing should bring these rows.
    Rows(Vec<RowId>),
}

impl Message for WantListed {
    type Result = ();
}

/// It is time to check the rows and the claims against the store.
pub(crate) struct BeginAudit;

impl Message for BeginAudit {
    type Result = ();
}

impl Handler<BeginAudit> for PoolActor {
    type Result = ();

    fn handle(&mut self, _: BeginAudit, ctx: &mut Context<Self>) {
        self.step(ctx, |pool, _| pool.begin_audit());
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
        self.step(ctx, |pool, _| pool.pause(lease, reason, deadline));
        self.publish_gauges();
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
        self.step(ctx, |pool, _| pool.missed());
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

impl Until {
    pub(super) fn is_reached(self, pool: &Pool) -> bool {
        match self {
            Self::Stopped => pool.count_claims().0 == 0,
            Self::Released => !pool.may_have_claims(),
        }
    }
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
        self.step(ctx, |_, _| {});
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
        MessageResult(self.pool.count_claims())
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
        self.pool.may_have_claims()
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
        MessageResult(self.pool.describe(status, Instant::now()))
    }
}
