//! Where a cursor that starts at the present begins: at its declaration.

use serde::{Deserialize, Serialize};

use super::position::Position;
use super::snapshot::Snapshot;
use crate::BoxError;
use crate::cursor::Cursor;
use crate::cursor::deliver::queries::TableQueries;
use crate::cursor::executor::Executor;
use crate::cursor::restore::refused::CheckpointRefused;
use crate::cursor::table::catalog::Catalog;
use crate::pg::Params;

/// The moment of a declaration. The trigger `note_cursor_start` stores it as the first checkpoint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Declaration {
    cluster: String,
    snapshot: Snapshot,
    /// The declaring transaction. Its own rows are delivered.
    xid: Option<u64>,
    /// Whether every row of the table had its transaction id by then.
    had_xid_column: bool,
}

impl Declaration {
    /// For a cursor whose checkpoint was cleared.
    pub(crate) fn now(catalog: &Catalog) -> Self {
        let (cluster, snapshot) = (catalog.cluster().to_owned(), catalog.present.clone());
        Self { cluster, snapshot, xid: None, had_xid_column: true }
    }

    /// The position that has passed every row from before the declaration.
    pub(crate) async fn position(
        &self,
        database: &mut Executor<'_>,
        catalog: &Catalog,
        cursor: &Cursor,
        source: &TableQueries,
    ) -> Result<Position, BoxError> {
        if self.cluster != catalog.cluster() || self.snapshot.xmax > catalog.present.xmax {
            return Err(CheckpointRefused::DeclaredElsewhere.into());
        }
        let mut seen = self.snapshot.clone().without(self.xid);
        // If the table got its `xid` column afterwards, its old rows have that step's transaction id.
        let [created_at, column_at] =
            [catalog.created_by, catalog.column(&cursor.xid_column)?.changed_by]
                .map(|xid| catalog.present.widen(xid));
        if !self.had_xid_column && seen.sees(created_at) && !seen.sees(column_at) {
            seen = catalog.present.up_to(column_at);
        }
        let mut params = Params::default();
        let was_there = format!("age(xmin) > age('{}'::xid)", seen.xmax as u32);
        let foreign_id = source.foreign_id(&was_there, &mut params);
        let sql = format!("SELECT {}, {foreign_id}", source.highest_id());
        let row = database.query_one(&sql, &params).await?;
        Ok(Position {
            table: Some(catalog.name.clone()),
            identity: Some(catalog.identity.clone()),
            parts: Some(catalog.part_oids()),
            seen: Some(seen),
            highest_id: row.try_get(0)?,
            after_id: row.try_get(1)?,
            shard: cursor.shard.clone(),
            ..Position::default()
        })
    }
}
