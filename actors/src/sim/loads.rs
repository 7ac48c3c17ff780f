//! The members, and what each of them holds.

use std::collections::{BTreeMap, BTreeSet};

use super::listing::Change;
use super::tables::{StoredLease, Tables};
use super::{Holding, Terms};
use crate::model::{LeaseId, Row, RowId};
use crate::store::{Candidate, KindLoad, Load, Mark, Member, set_loads};

impl Tables {
    /// The leases' loads in the kinds that are wanted, summed up from the claims and the offers.
    pub(super) fn loads(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<KindLoad> {
        let mut loads = BTreeMap::<(LeaseId, &str), Load>::new();
        for (&id, lease) in &self.leases {
            for (kind, &changes) in &lease.changes {
                loads.entry((id, kind)).or_default().changes = changes;
            }
        }
        let mut offers = Vec::new();
        for claim in self.claims.values() {
            let (Holding { lease, kind, slot, .. }, weight) =
                (&claim.holding, u64::from(claim.weight));
            let own = loads.entry((*lease, kind)).or_default();
            let Some(offer) = claim.offer else {
                own.weight += weight;
                own.slots += u64::from(slot.is_some());
                continue;
            };
            own.leaving += weight;
            loads.entry((offer.to, kind)).or_default().arriving += weight;
            offers.push((*lease, offer.to, kind, weight));
        }
        let open = self.offers.values().filter(|offer| offer.is_open());
        offers.extend(open.map(|offer| (offer.from, offer.to, &offer.kind, offer.weight.into())));
        for (from, to, kind, weight) in offers {
            loads.entry((from, kind)).or_default().open_offers += 1;
            let recipient = loads.entry((to, kind)).or_default();
            recipient.weight += weight;
            recipient.slots += 1;
        }
        let wanted = loads.into_iter().filter(|((_, kind), _)| is_wanted(kind));
        wanted
            .map(|((lease_id, kind), load)| KindLoad { lease_id, kind: kind.into(), load })
            .collect()
    }

    pub(super) fn members(&self) -> Vec<Member> {
        let member = |(&id, lease): (&LeaseId, &StoredLease)| {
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
                loads: BTreeMap::new(),
                health: lease.health.clone(),
            }
        };
        let members = self.leases.iter().filter(|(_, lease)| lease.is_member());
        let mut members: Vec<_> = members.map(member).collect();
        set_loads(&mut members, &self.loads(|_| true));
        members
    }

    /// How much more weight of a kind the lease's ceiling allows. A raised weight can make it negative.
    pub(super) fn room_to_claim(&self, id: LeaseId, kind: &str) -> i128 {
        let lease = &self.leases[&id];
        let Some(&ceiling) = lease.candidate.ceilings.get(kind) else { return u64::MAX.into() };
        let claims = lease.claims.iter().map(|token| &self.claims[token]);
        let of_kind = claims.filter(|claim| *claim.holding.kind == *kind);
        i128::from(ceiling) - of_kind.map(|claim| i128::from(claim.weight)).sum::<i128>()
    }

    pub(super) fn reweigh(&mut self, lease: LeaseId, rows: &[RowId]) {
        let mut kinds = BTreeSet::new();
        for &row in rows {
            let token = self.claim_of(lease, row).map(|claim| claim.holding.token);
            if let Some(claim) = token.and_then(|token| self.claims.get_mut(&token)) {
                let weight = self.rows[&row].row.weight;
                if std::mem::replace(&mut claim.weight, weight) != weight {
                    kinds.insert(claim.holding.kind.clone());
                }
            }
        }
        if !kinds.is_empty() {
            self.announce(Change::Loads(kinds));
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
