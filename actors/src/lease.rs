//! The lease: one for each replica, which keeps all its claims.
//!
//! The database is the authority on expiry: a lease lasts one TTL from its last renewal, on the
//! database's clock. The holder cannot see that clock, so it counts on its own monotonic one from
//! *before* it sent the renewal, which can only err on the early side.
//!
//! | Time since a confirmed renewal was sent | What happens |
//! | --- | --- |
//! | a third of the TTL | The next renewal is sent. One that fails or hangs is tried again. |
//! | 80% | The holder gives the lease up for good, and tells its passes to stop. |
//! | 90% | No pass is polled again. Each checks this itself, so it holds if the actors are late. |
//! | 100% or later | Another replica's sweep frees the claims. |
//!
//! A lease that was given up, or that the database calls expired, never revives. The replica takes
//! a new one and claims afresh.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use crate::Error;
use crate::outage::Lane;
use crate::replica::Replica;
use crate::store::{Grant, LeaseId};

/// A lease, and how long its holder may trust it.
#[derive(Debug)]
pub struct Lease {
    /// Its id.
    pub id: LeaseId,
    /// The mark on its transactions.
    pub tag: String,
    ttl: Duration,
    origin: Instant,
    /// Microseconds from `origin` until passes must have stopped. Zero once it has lapsed.
    trusted: AtomicU64,
}

impl Lease {
    /// A lease that was asked for at `sent`.
    pub fn new(Grant { id, tag }: Grant, ttl: Duration, sent: Instant) -> Self {
        Self { id, tag, ttl, origin: sent, trusted: AtomicU64::new(micros(ttl * 9 / 10)) }
    }

    /// When passes must have stopped, unless a renewal comes first.
    pub(crate) fn deadline(&self) -> Instant {
        self.origin + Duration::from_micros(self.trusted.load(Ordering::Acquire))
    }

    pub(crate) fn is_live(&self) -> bool {
        Instant::now() < self.deadline()
    }

    /// Stops every pass under this lease at its next poll.
    pub(crate) fn lapse(&self) {
        self.trusted.store(0, Ordering::Release);
    }

    fn give_up_at(&self) -> Instant {
        self.deadline().checked_sub(self.ttl / 10).unwrap_or(self.origin)
    }

    /// Takes in a confirmed renewal, unless it comes too late to be trusted.
    fn extend(&self, sent: Instant) -> bool {
        let in_time = Instant::now() < self.give_up_at();
        if in_time {
            self.trusted.store(micros(sent - self.origin + self.ttl * 9 / 10), Ordering::Release);
        }
        in_time
    }
}

fn micros(duration: Duration) -> u64 {
    u64::try_from(duration.as_micros()).unwrap_or(u64::MAX)
}

/// Asks for a lease once.
pub(crate) async fn take(
    replica: &Replica,
    replaces: Option<LeaseId>,
) -> Result<Arc<Lease>, Error> {
    let candidate = replica.candidate(replaces);
    let sent = Instant::now();
    let grant = replica.store.join(&candidate).await?;
    Ok(Arc::new(Lease::new(grant, candidate.ttl, sent)))
}

/// Takes a lease in place of a lost one, however long that takes.
pub(crate) async fn replace(replica: Rc<Replica>, lost: LeaseId) -> Arc<Lease> {
    let mut failures = 0_u32;
    loop {
        // Waiting even at first spreads out replicas that lost their leases together.
        sleep(replica.backoff(&replica.config.database_retry, failures)).await;
        match replica.observe(Lane::Lease, take(&replica, Some(lost)).await) {
            Ok(lease) => return lease,
            Err(_) => failures = failures.saturating_add(1),
        }
    }
}

/// Renews a lease, and returns when it is lost.
pub(crate) async fn keep(replica: Rc<Replica>, lease: Arc<Lease>) {
    let mut sent = lease.origin;
    loop {
        sleep_until(sent + replica.jitter(lease.ttl / 3).min(lease.ttl * 2 / 5)).await;
        match timeout_at(lease.give_up_at(), renew(&replica, &lease)).await {
            Ok(Some(at)) if lease.extend(at) => sent = at,
            Ok(None) => return lease.lapse(),
            _ => return,
        }
    }
}

/// Tries until the database answers. Returns when the confirmed renewal was sent, or `None` if
/// the lease has expired.
async fn renew(replica: &Replica, lease: &Lease) -> Option<Instant> {
    // Short enough to leave time for two more attempts on fresh connections.
    let patience = (lease.ttl / 6).min(Duration::from_secs(10));
    let mut failures = 0_u32;
    loop {
        let sent = Instant::now();
        let answer = timeout(patience, replica.store.renew(lease.id)).await.unwrap_or_else(|_| {
            Err(Error::Unavailable(format!("no answer to a lease renewal in {patience:?}")))
        });
        if let Ok(renewed) = replica.observe(Lane::Lease, answer) {
            replica.metrics.renewed.increment(renewed.into());
            return renewed.then_some(sent);
        }
        replica.metrics.renewal_failed.increment(1);
        failures = failures.saturating_add(1);
        let wait = replica.backoff(&replica.config.database_retry, failures);
        sleep_until(sent + wait.min(lease.ttl / 20)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lease() -> Lease {
        let grant = Grant { id: LeaseId(1), tag: String::new() };
        Lease::new(grant, Duration::from_secs(30), Instant::now())
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_reply_counts_from_when_the_renewal_was_sent() {
        let lease = lease();
        sleep(Duration::from_secs(10)).await;
        let sent = Instant::now();
        sleep(Duration::from_secs(4)).await;
        assert!(lease.extend(sent));
        assert_eq!(lease.deadline(), sent + Duration::from_secs(27));
    }

    #[tokio::test(start_paused = true)]
    async fn a_lease_that_was_given_up_never_revives() {
        let late = lease();
        sleep(Duration::from_secs(24)).await;
        assert!(!late.extend(Instant::now()));

        let lapsed = lease();
        lapsed.lapse();
        assert!(!lapsed.extend(Instant::now()));
        assert!(!lapsed.is_live());
    }
}
