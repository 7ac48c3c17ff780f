//! The parameters of statements.

use bytes::BytesMut;
use tokio_postgres::types::{Format, IsNull, ToSql, Type, to_sql_checked};
use tokio_postgres::{Client, Row};

use crate::BoxError;

/// Parameters as tokio-postgres takes them. With their types, a statement takes one round trip and
/// nothing is prepared, as a pooler needs.
pub(crate) type TypedParams<'a> = [(&'a (dyn ToSql + Sync), Type)];

/// A statement's parameters, in a form that any driver can bind.
#[derive(Clone, Debug, Default)]
pub struct Params(pub(crate) Vec<Value>);

#[derive(Clone, Debug)]
pub(crate) enum Value {
    Untyped(Untyped),
    Text(Option<String>),
    BigInt(Option<i64>),
    Texts(Vec<Option<String>>),
    BigInts(Vec<Option<i64>>),
    Integers(Vec<Option<i32>>),
    Booleans(Vec<bool>),
}

impl Params {
    /// Returns the value's placeholder, which the statement must use.
    pub(crate) fn push(&mut self, value: Value) -> String {
        self.0.push(value);
        format!("${}", self.0.len())
    }

    /// As [`push`](Self::push), for an [`Untyped`] value.
    pub(crate) fn add(&mut self, value: impl ToString) -> String {
        self.push(Value::Untyped(Untyped(value.to_string())))
    }

    pub(crate) fn typed(&self) -> Box<TypedParams<'_>> {
        self.0.iter().map(Value::typed).collect()
    }

    /// Runs `sql` unprepared. It must select only built-in types: the driver looks any other up
    /// with a prepared statement, and can deadlock doing so.
    pub(crate) async fn query(
        &self,
        client: &Client,
        sql: &str,
    ) -> Result<Vec<Row>, tokio_postgres::Error> {
        client.query_typed(sql, &self.typed()).await
    }
}

impl Value {
    fn typed(&self) -> (&(dyn ToSql + Sync), Type) {
        match self {
            Self::Untyped(value) => (value, Type::UNKNOWN),
            Self::Text(value) => (value, Type::TEXT),
            Self::BigInt(value) => (value, Type::INT8),
            Self::Texts(values) => (values, Type::TEXT_ARRAY),
            Self::BigInts(values) => (values, Type::INT8_ARRAY),
            Self::Integers(values) => (values, Type::INT4_ARRAY),
            Self::Booleans(values) => (values, Type::BOOL_ARRAY),
        }
    }
}

/// Text of no declared type. The server reads it as whatever the statement needs there, be that a
/// uuid or an enum, and plans with its value.
#[derive(Clone)]
pub(crate) struct Untyped(pub(crate) String);

// The driver logs a prepared statement's parameters, and this may be a checkpoint or a reply.
impl std::fmt::Debug for Untyped {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Untyped").finish_non_exhaustive()
    }
}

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
