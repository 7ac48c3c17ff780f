//! How many rows a cursor has yet to deliver.

use tokio_postgres::Client;

use super::database::{Database, into_error};
use super::declared::{Declared, describe, value};
use super::source::Source;
use super::{Start, needs, rule};
use crate::Error;
use crate::step::{Params, quote};

/// Counts the committed rows that this cursor has yet to deliver. `schema` is the fleet's.
///
/// It goes by the stored checkpoint, so it works from any process, and while the row is suspended
/// or unheld. It takes time in proportion to the lag. Whatever stops the cursor because rows are in
/// doubt is an error here too, and so is row security that may hide rows from `client`.
pub async fn lag(client: &Client, schema: &str, kind: &str, key: &str) -> Result<u64, Error> {
    lag_up_to(client, schema, kind, key, u64::MAX).await
}

/// Like [`lag`], but stops counting at `most`, so that a huge backlog is no slower to ask about.
pub(crate) async fn lag_up_to(
    client: &Client,
    schema: &str,
    kind: &str,
    key: &str,
    most: u64,
) -> Result<u64, Error> {
    // An app's role may read the table, and a monitor's only the view.
    let mut params = Params::default();
    let table = params.add(format!("{}.worker", quote(schema)));
    let sql = format!("SELECT has_any_column_privilege({table}::text, 'SELECT')");
    let relation = if value(client, &sql, &params).await? { "worker" } else { "worker_state" };

    let mut params = Params::default();
    let which = format!("w.kind = {} AND w.key = {}", params.add(kind), params.add(key));
    let row = Declared::read(client, (schema, relation), &which, &params).await?.pop();
    let row = row.ok_or_else(|| Error::UnknownRow { kind: kind.into(), key: key.into() })?;
    let catalog = describe(client, &row.cursor.table()).await?;
    needs::check(&mut Database::Client(client), &catalog, &row.cursor).await.map_err(into_error)?;
    if row.position.is_none() && row.cursor.start == Start::Present {
        return Ok(0);
    }
    let position = row.resume(client, &catalog).await?;
    let (source, mut params) = (Source::new(&catalog, &row.cursor)?, Params::default());
    let Source { table, id, xid, .. } = &source;
    let filter = source.filter(&mut params);
    let passed = rule::is_passed_by(&position, &source, &mut params);
    // This narrows the search to what the indexes can find.
    let recent = match (&position.seen, position.highest_id) {
        (Some(seen), Some(highest)) => {
            let from = match &position.new_since {
                Some(since) if position.is_finishing_old_rows() => since.xmin.min(seen.xmin),
                _ => seen.xmin,
            };
            let mut recent =
                format!("{xid} >= {} OR {id} > {}::bigint", params.add(from), params.add(highest));
            // A shard's or a filter's gaps are full of other cursors' rows.
            let is_whole = row.cursor.shard.is_none() && source.filter.is_empty();
            for gap in position.delivered.gaps().into_iter().filter(|_| is_whole) {
                let (low, high) = (params.add(gap.start()), params.add(gap.end()));
                recent += &format!(" OR {id} BETWEEN {low}::bigint AND {high}::bigint");
            }
            recent
        }
        _ => "true".to_owned(),
    };
    let sql = format!(
        "SELECT count(*) FROM (SELECT FROM {table} WHERE {filter} AND ({recent}) AND NOT {passed} LIMIT {}) waiting",
        i64::try_from(most).map_or("ALL".to_owned(), |most| most.to_string())
    );
    Ok(value::<i64>(client, &sql, &params).await?.unsigned_abs())
}
