//! The cursors that may need a table's rows: those on the table, on its partitions and children,
//! and on the tables above any of these, in every fleet of the database.

use std::collections::BTreeMap;

use serde_json::json;
use tokio_postgres::Client;
use tokio_postgres::types::FromSqlOwned;

use crate::Error;
use crate::cursor::executor::array;
use crate::cursor::progress::declared::{Declared, query, value};
use crate::cursor::table::catalog::Catalog;
use crate::cursor::{Cursor, Table};
use crate::pg::{Params, quote, translate};

/// The SQL function `rewind` takes this lock, so it either waits for a statement that deletes rows, or keeps it from deleting any.
const NO_REWIND: &str = "(SELECT pg_try_advisory_xact_lock_shared('pg_class'::regclass::oid::integer, hashtext('pgfleet rewind')))";

/// The cursors that one fleet has on one table.
pub(crate) struct Followers {
    pub(crate) table: Table,
    /// Whether these are the fleet and the table that were asked about.
    pub(crate) are_own: bool,
    pub(crate) rows: Vec<Declared>,
}

/// A fleet whose cursors can be read.
struct FleetSchema {
    name: String,
    /// SQL for its rows, with the cursors that are retired.
    rows: String,
}

impl FleetSchema {
    fn new(name: String, can_retire: bool) -> Self {
        let schema = quote(&name);
        let rows = match can_retire {
            true => format!(
                "(SELECT id, xmin, kind, key, config, suspended FROM {schema}.worker
                  UNION ALL SELECT id, xmin, kind COLLATE \"C\", key COLLATE \"C\", config, suspended FROM {schema}._retired_cursors())"
            ),
            false => format!("{schema}.worker"),
        };
        Self { name, rows }
    }
}

/// The kind and key of each cursor, and whether several schemas have a table of the name that it gives.
type Keys = BTreeMap<(String, String), bool>;

/// Finds them. The second result is a condition that holds until one of those fleets' cursors is
/// declared, changed or rewound.
pub(crate) async fn find(
    client: &Client,
    own_schema: &str,
    catalog: &Catalog,
) -> Result<(Vec<Followers>, String), Error> {
    let related = related_tables(client, catalog).await?;
    let oids = array(related.keys());
    let mut fleets = other_fleets(client, own_schema, catalog, &oids).await?;
    fleets.push(FleetSchema::new(own_schema.to_owned(), true));

    let (mut found, mut unchanged) = (Vec::new(), vec![NO_REWIND.to_owned()]);
    for fleet in &fleets {
        let (schema, fingerprint) = (&fleet.name, fingerprint(fleet));
        let before: String = value(client, &fingerprint, &Params::default()).await?;
        let mut keys = keys_by_table(client, fleet, catalog, &oids).await?;
        if schema == own_schema || !keys.is_empty() {
            unchanged.push(format!("({fingerprint}) = '{before}'"));
        }
        for (oid, table) in &related {
            let Some(keys) = keys.remove(oid) else { continue };
            let mut params = Params::default();
            let which = format!(
                "(w.kind, w.key) IN (SELECT k ->> 0, k ->> 1 FROM jsonb_array_elements({}::jsonb) k)",
                params.add(json!(Vec::from_iter(keys.keys())))
            );
            let mut rows = Declared::read(client, (schema, &fleet.rows), &which, &params).await?;
            for Declared { kind, key, position, .. } in &mut rows {
                // Until such a cursor has run, nothing says which table its starting point is in.
                let is_ambiguous = keys.get(&(kind.clone(), key.clone())) == Some(&true);
                position.take_if(|position| is_ambiguous && position.table.is_none());
            }
            let are_own = schema == own_schema && *oid == catalog.oid;
            found.push(Followers { table: table.clone(), are_own, rows });
        }
    }
    Ok((found, unchanged.join(" AND ")))
}

/// The tables that share rows with this one, which is one of them.
async fn related_tables(client: &Client, catalog: &Catalog) -> Result<BTreeMap<u32, Table>, Error> {
    let mut params = Params::default();
    let sql = format!(
        "WITH RECURSIVE below (oid) AS (
             SELECT {}::oid UNION SELECT inhrelid FROM below JOIN pg_inherits ON inhparent = oid),
         related (oid) AS (
             TABLE below UNION SELECT inhparent FROM related JOIN pg_inherits ON inhrelid = oid)
         SELECT t.oid, nspname::text, relname::text
         FROM related JOIN pg_class t USING (oid) JOIN pg_namespace n ON n.oid = relnamespace",
        params.add(catalog.oid)
    );
    let read = |row| {
        let (schema, name): (String, String) = (get(row, 1)?, get(row, 2)?);
        Ok((get(row, 0)?, Table::from((&*schema, &*name))))
    };
    query(client, &sql, &params).await?.iter().map(read).collect()
}

/// The other fleets that can be read. It refuses if one that cannot may have a
/// cursor on the `related` tables.
async fn other_fleets(
    client: &Client,
    own_schema: &str,
    catalog: &Catalog,
    related: &str,
) -> Result<Vec<FleetSchema>, Error> {
    let mut params = Params::default();
    params.add(own_schema);
    params.add(catalog.oid);
    params.add(related);
    let mut fleets = Vec::new();
    for row in &query(client, include_str!("fleets.sql"), &params).await? {
        let (name, may_follow, grants): (String, bool, String) =
            (get(row, 1)?, get(row, 2)?, get(row, 3)?);
        if grants.is_empty() {
            fleets.push(FleetSchema::new(get(row, 0)?, get(row, 4)?));
        } else if may_follow {
            return Err(Error::Invalid(format!(
                "the fleet in the schema {name} can read {}, and this role cannot check whether its \
                 cursors still need any rows. To let it, run: {grants}",
                catalog.name
            )));
        }
    }
    Ok(fleets)
}

/// The kinds and keys of one fleet's cursors on each of the `related` tables. It refuses if a
/// cursor names no table at all, as that one may be meant for any.
async fn keys_by_table(
    client: &Client,
    FleetSchema { name: schema, rows }: &FleetSchema,
    catalog: &Catalog,
    related: &str,
) -> Result<BTreeMap<u32, Keys>, Error> {
    // The schema's name may itself look like a placeholder.
    let parts = include_str!("followers.sql").split("{{rows}}");
    let sql =
        Vec::from_iter(parts.map(|part| part.replace("{{schema}}", &quote(schema)))).join(rows);
    let mut params = Params::default();
    params.add(related);
    params.add(&catalog.identity);
    let mut keys = BTreeMap::<_, Keys>::new();
    for row in &query(client, &sql, &params).await? {
        let (kind, key): (String, String) = (get(row, 0)?, get(row, 1)?);
        if let Some(oid) = get(row, 2)? {
            keys.entry(oid).or_default().insert((kind, key), get(row, 3)?);
        } else if get(row, 5)?
            || pgfleet_actors::json::from_str::<Cursor>(&get::<String>(row, 4)?).is_ok()
        {
            return Err(Error::Invalid(format!(
                "row {key:?} of kind {kind:?} in the schema {schema:?} looks like a cursor, but its \
                 config names no table, so it may be meant for {}. Correct its `follow` and \
                 `schema`, which are exact and separate names, or remove the row",
                catalog.name
            )));
        }
    }
    Ok(keys)
}

/// Selects a number that changes with any cursor's row. Setting a checkpoint needs a suspension,
/// which changes the row unless it was suspended already.
fn fingerprint(FleetSchema { name, rows }: &FleetSchema) -> String {
    let schema = quote(name);
    format!(
        "SELECT coalesce(sum(hashtextextended(concat_ws('/', w.id, w.xmin, CASE WHEN w.suspended THEN (
             SELECT c.value FROM {schema}.checkpoint c WHERE (c.kind, c.key, c.slot) = (w.kind, w.key, 0)) END), 0)), 0)::text
         FROM {rows} w WHERE w.config ? 'follow'"
    )
}

fn get<T: FromSqlOwned>(row: &tokio_postgres::Row, at: usize) -> Result<T, Error> {
    row.try_get(at).map_err(translate)
}
