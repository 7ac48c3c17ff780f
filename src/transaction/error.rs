//! How a fenced transaction can fail.

use tokio_postgres::error::Severity;

use crate::connect::describe;
use crate::{StopReason, Tick};

/// The SQLSTATE that the fence raises.
const CLAIM_LOST: &str = "PF001";

/// Why a fenced transaction did not commit, or is not known to have.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TransactionError {
    /// The claim was taken over, or the row removed. Nothing was committed, and nothing ever will
    /// be under this token. The instance stops when the pass ends.
    #[error("the claim is lost; nothing was committed")]
    ClaimLost,

    /// The transaction was rolled back: a statement in it failed, it could not be serialized, or
    /// its connection broke before the commit. Nothing was committed, and it can be tried again.
    #[error("the transaction was aborted: {}", describe(.0))]
    Aborted(tokio_postgres::Error),

    /// The commit was sent, and no answer came. It may have taken effect. A checkpoint that was
    /// saved in it tells which.
    #[error("the commit may or may not have taken effect: {0}")]
    OutcomeUnknown(String),

    /// No working connection was to be had, or it fell silent before the commit. Nothing was
    /// committed.
    #[error("the database is unavailable: {0}")]
    Unavailable(String),

    /// The checkpoint does not convert to or from its type. The stored one stays as it is.
    #[error("the checkpoint is not valid: {0}")]
    Checkpoint(serde_json::Error),
}

impl TransactionError {
    /// For a statement that commits nothing, or that the server refused.
    pub(super) fn refused(error: tokio_postgres::Error, tick: &Tick) -> Self {
        if error.code().is_some_and(|code| code.code() == CLAIM_LOST) {
            tick.pass.cancel(StopReason::ClaimLost);
            return Self::ClaimLost;
        }
        Self::Aborted(error)
    }
}

/// Whether the server itself refused the statement and carries on. A fatal error can come after
/// the commit is on disk, and a pooler reports a lost server under class 08.
pub(super) fn is_refusal(error: &tokio_postgres::Error) -> bool {
    error.as_db_error().is_some_and(|error| {
        error.parsed_severity() == Some(Severity::Error) && !error.code().code().starts_with("08")
    })
}
