//! The rule of [`Position`] as SQL: which rows count as passed. Column names come quoted.

use serde_json::{Value, json};

use super::delivered::multirange;
use super::position::Position;
use crate::cursor::deliver::queries::TableQueries;
use crate::cursor::shards::inherited;
use crate::pg::Params;

/// Whether the row was inserted in this cluster, rather than copied with its `xid` from another.
///
/// Postgres keeps the low 32 bits of the writing transaction's id in `xmin`. For a row that was
/// inserted here, that is its `xid`, or a later id if it was inserted in a savepoint or updated.
/// A copied row looks the same only if its `xid` was already in the past when it was copied, or
/// when it was last updated. [`copies`](crate::cursor::restore::copies) guards against the second case.
pub(crate) fn is_inserted_here(xid: &str) -> String {
    format!(
        "({xid} < (SELECT pg_snapshot_xmax(pg_current_snapshot()))
          AND (xmin::text::bigint - {xid}::xid::text::bigint) & 4294967295 < 1073741824)"
    )
}

/// Whether the row is new by [`Position::new_since`], which `since` gives.
pub(crate) fn is_new(xid: &str, since: &str) -> String {
    format!("(NOT pg_visible_in_snapshot({xid}, {since}) AND {})", is_inserted_here(xid))
}

/// A position, with the fields that [`is_passed`] reads.
pub(crate) fn fields(position: &Position) -> Value {
    let Position { after_id, highest_id, seen, window, new_since, .. } = position;
    let (window_to, last_id) = window.as_ref().map(|window| (&window.to, window.last_id)).unzip();
    json!({
        "after_id": after_id, "highest_id": highest_id, "seen": seen,
        "window_to": window_to, "last_id": last_id,
        "new_since": new_since, "finishing": position.is_finishing_old_rows(),
        "gaps": multirange(position.delivered.gaps()),
    })
}

/// The names and SQL types of the [`fields`].
pub(crate) const FIELDS: [(&str, &str); 8] = [
    ("after_id", "bigint"),
    ("highest_id", "bigint"),
    ("last_id", "bigint"),
    ("seen", "pg_snapshot"),
    ("window_to", "pg_snapshot"),
    ("new_since", "pg_snapshot"),
    ("finishing", "boolean"),
    ("gaps", "int8multirange"),
];

/// Whether the row is passed. `field` gives the expression for a field of this name and type, and
/// `inherited` the condition that an earlier shard has passed the row.
pub(crate) fn is_passed(
    id: &str,
    xid: &str,
    has_new_since: bool,
    inherited: Option<&str>,
    field: impl Fn(&str, &str) -> String,
) -> String {
    let [after, highest, last, seen, to, since, finishing, gaps] =
        FIELDS.map(|(name, of_type)| field(name, of_type));
    let inherited = inherited.map(|inherited| format!(" OR {inherited}")).unwrap_or_default();
    let by_snapshot = format!(
        "{id} <= {highest} AND (pg_visible_in_snapshot({xid}, {seen}){inherited}
             OR {id} <= {last} AND pg_visible_in_snapshot({xid}, {to}))"
    );
    let mut by_any = format!("{id} <= {after} OR {by_snapshot}");
    if has_new_since {
        let is_new = is_new(xid, &since);
        by_any =
            format!("CASE WHEN {is_new} THEN NOT {finishing} AND {by_snapshot} ELSE {by_any} END");
    }
    format!("coalesce(({by_any}) AND NOT {id}::bigint <@ {gaps}, false)")
}

/// Whether the row's id is one that the position has certainly not delivered.
pub(crate) fn is_in_gap(position: &Position, source: &TableQueries, params: &mut Params) -> String {
    let gaps = params.add(multirange(position.delivered.gaps()));
    format!("({}::bigint <@ {gaps}::int8multirange)", source.id)
}

/// Whether this one position has passed the row.
pub(crate) fn is_passed_by(
    position: &Position,
    source: &TableQueries,
    params: &mut Params,
) -> String {
    let (TableQueries { id, xid, .. }, inherited) =
        (source, inherited::is_passed(source, position));
    let fields = params.add(fields(position));
    is_passed(id, xid, position.new_since.is_some(), inherited.as_deref(), |name, of_type| {
        format!("(SELECT ({fields}::jsonb ->> '{name}')::{of_type})")
    })
}
