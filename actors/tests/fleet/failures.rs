//! Passes that fail, panic, name a retry time or take too long.

use std::time::Duration;

use pgfleet_actors::messages::Remove;
use pgfleet_actors::model::StopReason;
use pgfleet_actors::{Event, Kind, RetryAfter, RetryPolicy};
use tokio::time::Instant;
use tracing::Level;

use crate::support::*;

fn fail_while(w: &World, fails: fn(usize) -> bool) {
    w.app
        .on_tick(move |_, nth| async move { if fails(nth) { Err("boom".into()) } else { Ok(()) } });
}

fn name_a_retry_once(w: &World, delay: Duration) {
    w.app.on_tick(move |_, nth| async move {
        if nth == 0 { Err(RetryAfter::new(delay, "429").into()) } else { Ok(()) }
    });
}

async fn failures(replica: &Replica) -> u32 {
    replica.status().await.instances[0].failures
}

fn overlong(events: Vec<(Instant, Event)>) -> Vec<Duration> {
    let elapsed = |(_, event)| match event {
        Event::Overlong { elapsed, .. } => Some(elapsed),
        _ => None,
    };
    events.into_iter().filter_map(elapsed).collect()
}

#[test]
fn failures_climb_from_a_second_to_five_minutes() {
    world(async |w| {
        fail_while(w, |_| true);
        w.apply(row("x"));
        let _a = w.start("a").await;
        sleep(secs(1500)).await;
        let ticks = w.app.ticks("x");
        assert_gaps(
            &ticks,
            &[1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0, 300.0, 300.0],
            0.1,
        );
        assert!(gaps(&ticks).iter().all(|gap| (1.0..=300.001).contains(gap)));
        assert_eq!(w.app.times("x", &What::Built("{}".into())).len(), 1);
        assert_eq!(logs::take(Level::WARN).len(), 4, "failures 1, 2, 4 and 8 are warned of");
    });
}

#[test]
fn a_failure_waits_at_least_the_poll_rate_and_a_success_resets_the_streak() {
    world(async |w| {
        fail_while(w, |nth| nth != 5);
        w.apply(row("x").poll_rate(secs(5)));
        let _a = w.start("a").await;
        sleep(secs(60)).await;
        assert_gaps(&w.app.ticks("x"), &[5.0, 5.0, 5.0, 8.0, 16.0, 5.0, 5.0, 5.0], 0.1);
    });
}

#[test]
fn a_kind_can_have_its_own_retry_policy() {
    world(async |w| {
        fail_while(w, |_| true);
        w.apply(row("x"));
        let kind = Kind::new(KIND).tick_retry(RetryPolicy::new(secs(5), secs(12)));
        let _a = w.start_with("a", Options::kinds([kind])).await;
        sleep(secs(60)).await;
        assert_gaps(&w.app.ticks("x"), &[5.0, 10.0, 12.0, 12.0], 0.1);
    });
}

#[test]
fn an_error_can_name_its_earliest_retry() {
    world(async |w| {
        name_a_retry_once(w, secs(90));
        w.apply(row("x"));
        let _a = w.start("a").await;
        sleep(secs(100)).await;
        assert_gaps(&w.app.ticks("x")[..2], &[90.0], 0.0);
        assert!(gaps(&w.app.ticks("x"))[1..].iter().all(|gap| *gap <= 1.001));
    });
}

#[test]
fn the_tick_after_a_named_retry_is_a_whole_period_later() {
    world(async |w| {
        name_a_retry_once(w, secs(119));
        w.apply(row("x").poll_rate(secs(60)));
        let _a = w.start("a").await;
        sleep(secs(300)).await;
        assert_gaps(&w.app.ticks("x"), &[119.0, 60.0, 60.0], 0.0);
    });
}

#[test]
fn a_panic_is_a_failure_that_rebuilds_the_worker_and_harms_no_other_row() {
    world(async |w| {
        w.app.on_tick(async |context, nth| {
            assert!(&*context.claim().key != "x" || nth > 1, "oops");
            Ok(())
        });
        w.apply(row("x"));
        w.apply(row("y"));
        let _a = w.start("a").await;
        let claim = w.claim("x");
        sleep(secs(10)).await;
        let life = [What::Built("{}".into()), What::Began, What::Cut(None), What::Dropped];
        assert_eq!(w.app.story("x")[..8], [life.clone(), life].concat());
        assert_gaps(&w.app.ticks("x"), &[1.0, 2.0, 1.0], 0.1);
        assert_gaps(&w.app.ticks("y"), &[1.0; 8], 0.0);
        assert_eq!(w.db.last_error(claim.row, 0).as_deref(), Some("panicked: oops"));
        assert_eq!(w.claim("x"), claim);
    });
}

#[test]
fn a_streak_and_its_backoff_survive_a_handoff() {
    world(async |w| {
        fail_while(w, |nth| nth < 7);
        w.apply(row("x"));
        // The kind is pinned, or the row would move by itself after three failures.
        let pinned = || Options::kinds([Kind::new(KIND).pinned()]);
        let (a, b) = (w.start_with("a", pinned()).await, w.start_with("b", pinned()).await);
        until("six failures", secs(40), || w.app.ticks("x").len() == 6).await;
        assert_eq!(w.holders("x"), ["a"]);
        a.shut_down().await.unwrap();
        sleep(secs(1)).await;
        assert_eq!(failures(&b).await, 6);
        sleep(secs(120)).await;
        assert_gaps(&w.app.ticks("x")[5..], &[32.0, 64.0, 1.0], 0.1);
        b.shut_down().await.unwrap();
        assert_eq!(failures(&w.start("c").await).await, 0);
    });
}

#[test]
fn a_named_retry_survives_a_crash() {
    world(async |w| {
        name_a_retry_once(w, secs(200));
        w.apply(row("x"));
        let (a, _b) = (w.start("a").await, w.start("b").await);
        sleep(secs(2)).await;
        a.crash();
        sleep(secs(210)).await;
        assert_eq!(w.holders("x"), ["b"]);
        assert_gaps(&w.app.ticks("x"), &[200.0], 0.0);
    });
}

#[test]
fn a_retry_that_is_named_during_a_drain_binds_the_next_holder() {
    world(async |w| {
        w.app.on_tick(async |context, _| {
            Err(RetryAfter::new(secs(200), context.cancelled().await).into())
        });
        w.apply(row("x"));
        let (a, _b) = (w.start("a").await, w.start("b").await);
        sleep(secs(2)).await;
        a.shut_down().await.unwrap();
        assert_within(
            until("a tick", secs(300), || w.app.ticks("x").len() == 2).await,
            199.9..=200.1,
        );
    });
}

#[test]
fn a_row_that_is_declared_again_inherits_no_streak() {
    world(async |w| {
        fail_while(w, |nth| nth < 6);
        w.apply(row("x"));
        let a = w.start("a").await;
        until("six failures", secs(40), || w.app.ticks("x").len() == 6).await;
        w.apply(Remove::new(KIND, "x"));
        w.apply(row("x"));
        sleep(millis(100)).await;
        assert_eq!(failures(&a).await, 0);
        until("a fresh tick", secs(1), || w.app.ticks("x").len() == 7).await;
    });
}

#[test]
fn a_pass_past_its_time_out_is_dropped_and_its_worker_rebuilt() {
    world(async |w| {
        w.app.passes_take(HOUR);
        w.apply(row("x"));
        let a = w.start_with("a", Options::kinds([Kind::new(KIND).timeout(secs(5))])).await;
        sleep(secs(15)).await;
        assert_gaps(&w.app.ticks("x"), &[6.0, 7.0], 0.03);
        let built = What::Built("{}".into());
        let story = w.app.story("x");
        assert!(matches!(story[2], What::Cut(_)));
        assert_eq!(story[3..6], [What::Hook(StopReason::TimedOut), What::Dropped, built]);
        assert_eq!(w.db.last_error(w.claim("x").row, 0).as_deref(), Some("timed out after 5s"));
        assert_eq!(failures(&a).await, 2);
    });
}

#[test]
fn an_overlong_pass_is_reported_once_and_goes_on() {
    world(async |w| {
        w.app.passes_take(secs(500));
        w.apply(row("x"));
        w.apply(row("y").poll_rate(secs(30)));
        let events = w.start("a").await.record().await;
        sleep(secs(490)).await;
        assert_eq!(overlong(events()), [secs(60), secs(300)]);
        assert_eq!(logs::take(Level::WARN).len(), 2);
        sleep(secs(20)).await;
        assert_eq!(w.app.times("x", &What::Ended(None)).len(), 1);
    });
}

#[test]
fn a_kind_can_say_what_is_overlong() {
    world(async |w| {
        w.app.passes_take(secs(4));
        w.apply(row("x").poll_rate(HOUR));
        let kind = Kind::new(KIND).overlong_after(secs(3));
        let events = w.start_with("a", Options::kinds([kind])).await.record().await;
        sleep(secs(10)).await;
        assert_eq!(overlong(events()), [secs(3)]);
    });
}

#[test]
fn a_pass_that_ended_in_time_is_not_overlong_however_late_its_instance_learns_of_it() {
    world(async |w| {
        w.app.on_tick(async |context, _| {
            sleep(secs(if context.claim().key == "slow" { 2 } else { 0 })).await;
            Ok(())
        });
        w.apply(row("slow").poll_rate(HOUR));
        // Its alarm comes before the end of the slow pass, so the timer is the first to be woken.
        w.apply(row("quick").poll_rate(millis(100)));
        let kind = Kind::new(KIND).overlong_after(secs(3));
        let a = w.start_with("a", Options::kinds([kind])).await;
        let events = a.record().await;
        until("the slow pass begins", HOUR, || !w.app.ticks("slow").is_empty()).await;
        sleep(millis(1050)).await;
        a.block_actors();
        sleep(secs(4)).await;
        a.thaw();
        sleep(secs(1)).await;
        assert_eq!(overlong(events()), []);
    });
}

#[test]
fn a_long_running_pass_is_never_overlong_and_a_healthy_run_resets_its_streak() {
    world(async |w| {
        w.app.on_tick(async |_, nth| {
            sleep(secs(if nth == 4 { 7200 } else { 0 })).await;
            Err("the socket closed".into())
        });
        w.apply(row("x"));
        let a = w.start_with("a", Options::kinds([Kind::new(KIND).long_running()])).await;
        let events = a.record().await;
        sleep(secs(30)).await;
        assert_eq!(failures(&a).await, 4);
        sleep(secs(7200)).await;
        assert_eq!(overlong(events()), []);
        assert_within(w.app.ticks("x")[5] - w.app.ticks("x")[4], 7201.0..=7201.2);
    });
}
