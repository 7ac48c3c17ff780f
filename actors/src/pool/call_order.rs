//! Which call to the store comes next.
//!
//! One runs at a time, so each answer meets the state that it was asked in, apart from listings,
//! stops and reports. After a failure the outcome is unknown, so the pool waits, and then reads its
//! claims again before it makes any more.

use std::time::Duration;

use tokio::time::Instant;

/// The calls that the pool may have to make, most urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CallKind {
    /// A lost claim may already run elsewhere.
    ResyncAfterMiss,
    /// Peers must know of a drain before they see its releases, or they would leave the rows to it.
    Drain,
    Release,
    Resync,
    /// A ceiling is judged by the weights as they were last stored.
    Reweigh,
    Claim,
    PublishHealth,
    /// A steady stream of new rows must not keep the idle ones from going.
    Retire,
    FindFree,
    Offer,
    FirstSlots,
    Audit,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    #[default]
    Idle,
    Calling,
    /// A listing came during the call, so the database answers, and no wait follows a failure.
    Hurried,
    /// The last call failed, and the next waits until this time.
    Waiting(Instant),
}

/// Whether the claims must be read again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Resync {
    #[default]
    NotOwed,
    /// A call failed, or an audit found a difference.
    Owed,
    /// As `AfterMiss`, but it has just failed. It lets one other call go first, so that it cannot
    /// keep claims from being released.
    AfterMissOnceMore,
    /// A listing missed something. Wakes may be unheard of, and if the database went back in time,
    /// claims may be lost or revived.
    AfterMiss,
}

#[derive(Debug, Default)]
pub(super) struct CallOrder {
    state: State,
    /// Failed calls in a row.
    failures: u32,
    /// Rises with each resync, which makes void whatever is still on its way from before.
    epoch: u32,
    resync: Resync,
    /// From a listing that missed something until the resync that makes up for it.
    lacks_news: bool,
    owes_drain: bool,
}

impl CallOrder {
    pub(super) fn is_calling(&self) -> bool {
        matches!(self.state, State::Calling | State::Hurried)
    }

    pub(super) fn has_failures(&self) -> bool {
        self.failures > 0
    }

    /// Whether the database has no claim that the pool does not know of, and knows of any drain.
    pub(super) fn is_in_step(&self) -> bool {
        !self.is_calling() && !self.owes_drain && self.resync == Resync::NotOwed
    }

    pub(super) fn epoch(&self) -> u32 {
        self.epoch
    }

    /// When the wait after a failure ends.
    pub(super) fn waits_until(&self) -> Option<Instant> {
        match self.state {
            State::Waiting(until) => Some(until),
            _ => None,
        }
    }

    pub(super) fn owe_drain(&mut self) {
        self.owes_drain = true;
    }

    pub(super) fn owe_resync(&mut self) {
        self.resync = self.resync.max(Resync::Owed);
    }

    /// A listing missed something. It also shows that the database answers, so the resync does not
    /// wait out earlier failures.
    pub(super) fn missed(&mut self) {
        (self.resync, self.failures, self.lacks_news) = (Resync::AfterMiss, 0, true);
        self.state = if self.is_calling() { State::Hurried } else { State::Idle };
    }

    /// What was owed under the last lease is owed no more.
    pub(super) fn lease_changed(&mut self) {
        (self.resync, self.owes_drain, self.lacks_news) = (Resync::NotOwed, false, false);
        if !self.is_calling() {
            self.state = State::Idle;
        }
    }

    /// The tasks that may be done now, most urgent first. The pool does the first that it has work for.
    pub(super) fn tasks(&mut self, now: Instant) -> Vec<CallKind> {
        if self.waits_until().is_some_and(|until| until <= now) {
            self.state = State::Idle;
        }
        if self.state != State::Idle {
            return Vec::new();
        }
        let mut tasks = Vec::new();
        tasks.extend((self.resync == Resync::AfterMiss).then_some(CallKind::ResyncAfterMiss));
        tasks.extend(self.owes_drain.then_some(CallKind::Drain));
        tasks.push(CallKind::Release);
        match self.resync {
            Resync::NotOwed => tasks.extend([
                CallKind::Reweigh,
                CallKind::Claim,
                CallKind::PublishHealth,
                CallKind::Retire,
                CallKind::FindFree,
                CallKind::Offer,
                CallKind::FirstSlots,
                CallKind::Audit,
            ]),
            Resync::Owed => tasks.push(CallKind::Resync),
            Resync::AfterMissOnceMore | Resync::AfterMiss => tasks.push(CallKind::ResyncAfterMiss),
        }
        tasks
    }

    pub(super) fn begin(&mut self, task: CallKind) {
        self.state = State::Calling;
        match task {
            CallKind::Resync | CallKind::ResyncAfterMiss => {
                (self.resync, self.epoch) = (Resync::NotOwed, self.epoch.saturating_add(1));
            }
            CallKind::Drain => self.owes_drain = false,
            _ => {}
        }
        if self.resync == Resync::AfterMissOnceMore {
            self.resync = Resync::AfterMiss;
        }
    }

    pub(super) fn succeeded(&mut self) {
        (self.state, self.failures) = (State::Idle, 0);
    }

    /// `wait` gives the wait that so many failures in a row have earned.
    pub(super) fn failed(&mut self, now: Instant, wait: impl FnOnce(u32) -> Duration) {
        self.failures = self.failures.saturating_add(1);
        self.state = match self.state {
            State::Hurried => State::Idle,
            _ => State::Waiting(now + wait(self.failures)),
        };
    }

    pub(super) fn lacks_news(&self) -> bool {
        self.lacks_news
    }

    /// Another listing may have missed something during the resync.
    pub(super) fn resynced_after_miss(&mut self) {
        self.lacks_news = self.resync > Resync::Owed;
    }

    pub(super) fn resync_after_miss_failed(&mut self) {
        self.resync = self.resync.max(Resync::AfterMissOnceMore);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn after_a_failure_nothing_is_claimed_until_the_wait_and_a_resync_are_over() {
        let (mut order, now) = (CallOrder::default(), Instant::now());
        order.begin(CallKind::Claim);
        assert_eq!(order.tasks(now), []);
        order.failed(now, |_| SECOND);
        order.owe_resync();
        assert_eq!(order.tasks(now), []);
        assert_eq!(order.tasks(now + SECOND), [CallKind::Release, CallKind::Resync]);
        order.begin(CallKind::Resync);
        order.succeeded();
        assert!(order.tasks(now + SECOND).contains(&CallKind::Claim) && order.epoch() == 1);
    }

    #[test]
    fn a_resync_after_a_miss_comes_first_and_takes_turns_if_it_fails() {
        let (mut order, now) = (CallOrder::default(), Instant::now());
        order.failed(now, |_| SECOND);
        order.missed();
        let mut made = Vec::new();
        for _ in 0..4 {
            let task = order.tasks(now)[0];
            order.begin(task);
            order.failed(now, |_| Duration::ZERO);
            if task == CallKind::ResyncAfterMiss {
                order.resync_after_miss_failed();
            }
            made.push(task);
        }
        assert_eq!(made, [CallKind::ResyncAfterMiss, CallKind::Release].repeat(2));
    }
}
