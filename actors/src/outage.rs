//! Tells one outage from the many failed statements that it causes.

use std::time::Duration;

use tokio::time::Instant;

/// The parts of a replica that talk to the database independently.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Lane {
    Lease,
    Reconcile,
    Claims,
}

/// An outage lasts from the first failure until every lane that failed has succeeded again.
#[derive(Debug, Default)]
pub(crate) struct Outage {
    failing: [bool; 3],
    since: Option<Instant>,
}

impl Outage {
    pub(crate) fn is_under_way(&self) -> bool {
        self.since.is_some()
    }

    /// Returns whether this failure begins an outage.
    pub(crate) fn failed(&mut self, lane: Lane, now: Instant) -> bool {
        self.failing[lane as usize] = true;
        let begins = self.since.is_none();
        self.since.get_or_insert(now);
        begins
    }

    /// Returns how long the outage lasted, if this success ends one.
    pub(crate) fn succeeded(&mut self, lane: Lane, now: Instant) -> Option<Duration> {
        self.failing[lane as usize] = false;
        self.since.take_if(|_| !self.failing.contains(&true)).map(|since| now - since)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outage_begins_once_and_ends_with_the_last_lane() {
        let (mut outage, now) = (Outage::default(), Instant::now());
        let later = now + Duration::from_secs(3);
        assert_eq!(outage.succeeded(Lane::Lease, now), None);
        assert!(outage.failed(Lane::Lease, now));
        assert!(!outage.failed(Lane::Reconcile, now));
        assert_eq!(outage.succeeded(Lane::Lease, later), None);
        assert_eq!(outage.succeeded(Lane::Reconcile, later), Some(Duration::from_secs(3)));
    }
}
