//! The time that a replica is allowed for finding out that the database went back in time.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

/// The grace begins with a restore. It ends once the replica has been awake, with no fault on its
/// calls, for its whole length.
pub(super) struct Grace(Mutex<State>);

#[derive(Default)]
struct State {
    length: Duration,
    until: Option<Instant>,
    stalled: bool,
    /// The replica is stalled, and its grace had not ended when that began.
    suspended: bool,
    /// When its latest reconcile is answered or fails.
    reconcile_ends: Option<Instant>,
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
        state.count_from(state.reconcile_ends.map_or(Instant::now(), |at| at.max(Instant::now())));
    }

    pub(super) fn set_stalled(&self, stalled: bool) {
        let state = &mut *self.0.lock().unwrap();
        if state.suspended {
            state.count_from(Instant::now());
        }
        (state.stalled, state.suspended) = (stalled, stalled && state.lasts());
    }

    /// Notes a call that meets a fault, and when that call ends.
    pub(super) fn fault(&self, ends: Instant, is_reconcile: bool) {
        let state = &mut *self.0.lock().unwrap();
        if is_reconcile {
            state.reconcile_ends = state.reconcile_ends.max(Some(ends));
        }
        if state.lasts() {
            state.count_from(ends);
        }
    }
}
