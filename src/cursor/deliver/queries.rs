//! The statements that a cursor runs on its table.
//!
//! Each leaves the planner one index to choose. A wrong choice would scan the table for every
//! batch, and statistics are at their worst just after a huge insert. So conditions that must not
//! use an index are written so that they cannot: `id + 0`, `(...) IS TRUE`, a snapshot function.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use tokio_postgres::Row;

use super::backlog::{Listing, MOST_RUNS, Path, runs_in};
use super::fetched::Fetched;
use crate::cursor::Cursor;
use crate::cursor::checkpoint::position::Position;
use crate::cursor::checkpoint::rule;
use crate::cursor::checkpoint::snapshot::Snapshot;
use crate::cursor::executor::array;
use crate::cursor::restore::copies;
use crate::cursor::shards::inherited;
use crate::cursor::shards::shard::Shard;
use crate::cursor::table::catalog::{Catalog, Column};
use crate::cursor::table::layout::Pieces;
use crate::pg::{Params, quote};
use crate::worker::step::Reader;
use crate::{BoxError, Error, Tick};

/// One cursor's view of its table.
pub(crate) struct TableQueries {
    pub(crate) table: String,
    pub(crate) id: String,
    pub(crate) xid: String,
    /// Whether an index begins with that column.
    pub(crate) has_xid_index: bool,
    /// Each quoted column, with the value that it must have.
    pub(crate) filter: Vec<(String, String)>,
    shard: Option<Shard>,
    /// For a shard, SQL for the hash of each column that has one.
    hashes: BTreeMap<String, String>,
    /// For a shard, SQL for whether its value may have changed.
    may_have_moved: Option<String>,
    /// Whether ids come from an ordinary sequence that this role may not look at.
    pub(crate) has_hidden_sequence: bool,
    /// Whether an id stands for one row. It does not if each tenant numbers its own rows.
    pub(crate) has_unique_ids: bool,
    /// One of the server's background processes, which a crash replaces.
    pub(crate) background_pid: Option<i32>,
    /// The layout under which the table was checked, and the pieces that it has.
    pub(crate) layout: String,
    pieces: Pieces,
    /// The oid of the sequence that is trusted to stay above the position's `after_id`.
    pub(crate) sequence: Option<u32>,
    /// Whether rows are read so that they can be copied.
    pub(crate) keeps_json: bool,
}

/// How the table and the server stood when a cursor opened it.
pub(crate) struct Opening {
    pub(crate) incarnation: String,
    pub(crate) present: Snapshot,
    /// The highest id among rows whose transaction has not happened here: restored ones.
    pub(crate) foreign_id: Option<i64>,
}

/// The rows that `to` sees and the position has not seen, above one id and up to another.
pub(crate) struct Bounds<'a> {
    pub(crate) position: &'a Position,
    /// `None` is the present.
    pub(crate) to: Option<&'a Snapshot>,
    pub(crate) after: Option<i64>,
    pub(crate) up_to: Option<i64>,
}

impl TableQueries {
    pub(crate) fn new(catalog: &Catalog, cursor: &Cursor) -> Result<Self, Error> {
        let hashes = match &cursor.shard {
            Some(shard) => catalog.hash(&shard.by).map(|_| catalog.hashes())?,
            None => BTreeMap::new(),
        };
        let may_have_moved = match &cursor.shard {
            Some(Shard { by, .. }) => Some(catalog.column(by)?.may_have_changed(&quote(by))),
            None => None,
        };
        let id_column = catalog.column(&cursor.id_column);
        Ok(Self {
            may_have_moved,
            has_unique_ids: id_column.as_ref().is_ok_and(|column| column.is_unique),
            has_hidden_sequence: id_column.is_ok_and(Column::has_hidden_sequence),
            table: catalog.name.clone(),
            id: quote(&cursor.id_column),
            xid: quote(&cursor.xid_column),
            has_xid_index: catalog.is_indexed(&cursor.xid_column, &[]),
            filter: cursor.filters().map(|(column, value)| (quote(column), value)).collect(),
            shard: cursor.shard.clone(),
            hashes,
            background_pid: None,
            layout: catalog.layout.clone(),
            pieces: catalog.pieces,
            sequence: None,
            keeps_json: false,
        })
    }

    /// Selects the index of the shard that a row is in. `resume` refuses a column with no hash.
    pub(crate) fn shard_index(&self, (by, of): (&str, u32)) -> String {
        format!("{} % {of}", self.hashes.get(by).map_or("NULL", String::as_str))
    }

    /// The condition that a row is this cursor's.
    pub(crate) fn filter(&self, params: &mut Params) -> String {
        let in_shard = self.shard.as_ref().map_or("true".to_owned(), |shard| {
            format!("{} = {}", self.shard_index(shard.split()), shard.index)
        });
        self.filter.iter().fold(in_shard, |sql, (column, value)| {
            format!("{sql} AND {column} = {}", params.add(value))
        })
    }

    /// Changes when the server fails over, restarts or recovers from a crash, or the table is
    /// replaced. Commits may then be lost and transaction ids used again, so only a snapshot that
    /// was stored still holds.
    pub(crate) fn incarnation(&self, tick: &Tick, params: &mut Params) -> String {
        let (schema, table) = (quote(tick.schema()), params.add(&self.table));
        let background_pid = self.background_pid.map_or("NULL".into(), |pid| params.add(pid));
        format!("{schema}._table_incarnation({table}::regclass, {background_pid}::integer)")
    }

    /// Selects whether what was checked when the cursor opened still holds: the layout is the same,
    /// and the sequence has not gone back.
    fn is_unchanged(&self, position: &Position, params: &mut Params) -> String {
        let mut sql = self.has_same_layout(params);
        if let Some(after_id) = position.after_id
            && let Some(value) = self.sequence_value(params)
        {
            sql += &format!(" AND ({value} < {}::bigint) IS NOT TRUE", params.add(after_id));
        }
        sql
    }

    pub(crate) fn has_same_layout(&self, params: &mut Params) -> String {
        let (layout, table) = (params.add(&self.layout), params.add(&self.table));
        format!(
            "((SELECT {} FROM pg_class c WHERE c.oid = {table}::regclass) IS NOT DISTINCT FROM {layout})",
            self.pieces.sql()
        )
    }

    /// Selects the last value of the trusted sequence, if there is one.
    pub(crate) fn sequence_value(&self, params: &mut Params) -> Option<String> {
        Some(format!(
            "(SELECT pg_sequence_last_value(seqrelid) FROM pg_sequence
              WHERE seqrelid = {}::oid AND has_sequence_privilege(seqrelid, 'SELECT, USAGE'))",
            params.add(self.sequence?)
        ))
    }

    /// Selects whether the table is unchanged, and no row that waits may be an updated copy.
    fn is_trusted(&self, position: &Position, params: &mut Params) -> String {
        let is_unchanged = self.is_unchanged(position, params);
        match copies::last_in_doubt(self, position, params) {
            Some(last_in_doubt) => format!("{is_unchanged} AND {last_in_doubt} IS NULL"),
            None => is_unchanged,
        }
    }

    pub(crate) async fn open(
        &mut self,
        reader: &mut Reader,
        tick: &Tick,
    ) -> Result<Opening, BoxError> {
        let (schema, mut params) = (quote(tick.schema()), Params::default());
        let (incarnation, foreign_id) =
            (self.incarnation(tick, &mut params), self.foreign_id("true", &mut params));
        let sql = format!(
            "SELECT {incarnation}, pg_current_snapshot()::text, {foreign_id}, {schema}._background_pid()"
        );
        let row = reader.query_one(tick, &sql, &params).await?;
        self.background_pid = row.try_get(3)?;
        Ok(Opening {
            incarnation: row.try_get(0)?,
            present: row.try_get::<_, String>(1)?.try_into()?,
            foreign_id: row.try_get(2)?,
        })
    }

    /// Whether the incarnation and the table are still as they were when the cursor opened it.
    pub(crate) async fn is_as_opened(
        &self,
        reader: &mut Reader,
        tick: &Tick,
        opened_in: &str,
    ) -> Result<bool, BoxError> {
        let mut params = Params::default();
        let (incarnation, layout) =
            (self.incarnation(tick, &mut params), self.has_same_layout(&mut params));
        let sql = format!("SELECT {incarnation} = {} AND {layout}", params.add(opened_in));
        Ok(reader.query_one(tick, &sql, &params).await?.try_get(0)?)
    }

    /// Selects the highest id in the whole table.
    pub(crate) fn highest_id(&self) -> String {
        format!("(SELECT max({})::bigint FROM {})", self.id, self.table)
    }

    /// Selects [`Opening::foreign_id`] among the rows that meet the condition.
    pub(crate) fn foreign_id(&self, condition: &str, params: &mut Params) -> String {
        let (Self { table, id, xid, .. }, filter) = (self, self.filter(params));
        format!(
            "(SELECT max({id} + 0)::bigint FROM {table} WHERE {filter} AND {condition}
                AND {xid} BETWEEN pg_snapshot_xmax(pg_current_snapshot()) AND '{}')",
            Snapshot::EVERYTHING.xmax
        )
    }

    /// Lists the ids within the bounds, or gives `None` if the incarnation or the table has changed. This
    /// is an idle tick's statement, if it sends any.
    pub(crate) async fn list(
        &self,
        reader: &mut Reader,
        tick: &Tick,
        bounds: Bounds<'_>,
        path: Path,
        opened_in: &str,
    ) -> Result<Option<Listing>, BoxError> {
        let (Self { table, id, xid, .. }, mut params) = (self, Params::default());
        let (incarnation, filter) = (self.incarnation(tick, &mut params), self.filter(&mut params));
        let to = snapshot(bounds.to, &mut params);
        // In a subquery, the present snapshot is taken once and not for each row.
        let visible = self.visible(bounds.position, &format!("(SELECT {to})"), &mut params);
        let is_trusted = self.is_trusted(bounds.position, &mut params);
        let seen = bounds.position.seen.as_ref();
        let select = format!("SELECT {id} + 0::bigint FROM {table} WHERE {visible}");
        let (after, up_to) = (bounds.after, bounds.up_to.unwrap_or(i64::MAX));
        let found = match (path, after) {
            (Path::Ids(end), Some(after)) => {
                let (after, end) = (params.add(after), params.add(end));
                format!(
                    "{select} AND ({filter}) IS TRUE AND {id} > {after}::bigint AND {id} <= {end}::bigint"
                )
            }
            _ => {
                let nothing = Snapshot::before(0);
                let conditions = seen.unwrap_or(&nothing).unseen_conditions(xid, &to, &mut params);
                conditions
                    .map(|unseen| format!("{select} AND {filter} AND {unseen}"))
                    .join(" UNION ALL ")
            }
        };
        let above = after.map(|id| format!("AND id > {}", params.add(id))).unwrap_or_default();
        let sql = format!(
            "SELECT {incarnation}, {to}::text, array_agg(block ORDER BY block), array_agg(bits ORDER BY block),
                    max(total)::bigint, max(highest), {is_trusted}
             FROM (SELECT id >> 6 AS block, bit_or(1::bigint << (id & 63)::integer) AS bits,
                          sum(count(*)) OVER () AS total, max(max(id)) OVER () AS highest
                   FROM ({found}) found (id) WHERE id <= {} {above}
                   GROUP BY block ORDER BY block LIMIT {MOST_RUNS}) blocks",
            params.add(up_to)
        );
        let row = reader.query_one(tick, &sql, &params).await?;
        if row.try_get::<_, &str>(0)? != opened_in || !row.try_get::<_, bool>(6)? {
            return Ok(None);
        }
        let array_at =
            |at: usize| row.try_get::<_, Option<Vec<i64>>>(at).map(Option::unwrap_or_default);
        let listing = Listing {
            to: row.try_get::<_, String>(1)?.try_into()?,
            runs: runs_in(array_at(2)?.into_iter().zip(array_at(3)?)),
            count: row.try_get::<_, Option<i64>>(4)?.unwrap_or(0),
            last: row.try_get(5)?,
        };
        Ok(Some(listing))
    }

    /// Selects the cursor's rows. As JSON, a column of any type arrives without a look-up of that type.
    fn select(&self, params: &mut Params) -> String {
        let (Self { table, id, xid, .. }, filter) = (self, self.filter(params));
        let rewritten = self.may_have_moved.as_ref().map_or("NULL::bigint[]".to_owned(), |moved| {
            format!(
                "CASE WHEN NOT xmin = {xid}::xid THEN ARRAY[{xid}::text::bigint, xmin::text::bigint, {moved}::integer] END"
            )
        });
        // Floats are written rounded if extra_float_digits is below 1. The setting lasts for this
        // statement alone, and the CASE makes it come first.
        format!(
            "SELECT t.{id}::bigint,
                    CASE WHEN (SELECT set_config('extra_float_digits', '1', true)) = '1' THEN row_to_json(t.*) END,
                    {rewritten}
             FROM {table} t WHERE ({filter}) IS TRUE"
        )
    }

    fn row_reader<T: DeserializeOwned>(&self) -> fn(Row) -> Result<Fetched<T>, BoxError> {
        if self.keeps_json { Fetched::keep } else { Fetched::parse }
    }

    /// Reads the first strays among these ids: rows that no listing will find, and that are undelivered.
    pub(crate) async fn fetch_strays<T: DeserializeOwned>(
        &self,
        reader: &mut Reader,
        tick: &Tick,
        position: &Position,
        ids: &RangeInclusive<i64>,
        most: usize,
    ) -> Result<Vec<Fetched<T>>, BoxError> {
        let (id, mut params) = (&self.id, Params::default());
        let (select, is_in_gap) =
            (self.select(&mut params), rule::is_in_gap(position, self, &mut params));
        let is_passed = rule::is_passed_by(&position.by_snapshots(), self, &mut params);
        let sql = format!(
            "{select} AND {is_in_gap} AND {is_passed} AND t.{id} BETWEEN {}::bigint AND {}::bigint
             ORDER BY t.{id} FETCH FIRST {most} ROWS WITH TIES",
            params.add(ids.start()),
            params.add(ids.end())
        );
        reader.query_as(tick, &sql, &params, self.row_reader()).await?.into_iter().collect()
    }

    /// Reads the window's rows with these ids, which are in order. It gives `None` if the table has
    /// changed.
    pub(crate) async fn fetch<T: DeserializeOwned>(
        &self,
        reader: &mut Reader,
        tick: &Tick,
        (position, to): (&Position, &Snapshot),
        ids: &[i64],
    ) -> Result<Option<Vec<Fetched<T>>>, BoxError> {
        let [Some(&first), Some(&last)] = [ids.first(), ids.last()] else {
            return Ok(Some(Vec::new()));
        };
        let (id, mut params) = (&self.id, Params::default());
        let (select, to) = (self.select(&mut params), snapshot(Some(to), &mut params));
        let select = format!("{select} AND {}", self.visible(position, &to, &mut params));
        // A range if the ids nearly fill one, and otherwise a look-up for each. Given a list of
        // them, the planner scans a table that it believes to be small.
        let sql = if last.abs_diff(first) / 4 < ids.len() as u64 {
            let (first, last) = (params.add(first), params.add(last));
            format!("{select} AND t.{id} BETWEEN {first}::bigint AND {last}::bigint ORDER BY 1")
        } else {
            format!(
                "SELECT found.* FROM unnest({}::bigint[]) wanted (id),
                     LATERAL ({select} AND t.{id} = wanted.id OFFSET 0) found ORDER BY 1",
                params.add(array(ids))
            )
        };
        let rows = reader.query_as(tick, &sql, &params, self.row_reader()).await?;
        let rows = rows.into_iter().collect::<Result<Vec<_>, _>>()?;
        let mut found: Vec<_> = rows.iter().map(|row| row.id).collect();
        found.dedup();
        // A row that is missing was deleted, unless it was hidden or detached. And a statement that
        // waited for a change of policies or parts may have seen the catalog from before it, so
        // the listing's own check is not enough for a table that has those.
        if found != ids || self.pieces != Pieces::NONE {
            let mut params = Params::default();
            // A row that was not listed may be a copy that has just been updated.
            let check = if found == ids { Self::is_unchanged } else { Self::is_trusted };
            let sql = format!("SELECT {}", check(self, position, &mut params));
            if !reader.query_one(tick, &sql, &params).await?.try_get::<_, bool>(0)? {
                return Ok(None);
            }
        }
        Ok(Some(rows))
    }

    fn visible(&self, position: &Position, to: &str, params: &mut Params) -> String {
        let Self { id, xid, .. } = self;
        let mut sql = format!("pg_visible_in_snapshot({xid}, {to})");
        if let Some(seen) = &position.seen {
            sql += &format!(
                " AND NOT pg_visible_in_snapshot({xid}, {})",
                snapshot(Some(seen), params)
            );
        }
        if let Some(is_passed) = inherited::is_passed(self, position) {
            sql += &format!(" AND NOT {is_passed}");
        }
        // New rows with low ids wait until the old rows are done, and then come with the other new ones.
        if let Some(since) = &position.new_since {
            let mut is_new = || rule::is_new(xid, &snapshot(Some(since), params));
            if position.is_finishing_old_rows() {
                sql += &format!(" AND NOT {}", is_new());
            } else if let Some(after_id) = position.after_id {
                let is_new = is_new();
                sql += &format!(" AND ({id} + 0 > {}::bigint OR {is_new})", params.add(after_id));
            }
        }
        sql
    }
}

fn snapshot(given: Option<&Snapshot>, params: &mut Params) -> String {
    given.map_or("pg_current_snapshot()".into(), |to| format!("{}::pg_snapshot", params.add(to)))
}
