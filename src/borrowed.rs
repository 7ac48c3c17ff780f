//! Connections that are borrowed from the pool, and that reach the next borrower with no transaction open.
//!
//! The driver cannot tell whether one is open. So a connection that the app has used gets a rollback,
//! and one that may be in the middle of a statement is closed.

use std::collections::HashMap;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, LazyLock, Mutex, Weak};
use std::time::Duration;

use deadpool_postgres::{ClientWrapper, Hook, HookError, Object, StatementCache};
use pgfleet_actors::mutex::lock;
use pgfleet_actors::worker::Loan;
use tokio::time::timeout;

use crate::Tick;

/// The longest wait for a rollback. After that the connection is closed instead.
const PATIENCE: Duration = Duration::from_secs(5);

/// The idle connections that pgfleet itself gave back, and that so need no rollback.
///
/// deadpool has no place for such a mark. So each is known by the address of its statement cache,
/// which the `Weak` keeps from being used again.
static CLEAN: LazyLock<Mutex<HashMap<usize, Weak<StatementCache>>>> = LazyLock::new(Mutex::default);

fn address(client: &ClientWrapper) -> usize {
    Arc::as_ptr(&client.statement_cache).addr()
}

fn mark_clean(client: &ClientWrapper) {
    let mut clean = lock(&CLEAN);
    if clean.len() == clean.capacity() {
        clean.retain(|_, cache| cache.strong_count() > 0);
    }
    clean.insert(address(client), Arc::downgrade(&client.statement_cache));
}

/// Returns whether the connection is fit for the next borrower.
async fn roll_back(client: &ClientWrapper) -> bool {
    // A bare ROLLBACK would put a warning in the server's log whenever nothing was open.
    matches!(timeout(PATIENCE, client.batch_execute("BEGIN; ROLLBACK")).await, Ok(Ok(())))
}

/// For a pool that pgfleet makes, as the app may borrow from that too.
pub(crate) fn rollback_hook() -> Hook {
    Hook::async_fn(|client, _| {
        Box::pin(async move {
            let is_clean = lock(&CLEAN).remove(&address(client)).is_some();
            match is_clean || roll_back(client).await {
                true => Ok(()),
                false => Err(HookError::message("the rollback failed")),
            }
        })
    })
}

/// A borrowed connection. Dropping it closes it.
pub(crate) struct Lent {
    client: Option<Object>,
    loan: Option<Loan>,
}

impl Lent {
    pub(crate) fn new(client: Object, loan: Option<Loan>) -> Self {
        Self { client: Some(client), loan }
    }

    pub(crate) fn client(&self) -> &Object {
        self.client.as_ref().expect("only taken when it is consumed")
    }

    /// Returns the connection to the pool. It must have no transaction open.
    pub(crate) fn give_back(mut self) {
        mark_clean(self.client());
        self.client = None;
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        drop(self.client.take().map(Object::take));
    }
}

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
        let client = self.lent.as_mut().and_then(|lent| lent.client.as_mut());
        client.expect("only taken when it is consumed")
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let may_be_busy = self.tick.stop_reason().is_some() || std::thread::panicking();
        if let Some(mut lent) = self.lent.take().filter(|_| !may_be_busy) {
            lent.loan = None;
            self.tick.connections.runtime.spawn(async move {
                if roll_back(lent.client()).await {
                    lent.give_back();
                }
            });
        }
    }
}

impl std::fmt::Debug for Connection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Connection").finish_non_exhaustive()
    }
}
