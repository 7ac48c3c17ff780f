//! The findings about rows, their mail and the limits that they wait for.

use jiff::Timestamp;
use serde::Deserialize;

use super::{ExampleRow, Finding};
use crate::inspect::phrases::{ago, at_least, between, counted, listed};
use crate::inspect::{Level, Overview, ReplicaState, Row, Trouble, json};

/// The most examples of rows that all have the same to say.
const MOST_ALIKE: usize = 3;

/// The problem rows that have one cause, or fail with one error.
#[derive(Deserialize)]
pub(super) struct Symptom {
    pub(super) cause: Trouble,
    error: Option<String>,
    pub(super) rows: u64,
    #[serde(with = "json")]
    since: Option<Timestamp>,
    /// Whether its time and its error are those of a few of its rows.
    is_sampled: bool,
    kinds: Vec<String>,
    /// They are among the overview's `problems`.
    examples: Vec<(String, String)>,
}

impl Symptom {
    pub(super) fn finding(&self, overview: &Overview) -> Finding {
        let (now, is_one) = (overview.at, self.rows == 1);
        let (state, next_step) = self.words();
        let next_step = self.drains(overview).unwrap_or_default() + next_step;
        let rows = format!("{} of {}", counted(self.rows, "row"), listed(&self.kinds));
        // Whoever inserts a row can give it any time.
        let since = self.since.filter(|since| (Timestamp::UNIX_EPOCH..=now).contains(since));
        let summary = match (is_one, since.map(|since| between(since, now))) {
            (true, Some(time)) => format!("{rows} has been {state} for {time}"),
            (true, None) => format!("{rows} is {state}"),
            (false, Some(time)) if self.is_sampled => {
                format!("{rows} are {state}, some for {time}")
            }
            (false, Some(time)) => format!("{rows} are {state}, the first for {time}"),
            (false, None) => format!("{rows} are {state}"),
        };
        let row = |(kind, key): &(String, String)| {
            overview.problems.iter().find(|row| (&row.kind, &row.key) == (kind, key))
        };
        let are_alike =
            self.error.is_some() || !matches!(self.cause, Trouble::Stuck | Trouble::Failing);
        let examples = self.examples.iter().filter_map(row).map(|row| self.example(row, now));
        let mut examples =
            Vec::from_iter(examples.take(if are_alike { MOST_ALIKE } else { usize::MAX }));
        examples.sort_by_key(|example| example.since);
        Finding {
            since: self.since,
            error: self.error.clone(),
            rows: self.rows,
            kinds: self.kinds.clone(),
            examples,
            ..Finding::new(Level::Problem, self.cause, summary, next_step)
        }
    }

    /// A sentence about the draining replicas that might otherwise have taken the rows.
    fn drains(&self, overview: &Overview) -> Option<String> {
        let draining = overview.replicas.iter().filter(|replica| {
            replica.state == ReplicaState::Draining
                && replica.kinds.iter().any(|kind| self.kinds.contains(kind))
        });
        let names = Vec::from_iter(draining.map(|replica| &replica.name));
        let lacks_replica =
            matches!(self.cause, Trouble::NoReplica | Trouble::MissingLabels | Trouble::NoRoom);
        (lacks_replica && !names.is_empty()).then(|| {
            format!("A drained replica claims nothing until it is restarted: {}. ", listed(&names))
        })
    }

    /// What the rows are doing, and the next step.
    fn words(&self) -> (&'static str, &'static str) {
        match self.cause {
            Trouble::Stuck => (
                "stuck",
                "Find out what the pass waits for. To start a row afresh, suspend it and resume it. \
                 With a `Kind::timeout` that happens by itself.",
            ),
            Trouble::Failing if self.error.is_some() => (
                if self.is_sampled {
                    "failing (a sample all have this error)"
                } else {
                    "failing with the same error"
                },
                "Look for what they have in common, such as a service that they all call. They retry by themselves.",
            ),
            Trouble::Failing => {
                ("failing", "Mend what the error names. A failing row retries by itself.")
            }
            Trouble::NoReplica => (
                "waiting for a replica that runs the kind",
                "Start a replica that has a worker for it. If such rows are no longer wanted, retire them with `pgfleet retire`.",
            ),
            Trouble::MissingLabels => (
                "waiting for a replica with the required labels",
                "Start a replica that has those labels, or change what the rows require.",
            ),
            Trouble::Standby => (
                "waiting for a replica that does not stand by",
                "Raise the target of the scope's manager row, which says how many replicas are active.",
            ),
            Trouble::NoRoom => (
                "waiting for a replica with room",
                "Add a replica, raise the kind's `max_weight`, or lower the rows' weights.",
            ),
            _ => (
                "waiting to be claimed",
                "That takes a few seconds after a start or a handoff. If it lasts, look in the replicas' logs.",
            ),
        }
    }

    fn example(&self, row: &Row, now: Timestamp) -> ExampleRow {
        ExampleRow {
            holders: row.holders.clone(),
            since: row.stuck_since.or(row.since),
            detail: if self.error.is_some() { row.streak(now) } else { row.explain(now) },
            ..ExampleRow::named(&row.kind, &row.key)
        }
    }
}

#[derive(Deserialize)]
pub(super) struct SetAside {
    #[serde(flatten)]
    total: Pile,
    rows: u64,
    named: Vec<NamedPile>,
}

#[derive(Deserialize)]
struct NamedPile {
    kind: String,
    key: String,
    #[serde(flatten)]
    pile: Pile,
}

#[derive(Deserialize)]
struct Pile {
    mail: u64,
    is_capped: bool,
    #[serde(with = "json")]
    since: Timestamp,
}

impl Pile {
    fn size(&self) -> String {
        format!("{}{}", at_least(self.is_capped), counted(self.mail, "message"))
    }
}

impl SetAside {
    pub(super) fn finding(&self, now: Timestamp) -> Finding {
        let (size, first) = (self.total.size(), ago(self.total.since, now));
        let summary = match self.total.mail {
            1 => format!("{size} was set aside {first}"),
            _ => format!("{size} were set aside, the first {first}"),
        };
        let next_step = "Read why, as with `pgfleet mail list --state set_aside`. Then mend the cause and resend it, or drop it.";
        let example = |NamedPile { kind, key, pile }: &NamedPile| ExampleRow {
            since: Some(pile.since),
            detail: pile.size(),
            ..ExampleRow::named(kind, key)
        };
        Finding {
            since: Some(self.total.since),
            rows: self.rows,
            examples: self.named.iter().map(example).collect(),
            ..Finding::new(Level::Problem, Trouble::SetAside, summary, next_step)
        }
    }
}

/// A limit whose pause holds for all its keys, or for the permits that have none.
#[derive(Deserialize)]
pub(super) struct PausedLimit {
    name: String,
    #[serde(with = "json")]
    until: Timestamp,
}

impl PausedLimit {
    pub(super) fn finding(&self, now: Timestamp) -> Finding {
        let summary =
            format!("the limit {} is paused for {} more", self.name, between(now, self.until));
        let next_step = "The passes that need it wait, and then go on by themselves. If it is paused often, lower its rate.";
        Finding::new(Level::Warning, Trouble::LimitPaused, summary, next_step)
    }
}
