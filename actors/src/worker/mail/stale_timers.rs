//! Keeps a pass from taking a timer that it has itself replaced or cancelled, from a read that could
//! not see the change.

use std::collections::BTreeSet;

use crate::store::command::Command;
use crate::worker::WorkerContext;

/// What a mailbox knows of the pass's transactions.
#[derive(Default)]
pub(super) struct StaleTimers {
    /// The timers that were changed since the last read began.
    changed: BTreeSet<String>,
}

impl StaleTimers {
    pub(super) fn must_read_again(&self, next: Option<&str>) -> bool {
        next.is_some_and(|name| self.changed.contains(name))
    }

    pub(super) fn begin_read(&mut self) {
        self.changed.clear();
    }
}

/// A timer of the pass's own row that a transaction sets or cancels. It is dropped when that ends.
pub struct ChangedTimer {
    context: WorkerContext,
    name: String,
}

impl ChangedTimer {
    /// `None` if the command is about anything else.
    pub fn by(command: &Command, context: &WorkerContext) -> Option<Self> {
        let (kind, key, name) = match command {
            Command::Tell(mail) => (&mail.kind, &mail.key, mail.timer.as_ref()?),
            Command::CancelTimer { kind, key, timer } => (kind, key, timer),
            _ => return None,
        };
        let is_own = **kind == *context.claim().kind && **key == *context.claim().key;
        is_own.then(|| Self { context: context.clone(), name: name.clone() })
    }
}

impl Drop for ChangedTimer {
    fn drop(&mut self) {
        let mut state = self.context.claim().mailbox.state();
        if state.has_read_ahead() {
            state.stale_timers.changed.insert(std::mem::take(&mut self.name));
        }
    }
}
