//! Rows that fail on one member and work on another.

use tokio::time::Instant;

use super::reports::failed;
use super::{Backend, Client, HOUR, KIND, OTHER, clients};
use crate::messages::Move;
use crate::model::StopReason::Failing;
use crate::store::KindHealth::{Healthy, Sick};
use crate::store::{Arrival, Claim, Record};

fn success() -> Record {
    Record { error: None, ..failed(0) }
}

impl Client {
    /// Reports a failure, gives the row up for it, and returns the next claim.
    async fn fail_over(&self, claim: &Claim, failure: Record, to: &Self) -> Claim {
        self.record(claim, 1, failure).await;
        self.give(claim, to, Failing).await;
        to.claim(claim.row).await
    }

    async fn fall_sick(&self, key: &str, peer: &Self) {
        let claim = self.claim(self.declare(key, 1).await).await;
        peer.record(&self.fail_over(&claim, failed(3), peer).await, 1, success()).await;
        assert_eq!(self.load().await.health, Sick);
    }
}

/// That is news, it concerns one kind, and the slot forgets where it failed.
pub async fn a_success_elsewhere_shows_who_is_sick(backend: &impl Backend) {
    let [a, b, mut c] = clients(backend).await;
    let first = a.claim(a.declare("a", 1).await).await;
    let second = a.fail_over(&first, failed(3), &b).await;
    let third = b.fail_over(&second, failed(4), &c).await;
    assert_eq!((third.arrival, &third.failed_on), (Arrival::Failing, &vec![a.lease, b.lease]));
    assert_eq!((a.load().await.health, third.on_trial), (Healthy, false));
    c.list().await;
    c.record(&third, 1, success()).await;
    let members = c.list().await.members.expect("their health changed");
    let health = |kind| Vec::from_iter(members.iter().map(|member| member.load(kind).health));
    assert_eq!((health(KIND), health(OTHER)), (vec![Sick, Sick, Healthy], vec![Healthy; 3]));
    assert_eq!(c.claims().await[0].failed_on, []);
}

/// The row failed on its new holder too, or waited for a time that its error had named.
pub async fn a_success_that_may_have_another_cause_blames_nobody(backend: &impl Backend) {
    let [a, b] = clients(backend).await;
    let claim = a.fail_over(&a.claim(a.declare("a", 1).await).await, failed(3), &b).await;
    b.record(&claim, 1, failed(4)).await;
    b.record(&claim, 2, success()).await;
    assert_eq!(a.load().await.health, Healthy);

    // The pool merges a failure and the success after it into one record.
    let claim = a.fail_over(&a.claim(a.declare("b", 1).await).await, failed(3), &b).await;
    b.record(&claim, 2, failed(0)).await;
    assert_eq!(a.load().await.health, Healthy);

    let named = Record { retry_at: Some(Instant::now() + HOUR), ..failed(3) };
    let claim = a.fail_over(&a.claim(a.declare("c", 1).await).await, named, &b).await;
    b.record(&claim, 1, success()).await;
    assert_eq!(a.load().await.health, Healthy);
}

/// Its last pass succeeded while it was being stopped.
pub async fn a_slot_that_is_not_failing_when_it_leaves_has_failed_nowhere(backend: &impl Backend) {
    let [a, b] = clients(backend).await;
    let claim = a.fail_over(&a.claim(a.declare("a", 1).await).await, success(), &b).await;
    b.record(&claim, 1, success()).await;
    assert_eq!((claim.failed_on, a.load().await.health), (vec![], Healthy));
}

/// A row that worked there all along proves nothing.
pub async fn a_sick_member_recovers_by_a_new_claim_or_a_failing_row(backend: &impl Backend) {
    let [a, b] = clients(backend).await;
    let old = a.claim(a.declare("old", 1).await).await;
    a.fall_sick("a", &b).await;
    a.record(&old, 1, success()).await;
    a.record(&old, 2, failed(1)).await;
    assert_eq!((a.load().await.health, a.claims().await[0].on_trial), (Sick, true));
    a.record(&old, 3, success()).await;
    assert_eq!(a.load().await.health, Healthy);

    a.fall_sick("b", &b).await;
    let new = a.claim(a.declare("new", 1).await).await;
    assert!(new.on_trial);
    a.record(&new, 1, success()).await;
    assert_eq!(a.load().await.health, Healthy);
}

/// The sick one has the lower load.
pub async fn a_move_without_a_name_prefers_a_healthy_member(backend: &impl Backend) {
    let [holder, sick, healthy] = clients(backend).await;
    sick.fall_sick("a", &healthy).await;
    holder.claim(holder.declare("b", 1).await).await;
    holder.apply(Move::new(KIND, "b")).await;
    assert_eq!(holder.row("b").await.details.unwrap().move_to, Some(healthy.lease));
}
