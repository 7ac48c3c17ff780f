//! The counts, versions and checksums with which a replica checks what it knows.

use super::{Backend, Client, HOUR, KIND, clients};
use crate::messages::{Declare, Remove, SetPollRate, Tell, Wake};
use crate::model::RowId;
use crate::store::{ClaimsChecksum, FreedCount, Request};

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
    let versions = async |after| client.store.versions(client.lease, after).await.unwrap();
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

/// The claim on the manager row is not among them.
pub async fn a_checksum_covers_the_claims_of_one_lease_and_what_waits_for_them(
    backend: &impl Backend,
) {
    let [one, other] = clients(backend).await;
    let checksum =
        async |client: &Client| client.store.claims_checksum(client.lease).await.unwrap();
    assert_eq!(checksum(&one).await, ClaimsChecksum::default());
    let mut tokens = Vec::new();
    for key in ["a", "b"] {
        tokens.push(one.claim(one.declare(key, 1).await).await.token);
    }
    other.claim(other.declare("c", 1).await).await;
    other.apply(Wake::new(KIND, "c")).await;
    assert_eq!(checksum(&one).await, tokens.into_iter().collect());
    assert!(checksum(&other).await.has_requests);
    other.apply(Tell::new(KIND, "a", 1)).await;
    assert!(checksum(&one).await.has_requests);
}

/// Otherwise a row that it was declined would pass for a filled one.
pub async fn a_look_up_says_whether_the_lease_may_claim(backend: &impl Backend) {
    let [holder, other] = clients(backend).await;
    let row = holder.declare("a", 1).await;
    holder.claim(row).await;
    assert!(other.find_free(&[row]).await.may_claim);
    other.store.drain(other.lease).await.unwrap();
    assert!(!other.find_free(&[row]).await.may_claim);
}

/// Only a filled row is sure to be named when it is freed.
pub async fn a_look_up_tells_a_blocked_row_from_a_filled_one(backend: &impl Backend) {
    let [holder, other] = clients(backend).await;
    let (filled, earlier) = (holder.declare("a", 1).await, holder.declare("b", 1).await);
    holder.take(&[filled, earlier], 2).await;
    holder.apply(Remove::new(KIND, "b")).await;
    let (blocked, free) = (holder.declare("b", 1).await, holder.declare("c", 1).await);
    let found = other.find_free(&[filled, blocked, free]).await;
    assert_eq!((found.blocked, found.vacancies.len()), (vec![blocked], 1));
    assert_eq!(other.find_free(&[blocked]).await.blocked, [blocked]);
}
