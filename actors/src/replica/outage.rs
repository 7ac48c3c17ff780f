//! Tells one outage from the many failed statements that it causes.

use std::time::Duration;

use tokio::time::Instant;

use crate::Error;

/// The most causes that one outage logs, so that errors whose text varies cannot flood the log.
const MOST_CAUSES: usize = 8;

/// The parts of a replica that talk to the database independently.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Lane {
    Lease,
    Reconcile,
    Claims,
    /// Whichever part needs another connection, the passes included.
    NewConnections,
}

/// An outage lasts from the first failure until every lane that failed has succeeded again.
#[derive(Debug, Default)]
pub(crate) struct Outage {
    failing: [bool; 4],
    since: Option<Instant>,
    causes: Vec<Error>,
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

    /// Notes a failure's cause. Returns whether it is a refusal that this outage has not had yet, as
    /// when the server is back and its schema is not.
    pub(crate) fn note_cause(&mut self, error: &Error) -> bool {
        let is_new = !matches!(error, Error::Unavailable(_))
            && self.causes.len() < MOST_CAUSES
            && !self.causes.contains(error);
        if is_new {
            self.causes.push(error.clone());
        }
        is_new
    }

    /// Returns how long the outage lasted, if this success ends one.
    pub(crate) fn succeeded(&mut self, lane: Lane, now: Instant) -> Option<Duration> {
        self.failing[lane as usize] = false;
        let since = self.since.take_if(|_| !self.failing.contains(&true))?;
        self.causes.clear();
        Some(now - since)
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

    #[test]
    fn each_refusal_is_new_once_in_an_outage() {
        let (mut outage, now) = (Outage::default(), Instant::now());
        let refusal = |number: usize| Error::Schema(number.to_string());
        for _ in 0..2 {
            outage.failed(Lane::Lease, now);
            assert!(!outage.note_cause(&Error::Unavailable("no answer".into())));
            assert!(outage.note_cause(&refusal(0)));
            assert!(!outage.note_cause(&refusal(0)));
            let logged = (1..100).filter(|&number| outage.note_cause(&refusal(number))).count();
            assert_eq!(logged, MOST_CAUSES - 1);
            outage.succeeded(Lane::Lease, now);
        }
    }
}
