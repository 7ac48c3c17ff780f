//! Which of a table's rows every cursor has passed, so that they can be deleted.

mod condition;
mod followers;
mod group;

use serde_json::Value;
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use self::condition::Condition;
use super::declared::{describe, value};
use crate::Error;
use crate::cursor::Table;
use crate::pg::{Params, quote, translate};

/// How many rows [`Passed::delete`] looks at in one statement.
const BATCH: u32 = 10_000;

/// Asks which rows of `table` every cursor has passed. `schema` is the fleet's.
///
/// A row is passed if one of this fleet's cursors on `table` matches it, and no cursor still needs
/// it. That counts cursors that are suspended, retired or have never run, those on the table's partitions,
/// children and parents, and those of other fleets in the database. A filtered cursor or a shard
/// holds back only the rows that it matches, and a shard whose row is missing holds back all of its own, as
/// long as another shard of that cursor exists. Two sharded cursors with the same kind, table and filter are told
/// apart by their names, so give their shards keys of the form `NAME/INDEX`.
///
/// It is an error if one of those cursors has a config that is not valid or rows in doubt, if any
/// cursor names a table that cannot be found, or if row security may hide rows from `client`.
///
/// A config that names no table, such as `"follow": "public.outbox"`, may be meant for any. So the error names that
/// row, until you correct or remove it.
///
/// It goes by the stored checkpoints, so it works from any process whose role may read `worker` and `checkpoint`. If
/// another fleet can read the table, but that role cannot check its cursors, it fails with the grants to run. It cannot
/// see a fleet in another database, or tell that a fleet which it cannot read logs in as a superuser.
///
/// Each call checks the rows among the ids that cursors have only [counted](crate::cursor#rows-with-an-old-xid). It
/// reads them once, however many cursors there are.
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
    let (followers, unchanged) = followers::find(client, schema, &catalog).await?;
    let own = followers.iter().filter(|followers| followers.are_own).flat_map(|own| &own.rows);
    let started = own.filter(|row| row.position.is_some());
    let id_column = started.map(|row| quote(&row.cursor.id_column)).next();
    let mut condition = Condition::default();
    for followers in followers {
        condition.add(client, &catalog, followers).await?;
    }
    let (rows, parameter) = condition.finish(&catalog);
    Ok(Passed {
        asked: (schema.to_owned(), table),
        table: catalog.name,
        id_column,
        condition: format!("({unchanged} AND {rows})"),
        unchanged,
        parameter,
    })
}

/// The rows of a table that every cursor had passed when [`passed`] was asked.
#[derive(Clone)]
pub struct Passed {
    /// The fleet's schema and the table, to ask again.
    asked: (String, Table),
    table: String,
    /// Quoted. There is none if no cursor has begun, and so no row is passed.
    id_column: Option<String>,
    /// The part of `condition` that holds until a cursor is declared, changed or rewound.
    unchanged: String,
    condition: String,
    parameter: Value,
}

impl Passed {
    /// Deletes them in the order of their ids, and returns how many they were.
    ///
    /// Each statement deletes up to 10,000 rows, and commits by itself unless `client` is in a
    /// transaction. If a cursor is declared, changed or rewound meanwhile, it asks [`passed`] again
    /// before it goes on.
    pub async fn delete(&self, client: &Client) -> Result<u64, Error> {
        let Self { asked: (schema, name), table, id_column: Some(id), .. } = self else {
            return Ok(0);
        };
        let none = Params::default();
        let highest = format!("SELECT max({id})::bigint FROM {table}");
        let Some(end) = value::<Option<i64>>(client, &highest, &none).await? else { return Ok(0) };
        let (mut current, mut first, mut deleted) = (self.clone(), i64::MIN, 0);
        loop {
            let batch_end = format!(
                "SELECT {id}::bigint FROM {table} WHERE {id} >= {first} ORDER BY {id} OFFSET {} LIMIT 1",
                BATCH - 1
            );
            let last = value::<Option<i64>>(client, &batch_end, &none).await?.unwrap_or(end);
            if !value::<bool>(client, &format!("SELECT {}", current.unchanged), &none).await? {
                current = passed(client, schema, name.clone()).await?;
            }
            let Self { condition, parameter, .. } = &current;
            let sql = format!(
                "DELETE FROM {table} WHERE {id} BETWEEN {first} AND {last} AND {condition}"
            );
            let batch = client.execute_typed(&sql, &[(parameter, Type::JSONB)]).await;
            deleted += batch.map_err(translate)?;
            if last >= end {
                return Ok(deleted);
            }
            first = last + 1;
        }
    }

    /// A condition on the table's columns that is true of them, for a statement of your own that
    /// archives them, or deletes only the old ones. It takes [`parameter`](Self::parameter) as `$1`.
    /// Run it on the table itself, as it reads system columns.
    ///
    /// Once a cursor has been declared, changed or rewound, it is true of no row: ask again.
    pub fn condition(&self) -> &str {
        &self.condition
    }

    /// The `jsonb` value for the [`condition`](Self::condition).
    pub fn parameter(&self) -> &Value {
        &self.parameter
    }
}

// The cursors' filters may hold anything.
impl std::fmt::Debug for Passed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Passed").field("table", &self.table).finish_non_exhaustive()
    }
}
