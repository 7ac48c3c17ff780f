//! When the next reconcile is due.

use std::time::Duration;

use tokio::time::Instant;

use crate::replica::alarm::earliest;

/// The least time between two reconciles, which bounds what a storm of notifications costs.
const GAP: Duration = Duration::from_millis(20);

/// The same when an ask has come, since its caller is waiting.
const GAP_FOR_ASK: Duration = Duration::from_millis(1);

/// Writers skip their notification when one went out a moment ago, so a notified reader looks once
/// more after this long.
const SECOND_LOOK: Duration = Duration::from_millis(50);

#[derive(Debug, Default)]
pub(super) struct Pacer {
    regular: Option<Instant>,
    news: Option<Instant>,
    second_look: Option<Instant>,
    last_began: Option<Instant>,
    /// Whether `news` includes an ask.
    is_asked: bool,
    /// News is ignored on standby, and while failed reconciles back off.
    ignores_news: bool,
}

impl Pacer {
    pub(super) fn notified(&mut self, now: Instant) {
        self.news.get_or_insert(now);
        self.second_look = Some(now + SECOND_LOOK);
    }

    /// The next change sends its own notification, so this one needs no second look.
    pub(super) fn notified_of_lone_change(&mut self, now: Instant) {
        self.news.get_or_insert(now);
    }

    /// An ask's notification is never skipped, so it needs no second look.
    pub(super) fn asked(&mut self, now: Instant) {
        self.news.get_or_insert(now);
        self.is_asked = true;
    }

    /// When to send the next `Reconcile`.
    pub(super) fn due(&self) -> Option<Instant> {
        earliest([
            self.regular,
            earliest([self.news, self.second_look]).filter(|_| !self.ignores_news),
        ])
    }

    /// No reconcile begins before this.
    pub(super) fn not_before(&self) -> Option<Instant> {
        self.last_began.map(|began| began + if self.is_asked { GAP_FOR_ASK } else { GAP })
    }

    pub(super) fn begin(&mut self, now: Instant) {
        self.regular = None;
        self.news = None;
        self.is_asked = false;
        self.second_look.take_if(|at| *at <= now);
        self.last_began = Some(now);
    }

    /// The next comes `interval` after this one began, or sooner on news.
    pub(super) fn carry_on(&mut self, interval: Duration) {
        self.regular = self.last_began.map(|began| began + interval);
        self.ignores_news = false;
    }

    /// The next comes at `at`, whatever the news.
    pub(super) fn wait_until(&mut self, at: Instant) {
        self.regular = Some(at);
        self.ignores_news = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn news_brings_one_reconcile_at_once_and_one_shortly_after() {
        let (mut pacer, start) = (Pacer::default(), Instant::now());
        pacer.notified(start);
        let mut times = Vec::new();
        for _ in 0..3 {
            let now = pacer.due().unwrap();
            times.push((now - start).as_millis());
            pacer.begin(now);
            pacer.carry_on(Duration::from_secs(1));
        }
        assert_eq!(times, [0, 50, 1050]);
    }

    #[test]
    fn news_does_not_cut_a_backoff_short() {
        let (mut pacer, now) = (Pacer::default(), Instant::now());
        pacer.wait_until(now + Duration::from_secs(5));
        pacer.notified(now);
        assert_eq!(pacer.due(), Some(now + Duration::from_secs(5)));
    }
}
