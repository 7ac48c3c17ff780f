//! The errors of starting, steering and stopping a fleet.

/// Any error that a pass or a worker's constructor returns.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why starting, steering or stopping a fleet failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is impossible, or a value is past its limit. Nothing was changed.
    #[error("{0}")]
    Invalid(String),

    /// A message named a row that does not exist.
    #[error("there is no row of kind {kind:?} with key {key:?}")]
    UnknownRow {
        /// The kind that was asked for.
        kind: String,
        /// The key that was asked for.
        key: String,
    },

    /// The database could not be reached, or did not answer in time. A change that was already
    /// sent may have taken effect; every control message is safe to send again.
    #[error("the database is unavailable: {0}")]
    Unavailable(String),

    /// The database refused a statement.
    #[error("the database refused: {message} (SQLSTATE {sqlstate})")]
    Database {
        /// The server's message.
        message: String,
        /// The five-character error code.
        sqlstate: String,
    },

    /// The schema is missing, too old or too new for this library.
    #[error("{0}")]
    Schema(String),

    /// The fleet no longer runs.
    #[error("the fleet has stopped")]
    Stopped,

    /// The fleet stopped its passes and its lease because a part of it ended unexpectedly.
    #[error("the fleet died: {0}")]
    Died(String),

    /// The fleet stopped without releasing this many claims, because the database was out of
    /// reach or a pass blocked its thread.
    #[error("{0} claims were not released; they are freed when the lease expires")]
    Unreleased(usize),
}
