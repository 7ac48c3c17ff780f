//! Claims that a fenced transaction has locked, and the leases that stay, ended, because of them.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Backend, Client, Reach, expire};
use crate::model::StopReason;
use crate::store::{Claim, Standing};

/// Returns the claims of `holder` on two new rows.
async fn two_claims(holder: &Client, peer: &Client) -> (Claim, Claim) {
    let (first, second) = (peer.declare("a", 1).await, peer.declare("b", 1).await);
    (holder.claim(first).await, holder.claim(second).await)
}

/// A transaction that was told to end takes a moment to let go of its locks.
async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while !holds().await {
        assert!(began.elapsed() < Duration::from_secs(30), "in vain: {what}");
        sleep(Duration::from_millis(20)).await;
    }
}

/// The lease of `holder` is over, by an expiry or a leave, while one of its claims is locked.
async fn assert_ended<B: Backend>(
    backend: &B,
    (holder, mut heir): (Client, Client),
    (locked, other): (Claim, Claim),
    fence: B::Fence,
) {
    let listing = heir.list().await;
    assert!(listing.freed.contains(&other.row) && !listing.freed.contains(&locked.row));
    assert_eq!(holder.try_claim(other.row).await, None);
    heir.claim(other.row).await;
    assert_eq!(heir.try_claim(locked.row).await, None);
    assert!(!holder.store.renew(holder.lease).await.unwrap());
    assert_eq!(holder.look().await.standing, Standing::Expired);
    assert_eq!(holder.claim_manager().await, Standing::Expired);
    assert_eq!(holder.held().await, [locked.row]);
    assert_eq!(heir.member_leases().await, [heir.lease]);

    assert!(backend.commit(fence).await);
    assert!(heir.list().await.freed.contains(&locked.row));
    heir.claim(locked.row).await;
}

/// The lease stays, ended, and a later sweep frees the claim.
pub async fn a_sweep_skips_a_locked_claim_and_frees_the_rest(backend: &impl Backend) {
    let (mut heir, holder) = (Client::new(backend).await, Client::mortal(backend).await);
    let claims = two_claims(&holder, &heir).await;
    let fence = backend.fence(claims.0.token, Reach::Beyond).await;
    heir.list().await;
    expire().await;
    assert_ended(backend, (holder, heir), claims, fence).await;
}

/// The lease is ended although its TTL has not run out.
pub async fn leaving_skips_a_locked_claim_and_frees_the_rest(backend: &impl Backend) {
    let (mut heir, holder) = (Client::new(backend).await, Client::new(backend).await);
    let claims = two_claims(&holder, &heir).await;
    let fence = backend.fence(claims.0.token, Reach::Beyond).await;
    heir.list().await;
    holder.store.leave(holder.lease).await.unwrap();
    assert_ended(backend, (holder, heir), claims, fence).await;
}

/// So a frozen holder keeps nobody waiting.
pub async fn the_end_of_a_lease_ends_its_transactions(backend: &impl Backend) {
    let (heir, holder) = (Client::new(backend).await, Client::new(backend).await);
    let (claim, _) = two_claims(&holder, &heir).await;
    let fence = backend.fence(claim.token, Reach::Within).await;
    holder.store.leave(holder.lease).await.unwrap();
    let is_taken_over = async || {
        heir.look().await;
        heir.try_claim(claim.row).await.is_some()
    };
    eventually("the takeover", is_taken_over).await;
    assert!(!backend.commit(fence).await);
}

/// It ends the transaction if it can, so that the next release goes through.
pub async fn a_release_returns_the_claims_that_are_locked(backend: &impl Backend) {
    let client = Client::new(backend).await;
    let (beyond, within) = two_claims(&client, &client).await;
    let lasting = backend.fence(beyond.token, Reach::Beyond).await;
    let doomed = backend.fence(within.token, Reach::Within).await;
    let claims = [beyond.token, within.token].map(|token| (token, StopReason::Drain));
    let release = async || client.store.release(&claims).await.unwrap();
    assert_eq!(release().await.len(), 2);
    eventually("one release", async || release().await == [beyond.token]).await;
    assert!(backend.commit(lasting).await && !backend.commit(doomed).await);
    assert_eq!(release().await, []);
}

/// The claim stays locked until the last of them has ended.
pub async fn two_transactions_can_lock_one_claim(backend: &impl Backend) {
    let client = Client::new(backend).await;
    let claim = client.claim(client.declare("a", 1).await).await;
    let first = backend.fence(claim.token, Reach::Beyond).await;
    let second = backend.fence(claim.token, Reach::Beyond).await;
    assert!(backend.commit(first).await);
    let locked = client.store.release(&[(claim.token, StopReason::Drain)]).await.unwrap();
    assert_eq!(locked, [claim.token]);
    assert!(backend.commit(second).await);
    client.release(&claim).await;
}
