//! The commands that sum the fleet up: `status` for people, and `check` for monitors.

use std::time::Duration;

use clap::ValueEnum;
use jiff::Timestamp;
use serde::Deserialize;

use crate::args::{Check, Status, word};
use crate::database::{Answer, Database, Filter};
use crate::failure::Failure;
use crate::records::{Record, Replica, ReplicaState, State, Worker};
use crate::screen::{self, BAD, BOLD, DIM, GOOD, Line, PLAIN, Piece, Screen};
use crate::table::table;
use crate::text::{count, escape_json};

/// How many rows with a problem are shown.
const SAMPLE: usize = 8;

#[derive(Deserialize)]
struct Summary {
    at: Timestamp,
    rows: u64,
    problem_rows: u64,
    rows_without_room: u64,
    problems: Vec<Worker>,
    replicas: Vec<Replica>,
    kinds: Vec<KindCounts>,
}

#[derive(Deserialize)]
struct KindCounts {
    kind: String,
    rows: u64,
    running: u64,
    failing: u64,
    short: u64,
    unserved: u64,
    suspended: u64,
    disabled: u64,
}

/// One statement, so that its parts agree. The sample takes turns among kinds and states, so that
/// a flood of one problem does not hide another. Rows that fit nowhere have turns of their own.
async fn summarize(db: &Database, filter: &Filter, grace: Duration) -> Result<Answer, Failure> {
    let (schema, worker, replica) = (&db.schema, Worker::COLUMNS, Replica::COLUMNS);
    let counts = State::value_variants().iter().map(word);
    let counts = counts.map(|state| format!(", count(*) FILTER (WHERE state = '{state}') {state}"));
    let counts: String = counts.collect();
    let old_enough = match grace.as_millis() {
        0 => String::new(),
        millis => format!(
            // A row may have been inserted with a time in the future, which would hide it for ever.
            "AND since NOT BETWEEN now() - interval '{millis} milliseconds' AND now() + interval '1 minute'"
        ),
    };
    let sql = format!(
        "WITH seen AS MATERIALIZED (SELECT {worker} FROM {schema}.worker_state WHERE {filter}),
         wrong AS (
             SELECT seen AS worker, kind, key, state, wait_reason,
                    row_number() OVER (
                        PARTITION BY state, kind, (wait_reason = 'no_room') IS TRUE ORDER BY since, key
                    ) AS turn
             FROM seen WHERE state IN ('failing', 'short', 'unserved') {old_enough}
         )
         SELECT now() AS at, (SELECT count(*) FROM seen) AS rows,
                (SELECT count(*) FROM wrong) AS problem_rows,
                (SELECT count(*) FROM wrong WHERE wait_reason = 'no_room') AS rows_without_room,
                ARRAY(SELECT row_to_json(worker)
                      FROM (SELECT * FROM wrong ORDER BY turn, state, kind, key LIMIT {SAMPLE}) sample
                      ORDER BY state, kind, turn, key) AS problems,
                ARRAY(SELECT row_to_json(r) FROM (SELECT {replica} FROM {schema}.replica) r
                      ORDER BY name, id) AS replicas,
                ARRAY(SELECT row_to_json(k)
                      FROM (SELECT kind, count(*) AS rows {counts} FROM seen GROUP BY kind) k
                      ORDER BY kind) AS kinds"
    );
    db.select(&sql, filter).await
}

impl Summary {
    fn read(answer: &Answer) -> Result<Self, Failure> {
        answer.parse()?.pop().ok_or_else(|| Failure::CouldNot("the schema gave no answer".into()))
    }

    /// The verdict, and the rows behind it.
    fn verdict(&self) -> Vec<Line> {
        let rows = count(self.rows, "row");
        if self.problem_rows == 0 {
            let running: u64 = self.kinds.iter().map(|kind| kind.running).sum();
            return vec![vec![Piece::new(format!("OK: {running} of {rows} running"), GOOD)]];
        }
        let mut verdict = format!("PROBLEM: {} of {rows} not running well", self.problem_rows);
        let any = |state| self.replicas.iter().any(|replica| replica.state == state);
        if !any(ReplicaState::Active) {
            verdict += match any(ReplicaState::Standby) {
                true => "; every replica stands by",
                false => "; no replica is active",
            };
        }
        if self.rows_without_room > 0 {
            verdict += &format!("; no room for {}", self.rows_without_room);
        }
        let mut lines = vec![vec![Piece::new(verdict, BAD)]];
        lines.extend(Worker::problems(&self.problems, self.at));
        if let more @ 1.. = self.problem_rows.saturating_sub(self.problems.len() as u64) {
            let hint = format!("and {more} more: pgfleet workers --state failing,short,unserved");
            lines.push(vec![Piece::new(hint, DIM)]);
            if self.rows_without_room > 0 {
                let hint = "all that fit nowhere: pgfleet workers --wait-reason no_room";
                lines.push(vec![Piece::new(hint, DIM)]);
            }
        }
        lines
    }

    fn screen(&self, schema: &str) -> Vec<Line> {
        let mut lines =
            vec![vec![Piece::new(schema, BOLD), Piece::new(format!(" at {:.0}", self.at), DIM)]];
        lines.extend(self.verdict());
        lines.push(Line::new());
        match self.replicas.as_slice() {
            [] => lines.push(vec!["no replicas".into()]),
            replicas => lines.extend(Replica::table(replicas, self.at)),
        }
        if !self.kinds.is_empty() {
            let headings = [
                "KIND",
                "ROWS",
                "RUNNING",
                "FAILING",
                "SHORT",
                "UNSERVED",
                "SUSPENDED",
                "DISABLED",
            ];
            lines.push(Line::new());
            lines.extend(table(headings, self.kinds.iter().map(KindCounts::cells)));
        }
        lines
    }
}

impl KindCounts {
    fn cells(&self) -> [Piece; 8] {
        let cell = |number: u64, style| match number {
            0 => Piece::new("-", DIM),
            _ => Piece::new(number.to_string(), style),
        };
        [
            (&self.kind).into(),
            cell(self.rows, PLAIN),
            cell(self.running, State::Running.style()),
            cell(self.failing, State::Failing.style()),
            cell(self.short, State::Short.style()),
            cell(self.unserved, State::Unserved.style()),
            cell(self.suspended, PLAIN),
            cell(self.disabled, PLAIN),
        ]
    }
}

pub async fn check(db: &Database, args: Check) -> Result<(), Failure> {
    let filter = Filter::row(args.kind.as_ref(), None).within(args.scope.as_ref());
    let summary = Summary::read(&summarize(db, &filter, args.grace).await?)?;
    // A mistyped kind must not look healthy for ever.
    if summary.rows == 0 && (args.kind.is_some() || args.scope.is_some()) {
        screen::say("PROBLEM: no row matches")?;
        return Err(Failure::Unhealthy);
    }
    screen::print(&Screen::detect().render(summary.verdict()))?;
    if summary.problem_rows == 0 { Ok(()) } else { Err(Failure::Unhealthy) }
}

pub async fn status(db: &Database, args: Status) -> Result<(), Failure> {
    if !args.watch {
        return screen::print(&frame(db, args.json).await?);
    }
    let in_place = Screen::detect().is_terminal && !args.json;
    if in_place {
        // Scrolls what was there into the terminal's history, instead of erasing it.
        screen::print(&"\n".repeat(Screen::detect().height.min(500)))?;
    }
    loop {
        let began = std::time::Instant::now();
        // An outage is when someone watches, so it ends nothing.
        let text = match frame(db, args.json).await {
            Ok(text) if in_place => redraw(&text),
            Err(failure) if in_place => {
                redraw(&format!("trying again at {:.0}\n{}", Timestamp::now(), failure.report()))
            }
            Ok(text) if args.json => text,
            Ok(text) => text + "\n",
            Err(failure) => {
                screen::note(failure.report().trim_end());
                String::new()
            }
        };
        if !screen::offer(&text)? {
            return Ok(());
        }
        // However large the fleet, watching it keeps one backend busy half the time at most.
        tokio::time::sleep(args.interval.max(began.elapsed())).await;
    }
}

async fn frame(db: &Database, json: bool) -> Result<String, Failure> {
    let answer = summarize(db, &Filter::default(), Duration::ZERO).await?;
    if json {
        return Ok(escape_json(&answer.objects.concat()) + "\n");
    }
    Ok(Screen::detect().render(Summary::read(&answer)?.screen(db.fleet.schema())))
}

/// Draws over the last frame. It changes no mode of the terminal, so any exit leaves it usable.
fn redraw(text: &str) -> String {
    let room = Screen::detect().height.saturating_sub(1).max(1);
    let mut lines: Vec<_> = text.lines().map(str::to_owned).collect();
    if lines.len() > room {
        let hidden = lines.split_off(room - 1).len();
        lines.push(format!("… {hidden} more lines"));
    }
    let lines: String = lines.iter().map(|line| format!("\x1b[2K{line}\n")).collect();
    format!("\x1b[H{lines}\x1b[J")
}
