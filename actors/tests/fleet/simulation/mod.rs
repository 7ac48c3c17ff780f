//! The deterministic simulation: a seed makes a fleet, puts it through faults, ends them, and
//! expects it to recover. The promises are checked throughout.
//!
//! A seed chooses 2 to 7 replicas and their faults. In half of the seeds most replicas have a `crash_grace`, and
//! sessions close, on both sides or on one. Tells and asks are sent throughout, some of them again with their
//! idempotency keys. Timers are set, replaced and cancelled, and rows retire and come back. The promises are
//! checked after every step, and the rules of mail whenever a pass takes some. Once the faults end, every row
//! must run, no mail may be lost, and every on-demand row must be retired. The suite runs 200 seeds, and prints
//! one that fails.
//!
//! The test of placement adds random labels, weights, sizes, ceilings, broken replicas and moves. The suite runs
//! 60 of its seeds. In 58 of the first 3,000, the settled fleet is watched for an hour.
//!
//! `PGFLEET_SEED=7` replays one seed and prints its trace; `PGFLEET_SEED=0..10000` runs a range.

mod calm;
mod chaos;
mod life;
mod mail;
mod passes;
mod placement;
mod restores;
mod sessions;
mod timers;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use pgfleet_actors::sim::Step;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::time::Instant;

use self::chaos::Fleet;
use self::placement::Variety;
use crate::support::{chosen_seeds, seeded_world};

/// How often each thing happened, by name.
type Totals = BTreeMap<&'static str, u64>;

/// What any fifty seeds must have had, as the checks on it would otherwise pass for nothing.
const EXPECTED: [&str; 8] = [
    "timers taken",
    "timers replaced",
    "timers cancelled",
    "answers to ended timers refused",
    "repeats after the answer",
    "rows declared again",
    "rows brought back by mail",
    "exact declarations",
];

/// The one source of chance outside the actors.
struct Dice(SmallRng);

impl Dice {
    fn new(seed: u64) -> Self {
        Self(SmallRng::seed_from_u64(seed))
    }

    fn fork(&mut self) -> Self {
        Self::new(self.0.random())
    }

    fn below(&mut self, n: usize) -> usize {
        self.0.random_range(0..n)
    }

    fn one_in(&mut self, n: usize) -> bool {
        self.below(n) == 0
    }

    fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())].clone()
    }

    fn up_to(&mut self, most: Duration) -> Duration {
        Duration::from_millis(self.0.random_range(0..=most.as_millis() as u64))
    }
}

/// Runs one seed. If there is a `trace`, it is filled even when the run fails.
fn run(seed: u64, variety: Variety, trace: Option<&RefCell<Vec<String>>>) -> Option<Totals> {
    let run = AssertUnwindSafe(|| {
        seeded_world(seed, async |w| {
            let began = Instant::now();
            let mut fleet = Fleet::new(w, Dice::new(seed), variety);
            let outcome = futures_util::FutureExt::catch_unwind(AssertUnwindSafe(async {
                fleet.suffer().await;
                fleet.recover(seed % 50 == 49).await;
            }))
            .await;
            if let Some(trace) = trace {
                let history = w.db.history(0).into_iter();
                let mut lines = std::mem::take(&mut fleet.diary);
                lines.extend(history.map(|e| (e.at, format!("{:?} {:?}", e.step, e.claim))));
                lines.extend(w.app.notes().into_iter().map(|n| {
                    (n.at, format!("{} {}/{} {:?} {:?}", n.replica, n.kind, n.key, n.token, n.what))
                }));
                lines.sort_by_key(|(at, _)| *at);
                trace.replace(
                    lines.iter().map(|(at, line)| format!("{:?} {line}", *at - began)).collect(),
                );
            }
            let mut totals = fleet.totals();
            for entry in w.db.history(0) {
                let name = match entry.step {
                    Step::Claimed(_) => "claims",
                    Step::Released(_) | Step::Left => "releases",
                    Step::Expired => "expiries",
                    Step::SessionClosed => "claims freed because a session closed",
                    Step::Lost => "claims lost to a restore",
                    Step::Revived => "claims revived",
                };
                *totals.entry(name).or_default() += 1;
            }
            totals.insert("polls under the exception to promise 2", w.app.unaware_polls());
            totals.insert("virtual seconds", began.elapsed().as_secs());
            outcome.ok().map(|()| totals)
        })
    });
    catch_unwind(run).ok().flatten()
}

#[test]
fn the_promises_hold_under_faults_and_every_row_runs_once_they_end() {
    run_all(chosen_seeds().unwrap_or(0..200), Variety::Alike);
}

#[test]
fn rows_are_placed_by_the_rules_under_faults_and_settle_once_they_end() {
    run_all(chosen_seeds().unwrap_or(0..60), Variety::Unlike);
}

fn run_all(seeds: std::ops::Range<u64>, variety: Variety) {
    let trace = (seeds.end - seeds.start == 1).then(RefCell::default);
    let (mut totals, mut failed) = (Totals::new(), Vec::new());
    for seed in seeds.clone() {
        match run(seed, variety, trace.as_ref()) {
            Some(own) => {
                own.into_iter().for_each(|(name, n)| *totals.entry(name).or_default() += n)
            }
            None => {
                eprintln!("seed {seed} failed; replay it with PGFLEET_SEED={seed}");
                failed.push(seed);
            }
        }
    }
    trace.into_iter().flat_map(RefCell::into_inner).for_each(|line| println!("{line}"));
    println!("seeds {seeds:?}: {totals:#?}");
    assert!(failed.is_empty(), "{} seeds failed: {failed:?}", failed.len());
    for name in EXPECTED.iter().filter(|_| seeds.end - seeds.start >= 50) {
        assert!(totals.contains_key(name), "there were no {name}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    let trace = |seed| {
        let trace = RefCell::default();
        let variety = if seed % 2 == 0 { Variety::Alike } else { Variety::Unlike };
        (run(seed, variety, Some(&trace)), trace.into_inner())
    };
    let first: Vec<_> = (0..8).map(trace).collect();
    assert!(first.windows(2).all(|pair| pair[0].1 != pair[1].1));
    assert!(first == (0..8).map(trace).collect::<Vec<_>>());
}
