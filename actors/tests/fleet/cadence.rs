//! When a healthy instance ticks.

use pgfleet_actors::Kind;
use pgfleet_actors::messages::{Declare, SetPollRate};
use tokio::time::Instant;

use crate::support::*;

/// How long after the start each of 200 rows first ticks, in order.
async fn first_ticks(w: &World, kind: Kind, poll_rate: std::time::Duration) -> Vec<f64> {
    w.apply(Declare::many((0..200).map(|n| row(&n.to_string()).poll_rate(poll_rate))));
    let began = Instant::now();
    let _a = w.start_with("a", Options::kinds([kind])).await;
    sleep(secs(11).min(poll_rate * 2)).await;
    let mut firsts: Vec<_> = (0..200).map(|n| w.app.ticks(&n.to_string())[0] - began).collect();
    firsts.sort();
    firsts.iter().map(|first| first.as_secs_f64()).collect()
}

#[track_caller]
fn assert_spread_over(firsts: &[f64], window: f64) {
    let is_near =
        |nth: usize, part: f64| (firsts[nth] - 0.005 - window * part).abs() < window * 0.15;
    assert!(is_near(0, 0.0) && is_near(100, 0.5) && is_near(199, 1.0), "{firsts:?}");
    assert!(firsts[199] <= window + 0.01, "{firsts:?}");
}

#[test]
fn an_idle_instance_makes_3600_ticks_in_an_hour_and_they_cost_nothing() {
    world(async |w| {
        w.apply(row("x"));
        let a = w.start("a").await;
        sleep(secs(1)).await;
        let before = w.app.ticks("x").len();
        sleep(HOUR).await;
        assert_eq!(w.app.ticks("x").len() - before, 3600);
        assert_gaps(&w.app.ticks("x"), &[1.0; 3600], 0.0);
        assert_eq!((a.link.times(Call::Report), a.link.times(Call::Claim).len()), (vec![], 1));
    });
}

#[test]
fn ticks_keep_to_absolute_deadlines_however_long_they_take() {
    world(async |w| {
        w.app.passes_take(millis(700));
        w.apply(row("x"));
        let _a = w.start("a").await;
        sleep(secs(102)).await;
        let ticks = w.app.ticks("x");
        assert_eq!(ticks[100] - ticks[0], secs(100));
    });
}

#[test]
fn missed_ticks_are_skipped_and_never_overlap() {
    world(async |w| {
        w.app.on_tick(async |_, nth| {
            sleep(millis(if nth == 1 { 3500 } else { 0 })).await;
            Ok(())
        });
        w.apply(row("x"));
        let _a = w.start("a").await;
        sleep(secs(10)).await;
        assert_gaps(&w.app.ticks("x"), &[1.0, 4.0, 1.0, 1.0], 0.0);
    });
}

#[test]
fn a_freeze_is_followed_by_no_burst() {
    world(async |w| {
        w.apply(row("x"));
        let a = w.start("a").await;
        sleep(secs(2)).await;
        a.freeze();
        sleep(secs(8)).await;
        let before = w.app.ticks("x").len();
        a.thaw();
        sleep(millis(1999)).await;
        assert!((2..=3).contains(&(w.app.ticks("x").len() - before)));
    });
}

#[test]
fn the_fastest_row_ticks_every_millisecond() {
    world(async |w| {
        w.apply(row("x").poll_rate(millis(1)));
        let _a = w.start("a").await;
        let before = w.app.ticks("x").len();
        sleep(secs(1)).await;
        assert!((w.app.ticks("x").len() - before).abs_diff(1000) <= 1);
    });
}

#[test]
fn first_ticks_are_spread_over_a_second() {
    world(async |w| assert_spread_over(&first_ticks(w, KIND.into(), HOUR).await, 1.0));
}

#[test]
fn first_ticks_are_spread_over_a_shorter_poll_rate() {
    world(async |w| assert_spread_over(&first_ticks(w, KIND.into(), millis(200)).await, 0.2));
}

#[test]
fn first_ticks_are_spread_over_the_start_window_of_their_kind() {
    let kind = Kind::new(KIND).start_window(secs(10));
    world(async |w| assert_spread_over(&first_ticks(w, kind, HOUR).await, 10.0));
}

#[test]
fn the_first_ticks_of_a_large_kind_come_a_few_together_all_over_the_window() {
    world(async |w| {
        w.apply(Declare::many((0..4000).map(|n| row(&n.to_string()).poll_rate(HOUR))));
        let (began, _a) = (Instant::now(), w.start("a").await);
        sleep(secs(2)).await;
        let mut tenths = [0; 11];
        for note in w.app.notes().iter().filter(|note| note.what == What::Began) {
            tenths[(note.at - began).as_millis() as usize / 100] += 1;
        }
        assert_eq!(tenths.iter().sum::<u32>(), 4000);
        assert!(tenths[..10].iter().all(|ticks| (200..600).contains(ticks)), "{tenths:?}");
    });
}

#[test]
fn a_changed_poll_rate_applies_live_and_counts_from_the_last_tick() {
    world(async |w| {
        w.apply(row("x").poll_rate(HOUR));
        let a = w.start("a").await;
        sleep(secs(3)).await;
        assert_eq!(a.send(SetPollRate::new(KIND, "x", secs(10))).await, Ok(1));
        sleep(secs(22)).await;
        w.apply(SetPollRate::new(KIND, "x", secs(40)));
        sleep(secs(80)).await;
        assert_gaps(&w.app.ticks("x"), &[10.0, 10.0, 40.0, 40.0], 0.0);
        assert_eq!(w.app.times("x", &What::Built("{}".into())).len(), 1);
    });
}

#[test]
fn a_slow_row_keeps_its_cadence_through_frequent_deploys() {
    world(async |w| {
        w.apply(row("x").poll_rate(secs(600)));
        let mut old = w.start("first").await;
        for n in 0..27 {
            sleep(secs(70)).await;
            let new = w.start(&n.to_string()).await;
            std::mem::replace(&mut old, new).shut_down().await.unwrap();
        }
        let ticks = w.app.ticks("x");
        assert_eq!(ticks.len(), 4);
        assert_gaps(&ticks, &[600.0; 3], 0.0);
    });
}

#[test]
fn a_slow_row_keeps_its_cadence_through_a_crash() {
    world(async |w| {
        w.apply(row("x").poll_rate(secs(60)));
        let (a, _b) = (w.start("a").await, w.start("b").await);
        sleep(secs(65)).await;
        a.crash();
        sleep(secs(120)).await;
        assert_gaps(&w.app.ticks("x"), &[60.0; 3], 0.0);
    });
}

#[test]
fn an_overdue_slow_row_runs_at_once() {
    world(async |w| {
        w.apply(row("x").poll_rate(HOUR));
        let a = w.start("a").await;
        sleep(secs(2)).await;
        a.shut_down().await.unwrap();
        sleep(HOUR * 2).await;
        let _b = w.start_with("b", Options::kinds([Kind::new(KIND).start_window(HOUR)])).await;
        assert_eq!(w.app.ticks("x").len(), 2);
    });
}

#[test]
fn a_slow_row_whose_pass_was_cut_off_runs_again_on_its_next_holder() {
    world(async |w| {
        w.app.passes_wait();
        w.apply(row("x").poll_rate(HOUR));
        let (a, _b) = (w.start("a").await, w.start("b").await);
        sleep(secs(2)).await;
        a.shut_down().await.unwrap();
        until("it runs again", secs(2), || w.app.ticks("x").len() == 2).await;
    });
}
