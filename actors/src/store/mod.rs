//! The one trait through which the actors reach the database, and the values that cross it.

mod audit;
pub mod command;
mod mail;
mod member;
mod report;
mod run;
mod session;
mod summary;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::stream::LocalBoxStream;

pub use self::audit::*;
use self::command::Command;
pub use self::mail::*;
pub use self::member::*;
pub use self::report::*;
pub use self::run::*;
pub use self::session::*;
pub use self::summary::*;
use crate::Error;
use crate::model::{Details, Labels, LeaseId, Row, RowId, StopReason, Token};

/// How long a free slot is left for the replica that it is offered to, or whose part it is.
pub const OFFER_TIME: Duration = Duration::from_secs(2);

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
pub trait Store: MailStore {
    /// Takes a new lease. Marks `candidate.replaces`, if any, as by [`drain`](Self::drain).
    async fn join(&self, candidate: &Candidate) -> Result<Grant, Error>;

    /// Extends a lease by its TTL, on a connection that nothing else uses. Returns `false`, and
    /// changes nothing, if the lease has expired.
    async fn renew(&self, lease: LeaseId) -> Result<bool, Error>;

    /// A session for the renewals of a replica with a `crash_grace`. It is the connection that
    /// [`renew`](Self::renew) would use, if that is open.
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

    /// Which of `rows` have a free slot for this lease. It neither locks nor writes.
    ///
    /// A row has none if its target is filled, if it is gone or suspended, if the lease is not
    /// eligible for it or holds it already, or if an earlier life of the row is still claimed. No
    /// row has one if the lease is expired or draining, or the epoch is stale.
    async fn find_free(&self, lease: LeaseId, epoch: u32, rows: &[RowId]) -> Result<Free, Error>;

    /// Claims a slot of each picked row that still has one: the slot that was offered to the lease,
    /// or else the lowest that is free and not offered to another.
    ///
    /// Within a kind it stops at the first row that would take the lease over its ceiling. For that
    /// it first [reweighs](Self::reweigh) the rows that have changed since the attempt's mark.
    async fn claim(&self, attempt: &Attempt) -> Result<Vec<Claim>, Error>;

    /// Voids the lease's claim attempts and offers of earlier epochs that are still under way, and
    /// then reads its claims, apart from the one on the manager row. Only those with a token above
    /// `known` come with their [`details`](Claim::details).
    async fn resync(
        &self,
        lease: LeaseId,
        epoch: u32,
        known: Option<Token>,
    ) -> Result<Vec<Claim>, Error>;

    /// The next page of the rows that the lease is eligible for, beginning above `after`.
    async fn versions(&self, lease: LeaseId, after: RowId) -> Result<Versions, Error>;

    /// Sums up what a [resync](Self::resync) would read, for far less work.
    async fn claims_checksum(&self, lease: LeaseId) -> Result<ClaimsChecksum, Error>;

    /// Makes the lease's claims on these rows count with the weight and the `requires` that the
    /// rows have now. Until then a claim counts as it did when it was made.
    async fn reweigh(&self, lease: LeaseId, rows: &[RowId]) -> Result<(), Error>;

    /// The leases that hold these rows, or have an offer of one.
    async fn holders(&self, rows: &[RowId]) -> Result<Vec<(RowId, LeaseId)>, Error>;

    /// Those of `rows` whose slot 0 has no claim, and whose highest claimed slot is this lease's.
    async fn without_first_slot(&self, lease: LeaseId, rows: &[RowId])
    -> Result<Vec<RowId>, Error>;

    /// Records that the lease is about to give rows to other members. From then on each counts in
    /// its recipient's load instead. Its [release](Self::release) opens the offer: for
    /// [`OFFER_TIME`], only the recipient can claim that slot. Freeing it in any other way drops it.
    ///
    /// An offer is accepted if the lease holds the row on a slot and has not offered it yet, and
    /// the recipient is an eligible member that has room, and neither holds the row nor has an
    /// offer of it. While a `Move` of the claim stands, only an offer for that reason is accepted.
    /// Accepted or not, an offer answers a `Move` of that claim to that recipient.
    async fn offer(&self, offers: &Offers) -> Result<Offered, Error>;

    /// Stores reports. One whose claim is gone is ignored, as is a record that a later one has
    /// overtaken, and a run that is stored already.
    ///
    /// It is called while the pool's other calls are under way, and should not make them wait.
    async fn report(&self, reports: &[Report]) -> Result<(), Error>;

    /// Replaces a lease's [note](Member::health), which is news of the members.
    async fn publish_health(&self, lease: LeaseId, note: &HealthNote) -> Result<(), Error>;

    /// Stores a summary, unless its lease is gone. Unlike the other calls, it is never repeated.
    async fn store_summary(&self, summary: &Summary) -> Result<(), Error>;

    /// Frees claims. Returns those that still stand, because a fenced transaction has them locked.
    async fn release(&self, claims: &[(Token, StopReason)]) -> Result<Vec<Token>, Error>;

    /// Changes rows, and returns how many.
    async fn apply(&self, command: &Command) -> Result<u64, Error>;

    /// Yields [`Notification::Change`] when it begins to listen, and then every notification, whoever
    /// it is for. It ends when the connection does. `None` if this replica only polls.
    fn listen(&self) -> Option<LocalBoxStream<'static, Notification>>;
}

/// Says who has something to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notification {
    /// Any replica's reconcile may find something. Changes in the next moment send no notification.
    Change,
    /// The same, after a quiet time. The next change sends a notification, however soon it comes.
    LoneChange,
    /// A row that this lease holds was woken, or was told something. For the next moment, more of
    /// the same sends no notification.
    ForLease(LeaseId),
    /// A row that this lease holds was asked something.
    Ask(LeaseId),
    /// The asker with this [address](crate::store::AskerId::address) has a reply.
    Reply(u32),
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
    /// Rows to list as if they had changed.
    pub again: Vec<RowId>,
    /// Read the [total](FreedCount::total) of freed claims.
    pub count_freed: bool,
    /// List the members, changed or not.
    pub members: bool,
    /// Look at the leases' sessions.
    pub sessions: bool,
    /// History older than this is swept, unless another replica has asked for longer within a day.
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
    /// whenever the database may have gone back in time. `rows` is then the whole chain.
    pub missed: bool,
    /// The rows among `changed` that are in the chain and of the lease's kinds, whatever they require.
    pub rows: Vec<Row>,
    /// Rows that were declared, changed or removed, or that a `Move` named.
    pub changed: Vec<RowId>,
    /// Rows that had a claim freed, or a claim on an earlier life.
    pub freed: Vec<RowId>,
    /// How many claims that was.
    pub freed_count: FreedCount,
    /// Rows that were claimed by an attempt on that row alone. Such a claim sends no notification.
    pub claimed: Vec<RowId>,
    /// Rows that were woken.
    pub woken: Vec<RowId>,
    /// Rows that got mail, with its id, in ascending order. Mail that was sent again comes without.
    pub mailed: Vec<(RowId, Option<MailId>)>,
    /// The members of every scope, by ascending lease: if asked for, if something was missed,
    /// or if they or their loads changed.
    pub members: Option<Vec<Member>>,
    /// The leases' sessions, if they were asked for and the store is not behind a pooler.
    pub sessions: Option<SessionStates>,
}

/// What [`Store::find_free`] found.
#[derive(Clone, Debug, Default)]
pub struct Free {
    /// False if the lease is expired or draining, or the epoch is stale. No row is looked at then.
    pub may_claim: bool,
    /// The rows that have a free slot. The others are declined.
    pub vacancies: Vec<Vacancy>,
    /// Declined rows that wait for a claim on an earlier life. The news of its end may name only
    /// that life, if it was freed before the row's declaration had committed.
    pub blocked: Vec<RowId>,
    /// The members as of the same moment. They are not read if no row is free.
    pub members: Vec<Member>,
}

/// A row with a free slot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Vacancy {
    /// The row.
    pub row: RowId,
    /// The other leases that hold it or have an offer of it. Empty for a row with no limit.
    pub holders: Vec<LeaseId>,
    /// How many of its free slots have no open offer. 1 for a row with no limit.
    pub open: u32,
    /// Whether one of its free slots has an open offer to the lease that asked.
    pub offered: bool,
}

/// One batch of claims to make.
#[derive(Clone, Debug)]
pub struct Attempt {
    /// Who claims.
    pub lease: LeaseId,
    /// The epoch of the last [`Store::resync`], or 0.
    pub epoch: u32,
    /// The lease has reweighed every row that had changed by this mark.
    pub mark: Mark,
    /// The rows, in the order in which they use up a ceiling.
    pub picks: Vec<Pick>,
}

/// Some of these rows, whichever are still free: those with fewer holders first, and then in order.
#[derive(Clone, Debug)]
pub struct Pick {
    /// The rows to choose from.
    pub rows: Vec<RowId>,
    /// How many of them to claim.
    pub count: usize,
}

/// One batch of rows that a lease is about to give up.
#[derive(Clone, Debug)]
pub struct Offers {
    /// Who gives.
    pub lease: LeaseId,
    /// The epoch of the last [`Store::resync`], or 0.
    pub epoch: u32,
    /// The [`changes`](Member::changes) of the members that the plan rests on. If any has had more
    /// since, no offer is made, so that several givers do not all fill the same gap.
    pub seen: Vec<(LeaseId, u64)>,
    /// The offers, in the order in which they use up a ceiling.
    pub offers: Vec<Offer>,
}

/// A row that is to go to a named member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    /// The row.
    pub row: RowId,
    /// The recipient.
    pub to: LeaseId,
    /// `Rebalance`, `Failing` or `Moved`.
    pub reason: StopReason,
}

/// The outcome of some [`Offers`].
#[derive(Clone, Debug)]
pub struct Offered {
    /// The rows whose offers were accepted. `None` if `seen` or the epoch was out of date.
    pub accepted: Option<Vec<RowId>>,
    /// The members afterwards.
    pub members: Vec<Member>,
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
    /// The weight that it counts with in its lease's load.
    pub weight: u32,
    /// Absent if the row is gone, or they were not asked for.
    pub details: Option<Details>,
    /// How the slot came here.
    pub arrival: Arrival,
    /// The leases that the slot has left for `Failing` since it last succeeded, in order.
    pub failed_on: Vec<LeaseId>,
    /// The reason, if the lease has offered the row to another.
    pub offered: Option<StopReason>,
    /// What was last reported for this slot.
    pub past: Past,
    /// Present if a wake stands, or a requested firing waits.
    pub woken: Option<Mark>,
    /// Whether the claim is on slot 0, and mail waits for the row.
    pub has_mail: bool,
}

/// How a slot came to its holder.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Arrival {
    /// It was free, or given for balance.
    #[default]
    Ordinary,
    /// A `Move` sent it to this replica.
    Moved,
    /// Its last holder gave it up because it kept failing there. It is tried again at once.
    Failing,
}

/// What a slot's earlier holders reported.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Past {
    /// Failures in a row.
    pub failures: u32,
    /// Whether those were all of builds ahead of a tick, so that no tick is owed.
    pub only_builds_failed: bool,
    /// The time since it last ran.
    pub since_run: Option<Duration>,
    /// The time left until the retry that an error named.
    pub retry_in: Option<Duration>,
}
