//! Looking at slots, claiming them, offering them and freeing them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::{KindLoad, Mark, Member};
use crate::Error;
use crate::model::{Details, LeaseId, RowId, StopReason, Token};

/// How long a free slot is left for the replica that it is offered to, or whose part it is.
pub const OFFER_TIME: Duration = Duration::from_secs(2);

/// The calls about slots. The pool makes one at a time.
#[async_trait(?Send)]
pub trait ClaimStore {
    /// Which slots of `rows` are held or on offer, and the loads in `kinds`. It neither locks nor
    /// writes. The answer may cover other rows too.
    async fn read_slots(&self, rows: &[RowId], kinds: &[Arc<str>]) -> Result<Slots, Error>;

    /// Claims a slot of each picked row that still has one: the slot that was offered to the lease,
    /// or else the lowest that is free and not offered to another.
    ///
    /// A row has none if its target is filled, if it is gone or suspended, if the lease is not
    /// eligible for it or holds it already, or if an earlier life of the row is still claimed. No
    /// row has one if the lease is expired or draining, or the epoch is stale.
    ///
    /// Within a kind it stops at the first row that would take the lease over its ceiling. For that
    /// it first [reweighs](Self::reweigh) the rows that have changed since the attempt's mark.
    async fn claim(&self, attempt: &Attempt) -> Result<Vec<Claim>, Error>;

    /// Voids the lease's claim attempts and offers of earlier epochs that are still under way, and
    /// then reads its claims. Only those with a token above
    /// `known` come with their [`details`](Claim::details).
    async fn resync(
        &self,
        lease: LeaseId,
        epoch: u32,
        known: Option<Token>,
    ) -> Result<Vec<Claim>, Error>;

    /// Makes the lease's claims on these rows count with the weight that the
    /// rows have now. Until then a claim counts as it did when it was made.
    async fn reweigh(&self, lease: LeaseId, rows: &[RowId]) -> Result<(), Error>;

    /// Records that the lease is about to give rows to other members. From then on each counts in
    /// its recipient's load instead. Its [release](Self::release) opens the offer: for
    /// [`OFFER_TIME`], only the recipient can claim that slot. Freeing it in any other way drops it.
    ///
    /// An offer is accepted if the lease holds the row on a slot and has not offered it yet, and
    /// the recipient is a member that neither holds the row nor has an offer of it. While a `Move`
    /// of the claim stands, only an offer for that reason is accepted. Accepted or not, it answers
    /// the `Move`.
    async fn offer(&self, offers: &Offers) -> Result<Offered, Error>;

    /// Retires the rows of those of these claims that still stand, if their kinds are on demand and their
    /// mailboxes empty. It passes over a row that a sender has locked. The listing tells which have gone.
    async fn retire_idle(&self, claims: &[Token]) -> Result<(), Error>;

    /// Frees claims. Returns those that still stand, because a fenced transaction has them locked.
    async fn release(&self, claims: &[(Token, StopReason)]) -> Result<Vec<Token>, Error>;
}

/// What [`ClaimStore::read_slots`] found.
#[derive(Clone, Debug)]
pub struct Slots {
    /// By ascending row and slot.
    taken: Vec<TakenSlot>,
    blocked: BTreeSet<RowId>,
    /// All loads in the kinds that were asked for, as of the same moment.
    pub loads: Vec<KindLoad>,
}

/// A slot that is held, on offer, or both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TakenSlot {
    /// Its row.
    pub row: RowId,
    /// Its number, unless it was claimed while the row had no limit.
    pub slot: Option<u32>,
    /// The lease that holds it.
    pub holder: Option<LeaseId>,
    /// The lease that it is offered to.
    pub offered_to: Option<LeaseId>,
}

impl Slots {
    /// Takes the slots and the [blocked](Self::is_blocked) rows in any order.
    pub fn new(
        taken: impl Iterator<Item = TakenSlot>,
        blocked: impl Iterator<Item = RowId>,
        loads: Vec<KindLoad>,
    ) -> Self {
        let mut taken: Vec<_> = taken.collect();
        taken.sort_unstable();
        Self { taken, blocked: blocked.collect(), loads }
    }

    /// A row's slots that are held or on offer, in order.
    pub fn taken(&self, row: RowId) -> &[TakenSlot] {
        let rest = &self.taken[self.taken.partition_point(|taken| taken.row < row)..];
        &rest[..rest.iter().take_while(|taken| taken.row == row).count()]
    }

    /// The leases that hold a row, or have an offer of it.
    pub fn leases_with(&self, row: RowId) -> impl Iterator<Item = LeaseId> {
        self.taken(row).iter().flat_map(|taken| [taken.holder, taken.offered_to]).flatten()
    }

    /// Whether a row waits for a claim on an earlier life. The news of that claim's end may name
    /// only that life, if it was freed before the row's declaration had committed.
    pub fn is_blocked(&self, row: RowId) -> bool {
        self.blocked.contains(&row)
    }
}

/// One batch of claims to make.
#[derive(Clone, Debug)]
pub struct Attempt {
    /// Who claims.
    pub lease: LeaseId,
    /// The epoch of the last [`ClaimStore::resync`], or 0.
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
    /// The epoch of the last [`ClaimStore::resync`], or 0.
    pub epoch: u32,
    /// The [`changes`](Member::changes) of the members that the plan rests on. If any has had more
    /// since, no offer is made, so that several givers do not all fill the same gap.
    pub seen: Vec<(LeaseId, u64)>,
    /// The offers.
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
