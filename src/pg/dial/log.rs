//! Logs a connect's warnings without making the connect wait.

use std::sync::Arc;
use std::thread;

use tokio::sync::Semaphore;
use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, dispatcher};

/// How many warnings may wait for a log that is stuck. Any more are dropped.
const MOST_WAITING: usize = 32;

/// The way to the app's log. A connect may run on the lease's thread, whose own events are thrown
/// away and which must not wait for a slow log.
#[derive(Clone)]
pub(crate) struct BackgroundLog {
    /// With no subscriber yet, the global one is used whenever that is set.
    dispatch: Option<Dispatch>,
    room: Arc<Semaphore>,
}

impl BackgroundLog {
    /// Leads to the calling thread's subscriber.
    pub(crate) fn new() -> Self {
        let dispatch = dispatcher::get_default(Dispatch::clone);
        Self {
            dispatch: Some(dispatch).filter(|dispatch| !dispatch.is::<NoSubscriber>()),
            room: Arc::new(Semaphore::new(MOST_WAITING)),
        }
    }

    /// Runs `log` on a new thread, as the threads of the lease's runtime are all muted.
    pub(crate) fn write(&self, log: impl FnOnce() + Send + 'static) {
        let Ok(place) = self.room.clone().try_acquire_owned() else { return };
        let dispatch = self.dispatch.clone();
        let thread = thread::Builder::new().name("pgfleet-log".into()).spawn(move || {
            let _logging = dispatch.as_ref().map(dispatcher::set_default);
            log();
            drop(place);
        });
        if let Ok(thread) = thread {
            // A runtime that shuts down waits for this, so a short program still shows the warning.
            tokio::task::spawn_blocking(move || thread.join());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[tokio::test]
    async fn a_stuck_log_holds_up_no_caller_and_takes_a_bounded_number_of_threads() {
        let (log, stuck) = (BackgroundLog::new(), Arc::new(std::sync::RwLock::new(())));
        let (written, lines) = mpsc::channel();
        let blocking = stuck.write().unwrap();
        for line in 0..2 * MOST_WAITING {
            let (stuck, written) = (stuck.clone(), written.clone());
            log.write(move || {
                let _passed = stuck.read().unwrap();
                written.send(line).unwrap();
            });
        }
        drop((blocking, written));
        assert_eq!(lines.iter().count(), MOST_WAITING);
    }
}
