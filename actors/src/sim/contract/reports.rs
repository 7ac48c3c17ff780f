//! What holders store, and what their successors inherit.

use std::time::Duration;

use tokio::time::Instant;

use super::{Backend, Client, HOUR, KIND, clients};
use crate::messages::{Remove, Wake};
use crate::model::StopReason;
use crate::model::Target;
use crate::store::{Arrival, Claim, Mark, Past, Record, Report};

/// More than any test takes between two calls.
const SLACK: Duration = Duration::from_secs(60);

pub(super) fn failed(failures: u32) -> Record {
    Record {
        failures,
        only_builds_failed: false,
        error: Some("boom".into()),
        last_run: None,
        retry_at: None,
        next_tick: None,
    }
}

impl Client {
    pub(super) async fn record(&self, claim: &Claim, sequence: i64, record: Record) {
        let report = Report {
            token: claim.token,
            sequence,
            record: Some(record),
            woken: None,
            runs: vec![],
        };
        self.store.report(&[report]).await.unwrap();
    }

    async fn answer(&self, claim: &Claim, sequence: i64, woken: Option<Mark>) {
        assert!(woken.is_some(), "no wake stands");
        let report = Report { token: claim.token, sequence, record: None, woken, runs: vec![] };
        self.store.report(&[report]).await.unwrap();
    }

    async fn claim_again(&self, claim: &Claim) -> Claim {
        self.release(claim).await;
        self.claim(claim.row).await
    }
}

/// The other slots know nothing of it.
pub async fn the_next_holder_of_a_slot_inherits_its_past(backend: &impl Backend) {
    let (old, new) = (Client::new(backend).await, Client::new(backend).await);
    let row = old.declare("a", 2).await;
    let (claim, now) = (old.claim(row).await, Instant::now());
    assert_eq!(claim.past, Past::default());
    let record = Record { last_run: Some(now), retry_at: Some(now + HOUR), ..failed(3) };
    old.record(&claim, 1, Record { only_builds_failed: true, ..record }).await;
    old.release(&claim).await;
    let past = new.claim(row).await.past;
    assert_eq!((past.failures, past.only_builds_failed), (3, true));
    assert!(past.since_run.is_some_and(|since| since < SLACK), "{past:?}");
    assert!(past.retry_in.is_some_and(|left| left.abs_diff(HOUR) < SLACK), "{past:?}");
    assert_eq!(old.claim(row).await.past, Past::default());
}

/// The streak and the retry time are always replaced.
pub async fn a_record_keeps_the_last_run_unless_it_names_one(backend: &impl Backend) {
    let client = Client::new(backend).await;
    let (claim, now) = (client.claim(client.declare("a", 1).await).await, Instant::now());
    let first = Record { last_run: Some(now), retry_at: Some(now + HOUR), ..failed(3) };
    client.record(&claim, 1, first).await;
    client.record(&claim, 2, Record { error: None, ..failed(0) }).await;
    let past = client.claim_again(&claim).await.past;
    assert_eq!((past.failures, past.since_run.is_some(), past.retry_in), (0, true, None));
}

/// Sequences count anew under each claim.
pub async fn a_late_or_overtaken_report_is_ignored(backend: &impl Backend) {
    let client = Client::new(backend).await;
    let first = client.claim(client.declare("a", 1).await).await;
    client.record(&first, 9, failed(2)).await;
    client.record(&first, 8, failed(1)).await;
    let second = client.claim_again(&first).await;
    assert_eq!(second.past.failures, 2);
    client.record(&second, 1, failed(3)).await;
    client.record(&first, 10, failed(7)).await;
    assert_eq!(client.claim_again(&second).await.past.failures, 3);
}

/// Not even from a report that arrives after the row is declared again.
pub async fn nothing_is_inherited_by_a_new_life_or_without_a_limit(backend: &impl Backend) {
    let client = Client::new(backend).await;
    let old = client.claim(client.declare("a", 1).await).await;
    client.record(&old, 1, failed(1)).await;
    client.apply(Wake::new(KIND, "a")).await;
    client.apply(Remove::new(KIND, "a")).await;
    let row = client.declare("a", 1).await;
    client.record(&old, 2, failed(2)).await;
    client.release(&old).await;
    let new = client.claim(row).await;
    assert_eq!((new.past, new.woken), (Past::default(), None));

    let slotless = client.claim(client.declare("b", Target::NoLimit).await).await;
    client.record(&slotless, 1, failed(1)).await;
    assert_eq!(client.claim_again(&slotless).await.past, Past::default());
}

/// A wake after the mark is not covered.
pub async fn a_wake_stands_until_a_report_covers_it(backend: &impl Backend) {
    let client = Client::new(backend).await;
    let row = client.declare("a", 1).await;
    client.apply(Wake::new(KIND, "a")).await;
    let claim = client.claim_again(&client.claim(row).await).await;
    client.apply(Wake::new(KIND, "a")).await;
    client.answer(&claim, 1, claim.woken.clone()).await;
    let read = client.claims().await.remove(0);
    client.answer(&claim, 2, read.woken).await;
    assert_eq!(client.claim_again(&claim).await.woken, None);
}

/// The report of a claim that is gone covers nothing.
pub async fn a_listing_gives_the_mark_that_covers_its_wakes(backend: &impl Backend) {
    let mut client = Client::new(backend).await;
    let gone = client.claim(client.declare("a", 1).await).await;
    client.list().await;
    client.apply(Wake::new(KIND, "a")).await;
    let mark = Some(client.list().await.mark);
    client.release(&gone).await;
    client.answer(&gone, 1, mark.clone()).await;
    let claim = client.claim(gone.row).await;
    assert!(claim.woken.is_some());
    client.answer(&claim, 1, mark).await;
    assert_eq!(client.claim_again(&claim).await.woken, None);
}

/// Only records are kept in order.
pub async fn an_answer_to_a_wake_neither_overtakes_nor_is_overtaken(backend: &impl Backend) {
    let client = Client::new(backend).await;
    let row = client.declare("a", 1).await;
    client.apply(Wake::new(KIND, "a")).await;
    let first = client.claim(row).await;
    client.record(&first, 2, failed(1)).await;
    client.answer(&first, 1, first.woken.clone()).await;
    client.answer(&first, 9, first.woken.clone()).await;
    client.record(&first, 3, failed(2)).await;
    let second = client.claim_again(&first).await;
    assert_eq!((second.past.failures, second.woken), (2, None));
}

/// Its holder can read it back for as long as the claim stands.
pub async fn a_claim_on_a_row_with_no_limit_has_a_record_of_its_own(backend: &impl Backend) {
    let (client, peer) = (Client::new(backend).await, Client::new(backend).await);
    let row = client.declare("a", Target::NoLimit).await;
    client.record(&client.claim(row).await, 1, failed(4)).await;
    assert_eq!(client.claims().await[0].past.failures, 4);
    assert_eq!(peer.claim(row).await.past, Past::default());
}

/// It has not failed on a holder whose last pass succeeded while it was being stopped.
pub async fn a_slot_remembers_where_it_failed_until_it_succeeds(backend: &impl Backend) {
    let [a, b, c] = clients(backend).await;
    let row = a.declare("a", 1).await;
    let mut claim = a.claim(row).await;
    let tries =
        [(&a, 3, &b, vec![a.lease]), (&b, 4, &c, vec![a.lease, b.lease]), (&c, 0, &a, vec![])];
    for (from, failures, to, failed_on) in tries {
        from.record(&claim, 1, failed(failures)).await;
        from.give(&claim, to, StopReason::Failing).await;
        claim = to.claim(row).await;
        assert_eq!((claim.arrival, &claim.failed_on), (Arrival::Failing, &failed_on));
    }
}
