//! Holds a lease's passes back while another replica may be ending that lease.

use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

/// The lease's keeper begins and ends it, and every build and pass checks it at each poll.
#[derive(Debug, Default)]
pub(crate) struct PassPause {
    /// Whether `state.since` is set. It spares a poll the lock.
    is_on: AtomicBool,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    since: Option<Instant>,
    /// How long the pauses before this one lasted.
    earlier: Duration,
    waiting: Vec<Waker>,
}

impl PassPause {
    pub(super) fn begin(&self) {
        let mut state = self.state();
        state.since.get_or_insert_with(Instant::now);
        self.is_on.store(true, Ordering::SeqCst);
    }

    pub(super) fn end(&self) {
        let mut state = self.state();
        let Some(since) = state.since.take() else { return };
        state.earlier += since.elapsed();
        self.is_on.store(false, Ordering::SeqCst);
        let waiting = std::mem::take(&mut state.waiting);
        drop(state);
        waiting.into_iter().for_each(Waker::wake);
    }

    pub(crate) fn is_on(&self) -> bool {
        self.is_on.load(Ordering::SeqCst)
    }

    /// When the present pause began.
    pub(super) fn since(&self) -> Option<Instant> {
        self.state().since
    }

    /// Whether the task must wait. If so, it is woken when the pause ends.
    pub(crate) fn holds_back(&self, task: &Waker) -> bool {
        if !self.is_on() {
            return false;
        }
        let mut state = self.state();
        if state.since.is_some() {
            state.waiting.push(task.clone());
        }
        state.since.is_some()
    }

    /// How long passes have been held back so far, in all.
    pub(crate) fn total(&self) -> Duration {
        let state = self.state();
        state.earlier + state.since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }
}
