//! Reading what a statement selected.

use std::fmt::Display;

use serde::de::DeserializeOwned;
use tokio_postgres::Row;
use tokio_postgres::row::RowIndex;
use tokio_postgres::types::FromSql;

use crate::Error;

/// Reads a column without a panic, whatever the schema holds.
pub(crate) trait Fields {
    fn field<'a, T: FromSql<'a>>(&'a self, column: impl RowIndex + Display) -> Result<T, Error>;
}

impl Fields for Row {
    fn field<'a, T: FromSql<'a>>(&'a self, column: impl RowIndex + Display) -> Result<T, Error> {
        self.try_get(column).map_err(unexpected)
    }
}

pub(crate) fn first(rows: &[Row]) -> Result<&Row, Error> {
    rows.first().ok_or_else(|| Error::Schema("the schema gave no answer".into()))
}

/// Reads an answer that came as JSON.
pub(crate) fn parse<T: DeserializeOwned>(json: &str) -> Result<T, Error> {
    serde_json::from_str(json).map_err(unexpected)
}

fn unexpected(error: impl Display) -> Error {
    Error::Schema(format!("the schema gave an unexpected answer: {error}"))
}
