//! Random changes to a table under a plain cursor, a filtered one and shards. Each row is delivered
//! once or its cursor stops with a cause, and pruning deletes no row that a cursor still owes.
//!
//! The suite runs six seeds with every step, and six with only the steps that stop no cursor.
//! `PGFLEET_SEED=0..500` runs a range of seeds. `PGFLEET_SEED=7` runs one, and if it fails, leaves
//! out the steps that the failure does not need. A seed fixes the steps, but not the cursors' timing.

mod checks;
mod steps;
mod world;

use std::ops::Range;
use std::panic::AssertUnwindSafe;

use futures_util::{FutureExt, StreamExt, stream};

use self::checks::Tally;
use self::steps::Plan;
use self::world::World;
use super::*;

/// The seeds that `PGFLEET_SEED` names, as `7` or `0..500`.
fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var("PGFLEET_SEED").ok()?;
    let ends: Vec<u64> = text.split("..").map(|n| n.parse().expect("a seed or a range")).collect();
    Some(ends[0]..ends.get(1).copied().unwrap_or(ends[0] + 1))
}

/// On a failure, returns what went wrong and how many steps had begun.
async fn run(plan: &Plan, clusters: &[TestDb; 2]) -> Result<Tally, (String, usize)> {
    let (mut world, mut begun) = (World::new(plan, clusters).await, 0);
    let steps = async {
        for &step in &plan.steps {
            begun += 1;
            Box::pin(world.take(step)).await;
        }
        Box::pin(world.finish()).await;
    };
    let outcome = AssertUnwindSafe(steps).catch_unwind().await;
    let tally = world.end().await;
    let message =
        |panic: Box<dyn std::any::Any + Send>| panic.downcast().map_or(String::new(), |text| *text);
    outcome.map(|()| tally).map_err(|panic| (message(panic), begun))
}

/// Runs a plan, and describes its failure with the steps that led to it.
async fn check(mut plan: Plan, clusters: &[TestDb; 2], shrinks: bool) -> Result<Tally, String> {
    let (mut failure, begun) = match run(&plan, clusters).await {
        Ok(tally) => return Ok(tally),
        Err(failure) => failure,
    };
    plan.steps.truncate(begun);
    for left_out in (0..begun).rev().filter(|_| shrinks) {
        let mut shorter = plan.clone();
        shorter.steps.remove(left_out);
        if let Err((its_failure, _)) = run(&shorter, clusters).await {
            (plan, failure) = (shorter, its_failure);
        }
    }
    Err(format!("PGFLEET_SEED={}: {failure}\n    {plan:?}", plan.seed))
}

async fn check_seeds(is_ordinary: bool, usual: Range<u64>) {
    // A restore takes a seed to a cluster whose transaction ids are ahead, or behind.
    let clusters = &<[_; 2]>::from(tokio::join!(TestDb::private(), TestDb::private()));
    use_transaction_ids(&clusters[0].client().await, 3000).await;
    let seeds = chosen_seeds().unwrap_or(usual);
    let shrinks = seeds.end == seeds.start + 1;
    let runs = seeds.map(|seed| Box::pin(check(Plan::new(seed, is_ordinary), clusters, shrinks)));
    let (mut total, mut failures) = (Tally::default(), Vec::new());
    for outcome in stream::iter(runs).buffer_unordered(3).collect::<Vec<_>>().await {
        match outcome {
            Ok(tally) => total += tally,
            Err(failure) => failures.push(failure),
        }
    }
    println!("{total:?}");
    assert!(failures.is_empty(), "{} seeds failed:\n{}", failures.len(), failures.join("\n"));
    assert!(shrinks || total.delivered > 0 && total.pruned > 0, "too little was checked");
}

#[tokio::test]
async fn whatever_is_done_to_the_table_each_row_comes_once_or_the_cursor_stops() {
    check_seeds(false, 0..6).await;
}

#[tokio::test]
async fn on_an_ordinary_table_each_row_comes_once_and_no_cursor_stops() {
    check_seeds(true, 0..6).await;
}
