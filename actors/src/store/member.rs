//! The replicas that rows are spread over, as each of them sees the others.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::model::{Labels, LeaseId};

/// A live replica, of any scope, that is neither standing by nor draining.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
pub struct Member {
    /// Its lease.
    pub lease: LeaseId,
    /// How often it has renewed.
    pub renewals: u64,
    /// Its scope.
    pub scope: String,
    /// Its labels.
    pub labels: Labels,
    /// Its size against other replicas.
    pub size: u32,
    /// The kinds that it runs.
    pub kinds: Vec<String>,
    /// Those that it does not give up for balance.
    pub pinned: Vec<String>,
    /// The most weight that it claims, for the kinds that have such a ceiling.
    pub ceilings: BTreeMap<String, u64>,
    /// By kind. A kind that it has never held or been offered may be missing.
    #[serde(skip)]
    pub loads: BTreeMap<String, Load>,
    /// What it last [published](super::LeaseStore::publish_health).
    pub health: HealthNote,
}

/// What a member has of one kind. A row that is on offer counts for its recipient, not its holder.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub struct Load {
    /// The weight of its claims.
    pub weight: u64,
    /// The weight that it has offered and still holds, which counts against its ceiling too.
    pub leaving: u64,
    /// The part of `weight` that is offered to it, and that another still holds.
    pub arriving: u64,
    /// How many claims it has on slots. A claim on a row with no limit is on no slot.
    pub slots: u64,
    /// Rises with every claim, release and offer that it is part of, but not with a changed weight.
    pub changes: u64,
    /// How many of its offers to others have been neither taken nor left to lapse.
    pub open_offers: u64,
}

/// One lease's load in one kind.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct KindLoad {
    /// The lease.
    pub lease_id: LeaseId,
    /// The kind.
    pub kind: String,
    /// The load.
    #[serde(flatten)]
    pub load: Load,
}

/// Gives `members`, which are by ascending lease, their newer loads.
pub fn set_loads(members: &mut [Member], loads: &[KindLoad]) {
    for KindLoad { lease_id, kind, load } in loads {
        if let Ok(place) = members.binary_search_by_key(lease_id, |member| member.lease) {
            members[place].loads.insert(kind.clone(), *load);
        }
    }
}

/// What a member tells the others of how its kinds fare there. A store only keeps it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct HealthNote {
    /// The kinds that it is sick in. The view `replica` shows these.
    pub sick_in: BTreeSet<String>,
    /// Those of them in which it is due a trial, for as long as its [`changes`](Load::changes) are
    /// these. So the first offer of a row ends that, and no second member makes one.
    pub trial_due_at_changes: BTreeMap<String, u64>,
    /// About how many passes in a hundred fail there by chance, for the kinds where any do.
    pub failure_percent: BTreeMap<String, u8>,
    /// By kind, how many rows kept failing on each other member, and then worked here at once.
    pub worked_after: BTreeMap<String, BTreeMap<LeaseId, u64>>,
}

/// Whether a kind works on a member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KindHealth {
    /// Nothing speaks against it.
    Healthy,
    /// It gets only rows that no other member can take.
    Sick,
    /// It is sick, may be given one row, and has no offer in the kind yet.
    DueForTrial,
}

impl Member {
    pub(crate) fn runs(&self, kind: &str) -> bool {
        self.kinds.iter().any(|own| own == kind)
    }

    /// Its load in a kind.
    pub fn load(&self, kind: &str) -> Load {
        self.loads.get(kind).copied().unwrap_or_default()
    }

    /// Whether a kind works there.
    pub fn health_in(&self, kind: &str) -> KindHealth {
        if !self.health.sick_in.contains(kind) {
            KindHealth::Healthy
        } else if self.health.trial_due_at_changes.get(kind) == Some(&self.load(kind).changes) {
            KindHealth::DueForTrial
        } else {
            KindHealth::Sick
        }
    }

    /// How much more weight of a kind it can claim now. Rows that others still hold for it do not
    /// count, as their passes may take any time to end.
    pub(crate) fn room(&self, kind: &str) -> u64 {
        let Load { weight, leaving, arriving, .. } = self.load(kind);
        let held = (weight + leaving).saturating_sub(arriving);
        self.ceilings.get(kind).map_or(u64::MAX, |ceiling| ceiling.saturating_sub(held))
    }

    /// The sum of its loads' `open_offers`.
    pub fn open_offers(&self) -> u64 {
        self.loads.values().map(|load| load.open_offers).sum()
    }

    /// The sum of its loads' `changes`.
    pub fn changes(&self) -> u64 {
        self.loads.values().map(|load| load.changes).sum()
    }
}
