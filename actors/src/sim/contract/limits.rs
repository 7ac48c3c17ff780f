//! Borrowing from shared limits.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use super::{Backend, Client, HOUR, expire};
use crate::messages::{RemoveLimit, SetLimit};
use crate::store::{Borrowing, BudgetName, Demand, Lent};

fn wanting(waiting: u32, in_use: u32) -> Demand {
    Demand { waiting, in_use, may_wait: true, ..Demand::default() }
}

impl Client {
    async fn set_limit(&self, limit: SetLimit) -> u64 {
        self.store.apply(&limit.into()).await.unwrap()
    }

    fn borrowing(&self, key: &str, demand: Demand) -> Borrowing {
        static CALLS: AtomicI64 = AtomicI64::new(1);
        let requests = vec![(BudgetName { limit: "api".into(), key: key.into() }, demand)];
        Borrowing {
            borrower: self.lease.0,
            number: CALLS.fetch_add(1, Relaxed),
            lease: Some(self.lease),
            requests,
        }
    }

    async fn borrow(&self, key: &str, demand: Demand) -> Lent {
        self.store.borrow(&self.borrowing(key, demand)).await.unwrap().remove(0).unwrap()
    }
}

/// Whether a time of about an hour's scale is as expected, however slow the machine is.
fn is_about(seconds: f64, expected: f64) -> bool {
    (expected - 60.0..=expected + 0.001).contains(&seconds)
}

/// Each key has its own, and one that does not wait reserves none.
pub async fn turns_follow_each_other_across_replicas(backend: &impl Backend) {
    let (a, b) = (Client::new(backend).await, Client::new(backend).await);
    let limit = || SetLimit::new("api").rate(2, HOUR).burst(2);
    assert_eq!((a.set_limit(limit()).await, a.set_limit(limit()).await), (1, 0));
    let saved = a.borrow("", wanting(9, 0)).await;
    assert_eq!((saved.turns, saved.spacing.round()), (3, 1836.0));
    assert_eq!(b.borrow("", Demand { may_wait: false, ..wanting(9, 0) }).await.turns, 0);
    for (client, begins_in) in [(&b, 1836.0 - 21.6), (&a, 3672.0 - 21.6)] {
        let lent = client.borrow("", Demand { usual_turns: 5, ..wanting(9, 0) }).await;
        assert!(lent.turns == 1 && is_about(lent.first_turn_in, begins_in), "{lent:?}");
    }
    assert_eq!(a.borrow("", Demand { turns_left: 1, ..wanting(9, 0) }).await.turns, 0);
    assert_eq!(b.borrow("other", Demand { usual_turns: 5, ..wanting(1, 0) }).await.turns, 1);

    a.set_limit(SetLimit::new("api").rate(3600, HOUR)).await;
    let sooner = a.borrow("", wanting(1, 0)).await;
    assert!(
        sooner.first_turn_in <= 1.021 && sooner.rate_version != saved.rate_version,
        "{sooner:?}"
    );
    assert_eq!(a.store.apply(&RemoveLimit::new("api").into()).await, Ok(1));
    assert_eq!(a.store.borrow(&a.borrowing("", wanting(1, 0))).await, Ok(vec![None]));
}

/// Nothing is lent meanwhile.
pub async fn a_pause_only_lengthens(backend: &impl Backend) {
    let (a, b) = (Client::new(backend).await, Client::new(backend).await);
    a.set_limit(SetLimit::new("api").rate(10, HOUR).at_once(5)).await;
    for (client, pause, left) in
        [(&a, 600.0, 600.0), (&b, 100.0, 600.0), (&b, 900.0, 900.0), (&a, 0.0, 900.0)]
    {
        let lent = client.borrow("", Demand { pause, ..wanting(1, 0) }).await;
        assert!(is_about(lent.paused_for, left) && (lent.turns, lent.places) == (0, 0), "{lent:?}");
    }
    assert_eq!(a.borrow("other", wanting(1, 0)).await.turns, 1);
}

/// A late call changes nothing, and the places of an expired lease are free.
pub async fn places_go_to_those_that_hold_fewest(backend: &impl Backend) {
    let (a, b) = (Client::new(backend).await, Client::new(backend).await);
    a.set_limit(SetLimit::new("api").at_once(4)).await;
    let late = a.borrowing("", wanting(0, 0));
    assert_eq!(a.borrow("", Demand { spare_places: 1, ..wanting(3, 0) }).await.places, 4);
    assert_eq!(a.store.borrow(&late).await, Ok(vec![None]));
    let lent = b.borrow("", wanting(9, 0)).await;
    assert_eq!((lent.places, lent.is_in_line), (0, true));
    // A place in the line lasts two seconds, which a slow machine may have let pass.
    let lent = a.borrow("", wanting(9, 1)).await;
    assert_eq!(lent.places, if lent.others_wait { 1 } else { 3 });
    assert_eq!(b.borrow("", wanting(9, 0)).await.places, 3 - lent.places);

    let mortal = Client::mortal(backend).await;
    assert_eq!(mortal.borrow("other", wanting(9, 0)).await.places, 4);
    expire().await;
    assert_eq!(mortal.borrow("other", wanting(9, 3)).await.places, 0);
    assert_eq!(a.borrow("other", wanting(9, 0)).await.places, 4);
}
