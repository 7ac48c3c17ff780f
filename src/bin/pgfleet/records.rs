//! The rows of the views: the columns that `--json` promises, and how each reads in a table.

use std::collections::BTreeMap;
use std::time::Duration;

use clap::ValueEnum;
use clap::builder::styling::Style;
use jiff::Timestamp;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::args::word;
use crate::placement::{Loads, WaitReason, pairs};
use crate::screen::{BAD, DIM, GOOD, Line, PLAIN, Piece, WARN};
use crate::table::table;
use crate::text::{between, count, exact};

/// A row of a view.
pub trait Record: serde::de::DeserializeOwned {
    const VIEW: &str;
    const COLUMNS: &str;
    /// Columns that `status` leaves out, because it reads every row and they cost more.
    const LISTING_ONLY: &str = "";
    /// Columns that only `--json` reads.
    const JSON_ONLY: &str = "";

    /// Columns that only a listing's table reads.
    fn table_only(_schema: &str) -> String {
        String::new()
    }

    fn table(records: &[Self], now: Timestamp) -> Vec<Line>;
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Running,
    Failing,
    Short,
    Unserved,
    Suspended,
    Disabled,
}

impl State {
    pub fn style(self) -> Style {
        match self {
            Self::Running => GOOD,
            Self::Failing | Self::Unserved => BAD,
            Self::Short => WARN,
            Self::Suspended | Self::Disabled => DIM,
        }
    }
}

#[derive(Deserialize)]
pub struct Worker {
    kind: String,
    key: String,
    scope: String,
    poll_rate: f64,
    target: Option<u32>,
    suspended_reason: Option<String>,
    state: State,
    #[serde(deserialize_with = "ordinary_time")]
    since: Option<Timestamp>,
    holders: Vec<String>,
    failures: u64,
    last_error: Option<String>,
    retry_at: Option<Timestamp>,
    requires: BTreeMap<String, String>,
    weight: u32,
    wait_reason: Option<WaitReason>,
    #[serde(default, deserialize_with = "ordinary_time")]
    next_run_at: Option<Timestamp>,
    /// A schedule's expression and zone.
    schedule: Option<(String, String)>,
}

/// Whoever inserts a row can give it any time that Postgres knows, such as `infinity`.
fn ordinary_time<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Timestamp>, D::Error> {
    Ok(Option::<String>::deserialize(input)?.and_then(|time| time.parse().ok()))
}

impl Worker {
    /// Why the row is in its state.
    fn detail(&self, now: Timestamp) -> String {
        let failure = || {
            let retry = self.retry_at.filter(|&at| at > now);
            let retry = retry.map(|at| format!(", retry in {}", between(now, at)));
            let error = self.last_error.as_deref().unwrap_or_default();
            format!("{}{}: {error}", count(self.failures, "failure"), retry.unwrap_or_default())
        };
        let held = self.holders.len();
        let short = |count: String| match self.why_waiting() {
            Some(why) => format!("{count}; {why}"),
            None => count,
        };
        match (self.state, self.target) {
            (State::Running | State::Disabled, _) => String::new(),
            (State::Suspended, _) => self.suspended_reason.clone().unwrap_or_default(),
            (State::Failing, _) => failure(),
            (State::Unserved, _) => self.why_waiting().unwrap_or_default(),
            (State::Short, Some(target)) => short(format!("held by {held} of {target}")),
            (State::Short, None) => short(format!("held by {held}, not by every replica")),
        }
    }

    pub fn is_unserved(&self) -> bool {
        self.state == State::Unserved
    }

    /// What keeps the row from getting another holder, unless one is on its way.
    pub fn why_waiting(&self) -> Option<String> {
        let other = if self.holders.is_empty() { "" } else { "other " };
        Some(match self.wait_reason? {
            WaitReason::NoReplica if self.scope.is_empty() => {
                format!("no {other}live replica runs its kind")
            }
            WaitReason::NoReplica => {
                format!("no {other}live replica runs its kind for {}", self.scope)
            }
            WaitReason::NoLabels => {
                format!("no {other}replica that runs it has {}", pairs(&self.requires))
            }
            WaitReason::Standby => format!("every {other}eligible replica stands by"),
            WaitReason::NoRoom => {
                format!("no {other}replica has room for its weight of {}", self.weight)
            }
            WaitReason::Handoff | WaitReason::Unknown => return None,
        })
    }

    /// A schedule's expression, or any other row's `poll_rate`.
    fn every(&self) -> String {
        match &self.schedule {
            Some((expression, zone)) if zone == "UTC" => expression.clone(),
            Some((expression, zone)) => format!("{expression} ({zone})"),
            None => exact(Duration::from_micros((self.poll_rate * 1e6).round() as u64)),
        }
    }

    fn next_run(&self, now: Timestamp) -> String {
        match self.next_run_at {
            Some(at) if at > now => format!("in {}", between(now, at)),
            Some(at) => format!("due {}", ago(at, now)),
            None if self.schedule.is_some() => "-".into(),
            None => String::new(),
        }
    }

    fn holders(&self) -> String {
        match self.holders.as_slice() {
            [first, rest @ ..] if rest.len() > 2 => format!("{first} +{}", rest.len()),
            few => few.join(","),
        }
    }

    /// The narrower table that `status` and `check` show.
    pub fn problems(workers: &[Self], now: Timestamp) -> Vec<Line> {
        let row = |worker: &Self| {
            [
                Piece::new(word(&worker.state), worker.state.style()),
                (&worker.kind).into(),
                key(&worker.key),
                age(worker.since, now),
                worker.holders().into(),
                worker.detail(now).into(),
            ]
        };
        table(["STATE", "KIND", "KEY", "FOR", "ON", "DETAIL"], workers.iter().map(row))
    }
}

impl Record for Worker {
    const VIEW: &str = "worker_state";
    const COLUMNS: &str = "kind, key, scope, date_part('epoch', poll_rate) AS poll_rate, target, \
        suspended, suspended_reason, state, since, holders, failures, last_error, last_error_at, \
        retry_at, last_run_at, requires, weight, wait_reason";
    const LISTING_ONLY: &str = ", next_run_at";
    const JSON_ONLY: &str = ", config, configured_at";

    fn table_only(schema: &str) -> String {
        format!(", {schema}._schedule_of(config) AS schedule")
    }

    fn table(workers: &[Self], now: Timestamp) -> Vec<Line> {
        let any_weighted = workers.iter().any(|worker| worker.weight != 1);
        let row = |worker: &Self| {
            [
                (&worker.kind).into(),
                key(&worker.key),
                (&worker.scope).into(),
                Piece::new(word(&worker.state), worker.state.style()),
                age(worker.since, now),
                worker.every().into(),
                worker.next_run(now).into(),
                worker.target.map_or("no-limit".into(), |target| target.to_string().into()),
                shown_if(any_weighted, worker.weight),
                pairs(&worker.requires).into(),
                worker.holders().into(),
                worker.detail(now).into(),
            ]
        };
        let headings = [
            "KIND", "KEY", "SCOPE", "STATE", "FOR", "EVERY", "NEXT RUN", "TARGET", "WEIGHT",
            "REQUIRES", "ON", "DETAIL",
        ];
        table(headings, workers.iter().map(row))
    }
}

#[derive(Clone, Copy, PartialEq, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum ReplicaState {
    Active,
    Standby,
    Draining,
    Expired,
}

#[derive(Deserialize)]
pub struct Replica {
    name: String,
    scope: String,
    kinds: Vec<String>,
    pub state: ReplicaState,
    instances: u64,
    started_at: Timestamp,
    renewed_at: Timestamp,
    expires_at: Timestamp,
    version: String,
    labels: BTreeMap<String, String>,
    sick_in: Vec<String>,
    #[serde(flatten)]
    loads: Loads,
}

impl Record for Replica {
    const VIEW: &str = "replica";
    const COLUMNS: &str = "id, name, scope, kinds, state, instances, started_at, renewed_at, \
        expires_at, version, labels, relative_size, weight, load, max_weight, sick_in";

    fn table(replicas: &[Self], now: Timestamp) -> Vec<Line> {
        const BAR: u64 = 16;
        let total: u64 = replicas.iter().map(|replica| replica.instances).sum();
        let most = replicas.iter().map(|replica| replica.instances).max().unwrap_or(0);
        let any_sized = replicas.iter().any(|replica| replica.loads.relative_size != 1);
        let any_weighted =
            replicas.iter().any(|replica| replica.loads.says_more_than(replica.instances));
        let row = |replica: &Self| {
            let style = match replica.state {
                ReplicaState::Active => GOOD,
                ReplicaState::Standby => DIM,
                ReplicaState::Draining => WARN,
                ReplicaState::Expired => BAD,
            };
            // A healthy replica renews after a third of its lease.
            let late =
                now.duration_since(replica.renewed_at) > replica.expires_at.duration_since(now);
            let filled = (replica.instances * BAR).div_ceil(most.max(1)) as usize;
            let bar = "█".repeat(filled) + &"░".repeat(BAR as usize - filled);
            let percent = (replica.instances * 100 + total / 2) / total.max(1);
            [
                (&replica.name).into(),
                (&replica.scope).into(),
                Piece::new(word(&replica.state), style),
                between(replica.started_at, now.min(replica.expires_at)).into(),
                Piece::new(ago(replica.renewed_at, now), if late { BAD } else { PLAIN }),
                replica.instances.to_string().into(),
                format!("{bar} {percent:>3}%").into(),
                shown_if(any_sized, replica.loads.relative_size),
                shown_if(any_weighted, &replica.loads),
                Piece::new(replica.sick_in.join(","), BAD),
                (&replica.version).into(),
                pairs(&replica.labels).into(),
                replica.kinds.join(",").into(),
            ]
        };
        let headings = [
            "REPLICA", "SCOPE", "STATE", "UP", "RENEWED", "ROWS", "SHARE", "SIZE", "LOAD",
            "SICK IN", "VERSION", "LABELS", "KINDS",
        ];
        table(headings, replicas.iter().map(row))
    }
}

#[derive(Deserialize)]
pub struct Instance {
    kind: String,
    key: String,
    slot: Option<u32>,
    token: i64,
    replica: String,
    claimed_at: Timestamp,
    failures: u64,
    last_error: Option<String>,
}

impl Record for Instance {
    const VIEW: &str = "instance";
    const COLUMNS: &str = "kind, key, slot, token, replica, replica_id, claimed_at, failures, \
        last_error, last_error_at";
    const JSON_ONLY: &str = ", labels, removed";

    fn table(instances: &[Self], now: Timestamp) -> Vec<Line> {
        let row = |instance: &Self| {
            let error = instance.last_error.as_deref().filter(|_| instance.failures > 0);
            [
                (&instance.kind).into(),
                key(&instance.key),
                slot(instance.slot),
                (&instance.replica).into(),
                instance.token.to_string().into(),
                age(Some(instance.claimed_at), now),
                instance.failures.to_string().into(),
                error.unwrap_or_default().into(),
            ]
        };
        let headings = ["KIND", "KEY", "SLOT", "REPLICA", "TOKEN", "FOR", "FAILURES", "ERROR"];
        table(headings, instances.iter().map(row))
    }
}

#[derive(Deserialize)]
pub struct Event {
    at: Timestamp,
    event: String,
    kind: String,
    key: String,
    slot: Option<u32>,
    token: i64,
    replica: Option<String>,
    reason: Option<String>,
}

impl Record for Event {
    const VIEW: &str = "history";
    const COLUMNS: &str = "at, event, kind, key, slot, token, replica, reason";

    fn table(events: &[Self], _: Timestamp) -> Vec<Line> {
        let row = |event: &Self| {
            [
                format!("{:.3}", event.at).into(),
                Piece::new(&event.event, if event.event == "expired" { BAD } else { PLAIN }),
                (&event.kind).into(),
                key(&event.key),
                slot(event.slot),
                event.replica.as_deref().unwrap_or_default().into(),
                event.token.to_string().into(),
                event.reason.as_deref().unwrap_or_default().into(),
            ]
        };
        let headings = ["AT", "EVENT", "KIND", "KEY", "SLOT", "REPLICA", "TOKEN", "REASON"];
        table(headings, events.iter().map(row))
    }
}

#[derive(Deserialize)]
pub struct Checkpoint {
    kind: String,
    key: String,
    slot: u32,
    saved_at: Timestamp,
    pub value: Box<RawValue>,
}

impl Record for Checkpoint {
    const VIEW: &str = "checkpoint";
    const COLUMNS: &str = "kind, key, slot, saved_at, value";

    fn table(checkpoints: &[Self], now: Timestamp) -> Vec<Line> {
        let row = |checkpoint: &Self| {
            [
                (&checkpoint.kind).into(),
                key(&checkpoint.key),
                slot(Some(checkpoint.slot)),
                ago(checkpoint.saved_at, now).into(),
                checkpoint.value.get().into(),
            ]
        };
        table(["KIND", "KEY", "SLOT", "SAVED", "VALUE"], checkpoints.iter().map(row))
    }
}

/// Quotes a key that could not otherwise be told from the gap around it.
pub fn key(key: &str) -> Piece {
    match key.is_empty() || key.trim() != key {
        true => format!("\"{key}\"").into(),
        false => key.into(),
    }
}

/// A table leaves out a column whose cells are all empty.
fn shown_if(is_shown: bool, value: impl ToString) -> Piece {
    if is_shown { value.to_string().into() } else { "".into() }
}

fn slot(slot: Option<u32>) -> Piece {
    slot.map_or("-".into(), |slot| slot.to_string().into())
}

fn age(since: Option<Timestamp>, now: Timestamp) -> Piece {
    since.map_or("-".into(), |since| between(since, now).into())
}

pub fn ago(at: Timestamp, now: Timestamp) -> String {
    between(at, now) + " ago"
}
