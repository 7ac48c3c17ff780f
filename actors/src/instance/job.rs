//! The app's constructor, pass and stop hook, each wrapped as a job for the app's runtime.

use std::any::Any;
use std::future::poll_fn;
use std::ops::Range;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::select;
use tokio::runtime::Handle;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout};

use crate::error::failure::Failure;
use crate::model::StopReason;
use crate::replica::Registered;
use crate::worker::{Runner, WorkerContext};
use crate::{BoxError, Fault, describe_panic};

/// A worker between two jobs. A worker's `Drop` is the app's code too, so dropping this wrapper
/// sends the worker to the app's runtime to be dropped there.
pub(super) struct IdleWorker {
    runner: Option<Box<dyn Runner>>,
    runtime: Handle,
}

impl Drop for IdleWorker {
    fn drop(&mut self) {
        if let Some(runner) = self.runner.take() {
            self.runtime.spawn(async move { drop(runner) });
        }
    }
}

pub(super) enum Outcome {
    Succeeded,
    Failed(Failure),
    /// The job was dropped before its end, or returned an error after it was told to stop or its
    /// mail was taken from it. An error that names a retry time is a failure even then, because
    /// the next holder must keep to it.
    Interrupted,
}

pub(super) struct Finished {
    /// The worker, if there is one after the job.
    pub(super) worker: Option<IdleWorker>,
    pub(super) outcome: Outcome,
    /// When a pass ran. The instance's own readings would include the waits on the way there and back.
    pub(super) ran: Option<Range<Instant>>,
}

impl Finished {
    pub(super) fn without_worker(outcome: Outcome) -> Self {
        Self { worker: None, outcome, ran: None }
    }

    /// A failure with the message of a panic.
    pub(super) fn panicked(payload: Box<dyn Any + Send>) -> Self {
        Self::without_worker(Outcome::Failed(Failure::new(&describe_panic(&*payload))))
    }
}

/// A build, a tick or a stop hook. The first two each have the kind's whole time-out.
pub(super) struct Job {
    pub(super) kind: Arc<Registered>,
    pub(super) context: WorkerContext,
    pub(super) task: Task,
}

pub(super) enum Task {
    Build,
    Tick {
        worker: IdleWorker,
        /// The tick's lateness is measured from this time.
        due: Instant,
        /// It is released as soon as the pass ends, without waiting for the instance.
        permit: Option<OwnedSemaphorePermit>,
    },
    Stop(IdleWorker, StopReason),
}

impl Job {
    pub(super) async fn run(self) -> Finished {
        let Self { kind, context, task } = self;
        match task {
            Task::Build => build(&kind, &context).await,
            Task::Tick { worker, due, permit: _permit } => tick(&kind, &context, worker, due).await,
            Task::Stop(worker, reason) => stop(&context, worker, reason).await,
        }
    }
}

async fn build(kind: &Registered, context: &WorkerContext) -> Finished {
    let mut runner = None;
    let body = async {
        runner = Some(kind.factory.build(context.clone()).await?);
        Ok(())
    };
    let outcome = run_to_outcome(kind, context, pin!(body)).await;
    let worker = runner.is_some().then(|| IdleWorker { runner, runtime: Handle::current() });
    Finished { worker, outcome, ran: None }
}

async fn tick(
    kind: &Registered,
    context: &WorkerContext,
    mut worker: IdleWorker,
    due: Instant,
) -> Finished {
    // The worker is taken out of its wrapper, so that a panic drops it here and now, before the
    // instance can build the next one.
    let mut runner = worker.runner.take();
    let began = Instant::now();
    let body = async {
        match &mut runner {
            Some(runner) if context.stop_reason().is_none() => runner.tick(context.clone()).await,
            _ => Err("told to stop before the pass".into()),
        }
    };
    let outcome = run_to_outcome(kind, context, pin!(body)).await;
    let ended = Instant::now();
    let duration = (ended - began).saturating_sub(context.waited());
    let lateness = began.saturating_duration_since(due);
    kind.metrics.tick_lateness.record(lateness);
    kind.metrics.tick_duration.record(duration);
    context.time_pass(duration, matches!(outcome, Outcome::Succeeded), kind.options.long_running);
    context.claim().timings.add_pass(lateness);
    worker.runner = runner;
    Finished { worker: Some(worker), outcome, ran: Some(began..ended) }
}

/// Runs the app's code under the kind's time-out.
async fn run_to_outcome(
    kind: &Registered,
    context: &WorkerContext,
    body: Pin<&mut impl Future<Output = Result<(), BoxError>>>,
) -> Outcome {
    let aborted = pin!(context.aborted());
    let body = poll_while_allowed(context, aborted, body);
    let ended = match kind.options.timeout {
        Some(limit) => Box::pin(within(limit, context, body)).await.ok_or(limit),
        None => Ok(body.await),
    };
    // A pass that has met mail which it cannot be given fails, even if it has ignored that.
    if let Some(error) = context.claim().mailbox.blocking_error()
        && matches!(context.stop_reason(), None | Some(StopReason::TimedOut))
    {
        return Outcome::Failed(Failure::from_error(&error));
    }
    match ended {
        Ok(Some(Ok(()))) => Outcome::Succeeded,
        Ok(Some(Err(error))) => {
            let fault = Fault::of(&*error, |error| kind.factory.is_outage(error));
            let failure = Failure { fault, ..Failure::from_error(&*error) };
            match failure.retry_after {
                None if context.stop_reason().is_some() => Outcome::Interrupted,
                None if context.claim().mailbox.excuses_error() => Outcome::Interrupted,
                _ => Outcome::Failed(failure),
            }
        }
        Ok(None) => Outcome::Interrupted,
        Err(limit) => {
            context.cancel(StopReason::TimedOut);
            let failure = Failure::new(&format!("timed out after {limit:?}"));
            Outcome::Failed(Failure { fault: Fault::TimeOut, ..failure })
        }
    }
}

/// Gives `None` once `body` has run for `limit`. The time for which the lease's passes are paused
/// does not count, or an outage that the lease survives would rebuild workers. Nor does a wait for a permit.
async fn within<F: Future>(limit: Duration, context: &WorkerContext, body: F) -> Option<F::Output> {
    /// How often a paused job that is nearly out of time checks whether it still is paused.
    const RECHECK: Duration = Duration::from_millis(100);
    let (mut body, mut left, lease) = (pin!(body), limit, &context.claim().lease);
    let (began, paused_before) = (Instant::now(), lease.pause.total());
    loop {
        if let Ok(output) = timeout(left, &mut body).await {
            return Some(output);
        }
        let paused = lease.pause.total().saturating_sub(paused_before);
        left = (limit + paused + context.waited()).saturating_sub(began.elapsed());
        if left.is_zero() {
            return None;
        }
        if lease.pause.is_on() || context.is_waiting() {
            left = left.max(RECHECK);
        }
    }
}

/// Polls `body` only while the lease is live and the job is not aborted. Otherwise gives `None`.
/// While the lease's passes are paused, it waits.
fn poll_while_allowed<F: Future>(
    context: &WorkerContext,
    mut aborted: Pin<&mut impl Future>,
    mut body: Pin<&mut F>,
) -> impl Future<Output = Option<F::Output>> {
    poll_fn(move |cx| {
        // This is read first, because a lease that lapses ends its pause.
        let is_paused = context.claim().lease.pause.holds_back(cx.waker());
        if !context.claim().lease.is_live() {
            context.cancel(StopReason::LeaseLost);
            return Poll::Ready(None);
        }
        if context.is_aborted() {
            return Poll::Ready(None);
        }
        let mut polled = Poll::Pending;
        if !is_paused {
            let began = Instant::now();
            polled = body.as_mut().poll(cx).map(Some);
            context.claim().timings.add_poll(began.elapsed());
        }
        if polled.is_pending() && aborted.as_mut().poll(cx).is_ready() {
            return Poll::Ready(None);
        }
        polled
    })
}

/// Runs the stop hook unless the job is aborted, and drops the worker. It needs no live lease.
async fn stop(context: &WorkerContext, mut worker: IdleWorker, reason: StopReason) -> Finished {
    if let Some(mut runner) = worker.runner.take() {
        select(pin!(context.aborted()), runner.stop(reason)).await;
    }
    Finished::without_worker(Outcome::Succeeded)
}
