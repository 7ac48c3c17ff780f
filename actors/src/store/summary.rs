//! The timings of passes: as each claim collects them, and as a replica stores them.

use std::ops::AddAssign;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use crate::model::{LeaseId, RowId};

/// What a replica's passes did since its last summary.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Summary {
    /// The replica's lease.
    pub lease: LeaseId,
    /// How long a time it covers, up to now.
    pub span: Duration,
    /// Each kind of which it held a row in that time.
    pub kinds: Vec<KindSummary>,
}

/// One kind's part of a [`Summary`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KindSummary {
    /// The kind.
    pub kind: Arc<str>,
    /// How many rows the replica holds now.
    pub instances: u64,
    /// How many rows it claimed.
    pub claims: u64,
    /// The sums over its rows.
    pub totals: Totals,
    /// The slowest rows and the costliest, each once.
    pub rows: Vec<(RowId, Totals)>,
}

/// Sums over some passes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// How many ended.
    pub passes: u64,
    /// How many passes and constructors failed.
    pub failures: u64,
    /// How many things were timed: mails, firings, batches, and passes that did other work.
    pub timed: u64,
    /// How long those took in all.
    pub duration: Duration,
    /// The most that one took.
    pub max_duration: Duration,
    /// The time that passes and constructors spent on a thread, as opposed to awaiting something.
    pub polling: Duration,
    /// The time from when they were due to their starts.
    pub lateness: Duration,
    /// The most that one was late.
    pub max_lateness: Duration,
}

impl AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.passes += other.passes;
        self.failures += other.failures;
        self.timed += other.timed;
        self.duration += other.duration;
        self.max_duration = self.max_duration.max(other.max_duration);
        self.polling += other.polling;
        self.lateness += other.lateness;
        self.max_lateness = self.max_lateness.max(other.max_lateness);
    }
}

/// One claim's [`Totals`] so far, with times in nanoseconds. Its jobs add to them on the app's
/// threads, and the pool takes them. No two rows share a counter, so passes never contend.
#[derive(Debug, Default)]
pub(crate) struct Timings {
    passes: AtomicU32,
    failures: AtomicU32,
    timed: AtomicU32,
    duration: AtomicU64,
    max_duration: AtomicU64,
    polling: AtomicU64,
    lateness: AtomicU64,
    max_lateness: AtomicU64,
}

fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

impl Timings {
    pub(crate) fn add_timed(&self, took: Duration) {
        self.timed.fetch_add(1, Relaxed);
        self.duration.fetch_add(nanos(took), Relaxed);
        self.max_duration.fetch_max(nanos(took), Relaxed);
    }

    pub(crate) fn add_pass(&self, lateness: Duration) {
        self.lateness.fetch_add(nanos(lateness), Relaxed);
        self.max_lateness.fetch_max(nanos(lateness), Relaxed);
        self.passes.fetch_add(1, Relaxed);
    }

    pub(crate) fn add_poll(&self, duration: Duration) {
        self.polling.fetch_add(nanos(duration), Relaxed);
    }

    pub(crate) fn add_failure(&self) {
        self.failures.fetch_add(1, Relaxed);
    }

    /// Starts them again from zero. Returns `None`, and writes nothing, if nothing has happened.
    pub(crate) fn take(&self) -> Option<Totals> {
        let counts =
            self.passes.load(Relaxed) | self.failures.load(Relaxed) | self.timed.load(Relaxed);
        let take = |nanos: &AtomicU64| Duration::from_nanos(nanos.swap(0, Relaxed));
        (counts > 0 || self.polling.load(Relaxed) > 0).then(|| Totals {
            passes: self.passes.swap(0, Relaxed).into(),
            failures: self.failures.swap(0, Relaxed).into(),
            timed: self.timed.swap(0, Relaxed).into(),
            duration: take(&self.duration),
            max_duration: take(&self.max_duration),
            polling: take(&self.polling),
            lateness: take(&self.lateness),
            max_lateness: take(&self.max_lateness),
        })
    }
}
