//! Thousands of rows that fail, start or are declined at once, and what the log and a subscriber
//! get of that.

use pgfleet_actors::messages::{Declare, Subscribe};
use pgfleet_actors::{Event, Events, Health, Kind, RetryAfter};
use tracing::Level;

use crate::support::*;

fn declare(w: &World, rows: usize) {
    w.apply(Declare::many((0..rows).map(|n| row(&n.to_string()).poll_rate(HOUR))));
}

/// Every pass fails, and is not tried again for an hour.
fn fail_once(w: &World) {
    w.app.on_tick(async |_, _| Err(RetryAfter::new(HOUR, "boom").into()));
}

/// How many lines have this message, and how many more the summaries say were left out.
fn written_and_left_out(lines: &[String], message: &str) -> (usize, usize) {
    let about = || lines.iter().filter(|line| line.contains(message));
    let count = |line: &String| line.split("left_out=").nth(1)?.split(' ').next()?.parse().ok();
    let written = about().filter(|line| !line.contains("left_out=")).count();
    (written, about().filter_map::<usize, _>(count).sum())
}

#[test]
fn the_log_gets_a_few_of_many_failures_and_a_count_of_the_rest() {
    world(async |w| {
        fail_once(w);
        declare(w, 300);
        let _a = w.start("a").await;
        sleep(secs(15)).await;
        assert_eq!(written_and_left_out(&logs::take(Level::WARN), "a pass failed"), (20, 280));

        w.apply(row("later"));
        sleep(secs(15)).await;
        assert_eq!(written_and_left_out(&logs::take(Level::WARN), "a pass failed"), (1, 0));
    });
}

#[test]
fn the_log_gets_a_few_of_many_recoveries_and_a_count_of_the_rest() {
    world(async |w| {
        w.app.on_tick(async |_, nth| if nth == 0 { Err("boom".into()) } else { Ok(()) });
        w.apply(Declare::many((0..100).map(|n| row(&n.to_string()))));
        let _a = w.start("a").await;
        sleep(secs(15)).await;
        assert_eq!(written_and_left_out(&logs::take(Level::INFO), "has recovered"), (20, 80));
    });
}

#[test]
fn overlong_passes_and_cut_offs_are_counted_even_if_the_replica_ends_at_once() {
    world(async |w| {
        w.app.passes_take(HOUR);
        w.app.hooks_take(HOUR);
        declare(w, 100);
        let kind = Kind::new(KIND).overlong_after(secs(3));
        let a = w.start_with("a", Options::kinds([kind])).await;
        sleep(secs(5)).await;
        a.shut_down().await.unwrap();
        let lines = logs::take(Level::WARN);
        for message in ["far too long", "dropping a pass", "dropping a stop hook"] {
            assert_eq!(written_and_left_out(&lines, message), (20, 80), "{message}");
        }
    });
}

/// Reads 10,000 events a second, until there has been none for five seconds.
async fn read_slowly(events: &mut Events) -> Vec<Event> {
    let mut seen = Vec::new();
    while let Ok(Some(event)) = tokio::time::timeout(secs(5), events.recv()).await {
        seen.push(event);
        if seen.len() % 10 == 0 {
            sleep(millis(1)).await;
        }
    }
    seen
}

fn count(events: &[Event], wanted: fn(&Event) -> bool) -> usize {
    events.iter().filter(|event| wanted(event)).count()
}

fn missed(events: &[Event]) -> u64 {
    events.iter().map(|event| if let Event::Lagged(missed) = event { *missed } else { 0 }).sum()
}

#[test]
fn a_subscriber_that_keeps_reading_gets_every_claim_and_failure_of_a_burst() {
    world(async |w| {
        fail_once(w);
        let a = w.start("a").await;
        let mut events = a.send(Subscribe).await.unwrap();
        declare(w, 20_000);
        let seen = read_slowly(&mut events).await;
        assert_eq!(count(&seen, |event| matches!(event, Event::Failed { .. })), 20_000);
        assert_eq!(count(&seen, |event| matches!(event, Event::Claimed { .. })), 20_000);
    });
}

#[test]
fn declines_push_no_other_event_out() {
    world(async |w| {
        w.app.on_tick(async |context, _| match &*context.claim().key {
            "bad" => Err(RetryAfter::new(HOUR, "boom").into()),
            _ => Ok(()),
        });
        declare(w, 5_000);
        w.apply(Declare::new("own", "bad"));
        let _a = w.start_with("a", Options::kinds([Kind::new(KIND).pinned()])).await;
        sleep(secs(2)).await;
        let b = w.launch("b", Options::kinds([KIND, "own"]));
        let mut events = b.send(Subscribe).await.unwrap();
        sleep(secs(2)).await;
        b.link.once(Call::Reconcile, Fate::Refused);
        sleep(secs(20)).await;
        b.shut_down().await.unwrap();

        let seen = read_slowly(&mut events).await;
        assert_eq!(count(&seen, |event| matches!(event, Event::Failed { .. })), 1);
        let healths: Vec<_> = seen.iter().filter(|e| matches!(e, Event::Health(_))).collect();
        let expected = [Health::Reconnecting, Health::Healthy, Health::Stopped].map(Event::Health);
        assert_eq!(healths, expected.each_ref());
        assert_eq!(count(&seen, |event| matches!(event, Event::Declined { .. })), 4096);
        assert!(missed(&seen) > 10_000);
    });
}
