//! A row of the table, as it was read.

use std::panic::catch_unwind;

use pgfleet_actors::{describe_panic, json};
use serde::de::DeserializeOwned;
use tokio_postgres::Row;
use tokio_postgres::types::{FromSql, Type};

use crate::BoxError;
use crate::cursor::shards::moved::Rewritten;

pub(crate) struct Fetched<T> {
    pub(crate) id: i64,
    /// Only a shard asks.
    pub(crate) rewritten: Option<Rewritten>,
    content: Content<T>,
}

enum Content<T> {
    Parsed(Result<T, String>),
    Json(String),
}

impl<T: DeserializeOwned> Fetched<T> {
    /// From the columns that the cursor selects.
    pub(super) fn parse(row: Row) -> Result<Self, BoxError> {
        Self::read(&row, |json| Content::Parsed(parse(json)))
    }

    /// The same, but it keeps the JSON and runs none of the app's code yet.
    pub(super) fn keep(row: Row) -> Result<Self, BoxError> {
        Self::read(&row, |json| Content::Json(json.to_owned()))
    }

    fn read(row: &Row, content: impl FnOnce(&str) -> Content<T>) -> Result<Self, BoxError> {
        let rewritten = match row.try_get::<_, Option<Vec<i64>>>(2)?.as_deref() {
            Some(&[xid, by, moved]) => Some(Rewritten {
                xid: xid.try_into()?,
                by: by.try_into()?,
                may_have_moved: moved == 1,
            }),
            _ => None,
        };
        let content = content(row.try_get::<_, JsonText>(1)?.0);
        Ok(Self { id: row.try_get(0)?, rewritten, content })
    }

    pub(crate) fn from_json(id: i64, json: String) -> Self {
        Self { id, rewritten: None, content: Content::Json(json) }
    }

    pub(crate) fn json(&self) -> Result<&str, BoxError> {
        match &self.content {
            Content::Json(json) => Ok(json),
            Content::Parsed(_) => Err("the row was read without its JSON".into()),
        }
    }

    pub(crate) fn into_row(self, table: &str) -> Result<T, BoxError> {
        let Self { id, content, .. } = self;
        let parsed = match content {
            Content::Parsed(parsed) => parsed,
            Content::Json(json) => parse(&json),
        };
        parsed.map_err(|error| {
            format!("the row of {table} with id {id} does not fit the handler's type: {error}")
                .into()
        })
    }
}

/// A panic in the app's `Deserialize` is this row's failure, and must not cut another's recording short.
fn parse<T: DeserializeOwned>(json: &str) -> Result<T, String> {
    let parsed = catch_unwind(|| json::from_str(json)).map_err(|panic| describe_panic(&*panic))?;
    parsed.map_err(|error| error.to_string())
}

/// A value of the type `json`, which costs the server less than one that is cast to text.
struct JsonText<'a>(&'a str);

impl<'a> FromSql<'a> for JsonText<'a> {
    fn from_sql(_: &Type, raw: &'a [u8]) -> Result<Self, BoxError> {
        Ok(Self(str::from_utf8(raw)?))
    }

    fn accepts(of_type: &Type) -> bool {
        *of_type == Type::JSON
    }
}
