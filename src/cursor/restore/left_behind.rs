//! Rows that a cursor would leave behind, because its filter has changed or its table was rotated.

use super::refused::CheckpointRefused;
use crate::BoxError;
use crate::cursor::checkpoint::delivered::{Delivered, multirange};
use crate::cursor::checkpoint::position::Position;
use crate::cursor::checkpoint::rule::is_passed_by;
use crate::cursor::deliver::queries::TableQueries;
use crate::cursor::executor::Executor;
use crate::cursor::table::catalog::Catalog;
use crate::pg::{Params, quote};

/// Refuses a new filter that matches rows which the position went past under the old one.
pub(crate) async fn check_filter(
    database: &mut Executor<'_>,
    catalog: &Catalog,
    source: &TableQueries,
    stored: &Position,
) -> Result<(), BoxError> {
    let Some(old) = &stored.filter else { return Ok(()) };
    let is_kept = |(column, value): (&String, &String)| {
        source.filter.contains(&(quote(column), value.clone()))
    };
    if old.iter().all(is_kept) {
        return Ok(());
    }
    let (TableQueries { table, id, .. }, mut params) = (source, Params::default());
    let matches = |(column, value): (&String, &String)| match catalog.column(column) {
        Ok(_) => format!("{} = {}", quote(column), params.add(value)),
        Err(_) => "false".to_owned(),
    };
    let matched = old.iter().map(matches).collect::<Vec<_>>().join(" AND ");
    let is_own = source.filter(&mut params);
    let gone_past = Position { delivered: Delivered::default(), ..stored.clone() };
    let is_passed = is_passed_by(&gone_past, source, &mut params);
    let sql = format!(
        "SELECT EXISTS (SELECT FROM {table} WHERE {is_own} AND ({matched}) IS NOT TRUE AND {is_passed}
                          AND NOT {id}::bigint <@ {}::int8multirange)",
        params.add(multirange(stored.delivered.runs()))
    );
    match database.query_one(&sql, &params).await?.try_get(0)? {
        true => Err(CheckpointRefused::OtherFilter { table: table.clone() }.into()),
        false => Ok(()),
    }
}

/// Refuses to go on with a table that has taken the name of another, while that one has rows which
/// are undelivered and were not copied.
pub(crate) async fn check_renamed_table(
    database: &mut Executor<'_>,
    catalog: &Catalog,
    source: &TableQueries,
    stored: &Position,
) -> Result<(), BoxError> {
    let old = stored.identity.as_deref().filter(|_| stored.table.as_ref() == Some(&catalog.name));
    let mut params = Params::default();
    let oid = match (old.and_then(|old| catalog.other_oid_in(old)), &stored.rotated_to) {
        (Some(oid), _) => format!("{}::oid", params.add(oid)),
        (None, Some(name)) => format!("to_regclass({}::text)", params.add(name)),
        (None, None) => return Ok(()),
    };
    let sql = format!(
        "SELECT format('%s.%I', relnamespace::regnamespace, relname) FROM pg_class
         WHERE oid = {oid} AND relkind IN ('r', 'p')"
    );
    let Some(row) = database.query(&sql, &params).await?.pop() else { return Ok(()) };
    let old: String = row.try_get(0)?;

    let (TableQueries { table, id, .. }, mut params) = (source, Params::default());
    let (is_own, is_passed) =
        (source.filter(&mut params), is_passed_by(stored, source, &mut params));
    let is_missing = format!("NOT EXISTS (SELECT FROM {table} n WHERE n.{id} = o.{id})");
    let sql = format!(
        "SELECT min({id} + 0)::bigint FROM {old} o WHERE {is_own} AND NOT {is_passed} AND {is_missing}"
    );
    match database.query_one(&sql, &params).await?.try_get::<_, Option<i64>>(0)? {
        Some(first) => {
            let condition = format!("{id} >= {first} AND {is_missing}");
            Err(CheckpointRefused::Rotated { table: table.clone(), old, condition }.into())
        }
        None => Ok(()),
    }
}
