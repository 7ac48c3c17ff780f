//! What an instance stores through the pool's batched reports.

use std::sync::Arc;

use async_trait::async_trait;
use tokio::time::Instant;

use super::Summary;
use crate::Error;
use crate::model::Token;
use crate::store::{Mark, Run};

/// The calls that store how the passes went.
#[async_trait(?Send)]
pub trait ReportStore {
    /// Stores reports. One whose claim is gone is ignored, as is a record that a later one has
    /// overtaken, and a run that is stored already.
    ///
    /// It is called while the pool's other calls are under way, and should not make them wait.
    async fn report(&self, reports: &[Report]) -> Result<(), Error>;

    /// Stores a summary, unless its lease is gone. Unlike the other calls, it is never repeated.
    async fn store_summary(&self, summary: &Summary) -> Result<(), Error>;
}

/// What an instance has to store.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    /// Its claim.
    pub token: Token,
    /// Rises with each report under the claim.
    pub sequence: i64,
    /// How the slot is doing, if that changed.
    pub record: Option<Record>,
    /// The row's wakes up to this mark have had their tick. A mark from before a restart of the
    /// server is ignored.
    pub woken: Option<Mark>,
    /// New entries for the row's recent runs, and new versions of earlier ones, oldest first.
    pub runs: Vec<Run>,
}

/// How a slot is doing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// Failures in a row.
    pub failures: u32,
    /// Whether those were all of builds ahead of a tick.
    pub only_builds_failed: bool,
    /// A new last error. `None` keeps the stored one.
    pub error: Option<Arc<str>>,
    /// When the last pass began, or if it failed, when it ended. `None` keeps the stored time.
    pub last_run: Option<Instant>,
    /// The retry time that the error named.
    pub retry_at: Option<Instant>,
    /// When the next tick is due, unless a wake brings it sooner. While only the constructor fails, it is
    /// the next try of that if it comes first. A healthy long-running row has none.
    pub next_tick: Option<Instant>,
}
