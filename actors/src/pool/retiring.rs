//! Asking the store to retire the on-demand rows whose mailboxes have been empty for long enough.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::calls::Call;
use super::state::Pool;
use crate::model::RowId;

/// The most rows in one call. Claims wait behind it, and an asker may be waiting for those.
const BATCH: usize = 1000;

/// The pause after a call that was not full, in which the next batch gathers.
const GAP: Duration = Duration::from_millis(250);

/// When each on-demand row that is held on slot 0 is next looked at. Mail does not move that time:
/// the look finds when the last mail was, and waits again.
#[derive(Default)]
pub(super) struct IdleChecks {
    by_time: BTreeSet<(Instant, RowId)>,
    by_row: BTreeMap<RowId, Instant>,
    not_before: Option<Instant>,
}

impl IdleChecks {
    fn set(&mut self, row: RowId, at: Instant) {
        self.forget(row);
        self.by_time.insert((at, row));
        self.by_row.insert(row, at);
    }

    pub(super) fn forget(&mut self, row: RowId) {
        if let Some(at) = self.by_row.remove(&row) {
            self.by_time.remove(&(at, row));
        }
    }

    pub(super) fn next(&self) -> Option<Instant> {
        self.by_time.first().and_then(|&(at, _)| Some(at).max(self.not_before))
    }
}

impl Pool {
    /// Has a row looked at once its kind's idle time has passed from `since`, if it is on demand.
    pub(super) fn check_idle_later(&mut self, id: RowId, since: Instant) {
        let on_slot_0 = self.claims.running.get(&id).filter(|running| running.held.slot == Some(0));
        match on_slot_0.and_then(|running| self.rules.kinds.get(&running.held.kind)?.on_demand) {
            Some(idle) => self.idle_checks.set(id, since + idle),
            None => self.idle_checks.forget(id),
        }
    }

    /// A row that the store does not retire waits its whole idle time again.
    pub(super) fn retire_call(&mut self, now: Instant) -> Option<Call> {
        self.idle_checks.next().filter(|&at| at <= now)?;
        let mut idle = Vec::new();
        while let Some(&(_, id)) = self.idle_checks.by_time.first().filter(|(at, _)| *at <= now)
            && idle.len() < BATCH
        {
            let running = self.claims.running.get(&id).filter(|running| !running.stopping);
            let Some(held) = running.map(|running| running.held.clone()) else {
                self.idle_checks.forget(id);
                continue;
            };
            let idle_time = self.rules.kinds.get(&held.kind).and_then(|kind| kind.on_demand);
            let is_recent = |at: &Instant| Some(now - *at) < idle_time;
            let last_mail = held.mailbox.last_mail_at().filter(is_recent);
            idle.extend(last_mail.is_none().then_some(held.token));
            self.check_idle_later(id, last_mail.unwrap_or(now));
        }
        self.idle_checks.not_before = (idle.len() < BATCH).then_some(now + GAP);
        (!idle.is_empty()).then(|| {
            Call::new(idle, async |store, idle| store.retire_idle(idle).await, |_, _, _, _| {})
        })
    }
}
