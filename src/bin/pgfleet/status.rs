//! The commands that sum the fleet up: `status` for people, and `check` for monitors.

use pgfleet::MANAGER_KIND;
use pgfleet::inspect::{Check, KindCounts, Overview, Replica, State};

use crate::args::{self, Watch};
use crate::context::Context;
use crate::failure::Failure;
use crate::list::given;
use crate::records::{self, Tabular, style};
use crate::screen::{self, BAD, BOLD, DIM, GOOD, Line, PLAIN, Piece, Screen, WARN};
use crate::table::Table;
use crate::text::{self, count};
use crate::watch;

pub async fn check(db: &Context, args: args::Check) -> Result<(), Failure> {
    let is_narrowed = args.kind.is_some() || args.scope.is_some();
    let mut check = given(Check::new().grace(args.grace), args.kind, Check::kind);
    check = given(check, args.scope, Check::scope);
    if args.allow_retry_after {
        check = check.allow_retry_after();
    }
    let overview = db.inspector.overview(&check).await?;
    // A mistyped kind must not look healthy for ever.
    if overview.kinds.is_empty() && is_narrowed {
        screen::say("PROBLEM: no row matches")?;
        return Err(Failure::Unhealthy);
    }
    screen::print(&Screen::detect().render(verdict(&overview)))?;
    if overview.is_healthy() { Ok(()) } else { Err(Failure::Unhealthy) }
}

pub async fn status(db: &Context, args: Watch) -> Result<(), Failure> {
    let read = async || db.inspector.overview(&Check::new()).await;
    watch::show(&args, read, |overview| draw(overview, db.fleet.schema())).await
}

/// The verdict, and the rows behind it.
fn verdict(overview: &Overview) -> Vec<Line> {
    let verdict = text::verdict(overview, |number| number.to_string());
    let (mut parts, style) = match overview.problem_rows {
        0 if overview.is_healthy() => (vec![format!("OK: {verdict}")], GOOD),
        0 => (vec![format!("PROBLEM: {verdict}")], BAD),
        _ => ([vec![format!("PROBLEM: {verdict}")], text::causes(overview)].concat(), BAD),
    };
    parts.extend(overview.crash_loop.as_ref().map(|_| "replicas keep dying".into()));
    if let set_aside @ 1.. = overview.set_aside_mail {
        parts.push(count(set_aside, "message") + " set aside");
    }
    if let waiting @ 1.. = overview.rows_waiting_to_retry {
        parts.push(format!("{waiting} waiting to retry"));
    }
    let mut lines = vec![vec![Piece::new(parts.join("; "), style)]];
    let hint = |hint: String| vec![Piece::new(hint, DIM)];
    for manager in &overview.suspended_managers {
        lines.push(vec![Piece::new(
            format!("the {}", text::suspension(manager, overview.at)),
            WARN,
        )]);
        lines.push(hint(format!("to end that: pgfleet resume {MANAGER_KIND} '{}'", manager.scope)));
    }
    if let Some(crashes) = &overview.crash_loop {
        lines.push(vec![Piece::new(text::crash_loop(crashes, overview.at), WARN)]);
        let named =
            |(kind, key): &(String, String)| vec![format!("  {kind} ").into(), records::key(key)];
        lines.extend(crashes.held.iter().map(named));
    }
    if overview.set_aside_mail > 0 {
        lines.push(hint("what is set aside: pgfleet mail list --state set_aside".into()));
    }
    if !overview.problems.is_empty() {
        lines.extend(records::problems(&overview.problems, overview.at).lines());
    }
    if let more @ 1.. = overview.problem_rows.saturating_sub(overview.problems.len() as u64) {
        lines.push(hint(format!("and {more} more: pgfleet workers --problems")));
        if overview.rows_without_room > 0 {
            lines.push(hint("all that fit nowhere: pgfleet workers --wait-reason no_room".into()));
        }
    }
    lines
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
