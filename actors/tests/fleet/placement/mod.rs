//! Where rows run: labels, weights, ceilings, sick replicas and `Move`.
//!
//! `--nocapture` prints the figures that the tests measure.

mod ceilings;
mod chance;
mod labels;
mod moves;
mod neighbours;
mod sickness;
mod weights;

use std::ops::Range;
use std::time::Duration;

use pgfleet_actors::Kind;
use pgfleet_actors::messages::Declare;
use tokio::time::Instant;

use crate::support::*;

/// Declares rows whose keys are these numbers. They tick once an hour unless `shape` says otherwise.
fn declare(w: &World, keys: Range<u32>, shape: impl Fn(Declare, u32) -> Declare) {
    w.apply(Declare::many(keys.map(|n| shape(row(&n.to_string()).poll_rate(HOUR), n))));
}

/// How many rows each of these replicas holds.
fn counts<const N: usize>(w: &World, names: [&str; N]) -> [usize; N] {
    let spread = w.spread(KIND);
    names.map(|name| spread.get(name).copied().unwrap_or(0))
}

/// The names of the replicas that are sick.
fn sick(w: &World) -> Vec<String> {
    let sick = w.db.members().into_iter().filter(|member| member.health.sick_in.contains(KIND));
    sick.filter_map(|member| w.db.name_of(member.lease)).collect()
}

fn sorted<const N: usize>(mut counts: [usize; N]) -> [usize; N] {
    counts.sort_unstable();
    counts
}

fn with_ceiling(weight: u64) -> Options {
    Options::kinds([Kind::new(KIND).max_weight(weight)])
}

/// Starts replicas, and returns once they all know of each other and have renewed.
async fn steady<const N: usize>(w: &World, names: [&str; N], options: Options) -> [Replica; N] {
    let fleet = names.map(|name| w.launch(name, options.clone()));
    sleep(secs(40)).await;
    fleet
}

/// Waits out `limit`, asserts that the fleet is settled, and returns how long the moves took.
async fn settles_within(w: &World, limit: Duration) -> Duration {
    let began = Instant::now();
    sleep(limit).await;
    w.check_settled(Slack::None, |_| true).unwrap();
    w.moves(began).last().map_or(Duration::ZERO, |last| *last - began)
}

async fn assert_still_for(w: &World, time: Duration) {
    let began = Instant::now();
    sleep(time).await;
    assert_eq!(w.history(began).first(), None);
}
