//! What the stored checkpoints say about a table's rows: a cursor's lag, and which can be deleted.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Row};

use super::catalog::Catalog;
use super::position::{Position, ids_went_back};
use super::source::Source;
use super::{Cursor, Start, Table};
use crate::Error;
use crate::step::{Params, quote};
use crate::store::translate;

/// Counts the committed rows that this cursor has yet to deliver. `schema` is the fleet's.
///
/// It goes by the stored checkpoint, so it works from any process, and while the row is suspended
/// or unheld. It takes time in proportion to the lag.
pub async fn lag(client: &Client, schema: &str, kind: &str, key: &str) -> Result<u64, Error> {
    let mut params = Params::default();
    let which = format!("w.kind = {} AND w.key = {}", params.add(kind), params.add(key));
    let unknown = || Error::UnknownRow { kind: kind.into(), key: key.into() };
    let (cursor, position) =
        declared(client, schema, &which, &params).await?.pop().ok_or_else(unknown)?;
    let catalog = describe(client, &cursor.table()).await?;
    catalog.check(&cursor)?;
    let position = match position {
        None if cursor.start == Start::Present => return Ok(0),
        position => position.unwrap_or_default(),
    };
    check_ids(&catalog, &cursor, &position)?;
    let (source, mut params) = (Source::new(&catalog, &cursor), Params::default());
    let Source { table, id, xid, .. } = &source;
    let filter = source.filter(&mut params);
    let mark = params.add(mark(&position));
    let passed = is_passed(id, xid, |field, of_type| {
        format!("(SELECT ({mark}::jsonb ->> '{field}')::{of_type})")
    });
    // This narrows the search to what the indexes can find.
    let recent = match (&position.seen, position.highest_id) {
        (Some(seen), Some(highest)) => {
            format!("{xid} >= {} OR {id} > {}::bigint", params.add(seen.xmin), params.add(highest))
        }
        _ => "true".to_owned(),
    };
    let sql =
        format!("SELECT count(*) FROM {table} WHERE {filter} AND ({recent}) AND NOT {passed}");
    let rows = query(client, &sql, &params).await?;
    let count = rows.first().map_or(Ok(0), |row| row.try_get::<_, i64>(0));
    Ok(count.map_err(|error| translate(&error))?.unsigned_abs())
}

/// Asks which rows of `table` every cursor has passed. `schema` is the fleet's.
///
/// It counts each row of the fleet whose config follows that table, of any kind, including one that
/// is suspended or has never run. A filtered cursor holds back only the rows that it matches, and a
/// row that no cursor matches is not passed. If one of the configs is not valid, that is an error.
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
    let catalog = describe(client, &table.into()).await?;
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
    // Cursors that use the same columns share one join, however many tenants they are.
    let mut groups = BTreeMap::<_, Vec<Value>>::new();
    for (cursor, position) in declared(client, schema, &which, &params).await? {
        let (columns, values): (Vec<_>, Vec<_>) =
            cursor.filters().map(|(column, value)| (column.to_owned(), value)).unzip();
        let is_of_this_table = |position: &Position| {
            position.table.as_ref().is_none_or(|table| *table == catalog.name)
                || position.identity.as_ref() == Some(&catalog.identity)
        };
        let position = position.filter(is_of_this_table).unwrap_or_default();
        check_ids(&catalog, &cursor, &position)?;
        let mut mark = mark(&position);
        mark["filter"] = json!(values);
        groups.entry((cursor.id_column, cursor.xid_column, columns)).or_default().push(mark);
    }
    let (mut followed, mut waiting) = ("$1::jsonb IS NULL".to_owned(), String::new());
    for (group, (id, xid, columns)) in groups.keys().enumerate() {
        let mut matching = format!(
            "SELECT FROM (SELECT after_id, highest_id, seen, window_to, last_id, filter
                 FROM jsonb_to_recordset($1::jsonb -> {group}) AS m (after_id bigint, highest_id bigint,
                     seen pg_snapshot, window_to pg_snapshot, last_id bigint, filter text[])
             ) m (\"pgfleet after_id\", \"pgfleet highest_id\", \"pgfleet seen\", \"pgfleet window_to\",
                  \"pgfleet last_id\", \"pgfleet filter\")
             WHERE true"
        );
        for (place, column) in (1..).zip(columns) {
            let of_type = &catalog.column(column)?.type_name;
            matching += &format!(" AND {} = \"pgfleet filter\"[{place}]::{of_type}", quote(column));
        }
        let passed = is_passed(&quote(id), &quote(xid), |field, _| format!("\"pgfleet {field}\""));
        followed += &format!(" OR EXISTS ({matching})");
        waiting += &format!(" AND NOT EXISTS ({matching} AND NOT {passed})");
    }
    let parameter = groups.into_values().collect();
    Ok(Passed { table: catalog.name, condition: format!("(({followed}){waiting})"), parameter })
}

/// The rows of a table that every cursor had passed when [`passed`] was asked.
#[derive(Clone, Debug)]
pub struct Passed {
    table: String,
    condition: String,
    parameter: Value,
}

impl Passed {
    /// Deletes them in one statement, and returns how many they were.
    pub async fn delete(&self, client: &Client) -> Result<u64, Error> {
        let sql = format!("DELETE FROM {} WHERE {}", self.table, self.condition);
        let deleted = client.execute_typed(&sql, &[(&self.parameter, Type::JSONB)]).await;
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

/// New rows that repeat old ids would count as passed, and be deleted without being delivered.
fn check_ids(catalog: &Catalog, cursor: &Cursor, position: &Position) -> Result<(), Error> {
    let is_restored = position.identity.as_ref() != Some(&catalog.identity);
    let ceiling = position.highest_id.filter(|_| is_restored);
    if position.is_ahead_of(catalog.column(&cursor.id_column)?.sequence_at, ceiling) {
        return Err(Error::Invalid(ids_went_back(&catalog.name)));
    }
    Ok(())
}

/// A position, with the fields that [`is_passed`] reads.
fn mark(position: &Position) -> Value {
    let Position { after_id, highest_id, seen, window, .. } = position;
    let (window_to, last_id) = window.as_ref().map(|window| (&window.to, window.last_id)).unzip();
    json!({
        "after_id": after_id, "highest_id": highest_id, "seen": seen,
        "window_to": window_to, "last_id": last_id,
    })
}

/// The rule of [`Position`] as SQL. `field` gives the expression for a field of this name and type.
fn is_passed(id: &str, xid: &str, field: impl Fn(&str, &str) -> String) -> String {
    let [after, highest, last] = ["after_id", "highest_id", "last_id"].map(|f| field(f, "bigint"));
    let [seen, to] = ["seen", "window_to"].map(|name| field(name, "pg_snapshot"));
    format!(
        "coalesce({id} <= {after} OR {id} <= {highest} AND (pg_visible_in_snapshot({xid}, {seen})
             OR {id} <= {last} AND pg_visible_in_snapshot({xid}, {to})), false)"
    )
}

/// The configs and checkpoints of the rows `w` that `which` selects.
async fn declared(
    client: &Client,
    schema: &str,
    which: &str,
    params: &Params,
) -> Result<Vec<(Cursor, Option<Position>)>, Error> {
    let schema = quote(schema);
    let sql = format!(
        "SELECT w.kind, w.key, w.config::text, coalesce(c.value::text, 'null') FROM {schema}.worker w
         LEFT JOIN {schema}.checkpoint c ON (c.kind, c.key, c.slot) = (w.kind, w.key, 0) WHERE {which}"
    );
    let read = |row: &Row| {
        let text = |at: usize| row.try_get::<_, &str>(at).map_err(|error| translate(&error));
        let (kind, key) = (text(0)?, text(1)?);
        let refuse = |why: &dyn std::fmt::Display| {
            Error::Invalid(format!("row {key:?} of kind {kind:?} is not a valid cursor: {why}"))
        };
        let cursor: Cursor = serde_json::from_str(text(2)?).map_err(|error| refuse(&error))?;
        cursor.check().map_err(|error| refuse(&error))?;
        Ok((cursor, serde_json::from_str(text(3)?).map_err(|error| refuse(&error))?))
    };
    query(client, &sql, params).await?.iter().map(read).collect()
}

async fn describe(client: &Client, table: &Table) -> Result<Catalog, Error> {
    let (sql, params) = Catalog::statement(table);
    Catalog::read(table, &query(client, sql, &params).await?)
}

async fn query(client: &Client, sql: &str, params: &Params) -> Result<Vec<Row>, Error> {
    params.query(client, sql).await.map_err(|error| translate(&error))
}
