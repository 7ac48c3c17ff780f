//! Keeps a pass from taking a timer that it has itself replaced or cancelled.
//!
//! The store lets a pass answer such a timer, since that may be the one that it is handling. So it
//! must not get one from a read that could not see the change.

use std::collections::BTreeSet;

use super::Taken;
use crate::store::command::Command;
use crate::worker::WorkerContext;

/// What a mailbox knows of the pass's transactions.
#[derive(Default)]
pub(super) struct StaleTimers {
    /// How many answers wait in open transactions. The handling of that mail may have changed any timer.
    open_answers: usize,
    /// Whether the next mail is a timer that waits for those.
    is_waiting: bool,
    /// The timers that were changed since the last read began.
    changed: BTreeSet<String>,
}

impl StaleTimers {
    /// Whether the pass gets no mail for now, if the next is this timer.
    pub(super) fn must_wait(&mut self, next: Option<&str>) -> bool {
        self.is_waiting = self.open_answers > 0 && (self.is_waiting || next.is_some());
        self.is_waiting
    }

    pub(super) fn must_read_again(&self, next: Option<&str>) -> bool {
        next.is_some_and(|name| self.changed.contains(name))
    }

    pub(super) fn begin_read(&mut self) {
        self.changed.clear();
    }
}

/// Mail whose answer waits in a transaction. It is dropped when that ends.
pub struct UncommittedAnswer(pub Taken);

impl UncommittedAnswer {
    /// From now on the pass is given no timer.
    pub fn new(mail: &Taken) -> Self {
        mail.context.claim().mailbox.state().stale_timers.open_answers += 1;
        Self(mail.clone())
    }
}

impl Drop for UncommittedAnswer {
    fn drop(&mut self) {
        let mailbox = &self.0.context.claim().mailbox;
        mailbox.state().stale_timers.open_answers -= 1;
        mailbox.changed().notify_waiters();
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
