//! Sorts the driver's errors into ours.

use crate::Error;
use crate::connect::describe;

pub(crate) fn translate(error: &tokio_postgres::Error) -> Error {
    let Some(refusal) = error.as_db_error() else { return Error::Unavailable(describe(error)) };
    // The detail is left out: it can quote a row, and a config may hold credentials.
    translate_refusal(refusal.code().code(), refusal.message().to_owned())
}

/// For an error that the server sent.
pub(crate) fn translate_refusal(sqlstate: &str, message: String) -> Error {
    match (sqlstate, sqlstate.get(..2)) {
        ("23514", _) | (_, Some("22")) => Error::Invalid(message),
        ("25006" | "53300", _) | (_, Some("08" | "57")) => Error::Unavailable(message),
        _ => Error::Database { message, sqlstate: sqlstate.to_owned() },
    }
}
