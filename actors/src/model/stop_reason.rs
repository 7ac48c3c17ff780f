//! Why a worker stops.

use std::fmt;

/// Why a pass is told to stop, or a worker is about to be dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StopReason {
    /// The replica is shutting down.
    Shutdown,
    /// The replica was told to drain.
    Drain,
    /// The row moves to another replica to even the spread, or to its slot 0 because nobody else took that.
    Rebalance,
    /// The row was removed, or moved to a scope outside this replica's chain.
    Removed,
    /// The row was suspended.
    Suspended,
    /// The row's target no longer includes this instance.
    Surplus,
    /// The replica lost its claim on the manager row, and stands by.
    Standby,
    /// The row's config changed. A new worker follows, under the same claim.
    ConfigChanged,
    /// The pass ran past its kind's time-out. A new worker follows, under the same claim.
    TimedOut,
    /// The replica could not renew its lease. The row may soon run elsewhere, or already does.
    LeaseLost,
    /// The database no longer honours the claim. The row may already run elsewhere.
    ClaimLost,
    /// A part of the fleet ended unexpectedly.
    FleetDied,
    /// The row moves to another replica, because a `Move` asked for that.
    Moved,
    /// The row keeps failing here, and is tried on another replica.
    Failing,
    /// The row has come to require a label that this replica lacks.
    Ineligible,
}

/// The words that the history uses.
impl fmt::Display for StopReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Shutdown => "shutdown",
            Self::Drain => "drain",
            Self::Rebalance => "rebalance",
            Self::Moved => "moved",
            Self::Failing => "failing",
            Self::Ineligible => "ineligible",
            Self::Removed => "removed",
            Self::Suspended => "suspended",
            Self::Surplus => "surplus",
            Self::Standby => "standby",
            Self::ConfigChanged => "config changed",
            Self::TimedOut => "timed out",
            Self::LeaseLost => "lease lost",
            Self::ClaimLost => "claim lost",
            Self::FleetDied => "fleet died",
        })
    }
}

/// The same words as it displays, so that an event can be matched with the history.
impl serde::Serialize for StopReason {
    fn serialize<S: serde::Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(self)
    }
}

/// Lets a pass that gives up early return the reason with `?`.
impl std::error::Error for StopReason {}
