//! The app's workers, and the adapters that let the actors run them.

mod connection;
mod mail;
#[cfg(feature = "opentelemetry")]
mod mail_span;
pub(crate) mod step;
mod tick;

use std::marker::PhantomData;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use pgfleet_actors::json;
use pgfleet_actors::worker::{Factory, Runner, WorkerContext};
use serde::de::DeserializeOwned;

pub use self::connection::Connection;
pub use self::mail::{FencedTransaction, Mail};
pub use self::tick::Tick;
use crate::fenced::{Connections, is_outage};
use crate::{BoxError, StopReason};

/// The code and state behind one claimed row. It is built when the row is claimed, and dropped
/// before the claim is released.
///
/// A changed config, a panic or a time-out replaces it with a new one under the same claim.
///
/// ```
/// use pgfleet::{BoxError, Tick, Worker};
///
/// struct Count(u64);
///
/// impl Worker for Count {
///     async fn tick(&mut self, tick: Tick) -> Result<(), BoxError> {
///         self.0 += 1;
///         println!("{} has ticked {} times here", tick.key(), self.0);
///         Ok(())
///     }
/// }
/// ```
pub trait Worker: Send + 'static {
    /// No app can name this type, so only pgfleet's own workers set it.
    #[doc(hidden)]
    const SORT: Sort = Sort::Constructed;

    /// Runs one pass. Passes of one instance never overlap.
    ///
    /// An error is stored with the row, and delays the next tick by the kind's `tick_retry`. An
    /// error after the pass was told to stop is no failure: it says that the pass gave up early,
    /// so the row's next holder ticks as if it had not run.
    fn tick(&mut self, tick: Tick) -> impl Future<Output = Result<(), BoxError>> + Send;

    /// Runs before the worker is dropped, unless it panicked.
    ///
    /// It has until the deadline of the stop, and at least a second. After
    /// [`StopReason::LeaseLost`] or [`StopReason::ClaimLost`] the row may already run elsewhere.
    fn stop(&mut self, reason: StopReason) -> impl Future<Output = ()> + Send {
        let _ = reason;
        async {}
    }
}

/// A row that was just claimed, with its config as a `C`.
#[non_exhaustive]
pub struct Claimed<C = serde_json::Value> {
    /// The row's kind.
    pub kind: String,
    /// The row's key.
    pub key: String,
    /// The row's config.
    pub config: C,
    /// Which of the row's `target` slots this is, from 0. A row with no limit has none.
    pub slot: Option<u32>,
    /// The claim's token, as [`Tick::token`] gives it.
    pub token: i64,
}

impl<C> Claimed<C> {
    /// Makes one for a unit test of a worker's constructor, on slot 0 with token 1. No row is
    /// claimed. Set the fields for another slot or token.
    ///
    /// ```
    /// let mut row = pgfleet::Claimed::new("sync", "acme", 50);
    /// assert_eq!((&*row.kind, &*row.key, row.config), ("sync", "acme", 50));
    /// assert_eq!((row.slot, row.token), (Some(0), 1));
    /// row.slot = None;
    /// ```
    pub fn new(kind: impl Into<String>, key: impl Into<String>, config: C) -> Self {
        Self { kind: kind.into(), key: key.into(), config, slot: Some(0), token: 1 }
    }
}

// A config may hold credentials.
impl<C> std::fmt::Debug for Claimed<C> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { kind, key, slot, token, .. } = self;
        let mut fields = f.debug_struct("Claimed");
        fields.field("kind", kind).field("key", key).field("slot", slot).field("token", token);
        fields.finish_non_exhaustive()
    }
}

/// Reads a row's config. The default, `{}`, also stands for `()` and `None`.
pub(crate) fn parse_config<C: DeserializeOwned>(json: &str) -> Result<C, BoxError> {
    if let Some(unreadable) = json.strip_prefix('!') {
        return Err(unreadable.into());
    }
    json::from_str(json).or_else(|error| {
        let nothing = (json == "{}").then(|| json::from_str("null").ok()).flatten();
        nothing.ok_or_else(|| InvalidConfig(error).into())
    })
}

#[derive(Debug, thiserror::Error)]
#[error("the row's config is not valid: {0}")]
struct InvalidConfig(#[source] serde_json::Error);

/// A kind's code, before there are connections to give it.
pub(crate) type Unbound = Box<dyn FnOnce(Arc<Connections>) -> Arc<dyn Factory> + Send + Sync>;

pub(crate) fn from_constructor<C, W, F, Fut>(build: F) -> Unbound
where
    C: DeserializeOwned + 'static,
    W: Worker,
    F: Fn(Claimed<C>) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<W, BoxError>> + Send + 'static,
{
    Box::new(|connections| Arc::new(Constructor { build, connections, config: PhantomData }))
}

struct Constructor<F, C> {
    build: F,
    connections: Arc<Connections>,
    config: PhantomData<fn(C)>,
}

impl<C, W, F, Fut> Factory for Constructor<F, C>
where
    C: DeserializeOwned,
    W: Worker,
    F: Fn(Claimed<C>) -> Fut + Send + Sync,
    Fut: Future<Output = Result<W, BoxError>> + Send,
{
    fn build(&self, context: WorkerContext) -> BoxFuture<'_, Result<Box<dyn Runner>, BoxError>> {
        Box::pin(async move {
            let held = context.claim();
            let building = (self.build)(Claimed {
                kind: held.kind.to_string(),
                key: held.key.to_string(),
                config: parse_config(context.config())?,
                slot: held.slot,
                token: held.token.0,
            });
            let built = Built { worker: building.await?, connections: self.connections.clone() };
            Ok(Box::new(built) as _)
        })
    }

    fn builds_schedules(&self) -> bool {
        W::SORT == Sort::Schedule
    }

    fn is_outage(&self, error: &(dyn std::error::Error + 'static)) -> bool {
        is_outage(error)
    }
}

struct Built<W> {
    worker: W,
    connections: Arc<Connections>,
}

impl<W: Worker> Runner for Built<W> {
    fn tick(&mut self, context: WorkerContext) -> BoxFuture<'_, Result<(), BoxError>> {
        let knows_token = W::SORT != Sort::Function;
        let pass = self.worker.tick(Tick::new(context, self.connections.clone(), knows_token));
        #[cfg(feature = "opentelemetry")]
        let pass = mail_span::follow_mail(Box::pin(pass));
        Box::pin(pass)
    }

    fn stop(&mut self, reason: StopReason) -> BoxFuture<'_, ()> {
        Box::pin(self.worker.stop(reason))
    }
}

/// A worker with no state of its own.
pub(crate) struct FnWorker<F>(pub(crate) Arc<F>);

impl<F, Fut> Worker for FnWorker<F>
where
    F: Fn(Tick) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<(), BoxError>> + Send,
{
    const SORT: Sort = Sort::Function;

    fn tick(&mut self, tick: Tick) -> impl Future<Output = Result<(), BoxError>> + Send {
        (self.0)(tick)
    }
}

/// Where a [`Worker`] comes from.
#[derive(PartialEq)]
pub enum Sort {
    /// A constructor, which is given the [`Claimed`] with its token.
    Constructed,
    /// `worker_fn`, whose function never sees the token.
    Function,
    /// `schedule::worker`.
    Schedule,
}
