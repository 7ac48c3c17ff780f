//! The members, and what each of them holds.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Terms;
use super::listing::Change;
use super::tables::{StoredLease, Tables};
use crate::model::{LeaseId, Row, RowId};
use crate::store::{Candidate, Load, Mark, Member};

fn add_to(load: &mut Load, weight: u32, is_on_slot: bool) {
    load.weight += u64::from(weight);
    load.slots += u64::from(is_on_slot);
}

/// The sums of the claims and the offers.
#[derive(Default)]
struct Sums<'a> {
    loads: BTreeMap<(LeaseId, &'a str), Load>,
    offers_from: BTreeMap<LeaseId, u64>,
}

impl Tables {
    fn sums(&self) -> Sums<'_> {
        let mut sums = Sums::default();
        for claim in self.claims.values() {
            let own = sums.loads.entry((claim.holding.lease, &claim.holding.kind)).or_default();
            match claim.offer {
                Some(_) => own.leaving += u64::from(claim.weight),
                None => add_to(own, claim.weight, claim.holding.slot.is_some()),
            }
            if let Some(offer) = claim.offer {
                let recipient = sums.loads.entry((offer.to, &claim.holding.kind)).or_default();
                recipient.arriving += u64::from(claim.weight);
            }
        }
        let recorded = self.claims.values().filter_map(|claim| {
            Some((claim.holding.lease, claim.offer?.to, &*claim.holding.kind, claim.weight))
        });
        let open = self.offers.values().filter(|offer| offer.is_open());
        let open = open.map(|offer| (offer.from, offer.to, &*offer.kind, offer.weight));
        for (from, to, kind, weight) in recorded.chain(open) {
            add_to(sums.loads.entry((to, kind)).or_default(), weight, true);
            *sums.offers_from.entry(from).or_default() += 1;
        }
        sums
    }

    pub(super) fn members(&self) -> Vec<Member> {
        let sums = self.sums();
        let member = |(&id, lease): (&LeaseId, &StoredLease)| {
            let load = |(kind, &changes): (&Arc<str>, &u64)| {
                let sum = sums.loads.get(&(id, &**kind)).copied().unwrap_or_default();
                (kind.to_string(), Load { changes, ..sum })
            };
            let candidate = Candidate::clone(&lease.candidate);
            Member {
                lease: id,
                renewals: lease.renewals,
                scope: candidate.scope,
                labels: candidate.labels,
                size: candidate.size,
                kinds: candidate.kinds,
                pinned: candidate.pinned,
                ceilings: candidate.ceilings,
                loads: lease.changes.iter().map(load).collect(),
                open_offers: sums.offers_from.get(&id).copied().unwrap_or(0),
                health: lease.health.clone(),
            }
        };
        self.leases.iter().filter(|(_, lease)| lease.is_member()).map(member).collect()
    }

    /// How much more weight of a kind the lease's ceiling allows. A raised weight can make it negative.
    pub(super) fn room(&self, lease: LeaseId, kind: &str) -> i128 {
        let Some(&ceiling) = self.leases[&lease].candidate.ceilings.get(kind) else {
            return u64::MAX.into();
        };
        let load = self.sums().loads.get(&(lease, kind)).copied().unwrap_or_default();
        i128::from(ceiling) - i128::from(load.weight + load.leaving)
    }

    /// The same, but without the rows that others still hold for the lease.
    pub(super) fn room_to_claim(&self, lease: LeaseId, kind: &str) -> i128 {
        let has_ceiling = self.leases[&lease].candidate.ceilings.contains_key(kind);
        let load = has_ceiling.then(|| self.sums().loads.get(&(lease, kind)).copied()).flatten();
        self.room(lease, kind) + i128::from(load.map_or(0, |load| load.arriving))
    }

    pub(super) fn reweigh(&mut self, lease: LeaseId, rows: &[RowId]) {
        let mut changed = false;
        for &row in rows {
            let token = self.claim_of(lease, row).map(|claim| claim.holding.token);
            if let Some(claim) = token.and_then(|token| self.claims.get_mut(&token)) {
                let weight = self.rows[&row].row.weight;
                changed |= std::mem::replace(&mut claim.weight, weight) != weight;
            }
        }
        if changed {
            self.announce(Change::Members);
        }
    }

    /// Reweighs the rows that changed after `mark`, or all if the log cannot tell which did.
    pub(super) fn reweigh_since(&mut self, lease: LeaseId, mark: &Mark) {
        let changed = |change: &Change| match *change {
            Change::Row(row) => Some(row),
            _ => None,
        };
        let rows: Vec<_> = match self.news_since(mark) {
            Some(news) => news.iter().filter_map(changed).collect(),
            None => self.rows.keys().copied().collect(),
        };
        self.reweigh(lease, &rows);
    }

    /// What the history keeps of a claim that was just made. It goes by the rows themselves, and not
    /// by the sums that allowed the claim.
    pub(super) fn terms(&self, lease: LeaseId, row: Row) -> Option<Box<Terms>> {
        let lease = self.leases.get(&lease)?;
        let held =
            lease.claims.iter().filter_map(|token| self.rows.get(&self.claims[token].holding.row));
        let weights =
            held.filter(|held| held.row.kind == row.kind).map(|held| u64::from(held.row.weight));
        let weight_held = lease.candidate.ceilings.contains_key(&*row.kind).then(|| weights.sum());
        Some(Box::new(Terms { row, holder: lease.candidate.clone(), weight_held }))
    }
}
