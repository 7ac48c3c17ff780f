//! Sorts the driver's errors into ours.

use pgfleet_actors::secrets::without_input;

use crate::connect::{cause, describe};
use crate::{Cause, Error};

pub(crate) fn translate(error: impl Translate) -> Error {
    error.translate()
}

pub(crate) trait Translate {
    fn translate(self) -> Error;
}

impl Translate for tokio_postgres::Error {
    fn translate(self) -> Error {
        let Some(refusal) = self.as_db_error() else { return Error::Unavailable(cause(self)) };
        let (sqlstate, message) = (refusal.code().clone(), refusal.message().to_owned());
        translate_refusal(sqlstate.code(), message, self)
    }
}

impl Translate for &tokio_postgres::Error {
    fn translate(self) -> Error {
        match self.as_db_error() {
            Some(refusal) => sort(refusal.code().code(), refusal.message().into()),
            None => Error::Unavailable(describe(self).into()),
        }
    }
}

/// For an error that the server sent, with this code and message.
pub(crate) fn translate_refusal(
    sqlstate: &str,
    message: String,
    error: impl std::error::Error + Send + Sync + 'static,
) -> Error {
    let message = without_input(sqlstate, &message);
    // The DETAIL of a violated constraint quotes the row, and a config may hold credentials.
    let quotes_row = sqlstate.starts_with("23");
    sort(sqlstate, if quotes_row { message.into() } else { Cause::worded(message, error) })
}

fn sort(sqlstate: &str, message: Cause) -> Error {
    match (sqlstate, sqlstate.get(..2)) {
        ("23514", _) | (_, Some("22")) => Error::Invalid(message.to_string()),
        ("25006" | "53300", _) | (_, Some("08" | "57")) => Error::Unavailable(message),
        _ => Error::Database { message, sqlstate: sqlstate.to_owned() },
    }
}
