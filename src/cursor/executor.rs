//! Where the checks that a cursor shares with `lag` and `passed` run their statements.

use tokio_postgres::{Client, Row};

use crate::pg::{Params, translate};
use crate::worker::step::Reader;
use crate::{BoxError, Error, Tick};

pub(crate) enum Executor<'a> {
    /// The pool of a running cursor.
    Worker(&'a mut Reader, &'a Tick),
    /// The connection that an app gave to `lag` or `passed`.
    Client(&'a Client),
}

impl Executor<'_> {
    pub(crate) async fn query(&mut self, sql: &str, params: &Params) -> Result<Vec<Row>, BoxError> {
        match self {
            Self::Worker(reader, tick) => reader.query(tick, sql, params).await,
            Self::Client(client) => {
                params.query(client, sql).await.map_err(|error| translate(error).into())
            }
        }
    }

    /// For a statement that always selects one row.
    pub(crate) async fn query_one(&mut self, sql: &str, params: &Params) -> Result<Row, BoxError> {
        Ok(self.query(sql, params).await?.pop().ok_or("the statement selected no row")?)
    }
}

/// A check's error, for the caller of `lag` or `passed`. Any but the database's is a refusal.
pub(crate) fn into_error(error: BoxError) -> Error {
    error.downcast().map_or_else(|refusal| Error::Invalid(refusal.to_string()), |error| *error)
}

/// The text of an array with these elements, whatever their type.
pub(crate) fn array(elements: impl IntoIterator<Item = impl ToString>) -> String {
    let quoted = |text: String| format!("\"{}\"", text.replace('\\', r"\\").replace('"', r#"\""#));
    let elements: Vec<_> =
        elements.into_iter().map(|element| quoted(element.to_string())).collect();
    format!("{{{}}}", elements.join(","))
}

/// Whether the statement failed on a value that its type cannot hold.
pub(crate) fn is_data_exception(error: &BoxError) -> bool {
    let code = error.downcast_ref().and_then(tokio_postgres::Error::code);
    code.is_some_and(|code| code.code().starts_with("22"))
        || matches!(error.downcast_ref(), Some(Error::Invalid(_)))
}
