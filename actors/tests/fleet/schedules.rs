//! The extra ticks of a schedule. Its workers here only say when they are next due.

use std::time::Duration;

use pgfleet_actors::messages::SetPollRate;
use pgfleet_actors::{Kind, RetryPolicy};
use tokio::time::Instant;

use crate::support::*;

/// Makes the rows schedules that are due at each multiple of `period` from now.
fn due_every(w: &World, period: Duration) -> Instant {
    let start = Instant::now();
    w.app.run_schedules();
    w.app.on_tick(move |context, _| async move {
        let into_period = start.elapsed().as_millis() % period.as_millis();
        context.tick_within(period - millis(into_period.try_into().unwrap()));
        Ok(())
    });
    start
}

#[test]
fn a_schedule_ticks_when_it_is_due_and_keeps_its_regular_ticks() {
    world(async |w| {
        let start = due_every(w, secs(2));
        w.apply(row("x").poll_rate(secs(10)));
        let _a = w.start("a").await;
        tokio::time::sleep_until(start + millis(50_001)).await;
        let (due, regular): (Vec<_>, Vec<_>) = w
            .app
            .ticks("x")
            .into_iter()
            .partition(|&at| (at - start).as_millis().is_multiple_of(2000));
        assert_eq!((due.len(), regular.len()), (25, 5));
        assert_gaps(&regular, &[10.0; 4], 0.0);
    });
}

#[test]
fn a_due_time_outlasts_a_longer_poll_rate() {
    world(async |w| {
        let start = due_every(w, secs(100));
        w.apply(row("x"));
        let _a = w.start("a").await;
        sleep(secs(5)).await;
        w.apply(SetPollRate::new(KIND, "x", HOUR));
        sleep(secs(150)).await;
        assert_eq!(w.app.ticks("x").last(), Some(&(start + secs(100))));
    });
}

#[test]
fn a_slow_schedule_ticks_at_once_on_a_new_holder_and_with_a_new_config() {
    world(async |w| {
        due_every(w, HOUR * 24);
        w.apply(row("x").poll_rate(HOUR));
        let a = w.start("a").await;
        sleep(secs(5)).await;
        let _b = w.start("b").await;
        a.shut_down().await.unwrap();
        sleep(secs(5)).await;
        assert_eq!(w.app.ticks("x").len(), 2);
        w.apply(row("x").config(1));
        sleep(secs(5)).await;
        assert_eq!(w.app.ticks("x").len(), 3);
    });
}

#[test]
fn a_failed_firing_waits_for_its_backoff_and_not_for_the_poll_rate() {
    world(async |w| {
        w.app.run_schedules();
        w.app.on_tick(async |context, _| {
            context.tick_within(Duration::ZERO);
            Err("the printer is on fire".into())
        });
        w.apply(row("x").poll_rate(HOUR));
        let kind = Kind::new(KIND).tick_retry(RetryPolicy::new(secs(20), secs(20)));
        let _a = w.start_with("a", Options::kinds([kind])).await;
        sleep(secs(100)).await;
        let gaps = gaps(&w.app.ticks("x"));
        assert!(gaps.len() >= 3 && gaps.iter().all(|&gap| gap >= 10.0), "{gaps:?}");
    });
}
