//! Declined claims, and when they are tried again.

use pgfleet_actors::messages::{Declare, Drain, Remove, Resume, Suspend};
use pgfleet_actors::{Event, ManagerConfig, RetryPolicy};
use tokio::time::Instant;
use tracing::Level;

use crate::support::*;

/// `a` holds the row `x`, and `b` has just been declined.
async fn contested(w: &World) -> (Replica, Replica) {
    w.apply(row("x"));
    (w.start("a").await, w.start("b").await)
}

/// Returns a function that gives the times of the replica's declines from now on.
async fn declines(replica: &Replica) -> impl Fn() -> Vec<Instant> + use<> {
    let events = replica.record().await;
    move || {
        let declined =
            events().into_iter().filter(|(_, event)| matches!(event, Event::Declined { .. }));
        declined.map(|(at, _)| at).collect()
    }
}

async fn streaks(replica: &Replica) -> Vec<u32> {
    replica.status().await.backing_off.iter().map(|row| row.streak).collect()
}

#[test]
fn a_row_held_elsewhere_is_tried_on_its_backoff_and_by_no_reconcile_between() {
    world(async |w| {
        let (_a, b) = contested(w).await;
        sleep(millis(10)).await;
        let (first, retries) = (b.link.times(Call::FindFree), declines(&b).await);
        sleep(secs(600)).await;
        let attempts = [first, retries()].concat();
        assert_gaps(&attempts, &[1.0, 2.0, 4.0, 8.0, 16.0], 0.1);
        let at_cap = &gaps(&attempts)[5..];
        assert!(at_cap.len() >= 18 && at_cap.iter().all(|gap| (27.0..=30.005).contains(gap)));
        assert!(at_cap.iter().any(|gap| (gap - at_cap[0]).abs() > 0.5), "no jitter: {at_cap:?}");
        let status = b.status().await;
        assert_eq!(status.claims_declined, attempts.len() as u64);
        assert_eq!(streaks(&b).await, [attempts.len() as u32]);
    });
}

#[test]
fn the_listing_and_its_sweeps_go_on_every_second_meanwhile() {
    world(async |w| {
        let (_a, b) = contested(w).await;
        sleep(secs(120)).await;
        let reconciles = &b.link.times(Call::Reconcile)[4..];
        assert_gaps(reconciles, &[1.0; 110], 0.1);
        assert!(gaps(reconciles).iter().any(|gap| (gap - 1.0).abs() > 0.05), "no jitter");
    });
}

#[test]
fn a_start_clears_the_streak() {
    world(async |w| {
        let (a, b) = contested(w).await;
        sleep(secs(100)).await;
        a.send(Drain).await.unwrap();
        until("b takes over", secs(1), || w.holders("x") == ["b"]).await;
        sleep(secs(1)).await;
        assert!(streaks(&b).await.is_empty());

        b.freeze();
        w.app.revoke(w.claim("x").token);
        let _c = w.start("c").await;
        until("c takes over", secs(3), || w.holders("x") == ["c"]).await;
        b.thaw();
        let events = b.record().await;
        b.link.once(Call::Reconcile, Fate::Refused);
        sleep(secs(3)).await;
        let first = events().into_iter().find_map(|(_, event)| match event {
            Event::Declined { streak, .. } => Some(streak),
            _ => None,
        });
        assert_eq!(first, Some(1));
    });
}

#[test]
fn a_removed_row_takes_its_streak_and_its_retry_with_it() {
    world(async |w| {
        let (_a, b) = contested(w).await;
        sleep(secs(100)).await;
        w.apply(Remove::new(KIND, "x"));
        sleep(millis(100)).await;
        let (look_ups, declines) = (b.link.times(Call::FindFree), declines(&b).await);
        assert!(streaks(&b).await.is_empty());
        sleep(secs(100)).await;
        assert_eq!((b.link.times(Call::FindFree), declines()), (look_ups, vec![]));

        w.apply(row("x"));
        sleep(millis(1500)).await;
        assert_eq!((w.holders("x"), streaks(&b).await), (vec!["a".into()], vec![1]));
    });
}

#[test]
fn a_suspended_row_is_not_tried() {
    world(async |w| {
        w.apply(row("x"));
        w.apply(Suspend::new(KIND, "x"));
        let a = w.start("a").await;
        sleep(secs(100)).await;
        assert_eq!(a.link.times(Call::FindFree), []);
        w.apply(Resume::new(KIND, "x"));
        until("it runs", millis(100), || w.holders("x") == ["a"]).await;
    });
}

#[test]
fn a_row_of_another_kind_is_left_alone() {
    world(async |w| {
        w.apply(Declare::new("unknown", "x"));
        let a = w.start("a").await;
        sleep(secs(100)).await;
        assert_eq!((a.status().await.rows_listed, a.link.times(Call::FindFree)), (0, vec![]));
    });
}

#[test]
fn a_streak_past_64_still_waits_within_the_cap() {
    world(async |w| {
        w.apply(row("x").poll_rate(HOUR));
        let _a = w.start("a").await;
        let config = ManagerConfig::default().claim_retry(RetryPolicy::new(secs(1), secs(3)));
        let b = w.start_with("b", Options { config, ..Options::default() }).await;
        let declines = declines(&b).await;
        sleep(secs(400)).await;
        assert!(streaks(&b).await[0] > 128);
        assert!(gaps(&declines())[2..].iter().all(|gap| (2.7..=3.005).contains(gap)));
    });
}

#[test]
fn a_healthy_fleet_logs_nothing_at_info_or_above() {
    world(async |w| {
        let (_a, b) = contested(w).await;
        assert_eq!(logs::take(Level::WARN), [""; 0]);
        sleep(secs(600)).await;
        assert!(b.status().await.claims_declined > 20);
        assert_eq!(logs::take(Level::INFO), [""; 0]);
    });
}

#[test]
fn a_claim_that_a_stale_listing_refuses_backs_off() {
    world(async |w| {
        let b = w.start("b").await;
        b.link.always(Call::Claim, Fate::Refused);
        w.apply(row("x"));
        sleep(millis(100)).await;
        b.link.always(Call::Reconcile, Fate::Refused);
        w.apply(row("x").target(pgfleet_actors::model::Target::NoLimit));
        sleep(secs(20)).await;
        let releases = b.link.times(Call::Release).len();
        assert!((1..10).contains(&releases), "{releases} releases");
    });
}
