//! The manager row, and the replicas that stand by.

use pgfleet_actors::messages::{Declare, Reconcile, Remove, Resume, SetTarget, Suspend};
use pgfleet_actors::model::MANAGER_KIND;
use pgfleet_actors::{Error, ReplicaState};
use tokio::time::Instant;

use crate::support::*;

/// `a` manages and holds the row `x`; `b` stands by.
async fn with_a_standby(w: &World) -> (Replica, Replica) {
    w.apply(Declare::many([Declare::new(MANAGER_KIND, "").target(1), row("x")]));
    (w.start("a").await, w.start("b").await)
}

#[test]
fn a_standby_only_retries_at_retry_delay_and_renews() {
    world(async |w| {
        let (_a, b) = with_a_standby(w).await;
        let began = Instant::now();
        for n in 0..30 {
            w.apply(row(&n.to_string()).poll_rate(HOUR));
            sleep(secs(10)).await;
        }
        assert_eq!(b.status().await.state, ReplicaState::Standby);
        let waits = gaps(&b.link.times(Call::ClaimManager));
        assert!(waits.len() >= 10 && waits.iter().all(|wait| (27.0..=30.005).contains(wait)));
        let calls = b.link.calls_since(began);
        assert!(calls.iter().all(|call| matches!(call, Call::Renew | Call::ClaimManager)));
    });
}

#[test]
fn a_standby_takes_over_after_a_shutdown() {
    world(async |w| {
        let (a, b) = with_a_standby(w).await;
        a.shut_down().await.unwrap();
        until("b takes over", secs(31), || w.holders("x") == ["b"]).await;
        assert_eq!(b.status().await.state, ReplicaState::Active);
    });
}

#[test]
fn a_standby_sweeps_and_takes_over_after_a_crash() {
    world(async |w| {
        let (a, _b) = with_a_standby(w).await;
        sleep(secs(15)).await;
        a.crash();
        until("b takes over", secs(62), || w.holders("x") == ["b"]).await;
    });
}

#[test]
fn a_standby_answers_control_messages() {
    world(async |w| {
        let (a, b) = with_a_standby(w).await;
        assert_eq!(b.send(row("y")).await, Ok(1));
        until("a runs it", millis(100), || w.holders("y") == ["a"]).await;
        a.shut_down().await.unwrap();
        b.send(Reconcile).await.unwrap();
        until("b takes over", millis(100), || w.holders("x") == ["b"]).await;
    });
}

#[test]
fn a_deleted_manager_row_comes_back_and_stops_nothing() {
    world(async |w| {
        w.apply(Declare::many([row("x"), row("y")]));
        let _both = (w.start("a").await, w.start("b").await);
        sleep(secs(30)).await;
        let began = Instant::now();
        w.apply(Remove::new(MANAGER_KIND, ""));
        sleep(secs(60)).await;
        assert!(w.db.rows().iter().any(|row| &*row.kind == MANAGER_KIND));
        assert_eq!(w.db.members().len(), 2, "both are active");
        assert_eq!(w.history(began), []);
    });
}

#[test]
fn limiting_the_manager_row_moves_every_row_to_those_that_remain() {
    world(async |w| {
        let all = [w.start("a").await, w.start("b").await, w.start("c").await];
        w.apply(Declare::many((0..9).map(|n| row(&n.to_string()))));
        sleep(secs(2)).await;
        w.apply(SetTarget::new(MANAGER_KIND, "", 1));
        sleep(secs(1)).await;
        assert_eq!(w.spread(KIND).into_values().collect::<Vec<_>>(), [9]);
        let mut standbys = 0;
        for replica in &all {
            standbys += usize::from(replica.status().await.state == ReplicaState::Standby);
        }
        assert_eq!(standbys, 2);
    });
}

#[test]
fn a_suspended_manager_row_stops_its_scope_alone_until_it_is_resumed() {
    world(async |w| {
        w.apply(Declare::many(["eu", "us"].map(|scope| row(scope).scope(scope))));
        let _eu = w.start_with("eu", Options::scope("eu")).await;
        let _us = w.start_with("us", Options::scope("us")).await;
        w.apply(Suspend::new(MANAGER_KIND, "eu"));
        sleep(secs(100)).await;
        assert_eq!(w.spread(KIND), [("us".into(), 1)].into());
        w.apply(Resume::new(MANAGER_KIND, "eu"));
        until("it runs again", secs(31), || w.holders("eu") == ["eu"]).await;
    });
}

#[test]
fn a_replica_with_no_kinds_takes_no_lease_and_only_sends() {
    world(async |w| {
        let control = w.start_with("control", Options::kinds([KIND; 0])).await;
        let began = Instant::now() - secs(1);
        assert_eq!(control.send(row("x")).await, Ok(1));
        assert!(matches!(control.send(row("x").target(10_001)).await, Err(Error::Invalid(_))));
        assert!(matches!(
            control.send(Remove::new(KIND, "y")).await,
            Err(Error::UnknownRow { .. })
        ));
        sleep(secs(100)).await;
        assert_eq!(control.status().await.state, ReplicaState::ControlOnly);
        assert_eq!(control.shut_down().await, Ok(()));
        assert_eq!(control.link.calls_since(began), [Call::Apply; 2]);
    });
}

#[test]
fn a_reconcile_on_request_sees_what_came_before_it() {
    world(async |w| {
        let a = w.start_with("a", Options::listening(false)).await;
        w.apply(row("x"));
        a.send(Reconcile).await.unwrap();
        assert_eq!(a.status().await.rows_listed, 1);
    });
}
