//! How a fenced transaction can fail, on either driver.

use std::fmt;

use pgfleet_actors::is_retryable_sqlstate;

use super::FencedClaim;
use crate::pg::DriverError;
use crate::{Cause, Error, StopReason};

/// The SQLSTATE that the fence raises.
const CLAIM_LOST: &str = "PF001";

/// The SQLSTATE of a commit whose prepared statements the app has dropped, as `DISCARD ALL` does.
pub(super) const NOT_PREPARED: &str = "26000";

/// The error of a [`Transaction`](super::Transaction).
pub type TransactionError = FencedError<tokio_postgres::Error>;

/// The error of a [`SqlxTransaction`](crate::SqlxTransaction). `E` is `sqlx::Error`.
#[cfg(any(feature = "sqlx-0_8", feature = "sqlx-0_9"))]
pub type SqlxTransactionError<E> = FencedError<E>;

/// Why a fenced transaction did not commit, or is not known to have. `E` is the driver's error.
///
/// Its text includes the cause. If a driver or serde_json reported that, their error is its
/// [`source`](std::error::Error::source).
#[non_exhaustive]
pub enum FencedError<E> {
    /// The claim was taken over, or the row removed. Nothing was committed, and nothing ever will
    /// be under this token. The instance stops when the pass ends.
    ClaimLost,

    /// The transaction was rolled back: a statement in it failed, it could not be serialized, or
    /// its connection broke before the commit. Nothing was committed, and it can be tried again.
    Aborted(E),

    /// The commit was sent, and no answer came. It may have taken effect. A checkpoint that was
    /// saved in it tells which.
    OutcomeUnknown(Cause),

    /// No working connection was to be had, or it fell silent before the commit. Nothing was
    /// committed.
    Unavailable(Cause),

    /// The checkpoint does not convert to or from its type, or is too long or has a NUL. The stored one stays as it is.
    Checkpoint(serde_json::Error),

    /// The handler of a firing or a batch asked for a transaction or a receipt when it had another,
    /// or has not dropped what its last call of `sqlx_transaction` returned.
    SecondTransaction,

    /// The app's code or settings would get around the fence, as a pool on another database does.
    /// The text says what to change.
    Invalid(String),
}

impl<E: DriverError> FencedError<E> {
    /// Whether nothing was committed, and the same work may succeed in a new transaction: as after
    /// a failure to serialize, a deadlock, a time-out or a broken connection.
    ///
    /// It is false for `OutcomeUnknown`, because doing the work again could apply it twice. Read
    /// the checkpoint first, as the next tick does. It is also false for a commit after a statement
    /// that failed, because only that statement's own error says why.
    pub fn is_retryable(&self) -> bool {
        match self {
            Self::Aborted(error) => match error.sqlstate() {
                Some(sqlstate) => sqlstate == NOT_PREPARED || is_retryable_sqlstate(sqlstate),
                None => error.is_broken(),
            },
            Self::Unavailable(_) => true,
            Self::ClaimLost
            | Self::OutcomeUnknown(_)
            | Self::Checkpoint(_)
            | Self::SecondTransaction
            | Self::Invalid(_) => false,
        }
    }

    /// For a statement that commits nothing, or that the server refused. If the fence refused it, the
    /// instance is told to stop.
    pub(super) fn refused(error: E, claim: &FencedClaim) -> Self {
        if error.sqlstate() != Some(CLAIM_LOST) {
            return Self::Aborted(error);
        }
        claim.context.cancel(StopReason::ClaimLost);
        Self::ClaimLost
    }

    /// The answer to a row message.
    pub(crate) fn into_answer(self) -> Error {
        match self {
            Self::ClaimLost => Error::ClaimLost,
            Self::Aborted(error) => error.into_answer(),
            Self::Unavailable(why) => Error::Unavailable(why),
            Self::Invalid(why) => Error::Invalid(why),
            other => Error::Unavailable(Cause::worded(other.to_string(), other)),
        }
    }
}

impl<E: DriverError> fmt::Display for FencedError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ClaimLost => f.write_str("the claim is lost; nothing was committed"),
            Self::Aborted(error) => write!(f, "the transaction was aborted: {}", error.masked()),
            Self::OutcomeUnknown(why) => {
                write!(f, "the commit may or may not have taken effect: {why}")
            }
            Self::Unavailable(why) => write!(f, "the database is unavailable: {why}"),
            Self::Checkpoint(error) => write!(f, "the checkpoint is not valid: {error}"),
            Self::SecondTransaction => f.write_str(
                "a firing or a batch is recorded in one transaction, and this one is already using another",
            ),
            Self::Invalid(why) => f.write_str(why),
        }
    }
}

// A driver's own `Debug` has Postgres's DETAIL, which can quote a row.
impl<E: DriverError> fmt::Debug for FencedError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ClaimLost => f.write_str("ClaimLost"),
            Self::Aborted(error) => f.debug_tuple("Aborted").field(&error.masked()).finish(),
            Self::OutcomeUnknown(why) => f.debug_tuple("OutcomeUnknown").field(why).finish(),
            Self::Unavailable(why) => f.debug_tuple("Unavailable").field(why).finish(),
            Self::Checkpoint(error) => f.debug_tuple("Checkpoint").field(error).finish(),
            Self::SecondTransaction => f.write_str("SecondTransaction"),
            Self::Invalid(why) => f.debug_tuple("Invalid").field(why).finish(),
        }
    }
}

impl<E: DriverError> std::error::Error for FencedError<E> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Aborted(error) => Some(error),
            Self::OutcomeUnknown(why) | Self::Unavailable(why) => why.source(),
            Self::Checkpoint(error) => Some(error),
            Self::ClaimLost | Self::SecondTransaction | Self::Invalid(_) => None,
        }
    }
}
