//! When a surplus may be given up.
//!
//! Moving a row costs a restart of its worker, so it waits until the members have stayed the same
//! for a while. A dead replica's lease looks live for a whole TTL, so it then also waits until
//! every member has renewed.

use std::time::Duration;

use tokio::time::Instant;

use super::backoff::PATIENCE;
use crate::RetryPolicy;
use crate::store::{LeaseId, Member};

/// A member is given rows only once it has renewed this often. Its first renewal falls about when
/// the wait ends, so that alone would pass a replica that crashes soon after, every other time.
const TRIED: u64 = 2;

/// The longest wait between two tries to hand rows to a replica that does not take them.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

#[derive(Debug, Default)]
pub(super) struct Settle {
    members: Vec<LeaseId>,
    still_since: Option<Instant>,
    /// Each member's renewals when the wait for the next ones began.
    renewals: Option<Vec<u64>>,
    /// When all the members were last shown to be alive.
    proven: Option<Instant>,
    last_shed: Option<Instant>,
    setbacks: u32,
}

impl Settle {
    pub(super) fn observe(&mut self, members: &[Member], now: Instant) {
        let leases = members.iter().map(|member| member.lease);
        if self.still_since.is_none() || !leases.clone().eq(self.members.iter().copied()) {
            *self = Self { members: leases.collect(), still_since: Some(now), ..Self::default() };
        }
    }

    /// Whether to give a surplus up now. `members` must be fresh, and observed.
    pub(super) fn allows(
        &mut self,
        members: &[Member],
        now: Instant,
        delay: Duration,
        ttl: Duration,
    ) -> bool {
        let wait =
            RetryPolicy::new(delay, LONGEST_WAIT.max(delay)).delay(self.setbacks.saturating_add(1));
        if self.still_since.is_none_or(|since| now < since + wait) {
            return false;
        }
        let current = || members.iter().map(|member| member.renewals);
        let before = self.renewals.get_or_insert_with(|| current().collect());
        if current()
            .zip(before.iter())
            .all(|(current, &before)| current > before && current >= TRIED)
        {
            *before = current().collect();
            self.proven = Some(now);
        }
        self.proven.is_some_and(|proven| now < proven + ttl / 2)
    }

    /// There is no surplus, so the next one needs renewals of its own.
    pub(super) fn rest(&mut self) {
        self.renewals = None;
        self.proven = None;
    }

    pub(super) fn shed(&mut self, now: Instant) {
        self.last_shed = Some(now);
    }

    /// A slot was taken for want of anyone else. Soon after shedding, that means that the heir
    /// does not take rows, and each new try would leave them unheld for a moment.
    pub(super) fn took_back(&mut self, now: Instant) {
        if self.last_shed.take().is_some_and(|shed| now < shed + PATIENCE * 3) {
            self.setbacks = self.setbacks.saturating_add(1);
            self.still_since = Some(now);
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
            let member = |(lease, &renewals)| Member {
                lease: LeaseId(lease),
                renewals,
                kinds: vec![],
                pinned: vec![],
                held: [].into(),
            };
            let members: Vec<_> = (0..).zip(renewals).map(member).collect();
            let now = self.1 + Duration::from_secs(at);
            self.0.observe(&members, now);
            self.0.allows(&members, now, Duration::from_secs(10), Duration::from_secs(30))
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
    fn a_member_that_stops_renewing_ends_the_shedding() {
        assert!(!settled().allows(36, &[4, 2]));
    }

    #[test]
    fn rows_that_come_back_double_the_wait() {
        let mut bench = settled();
        bench.0.shed(bench.1 + Duration::from_secs(20));
        bench.0.took_back(bench.1 + Duration::from_secs(22));
        assert!(!bench.allows(33, &[3, 3]));
        assert!(!bench.allows(42, &[4, 4]));
        assert!(bench.allows(52, &[5, 5]));
    }
}
