//! The commands that sum the fleet up: `status` for people, and `check` for monitors.

use clap::builder::styling::Style;
use jiff::Timestamp;
use pgfleet::inspect::{
    Check, ExampleRow, Finding, KindCounts, Level, Overview, Replica, State, Trouble, Verdict,
};

use crate::args::{self, Watch};
use crate::context::Context;
use crate::failure::Failure;
use crate::list::given;
use crate::records::{self, Tabular, style};
use crate::screen::{self, BAD, BOLD, DIM, GOOD, Line, PLAIN, Piece, Screen, WARN};
use crate::table::Table;
use crate::text::age;
use crate::watch;

pub async fn check(db: &Context, args: args::Check) -> Result<(), Failure> {
    let mut check = given(Check::new().grace(args.grace), args.kind, Check::kind);
    check = given(check, args.scope, Check::scope);
    if args.allow_retry_after {
        check = check.allow_retry_after();
    }
    let overview = db.inspector.overview(&check).await?;
    screen::print(&Screen::detect().render(verdict(&overview)))?;
    if overview.verdict.level == Level::Problem { Err(Failure::Unhealthy) } else { Ok(()) }
}

pub async fn status(db: &Context, args: Watch) -> Result<(), Failure> {
    let read = async || db.inspector.overview(&Check::new()).await;
    watch::show(&args, read, |overview| draw(overview, db.fleet.schema())).await
}

fn verdict(Overview { verdict, at, .. }: &Overview) -> Vec<Line> {
    let Verdict { level, headline, tally, findings, .. } = verdict;
    let first = match level {
        Level::Ok => format!("OK: {tally}"),
        _ => format!("{}: {headline}; {tally}", level.as_str().to_uppercase()),
    };
    let mut lines = vec![vec![Piece::new(first, colour(*level))]];
    for finding in findings {
        if finding.summary != *headline {
            lines.extend([Line::new(), vec![Piece::new(&finding.summary, colour(finding.level))]]);
        }
        lines.extend(finding.error.iter().map(|error| vec![format!("error: {error}").into()]));
        if !finding.examples.is_empty() {
            lines.extend(examples(&finding.examples, *at).lines());
        }
        if let Some(command) = lists_rows_of(finding) {
            lines.push(vec![Piece::new(format!("the others: pgfleet {command}"), DIM)]);
        }
        // A sentence to a line, as a terminal's lines are cut to its width.
        for (place, sentence) in finding.next_step.split_inclusive(". ").enumerate() {
            let label = if place == 0 { "next: " } else { "      " };
            lines.push(vec![Piece::new(label, DIM), sentence.trim_end().into()]);
        }
    }
    lines
}

fn colour(level: Level) -> Style {
    match level {
        Level::Ok => GOOD,
        Level::Warning => WARN,
        _ => BAD,
    }
}

/// The command that lists a finding's rows, if it has more than its examples.
fn lists_rows_of(finding: &Finding) -> Option<String> {
    if finding.kinds.is_empty() || finding.rows <= finding.examples.len() as u64 {
        return None;
    }
    Some(match finding.trouble {
        Trouble::Stuck => "workers --stuck".into(),
        Trouble::Failing => "workers --state failing".into(),
        reason => format!("workers --wait-reason {reason}"),
    })
}

fn examples(examples: &[ExampleRow], now: Timestamp) -> Table {
    let cells = |row: &ExampleRow| {
        [
            (&row.kind).into(),
            records::key(&row.key),
            row.since.map(|_| age(row.since, now)).unwrap_or_default().into(),
            records::holders(&row.holders),
            (&row.detail).into(),
        ]
    };
    Table::new(["KIND", "KEY", "FOR", "ON", "DETAIL"], examples.iter().map(cells))
}

fn draw(overview: &Overview, schema: &str) -> Vec<Line> {
    let at = Piece::new(format!(" at {:.0}", overview.at), DIM);
    let mut lines = vec![vec![Piece::new(schema, BOLD), at]];
    lines.extend(verdict(overview));
    lines.push(Line::new());
    match overview.replicas.as_slice() {
        [] => lines.push(vec!["no replicas".into()]),
        replicas => lines.extend(Replica::table(replicas, overview.at).lines()),
    }
    if !overview.kinds.is_empty() {
        lines.push(Line::new());
        lines.extend(kinds(&overview.kinds).lines());
    }
    lines
}

fn kinds(kinds: &[KindCounts]) -> Table {
    let any_stuck = kinds.iter().any(|kind| kind.stuck > 0);
    let cell = |number: u64, style| match number {
        0 => Piece::new("-", DIM),
        _ => Piece::new(number.to_string(), style),
    };
    let cells = |kind: &KindCounts| {
        [
            (&kind.kind).into(),
            cell(kind.rows, PLAIN),
            cell(kind.running, style(State::Running)),
            cell(kind.failing, style(State::Failing)),
            cell(kind.short, style(State::Short)),
            cell(kind.unserved, style(State::Unserved)),
            cell(kind.suspended, PLAIN),
            cell(kind.disabled, PLAIN),
            if any_stuck { cell(kind.stuck, BAD) } else { "".into() },
        ]
    };
    let headings = [
        "KIND",
        "ROWS",
        "RUNNING",
        "FAILING",
        "SHORT",
        "UNSERVED",
        "SUSPENDED",
        "DISABLED",
        "STUCK",
    ];
    Table::new(headings, kinds.iter().map(cells))
}
