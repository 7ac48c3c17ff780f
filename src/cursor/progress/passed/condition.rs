//! The SQL condition that a row has been passed by every cursor that matches it.

use std::collections::BTreeMap;

use serde_json::Value;
use tokio_postgres::Client;

use super::followers::Followers;
use super::group::Group;
use crate::Error;
use crate::cursor::executor::array;
use crate::cursor::progress::declared::{Declared, describe};
use crate::cursor::table::catalog::Catalog;

/// The parts of the condition on a row, as they are put together.
#[derive(Default)]
pub(crate) struct Condition {
    /// ` OR …` for each group of the table's own cursors: one of them matches the row.
    followed: String,
    /// ` AND …` for each group of cursors: none that matches the row still needs it.
    waiting: String,
    /// The filters and positions of each group.
    parameter: Vec<Value>,
}

impl Condition {
    /// `pruned` is the table that the condition is for.
    pub(crate) async fn add(
        &mut self,
        client: &Client,
        pruned: &Catalog,
        Followers { table, are_own, rows }: Followers,
    ) -> Result<(), Error> {
        // A checkpoint that is newer than the description would look like one from another cluster.
        let catalog = describe(client, &table).await?;
        let mut cursors: Vec<_> =
            missing_shards(&rows).into_iter().map(|row| (row, Default::default())).collect();
        for mut row in rows {
            row.position.take_if(|position| position.other_table(&catalog).is_some());
            let position = row.resume(client, &catalog).await?;
            cursors.push((row, position));
        }
        let in_table = if are_own { "true".to_owned() } else { is_stored_in(&catalog) };
        for group in Group::split(&catalog, &cursors) {
            // A child may have columns that the table lacks, and then all its rows wait.
            if !are_own && group.columns().any(|column| pruned.column(column).is_err()) {
                self.waiting += &format!(" AND NOT {in_table}");
                continue;
            }
            group.check_counts(client).await?;
            let cursors = Group::relation(&format!("$1::jsonb -> {}", self.parameter.len()));
            self.parameter.push(group.parameter());
            let matching =
                format!("SELECT FROM {cursors} WHERE {in_table} AND {}", group.matches()?);
            let (is_passed, is_unchecked) = (group.is_passed(), group.is_unchecked());
            self.waiting +=
                &format!(" AND NOT EXISTS ({matching} AND (NOT {is_passed} OR {is_unchecked}))");
            if are_own {
                self.followed += &format!(" OR EXISTS ({matching})");
            }
        }
        Ok(())
    }

    /// The condition and its parameter. Nothing is known of the rows of a part that joins later.
    pub(crate) fn finish(self, pruned: &Catalog) -> (String, Value) {
        let Self { followed, waiting, parameter } = self;
        let sql = format!("{} AND ($1::jsonb IS NULL{followed}){waiting}", is_stored_in(pruned));
        (sql, parameter.into())
    }
}

/// The condition that a row is in this table, or in one of the parts that it was described with.
fn is_stored_in(catalog: &Catalog) -> String {
    let oids = catalog.parts.iter().map(|part| part.oid).chain([catalog.oid]);
    format!("tableoid = ANY ('{}')", array(oids))
}

/// Stand-ins for the shards that have no row, although others of the same cursor do.
///
/// The shards of one cursor have the same kind, filter and split, and the same name if their keys
/// are `NAME/INDEX`. Several cursors may be alike in all that, and each index must then come as
/// often as any other.
fn missing_shards(rows: &[Declared]) -> Vec<Declared> {
    let mut cursors = BTreeMap::new();
    for Declared { kind, key, cursor, .. } in rows {
        let Some(shard) = &cursor.shard else { continue };
        let which = (kind, shard.name_in(key), cursor.filters().collect::<Vec<_>>(), shard.split());
        let (_, counts) = cursors.entry(which).or_insert((cursor, vec![0; shard.of as usize]));
        counts[shard.index as usize] += 1;
    }
    let mut missing = Vec::new();
    for ((kind, .., (by, of)), (cursor, counts)) in cursors {
        let most = counts.iter().max();
        let short = (0..).zip(&counts).filter(|(_, count)| Some(*count) < most);
        missing.extend(short.map(|(index, _)| Declared {
            kind: kind.clone(),
            key: index.to_string(),
            cursor: cursor.clone().shard(by, index, of),
            position: None,
        }));
    }
    missing
}
