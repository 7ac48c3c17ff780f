//! Passes that fail by chance, or are told to wait, wherever they run.

use std::sync::Mutex;

use pgfleet_actors::RetryAfter;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::*;

const NAMES: [&str; 3] = ["a", "b", "c"];

/// Makes each pass fail with the chance that `chance` gives for its replica's name and its key.
fn fail_at_random(w: &World, chance: fn(&str, &str) -> f64) {
    let seed = chosen_seeds().map_or(0, |seeds| seeds.start);
    let (db, dice) = (w.db.clone(), Mutex::new(SmallRng::seed_from_u64(seed)));
    w.app.on_tick(move |context, _| {
        let name = db.name_of(context.claim().lease.id).unwrap_or_default();
        let fails = dice.lock().unwrap().random_bool(chance(&name, &context.claim().key));
        std::future::ready(if fails { Err("bad gateway".into()) } else { Ok(()) })
    });
}

/// Three replicas, which have just been dealt so many rows each that tick every second.
async fn polling(w: &World, each: usize) -> [Replica; 3] {
    let fleet = steady(w, NAMES, Options::default()).await;
    declare(w, 0..3 * each as u32, |row, _| row.poll_rate(secs(1)));
    until("all are dealt", secs(1), || counts(w, NAMES) == [each; 3]).await;
    fleet
}

/// Asserts that nobody is sick for this long, and returns how many rows moved.
async fn moves_while_healthy(w: &World, seconds: u32) -> usize {
    let began = Instant::now();
    for _ in 0..seconds {
        sleep(secs(1)).await;
        assert_eq!(sick(w), [""; 0]);
    }
    w.moves(began).len()
}

fn notes(fleet: &[Replica]) -> usize {
    fleet.iter().map(|replica| replica.link.times(Call::PublishHealth).len()).sum()
}

#[test]
fn a_fleet_whose_passes_fail_one_time_in_twenty_stays_even_and_nearly_still() {
    for (each, seconds) in [(200, 240), (1, 3600)] {
        world(async |w| {
            fail_at_random(w, |_, _| 0.05);
            let fleet = polling(w, each).await;
            let (moves, notes) = (moves_while_healthy(w, seconds).await, notes(&fleet));
            println!("{each} rows each, {seconds} s: {moves} moves, and {notes} notes");
            assert!(moves <= 4 && notes <= 30, "{moves} moves, and {notes} notes");
            assert_eq!(counts(w, NAMES), [each; 3]);
        });
    }
}

#[test]
fn rows_that_are_told_to_wait_stay_where_they_are_and_nothing_is_published() {
    world(async |w| {
        w.app.on_tick(async |_, nth| match nth % 8 {
            7 => Ok(()),
            _ => Err(RetryAfter::new(secs(2), "too many requests").into()),
        });
        let fleet = polling(w, 10).await;
        assert_eq!((moves_while_healthy(w, 300).await, notes(&fleet)), (0, 0));
    });
}

#[test]
fn a_replica_that_fails_far_more_often_than_its_peers_is_sick() {
    let chances: [fn(&str, &str) -> f64; 2] = [
        |name, _| if name == "c" { 1.0 } else { 0.05 },
        |name, _| if name == "c" { 0.6 } else { 0.05 },
    ];
    for chance in chances {
        world(async |w| {
            fail_at_random(w, chance);
            let _fleet = polling(w, 20).await;
            until("it is sick", secs(30), || sick(w) == ["c"]).await;
        });
    }
}

#[test]
fn one_row_that_fails_on_one_replica_leaves_it_for_good_and_makes_nobody_sick() {
    world(async |w| {
        let _fleet = steady(w, ["a", "b"], Options::default()).await;
        declare(w, 0..4, |row, _| row.poll_rate(secs(1)));
        sleep(secs(5)).await;
        let unlucky = w.claim("1");
        w.app.on_tick(move |context, _| {
            let held = context.claim();
            let fails = (&*held.key, held.lease.id) == (&*unlucky.key, unlucky.lease);
            std::future::ready(if fails { Err("no route".into()) } else { Ok(()) })
        });
        assert_eq!((moves_while_healthy(w, 600).await, counts(w, ["a", "b"])), (2, [2, 2]));
    });
}

#[test]
fn a_replica_that_breaks_with_one_row_is_sick_after_its_second() {
    world(async |w| {
        let _fleet = polling(w, 1).await;
        sleep(secs(600)).await;
        fail_at_random(w, |name, _| if name == "c" { 1.0 } else { 0.0 });
        until("its row leaves", secs(5), || counts(w, ["c"]) == [0]).await;
        until("it is sick", secs(30), || sick(w) == ["c"] && counts(w, ["c"]) == [0]).await;
    });
}

#[test]
fn a_replica_that_joins_a_fleet_which_often_fails_makes_nobody_sick() {
    world(async |w| {
        fail_at_random(w, |_, _| 0.25);
        let [_a, _b, c] = polling(w, 50).await;
        sleep(secs(300)).await;
        assert_eq!(sick(w), [""; 0]);
        c.shut_down().await.unwrap();
        let _d = w.launch("d", Options::default());
        let moves = moves_while_healthy(w, 300).await;
        assert_eq!(counts(w, ["a", "b", "d"]), [50; 3], "after {moves} moves");
    });
}
