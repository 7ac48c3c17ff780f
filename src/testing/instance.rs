//! One claimed row, whose ticks a test runs itself.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use deadpool_postgres::Pool;
use futures_util::future::BoxFuture;
use pgfleet_actors::model::{LeaseId, Row, RowId};
use pgfleet_actors::store::command::Command;
use pgfleet_actors::store::{
    Attempt, Candidate, ClaimStore, Listing, ListingStore, MailRange, Mark, Pick, Request, Store,
};
use pgfleet_actors::worker::mail::{PassEnd, blame};
use pgfleet_actors::worker::{Factory, HeldClaim, Runner, WorkerContext};
use pgfleet_actors::{Fault, Lease, describe_chain};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};
use tokio_postgres::types::Type;

use super::store_thread::StoreThread;
use super::timers::{self, Timer};
use crate::fenced::{Connections, is_outage};
use crate::store::PgStore;
use crate::{Ask, BoxError, Builder, Declare, Error, StopReason, Tell, Tick};

/// Nothing renews the lease, so it must outlast any test.
const TTL: Duration = Duration::from_secs(24 * 3600);

/// How often a running pass looks for new mail.
const MAIL_POLL: Duration = Duration::from_millis(50);

/// A real claim on one row, with a worker that ticks only when the test says so.
///
/// No fleet runs and nothing waits for `poll_rate`. Transactions, checkpoints and the SQL fence work as in
/// production, and a tick that returns an error counts towards [`set_aside_after`](crate::Kind::set_aside_after).
/// Dropping it gives the claim back, without the stop hook.
///
/// To test a handoff, end the instance or [lose its claim](Self::lose_claim), and claim the same row again. The next
/// worker starts from the checkpoint.
///
/// ```
/// use pgfleet::testing::{TempPostgres, TestInstance};
/// use pgfleet::{BoxError, Builder, Declare, Fleet, Tick};
///
/// fn register(builder: Builder) -> Builder {
///     builder.worker_fn("count", |tick: Tick| async move {
///         let count = tick.checkpoint::<u32>().await?.unwrap_or(0);
///         let tx = tick.transaction().await?;
///         tx.save_checkpoint(&(count + 1)).await?;
///         Ok(tx.commit().await?)
///     })
/// }
///
/// # #[tokio::main] async fn main() -> Result<(), BoxError> {
/// let postgres = TempPostgres::start()?;
/// let builder = register(Fleet::builder(postgres.url()));
/// let mut instance = TestInstance::claim(builder, Declare::new("count", "acme")).await?;
/// instance.tick().await?;
///
/// instance.lose_claim().await?;
/// assert!(instance.tick().await.is_err());
/// assert_eq!(instance.checkpoint().await?, Some(1));
/// # Ok(()) }
/// ```
///
/// It differs from a real fleet in these ways:
///
/// - The kind's time-out and retries do not apply.
/// - A failure is not stored with the row, and [`Tick::healthy`] does nothing.
/// - A changed config or target is not seen.
/// - A panic reaches the test.
///
/// To test those, start a [`Fleet`](crate::Fleet) on the same server, and wait for its events with
/// [`Subscribe`](crate::Subscribe).
pub struct TestInstance {
    // Before the store, so that the worker is dropped before its claim is released. Never locked:
    // the mutex only makes this `Sync`, which a worker need not be.
    worker: Mutex<Option<Box<dyn Runner>>>,
    factory: Arc<dyn Factory>,
    context: WorkerContext,
    row: RowId,
    connections: Arc<Connections>,
    store: StoreThread,
}

impl TestInstance {
    /// Migrates as [`Builder::start`] does, declares the row, and claims its lowest free slot.
    ///
    /// `builder` must have the row's kind registered. The worker is built at the first tick.
    /// Placement does not apply: the kind's ceiling is ignored, and a builder that lacks a label
    /// which the row requires is given the row's labels in place of its own.
    pub async fn claim(builder: Builder, row: Declare) -> Result<Self, Error> {
        let (plan, connections) = builder.plan()?;
        let command = Command::from(row);
        command.check()?;
        let (kind, key) = match &command {
            Command::Declare { rows, .. } => rows.first().map(|row| (&row.kind, &row.key)),
            _ => None,
        }
        .ok_or_else(|| Error::Invalid("no row was declared".into()))?;
        let registered = plan.setup.kinds.iter().find(|(options, _)| options.name() == kind);
        let Some((options, factory)) = registered else {
            return Err(Error::Invalid(format!("the builder has no kind {kind:?} registered")));
        };
        let (factory, key) = (factory.clone(), key.clone());
        let on_demand = Vec::from_iter(options.is_on_demand().then(|| kind.clone()));
        let (mail, limits) = (plan.setup.mail(), plan.setup.limits());
        let mut candidate = Candidate {
            name: plan.setup.name,
            scope: plan.setup.scope,
            kinds: vec![kind.clone()],
            pinned: Vec::new(),
            on_demand,
            labels: plan.setup.labels,
            size: plan.setup.size,
            ceilings: BTreeMap::new(),
            ttl: TTL,
            replaces: None,
        };
        let join = |migrate, candidate| {
            StoreThread::join(
                plan.connector.clone(),
                plan.schema.clone(),
                migrate,
                candidate,
                mail.clone(),
                limits,
            )
        };
        let (mut store, mut grant) = join(plan.migrate, candidate.clone()).await?;
        let lease = grant.id;
        let declared = store.run(async move |store| {
            store.apply(&command).await?;
            find(store, lease, &key).await
        });
        let (row, mark) = declared.await?;
        // The row may have had its `requires` before this declaration, so only the store knows them.
        if row.requires.iter().any(|(name, value)| candidate.labels.get(name) != Some(value)) {
            candidate.labels = row.requires.clone();
            (store, grant) = join(false, candidate).await?;
        }
        let picks = vec![Pick { rows: vec![row.id], count: 1 }];
        let attempt = Attempt { lease: grant.id, epoch: 0, mark, picks };
        let claim = store.run(async move |store| store.claim(&attempt).await).await?.pop();
        let claim = claim.ok_or_else(|| refusal(&row.key, "its target is filled"))?;
        let details = claim.details.as_ref().ok_or_else(|| refusal(&row.key, "it was removed"))?;
        let lease = Arc::new(Lease::new(grant, TTL, Instant::now()));
        store.limits.set_lease(lease.clone());
        let held = HeldClaim::new(
            row.kind,
            &row.key,
            &claim,
            lease,
            store.mail.clone(),
            store.limits.clone(),
        );
        let context = WorkerContext::new(Arc::new(held), details.config.clone());
        Ok(Self { worker: Mutex::default(), factory, context, row: row.id, connections, store })
    }

    /// Runs one pass, and returns its own result or that of the worker's constructor. The worker is kept for the next
    /// call.
    ///
    /// Once a pass has been told to stop, has suspended or removed its row, or has found its claim lost, no other
    /// runs: the error is then that [`StopReason`]. This holds whether the pass used pgfleet's transaction or SQL.
    pub async fn tick(&mut self) -> Result<(), BoxError> {
        self.tick_until(std::future::pending()).await
    }

    /// As [`tick`](Self::tick), but tells the pass to stop when `stop` gives a reason, and then
    /// waits for it to end. It is for a pass that runs until [`Tick::cancelled`].
    pub async fn tick_until(
        &mut self,
        stop: impl Future<Output = StopReason>,
    ) -> Result<(), BoxError> {
        if let Some(reason) = self.context.stop_reason() {
            return Err(reason.into());
        }
        let context = self.context.clone();
        // If the test has stopped its server, the pass finds that out.
        let _ = self.store.run(async |store| store.deliver_due(None).await).await;
        let outcome = {
            let mut running = pin!(async {
                tokio::select! {
                    biased;
                    never = announce_mail(context.claim(), &self.store) => match never {},
                    outcome = run_pass(self.worker.get_mut(), &*self.factory, &context) => outcome,
                }
            });
            tokio::select! {
                biased;
                outcome = &mut running => outcome,
                reason = stop => {
                    context.cancel(reason);
                    running.await
                }
            }
        };
        let outcome =
            context.claim().mailbox.blocking_error().map_or(outcome, |error| Err(error.into()));
        let failure = outcome.as_ref().err().filter(|_| context.stop_reason().is_none());
        let blamed = failure.and_then(|error| {
            blame(&context, &describe_chain(&**error), Fault::of(&**error, is_outage))
        });
        if let Some(blamed) = blamed {
            blamed.stored.await;
        }
        context.claim().mailbox.end_pass(PassEnd::Succeeded);
        // If the test has stopped its server, the pass's own result is the one to give.
        if let Ok(Some(reason)) = self.stored_stop_reason(outcome.is_err()).await {
            context.cancel(reason);
        }
        outcome
    }

    /// Asks the database why the instance should stop. A pass that works through SQL or another
    /// driver cannot tell its `Tick` what it did or found.
    async fn stored_stop_reason(&self, has_failed: bool) -> Result<Option<StopReason>, Error> {
        let (lease, id) = (self.context.claim().lease.id, self.row);
        let look = async move |store: &PgStore| {
            Ok(match list_rows(store, lease).await?.rows.iter().find(|row| row.id == id) {
                None => Some(StopReason::Removed),
                Some(row) if row.suspended => Some(StopReason::Suspended),
                // A pass that succeeded has not met the fence, so it does not know of a lost claim.
                Some(row) if has_failed && row.details.is_none() => Some(StopReason::ClaimLost),
                Some(_) => None,
            })
        };
        self.store.run(look).await
    }

    /// Puts mail in the row's mailbox, for the next tick. Mail that is sent in any other way, as
    /// with [`Fleet::send`](crate::Fleet::send), gets there too, and also reaches a running pass.
    pub async fn tell(&self, body: impl Serialize) -> Result<(), Error> {
        let held = self.context.claim();
        let command = Command::from(Tell::new(&*held.kind, &*held.key, body));
        command.check()?;
        self.store.run(async move |store| store.apply(&command).await).await.map(drop)
    }

    /// Puts an ask in the row's mailbox, and returns a future of its reply. Await that after the
    /// next tick, or in the `stop` of [`tick_until`](Self::tick_until). It waits for 30 s at most.
    ///
    /// ```no_run
    /// # async fn test(mut instance: pgfleet::testing::TestInstance) -> Result<(), pgfleet::BoxError> {
    /// let reply = instance.ask::<f64>("read temperature").await?;
    /// instance.tick().await?;
    /// assert_eq!(reply.await?, 21.5);
    /// # Ok(()) }
    /// ```
    pub async fn ask<R: DeserializeOwned + 'static>(
        &self,
        body: impl Serialize,
    ) -> Result<BoxFuture<'static, Result<R, Error>>, Error> {
        let held = self.context.claim();
        let ask = Ask::new(&*held.kind, &*held.key, body);
        Ok(Box::pin(self.store.mail.ask(ask).await?))
    }

    /// The row's timers and other delayed mail, earliest first.
    ///
    /// ```no_run
    /// # async fn test(mut instance: pgfleet::testing::TestInstance) -> Result<(), pgfleet::BoxError> {
    /// instance.tick().await?;
    /// let timers = instance.timers::<String>().await?;
    /// assert_eq!((timers[0].after.as_secs(), &*timers[0].body), (3600, "remind"));
    ///
    /// instance.deliver_timer("reminder").await?;
    /// instance.tick().await?;
    /// # Ok(()) }
    /// ```
    pub async fn timers<T: DeserializeOwned>(&self) -> Result<Vec<Timer<T>>, BoxError> {
        timers::list(&self.connections, self.row).await
    }

    /// Puts the timer of this name in the mailbox now, for the next tick. It fails if there is none to wait for.
    pub async fn deliver_timer(&self, name: &str) -> Result<(), BoxError> {
        match self.deliver(Some(name)).await? {
            0 => Err(format!("the row has no delayed timer {name:?}").into()),
            _ => Ok(()),
        }
    }

    /// Puts all of the row's delayed mail in the mailbox now, earliest first. Returns how many.
    pub async fn deliver_timers(&self) -> Result<u64, BoxError> {
        self.deliver(None).await
    }

    async fn deliver(&self, name: Option<&str>) -> Result<u64, BoxError> {
        let count = timers::make_due(&self.connections, self.row, name).await?;
        while self.store.run(async |store| store.deliver_due(None).await).await? > 0 {}
        Ok(count)
    }

    /// Gives the passes every permit of this limit at once, for any key. The limit need not exist. Without
    /// this or [`refuse_permits`](Self::refuse_permits), they borrow from the real one.
    pub fn grant_permits(&self, limit: &str) {
        self.store.limits.script(limit, true);
    }

    /// Gives the passes no permit of this limit. `try_acquire` gives `None`, and `acquire` returns
    /// [`Error::Cancelled`], as when the replica shuts down during the wait.
    pub fn refuse_permits(&self, limit: &str) {
        self.store.limits.script(limit, false);
    }

    /// The pauses that the permits from [`grant_permits`](Self::grant_permits) have asked for, in order.
    /// They hold nothing up.
    pub fn pauses(&self, limit: &str) -> Vec<Duration> {
        self.store.limits.scripted_pauses(limit)
    }

    /// The checkpoint that this slot has now, whoever saved it.
    pub async fn checkpoint<T: DeserializeOwned>(&self) -> Result<Option<T>, BoxError> {
        let held = self.context.claim();
        let sql = format!(
            "SELECT value::text FROM {}.checkpoint WHERE kind = $1 AND key = $2 AND slot = $3",
            self.connections.schema
        );
        let (kind, key, slot) = (&*held.kind, &*held.key, held.slot.map(i64::from));
        let params = [(&kind as _, Type::TEXT), (&key as _, Type::TEXT), (&slot as _, Type::INT8)];
        match self.connections.get().await?.query_typed(&sql, &params).await?.first() {
            Some(row) => Ok(Some(pgfleet_actors::json::from_str(row.try_get(0)?)?)),
            None => Ok(None),
        }
    }

    /// Saves a checkpoint, as an earlier holder might have left it. A worker may keep what it
    /// has read, so one that is already built is stopped as for a move, and the next tick builds another.
    ///
    /// A schedule fires at its next tick if its checkpoint lies before a scheduled time:
    ///
    /// ```
    /// async fn fire(instance: &mut pgfleet::testing::TestInstance) -> Result<(), pgfleet::BoxError> {
    ///     instance.set_checkpoint(&serde_json::json!({"after": "2000-01-01T00:00:00Z"})).await?;
    ///     instance.tick().await
    /// }
    /// ```
    pub async fn set_checkpoint<T: Serialize + ?Sized>(&self, value: &T) -> Result<(), BoxError> {
        if let Some(mut worker) = self.worker.lock().await.take() {
            worker.stop(StopReason::Moved).await;
        }
        let tx =
            Tick::new(self.context.clone(), self.connections.clone(), true).transaction().await?;
        tx.save_checkpoint(value).await?;
        Ok(tx.commit().await?)
    }

    /// Takes the claim away without telling the worker, as after a long pause. Its next pass still
    /// runs, and meets the fence. Another `TestInstance` can now claim the row.
    pub async fn lose_claim(&self) -> Result<(), Error> {
        let claim = [(self.context.claim().token, StopReason::ClaimLost)];
        match self.store.run(async move |store| store.release(&claim).await).await?.len() {
            0 => Ok(()),
            locked => Err(Error::Unreleased(locked)),
        }
    }

    /// Runs the worker's stop hook, if a tick has built one, and gives the claim back.
    pub async fn stop(mut self, reason: StopReason) {
        self.context.cancel(reason);
        if let Some(worker) = self.worker.get_mut() {
            worker.stop(reason).await;
        }
    }

    /// The pool that the passes borrow from, for the test's own statements.
    pub fn pool(&self) -> &Pool {
        &self.connections.pool
    }
}

async fn run_pass(
    worker: &mut Option<Box<dyn Runner>>,
    factory: &dyn Factory,
    context: &WorkerContext,
) -> Result<(), BoxError> {
    let worker = match worker {
        Some(worker) => worker,
        none => none.insert(factory.build(context.clone()).await?),
    };
    worker.tick(context.clone()).await
}

/// Nothing reconciles, so this keeps delivering what is due, and telling a running pass that there may be mail.
async fn announce_mail(held: &HeldClaim, store: &StoreThread) -> Infallible {
    while held.slot == Some(0) {
        held.mailbox.announce(MailRange::ALL);
        sleep(MAIL_POLL).await;
        let _ = store.run(async |store| store.deliver_due(None).await).await;
    }
    std::future::pending().await
}

/// Every row of the kind that is in the builder's scope. Those that the lease holds have details.
async fn list_rows(store: &PgStore, lease: LeaseId) -> Result<Listing, Error> {
    let request = Request {
        lease,
        since: None,
        again: Vec::new(),
        count_freed: false,
        members: false,
        sessions: false,
        history_retention: TTL,
    };
    store.reconcile(&request).await
}

/// The row to claim, and the mark as of which it was read.
async fn find(store: &PgStore, lease: LeaseId, key: &str) -> Result<(Row, Mark), Error> {
    let listing = list_rows(store, lease).await?;
    match listing.rows.into_iter().find(|row| &*row.key == key) {
        None => Err(refusal(key, "it is outside the builder's scope")),
        Some(row) if row.suspended => Err(refusal(key, "it is suspended")),
        Some(row) => Ok((row, listing.mark)),
    }
}

fn refusal(key: &str, why: &str) -> Error {
    Error::Invalid(format!("cannot claim the row {key:?}: {why}"))
}

impl std::fmt::Debug for TestInstance {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let HeldClaim { kind, key, token, .. } = self.context.claim();
        let mut fields = f.debug_struct("TestInstance");
        fields.field("kind", kind).field("key", key).field("token", &token.0);
        fields.finish_non_exhaustive()
    }
}
