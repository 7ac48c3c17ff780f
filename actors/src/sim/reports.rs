//! Storing reports.

use super::Holding;
use super::tables::{StoredSlot, Tables};
use crate::store::Report;

impl Tables {
    pub(super) fn report(&mut self, report: &Report) {
        let covered = report.woken.as_ref().and_then(|mark| self.position(mark));
        let Some(claim) = self.claims.get_mut(&report.token) else { return };
        let Some(stored) = self.rows.get_mut(&claim.holding.row) else { return };
        stored.woken.take_if(|at| Some(*at) <= covered);
        let record = report.record.clone().filter(|_| claim.sequence < report.sequence);
        let Some(mut record) = record else { return };
        claim.sequence = report.sequence;

        let slot = claim.holding.slot;
        let (earlier, mut failed_on) = match slot.and_then(|slot| stored.slots.remove(&slot)) {
            Some(StoredSlot { record, failed_on }) => (Some(record), failed_on),
            None => (claim.record.take(), Vec::new()),
        };
        if let Some(earlier) = earlier {
            record.error = record.error.or(earlier.error);
            record.last_run = record.last_run.or(earlier.last_run);
        }
        if record.failures == 0 {
            failed_on.clear();
        }
        match slot {
            Some(slot) => drop(stored.slots.insert(slot, StoredSlot { record, failed_on })),
            None => claim.record = Some(record),
        }
    }

    /// Notes that a slot has left this holder because it kept failing there.
    pub(super) fn note_failed_on(&mut self, holding: &Holding) {
        let stored = self.rows.get_mut(&holding.row).zip(holding.slot);
        let slot = stored.and_then(|(stored, slot)| stored.slots.get_mut(&slot));
        if let Some(slot) = slot.filter(|slot| slot.record.failures > 0) {
            slot.failed_on.push(holding.lease);
        }
    }
}
