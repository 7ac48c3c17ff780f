//! The command that shows what is slow and what is hot.

use std::time::Duration;

use pgfleet::inspect::{RowTimings, Timings, Top, TopQuery};

use crate::context::Context;
use crate::failure::Failure;
use crate::list::given;
use crate::records::key;
use crate::screen::{BAD, BOLD, DIM, Line, Piece};
use crate::table::Table;
use crate::text::{exact, measured, rounded, timed};
use crate::{args, watch};

pub async fn top(db: &Context, args: args::Top) -> Result<(), Failure> {
    let is_narrowed = args.kind.is_some() || args.replica.is_some();
    let query = TopQuery::new().since(args.since).limit(args.limit);
    let query = given(given(query, args.kind, TopQuery::kind), args.replica, TopQuery::replica);
    let read = async || db.inspector.top(&query).await;
    watch::show(&args.output, read, |top| draw(top, db.fleet.schema(), is_narrowed)).await
}

fn draw(top: &Top, schema: &str, is_narrowed: bool) -> Vec<Line> {
    let mut title = vec![Piece::new(schema, BOLD), Piece::new(format!(" at {:.0}", top.at), DIM)];
    if top.kinds.is_empty() {
        let why = match is_narrowed {
            true => "no timings match: `pgfleet status` lists the kinds and the replicas",
            false => "no timings in that time: a replica stores them every 10s or so",
        };
        return vec![title, vec![why.into()]];
    }
    let span = exact(Duration::from_secs(top.span.as_secs_f64().round() as u64));
    title.push(Piece::new(format!(", over {span}"), DIM));
    let replicas = top.replicas.iter().map(|of| (&of.name, of.instances, &of.timings));
    let kinds = top.kinds.iter().map(|of| (&of.kind, of.instances, &of.timings));
    let mut lines = vec![title];
    for table in [
        rows("SLOWEST", &top.slowest),
        rows("COSTLIEST", &top.costliest),
        totals("REPLICA", replicas),
        totals("KIND", kinds),
    ] {
        let table = table.lines();
        if table.len() > 1 {
            lines.push(Line::new());
            lines.extend(table);
        }
    }
    lines
}

fn rows(title: &str, rows: &[RowTimings]) -> Table {
    let cells = |row: &RowTimings| {
        [
            (&row.kind).into(),
            key(&row.key),
            (&row.replica).into(),
            row.timed.to_string().into(),
            timed(row.mean_duration).into(),
            timed(row.max_duration).into(),
            rounded(row.threads).into(),
        ]
    };
    Table::new([title, "KEY", "ON", "TIMED", "MEAN", "LONGEST", "THREADS"], rows.iter().map(cells))
}

fn totals<'a>(title: &str, totals: impl Iterator<Item = (&'a String, u64, &'a Timings)>) -> Table {
    let cells = |(name, instances, timings): (&String, u64, &Timings)| {
        [
            name.into(),
            instances.to_string().into(),
            rounded(timings.threads).into(),
            rounded(timings.passes_per_second).into(),
            match timings.failures {
                0 => Piece::new("-", DIM),
                failures => Piece::new(failures.to_string(), BAD),
            },
            timed(timings.mean_duration).into(),
            timed(timings.max_duration).into(),
            measured(timings.mean_lateness).into(),
            measured(timings.max_lateness).into(),
        ]
    };
    let headings = [
        title,
        "ROWS",
        "THREADS",
        "PASSES/S",
        "FAILURES",
        "MEAN",
        "LONGEST",
        "MEAN LATE",
        "MOST LATE",
    ];
    Table::new(headings, totals.map(cells))
}
