//! The traits through which the actors call the app's code, and what that code is given.

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use compact_str::CompactString;
use futures_util::future::BoxFuture;
use futures_util::task::AtomicWaker;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::mail::{MailClient, Mailbox};
use crate::mutex::lock;
use crate::row::Token;
use crate::run::{Fired, KEPT_SUCCESSES};
use crate::store::Claim;
use crate::summary::Timings;
use crate::{BoxError, Lease};

/// Builds the workers of one kind. It is only called on the app's runtime.
pub trait Factory: Send + Sync {
    /// Builds the worker for the claim and config of `pass`.
    fn build(&self, pass: Pass) -> BoxFuture<'_, Result<Box<dyn Runner>, BoxError>>;

    /// Whether its workers are schedules. Only a pass of such a worker knows when it is due, so it
    /// gets a tick as soon as it is built, and after each backoff. Its runs are its firings.
    fn builds_schedules(&self) -> bool {
        false
    }
}

/// A built worker. It is only called, and dropped, on the app's runtime.
pub trait Runner: Send {
    /// Runs one pass.
    fn tick(&mut self, pass: Pass) -> BoxFuture<'_, Result<(), BoxError>>;

    /// Runs the stop hook.
    fn stop(&mut self, reason: StopReason) -> BoxFuture<'_, ()>;
}

/// Why a pass is told to stop, or a worker is about to be dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StopReason {
    /// The replica is shutting down.
    Shutdown,
    /// The replica was told to drain.
    Drain,
    /// The row moves to another replica to even the spread, or to its slot 0 because nobody else took that.
    Rebalance,
    /// The row was removed, or moved to a scope outside this replica's chain.
    Removed,
    /// The row was suspended.
    Suspended,
    /// The row's target no longer includes this instance.
    Surplus,
    /// The replica lost its claim on the manager row, and stands by.
    Standby,
    /// The row's config changed. A new worker follows, under the same claim.
    ConfigChanged,
    /// The pass ran past its kind's time-out. A new worker follows, under the same claim.
    TimedOut,
    /// The replica could not renew its lease. The row may soon run elsewhere, or already does.
    LeaseLost,
    /// The database no longer honours the claim. The row may already run elsewhere.
    ClaimLost,
    /// A part of the fleet ended unexpectedly.
    FleetDied,
    /// The row moves to another replica, because a `Move` asked for that.
    Moved,
    /// The row keeps failing here, and is tried on another replica.
    Failing,
    /// The row has come to require a label that this replica lacks.
    Ineligible,
}

/// The words that the history uses.
impl fmt::Display for StopReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Shutdown => "shutdown",
            Self::Drain => "drain",
            Self::Rebalance => "rebalance",
            Self::Moved => "moved",
            Self::Failing => "failing",
            Self::Ineligible => "ineligible",
            Self::Removed => "removed",
            Self::Suspended => "suspended",
            Self::Surplus => "surplus",
            Self::Standby => "standby",
            Self::ConfigChanged => "config changed",
            Self::TimedOut => "timed out",
            Self::LeaseLost => "lease lost",
            Self::ClaimLost => "claim lost",
            Self::FleetDied => "fleet died",
        })
    }
}

/// The same words as it displays, so that an event can be matched with the history.
impl serde::Serialize for StopReason {
    fn serialize<S: serde::Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(self)
    }
}

/// Lets a pass that gives up early return the reason with `?`.
impl std::error::Error for StopReason {}

/// A claim that this replica holds, shared by the pool, the instance and its passes.
#[derive(Debug)]
pub struct Hold {
    /// The row's kind.
    pub kind: Arc<str>,
    /// The row's key. One of up to 24 bytes needs no allocation.
    pub key: CompactString,
    /// The slot, unless the row has no limit.
    pub slot: Option<u32>,
    /// The claim's token.
    pub token: Token,
    /// The lease that keeps the claim.
    pub lease: Arc<Lease>,
    /// What is known of the row's mail. It stays empty on any slot but 0.
    pub mailbox: Mailbox,
    // The instance writes the next three and the pool reads them, which saves a message per tick.
    pub(crate) ticks: AtomicU64,
    pub(crate) failures: AtomicU32,
    /// Whether a pass is running, or a worker is being built for a tick that is due.
    pub(crate) busy: AtomicBool,
    /// The instance sets this as each tick begins.
    pub(crate) is_regular_tick: AtomicBool,
    /// The pool sets this when the instance has stopped.
    pub(crate) given_up: AtomicBool,
    pub(crate) timings: Timings,
}

impl Hold {
    /// Creates one for `claim`, which is on the row of this kind and key.
    pub fn new(
        kind: Arc<str>,
        key: &str,
        claim: &Claim,
        lease: Arc<Lease>,
        mail: MailClient,
    ) -> Self {
        Self {
            kind,
            key: key.into(),
            slot: claim.slot,
            token: claim.token,
            lease,
            mailbox: Mailbox::new(mail),
            ticks: AtomicU64::new(0),
            failures: AtomicU32::new(claim.past.failures),
            busy: AtomicBool::new(false),
            is_regular_tick: AtomicBool::new(false),
            given_up: AtomicBool::new(false),
            timings: Timings::default(),
        }
    }

    /// Whether the running tick came from the `poll_rate` or a schedule's due time, and so answers no
    /// wake or mail. A tick that a test runs by hand is never such a one.
    pub fn is_regular_tick(&self) -> bool {
        self.is_regular_tick.load(Ordering::Relaxed)
    }

    /// Whether its instance has stopped, so that the claim is released or about to be.
    pub fn is_given_up(&self) -> bool {
        self.given_up.load(Ordering::Relaxed)
    }
}

/// What a worker's constructor and all its passes are given: the claim, the config, and whether to
/// stop. A rebuilt worker gets a new one.
#[derive(Clone)]
pub struct Pass(Arc<PassState>);

struct PassState {
    hold: Arc<Hold>,
    config: Arc<str>,
    reason: OnceLock<StopReason>,
    /// Whether the instance is waiting for the running pass to say that it is healthy.
    awaits_health: AtomicBool,
    /// Notified when `reason` is set, or `awaits_health` is cleared.
    on_change: Notify,
    aborted: AtomicBool,
    /// How many connections are on loan to the worker.
    loans: AtomicU32,
    /// Wakes the running job when `aborted` is set.
    job_waker: AtomicWaker,
    /// Present if the worker is a schedule. It is boxed, as most are not.
    schedule: OnceLock<Box<Mutex<ScheduleNotes>>>,
}

/// What a schedule's running pass has to tell its instance.
#[derive(Default)]
pub(crate) struct ScheduleNotes {
    /// When each firing began, and how long it took.
    pub(crate) firings: Vec<(Instant, Duration, Fired)>,
    pub(crate) due_at: Option<Instant>,
}

impl Pass {
    /// Creates one for a worker that has not been told to stop.
    pub fn new(hold: Arc<Hold>, config: Arc<str>) -> Self {
        Self(Arc::new(PassState {
            hold,
            config,
            reason: OnceLock::new(),
            awaits_health: AtomicBool::new(false),
            on_change: Notify::new(),
            aborted: AtomicBool::new(false),
            loans: AtomicU32::new(0),
            job_waker: AtomicWaker::new(),
            schedule: OnceLock::new(),
        }))
    }

    /// Creates one under the same claim. It has the same config, unless a new one is given.
    pub(crate) fn for_next_worker(&self, new_config: Option<Arc<str>>) -> Self {
        Self::new(self.0.hold.clone(), new_config.unwrap_or_else(|| self.0.config.clone()))
    }

    /// The claim.
    pub fn hold(&self) -> &Hold {
        &self.0.hold
    }

    /// The JSON text that the worker was built from.
    pub fn config(&self) -> &str {
        &self.0.config
    }

    /// Why the pass should stop, if it should.
    pub fn stop_reason(&self) -> Option<StopReason> {
        self.0.reason.get().copied()
    }

    /// Waits until the pass should stop.
    pub async fn cancelled(&self) -> StopReason {
        loop {
            let notified = self.0.on_change.notified();
            if let Some(reason) = self.stop_reason() {
                return reason;
            }
            notified.await;
        }
    }

    /// Tells the pass to stop. Only the first reason is kept.
    ///
    /// A pass may find out before the actors do that its claim is lost or its row is suspended. It
    /// then calls this itself, and the instance stops when the pass ends.
    pub fn cancel(&self, reason: StopReason) {
        if self.0.reason.set(reason).is_ok() {
            self.0.on_change.notify_waiters();
        }
    }

    /// Says that the running pass works. Unless the instance is waiting for that, it only reads a flag.
    pub fn healthy(&self) {
        let awaited = &self.0.awaits_health;
        if awaited.load(Ordering::SeqCst) && awaited.swap(false, Ordering::SeqCst) {
            self.0.on_change.notify_waiters();
        }
    }

    /// Forgets earlier calls of [`healthy`](Self::healthy), and gives a future that waits for the next.
    pub(crate) fn await_health(&self) -> impl Future<Output = ()> + use<> {
        self.0.awaits_health.store(true, Ordering::SeqCst);
        let pass = self.clone();
        async move {
            loop {
                let notified = pass.0.on_change.notified();
                if pass.has_said_healthy() {
                    return;
                }
                notified.await;
            }
        }
    }

    /// Whether `healthy` was called since [`await_health`](Self::await_health).
    pub(crate) fn has_said_healthy(&self) -> bool {
        !self.0.awaits_health.load(Ordering::SeqCst)
    }

    /// Asks for an extra tick after `wait`, if the running pass succeeds. The request holds until the
    /// next tick, and the regular ticks stay as they are.
    pub fn tick_within(&self, wait: Duration) {
        lock(self.0.schedule.get_or_init(Box::default)).due_at = Instant::now().checked_add(wait);
    }

    /// Notes that a firing which began at this time has just succeeded.
    pub fn note_firing(&self, began: Instant, fired: Fired) {
        let firings = &mut lock(self.0.schedule.get_or_init(Box::default)).firings;
        if firings.len() == KEPT_SUCCESSES {
            firings.remove(0);
        }
        firings.push((began, began.elapsed(), fired));
    }

    /// What was noted since this was last called.
    pub(crate) fn take_schedule_notes(&self) -> ScheduleNotes {
        self.0.schedule.get().map(|notes| std::mem::take(&mut *lock(notes))).unwrap_or_default()
    }

    /// Notes that the worker has borrowed a connection, until the [`Loan`] is dropped.
    pub fn note_loan(&self) -> Loan {
        self.0.loans.fetch_add(1, Ordering::Relaxed);
        Loan(self.clone())
    }

    /// Whether the worker has borrowed a connection and not yet given it back.
    pub fn has_connection(&self) -> bool {
        self.0.loans.load(Ordering::Relaxed) > 0
    }

    /// Makes the running build or pass end without being polled again.
    pub(crate) fn abort(&self) {
        self.0.aborted.store(true, Ordering::SeqCst);
        self.0.job_waker.wake();
    }

    pub(crate) fn is_aborted(&self) -> bool {
        self.0.aborted.load(Ordering::SeqCst)
    }

    pub(crate) fn wake_on_abort(&self, waker: &std::task::Waker) {
        self.0.job_waker.register(waker);
    }
}

/// Stands for a connection that a worker has borrowed.
pub struct Loan(Pass);

impl Drop for Loan {
    fn drop(&mut self) {
        self.0.0.loans.fetch_sub(1, Ordering::Relaxed);
    }
}
