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
    /// The row was removed or retired, or moved to a scope outside this replica's chain. For a retired row,
    /// the history says `retired`.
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
    ///
    /// # When a row leaves
    ///
    /// It takes more failures if the kind also fails on the other replicas, so that bad luck alone moves next to
    /// nothing.
    ///
    /// | Passes that fail on the other replicas | Consecutive failures before a row leaves |
    /// | --- | --- |
    /// | Under 1% | 3 |
    /// | About 5% | 5 |
    /// | About 10% | 7 |
    /// | A quarter or more | 10 |
    ///
    /// Three are enough on a replica where the kind has never worked, or where its rows together have failed as often
    /// as the table says with no success between. A failure with [`RetryAfter`](crate::RetryAfter) moves no row and
    /// makes no replica sick, since the row would be told to wait anywhere. A long-running pass counts as a success
    /// once it calls `Tick::healthy`, or has run for a minute. Rows of a pinned kind, and rows with no limit, stay
    /// where they fail.
    ///
    /// The row runs on the next replica at once, without waiting out its backoff. Until it next succeeds, it is tried
    /// on at most two other replicas, and does not move for balance.
    ///
    /// # Sick replicas
    ///
    /// A replica is sick in a kind once a row has failed there and then worked elsewhere, and one of these holds:
    ///
    /// - Every pass of the kind has failed there, twice as many times as it takes a row to leave.
    /// - Two rows have lately failed there from their first pass until they had to leave.
    /// - About a fifth or more of its passes fail, and four times as many as on the best other replica.
    ///
    /// It then gives up each row of the kind at the row's first failure, if a healthy replica can take it, even one
    /// that the row has left before. It still takes rows that no other replica can.
    ///
    /// After a minute it is given one row as a trial: one that balance would give it, or a failing row that has no
    /// healthy replica left to try. The wait doubles for each further trial, up to an hour. It is healthy again when
    /// a trial succeeds, when a row that was failing there recovers, or when it restarts.
    ///
    /// A fault that all replicas share, and that ends just as rows move, can make a healthy replica look sick until
    /// its first trial.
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
