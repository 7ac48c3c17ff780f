//! A queue in which keys, such as kinds, take turns, so that one's backlog does not hold up another.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::batch::{BATCH, BATCH_BYTES};

/// Each key gets an equal share, by the sizes of its requests. A key's own requests keep their order.
pub(super) struct Turns<K, T> {
    /// By the share that each key will have had when the request is served. Each has the time at
    /// which it was queued.
    waiting: BTreeMap<(u64, K), (Instant, T)>,
    /// That share, for each key's last request.
    last_shares: BTreeMap<K, u64>,
    /// That share, for the request that was served last.
    served: u64,
}

impl<K: Ord + Clone, T> Turns<K, T> {
    pub(super) fn new() -> Self {
        Self { waiting: BTreeMap::new(), last_shares: BTreeMap::new(), served: 0 }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub(super) fn push(&mut self, key: K, size: usize, request: T) {
        let share = self.last_shares.entry(key.clone()).or_default();
        *share = self.served.max(*share) + size.max(1) as u64;
        self.waiting.insert((*share, key), (Instant::now(), request));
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
        let ((share, key), (_, request)) = self.waiting.pop_first()?;
        self.served = share;
        if self.last_shares.get(&key) == Some(&share) {
            self.last_shares.remove(&key);
        }
        Some(request)
    }

    /// Takes out the requests that have waited for this long.
    pub(super) fn take_older_than(&mut self, age: Duration) -> Vec<T> {
        let (older, newer): (BTreeMap<_, _>, _) = (std::mem::take(&mut self.waiting).into_iter())
            .partition(|(_, (queued_at, _))| queued_at.elapsed() >= age);
        self.waiting = newer;
        older.into_values().map(|(_, request)| request).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_request_passes_those_of_other_keys_but_none_of_its_own() {
        let mut turns = Turns::new();
        for (request, (key, size)) in (0..).zip([("a", 100), ("a", 1), ("b", 100), ("c", 1)]) {
            turns.push(key, size, request);
        }
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| turns.pop())), [3, 0, 2, 1]);
        assert!(turns.last_shares.is_empty());
    }
}
