//! How a command fails, and the exit code of each way.

use std::error::Error;
use std::process::ExitCode;

use pgfleet::tokio_postgres;

use crate::text::escape;

pub enum Failure {
    /// `check` found a problem, and has printed it.
    Unhealthy,
    /// The row or replica is missing, or not in a state that allows this.
    No(String),
    /// The command line does not parse.
    Arguments(clap::Error),
    /// A value is not allowed.
    Usage(String),
    /// The database is out of reach, too slow, or refused.
    CouldNot(String),
}

impl Failure {
    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(match self {
            Self::Unhealthy | Self::No(_) => 1,
            Self::Arguments(_) | Self::Usage(_) => 2,
            Self::CouldNot(_) => 3,
        })
    }

    /// The lines for standard error.
    pub fn report(&self) -> String {
        match self {
            Self::Unhealthy => String::new(),
            Self::Arguments(error) => {
                hide_passwords(error.to_string()).lines().map(|line| escape(line) + "\n").collect()
            }
            Self::No(why) | Self::Usage(why) | Self::CouldNot(why) => {
                format!("error: {}\n", escape(&hide_passwords(why.clone())))
            }
        }
    }

    /// For sound arguments, where "invalid" means that the row is not in a state that allows this.
    pub fn refusal(error: pgfleet::Error) -> Self {
        match error {
            pgfleet::Error::Invalid(why) => Self::No(why),
            other => other.into(),
        }
    }

    /// A failure to reach the database, in the words of the innermost cause.
    pub fn unavailable(error: &(dyn Error + 'static)) -> Self {
        let cause = std::iter::successors(Some(error), |&error| error.source()).last();
        Self::CouldNot(format!("the database is unavailable: {}", cause.unwrap_or(error)))
    }
}

/// A connection string in the wrong place would be quoted back as an unknown argument or kind.
fn hide_passwords(mut text: String) -> String {
    for argument in std::env::args_os().skip(1) {
        let argument = argument.to_string_lossy();
        let value = match argument.split_once('=') {
            Some((flag, value)) if flag.starts_with("--") => value,
            _ => &argument,
        };
        let in_url = value.split_once("://").and_then(|(_, rest)| rest.rsplit_once('@'));
        let by_name = value.split_once("password").map(|(_, rest)| rest.trim_start());
        if in_url.is_some_and(|(login, _)| login.contains(':'))
            || by_name.is_some_and(|rest| rest.starts_with('='))
        {
            text = text.replace(value, "<connection string>");
        }
    }
    text
}

impl From<pgfleet::Error> for Failure {
    fn from(error: pgfleet::Error) -> Self {
        match error {
            pgfleet::Error::Invalid(why) => Self::Usage(why),
            pgfleet::Error::UnknownRow { .. }
            | pgfleet::Error::UnknownLimit(_)
            | pgfleet::Error::Suspended { .. }
            | pgfleet::Error::Unserved { .. }
            | pgfleet::Error::MailboxFull { .. }
            | pgfleet::Error::IdempotencyKeyReused { .. }
            | pgfleet::Error::Refused(_) => Self::No(error.to_string()),
            pgfleet::Error::Unavailable(ref why) if why.contains("statement timeout") => {
                Self::CouldNot(format!("{why}; --timeout allows it longer"))
            }
            _ => Self::CouldNot(error.to_string()),
        }
    }
}

impl From<tokio_postgres::Error> for Failure {
    fn from(error: tokio_postgres::Error) -> Self {
        let Some(refusal) = error.as_db_error() else { return Self::unavailable(&error) };
        // The detail is left out: it can quote a config or a checkpoint.
        let (code, message) = (refusal.code().code(), refusal.message());
        match (code, message.strip_prefix("pgfleet: ")) {
            ("P0002" | "22023" | "54000" | "55000" | "55006" | "PF004" | "PF005", Some(why)) => {
                Self::No(why.into())
            }
            ("22001" | "22008", Some(why)) => Self::Usage(why.into()),
            ("23514" | "22P05" | "22P02" | "22003", _) => Self::Usage(message.into()),
            ("57014", _) => Self::CouldNot(format!("{message}; --timeout allows it longer")),
            _ => Self::CouldNot(format!("the database refused: {message} (SQLSTATE {code})")),
        }
    }
}
