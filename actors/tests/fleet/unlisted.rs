//! What the change feed does not report is found by the count of freed claims, or by the audit.

use std::time::Duration;

use pgfleet_actors::Kind;
use pgfleet_actors::messages::{Declare, DeclareMany, Remove, SetPollRate, Suspend, Wake};
use tokio::time::Instant;

use crate::support::*;

/// The longest time between two audits.
const AUDIT: Duration = secs(335);

fn hourly_rows(count: u32) -> DeclareMany {
    Declare::many((0..count).map(|n| row(&n.to_string()).poll_rate(HOUR)))
}

/// `a` holds the rows, and `b` has been declined them until its backoff is at its cap.
async fn settled(w: &World, rows: u32) -> (Replica, Replica) {
    let options = || Options::kinds([Kind::new(KIND).pinned()]);
    w.apply(hourly_rows(rows));
    let a = w.start_with("a", options()).await;
    until("a holds every row", secs(5), || w.claims().len() == rows as usize).await;
    let b = w.start_with("b", options()).await;
    sleep(secs(70)).await;
    (a, b)
}

fn count(replica: &Replica, since: Instant, which: Call) -> usize {
    replica.link.calls_since(since).into_iter().filter(|call| *call == which).count()
}

#[test]
fn an_idle_fleet_keeps_declining_and_auditing_and_reads_no_row_or_claim_again() {
    world(async |w| {
        let (a, b) = settled(w, 12_000).await;
        let (began, declined) = (Instant::now(), b.status().await.claims_declined);
        sleep(AUDIT).await;
        assert!(b.status().await.claims_declined - declined >= 11 * 12_000);
        for replica in [&a, &b] {
            let counts = [Call::FindFree, Call::Resync].map(|call| count(replica, began, call));
            assert_eq!(counts, [0, 0]);
            assert!(count(replica, began, Call::Audit) >= 7);
        }
    });
}

#[test]
fn a_freed_claim_that_is_listed_has_no_other_row_looked_up() {
    world(async |w| {
        let (_a, b) = settled(w, 10).await;
        let began = Instant::now();
        w.apply(Suspend::new(KIND, "0"));
        w.apply(Remove::new(KIND, "1"));
        sleep(secs(100)).await;
        assert_eq!((w.claims().len(), count(&b, began, Call::FindFree)), (8, 0));
    });
}

#[test]
fn a_freed_claim_that_no_listing_names_is_taken_at_a_retry() {
    world(async |w| {
        let (_a, _b) = settled(w, 1).await;
        w.db.unlogged(|| w.app.revoke(w.claim("0").token));
        until("b takes the row", secs(36), || w.holders("0") == ["b"]).await;
    });
}

/// A release that overlaps the new declaration names only the earlier life, and yet is counted.
#[test]
fn a_row_that_waits_for_its_earlier_life_is_looked_up_at_every_retry() {
    world(async |w| {
        let (a, b) = settled(w, 1).await;
        a.link.always(Call::Release, Fate::Refused);
        let began = Instant::now();
        w.apply(Remove::new(KIND, "0"));
        w.apply(row("0"));
        sleep(secs(10)).await;
        assert_eq!(count(&b, began, Call::FindFree), 4);
    });
}

#[test]
fn retries_look_their_rows_up_while_no_listing_comes() {
    world(async |w| {
        let (_a, b) = settled(w, 1).await;
        let began = Instant::now();
        b.link.always(Call::Reconcile, Fate::Refused);
        sleep(secs(71)).await;
        assert!(count(&b, began, Call::FindFree) >= 2);
    });
}

#[test]
fn an_audit_finds_rows_that_were_added_changed_or_removed_on_any_of_its_pages() {
    world(async |w| {
        let (a, b) = settled(w, 4_500).await;
        w.db.unlogged(|| {
            w.apply(Remove::new(KIND, "0"));
            w.apply(SetPollRate::new(KIND, "2500", secs(1)));
            w.apply(Remove::new(KIND, "4499"));
            w.apply(row("new").poll_rate(HOUR));
        });
        sleep(AUDIT).await;
        assert_eq!(["0", "4499", "new"].map(|key| w.holders(key).len()), [0, 0, 1]);
        assert!(w.app.ticks("2500").len() > 10);
        assert_eq!([a.status().await.rows_listed, b.status().await.rows_listed], [4_499; 2]);
    });
}

#[test]
fn an_audit_finds_a_lost_claim() {
    world(async |w| {
        w.apply(hourly_rows(2));
        let _a = w.start("a").await;
        sleep(secs(10)).await;
        let lost = w.claim("0").token;
        w.db.unlogged(|| w.app.revoke(lost));
        until("the row is claimed anew", AUDIT, || w.holders("0") == ["a"]).await;
        assert_ne!(w.claim("0").token, lost);
    });
}

#[test]
fn an_audit_finds_a_wake() {
    world(async |w| {
        let (_a, _b) = settled(w, 1).await;
        w.db.unlogged(|| w.apply(Wake::new(KIND, "0")));
        until("the wake has its tick", AUDIT, || w.app.ticks("0").len() == 2).await;
    });
}

#[test]
fn a_failed_reconcile_is_followed_by_an_audit() {
    world(async |w| {
        let (a, _b) = settled(w, 1).await;
        w.db.unlogged(|| w.apply(Remove::new(KIND, "0")));
        a.link.once(Call::Reconcile, Fate::Refused);
        until("the row stops", secs(5), || w.claims().is_empty()).await;
    });
}
