//! Connections that are borrowed from the pool, and that reach the next borrower with no transaction open.
//!
//! The driver cannot tell whether one is open. So a connection that the app has used gets a rollback,
//! and one that may be in the middle of a statement is closed.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Weak};
use std::time::Duration;

use deadpool_postgres::{ClientWrapper, Hook, HookError, Object, StatementCache};
use parking_lot::Mutex;
use pgfleet_actors::worker::Loan;
use tokio::time::timeout;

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
    let mut clean = CLEAN.lock();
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
            let is_clean = CLEAN.lock().remove(&address(client)).is_some();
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

    pub(crate) fn client_mut(&mut self) -> &mut Object {
        self.client.as_mut().expect("only taken when it is consumed")
    }

    /// For a connection that the app has used. The loan ends at once.
    pub(crate) fn roll_back_and_give_back(mut self) -> impl Future<Output = ()> {
        self.loan = None;
        async move {
            if roll_back(self.client()).await {
                self.give_back();
            }
        }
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
