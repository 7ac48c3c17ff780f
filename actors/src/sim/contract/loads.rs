//! Eligibility, weights and ceilings.

use super::{Backend, Client, KIND, OTHER, candidate, clients, labels};
use crate::messages::Declare;
use crate::model::Target;
use crate::planner::vacancy::Vacancy;
use crate::store::{Candidate, HealthNote, KindLoad, Load, Member};

/// Each lease is told of the others' scopes, labels, sizes and ceilings.
pub async fn a_member_is_listed_as_it_joined(backend: &impl Backend) {
    let watcher = Client::new(backend).await;
    let (labels, ceilings) =
        (labels(&[("it's", "\"é\""), ("zone", "")]), [(KIND.into(), 1 << 40)].into());
    let joined = Candidate { labels, size: 7, ceilings, ..candidate("eu/orders") };
    let lease = Client::managing(backend, joined.clone()).await.lease;
    let Candidate { scope, kinds, pinned, labels, size, ceilings, .. } = joined;
    let listed = Member { loads: [].into(), ..watcher.members().await.remove(1) };
    assert_eq!(
        listed,
        Member { lease, scope, labels, size, kinds, pinned, ceilings, ..Member::default() }
    );
}

/// The store makes nothing of it.
pub async fn a_note_of_health_is_news_and_is_listed_as_it_was_published(backend: &impl Backend) {
    let [a, mut b] = clients(backend).await;
    let note = HealthNote {
        sick_in: [KIND.into()].into(),
        trial_due_at_changes: [(KIND.into(), 1 << 60)].into(),
        failure_percent: [(OTHER.into(), 5)].into(),
        worked_after: [(OTHER.into(), [(b.lease, 2)].into())].into(),
    };
    b.list().await;
    a.store.publish_health(a.lease, &note).await.unwrap();
    let members = b.list().await.members.expect("it is news");
    assert_eq!([&members[0].health, &members[1].health], [&note, &HealthNote::default()]);
}

/// The listing has the row all the same, so that a holder learns that it must stop.
pub async fn a_row_is_claimed_only_with_every_label_that_it_requires(backend: &impl Backend) {
    let needed = [("region", "eu"), ("gpu", "yes")];
    let row = Client::new(backend).await.put("a", |row| row.requires(needed).weight(9)).await;
    for lacking in [&[][..], &needed[..1], &[("region", "us"), ("gpu", "yes")]] {
        let client = Client::labelled(backend, lacking).await;
        assert_eq!(client.try_claim(row).await, None);
        let listed = client.row("a").await;
        assert_eq!((listed.requires, listed.weight), (labels(&needed), 9));
    }
    let client = Client::labelled(backend, &[needed[0], needed[1], ("more", "1")]).await;
    assert_eq!(client.claim(row).await.weight, 9);
}

/// The call that claims looks at the scope, the kind and the labels itself.
pub async fn a_row_that_stops_suiting_during_an_attempt_is_not_claimed(backend: &impl Backend) {
    let root = Client::new(backend).await;
    let client =
        Client::managing(backend, Candidate { kinds: vec![KIND.into()], ..candidate("eu") }).await;
    root.apply(Declare::new(OTHER, "other")).await;
    let rows = [root.declare("a", 1).await, root.declare("b", 1).await, root.row("other").await.id];
    assert_eq!(client.find_free(&rows).await.len(), 2);
    root.put("a", |row| row.scope("us")).await;
    root.put("b", |row| row.requires([("gpu", "yes")])).await;
    assert_eq!(client.take(&rows, 3).await, []);
}

/// Only the loads in the kinds that were asked for come with it.
pub async fn a_vacancy_names_the_holders_and_counts_the_open_slots(backend: &impl Backend) {
    let [holder, client] = clients(backend).await;
    let mut rows = Vec::new();
    for (key, target) in [("one", 1.into()), ("three", 3.into()), ("all", Target::NoLimit)] {
        rows.push(holder.claim(holder.declare(key, target).await).await.row);
    }
    let free = client.find_free(&rows).await;
    let vacancy = |row, holders, open| Vacancy { row, holders, open, offered: false };
    assert_eq!(free, [vacancy(rows[1], vec![holder.lease], 2), vacancy(rows[2], vec![], 1)]);
    let loads =
        async |kind: &str| client.store.read_slots(&rows, &[kind.into()]).await.unwrap().loads;
    let held = KindLoad { lease_id: holder.lease, kind: KIND.into(), load: holder.load().await };
    assert_eq!((loads(KIND).await, loads(OTHER).await), (vec![held], vec![]));
    assert_eq!(client.holders(rows[0]).await, [holder.lease]);
}

/// A release takes off what the claim counted with, whatever the row weighs by then.
pub async fn a_load_is_the_sum_of_the_claims(backend: &impl Backend) {
    let client = Client::labelled(backend, &[("gpu", "yes")]).await;
    let heavy = client.claim(client.put("a", |row| row.weight(40)).await).await;
    client.claim(client.put("b", |row| row.weight(2).requires([("gpu", "yes")])).await).await;
    let before = client.load().await;
    assert_eq!((before.weight, before.slots), (42, 2));
    client.put("a", |row| row.weight(7)).await;
    client.release(&heavy).await;
    let after = client.load().await;
    assert_eq!((after.weight, after.slots), (2, 1));
    assert!(0 < before.changes && before.changes < after.changes);
}

/// That is news to the other members, but it is not counted among the `changes`.
pub async fn a_claim_counts_as_it_was_made_until_it_is_reweighed(backend: &impl Backend) {
    let (mut client, peer) =
        (Client::labelled(backend, &[("gpu", "yes")]).await, Client::new(backend).await);
    let row = client.claim(client.declare("a", 1).await).await.row;
    let before = client.load().await;
    client.put("a", |row| row.weight(5).requires([("gpu", "yes")])).await;
    peer.store.reweigh(peer.lease, &[row]).await.unwrap();
    assert_eq!(client.load().await, before);
    client.list().await;
    for is_news in [true, false] {
        client.store.reweigh(client.lease, &[row]).await.unwrap();
        assert_eq!(client.list().await.loads.len(), usize::from(is_news));
    }
    assert_eq!(client.load().await, Load { weight: 5, ..before });
    assert_eq!(client.claims().await[0].weight, 5);
}

/// A lighter row behind it is not taken either, and another kind is not held up.
pub async fn an_attempt_stops_at_the_first_row_over_the_ceiling(backend: &impl Backend) {
    let client = Client::with_ceiling(backend, 10).await;
    let mut rows = Vec::new();
    for (key, weight) in [("a", 6), ("b", 5), ("c", 4)] {
        rows.push(client.put(key, |row| row.weight(weight)).await);
    }
    client.apply(Declare::new(OTHER, "other").weight(99)).await;
    rows.push(client.row("other").await.id);
    assert_eq!(client.take(&rows, 4).await, [rows[0], rows[3]]);
    assert_eq!(client.take(&rows[2..], 1).await, [rows[2]]);
    let everywhere = client.declare("all", Target::NoLimit).await;
    assert_eq!(client.take(&[everywhere], 1).await, []);
}

/// The lease has not heard of the raised weight yet.
pub async fn a_ceiling_goes_by_the_weights_as_they_are(backend: &impl Backend) {
    let mut client = Client::with_ceiling(backend, 10).await;
    let (held, free) = (client.declare("a", 1).await, client.declare("b", 1).await);
    client.claim(held).await;
    client.list().await;
    client.put("a", |row| row.weight(12)).await;
    assert_eq!((client.take(&[free], 1).await, client.held().await), (vec![], vec![held]));
    client.put("a", |row| row.weight(9)).await;
    assert_eq!(client.take(&[free], 1).await, [free]);
}
