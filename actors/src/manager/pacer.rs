//! When the next reconcile is due.
//!
//! A `NOTIFY` carries no data, and only makes a replica reconcile sooner: at most 50 times a second, unless an
//! ask is waiting. One for a wake or mail is addressed to the row's holder, and the other replicas ignore it. A
//! draining replica ignores all but those of replies.

use crate::model::earliest;
use std::time::Duration;

use tokio::time::Instant;

/// The least time between two reconciles in the long run, which bounds what a storm of notifications costs.
const GAP: Duration = Duration::from_millis(20);

/// After a quiet time, this many need not keep that gap. A handoff is a few notifications in quick succession.
const BURST: u32 = 4;

/// The least time between any two. An ask waits only for this, since its caller is waiting.
const SHORT_GAP: Duration = Duration::from_millis(1);

/// Writers skip their notification when one went out a moment ago, so a notified reader looks once
/// more after this long.
const SECOND_LOOK: Duration = Duration::from_millis(50);

#[derive(Debug, Default)]
pub(super) struct Pacer {
    regular: Option<Instant>,
    news: Option<Instant>,
    second_look: Option<Instant>,
    /// When the delayed mail that this replica is to deliver comes due.
    mail_due: Option<Instant>,
    last_began: Option<Instant>,
    /// When the gaps that the reconciles so far were due will have passed.
    gaps_end: Option<Instant>,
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

    pub(super) fn deliver_mail_at(&mut self, at: Option<Instant>) {
        self.mail_due = at;
    }

    /// When to send the next `Reconcile`.
    pub(super) fn due(&self) -> Option<Instant> {
        earliest([
            self.regular,
            earliest([self.news, self.second_look, self.mail_due]).filter(|_| !self.ignores_news),
        ])
    }

    /// No reconcile begins before this.
    pub(super) fn not_before(&self) -> Option<Instant> {
        let paced = self.gaps_end.and_then(|end| end.checked_sub(GAP * (BURST - 1)));
        self.last_began.map(|began| began + SHORT_GAP).max(paced.filter(|_| !self.is_asked))
    }

    pub(super) fn begin(&mut self, now: Instant) {
        self.regular = None;
        self.news = None;
        self.mail_due = None;
        self.is_asked = false;
        self.second_look.take_if(|at| *at <= now);
        self.last_began = Some(now);
        let from = self.gaps_end.map_or(now, |end| end.clamp(now, now + GAP * (BURST - 1)));
        self.gaps_end = Some(from + GAP);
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
    fn a_few_reconciles_follow_each_other_at_once_and_a_storm_keeps_the_gap() {
        let (mut pacer, start) = (Pacer::default(), Instant::now());
        let next = |_| {
            let now = pacer.not_before().unwrap_or(start);
            pacer.begin(now);
            (now - start).as_millis()
        };
        assert_eq!([(); 7].map(next), [0, 1, 2, 3, 20, 40, 60]);
    }

    #[test]
    fn news_does_not_cut_a_backoff_short() {
        let (mut pacer, now) = (Pacer::default(), Instant::now());
        pacer.wait_until(now + Duration::from_secs(5));
        pacer.notified(now);
        assert_eq!(pacer.due(), Some(now + Duration::from_secs(5)));
    }
}
