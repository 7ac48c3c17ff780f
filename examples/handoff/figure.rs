//! What a scenario measures. Most figures come from the `history` view and the time of an event.

use std::time::{Duration, SystemTime};

use pgfleet::BoxError;
use tokio::sync::Mutex;

use crate::stage::Stage;

/// Longer than it takes a rebalance to begin, so that none goes uncounted.
pub const AFTERMATH: Duration = Duration::from_secs(25);

/// The seconds from `$1` to each claim after it.
pub const WAITS: &str = "(SELECT date_part('epoch', at - $1) AS wait FROM history
                      WHERE event = 'claimed' AND at > $1) AS claims";

pub struct Figure {
    pub what: &'static str,
    pub measured: f64,
    pub limit: f64,
    pub decimals: usize,
}

pub type Figures = Result<Vec<Figure>, BoxError>;

/// Held by the scenario that is being timed.
pub type Turn = Mutex<()>;

pub fn fraction(what: &'static str, measured: f64, limit: f64) -> Figure {
    Figure { what, measured, limit, decimals: 3 }
}

pub fn count(what: &'static str, measured: f64, limit: f64) -> Figure {
    Figure { what, measured, limit, decimals: 0 }
}

pub async fn last_claim(stage: &Stage, since: SystemTime) -> Result<f64, BoxError> {
    stage.measure(&format!("SELECT max(wait) FROM {WAITS}"), since).await
}

pub async fn moves(stage: &Stage, since: SystemTime) -> Result<f64, BoxError> {
    stage.measure(&format!("SELECT count(*) FROM {WAITS}"), since).await
}
