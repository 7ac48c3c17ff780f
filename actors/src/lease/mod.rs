//! The lease: one for each replica, which keeps all its claims.
//!
//! The database is the authority on expiry: a lease lasts one TTL from its last renewal, on the
//! database's clock. The holder cannot see that clock, so it counts on its own monotonic one from
//! *before* it sent the renewal, which can only err on the early side. It adds any time that
//! the machine has slept.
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
//!
//! The [`LeaseKeeper`] renews it apart from the actors, so that nothing they do can delay that. But
//! a lease is never renewed for work that nobody does. Renewals end when the Manager is dropped, and
//! when the actors have not run for a minute, or for two TTLs if that is longer.
//!
//! With a `crash_grace`, another replica may end the lease sooner. [`sessions`] has the holder's part in that.

mod clock;
mod keeper;
mod pause;
mod sessions;

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::Instant;

pub use self::keeper::LeaseKeeper;
pub(crate) use self::keeper::{KeeperHandle, Notice, Renewals};
use self::pause::PassPause;
use crate::model::LeaseId;
use crate::store::Grant;

/// A lease, and how long its holder may trust it.
#[derive(Debug)]
pub struct Lease {
    /// Its id.
    pub id: LeaseId,
    /// The mark on its transactions.
    pub tag: String,
    ttl: Duration,
    origin: Instant,
    /// Reads how long the machine has slept so far.
    slept: fn() -> Duration,
    /// Microseconds from `origin` until passes must have stopped, plus what `slept` gave as the last
    /// renewal was sent. Zero once it has lapsed.
    trusted: AtomicU64,
    /// Microseconds from `origin` until the actors last took in the outcome of a renewal.
    attended: AtomicU64,
    // The rest is used only with a `crash_grace`.
    pub(crate) pause: PassPause,
    /// The highest number of a session of its own that a reconcile has found gone, or 0.
    session_found_gone: watch::Sender<u64>,
    renewal_wanted: Notify,
}

/// When a lease or a renewal was asked for, and how long the machine had slept by then.
#[derive(Clone, Copy)]
struct Sent {
    at: Instant,
    slept: Duration,
}

impl Sent {
    fn now() -> Self {
        Self { slept: clock::slept(), at: Instant::now() }
    }
}

impl Lease {
    /// A lease that was asked for at `sent`.
    pub fn new(grant: Grant, ttl: Duration, sent: Instant) -> Self {
        Self::asked_for(grant, ttl, Sent { at: sent, ..Sent::now() })
    }

    fn asked_for(Grant { id, tag }: Grant, ttl: Duration, sent: Sent) -> Self {
        let (trusted, attended) = (micros(sent.slept + ttl * 9 / 10).into(), 0.into());
        let (pause, session_found_gone, renewal_wanted) = Default::default();
        Self {
            id,
            tag,
            ttl,
            origin: sent.at,
            slept: clock::slept,
            trusted,
            attended,
            pause,
            session_found_gone,
            renewal_wanted,
        }
    }

    /// When passes must have stopped, unless a renewal comes first.
    pub(crate) fn deadline(&self) -> Instant {
        let trusted = Duration::from_micros(self.trusted.load(Ordering::Acquire));
        self.origin + trusted.saturating_sub((self.slept)())
    }

    pub(crate) fn is_live(&self) -> bool {
        Instant::now() < self.deadline()
    }

    /// Stops every pass under this lease at its next poll.
    pub(crate) fn lapse(&self) {
        self.trusted.store(0, Ordering::Release);
        // Paused passes wake up, and find that they must stop.
        self.pause.end();
    }

    /// Tells the keeper that the server no longer has the session with this number.
    pub(crate) fn note_session_gone(&self, number: u64) {
        self.session_found_gone.send_modify(|gone| *gone = number.max(*gone));
    }

    /// Has the keeper of a lease with a `crash_grace` renew it now.
    pub(crate) fn renew_soon(&self) {
        self.renewal_wanted.notify_one();
    }

    fn give_up_at(&self) -> Instant {
        self.deadline().checked_sub(self.ttl / 10).unwrap_or(self.origin)
    }

    /// Takes in a confirmed renewal, unless it comes too late to be trusted.
    fn extend(&self, sent: Sent) -> bool {
        let extended = micros(sent.at - self.origin + sent.slept + self.ttl * 9 / 10);
        // Another thread may make it lapse at this very moment, and that must stand.
        let unless_lapsed = |trusted| (trusted > 0).then_some(extended);
        Instant::now() < self.give_up_at()
            && self
                .trusted
                .fetch_update(Ordering::Release, Ordering::Acquire, unless_lapsed)
                .is_ok()
    }

    /// Notes that the actors are running.
    pub(crate) fn attend(&self) {
        self.attended.store(micros(self.origin.elapsed()), Ordering::Relaxed);
    }

    /// How long ago the actors were last known to run.
    fn unattended_for(&self) -> Duration {
        (self.origin + Duration::from_micros(self.attended.load(Ordering::Relaxed))).elapsed()
    }
}

fn micros(duration: Duration) -> u64 {
    u64::try_from(duration.as_micros()).unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    fn lease() -> Lease {
        let grant = Grant { id: LeaseId(1), tag: String::new() };
        Lease::new(grant, Duration::from_secs(30), Instant::now())
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_reply_counts_from_when_the_renewal_was_sent() {
        let lease = lease();
        sleep(Duration::from_secs(10)).await;
        let sent = Sent::now();
        sleep(Duration::from_secs(4)).await;
        assert!(lease.extend(sent));
        assert_eq!(lease.deadline(), sent.at + Duration::from_secs(27));
    }

    #[tokio::test(start_paused = true)]
    async fn time_asleep_counts_against_the_lease_until_the_next_renewal() {
        let (mut lease, at) = (lease(), Instant::now());
        lease.slept = || Duration::from_secs(20);
        assert_eq!(lease.deadline(), at + Duration::from_secs(7));
        assert!(lease.extend(Sent { at, slept: Duration::from_secs(20) }));
        assert_eq!(lease.deadline(), at + Duration::from_secs(27));

        lease.slept = || Duration::from_secs(3600);
        assert!(!lease.is_live());
        assert!(!lease.extend(Sent { at, slept: Duration::from_secs(3600) }));
    }

    #[tokio::test(start_paused = true)]
    async fn a_lease_that_was_given_up_never_revives() {
        let late = lease();
        sleep(Duration::from_secs(24)).await;
        assert!(!late.extend(Sent::now()));

        let lapsed = lease();
        lapsed.lapse();
        assert!(!lapsed.extend(Sent::now()));
        assert!(!lapsed.is_live());
    }
}
