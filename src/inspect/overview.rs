//! The whole fleet in one answer: whether anything is wrong, and what has changed hands lately.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::filter::Filter;
use super::listing::rows_named;
use super::verdict::Evidence;
use super::{Inspector, Replica, Row, State, Verdict, json};
use crate::Error;

/// How many of the problem rows an overview reads in full.
const SAMPLE: u32 = 8;

/// Which rows an [`Overview`] covers, and what counts as a problem.
#[derive(Clone, Debug)]
#[must_use]
pub struct Check {
    pub(super) kind: Option<String>,
    pub(super) scope: Option<String>,
    pub(super) grace: Duration,
    allow_retry_after: bool,
}

impl Default for Check {
    fn default() -> Self {
        Self::new()
    }
}

impl Check {
    /// All rows. Any that is stuck, failing, short or unserved is a problem, and so is set-aside mail.
    pub fn new() -> Self {
        Self { kind: None, scope: None, grace: Duration::ZERO, allow_retry_after: false }
    }

    /// Only rows of this kind. It is a problem if there are none.
    pub fn kind(mut self, kind: impl Into<String>) -> Self {
        self.kind = Some(kind.into());
        self
    }

    /// Only rows in this scope or below it.
    pub fn scope(mut self, scope: impl Into<String>) -> Self {
        self.scope = Some(scope.into()).filter(|scope| !scope.is_empty());
        self
    }

    /// Overlooks a problem until it has lasted this long, which is at most 366 days.
    pub fn grace(mut self, grace: Duration) -> Self {
        self.grace = grace.min(Duration::from_secs(366 * 24 * 3600));
        self
    }

    /// Overlooks a failing row while it waits for the retry time that its error
    /// [named](crate::RetryAfter), and for up to five minutes more until its next try.
    pub fn allow_retry_after(mut self) -> Self {
        self.allow_retry_after = true;
        self
    }
}

/// The fleet at one moment.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Overview {
    /// The database's time.
    #[serde(with = "json")]
    pub at: Timestamp,
    /// Whether anything is wrong, why, and what to do.
    #[serde(default = "Verdict::missing")]
    pub verdict: Verdict,
    /// How many rows there are.
    pub rows: u64,
    /// How many of them have a problem.
    pub problem_rows: u64,
    /// How many of those are stuck.
    pub stuck_rows: u64,
    /// How many of those wait because no replica has room.
    pub rows_without_room: u64,
    /// How many failing rows were [overlooked](Check::allow_retry_after) for their retry time.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub rows_waiting_to_retry: u64,
    /// Up to eight of the problem rows. It takes turns among causes and kinds.
    pub problems: Vec<Row>,
    /// Every replica, by name.
    pub replicas: Vec<Replica>,
    /// The rows of each kind, by state.
    pub kinds: Vec<KindCounts>,
    /// The suspended manager rows, up to 100. Every replica of such a scope stands by.
    pub suspended_managers: Vec<SuspendedManager>,
    /// How much mail, and how many rows of cursors, have been set aside, up to 10,000.
    pub set_aside_mail: u64,
}

/// How many rows of a kind are in each state.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct KindCounts {
    /// The kind.
    pub kind: String,
    /// All its rows.
    pub rows: u64,
    /// Those that are [`State::Running`].
    pub running: u64,
    /// Those that are [`State::Failing`].
    pub failing: u64,
    /// Those that are [`State::Short`].
    pub short: u64,
    /// Those that are [`State::Unserved`].
    pub unserved: u64,
    /// Those that are [`State::Suspended`].
    pub suspended: u64,
    /// Those that are [`State::Disabled`].
    pub disabled: u64,
    /// Those that are stuck. Each also counts under its state.
    pub stuck: u64,
}

impl KindCounts {
    /// How many are in this state.
    pub fn in_state(&self, state: State) -> u64 {
        match state {
            State::Running => self.running,
            State::Failing => self.failing,
            State::Short => self.short,
            State::Unserved => self.unserved,
            State::Suspended => self.suspended,
            State::Disabled => self.disabled,
        }
    }
}

/// A scope whose manager row is suspended.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SuspendedManager {
    /// The scope, which is the row's key.
    pub scope: String,
    /// The reason that was given.
    pub reason: Option<String>,
    /// When it was suspended.
    #[serde(with = "json")]
    pub since: Timestamp,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

impl Inspector {
    /// Counts the rows by state, and reads the replicas and a sample of the problems. It is one
    /// statement, so its parts agree.
    pub async fn overview(&self, check: &Check) -> Result<Overview, Error> {
        let (db, mut filter) = (&self.db, Filter::default());
        let [kind, scope] =
            [&check.kind, &check.scope].map(|value| filter.parameter(value.as_ref()));
        let Check { grace, allow_retry_after, .. } = check;
        let arguments = format!(
            "{kind}, {scope}, interval '{} seconds', {allow_retry_after}, {SAMPLE}",
            grace.as_secs_f64()
        );
        let sql = format!(
            "SELECT now() AS at, counts.*, least(coalesce((set_aside ->> 'mail')::bigint, 0), 10000) AS set_aside_mail,
                    ARRAY(SELECT row_to_json(p) FROM ({problems}) p
                          ORDER BY stuck_since IS NULL, state, kind, coalesce(stuck_since, since), key) AS problems,
                    ARRAY(SELECT row_to_json(r) FROM ({replicas}) r ORDER BY name, id) AS replicas
             FROM (SELECT {survey} AS found OFFSET 0) survey,
             jsonb_to_record(survey.found) AS counts (
                 rows bigint, problem_rows bigint, stuck_rows bigint, rows_without_room bigint,
                 rows_waiting_to_retry bigint, kinds jsonb, suspended_managers jsonb, symptoms jsonb,
                 set_aside jsonb, crash_loop jsonb, paused_limits jsonb, silence_strands_rows boolean, last_held_at timestamptz)",
            survey = db.survey("_count_rows", &arguments),
            problems = rows_named("survey.found -> 'problems'", &db.select_from::<Row>("")),
            replicas = db.select_from::<Replica>(""),
        );
        let answer = db.select(&sql, &filter).await?;
        let (overview, evidence): (Overview, Evidence) = (answer.parse_one()?, answer.parse_one()?);
        Ok(Overview { verdict: evidence.judge(&overview, check), ..overview })
    }
}
