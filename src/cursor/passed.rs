//! What the stored checkpoints say about a table's rows: a cursor's lag, and which can be deleted.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Row};

use super::catalog::Catalog;
use super::database::{Database, into_error};
use super::position::Position;
use super::resume::resume;
use super::source::Source;
use super::{Cursor, Start, Table, json, rule};
use crate::Error;
use crate::step::{Params, quote};
use crate::store::translate;

/// Counts the committed rows that this cursor has yet to deliver. `schema` is the fleet's.
///
/// It goes by the stored checkpoint, so it works from any process, and while the row is suspended
/// or unheld. It takes time in proportion to the lag. Whatever stops the cursor because rows are in
/// doubt is an error here too, and so is row security that may hide rows from `client`.
pub async fn lag(client: &Client, schema: &str, kind: &str, key: &str) -> Result<u64, Error> {
    let mut params = Params::default();
    let which = format!("w.kind = {} AND w.key = {}", params.add(kind), params.add(key));
    let unknown = || Error::UnknownRow { kind: kind.into(), key: key.into() };
    let row = declared(client, schema, &which, &params).await?.pop().ok_or_else(unknown)?;
    let catalog = describe(client, &row.cursor.table()).await?;
    catalog.check(&row.cursor)?;
    if row.position.is_none() && row.cursor.start == Start::Present {
        return Ok(0);
    }
    let position = row.resume(client, &catalog).await?;
    let (source, mut params) = (Source::new(&catalog, &row.cursor)?, Params::default());
    let Source { table, id, xid, .. } = &source;
    let filter = source.filter(&mut params);
    let passed = rule::is_passed_by(&position, id, xid, &mut params);
    // This narrows the search to what the indexes can find.
    let recent = match (&position.seen, position.highest_id) {
        (Some(seen), Some(highest)) => {
            let from = match &position.new_since {
                Some(since) if position.is_finishing_old_rows() => since.xmin.min(seen.xmin),
                _ => seen.xmin,
            };
            format!("{xid} >= {} OR {id} > {}::bigint", params.add(from), params.add(highest))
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
/// row that no cursor matches is not passed. It is an error if one of the configs is not valid, if
/// one of the cursors has rows in doubt, or if row security may hide rows from `client`.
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
    let rows = declared(client, schema, &which, &params).await?;
    // A checkpoint that is newer than the description would look like one from another cluster.
    let catalog = describe(client, &table).await?;
    // Cursors that use the same columns share one join, however many tenants they are.
    let mut groups = BTreeMap::<_, Vec<Value>>::new();
    let mut has_new_since = false;
    for mut row in rows {
        row.position.take_if(|position| position.other_table(&catalog).is_some());
        let position = row.resume(client, &catalog).await?;
        has_new_since |= position.new_since.is_some();
        let cursor = row.cursor;
        let (columns, values): (Vec<_>, Vec<_>) =
            cursor.filters().map(|(column, value)| (column.to_owned(), value)).unzip();
        let mut fields = rule::fields(&position);
        fields["filter"] = json!(values);
        groups.entry((cursor.id_column, cursor.xid_column, columns)).or_default().push(fields);
    }
    // The fields get names that no column of the table is likely to have.
    let fields = rule::FIELDS.into_iter().chain([("filter", "text[]")]);
    let (typed, renamed): (Vec<_>, Vec<_>) = fields
        .map(|(name, of_type)| {
            (format!("{name} {of_type}"), format!("{name} AS \"pgfleet {name}\""))
        })
        .unzip();
    let (typed, renamed) = (typed.join(", "), renamed.join(", "));
    let (mut followed, mut waiting) = ("$1::jsonb IS NULL".to_owned(), String::new());
    for (group, (id, xid, columns)) in groups.keys().enumerate() {
        let mut matching = format!(
            "SELECT FROM (SELECT {renamed} FROM jsonb_to_recordset($1::jsonb -> {group}) AS m ({typed})) m
             WHERE true"
        );
        for (place, column) in (1..).zip(columns) {
            let of_type = &catalog.column(column)?.type_name;
            matching += &format!(" AND {} = \"pgfleet filter\"[{place}]::{of_type}", quote(column));
        }
        let field = |name: &str, _: &str| format!("\"pgfleet {name}\"");
        let passed = rule::is_passed(&quote(id), &quote(xid), has_new_since, field);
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

/// A cursor's row, with its checkpoint.
struct Declared {
    /// The row's kind and key, for an error.
    name: String,
    cursor: Cursor,
    position: Option<Position>,
}

impl Declared {
    /// The position that the cursor would go on from. Rows in doubt are an error, since they would
    /// count as passed, and be deleted without being delivered.
    async fn resume(&self, client: &Client, catalog: &Catalog) -> Result<Position, Error> {
        let stored = self.position.clone().unwrap_or_default();
        let resumed =
            resume(&mut Database::Client(client), catalog, &self.cursor, &stored, None).await;
        resumed.map(|resumed| resumed.position).map_err(|error| match into_error(error) {
            Error::Invalid(why) => Error::Invalid(format!("{}: {why}", self.name)),
            error => error,
        })
    }
}

/// The configs and checkpoints of the rows `w` that `which` selects.
async fn declared(
    client: &Client,
    schema: &str,
    which: &str,
    params: &Params,
) -> Result<Vec<Declared>, Error> {
    let schema = quote(schema);
    let sql = format!(
        "SELECT w.kind, w.key, w.config::text, coalesce(c.value::text, 'null') FROM {schema}.worker w
         LEFT JOIN {schema}.checkpoint c ON (c.kind, c.key, c.slot) = (w.kind, w.key, 0) WHERE {which}"
    );
    let read = |row: &Row| {
        let text = |at: usize| row.try_get::<_, &str>(at).map_err(|error| translate(&error));
        let name = format!("row {:?} of kind {:?}", text(1)?, text(0)?);
        let refuse = |why: &dyn std::fmt::Display| {
            Error::Invalid(format!("{name} is not a valid cursor: {why}"))
        };
        let cursor: Cursor = json::from_str(text(2)?).map_err(|error| refuse(&error))?;
        cursor.check().map_err(|error| refuse(&error))?;
        let position = serde_json::from_str(text(3)?).map_err(|error| refuse(&error))?;
        Ok(Declared { name, cursor, position })
    };
    query(client, &sql, params).await?.iter().map(read).collect()
}

async fn describe(client: &Client, table: &Table) -> Result<Catalog, Error> {
    Catalog::read(&mut Database::Client(client), table).await.map_err(into_error)
}

async fn query(client: &Client, sql: &str, params: &Params) -> Result<Vec<Row>, Error> {
    params.query(client, sql).await.map_err(|error| translate(&error))
}
