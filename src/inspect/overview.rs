//! The whole fleet in one answer: whether anything is wrong, and what has changed hands lately.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::filter::Filter;
use super::listing::rows_named;
use super::{EventKind, Inspector, Replica, Row, State, json};
use crate::Error;

/// Which rows an [`Overview`] covers, and what counts as a problem.
#[derive(Clone, Debug)]
#[must_use]
pub struct Check {
    kind: Option<String>,
    scope: Option<String>,
    grace: Duration,
    allow_retry_after: bool,
    sample: u32,
}

impl Default for Check {
    fn default() -> Self {
        Self::new()
    }
}

impl Check {
    /// All rows. Any that is stuck, failing, short or unserved is a problem.
    pub fn new() -> Self {
        Self { kind: None, scope: None, grace: Duration::ZERO, allow_retry_after: false, sample: 8 }
    }

    /// Only rows of this kind.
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

    /// How many of the problem rows to read in full: 8 by default, and at most 500.
    pub fn sample(mut self, rows: u32) -> Self {
        self.sample = rows.min(500);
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
    /// How many rows there are.
    pub rows: u64,
    /// How many of them have a problem.
    pub problem_rows: u64,
    /// How many of those are stuck.
    pub stuck_rows: u64,
    /// How many of those wait because no replica has room.
    pub rows_without_room: u64,
    /// How many failing rows were [overlooked](Check::allow_retry_after) for their retry time.
    pub rows_waiting_to_retry: u64,
    /// A sample of the problem rows. It takes turns among kinds and sorts of problem.
    pub problems: Vec<Row>,
    /// Every replica, by name.
    pub replicas: Vec<Replica>,
    /// The rows of each kind, by state.
    pub kinds: Vec<KindCounts>,
    /// The suspended manager rows, up to 100. Every replica of such a scope stands by.
    pub suspended_managers: Vec<SuspendedManager>,
    /// How much mail has been set aside, up to 10,000.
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
            State::Unknown => 0,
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

/// Claims of one replica that began, or ended for one reason, within the same ten seconds.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Handoff {
    /// When the last of them did.
    #[serde(with = "json")]
    pub at: Timestamp,
    /// What happened to them.
    pub event: EventKind,
    /// The replica's name.
    pub replica: Option<String>,
    /// Why they ended.
    pub reason: Option<String>,
    /// How many there were.
    pub rows: u64,
    /// Whether there may have been more, which were too far back to be counted.
    pub rows_is_capped: bool,
    /// The kind of one of the rows.
    pub kind: String,
    /// That row's key.
    pub key: String,
}

impl Inspector {
    /// Counts the rows by state, and reads the replicas and a sample of the problems. It is one
    /// statement, so its parts agree.
    pub async fn overview(&self, check: &Check) -> Result<Overview, Error> {
        let (db, mut filter) = (&self.db, Filter::default());
        let [kind, scope] =
            [&check.kind, &check.scope].map(|value| filter.parameter(value.as_ref()));
        let Check { grace, allow_retry_after, sample, .. } = check;
        let arguments = format!(
            "{kind}, {scope}, interval '{} seconds', {allow_retry_after}, {sample}",
            grace.as_secs_f64()
        );
        let sql = format!(
            "SELECT now() AS at, counts.*,
                    ARRAY(SELECT row_to_json(p) FROM ({problems}) p
                          ORDER BY stuck_since IS NULL, state, kind, coalesce(stuck_since, since), key) AS problems,
                    ARRAY(SELECT row_to_json(r) FROM ({replicas}) r ORDER BY name, id) AS replicas
             FROM (SELECT {survey} AS found OFFSET 0) survey,
             jsonb_to_record(survey.found) AS counts (
                 rows bigint, problem_rows bigint, stuck_rows bigint, rows_without_room bigint,
                 rows_waiting_to_retry bigint, kinds jsonb, suspended_managers jsonb, set_aside_mail bigint)",
            survey = db.survey("_count_rows", &arguments),
            problems = rows_named("survey.found -> 'problems'", &db.select_from::<Row>("")),
            replicas = db.select_from::<Replica>(""),
        );
        db.select(&sql, &filter).await?.parse_one()
    }

    /// The latest changes of hands, latest first: up to `most` groups among the history's last
    /// 20,000 events.
    pub async fn handoffs(&self, most: u32) -> Result<Vec<Handoff>, Error> {
        const EVENTS: u32 = 20_000;
        let sql = format!(
            "WITH latest AS MATERIALIZED (
                 SELECT *, date_bin('10 seconds', at, 'epoch') AS bin FROM {}.history ORDER BY at DESC LIMIT {EVENTS}
             )
             SELECT max(at) AS at, event, replica, reason, count(*) AS rows,
                    bin = (SELECT min(bin) FROM latest) AND (SELECT count(*) FROM latest) = {EVENTS} AS rows_is_capped,
                    (array_agg(kind))[1] AS kind, (array_agg(key))[1] AS key
             FROM latest GROUP BY bin, event, replica, reason ORDER BY 1 DESC LIMIT {most}",
            self.db.schema
        );
        self.db.select(&sql, &Filter::default()).await?.parse()
    }
}
