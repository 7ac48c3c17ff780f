//! Promise 5, counted in calls to the store.

use pgfleet_actors::messages::{Declare, Drain, Wake};
use tokio::time::Instant;

use crate::support::*;

fn fleet(w: &World) -> [Replica; 3] {
    ["a", "b", "c"].map(|name| w.launch(name, Options::default()))
}

/// No ten seconds of the next `seconds` cost any replica more than 5 calls a second.
async fn assert_cheap(fleet: &[Replica], seconds: u64) {
    for _ in 0..seconds / 10 {
        let began = Instant::now();
        sleep(secs(10)).await;
        for replica in fleet {
            let calls = replica.link.calls_since(began);
            assert!(calls.len() <= 50, "{calls:?}");
        }
    }
}

#[test]
fn an_idle_fleet_of_30000_rows_costs_each_replica_at_most_5_calls_a_second() {
    world(async |w| {
        let fleet = fleet(w);
        sleep(secs(1)).await;
        w.apply(Declare::many((0..30_000).map(|n| row(&n.to_string()).poll_rate(HOUR))));
        sleep(secs(20)).await;
        assert_eq!(w.claims().len(), 30_000);
        assert_cheap(&fleet, 60).await;
    });
}

#[test]
fn rows_that_were_declared_one_by_one_come_to_share_their_attempts() {
    world(async |w| {
        let fleet = fleet(w);
        for n in 0..600 {
            w.apply(row(&n.to_string()).poll_rate(HOUR));
            sleep(millis(100)).await;
        }
        sleep(secs(20)).await;
        assert_cheap(&fleet, 400).await;
    });
}

#[test]
fn failing_and_slow_rows_share_their_reports() {
    world(async |w| {
        w.app.on_tick(async |_, nth| if nth % 2 == 0 { Err("boom".into()) } else { Ok(()) });
        let fleet = fleet(w);
        let rate = |n: u64| secs(if n.is_multiple_of(2) { 3 } else { 60 });
        w.apply(Declare::many((0..300).map(|n| row(&n.to_string()).poll_rate(rate(n)))));
        sleep(secs(30)).await;
        assert_cheap(&fleet, 70).await;
    });
}

#[test]
fn a_storm_of_notifications_costs_a_bounded_number_of_reconciles() {
    world(async |w| {
        w.apply(row("x").poll_rate(HOUR));
        let a = w.start("a").await;
        let began = Instant::now();
        for _ in 0..2000 {
            w.apply(Wake::new(KIND, "x"));
            sleep(millis(1)).await;
        }
        let calls = a.link.calls_since(began);
        let count = |which| calls.iter().filter(|call| **call == which).count();
        // A burst of four, and then one every 20 ms.
        assert!(
            (50..=104).contains(&count(Call::Reconcile)) && count(Call::Report) <= 3,
            "{calls:?}"
        );
        sleep(secs(1)).await;
        assert_cheap(&[a], 10).await;
    });
}

#[test]
fn news_brings_a_drained_replica_no_reconcile() {
    world(async |w| {
        let a = w.start("a").await;
        a.send(Drain).await.unwrap();
        sleep(secs(1)).await;
        let began = Instant::now();
        for key in 0..50 {
            w.apply(row(&key.to_string()));
            sleep(millis(100)).await;
        }
        let calls = a.link.calls_since(began);
        let reconciles = calls.iter().filter(|call| **call == Call::Reconcile).count();
        assert!((4..=6).contains(&reconciles), "{calls:?}");
    });
}

#[test]
fn one_new_row_costs_each_replica_one_listing_and_one_look_up() {
    world(async |w| {
        let fleet: Vec<_> = (0..12).map(|n| w.launch(&n.to_string(), Options::default())).collect();
        sleep(secs(60)).await;
        let began = Instant::now();
        w.apply(row("x").poll_rate(HOUR));
        let each = |which| {
            let count = |replica: &Replica| {
                replica.link.times(which).iter().filter(|at| **at >= began).count()
            };
            fleet.iter().map(count).collect::<Vec<_>>()
        };
        sleep(millis(800)).await;
        assert_eq!((w.claims().len(), each(Call::Reconcile)), (1, vec![1; 12]));
        sleep(secs(100)).await;
        assert_eq!(each(Call::FindFree), [1; 12]);
    });
}

#[test]
fn changes_that_closely_follow_a_lone_one_do_not_wait_for_the_next_reconcile() {
    world(async |w| {
        let _a = w.start("a").await;
        sleep(secs(10)).await;
        // The third is skipped, and comes just after the reconcile that the first two bring.
        for (key, wait) in [("x", 19), ("y", 3), ("z", 0)] {
            w.apply(row(key));
            sleep(millis(wait)).await;
        }
        until("all three run", millis(200), || w.claims().len() == 3).await;
        sleep(secs(10)).await;
        for key in ["v", "w"] {
            w.apply(row(key));
            sleep(millis(3)).await;
        }
        until("both run", millis(200), || w.claims().len() == 5).await;
    });
}

#[test]
fn a_backlog_of_reports_is_stored_at_three_batches_a_second() {
    world(async |w| {
        w.apply(Declare::many((0..11_000).map(|n| row(&n.to_string()).poll_rate(HOUR))));
        let a = w.start("a").await;
        sleep(secs(5)).await;
        let pauses = gaps(&a.link.times(Call::Report));
        assert_eq!(
            Vec::from_iter(pauses.iter().map(|pause| (pause * 10.0).round())),
            [10.0, 3.0, 10.0]
        );
    });
}
