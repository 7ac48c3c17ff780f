//! Draining, and shutting down. The lease is renewed throughout, so no row moves while its pass
//! may still run.

use std::time::Duration;

use actix::prelude::*;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use super::Manager;
use crate::messages::Drain;
use crate::model::StopReason;
use crate::pool::{Await, CountClaims, PoolActor, Until};
use crate::{Error, ReplicaState};

/// How far a shutdown may go past `drain_timeout`, for the last stop hooks and releases.
const OVERTIME: Duration = Duration::from_secs(2);

/// How long a shutdown with nothing left running waits for a database that releases nothing.
const PATIENCE: Duration = Duration::from_secs(10);

/// Begins the shutdown, whose end `Running::ended` reports. It goes ahead whatever the caller does.
pub fn shut_down(manager: &Addr<Manager>) {
    manager.do_send(Shutdown);
}

impl Manager {
    pub(super) fn drain(&mut self, reason: StopReason) {
        if self.draining.is_none() && !self.replica.kinds.is_empty() {
            let deadline = Instant::now() + self.replica.config.drain_timeout;
            self.draining = Some((reason, deadline));
            self.enter(ReplicaState::Draining);
            self.pause(reason, deadline);
        }
    }

    fn pool_reaches(&self, until: Until) -> oneshot::Receiver<()> {
        let (waiter, reached) = oneshot::channel();
        self.pool.do_send(Await(until, waiter));
        reached
    }

    /// Gives the lease back, unless a pass that blocks its thread may still be running.
    fn leave(
        &mut self,
        claims: (usize, usize),
        by: Instant,
        end: Instant,
        ctx: &mut Context<Self>,
    ) {
        let (running, unreleased) = claims;
        self.stop_lease_task(ctx);
        let lease = self.lease.take().inspect(|lease| lease.lapse()).filter(|_| running == 0);
        let (replica, keeper) = (self.replica.clone(), self.keeper.clone());
        replica.mail.backlog().close();
        let answered = self.messages.answered();
        let leaving = async move {
            let left = match lease {
                Some(lease) => {
                    let given_back = keeper.give_back(lease.id);
                    matches!(timeout_at(by, given_back).await, Ok(Ok(())))
                }
                None => false,
            };
            let deadline = replica.mail.backlog().deadline(PATIENCE, by, end);
            deadline.wait(answered).await;
            deadline.wait(replica.mail.close()).await;
            if left { 0 } else { running + unreleased }
        };
        ctx.spawn(leaving.into_actor(self).map(|unreleased, this, _| {
            // A sender that did not wait for its answer hears of a loss only here.
            this.replica.end(match (this.messages.unconfirmed(), unreleased) {
                (0, 0) => Ok(()),
                (0, claims) => Err(Error::Unreleased(claims)),
                (messages, _) => Err(Error::Unconfirmed(messages)),
            });
        }));
    }
}

impl Handler<Drain> for Manager {
    type Result = ResponseFuture<Result<(), Error>>;

    fn handle(&mut self, _: Drain, _: &mut Context<Self>) -> Self::Result {
        self.drain(StopReason::Drain);
        let (released, pool) = (self.pool_reaches(Until::Released), self.pool.clone());
        let by = Instant::now() + self.replica.config.drain_timeout + OVERTIME;
        Box::pin(async move {
            if let Ok(released) = timeout_at(by, released).await {
                return released.map_err(|_| Error::Stopped);
            }
            match pool.send(CountClaims).await.map_err(|_| Error::Stopped)? {
                (0, 0) => Ok(()),
                (running, unreleased) => Err(Error::Unreleased(running + unreleased)),
            }
        })
    }
}

/// Waits for as long as claims are being released, which takes a while for several hundred thousand.
/// Returns the claims that are left, and the time by which the lease must have been given back.
async fn wait_for_releases(
    pool: &Addr<PoolActor>,
    mut released: oneshot::Receiver<()>,
    end: Instant,
) -> (Result<(usize, usize), MailboxError>, Instant) {
    let (mut claims, mut progress_at) = (pool.send(CountClaims).await, Instant::now());
    // If there are too many, the overtime is for ending the lease, after which a sweep frees the rest.
    let cut_off = (end - OVERTIME).max(progress_at + OVERTIME / 2).min(end);
    loop {
        let is_done = timeout_at(cut_off.min(progress_at + PATIENCE), &mut released).await.is_ok();
        let before = std::mem::replace(&mut claims, pool.send(CountClaims).await);
        if is_done || claims != before {
            progress_at = Instant::now();
        }
        if is_done || claims == before || cut_off <= Instant::now() {
            return (claims, end.min(progress_at + PATIENCE));
        }
    }
}

struct Shutdown;

impl Message for Shutdown {
    type Result = ();
}

impl Handler<Shutdown> for Manager {
    type Result = ();

    fn handle(&mut self, _: Shutdown, ctx: &mut Context<Self>) {
        if std::mem::replace(&mut self.shutting_down, true) {
            return;
        }
        self.messages.begin_shutdown();
        self.drain(StopReason::Shutdown);
        let end = Instant::now() + self.replica.config.drain_timeout + OVERTIME;
        let (stopped, released) =
            (self.pool_reaches(Until::Stopped), self.pool_reaches(Until::Released));
        let pool = self.pool.clone();
        let drained = async move {
            let _ = timeout_at(end, stopped).await;
            wait_for_releases(&pool, released, end).await
        };
        ctx.spawn(drained.into_actor(self).map(move |(claims, by), this, ctx| {
            // Without an answer the pool has died, and has said so.
            if let Ok(claims) = claims {
                this.leave(claims, by, end, ctx);
            }
        }));
    }
}
