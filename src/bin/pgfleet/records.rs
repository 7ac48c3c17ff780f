//! How each record reads in a table.

use clap::builder::styling::Style;
use jiff::Timestamp;
use pgfleet::inspect::{
    Checkpoint, ClaimChange, ClaimEvent, Cursor, Instance, Mail, MailState, Outcome, Record,
    Replica, ReplicaState, Row, Run, State,
};
use serde_json::Value;

use crate::screen::{BAD, DIM, GOOD, Line, PLAIN, Piece, WARN};
use crate::table::{Table, wrapped};
use crate::text::{self, age, ago, between, condition, measured, pairs};

pub trait Tabular: Record + Clone {
    fn table(records: &[Self], now: Timestamp) -> Table;

    /// A line under a table that has no other record.
    fn footnote(&self, _now: Timestamp) -> Option<Line> {
        None
    }
}

pub fn style(state: State) -> Style {
    match state {
        State::Running => GOOD,
        State::Failing | State::Unserved => BAD,
        State::Short => WARN,
        _ => DIM,
    }
}

fn state(row: &Row) -> Piece {
    Piece::new(condition(row), if row.stuck_since.is_some() { BAD } else { style(row.state) })
}

pub fn holders(names: &[String]) -> Piece {
    match names {
        [first, rest @ ..] if rest.len() > 2 => format!("{first} +{}", rest.len()).into(),
        few => few.join(",").into(),
    }
}

impl Tabular for Row {
    fn table(rows: &[Self], now: Timestamp) -> Table {
        let any_weighted = rows.iter().any(|row| row.weight != 1);
        let cells = |row: &Self| {
            [
                (&row.kind).into(),
                key(&row.key),
                (&row.scope).into(),
                state(row),
                age(row.stuck_since.or(row.since), now).into(),
                text::every(row).into(),
                text::next_run(row, now).into(),
                text::target(row).into(),
                shown_if(any_weighted, row.weight),
                pairs(&row.requires).into(),
                holders(&row.holders),
                row.explain(now).into(),
            ]
        };
        let headings = [
            "KIND", "KEY", "SCOPE", "STATE", "FOR", "EVERY", "NEXT RUN", "TARGET", "WEIGHT",
            "REQUIRES", "ON", "DETAIL",
        ];
        Table::new(headings, rows.iter().map(cells))
    }

    fn footnote(&self, now: Timestamp) -> Option<Line> {
        let error = self.last_error.as_ref().filter(|_| self.state != State::Failing)?;
        let when = Piece::new(format!("last error, {} ago: ", age(self.last_error_at, now)), DIM);
        Some(vec![when, error.into()])
    }
}

impl Tabular for Replica {
    fn table(replicas: &[Self], now: Timestamp) -> Table {
        const BAR: u64 = 16;
        const LOAD_COLUMN: usize = 8;
        let total: u64 = replicas.iter().map(|replica| replica.instances).sum();
        let most = replicas.iter().map(|replica| replica.instances).max().unwrap_or(0);
        let any_sized = replicas.iter().any(|replica| replica.relative_size != 1);
        let any_weighted = replicas.iter().any(text::load_says_more_than_rows);
        let lines = |replica: &Self| {
            let style = match replica.state {
                ReplicaState::Active => GOOD,
                ReplicaState::Draining => WARN,
                ReplicaState::Expired => BAD,
                _ => DIM,
            };
            let filled = (replica.instances * BAR).div_ceil(most.max(1)) as usize;
            let bar = "█".repeat(filled) + &"░".repeat(BAR as usize - filled);
            let percent = (replica.instances * 100 + total / 2) / total.max(1);
            let mut loads = wrapped(text::loads(replica)).into_iter().filter(move |_| any_weighted);
            let first = [
                (&replica.name).into(),
                (&replica.scope).into(),
                Piece::new(replica.state.as_str(), style),
                between(replica.started_at, now.min(replica.expires_at)).into(),
                Piece::new(ago(replica.renewed_at, now), bad_if(replica.is_late(now))),
                replica.instances.to_string().into(),
                format!("{bar} {percent:>3}%").into(),
                shown_if(any_sized, replica.relative_size),
                loads.next().unwrap_or_else(|| "".into()),
                Piece::new(replica.sick_in.join(","), BAD),
                (&replica.version).into(),
                pairs(&replica.labels).into(),
                replica.kinds.join(",").into(),
            ];
            std::iter::once(first).chain(loads.map(|more| {
                let mut line = std::array::from_fn(|_| "".into());
                line[LOAD_COLUMN] = more;
                line
            }))
        };
        let headings = [
            "REPLICA", "SCOPE", "STATE", "UP", "RENEWED", "ROWS", "SHARE", "SIZE", "LOAD",
            "SICK IN", "VERSION", "LABELS", "KINDS",
        ];
        Table::new(headings, replicas.iter().flat_map(lines))
    }
}

impl Tabular for Instance {
    fn table(instances: &[Self], now: Timestamp) -> Table {
        let cells = |instance: &Self| {
            let error = instance.last_error.as_deref().filter(|_| instance.failures > 0);
            [
                (&instance.kind).into(),
                key(&instance.key),
                slot(instance.slot),
                (&instance.replica).into(),
                instance.token.to_string().into(),
                between(instance.claimed_at, now).into(),
                Piece::new(
                    instance.stuck_since.map(|at| between(at, now)).unwrap_or_default(),
                    BAD,
                ),
                instance.failures.to_string().into(),
                error.unwrap_or_default().into(),
            ]
        };
        let headings =
            ["KIND", "KEY", "SLOT", "REPLICA", "TOKEN", "FOR", "STUCK FOR", "FAILURES", "ERROR"];
        Table::new(headings, instances.iter().map(cells))
    }
}

impl Tabular for ClaimEvent {
    fn table(events: &[Self], _: Timestamp) -> Table {
        let cells = |event: &Self| {
            [
                format!("{:.3}", event.at).into(),
                Piece::new(event.event.as_str(), bad_if(event.event == ClaimChange::Expired)),
                (&event.kind).into(),
                key(&event.key),
                slot(event.slot),
                event.replica.as_deref().unwrap_or_default().into(),
                event.token.to_string().into(),
                event.reason.as_deref().unwrap_or_default().into(),
            ]
        };
        let headings = ["AT", "EVENT", "KIND", "KEY", "SLOT", "REPLICA", "TOKEN", "REASON"];
        Table::new(headings, events.iter().map(cells))
    }
}

impl Tabular for Run {
    fn table(runs: &[Self], _: Timestamp) -> Table {
        let any_slot = runs.iter().any(|run| run.slot != Some(0));
        let cells = |run: &Self| {
            let style = match run.outcome {
                Outcome::Failed | Outcome::Stuck => BAD,
                Outcome::Recovered => GOOD,
                _ => PLAIN,
            };
            [
                (&run.kind).into(),
                key(&run.key),
                if any_slot { slot(run.slot) } else { "".into() },
                format!("{:.0}", run.at).into(),
                Piece::new(run.outcome.as_str(), style),
                run.duration.map(measured).unwrap_or_default().into(),
                text::repeats(run).into(),
                run.replica.as_deref().unwrap_or_default().into(),
                text::run_detail(run).into(),
            ]
        };
        let headings = ["KIND", "KEY", "SLOT", "AT", "OUTCOME", "TOOK", "TIMES", "ON", "DETAIL"];
        Table::new(headings, runs.iter().map(cells))
    }
}

impl Tabular for Checkpoint {
    fn table(checkpoints: &[Self], now: Timestamp) -> Table {
        let cells = |checkpoint: &Self| {
            [
                (&checkpoint.kind).into(),
                key(&checkpoint.key),
                slot(Some(checkpoint.slot)),
                ago(checkpoint.saved_at, now).into(),
                checkpoint.value.as_ref().map_or("", |value| value.get()).into(),
            ]
        };
        Table::new(["KIND", "KEY", "SLOT", "SAVED", "VALUE"], checkpoints.iter().map(cells))
    }
}

impl Tabular for Cursor {
    fn table(cursors: &[Self], now: Timestamp) -> Table {
        let cells = |cursor: &Self| {
            let shard =
                cursor.shard.as_ref().and_then(|json| serde_json::from_str(json.get()).ok());
            let shard: Value = shard.unwrap_or_default();
            let shard = (shard["by"].as_str())
                .map(|by| format!("{} of {} by {by}", shard["index"], shard["of"]));
            let failure = cursor.last_error.as_deref().filter(|_| cursor.state == State::Failing);
            [
                (&cursor.kind).into(),
                key(&cursor.key),
                cursor.table().into(),
                shard.unwrap_or_default().into(),
                Piece::new(cursor.state.as_str(), style(cursor.state)),
                text::lag(cursor).into(),
                cursor.saved_at.map_or("-".into(), |at| ago(at, now).into()),
                cursor.lag_error.as_deref().or(failure).unwrap_or_default().into(),
            ]
        };
        let headings = ["KIND", "KEY", "TABLE", "SHARD", "STATE", "LAG", "SAVED", "DETAIL"];
        Table::new(headings, cursors.iter().map(cells))
    }
}

impl Tabular for Mail {
    fn table(mail: &[Self], now: Timestamp) -> Table {
        let cells = |mail: &Self| {
            let since = mail.deliver_at.unwrap_or(mail.sent_at);
            let is_delayed = mail.state == MailState::Delayed;
            let deadline = mail.deadline.map(|at| format!("in {}", between(now, at)));
            [
                (&mail.kind).into(),
                key(&mail.key),
                mail.id.to_string().into(),
                Piece::new(mail.state.as_str(), bad_if(mail.state == MailState::SetAside)),
                if is_delayed { "".into() } else { between(since, now).into() },
                if is_delayed { format!("in {}", between(now, since)).into() } else { "".into() },
                mail.timer.as_deref().unwrap_or_default().into(),
                deadline.unwrap_or_default().into(),
                shown_if(mail.tries > 0, mail.tries),
                mail.reason.as_deref().unwrap_or_default().into(),
                mail.body.as_ref().map_or("", |body| body.get()).into(),
            ]
        };
        let headings = [
            "KIND", "KEY", "ID", "STATE", "AGE", "DUE", "TIMER", "DEADLINE", "TRIES", "REASON",
            "BODY",
        ];
        Table::new(headings, mail.iter().map(cells))
    }
}

pub fn key(key: &str) -> Piece {
    text::visible_key(key).into()
}

fn bad_if(is_bad: bool) -> Style {
    if is_bad { BAD } else { PLAIN }
}

/// A table leaves out a column whose cells are all empty.
fn shown_if(is_shown: bool, value: impl ToString) -> Piece {
    if is_shown { value.to_string().into() } else { "".into() }
}

fn slot(slot: Option<u32>) -> Piece {
    slot.map_or("-".into(), |slot| slot.to_string().into())
}
