//! Promise 4, with 3 replicas and 1,000 rows, and peers whose backoff is at its cap.

use std::collections::BTreeMap;
use std::time::Duration;

use pgfleet_actors::messages::Declare;
use pgfleet_actors::sim::Step;
use tokio::time::Instant;

use crate::support::*;

/// The longest wait for a reconcile, and the few calls after it.
const RECONCILE: f64 = 1.11;

async fn settled(w: &World, listens: bool, target: u32) -> [Replica; 3] {
    let fleet = ["a", "b", "c"].map(|name| w.launch(name, Options::listening(listens)));
    sleep(secs(2)).await;
    let rows = (0..1000).map(|n| row(&n.to_string()).poll_rate(HOUR).target(target));
    w.apply(Declare::many(rows));
    sleep(secs(65)).await;
    assert_eq!(w.claims().len(), 1000 * target as usize);
    let waiting = fleet[1].status().await.backing_off;
    assert!(waiting.len() >= 333 && waiting.iter().all(|row| row.streak >= 6));
    fleet
}

/// How long each freed row waited for its next claim, in order.
fn unheld(w: &World, since: Instant) -> Vec<Duration> {
    let (mut freed, mut waits) = (BTreeMap::new(), Vec::new());
    for entry in w.history(since) {
        match entry.step {
            Step::Claimed(_) => {
                waits.extend(freed.remove(&entry.claim.row).map(|at| entry.at - at))
            }
            _ => drop(freed.insert(entry.claim.row, entry.at)),
        }
    }
    assert_eq!(freed.len(), 0, "rows are still unheld");
    waits.sort();
    waits
}

/// The times from losing `a` to each of its rows' next claim.
async fn takeover(w: &World, listens: bool, lose: fn(&Replica)) -> Vec<Duration> {
    let [a, _b, _c] = settled(w, listens, 1).await;
    let renewals = a.link.times(Call::Renew).len();
    until("a renews", secs(12), || a.link.times(Call::Renew).len() > renewals).await;
    let (held, began) = (w.spread(KIND)["a"], Instant::now());
    lose(&a);
    sleep(secs(90)).await;
    assert_eq!(w.spread(KIND), [("b".into(), 500), ("c".into(), 500)].into());
    assert_eq!(w.moves(began).len(), held);
    w.moves(began).iter().map(|&at| at - began).collect()
}

#[test]
fn after_a_shutdown_every_row_is_claimed_within_a_second_and_most_within_100_ms() {
    world(async |w| {
        let times = takeover(w, true, Replica::terminate).await;
        assert_within(times[times.len() / 2], 0.0..=0.1);
        assert_within(times[times.len() - 1], 0.0..=1.0);
    });
}

#[test]
fn after_a_shutdown_without_notifications_it_takes_one_reconcile() {
    world(async |w| {
        let times = takeover(w, false, Replica::terminate).await;
        assert_within(times[times.len() - 1], 0.0..=RECONCILE);
    });
}

#[test]
fn after_a_crash_every_row_is_claimed_within_the_ttl_and_two_seconds() {
    for listens in [true, false] {
        world(async |w| {
            let times = takeover(w, listens, Replica::crash).await;
            assert_within(times[0], 29.9..=32.0);
            assert_within(times[times.len() - 1], 29.9..=32.0);
        });
    }
}

#[test]
fn rows_with_two_slots_are_handed_over_within_a_second_too() {
    world(async |w| {
        let [a, _b, _c] = settled(w, true, 2).await;
        a.terminate();
        sleep(secs(1)).await;
        assert_eq!(w.spread(KIND), [("b".into(), 1000), ("c".into(), 1000)].into());
    });
}

#[test]
fn rows_that_their_heir_fails_to_take_go_to_another_after_two_seconds() {
    world(async |w| {
        let [a, b, _c] = settled(w, true, 1).await;
        let began = Instant::now();
        b.freeze();
        a.terminate();
        sleep(secs(4)).await;
        assert_within(*unheld(w, began).last().unwrap(), 2.0..=2.1);
    });
}

#[test]
fn a_rolling_restart_moves_each_row_about_once_and_leaves_none_unheld_for_a_second() {
    world(async |w| {
        let old = settled(w, true, 1).await;
        let (began, mut new) = (Instant::now(), Vec::new());
        for (old, name) in old.iter().zip(["d", "e", "f"]) {
            new.push(w.start(name).await);
            sleep(secs(5)).await;
            old.shut_down().await.unwrap();
            sleep(secs(5)).await;
        }
        sleep(secs(120)).await;
        assert!((1000..=1200).contains(&w.moves(began).len()), "{}", w.moves(began).len());
        assert_within(*unheld(w, began).last().unwrap(), 0.0..=1.0);
        assert!(w.spread(KIND).values().all(|count| (333..=334).contains(count)));
    });
}

#[test]
fn nothing_moves_in_an_hour_without_change() {
    world(async |w| {
        let _fleet = settled(w, true, 1).await;
        let began = Instant::now();
        sleep(HOUR).await;
        assert_eq!(w.history(began), []);
    });
}

#[test]
fn healthy_replicas_keep_their_rows_beside_one_that_crash_loops() {
    world(async |w| {
        let _fleet = settled(w, true, 1).await;
        let began = Instant::now();
        for (lives, rests) in [(1, 0), (1, 40), (5, 5), (8, 60), (15, 0), (15, 40)] {
            for _ in 0..3 {
                let looping = w.start("d").await;
                sleep(secs(lives)).await;
                looping.crash();
                sleep(secs(rests)).await;
            }
        }
        assert_eq!(w.history(began).len(), 0);
    });
}
