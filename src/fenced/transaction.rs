//! The fenced transaction on tokio-postgres.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use deadpool_postgres::Object;
use futures_util::FutureExt;
use futures_util::future::{OptionFuture, join};
use pgfleet_actors::worker::mail::Taken;
use postgres_protocol::escape::escape_literal;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, IsolationLevel, Row, SimpleQueryMessage, Statement, ToStatement};

use super::connections::PROMPT_TIMEOUT;
use super::ending::Open;
use super::wire::{Borrowed, Message, READ_ONLY, Wire};
use super::{FencedClaim, TransactionError};
use crate::pg::{Lent, answered, borrow};
use crate::{Cause, Error, RowMessage};

type DriverResult<T> = Result<T, tokio_postgres::Error>;

/// A transaction that cannot commit after the next claim on its slot, nor after its row's removal.
///
/// It dereferences to a pooled client, so it has all of tokio-postgres's query methods. Give
/// [`client`](Self::client) to a helper that takes tokio-postgres's
/// `GenericClient`, and `&*tx` to one that takes deadpool's. Savepoints are fine. So is
/// `SET LOCAL ROLE`, and that role needs no rights on pgfleet's schema. A pass that sends `COMMIT` itself
/// gets [`Invalid`](super::FencedError::Invalid) from then on.
///
/// Its checkpoint and its answers to mail are sent with the commit, and cost no round trip. Once the
/// pass has taken the client or run a statement without parameters, it may have made a savepoint. They
/// then cost one round trip in all, which asks whether any was rolled back.
///
/// Dropping it rolls it back, at any point, and the pool never gets a dirty connection.
#[must_use = "a transaction rolls back unless it is committed"]
pub struct Transaction {
    open: Open<Pooled>,
    may_have_savepoint: AtomicBool,
}

/// Passes on the client's methods that take parameters. A statement with any is no savepoint command.
macro_rules! statements {
    ($($name:ident$(<$generic:ident>)?($statement:ty, $param:ty) -> $answer:ty;)*) => {$(
        #[doc = concat!("As [`Client::", stringify!($name), "`].")]
        pub async fn $name$(<$generic: ?Sized + ToStatement>)?(
            &self,
            statement: &$statement,
            params: &[$param],
        ) -> Result<$answer, tokio_postgres::Error> {
            let client = if params.is_empty() { self.client() } else { self.wire() };
            client.$name(statement, params).await
        }
    )*};
}

impl Transaction {
    pub(crate) async fn begin(
        claim: &FencedClaim,
        isolation: Option<IsolationLevel>,
    ) -> Result<Self, TransactionError> {
        let level = match isolation {
            None => "",
            Some(IsolationLevel::ReadUncommitted | IsolationLevel::ReadCommitted) => {
                " ISOLATION LEVEL READ COMMITTED"
            }
            Some(IsolationLevel::RepeatableRead) => " ISOLATION LEVEL REPEATABLE READ",
            Some(_) => " ISOLATION LEVEL SERIALIZABLE",
        };
        claim.wait_for_last_commit().await?;
        let open = borrow(claim, PROMPT_TIMEOUT, |lent| async move {
            if let Err(refusal) = claim.check_may_begin() {
                lent.give_back();
                return Ok(Err(refusal));
            }
            let name = claim.connections.name(claim);
            let sql = format!("BEGIN{level}; {}", name.opening_sql());
            let to_role = match lent.known_role() {
                Some(known) => answered(lent.client().batch_execute(&sql).await)?.map(|()| known),
                None => select_if_writable(lent.client(), &format!("{sql}; SHOW role")).await?.map(
                    |role| {
                        format!(
                            "SET LOCAL role = {}",
                            escape_literal(role.as_deref().unwrap_or("none"))
                        )
                        .into()
                    },
                ),
            };
            Ok(to_role.map_err(TransactionError::Aborted).map(|to_role| {
                Open::new(claim, Pooled { lent, to_role: Some(to_role.clone()) }, name, to_role)
            }))
        });
        Ok(Self { open: open.await??, may_have_savepoint: false.into() })
    }

    /// The connection that the transaction runs on.
    pub fn client(&self) -> &Client {
        self
    }

    /// The same, for a statement that is no savepoint command.
    fn wire(&self) -> &Client {
        self.open.connection().lent.client()
    }

    statements! {
        execute<T>(T, &(dyn ToSql + Sync)) -> u64;
        query<T>(T, &(dyn ToSql + Sync)) -> Vec<Row>;
        query_one<T>(T, &(dyn ToSql + Sync)) -> Row;
        query_opt<T>(T, &(dyn ToSql + Sync)) -> Option<Row>;
        execute_typed(str, (&(dyn ToSql + Sync), Type)) -> u64;
        query_typed(str, (&(dyn ToSql + Sync), Type)) -> Vec<Row>;
        query_typed_one(str, (&(dyn ToSql + Sync), Type)) -> Row;
        query_typed_opt(str, (&(dyn ToSql + Sync), Type)) -> Option<Row>;
    }

    /// Prepares a statement once for each connection, as deadpool's `prepare_cached` does.
    pub async fn prepare_cached(&self, query: &str) -> Result<Statement, tokio_postgres::Error> {
        self.open.connection().lent.client().prepare_cached(query).await
    }

    /// Reads this slot's checkpoint as [`Tick::checkpoint`](crate::Tick::checkpoint) does, but inside the transaction.
    pub async fn checkpoint<T: DeserializeOwned>(&self) -> Result<Option<T>, TransactionError> {
        self.open.fence.checkpoint(self.wire()).await
    }

    /// Saves this slot's checkpoint, up to 1 MiB as JSON, if the transaction commits.
    /// [`Tick::checkpoint`](crate::Tick::checkpoint) reads it, here or on the next holder. A row with no limit has none.
    ///
    /// It is sent with the commit.
    pub async fn save_checkpoint<T: Serialize + ?Sized>(
        &self,
        value: &T,
    ) -> Result<(), TransactionError> {
        self.open.fence.save_checkpoint(value)?;
        self.mark_pending();
        Ok(())
    }

    /// Suspends this row, if the transaction commits. The instance stops when the pass ends.
    pub async fn suspend(&self, reason: &str) -> Result<(), TransactionError> {
        self.open.fence.suspend(self.wire(), reason).await
    }

    /// Sends a message that changes rows, which takes effect if the transaction commits. The answer
    /// is as from [`Fleet::send`](crate::Fleet::send).
    pub async fn send(&self, message: impl RowMessage) -> Result<u64, Error> {
        self.open.fence.send(self.wire(), message).await
    }

    pub(crate) async fn answer(&self, mail: &Taken, reply: Arc<str>) -> Result<(), Error> {
        let answered = self.open.fence.answer(self.wire(), mail, reply).await;
        self.mark_pending();
        answered
    }

    /// It cannot wait for the pass's next statement, as the pass may have kept the client.
    fn mark_pending(&self) {
        let mut pending = self.open.fence.pending.lock();
        if self.may_have_savepoint.load(Ordering::Relaxed)
            && let Some(marker) = pending.take_marker()
        {
            // The driver queues a statement when it is first polled.
            self.wire().batch_execute(&marker).now_or_never();
        }
    }

    /// Commits, if the claim still stands. `Ok` means that it did.
    pub async fn commit(self) -> Result<(), TransactionError> {
        self.open.commit(None).await
    }

    /// Commits, along with the record of the firing or batch that has this receipt.
    pub(crate) async fn record_and_commit(self, receipt: &str) -> Result<(), TransactionError> {
        self.open.commit(Some(receipt)).await
    }

    /// Rolls back, and waits for the server to say so. Dropping does the same in the background.
    pub async fn rollback(self) {
        self.open.rollback().await;
    }
}

impl Deref for Transaction {
    type Target = Object;

    fn deref(&self) -> &Object {
        self.may_have_savepoint.store(true, Ordering::Relaxed);
        self.mark_pending();
        self.open.connection().lent.client()
    }
}

impl std::fmt::Debug for Transaction {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.open.fence.claim.describe("Transaction", f)
    }
}

/// Runs `sql`, and gives the value that it selects. A connection that has turned read-only is of no
/// use: after a failover it leads to the old server, whose checkpoints are stale.
pub(super) async fn select_if_writable(
    client: &Client,
    sql: &str,
) -> Result<DriverResult<Option<String>>, Cause> {
    let sql = format!("{sql}; SHOW transaction_read_only");
    match answered(client.simple_query(&sql).await)?.map(first_columns) {
        Ok(mut values) => match values.pop().flatten().as_deref() {
            Some("off") => Ok(Ok(values.pop().flatten())),
            _ => Err(READ_ONLY.into()),
        },
        Err(refusal) => Ok(Err(refusal)),
    }
}

fn first_columns(answer: Vec<SimpleQueryMessage>) -> Vec<Option<String>> {
    let value = |message| match message {
        SimpleQueryMessage::Row(row) => Some(row.try_get(0).ok().flatten().map(str::to_owned)),
        _ => None,
    };
    answer.into_iter().filter_map(value).collect()
}

async fn send_one(client: &Client, message: Message) -> DriverResult<Option<String>> {
    if message.params.0.is_empty() {
        return Ok(first_columns(client.simple_query(&message.sql).await?).pop().flatten());
    }
    let Some(row) = message.params.query(client, &message.sql).await?.pop() else {
        return Ok(None);
    };
    let number = || row.try_get(0).ok().map(|number: i64| number.to_string());
    Ok(row.try_get(0).ok().or_else(number))
}

impl Wire for &Client {
    type Error = tokio_postgres::Error;

    /// Both are sent at the first poll, so a call that is dropped is not left halfway.
    async fn send(
        &mut self,
        first: Option<Message>,
        last: Message,
    ) -> DriverResult<Option<String>> {
        let first = OptionFuture::from(first.map(|first| send_one(self, first)));
        let (first, last) = join(first, send_one(self, last)).await;
        first.transpose().and(last)
    }
}

struct Pooled {
    lent: Lent,
    /// What the connection's next transaction need not ask. A rollback clears it, as the server may
    /// have turned read-only.
    to_role: Option<Arc<str>>,
}

impl Borrowed for Pooled {
    type Error = tokio_postgres::Error;

    const AROUND_COMMIT: (&str, &str) = ("", "");

    fn wire(&mut self) -> impl Wire<Error = Self::Error> {
        let client: &Client = self.lent.client();
        client
    }

    fn is_closed(&self) -> bool {
        self.lent.client().is_closed()
    }

    async fn roll_back(&mut self, take_mark: &str) -> Option<String> {
        self.to_role = None;
        self.wire().send(None, format!("ROLLBACK; {take_mark}").into()).await.ok()?
    }

    fn give_back(self) {
        self.lent.give_back_with_role(self.to_role);
    }
}
