//! A row as the actors see it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::{LeaseId, RowId, RowVersion};

/// The kind of the row that a scope's managers run under. Its key is the scope.
///
/// `Declare::new(MANAGER_KIND, "").target(1)` leaves one replica of the root scope active, and the others stand by.
/// If the row is deleted, it comes back with no limit.
pub const MANAGER_KIND: &str = "pgfleet.manager";

/// Begins the kind of each row that keeps another kind's rows in step with a query.
pub const ROWS_FROM_PREFIX: &str = "pgfleet.rows_from.";

/// How many replicas run a row at once. A number converts into it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target {
    /// This many, from 0 to 10,000. Each runs in a slot, numbered from 0, with a checkpoint of its own.
    ///
    /// Slot 0 gets the row's mail. So if no other replica takes that slot within about 5 s, the holder of the highest
    /// slot stops its worker and claims slot 0. It goes on from slot 0's checkpoint, and the checkpoint that it left
    /// waits for that slot's next holder.
    Replicas(u32),
    /// One instance on every replica that runs the kind.
    ///
    /// Such a row has no slots and no checkpoint, and refuses mail. If mail from before is still waiting, the row
    /// reads `failing` until it has a target again.
    NoLimit,
}

impl From<u32> for Target {
    fn from(replicas: u32) -> Self {
        Self::Replicas(replicas)
    }
}

/// Names with their values: those that a replica has, or those that a row requires.
pub type Labels = BTreeMap<String, String>;

/// One worker to keep running, as a listing gives it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    /// Which life of the row this is.
    pub id: RowId,
    /// Its version when it was listed.
    pub version: RowVersion,
    /// Which code runs it.
    pub kind: Arc<str>,
    /// Its name within the kind.
    pub key: Arc<str>,
    /// The replicas in this scope's chain may run it.
    pub scope: Arc<str>,
    /// The labels that its holder must have.
    pub requires: Labels,
    /// Its cost against other rows of its kind.
    pub weight: u32,
    /// How many replicas run it; `None` is no limit.
    pub target: Option<u32>,
    /// Whether it is switched off.
    pub suspended: bool,
    /// Present only if the lease that asked holds the row.
    pub details: Option<Details>,
}

/// What only a row's holder needs to know.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Details {
    /// The time between two ticks.
    pub poll_rate: Duration,
    /// JSON text, for the worker to read. If the store cannot read the row, `!` and the reason.
    pub config: Arc<str>,
    /// Present if a `Move` has asked this holder to give the row up.
    pub move_to: Option<MoveTo>,
}

/// Where a `Move` sends a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MoveTo {
    /// To the replica that it named.
    Lease(LeaseId),
    /// To whichever would then have the lowest load, and is healthy if any is.
    LeastLoaded,
}

/// Whether two scopes are the same, or one lies above the other.
pub fn in_chain(one: &str, other: &str) -> bool {
    let is_at_or_above = |upper: &str, lower: &str| {
        let below = |rest: &str| rest.is_empty() || rest.starts_with('/');
        upper.is_empty() || lower.strip_prefix(upper).is_some_and(below)
    };
    is_at_or_above(one, other) || is_at_or_above(other, one)
}

/// Whether `labels` has each of `required`, with the same value.
pub(crate) fn has_labels(labels: &Labels, required: &Labels) -> bool {
    required.iter().all(|(name, value)| labels.get(name) == Some(value))
}
