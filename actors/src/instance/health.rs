//! Listens for a running pass to say that it is healthy.

use std::sync::atomic::Ordering::Relaxed;

use actix::prelude::*;
use futures_util::future::{Either, select};

use super::InstanceActor;
use super::job::JobResult;

impl InstanceActor {
    /// Waits for a pass that was just dispatched. It listens only if there is a streak or a trial
    /// to end, and only for the first call, so a pass may say that it is healthy as often as it likes.
    pub(super) fn await_pass(
        &self,
        job: impl Future<Output = JobResult> + 'static,
        ctx: &mut Context<Self>,
    ) {
        if self.context.claim().failures.load(Relaxed) == 0 && !self.on_trial {
            return self.await_job(job, ctx);
        }
        // The dispatcher starts the job only once this actor has yielded, so no call is missed.
        let first = select(Box::pin(job), Box::pin(self.context.await_health()));
        ctx.spawn(first.into_actor(self).map(|first, this, ctx| {
            // This comes before the outcome, even if the pass ended right after saying it.
            if this.context.has_said_healthy() {
                this.count_running_pass_as_success();
            }
            match first {
                Either::Left((result, _)) => {
                    this.finish_job(result, ctx);
                    this.step(ctx);
                }
                Either::Right(((), job)) => this.await_job(job, ctx),
            }
        }));
    }
}
