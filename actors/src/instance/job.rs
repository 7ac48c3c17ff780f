//! The app's code, wrapped to run on the app's runtime.

use std::any::Any;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;

use tokio::runtime::Handle;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout};

use crate::BoxError;
use crate::failure::Failure;
use crate::pass::{Pass, Runner, StopReason};
use crate::replica::Registered;

/// A worker between two jobs. Its `Drop` is the app's code too, so it is sent to the app's runtime.
pub(super) struct Parked {
    worker: Option<Box<dyn Runner>>,
    runtime: Handle,
}

impl Drop for Parked {
    fn drop(&mut self) {
        if let Some(worker) = self.worker.take() {
            self.runtime.spawn(async move { drop(worker) });
        }
    }
}

pub(super) enum Outcome {
    Succeeded,
    Failed(Failure),
    /// Dropped before its end, or ended with an error after it was told to stop. An error that
    /// names a retry is a failure even then, since the next holder must keep to it.
    Interrupted,
}

/// The worker, if it is still there, and how its job went.
pub(super) type Finished = (Option<Parked>, Outcome);

/// A job that did not finish has the failure of its panic, or none if it was cancelled.
pub(super) type Ended = Result<Finished, Option<Failure>>;

pub(super) struct Job {
    pub(super) kind: Arc<Registered>,
    pub(super) parked: Option<Parked>,
    pub(super) pass: Pass,
    pub(super) due: Option<Instant>,
    pub(super) permit: Option<OwnedSemaphorePermit>,
}

/// Builds the worker if there is none, and then runs a pass if one is `due`.
pub(super) async fn work(job: Job) -> Finished {
    let Job { kind, mut parked, pass, due, permit: _permit } = job;
    // Out of its wrapper, so that a panic drops the worker here, before the actor hears of it.
    let mut worker = parked.as_mut().and_then(|parked| parked.worker.take());
    let began = Instant::now();
    let body = async {
        let worker = match &mut worker {
            Some(worker) => worker,
            None => {
                let built = kind.factory.build(pass.clone()).await?;
                if !pass.end_build() {
                    pass.cancel(StopReason::ConfigChanged);
                }
                worker.insert(built)
            }
        };
        match due {
            Some(_) if pass.stop_reason().is_some() => Err("told to stop before the pass".into()),
            Some(_) => worker.tick(pass.clone()).await,
            None => Ok::<(), BoxError>(()),
        }
    };
    let outcome = {
        let body = pin!(body);
        let guarded = guarded(&pass, body);
        let ended = match kind.options.timeout {
            Some(limit) => Box::pin(timeout(limit, guarded)).await.map_err(|_| limit),
            None => Ok(guarded.await),
        };
        match ended {
            Ok(Some(Ok(()))) => Outcome::Succeeded,
            Ok(Some(Err(error))) => match Failure::from_error(&*error) {
                Failure { retry_after: None, .. } if pass.stop_reason().is_some() => {
                    Outcome::Interrupted
                }
                failure => Outcome::Failed(failure),
            },
            Ok(None) => Outcome::Interrupted,
            Err(limit) => {
                pass.cancel(StopReason::TimedOut);
                Outcome::Failed(Failure::new(&format!("timed out after {limit:?}")))
            }
        }
    };
    if let Some(due) = due {
        kind.metrics.tick_lateness.record(began.saturating_duration_since(due));
        kind.metrics.tick_duration.record(began.elapsed());
    }
    let parked = worker.map(|worker| {
        let mut parked =
            parked.unwrap_or_else(|| Parked { worker: None, runtime: Handle::current() });
        parked.worker = Some(worker);
        parked
    });
    (parked, outcome)
}

/// Polls `body` only while the lease can be trusted and the instance has not halted it.
fn guarded<F: Future>(
    pass: &Pass,
    mut body: Pin<&mut F>,
) -> impl Future<Output = Option<F::Output>> {
    poll_fn(move |cx| {
        if !pass.hold().lease.is_live() {
            pass.cancel(StopReason::LeaseLost);
            return Poll::Ready(None);
        }
        if pass.is_halted() {
            return Poll::Ready(None);
        }
        let polled = body.as_mut().poll(cx).map(Some);
        if polled.is_pending() {
            pass.wake_on_halt(cx.waker());
            // A halt that came before the waker was in place woke nobody.
            if pass.is_halted() {
                return Poll::Ready(None);
            }
        }
        polled
    })
}

/// Runs the stop hook, and drops the worker. Aborting the job drops it too.
pub(super) fn retire(mut parked: Parked, reason: StopReason) -> impl Future<Output = Finished> {
    let worker = parked.worker.take();
    async move {
        if let Some(mut worker) = worker {
            worker.stop(reason).await;
        }
        (None, Outcome::Succeeded)
    }
}

/// What a job's panic said.
pub(super) fn panicked(payload: &(dyn Any + Send)) -> Failure {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
    Failure::new(&format!("panicked: {text}"))
}
