//! When one part of a replica dies, the rest goes with it, and the app is told.

use pgfleet_actors::model::StopReason;
use pgfleet_actors::{Error, Health};
use tokio::time::Instant;
use tracing::Level;

use crate::support::*;

/// `kill` strikes while the row `x` is in a pass that never ends. The row `failing` fails.
fn assert_dies_of(cause: &str, kill: impl FnOnce(&Replica)) {
    world(async |w| {
        w.app.on_tick(async |context, _| match &*context.claim().key {
            "x" => std::future::pending().await,
            _ => Err("boom".into()),
        });
        w.apply(row("x"));
        let a = w.start("a").await;
        sleep(secs(2)).await;
        kill(&a);
        w.apply(row("failing"));
        let outcome = a.ended().await;
        assert!(matches!(&outcome, Err(Error::Died(why)) if why.contains(cause)), "{outcome:?}");
        let died = Instant::now();
        assert_eq!((a.health.get(), w.app.workers()), (Health::Dead, 0));
        assert_eq!(w.app.story("x")[2..], [What::Cut(Some(StopReason::FleetDied)), What::Dropped]);
        assert_eq!(logs::take(Level::ERROR).len(), 1);
        assert_eq!(a.send(row("y")).await, Err(Error::Stopped));
        let _b = w.start("b").await;
        until("b takes over", secs(32), || w.holders("x") == ["b"]).await;
        assert_eq!(a.link.calls_since(died), []);
    });
}

#[test]
fn a_panic_in_a_reconcile_takes_the_replica_along() {
    assert_dies_of("Manager", |a| a.link.always(Call::Reconcile, Fate::Panics));
}

#[test]
fn a_panic_in_a_renewal_takes_the_replica_along() {
    assert_dies_of("lease", |a| a.link.always(Call::Renew, Fate::Panics));
}

#[test]
fn a_panic_in_the_pool_takes_the_replica_along() {
    assert_dies_of("pool", |a| a.link.always(Call::Claim, Fate::Panics));
}

#[test]
fn a_panic_in_an_instance_takes_the_replica_along() {
    assert_dies_of("instance", |_| logs::panic_on("a pass failed"));
}

#[test]
fn a_replica_dies_with_the_runtime_of_its_passes_even_if_none_is_due() {
    world(async |w| {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let options = Options { runtime: runtime.handle().clone(), ..Options::default() };
        let a = w.start_with("a", options).await;
        runtime.shutdown_background();
        assert!(matches!(a.ended().await, Err(Error::Died(why)) if why.contains("runtime")));
        assert_eq!(a.health.get(), Health::Dead);
    });
}
