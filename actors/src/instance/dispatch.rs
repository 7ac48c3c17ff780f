//! Hands jobs to the app's runtime in batches.
//!
//! Spawning a task from another thread wakes one of the runtime's threads, which costs more than an
//! empty pass does. So jobs that are due together are sent as one task, which spawns each of them.

use std::cell::RefCell;
use std::panic::AssertUnwindSafe;
use std::rc::Rc;

use futures_util::FutureExt;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tracing::{Instrument, Span};

use super::job::{Job, JobResult, panic_failure};

type Batch = Vec<(Job, Span, oneshot::Sender<JobResult>)>;

#[derive(Default)]
pub(super) struct Dispatcher(Rc<RefCell<Batch>>);

impl Dispatcher {
    /// The job runs whether or not its result is awaited.
    pub(super) fn run(
        &self,
        job: Job,
        span: Span,
        runtime: &Handle,
    ) -> impl Future<Output = JobResult> + use<> {
        let (sender, receiver) = oneshot::channel();
        let mut waiting = self.0.borrow_mut();
        if waiting.is_empty() {
            let (waiting, runtime) = (self.0.clone(), runtime.clone());
            // This task runs after the instances that are awake, so it takes their jobs too.
            tokio::task::spawn_local(async move {
                let batch = waiting.take();
                runtime.spawn(async move {
                    for (job, span, sender) in batch {
                        let job = AssertUnwindSafe(job.run().instrument(span)).catch_unwind();
                        tokio::spawn(job.map(|end| {
                            drop(sender.send(end.map_err(|panic| Some(panic_failure(&*panic)))))
                        }));
                    }
                });
            });
        }
        waiting.push((job, span, sender));
        receiver.map(|result| result.unwrap_or(Err(None)))
    }
}
