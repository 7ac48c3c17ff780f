//! How a fenced transaction on sqlx can fail.

use pgfleet_actors::is_retryable_sqlstate;

use super::driver::DriverError;
use crate::store::translate_refusal;
use crate::transaction::fence::notice_lost_claim;
use crate::{Error, Tick, TransactionError};

/// As [`TransactionError`], for a [`SqlxTransaction`](super::SqlxTransaction). `E` is `sqlx::Error`.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SqlxTransactionError<E> {
    /// The claim was taken over, or the row removed. Nothing was committed, and nothing ever will
    /// be under this token. The instance stops when the pass ends.
    #[error("{}", TransactionError::ClaimLost)]
    ClaimLost,

    /// The transaction was rolled back: a statement in it failed, it could not be serialized, or
    /// its connection broke before the commit. Nothing was committed, and it can be tried again.
    #[error("the transaction was aborted: {0}")]
    Aborted(#[source] E),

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

    /// The handler of a firing or a batch has another transaction already, or has not dropped what
    /// its last call returned.
    #[error("{}", TransactionError::SecondTransaction)]
    SecondTransaction,
}

impl<E: DriverError> SqlxTransactionError<E> {
    /// As [`TransactionError::is_retryable`].
    pub fn is_retryable(&self) -> bool {
        match self {
            Self::Aborted(error) => match error.server_error() {
                Some((sqlstate, _)) => is_retryable_sqlstate(sqlstate),
                None => error.is_io(),
            },
            Self::Unavailable(_) => true,
            Self::ClaimLost
            | Self::OutcomeUnknown(_)
            | Self::Checkpoint(_)
            | Self::SecondTransaction => false,
        }
    }

    /// For a statement that commits nothing, or that the server refused.
    pub(super) fn refused(error: E, tick: &Tick) -> Self {
        let sqlstate = error.server_error().map(|(sqlstate, _)| sqlstate);
        if notice_lost_claim(sqlstate, tick) { Self::ClaimLost } else { Self::Aborted(error) }
    }

    /// The answer to a row message.
    pub(super) fn into_answer(self) -> Error {
        match self {
            Self::ClaimLost => Error::ClaimLost,
            Self::Aborted(error) => translate(error),
            Self::Unavailable(why) => Error::Unavailable(why.into()),
            other => Error::Unavailable(crate::Cause::new(other)),
        }
    }
}

pub(super) fn translate(error: impl DriverError) -> Error {
    match error.server_error().map(|(sqlstate, message)| (sqlstate.to_owned(), message.to_owned()))
    {
        Some((sqlstate, message)) => translate_refusal(&sqlstate, message, error),
        None => Error::Unavailable(crate::Cause::new(error)),
    }
}
