//! Restored rows whose transaction ids the new cluster has yet to use.
//!
//! Such a copy is told from a new row with a low id by its `xmin`, which is below its `xid`. That
//! fails if the copy is updated once the cluster has reached its `xid`: it then looks like a row
//! that was inserted in a savepoint. So a position records the range of the copies' transaction
//! ids, and a low row in that range is delivered only if its id was never delivered, or if
//! nothing is known of its id and its own transaction inserted it.

use serde::{Deserialize, Serialize};

use super::refused::CheckpointRefused;
use crate::BoxError;
use crate::cursor::checkpoint::delivered::multirange;
use crate::cursor::checkpoint::position::Position;
use crate::cursor::checkpoint::rule::{is_in_gap, is_inserted_here, is_passed_by};
use crate::cursor::checkpoint::snapshot::Snapshot;
use crate::cursor::deliver::queries::TableQueries;
use crate::cursor::executor::Executor;
use crate::pg::Params;

/// A range of transaction ids, with both its ends.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct XidRange {
    first: u64,
    last: u64,
}

impl XidRange {
    pub(crate) fn union(self, other: Self) -> Self {
        Self { first: self.first.min(other.first), last: self.last.max(other.last) }
    }

    /// From the first two columns.
    fn read(row: &tokio_postgres::Row) -> Result<Option<Self>, BoxError> {
        let xid =
            |at: usize| row.try_get::<_, Option<i64>>(at).map(|xid| xid.map(i64::unsigned_abs));
        Ok(xid(0)?.zip(xid(1)?).map(|(first, last)| Self { first, last }))
    }
}

/// The transaction id below which the position takes no low row for new, if it takes any.
fn first_unseen(position: &Position) -> Option<u64> {
    let seen = position.seen.as_ref().filter(|_| !position.is_finishing_old_rows());
    Some(position.new_since.as_ref()?.xmin.max(seen.map_or(0, |seen| seen.xmin)))
}

/// The position's `after_id`, and the part of its copies' range that it has yet to go past. There
/// is none while it finishes the old rows, as it delivers no new row then.
fn ahead(position: &Position) -> Option<(i64, XidRange)> {
    let XidRange { first, last } = position.copies.filter(|_| !position.is_finishing_old_rows())?;
    let first = first.max(first_unseen(position)?);
    (first <= last).then_some((position.after_id?, XidRange { first, last }))
}

/// Whether the position has yet to go past a copy.
pub(crate) fn any_ahead(position: &Position) -> bool {
    ahead(position).is_some()
}

/// Widens the position's range to every copy that it could come to take for new.
pub(crate) async fn find(
    database: &mut Executor<'_>,
    source: &TableQueries,
    position: &Position,
) -> Result<Option<XidRange>, BoxError> {
    let Some(from) = first_unseen(position) else { return Ok(None) };
    let (TableQueries { table, xid, .. }, mut params) = (source, Params::default());
    let (filter, from) = (source.filter(&mut params), params.add(from));
    let sql = format!(
        "SELECT min({xid}::text::bigint), max({xid}::text::bigint) FROM {table}
         WHERE {filter} AND {xid} BETWEEN {from}::xid8 AND '{}' AND NOT {}",
        Snapshot::EVERYTHING.xmax,
        is_inserted_here(xid)
    );
    let found = XidRange::read(&database.query_one(&sql, &params).await?)?;
    Ok(found.into_iter().chain(position.copies).reduce(XidRange::union))
}

/// A condition that is true of the low rows that the position would deliver, and may have before.
fn is_waiting(
    source: &TableQueries,
    position: &Position,
    after_id: i64,
    params: &mut Params,
) -> String {
    let id = &source.id;
    let (filter, is_in_gap) = (source.filter(params), is_in_gap(position, source, params));
    let is_passed = is_passed_by(&position.by_snapshots(), source, params);
    let after_id = params.add(after_id);
    format!("{filter} AND {id} + 0 <= {after_id}::bigint AND NOT {is_passed} AND NOT {is_in_gap}")
}

/// Selects the highest `xid` of the waiting rows that may be updated copies, or null.
pub(crate) fn last_in_doubt(
    source: &TableQueries,
    position: &Position,
    params: &mut Params,
) -> Option<String> {
    let (after_id, XidRange { first, last }) = ahead(position)?;
    let TableQueries { table, id, xid, has_hidden_sequence, .. } = source;
    // Such a row is in doubt even if its own transaction wrote it.
    let runs = params.add(multirange(position.delivered.runs()));
    let is_old_id = format!("{has_hidden_sequence} OR {id}::bigint <@ {runs}::int8multirange");
    let is_waiting = is_waiting(source, position, after_id, params);
    let (filter, first, last) = (source.filter(params), params.add(first), params.add(last));
    // An update of many copies may have the very id that one of them names. It then wrote the next
    // copy too.
    Some(format!(
        "(SELECT max({xid}::text::bigint) FROM {table} low
          WHERE {xid} BETWEEN {first}::xid8 AND least({last}::xid8, (SELECT pg_snapshot_xmax(pg_current_snapshot())))
            AND CASE WHEN {is_waiting} THEN {is_old_id} OR NOT xmin = {xid}::xid OR xmin = (
                SELECT later.xmin FROM {table} later
                WHERE {filter} AND later.{xid} > low.{xid} AND later.{xid} <= {last}::xid8
                ORDER BY later.{xid} LIMIT 1) END)"
    ))
}

/// Refuses a position that would deliver a row that may be an updated copy.
pub(crate) async fn check(
    database: &mut Executor<'_>,
    source: &TableQueries,
    position: &Position,
) -> Result<(), BoxError> {
    let (TableQueries { table, id, xid, .. }, mut params) = (source, Params::default());
    let (Some(last), Some(after_id)) =
        (last_in_doubt(source, position, &mut params), position.after_id)
    else {
        return Ok(());
    };
    // Passing over these rows passes over any earlier low row too, so the error covers those.
    let is_waiting = is_waiting(source, position, after_id, &mut params);
    let sql = format!(
        "SELECT min({xid}::text::bigint), max({xid}::text::bigint), count(*) FROM {table}
         WHERE {xid} BETWEEN {}::xid8 AND {last}::text::xid8 AND {is_waiting}",
        params.add(first_unseen(position).unwrap_or(0))
    );
    let row = database.query_one(&sql, &params).await?;
    let Some(XidRange { first, last }) = XidRange::read(&row)? else { return Ok(()) };
    let condition = format!(
        "{id} <= {after_id} AND {xid} BETWEEN '{first}' AND '{last}' AND age(xmin) <= age({xid}::xid)"
    );
    let (table, xid, rows) = (table.clone(), xid.clone(), row.try_get(2)?);
    Err(CheckpointRefused::UpdatedOrNew { table, xid, rows, condition, last_xid: last }.into())
}

/// Whether the position goes past a copy by moving on to the snapshot `to`.
pub(crate) async fn any_before(
    database: &mut Executor<'_>,
    source: &TableQueries,
    position: &Position,
    to: &Snapshot,
) -> Result<bool, BoxError> {
    let Some((after_id, XidRange { first, last })) = ahead(position) else { return Ok(false) };
    let first = first.max(position.seen.as_ref().map_or(0, |seen| seen.xmax));
    let last = last.min(to.xmax - 1);
    if first > last {
        return Ok(false);
    }
    let (TableQueries { table, id, xid, .. }, mut params) = (source, Params::default());
    let filter = source.filter(&mut params);
    let sql = format!(
        "SELECT count(*) > 0 FROM {table}
         WHERE {filter} AND {xid} BETWEEN {}::xid8 AND {}::xid8 AND {id} + 0 <= {}::bigint",
        params.add(first),
        params.add(last),
        params.add(after_id)
    );
    Ok(database.query_one(&sql, &params).await?.try_get(0)?)
}
