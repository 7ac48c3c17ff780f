//! How many rows a cursor has yet to deliver.

use tokio_postgres::Client;

use super::declared::{Declared, describe, value};
use crate::Error;
use crate::cursor::Start;
use crate::cursor::checkpoint::rule;
use crate::cursor::deliver::queries::TableQueries;
use crate::cursor::executor::{Executor, array, into_error};
use crate::cursor::table::needs;
use crate::pg::{Params, quote};

/// The gaps of a filtered cursor or a shard are full of other cursors' rows, so only those among
/// this many of its newest ids are searched.
const NEWEST_IDS: i64 = 10_000;

/// Counts the committed rows that this cursor has yet to deliver. `schema` is the fleet's.
///
/// It goes by the stored checkpoint, so it works from any process, and while the row is suspended
/// or unheld. It takes time in proportion to the lag. Whatever stops the cursor because rows are in
/// doubt is an error here too, and so is row security that may hide rows from `client`.
///
/// For a filtered cursor or a shard, a row that came with an old transaction id counts only if its
/// id is within 10,000 of the highest that was delivered, or above it.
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
    let relation = format!("{}.{relation}", quote(schema));
    let row = Declared::read(client, (schema, &relation), &which, &params).await?.pop();
    let row = row.ok_or_else(|| Error::UnknownRow { kind: kind.into(), key: key.into() })?;
    let catalog = describe(client, &row.cursor.table()).await?;
    needs::check(&mut Executor::Client(client), &catalog, &row.cursor).await.map_err(into_error)?;
    if row.position.is_none() && row.cursor.start == Start::Present {
        return Ok(0);
    }
    let position = row.resume(client, &catalog).await?;
    let (source, mut params) = (TableQueries::new(&catalog, &row.cursor)?, Params::default());
    let TableQueries { table, id, xid, .. } = &source;
    let filter = source.filter(&mut params);
    let passed = rule::is_passed_by(&position, &source, &mut params);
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
    // Rows that came with an old transaction id are in the gaps between the delivered ids.
    let is_whole = row.cursor.shard.is_none() && source.filter.is_empty();
    let highest = position.highest_id.unwrap_or(i64::MIN);
    let lowest = if is_whole { i64::MIN } else { highest.saturating_sub(NEWEST_IDS) };
    let gaps = position.delivered.gaps().into_iter();
    let (lows, highs): (Vec<_>, Vec<_>) =
        gaps.map(|gap| (lowest.max(*gap.start()), highest.min(*gap.end()))).unzip();
    let (lows, highs) = (params.add(array(lows)), params.add(array(highs)));
    let sql = format!(
        "SELECT count(*) FROM (
             SELECT FROM {table} WHERE {filter} AND ({recent}) AND NOT {passed}
             UNION ALL
             SELECT FROM unnest({lows}::bigint[], {highs}::bigint[]) \"pgfleet gap\" (low, high), LATERAL (
                 SELECT FROM {table} WHERE {id} BETWEEN \"pgfleet gap\".low AND \"pgfleet gap\".high
                   AND ({filter} AND NOT ({recent})) IS TRUE OFFSET 0) stray
             LIMIT {}) waiting",
        i64::try_from(most).map_or("ALL".to_owned(), |most| most.to_string())
    );
    Ok(value::<i64>(client, &sql, &params).await?.unsigned_abs())
}
