//! `Wake`: one extra tick, which is never lost.

use pgfleet_actors::RetryAfter;
use pgfleet_actors::messages::{Resume, Suspend, Wake};
use tokio::time::Instant;

use crate::support::*;

/// `a` holds the hourly row `x`, and has begun its first tick.
async fn hourly(w: &World, options: Options) -> Replica {
    w.apply(row("x").poll_rate(HOUR));
    let a = w.start_with("a", options).await;
    sleep(secs(2)).await;
    a
}

fn wake(w: &World) {
    w.apply(Wake::new(KIND, "x"));
}

fn ticks(w: &World) -> usize {
    w.app.ticks("x").len()
}

#[test]
fn a_wake_from_any_replica_is_one_extra_tick_now() {
    world(async |w| {
        let (_a, b) = (hourly(w, Options::default()).await, w.start("b").await);
        sleep(secs(1)).await;
        let sent = Instant::now();
        assert_eq!(b.send(Wake::new(KIND, "x")).await, Ok(1));
        sleep(HOUR).await;
        let ticks = w.app.ticks("x");
        assert_within(ticks[1] - sent, 0.0..=0.02);
        assert_eq!((ticks.len(), ticks[2] - ticks[0]), (3, HOUR));
    });
}

#[test]
fn without_notifications_a_wake_takes_one_reconcile() {
    world(async |w| {
        let _a = hourly(w, Options::listening(false)).await;
        wake(w);
        until("the tick", millis(1110), || ticks(w) == 2).await;
    });
}

#[test]
fn wakes_during_a_pass_merge_into_one_tick_after_it() {
    world(async |w| {
        w.app.passes_take(secs(10));
        let _a = hourly(w, Options::default()).await;
        for _ in 0..5 {
            wake(w);
            sleep(secs(1)).await;
        }
        sleep(secs(600)).await;
        assert_eq!(ticks(w), 2);
        assert_gaps(&w.app.ticks("x"), &[10.0], 0.0);
    });
}

#[test]
fn a_wake_is_one_tick_even_if_the_claims_are_read_again_during_it() {
    world(async |w| {
        let _a = hourly(w, Options::default()).await;
        w.app.passes_take(secs(700));
        wake(w);
        sleep(secs(2000)).await;
        assert_eq!(ticks(w), 2);
    });
}

#[test]
fn a_wake_reaches_every_instance_of_a_row() {
    world(async |w| {
        w.apply(row("x").target(2));
        let _both = (hourly(w, Options::default()).await, w.start("b").await);
        sleep(secs(2)).await;
        wake(w);
        sleep(secs(60)).await;
        assert_eq!(ticks(w), 4);
    });
}

#[test]
fn a_wake_that_had_its_tick_is_not_repeated_after_a_handoff() {
    world(async |w| {
        let (a, _b) = (hourly(w, Options::default()).await, w.start("b").await);
        wake(w);
        until("the tick", millis(100), || ticks(w) == 2).await;
        a.shut_down().await.unwrap();
        sleep(secs(60)).await;
        assert_eq!((ticks(w), w.holders("x")), (2, vec!["b".into()]));
    });
}

#[test]
fn a_wake_at_any_moment_of_a_handoff_is_not_lost() {
    for (listens, step) in [(true, 3), (false, 100)] {
        for delay in 0..25 {
            world(async |w| {
                let a = hourly(w, Options::listening(listens)).await;
                let b = w.start_with("b", Options::listening(listens)).await;
                b.link.always(Call::Claim, Fate::Answered(millis(5), millis(step * 10)));
                a.terminate();
                sleep(millis(delay * step)).await;
                wake(w);
                // Both the new claim and the next listing may bring it, which gives two ticks.
                until("the tick", secs(4), || ticks(w) >= 2).await;
            });
        }
    }
}

#[test]
fn a_wake_stands_through_a_crash_in_its_tick() {
    world(async |w| {
        let (a, _b) = (hourly(w, Options::default()).await, w.start("b").await);
        w.app.passes_take(secs(5));
        wake(w);
        sleep(secs(2)).await;
        a.crash();
        until("the next holder's tick", secs(32), || ticks(w) == 3).await;
    });
}

#[test]
fn a_wake_stands_through_a_suspension() {
    world(async |w| {
        let _a = hourly(w, Options::default()).await;
        w.apply(Suspend::new(KIND, "x"));
        wake(w);
        sleep(secs(60)).await;
        assert_eq!(ticks(w), 1);
        w.apply(Resume::new(KIND, "x"));
        until("the tick", millis(100), || ticks(w) == 2).await;
    });
}

#[test]
fn a_wake_that_was_pruned_from_the_log_is_found() {
    world(async |w| {
        let _a = hourly(w, Options::listening(false)).await;
        wake(w);
        w.db.prune();
        until("the tick", millis(1120), || ticks(w) == 2).await;
    });
}

#[test]
fn a_wake_that_was_pruned_during_a_pass_gets_a_tick_after_it() {
    world(async |w| {
        w.app.passes_take(secs(10));
        let a = hourly(w, Options::listening(false)).await;
        a.link.once(Call::Resync, Fate::Refused);
        wake(w);
        w.db.prune();
        until("the tick", secs(10), || ticks(w) == 2).await;
    });
}

#[test]
fn wakes_cut_a_backoff_short_at_most_once_a_second() {
    world(async |w| {
        w.app.on_tick(async |_, _| Err("boom".into()));
        let _a = hourly(w, Options::default()).await;
        for _ in 0..100 {
            wake(w);
            sleep(millis(100)).await;
        }
        assert_gaps(&w.app.ticks("x")[1..], &[1.0; 9], 0.0);
        sleep(secs(600)).await;
        assert!(ticks(w) <= 12, "one wake cuts one backoff");
    });
}

#[test]
fn a_wake_waits_for_a_named_retry_on_any_holder() {
    world(async |w| {
        w.app.on_tick(async |_, nth| match nth {
            0 => Err(RetryAfter::new(secs(100), "429").into()),
            _ => Ok(()),
        });
        let (a, _b) = (hourly(w, Options::default()).await, w.start("b").await);
        wake(w);
        sleep(secs(30)).await;
        a.shut_down().await.unwrap();
        sleep(secs(100)).await;
        assert_gaps(&w.app.ticks("x"), &[100.0], 0.0);
    });
}
