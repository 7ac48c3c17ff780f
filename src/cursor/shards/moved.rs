//! Rows whose shard value has changed, so that they have moved from one shard to another.
//!
//! A shard that is ahead finds such a row as a stray, and one that is behind finds it in a window.
//! Each asks the other shards' checkpoints whether they have delivered it.

use super::inherited::Inherited;
use super::siblings;
use crate::cursor::checkpoint::delivered::{Answer, Delivered};
use crate::cursor::checkpoint::position::Position;
use crate::cursor::deliver::fetched::Fetched;
use crate::cursor::deliver::queries::TableQueries;
use crate::cursor::executor::Executor;
use crate::cursor::restore::refused::CheckpointRefused;
use crate::{BoxError, Tick};

/// This many fit in a stored error.
const MOST_IDS_IN_AN_ERROR: usize = 60;

/// What a shard reads of a row that was last written by another transaction than its `xid`.
pub(crate) struct Rewritten {
    pub(crate) xid: u64,
    /// The low bits of that transaction's id.
    pub(crate) by: u32,
    /// Whether a foreign key or a change of the column's type may have set its shard value.
    pub(crate) may_have_moved: bool,
}

/// Leaves out the rows that another shard has delivered.
pub(crate) async fn leave_out_delivered<T>(
    database: &mut Executor<'_>,
    tick: &Tick,
    (source, position): (&TableQueries, &Position),
    rows: Vec<Fetched<T>>,
    are_strays: bool,
) -> Result<Vec<Fetched<T>>, BoxError> {
    let any_rewritten = rows.iter().any(|row| row.rewritten.is_some());
    let Some(shard) = position.shard.as_ref().filter(|_| any_rewritten) else { return Ok(rows) };
    let others = siblings::positions(database, tick, shard).await?;
    let records: Vec<_> = others.iter().chain([position]).map(|any| &any.delivered).collect();
    let has_repeats = Delivered::may_repeat(&records);
    let seen = position.seen.as_ref().filter(|_| !position.is_finishing_old_rows());
    let trusted_to = position.accepted_at.max(seen.map(|seen| seen.xmin));

    let (mut kept, mut in_doubt) = (Vec::new(), Vec::new());
    for row in rows {
        let Some(Rewritten { xid, by, may_have_moved }) = row.rewritten else {
            kept.push(row);
            continue;
        };
        let ahead = others.iter().filter(|other| other.has_gone_past(row.id, xid));
        // After a reshard, the shard's own record has the ids that the old shards delivered.
        let mut old_snapshots = position.inherited.iter().filter_map(Inherited::newest);
        let is_inherited = old_snapshots.any(|snapshot| snapshot.sees(xid));
        let ahead = ahead.chain(is_inherited.then_some(position));
        let answer = ahead.map(|other| other.delivered.has(row.id)).max().unwrap_or(Answer::No);
        // A new row that uses an old id again must not be taken for the old row.
        let is_same_row =
            !has_repeats && (is_inherited || Some(row.id) > position.delivered.highest());
        let is_recent = trusted_to.is_none_or(|xid| by.wrapping_sub(xid as u32) < 1 << 31);
        let (table, id) = (source.table.clone(), row.id);
        match answer {
            Answer::No => kept.push(row),
            Answer::Yes if source.has_unique_ids && (are_strays || is_same_row) => {}
            _ if are_strays => in_doubt.push(id),
            _ if may_have_moved && is_recent => {
                return Err(CheckpointRefused::NewOrMoved { table, id }.into());
            }
            _ => kept.push(row),
        }
    }
    let Some(&first) = in_doubt.first() else { return Ok(kept) };
    let TableQueries { table, id, xid, .. } = source;
    let ids: Vec<_> = in_doubt.iter().take(MOST_IDS_IN_AN_ERROR).map(i64::to_string).collect();
    let renew = format!(
        "UPDATE {table} SET {xid} = pg_current_xact_id() WHERE {id} IN ({})",
        ids.join(", ")
    );
    Err(CheckpointRefused::StrayOrMoved { table: table.clone(), id: first, renew }.into())
}
