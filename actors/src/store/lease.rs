//! Taking, keeping and ending a lease.

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;

use super::HealthNote;
use crate::Error;
use crate::model::{Labels, LeaseId};

/// The calls about a lease.
#[async_trait(?Send)]
pub trait LeaseStore {
    /// Takes a new lease. Marks `candidate.replaces`, if any, as by [`drain`](Self::drain).
    async fn join(&self, candidate: &Candidate) -> Result<Grant, Error>;

    /// Extends a lease by its TTL, on a connection that nothing else uses. Returns `false`, and
    /// changes nothing, if the lease has expired.
    async fn renew(&self, lease: LeaseId) -> Result<bool, Error>;

    /// Sweeps expired leases, and creates the scope's manager row if it is missing. Then makes the lease
    /// active if that row's target has room for it, and otherwise a standby. Those that have been active
    /// longest keep their places.
    async fn claim_manager(&self, lease: LeaseId) -> Result<Standing, Error>;

    /// Replaces a lease's [note](super::Member::health), which is news of the members.
    async fn publish_health(&self, lease: LeaseId, note: &HealthNote) -> Result<(), Error>;

    /// Takes a lease out of the members, and grants it no more claims.
    async fn drain(&self, lease: LeaseId) -> Result<(), Error>;

    /// Ends a lease now and frees its claims. A sweep frees those that are locked, or too many.
    async fn leave(&self, lease: LeaseId) -> Result<(), Error>;
}

/// A replica that asks for a lease.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Candidate {
    /// A label for people. It need not be unique.
    pub name: String,
    /// The scope whose chain it lists.
    pub scope: String,
    /// The kinds that it runs.
    pub kinds: Vec<String>,
    /// Those of its kinds that it does not give up for balance.
    pub pinned: Vec<String>,
    /// Those of its kinds that are on demand. A kind is so from when such a lease is taken, until
    /// live leases run the kind and none of them has it on demand.
    pub on_demand: Vec<String>,
    /// Its labels.
    pub labels: Labels,
    /// Its size against other replicas.
    pub size: u32,
    /// The most weight that it claims, for the kinds that have such a ceiling.
    pub ceilings: BTreeMap<String, u64>,
    /// How long the lease lasts without a renewal.
    pub ttl: Duration,
    /// The lease that this replica gave up on.
    pub replaces: Option<LeaseId>,
}

/// A new lease.
#[derive(Clone, Debug)]
pub struct Grant {
    /// Its id.
    pub id: LeaseId,
    /// Marks its transactions, uniquely on the server, so that a sweep can end them.
    pub tag: String,
}

/// Where a lease stands with its scope's manager row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// It is active, and the row has room for it.
    Managing,
    /// It is not active, or the row has no room for it.
    Unclaimed,
    /// It was told to drain.
    Draining,
    /// The lease has expired.
    Expired,
}
