//! The cases in which something happens to a fleet of a thousand rows, such as a crash or a join.
//!
//! A case's scenarios run side by side, each on a server of its own, and take turns at the moments
//! that they time. Most figures come from the `history` view and the time of an event.

pub mod handoff;
#[allow(dead_code)]
#[path = "../../../tests/it/support/pgbouncer.rs"]
mod pgbouncer;
pub mod placement;
pub mod replica;
mod stage;
pub mod takeover;
#[allow(dead_code)]
#[path = "../../../tests/it/support/wait.rs"]
mod wait;

use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::{LocalBoxFuture, join_all};
use tokio::sync::Mutex;

use crate::report::{Figure, Report, Unit};

/// Longer than it takes a rebalance to begin, so that none goes uncounted.
const AFTERMATH: Duration = Duration::from_secs(25);

/// The default TTL of a lease, in seconds.
const TTL: f64 = 30.0;

/// Held by the scenario that is being timed.
type Turn = Mutex<()>;

type Figures = Result<Vec<Figure>>;

/// A scenario, under the name of its event.
type Scenario<'a> = (&'static str, LocalBoxFuture<'a, Figures>);

fn figure(what: &str, measured: f64, must: f64) -> Figure {
    Figure::new(what, Unit::Plain, [measured]).at_most(must)
}

async fn side_by_side(scenarios: Vec<Scenario<'_>>, report: &mut Report) -> Result<()> {
    let (events, scenarios): (Vec<_>, Vec<_>) = scenarios.into_iter().unzip();
    for (event, figures) in events.into_iter().zip(join_all(scenarios).await) {
        for mut figure in figures.context(event)? {
            figure.name = format!("{event}: {}", figure.name);
            report.add(figure)?;
        }
    }
    Ok(())
}
