//! Which of the free rows this replica takes.
//!
//! It deals them all out among the members, each to whoever would then have the lowest load, and
//! takes its own part. The others do the same from the same loads, so their parts fit together. Rows
//! that few members can run are dealt first, and then heavy ones before light ones.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::load_table::LoadTable;
use super::turns::take_turns;
use super::vacancy::Vacancy;
use super::{Profile, View};
use crate::model::RowId;
use crate::store::{KindHealth, Pick};

/// How many more rows a pick names than it wants, in case others take some first. Each costs the store a little.
const MOST_FALLBACKS: usize = 32;

/// A row with a free slot.
pub(crate) struct FreeRow<'a> {
    pub(crate) vacancy: Vacancy,
    pub(crate) profile: &'a Profile,
    pub(crate) weight: u32,
    /// It was left to another member for long enough, who did not take it.
    pub(crate) overdue: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Choice {
    pub(crate) picks: Vec<Pick>,
    /// Rows that would take this replica over its ceiling.
    pub(crate) too_heavy: Vec<RowId>,
    /// Rows like those picked, to look at again if the picks fall short.
    pub(crate) spare: Vec<RowId>,
}

/// Rows that are the same to the deal, so that a member can take any of them. They are dealt in the
/// order of these fields.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct FreeRowGroup {
    choices: usize,
    weight: Reverse<u64>,
    column: usize,
    /// The members that are eligible, and do not hold the rows yet.
    takers: Vec<usize>,
    /// How many slots each of the rows has open.
    open: u32,
}

/// `more_to_come` says that `rows` are only one batch of those that may be free.
pub(crate) fn choose(view: View<'_>, rows: &[FreeRow<'_>], more_to_come: bool) -> Choice {
    let mut choice = Choice::default();
    let Some(mut table) = LoadTable::new(view) else { return choice };
    let me = table.me;
    let mut eligible = BTreeMap::new();
    let mut at_once = Vec::new();
    let mut groups = BTreeMap::<FreeRowGroup, Vec<RowId>>::new();

    let mut heavy_first: Vec<_> = rows.iter().collect();
    heavy_first.sort_by_key(|row| Reverse(row.weight));
    for &FreeRow { ref vacancy, profile, weight, overdue } in heavy_first {
        let (Some(column), weight) = (table.column(&profile.kind), u64::from(weight)) else {
            continue;
        };
        if vacancy.offered {
            // The offer already counts in this replica's load.
            at_once.push(vacancy.row);
        } else if weight > view.members[me].room(&profile.kind) {
            choice.too_heavy.push(vacancy.row);
        } else if vacancy.open == 0 {
            continue;
        } else if overdue || profile.target.is_none() {
            table.add(column, me, weight, 1);
            at_once.push(vacancy.row);
        } else {
            let mut takers =
                eligible.entry(profile).or_insert_with(|| table.eligible(profile)).clone();
            takers.retain(|&member| !vacancy.holders.contains(&view.members[member].lease));
            let (choices, open) = (takers.len(), vacancy.open);
            let group = FreeRowGroup { choices, weight: Reverse(weight), column, takers, open };
            groups.entry(group).or_default().push(vacancy.row);
        }
    }

    choice.picks.push(Pick { count: at_once.len(), rows: at_once });
    let scale = if more_to_come { batches_to_come(&table, &groups) } else { BTreeMap::new() };
    for (group, rows) in groups {
        let batches = scale.get(&group.column).copied().unwrap_or(1);
        let dealt = deal(&mut table, &group, rows.len() as u64 * batches);
        let count = dealt[me].min(rows.len() as u64) as usize;
        let mut rows = if batches == 1 { own_part_first(rows, &dealt, me) } else { rows };
        if count > 0 {
            choice.spare.extend(rows.drain(rows.len().min(count + MOST_FALLBACKS)..));
        }
        choice.picks.push(Pick { rows, count });
    }
    choice.picks.retain(|pick| pick.count > 0);
    choice
}

/// For each kind, about how many batches like this one nobody holds yet. Dealing them all at once
/// lets a replica take whole batches until it has its part, rather than a part of each.
fn batches_to_come(
    table: &LoadTable<'_>,
    groups: &BTreeMap<FreeRowGroup, Vec<RowId>>,
) -> BTreeMap<usize, u64> {
    let mut batches = BTreeMap::<usize, u64>::new();
    for (group, rows) in groups {
        let slots = u64::from(group.open).min(group.choices as u64) * rows.len() as u64;
        *batches.entry(group.column).or_default() += group.weight.0 * slots;
    }
    let mut wanted = BTreeMap::<usize, u64>::new();
    for (profile, amount) in table.view.census.iter().filter(|(profile, _)| profile.is_wanted()) {
        if let (Some(column), Some(target)) = (table.column(&profile.kind), profile.target) {
            let slots = u64::from(target).min(table.eligible(profile).len() as u64);
            *wanted.entry(column).or_default() += amount.weight * slots;
        }
    }
    for (&column, batch) in &mut batches {
        let members = 0..table.view.members.len();
        let held: u64 = members.map(|member| table.load(column, member).amount).sum();
        let unheld = wanted.get(&column).map_or(0, |wanted| wanted.saturating_sub(held));
        *batch = (unheld / (*batch).max(1)).max(1);
    }
    batches
}

/// Deals the open slots of so many rows, at most one of each to a member, and returns how many each
/// gets. A sick member gets only those that no other can take.
fn deal(table: &mut LoadTable<'_>, group: &FreeRowGroup, rows: u64) -> Vec<u64> {
    let (column, weight) = (group.column, group.weight.0);
    let mut slots = rows * u64::from(group.open);
    let mut dealt = vec![0; table.view.members.len()];
    let sizes: u64 = group.takers.iter().map(|&member| table.total(member).size).sum();
    for healthy in [true, false] {
        while slots > 0 {
            let takers = group.takers.iter().copied().filter(|&member| {
                dealt[member] < rows
                    && (table.cell(column, member).health == KindHealth::Healthy) == healthy
            });
            let Some(member) = table.lightest(column, weight, takers) else { break };
            // The lightest member ends up with at least its size's part of what is left, so half of
            // that can go to it in one step.
            let cell = table.cell(column, member);
            let part = u128::from(slots) * u128::from(cell.load.size) / u128::from(2 * sizes);
            let step = (part as u64).max(1).min(rows - dealt[member]).min(cell.room / weight);
            table.add(column, member, weight, step);
            dealt[member] += step;
            slots -= step;
        }
    }
    dealt
}

/// Puts the rows that fall to this replica first. The others stand in for any that are taken meanwhile.
fn own_part_first(mut rows: Vec<RowId>, dealt: &[u64], me: usize) -> Vec<RowId> {
    rows.sort_unstable();
    let turns = take_turns(dealt);
    let own_turns = turns.iter().enumerate().filter(|&(_, &member)| member == me);
    let own: BTreeSet<_> =
        own_turns.map(|(turn, _)| rows[turn * rows.len() / turns.len()]).collect();
    rows.sort_by_key(|row| !own.contains(row));
    rows
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::super::fixtures::{KIND, make_sick, members, profile};
    use super::super::{Amount, Census};
    use super::*;
    use crate::store::Member;

    /// The weight that each member takes of rows with these weights.
    fn taken(members: &[Member], weights: &[u32], census: &Census) -> Vec<u64> {
        let profile = profile();
        let vacancy = |row| Vacancy { row: RowId(row), holders: vec![], open: 1, offered: false };
        let vacancies: Vec<_> = (0..weights.len() as i64).map(vacancy).collect();
        let rows: Vec<_> = (vacancies.into_iter().zip(weights))
            .map(|(vacancy, &weight)| FreeRow {
                vacancy,
                profile: &profile,
                weight,
                overdue: false,
            })
            .collect();
        let weight = |pick: &Pick| pick.count as u64 * u64::from(weights[pick.rows[0].0 as usize]);
        let taken_by = |member: &Member| {
            let view = View { me: member.lease, members, census };
            choose(view, &rows, !census.is_empty()).picks.iter().map(weight).sum()
        };
        members.iter().map(taken_by).collect()
    }

    #[test]
    fn the_members_parts_fit_together_and_even_the_loads() {
        assert_eq!(taken(&members(&[100, 0, 40]), &[1; 161], &Census::new()), [1, 100, 60]);
    }

    #[test]
    fn heavy_rows_are_dealt_first_and_by_size() {
        let mut members = members(&[0, 0]);
        members[1].size = 3;
        let weights = [[1; 30].as_slice(), &[90]].concat();
        assert_eq!(taken(&members, &weights, &Census::new()), [30, 90]);
    }

    #[test]
    fn a_sick_member_gets_only_what_the_others_have_no_room_for() {
        let mut members = members(&[5, 0]);
        members[0].ceilings.insert(KIND.into(), 12);
        make_sick(&mut members[1], true);
        assert_eq!(taken(&members, &[1; 10], &Census::new()), [7, 3]);
    }

    #[test]
    fn a_member_takes_whole_batches_until_it_has_its_part_of_all_that_is_free() {
        let census = [(Arc::new(profile()), Amount { rows: 900, weight: 900 })].into();
        assert_eq!(taken(&members(&[300, 200, 0]), &[1; 100], &census), [0, 100, 100]);
    }
}
