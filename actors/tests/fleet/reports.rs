//! Reports that cannot be stored, or not all at once.

use pgfleet_actors::messages::{Declare, Drain, Remove};
use pgfleet_actors::{Health, RetryAfter};
use tracing::Level;

use crate::support::*;

/// `a` runs `x`, whose passes fail, and every report meets this fate.
async fn failing_to_report(w: &World, fate: Fate) -> Replica {
    w.app.on_tick(async |context, _| match &*context.claim().key {
        "x" => Err("boom".into()),
        _ => Ok(()),
    });
    let a = w.start("a").await;
    a.link.always(Call::Report, fate);
    w.apply(row("x"));
    a
}

#[test]
fn reports_that_fail_hold_up_no_claim_and_no_release() {
    for fate in [Fate::Refused, Fate::Swallowed] {
        world(async |w| {
            let _a = failing_to_report(w, fate).await;
            for key in (0..8).map(|n| n.to_string()) {
                sleep(secs(3)).await;
                w.apply(row(&key));
                until("the claim", millis(100), || w.holders(&key) == ["a"]).await;
            }
            w.apply(Remove::new(KIND, "x"));
            until("the release", secs(1), || w.holders("x").is_empty()).await;
        });
    }
}

#[test]
fn reports_that_fail_climb_a_backoff_warn_once_and_leave_the_health_alone() {
    world(async |w| {
        let a = failing_to_report(w, Fate::Refused).await;
        let events = a.record().await;
        sleep(secs(60)).await;
        let climb = [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5.0, 5.0];
        assert_gaps(&a.link.times(Call::Report), &climb, 0.1);
        let mut warnings = logs::take(Level::WARN);
        warnings.retain(|line| !line.contains("a pass failed"));
        assert!(warnings.len() == 1 && warnings[0].contains("could not store"), "{warnings:?}");
        assert!(!events().iter().any(|(_, e)| matches!(e, pgfleet_actors::Event::Health(_))));
        assert_eq!(a.health.get(), Health::Healthy);
        a.link.heal();
        until("it is stored", secs(6), || w.db.last_error(w.claim("x").row, 0).is_some()).await;
    });
}

/// The first is the ordinary report, and the second is the one that goes with the release.
fn lose_two_reports(replica: &Replica, fate: Fate) {
    let mut fates = [fate; 2].into_iter();
    replica.link.plan(move |call| match call {
        Call::Report => fates.next().unwrap_or(FINE),
        _ => FINE,
    });
}

#[test]
fn a_release_loses_no_retry_time_to_one_lost_report_or_to_an_outage() {
    type Fault = fn(&Replica);
    let faults: [(Fault, u64); 3] = [
        (|a| lose_two_reports(a, Fate::Refused), 3),
        (|a| lose_two_reports(a, Fate::Swallowed), 3),
        (|a| a.link.cut(Fate::Refused), 8),
    ];
    for (fault, seconds) in faults {
        world(async |w| {
            w.app.on_tick(async |context, _| {
                context.cancelled().await;
                Err(RetryAfter::new(secs(600), "too many requests").into())
            });
            w.apply(row("x"));
            let (a, _b) = (w.start("a").await, w.start("b").await);
            sleep(secs(2)).await;
            fault(&a);
            a.tell(Drain);
            sleep(secs(seconds)).await;
            a.link.heal();
            sleep(secs(500)).await;
            assert_eq!((w.holders("x"), w.app.ticks("x").len()), (vec!["b".into()], 1));
        });
    }
}

#[test]
fn long_errors_are_stored_in_several_batches() {
    for drains in [false, true] {
        world(async |w| {
            w.app.on_tick(async move |context, _| {
                if context.claim().key.starts_with("waits") {
                    context.cancelled().await;
                }
                Err(RetryAfter::new(HOUR, "e".repeat(1900)).into())
            });
            let a = w.start("a").await;
            let key = |n| format!("{}{n}", if drains { "waits" } else { "" });
            w.apply(Declare::many((0..2000).map(|n| row(&key(n)))));
            sleep(secs(2)).await;
            if drains {
                a.send(Drain).await.unwrap();
            }
            sleep(secs(10)).await;
            assert!(a.link.largest_report() <= 1 << 20, "{} bytes", a.link.largest_report());
            let rows = w.db.rows().into_iter().filter(|row| &*row.kind == KIND);
            assert_eq!(rows.filter_map(|row| w.db.last_error(row.id, 0)).count(), 2000);
        });
    }
}

/// The first ticks alone take five batches, which is five seconds.
#[test]
fn a_failure_is_stored_ahead_of_a_backlog_of_first_ticks() {
    world(async |w| {
        w.app.on_tick(async |context, _| match &*context.claim().key {
            "x" => Err("boom".into()),
            _ => Ok(()),
        });
        let a = w.start("a").await;
        w.apply(Declare::many((0..25_000).map(|n| row(&n.to_string()).poll_rate(HOUR))));
        sleep(millis(1200)).await;
        w.apply(row("x").poll_rate(millis(100)));
        sleep(millis(100)).await;
        let x = w.claim("x").row;
        until("it is stored", secs(2), || w.db.last_error(x, 0).is_some()).await;
        assert!(a.link.runs.borrow().len() < 25_000, "there is a backlog");
    });
}
