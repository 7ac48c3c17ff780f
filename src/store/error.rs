//! Sorts the driver's errors into ours.

use pgfleet_actors::secrets::without_input;

use crate::connect::cause;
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
        ("23514", _) | (_, Some("22")) => Error::Invalid(message.to_string()),
        ("25006" | "53300", _) | (_, Some("08" | "57")) => Error::Unavailable(message),
        _ => Error::Database { message, sqlstate: sqlstate.to_owned() },
    }
}
