//! Eligibility, and balance across scopes and labels.

use pgfleet_actors::model::{StopReason, Target};

use super::*;

fn in_region(region: &str) -> Options {
    Options::default().label("region", region)
}

#[test]
fn two_regions_come_to_41_41_and_40_within_30_seconds() {
    for (by_label, listens) in [(false, true), (false, false), (true, true)] {
        world(async |w| {
            let options = |region| Options {
                listens,
                ..if by_label { in_region(region) } else { Options::scope(region) }
            };
            declare(w, 0..86, |row, _| row);
            declare(w, 86..122, |row, _| {
                if by_label { row.requires([("region", "eu")]) } else { row.scope("eu") }
            });
            let _us = steady(w, ["us"], options("us")).await;
            assert_eq!(w.claims().len(), 86);
            let (joined, _eu) =
                (Instant::now(), ["eu1", "eu2"].map(|name| w.launch(name, options("eu"))));
            let took = settles_within(w, secs(30)).await;
            assert_eq!(sorted(counts(w, ["us", "eu1", "eu2"])), [40, 41, 41]);
            assert_eq!(w.moves(joined).len(), 36 + 45);
            println!("two regions: even after {took:?}");
            assert_still_for(w, secs(400)).await;
        });
    }
}

#[test]
fn a_row_waits_for_a_replica_with_all_its_labels() {
    world(async |w| {
        w.apply(row("x").requires([("region", "eu"), ("gpu", "yes")]));
        let _bare = w.start("bare").await;
        let _part = w.start_with("part", in_region("eu")).await;
        let _other = w.start_with("other", in_region("us").label("gpu", "yes")).await;
        sleep(secs(120)).await;
        assert_eq!(w.claims(), []);
        let _fit =
            w.start_with("fit", in_region("eu").label("gpu", "yes").label("more", "1")).await;
        assert_eq!(w.holders("x"), ["fit"]);
    });
}

#[test]
fn a_row_with_no_limit_runs_on_every_eligible_replica_and_no_other() {
    world(async |w| {
        w.apply(row("x").target(Target::NoLimit).requires([("region", "eu")]));
        let _eu = steady(w, ["eu1", "eu2"], in_region("eu")).await;
        let _us = steady(w, ["us"], in_region("us")).await;
        assert_eq!(w.holders("x"), ["eu1", "eu2"]);
    });
}

#[test]
fn a_changed_requires_moves_the_same_row_at_once_even_if_it_is_pinned() {
    world(async |w| {
        let pinned = |region| Options::kinds([Kind::new(KIND).pinned()]).label("region", region);
        w.apply(row("x").requires([("region", "us")]));
        let _fleet = (steady(w, ["us"], pinned("us")).await, steady(w, ["eu"], pinned("eu")).await);
        let before = w.claim("x");
        w.apply(row("x").requires([("region", "eu")]));
        until("it moves", millis(200), || w.holders("x") == ["eu"]).await;
        assert_eq!(w.claim("x").row, before.row);
        assert!(w.app.story("x").contains(&What::Hook(StopReason::Ineligible)));
    });
}

#[test]
fn a_requires_that_the_holder_meets_restarts_nothing() {
    world(async |w| {
        w.apply(row("x"));
        let _eu = steady(w, ["eu"], in_region("eu")).await;
        w.apply(row("x").requires([("region", "eu")]));
        assert_still_for(w, secs(60)).await;
        assert!(!w.app.story("x").contains(&What::Dropped));
    });
}

#[test]
fn a_claim_on_its_way_gets_no_row_that_has_come_to_require_a_label() {
    world(async |w| {
        let a = w.start("a").await;
        a.link.always(Call::Claim, Fate::Answered(secs(1), millis(1)));
        let began = Instant::now();
        w.apply(row("x"));
        sleep(millis(500)).await;
        w.apply(row("x").requires([("region", "eu")]));
        sleep(secs(5)).await;
        assert_eq!((a.link.times(Call::Claim).len(), w.history(began)), (1, vec![]));
    });
}

#[test]
fn rows_that_stop_requiring_a_label_spread_out() {
    world(async |w| {
        declare(w, 0..40, |row, _| row.requires([("region", "eu")]));
        let _fleet =
            (steady(w, ["eu"], in_region("eu")).await, steady(w, ["us"], in_region("us")).await);
        declare(w, 0..40, |row, _| row.requires_nothing());
        settles_within(w, secs(30)).await;
        assert_eq!(counts(w, ["eu", "us"]), [20, 20]);
    });
}

#[test]
fn a_replica_that_is_full_of_rows_that_only_it_can_run_holds_nobody_up() {
    world(async |w| {
        declare(w, 0..60, |row, _| row);
        declare(w, 60..160, |row, _| row.requires([("region", "eu")]));
        let _old =
            (steady(w, ["a"], Options::default()).await, steady(w, ["eu"], in_region("eu")).await);
        let _new = w.launch("b", Options::default());
        settles_within(w, secs(30)).await;
        assert_eq!(counts(w, ["a", "b", "eu"]), [30, 30, 100]);
        assert_still_for(w, secs(200)).await;
    });
}
