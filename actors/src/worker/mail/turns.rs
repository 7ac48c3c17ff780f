//! A queue in which kinds take turns, so that one kind's backlog does not hold up another.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::batch::{BATCH, BATCH_BYTES};

/// Each round has one request of every kind that waits. A kind's own requests keep their order.
pub(super) struct Turns<T> {
    /// By round and kind, each with the time at which it was queued.
    waiting: BTreeMap<(u64, Arc<str>), (Instant, T)>,
    next_rounds: BTreeMap<Arc<str>, u64>,
}

impl<T> Turns<T> {
    pub(super) fn new() -> Self {
        Self { waiting: BTreeMap::new(), next_rounds: BTreeMap::new() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub(super) fn push(&mut self, kind: Arc<str>, request: T) {
        if self.is_empty() {
            self.next_rounds.clear();
        }
        let first_round = self.waiting.keys().next().map_or(0, |(round, _)| *round);
        let next_round = self.next_rounds.entry(kind.clone()).or_default();
        let round = first_round.max(*next_round);
        *next_round = round + 1;
        self.waiting.insert((round, kind), (Instant::now(), request));
    }

    /// The first requests, as many as fit in one call. They stay in the queue.
    pub(super) fn batch(&self, bytes_of: impl Fn(&T) -> usize) -> Vec<&T> {
        let mut bytes = 0;
        let fits = |request: &&T| {
            let is_first = bytes == 0;
            bytes += bytes_of(request);
            is_first || bytes <= BATCH_BYTES
        };
        self.waiting.values().map(|(_, request)| request).take(BATCH).take_while(fits).collect()
    }

    pub(super) fn pop(&mut self) -> Option<T> {
        self.waiting.pop_first().map(|(_, (_, request))| request)
    }

    /// Takes out the requests that have waited for this long.
    pub(super) fn take_older_than(&mut self, age: Duration) -> Vec<T> {
        let (older, newer): (BTreeMap<_, _>, _) = (std::mem::take(&mut self.waiting).into_iter())
            .partition(|(_, (queued_at, _))| queued_at.elapsed() >= age);
        self.waiting = newer;
        older.into_values().map(|(_, request)| request).collect()
    }
}
