//! A cursor row's config.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::shards::shard::Shard;
use crate::pg::quote;
use crate::{Declare, Error};

/// The config of a cursor's row. Names are taken exactly as given, as if quoted.
///
/// As JSON, where only `follow` is required:
///
/// ```json
/// {"follow": "outbox", "schema": "app", "id_column": "id", "xid_column": "xid",
///  "filter": {"tenant": "acme"}, "shard": {"by": "account", "index": 0, "of": 4},
///  "start": "present", "batch_size": 500}
/// ```
///
/// With an unknown field or a bad value, that cursor shows as `failing`, and no other is affected. The row's
/// target must be 1, which is the default. To share the work, use [`shards`](Self::shards).
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Cursor {
    follow: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    schema: Option<String>,
    #[serde(default = "id_column")]
    pub(crate) id_column: String,
    #[serde(default = "xid_column")]
    pub(crate) xid_column: String,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    filter: BTreeMap<String, Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) shard: Option<Shard>,
    #[serde(default)]
    pub(crate) start: Start,
    #[serde(default = "batch_size")]
    pub(crate) batch_size: usize,
}

// A filter's values may be secret.
impl std::fmt::Debug for Cursor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Cursor")
            .field("table", &self.table())
            .field("filtered_by", &self.filter.keys())
            .field("shard", &self.shard)
            .finish_non_exhaustive()
    }
}

fn id_column() -> String {
    "id".to_owned()
}

fn xid_column() -> String {
    "xid".to_owned()
}

fn batch_size() -> usize {
    500
}

/// Where a cursor with no checkpoint begins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Start {
    /// With the oldest row in the table.
    #[default]
    Beginning,
    /// With the rows that commit after its row was declared, or along with that. If the table gets its
    /// `xid` column later, the cursor starts then.
    Present,
}

/// A table's name. `"outbox"` converts into one on the search path, and `("app", "outbox")` into
/// one in that schema.
#[derive(Clone, Debug)]
pub struct Table {
    schema: Option<String>,
    name: String,
}

impl From<&str> for Table {
    fn from(name: &str) -> Self {
        Self { schema: None, name: name.to_owned() }
    }
}

impl From<(&str, &str)> for Table {
    fn from((schema, name): (&str, &str)) -> Self {
        Self { schema: Some(schema.to_owned()), name: name.to_owned() }
    }
}

/// The name as quoted SQL.
impl std::fmt::Display for Table {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if let Some(schema) = &self.schema {
            write!(f, "{}.", quote(schema))?;
        }
        f.write_str(&quote(&self.name))
    }
}

impl Cursor {
    /// A cursor on every row of this table, from the beginning.
    ///
    /// With row security, the cursor's role must be able to see every row, or the cursor stops before it skips any.
    /// Three sorts of role can: the owner, unless the table has `FORCE ROW LEVEL SECURITY`; a role with `BYPASSRLS`; and
    /// a role with a `USING (true)` policy and no restrictive policy. The cursor also calls `pg_control_system()`, which
    /// every role may unless that was revoked.
    pub fn new(table: impl Into<Table>) -> Self {
        let Table { schema, name } = table.into();
        Self {
            follow: name,
            schema,
            id_column: id_column(),
            xid_column: xid_column(),
            filter: BTreeMap::new(),
            shard: None,
            start: Start::default(),
            batch_size: batch_size(),
        }
    }

    /// Names the integer column that a sequence fills. `id` by default.
    ///
    /// Ids are said to *rise* if they come from a sequence with `INCREMENT 1`, `CACHE 1` and no `CYCLE`, on which the
    /// cursor's role has `USAGE` or `SELECT`. Only then is the order of delivery promised. Other ids work too, such as
    /// those that an app gives out in blocks. The difference also shows after a restore, and when you set a checkpoint
    /// by hand, as the [module's docs](crate::cursor) describe.
    pub fn id_column(mut self, column: impl Into<String>) -> Self {
        self.id_column = column.into();
        self
    }

    /// Names the `xid8` column that defaults to `pg_current_xact_id()`. `xid` by default.
    pub fn xid_column(mut self, column: impl Into<String>) -> Self {
        self.xid_column = column.into();
        self
    }

    /// Delivers only the rows whose `column` equals `value`, which is read as the column's type.
    /// Filters on several columns must all match.
    ///
    /// An index such as `(tenant, xid)` keeps each cursor from reading the other tenants' rows. You can change a filter,
    /// but the cursor stops if it has gone past rows that only the changed filter matches.
    pub fn filter(mut self, column: impl Into<String>, value: impl ToString) -> Self {
        self.filter.insert(column.into(), value.to_string().into());
        self
    }

    /// Delivers only shard `index`, counted from 0, of the `of` that the hash of the column `by`
    /// splits the rows into. Rows with equal values are in the same shard, and a NULL is in shard 0.
    ///
    /// There can be 1 to 1,024 shards. [`shards`](Self::shards) declares them all. Once they have
    /// run, only [`reshard`](super::reshard) can change them.
    ///
    /// The column needs no index. It may be a `smallint`, `integer`, `bigint`, `numeric`, `text`, `varchar`, `char`,
    /// `uuid`, `boolean` or `bytea`, or a domain over one. Every other type is refused, such as floats, times, enums,
    /// `jsonb` and `citext`, and so is text with a collation that is not deterministic.
    ///
    /// A row's shard is the first four bytes of the SHA-256 of the value's text in UTF-8, as a big-endian number, modulo
    /// `of`. That is the same on every Postgres version and architecture, under any setting. A `numeric` is hashed
    /// without trailing zeros after the point, a `char` without its padding, and a `bytea` as its bytes. In a
    /// `SQL_ASCII` database, text is hashed as it is stored.
    ///
    /// Each checkpoint records which shard it belongs to. So a shard whose config is edited stops with an error, as does
    /// any shard that the same edit added. That also happens if an older version of your app declares the old number of
    /// shards. Nothing is lost: put the config back, or reshard. If you rename the column, suspend the shards, and set
    /// its name in each config and in each checkpoint's `shard`.
    pub fn shard(mut self, by: impl Into<String>, index: u32, of: u32) -> Self {
        self.shard = Some(Shard { by: by.into(), index, of });
        self
    }

    /// Makes a row of `kind` for each [`shard`](Self::shard), with the keys `name/0`, `name/1` and
    /// so on. If `of` is not allowed, it makes only the first, which fails with the reason.
    ///
    /// Do not put the number of shards in `name`, as a shard with another key starts afresh, from where
    /// [`start`](Self::start) says.
    ///
    /// ```no_run
    /// # use pgfleet::{Declare, cursor::Cursor};
    /// # async fn run(fleet: pgfleet::Fleet) -> Result<(), pgfleet::Error> {
    /// let shards = Cursor::new("event").shards("project", "balances", "account", 4);
    /// fleet.send(Declare::many(shards)).await?;
    /// # Ok(()) }
    /// ```
    pub fn shards(
        self,
        kind: &str,
        name: &str,
        by: &str,
        of: u32,
    ) -> impl Iterator<Item = Declare> + use<> {
        let is_allowed = Shard { by: by.to_owned(), index: 0, of }.check().is_ok();
        let row = |index| {
            Declare::new(kind, format!("{name}/{index}")).config(self.clone().shard(by, index, of))
        };
        (0..if is_allowed { of } else { 1 }).map(row).collect::<Vec<_>>().into_iter()
    }

    /// Sets where the cursor begins. [`Start::Beginning`] by default.
    pub fn start(mut self, start: Start) -> Self {
        self.start = start;
        self
    }

    /// Sets the most rows in a batch, from 1 to 100,000. 500 by default.
    pub fn batch_size(mut self, rows: usize) -> Self {
        self.batch_size = rows;
        self
    }

    pub(crate) fn table(&self) -> Table {
        Table { schema: self.schema.clone(), name: self.follow.clone() }
    }

    /// Whether the two read the same rows in the same way, apart from their shards.
    pub(crate) fn has_same_rows_as(&self, other: &Self) -> bool {
        (&self.follow, &self.schema) == (&other.follow, &other.schema)
            && (&self.id_column, &self.xid_column) == (&other.id_column, &other.xid_column)
            && self.filters().eq(other.filters())
    }

    /// The filter's columns, and their values as text.
    pub(crate) fn filters(&self) -> impl Iterator<Item = (&str, String)> {
        self.filter.iter().map(|(column, value)| {
            (column.as_str(), value.as_str().map_or_else(|| value.to_string(), str::to_owned))
        })
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        if !(1..=100_000).contains(&self.batch_size) {
            let size = self.batch_size;
            return Err(Error::Invalid(format!(
                "batch_size is {size}; it must be from 1 to 100000"
            )));
        }
        self.shard.as_ref().map_or(Ok(()), Shard::check)?;
        let is_scalar =
            |value: &Value| value.is_string() || value.is_number() || value.is_boolean();
        match self.filter.iter().find(|(_, value)| !is_scalar(value)) {
            Some((column, _)) => Err(Error::Invalid(format!(
                "the filter on {column:?} must be a string, a number or a boolean"
            ))),
            None => Ok(()),
        }
    }
}
