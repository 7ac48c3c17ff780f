//! The values and the trait with which the [`Store`](crate::store::Store) serves `crash_grace`.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use crate::Error;
use crate::model::LeaseId;

/// The calls behind `crash_grace`.
#[async_trait(?Send)]
pub trait SessionStore {
    /// A session for the renewals of a replica with a `crash_grace`. It is the connection that
    /// [`renew`](super::LeaseStore::renew) would use, if that is open.
    async fn open_session(&self) -> Result<Rc<dyn Session>, Error>;

    /// Looks at the leases' sessions, as a reconcile can. `None` behind a pooler.
    async fn read_sessions(&self) -> Result<Option<SessionStates>, Error>;

    /// Ends a live lease, and frees its claims as a sweep does, if the session with this number is
    /// its recorded one and is gone, and the store still looks from `observer`. Returns whether it did.
    async fn end_lease_if_session_closed(
        &self,
        observer: &ObserverConnection,
        lease: LeaseId,
        number: u64,
    ) -> Result<bool, Error>;
}

/// A connection on which a replica renews its lease, and whose end other replicas can see.
///
/// It stays open after a call that failed or was dropped. Dropping it closes it.
#[async_trait(?Send)]
pub trait Session {
    /// Whether it leads straight to the server. Behind a pooler, its end proves nothing.
    fn is_direct(&self) -> bool;

    /// Whether it should be replaced, as it may lead to a server that is no longer the primary.
    fn is_retired(&self) -> bool;

    /// Renews the lease as [`LeaseStore::renew`](crate::store::LeaseStore::renew) does, and records this
    /// session in it, unless one with a higher number is recorded. Numbers begin at 1, and no two
    /// sessions of a lease may have the same. A session with no `grace` is not watched.
    async fn renew(
        &self,
        lease: LeaseId,
        number: u64,
        grace: Option<Duration>,
    ) -> Result<bool, Error>;

    /// Waits until it has closed, even if it is idle.
    async fn closed(&self);
}

/// One look at the sessions that the live leases have recorded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SessionStates {
    /// Where the look was made from.
    pub observer: ObserverConnection,
    /// One for each lease whose session is watched.
    pub sessions: Vec<SessionState>,
}

/// Where a replica looks from. Looks from different ones say nothing when taken together.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ObserverConnection {
    /// Names its own connection.
    pub connection: u64,
    /// Changes whenever the database may have gone back in time.
    pub server_run: Arc<str>,
}

/// What a look found of one lease's session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionState {
    /// The lease.
    pub lease: LeaseId,
    /// The number of the session that it has recorded.
    pub number: u64,
    /// Its holder's `crash_grace`.
    pub grace: Duration,
    /// Whether the server still has that session.
    pub is_open: bool,
}
