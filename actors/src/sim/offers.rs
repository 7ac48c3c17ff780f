//! Offers of rows to named members, and the `Move` that asks for one.
//!
//! An offer is kept with its claim until that is released, and then with the slot.

use std::sync::Arc;

use tokio::time::Instant;

use super::listing::Change;
use super::tables::{StoredClaim, StoredLease, Tables};
use crate::Error;
use crate::model::{LeaseId, MoveTo, RowId, StopReason, Token};
use crate::store::{Member, OFFER_TIME, Offer, Offered, Offers};

/// An offer whose claim has been released. It stays after it has lapsed, until the slot is claimed.
#[derive(Clone)]
pub(super) struct OpenedOffer {
    pub(super) from: LeaseId,
    pub(super) to: LeaseId,
    pub(super) reason: StopReason,
    pub(super) kind: Arc<str>,
    pub(super) weight: u32,
    lapses: Instant,
}

impl OpenedOffer {
    pub(super) fn is_open(&self) -> bool {
        Instant::now() < self.lapses
    }
}

impl Tables {
    pub(super) fn open_offer(&self, row: RowId, slot: u32) -> Option<&OpenedOffer> {
        self.offers.get(&(row, slot)).filter(|offer| offer.is_open())
    }

    /// Whether a lease holds a row, or has an offer of it.
    fn has_row(&self, lease: LeaseId, row: RowId) -> bool {
        let mut opened = self.offers.range((row, 0)..=(row, u32::MAX));
        let is_for = |own: &StoredClaim| own.offer.is_some_and(|offer| offer.to == lease);
        self.claims_on_row(row).any(|claim| claim.holding.lease == lease || is_for(claim))
            || opened.any(|(_, offer)| offer.is_open() && offer.to == lease)
    }

    pub(super) fn offer(&mut self, batch: &Offers) -> Offered {
        let has_changed = |&(lease, seen): &(LeaseId, u64)| {
            self.leases.get(&lease).is_some_and(|lease| lease.changes.values().sum::<u64>() > seen)
        };
        let is_current = self.live(batch.lease).is_some_and(|own| own.epoch <= batch.epoch)
            && !batch.seen.iter().any(has_changed);
        let accepted = is_current.then(|| {
            let offers = batch.offers.iter().filter(|&&one| self.accept(batch.lease, one));
            offers.map(|offer| offer.row).collect()
        });
        Offered { accepted, members: self.members() }
    }

    fn accept(&mut self, from: LeaseId, offer: Offer) -> bool {
        let Some(claim) = self.claim_of(from, offer.row) else { return false };
        let (token, kind) = (claim.holding.token, claim.holding.kind.clone());
        let accepted = claim.holding.slot.is_some()
            && claim.offer.is_none()
            && (offer.reason == StopReason::Moved || claim.move_to.is_none())
            && self.leases.get(&offer.to).is_some_and(StoredLease::is_member)
            && !self.has_row(offer.to, offer.row);
        let claim = self.claim_mut(token);
        claim.move_to.take_if(|_| offer.reason == StopReason::Moved);
        if accepted {
            claim.offer = Some(offer);
            for lease in [from, offer.to] {
                self.leases.entry(lease).and_modify(|lease| lease.count_change(&kind));
            }
            self.announce(Change::Loads([kind].into()));
        }
        accepted
    }

    fn claim_mut(&mut self, token: Token) -> &mut StoredClaim {
        self.claims.get_mut(&token).expect("the claim was just found")
    }

    /// Opens the offer of a claim that was just released, if its recipient is still a member.
    pub(super) fn open_offer_of(
        &mut self,
        StoredClaim { holding, weight, offer, .. }: &StoredClaim,
    ) {
        if let (&Some(Offer { row, to, reason }), Some(slot)) = (offer, holding.slot)
            && self.rows.contains_key(&row)
            && self.leases.get(&to).is_some_and(StoredLease::is_member)
        {
            let (from, kind, weight) = (holding.lease, holding.kind.clone(), *weight);
            let lapses = Instant::now() + OFFER_TIME;
            self.offers.insert((row, slot), OpenedOffer { from, to, reason, kind, weight, lapses });
        }
    }

    /// Asks the holder of the row's lowest slot to give it up. Returns whether there was any need.
    pub(super) fn request_move(&mut self, id: RowId, to: Option<&str>) -> Result<bool, Error> {
        let row = &self.rows[&id].row;
        let refusal = |why: &str| {
            Error::Invalid(format!(
                "row {:?} of kind {:?} cannot be moved: {why}",
                row.key, row.kind
            ))
        };
        let claims = self.claims_by_name(id).map(|claim| &claim.holding);
        let claims: Vec<_> =
            claims.filter(|claim| claim.row == id && self.live(claim.lease).is_some()).collect();
        let lowest = claims.iter().min_by_key(|claim| claim.slot);
        let bound_for = lowest
            .map(|lowest| &self.claims[&lowest.token])
            .and_then(|claim| claim.offer.map(|offer| MoveTo::Lease(offer.to)).or(claim.move_to));
        let is_named = |lease: &StoredLease| to.is_none_or(|name| lease.candidate.name == name);
        if let Some(bound_for) = bound_for {
            let is_the_same = match bound_for {
                MoveTo::Lease(recipient) => self.leases.get(&recipient).is_some_and(is_named),
                MoveTo::LeastLoaded => to.is_none(),
            };
            return match is_the_same {
                true => Ok(true),
                false => Err(refusal("it is already on its way to another replica")),
            };
        }
        if claims.iter().any(|claim| Some(&*claim.holder) == to) {
            return Ok(false);
        }
        if row.target.is_none() {
            return Err(refusal("it has no limit, so it runs everywhere"));
        }
        let lowest = lowest.ok_or_else(|| refusal("no live replica holds it"))?;
        let asked_of = |lease: LeaseId| {
            let asked =
                self.claims.values().filter(|claim| claim.move_to == Some(MoveTo::Lease(lease)));
            let of_kind = asked.filter(|claim| claim.holding.kind == row.kind);
            of_kind.map(|claim| u64::from(claim.weight)).sum::<u64>() + u64::from(row.weight)
        };
        let may_get = |member: &Member| {
            let (lease, load) = (&self.leases[&member.lease], member.load(&row.kind));
            let afterwards = load.weight + load.leaving + asked_of(member.lease);
            is_named(lease)
                && lease.is_eligible(row)
                && member.ceilings.get(&*row.kind).is_none_or(|&most| afterwards <= most)
                && !self.has_row(member.lease, id)
        };
        let recipient = self.members().into_iter().find(may_get);
        let recipient =
            recipient.ok_or_else(|| refusal("no such replica is eligible and has room"))?;
        let token = lowest.token;
        self.claim_mut(token).move_to =
            Some(to.map_or(MoveTo::LeastLoaded, |_| MoveTo::Lease(recipient.lease)));
        self.announce(Change::Row(id));
        Ok(true)
    }
}
