//! The followed table, as Postgres describes it.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::layout::{MAY_HIDE_ROWS, Pieces, WITH_PARTS};
use crate::cursor::Table;
use crate::cursor::checkpoint::snapshot::Snapshot;
use crate::cursor::executor::Executor;
use crate::cursor::shards::shard::{self, HASHED_TYPES};
use crate::pg::{Params, quote};
use crate::{BoxError, Error};

#[derive(Deserialize)]
pub(crate) struct Catalog {
    /// Qualified, and quoted by the server.
    pub(crate) name: String,
    /// The cluster, the database and the table. A dump and restore changes it.
    pub(crate) identity: String,
    /// The table's `relkind`.
    kind: char,
    pub(crate) oid: u32,
    /// When the table was described.
    pub(crate) present: Snapshot,
    /// The low bits of the id of the transaction that created the table.
    pub(crate) created_by: u32,
    /// The current role, quoted, if row security may hide rows from it.
    hides_rows_from: Option<String>,
    /// The encoding in which a shard hashes text.
    text_encoding: String,
    pub(crate) layout: String,
    pub(crate) pieces: Pieces,
    pub(crate) parts: Vec<Part>,
    pub(crate) has_default_partition: bool,
    columns: BTreeMap<String, Column>,
    /// The key columns of each complete B-tree index. `None` is an expression.
    indexes: Vec<Vec<Option<String>>>,
}

/// A partition or child table that holds rows, at any depth.
#[derive(Deserialize)]
pub(crate) struct Part {
    pub(crate) oid: u32,
    /// Qualified, and quoted by the server.
    pub(crate) name: String,
    is_foreign: bool,
    /// The low bits of the ids of the transactions that linked each level to the one above.
    linked_by: Vec<u32>,
}

#[derive(Deserialize)]
pub(crate) struct Column {
    pub(crate) type_name: String,
    /// The built-in type that it is, or is a domain over.
    base_type: Option<String>,
    /// Whether its collation, if it has one, takes only identical texts for equal.
    is_deterministic: bool,
    pub(crate) not_null: bool,
    /// Whether a sequence fills it, or it has a unique index to itself.
    pub(crate) is_unique: bool,
    /// The low bits of the id of the transaction that added or last altered it.
    pub(crate) changed_by: u32,
    /// Whether a foreign key can set it to NULL.
    is_set_null_by_key: bool,
    /// The quoted name of the sequence that is numbering the table's old rows, until that is done.
    pub(crate) backfill_sequence: Option<String>,
    rising_sequence: Option<RisingSequence>,
}

impl Column {
    pub(crate) fn is_text(&self) -> bool {
        matches!(self.base_type.as_deref(), Some("text" | "varchar" | "bpchar"))
    }

    /// Whether its ids only grow, but this role cannot check that they have not been set back.
    pub(crate) fn has_hidden_sequence(&self) -> bool {
        self.rising_sequence.as_ref().is_some_and(|sequence| !sequence.is_granted)
    }

    /// SQL for whether a foreign key or a change of type may have given a row its value. `name`
    /// comes quoted. A wider integer has the same hash.
    pub(crate) fn may_have_changed(&self, name: &str) -> String {
        let is_integer = matches!(self.base_type.as_deref(), Some("int2" | "int4" | "int8"));
        format!(
            "({} AND xmin = '{}' OR {} AND {name} IS NULL)",
            !is_integer, self.changed_by, self.is_set_null_by_key
        )
    }
}

/// A sequence that gives out each id above the last. With any other
/// step than 1, an app may be using each value as a block of ids.
#[derive(Deserialize)]
struct RisingSequence {
    oid: u32,
    /// Whether this role may look at it.
    is_granted: bool,
    /// There is none from its creation or restart until its next use.
    last_value: Option<i64>,
    /// Its quoted name, if this role may select from it.
    readable_as: Option<String>,
}

/// Every id that is given out from here on is above `last_id`, unless the sequence is set back.
#[derive(Clone, Copy)]
pub(crate) struct RisingIds {
    pub(crate) sequence: u32,
    pub(crate) last_id: i64,
}

impl Catalog {
    /// Describes the table, and refuses one whose rows this role cannot be sure to see.
    pub(crate) async fn read(database: &mut Executor<'_>, table: &Table) -> Result<Self, BoxError> {
        let sql = include_str!("catalog.sql")
            .replace("{{may_hide_rows}}", MAY_HIDE_ROWS)
            .replace("{{layout}}", &Pieces::ALL.sql())
            .replace("{{with_parts}}", WITH_PARTS);
        let mut params = Params::default();
        params.add(table);
        let row = database.query(&sql, &params).await?.pop().ok_or_else(|| {
            format!(
                "there is no table {table}; names are exact, and the schema is given separately"
            )
        })?;
        let catalog: Self = serde_json::from_str(row.try_get(0)?)
            .map_err(|error| format!("cannot describe the table {table}: {error}"))?;
        catalog.check_every_row_shows()?;
        Ok(catalog)
    }

    fn check_every_row_shows(&self) -> Result<(), String> {
        let table = &self.name;
        if matches!(self.kind, 'v' | 'm') {
            return Err(format!(
                "{table} is a view, where rows can appear without being inserted; follow the table \
                 behind it, with a filter if need be"
            ));
        }
        let foreign_part = self.parts.iter().find(|part| part.is_foreign).map(|part| &part.name);
        if let Some(foreign) = (self.kind == 'f').then_some(table).or(foreign_part) {
            return Err(format!(
                "{foreign} is a foreign table, whose rows are not written by this server's \
                 transactions; follow a table that keeps all its rows here"
            ));
        }
        match &self.hides_rows_from {
            Some(role) => Err(format!(
                "row security may hide rows of {table} from the role {role}, and a cursor would pass \
                 them for good. Use a role with BYPASSRLS, or one that a policy shows every row and \
                 no restrictive policy limits. If {role} may see every row, run: \
                 CREATE POLICY cursors_see_every_row ON {table} FOR SELECT TO {role} USING (true);"
            )),
            None => Ok(()),
        }
    }

    pub(crate) fn part_oids(&self) -> BTreeSet<u32> {
        self.parts.iter().map(|part| part.oid).collect()
    }

    /// The first part of the table's identity.
    pub(crate) fn cluster(&self) -> &str {
        cluster_in(&self.identity)
    }

    /// The table's oid in this identity, if that is of another table in the same database.
    pub(crate) fn other_oid_in(&self, identity: &str) -> Option<u32> {
        let (database, _) = self.identity.rsplit_once('/')?;
        let oid = identity.strip_prefix(database)?.strip_prefix('/')?.parse().ok()?;
        (oid != self.oid).then_some(oid)
    }

    /// The transaction that made this part's rows appear in the table.
    pub(crate) fn joined_at(&self, part: &Part) -> u64 {
        let links = part.linked_by.iter().map(|&xid| self.present.widen(xid));
        links.max().unwrap_or(self.present.xmax)
    }

    /// The sequence that fills this column, if it is certain that its ids only grow.
    pub(crate) async fn rising_ids(
        &self,
        database: &mut Executor<'_>,
        column: &str,
    ) -> Result<Option<RisingIds>, BoxError> {
        let Some(sequence) = &self.column(column)?.rising_sequence else { return Ok(None) };
        let last_id = match (sequence.last_value, &sequence.readable_as) {
            (Some(last_id), _) => last_id,
            (None, Some(name)) => {
                let sql = format!("SELECT last_value, is_called FROM {name}");
                let row = database.query_one(&sql, &Params::default()).await?;
                let (value, is_used): (i64, bool) = (row.try_get(0)?, row.try_get(1)?);
                value.saturating_sub((!is_used).into())
            }
            (None, None) => return Ok(None),
        };
        Ok(Some(RisingIds { sequence: sequence.oid, last_id }))
    }

    pub(crate) fn column(&self, name: &str) -> Result<&Column, Error> {
        self.columns.get(name).ok_or_else(|| {
            Error::Invalid(format!("the table {} has no column {}", self.name, quote(name)))
        })
    }

    /// SQL for the hash by which this column's values are sharded.
    pub(crate) fn hash(&self, name: &str) -> Result<String, Error> {
        let Column { type_name, base_type, is_deterministic, .. } = self.column(name)?;
        let refuse = |why: String| {
            Error::Invalid(format!("cannot shard {} by {}: {why}", self.name, quote(name)))
        };
        if !is_deterministic {
            return Err(refuse(
                "its collation is not deterministic, so equal values could go to different shards"
                    .to_owned(),
            ));
        }
        let hash = base_type.as_ref().and_then(|base| shard::hash(name, base, &self.text_encoding));
        hash.ok_or_else(|| {
            refuse(format!(
                "the type {type_name} has no hash that is sure to stay the same; use {HASHED_TYPES}"
            ))
        })
    }

    /// The [`hash`](Self::hash) of each column that has one.
    pub(crate) fn hashes(&self) -> BTreeMap<String, String> {
        let hash = |name: &String| Some((name.clone(), self.hash(name).ok()?));
        self.columns.keys().filter_map(hash).collect()
    }

    pub(crate) fn is_partitioned(&self) -> bool {
        self.kind == 'p'
    }

    /// Whether an index begins with this column, after any of those that `may_precede` it.
    pub(crate) fn is_indexed(&self, column: &str, may_precede: &[&str]) -> bool {
        self.indexes.iter().any(|keys| {
            let mut keys = keys.iter().map(Option::as_deref);
            keys.find(|key| key.is_none_or(|key| !may_precede.contains(&key))) == Some(Some(column))
        })
    }
}

pub(crate) fn cluster_in(identity: &str) -> &str {
    identity.split_once('/').map_or(identity, |(cluster, _)| cluster)
}
