//! A replica, as the database knows it.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{ReplicaState, json};

/// One lease, from the view `replica`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Replica {
    /// Its lease. A replica that restarts, or that lost its lease, gets a new one.
    pub id: i64,
    /// Its name, which need not be unique.
    pub name: String,
    /// Its scope.
    pub scope: String,
    /// The kinds that it runs.
    pub kinds: Vec<String>,
    /// Its state.
    pub state: ReplicaState,
    /// How many claims it holds.
    pub instances: u64,
    /// When it took its lease.
    #[serde(with = "json")]
    pub started_at: Timestamp,
    /// When it last renewed it.
    #[serde(with = "json")]
    pub renewed_at: Timestamp,
    /// When it expires unless it is renewed.
    #[serde(with = "json")]
    pub expires_at: Timestamp,
    /// The version of its pgfleet library.
    pub version: String,
    /// Its labels.
    pub labels: BTreeMap<String, String>,
    /// Its size against other replicas.
    pub relative_size: u32,
    /// The weight that it holds, by kind.
    pub weight: BTreeMap<String, u64>,
    /// That weight divided by its size.
    pub load: BTreeMap<String, f64>,
    /// Its ceiling in each kind that has one.
    pub max_weight: BTreeMap<String, u64>,
    /// The kinds whose rows fail there and work elsewhere.
    pub sick_in: Vec<String>,
    /// Its `crash_grace`, unless it has none or is behind a pooler.
    #[serde(with = "json")]
    pub crash_grace: Option<Duration>,
}

impl Replica {
    /// Whether more than half of its lease has passed. A healthy replica renews after a third.
    #[doc(hidden)]
    pub fn is_late(&self, now: Timestamp) -> bool {
        now.duration_since(self.renewed_at) > self.expires_at.duration_since(now)
    }
}
