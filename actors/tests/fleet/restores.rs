//! A database that goes back in time, by a restore or a failover that loses commits.

use pgfleet_actors::messages::{Declare, Drain, Resume, SetTarget, Suspend};
use pgfleet_actors::model::MANAGER_KIND;
use pgfleet_actors::model::StopReason::{ClaimLost, LeaseLost};
use pgfleet_actors::sim::Backup;
use pgfleet_actors::{Health, ReplicaState};
use tokio::time::Instant;

use crate::support::What::*;
use crate::support::*;

/// `a` runs `x` in a pass that ignores every request to stop. In the backup nobody holds `x`.
async fn holder_of_a_claim_that_the_backup_lacks(w: &World) -> (Replica, Backup) {
    w.app.passes_take(HOUR);
    let a = w.start("a").await;
    w.apply(row("x"));
    let backup = w.db.back_up();
    until("it ticks", secs(2), || !w.app.ticks("x").is_empty()).await;
    (a, backup)
}

async fn the_lost_claim_stops(w: &World, seconds: f64) {
    let stopped = || w.app.story("x").contains(&Hook(ClaimLost));
    assert_within(until("the lost claim stops", secs(30), stopped).await, 0.0..=seconds);
}

#[test]
fn a_released_claim_that_revives_is_released_again_and_never_runs() {
    world(async |w| {
        w.apply(row("x"));
        let _a = w.start("a").await;
        let (old, backup) = (w.claim("x").token, w.db.back_up());
        w.apply(Suspend::new(KIND, "x"));
        until("the release", secs(1), || w.claims().is_empty()).await;
        let began = Instant::now();
        w.app.restore(&backup);
        assert_eq!(w.claim("x").token, old);
        sleep(secs(3)).await;
        let new = w.claim("x").token;
        let mut since = w.app.notes().into_iter().filter(|note| note.at > began).peekable();
        assert!(new > old && since.peek().is_some() && since.all(|note| note.token == new));
    });
}

#[test]
fn a_claim_that_the_restore_kept_runs_on() {
    world(async |w| {
        w.apply(row("x"));
        let _a = w.start("a").await;
        let began = Instant::now();
        w.app.restore(&w.db.back_up());
        sleep(secs(60)).await;
        assert_eq!(w.history(began), []);
        assert_gaps(&w.app.ticks("x"), &[1.0; 58], 0.0);
    });
}

#[test]
fn a_drained_replica_frees_revived_claims_and_its_lease_drains_again() {
    for through_sql in [false, true] {
        world(async |w| {
            w.apply(row("x"));
            let (a, _b) = (w.start("a").await, w.start("b").await);
            let (old, backup) = (w.claim("x"), w.db.back_up());
            match through_sql {
                true => w.db.ask_to_drain("a"),
                false => a.tell(Drain),
            }
            until("b takes over", secs(1), || w.holders("x") == ["b"]).await;
            w.app.restore(&backup);
            until("b takes over again", secs(2), || w.holders("x") == ["b"]).await;
            assert!(w.db.claims().iter().all(|claim| claim.lease != old.lease));
            assert_eq!(a.status().await.state, ReplicaState::Draining);
        });
    }
}

#[test]
fn a_standby_frees_revived_claims() {
    world(async |w| {
        w.app.passes_take(secs(10));
        w.apply(row("x"));
        let a = w.start("a").await;
        sleep(secs(1)).await;
        w.apply(SetTarget::new(MANAGER_KIND, "", 0));
        sleep(secs(1)).await;
        let backup = w.db.back_up();
        until("the release", secs(10), || w.claims().is_empty()).await;
        w.app.restore(&backup);
        assert_eq!(w.holders("x"), ["a"]);
        until("the second release", secs(2), || w.claims().is_empty()).await;
        assert_eq!(a.status().await.state, ReplicaState::Standby);
    });
}

#[test]
fn a_standby_stops_listing_once_no_claim_of_its_own_can_revive() {
    world(async |w| {
        w.apply(row("x"));
        let a = w.start("a").await;
        w.apply(Suspend::new(MANAGER_KIND, ""));
        sleep(secs(35)).await;
        let quiet = Instant::now();
        sleep(secs(100)).await;
        let calls = a.link.calls_since(quiet);
        assert!(calls.iter().all(|call| matches!(call, Call::Renew | Call::ClaimManager)));
        let waits = gaps(&a.link.times(Call::ClaimManager)[1..]);
        assert!(waits.len() >= 4 && waits.iter().all(|wait| (27.0..=30.01).contains(wait)));
        w.apply(Resume::new(MANAGER_KIND, ""));
        until("it runs again", secs(31), || w.holders("x") == ["a"]).await;
    });
}

#[test]
fn a_standby_whose_manager_claim_revives_goes_back_to_work() {
    world(async |w| {
        w.apply(Declare::many([row("x"), row("y")]));
        let a = w.start("a").await;
        let backup = w.db.back_up();
        w.apply(Suspend::new(MANAGER_KIND, ""));
        until("the releases", secs(1), || w.claims().is_empty()).await;
        w.app.restore(&backup);
        sleep(secs(3)).await;
        assert_eq!((a.status().await.state, w.app.workers()), (ReplicaState::Active, 2));
    });
}

#[test]
fn a_lost_claim_stops_at_once_even_if_its_pass_had_been_given_time() {
    let stops: [fn(&World, &Replica); 4] = [
        |_, _| {},
        |w, _| w.apply(Suspend::new(KIND, "x")),
        |_, a| a.tell(Drain),
        |w, _| w.apply(Suspend::new(MANAGER_KIND, "")),
    ];
    for stop in stops {
        world(async |w| {
            let a = w.start("a").await;
            w.app.passes_take(HOUR);
            w.apply(row("x").target(0));
            w.apply(Suspend::new(MANAGER_KIND, ""));
            let backup = w.db.back_up();
            w.apply(Resume::new(MANAGER_KIND, ""));
            w.apply(row("x").target(1));
            until("it ticks", secs(2), || !w.app.ticks("x").is_empty()).await;
            stop(w, &a);
            sleep(secs(2)).await;
            w.app.restore(&backup);
            the_lost_claim_stops(w, 1.2).await;
        });
    }
}

#[test]
fn a_restore_cuts_the_wait_after_a_failed_call_short() {
    world(async |w| {
        let (a, backup) = holder_of_a_claim_that_the_backup_lacks(w).await;
        a.link.plan(|call| match call {
            Call::FindFree | Call::Claim | Call::Resync => Fate::Refused,
            _ => FINE,
        });
        w.apply(row("y"));
        until("the wait is 5 s", secs(20), || a.link.times(Call::Resync).len() == 8).await;
        a.link.heal();
        w.app.restore(&backup);
        the_lost_claim_stops(w, 1.2).await;
    });
}

#[test]
fn a_call_that_hangs_on_the_old_server_is_not_waited_for() {
    world(async |w| {
        let (a, backup) = holder_of_a_claim_that_the_backup_lacks(w).await;
        a.link.once(Call::Claim, Fate::Swallowed);
        w.apply(row("y"));
        sleep(millis(100)).await;
        w.app.restore(&backup);
        the_lost_claim_stops(w, 2.0).await;
    });
}

#[test]
fn releases_that_fail_do_not_hide_a_lost_claim() {
    world(async |w| {
        let (a, backup) = holder_of_a_claim_that_the_backup_lacks(w).await;
        w.app.passes_wait();
        w.apply(row("y"));
        sleep(millis(100)).await;
        a.link.always(Call::Release, Fate::Refused);
        w.apply(Suspend::new(KIND, "y"));
        sleep(secs(2)).await;
        w.app.restore(&backup);
        the_lost_claim_stops(w, 1.2).await;
    });
}

#[test]
fn a_lease_whose_renewals_were_lost_is_renewed_at_once() {
    world(async |w| {
        w.apply(row("x"));
        let (a, _b) = (w.start("a").await, w.start("b").await);
        let (lease, backup) = (w.claim("x").lease, w.db.back_up());
        until("two renewals", secs(23), || a.link.times(Call::Renew).len() == 2).await;
        w.app.restore(&backup);
        sleep(millis(1200)).await;
        // The holder trusts its lease for 27 s from the second renewal, so the database must too.
        a.link.cut(Fate::Refused);
        sleep(secs(26)).await;
        assert!(w.db.is_live(lease));
    });
}

#[test]
fn a_replica_whose_lease_the_restore_lacks_stops_and_rejoins() {
    world(async |w| {
        w.apply(row("x"));
        let backup = w.db.back_up();
        let _a = w.start("a").await;
        sleep(secs(2)).await;
        let old = w.claim("x");
        w.app.restore(&backup);
        until("it stops", millis(1200), || w.app.story("x").contains(&Hook(LeaseLost))).await;
        until("it rejoins", secs(1), || !w.claims().is_empty()).await;
        assert!(w.claim("x").lease > old.lease && w.claim("x").token > old.token);
    });
}

#[test]
fn a_schema_that_went_back_stops_the_passes_until_it_is_migrated_again() {
    world(async |w| {
        w.app.passes_take(HOUR);
        w.apply(row("x"));
        let a = w.start("a").await;
        sleep(secs(2)).await;
        let old = w.claim("x").lease;
        a.link.always(Call::Reconcile, Fate::WrongSchema);
        until("it stops", millis(1200), || w.app.story("x").contains(&Cut(Some(LeaseLost)))).await;
        sleep(secs(60)).await;
        let status = a.status().await;
        assert_eq!((status.state, status.health), (ReplicaState::Joining, Health::Reconnecting));
        assert!(a.link.times(Call::Join).len() < 25, "it rejoins with no backoff");
        a.link.heal();
        until("it runs again", secs(7), || w.app.ticks("x").len() == 2).await;
        assert!(w.claim("x").lease > old);
    });
}
