//! Why a worker stops.

/// Why a pass is told to stop, or a worker is about to be dropped. It displays as the word
/// that the history uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum StopReason {
    /// The replica is shutting down.
    Shutdown,
    /// The replica was told to drain.
    Drain,
    /// The row moves to another replica to even the spread, or to its slot 0 because nobody else took that.
    Rebalance,
    /// The row was removed or retired, or moved to a scope outside this replica's chain.
    Removed,
    /// The row was suspended.
    Suspended,
    /// The row's target no longer includes this instance.
    Surplus,
    /// The replica lost its claim on the manager row, and stands by.
    Standby,
    /// The row's config changed. A new worker follows, under the same claim.
    #[strum(to_string = "config changed")]
    ConfigChanged,
    /// The pass ran past its kind's time-out. A new worker follows, under the same claim.
    #[strum(to_string = "timed out")]
    TimedOut,
    /// The replica could not renew its lease. The row may soon run elsewhere, or already does.
    #[strum(to_string = "lease lost")]
    LeaseLost,
    /// The database no longer honours the claim. The row may already run elsewhere.
    #[strum(to_string = "claim lost")]
    ClaimLost,
    /// A part of the fleet ended unexpectedly.
    #[strum(to_string = "fleet died")]
    FleetDied,
    /// The row moves to another replica, because a `Move` asked for that.
    Moved,
    /// The row keeps failing here, and is tried on another replica.
    Failing,
    /// The row has come to require a label that this replica lacks.
    Ineligible,
}

/// The same words as it displays, so that an event can be matched with the history.
impl serde::Serialize for StopReason {
    fn serialize<S: serde::Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(self)
    }
}

/// Lets a pass that gives up early return the reason with `?`.
impl std::error::Error for StopReason {}
