//! Connections that are borrowed from the pool, and closed if they may be in the middle of something.

use std::ops::{Deref, DerefMut};

use deadpool_postgres::Object;
use pgfleet_actors::pass::{Loan, Pass};

/// A borrowed connection. Dropping it closes it, unless it is known to be fit for the next borrower.
pub(crate) struct Lent {
    client: Option<Object>,
    is_reusable: bool,
    _loan: Option<Loan>,
}

impl Lent {
    pub(crate) fn new(client: Object, loan: Option<Loan>) -> Self {
        Self { client: Some(client), is_reusable: false, _loan: loan }
    }

    pub(crate) fn client(&self) -> &Object {
        self.client.as_ref().expect("only taken when it is dropped")
    }

    /// Returns the connection to the pool.
    pub(crate) fn give_back(mut self) {
        self.is_reusable = true;
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        if !self.is_reusable {
            drop(self.client.take().map(Object::take));
        }
    }
}

/// A pooled connection that a pass has borrowed. It dereferences to deadpool's client.
///
/// If the pass panics or was told to stop, it may be dropped in the middle of a statement, so the
/// connection is closed rather than handed to the next borrower.
pub struct Connection {
    lent: Lent,
    pass: Pass,
}

impl Connection {
    pub(crate) fn new(client: Object, loan: Loan, pass: Pass) -> Self {
        let mut connection = Self { lent: Lent::new(client, Some(loan)), pass };
        connection.set_reusable(true);
        connection
    }

    /// Closes it instead of giving it back, as after abandoning a statement on it.
    pub fn close(mut self) {
        self.set_reusable(false);
    }

    /// Says whether it may go back to the pool if it is dropped from here on.
    pub(crate) fn set_reusable(&mut self, is_reusable: bool) {
        self.lent.is_reusable = is_reusable;
    }
}

impl Deref for Connection {
    type Target = Object;

    fn deref(&self) -> &Object {
        self.lent.client()
    }
}

impl DerefMut for Connection {
    fn deref_mut(&mut self) -> &mut Object {
        self.lent.client.as_mut().expect("only taken when it is dropped")
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if self.pass.stop_reason().is_some() || std::thread::panicking() {
            self.set_reusable(false);
        }
    }
}

impl std::fmt::Debug for Connection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Connection").finish_non_exhaustive()
    }
}
