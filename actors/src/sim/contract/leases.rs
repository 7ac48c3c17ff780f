//! Leases, and the manager row.

use tokio::time::{Instant, sleep};

use super::{Backend, Client, SHORT, candidate, expire};
use crate::messages::{Declare, Remove, Resume, SetTarget, Suspend};
use crate::model::MANAGER_KIND;
use crate::store::{Candidate, Standing};

/// Each renewal counts a whole TTL afresh.
pub async fn a_renewal_keeps_a_lease_past_its_ttl(backend: &impl Backend) {
    let (client, began) = (Client::mortal(backend).await, Instant::now());
    let mut renewals = 0;
    while began.elapsed() <= SHORT {
        sleep(SHORT / 8).await;
        assert!(client.store.renew(client.lease).await.unwrap());
        renewals += 1;
    }
    assert_eq!(client.look().await.standing, Standing::Managing);
    assert_eq!(client.members().await[0].renewals, renewals);
}

/// That holds before any sweep has seen it, too.
pub async fn an_expired_lease_never_revives(backend: &impl Backend) {
    let row = Client::new(backend).await.declare("a", 1).await;
    let client = Client::mortal(backend).await;
    expire().await;
    for _swept in [false, true] {
        assert!(!client.store.renew(client.lease).await.unwrap());
        assert_eq!(client.try_claim(row).await, None);
        assert_eq!(client.look().await.standing, Standing::Expired);
        assert_eq!(client.claim_manager().await, Standing::Expired);
    }
}

/// The reconcile that sweeps also brings the news.
pub async fn a_sweep_frees_the_claims_of_an_expired_lease(backend: &impl Backend) {
    let mut heir = Client::new(backend).await;
    let row = heir.declare("a", 1).await;
    let old = Client::mortal(backend).await.claim(row).await;
    heir.list().await;
    expire().await;
    let listing = heir.list().await;
    assert!(listing.freed.contains(&row), "{listing:?}");
    assert_eq!(listing.members.map(|members| members.len()), Some(1));
    assert!(heir.claim(row).await.token > old.token);
}

/// Nobody else would sweep for it.
pub async fn a_standby_sweeps_before_it_tries_the_manager_row(backend: &impl Backend) {
    let standby = Client::joined(backend, candidate("")).await;
    standby.apply(Declare::new(MANAGER_KIND, "").target(1)).await;
    Client::mortal(backend).await;
    assert_eq!(standby.claim_manager().await, Standing::Unclaimed);
    expire().await;
    assert_eq!(standby.claim_manager().await, Standing::Managing);
}

/// It can still renew, so that its passes can end.
pub async fn a_draining_lease_keeps_its_claims_and_gets_no_more(backend: &impl Backend) {
    let (leaver, peer) = (Client::new(backend).await, Client::new(backend).await);
    let (held, free) = (peer.declare("a", 1).await, peer.declare("b", 1).await);
    leaver.claim(held).await;
    for _repeated in [false, true] {
        leaver.store.drain(leaver.lease).await.unwrap();
    }
    assert_eq!(leaver.look().await.standing, Standing::Draining);
    assert_eq!(leaver.claim_manager().await, Standing::Draining);
    assert_eq!(leaver.try_claim(free).await, None);
    assert!(leaver.store.renew(leaver.lease).await.unwrap());
    assert_eq!(peer.try_claim(held).await, None);
    assert_eq!(peer.member_leases().await, [peer.lease]);
}

/// The old lease keeps its rows, whose passes may still be ending.
pub async fn a_new_lease_drains_the_one_that_it_replaces(backend: &impl Backend) {
    let old = Client::joined(backend, candidate("")).await;
    old.apply(Declare::new(MANAGER_KIND, "").target(1)).await;
    assert_eq!(old.claim_manager().await, Standing::Managing);
    let row = old.declare("a", 1).await;
    old.claim(row).await;
    let new =
        Client::managing(backend, Candidate { replaces: Some(old.lease), ..candidate("") }).await;
    assert!(new.lease > old.lease);
    assert_eq!(old.look().await.standing, Standing::Draining);
    assert_eq!(new.member_leases().await, [new.lease]);
    assert_eq!(new.try_claim(row).await, None);
}

/// No sweep is needed.
pub async fn leaving_frees_everything_at_once(backend: &impl Backend) {
    let (leaver, mut peer) = (Client::new(backend).await, Client::new(backend).await);
    let row = peer.declare("a", 1).await;
    leaver.claim(row).await;
    peer.list().await;
    for _repeated in [false, true] {
        leaver.store.leave(leaver.lease).await.unwrap();
    }
    assert!(!leaver.store.renew(leaver.lease).await.unwrap());
    peer.claim(row).await;
    assert!(peer.list().await.freed.contains(&row));
    assert_eq!(peer.member_leases().await, [peer.lease]);
}

/// Those that have been active longest keep their places.
pub async fn the_manager_row_has_no_limit_until_it_gets_a_target(backend: &impl Backend) {
    let (first, second) = (Client::new(backend).await, Client::new(backend).await);
    assert_eq!(first.claim_manager().await, Standing::Managing);
    assert_eq!(first.member_leases().await, [first.lease, second.lease]);
    first.apply(SetTarget::new(MANAGER_KIND, "", 1)).await;
    assert_eq!(first.look().await.standing, Standing::Managing);
    assert_eq!(second.look().await.standing, Standing::Unclaimed);
    assert_eq!(second.claim_manager().await, Standing::Unclaimed);
    assert_eq!(second.member_leases().await, [first.lease]);
    first.store.drain(first.lease).await.unwrap();
    assert_eq!(second.claim_manager().await, Standing::Managing);
}

/// The first to notice makes it again, and the others keep their places.
pub async fn a_removed_manager_row_comes_back(backend: &impl Backend) {
    let (first, second) = (Client::new(backend).await, Client::new(backend).await);
    assert_eq!(first.apply(Remove::new(MANAGER_KIND, "")).await, 1);
    assert_eq!(first.look().await.standing, Standing::Unclaimed);
    assert_eq!(first.claim_manager().await, Standing::Managing);
    assert_eq!(second.look().await.standing, Standing::Managing);
    assert_eq!(first.member_leases().await, [first.lease, second.lease]);
}

/// It stays suspended until someone resumes it.
pub async fn a_suspended_manager_row_has_no_managers(backend: &impl Backend) {
    let client = Client::new(backend).await;
    client.apply(Suspend::new(MANAGER_KIND, "")).await;
    assert_eq!(client.look().await.standing, Standing::Unclaimed);
    assert_eq!(client.claim_manager().await, Standing::Unclaimed);
    client.apply(Resume::new(MANAGER_KIND, "")).await;
    assert_eq!(client.claim_manager().await, Standing::Managing);
}

/// The members are those of every scope. A standby is none.
pub async fn each_scope_has_its_own_manager_row(backend: &impl Backend) {
    let root = Client::new(backend).await;
    root.apply(Declare::new(MANAGER_KIND, "eu").target(1)).await;
    let eu = Client::managing(backend, candidate("eu")).await;
    let standby = Client::joined(backend, candidate("eu")).await;
    assert_eq!(standby.claim_manager().await, Standing::Unclaimed);
    assert_eq!(root.look().await.standing, Standing::Managing);
    assert_eq!(root.member_leases().await, [root.lease, eu.lease]);
    assert_eq!(eu.member_leases().await, [root.lease, eu.lease]);
}

/// Its lease is no member, but keeps the manager row and can claim until it has drained itself.
pub async fn a_replica_that_is_asked_to_drain_learns_it_from_its_standing(backend: &impl Backend) {
    let asked = Client::managing(backend, Candidate { name: "old".into(), ..candidate("") }).await;
    let mut peer = Client::new(backend).await;
    let row = peer.declare("a", 1).await;
    peer.list().await;
    backend.ask_to_drain("old").await;
    assert_eq!(peer.list().await.members.map(|members| members.len()), Some(1));
    assert_eq!(asked.look().await.standing, Standing::Draining);
    assert_eq!(asked.claim_manager().await, Standing::Draining);
    asked.claim(row).await;
}
