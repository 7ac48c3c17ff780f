//! What a row's taken slots leave for one replica.

use crate::model::{LeaseId, RowId};
use crate::store::{Slots, TakenSlot};

/// A row with a free slot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Vacancy {
    pub(crate) row: RowId,
    /// The other leases that hold it or have an offer of it. Empty for a row with no limit.
    pub(crate) holders: Vec<LeaseId>,
    /// How many of its free slots have no open offer. 1 for a row with no limit.
    pub(crate) open: u32,
    /// Whether one of its free slots has an open offer to this replica.
    pub(crate) offered: bool,
}

impl Vacancy {
    /// `None` if the row is filled or blocked, or `me` holds it already.
    pub(crate) fn of(row: RowId, target: Option<u32>, slots: &Slots, me: LeaseId) -> Option<Self> {
        let taken = slots.taken(row);
        if slots.is_blocked(row) || taken.iter().any(|slot| slot.holder == Some(me)) {
            return None;
        }
        let Some(target) = target else {
            return Some(Self { row, holders: Vec::new(), open: 1, offered: false });
        };
        let held = taken.iter().filter(|slot| slot.holder.is_some()).count() as u32;
        let unfilled = target.checked_sub(held).filter(|&slots| slots > 0)?;
        let offers = taken.iter().filter(|slot| slot.holder.is_none() && slot.slot < Some(target));
        Some(Self {
            row,
            holders: slots.leases_with(row).filter(|&lease| lease != me).collect(),
            open: unfilled.saturating_sub(offers.clone().count() as u32),
            offered: offers.clone().any(|slot| slot.offered_to == Some(me)),
        })
    }
}

/// Who should move to a row's slot 0, if nobody holds that: the holder of its highest slot.
pub(crate) fn next_for_first_slot(taken: &[TakenSlot]) -> Option<LeaseId> {
    let mut held = taken.iter().filter(|slot| slot.holder.is_some());
    held.clone().next().filter(|lowest| lowest.slot > Some(0))?;
    held.next_back()?.holder
}
