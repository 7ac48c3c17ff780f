//! The SQL condition that a row has been passed by every cursor that matches it.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tokio_postgres::Client;

use super::followers::Followers;
use crate::Error;
use crate::cursor::catalog::Catalog;
use crate::cursor::declared::{Declared, describe};
use crate::cursor::position::Position;
use crate::cursor::shard::Shard;
use crate::cursor::{Cursor, rule};
use crate::step::quote;

/// The parts of the condition on a row, as they are put together.
#[derive(Default)]
pub(super) struct Condition {
    /// ` OR …` for each group of the table's own cursors: one of them matches the row.
    followed: String,
    /// ` AND …` for each group of cursors: none that matches the row still needs it.
    waiting: String,
    /// The filters and positions of each group.
    parameter: Vec<Value>,
}

impl Condition {
    /// `pruned` is the table that the condition is for.
    pub(super) async fn add(
        &mut self,
        client: &Client,
        pruned: &Catalog,
        Followers { table, are_own, rows }: Followers,
    ) -> Result<(), Error> {
        // A checkpoint that is newer than the description would look like one from another cluster.
        let catalog = describe(client, &table).await?;
        let missing = missing_shards(&rows).into_iter().map(|cursor| (cursor, Position::default()));
        let mut cursors: Vec<_> = missing.collect();
        for mut row in rows {
            row.position.take_if(|position| position.other_table(&catalog).is_some());
            let position = row.resume(client, &catalog).await?;
            row.check_counts(client, &catalog, &position).await?;
            cursors.push((row.cursor, position));
        }
        let has_new_since = cursors.iter().any(|(_, position)| position.new_since.is_some());
        // Cursors that use the same columns share one join, however many tenants or shards they are.
        let mut groups = BTreeMap::<_, Vec<Value>>::new();
        for (cursor, position) in &cursors {
            let (columns, values): (Vec<_>, Vec<_>) = cursor.filters().unzip();
            let mut fields = rule::fields(position);
            fields["filter"] = json!(values);
            fields["shard"] = json!(cursor.shard.as_ref().map(|shard| shard.index));
            let split = cursor.shard.as_ref().map(Shard::split);
            groups
                .entry((&*cursor.id_column, &*cursor.xid_column, columns, split))
                .or_default()
                .push(fields);
        }
        // The fields get names that no column of the table is likely to have.
        let fields = rule::FIELDS.into_iter().chain([("filter", "text[]"), ("shard", "bigint")]);
        let (typed, renamed): (Vec<_>, Vec<_>) = fields
            .map(|(name, of_type)| {
                (format!("{name} {of_type}"), format!("{name} AS \"pgfleet {name}\""))
            })
            .unzip();
        let (typed, renamed, in_table) =
            (typed.join(", "), renamed.join(", "), is_stored_in(&catalog));
        for ((id, xid, columns, split), positions) in groups {
            let mut used = columns.iter().copied().chain([id, xid]).chain(split.map(|(by, _)| by));
            // A child may have columns that the table lacks, and then all its rows wait.
            if !are_own && used.any(|column| pruned.column(column).is_err()) {
                self.waiting += &format!(" AND NOT {in_table}");
                continue;
            }
            let mut matching = format!(
                "SELECT FROM (SELECT {renamed} FROM jsonb_to_recordset($1::jsonb -> {}) AS m ({typed})) m
                 WHERE {}",
                self.parameter.len(),
                if are_own { "true" } else { &in_table }
            );
            self.parameter.push(positions.into());
            for (place, column) in (1..).zip(columns) {
                let of_type = &catalog.column(column)?.type_name;
                matching +=
                    &format!(" AND {} = \"pgfleet filter\"[{place}]::{of_type}", quote(column));
            }
            if let Some((by, of)) = split {
                matching += &format!(" AND {} % {of} = \"pgfleet shard\"", catalog.hash(by)?);
            }
            let field = |name: &str, _: &str| format!("\"pgfleet {name}\"");
            // What a new shard has inherited is left out, so those rows wait for its first window.
            let passed = rule::is_passed(&quote(id), &quote(xid), has_new_since, None, field);
            self.waiting += &format!(" AND NOT EXISTS ({matching} AND NOT {passed})");
            if are_own {
                self.followed += &format!(" OR EXISTS ({matching})");
            }
        }
        Ok(())
    }

    /// The condition and its parameter. Nothing is known of the rows of a part that joins later.
    pub(super) fn finish(self, pruned: &Catalog) -> (String, Value) {
        let Self { followed, waiting, parameter } = self;
        let sql = format!("{} AND ($1::jsonb IS NULL{followed}){waiting}", is_stored_in(pruned));
        (sql, parameter.into())
    }
}

/// The condition that a row is in this table, or in one of the parts that it was described with.
fn is_stored_in(catalog: &Catalog) -> String {
    let oids = catalog.parts.iter().map(|part| part.oid).chain([catalog.oid]);
    let oids: Vec<_> = oids.map(|oid| oid.to_string()).collect();
    format!("tableoid = ANY ('{{{}}}')", oids.join(","))
}

/// The configs of the shards that have no row, although others of the same cursor do.
///
/// The shards of one cursor have the same kind, filter and split, and the same name if their keys
/// are `NAME/INDEX`. Several cursors may be alike in all that, and each index must then come as
/// often as any other.
fn missing_shards(rows: &[Declared]) -> Vec<Cursor> {
    let mut cursors = BTreeMap::new();
    for Declared { kind, key, cursor, .. } in rows {
        let Some(shard) = &cursor.shard else { continue };
        let which = (kind, shard.name_in(key), cursor.filters().collect::<Vec<_>>(), shard.split());
        let (_, counts) = cursors.entry(which).or_insert((cursor, vec![0; shard.of as usize]));
        counts[shard.index as usize] += 1;
    }
    let mut missing = Vec::new();
    for ((.., (by, of)), (cursor, counts)) in cursors {
        let most = counts.iter().max();
        let short = (0..).zip(&counts).filter(|(_, count)| Some(*count) < most);
        missing.extend(short.map(|(index, _)| cursor.clone().shard(by, index, of)));
    }
    missing
}
