//! Moves an instance to slot 0 if no other replica takes that, since only slot 0 gets the row's mail.
//!
//! A lease holds at most one slot of a row. So the holder of the last slot releases it, and its next
//! claim is on the lowest free one. Checkpoints stay with their slots.

use std::collections::VecDeque;

use tokio::time::Instant;

use super::calls::{BATCH, Call};
use super::state::Pool;
use crate::model::{LeaseId, RowId, StopReason};
use crate::planner::vacancy::next_for_first_slot;
use crate::store::{OFFER_TIME, Slots};

/// The rows whose slot 0 may be free, in the order of the times at which to ask. They need no timer,
/// as every listing makes the pool look for its next call.
pub(super) type FirstSlotChecks = VecDeque<(Instant, RowId)>;

impl Pool {
    /// If the row runs here on a later slot, asks about slot 0 once the others have had time to claim it.
    pub(super) fn check_first_slot_later(&mut self, id: RowId, now: Instant) {
        if self.runs_on_later_slot(id) {
            let wait = OFFER_TIME * 2 + self.rules.config.reconcile_interval;
            self.first_slot_checks.push_back((now + wait, id));
        }
    }

    /// For when the news of a freed claim may have been lost.
    pub(super) fn check_all_first_slots_later(&mut self, now: Instant) {
        let later = self.claims.running.iter().filter(|(_, running)| running.held.slot > Some(0));
        for id in later.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.check_first_slot_later(id, now);
        }
    }

    fn runs_on_later_slot(&self, id: RowId) -> bool {
        let running = self.claims.running.get(&id);
        running.is_some_and(|running| running.held.slot > Some(0) && !running.stopping)
    }

    pub(super) fn first_slot_call(&mut self, me: LeaseId, now: Instant) -> Option<Call> {
        let due = self.first_slot_checks.partition_point(|&(at, _)| at <= now).min(BATCH);
        let rows: Vec<_> = self.first_slot_checks.drain(..due).map(|(_, id)| id).collect();
        (!rows.is_empty()).then(|| {
            Call::new(
                rows,
                async |store, rows| store.read_slots(rows, &[]).await,
                move |pool, rows, slots, moment| {
                    for id in rows {
                        match &slots {
                            Some(slots) => pool.move_if_next(me, id, slots, moment.now),
                            None => pool.check_first_slot_later(id, moment.now),
                        }
                    }
                },
            )
        })
    }

    fn move_if_next(&mut self, me: LeaseId, id: RowId, slots: &Slots, now: Instant) {
        if self.runs_on_later_slot(id) && next_for_first_slot(slots.taken(id)) == Some(me) {
            self.stop(id, StopReason::Rebalance, Some(now + self.rules.config.drain_timeout));
        }
    }
}
