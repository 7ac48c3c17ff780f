//! How a fenced transaction can fail.

use pgfleet_actors::is_retryable_sqlstate;
use tokio_postgres::error::Severity;

use super::fence::notice_lost_claim;
use crate::connect::describe;
use crate::store::translate;
use crate::{Error, Tick};

/// Why a fenced transaction did not commit, or is not known to have.
///
/// Its text includes the cause. For `Aborted` and `Checkpoint`, that cause is also its
/// [`source`](std::error::Error::source).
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
    Aborted(#[source] tokio_postgres::Error),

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
    Checkpoint(#[source] serde_json::Error),

    /// The handler of a firing or a batch asked for a transaction or a receipt when it had another.
    #[error(
        "a firing or a batch is recorded in one transaction, and this one is already using another"
    )]
    SecondTransaction,
}

impl TransactionError {
    /// Whether nothing was committed, and the same work may succeed in a new transaction: as after
    /// a failure to serialize, a deadlock, a time-out or a broken connection.
    ///
    /// It is false for `OutcomeUnknown`, because doing the work again could apply it twice. Read
    /// the checkpoint first, as the next tick does. It is also false for a commit after a statement
    /// that failed, because only that statement's own error says why.
    pub fn is_retryable(&self) -> bool {
        match self {
            Self::Aborted(error) => match error.code() {
                Some(code) => is_retryable_sqlstate(code.code()),
                None => error.is_closed(),
            },
            Self::Unavailable(_) => true,
            Self::ClaimLost
            | Self::OutcomeUnknown(_)
            | Self::Checkpoint(_)
            | Self::SecondTransaction => false,
        }
    }

    /// For a statement that commits nothing, or that the server refused.
    pub(super) fn refused(error: tokio_postgres::Error, tick: &Tick) -> Self {
        let sqlstate = error.code().map(|code| code.code());
        if notice_lost_claim(sqlstate, tick) { Self::ClaimLost } else { Self::Aborted(error) }
    }

    /// The answer to a row message.
    pub(crate) fn into_answer(self) -> Error {
        match self {
            Self::ClaimLost => Error::ClaimLost,
            Self::Aborted(error) => translate(error),
            Self::Unavailable(why) => Error::Unavailable(why.into()),
            other => Error::Unavailable(crate::Cause::new(other)),
        }
    }
}

/// Whether the server itself refused the statement and carries on. A fatal error can come after
/// the commit is on disk, and a pooler reports a lost server under class 08.
pub(super) fn is_refusal(error: &tokio_postgres::Error) -> bool {
    error.as_db_error().is_some_and(|error| {
        error.parsed_severity() == Some(Severity::Error) && !error.code().code().starts_with("08")
    })
}
