//! Offers of rows to named members, and the `Move` that asks for one.
//!
//! An offer is kept with its claim until that is released, and then with the slot.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::time::Instant;

use super::listing::Change;
use super::tables::{StoredClaim, StoredLease, Tables};
use crate::Error;
use crate::model::{LeaseId, RowId, StopReason, Token};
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

    /// The leases that hold a row, or have an offer of it.
    pub(super) fn holders(&self, row: RowId) -> BTreeSet<LeaseId> {
        let claims = self.claims_by_name(row).filter(|claim| claim.holding.row == row);
        let claims =
            claims.flat_map(|own| [Some(own.holding.lease), own.offer.map(|offer| offer.to)]);
        let opened = self.offers.range((row, 0)..=(row, u32::MAX)).map(|(_, offer)| offer);
        claims
            .flatten()
            .chain(opened.filter(|offer| offer.is_open()).map(|offer| offer.to))
            .collect()
    }

    pub(super) fn offer(&mut self, batch: &Offers) -> Offered {
        let has_changed = |&(lease, seen): &(LeaseId, u64)| {
            self.leases.get(&lease).is_some_and(|lease| lease.changes.values().sum::<u64>() > seen)
        };
        let is_current = self.live(batch.lease).is_some_and(|own| own.epoch <= batch.epoch)
            && !batch.seen.iter().any(has_changed);
        let mut rooms = BTreeMap::new();
        let accepted = is_current.then(|| {
            let offers =
                batch.offers.iter().filter(|&&one| self.accept(batch.lease, one, &mut rooms));
            offers.map(|offer| offer.row).collect()
        });
        Offered { accepted, members: self.members() }
    }

    /// `rooms` is what the batch has left of each recipient's room in each kind.
    fn accept(
        &mut self,
        from: LeaseId,
        offer: Offer,
        rooms: &mut BTreeMap<(LeaseId, Arc<str>), i128>,
    ) -> bool {
        let Some(claim) = self.claim_of(from, offer.row) else { return false };
        let (token, row) = (claim.holding.token, self.rows[&offer.row].row.clone());
        let recipient = self.leases.get(&offer.to).filter(|lease| lease.is_member());
        let accepted = claim.holding.slot.is_some()
            && claim.offer.is_none()
            && (offer.reason == StopReason::Moved || claim.move_to.is_none())
            && recipient.is_some_and(|lease| lease.is_eligible(&row))
            && !self.holders(row.id).contains(&offer.to)
            && {
                let room = rooms.entry((offer.to, row.kind.clone()));
                let room = room.or_insert_with(|| self.room(offer.to, &row.kind));
                *room -= i128::from(row.weight);
                *room >= 0
            };
        let claim = self.claim_mut(token);
        claim.move_to.take_if(|to| *to == offer.to);
        if accepted {
            claim.offer = Some(offer);
            for lease in [from, offer.to] {
                self.leases.entry(lease).and_modify(|lease| lease.count_change(&row.kind));
            }
            self.announce(Change::Members);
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
            .and_then(|claim| claim.offer.map(|offer| offer.to).or(claim.move_to));
        if let Some(recipient) = bound_for {
            let is_named = |lease: &StoredLease| to.is_none_or(|name| lease.candidate.name == name);
            return match self.leases.get(&recipient).is_some_and(is_named) {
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
            let asked = self.claims.values().filter(|claim| claim.move_to == Some(lease));
            let of_kind = asked.filter(|claim| claim.holding.kind == row.kind);
            of_kind.map(|claim| u64::from(claim.weight)).sum::<u64>() + u64::from(row.weight)
        };
        let may_get = |member: &Member| {
            let lease = &self.leases[&member.lease];
            to.is_none_or(|name| lease.candidate.name == name)
                && lease.is_eligible(row)
                && self.room(member.lease, &row.kind) >= asked_of(member.lease).into()
                && claims.iter().all(|claim| claim.lease != member.lease)
        };
        let rank = |member: &Member| {
            let load = member.load(&row.kind);
            let after = (load.weight + asked_of(member.lease)) as f64 / f64::from(member.size);
            // The bits of a positive float are in the same order as its values.
            after.to_bits()
        };
        let recipient = self.members().into_iter().filter(may_get).min_by_key(rank);
        let recipient =
            recipient.ok_or_else(|| refusal("no such replica is eligible and has room"))?;
        let token = lowest.token;
        self.claim_mut(token).move_to = Some(recipient.lease);
        self.announce(Change::Row(id));
        Ok(true)
    }
}
