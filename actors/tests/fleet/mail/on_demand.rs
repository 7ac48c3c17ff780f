//! When an on-demand row starts, and when it is retired.

use std::time::Duration;

use futures_util::future::join_all;
use pgfleet_actors::messages::{Ask, Retire};
use tokio::time::Instant;

use super::*;

const IDLE: Duration = secs(30);

fn on_demand() -> Options {
    Options::kinds([Kind::new(KIND).on_demand(IDLE)])
}

async fn until_retired(w: &World) -> Duration {
    until("the retirement", HOUR, || w.db.retired_rows().len() == 1).await
}

#[test]
fn a_row_ticks_at_its_poll_rate_until_its_mailbox_has_been_empty_for_the_idle_time() {
    world(async |w| {
        let seen = answer_all(w);
        let a = w.start_with("a", on_demand()).await;
        for body in 0..10 {
            tell(w, [body]);
            sleep(secs(20)).await;
        }
        assert_eq!(a.link.times(Call::Retire), []);
        assert_within(until_retired(w).await, 10.0..=10.5);
        assert!((230 - 20..=230).contains(&ticks(w)), "{} ticks", ticks(w));

        sleep(secs(1)).await;
        assert_eq!((a.status().await.rows_listed, w.app.workers(), w.claims()), (0, 0, vec![]));
        w.apply(Tell::new(KIND, "x", 10).after(secs(5)));
        sleep(secs(6)).await;
        assert_eq!(seen.get(), Vec::from_iter(0..=10));
    });
}

#[test]
fn the_idle_time_counts_from_the_answer() {
    world(async |w| {
        serve(w, secs(25));
        let _a = w.start_with("a", on_demand()).await;
        tell(w, [1]);
        assert_within(until_retired(w).await, 55.0..=55.5);
    });
}

#[test]
fn a_refused_retirement_waits_the_whole_idle_time_again() {
    world(async |w| {
        let a = w.start_with("a", on_demand()).await;
        tell(w, [1]);
        sleep(secs(200)).await;
        assert_gaps(&a.link.times(Call::Retire), &[30.0; 5], 0.01);
        assert_eq!(w.holders("x"), ["a"]);
    });
}

#[test]
fn a_due_timer_brings_a_retired_row_back() {
    world(async |w| {
        let seen = answer_all(w);
        let _a = w.start_with("a", on_demand()).await;
        w.apply(Tell::new(KIND, "x", 1).after(HOUR));
        let waited = until_retired(w).await;
        assert_within(waited, 30.0..=30.5);
        let late = waited + until("the timer", HOUR, || seen.get() == [1]).await;
        assert_within(late, 3600.0..=3600.1);
    });
}

#[test]
fn mail_at_any_moment_of_the_retirement_is_answered_at_once() {
    for offset in 0..30 {
        world(async |w| {
            let seen = answer_all(w);
            let (a, b) =
                (w.start_with("a", on_demand()).await, w.start_with("b", on_demand()).await);
            w.app.hooks_take(millis(5));
            for replica in [&a, &b] {
                replica.link.always(Call::Retire, Fate::Answered(millis(5), millis(5)));
            }
            w.apply(row("x"));
            sleep(IDLE + millis(offset)).await;
            tell(w, [1]);
            until("the answer", millis(200), || seen.get() == [1]).await;
            until_retired(w).await;
        });
    }
}

#[test]
fn asks_to_rows_that_are_not_running_wait_for_no_pause() {
    world(async |w| {
        answer_all(w);
        let _replicas = join_all(["a", "b", "c"].map(|name| w.start_with(name, on_demand()))).await;
        let caller = w.start_with("caller", Options { kinds: Vec::new(), ..on_demand() }).await;
        sleep(secs(1)).await;
        for key in 0..60 {
            let began = Instant::now();
            assert_eq!(caller.ask(Ask::new(KIND, key.to_string(), 1)).await, Ok(2));
            assert_within(began.elapsed(), 0.0..=0.025);
        }
        assert_eq!(Vec::from_iter(w.spread(KIND).into_values()), [20; 3]);
    });
}

#[test]
fn rows_are_retired_in_batches_and_a_failed_call_is_made_again() {
    world(async |w| {
        answer_all(w);
        let a = w.start_with("a", on_demand()).await;
        for key in 0..500 {
            w.apply(Tell::new(KIND, key.to_string(), 1));
            sleep(millis(2)).await;
        }
        a.link.once(Call::Retire, Fate::Refused);
        until("all to be retired", 2 * IDLE + secs(5), || w.db.retired_rows().len() == 500).await;
        assert!(a.link.times(Call::Retire).len() <= 8, "{:?}", a.link.times(Call::Retire));
    });
}

#[test]
fn a_row_that_is_retired_and_declared_between_two_listings_keeps_its_instance() {
    world(async |w| {
        let seen = answer_all(w);
        let _a = hourly(w, Options::default()).await;
        let token = w.claim("x").token;
        w.apply(Retire::new(KIND, "x"));
        w.apply(row("x"));
        tell(w, [1]);
        sleep(secs(2)).await;
        assert_eq!((w.claim("x").token, seen.get()), (token, vec![1]));
    });
}
