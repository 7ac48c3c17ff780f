//! The parameters of statements.

use bytes::BytesMut;
use tokio_postgres::types::{Format, IsNull, ToSql, Type, to_sql_checked};
use tokio_postgres::{Client, Row};

use crate::BoxError;

/// Typed, so that a statement takes one round trip and nothing is prepared, as a pooler needs.
pub(crate) type TypedParams<'a> = [(&'a (dyn ToSql + Sync), Type)];

/// A statement's parameters. Each travels as text of no declared type, so the server reads it as
/// whatever the statement needs there, be that a uuid or an enum, and plans with its value.
#[derive(Default)]
pub(crate) struct Params(Vec<Untyped>);

impl Params {
    /// Returns the value's placeholder, which the statement must use.
    pub(crate) fn add(&mut self, value: impl ToString) -> String {
        self.0.push(Untyped(value.to_string()));
        format!("${}", self.0.len())
    }

    /// Runs `sql` unprepared. It must select only built-in types: the driver looks any other up
    /// with a prepared statement, and can deadlock doing so.
    pub(crate) async fn query(
        &self,
        client: &Client,
        sql: &str,
    ) -> Result<Vec<Row>, tokio_postgres::Error> {
        let params: Vec<_> = self.0.iter().map(|value| (value as _, Type::UNKNOWN)).collect();
        client.query_typed(sql, &params).await
    }
}

#[derive(Debug)]
struct Untyped(String);

impl ToSql for Untyped {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, BoxError> {
        out.extend_from_slice(self.0.as_bytes());
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        Format::Text
    }

    to_sql_checked!();
}
