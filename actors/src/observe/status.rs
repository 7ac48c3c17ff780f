//! What a replica says about itself.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;

use crate::observe::forms;

/// A snapshot of one replica. The views in the schema cover the whole fleet.
///
/// It serializes with the names of its fields. States are words in snake case, and durations are
/// numbers of seconds. Later versions may add fields and words, but will not change the existing ones.
///
/// ```json
/// {"name": "web-1", "state": "active", "health": "healthy", "rows_listed": 2,
///  "instances": [{"kind": "sync", "key": "acme", "slot": 0, "token": 7, "ticks": 40, "failures": 2,
///                 "busy": true, "stopping": false}],
///  "backing_off": [{"kind": "sync", "key": "apex", "streak": 3, "retry_in": 1.5}],
///  "reconciles": 41, "claims_won": 1, "claims_declined": 3}
/// ```
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// The replica's name.
    pub name: String,
    /// What it is doing.
    pub state: ReplicaState,
    /// Whether it reaches the database.
    pub health: Health,
    /// How many rows of its kinds are in its chain.
    pub rows_listed: usize,
    /// The rows that it holds.
    pub instances: Vec<InstanceStatus>,
    /// The rows that were declined, and wait for their next attempt.
    pub backing_off: Vec<BackoffStatus>,
    /// Reconciles completed since the start.
    pub reconciles: u64,
    /// Claims won since the start.
    pub claims_won: u64,
    /// Claims declined since the start, one for each row in each attempt.
    pub claims_declined: u64,
}

/// What a replica is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ReplicaState {
    /// It has no kinds registered, so it only sends control messages.
    ControlOnly,
    /// It is taking a lease, at its start or after losing one.
    Joining,
    /// The manager row's target is filled by other replicas.
    Standby,
    /// It claims and runs rows.
    Active,
    /// It is handing its rows over, or has done so, and claims no more.
    Draining,
}

/// One row that a replica holds.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct InstanceStatus {
    /// The row's kind.
    pub kind: String,
    /// The row's key.
    pub key: String,
    /// The slot, unless the row has no limit.
    pub slot: Option<u32>,
    /// The claim's token.
    pub token: i64,
    /// Passes begun under this claim.
    pub ticks: u64,
    /// Failures in a row.
    pub failures: u32,
    /// Whether a pass is running.
    pub busy: bool,
    /// Whether it was told to stop.
    pub stopping: bool,
}

/// One row that a replica could run, but found held.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BackoffStatus {
    /// The row's kind.
    pub kind: String,
    /// The row's key.
    pub key: String,
    /// Declines in a row.
    pub streak: u32,
    /// The time until the next attempt.
    #[serde(serialize_with = "forms::seconds")]
    pub retry_in: Duration,
}

/// The answer for a liveness or readiness probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Health {
    /// It runs, and its last statements went through.
    Healthy,
    /// It cannot reach the database and keeps trying, or the server has refused it a connection in the
    /// last 10 s because the server or the role has too many. A restart would not help.
    Reconnecting,
    /// The library's thread has been blocked for a minute or more, most likely by a log that takes
    /// no more lines. Its rows go to other replicas. A restart helps.
    Stalled,
    /// It was shut down.
    Stopped,
    /// One of its actors, or the runtime that passes run on, ended unexpectedly. It runs nothing any
    /// more. Restart the process.
    Dead,
}

/// Reads a replica's [`Health`] from any thread, without asking an actor.
#[derive(Clone, Debug)]
pub struct HealthProbe(Arc<Mutex<Health>>);

impl HealthProbe {
    pub(crate) fn healthy() -> Self {
        Self(Arc::new(Mutex::new(Health::Healthy)))
    }

    /// The health now.
    pub fn get(&self) -> Health {
        *self.0.lock()
    }

    /// `Stopped` and `Dead` are final.
    pub(crate) fn set(&self, health: Health) {
        let mut current = self.0.lock();
        if !matches!(*current, Health::Stopped | Health::Dead) {
            *current = health;
        }
    }
}
