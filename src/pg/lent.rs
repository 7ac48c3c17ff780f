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

/// What is known of each connection from when pgfleet last gave it back.
///
/// deadpool has no place for such a note. So each is known by the address of its statement cache,
/// which the `Weak` keeps from being used again.
static RETURNED: LazyLock<Mutex<HashMap<usize, Returned>>> = LazyLock::new(Mutex::default);

struct Returned {
    cache: Weak<StatementCache>,
    /// deadpool's count of its loans, which shows whether anyone else has had it since.
    recycle_count: usize,
    session: Session,
}

/// What a fenced transaction has learnt of a connection, so that the next need not ask.
#[derive(Clone, Default)]
pub(crate) struct Session {
    /// The statement that switches to the connection's own role, if the connection has just proved
    /// writable. It is forgotten when the app has had the connection.
    pub(crate) to_role: Option<Arc<str>>,
    /// Whether the commit's statements are prepared on it, once that has been tried.
    pub(crate) is_prepared: Option<bool>,
}

fn address(client: &ClientWrapper) -> usize {
    Arc::as_ptr(&client.statement_cache).addr()
}

/// Returns whether the connection is fit for the next borrower.
async fn roll_back(client: &ClientWrapper) -> bool {
    // A bare ROLLBACK would put a warning in the server's log whenever nothing was open.
    matches!(timeout(PATIENCE, client.batch_execute("BEGIN; ROLLBACK")).await, Ok(Ok(())))
}

/// For a pool that pgfleet makes, as the app may borrow from that too.
pub(crate) fn rollback_hook() -> Hook {
    Hook::async_fn(|client, metrics| {
        Box::pin(async move {
            let returned_at = RETURNED.lock().get(&address(client)).map(|last| last.recycle_count);
            let is_clean = returned_at == Some(metrics.recycle_count);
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
    pub(crate) session: Session,
}

impl Lent {
    pub(crate) fn new(client: Object, loan: Option<Loan>) -> Self {
        let mut session = Session::default();
        if let Some(last) = RETURNED.lock().get(&address(&client)) {
            session = last.session.clone();
            session
                .to_role
                .take_if(|_| last.recycle_count + 1 != Object::metrics(&client).recycle_count);
        }
        Self { client: Some(client), loan, session }
    }

    pub(crate) fn client(&self) -> &Object {
        self.client.as_ref().expect("only taken when it is consumed")
    }

    pub(crate) fn client_mut(&mut self) -> &mut Object {
        self.client.as_mut().expect("only taken when it is consumed")
    }

    /// For a connection that the app has used. The loan ends at once.
    pub(crate) fn roll_back_and_give_back(mut self) -> impl Future<Output = ()> {
        (self.loan, self.session.to_role) = (None, None);
        async move {
            if roll_back(self.client()).await {
                self.give_back();
            }
        }
    }

    /// Returns the connection to the pool. It must have no transaction open.
    pub(crate) fn give_back(mut self) {
        let Some(client) = self.client.take() else { return };
        let cache = Arc::downgrade(&client.statement_cache);
        let recycle_count = Object::metrics(&client).recycle_count;
        let (session, mut returned) = (std::mem::take(&mut self.session), RETURNED.lock());
        if returned.len() == returned.capacity() {
            returned.retain(|_, last| last.cache.strong_count() > 0);
        }
        returned.insert(address(&client), Returned { cache, recycle_count, session });
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        drop(self.client.take().map(Object::take));
    }
}
