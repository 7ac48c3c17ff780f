//! Offers, and the `Move` that asks for one.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Backend, Client, KIND, candidate, clients};
use crate::Error;
use crate::messages::Move;
use crate::model::StopReason::{self, Failing, Moved, Rebalance};
use crate::model::{MoveTo, RowId, Target};
use crate::planner::vacancy::Vacancy;
use crate::store::{Arrival, Candidate, Claim, OFFER_TIME, Offer, Offers, set_loads};

impl Client {
    fn batch(&self, rows: &[RowId], to: &Self, reason: StopReason) -> Offers {
        let offers = rows.iter().map(|&row| Offer { row, to: to.lease, reason }).collect();
        Offers { lease: self.lease, epoch: 0, seen: Vec::new(), offers }
    }

    /// Returns whether the offer was accepted.
    async fn offer(&self, row: RowId, to: &Self, reason: StopReason) -> bool {
        let offered = self.store.offer(&self.batch(&[row], to, reason)).await.unwrap();
        offered.accepted.expect("nothing is out of date") == [row]
    }

    /// Offers a row and releases it. Returns a time before the offer opened.
    pub(super) async fn give(&self, claim: &Claim, to: &Self, reason: StopReason) -> Instant {
        assert!(self.offer(claim.row, to, reason).await);
        let before = Instant::now();
        assert_eq!(self.store.release(&[(claim.token, reason)]).await.unwrap(), []);
        before
    }

    async fn move_request(&self, key: &str) -> Option<MoveTo> {
        self.row(key).await.details.expect("the row is held").move_to
    }

    async fn named(backend: &impl Backend, name: &str, size: u32) -> Self {
        Self::managing(backend, Candidate { name: name.into(), size, ..candidate("") }).await
    }
}

/// The giver keeps the claim meanwhile, and can read the offer back.
pub async fn an_offer_counts_for_its_recipient_at_once(backend: &impl Backend) {
    let [giver, mut recipient] = clients(backend).await;
    let row = giver.claim(giver.put("a", |row| row.weight(5)).await).await.row;
    let mut before = recipient.list().await.members.unwrap();
    let offered = giver.store.offer(&giver.batch(&[row], &recipient, Rebalance)).await.unwrap();
    assert_eq!(offered.accepted, Some(vec![row]));
    let [from, to] = [0, 1].map(|place| offered.members[place].load(KIND));
    assert_eq!((from.weight, from.leaving, from.slots), (0, 5, 0));
    assert_eq!((to.weight, to.leaving, to.arriving, to.slots), (5, 0, 5, 1));
    assert!(from.changes > before[0].changes() && to.changes > before[1].changes());
    assert_eq!((offered.members[0].open_offers(), offered.members[1].open_offers()), (1, 0));
    set_loads(&mut before, &recipient.list().await.loads);
    assert_eq!(before, offered.members);
    assert_eq!(giver.holders(row).await, [giver.lease, recipient.lease]);
    assert_eq!(giver.claims().await[0].offered, Some(Rebalance));
    assert_eq!(recipient.try_claim(row).await, None);
}

/// The claim takes the offer's place in the load.
pub async fn only_the_recipient_can_claim_an_offered_slot(backend: &impl Backend) {
    let [giver, recipient, other] = clients(backend).await;
    let claim = giver.claim(giver.put("a", |row| row.weight(5)).await).await;
    let (row, opened) = (claim.row, giver.give(&claim, &recipient, Rebalance).await);
    let found = [other.find_free(&[row]).await, recipient.find_free(&[row]).await];
    let taken = [giver.take(&[row], 1).await, other.take(&[row], 1).await];
    let counted = recipient.load().await.weight;
    // On a slow machine the offer may have lapsed.
    if opened.elapsed() < OFFER_TIME {
        let vacancy = |holders, offered| [Vacancy { row, holders, open: 0, offered }];
        assert_eq!(found, [vacancy(vec![recipient.lease], false), vacancy(vec![], true)]);
        assert_eq!((taken.concat(), counted), (vec![], 5));
        assert_eq!(recipient.claim(row).await.arrival, Arrival::Ordinary);
        assert_eq!((recipient.load().await.weight, giver.members().await[0].open_offers()), (5, 0));
    }
}

/// Others get the free slot that is not offered, although it is higher.
pub async fn an_offer_is_of_one_slot(backend: &impl Backend) {
    let [giver, recipient, other] = clients(backend).await;
    let claim = giver.claim(giver.declare("a", 2).await).await;
    let opened = giver.give(&claim, &recipient, Moved).await;
    let (second, first) = (other.claim(claim.row).await, recipient.claim(claim.row).await);
    if opened.elapsed() < OFFER_TIME {
        assert_eq!((second.slot, second.arrival), (Some(1), Arrival::Ordinary));
        assert_eq!((first.slot, first.arrival), (Some(0), Arrival::Moved));
    }
}

/// The next claim still learns why the slot was given up, if that concerns it.
pub async fn an_offer_lapses_after_two_seconds(backend: &impl Backend) {
    let [giver, recipient, other] = clients(backend).await;
    let cases = [
        ("a", Moved, &recipient, Arrival::Moved),
        ("b", Moved, &other, Arrival::Ordinary),
        ("c", Failing, &other, Arrival::Failing),
    ];
    for (key, reason, ..) in cases {
        giver.give(&giver.claim(giver.declare(key, 1).await).await, &recipient, reason).await;
    }
    sleep(OFFER_TIME + Duration::from_millis(100)).await;
    assert_eq!((recipient.load().await.weight, giver.members().await[0].open_offers()), (0, 0));
    for (key, _, taker, arrival) in cases {
        let row = giver.row(key).await.id;
        assert_eq!(giver.holders(row).await, []);
        let claim = taker.claim(row).await;
        assert_eq!(claim.arrival, arrival, "{key}");
        taker.release(&claim).await;
        assert_eq!(taker.claim(row).await.arrival, Arrival::Ordinary);
    }
}

/// Anyone can then claim the row at once.
pub async fn an_offer_is_dropped_if_its_giver_or_its_recipient_goes(backend: &impl Backend) {
    let [leaver, giver, recipient, other] = clients(backend).await;
    let row = leaver.claim(leaver.declare("a", 1).await).await.row;
    assert!(leaver.offer(row, &recipient, Failing).await);
    leaver.store.leave(leaver.lease).await.unwrap();
    assert_eq!(recipient.load().await.weight, 0);
    let claim = giver.claim(row).await;
    assert!(giver.offer(row, &recipient, Failing).await);
    recipient.store.drain(recipient.lease).await.unwrap();
    giver.release(&claim).await;
    assert_eq!([claim.arrival, other.claim(row).await.arrival], [Arrival::Ordinary; 2]);
}

/// Not to one that is no member, or holds the row or has an offer of it.
pub async fn an_offer_is_accepted_only_for_a_member_that_can_take_the_row(backend: &impl Backend) {
    let [giver, holder, recipient, other] = clients(backend).await;
    let row = giver.put("a", |row| row.target(2).scope("eu")).await;
    let everywhere = giver.declare("all", Target::NoLimit).await;
    giver.take(&[row, everywhere], 2).await;
    holder.claim(row).await;
    let standby = Client::joined(backend, candidate("")).await;
    for unfit in [&standby, &holder, &giver] {
        assert!(!giver.offer(row, unfit, Rebalance).await);
    }
    assert!(!giver.offer(everywhere, &recipient, Rebalance).await, "it is on no slot");
    assert!(!other.offer(row, &recipient, Rebalance).await, "it is not the holder");
    assert!(giver.offer(row, &recipient, Rebalance).await);
    assert!(!giver.offer(row, &other, Rebalance).await, "it is offered already");
    assert!(!holder.offer(row, &recipient, Rebalance).await, "that one has an offer");
}

/// For as long as it holds the row, and not against the recipient's.
pub async fn a_row_on_offer_counts_against_its_holders_ceiling(backend: &impl Backend) {
    let (giver, small) = (Client::new(backend).await, Client::with_ceiling(backend, 10).await);
    let mut claims = Vec::new();
    for key in ["a", "b", "c"] {
        claims.push(giver.claim(giver.put(key, |row| row.weight(5)).await).await);
    }
    let (rows, free) =
        (Vec::from_iter(claims.iter().map(|own| own.row)), giver.declare("d", 1).await);
    let offered = giver.store.offer(&giver.batch(&rows[..2], &small, Rebalance)).await.unwrap();
    assert_eq!(offered.accepted.map(super::sorted), Some(rows[..2].into()));
    small.release(&small.claim(free).await).await;
    for claim in &claims[..2] {
        giver.release(claim).await;
    }
    assert_eq!(small.take(&rows, 3).await, rows[..2]);
    assert!(small.offer(rows[0], &giver, Rebalance).await);
    assert_eq!(small.take(&[free], 1).await, []);
}

/// A member has had a change since it was seen, or the giver has made a resync.
pub async fn offers_that_rest_on_old_news_are_not_made(backend: &impl Backend) {
    let [giver, recipient] = clients(backend).await;
    let row = giver.claim(giver.declare("a", 1).await).await.row;
    let seen =
        async || Vec::from_iter(giver.members().await.iter().map(|m| (m.lease, m.changes())));
    let old = seen().await;
    recipient.claim(giver.declare("b", 1).await).await;
    giver.store.resync(giver.lease, 1, None).await.unwrap();
    let new = seen().await;
    for (epoch, seen, accepted) in
        [(1, old, None), (0, new.clone(), None), (1, new, Some(vec![row]))]
    {
        let offers = Offers { epoch, seen, ..giver.batch(&[row], &recipient, Rebalance) };
        let offered = giver.store.offer(&offers).await.unwrap();
        assert_eq!((offered.accepted, offered.members.len()), (accepted, 2));
    }
}

/// A request stands against any other, and ends with an offer for that reason or with the claim.
pub async fn a_move_is_a_request_to_the_holder_of_the_lowest_slot(backend: &impl Backend) {
    let [mut holder, second] = clients(backend).await;
    let (b, c) = (Client::named(backend, "b", 1).await, Client::named(backend, "c", 1).await);
    let row = holder.declare("a", 2).await;
    let (claim, _) = (holder.claim(row).await, second.claim(row).await);
    holder.list().await;
    for again in [Move::new(KIND, "a").to("c"), Move::new(KIND, "a").to("c"), Move::new(KIND, "a")]
    {
        assert_eq!(holder.apply(again).await, 1);
    }
    let elsewhere = holder.store.apply(&Move::new(KIND, "a").to("b").into()).await;
    assert!(matches!(&elsewhere, Err(Error::Invalid(why)) if why.contains("on its way")));
    assert!(!holder.offer(row, &b, Rebalance).await);
    assert_eq!(holder.list().await.changed, [row]);
    assert_eq!(second.move_request("a").await, None);
    assert_eq!(
        holder.claims().await[0].details.as_ref().unwrap().move_to,
        Some(MoveTo::Lease(c.lease))
    );
    c.store.drain(c.lease).await.unwrap();
    assert!(!holder.offer(row, &second, Rebalance).await);
    assert_eq!(holder.move_request("a").await, Some(MoveTo::Lease(c.lease)));
    assert!(!holder.offer(row, &c, Moved).await);
    assert_eq!(holder.move_request("a").await, None);

    holder.apply(Move::new(KIND, "a")).await;
    assert_eq!(holder.move_request("a").await, Some(MoveTo::LeastLoaded));
    holder.release(&claim).await;
    assert_eq!(holder.claim(row).await.details.unwrap().move_to, None);
}

/// One that names a replica needs room there.
pub async fn a_move_without_a_name_leaves_the_choice_to_the_holder(backend: &impl Backend) {
    let [holder, _other] = clients(backend).await;
    holder.claim(holder.declare("a", 1).await).await;
    assert_eq!(holder.apply(Move::new(KIND, "a")).await, 1);
    assert_eq!(holder.move_request("a").await, Some(MoveTo::LeastLoaded));

    // Requests that have not been answered yet use up room too.
    let tight =
        Candidate { name: "tight".into(), ceilings: [(KIND.into(), 1)].into(), ..candidate("") };
    Client::managing(backend, tight).await;
    for (key, fits) in [("c", true), ("d", false)] {
        holder.claim(holder.declare(key, 1).await).await;
        let answer = holder.store.apply(&Move::new(KIND, key).to("tight").into()).await;
        assert_eq!(answer.is_ok(), fits, "{answer:?}");
    }
}

/// A row that is where it should be is no error.
pub async fn a_move_that_cannot_be_made_is_refused(backend: &impl Backend) {
    let holder = Client::named(backend, "holder", 1).await;
    let full =
        Candidate { name: "full".into(), ceilings: [(KIND.into(), 1)].into(), ..candidate("") };
    Client::managing(backend, full).await;
    Client::managing(backend, Candidate { name: "abroad".into(), ..candidate("us") }).await;
    holder.claim(holder.put("a", |row| row.weight(2).scope("eu")).await).await;
    holder.claim(holder.declare("all", Target::NoLimit).await).await;
    holder.declare("free", 1).await;
    let named = ["full", "abroad", "nobody"].map(|name| Move::new(KIND, "a").to(name));
    for refused in named.into_iter().chain(["all", "free"].map(|key| Move::new(KIND, key))) {
        let answer = holder.store.apply(&refused.clone().into()).await;
        assert!(matches!(answer, Err(Error::Invalid(_))), "{refused:?}: {answer:?}");
    }
    let unknown = Error::UnknownRow { kind: KIND.into(), key: "b".into() };
    assert_eq!(holder.store.apply(&Move::new(KIND, "b").into()).await, Err(unknown));
    assert_eq!(holder.apply(Move::new(KIND, "a").to("holder")).await, 0);
    assert_eq!(holder.move_request("a").await, None);
}
