//! The counts and audits with which a replica checks what it knows.

use super::{Backend, Client, HOUR, KIND, clients};
use crate::messages::{Declare, Remove, SetPollRate, Tell, Wake};
use crate::model::RowId;
use crate::store::{FreedCount, Request};

async fn count(client: &mut Client) -> FreedCount {
    let request = Request { count_freed: true, ..client.request() };
    let listing = client.store.reconcile(&request).await.unwrap();
    client.since = Some(listing.mark);
    listing.freed_count
}

/// Each claim counts, even if it is a second one on its row, or its row is gone.
pub async fn the_total_of_freed_claims_rises_by_those_that_are_listed(backend: &impl Backend) {
    let [holder, mut watcher] = clients(backend).await;
    let (twice, removed) = (holder.declare("a", 1).await, holder.declare("b", 1).await);
    let before = watcher.list().await.freed_count.total.expect("a first listing has the total");
    assert_eq!(watcher.list().await.freed_count, FreedCount { listed: 0, total: None });

    holder.release(&holder.claim(twice).await).await;
    holder.release(&holder.claim(twice).await).await;
    let claim = holder.claim(removed).await;
    holder.apply(Remove::new(KIND, "b")).await;
    holder.release(&claim).await;
    assert_eq!(count(&mut watcher).await, FreedCount { listed: 3, total: Some(before + 3) });
    assert_eq!(count(&mut watcher).await, FreedCount { listed: 0, total: Some(before + 3) });
}

/// They are the versions that a listing gives.
pub async fn versions_are_of_the_eligible_rows_and_change_with_them(backend: &impl Backend) {
    let client = Client::new(backend).await;
    let (first, _) = (client.declare("a", 1).await, client.declare("b", 1).await);
    client.apply(Declare::new("unknown", "a")).await;
    client.put("c", |row| row.requires([("gpu", "yes")])).await;
    let versions = async |after| client.store.audit(client.lease, after).await.unwrap();
    let listed = async |key| {
        let row = client.row(key).await;
        (row.id, row.version)
    };
    let before = versions(RowId(i64::MIN)).await;
    assert_eq!(
        (&*before.rows, before.goes_on_after),
        (&[listed("a").await, listed("b").await][..], None)
    );

    client.claim(first).await;
    client.apply(SetPollRate::new(KIND, "b", HOUR)).await;
    assert_eq!(versions(RowId(i64::MIN)).await.rows, [before.rows[0], listed("b").await]);
    assert_ne!(versions(first).await.rows, [before.rows[1]]);
    assert_eq!(versions(first).await.rows.len(), 1);
}

/// Even a claim on a row that is gone.
pub async fn an_audit_covers_the_claims_of_one_lease_and_what_waits_for_them(
    backend: &impl Backend,
) {
    let [one, other] = clients(backend).await;
    let audit = async |client: &Client| {
        let page = client.store.audit(client.lease, RowId(i64::MIN)).await.unwrap();
        (page.claims, page.has_requests)
    };
    assert_eq!(audit(&one).await, (vec![], false));
    let mut claims = Vec::new();
    for key in ["a", "b"] {
        let claim = one.claim(one.declare(key, 1).await).await;
        claims.push((claim.row, claim.token));
    }
    other.claim(other.declare("c", 1).await).await;
    other.apply(Wake::new(KIND, "c")).await;
    other.apply(Remove::new(KIND, "b")).await;
    assert_eq!(audit(&one).await, (claims, false));
    assert!(audit(&other).await.1);
    other.apply(Tell::new(KIND, "a", 1)).await;
    assert!(audit(&one).await.1);
}

/// Only a filled row is sure to be named when it is freed.
pub async fn a_look_up_tells_a_blocked_row_from_a_filled_one(backend: &impl Backend) {
    let [holder, other] = clients(backend).await;
    let (filled, earlier) = (holder.declare("a", 1).await, holder.declare("b", 1).await);
    holder.take(&[filled, earlier], 2).await;
    holder.apply(Remove::new(KIND, "b")).await;
    let (blocked, free) = (holder.declare("b", 1).await, holder.declare("c", 1).await);
    let rows = [filled, blocked, free];
    let slots = other.slots(&rows).await;
    assert_eq!(rows.map(|row| slots.is_blocked(row)), [false, true, false]);
    assert_eq!(other.find_free(&rows).await.len(), 1);
    assert_eq!(other.take(&rows, 3).await, [free]);
}
