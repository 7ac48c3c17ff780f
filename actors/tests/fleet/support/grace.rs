//! The time that a replica is allowed for finding out that the database went back in time.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use super::millis;

/// The wait for a call that hangs, which is longer than that for the next reconcile, and a few
/// round trips.
const SHORTEST: Duration = millis(2020);

/// The grace begins with a restore and lasts [`SHORTEST`]. A stall or a fault within it draws it
/// out, until the replica has been free of both for the grace's whole length.
pub(super) struct Grace(Mutex<State>);

#[derive(Default)]
struct State {
    length: Duration,
    until: Option<Instant>,
    stalled: bool,
    /// The replica is stalled, and its grace had not ended when that began.
    suspended: bool,
    /// The end of the latest stall, or fault on a reconcile or the lease. The wait that follows one
    /// counts even if it began before the restore.
    setback_ends: Option<Instant>,
}

impl State {
    fn lasts(&self) -> bool {
        self.suspended || self.until.is_some_and(|until| Instant::now() < until)
    }

    fn count_from(&mut self, at: Instant) {
        self.until = self.until.max(Some(at + self.length));
    }
}

impl Grace {
    pub(super) fn new(length: Duration) -> Self {
        Self(Mutex::new(State { length, ..State::default() }))
    }

    pub(super) fn lasts(&self) -> bool {
        self.0.lock().unwrap().lasts()
    }

    pub(super) fn begin(&self) {
        let state = &mut *self.0.lock().unwrap();
        state.suspended = state.stalled;
        state.until = state.until.max(Some(Instant::now() + SHORTEST));
        if let Some(at) = state.setback_ends {
            state.count_from(at);
        }
    }

    pub(super) fn set_stalled(&self, stalled: bool) {
        let state = &mut *self.0.lock().unwrap();
        if state.stalled {
            state.setback_ends = state.setback_ends.max(Some(Instant::now()));
        }
        if state.suspended {
            state.count_from(Instant::now());
        }
        (state.stalled, state.suspended) = (stalled, stalled && state.lasts());
    }

    /// Notes a call that meets a fault, and when that call ends.
    pub(super) fn fault(&self, ends: Instant, is_setback: bool) {
        let state = &mut *self.0.lock().unwrap();
        if is_setback {
            state.setback_ends = state.setback_ends.max(Some(ends));
        }
        if state.lasts() {
            state.count_from(ends);
        }
    }
}
