//! What goes wrong, in words that carry the whole cause and never a password.

use std::{fmt::Write, io, time::Duration};

use deadpool_postgres::PoolError;
use pgfleet_actors::describe_chain;
use tokio_postgres::error::{Severity, SqlState};

use crate::BoxError;

/// No connection could be made.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ConnectError {
    #[error("the password callback failed: {}", describe_chain(&**.0))]
    Password(BoxError),
    #[error("the password callback gave no answer within {0:?}")]
    PasswordTimeout(Duration),
    #[error("{}", summarize(.0))]
    Hosts(Vec<HostFailure>),
}

impl ConnectError {
    /// Whether a server turned the login down, so that another password might help.
    pub(crate) fn is_refused_login(&self) -> bool {
        // Class 28 is Postgres's. PgBouncer reports a wrong password as a protocol violation.
        let is_refusal = |error: &tokio_postgres::Error| {
            error.code().is_some_and(|code| {
                code.code().starts_with("28") || *code == SqlState::PROTOCOL_VIOLATION
            })
        };
        self.has_cause(is_refusal)
    }

    /// Whether the server, the database or the role has all the connections that it may have.
    pub(super) fn is_for_lack_of_room(&self) -> bool {
        self.has_cause(|error| error.code() == Some(&SqlState::TOO_MANY_CONNECTIONS))
    }

    fn has_cause(&self, is_it: impl Fn(&tokio_postgres::Error) -> bool) -> bool {
        let Self::Hosts(failures) = self else { return false };
        failures.iter().any(|failure| match &failure.cause {
            HostError::Postgres(error) => is_it(error),
            HostError::WithAndWithoutTls { tls, plain } => is_it(tls) || is_it(plain),
            _ => false,
        })
    }
}

/// Why one address gave no connection.
#[derive(Debug)]
pub(crate) struct HostFailure {
    pub(crate) address: String,
    pub(crate) cause: HostError,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum HostError {
    #[error("cannot resolve the name: {0}")]
    Resolve(io::Error),
    #[error("no answer within {0:?}")]
    Timeout(Duration),
    #[error("{}", describe(.0))]
    Postgres(tokio_postgres::Error),
    #[error("{}", both(tls, plain))]
    WithAndWithoutTls { tls: tokio_postgres::Error, plain: tokio_postgres::Error },
    #[error("{}; or, to connect without encryption, set sslmode=disable", describe(.0))]
    Handshake(tokio_postgres::Error),
    #[error(
        "the session does not have the {0} that the connection string sets, so a pooler must have \
         dropped it; connect directly, or set it with ALTER ROLE ... SET"
    )]
    DroppedSettings(String),
    #[error("the server closed the connection")]
    Closed,
    #[error("the server is a read-only standby")]
    Standby,
    #[error("the session is read-only (default_transaction_read_only)")]
    ReadOnly,
    #[error("the server is not {0}, which target_session_attrs asks for")]
    Not(&'static str),
}

fn both(tls: &tokio_postgres::Error, plain: &tokio_postgres::Error) -> String {
    match (describe(tls), describe(plain)) {
        (tls, plain) if tls == plain => tls,
        (tls, plain) => format!("with TLS: {tls}; without TLS: {plain}"),
    }
}

fn summarize(failures: &[HostFailure]) -> String {
    let each: Vec<_> =
        failures.iter().map(|failure| format!("{}: {}", failure.address, failure.cause)).collect();
    let read_only =
        |failure: &HostFailure| matches!(failure.cause, HostError::Standby | HostError::ReadOnly);
    match each.as_slice() {
        [only] => format!("cannot connect to {only}"),
        _ if failures.iter().all(read_only) => {
            format!("every host is read-only: {}", each.join("; "))
        }
        _ => format!("cannot connect to any host: {}", each.join("; ")),
    }
}

/// The whole message of an error: the server's own with its hint, or the I/O cause.
pub(crate) fn describe(error: &tokio_postgres::Error) -> String {
    if let Some(cause) = super::pool::connect_error(error) {
        return cause.to_string();
    }
    let Some(server) = error.as_db_error() else {
        return match super::tls::advice(error) {
            Some(advice) => format!("{} ({advice})", describe_chain(error)),
            None => describe_chain(error),
        };
    };
    let mut text = server.message().to_owned();
    // The detail of a statement's error can quote a row. That of a refused login or a NUL cannot.
    let is_harmless = server.parsed_severity() == Some(Severity::Fatal)
        || *server.code() == SqlState::UNTRANSLATABLE_CHARACTER;
    let detail = server.detail().filter(|_| is_harmless);
    for (label, part) in [("detail", detail), ("hint", server.hint())] {
        if let Some(part) = part {
            let _ = write!(text, " ({label}: {part})");
        }
    }
    text
}

/// Keeps a driver's error, along with its whole message.
pub(crate) fn cause(error: tokio_postgres::Error) -> crate::Cause {
    crate::Cause::worded(describe(&error), error)
}

/// As [`cause`], for a failed `pool.get()`.
pub(crate) fn pool_cause(error: PoolError) -> crate::Cause {
    match error {
        PoolError::Backend(error) => cause(error),
        other => crate::Cause::new(other),
    }
}
