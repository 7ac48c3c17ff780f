//! Which of its rows this replica offers to which member.
//!
//! A move is worth making if it lowers the higher of the two loads. Making every such move would
//! move too much when several members give at once, since each would even itself out with the same
//! newcomer. So there are two steps:
//!
//! 1. Any member may give rows while it stays at or above the mean, and the recipient at or below.
//! 2. Beyond that, only the most loaded member gives. If that one does not, because its rows can go
//!    nowhere, the others go on without it after a wait.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::load_table::{LoadTable, Ratio};
use super::turns::take_turns;
use super::{Profile, View};
use crate::model::{LeaseId, MoveTo, RowId, StopReason};
use crate::store::{KindHealth, Offer};

/// A row is tried on at most this many other replicas until it next succeeds.
const MOST_TRIES: usize = 2;

/// A row that this replica holds on a slot, and has not told to stop.
#[derive(Clone, Copy)]
pub(crate) struct OwnRow<'a> {
    pub(crate) id: RowId,
    pub(crate) profile: &'a Profile,
    pub(crate) weight: u32,
    pub(crate) busy: bool,
    pub(crate) failing: bool,
    /// It came here because it failed on another replica.
    pub(crate) came_failing: bool,
    /// The other members that hold the row, or have been offered it.
    pub(crate) holders: &'a [LeaseId],
    /// The replicas that it has left because it failed there, since it last succeeded.
    pub(crate) failed_on: &'a [LeaseId],
}

/// How far a plan may go in evening the loads.
pub(crate) struct Terms<'a> {
    /// Kinds in which only weights have changed since this replica last had nothing to give.
    pub(crate) only_reweighed: &'a BTreeSet<String>,
    /// Whether more loaded members have had their time to give first.
    pub(crate) has_waited: bool,
}

pub(crate) struct Plan<'a> {
    table: LoadTable<'a>,
    /// How many more rows it may give for balance.
    most: usize,
    pub(crate) offers: Vec<Offer>,
    /// Whether it left a move unmade, because a more loaded member should give first.
    pub(crate) held_back: bool,
}

/// Rows that are the same to a plan. Of two groups, the first is given up first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct OwnRowGroup {
    column: usize,
    failing: bool,
    came_failing: bool,
    weight: Reverse<u64>,
    busy: bool,
    /// The other members that are eligible for the rows, and do not hold them.
    recipients: Vec<usize>,
    /// The eligible members that hold them too.
    holders: Vec<usize>,
    rows: Vec<RowId>,
    /// How many of them each member is to have, this replica included.
    parts: Vec<u64>,
}

impl OwnRowGroup {
    fn likeness(&self) -> impl PartialEq {
        (self.column, self.failing, self.came_failing, self.weight.0, self.busy, &self.recipients)
    }
}

impl<'a> Plan<'a> {
    /// A plan that gives at most `most` rows for balance. `None` if this replica is not among the members.
    pub(crate) fn new(view: View<'a>, most: usize) -> Option<Self> {
        Some(Self { table: LoadTable::new(view)?, most, offers: Vec::new(), held_back: false })
    }

    /// Offers a row as a `Move` has asked. If no such member can take it any longer, the offer is to
    /// this replica itself, which only answers the request.
    pub(crate) fn move_on_request(&mut self, row: OwnRow<'_>, to: MoveTo) {
        let (table, weight) = (&self.table, u64::from(row.weight));
        let Some(column) = table.column(&row.profile.kind) else { return };
        let mut recipients = self.recipients(row, &table.eligible(row.profile));
        if let MoveTo::Lease(named) = to {
            recipients.retain(|&member| table.view.members[member].lease == named);
        }
        let healthy = self.lightest_healthy(column, weight, &recipients);
        match healthy.or_else(|| table.lightest(column, weight, recipients.into_iter())) {
            Some(to) => self.offer(row, column, to, StopReason::Moved),
            None => self.offers.push(Offer {
                row: row.id,
                to: table.view.me,
                reason: StopReason::Moved,
            }),
        }
    }

    /// Offers a failing row to another member, and returns whether it found one.
    ///
    /// That is the lightest healthy member that it has not failed on, or else a sick one whose trial
    /// is due. From a sick replica it may also go back to a healthy member that it has left.
    pub(crate) fn try_elsewhere(&mut self, row: OwnRow<'_>) -> bool {
        let (table, kind, weight) = (&self.table, &row.profile.kind, u64::from(row.weight));
        let Some(column) = table.column(kind) else {
            return false;
        };
        let recipients = self.recipients(row, &table.eligible(row.profile));
        let is_new = |&member: &usize| {
            row.failed_on.len() < MOST_TRIES
                && !row.failed_on.contains(&table.view.members[member].lease)
        };
        let untried: Vec<_> = recipients.iter().copied().filter(is_new).collect();
        let is_due = |&member: &usize| table.cell(column, member).health == KindHealth::DueForTrial;
        let fallback = || match self.is_healthy(column, table.me) {
            true => table.lightest(column, weight, untried.iter().copied().filter(is_due)),
            false => self.lightest_healthy(column, weight, &recipients),
        };
        let to = self.lightest_healthy(column, weight, &untried).or_else(fallback);
        to.inspect(|&to| self.offer(row, column, to, StopReason::Failing)).is_some()
    }

    fn offer(&mut self, row: OwnRow<'_>, column: usize, to: usize, reason: StopReason) {
        self.table.hand_over(column, to, row.weight.into());
        self.offers.push(Offer { row: row.id, to: self.table.view.members[to].lease, reason });
    }

    /// Offers rows until no move of one of `rows` is worth making, or the plan is full.
    pub(crate) fn even_out<'r>(&mut self, rows: impl Iterator<Item = OwnRow<'r>>, terms: &Terms) {
        let mut groups = self.group(rows);
        let kinds: BTreeMap<_, _> = self.table.kinds().map(|(kind, place)| (place, kind)).collect();
        for of_kind in groups.chunk_by_mut(|one, other| one.column == other.column) {
            let kind = kinds[&of_kind[0].column];
            self.even_kind(of_kind, terms.only_reweighed.contains(kind), terms.has_waited);
        }
        if !self.held_back && terms.only_reweighed.len() < kinds.len() {
            self.even_totals(&mut groups, terms.has_waited);
        }
        let (me, members) = (self.table.me, self.table.view.members);
        for group in groups.iter().filter(|group| group.parts[me] < group.rows.len() as u64) {
            let given = group.rows.iter().zip(take_turns(&group.parts)).filter(|&(_, to)| to != me);
            let reason = StopReason::Rebalance;
            self.offers.extend(given.map(|(&row, to)| Offer {
                row,
                to: members[to].lease,
                reason,
            }));
        }
    }

    fn holds(&self, member: usize, row: OwnRow<'_>) -> bool {
        row.holders.contains(&self.table.view.members[member].lease)
    }

    fn recipients(&self, row: OwnRow<'_>, eligible: &[usize]) -> Vec<usize> {
        let may_get = |&member: &usize| member != self.table.me && !self.holds(member, row);
        eligible.iter().copied().filter(may_get).collect()
    }

    fn group<'r>(&self, rows: impl Iterator<Item = OwnRow<'r>>) -> Vec<OwnRowGroup> {
        let mut alike = BTreeMap::<_, (OwnRow<'_>, Vec<RowId>)>::new();
        for row in rows {
            let likeness =
                (row.weight, row.failing, row.came_failing, row.busy, row.holders, row.profile);
            alike.entry(likeness).or_insert((row, Vec::new())).1.push(row.id);
        }
        let mut eligible = BTreeMap::new();
        let groups = alike.into_values().filter_map(|(row, rows)| {
            let eligible =
                eligible.entry(row.profile).or_insert_with(|| self.table.eligible(row.profile));
            Some(OwnRowGroup {
                column: self.table.column(&row.profile.kind)?,
                failing: row.failing,
                came_failing: row.came_failing,
                weight: Reverse(row.weight.into()),
                busy: row.busy,
                recipients: self.recipients(row, eligible),
                holders: eligible
                    .iter()
                    .copied()
                    .filter(|&member| self.holds(member, row))
                    .collect(),
                rows,
                parts: vec![0; self.table.view.members.len()],
            })
        });
        let mut groups: Vec<_> = groups.collect();
        groups.sort();
        // Rows of different profiles often have the same recipients.
        groups.dedup_by(|later, earlier| {
            let alike = later.likeness() == earlier.likeness();
            if alike {
                earlier.rows.append(&mut later.rows);
            }
            alike
        });
        for group in &mut groups {
            group.rows.sort_unstable();
            group.parts[self.table.me] = group.rows.len() as u64;
        }
        groups
    }

    /// Gives one of the group's rows. Returns `false` if it has none left, or the plan is full.
    fn give(&mut self, group: &mut OwnRowGroup, to: usize) -> bool {
        if self.most == 0 || group.parts[self.table.me] == 0 {
            return false;
        }
        self.most -= 1;
        group.parts[self.table.me] -= 1;
        group.parts[to] += 1;
        self.table.hand_over(group.column, to, group.weight.0);
        true
    }

    fn is_healthy(&self, column: usize, member: usize) -> bool {
        self.table.cell(column, member).health == KindHealth::Healthy
    }

    fn lightest_healthy(&self, column: usize, weight: u64, members: &[usize]) -> Option<usize> {
        let healthy = members.iter().copied().filter(|&member| self.is_healthy(column, member));
        self.table.lightest(column, weight, healthy)
    }

    /// The members that this replica shares the load with, and their mean by `measure`. Those above
    /// it are left out once they have had their time.
    fn peers_and_mean_load(
        &self,
        groups: &[OwnRowGroup],
        measure: impl Fn(usize) -> Ratio,
        has_waited: bool,
    ) -> (Vec<usize>, Ratio) {
        let me = self.table.me;
        let mut members = BTreeSet::from([me]);
        for group in groups {
            let sharers = group.recipients.iter().chain(&group.holders);
            members.extend(sharers.filter(|&&member| self.is_healthy(group.column, member)));
        }
        members.retain(|&member| !has_waited || (measure(member), member) <= (measure(me), me));
        let mean = Ratio::mean(members.iter().map(|&member| measure(member)));
        (members.into_iter().collect(), mean)
    }

    fn is_highest(&self, peers: &[usize], measure: impl Fn(usize) -> Ratio) -> bool {
        peers.iter().max_by_key(|&&member| (measure(member), member)) == Some(&self.table.me)
    }

    /// Whether moving one of the group's rows to `to` lowers the higher of the two loads.
    fn is_worth_it(&self, group: &OwnRowGroup, to: usize, only_reweighed: bool) -> bool {
        let [own, other] = [self.table.me, to].map(|member| self.table.load(group.column, member));
        group.parts[self.table.me] > 0
            && self.table.cell(group.column, to).room >= group.weight.0
            && other.plus(group.weight.0) < own
            && (!only_reweighed || own.is_well_above(other))
    }

    fn even_kind(&mut self, groups: &mut [OwnRowGroup], only_reweighed: bool, has_waited: bool) {
        let (column, me) = (groups[0].column, self.table.me);
        self.give_trials(groups, only_reweighed);
        // Once one move is worth making, the kind is evened out all the way.
        let worth_it = |group: &OwnRowGroup| {
            let healthy = group.recipients.iter().filter(|&&to| self.is_healthy(column, to));
            healthy.copied().any(|to| self.is_worth_it(group, to, only_reweighed))
        };
        if !groups.iter().any(worth_it) {
            return;
        }
        let (peers, mean) =
            self.peers_and_mean_load(groups, |member| self.table.load(column, member), has_waited);
        for group in groups.iter_mut() {
            let weight = group.weight.0;
            while let Some(to) = self.lightest_healthy(column, weight, &group.recipients)
                && self.table.load(column, me).minus(weight) >= mean
                && self.table.load(column, to).plus(weight) <= mean
                && self.give(group, to)
            {}
        }
        while let Some((place, to)) = self.best_move(groups) {
            if !self.is_highest(&peers, |member| self.table.load(column, member)) {
                self.held_back = true;
                break;
            }
            if !self.give(&mut groups[place], to) {
                break;
            }
        }
    }

    /// The move that leaves the higher of the two loads lowest, by its group's place and recipient.
    fn best_move(&self, groups: &[OwnRowGroup]) -> Option<(usize, usize)> {
        let moves = groups.iter().enumerate().filter_map(|(place, group)| {
            let (column, weight) = (group.column, group.weight.0);
            let to = self.lightest_healthy(column, weight, &group.recipients)?;
            let higher = (self.table.load(column, self.table.me).minus(weight))
                .max(self.table.load(column, to).plus(weight));
            let rank = (group.failing, higher, group.came_failing, weight, place);
            self.is_worth_it(group, to, false).then_some((rank, (place, to)))
        });
        moves.min().map(|(_, best)| best)
    }

    /// Gives one light row to each sick member whose trial is due.
    fn give_trials(&mut self, groups: &mut [OwnRowGroup], only_reweighed: bool) {
        for to in 0..self.table.view.members.len() {
            if self.table.cell(groups[0].column, to).health != KindHealth::DueForTrial {
                continue;
            }
            let suitable = groups.iter_mut().filter(|group| {
                !group.failing
                    && group.recipients.contains(&to)
                    && self.is_worth_it(group, to, only_reweighed)
            });
            if let Some(group) =
                suitable.min_by_key(|group| (group.came_failing, group.weight.0, group.busy))
            {
                self.give(group, to);
            }
        }
    }

    /// Makes moves that leave the kind as even as it was, and narrow the gap between two totals.
    fn even_totals(&mut self, groups: &mut [OwnRowGroup], has_waited: bool) {
        let me = self.table.me;
        let (peers, mean) =
            self.peers_and_mean_load(groups, |member| self.table.total(member), has_waited);
        loop {
            let ties = groups.iter().enumerate().flat_map(|(place, group)| {
                let plan = &*self;
                let ties = group.recipients.iter().filter(move |&&to| plan.breaks_tie(group, to));
                ties.map(move |&to| (plan.table.total(to), group.failing, group.busy, place, to))
            });
            let Some((total, _, _, place, to)) = ties.min() else { return };
            let within_mean = self.table.total(me).minus(1) >= mean && total.plus(1) <= mean;
            if !within_mean && !self.is_highest(&peers, |member| self.table.total(member)) {
                self.held_back = true;
                return;
            }
            if !self.give(&mut groups[place], to) {
                return;
            }
        }
    }

    fn breaks_tie(&self, group: &OwnRowGroup, to: usize) -> bool {
        let (table, weight) = (&self.table, group.weight.0);
        let [own, other] = [table.me, to].map(|member| table.cell(group.column, member));
        let [own_total, other_total] = [table.me, to].map(|member| table.total(member));
        group.parts[self.table.me] > 0
            && other.health == KindHealth::Healthy
            && other.room >= weight
            && other.load.plus(weight) == own.load
            && own.load.minus(weight) <= other.load
            && other_total.plus(1) < own_total
            // Within one kind it is the weights that count, however many rows they make.
            && other_total.minus(other.slots) < own_total.minus(own.slots)
    }
}

#[cfg(test)]
mod tests {
    use super::super::Census;
    use super::super::fixtures::{KIND, make_sick, members, profile};
    use super::*;
    use crate::store::Member;

    /// The weight that the first member, whose rows have these weights, offers to each.
    fn given(members: &[Member], weights: &[u32], terms: &Terms) -> (Vec<u32>, bool) {
        let (profile, census) = (profile(), Census::new());
        let row = |(id, &weight)| OwnRow {
            id: RowId(id),
            profile: &profile,
            weight,
            busy: false,
            failing: false,
            came_failing: false,
            holders: &[],
            failed_on: &[],
        };
        let mut plan = Plan::new(View { me: LeaseId(0), members, census: &census }, 5000).unwrap();
        plan.even_out((0..).zip(weights).map(row), terms);
        let mut given = vec![0; members.len()];
        for offer in &plan.offers {
            given[offer.to.0 as usize] += weights[offer.row.0 as usize];
        }
        (given, plan.held_back)
    }

    const NO_KINDS: &BTreeSet<String> = &BTreeSet::new();
    const AT_FIRST: &Terms = &Terms { only_reweighed: NO_KINDS, has_waited: false };

    #[test]
    fn one_of_two_givers_goes_down_to_the_mean_and_waits_for_the_other() {
        assert_eq!(given(&members(&[300, 300, 0]), &[1; 300], AT_FIRST), (vec![0, 0, 100], true));
    }

    #[test]
    fn a_member_that_gives_nothing_is_left_out_after_the_wait() {
        let members = members(&[100, 900, 0]);
        assert_eq!(given(&members, &[1; 100], AT_FIRST), (vec![0, 0, 0], true));
        let later = Terms { has_waited: true, ..*AT_FIRST };
        assert_eq!(given(&members, &[1; 100], &later), (vec![0, 0, 50], false));
    }

    #[test]
    fn a_move_must_lower_the_higher_load() {
        assert_eq!(given(&members(&[20, 10]), &[10, 10], AT_FIRST).0, [0, 0]);
        assert_eq!(given(&members(&[20, 9]), &[10, 10], AT_FIRST).0, [0, 10]);
    }

    #[test]
    fn changed_weights_move_rows_only_from_a_tenth_above_the_mean() {
        let terms = Terms { only_reweighed: &[KIND.to_owned()].into(), has_waited: false };
        assert_eq!(given(&members(&[109, 91]), &[1; 109], &terms).0, [0, 0]);
        assert_eq!(given(&members(&[110, 90]), &[1; 110], &terms).0, [0, 10]);
    }

    #[test]
    fn a_sick_member_gets_one_light_row_when_its_trial_is_due() {
        for (is_trial_due, weight) in [(false, 0), (true, 2)] {
            let mut members = members(&[22, 0]);
            make_sick(&mut members[1], is_trial_due);
            assert_eq!(given(&members, &[5, 5, 2, 5, 5], AT_FIRST).0, [0, weight]);
        }
    }
}
