//! Whether the fleet has been steady for long enough to move rows for balance.
//!
//! Moving a row costs a restart of its worker, so that waits until the peers have stayed the same
//! for a while. A dead replica's lease looks live for a whole TTL, so it then also waits until every
//! peer has renewed.

use std::time::Duration;

use tokio::time::Instant;

use crate::RetryPolicy;
use crate::model::LeaseId;
use crate::store::OFFER_TIME;

/// A peer is given rows only once it has renewed this often. Its first renewal falls about when the
/// wait ends, so that alone would pass a replica that crashes soon after, every other time.
const MIN_RENEWALS: u64 = 2;

/// The longest wait between two tries to hand rows to a replica that does not take them.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

#[derive(Debug, Default)]
pub(super) struct Settle {
    peers: Vec<LeaseId>,
    steady_since: Option<Instant>,
    /// Each peer's renewals when the wait for the next ones began.
    renewals: Option<Vec<u64>>,
    /// When all the peers were last shown to be alive.
    all_alive_at: Option<Instant>,
    last_gave: Option<Instant>,
    /// How often rows that were given up have not been taken. Each time doubles the wait.
    setbacks: u32,
}

impl Settle {
    /// Returns whether the peers are others than before.
    pub(super) fn observe(&mut self, peers: &[LeaseId], now: Instant) -> bool {
        let changed = self.steady_since.is_none() || peers != self.peers;
        if changed {
            *self = Self { peers: peers.to_vec(), steady_since: Some(now), ..Self::default() };
        }
        changed
    }

    /// Whether rows may be given up now. `renewals` are those of the observed peers, just read.
    pub(super) fn allows(
        &mut self,
        renewals: &[u64],
        now: Instant,
        delay: Duration,
        ttl: Duration,
    ) -> bool {
        let wait =
            RetryPolicy::new(delay, LONGEST_WAIT.max(delay)).delay(self.setbacks.saturating_add(1));
        if self.steady_since.is_none_or(|since| now < since + wait) {
            return false;
        }
        let before = self.renewals.get_or_insert_with(|| renewals.to_vec());
        if renewals.iter().zip(&*before).all(|(&now, &before)| now > before && now >= MIN_RENEWALS)
        {
            renewals.clone_into(before);
            self.all_alive_at = Some(now);
        }
        self.all_alive_at.is_some_and(|at| now < at + ttl / 2)
    }

    /// There is nothing to give, so the next move needs renewals of its own.
    pub(super) fn rest(&mut self) {
        self.renewals = None;
        self.all_alive_at = None;
    }

    pub(super) fn gave(&mut self, now: Instant) {
        self.last_gave = Some(now);
    }

    /// Soon after giving, this means that the recipient does not take rows, and each new try would
    /// leave them unheld for a moment.
    pub(super) fn row_was_not_taken(&mut self, now: Instant) {
        if self.last_gave.take().is_some_and(|at| now < at + OFFER_TIME * 3) {
            self.setbacks = self.setbacks.saturating_add(1);
            self.steady_since = Some(now);
            self.rest();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Bench(Settle, Instant);

    impl Bench {
        fn allows(&mut self, at: u64, renewals: &[u64]) -> bool {
            let peers: Vec<_> = (0..renewals.len() as i64).map(LeaseId).collect();
            let now = self.1 + Duration::from_secs(at);
            self.0.observe(&peers, now);
            self.0.allows(renewals, now, Duration::from_secs(10), Duration::from_secs(30))
        }
    }

    fn settled() -> Bench {
        let mut bench = Bench(Settle::default(), Instant::now());
        assert!(!bench.allows(0, &[0, 0]));
        assert!(!bench.allows(10, &[1, 1]), "renewals within the delay do not count");
        assert!(!bench.allows(15, &[2, 1]));
        assert!(bench.allows(20, &[2, 2]));
        bench
    }

    #[test]
    fn a_new_member_starts_the_wait_again() {
        assert!(!settled().allows(21, &[3, 3, 0]));
    }

    #[test]
    fn a_first_renewal_is_not_enough() {
        let mut bench = Bench(Settle::default(), Instant::now());
        assert!(!bench.allows(0, &[5, 0]));
        assert!(!bench.allows(10, &[6, 0]));
        assert!(!bench.allows(12, &[7, 1]));
        assert!(bench.allows(21, &[7, 2]));
    }

    #[test]
    fn a_member_that_stops_renewing_ends_the_giving() {
        assert!(!settled().allows(36, &[4, 2]));
    }

    #[test]
    fn rows_that_come_back_double_the_wait() {
        let mut bench = settled();
        bench.0.gave(bench.1 + Duration::from_secs(20));
        bench.0.row_was_not_taken(bench.1 + Duration::from_secs(22));
        assert!(!bench.allows(33, &[3, 3]));
        assert!(!bench.allows(42, &[4, 4]));
        assert!(bench.allows(52, &[5, 5]));
    }
}
