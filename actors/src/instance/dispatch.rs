//! Hands jobs to the app's runtime in batches.
//!
//! Spawning a task from another thread wakes one of the runtime's threads, which costs more than an
//! empty pass does. So jobs that are due together are sent as one task, which spawns each of them.

use std::cell::RefCell;
use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tracing::{Instrument, Span};

use super::job::{Finished, Job, Outcome};
use crate::trace::TraceParent;

/// The app's runtime gets on with this many jobs while the instances come up with more.
const LARGEST_BATCH: usize = 256;

pub(super) struct Dispatcher {
    runtime: Handle,
    waiting: RefCell<Vec<(Job, Span, oneshot::Sender<Finished>)>>,
}

impl Dispatcher {
    pub(super) fn new(runtime: Handle) -> Self {
        Self { runtime, waiting: RefCell::default() }
    }

    /// The job runs whether or not its result is awaited. There is none if the runtime shuts down.
    pub(super) fn run(&self, job: Job, span: Span) -> oneshot::Receiver<Finished> {
        let (sender, receiver) = oneshot::channel();
        self.waiting.borrow_mut().push((job, span, sender));
        if self.waiting.borrow().len() == LARGEST_BATCH {
            self.send_waiting();
        }
        receiver
    }

    pub(super) fn send_waiting(&self) {
        let batch = Vec::from_iter(self.waiting.borrow_mut().drain(..));
        if batch.is_empty() {
            return;
        }
        self.runtime.spawn(async move {
            for (job, span, sender) in batch {
                let job = AssertUnwindSafe(job.run().instrument(span.clone())).catch_unwind();
                tokio::spawn(job.map(move |end| {
                    let mut end = end.unwrap_or_else(Finished::panicked);
                    if let Outcome::Failed(failure) = &mut end.outcome {
                        failure.trace_id = TraceParent::of(&span).map(|span| span.trace_id);
                    }
                    drop(sender.send(end));
                }));
            }
        });
    }
}
