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

/// The cursors that one fleet has on one table.
pub(crate) struct Followers {
    pub(crate) table: Table,
    /// Whether these are the fleet and the table that were asked about.
    pub(crate) are_own: bool,
    pub(crate) rows: Vec<Declared>,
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
    let mut schemas = other_fleets(client, own_schema, catalog, &oids).await?;
    schemas.push(own_schema.to_owned());

    let (mut found, mut unchanged) = (Vec::new(), Vec::new());
    for schema in &schemas {
        let fingerprint = fingerprint(schema);
        let before: String = value(client, &fingerprint, &Params::default()).await?;
        let mut keys = keys_by_table(client, schema, catalog, &oids).await?;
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
            let mut rows = Declared::read(client, (schema, "worker"), &which, &params).await?;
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

/// The schemas of the other fleets that can be read. It refuses if one that cannot may have a
/// cursor on the `related` tables.
async fn other_fleets(
    client: &Client,
    own_schema: &str,
    catalog: &Catalog,
    related: &str,
) -> Result<Vec<String>, Error> {
    let mut params = Params::default();
    params.add(own_schema);
    params.add(catalog.oid);
    params.add(related);
    let mut schemas = Vec::new();
    for row in &query(client, include_str!("fleets.sql"), &params).await? {
        let (name, may_follow, grants): (String, bool, String) =
            (get(row, 1)?, get(row, 2)?, get(row, 3)?);
        if grants.is_empty() {
            schemas.push(get(row, 0)?);
        } else if may_follow {
            return Err(Error::Invalid(format!(
                "the fleet in the schema {name} can read {}, and this role cannot check whether its \
                 cursors still need any rows. To let it, run: {grants}",
                catalog.name
            )));
        }
    }
    Ok(schemas)
}

/// The kinds and keys of one fleet's cursors on each of the `related` tables. It refuses if a
/// cursor names no table at all, as that one may be meant for any.
async fn keys_by_table(
    client: &Client,
    schema: &str,
    catalog: &Catalog,
    related: &str,
) -> Result<BTreeMap<u32, Keys>, Error> {
    let sql = include_str!("followers.sql").replace("{{schema}}", &quote(schema));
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
fn fingerprint(schema: &str) -> String {
    let schema = quote(schema);
    format!(
        "SELECT coalesce(sum(hashtextextended(concat_ws('/', w.id, w.xmin, CASE WHEN w.suspended THEN (
             SELECT c.value FROM {schema}.checkpoint c WHERE (c.kind, c.key, c.slot) = (w.kind, w.key, 0)) END), 0)), 0)::text
         FROM {schema}.worker w WHERE w.config ? 'follow'"
    )
}

fn get<T: FromSqlOwned>(row: &tokio_postgres::Row, at: usize) -> Result<T, Error> {
    row.try_get(at).map_err(translate)
}
