//! A row with its state.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{State, StuckIn, WaitReason, json};

/// A row with its state, from the view `worker_state`.
#[derive(Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Row {
    /// Its kind.
    pub kind: String,
    /// Its key.
    pub key: String,
    /// Its scope, which is empty at the root.
    pub scope: String,
    /// The time between two ticks.
    #[serde(with = "json")]
    pub poll_rate: Duration,
    /// How many replicas run it at once. `None` is one on every replica.
    pub target: Option<u32>,
    /// Whether it is suspended.
    pub suspended: bool,
    /// The reason that was given for that.
    pub suspended_reason: Option<String>,
    /// Its state.
    pub state: State,
    /// When it came to be in that state.
    #[serde(with = "json")]
    pub since: Option<Timestamp>,
    /// The names of the live replicas that hold it.
    pub holders: Vec<String>,
    /// Failures in a row; the highest among its slots.
    pub failures: u64,
    /// The last error. It stays after the row has recovered.
    pub last_error: Option<String>,
    /// When that was stored.
    #[serde(with = "json")]
    pub last_error_at: Option<Timestamp>,
    /// The earliest retry, if the error named one.
    #[serde(with = "json")]
    pub retry_at: Option<Timestamp>,
    /// The last pass that was recorded. Successful ticks of a fast row are not.
    #[serde(with = "json")]
    pub last_run_at: Option<Timestamp>,
    /// The labels that its holder must have.
    pub requires: BTreeMap<String, String>,
    /// Its cost against other rows of its kind.
    pub weight: u32,
    /// Why it has fewer holders than it should.
    pub wait_reason: Option<WaitReason>,
    /// When it runs next, if it is a schedule, is failing, or has a `poll_rate` of a minute or more.
    #[serde(with = "json")]
    pub next_run_at: Option<Timestamp>,
    /// When a pass or a constructor began that is overlong and still runs.
    #[serde(with = "json")]
    pub stuck_since: Option<Timestamp>,
    /// Which of the two that is.
    pub stuck_in: Option<StuckIn>,
    /// Its expression and zone, if it is a schedule.
    pub schedule: Option<Schedule>,
    /// Its config, if the query [asked for it](super::Query::with_config). It may hold secrets.
    #[serde(default, deserialize_with = "json::present", skip_serializing_if = "Option::is_none")]
    pub config: Option<Box<RawValue>>,
    /// When it was declared, or its config last changed.
    #[serde(with = "json")]
    pub configured_at: Timestamp,
}

/// When a schedule fires.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Schedule {
    /// The cron expression.
    pub cron: String,
    /// The name of the zone that it is read in.
    pub time_zone: String,
}

/// The expression, and its zone unless that is UTC.
impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.time_zone {
            "UTC" => f.write_str(&self.cron),
            zone => write!(f, "{} ({zone})", self.cron),
        }
    }
}

/// It leaves out the config, which may hold secrets.
impl fmt::Debug for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Row");
        fields.field("kind", &self.kind).field("key", &self.key).field("state", &self.state);
        fields.field("holders", &self.holders).field("stuck_since", &self.stuck_since);
        fields.field("last_error", &self.last_error).finish_non_exhaustive()
    }
}
