//! The one trait through which the actors reach the database, and the values that cross it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::stream::LocalBoxStream;
use tokio::time::Instant;

use crate::Error;
use crate::command::Command;
use crate::pass::StopReason;
use crate::row::{Row, RowId, Token};

/// The database, as one replica uses it.
///
/// Every call ends, by a deadline of the store's own if need be. After an error, or when the
/// future is dropped, the outcome is unknown: the call may have taken effect, or may yet. So each
/// is safe to repeat, and harmless when it arrives late.
///
/// The database may go back in time, by a restore or a failover. Leases and claims are then lost or
/// revived, but no lease id, token or row id is issued twice, and the next listing has
/// [`missed`](Listing::missed) set.
#[async_trait(?Send)]
pub trait Store {
    /// Takes a new lease. Marks `candidate.replaces`, if any, as by [`drain`](Self::drain).
    async fn join(&self, candidate: &Candidate) -> Result<Grant, Error>;

    /// Extends a lease by its TTL, on a connection that nothing else uses. Returns `false`, and
    /// changes nothing, if the lease has expired.
    async fn renew(&self, lease: LeaseId) -> Result<bool, Error>;

    /// Takes a lease out of the members, frees its manager claim, and grants it no more claims.
    async fn drain(&self, lease: LeaseId) -> Result<(), Error>;

    /// Ends a lease now and frees its claims. A sweep frees those that are locked, or too many.
    async fn leave(&self, lease: LeaseId) -> Result<(), Error>;

    /// Sweeps expired leases, creates the scope's manager row if it is missing, frees the claims on
    /// its earlier lives and this lease's if surplus, and then claims it unless the target is filled.
    async fn claim_manager(&self, lease: LeaseId) -> Result<Standing, Error>;

    /// Sweeps expired leases and old history, then lists what changed in the lease's chain.
    ///
    /// A sweep frees a bounded number of claims and skips those that are locked, so it can take
    /// several. Fails with [`Error::Schema`] if the schema is missing or has gone back to an older
    /// version.
    async fn reconcile(&self, request: &Request) -> Result<Listing, Error>;

    /// Claims the lowest free slot of each row, taking rows with fewer holders first.
    ///
    /// A row is declined if its target is filled, if it is gone or suspended, if the lease holds
    /// it already, or if an earlier life of the row is still claimed. All are declined if the
    /// lease is expired or draining, or the epoch is stale. Declining neither locks nor writes.
    async fn claim(&self, attempt: &Attempt) -> Result<Granted, Error>;

    /// Voids the lease's claim attempts of earlier epochs that are still under way, and then
    /// reads its claims, apart from the one on the manager row.
    async fn resync(&self, lease: LeaseId, epoch: u32) -> Result<Vec<Claim>, Error>;

    /// The rows that a lease holds.
    async fn rows_held(&self, lease: LeaseId) -> Result<Vec<RowId>, Error>;

    /// Stores reports. One whose claim is gone is ignored, as is a record that a later one has
    /// overtaken.
    ///
    /// It is called while the pool's other calls are under way, and should not make them wait.
    async fn report(&self, reports: &[Report]) -> Result<(), Error>;

    /// Frees claims. Returns those that still stand, because a fenced transaction has them locked.
    async fn release(&self, claims: &[(Token, StopReason)]) -> Result<Vec<Token>, Error>;

    /// Changes rows, and returns how many.
    async fn apply(&self, command: &Command) -> Result<u64, Error>;

    /// Yields once when it begins to listen, and then whenever a reconcile may find something. It
    /// ends when the connection does. `None` if this replica only polls.
    fn listen(&self) -> Option<LocalBoxStream<'static, ()>>;
}

/// Names a lease. A later lease has a higher id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LeaseId(pub i64);

/// A replica that asks for a lease.
#[derive(Clone, Debug)]
pub struct Candidate {
    /// A label for people. It need not be unique.
    pub name: String,
    /// The scope whose chain it lists.
    pub scope: String,
    /// The kinds that it runs.
    pub kinds: Vec<String>,
    /// Those of its kinds that it does not give up for balance.
    pub pinned: Vec<String>,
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
    /// It has a claim on the row that is neither revoked nor surplus.
    Managing,
    /// It has no such claim.
    Unclaimed,
    /// It was told to drain.
    Draining,
    /// The lease has expired.
    Expired,
}

/// A point in the order of commits. Only the store that made it can read it, and it means nothing
/// once the server has been restarted, replaced or restored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mark(pub Arc<str>);

/// What a reconcile asks for.
#[derive(Clone, Debug)]
pub struct Request {
    /// Whose chain and kinds to list.
    pub lease: LeaseId,
    /// The mark of the last listing that was taken in.
    pub since: Option<Mark>,
    /// List every row, changed or not.
    pub all_rows: bool,
    /// List the members, changed or not.
    pub members: bool,
    /// History older than this is swept.
    pub history_retention: Duration,
}

/// What a reconcile found. The lists of ids may name rows outside the chain.
#[derive(Clone, Debug)]
pub struct Listing {
    /// Where the next reconcile goes on from.
    pub mark: Mark,
    /// Where the lease stands.
    pub standing: Standing,
    /// The store cannot tell what happened since the request's mark, or there was none. So it is
    /// whenever the database may have gone back in time.
    pub missed: bool,
    /// `rows` is the whole chain. So it is if that was asked for, or if something was missed.
    pub complete: bool,
    /// The rows among `changed` that are in the chain and of the lease's kinds.
    pub rows: Vec<Row>,
    /// Rows that were declared, changed or removed.
    pub changed: Vec<RowId>,
    /// Rows that had a claim freed, or a claim on an earlier life.
    pub freed: Vec<RowId>,
    /// Rows that were woken.
    pub woken: Vec<RowId>,
    /// The members by ascending lease: if asked for, if the listing is complete, or if they or
    /// their claims changed.
    pub members: Option<Vec<Member>>,
}

/// A live, managing replica of the same scope that is not draining.
#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize)]
pub struct Member {
    /// Its lease.
    #[serde(deserialize_with = "lease_id")]
    pub lease: LeaseId,
    /// How often it has renewed.
    pub renewals: u64,
    /// The kinds that it runs.
    pub kinds: Vec<String>,
    /// Those that it does not give up for balance.
    pub pinned: Vec<String>,
    /// How many slots it holds, by kind. A claim on a row with no limit is on no slot.
    pub held: BTreeMap<String, u64>,
}

fn lease_id<'de, D: serde::Deserializer<'de>>(input: D) -> Result<LeaseId, D::Error> {
    serde::Deserialize::deserialize(input).map(LeaseId)
}

/// One batch of claim attempts.
#[derive(Clone, Debug)]
pub struct Attempt {
    /// Who claims.
    pub lease: LeaseId,
    /// The epoch of the last [`Store::resync`], or 0.
    pub epoch: u32,
    /// The rows to try.
    pub rows: Vec<RowId>,
    /// Those of `rows` to take even without room. Rows with no limit always are.
    pub overdue: Vec<RowId>,
    /// How many more slots to take, by kind. Overdue rows come first and use room up.
    pub room: BTreeMap<Arc<str>, u64>,
}

/// The outcome of an [`Attempt`]. A row in neither list was declined.
#[derive(Clone, Debug, Default)]
pub struct Granted {
    /// The new claims.
    pub claims: Vec<Claim>,
    /// Rows with a free slot, left for another replica for lack of room.
    pub left: Vec<RowId>,
}

/// A hold on one slot of a row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    /// The row.
    pub row: RowId,
    /// The slot, unless the row has no limit.
    pub slot: Option<u32>,
    /// The claim's token.
    pub token: Token,
    /// What was last reported for this slot.
    pub past: Past,
    /// Present if a wake stands.
    pub woken: Option<Mark>,
}

/// What a slot's earlier holders reported.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Past {
    /// Failures in a row.
    pub failures: u32,
    /// The time since it last ran.
    pub since_run: Option<Duration>,
    /// The time left until the retry that an error named.
    pub retry_in: Option<Duration>,
}

/// What an instance has to store.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    /// Its claim.
    pub token: Token,
    /// Rises with each report under the claim.
    pub sequence: i64,
    /// How the slot is doing, if that changed.
    pub record: Option<Record>,
    /// The row's wakes up to this mark have had their tick. A mark from before a restart of the
    /// server is ignored.
    pub woken: Option<Mark>,
}

/// How a slot is doing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// Failures in a row.
    pub failures: u32,
    /// A new last error. `None` keeps the stored one.
    pub error: Option<Arc<str>>,
    /// When the last pass began, or if it failed, when it ended. `None` keeps the stored time.
    pub last_run: Option<Instant>,
    /// The retry time that the error named.
    pub retry_at: Option<Instant>,
}
