//! A connection of the app's sqlx pool, from the fenced transaction's BEGIN until it is given back.

use futures_util::FutureExt;
use pgfleet_actors::worker::Loan;
use postgres_protocol::escape::escape_literal;
use tokio::time::timeout;

use super::driver::{DriverConnection, SqlxPool};
use crate::Cause;
use crate::FencedError::{self, Aborted, OutcomeUnknown, Unavailable};
use crate::fenced::FencedClaim;
use crate::fenced::connections::{BLOCKING_TIMEOUT, PROMPT_TIMEOUT};
use crate::fenced::database::IDENTITY;
use crate::fenced::ending::Open;
use crate::fenced::wire::{Borrowed, Message, READ_ONLY, Selected, Wire};
use crate::pg::{DriverError, Lender, borrow, silence};

pub(super) const ENDED_BY_SQLX: &str =
    "sqlx rolled the fenced transaction back, because a nested begin() failed or was dropped";

const TO_FIRST_ROLE: &str =
    "SELECT pg_catalog.set_config('role', pg_catalog.current_setting('pgfleet.first_role'), true)";

const MAKE_WRITABLE: &str = "RESET default_transaction_read_only; ";

pub(super) struct Begun<P: SqlxPool> {
    pub(super) tx: P::Transaction,
    /// One of our calls began and did not end, so the pass's role may not have been restored.
    is_mid_call: bool,
    _loan: Loan,
}

/// sqlx reads no answer to the message that begins a transaction. So the server makes the checks,
/// and keeps the role.
pub(super) async fn begin<P: SqlxPool>(
    claim: &FencedClaim,
    pool: &P,
) -> Result<Open<Begun<P>>, FencedError<P::Error>> {
    claim.wait_for_last_commit().await?;
    let connections = &claim.connections;
    let lender = SqlxLender { claim, pool };
    let opened = borrow(&lender, PROMPT_TIMEOUT, |(acquired, database)| async move {
        let name = connections.name(claim);
        // The chained transaction has no snapshot yet, and stays writable.
        let sql = format!(
            "BEGIN; SELECT {}._begin_on_sqlx({IDENTITY} = {}); COMMIT AND CHAIN; {}",
            connections.schema,
            escape_literal(&database),
            name.opening_sql()
        );
        match P::begin(acquired, sql).await {
            Ok(tx) => {
                let begun = Begun { tx, is_mid_call: false, _loan: claim.context.note_loan() };
                Ok(Ok(Open::new(claim, begun, name, TO_FIRST_ROLE.into())))
            }
            Err((_, error)) if error.sqlstate() == Some("25006") => Err(READ_ONLY.into()),
            Err((mut acquired, error)) => {
                // It is another database, or the fleet's own after a restart.
                if let Some(connection) =
                    P::connection(&mut acquired).filter(|_| error.is_refusal())
                {
                    let identify = format!("ROLLBACK; SELECT {IDENTITY}");
                    let found = connection.send(identify.into(), false).await;
                    let found = found.map_err(DriverError::into_cause)?.text.unwrap_or_default();
                    if let Err(other) = connections.database.check(&found).await {
                        return Ok(Err(other));
                    }
                }
                Err(error.into_cause())
            }
        }
    });
    let open = opened.await??;
    claim.check_may_begin().map(|()| open)
}

struct SqlxLender<'a, P> {
    claim: &'a FencedClaim,
    pool: &'a P,
}

impl<P: SqlxPool> Lender for SqlxLender<'_, P> {
    /// With the words that name the fleet's database.
    type Connection = (P::Acquired, String);
    type Error = FencedError<P::Error>;

    async fn lend(&self) -> Result<Self::Connection, Self::Error> {
        let FencedClaim { connections, context, .. } = self.claim;
        let database = connections.database.identity(|_, _| true).await?;
        let queue = connections.turns.queue(self.pool.key());
        let acquired =
            queue.wait(queue.turn(Some(context)).map(Ok), self.pool.acquire(), DriverError::masked);
        let acquired =
            acquired.await.and_then(|acquired| acquired.map_err(DriverError::into_cause));
        Ok((acquired.map_err(Unavailable)?, database))
    }

    fn discard(&self, why: Cause) -> Self::Error {
        Unavailable(why)
    }
}

impl<P: SqlxPool> Begun<P> {
    /// Waits for what the pass has dropped halfway, so that [`queue`](Self::queue) has no need to.
    pub(super) async fn make_idle(&mut self) -> Result<(), FencedError<P::Error>> {
        Wire::check_usable(&&mut *self)?;
        let drained = timeout(BLOCKING_TIMEOUT, self.tx.drain()).await;
        drained.map_err(|_| Unavailable(silence(BLOCKING_TIMEOUT)))?.map_err(Aborted)
    }

    /// Sends a statement whose answer sqlx reads before the next one. On an idle connection, sqlx
    /// writes a statement when it is first polled. If one of our calls was cut short, nothing commits.
    pub(super) fn queue(&mut self, sql: String) {
        self.tx.send(sql.into(), false).now_or_never();
    }
}

impl<P: SqlxPool> Wire for &mut Begun<P> {
    type Error = P::Error;

    async fn send(&mut self, first: Option<Message>, last: Message) -> Result<Selected, P::Error> {
        self.is_mid_call = true;
        let both = async {
            if let Some(first) = first {
                let is_prepared = self.tx.has_prepared();
                self.tx.send(first, is_prepared).await?;
            }
            self.tx.send(last, false).await
        };
        let answer = both.await;
        // After an error the rest of the answer is still to be read, and `queue` needs it idle.
        if answer.as_ref().is_err_and(DriverError::is_refusal) {
            let _ = self.tx.drain().await;
        }
        self.is_mid_call = false;
        answer
    }

    fn check_usable(&self) -> Result<(), FencedError<P::Error>> {
        if !self.tx.has_transaction() {
            // Behind a pooler, a helper that kept its `&mut PgConnection` may have gone on writing.
            return Err(OutcomeUnknown(ENDED_BY_SQLX.into()));
        }
        if self.is_mid_call {
            return Err(Unavailable("an earlier call in this transaction was cut short".into()));
        }
        Ok(())
    }
}

/// sqlx believes that its transaction is open until the end. So each ending chains an empty one, which
/// sqlx rolls back as it returns the connection to the pool.
impl<P: SqlxPool> Borrowed for Begun<P> {
    type Error = P::Error;

    const AROUND_COMMIT: (&str, &str) = (MAKE_WRITABLE, " AND CHAIN");

    fn wire(&mut self) -> impl Wire<Error = P::Error> {
        self
    }

    fn is_prepared(&self) -> bool {
        false
    }

    fn is_closed(&self) -> bool {
        false
    }

    async fn roll_back(&mut self, take_mark: &str) -> Option<String> {
        // The error of a statement that was dropped would pass for the rollback's.
        let _ = self.tx.drain().await;
        let sql = format!("ROLLBACK; BEGIN; {take_mark}; {MAKE_WRITABLE}COMMIT AND CHAIN");
        self.tx.send(sql.into(), false).await.ok()?.text
    }

    /// Closes the connection instead if sqlx would not end the empty transaction.
    fn give_back(self) {
        if self.tx.has_transaction() {
            P::give_back(self.tx);
        }
    }
}
