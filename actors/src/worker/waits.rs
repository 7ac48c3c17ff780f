//! How long a build or a pass has waited for permits, which is not its own time.

use std::time::Duration;

use tokio::time::Instant;

/// Waits that overlap count once.
#[derive(Default)]
pub(super) struct Waits {
    under_way: u32,
    since: Option<Instant>,
    earlier: Duration,
}

impl Waits {
    pub(super) fn begin(&mut self) {
        self.under_way += 1;
        self.since.get_or_insert_with(Instant::now);
    }

    pub(super) fn end(&mut self) {
        self.under_way -= 1;
        if self.under_way == 0 {
            (self.earlier, self.since) = (self.total(), None);
        }
    }

    pub(super) fn is_under_way(&self) -> bool {
        self.under_way > 0
    }

    pub(super) fn total(&self) -> Duration {
        self.earlier + self.since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Begins to count anew.
    pub(super) fn reset(&mut self) {
        (self.earlier, self.since) = (Duration::ZERO, self.since.map(|_| Instant::now()));
    }
}
