//! Storing reports, and the sickness that they show.

use std::time::Duration;

use tokio::time::Instant;

use super::Holding;
use super::listing::Change;
use super::tables::{StoredSlot, Tables};
use crate::model::Token;
use crate::store::{Arrival, Report};

const FIRST_TRIAL_WAIT: Duration = Duration::from_secs(60);
const LONGEST_TRIAL_WAIT: Duration = Duration::from_secs(3600);

/// When a lease that is sick in a kind is next given a trial.
#[derive(Clone)]
pub(super) struct Sickness {
    wait: Duration,
    next_trial: Instant,
    /// The claim of the last trial, while it stands.
    trial: Option<Token>,
}

impl Sickness {
    fn new() -> Self {
        Self { wait: FIRST_TRIAL_WAIT, next_trial: Instant::now() + FIRST_TRIAL_WAIT, trial: None }
    }

    pub(super) fn is_due(&self) -> bool {
        self.trial.is_none() && self.next_trial <= Instant::now()
    }

    pub(super) fn claimed(&mut self, token: Token) {
        if self.is_due() {
            let wait = LONGEST_TRIAL_WAIT.min(self.wait * 2);
            *self = Self { wait, next_trial: Instant::now() + wait, trial: Some(token) };
        }
    }

    pub(super) fn freed(&mut self, token: Token) {
        self.trial.take_if(|trial| *trial == token);
    }
}

impl Tables {
    pub(super) fn report(&mut self, report: &Report) {
        let covered = report.woken.as_ref().and_then(|mark| self.position(mark));
        let Some(claim) = self.claims.get_mut(&report.token) else { return };
        let Some(stored) = self.rows.get_mut(&claim.holding.row) else { return };
        stored.woken.take_if(|at| Some(*at) <= covered);
        let record = report.record.clone().filter(|_| claim.sequence < report.sequence);
        let Some(mut record) = record else { return };
        // A success that comes with an error was merged with a failure before it.
        let is_first_outcome = claim.sequence == i64::MIN && record.error.is_none();
        claim.sequence = report.sequence;

        let Holding { slot, lease, kind, .. } = claim.holding.clone();
        let (earlier, mut failed_on) = match slot.and_then(|slot| stored.slots.remove(&slot)) {
            Some(StoredSlot { record, failed_on }) => (Some(record), failed_on),
            None => (claim.record.take(), Vec::new()),
        };
        let was_failing = earlier.as_ref().is_some_and(|earlier| earlier.failures > 0);
        let named_a_time = earlier.as_ref().is_some_and(|earlier| earlier.retry_at.is_some());
        if let Some(earlier) = earlier {
            record.error = record.error.or(earlier.error);
            record.last_run = record.last_run.or(earlier.last_run);
        }
        let succeeded = record.failures == 0;
        let mut blamed = if succeeded { std::mem::take(&mut failed_on) } else { Vec::new() };
        match slot {
            Some(slot) => drop(stored.slots.insert(slot, StoredSlot { record, failed_on })),
            None => claim.record = Some(record),
        }

        let shows_sickness = is_first_outcome && claim.arrival == Arrival::Failing && !named_a_time;
        blamed.retain(|&other| shows_sickness && other != lease);
        let mut changed = succeeded
            && (claim.made_while_sick || was_failing)
            && self.leases.get_mut(&lease).is_some_and(|own| own.sick.remove(&kind).is_some());
        for other in blamed {
            if let Some(other) = self.leases.get_mut(&other) {
                changed |= !other.sick.contains_key(&kind);
                other.sick.entry(kind.clone()).or_insert_with(Sickness::new);
            }
        }
        if changed {
            self.announce(Change::Members);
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
