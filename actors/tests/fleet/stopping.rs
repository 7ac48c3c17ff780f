//! How an instance stops: its pass is told why, then its hook, and its claim goes last.

use pgfleet_actors::messages::{Declare, Drain, Remove, SetTarget, Suspend};
use pgfleet_actors::model::{MANAGER_KIND, StopReason};
use pgfleet_actors::sim::Step;
use pgfleet_actors::{Event, Kind};
use tokio::time::Instant;

use crate::support::What::*;
use crate::support::*;

/// A running pass meets `cause`, and everyone hears of `reason` in the right order.
fn assert_stops_for(reason: StopReason, cause: impl FnOnce(&World, &Replica)) {
    world(async |w| {
        w.app.passes_wait();
        w.app.hooks_take(secs(2));
        w.apply(row("x"));
        let a = w.start_with("a", Options::scope("eu")).await;
        let (events, token) = (a.record().await, w.claim("x").token);
        sleep(secs(2)).await;
        let began = Instant::now();
        cause(w, &a);
        sleep(millis(2100)).await;
        assert_eq!(w.app.story("x")[2..], [Ended(Some(reason)), Hook(reason), Dropped]);
        let released = w.history(began).remove(0);
        assert_eq!((released.step, released.claim.token), (Step::Released(reason), token));
        assert!(released.at >= w.app.times("x", &Dropped)[0] && released.at >= began + secs(2));
        let stopped =
            |event: &Event| matches!(event, Event::Stopped { reason: own, .. } if *own == reason);
        assert_eq!(events().iter().filter(|(_, event)| stopped(event)).count(), 1);
        assert!(!events().iter().any(|(_, event)| matches!(event, Event::Failed { .. })));
    });
}

#[test]
fn a_removed_row_stops() {
    assert_stops_for(StopReason::Removed, |w, _| w.apply(Remove::new(KIND, "x")));
}

#[test]
fn a_row_that_leaves_the_chain_stops() {
    assert_stops_for(StopReason::Removed, |w, _| w.apply(row("x").scope("us")));
}

#[test]
fn a_suspended_row_stops() {
    assert_stops_for(StopReason::Suspended, |w, _| w.apply(Suspend::new(KIND, "x")));
}

#[test]
fn a_surplus_instance_stops() {
    assert_stops_for(StopReason::Surplus, |w, _| w.apply(SetTarget::new(KIND, "x", 0)));
}

#[test]
fn a_drain_stops_every_instance() {
    assert_stops_for(StopReason::Drain, |_, a| a.tell(Drain));
}

#[test]
fn a_shutdown_stops_every_instance() {
    assert_stops_for(StopReason::Shutdown, |_, a| a.terminate());
}

#[test]
fn a_replica_that_must_stand_by_stops_every_instance() {
    assert_stops_for(StopReason::Standby, |w, _| {
        w.apply(Declare::new(MANAGER_KIND, "eu").target(0))
    });
}

#[test]
fn a_rebalance_cancels_a_long_running_pass_and_its_heir_starts_anew() {
    world(async |w| {
        w.app.passes_wait();
        w.apply(Declare::many(["x", "y"].map(|key| row(key).poll_rate(HOUR))));
        let options = Options::kinds([Kind::new(KIND).long_running()]);
        let _both = (w.start_with("a", options.clone()).await, w.start_with("b", options).await);
        sleep(secs(27)).await;
        let moved = if w.holders("x") == ["b"] { "x" } else { "y" };
        let reason = StopReason::Rebalance;
        let rest = [Ended(Some(reason)), Hook(reason), Dropped, Built("{}".into()), Began];
        assert_eq!(w.app.story(moved)[2..], rest);
    });
}

#[test]
fn a_pass_that_does_not_listen_is_dropped_after_the_drain_timeout() {
    world(async |w| {
        w.app.passes_take(HOUR);
        w.apply(row("x"));
        let _a = w.start("a").await;
        sleep(secs(2)).await;
        w.apply(Remove::new(KIND, "x"));
        assert_within(until("the release", secs(30), || w.claims().is_empty()).await, 25.0..=25.1);
        let reason = StopReason::Removed;
        assert_eq!(w.app.story("x")[2..], [Cut(Some(reason)), Hook(reason), Dropped]);
    });
}

#[test]
fn a_stop_hook_that_hangs_is_dropped_too() {
    world(async |w| {
        w.app.hooks_take(HOUR);
        w.apply(row("x"));
        let _a = w.start("a").await;
        sleep(secs(2)).await;
        w.apply(Suspend::new(KIND, "x"));
        assert_within(until("the release", secs(30), || w.claims().is_empty()).await, 25.0..=25.1);
        assert_eq!(w.app.workers(), 0);
    });
}

#[test]
fn a_row_that_is_declared_again_starts_only_after_its_old_instance() {
    world(async |w| {
        w.app.passes_take(secs(10));
        w.apply(row("x").config(1));
        let _both = (w.start("a").await, w.start("b").await);
        sleep(secs(2)).await;
        w.apply(Remove::new(KIND, "x"));
        w.apply(row("x").config(2));
        sleep(secs(11)).await;
        let reason = StopReason::Removed;
        let rest = [Ended(Some(reason)), Hook(reason), Dropped, Built("2".into()), Began];
        assert_eq!(w.app.story("x")[2..], rest);
    });
}

#[test]
fn a_pass_that_finds_its_claim_lost_stops_its_instance_and_the_row_starts_anew() {
    world(async |w| {
        w.app.on_tick(async |context, nth| {
            if nth == 0 {
                context.cancel(StopReason::ClaimLost);
            }
            Ok(())
        });
        w.apply(row("x"));
        let _a = w.start("a").await;
        let first = w.claim("x").token;
        sleep(secs(3)).await;
        assert_eq!(
            w.app.story("x")[3..6],
            [Hook(StopReason::ClaimLost), Dropped, Built("{}".into())]
        );
        assert!(w.claim("x").token > first);
    });
}

#[test]
fn a_claim_that_vanished_is_noticed_by_the_next_full_reading() {
    world(async |w| {
        w.app.passes_wait();
        w.apply(row("x"));
        let _a = w.start("a").await;
        sleep(secs(2)).await;
        w.app.revoke(w.claim("x").token);
        until("it runs again", secs(335), || w.app.ticks("x").len() == 2).await;
        assert_eq!(w.app.story("x")[3..5], [Hook(StopReason::ClaimLost), Dropped]);
    });
}

#[test]
fn a_locked_claim_is_released_when_its_transaction_ends_and_holds_no_other_up() {
    world(async |w| {
        w.apply(Declare::many([row("x"), row("y")]));
        let a = w.start("a").await;
        let fence = w.db.fence_out_of_reach(w.claim("x").token).unwrap();
        a.tell(Drain);
        sleep(secs(3)).await;
        assert_eq!((w.holders("x").len(), w.holders("y").len()), (1, 0));
        assert!(fence.commit());
        until("the release", millis(300), || w.claims().is_empty()).await;
    });
}
