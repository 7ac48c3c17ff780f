//! The lease: renewing it, stopping before it expires, and taking a new one.

use pgfleet_actors::model::StopReason::LeaseLost;
use pgfleet_actors::sim::Step;
use pgfleet_actors::{Event, Health, ReplicaState};
use tokio::time::Instant;
use tracing::Level;

use crate::support::What::*;
use crate::support::*;

/// `a` runs the row `x` and has just renewed; `b` waits for it.
async fn holder_and_peer(w: &World) -> (Replica, Replica) {
    w.apply(row("x"));
    let (a, b) = (w.start("a").await, w.start("b").await);
    until("a renews", secs(12), || !a.link.times(Call::Renew).is_empty()).await;
    (a, b)
}

/// Each pass is polled ten times a second, and never ends.
fn passes_spin(w: &World) {
    w.app.on_tick(async |_, _| {
        loop {
            sleep(millis(100)).await;
        }
    });
}

#[test]
fn a_lease_is_renewed_every_third_of_its_ttl() {
    world(async |w| {
        let a = w.start("a").await;
        sleep(secs(300)).await;
        assert_gaps(&a.link.times(Call::Renew), &[10.0; 25], 0.1);
    });
}

#[test]
fn one_failed_renewal_stops_nothing() {
    for fate in [Fate::Refused, Fate::Swallowed, Fate::ReplyLost, Fate::Late(secs(40))] {
        world(async |w| {
            let (a, _b) = holder_and_peer(w).await;
            let began = Instant::now();
            a.link.once(Call::Renew, fate);
            sleep(secs(90)).await;
            assert_eq!(w.history(began), []);
            assert_gaps(&w.app.ticks("x"), &[1.0; 95], 0.0);
        });
    }
}

#[test]
fn a_holder_that_is_cut_off_stops_its_passes_before_its_lease_expires() {
    for fate in [Fate::Refused, Fate::Swallowed] {
        world(async |w| {
            passes_spin(w);
            let (a, _b) = holder_and_peer(w).await;
            let renewed = a.link.times(Call::Renew)[0];
            a.link.cut(fate);
            until("b takes over", secs(32), || w.holders("x") == ["b"]).await;
            assert_eq!(w.app.story("x")[2..5], [Cut(Some(LeaseLost)), Hook(LeaseLost), Dropped]);
            assert_within(w.app.times("x", &Dropped)[0] - renewed, 27.0..=27.01);
        });
    }
}

#[test]
fn a_pass_is_told_three_seconds_before_it_would_be_dropped() {
    world(async |w| {
        w.app.passes_wait();
        let (a, _b) = holder_and_peer(w).await;
        let renewed = a.link.times(Call::Renew)[0];
        a.link.cut(Fate::Swallowed);
        sleep(secs(29)).await;
        assert_within(w.app.times("x", &Ended(Some(LeaseLost)))[0] - renewed, 24.0..=24.01);
    });
}

#[test]
fn passes_stop_before_expiry_while_every_renewal_fails_and_a_stop_hook_hangs() {
    world(async |w| {
        w.app.hooks_take(HOUR);
        w.app.on_tick(async |context, _| {
            sleep(if &*context.claim().key == "busy" { HOUR } else { secs(0) }).await;
            Ok(())
        });
        w.apply(row("busy"));
        let (a, _b) = holder_and_peer(w).await;
        let renewed = a.link.times(Call::Renew)[0];
        a.link.always(Call::Renew, Fate::Refused);
        sleep(secs(29)).await;
        for key in ["x", "busy"] {
            assert_within(w.app.times(key, &Dropped)[0] - renewed, 24.0..=28.01);
        }
    });
}

#[test]
fn a_slow_reply_to_a_renewal_is_not_trusted_past_the_stored_expiry() {
    world(async |w| {
        passes_spin(w);
        let (a, _b) = holder_and_peer(w).await;
        a.link.once(Call::Renew, Fate::Answered(secs(0), millis(4900)));
        until("the slow renewal", secs(12), || a.link.times(Call::Renew).len() == 2).await;
        a.link.cut(Fate::Swallowed);
        sleep(secs(35)).await;
        assert_within(w.app.times("x", &Dropped)[0] - a.link.times(Call::Renew)[1], 27.0..=27.01);
    });
}

#[test]
fn a_replica_rejoins_under_a_new_lease_and_with_new_tokens() {
    world(async |w| {
        w.apply(row("x"));
        let a = w.start("a").await;
        let (old, events) = (w.claim("x"), a.record().await);
        a.link.cut(Fate::Refused);
        sleep(secs(100)).await;
        assert_eq!((a.status().await.state, w.app.workers()), (ReplicaState::Joining, 0));
        a.link.heal();
        until("it runs again", secs(12), || w.app.workers() == 1).await;
        let new = w.claim("x");
        assert!(new.lease > old.lease && new.token > old.token && w.db.fence(old.token).is_none());
        let states = events().into_iter().filter(|(_, event)| matches!(event, Event::State(_)));
        let expected = [ReplicaState::Joining, ReplicaState::Active].map(Event::State);
        assert_eq!(states.map(|(_, event)| event).collect::<Vec<_>>(), expected);
    });
}

#[test]
fn a_holder_that_was_frozen_past_its_ttl_polls_no_pass_again_and_rejoins() {
    world(async |w| {
        passes_spin(w);
        let (a, _b) = holder_and_peer(w).await;
        a.freeze();
        until("b takes over", secs(32), || w.holders("x") == ["b"]).await;
        sleep(secs(5)).await;
        a.thaw();
        sleep(secs(1)).await;
        assert_eq!(w.app.times("x", &Hook(LeaseLost)).len(), 1);
        let status = a.status().await;
        assert_eq!((status.state, status.instances.len()), (ReplicaState::Active, 0));
    });
}

#[test]
fn a_pass_stops_in_time_even_if_the_actors_are_late() {
    world(async |w| {
        passes_spin(w);
        let (a, _b) = holder_and_peer(w).await;
        sleep(millis(10)).await;
        a.stall();
        until("b takes over", secs(32), || w.holders("x") == ["b"]).await;
        let cut = w.app.times("x", &Cut(Some(LeaseLost)))[0];
        assert_within(cut - a.link.times(Call::Renew)[0], 27.0..=27.11);
    });
}

#[test]
fn a_pass_of_ten_ttls_runs_once() {
    world(async |w| {
        w.app.passes_take(secs(300));
        let began = Instant::now();
        let _both = holder_and_peer(w).await;
        until("it ends", secs(300), || w.app.story("x").len() > 2).await;
        assert_eq!(w.app.story("x")[..3], [Built("{}".into()), Began, Ended(None)]);
        assert_eq!(w.moves(began).len(), 1);
    });
}

#[test]
fn a_replica_that_restarts_under_its_name_waits_for_its_old_lease() {
    world(async |w| {
        w.apply(row("x"));
        let old = w.start("a").await;
        let (began, token) = (Instant::now(), w.claim("x").token);
        old.crash();
        let _new = w.start("a").await;
        assert_within(
            until("a new claim", secs(32), || !w.moves(began).is_empty()).await,
            29.9..=32.0,
        );
        assert_eq!(w.history(began)[0].step, Step::Expired);
        assert!(w.db.fence(token).is_none());
    });
}

#[test]
fn actors_that_are_blocked_for_most_of_a_minute_cost_no_lease() {
    world(async |w| {
        let (a, _b) = holder_and_peer(w).await;
        let began = Instant::now();
        a.block_actors();
        sleep(secs(55)).await;
        a.thaw();
        sleep(secs(60)).await;
        assert_eq!(w.history(began), []);
        assert_gaps(&a.link.times(Call::Renew), &[10.0; 10], 0.1);
    });
}

#[test]
fn actors_that_stay_blocked_lose_their_rows_and_fail_the_probe_until_they_run_again() {
    world(async |w| {
        passes_spin(w);
        let (a, _b) = holder_and_peer(w).await;
        sleep(millis(10)).await;
        a.block_actors();
        assert_within(until("b takes over", HOUR, || w.holders("x") == ["b"]).await, 75.0..=92.0);
        assert_eq!(a.health.get(), Health::Stalled);
        a.thaw();
        sleep(secs(1)).await;
        let status = a.status().await;
        assert_eq!((status.state, status.health), (ReplicaState::Active, Health::Healthy));
        assert!(logs::take(Level::WARN).iter().any(|line| line.contains("was blocked")));
    });
}
