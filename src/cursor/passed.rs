//! Which of a table's rows every cursor has passed, so that they can be deleted.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use super::declared::{Declared, describe};
use super::position::Position;
use super::shard::Shard;
use super::{Cursor, Table, rule};
use crate::Error;
use crate::step::{Params, quote};
use crate::store::translate;

/// Asks which rows of `table` every cursor has passed. `schema` is the fleet's.
///
/// It counts each row of the fleet whose config follows that table, of any kind, including one that
/// is suspended or has never run. A filtered cursor or a shard holds back only the rows that it
/// matches, and a shard whose row is missing holds back all of its own. A row that no cursor matches
/// is not passed. It is an error if one of the configs is not valid, if one of the cursors has rows
/// in doubt, or if row security may hide rows from `client`.
///
/// ```no_run
/// # async fn prune(tick: pgfleet::Tick) -> Result<(), pgfleet::BoxError> {
/// let client = tick.connection().await?;
/// pgfleet::cursor::passed(&client, tick.schema(), "outbox").await?.delete(&client).await?;
/// # Ok(()) }
/// ```
pub async fn passed(
    client: &Client,
    schema: &str,
    table: impl Into<Table>,
) -> Result<Passed, Error> {
    let table = table.into();
    let catalog = describe(client, &table).await?;
    let mut params = Params::default();
    // By name, since resolving another row's schema may need a privilege that this role lacks.
    let which = format!(
        "EXISTS (SELECT FROM pg_class t JOIN pg_namespace n ON n.oid = t.relnamespace
                 WHERE t.oid = {}::regclass AND t.relname = w.config ->> 'follow'
                   AND n.nspname = coalesce(w.config ->> 'schema', n.nspname))
         OR w.config ? 'follow' AND c.value ->> 'identity' = {}",
        params.add(&catalog.name),
        params.add(&catalog.identity)
    );
    let rows = Declared::read(client, (schema, "worker"), &which, &params).await?;
    // A checkpoint that is newer than the description would look like one from another cluster.
    let catalog = describe(client, &table).await?;
    let missing = missing_shards(&rows).into_iter().map(|cursor| (cursor, Position::default()));
    let mut cursors: Vec<_> = missing.collect();
    for mut row in rows {
        row.position.take_if(|position| position.other_table(&catalog).is_some());
        let position = row.resume(client, &catalog).await?;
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
            .entry((&cursor.id_column, &cursor.xid_column, columns, split))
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
    let (typed, renamed) = (typed.join(", "), renamed.join(", "));
    let (mut followed, mut waiting) = ("$1::jsonb IS NULL".to_owned(), String::new());
    for (group, (id, xid, columns, split)) in groups.keys().enumerate() {
        let mut matching = format!(
            "SELECT FROM (SELECT {renamed} FROM jsonb_to_recordset($1::jsonb -> {group}) AS m ({typed})) m
             WHERE true"
        );
        for (place, column) in (1..).zip(columns) {
            let of_type = &catalog.column(column)?.type_name;
            matching += &format!(" AND {} = \"pgfleet filter\"[{place}]::{of_type}", quote(column));
        }
        if let Some((by, of)) = split {
            matching += &format!(" AND {} % {of} = \"pgfleet shard\"", catalog.hash(by)?);
        }
        let field = |name: &str, _: &str| format!("\"pgfleet {name}\"");
        // What a new shard has inherited is left out, so those rows wait for its first window.
        let passed = rule::is_passed(&quote(id), &quote(xid), has_new_since, None, field);
        followed += &format!(" OR EXISTS ({matching})");
        waiting += &format!(" AND NOT EXISTS ({matching} AND NOT {passed})");
    }
    let parameter = groups.into_values().collect();
    let oids = catalog.parts.iter().map(|part| part.oid).chain([catalog.oid]).collect();
    Ok(Passed {
        table: catalog.name,
        oids,
        condition: format!("(({followed}){waiting})"),
        parameter,
    })
}

/// The rows of a table that every cursor had passed when [`passed`] was asked.
#[derive(Clone, Debug)]
pub struct Passed {
    table: String,
    /// The table and its parts. Nothing is known of the rows of one that has joined since.
    oids: Vec<u32>,
    condition: String,
    parameter: Value,
}

impl Passed {
    /// Deletes them in one statement, and returns how many they were.
    pub async fn delete(&self, client: &Client) -> Result<u64, Error> {
        let Self { table, oids, condition, parameter } = self;
        let sql = format!("DELETE FROM {table} WHERE tableoid = ANY ($2) AND {condition}");
        let params = [(parameter as _, Type::JSONB), (oids as _, Type::OID_ARRAY)];
        let deleted = client.execute_typed(&sql, &params).await;
        deleted.map_err(|error| translate(&error))
    }

    /// A condition on the table's columns that is true of them, for a statement of your own that
    /// archives them, or deletes only the old ones. It takes [`parameter`](Self::parameter) as `$1`.
    pub fn condition(&self) -> &str {
        &self.condition
    }

    /// The `jsonb` value for the [`condition`](Self::condition).
    pub fn parameter(&self) -> &Value {
        &self.parameter
    }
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
