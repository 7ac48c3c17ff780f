//! The listing, and the notifications that bring it forward.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::LocalBoxStream;
use tokio::time::timeout;

use super::{Backend, Client, HOUR, KIND, OTHER, candidate};
use crate::messages::{Declare, Remove, SetPollRate, Wake};
use crate::model::Target;
use crate::store::{Listing, Notification, Record, Report, Request};

fn assert_no_news(listing: &Listing) {
    let Listing { missed, rows, changed, freed, claimed, woken, members, .. } = listing;
    let named = rows.len() + changed.len() + freed.len() + claimed.len() + woken.len();
    assert!(!missed && named == 0 && members.is_none(), "{listing:?}");
}

const QUIET: Duration = Duration::from_millis(300);

pub(super) struct Listener(LocalBoxStream<'static, Notification>);

impl Listener {
    pub(super) async fn new(client: &Client) -> Self {
        let mut listener = Self(client.store.listen().expect("the store listens"));
        listener.hears("the start").await;
        listener
    }

    async fn hears(&mut self, what: &str) {
        self.hears_any_of(&[Notification::Change, Notification::LoneChange], what).await;
    }

    pub(super) async fn hears_only(&mut self, expected: Notification, what: &str) {
        self.hears_any_of(&[expected], what).await;
    }

    /// Then waits for silence, since a store may skip a notification that follows another closely.
    async fn hears_any_of(&mut self, expected: &[Notification], what: &str) {
        let is_expected = |heard: Option<_>| heard.is_some_and(|heard| expected.contains(&heard));
        let heard = timeout(Duration::from_secs(30), self.0.next()).await;
        assert!(heard.as_ref().is_ok_and(|&heard| is_expected(heard)), "{heard:?} for {what}");
        while let Ok(heard) = timeout(QUIET, self.0.next()).await {
            assert!(is_expected(heard), "{heard:?} after {what}");
        }
    }

    async fn is_silent(&mut self) -> bool {
        let heard = timeout(QUIET, self.0.next()).await;
        assert_ne!(heard, Ok(None), "the notifications ended");
        heard.is_err()
    }
}

/// Scopes meet only at a slash, and no character in one is a wildcard.
pub async fn a_listing_holds_the_chain_and_the_kinds_of_its_lease(backend: &impl Backend) {
    let root = Client::new(backend).await;
    let scopes = ["", "e_", "eu", "eu/mail", "eu/orders", "eu/orders/x", "europe", "us"];
    root.apply(Declare::many(scopes.map(|scope| Declare::new(KIND, scope).scope(scope)))).await;
    root.apply(Declare::new("unknown", "a")).await;
    assert_eq!(root.keys().await, scopes);
    for (scope, chain) in [
        ("eu", &["", "eu", "eu/mail", "eu/orders", "eu/orders/x"][..]),
        ("eu/orders", &["", "eu", "eu/orders", "eu/orders/x"]),
        ("europe", &["", "europe"]),
        ("e_", &["", "e_"]),
    ] {
        assert_eq!(Client::managing(backend, candidate(scope)).await.keys().await, chain);
    }
}

/// Declared, changed, woken, freed and removed.
pub async fn a_listing_names_each_change_once(backend: &impl Backend) {
    let mut client = Client::new(backend).await;
    client.declare("bystander", 1).await;
    let first = client.list().await;
    assert!(first.missed && first.rows.len() == 1, "{first:?}");
    assert_no_news(&client.list().await);

    let row = client.declare("a", 1).await;
    client.apply(SetPollRate::new(KIND, "a", HOUR)).await;
    let listing = client.list().await;
    assert_eq!((listing.changed, listing.rows), (vec![row], vec![client.row("a").await]));
    assert_no_news(&client.list().await);

    client.apply(Wake::new(KIND, "a")).await;
    let listing = client.list().await;
    assert_eq!((listing.woken, listing.changed), (vec![row], vec![]));

    client.release(&client.claim(row).await).await;
    let listing = client.list().await;
    assert_eq!((listing.freed, listing.woken), (vec![row], vec![]));

    client.apply(Remove::new(KIND, "a")).await;
    let listing = client.list().await;
    assert_eq!((listing.changed, listing.rows), (vec![row], vec![]));
    assert_no_news(&client.list().await);
}

/// To its old replicas that looks like a removal.
pub async fn a_row_that_leaves_the_chain_is_changed_but_not_listed(backend: &impl Backend) {
    let mut client = Client::managing(backend, candidate("eu")).await;
    let row = client.declare("a", 1).await;
    client.list().await;
    client.apply(Declare::new(KIND, "a").scope("us")).await;
    let listing = client.list().await;
    assert_eq!((listing.changed, listing.rows), (vec![row], vec![]));
}

/// The news since the mark comes with it.
pub async fn a_row_is_listed_again_on_request(backend: &impl Backend) {
    let mut client = Client::new(backend).await;
    let (asked_for, changed) = (client.declare("a", 1).await, client.declare("b", 1).await);
    client.declare("bystander", 1).await;
    client.list().await;
    client.apply(SetPollRate::new(KIND, "b", HOUR)).await;
    let request = Request { again: vec![asked_for], ..client.request() };
    let listing = client.store.reconcile(&request).await.unwrap();
    assert_eq!(listing.changed, [asked_for, changed]);
    assert_eq!(listing.rows, [client.row("a").await, client.row("b").await]);
}

/// No other replica has anything to do about it.
pub async fn a_claim_of_one_row_is_named_and_notifies_nobody(backend: &impl Backend) {
    let (holder, mut watcher) = (Client::new(backend).await, Client::new(backend).await);
    let row = holder.declare("a", 1).await;
    watcher.list().await;
    let mut listener = Listener::new(&watcher).await;
    holder.claim(row).await;
    assert!(listener.is_silent().await);
    let listing = watcher.list().await;
    assert!(listing.claimed == [row] && listing.loads.len() == 1, "{listing:?}");
}

/// A member joins, claims, releases and drains.
pub async fn members_are_listed_when_they_or_their_claims_change(backend: &impl Backend) {
    let mut watcher = Client::new(backend).await;
    let row = watcher.declare("a", 1).await;
    watcher.list().await;
    let asked = Request { members: true, ..watcher.request() };
    assert!(watcher.store.reconcile(&asked).await.unwrap().members.is_some());

    let peer = Client::new(backend).await;
    let joined = watcher.list().await.members.expect("the members changed").pop().unwrap();
    assert_eq!((joined.lease, joined.renewals, joined.changes()), (peer.lease, 0, 0));
    assert_eq!((joined.kinds, joined.pinned), (candidate("").kinds, vec![OTHER.to_owned()]));

    peer.apply(Declare::new(OTHER, "other")).await;
    peer.claim(peer.row("other").await.id).await;
    watcher.list().await;
    let mut slots = async || {
        let Listing { members, loads, .. } = watcher.list().await;
        assert_eq!(members, None);
        Vec::from_iter(loads.into_iter().map(|one| (one.lease_id, one.kind, one.load.slots)))
    };
    let claim = peer.claim(row).await;
    assert_eq!(slots().await, [(peer.lease, KIND.into(), 1)], "only the kind that changed");
    peer.release(&claim).await;
    assert_eq!(slots().await, [(peer.lease, KIND.into(), 0)]);
    peer.store.drain(peer.lease).await.unwrap();
    assert_eq!(watcher.list().await.members.map(|members| members.len()), Some(1));
}

/// Whatever a reconcile could find.
pub async fn changes_notify(backend: &impl Backend) {
    let watcher = Client::new(backend).await;
    let mut listener = Listener::new(&watcher).await;
    let peer = Client::new(backend).await;
    listener.hears("a new member").await;
    let row = peer.declare("a", 1).await;
    listener.hears_only(Notification::LoneChange, "a new row after a quiet time").await;
    let other = peer.declare("b", 1).await;
    listener.hears("another row").await;
    let claim = peer.send(peer.attempt(&[row, other], 1)).await.remove(0);
    listener.hears("a claim among several rows").await;
    peer.apply(Wake::new(KIND, "a")).await;
    listener.hears_only(Notification::ForLease(peer.lease), "a wake").await;
    peer.release(&claim).await;
    listener.hears("a release").await;
    peer.store.drain(peer.lease).await.unwrap();
    listener.hears("a drain").await;
}

/// An idle fleet makes only such calls.
pub async fn renewals_reports_and_declines_are_no_news(backend: &impl Backend) {
    let (holder, mut watcher) = (Client::new(backend).await, Client::new(backend).await);
    let row = holder.declare("a", 1).await;
    let token = holder.claim(row).await.token;
    watcher.list().await;
    let mut listener = Listener::new(&watcher).await;

    assert!(holder.store.renew(holder.lease).await.unwrap());
    let record = Record {
        failures: 1,
        only_builds_failed: false,
        error: Some("boom".into()),
        last_run: None,
        retry_at: None,
        next_tick: None,
    };
    let report = Report { token, sequence: 1, record: Some(record), woken: None, runs: vec![] };
    holder.store.report(&[report]).await.unwrap();
    holder.store.resync(holder.lease, 1, None).await.unwrap();
    assert_eq!(watcher.try_claim(row).await, None);
    assert_eq!(holder.apply(Declare::new(KIND, "a").target(1)).await, 0);
    assert_no_news(&watcher.list().await);
    assert!(listener.is_silent().await);
}

/// The weight is news to the other members.
pub async fn a_claim_on_a_row_with_no_limit_has_weight_and_no_slot(backend: &impl Backend) {
    let mut client = Client::new(backend).await;
    let row = client.declare("a", Target::NoLimit).await;
    client.list().await;
    client.claim(row).await;
    let load = client.list().await.loads[0].load;
    assert_eq!((load.weight, load.slots), (1, 0));
}
