//! Which host, or which of a host's addresses, to try first.
//!
//! Whatever fails goes to the back, which leaves the one that last worked in front.

use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use rand::seq::SliceRandom;
use tokio::time::Instant;

/// With `load_balance_hosts=random`, how long a failed host stays out of the draw.
const SHUNNED_FOR: Duration = Duration::from_secs(60);

/// The candidates whose last try failed, oldest failure first.
pub(crate) struct Order<K>(Mutex<Vec<(K, Instant)>>);

impl<K: Copy + PartialEq> Order<K> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    pub fn arrange(&self, mut candidates: Vec<K>, shuffle: bool) -> Vec<K> {
        let mut failed = self.failed();
        failed.retain(|(key, at)| {
            candidates.contains(key) && (!shuffle || at.elapsed() < SHUNNED_FOR)
        });
        if shuffle {
            candidates.shuffle(&mut rand::rng());
        }
        candidates.sort_by_key(|key| failed.iter().position(|(failed, _)| failed == key));
        candidates
    }

    /// A try that is abandoned counts as failed: otherwise a caller with a shorter deadline than
    /// ours would never get past a silent host.
    pub fn begin(&self, key: K) -> Try<'_, K> {
        Try { order: self, key, worked: false }
    }

    fn failed(&self) -> MutexGuard<'_, Vec<(K, Instant)>> {
        self.0.lock()
    }
}

pub(crate) struct Try<'a, K: Copy + PartialEq> {
    order: &'a Order<K>,
    key: K,
    worked: bool,
}

impl<K: Copy + PartialEq> Try<'_, K> {
    pub fn worked(mut self) {
        self.worked = true;
    }
}

impl<K: Copy + PartialEq> Drop for Try<'_, K> {
    fn drop(&mut self) {
        let mut failed = self.order.failed();
        failed.retain(|(key, _)| *key != self.key);
        if !self.worked {
            failed.push((self.key, Instant::now()));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_host_that_last_worked_comes_first() {
        let order = Order::new();
        assert_eq!(order.arrange(vec![0, 1, 2], false), [0, 1, 2]);
        drop(order.begin(0));
        order.begin(1).worked();
        assert_eq!(order.arrange(vec![0, 1, 2], false), [1, 2, 0]);
        drop(order.begin(1));
        drop(order.begin(2));
        order.begin(0).worked();
        assert_eq!(order.arrange(vec![0, 1, 2], false), [0, 1, 2]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_failed_host_rejoins_the_draw_after_a_while() {
        let order = Order::new();
        let firsts =
            || -> BTreeSet<_> { (0..200).map(|_| order.arrange(vec![0, 1, 2], true)[0]).collect() };
        drop(order.begin(0));
        assert_eq!(firsts(), [1, 2].into());
        tokio::time::advance(SHUNNED_FOR).await;
        assert_eq!(firsts(), [0, 1, 2].into());
    }
}
