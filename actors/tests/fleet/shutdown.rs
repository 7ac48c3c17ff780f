//! Draining and shutting down.

use pgfleet_actors::messages::{Declare, Drain, Subscribe};
use pgfleet_actors::model::StopReason;
use pgfleet_actors::{Error, Event, Health, ManagerConfig, ReplicaState};
use tokio::time::Instant;

use crate::support::*;

/// Runs a row for each time, whose passes take that many seconds.
async fn busy_for(w: &World, times: &[&str], options: Options) -> Replica {
    w.app.on_tick(async |context, _| {
        sleep(secs(context.claim().key.parse().unwrap())).await;
        Ok(())
    });
    w.apply(Declare::many(times.iter().map(|time| row(time))));
    let replica = w.start_with("a", options).await;
    sleep(secs(1)).await;
    replica
}

#[test]
fn idle_rows_go_at_once_busy_ones_as_they_end_and_the_rest_at_the_deadline() {
    world(async |w| {
        let a = busy_for(w, &["0", "10", "3600"], Options::default()).await;
        let _b = w.start("b").await;
        let began = Instant::now();
        assert_eq!(a.shut_down().await, Ok(()));
        assert_within(began.elapsed(), 25.0..=25.1);
        sleep(millis(100)).await;
        let moves = w.moves(began);
        for (moved, expected) in moves.iter().zip([0.0..=0.1, 9.0..=10.1, 25.0..=25.1]) {
            assert_within(*moved - began, expected);
        }
        assert_eq!((moves.len(), a.health.get()), (3, Health::Stopped));
        assert_eq!(w.app.story("3600")[2], What::Cut(Some(StopReason::Shutdown)));
    });
}

#[test]
fn a_shutdown_renews_while_it_drains() {
    world(async |w| {
        let config = ManagerConfig::default().drain_timeout(secs(200));
        let a = busy_for(w, &["150"], Options { config, ..Options::default() }).await;
        let _b = w.start("b").await;
        assert_eq!(a.shut_down().await, Ok(()));
        assert_eq!(w.app.story("150")[2], What::Ended(Some(StopReason::Shutdown)));
    });
}

#[test]
fn a_shutdown_with_the_database_gone_ends_by_its_deadline_and_says_what_is_left() {
    for fate in [Fate::Refused, Fate::Swallowed] {
        for (times, limit) in [(["0", "1"], 11.1), (["0", "3600"], 27.1)] {
            world(async |w| {
                let a = busy_for(w, &times, Options::default()).await;
                a.link.cut(fate);
                let began = Instant::now();
                assert_eq!(a.shut_down().await, Err(Error::Unreleased(2)));
                assert_within(began.elapsed(), 0.0..=limit);
                assert_eq!(w.app.workers(), 0);
            });
        }
    }
}

#[test]
fn a_shutdown_rides_out_a_short_outage() {
    world(async |w| {
        let a = busy_for(w, &["0"], Options::default()).await;
        a.link.cut(Fate::Refused);
        a.terminate();
        sleep(secs(3)).await;
        a.link.heal();
        assert_eq!((a.ended().await, w.db.claims()), (Ok(()), vec![]));
    });
}

#[test]
fn a_shutdown_goes_on_for_as_long_as_claims_are_being_released() {
    world(async |w| {
        w.apply(Declare::many((0..16_000).map(|n| row(&n.to_string()).poll_rate(HOUR))));
        let a = w.start("a").await;
        sleep(secs(20)).await;
        a.link.always(Call::Release, Fate::Answered(secs(4), millis(1)));
        assert_eq!((a.shut_down().await, w.db.claims()), (Ok(()), vec![]));
    });
}

#[test]
fn a_shutdown_with_too_many_claims_to_release_in_time_still_gives_its_lease_back() {
    world(async |w| {
        w.apply(Declare::many((0..16_000).map(|n| row(&n.to_string()).poll_rate(HOUR))));
        let a = w.start("a").await;
        sleep(secs(20)).await;
        a.link.plan(|call| match call {
            Call::Release => Fate::Answered(secs(9), millis(1)),
            Call::Leave => Fate::Answered(secs(1), millis(1)),
            _ => FINE,
        });
        assert_eq!((a.shut_down().await, w.db.claims()), (Ok(()), vec![]));
    });
}

#[test]
fn a_shutdown_at_any_moment_of_the_start_leaves_no_claim() {
    for delay in 0..8 {
        world(async |w| {
            w.apply(row("x"));
            let a = w.launch("a", Options::default());
            sleep(millis(delay)).await;
            assert_eq!((a.shut_down().await, w.db.claims()), (Ok(()), vec![]));
        });
    }
}

#[test]
fn the_events_end_with_the_fleet() {
    world(async |w| {
        let a = w.start("a").await;
        let mut events = a.send(Subscribe).await.unwrap();
        a.shut_down().await.unwrap();
        assert_eq!(events.recv().await, Some(Event::State(ReplicaState::Draining)));
        assert_eq!(events.recv().await, Some(Event::Health(Health::Stopped)));
        assert_eq!(events.recv().await, None);
    });
}

#[test]
fn a_drained_replica_claims_no_more_even_under_a_new_lease_but_still_answers() {
    world(async |w| {
        let a = busy_for(w, &["5"], Options::default()).await;
        assert_eq!((a.send(Drain).await, w.db.claims()), (Ok(()), vec![]));
        let began = Instant::now();
        a.link.cut(Fate::Refused);
        sleep(secs(60)).await;
        a.link.heal();
        sleep(secs(60)).await;
        assert_eq!(a.send(row("0")).await, Ok(1));
        sleep(secs(60)).await;
        assert_eq!((w.moves(began), w.db.claims()), (vec![], vec![]));
        let status = a.status().await;
        assert_eq!((status.state, status.health), (ReplicaState::Draining, Health::Healthy));
    });
}

#[test]
fn a_replica_can_be_drained_through_the_database() {
    world(async |w| {
        let a = busy_for(w, &["0"], Options::default()).await;
        let _b = w.start("b").await;
        w.db.ask_to_drain("a");
        until("b takes over", millis(200), || w.holders("0") == ["b"]).await;
        assert_eq!(a.status().await.state, ReplicaState::Draining);
    });
}
