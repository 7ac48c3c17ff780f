//! Rows that were declared together, such as a cursor's shards, do not end up on one replica.

use std::collections::BTreeSet;

use super::*;

/// For each run of four among twelve rows, how many replicas hold it.
fn holders_of_each_four(w: &World) -> [usize; 3] {
    let holder = |n: u32| w.claim(&n.to_string()).holder;
    [0, 4, 8].map(|first| (first..first + 4).map(holder).collect::<BTreeSet<_>>().len())
}

#[test]
fn free_neighbours_are_dealt_to_different_replicas() {
    for listens in [true, false] {
        world(async |w| {
            let _fleet = steady(w, ["a", "b", "c"], Options::listening(listens)).await;
            declare(w, 0..12, |row, _| row);
            settles_within(w, secs(5)).await;
            assert_eq!(holders_of_each_four(w), [3; 3]);
        });
    }
}

#[test]
fn neighbours_are_given_to_different_replicas() {
    world(async |w| {
        declare(w, 0..12, |row, _| row);
        let _first = steady(w, ["a"], Options::default()).await;
        let _others = steady(w, ["b", "c"], Options::default()).await;
        assert_eq!((counts(w, ["a", "b", "c"]), holders_of_each_four(w)), ([4; 3], [3; 3]));
    });
}
