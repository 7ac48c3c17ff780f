//! What a holder stores for whoever is on call: runs, stuck jobs, and summaries of its timings.

use std::collections::BTreeMap;
use std::time::Duration;

use pgfleet_actors::Kind;
use pgfleet_actors::messages::{Declare, Remove};
use pgfleet_actors::store::{Run, RunOutcome, Totals};

use crate::support::*;

/// The latest version of each entry that a replica with one row has stored.
fn entries(replica: &Replica) -> Vec<Run> {
    let runs = replica.link.runs.borrow();
    let by_number: BTreeMap<_, _> = runs.iter().map(|run| (run.number, run.clone())).collect();
    by_number.into_values().collect()
}

fn counts(replica: &Replica) -> Vec<(RunOutcome, u32)> {
    entries(replica).into_iter().map(|run| (run.outcome, run.count)).collect()
}

/// The sums over all of a replica's summaries, and its claims.
fn totals(replica: &Replica) -> (Totals, u64) {
    let (mut totals, mut claims) = (Totals::default(), 0);
    for kind in replica.link.summaries.borrow().iter().flat_map(|summary| &summary.kinds) {
        totals += kind.totals;
        claims += kind.claims;
    }
    (totals, claims)
}

#[test]
fn repeats_of_an_error_are_counted_and_none_is_lost_while_reports_fail() {
    for fate in [FINE, Fate::Refused, Fate::ReplyLost] {
        world(async |w| {
            w.app.on_tick(async |_, nth| match nth {
                0..3 => Err("HTTP 500".into()),
                3..5 => Err("HTTP 403".into()),
                _ => Ok(()),
            });
            let a = w.start("a").await;
            a.link.always(Call::Report, fate);
            w.apply(row("x"));
            sleep(secs(120)).await;
            a.link.heal();
            sleep(secs(10)).await;
            let failed = |error: &str| RunOutcome::Failed(error.into());
            let expected =
                [(failed("HTTP 500"), 3), (failed("HTTP 403"), 2), (RunOutcome::Recovered, 1)];
            assert_eq!(counts(&a), expected);
            assert_eq!(totals(&a).0.failures, 5);
        });
    }
}

#[test]
fn an_overlong_pass_is_stuck_until_it_ends() {
    world(async |w| {
        w.app.on_tick(async |_, nth| {
            sleep(secs(if nth < 2 { 100 } else { 0 })).await;
            Ok(())
        });
        w.apply(row("x"));
        let a = w.start("a").await;
        let stuck = || entries(&a).iter().map(|run| (run.count, run.duration)).collect::<Vec<_>>();
        sleep(secs(59)).await;
        assert_eq!(stuck(), []);
        sleep(secs(3)).await;
        assert_eq!(stuck(), [(1, None)]);
        assert_eq!(entries(&a)[0].at, w.app.ticks("x")[0]);
        sleep(secs(41)).await;
        assert_eq!(stuck(), [(1, Some(secs(100)))]);
        sleep(secs(61)).await;
        assert_eq!((stuck(), counts(&a)), (vec![(2, None)], vec![(RunOutcome::StuckInPass, 2)]));
    });
}

#[test]
fn passes_that_hang_until_their_time_out_are_repeats_until_one_ends_in_time() {
    world(async |w| {
        w.app.on_tick(async |_, nth| {
            sleep(secs(if nth < 3 || nth == 5 { 1000 } else { 0 })).await;
            Ok(())
        });
        w.apply(row("x"));
        let a = w.start_with("a", Options::kinds([Kind::new(KIND).timeout(secs(90))])).await;
        sleep(secs(600)).await;
        let counts: Vec<_> = entries(&a).iter().map(|run| run.count).collect();
        assert_eq!(counts, [3, 3, 1, 1, 1, 1], "{:?}", entries(&a));
    });
}

#[test]
fn a_failure_is_dated_by_its_end() {
    world(async |w| {
        w.app.on_tick(async |_, _| {
            sleep(secs(500)).await;
            Err("the socket closed".into())
        });
        w.apply(row("x"));
        let a = w.start_with("a", Options::kinds([Kind::new(KIND).long_running()])).await;
        sleep(secs(510)).await;
        let Run { at, duration, .. } = entries(&a)[0];
        assert_eq!((at, duration), (w.app.ticks("x")[0] + secs(500), Some(secs(500))));
    });
}

#[test]
fn a_long_running_kind_is_stuck_only_in_its_constructor_and_is_never_slow() {
    world(async |w| {
        w.app.on_build(async |_, _| {
            sleep(secs(90)).await;
            Ok(())
        });
        w.app.passes_take(secs(300));
        w.apply(row("x"));
        let a = w.start_with("a", Options::kinds([Kind::new(KIND).long_running()])).await;
        sleep(secs(500)).await;
        assert_eq!(counts(&a), [(RunOutcome::StuckInConstructor, 1)]);
        assert_eq!(entries(&a)[0].duration, Some(secs(90)));
        assert_eq!((totals(&a).0.passes, totals(&a).0.max_duration), (1, Duration::ZERO));
    });
}

#[test]
fn each_run_of_a_slow_row_is_stored_and_none_of_a_fast_one() {
    world(async |w| {
        w.app.passes_take(secs(15));
        w.apply(row("slow").poll_rate(secs(60)));
        w.apply(row("fast").poll_rate(secs(59)));
        let a = w.start("a").await;
        sleep(secs(150)).await;
        let stored: Vec<_> = entries(&a).iter().map(|run| (run.at, run.duration)).collect();
        let ticks = w.app.ticks("slow").into_iter().map(|began| (began, Some(secs(15))));
        assert_eq!(stored, ticks.collect::<Vec<_>>());
        assert_eq!(a.link.runs.borrow().len(), 3, "a run was sent twice");
    });
}

#[test]
fn a_summary_counts_every_pass_once_and_names_only_the_slowest_rows() {
    world(async |w| {
        w.app.on_tick(async |context, _| {
            sleep(millis(context.claim().key.parse()?)).await;
            Ok(())
        });
        let a = w.start("a").await;
        w.apply(Declare::many((1..=100).map(|n| row(&n.to_string()))));
        sleep(secs(45)).await;
        let slowest: Vec<_> = (91..=100).map(|n| w.claim(&n.to_string()).row).collect();
        w.apply(Remove::kind(KIND));
        sleep(secs(100)).await;

        assert_gaps(&a.link.times(Call::Summary), &[10.0; 4], 0.0);
        let summaries = a.link.summaries.borrow();
        assert_eq!(summaries.len(), 5, "a replica that holds nothing stores no summary");
        for summary in &*summaries {
            let mut rows = summary.kinds[0].rows.clone();
            rows.sort_by_key(|(_, totals)| totals.max_duration);
            assert_eq!(rows.iter().map(|(row, _)| *row).collect::<Vec<_>>(), slowest);
        }
        let passes = w.app.notes().iter().filter(|note| note.what == What::Began).count();
        let (totals, claims) = totals(&a);
        assert_eq!((totals.passes, totals.max_duration, claims), (passes as u64, millis(100), 100));
    });
}

#[test]
fn a_wait_for_the_kinds_concurrency_limit_shows_as_lateness() {
    world(async |w| {
        w.app.passes_take(secs(4));
        w.apply(Declare::many(["x", "y"].map(|key| row(key).poll_rate(HOUR))));
        let a = w.start_with("a", Options::kinds([Kind::new(KIND).concurrency(1)])).await;
        sleep(secs(25)).await;
        assert_within(totals(&a).0.max_lateness, 3.0..=4.0);
    });
}

#[test]
fn summaries_that_fail_are_not_repeated_and_hold_up_no_claim() {
    for fate in [Fate::Refused, Fate::Swallowed] {
        world(async |w| {
            w.apply(row("x"));
            let a = w.start("a").await;
            a.link.always(Call::Summary, fate);
            sleep(secs(65)).await;
            assert_gaps(&a.link.times(Call::Summary), &[10.0; 5], 0.01);
            w.apply(row("y"));
            until("the claim", millis(100), || w.holders("y") == ["a"]).await;
            assert_eq!(a.health.get(), pgfleet_actors::Health::Healthy);
        });
    }
}

#[test]
fn a_run_lasts_as_long_as_its_pass_however_late_its_instance_learns_of_the_end() {
    for fails in [false, true] {
        world(async |w| {
            w.app.on_tick(move |_, _| async move {
                sleep(secs(2)).await;
                if fails { Err("boom".into()) } else { Ok(()) }
            });
            w.apply(row("x").poll_rate(HOUR));
            let a = w.start("a").await;
            until("the pass begins", HOUR, || !w.app.ticks("x").is_empty()).await;
            a.block_actors();
            sleep(secs(5)).await;
            a.thaw();
            sleep(secs(2)).await;
            assert_eq!(entries(&a)[0].duration, Some(secs(2)));
        });
    }
}
