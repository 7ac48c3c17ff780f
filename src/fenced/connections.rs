//! The pool that passes borrow from, and the cleaning up after transactions that they abandon.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use deadpool_postgres::{Object, Pool};
use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::Handle;
use tokio::time::{sleep, timeout};
use tokio_postgres::types::Type;

use super::FencedClaim;
use super::database::{FleetDatabase, identify};
use super::error::FencedError::Unavailable;
use super::turns::PoolQueues;
use crate::pg::{Connector, DriverError, Lent, close_idle, silence};
use crate::schema::Schema;
use crate::{Cause, RetryPolicy, TransactionError};

/// The longest wait for a statement that may have to wait for locks or a disk.
pub(super) const BLOCKING_TIMEOUT: Duration = Duration::from_secs(30);

/// The longest wait for a statement that has nothing to wait for.
pub(super) const PROMPT_TIMEOUT: Duration = Duration::from_secs(5);

const SETTLE_RETRY: RetryPolicy =
    RetryPolicy::new(Duration::from_millis(200), Duration::from_secs(10));

pub(crate) struct Connections {
    pub(crate) pool: Pool,
    pub(crate) schema: Schema,
    pub(crate) runtime: Handle,
    pub(super) database: FleetDatabase,
    /// Whether `pool` is known to lead to that database.
    is_pool_checked: AtomicBool,
    /// Whether the commit's statements may be prepared. The app's own pool may reset its sessions.
    pub(super) may_prepare: AtomicBool,
    pub(super) turns: PoolQueues,
    numbers_made: AtomicU64,
    /// Numbers whose transactions have ended for certain, and that nobody will try to end.
    spare_numbers: Mutex<Vec<u64>>,
    /// Transactions whose COMMIT may still be on its way, by token and name. The fence would let
    /// one through, so its claim reads and begins nothing until it has ended.
    in_doubt: Mutex<Vec<(i64, String)>>,
    /// The tokens under which a pass has committed around the fence. Each retry would do it again.
    escaped: Mutex<BTreeSet<i64>>,
}

/// A transaction's application_name, by which it can be found and ended.
pub(super) struct Name {
    number: u64,
    text: String,
}

impl Name {
    /// Follows BEGIN. It names the transaction and sets the mark, and takes no snapshot.
    pub(super) fn opening_sql(&self) -> String {
        format!("SET LOCAL application_name = '{0}'; SET pgfleet.mark = '{0}'", self.text)
    }
}

impl Connections {
    /// `is_own` says that `connector` made the pool.
    pub(crate) fn new(
        pool: Pool,
        is_own: bool,
        connector: &Connector,
        schema: Schema,
        runtime: Handle,
    ) -> Arc<Self> {
        Arc::new(Self {
            pool,
            schema,
            runtime,
            database: FleetDatabase::new(connector),
            is_pool_checked: is_own.into(),
            may_prepare: is_own.into(),
            turns: PoolQueues::default(),
            numbers_made: 0.into(),
            spare_numbers: Mutex::default(),
            in_doubt: Mutex::default(),
            escaped: Mutex::default(),
        })
    }

    /// Borrows a connection without waiting for any kind's turn.
    pub(crate) async fn get(&self) -> Result<Object, Cause> {
        self.turns.get(&self.pool, None).await
    }

    /// Whether any pass is waiting for a connection, from this pool or from one of sqlx.
    pub(crate) fn has_waiting_passes(&self) -> bool {
        self.turns.has_waiting_passes()
    }

    /// Borrows a connection for a pass, in its kind's turn.
    pub(super) async fn lend(&self, claim: &FencedClaim) -> Result<Lent, TransactionError> {
        let client = self.turns.get(&self.pool, Some(&claim.context)).await.map_err(Unavailable)?;
        let lent = Lent::new(client, Some(claim.context.note_loan()));
        if !self.is_pool_checked.load(Ordering::Relaxed) {
            self.check_pool(lent.client()).await?;
        }
        Ok(lent)
    }

    async fn check_pool(&self, client: &Object) -> Result<(), TransactionError> {
        match timeout(PROMPT_TIMEOUT, identify(client))
            .await
            .map_err(|_| Unavailable(silence(PROMPT_TIMEOUT)))?
        {
            Ok(found) => {
                self.database.check(&found).await?;
                self.is_pool_checked.store(true, Ordering::Relaxed);
                Ok(())
            }
            Err(error) if error.is_refusal() => Err(Unavailable(error.into_cause())),
            // The borrower finds out that the connection is dead, and knows whether to take another.
            Err(_) => Ok(()),
        }
    }

    /// Names a new transaction. Names are used again, as pg_stat_statements keeps an entry for each
    /// distinct SET, and a new one for every transaction would push the app's own out.
    pub(super) fn name(&self, claim: &FencedClaim) -> Name {
        let spare = self.spare_numbers.lock().pop();
        let number = spare.unwrap_or_else(|| self.numbers_made.fetch_add(1, Ordering::Relaxed));
        Name { number, text: format!("{}:tx{number}:", claim.context.claim().lease.tag) }
    }

    /// Takes back the name of a transaction that has ended.
    pub(super) fn recycle(&self, name: &Name) {
        self.spare_numbers.lock().push(name.number);
    }

    /// Takes in the mark that a transaction's rollback has selected. Its own name is there only if the
    /// pass had committed it.
    pub(super) fn rolled_back(&self, token: i64, name: &Name, mark: &str) {
        if mark == name.text {
            self.escaped.lock().insert(token);
        }
    }

    /// Whether a pass has sent COMMIT itself under this claim.
    pub(super) fn has_escaped(&self, token: i64) -> bool {
        self.escaped.lock().contains(&token)
    }

    /// Returns once no earlier COMMIT under this claim can still take effect.
    pub(super) async fn settle_doubts(&self, claim: &FencedClaim) -> Result<(), Cause> {
        let doubts: Vec<_> =
            self.doubts().iter().filter(|(token, _)| *token == claim.token()).cloned().collect();
        for (_, name) in doubts {
            self.settle(&name).await?;
        }
        Ok(())
    }

    fn doubts(&self) -> MutexGuard<'_, Vec<(i64, String)>> {
        self.in_doubt.lock()
    }

    /// Ends an abandoned transaction in the background. `rollback` gives its mark, if the server
    /// confirmed it. `committing` says that its COMMIT was sent and not answered.
    pub(super) fn abandon(
        self: &Arc<Self>,
        rollback: impl Future<Output = Option<String>> + Send + 'static,
        token: i64,
        name: Name,
        committing: bool,
    ) {
        self.doubts().extend(committing.then(|| (token, name.text.clone())));
        let this = self.clone();
        self.runtime.spawn(async move {
            if let Ok(Some(mark)) = timeout(Duration::from_secs(1), rollback).await {
                this.rolled_back(token, &name, &mark);
                return match committing {
                    false => this.recycle(&name),
                    // The next pass may be ending it by name just now, so the name is not used again.
                    true => this.doubts().retain(|(_, doubted)| *doubted != name.text),
                };
            }
            // Closing our end does not stop a running statement, and may never reach the server.
            for failures in 1..=12 {
                if this.settle(&name.text).await.is_ok() || this.pool.is_closed() {
                    return;
                }
                sleep(SETTLE_RETRY.delay(failures)).await;
            }
        });
    }

    /// Makes sure, from another connection, that the transaction has ended one way or the other.
    async fn settle(&self, name: &str) -> Result<(), Cause> {
        let lent = Lent::new(self.get().await?, None);
        let sql = format!("SELECT {}._settle($1)", self.schema);
        if let Err(why) = promptly(lent.client().execute_typed(&sql, &[(&name, Type::TEXT)])).await
        {
            close_idle(&self.pool);
            return Err(Cause::worded(format!("an earlier commit is still in doubt: {why}"), why));
        }
        lent.give_back();
        self.doubts().retain(|(_, doubted)| doubted != name);
        Ok(())
    }
}

/// Awaits a statement that has nothing to wait for.
pub(super) async fn promptly<T>(
    statement: impl Future<Output = Result<T, tokio_postgres::Error>>,
) -> Result<T, Cause> {
    let outcome = timeout(PROMPT_TIMEOUT, statement).await.map_err(|_| silence(PROMPT_TIMEOUT))?;
    outcome.map_err(DriverError::into_cause)
}
