//! The queue of all the instances' alarms, which share one timer.
//!
//! A tokio timer takes 176 bytes, and an entry here about a third of that. An instance's alarm may
//! ring with nothing due, because a deadline can move away after the alarm was set.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::task::Waker;
use std::time::Duration;

use tokio::time::Instant;

use crate::model::RowId;

/// Nanoseconds since the [`Alarms`] were made. That is half the size of an `Instant`. It is never
/// zero, so that an `Option` of it takes no more room.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct AlarmTime(NonZeroU64);

pub(super) struct Alarms {
    origin: Instant,
    sleepers: RefCell<BTreeMap<(AlarmTime, RowId), Waker>>,
    /// When the instances that were due were last woken.
    rung_at: Cell<Option<AlarmTime>>,
}

impl Alarms {
    pub(super) fn new() -> Self {
        Self { origin: Instant::now(), sleepers: RefCell::default(), rung_at: Cell::new(None) }
    }

    pub(super) fn time_of(&self, at: Instant) -> AlarmTime {
        let nanos = at.saturating_duration_since(self.origin).as_nanos();
        AlarmTime(NonZeroU64::new(nanos.try_into().unwrap_or(u64::MAX)).unwrap_or(NonZeroU64::MIN))
    }

    pub(super) fn add(&self, time: AlarmTime, row: RowId, waker: Waker) {
        self.sleepers.borrow_mut().insert((time, row), waker);
    }

    pub(super) fn remove(&self, time: AlarmTime, row: RowId) {
        self.sleepers.borrow_mut().remove(&(time, row));
    }

    /// When the earliest alarm is due.
    pub(super) fn first(&self) -> Option<Instant> {
        let (AlarmTime(nanos), _) = *self.sleepers.borrow().first_key_value()?.0;
        Some(self.origin + Duration::from_nanos(nanos.get()))
    }

    /// Wakes the instances that are due.
    pub(super) fn ring(&self) {
        let (now, mut sleepers) = (self.time_of(Instant::now()), self.sleepers.borrow_mut());
        self.rung_at.set(Some(now));
        while let Some(due) = sleepers.first_entry().filter(|entry| entry.key().0 <= now) {
            due.remove().wake();
        }
    }

    pub(super) fn has_rung(&self, time: AlarmTime) -> bool {
        Some(time) <= self.rung_at.get()
    }
}
