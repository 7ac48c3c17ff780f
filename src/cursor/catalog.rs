//! The followed table, as Postgres describes it.

use std::collections::BTreeMap;

use serde::Deserialize;
use tokio_postgres::Row;

use super::{Cursor, Table};
use crate::Error;
use crate::step::{Params, quote};

#[derive(Deserialize)]
pub(super) struct Catalog {
    /// Qualified, and quoted by the server.
    pub(super) name: String,
    /// The cluster, the database and the table. A dump and restore changes it.
    pub(super) identity: String,
    columns: BTreeMap<String, Column>,
    /// The key columns of each complete B-tree index. `None` is an expression.
    indexes: Vec<Vec<Option<String>>>,
}

#[derive(Deserialize)]
pub(super) struct Column {
    pub(super) type_name: String,
    not_null: bool,
    /// Where the column's sequence stands, if it has one that this role may read.
    pub(super) sequence_at: Option<i64>,
}

impl Catalog {
    pub(super) fn statement(table: &Table) -> (&'static str, Params) {
        let mut params = Params::default();
        params.add(table);
        (include_str!("catalog.sql"), params)
    }

    pub(super) fn read(table: &Table, rows: &[Row]) -> Result<Self, Error> {
        let json = rows.first().and_then(|row| row.try_get(0).ok()).ok_or_else(|| {
            Error::Invalid(format!(
                "there is no table {table}; names are exact, and the schema is given separately"
            ))
        })?;
        serde_json::from_str(json)
            .map_err(|error| Error::Invalid(format!("cannot describe the table {table}: {error}")))
    }

    pub(super) fn column(&self, name: &str) -> Result<&Column, Error> {
        self.columns.get(name).ok_or_else(|| {
            Error::Invalid(format!("the table {} has no column {}", self.name, quote(name)))
        })
    }

    /// Refuses a table that this cursor could not follow safely and quickly, with the DDL to run.
    pub(super) fn check(&self, cursor: &Cursor) -> Result<(), Error> {
        let table = &self.name;
        let (id, xid) = (quote(&cursor.id_column), quote(&cursor.xid_column));
        let filtered: Vec<_> = cursor.filters().map(|(column, _)| column).collect();
        filtered.iter().try_for_each(|column| self.column(column).map(drop))?;
        let needs = [
            (&cursor.id_column, &id, "id_column", &["bigint", "integer", "smallint"][..], &[][..]),
            (&cursor.xid_column, &xid, "xid_column", &["xid8"][..], &filtered[..]),
        ];
        let mut ddl = Vec::new();
        for (name, quoted, setting, types, may_precede) in needs {
            match self.columns.get(name) {
                None if *name == cursor.xid_column => ddl.push(format!(
                    "ALTER TABLE {table} ADD COLUMN {xid} xid8 NOT NULL DEFAULT pg_current_xact_id();"
                )),
                None => ddl.push(format!(
                    "ALTER TABLE {table} ADD COLUMN {id} bigint GENERATED ALWAYS AS IDENTITY;"
                )),
                Some(column) if !types.contains(&&*column.type_name) => {
                    return Err(Error::Invalid(format!(
                        "the column {quoted} of {table} is of type {}, not {}; name another as {setting}",
                        column.type_name, types[0]
                    )));
                }
                Some(column) if !column.not_null => {
                    ddl.push(format!("ALTER TABLE {table} ALTER COLUMN {quoted} SET NOT NULL;"));
                }
                Some(_) => {}
            }
            if !self.is_indexed(name, may_precede) {
                ddl.push(format!("CREATE INDEX ON {table} ({quoted});"));
            }
        }
        if ddl.is_empty() {
            return Ok(());
        }
        Err(Error::Invalid(format!("a cursor cannot follow {table} yet; run: {}", ddl.join(" "))))
    }

    fn is_indexed(&self, column: &str, may_precede: &[&str]) -> bool {
        self.indexes.iter().any(|keys| {
            let mut keys = keys.iter().map(Option::as_deref);
            keys.find(|key| key.is_none_or(|key| !may_precede.contains(&key))) == Some(Some(column))
        })
    }
}
