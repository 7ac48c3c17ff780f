//! The other replicas' side of `crash_grace`: ending the lease of a replica whose session has gone.
//!
//! A replica must see a session open, then gone, and then still gone when its holder's grace has
//! passed, all from one [`ObserverConnection`]. An event that closes every connection closes its own too,
//! so it ends no lease, in whatever order the replicas come back.
//!
//! The first two looks come with reconciles. A standby makes none, and so looks on a timer. The
//! last look has a timer of its own, and is the statement that ends the lease.

use std::collections::BTreeMap;

use actix::prelude::*;
use tokio::time::Instant;

use super::Manager;
use super::reconcile::Notified;
use crate::ReplicaState;
use crate::model::{LeaseId, earliest};
use crate::store::{Notification, ObserverConnection, SessionState, SessionStates};

#[derive(Default)]
pub(super) struct CrashWatch {
    observer: Option<ObserverConnection>,
    /// The leases whose present sessions it has seen open.
    watched: BTreeMap<LeaseId, Watched>,
    /// When a standby next looks, unless a listing comes first.
    next_look: Option<Instant>,
    is_looking: bool,
}

struct Watched {
    number: u64,
    /// When its grace ends, once it has been seen gone.
    grace_ends: Option<Instant>,
    /// Whether a last look has been sent since the latest session.
    is_tried: bool,
}

impl CrashWatch {
    /// Takes in a look. `now` must be after its answer came, so that no grace is cut short.
    fn saw(&mut self, observer: ObserverConnection, sessions: &[SessionState], now: Instant) {
        let mut earlier = std::mem::take(&mut self.watched);
        if self.observer.as_ref() != Some(&observer) {
            earlier.clear();
        }
        self.observer = Some(observer);
        for &SessionState { lease, number, grace, is_open } in sessions {
            let grace_ends = match earlier.remove(&lease).filter(|seen| seen.number == number) {
                _ if is_open => None,
                Some(seen) => seen.grace_ends.or(now.checked_add(grace)),
                None => continue,
            };
            self.watched.insert(lease, Watched { number, grace_ends, is_tried: false });
        }
    }

    /// The leases and sessions whose last look is due. One that fails is due again after the next look.
    fn take_due(&mut self, now: Instant) -> Vec<(ObserverConnection, LeaseId, u64)> {
        let Some(observer) = &self.observer else { return Vec::new() };
        let due =
            self.watched.iter_mut().filter(|(_, seen)| seen.due().is_some_and(|at| at <= now));
        due.map(|(&lease, seen)| {
            seen.is_tried = true;
            (observer.clone(), lease, seen.number)
        })
        .collect()
    }

    fn next_due(&self) -> Option<Instant> {
        self.watched.values().filter_map(Watched::due).min()
    }
}

impl Watched {
    fn due(&self) -> Option<Instant> {
        self.grace_ends.filter(|_| !self.is_tried)
    }
}

impl Manager {
    pub(super) fn take_session_states(
        &mut self,
        SessionStates { observer, mut sessions }: SessionStates,
    ) {
        let (replica, now) = (&self.replica, Instant::now());
        if let Some(lease) = &self.lease {
            // The server may have closed this replica's own session without its hearing of that.
            for own in sessions.extract_if(.., |seen| seen.lease == lease.id) {
                if !own.is_open {
                    lease.note_session_gone(own.number);
                }
            }
        }
        self.crash_watch.saw(observer, &sessions, now);
        self.crash_watch.next_look = Some(now + replica.jitter(replica.config.reconcile_interval));
    }

    /// Sends the looks that are due, and sets the alarm for the next.
    pub(super) fn step_crash_watch(&mut self, ctx: &mut Context<Self>) {
        if self.replica.config.crash_grace.is_none() {
            return;
        }
        let now = Instant::now();
        for (observer, lease, number) in self.crash_watch.take_due(now) {
            self.look_a_last_time(observer, lease, number, ctx);
        }
        let looks = self.state == ReplicaState::Standby && !self.crash_watch.is_looking;
        let mut next_look = looks.then(|| self.crash_watch.next_look.unwrap_or(now));
        if next_look.take_if(|at| *at <= now).is_some() {
            self.look_from_standby(ctx);
        }
        if let Some(at) = earliest([self.crash_watch.next_due(), next_look]) {
            self.alarm.set(at, ctx);
        }
    }

    fn look_from_standby(&mut self, ctx: &mut Context<Self>) {
        self.crash_watch.is_looking = true;
        let store = self.replica.store.clone();
        let look = async move { store.read_sessions().await };
        ctx.spawn(look.into_actor(self).map(|answer, this, ctx| {
            let (replica, now) = (this.replica.clone(), Instant::now());
            this.crash_watch.is_looking = false;
            match answer {
                Ok(Some(session_states)) => this.take_session_states(session_states),
                // It is behind a pooler, and will most likely stay there.
                Ok(None) => this.crash_watch.next_look = Some(now + replica.runner.retry_delay),
                Err(error) => {
                    tracing::debug!(replica = replica.name, %error, "cannot look at the sessions");
                    let wait = replica.jitter(replica.config.reconcile_interval);
                    this.crash_watch.next_look = Some(now + wait);
                }
            }
            this.step_crash_watch(ctx);
        }));
    }

    fn look_a_last_time(
        &mut self,
        observer: ObserverConnection,
        lease: LeaseId,
        number: u64,
        ctx: &mut Context<Self>,
    ) {
        let store = self.replica.store.clone();
        let look = async move { store.end_lease_if_session_closed(&observer, lease, number).await };
        ctx.spawn(look.into_actor(self).map(move |answer, this, ctx| {
            let (replica, replica_id) = (&this.replica.name, lease.0);
            match answer {
                Ok(true) => {
                    tracing::info!(replica, replica_id, "ended a lease whose session had closed");
                    // A replica that does not listen would wait for its next reconcile.
                    ctx.notify(Notified(Notification::Change));
                }
                Ok(false) => {}
                Err(error) => tracing::debug!(replica, replica_id, %error, "cannot end a lease"),
            }
        }));
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const GRACE: Duration = Duration::from_secs(3);

    /// Each look is of a connection, a session's number and whether that is open, and they are a
    /// second apart. Returns the second at which the last look is due.
    fn last_look_after(looks: &[(u64, u64, bool)]) -> Option<u64> {
        let (mut watch, began) = (CrashWatch::default(), Instant::now());
        for (second, &(connection, number, is_open)) in (0..).zip(looks) {
            let observer = ObserverConnection { connection, server_run: "run".into() };
            let session = SessionState { lease: LeaseId(1), number, grace: GRACE, is_open };
            watch.saw(observer, &[session], began + Duration::from_secs(second));
        }
        watch.next_due().map(|at| (at - began).as_secs())
    }

    #[test]
    fn the_grace_counts_from_the_first_look_that_finds_the_session_gone() {
        assert_eq!(last_look_after(&[(1, 1, true), (1, 1, true)]), None);
        assert_eq!(last_look_after(&[(1, 1, true), (1, 1, false), (1, 1, false)]), Some(4));
    }

    #[test]
    fn a_session_that_was_never_seen_open_is_not_watched() {
        assert_eq!(last_look_after(&[(1, 1, false), (1, 1, false)]), None);
        assert_eq!(last_look_after(&[(1, 1, true), (1, 2, false)]), None);
    }

    #[test]
    fn looks_from_two_connections_do_not_add_up() {
        assert_eq!(last_look_after(&[(1, 1, true), (2, 1, false)]), None);
        assert_eq!(last_look_after(&[(1, 1, true), (1, 1, false), (2, 1, false)]), None);
    }
}
