//! How many slots of each kind each member of a scope should hold, as version 0.1.0 works it out.
//!
//! While such a replica is near, every member must come to the same shares as it does, or they would
//! pass rows to and fro. It sees no row that has `requires`, and does not know that a member with a
//! ceiling on a kind runs that kind.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::store::{LeaseId, Member};

/// How many of a kind's wanted rows have each target.
#[derive(Clone, Debug, Default)]
pub(super) struct Demand(BTreeMap<u32, u64>);

impl Demand {
    pub(super) fn add(&mut self, target: u32, rows: u64) {
        *self.0.entry(target).or_default() += rows;
    }

    /// The slots that so many replicas can fill, since each takes at most one of a row.
    fn slots(&self, replicas: usize) -> u64 {
        self.0.iter().map(|(&target, rows)| u64::from(target).min(replicas as u64) * rows).sum()
    }
}

/// One member's part in one kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Part {
    pub(super) lease: LeaseId,
    pub(super) share: u64,
    pub(super) held: u64,
}

/// A kind whose slots are being dealt out.
struct Deal<'a> {
    kind: &'a str,
    parts: Vec<Part>,
    base: u64,
    /// Remainders that nobody has yet.
    spare: u64,
    pinned: bool,
}

/// Each kind's parts, by ascending lease. They add up to the kind's slots exactly.
pub(super) fn shares<'a, 'd>(
    members: &[&Member],
    demand: impl IntoIterator<Item = (&'a str, &'d Demand)>,
) -> BTreeMap<&'a str, Vec<Part>> {
    // Totals are only evened out among kinds that have the same runners. A replica does not list
    // the kinds that it lacks, and two that disagreed on the totals would pass rows to and fro.
    let mut groups: BTreeMap<Vec<LeaseId>, Vec<Deal>> = BTreeMap::new();
    for (kind, demand) in demand {
        let runs = |member: &&Member| member.runs(kind) && !member.ceilings.contains_key(kind);
        let runners: Vec<_> = members.iter().copied().filter(runs).collect();
        if !runners.is_empty() {
            let leases = runners.iter().map(|member| member.lease).collect();
            groups.entry(leases).or_default().push(Deal::new(kind, demand, &runners));
        }
    }
    let mut shares = BTreeMap::new();
    for (leases, mut deals) in groups {
        let total = |i: usize| deals.iter().map(|deal| deal.parts[i].share).sum();
        let mut totals: Vec<u64> = (0..leases.len()).map(total).collect();
        deals.iter_mut().for_each(|deal| deal.give_spare(&mut totals));
        while deals.iter_mut().any(|deal| deal.move_remainder(&mut totals)) {}
        shares.extend(deals.into_iter().map(|deal| (deal.kind, deal.parts)));
    }
    shares
}

impl<'a> Deal<'a> {
    /// Gives everyone the whole part, and leaves remainders with those who hold them already.
    fn new(kind: &'a str, demand: &Demand, runners: &[&Member]) -> Self {
        let slots = demand.slots(runners.len());
        let (base, mut spare) = (slots / runners.len() as u64, slots % runners.len() as u64);
        let part = |member: &&Member| Part {
            lease: member.lease,
            share: base,
            held: member.load(kind).plain_slots,
        };
        let mut parts: Vec<_> = runners.iter().map(part).collect();
        // By lease rather than by count, so that the choice stands while counts fall.
        for part in parts.iter_mut().filter(|part| part.held > base).take(spare as usize) {
            part.share += 1;
            spare -= 1;
        }
        let pinned = runners.iter().any(|member| member.pinned.iter().any(|k| k == kind));
        Self { kind, parts, base, spare, pinned }
    }

    /// The member with the lowest total among those without a remainder of this kind.
    fn neediest(&self, totals: &[u64]) -> Option<usize> {
        (0..totals.len()).filter(|&i| self.parts[i].share == self.base).min_by_key(|&i| totals[i])
    }

    fn give_spare(&mut self, totals: &mut [u64]) {
        for _ in 0..self.spare {
            if let Some(to) = self.neediest(totals) {
                self.parts[to].share += 1;
                totals[to] += 1;
            }
        }
    }

    /// Moves one remainder if that narrows a gap of more than 1 between two totals.
    fn move_remainder(&mut self, totals: &mut [u64]) -> bool {
        let holders = (0..totals.len()).filter(|&i| self.parts[i].share > self.base);
        let from = holders.min_by_key(|&i| Reverse(totals[i]));
        let (Some(from), Some(to)) = (from, self.neediest(totals)) else { return false };
        if totals[from] <= totals[to] + 1 || (self.pinned && self.parts[from].held > self.base) {
            return false;
        }
        self.parts[from].share -= 1;
        totals[from] -= 1;
        self.parts[to].share += 1;
        totals[to] += 1;
        true
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::store::Load;

    /// `held[member][kind]` in, shares out in the same shape. Every row has a target of 1.
    fn deal(rows: &[u64], held: &[Vec<u64>]) -> Vec<Vec<u64>> {
        let kinds: Vec<_> = (0..rows.len()).map(|kind| format!("{kind:02}")).collect();
        let demand: Vec<_> = rows.iter().map(|&rows| Demand([(1, rows)].into())).collect();
        let load = |&plain_slots: &u64| Load { plain_slots, ..Load::default() };
        let member = |(lease, held): (i64, &Vec<u64>)| Member {
            lease: LeaseId(lease),
            kinds: kinds.clone(),
            loads: kinds.iter().cloned().zip(held.iter().map(load)).collect(),
            ..Member::default()
        };
        let members: Vec<_> = (0..).zip(held).map(member).collect();
        let members: Vec<_> = members.iter().collect();
        let shares = shares(&members, kinds.iter().map(String::as_str).zip(&demand));
        (0..held.len()).map(|i| shares.values().map(|parts| parts[i].share).collect()).collect()
    }

    #[test]
    fn a_remainder_stays_where_it_is() {
        assert_eq!(deal(&[301], &[vec![0], vec![301], vec![0]]), [[100], [101], [100]]);
    }

    #[test]
    fn kinds_of_one_row_are_spread_by_the_totals() {
        let shares = deal(&[1; 30], &[vec![1; 30], vec![0; 30], vec![0; 30]]);
        assert_eq!(shares.iter().map(|own| own.iter().sum()).collect::<Vec<u64>>(), [10; 3]);
    }

    #[test]
    fn a_row_counts_for_no_more_slots_than_there_are_replicas() {
        assert_eq!(Demand([(1, 4), (5, 2)].into()).slots(3), 10);
    }

    #[test]
    fn shares_add_up_are_even_and_stand_once_reached() {
        let mut rng = SmallRng::seed_from_u64(1);
        for _ in 0..500 {
            let rows: Vec<u64> =
                (0..rng.random_range(1..12)).map(|_| rng.random_range(0..9)).collect();
            let mut held = vec![vec![0; rows.len()]; rng.random_range(1..7)];
            for (kind, &count) in rows.iter().enumerate() {
                for _ in 0..rng.random_range(0..=count) {
                    let member = rng.random_range(0..held.len());
                    held[member][kind] += 1;
                }
            }
            let shares = deal(&rows, &held);
            let spread =
                |counts: Vec<u64>| counts.iter().max().unwrap() - counts.iter().min().unwrap();
            for (kind, &count) in rows.iter().enumerate() {
                assert_eq!(shares.iter().map(|own| own[kind]).sum::<u64>(), count);
                assert!(spread(shares.iter().map(|own| own[kind]).collect()) <= 1);
            }
            assert!(spread(shares.iter().map(|own| own.iter().sum()).collect()) <= 1);
            assert_eq!(deal(&rows, &shares), shares);
        }
    }
}
