//! The members' loads, as a plan changes them move by move.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use super::{Profile, View};
use crate::store::{KindHealth, Member};

/// An amount divided by a size, compared without rounding.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ratio {
    pub(super) amount: u64,
    pub(super) size: u64,
}

impl Ratio {
    pub(super) fn plus(self, amount: u64) -> Self {
        Self { amount: self.amount.saturating_add(amount), ..self }
    }

    pub(super) fn minus(self, amount: u64) -> Self {
        Self { amount: self.amount.saturating_sub(amount), ..self }
    }

    /// What each would have if they shared evenly.
    pub(super) fn mean(ratios: impl Iterator<Item = Self>) -> Self {
        ratios.fold(Self { amount: 0, size: 0 }, |sum, next| Self {
            amount: sum.amount.saturating_add(next.amount),
            size: sum.size + next.size,
        })
    }

    /// Whether this is at least 10% above the middle of the two, which is 11/9 of `other`.
    pub(super) fn is_well_above(self, other: Self) -> bool {
        9 * self.times(other.size) >= 11 * other.times(self.size)
    }

    fn times(self, size: u64) -> u128 {
        u128::from(self.amount) * u128::from(size)
    }
}

impl Ord for Ratio {
    fn cmp(&self, other: &Self) -> Ordering {
        self.times(other.size).cmp(&other.times(self.size))
    }
}

impl PartialOrd for Ratio {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Ratio {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Ratio {}

/// One member's standing in one kind.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cell {
    pub(super) load: Ratio,
    /// How many slots of the kind it holds.
    pub(super) slots: u64,
    /// How much more weight its ceiling allows.
    pub(super) room: u64,
    pub(super) health: KindHealth,
}

/// Members are named by their place in the view's list, and kinds by [`LoadTable::column`].
pub(super) struct LoadTable<'a> {
    pub(super) view: View<'a>,
    pub(super) me: usize,
    /// Each member's slots of all kinds, over its size.
    totals: Vec<Ratio>,
    kinds: BTreeMap<&'a str, usize>,
    columns: Vec<Vec<Cell>>,
}

impl<'a> LoadTable<'a> {
    /// `None` if this replica is not among the members.
    pub(super) fn new(view: View<'a>) -> Option<Self> {
        let me = view.members.iter().position(|member| member.lease == view.me)?;
        let ratio = |amount, member: &Member| Ratio { amount, size: member.size.max(1).into() };
        let total =
            |member: &Member| ratio(member.loads.values().map(|load| load.slots).sum(), member);
        let cell = |member: &Member, kind: &str| {
            let load = member.load(kind);
            let ceiling = member.ceilings.get(kind).copied().unwrap_or(u64::MAX);
            Cell {
                load: ratio(load.weight, member),
                slots: load.slots,
                room: ceiling.saturating_sub(load.weight + load.leaving),
                health: member.health_in(kind),
            }
        };
        let kinds = view.members[me].kinds.iter().map(String::as_str);
        let column = |kind| view.members.iter().map(|member| cell(member, kind)).collect();
        Some(Self {
            view,
            me,
            totals: view.members.iter().map(total).collect(),
            columns: kinds.clone().map(column).collect(),
            kinds: kinds.zip(0..).collect(),
        })
    }

    /// This replica's kinds, with their columns.
    pub(super) fn kinds(&self) -> impl Iterator<Item = (&'a str, usize)> + use<'a> {
        self.kinds.clone().into_iter()
    }

    pub(super) fn column(&self, kind: &str) -> Option<usize> {
        self.kinds.get(kind).copied()
    }

    pub(super) fn cell(&self, column: usize, member: usize) -> Cell {
        self.columns[column][member]
    }

    pub(super) fn load(&self, column: usize, member: usize) -> Ratio {
        self.columns[column][member].load
    }

    pub(super) fn total(&self, member: usize) -> Ratio {
        self.totals[member]
    }

    pub(super) fn eligible(&self, profile: &Profile) -> Vec<usize> {
        let members = self.view.members.iter().enumerate();
        members.filter(|(_, member)| profile.suits(member)).map(|(place, _)| place).collect()
    }

    /// The one of `members` that has room for `weight`, and would then have the lowest load.
    pub(super) fn lightest(
        &self,
        column: usize,
        weight: u64,
        members: impl Iterator<Item = usize>,
    ) -> Option<usize> {
        let has_room = |&member: &usize| self.cell(column, member).room >= weight;
        members.filter(has_room).min_by_key(|&member| {
            (self.load(column, member).plus(weight), self.total(member).plus(1), member)
        })
    }

    /// Gives a member so many rows of this weight. A sick one has then had its trial.
    pub(super) fn add(&mut self, column: usize, member: usize, weight: u64, rows: u64) {
        let cell = &mut self.columns[column][member];
        cell.load = cell.load.plus(weight * rows);
        cell.slots += rows;
        cell.room = cell.room.saturating_sub(weight * rows);
        if cell.health == KindHealth::DueForTrial {
            cell.health = KindHealth::Sick;
        }
        self.totals[member] = self.totals[member].plus(rows);
    }

    /// Moves one of this replica's rows to another member.
    pub(super) fn hand_over(&mut self, column: usize, to: usize, weight: u64) {
        let own = &mut self.columns[column][self.me];
        own.load = own.load.minus(weight);
        own.slots = own.slots.saturating_sub(1);
        self.totals[self.me] = self.totals[self.me].minus(1);
        self.add(column, to, weight, 1);
    }
}
