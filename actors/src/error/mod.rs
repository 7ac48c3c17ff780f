//! The errors of starting, steering and stopping a fleet.

mod cause;
pub(crate) mod failure;
pub mod secrets;

use std::fmt;

pub use self::cause::{Cause, describe_chain, describe_panic};
use crate::model::{MAILBOX_LIMIT, StopReason};

/// Any error that a pass or a worker's constructor returns.
///
/// It is logged and stored with its whole chain of sources, leaving out any that its text already includes. That text
/// is cut to about 2,000 bytes, control characters in it are escaped, and secrets are masked as [`Cause`] describes.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why starting, steering or stopping a fleet failed, or sending or answering mail.
///
/// Its text includes its cause, so `{error}` is enough for a log line. If the cause is an error of a driver or of
/// serde_json, it is also the [`source`](std::error::Error::source). A violated constraint has no source, because the
/// driver's error quotes the row.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// A setting is impossible, or a value is past its limit. Nothing was changed.
    Invalid(String),

    /// A message named a row that does not exist, or is retired.
    UnknownRow {
        /// The kind that was asked for.
        kind: String,
        /// The key that was asked for.
        key: String,
    },

    /// There is no shared limit with this name.
    UnknownLimit(String),

    /// The database could not be reached, or did not answer in time. A change that was already
    /// sent may have taken effect; every control message is safe to send again, though a
    /// `Fire` may then fire twice, and a `Tell` or an `Ask` arrive twice, unless it has an idempotency key.
    Unavailable(Cause),

    /// The database refused a statement.
    Database {
        /// The server's message.
        message: Cause,
        /// The five-character error code.
        sqlstate: String,
    },

    /// The schema is missing, too old or too new for this library.
    Schema(String),

    /// The fleet no longer runs. The message had no effect.
    Stopped,

    /// The message was not sent, because those that wait in this process to be sent take 256 MiB.
    QueueFull,

    /// The fleet stopped its passes and its lease because a part of it ended unexpectedly.
    Died(String),

    /// The fleet stopped without releasing this many claims, because the database was out of
    /// reach or a pass blocked its thread.
    Unreleased(usize),

    /// The database never confirmed this many messages, which were under way at the shutdown or were
    /// sent with `do_send`. They may or may not have taken effect. Its claims may be unreleased too.
    Unconfirmed(usize),

    /// A pass sent a message, or read or answered mail, after its claim was lost. Nothing was changed.
    ClaimLost,

    /// Mail was not stored, because 10,000 messages already wait for the row.
    MailboxFull {
        /// The row's kind.
        kind: String,
        /// The row's key.
        key: String,
    },

    /// A message had no effect, because its row has had the same idempotency key with another message.
    IdempotencyKeyReused {
        /// The row's kind.
        kind: String,
        /// The row's key.
        key: String,
    },

    /// An ask was not stored, because its row is suspended.
    Suspended {
        /// The row's kind.
        kind: String,
        /// The row's key.
        key: String,
    },

    /// An ask was not stored, because no live replica can run its row's slot 0, or the target is 0.
    Unserved {
        /// The row's kind.
        kind: String,
        /// The row's key.
        key: String,
    },

    /// The worker refused an ask for this reason, or could not read its body.
    Refused(String),

    /// An ask had no answer by its time-out, or by the fleet's shutdown. It may have taken effect.
    NoAnswer {
        /// The row's kind.
        kind: String,
        /// The row's key.
        key: String,
    },

    /// As [`NoAnswer`](Self::NoAnswer), for a pass that held a connection meanwhile, which other
    /// passes were waiting for. The asked row may be one of them.
    NoAnswerPoolHeld {
        /// The asked row's kind.
        kind: String,
        /// The asked row's key.
        key: String,
    },

    /// The worker answered an ask, but its reply is not of the type that was asked for.
    UnreadableReply(Cause),

    /// The mail has been answered before, an operator has dropped it or set it aside, or it is a timer that was replaced
    /// or cancelled. If this answer was in a transaction, that cannot commit. A pass also gets this if it
    /// sets a timer on its row while it handles such a timer.
    AlreadyAnswered,

    /// The next mail cannot be given to the pass: its body is not of the type that was asked for, or
    /// replicas have died of it. The pass fails, and nothing overtakes that mail unless it is set aside.
    BadMail(String),

    /// The pass was told to stop while it waited for mail or a permit. Returning this error is no failure.
    Cancelled(StopReason),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let row = |kind: &str, key: &str| format!("row of kind {kind:?} with key {key:?}");
        match self {
            Self::Invalid(why) | Self::Schema(why) | Self::BadMail(why) => f.write_str(why),
            Self::UnknownRow { kind, key } => write!(f, "there is no {}", row(kind, key)),
            Self::UnknownLimit(name) => {
                write!(
                    f,
                    "there is no limit {name:?}; create it with SetLimit, or `pgfleet limit set`"
                )
            }
            Self::Unavailable(cause) => write!(f, "the database is unavailable: {cause}"),
            Self::Database { message, sqlstate } => {
                write!(f, "the database refused: {message} (SQLSTATE {sqlstate})")
            }
            Self::Stopped => f.write_str("the fleet has stopped"),
            Self::QueueFull => f.write_str(
                "too many messages are waiting to be sent to the database; this one was not sent",
            ),
            Self::Died(why) => write!(f, "the fleet died: {why}"),
            Self::Unreleased(count) => {
                write!(f, "{count} claims were not released; they are freed when the lease expires")
            }
            Self::Unconfirmed(count) => write!(
                f,
                "the fleet stopped before the database had confirmed {count} messages; they may be lost"
            ),
            Self::ClaimLost => f.write_str("the claim is lost; nothing was changed"),
            Self::MailboxFull { kind, key } => write!(
                f,
                "the mailbox of kind {kind:?} with key {key:?} is full, at {MAILBOX_LIMIT} messages; \
                 see whether the row is suspended, unserved or failing"
            ),
            Self::IdempotencyKeyReused { kind, key } => {
                write!(
                    f,
                    "the {} has had this idempotency key with another message",
                    row(kind, key)
                )
            }
            Self::Suspended { kind, key } => write!(f, "the {} is suspended", row(kind, key)),
            Self::Unserved { kind, key } => write!(
                f,
                "nobody serves the {}: no live replica can run it, or its target is 0",
                row(kind, key)
            ),
            Self::Refused(why) => write!(f, "the worker refused: {why}"),
            Self::NoAnswer { kind, key } => write!(
                f,
                "the {} did not answer in time; the ask may have taken effect",
                row(kind, key)
            ),
            Self::NoAnswerPoolHeld { kind, key } => write!(
                f,
                "the {} did not answer in time, while this pass held a connection and the pool had none \
                 for other passes; ask before you begin a transaction. The ask may have taken effect",
                row(kind, key)
            ),
            Self::UnreadableReply(cause) => {
                write!(f, "the worker answered, but its reply cannot be read: {cause}")
            }
            Self::AlreadyAnswered => {
                f.write_str("the mail has been answered, dropped, replaced or cancelled already")
            }
            Self::Cancelled(reason) => write!(f, "the pass was told to stop: {reason}"),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Unavailable(cause)
            | Self::Database { message: cause, .. }
            | Self::UnreadableReply(cause) => cause.source(),
            _ => None,
        }
    }
}

impl Error {
    /// Whether the same call may succeed later without anything being fixed. That is so for
    /// [`Unavailable`](Self::Unavailable) and [`QueueFull`](Self::QueueFull). It is also so for
    /// [`Database`](Self::Database) after a serialization failure, a deadlock, a time-out or a failed connection,
    /// and when the server is restarting, read-only, or short of disk, memory or connections.
    ///
    /// If the call ran inside a transaction of the app's, try that whole transaction again.
    ///
    /// After [`Unavailable`](Self::Unavailable) the call may have taken effect, so a `Tell`, an `Ask`
    /// or a `Fire` that is sent again may happen twice, unless it has an idempotency key.
    pub fn is_retryable(&self) -> bool {
        match self {
            Self::Unavailable(_) | Self::QueueFull => true,
            Self::Database { sqlstate, .. } => is_retryable_sqlstate(sqlstate),
            Self::Invalid(_)
            | Self::UnknownRow { .. }
            | Self::UnknownLimit(_)
            | Self::Schema(_)
            | Self::Stopped
            | Self::Died(_)
            | Self::Unreleased(_)
            | Self::Unconfirmed(_)
            | Self::ClaimLost
            | Self::MailboxFull { .. }
            | Self::IdempotencyKeyReused { .. }
            | Self::Suspended { .. }
            | Self::Unserved { .. }
            | Self::Refused(_)
            | Self::NoAnswer { .. }
            | Self::NoAnswerPoolHeld { .. }
            | Self::UnreadableReply(_)
            | Self::AlreadyAnswered
            | Self::BadMail(_)
            | Self::Cancelled(_) => false,
        }
    }
}

/// Whether a transaction that Postgres refused with this code may succeed if it is run again.
pub fn is_retryable_sqlstate(sqlstate: &str) -> bool {
    match sqlstate {
        // A conflict with another transaction: serialization, a deadlock, a lock, an object in use.
        "40000" | "40001" | "40P01" | "55P03" | "55006" => true,
        // A time-out or a cancel: of a statement, an idle transaction, a transaction, a session.
        "57014" | "25P03" | "25P04" | "57P05" => true,
        // The server is stopping, has crashed, is starting, or is read-only after a failover.
        "57P01" | "57P02" | "57P03" | "25006" => true,
        // The server is short of disk, memory or connections.
        "53000" | "53100" | "53200" | "53300" => true,
        // The connection failed. A pooler reports a lost server in this class too.
        _ => sqlstate.starts_with("08"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_outage_or_a_passing_refusal_is_worth_retrying() {
        let refusal = |code: &str| Error::Database { message: "no".into(), sqlstate: code.into() };
        for code in ["40001", "40P01", "55P03", "57014", "57P01", "53300", "08006", "25006"] {
            assert!(refusal(code).is_retryable(), "{code}");
        }
        for code in ["23505", "42501", "42703", "25P02", "40002", "57P04", "PF001", "", "é"] {
            assert!(!refusal(code).is_retryable(), "{code}");
        }
        assert!(Error::Unavailable("no answer".into()).is_retryable());
        for error in [Error::Invalid("no".into()), Error::Schema("old".into()), Error::Stopped] {
            assert!(!error.is_retryable(), "{error}");
        }
    }
}
