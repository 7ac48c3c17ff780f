//! Compares the table with a cursor's record of [`delivered`](crate::cursor::checkpoint::delivered) ids.
//!
//! A *stray* is a row in a gap of that record whose transaction the snapshots have gone past. No
//! listing will find it, so the audit does, and the cursor delivers it. If a counted span has more
//! rows than its count, nothing says which of them are strays, and the cursor stops.
//!
//! No index finds such rows, so a running cursor reads the table a slice at a time, and only as
//! often as keeps that a small part of its work. Whoever deletes rows checks every count first.

use std::ops::RangeInclusive;

use super::queries::TableQueries;
use crate::BoxError;
use crate::cursor::checkpoint::delivered::{Count, Span, multirange};
use crate::cursor::checkpoint::position::Position;
use crate::cursor::checkpoint::rule::is_passed_by;
use crate::cursor::executor::{Executor, array};
use crate::cursor::restore::refused::CheckpointRefused;
use crate::pg::Params;

/// The most rows in a slice at the table's newest end, and in one further back.
const NEWEST_ROWS: i64 = 500;
const OLDER_ROWS: i64 = 2000;

/// A slice waits until the cursor has done this much other work, counted in idle listings, and more
/// for each span or gap and for each so many rows that the last slice read.
const WORK_FOR_A_SLICE: f64 = 15.0;
const WORK_FOR_A_SPAN: f64 = 2.0;
const ROWS_FOR_A_LISTING: f64 = 40.0;
const MOST_CREDIT: f64 = 10.0 * WORK_FOR_A_SLICE;

/// A running cursor's way through its table, from the highest id down.
pub(crate) struct Audit {
    /// A slice is due while this is not negative.
    credit: f64,
    /// Where the older slices go on, if the newest rows are not the whole table.
    bookmark: Option<Bookmark>,
    is_turn_of_older: bool,
}

#[derive(Clone, Copy)]
struct Bookmark {
    /// The lowest id that has been read.
    id: i64,
    /// The span that it is in, and how many passed rows that has from there up.
    span: Span,
    passed: Count,
}

#[derive(Default, PartialEq)]
pub(crate) struct Findings {
    /// These ids include every gap in which a stray was found.
    pub(crate) strays: Option<RangeInclusive<i64>>,
    /// A row waits whose transaction has not happened here.
    pub(crate) has_foreign_row: bool,
    /// The counted spans that have another number of rows, each with that number.
    pub(crate) recounts: Vec<(Span, Count)>,
}

impl Audit {
    /// A cursor that has just begun has nothing to check yet.
    pub(crate) fn new(has_begun_earlier: bool) -> Self {
        let credit = if has_begun_earlier { 0.0 } else { -WORK_FOR_A_SLICE };
        Self { credit, bookmark: None, is_turn_of_older: false }
    }

    /// Notes other work of the cursor's, in idle listings.
    pub(crate) fn earn(&mut self, listings: f64) {
        self.credit = (self.credit + listings).min(MOST_CREDIT);
    }

    pub(crate) fn is_due(&self) -> bool {
        self.credit >= 0.0
    }

    /// Reads the next slice.
    pub(crate) async fn step(
        &mut self,
        database: &mut Executor<'_>,
        source: &TableQueries,
        position: &Position,
    ) -> Result<Findings, BoxError> {
        let from = self.bookmark.filter(|_| self.is_turn_of_older);
        let gap =
            |ids: RangeInclusive<i64>| Span { low: *ids.start(), high: *ids.end(), count: None };
        let gaps = position.delivered.gaps().into_iter().map(gap);
        let mut spans: Vec<_> = gaps.chain(position.delivered.counted()).collect();
        // A count that has changed since the bookmark begins again.
        let resumes = |span: &Span| from.filter(|from| from.span == *span || span.count.is_none());
        spans.retain(|span| from.is_none_or(|from| span.low <= from.id));
        spans.sort_by_key(|span| std::cmp::Reverse(span.low));
        let unread = |span: &Span| match resumes(span) {
            Some(from) => (span.low, span.high.min(from.id.saturating_sub(1))),
            None => (span.low, span.high),
        };
        let most = if from.is_some() { OLDER_ROWS } else { NEWEST_ROWS };
        let slice =
            read(database, source, position, spans.iter().map(unread).unzip(), most).await?;

        let rows_read: i64 = slice.iter().map(|part| part.rows).sum();
        let cut = slice.last().filter(|_| rows_read == most);
        let (mut findings, mut bookmark) = (Findings::default(), None);
        for (at, &span) in spans.iter().enumerate() {
            let part = slice.iter().find(|part| part.place == at);
            let passed = part.map(|part| part.passed).unwrap_or_default();
            if span.count.is_none() && passed.ids > 0 {
                let high = findings.strays.map_or(span.high, |higher| *higher.end());
                findings.strays = Some(span.low..=high);
            }
            findings.has_foreign_row |=
                span.count.is_none() && part.is_some_and(|part| part.is_foreign);
            let passed = resumes(&span).map_or(passed, |from| passed.plus(from.passed));
            if let Some(cut) = cut.filter(|cut| cut.place == at) {
                bookmark = Some(Bookmark { id: cut.lowest_id, span, passed });
                break;
            }
            if span.count.is_some_and(|count| count != passed) {
                findings.recounts.push((span, passed));
            }
        }
        if from.is_some() || bookmark.is_none() || self.bookmark.is_none() {
            self.bookmark = bookmark;
        }
        self.is_turn_of_older = from.is_none();
        let spans_read = cut.map_or(spans.len(), |cut| cut.place + 1);
        self.credit -= WORK_FOR_A_SLICE
            + spans_read as f64 * WORK_FOR_A_SPAN
            + rows_read as f64 / ROWS_FOR_A_LISTING;
        // More are likely to follow, as from a subscription.
        if findings.strays.is_some() {
            self.credit = MOST_CREDIT;
        }
        Ok(findings)
    }
}

/// The rows of a slice that are in one span or gap.
struct Part {
    /// Which of the given ranges that is.
    place: usize,
    rows: i64,
    lowest_id: i64,
    /// How many of their ids are the cursor's, and passed by its snapshots.
    passed: Count,
    is_foreign: bool,
}

/// Reads at most `most` rows from these ranges of ids, each in turn and from its highest id down.
async fn read(
    database: &mut Executor<'_>,
    source: &TableQueries,
    position: &Position,
    (lows, highs): (Vec<i64>, Vec<i64>),
    most: i64,
) -> Result<Vec<Part>, BoxError> {
    let (TableQueries { table, id, xid, .. }, mut params) = (source, Params::default());
    let (lows, highs) = (params.add(array(lows)), params.add(array(highs)));
    let is_own = source.filter(&mut params);
    let is_passed = is_passed_by(&position.by_snapshots(), source, &mut params);
    let sql = format!(
        "SELECT place - 1, count(*), min(id), count(DISTINCT id) FILTER (WHERE is_passed),
                bit_xor(DISTINCT id) FILTER (WHERE is_passed),
                coalesce(bool_or(NOT is_passed AND xid >= (SELECT pg_snapshot_xmax(pg_current_snapshot()))), false)
         FROM (SELECT r.place, found.* FROM unnest({lows}::bigint[], {highs}::bigint[]) WITH ORDINALITY r (low, high, place),
                   LATERAL (SELECT {id}::bigint, {xid}, CASE WHEN {is_own} THEN {is_passed} END FROM {table} t
                            WHERE {id} BETWEEN r.low AND r.high ORDER BY t.{id} DESC LIMIT {most}) found (id, xid, is_passed)
               LIMIT {most}) slice
         GROUP BY place ORDER BY place"
    );
    let part = |row: &tokio_postgres::Row| {
        Ok(Part {
            place: row.try_get::<_, i64>(0)?.try_into()?,
            rows: row.try_get(1)?,
            lowest_id: row.try_get(2)?,
            passed: count_at(row, 3)?,
            is_foreign: row.try_get(5)?,
        })
    };
    database.query(&sql, &params).await?.iter().map(part).collect()
}

/// Refuses a position with a counted span that has more passed rows than its count. Only the spans
/// that begin within `ids` are checked.
pub(crate) async fn check_counts(
    database: &mut Executor<'_>,
    source: &TableQueries,
    position: &Position,
    ids: RangeInclusive<i64>,
) -> Result<(), BoxError> {
    let spans: Vec<_> =
        position.delivered.counted().filter(|span| ids.contains(&span.low)).collect();
    let (Some(first), Some(last)) = (spans.first(), spans.last()) else { return Ok(()) };
    let (TableQueries { table, id, .. }, mut params) = (source, Params::default());
    let (is_own, is_passed) =
        (source.filter(&mut params), is_passed_by(position, source, &mut params));
    let sql = format!(
        "SELECT width_bucket({id}::bigint, {}::bigint[]) - 1, count(DISTINCT {id}), bit_xor(DISTINCT {id}::bigint)
         FROM {table} WHERE {id} BETWEEN {}::bigint AND {}::bigint AND {id}::bigint <@ {}::int8multirange
           AND {is_own} AND {is_passed} GROUP BY 1 ORDER BY 1",
        params.add(array(spans.iter().map(|span| span.low))),
        params.add(first.low),
        params.add(last.high),
        params.add(multirange(spans.iter().map(Span::ids)))
    );
    for row in database.query(&sql, &params).await? {
        let span = usize::try_from(row.try_get::<_, i32>(0)?).ok().and_then(|at| spans.get(at));
        let passed = count_at(&row, 1)?;
        if let Some(doubt) = span.and_then(|&span| surplus(source, span, passed)) {
            return Err(doubt.into());
        }
    }
    Ok(())
}

/// From this column and the next.
pub(crate) fn count_at(row: &tokio_postgres::Row, at: usize) -> Result<Count, BoxError> {
    let (ids, xor): (i64, Option<i64>) = (row.try_get(at)?, row.try_get(at + 1)?);
    Ok(Count { ids: ids.unsigned_abs(), xor: xor.unwrap_or(0) as u16 })
}

/// The doubt, unless deletes alone can have left these passed rows of the span's.
pub(crate) fn surplus(
    source: &TableQueries,
    span: Span,
    passed: Count,
) -> Option<CheckpointRefused> {
    let TableQueries { table, id, .. } = source;
    let count = span.count.filter(|&count| count != passed)?;
    let rows = passed.ids.checked_sub(count.ids)?.max(1);
    Some(CheckpointRefused::Surplus {
        table: table.clone(),
        id: id.clone(),
        low: span.low,
        high: span.high,
        rows,
    })
}
