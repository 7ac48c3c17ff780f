//! Sorts the driver's errors into ours.

use pgfleet_actors::secrets::{mask, without_input};
use tokio_postgres::error::Severity;

use super::{cause, describe};
use crate::{Cause, Error};

pub(crate) fn translate(error: tokio_postgres::Error) -> Error {
    let Some(refusal) = error.as_db_error() else { return Error::Unavailable(cause(error)) };
    let (sqlstate, message) = (refusal.code().clone(), refusal.message().to_owned());
    translate_refusal(sqlstate.code(), message, error)
}

/// For an error that the server sent, with this code and message.
pub(crate) fn translate_refusal(
    sqlstate: &str,
    message: String,
    error: impl std::error::Error + Send + Sync + 'static,
) -> Error {
    let (message, class) = (without_input(sqlstate, &message), sqlstate.get(..2));
    // The DETAIL of a violated constraint quotes the row, and a config may hold credentials.
    let message = if class == Some("23") { message.into() } else { Cause::worded(message, error) };
    match (sqlstate, class) {
        ("PF003", _) => Error::AlreadyAnswered,
        ("23514", _) | (_, Some("22")) => Error::Invalid(message.to_string()),
        ("25006" | "53300", _) | (_, Some("08" | "57")) => Error::Unavailable(message),
        _ => Error::Database { message, sqlstate: sqlstate.to_owned() },
    }
}

/// What we ask of a driver's error. It cannot be named outside the crate, so it is no promise.
pub trait DriverError: std::error::Error + Send + Sync + Sized + 'static {
    /// The SQLSTATE and the message, if the server sent the error.
    fn server_error(&self) -> Option<(&str, &str)>;

    /// Whether the server sent it with the severity ERROR, which does not end the session.
    fn is_plain_error(&self) -> bool;

    /// Whether the connection broke.
    fn is_broken(&self) -> bool;

    /// Its whole message.
    fn describe(&self) -> String;

    /// Its message, without the input that it quotes or any secret.
    fn masked(&self) -> String {
        mask(&without_input(self.sqlstate().unwrap_or_default(), &self.describe()))
    }

    fn sqlstate(&self) -> Option<&str> {
        self.server_error().map(|(sqlstate, _)| sqlstate)
    }

    /// Whether the server itself refused the statement and carries on. A fatal error can come after
    /// the commit is on disk, and a pooler reports a lost server under class 08.
    fn is_refusal(&self) -> bool {
        self.is_plain_error() && self.sqlstate().is_some_and(|code| !code.starts_with("08"))
    }

    fn into_cause(self) -> Cause {
        Cause::worded(self.masked(), self)
    }

    /// The answer to a row message.
    fn into_answer(self) -> Error {
        match self.server_error().map(|(code, message)| (code.to_owned(), message.to_owned())) {
            Some((sqlstate, message)) => translate_refusal(&sqlstate, message, self),
            None => Error::Unavailable(self.into_cause()),
        }
    }
}

impl DriverError for tokio_postgres::Error {
    fn server_error(&self) -> Option<(&str, &str)> {
        self.as_db_error().map(|error| (error.code().code(), error.message()))
    }

    fn is_plain_error(&self) -> bool {
        self.as_db_error().is_some_and(|error| error.parsed_severity() == Some(Severity::Error))
    }

    fn is_broken(&self) -> bool {
        self.is_closed()
    }

    fn describe(&self) -> String {
        describe(self)
    }
}

/// The cause of a statement's time-out.
pub(crate) fn silence(waited: std::time::Duration) -> Cause {
    format!("no answer in {waited:?}").into()
}
