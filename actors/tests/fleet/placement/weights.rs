//! Balance, with weights and sizes.

use pgfleet_actors::sim::Step;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::*;

fn of_size(size: u32) -> Options {
    Options { size, ..Options::default() }
}

#[test]
fn a_thousand_uneven_rows_settle_within_30_seconds_and_move_little_weight() {
    let sizes = [("a", 1), ("b", 1), ("c", 2)];
    // Those that join, after the others have taken all the rows.
    for newcomers in [&["b", "c"][..], &["c"], &["a", "b"], &["a"]] {
        world(async |w| {
            let launch = |new: bool| {
                let chosen = sizes.iter().filter(|(name, _)| newcomers.contains(name) == new);
                chosen.map(|&(name, size)| w.launch(name, of_size(size))).collect::<Vec<_>>()
            };
            let _old = launch(false);
            sleep(secs(1)).await;
            declare(w, 0..1000, |row, n| row.weight(if n % 50 == 0 { 50 } else { 1 }));
            sleep(secs(40)).await;
            let (joined, before, _new) = (Instant::now(), w.weights(KIND), launch(true));
            let took = settles_within(w, secs(30)).await;

            let (after, even) = (w.weights(KIND), 1980.0 / 4.0);
            assert_eq!(after.values().sum::<u64>(), 1980);
            let highest = sizes.map(|(name, size)| after[name] as f64 / f64::from(size));
            let highest = highest.into_iter().fold(0.0, f64::max);
            let lacking = sizes.iter().filter(|(name, _)| !before.contains_key(*name));
            let least: f64 = lacking.map(|&(_, size)| even * f64::from(size)).sum();
            let claims = w
                .history(joined)
                .into_iter()
                .filter(|entry| matches!(entry.step, Step::Claimed(_)));
            let moved: u32 = claims.map(|entry| entry.terms.unwrap().row.weight).sum();
            println!(
                "{newcomers:?} join: {after:?} after {took:?}, moving {moved} where {least} must"
            );
            assert!(highest <= even * 1.05 && f64::from(moved) <= least * 1.2);
            assert_still_for(w, secs(200)).await;
        });
    }
}

#[test]
fn new_rows_are_dealt_by_weight_and_size_and_need_no_move() {
    world(async |w| {
        let _fleet = (steady(w, ["a", "b"], of_size(1)).await, steady(w, ["c"], of_size(2)).await);
        let began = Instant::now();
        declare(w, 0..1000, |row, n| row.weight(if n % 50 == 0 { 50 } else { 1 }));
        assert_within(settles_within(w, secs(60)).await, 0.0..=1.0);
        assert_eq!(Vec::from_iter(w.weights(KIND).into_values()), [495, 495, 990]);
        assert_eq!(w.moves(began).len(), 1000);
    });
}

#[test]
fn weights_that_wobble_by_5_percent_each_minute_move_nothing() {
    for rows in [9, 150] {
        world(async |w| {
            let rng = &std::cell::RefCell::new(SmallRng::seed_from_u64(rows.into()));
            let usual = |n| 100 * (1 + n % 4);
            let _fleet = steady(w, ["a", "b", "c"], Options::default()).await;
            declare(w, 0..rows, |row, n| row.weight(usual(n)));
            settles_within(w, secs(60)).await;
            for _ in 0..30 {
                let percent = || rng.borrow_mut().random_range(95..=105);
                declare(w, 0..rows, |row, n| row.weight(usual(n) * percent() / 100));
                assert_still_for(w, secs(60)).await;
            }
            let stored = w.db.members().into_iter().map(|member| member.load(KIND).weight);
            assert!(stored.eq(w.weights(KIND).into_values()), "the loads follow the weights");
            assert!(!w.app.notes().iter().any(|note| note.what == What::Dropped));
        });
    }
}

#[test]
fn a_raised_weight_moves_rows_once_its_holder_is_a_tenth_above_the_mean() {
    world(async |w| {
        let _fleet = steady(w, ["a", "b"], Options::default()).await;
        declare(w, 0..180, |row, _| row);
        settles_within(w, secs(60)).await;
        w.apply(row("0").weight(20));
        assert_still_for(w, secs(120)).await;
        w.apply(row("0").weight(21));
        settles_within(w, secs(30)).await;
        assert_eq!(Vec::from_iter(w.weights(KIND).into_values()), [100, 100]);
    });
}

#[test]
fn a_row_heavier_than_all_the_rest_gets_a_replica_to_itself() {
    world(async |w| {
        declare(w, 0..41, |row, n| row.weight(if n == 7 { 1000 } else { 1 }));
        let _a = steady(w, ["a"], Options::default()).await;
        let _new = ["b", "c"].map(|name| w.launch(name, Options::default()));
        settles_within(w, secs(30)).await;
        assert_eq!(sorted(counts(w, ["a", "b", "c"])), [1, 20, 20]);
        assert_still_for(w, secs(200)).await;
    });
}

#[test]
fn many_givers_do_not_overfill_one_newcomer() {
    world(async |w| {
        let _old = steady(w, ["a", "b", "c", "d", "e", "f", "g"], Options::default()).await;
        declare(w, 0..560, |row, _| row);
        settles_within(w, secs(30)).await;
        let (joined, _new) = (Instant::now(), w.launch("new", Options::default()));
        settles_within(w, secs(30)).await;
        assert_eq!((counts(w, ["new"]), w.moves(joined).len()), ([70], 70));
    });
}
