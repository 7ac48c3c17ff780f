//! Targets and scopes: who runs a row.

use pgfleet_actors::messages::{Declare, SetTarget};
use pgfleet_actors::model::Target;
use pgfleet_actors::sim::Holding;
use tokio::time::Instant;

use crate::support::*;

async fn four(w: &World) -> [Replica; 4] {
    [w.start("a").await, w.start("b").await, w.start("c").await, w.start("d").await]
}

#[test]
fn a_row_runs_on_as_many_replicas_as_its_target_says_through_every_change() {
    let targets = [0, 1, 3, 9].map(|n| (Target::Replicas(n), n.min(4) as usize));
    let targets = [&targets[..], &[(Target::NoLimit, 4)]].concat();
    for &(from, before) in &targets {
        for &(to, after) in &targets {
            world(async |w| {
                let _all = four(w).await;
                for (target, count) in [(from, before), (to, after)] {
                    w.apply(row("x").target(target));
                    sleep(millis(1300)).await;
                    assert_eq!(
                        (w.claims().len(), w.app.workers()),
                        (count, count),
                        "{from:?} to {to:?}"
                    );
                }
            });
        }
    }
}

#[test]
fn when_a_target_falls_only_the_highest_slots_stop() {
    world(async |w| {
        w.apply(row("x").target(4));
        let _all = four(w).await;
        let (before, began) = (w.claims(), Instant::now());
        w.apply(SetTarget::new(KIND, "x", 2));
        sleep(secs(60)).await;
        assert_eq!((&w.claims()[..], w.moves(began)), (&before[..2], vec![]));
    });
}

#[test]
fn a_slot_that_changes_hands_waits_for_the_surplus_to_stop() {
    world(async |w| {
        w.app.on_tick(async |context, _| {
            sleep(secs(if context.claim().slot == Some(2) { 20 } else { 0 })).await;
            Ok(())
        });
        w.apply(row("x").target(3));
        let [a, _b, _c, _d] = four(w).await;
        sleep(secs(2)).await;
        w.apply(SetTarget::new(KIND, "x", 2));
        a.shut_down().await.unwrap();
        sleep(secs(15)).await;
        assert_eq!(w.holders("x"), ["b", "c"]);
        sleep(secs(5)).await;
        assert_eq!(
            w.claims().iter().map(|claim| claim.slot).collect::<Vec<_>>(),
            [Some(1), Some(0)]
        );
    });
}

#[test]
fn one_holder_moves_to_slot_0_only_if_no_other_replica_takes_it() {
    world(async |w| {
        w.apply(row("x").target(3));
        let [a, _b, c, d] = four(w).await;
        let settled = async || {
            sleep(secs(10)).await;
            let held = |claim: &Holding| format!("{}{}", claim.holder, claim.slot.unwrap());
            let mut all: Vec<_> = w.claims().iter().map(held).collect();
            all.sort();
            all
        };
        assert_eq!(settled().await, ["a0", "b1", "c2"]);
        a.shut_down().await.unwrap();
        assert_eq!(settled().await, ["b1", "c2", "d0"]);
        d.shut_down().await.unwrap();
        assert_eq!(settled().await, ["b1", "c0"]);
        c.shut_down().await.unwrap();
        assert_eq!(settled().await, ["b0"]);
        let still = w.claims();
        sleep(secs(3600)).await;
        assert_eq!(w.claims(), still);
    });
}

#[test]
fn a_row_with_no_limit_starts_on_each_replica_that_joins() {
    world(async |w| {
        w.apply(row("x").target(Target::NoLimit));
        let _all = four(w).await;
        let _other = w.start_with("e", Options::kinds(["other"])).await;
        sleep(secs(60)).await;
        assert_eq!(w.holders("x"), ["a", "b", "c", "d"]);
    });
}

#[test]
fn a_replica_runs_its_chain_and_nothing_else() {
    world(async |w| {
        let scopes = ["", "eu", "eu/mail", "eu/orders", "eu/orders/x", "europe"];
        w.apply(Declare::many(scopes.map(|scope| row(scope).scope(scope))));
        let _a = w.start_with("a", Options::scope("eu/orders")).await;
        let keys: Vec<_> = w.claims().iter().map(|claim| claim.key.to_string()).collect();
        assert_eq!(keys, ["", "eu", "eu/orders", "eu/orders/x"]);
    });
}

#[test]
fn a_row_follows_its_scope() {
    world(async |w| {
        w.apply(row("x").scope("eu"));
        let _eu = w.start_with("eu", Options::scope("eu")).await;
        let _us = w.start_with("us", Options::scope("us")).await;
        w.apply(row("x").scope("us/east"));
        until("it moves", millis(200), || w.holders("x") == ["us"]).await;
    });
}
