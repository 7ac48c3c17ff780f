//! When an instance's next tick is due.

use std::time::Duration;

use tokio::time::Instant;

use crate::store::Past;

/// From this `poll_rate` up, a row stores when it last ran, so its next holder keeps its cadence.
pub(super) const SLOW: Duration = Duration::from_secs(60);

/// After a failure, a wake request brings the next tick no sooner than this.
const MIN_WAKE_DELAY: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Cadence {
    rate: Duration,
    /// The next regular tick.
    due: Instant,
    /// Whether `due` counts from an earlier tick, rather than from the claim.
    follows_a_tick: bool,
    /// `None` for a healthy row, which most are.
    penalty: Option<Box<Penalty>>,
}

/// How failures hold ticks back.
#[derive(Debug, Default, PartialEq)]
struct Penalty {
    /// The backoff after the last failure. It is zero after a success.
    backoff: Duration,
    /// A wake request does not bring a tick before this time.
    earliest_wake: Option<Instant>,
    /// The retry time that an error named. No tick comes before it, for any reason.
    retry_at: Option<Instant>,
}

impl Penalty {
    fn unless_empty(self) -> Option<Box<Self>> {
        (self != Self::default()).then(|| Box::new(self))
    }
}

impl Cadence {
    /// `spread` is a random wait that keeps the first ticks of many rows apart. `backoff` is the
    /// wait after `past.failures` failures. The time since the last run counts towards the wait
    /// only for a slow or a failing row, because other rows do not store it.
    pub(super) fn new(
        now: Instant,
        rate: Duration,
        spread: Duration,
        past: Past,
        backoff: Duration,
    ) -> Self {
        let since_run = past.since_run.filter(|_| rate >= SLOW || past.failures > 0);
        let wait = match since_run {
            Some(since) if rate >= SLOW => rate.max(backoff).saturating_sub(since),
            Some(since) => rate.max(backoff).saturating_sub(since).max(spread),
            None => spread,
        };
        let earliest_wake = since_run
            .filter(|_| past.failures > 0)
            .map(|since| now + MIN_WAKE_DELAY.saturating_sub(since));
        let retry_at = past.retry_in.map(|wait| now + wait);
        let penalty = Penalty { backoff, earliest_wake, retry_at }.unless_empty();
        Self { rate, due: now + wait, follows_a_tick: since_run.is_some(), penalty }
    }

    pub(super) fn rate(&self) -> Duration {
        self.rate
    }

    pub(super) fn retry_at(&self) -> Option<Instant> {
        self.penalty.as_ref()?.retry_at
    }

    fn earliest_wake(&self) -> Option<Instant> {
        self.penalty.as_ref()?.earliest_wake
    }

    /// When the next tick is due. `woken` is when an unanswered wake request arrived.
    pub(super) fn next(&self, woken: Option<Instant>) -> Instant {
        let next =
            woken.map_or(self.due, |at| self.due.min(at.max(self.earliest_wake().unwrap_or(at))));
        self.retry_at().map_or(next, |retry_at| next.max(retry_at))
    }

    /// Moves on to the first deadline after `now`, so that missed ticks are skipped and the phase
    /// never drifts. A tick that a wake request brought early leaves the deadline where it is. A
    /// tick that was delayed by a named retry time sets a new phase, or the next tick could follow
    /// it at once.
    pub(super) fn advance(&mut self, now: Instant) {
        self.due = self.next(None);
        if let Some(late) = now.checked_duration_since(self.due) {
            let into_period = late.as_nanos() % self.rate.as_nanos().max(1);
            self.due = now + self.rate - Duration::from_nanos(into_period as u64);
            self.follows_a_tick = true;
        }
    }

    pub(super) fn succeeded(&mut self, now: Instant) {
        self.advance(now);
        self.due = self.due.min(now + self.rate);
        let earliest_wake = self.earliest_wake().filter(|&at| at > now);
        self.penalty = Penalty { earliest_wake, ..Penalty::default() }.unless_empty();
    }

    pub(super) fn failed(
        &mut self,
        now: Instant,
        backoff: Duration,
        retry_after: Option<Duration>,
    ) {
        self.due = now + self.rate.max(backoff);
        self.follows_a_tick = true;
        let (earliest_wake, retry_at) =
            (Some(now + MIN_WAKE_DELAY), retry_after.map(|wait| now + wait));
        self.penalty = Some(Box::new(Penalty { backoff, earliest_wake, retry_at }));
    }

    /// Sets or clears the retry time that an error named.
    pub(super) fn set_retry_after(&mut self, now: Instant, retry_after: Option<Duration>) {
        self.penalty.get_or_insert_default().retry_at = retry_after.map(|wait| now + wait);
    }

    /// The next tick comes one new period after the last, or now if that has passed.
    pub(super) fn set_rate(&mut self, now: Instant, rate: Duration) {
        if self.follows_a_tick && self.due > now {
            let backoff = self.penalty.as_ref().map_or(Duration::ZERO, |penalty| penalty.backoff);
            let waited = self.rate.max(backoff).saturating_sub(self.due - now);
            self.due = now + rate.max(backoff).saturating_sub(waited);
        } else {
            self.due = self.due.min(now + rate);
        }
        self.rate = rate;
    }

    /// Moves the next regular tick to `at`, if it would come sooner.
    pub(super) fn postpone_to(&mut self, at: Instant) {
        self.due = self.due.max(at);
    }

    /// Brings the next tick forward to now. A retry time that an error named still holds.
    pub(super) fn make_due(&mut self, now: Instant) {
        self.due = self.due.min(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn secs(n: u64) -> Duration {
        Duration::from_secs(n)
    }

    fn started(rate: u64) -> (Cadence, Instant) {
        let now = Instant::now();
        let mut cadence = Cadence::new(now, secs(rate), secs(0), Past::default(), secs(0));
        cadence.advance(now);
        (cadence, now)
    }

    #[test]
    fn missed_ticks_are_skipped_and_the_phase_stays() {
        let (mut cadence, start) = started(10);
        cadence.succeeded(start + secs(35));
        assert_eq!(cadence.next(None), start + secs(40));
    }

    #[test]
    fn a_woken_tick_is_an_extra_one() {
        let (mut cadence, start) = started(10);
        assert_eq!(cadence.next(Some(start + secs(3))), start + secs(3));
        cadence.advance(start + secs(3));
        cadence.succeeded(start + secs(4));
        assert_eq!(cadence.next(None), start + secs(10));
    }

    #[test]
    fn a_failure_waits_the_longer_of_the_rate_and_the_backoff() {
        let (mut cadence, start) = started(10);
        cadence.failed(start, secs(2), None);
        assert_eq!(cadence.next(None), start + secs(10));
        cadence.failed(start, secs(64), None);
        assert_eq!(cadence.next(None), start + secs(64));
    }

    #[test]
    fn a_wake_cuts_a_backoff_to_a_second_but_not_a_named_retry() {
        let (mut cadence, start) = started(10);
        cadence.failed(start, secs(64), None);
        assert_eq!(cadence.next(Some(start)), start + secs(1));
        cadence.failed(start, secs(64), Some(secs(30)));
        assert_eq!(cadence.next(Some(start)), start + secs(30));
    }

    #[test]
    fn a_new_rate_counts_from_the_last_tick() {
        let (mut cadence, start) = started(100);
        cadence.set_rate(start + secs(5), secs(20));
        assert_eq!(cadence.next(None), start + secs(20));
        cadence.set_rate(start + secs(6), secs(500));
        assert_eq!(cadence.next(None), start + secs(500));
        cadence.set_rate(start + secs(7), secs(1));
        assert_eq!(cadence.next(None), start + secs(7));
    }

    #[test]
    fn only_a_slow_row_keeps_its_cadence_and_an_overdue_one_runs_at_once() {
        let now = Instant::now();
        let first = |rate, since| {
            let past = Past { since_run: Some(secs(since)), ..Past::default() };
            Cadence::new(now, secs(rate), secs(1), past, secs(0)).next(None) - now
        };
        assert_eq!(first(3600, 600), secs(3000));
        assert_eq!(first(3600, 4000), secs(0));
        assert_eq!(first(59, 2), secs(1));
    }
}
