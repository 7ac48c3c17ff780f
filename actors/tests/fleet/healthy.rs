//! A running pass that says that it is healthy.

use std::sync::{Arc, OnceLock};

use pgfleet_actors::Kind;
use pgfleet_actors::worker::WorkerContext;
use tracing::Level;

use crate::support::*;

fn long_running() -> Options {
    Options::kinds([Kind::new(KIND).long_running()])
}

async fn failures(replica: &Replica) -> u32 {
    replica.status().await.instances[0].failures
}

/// Says that it is healthy ten times a second, until it is told to stop.
async fn stream(context: WorkerContext) -> Outcome {
    while context.stop_reason().is_none() {
        context.healthy();
        sleep(millis(100)).await;
    }
    Err("told to stop".into())
}

#[test]
fn it_ends_the_streak_while_the_pass_runs_and_that_is_stored() {
    for options in [long_running as fn() -> Options, Options::default] {
        world(async |w| {
            w.app.on_tick(async |context, nth| {
                if nth == 4 {
                    sleep(secs(5)).await;
                    context.healthy();
                }
                if nth >= 4 {
                    context.cancelled().await;
                }
                Err("the socket closed".into())
            });
            w.apply(row("x"));
            let a = w.start_with("a", options()).await;
            until("the fifth pass", secs(30), || w.app.ticks("x").len() == 5).await;
            sleep(millis(4900)).await;
            assert_eq!(failures(&a).await, 4);
            sleep(millis(200)).await;
            assert_eq!(failures(&a).await, 0);

            a.shut_down().await.unwrap();
            assert_eq!(failures(&w.start_with("b", options()).await).await, 0);
        });
    }
}

#[test]
fn the_next_failure_is_a_first_one_even_if_it_comes_at_once() {
    world(async |w| {
        w.app.on_tick(async |context, nth| {
            if nth == 4 {
                context.healthy();
            }
            Err("the socket closed".into())
        });
        w.apply(row("x"));
        let _a = w.start_with("a", long_running()).await;
        sleep(secs(40)).await;
        assert_gaps(&w.app.ticks("x"), &[1.0, 2.0, 4.0, 8.0, 1.0, 2.0, 4.0], 0.1);
    });
}

#[test]
fn a_call_between_passes_counts_for_nothing() {
    world(async |w| {
        let kept = Arc::new(OnceLock::new());
        let keep = kept.clone();
        w.app.on_tick(move |context, _| {
            keep.get_or_init(|| context);
            async { Err("the socket closed".into()) }
        });
        w.apply(row("x"));
        let a = w.start_with("a", long_running()).await;
        for passes in 1..=5 {
            until("a pass", secs(30), || w.app.ticks("x").len() == passes).await;
            sleep(millis(100)).await;
            kept.get().unwrap().healthy();
            sleep(millis(100)).await;
            assert_eq!(failures(&a).await, passes as u32);
        }
    });
}

#[test]
fn only_a_call_that_ends_a_streak_is_reported_or_logged() {
    for failed_passes in [0, 1] {
        world(async |w| {
            w.app.on_tick(move |context, nth| async move {
                if nth < failed_passes {
                    return Err("the socket closed".into());
                }
                stream(context).await
            });
            w.apply(row("x"));
            let a = w.start_with("a", long_running()).await;
            sleep(secs(5)).await;
            assert_eq!(failures(&a).await, 0);
            logs::take(Level::INFO);
            sleep(secs(600)).await;
            assert_eq!(a.link.times(Call::Report).len(), 2 * failed_passes);
            assert_eq!(logs::take(Level::INFO).len(), 0);
        });
    }
}

#[test]
fn a_row_that_works_between_its_failures_stays_on_its_replica() {
    for (says_so, claims) in [(true, 1), (false, 3)] {
        world(async |w| {
            w.app.on_tick(move |context, _| async move {
                if says_so {
                    context.healthy();
                }
                sleep(secs(10)).await;
                Err("the socket closed".into())
            });
            let _fleet = ["a", "b", "c"].map(|name| w.launch(name, long_running()));
            sleep(secs(40)).await;
            let began = tokio::time::Instant::now();
            w.apply(row("x"));
            sleep(secs(600)).await;
            assert_eq!(w.moves(began).len(), claims);
        });
    }
}
