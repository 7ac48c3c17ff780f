//! Cursors that use the same columns of one table. One join serves them all, however many tenants or
//! shards they are.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tokio_postgres::Client;

use crate::Error;
use crate::cursor::checkpoint::delivered::{Span, multirange};
use crate::cursor::checkpoint::position::Position;
use crate::cursor::checkpoint::rule;
use crate::cursor::deliver::audit;
use crate::cursor::deliver::queries::TableQueries;
use crate::cursor::executor::into_error;
use crate::cursor::progress::declared::{Declared, query};
use crate::cursor::shards::shard::Shard;
use crate::cursor::table::catalog::Catalog;
use crate::pg::{Params, quote, translate};

/// The names and SQL types of what a cursor has besides the [`rule::FIELDS`].
const FIELDS: [(&str, &str); 5] = [
    ("place", "integer"),
    ("filter", "text[]"),
    ("shard", "bigint"),
    // The spans of ids that it only counts, and where each begins.
    ("counted", "int8multirange"),
    ("lows", "bigint[]"),
];

pub(crate) struct Group<'a> {
    catalog: &'a Catalog,
    columns: Columns<'a>,
    cursors: Vec<&'a (Declared, Position)>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Columns<'a> {
    id: &'a str,
    xid: &'a str,
    filtered: Vec<&'a str>,
    split: Option<(&'a str, u32)>,
}

/// A cursor's field, under a name that no column of the table is likely to have.
fn field(name: &str) -> String {
    format!("\"pgfleet {name}\"")
}

impl<'a> Group<'a> {
    pub(crate) fn split(catalog: &'a Catalog, cursors: &'a [(Declared, Position)]) -> Vec<Self> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for member @ (Declared { cursor, .. }, _) in cursors {
            let columns = Columns {
                id: &cursor.id_column,
                xid: &cursor.xid_column,
                filtered: cursor.filters().map(|(column, _)| column).collect(),
                split: cursor.shard.as_ref().map(Shard::split),
            };
            groups.entry(columns).or_default().push(member);
        }
        groups.into_iter().map(|(columns, cursors)| Self { catalog, columns, cursors }).collect()
    }

    pub(crate) fn columns(&self) -> impl Iterator<Item = &str> {
        let Columns { id, xid, filtered, split } = &self.columns;
        filtered.iter().chain([id, xid]).copied().chain(split.map(|(by, _)| by))
    }

    /// The cursors as JSON, for [`relation`](Self::relation).
    pub(crate) fn parameter(&self) -> Value {
        let fields = |(place, (row, position)): (usize, &&(Declared, Position))| {
            let counted: Vec<_> = position.delivered.counted().collect();
            let mut fields = rule::fields(position);
            fields["place"] = json!(place);
            fields["filter"] = row.cursor.filters().map(|(_, value)| value).collect();
            fields["shard"] = json!(row.cursor.shard.as_ref().map(|shard| shard.index));
            fields["counted"] = json!(multirange(counted.iter().map(Span::ids)));
            fields["lows"] = counted.iter().map(|span| span.low).collect();
            fields
        };
        self.cursors.iter().enumerate().map(fields).collect()
    }

    /// A relation with a row for each cursor in the `jsonb` value `parameter`. The other SQL here is
    /// about one of its rows and one row of the table.
    pub(crate) fn relation(parameter: &str) -> String {
        let (typed, renamed): (Vec<_>, Vec<_>) = (rule::FIELDS.into_iter().chain(FIELDS))
            .map(|(name, of_type)| {
                (format!("{name} {of_type}"), format!("{name} AS {}", field(name)))
            })
            .unzip();
        let (typed, renamed) = (typed.join(", "), renamed.join(", "));
        format!(
            "(SELECT {renamed} FROM jsonb_to_recordset({parameter}) AS m ({typed})) \"pgfleet cursor\""
        )
    }

    /// Whether the row is the cursor's.
    pub(crate) fn matches(&self) -> Result<String, Error> {
        let mut sql = match self.columns.split {
            Some((by, of)) => format!("{} % {of} = {}", self.catalog.hash(by)?, field("shard")),
            None => "true".to_owned(),
        };
        for (place, column) in (1..).zip(&self.columns.filtered) {
            let of_type = &self.catalog.column(column)?.type_name;
            sql += &format!(" AND {} = {}[{place}]::{of_type}", quote(column), field("filter"));
        }
        Ok(sql)
    }

    /// What a new shard has inherited is left out, so those rows wait for its first window.
    pub(crate) fn is_passed(&self) -> String {
        let has_new_since = self.cursors.iter().any(|(_, position)| position.new_since.is_some());
        let (id, xid) = (quote(self.columns.id), quote(self.columns.xid));
        rule::is_passed(&id, &xid, has_new_since, None, |name, _| field(name))
    }

    /// Refuses if one of the spans that a cursor only counts has rows that it did not deliver.
    pub(crate) async fn check_counts(&self, client: &Client) -> Result<(), Error> {
        let spans = || self.cursors.iter().flat_map(|(_, position)| position.delivered.counted());
        let (low, high) = (spans().map(|span| span.low).min(), spans().map(|span| span.high).max());
        let Some((low, high)) = low.zip(high) else { return Ok(()) };
        let (table, id, mut params) =
            (&self.catalog.name, quote(self.columns.id), Params::default());
        let cursors = Self::relation(&format!("{}::jsonb", params.add(self.parameter())));
        let [place, counted, lows] = ["place", "counted", "lows"].map(field);
        let sql = format!(
            "SELECT {place}, width_bucket({id}::bigint, {lows}) - 1, count(DISTINCT {id}), bit_xor(DISTINCT {id}::bigint)
             FROM {table} JOIN {cursors} ON {} AND {id}::bigint <@ {counted} AND {}
             WHERE {id} BETWEEN {low} AND {high} GROUP BY 1, 2 ORDER BY 1, 2",
            self.matches()?,
            self.is_passed()
        );
        for found in query(client, &sql, &params).await? {
            let index = |at| found.try_get::<_, i32>(at).map(|n| n as usize).map_err(translate);
            let (place, span) = (index(0)?, index(1)?);
            let passed = audit::count_at(&found, 2).map_err(into_error)?;
            let Some((row, position)) = self.cursors.get(place) else { continue };
            let span = position.delivered.counted().nth(span);
            // Only a count that differs can be in doubt, and a `TableQueries` takes some work to make.
            let Some(span) = span.filter(|span| span.count != Some(passed)) else { continue };
            if let Some(doubt) =
                audit::surplus(&TableQueries::new(self.catalog, &row.cursor)?, span, passed)
            {
                return Err(row.refusal(&doubt.to_string()));
            }
        }
        Ok(())
    }

    /// Whether the row may have come into a counted span after [`check_counts`](Self::check_counts).
    ///
    /// A row that its own transaction wrote is left to the snapshots. Any other counts as recent if
    /// its writer is no older than the oldest transaction that has ended since the table was described.
    /// That covers a writer in a savepoint too, which no snapshot lists.
    pub(crate) fn is_unchecked(&self) -> String {
        let (id, xid, counted) =
            (quote(self.columns.id), quote(self.columns.xid), field("counted"));
        let described = &self.catalog.present;
        let oldest = format!(
            "(SELECT coalesce(min(x::text::bigint), {}) FROM pg_snapshot_xip('{described}') x
              WHERE pg_visible_in_snapshot(x, pg_current_snapshot()))",
            described.xmax
        );
        format!(
            "({id}::bigint <@ {counted} AND NOT xmin = {xid}::xid
              AND xmin IS DISTINCT FROM pg_current_xact_id_if_assigned()::xid
              AND (xmin::text::bigint - {oldest}) & 4294967295
                  < (SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint) - {oldest})"
        )
    }
}
