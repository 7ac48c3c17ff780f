//! Hands jobs to the app's runtime in batches.
//!
//! Spawning from another thread wakes a sleeping worker, which costs more than an empty pass does.
//! The jobs that fall due together cross over as one task, which spawns each of them from inside.

use std::cell::RefCell;
use std::panic::AssertUnwindSafe;
use std::rc::Rc;

use futures_util::FutureExt;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tracing::{Instrument, Span};

use super::job::{Ended, Job, panicked, work};

type Batch = Vec<(Job, Span, oneshot::Sender<Ended>)>;

#[derive(Default)]
pub(crate) struct Dispatcher(Rc<RefCell<Batch>>);

impl Dispatcher {
    /// The job runs whether or not its end is awaited.
    pub(super) fn run(
        &self,
        job: Job,
        span: Span,
        runtime: &Handle,
    ) -> impl Future<Output = Ended> + use<> {
        let (report, ended) = oneshot::channel();
        let mut waiting = self.0.borrow_mut();
        if waiting.is_empty() {
            let (waiting, runtime) = (self.0.clone(), runtime.clone());
            // It queues behind the instances that are already awake, so it finds their jobs too.
            tokio::task::spawn_local(async move {
                let batch = waiting.take();
                runtime.spawn(async move {
                    for (job, span, report) in batch {
                        let job = AssertUnwindSafe(work(job).instrument(span)).catch_unwind();
                        tokio::spawn(job.map(|end| {
                            drop(report.send(end.map_err(|panic| Some(panicked(&*panic)))))
                        }));
                    }
                });
            });
        }
        waiting.push((job, span, report));
        ended.map(|ended| ended.unwrap_or(Err(None)))
    }
}
