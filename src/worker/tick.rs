//! What a pass is given.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use pgfleet_actors::worker::WorkerContext;
use pgfleet_actors::worker::mail;
use serde::de::DeserializeOwned;
use tokio::time::timeout;
use tokio_postgres::IsolationLevel;

use super::parse_config;
use crate::fenced::{Connections, FencedClaim};
use crate::pg::Lender;
use crate::{
    Ask, BoxError, Connection, Error, FencedError, Mail, Permit, RowMessage, StopReason,
    Transaction, TransactionError,
};

/// How often a pass that asks while it holds a connection looks whether others are waiting for one.
const POOL_WATCH: Duration = Duration::from_millis(100);

/// One tick of a claimed row: who it is, the way to the database, and the signal to stop.
///
/// Clones are cheap. A task that the pass spawns is not stopped with it, though the fence still
/// holds for its transactions.
#[derive(Clone)]
pub struct Tick {
    pub(crate) claim: FencedClaim,
}

impl Tick {
    pub(crate) fn new(
        context: WorkerContext,
        connections: Arc<Connections>,
        knows_token: bool,
    ) -> Self {
        Self { claim: FencedClaim { context, connections, is_in_handler: false, knows_token } }
    }

    /// A copy for the handler of a firing or a batch.
    pub(crate) fn for_handler(&self) -> Self {
        Self { claim: FencedClaim { is_in_handler: true, ..self.claim.clone() } }
    }

    /// A handler's writes must commit together with the record of its firing or batch.
    fn refuse_in_handler<E>(&self) -> Result<(), FencedError<E>> {
        let why = "what a handler writes or sends through its tick would be repeated after a crash; \
                   use `transaction()` or `sqlx_transaction(..)` of the firing or batch itself";
        if self.claim.is_in_handler { Err(FencedError::Invalid(why.into())) } else { Ok(()) }
    }

    /// The row's kind.
    pub fn kind(&self) -> &str {
        &self.claim.context.claim().kind
    }

    /// The row's key.
    pub fn key(&self) -> &str {
        &self.claim.context.claim().key
    }

    /// Which of the row's `target` slots this is, from 0. A row with no limit has none.
    pub fn slot(&self) -> Option<u32> {
        self.claim.context.claim().slot
    }

    /// The claim's token: unique in the schema, and higher than any before it on this slot.
    ///
    /// Pass it to the SQL function `fence` from another driver, or to a system outside Postgres
    /// that can refuse a lower one than it has seen.
    pub fn token(&self) -> i64 {
        // With it, the pass can save its checkpoint through SQL.
        self.claim.context.checkpoint_memory().turn_off();
        self.claim.token()
    }

    /// The name of the schema that the fleet lives in.
    pub fn schema(&self) -> &str {
        self.claim.connections.schema.name()
    }

    /// Parses the row's config. A [`Worker`](crate::Worker) gets it once instead, when it is built.
    pub fn config<C: DeserializeOwned>(&self) -> Result<C, BoxError> {
        parse_config(self.claim.context.config())
    }

    /// Why the pass should stop, if it should.
    pub fn stop_reason(&self) -> Option<StopReason> {
        self.claim.context.stop_reason()
    }

    /// Waits until the pass should stop, and says why. Safe to cancel.
    pub async fn cancelled(&self) -> StopReason {
        self.claim.context.cancelled().await
    }

    /// Says that this pass works, without waiting for its end. It is for a
    /// [long-running](crate::Kind::long_running) pass whose socket has reconnected, which would
    /// otherwise count as failing for a minute more.
    ///
    /// It ends the row's failure streak as a success does. The row reads `running` again, a sick
    /// replica passes its trial, and the next failure is a first one, with the shortest backoff. So
    /// call it once real work has gone through: a pass that calls it and then always fails never
    /// backs off further, and is not tried on another replica.
    ///
    /// Call it as often as you like, such as for each message. With no streak or trial to end, it
    /// only reads a flag. It has no effect between passes, or under a `TestInstance`.
    pub fn healthy(&self) {
        self.claim.context.healthy();
    }

    /// Begins a transaction that commits only while this claim stands, at the database's default
    /// isolation level.
    ///
    /// The tick of a firing or a batch refuses this and [`send`](Self::send). Use the firing's or the
    /// batch's own transaction.
    pub async fn transaction(&self) -> Result<Transaction, TransactionError> {
        self.refuse_in_handler()?;
        Transaction::begin(&self.claim, None).await
    }

    /// As [`transaction`](Self::transaction), at the given isolation level.
    pub async fn transaction_with(
        &self,
        isolation: IsolationLevel,
    ) -> Result<Transaction, TransactionError> {
        self.refuse_in_handler()?;
        Transaction::begin(&self.claim, Some(isolation)).await
    }

    /// As [`transaction`](Self::transaction), on a connection from the app's own sqlx pool. Needs the
    /// feature `sqlx-0_9` or `sqlx-0_8`.
    #[cfg(any(feature = "sqlx-0_8", feature = "sqlx-0_9"))]
    pub async fn sqlx_transaction<P: crate::SqlxPool>(
        &self,
        pool: &P,
    ) -> Result<crate::SqlxTransaction<P>, crate::SqlxTransactionError<P::Error>> {
        self.refuse_in_handler()?;
        crate::SqlxTransaction::begin(&self.claim, pool).await
    }

    /// Sends a message that changes rows, in a fenced transaction of its own. The answer is as from
    /// [`Fleet::send`](crate::Fleet::send), or [`Error::ClaimLost`].
    ///
    /// It borrows a connection, so while a transaction is open use [`Transaction::send`].
    pub async fn send(&self, message: impl RowMessage) -> Result<u64, Error> {
        let tx = self.transaction_with(IsolationLevel::ReadCommitted).await;
        let tx = tx.map_err(TransactionError::into_answer)?;
        let touched = tx.send(message).await?;
        tx.commit().await.map_err(TransactionError::into_answer)?;
        Ok(touched)
    }

    /// Waits for the row's next mail. It is safe in `select!`: dropping the future loses no mail. `examples/devices`
    /// waits for a socket and for mail in this way.
    ///
    /// It waits through an outage of the database. Once the pass is told to stop, it returns [`Error::Cancelled`].
    /// Only slot 0 gets any mail. [`Mail`] says how to answer, and when mail makes the row tick.
    ///
    /// Use one type, such as an enum, for all of a row's mail. An ask whose body is not a `T` is refused. Other such
    /// mail is [`Error::BadMail`], and the mail behind it waits.
    pub async fn receive<T: DeserializeOwned>(&self) -> Result<Mail<T>, Error> {
        mail::receive(&self.claim.context).await.map(Mail::new)
    }

    /// As [`receive`](Self::receive), but gives `None` if no mail is waiting or the pass was told to
    /// stop, and an error if the database is unavailable.
    ///
    /// On an empty mailbox it sends no statement. So it may miss mail that has only just arrived,
    /// which then brings another tick.
    pub async fn try_receive<T: DeserializeOwned>(&self) -> Result<Option<Mail<T>>, Error> {
        Ok(mail::try_receive(&self.claim.context).await?.map(Mail::new))
    }

    /// As [`try_receive`](Self::try_receive), but takes up to `max` mails, in order. Answer them all in one
    /// transaction: the answers travel with the commit, so a hundred take no more round trips than one.
    ///
    /// A batch ends after about 256 KiB, and before a [timer](Mail::timer), so a short one does not mean that there
    /// is no more. If more waits, the next pass starts at once. So one batch for each pass drains a backlog without
    /// running into the kind's time-out.
    pub async fn try_receive_many<T: DeserializeOwned>(
        &self,
        max: usize,
    ) -> Result<Vec<Mail<T>>, Error> {
        let batch = mail::try_receive_many(&self.claim.context, max).await?;
        Ok(batch.into_iter().map(Mail::new).collect())
    }

    /// Asks another row's worker, as [`Fleet::ask`](crate::Fleet::ask) does. It is not fenced, and
    /// borrows no connection.
    ///
    /// This row's own mail waits meanwhile, so two rows that ask each other both time out. Ask before
    /// you begin a transaction: passes that hold every connection while they ask get
    /// [`Error::NoAnswerPoolHeld`] if the asked rows need one.
    pub async fn ask<R: DeserializeOwned>(&self, ask: Ask<R>) -> Result<R, Error> {
        let FencedClaim { context, connections, .. } = &self.claim;
        let mut reply = pin!(context.claim().mailbox.client().ask(ask).await?);
        // The first such ask to time out frees a connection, so at the deadline it is too late to look.
        let mut blocks_others = false;
        while context.has_connection() {
            match timeout(POOL_WATCH, &mut reply).await {
                Ok(Err(Error::NoAnswer { kind, key })) if blocks_others => {
                    return Err(Error::NoAnswerPoolHeld { kind, key });
                }
                Ok(outcome) => return outcome,
                Err(_) => blocks_others = connections.has_waiting_passes(),
            }
        }
        reply.await
    }

    /// Waits for a permit of a [shared limit](crate::SetLimit). Take one for each call. It is safe to cancel. A limit
    /// that does not exist is [`Error::UnknownLimit`].
    ///
    /// A replica's callers are served in order, and busy replicas get about equal shares.
    ///
    /// The wait borrows no connection, though an open transaction keeps its own. It does not count towards the pass's
    /// duration, its time-out or being stuck, but the pass still counts towards its kind's
    /// [`concurrency`](crate::Kind::concurrency). It lasts through an outage of the database. Once the pass is told
    /// to stop, it returns [`Error::Cancelled`].
    pub async fn acquire(&self, limit: &str) -> Result<Permit, Error> {
        self.acquire_for(limit, "").await
    }

    /// As [`acquire`](Self::acquire), from the budget of this key of up to 512 bytes, such as a tenant's. Each key
    /// has the whole limit, and its own pause.
    ///
    /// `acquire` uses the empty key, so it counts against no other. For a limit on each tenant and another on all of
    /// them, make two limits, and acquire the tenant's first. A key that is no longer used is forgotten after a few
    /// minutes, or after the rate's period if that is longer.
    pub async fn acquire_for(&self, limit: &str, key: &str) -> Result<Permit, Error> {
        let pass = &self.claim.context;
        pass.claim().limits.acquire_for(Some(pass), limit, key).await
    }

    /// As [`acquire`](Self::acquire), but gives `None` if there is no permit now, and an error if the
    /// database is unavailable.
    ///
    /// Callers that wait always come first. To share a budget that they keep busy, call `acquire` under a time-out
    /// instead.
    pub async fn try_acquire(&self, limit: &str) -> Result<Option<Permit>, Error> {
        self.try_acquire_for(limit, "").await
    }

    /// As [`try_acquire`](Self::try_acquire), from this key's own budget.
    pub async fn try_acquire_for(&self, limit: &str, key: &str) -> Result<Option<Permit>, Error> {
        self.claim.context.claim().limits.try_acquire(limit, key).await
    }

    /// Reads the value that this slot last committed with [`Transaction::save_checkpoint`], on
    /// whichever replica. A value that is not a `T` is an error, and stays as it is.
    ///
    /// Read it in each pass, and again after a commit that did not return `Ok`. If that commit's outcome
    /// was unknown, this waits until it is certain.
    ///
    /// In a `worker_fn`, the first read after a save sends no statement. The next commit checks that
    /// value, and fails if a failover has taken the stored one back. Each read is a statement if the
    /// JSON is over 4 KiB, or the worker has called [`token`](Self::token) or had two transactions open at once.
    ///
    /// It borrows a connection, so while a transaction is open use [`Transaction::checkpoint`].
    ///
    /// # How values come back
    ///
    /// Checkpoints, configs, mail and replies are all stored as `jsonb`, and come back as they were sent.
    ///
    /// | Value | How it comes back |
    /// | --- | --- |
    /// | An integer of up to 128 bits, or a float | Unchanged. Postgres has no negative zero, so `-0.0` comes back as `0.0`. |
    /// | NaN or an infinity | Unchanged. It is stored as the string `"NaN"`, `"Infinity"` or `"-Infinity"`, as Postgres writes it. |
    /// | A decimal, such as `99999999999999.99` | With all its digits in a decimal type or a `String`, and as the nearest float in an `f64`. A `serde_json::Value` has it as a string if a float would change it, and stores that string if you save it again. |
    /// | An object | With its keys in Postgres's order. |
    ///
    /// A value with a NUL character, or nested more than 128 levels deep, is refused when it is written.
    ///
    /// serde reads the fields of an untagged enum before it knows their types, so an `f64` there fails on a NaN or on
    /// a number with more digits than a float has. In a `flatten` field or an internally tagged enum, that happens
    /// only past 100 such numbers, and a `String` there takes only the numbers that a float would change.
    pub async fn checkpoint<T: DeserializeOwned>(&self) -> Result<Option<T>, TransactionError> {
        self.claim.checkpoint().await
    }

    /// Borrows a connection from the pool, for reads. What it writes is not fenced, and a transaction
    /// that is left open on it is rolled back.
    pub async fn connection(&self) -> Result<Connection, TransactionError> {
        Ok(Connection::new(self.claim.lend().await?, self.clone()))
    }
}

impl std::fmt::Debug for Tick {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.claim.describe("Tick", f)
    }
}
