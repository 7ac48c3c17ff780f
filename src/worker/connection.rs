//! A connection that a pass borrows for its own statements.

use std::ops::{Deref, DerefMut};

use deadpool_postgres::Object;

use crate::Tick;
use crate::pg::Lent;

/// A pooled connection that a pass has borrowed. It dereferences to deadpool's client.
///
/// Dropping it rolls back any transaction that is open on it. If the pass panics or was told to stop,
/// it may be dropped in the middle of a statement, so the connection is closed instead.
pub struct Connection {
    lent: Option<Lent>,
    tick: Tick,
}

impl Connection {
    pub(crate) fn new(lent: Lent, tick: Tick) -> Self {
        Self { lent: Some(lent), tick }
    }

    /// Closes it instead of giving it back, as after abandoning a statement on it.
    pub fn close(mut self) {
        self.lent = None;
    }
}

impl Deref for Connection {
    type Target = Object;

    fn deref(&self) -> &Object {
        self.lent.as_ref().expect("only taken when it is consumed").client()
    }
}

impl DerefMut for Connection {
    fn deref_mut(&mut self) -> &mut Object {
        self.lent.as_mut().expect("only taken when it is consumed").client_mut()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let may_be_busy = self.tick.stop_reason().is_some() || std::thread::panicking();
        if let Some(lent) = self.lent.take().filter(|_| !may_be_busy) {
            self.tick.claim.connections.runtime.spawn(lent.roll_back_and_give_back());
        }
    }
}

impl std::fmt::Debug for Connection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Connection").finish_non_exhaustive()
    }
}
