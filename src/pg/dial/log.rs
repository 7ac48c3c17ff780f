//! Logs a connect's warnings on another thread than the lease's, whose own events are thrown away
//! and which must not wait for a slow log.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::mpsc::{Receiver, Sender, channel};

/// How many warnings may wait for a log that is stuck. Any more are dropped.
const MOST_WAITING: usize = 32;

type Warning = Box<dyn FnOnce() + Send>;

#[derive(Clone)]
pub(crate) struct BackgroundLog {
    sender: Sender<Warning>,
    receiver: Arc<Mutex<Option<Receiver<Warning>>>>,
}

impl BackgroundLog {
    pub(crate) fn new() -> Self {
        let (sender, receiver) = channel(MOST_WAITING);
        Self { sender, receiver: Arc::new(Mutex::new(Some(receiver))) }
    }

    /// The runtime of the first call logs all warnings. That is the actors', as a replica's first
    /// connection checks the schema.
    pub(crate) fn start(&self) {
        let Some(mut warnings) = self.receiver.lock().take() else { return };
        tokio::spawn(async move {
            while let Some(log) = warnings.recv().await {
                log();
            }
        });
    }

    pub(crate) fn write(&self, log: impl FnOnce() + Send + 'static) {
        let _ = self.sender.try_send(Box::new(log));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_stuck_log_holds_up_no_caller_and_keeps_a_bounded_number_of_warnings() {
        let (log, (written, lines)) = (BackgroundLog::new(), std::sync::mpsc::channel());
        for line in 0..2 * MOST_WAITING {
            let written = written.clone();
            log.write(move || written.send(line).unwrap());
        }
        log.start();
        tokio::task::yield_now().await;
        assert_eq!(Vec::from_iter(lines.try_iter()), Vec::from_iter(0..MOST_WAITING));
    }
}
