//! What a cursor needs of its table, and the error that says how to add what is missing.

use super::catalog::Catalog;
use super::ddl::Ddl;
use crate::BoxError;
use crate::cursor::Cursor;
use crate::cursor::executor::{Executor, is_data_exception};
use crate::pg::{Params, quote};

const ID_TYPES: &[&str] = &["bigint", "integer", "smallint"];

/// A row's stored error is cut at 2,000 bytes, and must not end in half a statement.
const ROOM_IN_A_ROW: usize = 1900;

/// Refuses a table that this cursor could not follow safely and quickly, with the DDL to run.
pub(crate) async fn check(
    database: &mut Executor<'_>,
    catalog: &Catalog,
    cursor: &Cursor,
) -> Result<(), BoxError> {
    let filtered: Vec<_> = cursor.filters().map(|(column, _)| column).collect();
    for (column, value) in cursor.filters() {
        check_filter(database, catalog, column, &value).await?;
    }
    if let Some(shard) = &cursor.shard {
        catalog.hash(&shard.by)?;
    }

    let mut notes = Vec::new();
    let id = usable_name(catalog, &cursor.id_column, "id", ID_TYPES, &mut notes);
    let xid = usable_name(catalog, &cursor.xid_column, "xid", &["xid8"], &mut notes);
    let mut ddl = Ddl::new(catalog);
    let numbering = "Small UPDATEs number the existing rows, and fire triggers.";
    match catalog.column(&id) {
        Err(_) => {
            ddl.add_id(database, &id).await?;
            notes.push(numbering.to_owned());
        }
        Ok(column) => {
            if let Some(sequence) = &column.backfill_sequence {
                ddl.number_old_rows(&id, sequence);
                notes.push(numbering.to_owned());
            }
            if !column.not_null {
                ddl.set_not_null(&id, "");
                notes.push(format!(
                    "First see that every row, old or new, has a value in {}.",
                    quote(&id)
                ));
            }
        }
    }
    match catalog.column(&xid) {
        Err(_) => ddl.add_xid(&xid),
        Ok(column) if !column.not_null => {
            ddl.fill_xid(&xid);
            notes.push(format!("Rows with no {} get one by small UPDATEs.", quote(&xid)));
        }
        Ok(_) => {}
    }
    for (column, may_precede) in [(&id, &[][..]), (&xid, &filtered[..])] {
        if !catalog.is_indexed(column, may_precede) {
            ddl.add_index(database, column).await?;
        }
    }

    let steps = ddl.into_steps();
    if notes.is_empty() && steps.is_empty() {
        return Ok(());
    }
    notes.insert(0, format!("a cursor cannot follow {} yet.", catalog.name));
    let room = if matches!(database, Executor::Worker(..)) { ROOM_IN_A_ROW } else { usize::MAX };
    Err(with_steps(notes.join(" "), &steps, room).into())
}

/// Refuses a value that its column's type cannot hold. Postgres's own error would quote it.
async fn check_filter(
    database: &mut Executor<'_>,
    catalog: &Catalog,
    name: &str,
    value: &str,
) -> Result<(), BoxError> {
    let (column, mut params) = (catalog.column(name)?, Params::default());
    if column.is_text() {
        return Ok(());
    }
    let (table, name) = (&catalog.name, quote(name));
    let sql = format!("SELECT FROM {table} WHERE {name} = {} LIMIT 0", params.add(value));
    match database.query(&sql, &params).await {
        Err(error) if is_data_exception(&error) => {
            Err(format!("the filter on {name} is not a value of type {}", column.type_name).into())
        }
        outcome => outcome.map(drop),
    }
}

/// The column to use for `role`. If the config names one of the wrong type, such as a uuid key,
/// this picks another name, and notes that the config must change.
fn usable_name(
    catalog: &Catalog,
    named: &str,
    role: &str,
    types: &[&str],
    notes: &mut Vec<String>,
) -> String {
    let wrong_type = |name: &str| {
        let type_name = catalog.column(name).ok().map(|column| &*column.type_name);
        type_name.filter(|type_name| !types.contains(type_name))
    };
    let Some(type_name) = wrong_type(named) else { return named.to_owned() };
    let mut name = format!("cursor_{role}");
    while wrong_type(&name).is_some() {
        name.push('_');
    }
    notes.push(format!(
        "Its column {} is of type {type_name}, not {}: set {role}_column to {} in the config.",
        quote(named),
        types[0],
        quote(&name)
    ));
    name
}

/// The error, with as many whole steps as there is room for.
fn with_steps(notes: String, steps: &[String], room: usize) -> String {
    if steps.is_empty() {
        return notes;
    }
    let text = |count: usize| {
        let rest = match count < steps.len() {
            true => " These are the first steps; `pgfleet cursors --key KEY` prints them all.",
            false => "",
        };
        format!(
            "{notes} No step rewrites the table or blocks writers for over 3 s; if one fails, go on \
             from the next error.{rest} From a file, with psql -v ON_ERROR_STOP=1 -f, run: SET statement_timeout = 0; {}",
            steps[..count].join(" ")
        )
    };
    let whole = text(steps.len());
    if whole.len() <= room {
        return whole;
    }
    (1..steps.len()).map(text).take_while(|text| text.len() <= room).last().unwrap_or_else(|| {
        format!(
            "{notes} The steps are too long to show here; `pgfleet cursors --key KEY` prints them"
        )
    })
}
