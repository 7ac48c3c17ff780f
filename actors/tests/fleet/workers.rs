//! Building and rebuilding workers, and the limit on concurrent passes.

use std::time::Duration;

use pgfleet_actors::messages::{Declare, Drain, Wake};
use pgfleet_actors::model::StopReason::{self, ConfigChanged};
use pgfleet_actors::{Event, Kind};

use crate::support::What::*;
use crate::support::*;

fn refuse_bad_configs(w: &World) {
    w.app.on_build(async |context, _| match context.config() {
        "\"bad\"" => Err("the config is bad".into()),
        _ => Ok(()),
    });
}

#[test]
fn a_changed_config_rebuilds_the_worker_between_two_ticks() {
    world(async |w| {
        w.app.passes_take(secs(4));
        w.apply(row("x").poll_rate(secs(10)).config(1));
        let _a = w.start("a").await;
        let claim = w.claim("x");
        sleep(secs(2)).await;
        w.apply(row("x").config(2));
        sleep(secs(1)).await;
        w.apply(row("x").config(3));
        sleep(secs(9)).await;
        let first = [Built("1".into()), Began, Ended(None), Hook(ConfigChanged), Dropped];
        assert_eq!(w.app.story("x"), [&first[..], &[Built("3".into()), Began]].concat());
        assert_gaps(&w.app.ticks("x"), &[10.0], 0.0);
        assert_eq!(w.claim("x"), claim);
    });
}

#[test]
fn a_changed_config_cancels_a_long_running_pass() {
    world(async |w| {
        w.app.passes_wait();
        w.apply(row("x").poll_rate(HOUR).config(1));
        let a = w.start_with("a", Options::kinds([Kind::new(KIND).long_running()])).await;
        sleep(secs(100)).await;
        w.apply(row("x").config(2));
        sleep(millis(100)).await;
        let rest =
            [Ended(Some(ConfigChanged)), Hook(ConfigChanged), Dropped, Built("2".into()), Began];
        assert_eq!(w.app.story("x")[2..], rest);
        assert_eq!(a.status().await.instances[0].failures, 0);
    });
}

#[test]
fn a_bad_config_fails_alone_and_recovers_as_soon_as_it_is_corrected() {
    world(async |w| {
        refuse_bad_configs(w);
        w.apply(row("x").config("bad"));
        w.apply(row("y"));
        let a = w.start("a").await;
        sleep(secs(100)).await;
        assert_eq!(w.db.last_error(w.claim("x").row, 0).as_deref(), Some("the config is bad"));
        assert_gaps(&w.app.times("x", &BuildFailed), &[1.0, 2.0, 4.0, 8.0, 16.0, 32.0], 0.1);
        assert_gaps(&w.app.ticks("y"), &[1.0; 98], 0.0);
        w.apply(row("x").config("good"));
        until("it ticks", millis(100), || !w.app.ticks("x").is_empty()).await;
        assert_eq!(a.status().await.instances[0].failures, 0);
    });
}

#[test]
fn a_bad_config_of_a_slow_row_shows_at_once_and_leaves_its_cadence_alone() {
    world(async |w| {
        refuse_bad_configs(w);
        w.apply(row("x").poll_rate(secs(600)));
        let a = w.start("a").await;
        sleep(secs(10)).await;
        w.apply(row("x").config("bad"));
        sleep(millis(100)).await;
        assert_eq!(a.status().await.instances[0].failures, 1);
        sleep(secs(100)).await;
        w.apply(row("x").config("good"));
        sleep(millis(100)).await;
        assert_eq!(a.status().await.instances[0].failures, 0);
        sleep(secs(500)).await;
        assert_gaps(&w.app.ticks("x"), &[600.0], 0.0);
    });
}

#[test]
fn passes_beyond_the_concurrency_limit_wait_their_turn() {
    world(async |w| {
        w.app.passes_take(secs(1));
        w.apply(Declare::many((0..10).map(|n| row(&n.to_string()))));
        w.apply(Declare::new("free", "free").poll_rate(secs(2)));
        let kinds = [Kind::new(KIND).concurrency(2), Kind::new("free")];
        let _a = w.start_with("a", Options::kinds(kinds)).await;
        sleep(secs(101)).await;
        let (mut running, mut most) = (0, 0);
        for note in w.app.notes().iter().filter(|note| &*note.kind == KIND) {
            running += i32::from(note.what == Began) - i32::from(note.what == Ended(None));
            most = most.max(running);
        }
        assert_eq!(most, 2);
        assert!((0..10).all(|n| (19..=21).contains(&w.app.ticks(&n.to_string()).len())));
        assert_gaps(&w.app.ticks("free"), &[2.0; 49], 0.0);
    });
}

#[test]
fn waiting_for_a_turn_counts_neither_for_the_time_out_nor_against_a_drain() {
    world(async |w| {
        w.app.passes_take(secs(4));
        w.apply(Declare::many((0..5).map(|n| row(&n.to_string()))));
        let kind = Kind::new(KIND).concurrency(1).timeout(secs(5));
        let a = w.start_with("a", Options::kinds([kind])).await;
        sleep(secs(42)).await;
        assert!(a.status().await.instances.iter().all(|instance| instance.failures == 0));
        a.tell(Drain);
        sleep(millis(100)).await;
        assert_eq!(w.claims().len(), 1);
    });
}

#[test]
fn a_build_that_hangs_is_reported_and_gives_way_to_a_new_config() {
    world(async |w| {
        w.app.on_build(async |context, _| match context.config() {
            "2" => std::future::pending().await,
            _ => Ok(()),
        });
        w.apply(row("x").config(1));
        let a = w.start("a").await;
        let events = a.record().await;
        sleep(millis(2500)).await;
        w.apply(row("x").config(2));
        sleep(secs(70)).await;
        assert!(events().iter().any(|(_, event)| matches!(event, Event::Overlong { .. })));

        let ticks = w.app.ticks("x").len();
        w.apply(row("x").config(3));
        until("it ticks again", secs(30), || w.app.ticks("x").len() > ticks).await;
    });
}

#[test]
fn a_fast_row_whose_new_config_is_bad_waits_out_its_backoff() {
    world(async |w| {
        refuse_bad_configs(w);
        w.apply(row("x").poll_rate(millis(100)));
        let _a = w.start("a").await;
        sleep(secs(1)).await;
        w.apply(row("x").config("bad"));
        sleep(secs(5)).await;
        assert_gaps(&w.app.times("x", &BuildFailed), &[1.0, 2.0], 0.1);
    });
}

/// The constructor hangs from its call number `first` on, until the row has the config 2.
fn hang_from_build(w: &World, first: usize) {
    w.app.on_build(move |context, nth| async move {
        if nth >= first && context.config() != "2" {
            std::future::pending::<()>().await;
        }
        Ok(())
    });
}

async fn assert_a_new_config_ticks(w: &World) {
    let ticks = w.app.ticks("x").len();
    w.apply(row("x").config(2));
    until("it ticks", secs(26), || w.app.ticks("x").len() > ticks).await;
    assert!(w.app.story("x").contains(&Built("2".into())));
}

#[test]
fn a_constructor_that_hangs_on_the_first_config_gives_way_and_the_tick_is_not_lost() {
    for poll_rate in [secs(1), HOUR] {
        world(async |w| {
            hang_from_build(w, 0);
            w.apply(row("x").poll_rate(poll_rate).config(1));
            let _a = w.start("a").await;
            sleep(secs(5)).await;
            assert_a_new_config_ticks(w).await;
        });
    }
}

#[test]
fn a_constructor_that_hangs_after_a_panic_gives_way() {
    world(async |w| {
        hang_from_build(w, 1);
        w.app.on_tick(async |_, nth| if nth == 0 { panic!("oops") } else { Ok(()) });
        w.apply(row("x").config(1));
        let _a = w.start("a").await;
        sleep(secs(5)).await;
        assert_a_new_config_ticks(w).await;
    });
}

#[test]
fn a_constructor_that_hangs_after_a_time_out_gives_way() {
    world(async |w| {
        hang_from_build(w, 1);
        w.app.passes_take(HOUR);
        w.apply(row("x").config(1));
        let _a = w.start_with("a", Options::kinds([Kind::new(KIND).timeout(secs(100))])).await;
        sleep(secs(105)).await;
        assert_a_new_config_ticks(w).await;
    });
}

#[test]
fn a_long_running_kind_whose_constructor_hangs_is_reported_and_has_not_recovered() {
    world(async |w| {
        w.app.on_build(async |_, nth| match nth {
            0 => Err("refused".into()),
            _ => {
                sleep(secs(200)).await;
                Ok(())
            }
        });
        w.app.passes_wait();
        w.apply(row("x"));
        let a = w.start_with("a", Options::kinds([Kind::new(KIND).long_running()])).await;
        let events = a.record().await;
        sleep(secs(190)).await;
        let overlong = events().into_iter().filter(|(_, e)| matches!(e, Event::Overlong { .. }));
        assert_eq!((overlong.count(), a.status().await.instances[0].failures), (1, 1));
        sleep(secs(120)).await;
        assert_eq!(a.status().await.instances[0].failures, 0);
    });
}

fn builds_take(w: &World, duration: Duration) {
    w.app.on_build(move |_, _| async move {
        sleep(duration).await;
        Ok(())
    });
}

#[test]
fn a_build_and_its_tick_each_have_the_whole_time_out() {
    world(async |w| {
        builds_take(w, secs(4));
        w.app.passes_take(secs(4));
        w.apply(row("x").poll_rate(HOUR));
        let a = w.start_with("a", Options::kinds([Kind::new(KIND).timeout(secs(5))])).await;
        sleep(secs(10)).await;
        assert_eq!(w.app.story("x"), [Built("{}".into()), Began, Ended(None)]);
        assert_eq!(a.status().await.instances[0].failures, 0);
    });
}

#[test]
fn a_build_past_the_time_out_is_a_failed_pass() {
    world(async |w| {
        builds_take(w, secs(6));
        w.apply(row("x").poll_rate(HOUR));
        let a = w.start_with("a", Options::kinds([Kind::new(KIND).timeout(secs(5))])).await;
        sleep(secs(100)).await;
        let instance = &a.status().await.instances[0];
        assert_eq!((instance.ticks, instance.failures, instance.busy), (1, 1, false));
        assert_eq!(w.db.last_error(w.claim("x").row, 0).as_deref(), Some("timed out after 5s"));
    });
}

#[test]
fn a_build_and_its_tick_take_one_turn_under_the_concurrency_limit() {
    world(async |w| {
        builds_take(w, secs(2));
        w.app.passes_take(secs(3));
        w.apply(Declare::many((0..4).map(|n| row(&n.to_string()).poll_rate(HOUR))));
        let _a = w.start_with("a", Options::kinds([Kind::new(KIND).concurrency(1)])).await;
        sleep(secs(30)).await;
        let times = |what: What| -> Vec<_> {
            w.app.notes().iter().filter(|note| note.what == what).map(|note| note.at).collect()
        };
        assert_gaps(&times(Began), &[5.0; 3], 0.0);
        assert_eq!(times(Built("{}".into())), times(Began));
    });
}

#[test]
fn a_wake_whose_worker_cannot_be_built_is_answered_by_the_failure() {
    world(async |w| {
        refuse_bad_configs(w);
        w.apply(row("x").poll_rate(HOUR).config("bad"));
        let a = w.start("a").await;
        sleep(secs(10)).await;
        w.apply(Wake::new(KIND, "x"));
        sleep(secs(100)).await;
        a.shut_down().await.unwrap();
        let _b = w.start("b").await;
        sleep(secs(100)).await;
        assert_eq!(w.app.story("x"), [BuildFailed, BuildFailed]);
    });
}

#[test]
fn a_wake_that_comes_during_a_build_is_answered_by_the_tick_after_it() {
    world(async |w| {
        builds_take(w, secs(10));
        w.apply(row("x").poll_rate(HOUR));
        let a = w.start("a").await;
        sleep(secs(5)).await;
        w.apply(Wake::new(KIND, "x"));
        sleep(secs(100)).await;
        a.shut_down().await.unwrap();
        let _b = w.start("b").await;
        sleep(secs(100)).await;
        assert_eq!(w.app.ticks("x").len(), 1);
    });
}

#[test]
fn a_worker_that_is_told_to_stop_while_it_is_built_gets_its_hook_and_no_tick() {
    world(async |w| {
        builds_take(w, secs(10));
        w.apply(row("x"));
        let a = w.start("a").await;
        sleep(secs(5)).await;
        let instance = &a.status().await.instances[0];
        assert_eq!((instance.ticks, instance.busy), (0, true));
        a.shut_down().await.unwrap();
        assert_eq!(w.app.story("x"), [Built("{}".into()), Hook(StopReason::Shutdown), Dropped]);
    });
}

#[test]
fn a_failed_build_ahead_of_the_tick_is_retried_by_the_next_holder_and_owes_no_tick() {
    world(async |w| {
        w.app.on_build(async |_, nth| if nth == 1 { Err("refused".into()) } else { Ok(()) });
        w.apply(row("x").poll_rate(secs(600)).config(1));
        let a = w.start("a").await;
        sleep(secs(10)).await;
        w.apply(row("x").config(2));
        sleep(millis(200)).await;
        assert_eq!(a.status().await.instances[0].failures, 1);
        a.shut_down().await.unwrap();
        let b = w.start("b").await;
        sleep(secs(5)).await;
        assert_eq!((b.status().await.instances[0].failures, w.app.ticks("x").len()), (0, 1));
        sleep(secs(600)).await;
        assert_gaps(&w.app.ticks("x"), &[600.0], 0.001);
    });
}
