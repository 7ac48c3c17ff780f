//! The one verdict of `pgfleet status`, `pgfleet check` and the dashboard.
//!
//! The survey groups the problem rows into symptoms. The causes among the replicas come first, and each takes the
//! symptoms that it explains. Those that are left are findings of their own.

mod replicas;
mod rows;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::phrases::{counted, number};
use super::{Check, Level, Overview, Trouble, json};

/// Whether anything is wrong, why, and what to do. Its texts are for people, and may quote errors.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verdict {
    /// The level of its worst finding.
    pub level: Level,
    /// One line, such as "all 3 replicas stopped 40s ago".
    pub headline: String,
    /// How the rows are doing, such as "2 of 9 rows not running well".
    pub tally: String,
    /// One for each cause. Problems come before warnings, and causes before what may follow from them.
    pub findings: Vec<Finding>,
}

impl Verdict {
    /// For an overview that has come without one.
    pub(super) fn missing() -> Self {
        let headline = "there is no verdict".into();
        Self { level: Level::Problem, headline, tally: String::new(), findings: Vec::new() }
    }
}

/// One cause, with the rows that it explains.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Finding {
    /// A warning or a problem.
    pub level: Level,
    /// Its sort.
    pub trouble: Trouble,
    /// What is wrong, and for how long it has been.
    pub summary: String,
    /// When it began, if that is known.
    #[serde(with = "json")]
    pub since: Option<Timestamp>,
    /// What to do, in whole sentences. Commands are between backticks.
    pub next_step: String,
    /// The error that all its rows fail with, if they share one.
    pub error: Option<String>,
    /// How many rows it is about.
    pub rows: u64,
    /// Their kinds, if it is a finding about rows.
    pub kinds: Vec<String>,
    /// A few of them, where that helps.
    pub examples: Vec<ExampleRow>,
}

/// One row of a [`Finding`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ExampleRow {
    /// Its kind.
    pub kind: String,
    /// Its key.
    pub key: String,
    /// The names of the replicas that hold it.
    pub holders: Vec<String>,
    /// When its trouble began.
    #[serde(with = "json")]
    pub since: Option<Timestamp>,
    /// What there is to add about this row. It may be empty.
    pub detail: String,
}

impl Finding {
    fn new(level: Level, trouble: Trouble, summary: String, next_step: impl Into<String>) -> Self {
        Self {
            level,
            trouble,
            summary,
            since: None,
            next_step: next_step.into(),
            error: None,
            rows: 0,
            kinds: Vec::new(),
            examples: Vec::new(),
        }
    }
}

impl ExampleRow {
    fn named(kind: &str, key: &str) -> Self {
        let (kind, key) = (kind.into(), key.into());
        Self { kind, key, holders: Vec::new(), since: None, detail: String::new() }
    }
}

/// What the survey has found, beyond what an [`Overview`] shows.
#[derive(Deserialize)]
pub(super) struct Evidence {
    symptoms: Vec<rows::Symptom>,
    set_aside: Option<rows::SetAside>,
    paused_limits: Vec<rows::PausedLimit>,
    crash_loop: Option<replicas::CrashLoop>,
    /// Whether a silent replica holds a row that no other could take over.
    silence_strands_rows: bool,
    /// When a claim last ended.
    #[serde(with = "json")]
    last_held_at: Option<Timestamp>,
}

impl Evidence {
    pub(super) fn judge(mut self, overview: &Overview, check: &Check) -> Verdict {
        let mut findings = replicas::findings(&mut self, overview, check);
        // A mistyped kind must not look healthy for ever.
        if overview.kinds.is_empty() && (check.kind.is_some() || check.scope.is_some()) {
            let next_step = "Check the kind and the scope that were asked for. `pgfleet status` lists the kinds.";
            findings.insert(
                0,
                Finding::new(
                    Level::Problem,
                    Trouble::NoRowMatches,
                    "no row matches".into(),
                    next_step,
                ),
            );
        }
        let has_root_cause = findings.iter().any(|finding| finding.level == Level::Problem);
        self.symptoms
            .sort_by_key(|symptom| Trouble::ALL.iter().position(|one| *one == symptom.cause));
        findings.extend(self.symptoms.iter().map(|symptom| symptom.finding(overview)));
        findings.extend(self.set_aside.map(|set_aside| set_aside.finding(overview.at)));
        findings.extend(self.paused_limits.iter().map(|limit| limit.finding(overview.at)));
        findings.sort_by_key(|finding| finding.level != Level::Problem);

        let has_silence = findings.iter().any(|finding| finding.trouble == Trouble::ReplicasSilent);
        let all = counted(overview.rows, "row");
        let mut tally = match overview.problem_rows {
            // The rows of a silent replica still count as running.
            _ if has_silence => format!("{all} in all"),
            0 => format!(
                "{} of {all} running",
                number(overview.kinds.iter().map(|kind| kind.running).sum())
            ),
            problems => format!("{} of {all} not running well", number(problems)),
        };
        if overview.rows_waiting_to_retry > 0 {
            tally += &format!(", {} waiting to retry", number(overview.rows_waiting_to_retry));
        }
        let problems = findings.iter().filter(|finding| finding.level == Level::Problem).count();
        let headline = match findings.first() {
            None => "nothing is wrong".into(),
            Some(_) if problems > 1 && !has_root_cause => format!("{problems} things are wrong"),
            Some(first) => first.summary.clone(),
        };
        Verdict {
            level: findings.first().map_or(Level::Ok, |first| first.level),
            headline,
            tally,
            findings,
        }
    }
}
