//! What one built worker shares with its instance.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::waits::Waits;
use super::{CheckpointMemory, HeldClaim};
use crate::model::StopReason;
use crate::store::{Fired, KEPT_SUCCESSES};

/// A pass that finds no mail and ends within this time has done nothing else.
const IDLE_PASS: Duration = Duration::from_millis(1);

/// What a worker's constructor and all its passes are given: the claim, the config, and whether to
/// stop. A rebuilt worker gets a new one.
#[derive(Clone)]
pub struct WorkerContext(Arc<ContextState>);

struct ContextState {
    held: Arc<HeldClaim>,
    config: Arc<str>,
    reason: OnceLock<StopReason>,
    /// Whether the instance is waiting for the running pass to say that it is healthy.
    awaits_health: AtomicBool,
    aborted: AtomicBool,
    looks_for_mail: AtomicBool,
    times_only_items: AtomicBool,
    /// How many connections are on loan to the worker.
    loans: AtomicU32,
    /// It is made when it is first needed, as most workers run for long without it.
    rare: OnceLock<Box<Rare>>,
}

#[derive(Default)]
struct Rare {
    /// Notified when `reason` or `aborted` is set, or `awaits_health` is cleared.
    on_change: Notify,
    schedule: Mutex<ScheduleNotes>,
    checkpoint: Mutex<CheckpointMemory>,
    has_dropped_writes: AtomicBool,
    waits: Mutex<Waits>,
    /// The time of the running pass's items, if it has had any.
    item_time: Mutex<Option<Duration>>,
}

/// What a schedule's running pass has to tell its instance.
#[derive(Default)]
pub(crate) struct ScheduleNotes {
    /// When each firing began, and how long it took.
    pub(crate) firings: Vec<(Instant, Duration, Fired)>,
    pub(crate) due_at: Option<Instant>,
}

impl WorkerContext {
    /// Creates one for a worker that has not been told to stop.
    pub fn new(held: Arc<HeldClaim>, config: Arc<str>) -> Self {
        Self(Arc::new(ContextState {
            held,
            config,
            reason: OnceLock::new(),
            awaits_health: AtomicBool::new(false),
            aborted: AtomicBool::new(false),
            looks_for_mail: AtomicBool::new(false),
            times_only_items: AtomicBool::new(false),
            loans: AtomicU32::new(0),
            rare: OnceLock::new(),
        }))
    }

    /// Creates one under the same claim. It has the same config, unless a new one is given.
    pub(crate) fn for_next_worker(&self, new_config: Option<Arc<str>>) -> Self {
        Self::new(self.0.held.clone(), new_config.unwrap_or_else(|| self.0.config.clone()))
    }

    fn rare(&self) -> &Rare {
        self.0.rare.get_or_init(Box::default)
    }

    /// The claim.
    pub fn claim(&self) -> &HeldClaim {
        &self.0.held
    }

    /// The JSON text that the worker was built from.
    pub fn config(&self) -> &str {
        &self.0.config
    }

    /// What the worker knows of its checkpoint.
    pub fn checkpoint_memory(&self) -> MutexGuard<'_, CheckpointMemory> {
        self.rare().checkpoint.lock()
    }

    /// Notes whether the last transaction that had a checkpoint or answers was dropped, or committed.
    pub fn set_dropped_writes(&self, was_dropped: bool) {
        self.rare().has_dropped_writes.store(was_dropped, Ordering::Relaxed);
    }

    /// Whether it was dropped, since this was last called.
    pub(crate) fn take_dropped_writes(&self) -> bool {
        self.0.rare.get().is_some_and(|rare| rare.has_dropped_writes.swap(false, Ordering::Relaxed))
    }

    /// Why the pass should stop, if it should.
    pub fn stop_reason(&self) -> Option<StopReason> {
        self.0.reason.get().copied()
    }

    /// Waits until the pass should stop.
    pub async fn cancelled(&self) -> StopReason {
        self.wait_for(Self::stop_reason).await
    }

    async fn wait_for<T>(&self, look: impl Fn(&Self) -> Option<T>) -> T {
        loop {
            let notified = self.rare().on_change.notified();
            if let Some(found) = look(self) {
                return found;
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
            self.rare().on_change.notify_waiters();
        }
    }

    /// Says that the running pass works. Unless the instance is waiting for that, it only reads a flag.
    pub fn healthy(&self) {
        let awaited = &self.0.awaits_health;
        if awaited.load(Ordering::SeqCst) && awaited.swap(false, Ordering::SeqCst) {
            self.rare().on_change.notify_waiters();
        }
    }

    /// Forgets earlier calls of [`healthy`](Self::healthy), and gives a future that waits for the next.
    pub(crate) fn await_health(&self) -> impl Future<Output = ()> + use<> {
        self.0.awaits_health.store(true, Ordering::SeqCst);
        let context = self.clone();
        let has_said_it =
            |this: &Self| (!this.0.awaits_health.load(Ordering::SeqCst)).then_some(());
        async move { context.wait_for(has_said_it).await }
    }

    /// Asks for an extra tick after `wait`, if the running pass succeeds. The request holds until the
    /// next tick, and the regular ticks stay as they are.
    pub fn tick_within(&self, wait: Duration) {
        self.rare().schedule.lock().due_at = Instant::now().checked_add(wait);
    }

    /// Notes that a firing has just succeeded, and ends it as an item.
    pub fn note_firing(&self, item: Item, fired: Fired) {
        let took = self.end_item(item);
        let firings = &mut self.rare().schedule.lock().firings;
        if firings.len() == KEPT_SUCCESSES {
            firings.remove(0);
        }
        firings.push((item.began, took, fired));
    }

    /// Begins to time a mail, a firing or a batch.
    pub fn begin_item(&self) -> Item {
        Item { began: Instant::now(), waited_before: self.waited() }
    }

    /// Adds an item to the timings, and returns its time, less the pass's waits for permits.
    pub fn end_item(&self, item: Item) -> Duration {
        let took =
            item.began.elapsed().saturating_sub(self.waited().saturating_sub(item.waited_before));
        *self.rare().item_time.lock().get_or_insert_default() += took;
        self.claim().timings.add_timed(took);
        took
    }

    /// Says that the worker does all its work in items, so that a pass which succeeds is not timed.
    pub fn time_only_items(&self) {
        self.0.times_only_items.store(true, Ordering::Relaxed);
    }

    pub(crate) fn note_look_for_mail(&self) {
        self.0.looks_for_mail.store(true, Ordering::Relaxed);
    }

    /// Adds a pass that has ended to the timings. Idle ticks must not water the mean down, and a pass
    /// that is meant to go on for days is not a slow one.
    pub(crate) fn time_pass(&self, took: Duration, has_succeeded: bool, is_long_running: bool) {
        let in_items = self.0.rare.get().and_then(|rare| rare.item_time.lock().take());
        let rest = took.saturating_sub(in_items.unwrap_or_default());
        let did_other_work = match in_items {
            _ if is_long_running => false,
            _ if has_succeeded && self.0.times_only_items.load(Ordering::Relaxed) => false,
            Some(in_items) => rest >= in_items.max(IDLE_PASS),
            None => took >= IDLE_PASS || !self.0.looks_for_mail.load(Ordering::Relaxed),
        };
        if did_other_work {
            self.claim().timings.add_timed(rest);
        }
    }

    /// Notes that the job waits for a permit, until the [`Wait`] is dropped.
    pub(crate) fn begin_wait(&self) -> Wait<'_> {
        self.rare().waits.lock().begin();
        Wait(self)
    }

    /// How long the running or the last job has waited for permits.
    pub(crate) fn waited(&self) -> Duration {
        self.0.rare.get().map_or(Duration::ZERO, |rare| rare.waits.lock().total())
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.0.rare.get().is_some_and(|rare| rare.waits.lock().is_under_way())
    }

    pub(crate) fn reset_clocks(&self) {
        if let Some(rare) = self.0.rare.get() {
            rare.waits.lock().reset();
            *rare.item_time.lock() = None;
        }
    }

    /// What was noted since this was last called.
    pub(crate) fn take_schedule_notes(&self) -> ScheduleNotes {
        self.0.rare.get().map(|rare| std::mem::take(&mut *rare.schedule.lock())).unwrap_or_default()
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

    /// Makes the running job end without being polled again.
    pub(crate) fn abort(&self) {
        self.0.aborted.store(true, Ordering::SeqCst);
        self.rare().on_change.notify_waiters();
    }

    pub(crate) fn is_aborted(&self) -> bool {
        self.0.aborted.load(Ordering::SeqCst)
    }

    /// Waits for [`abort`](Self::abort).
    pub(crate) fn aborted(&self) -> impl Future<Output = ()> {
        self.wait_for(|this| this.is_aborted().then_some(()))
    }

    /// Lets the stop hook run after a job was aborted.
    pub(crate) fn clear_abort(&self) {
        self.0.aborted.store(false, Ordering::SeqCst);
    }
}

/// A mail, a firing or a batch that is being timed.
#[derive(Clone, Copy, Debug)]
pub struct Item {
    began: Instant,
    waited_before: Duration,
}

/// Stands for a connection that a worker has borrowed.
pub struct Loan(WorkerContext);

impl Drop for Loan {
    fn drop(&mut self) {
        self.0.0.loans.fetch_sub(1, Ordering::Relaxed);
    }
}

pub(crate) struct Wait<'a>(&'a WorkerContext);

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        self.0.rare().waits.lock().end();
    }
}
