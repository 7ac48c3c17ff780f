//! An unfenced connection that a pass has borrowed.

use std::ops::{Deref, DerefMut};

use deadpool_postgres::Object;
use pgfleet_actors::pass::{Loan, Pass};

/// A pooled connection that a pass has borrowed. It dereferences to deadpool's client.
///
/// If the pass panics or was told to stop, it may be dropped in the middle of a statement, so the
/// connection is closed rather than handed to the next borrower.
pub struct Connection {
    client: Option<Object>,
    pass: Pass,
    _loan: Loan,
}

impl Connection {
    pub(crate) fn new(client: Object, loan: Loan, pass: Pass) -> Self {
        Self { client: Some(client), pass, _loan: loan }
    }

    /// Closes it instead of giving it back, as after abandoning a statement on it.
    pub fn close(mut self) {
        drop(self.client.take().map(Object::take));
    }
}

impl Deref for Connection {
    type Target = Object;

    fn deref(&self) -> &Object {
        self.client.as_ref().expect("only taken when the connection is consumed")
    }
}

impl DerefMut for Connection {
    fn deref_mut(&mut self) -> &mut Object {
        self.client.as_mut().expect("only taken when the connection is consumed")
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if self.pass.stop_reason().is_some() || std::thread::panicking() {
            drop(self.client.take().map(Object::take));
        }
    }
}

impl std::fmt::Debug for Connection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Connection").finish_non_exhaustive()
    }
}
