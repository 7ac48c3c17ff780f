//! Decides whether a stored position can be trusted on the table as it is.
//!
//! A position is right as long as rows enter the table only by being inserted, and new ids stay
//! above its `after_id`. Its record of delivered ids catches the rows that come in another way under
//! new ids. But a restore, a swapped table, an attached partition or a sequence that is set back can
//! also bring rows under ids that it has passed. A cursor, `lag` and `passed` all start here, and
//! get either a position that accounts for every row or a [`CheckpointRefused`].

use std::collections::BTreeMap;

use super::refused::CheckpointRefused;
use super::{copies, left_behind};
use crate::BoxError;
use crate::cursor::checkpoint::delivered::{Answer, Delivered};
use crate::cursor::checkpoint::position::Position;
use crate::cursor::checkpoint::rule::{is_in_gap, is_inserted_here, is_new, is_passed_by};
use crate::cursor::checkpoint::snapshot::Snapshot;
use crate::cursor::deliver::audit;
use crate::cursor::deliver::queries::TableQueries;
use crate::cursor::executor::{Executor, array};
use crate::cursor::shards::shard::describe;
use crate::cursor::table::catalog::{Catalog, Part, cluster_in};
use crate::cursor::{Cursor, Start};
use crate::pg::Params;

/// How far back a cursor reads when it begins its record in the middle of a table.
const IDS_BELOW_A_NEW_RECORD: i64 = 10_000;

pub(crate) struct Resumed {
    pub(crate) position: Position,
    /// After a restore, the id up to which there are old rows to finish.
    pub(crate) ceiling: Option<i64>,
    /// The oid of the table's sequence, if its ids only grow.
    pub(crate) sequence: Option<u32>,
}

/// `foreign_id` is the highest id among rows whose transaction has not happened here, if the caller
/// needs the ceiling. The catalog must not be older than the stored position.
pub(crate) async fn resume(
    database: &mut Executor<'_>,
    catalog: &Catalog,
    cursor: &Cursor,
    stored: &Position,
    foreign_id: Option<i64>,
) -> Result<Resumed, BoxError> {
    let source = TableQueries::new(catalog, cursor)?;
    let stored = &match &stored.declared {
        Some(declared) if cursor.start == Start::Present => {
            declared.position(database, catalog, cursor, &source).await?
        }
        Some(_) => Position::default(),
        None if stored.is_accepted() => stored.clone().into_accepted(),
        None => stored.clone(),
    };
    if let Some(old) = stored.other_table(catalog) {
        return Err(CheckpointRefused::OtherTable {
            old: old.to_owned(),
            new: catalog.name.clone(),
        }
        .into());
    }
    if !stored.suits(cursor.shard.as_ref()) {
        let [old, new] = [&stored.shard, &cursor.shard].map(|shard| describe(shard.as_ref()));
        return Err(CheckpointRefused::OtherShard { old, new }.into());
    }
    for shard in stored.inherited.iter().filter_map(|old| old.shard.as_ref()) {
        shard.check()?;
        catalog.hash(&shard.by)?;
    }
    if stored.shard.is_none() && !stored.inherited.is_empty() {
        return Err("only a shard's checkpoint can have `inherited`".into());
    }
    if stored.is_set_by_hand() && stored.copies_up_to.is_some() {
        return Err(
            "a checkpoint with only `copies_up_to` would deliver every row again; add that \
                    key to the checkpoint that the cursor had, or set `after_id`"
                .into(),
        );
    }
    // Copies of one server share an identity, so a dump may have moved between two of them.
    let snapshots_hold = stored.identity.as_ref() == Some(&catalog.identity)
        && stored.newest().is_none_or(|newest| newest.xmax <= catalog.present.xmax);
    let has_old_rows = !snapshots_hold || foreign_id > stored.after_id;
    let ceiling = stored.highest_id.max(foreign_id).filter(|_| has_old_rows);
    let passed_by_id = ceiling.max(stored.after_id);

    let rising = catalog.rising_ids(database, &cursor.id_column).await?;
    let is_behind = rising.is_some_and(|ids| Some(ids.last_id) < passed_by_id);
    if let Some(id) = stored.ids_went_back.or(passed_by_id.filter(|_| is_behind)) {
        return Err(CheckpointRefused::IdsWentBack { table: catalog.name.clone(), id }.into());
    }
    if !stored.is_accepted() {
        // A replaced table's new rows may have transaction ids that the old snapshots see.
        let passed = if snapshots_hold { stored.running() } else { stored.clone() };
        left_behind::check_filter(database, catalog, &source, &passed).await?;
        left_behind::check_renamed_table(database, catalog, &source, stored).await?;
    }

    let mut check = Check { database, catalog, source, stored };
    let mut new_since = if stored.identity.is_some() && !snapshots_hold {
        check.replaced_table(rising.is_some()).await?
    } else {
        check.joined_parts().await?
    };
    let newest = stored.newest().filter(|_| snapshots_hold);
    let seen = stored.seen.as_ref().filter(|_| snapshots_hold);
    if ceiling.is_some() && newest.is_some() {
        // Another cluster's rows were loaded into a live table, whose open transactions may still
        // commit ids below the ceiling.
        new_since = newest.cloned();
    } else if let Some(seen) = seen.filter(|_| rising.is_none() || stored.is_accepted()) {
        new_since = new_since.filter(|_| !stored.is_accepted()).or(Some(seen.clone()));
    } else if rising.is_none() {
        new_since = new_since.or(Some(catalog.present.clone()));
    }

    if let Some(last_copy) = stored.copies_up_to {
        new_since = new_since.map(|since| {
            if since.sees(last_copy) { since } else { catalog.present.up_to(last_copy) }
        });
    }

    let Check { database, source, .. } = check;
    let is_new_to_table = stored.is_accepted() || !snapshots_hold;
    let accepted_at = is_new_to_table.then_some(catalog.present.xmax).or(stored.accepted_at);
    let mut position = Position {
        delivered: delivered(database, &source, cursor, stored).await?,
        id_column: Some(cursor.id_column.clone()),
        filter: Some(filter_of(cursor)),
        rotated_to: None,
        accepted_at: accepted_at.filter(|_| cursor.shard.is_some()),
        table: Some(catalog.name.clone()),
        identity: (!has_old_rows).then(|| catalog.identity.clone()),
        parts: Some(catalog.part_oids()),
        new_since: new_since.filter(|_| passed_by_id.is_some()),
        copies: stored.copies.filter(|_| snapshots_hold || stored.is_finishing_old_rows()),
        copies_up_to: None,
        staged: None,
        replayed: None,
        shard: cursor.shard.clone(),
        ..stored.clone()
    };
    if stored.delivered == Delivered::default() && !stored.is_accepted() {
        position.delivered = with_newest_rows(database, &source, &position).await?;
    }
    if has_old_rows || position.new_since != stored.new_since {
        position.copies = copies::find(database, &source, &position).await?;
    }
    copies::check(database, &source, &position).await?;
    if let Some(ids) = position.in_doubt.clone() {
        audit::check_counts(database, &source, &position, ids).await?;
    }
    Ok(Resumed { position, ceiling, sequence: rising.map(|ids| ids.sequence) })
}

fn filter_of(cursor: &Cursor) -> BTreeMap<String, String> {
    cursor.filters().map(|(column, value)| (column.to_owned(), value)).collect()
}

/// The stored record of delivered ids. If there is none that holds, a new one begins above the rows
/// that were passed or are to be skipped.
async fn delivered(
    database: &mut Executor<'_>,
    source: &TableQueries,
    cursor: &Cursor,
    stored: &Position,
) -> Result<Delivered, BoxError> {
    let passed_to = stored.highest_id.max(stored.after_id);
    let has_other_ids = stored.id_column.as_ref().is_some_and(|name| *name != cursor.id_column);
    // Accepting the table skips rows in gaps only if those are what stopped the cursor.
    let has_other_filter = stored.filter.as_ref().is_some_and(|old| *old != filter_of(cursor));
    let doubts_a_stray = stored
        .in_doubt
        .as_ref()
        .is_some_and(|ids| stored.delivered.has(*ids.start()) == Answer::No);
    let has_no_record = stored.delivered == Delivered::default();
    let skips = has_other_filter || doubts_a_stray || has_no_record && !stored.is_set_by_hand();
    if has_other_ids || stored.is_accepted() && skips {
        let sql = format!("SELECT {}", source.highest_id());
        let highest_id = database.query_one(&sql, &Params::default()).await?.try_get(0)?;
        return Ok(Delivered::above(passed_to.max(highest_id)));
    }
    // Only an operator sets `after_id` above `highest_id`.
    let holds = !has_no_record && stored.after_id <= stored.highest_id;
    Ok(if holds { stored.delivered.clone() } else { Delivered::above(passed_to) })
}

/// A new record, with the passed rows among the ids just below its beginning. The other ids there
/// may have been drawn for rows that are yet to be imported.
async fn with_newest_rows(
    database: &mut Executor<'_>,
    source: &TableQueries,
    position: &Position,
) -> Result<Delivered, BoxError> {
    let Some(high) = position.delivered.unknown_to else { return Ok(position.delivered.clone()) };
    let low =
        high.saturating_sub(IDS_BELOW_A_NEW_RECORD).max(position.after_id.unwrap_or(i64::MIN));
    let (TableQueries { table, id, .. }, mut params) = (source, Params::default());
    let (filter, is_passed) =
        (source.filter(&mut params), is_passed_by(position, source, &mut params));
    let sql = format!(
        "SELECT ARRAY(SELECT DISTINCT {id}::bigint FROM {table}
                      WHERE {id} > {}::bigint AND {id} <= {}::bigint AND {filter} AND {is_passed} ORDER BY 1)",
        params.add(low),
        params.add(high)
    );
    let mut record = Delivered::above(Some(low));
    record.add(database.query_one(&sql, &params).await?.try_get::<_, Vec<i64>>(0)?);
    Ok(record)
}

/// Looks for rows in doubt. Each check returns the [`Position::new_since`] to go on with.
struct Check<'a, 'd> {
    database: &'a mut Executor<'d>,
    catalog: &'a Catalog,
    source: TableQueries,
    stored: &'a Position,
}

/// The rows that seem to have been inserted into a replaced table under ids that were passed.
struct LowRows {
    count: i64,
    /// How many were inserted by the very transaction that their `xid` names.
    certain: i64,
    /// Those that could be copies too, and that the old position counts as passed.
    uncertain: Option<Span>,
}

/// A number of rows, and the range of their transaction ids.
struct Span {
    count: i64,
    first_xid: u64,
    last_xid: u64,
}

impl Span {
    /// From the first three columns.
    fn read(row: &tokio_postgres::Row) -> Result<Option<Self>, BoxError> {
        let count = row.try_get(0)?;
        let xid =
            |at: usize| row.try_get::<_, Option<i64>>(at).map(|xid| xid.map(i64::unsigned_abs));
        Ok(xid(1)?.zip(xid(2)?).map(|(first_xid, last_xid)| Self { count, first_xid, last_xid }))
    }
}

impl Check<'_, '_> {
    /// The table is not the one that the position was taken on. Its old rows are told from new ones
    /// by id if ids only grow, and otherwise by whether they were inserted here.
    async fn replaced_table(&mut self, ids_rise: bool) -> Result<Option<Snapshot>, BoxError> {
        let Some(highest_id) = self.stored.highest_id.max(self.stored.after_id) else {
            return Ok(None);
        };
        self.rows_awaited_before_the_restore().await?;
        let created_at = self.catalog.present.widen(self.catalog.created_by);
        let low = self.low_rows(created_at, highest_id).await?;
        let is_same_cluster =
            self.stored.identity.as_deref().map(cluster_in) == Some(self.catalog.cluster());
        // Another cluster's transaction ids can look like this one's by chance.
        let low_rows = if is_same_cluster { low.count } else { low.certain };
        if ids_rise && low_rows == 0 {
            return Ok(None);
        }
        if !self.stored.is_accepted() {
            if let Some(span) = &low.uncertain {
                return Err(self.old_or_new(span, highest_id));
            }
            // Within one cluster, these may be old rows that were copied without their `xid`.
            if low_rows > 0 && (ids_rise || is_same_cluster) {
                let table = self.catalog.name.clone();
                return Err(
                    CheckpointRefused::IdsUsedAgain { table, rows: low_rows, highest_id }.into()
                );
            }
        }
        Ok(Some(Snapshot::before(low.uncertain.map_or(created_at, |span| span.last_xid + 1))))
    }

    /// Only their `xmin` told new rows below `after_id` from old ones, and a restore loses it.
    async fn rows_awaited_before_the_restore(&mut self) -> Result<(), BoxError> {
        let (Some(since), Some(after_id)) = (&self.stored.new_since, self.stored.after_id) else {
            return Ok(());
        };
        let (TableQueries { table, id, xid, .. }, mut params) = (&self.source, Params::default());
        let by_snapshot = Position { after_id: None, new_since: None, ..self.stored.clone() };
        let is_passed = is_passed_by(&by_snapshot, &self.source, &mut params);
        let filter = self.source.filter(&mut params);
        let is_in_gap = is_in_gap(self.stored, &self.source, &mut params);
        let sql = format!(
            "SELECT count(*), min({xid}::text::bigint), max({xid}::text::bigint) FROM {table}
             WHERE {filter} AND {id} <= {}::bigint AND NOT pg_visible_in_snapshot({xid}, {}::pg_snapshot)
               AND NOT {is_passed} AND NOT {is_in_gap} AND NOT xmin = {xid}::xid",
            params.add(after_id),
            params.add(since)
        );
        match Span::read(&self.database.query_one(&sql, &params).await?)? {
            Some(span) => Err(self.old_or_new(&span, after_id)),
            None => Ok(()),
        }
    }

    async fn low_rows(&mut self, created_at: u64, highest_id: i64) -> Result<LowRows, BoxError> {
        let (TableQueries { table, id, xid, .. }, mut params) = (&self.source, Params::default());
        let old = Position { new_since: None, ..self.stored.clone() };
        let is_passed = is_passed_by(&old, &self.source, &mut params);
        let (filter, inserted_here) = (self.source.filter(&mut params), is_inserted_here(xid));
        // A restore writes many rows in one transaction, and one of them may have that very `xid`.
        // So a match is certain only if that transaction wrote no row with another. The table is
        // scanned for those only if there is a match.
        let sql = format!(
            "WITH \"pgfleet low\" (xid, writer, matches, is_passed) AS MATERIALIZED (
                 SELECT {xid}::text::bigint, xmin::text, xmin = {xid}::xid, {is_passed} FROM {table}
                 WHERE {filter} AND {xid} >= {}::xid8 AND {id} + 0 <= {}::bigint AND {inserted_here})
             SELECT count(*) FILTER (WHERE is_passed AND NOT is_certain), min(xid) FILTER (WHERE is_passed),
                    max(xid) FILTER (WHERE is_passed AND NOT is_certain), count(*), count(*) FILTER (WHERE is_certain)
             FROM (SELECT xid, is_passed, matches AND copier IS NULL AS is_certain FROM \"pgfleet low\"
                   LEFT JOIN (SELECT DISTINCT xmin::text FROM {table} WHERE NOT xmin = {xid}::xid
                                AND EXISTS (SELECT FROM \"pgfleet low\" l WHERE l.matches)) c (copier)
                   ON copier = writer) judged",
            params.add(created_at),
            params.add(highest_id)
        );
        let row = self.database.query_one(&sql, &params).await?;
        Ok(LowRows {
            uncertain: Span::read(&row)?,
            count: row.try_get(3)?,
            certain: row.try_get(4)?,
        })
    }

    fn old_or_new(&self, span: &Span, highest_id: i64) -> BoxError {
        let (TableQueries { table, id, xid, .. }, Span { count, first_xid, last_xid }) =
            (&self.source, span);
        let condition =
            format!("{id} <= {highest_id} AND {xid} BETWEEN '{first_xid}' AND '{last_xid}'");
        CheckpointRefused::OldOrNew {
            table: table.clone(),
            xid: xid.clone(),
            rows: *count,
            condition,
        }
        .into()
    }

    /// A part that joins the table brings rows whose ids the cursor may have delivered. Whether they
    /// are the same rows is not known, except that rows can come from a default partition.
    async fn joined_parts(&mut self) -> Result<Option<Snapshot>, BoxError> {
        let (catalog, stored) = (self.catalog, self.stored);
        // A second restore gives every part another oid, and there is no identity yet that would show it.
        let is_restored_again = stored.is_finishing_old_rows()
            && stored
                .parts
                .as_ref()
                .is_some_and(|known| !known.is_empty() && known.is_disjoint(&catalog.part_oids()));
        let has_joined = |part: &&Part| match (&stored.parts, stored.newest()) {
            (Some(known), _) => !is_restored_again && !known.contains(&part.oid),
            // The checkpoint was stored without a list.
            (None, Some(newest)) if stored.identity.is_some() => {
                !newest.sees(catalog.joined_at(part))
            }
            (None, _) => false,
        };
        let joined: Vec<_> = catalog.parts.iter().filter(has_joined).collect();
        let Some(first_join) = joined.iter().map(|part| catalog.joined_at(part)).min() else {
            return Ok(stored.new_since.clone());
        };
        // Rows that an operator gave a new `xid` are to be delivered even if their ids are low.
        let since = stored.new_since.clone().unwrap_or(Snapshot::before(first_join));
        let running = Position { new_since: Some(since.clone()), ..stored.running() };
        let mut new_since = stored.new_since.clone();
        for (part, bounds) in self.filled(&joined).await? {
            let (TableQueries { table, id, xid, .. }, mut params) =
                (&self.source, Params::default());
            let is_passed = is_passed_by(&running, &self.source, &mut params);
            let is_new = is_new(xid, &format!("{}::pg_snapshot", params.add(&since)));
            let is_old =
                format!("{xid} < {}::xid8", params.add(stored.newest().map_or(0, |s| s.xmax)));
            let is_low = match stored.after_id {
                Some(after_id) => format!("{id} <= {}::bigint", params.add(after_id)),
                None => "false".to_owned(),
            };
            let is_in_doubt = match catalog.has_default_partition {
                true => format!(
                    "({id} <= {}::bigint OR EXISTS (SELECT FROM {table} twin
                                                    WHERE twin.{id} = t.{id} AND twin.tableoid <> t.tableoid))",
                    params.add(stored.delivered.unknown_to.unwrap_or(i64::MIN))
                ),
                false => "true".to_owned(),
            };
            // The role may have no right on the part itself. The bounds spare the other partitions.
            let (filter, oid) = (self.source.filter(&mut params), params.add(part.oid));
            let rows = format!(
                "SELECT FROM {table} t WHERE {bounds} AND tableoid = {oid}::oid AND {filter}"
            );
            let sql = format!(
                "SELECT EXISTS ({rows} AND ({is_old} OR {is_low}) AND {is_passed} AND {is_in_doubt}),
                        EXISTS ({rows} AND {is_low} AND {is_new})"
            );
            let row = self.database.query_one(&sql, &params).await?;
            if row.try_get(0)? && !self.stored.is_accepted() {
                let (table, part, xid) = (table.clone(), part.name.clone(), xid.clone());
                return Err(CheckpointRefused::PartJoined { table, part, xid }.into());
            }
            if row.try_get(1)? {
                new_since = Some(since.clone());
            }
        }
        Ok(new_since)
    }

    /// Those of the parts that are not empty, each with its partition bounds as a condition.
    async fn filled<'p>(
        &mut self,
        parts: &[&'p Part],
    ) -> Result<Vec<(&'p Part, String)>, BoxError> {
        let mut params = Params::default();
        let sql = format!(
            "SELECT oid, coalesce(pg_get_partition_constraintdef(oid), 'true') FROM unnest({}::oid[]) oid
             WHERE pg_relation_size(oid) > 0",
            params.add(array(parts.iter().map(|part| part.oid)))
        );
        let mut filled = Vec::new();
        for row in self.database.query(&sql, &params).await? {
            let (oid, bounds): (u32, String) = (row.try_get(0)?, row.try_get(1)?);
            filled.extend(parts.iter().find(|part| part.oid == oid).map(|&part| (part, bounds)));
        }
        Ok(filled)
    }
}
