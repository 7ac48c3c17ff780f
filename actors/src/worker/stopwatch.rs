//! Times what a pass handles: each mail, each firing of a schedule, and each batch of a cursor.

use std::time::Duration;

use tokio::time::Instant;

#[derive(Default)]
pub(super) struct Stopwatch {
    /// When the item under way began, and how long the pass had waited for permits by then.
    began: Option<(Instant, Duration)>,
    /// The time of the pass's items so far, if it has had any.
    total: Option<Duration>,
}

impl Stopwatch {
    /// Does nothing if it is running.
    pub(super) fn start(&mut self, waited: Duration) {
        self.began.get_or_insert_with(|| (Instant::now(), waited));
    }

    /// The item's time, less its waits for permits, if it was running.
    pub(super) fn stop(&mut self, waited: Duration) -> Option<Duration> {
        let (began, waited_before) = self.began.take()?;
        let took = began.elapsed().saturating_sub(waited.saturating_sub(waited_before));
        *self.total.get_or_insert_default() += took;
        Some(took)
    }

    pub(super) fn take_total(&mut self) -> Option<Duration> {
        self.total.take()
    }
}
