//! Keeps what a page read for a few seconds, so that many browsers cost the database what one does.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{OnceCell, Semaphore};
use tokio::time::{Instant, timeout};

use super::pages::Read;
use super::place::Place;
use super::refusal::Refusal;
use crate::Error;

/// The least time for which a reading is kept.
const FRESH: Duration = Duration::from_secs(3);

/// A slow reading is kept for this many times what it took, so a page that stays open does not keep
/// a large or struggling database busy.
const REST: u32 = 5;

const LONGEST_REST: Duration = Duration::from_secs(30);
const MOST_ENTRIES: usize = 64;
const MOST_CONNECTIONS: usize = 2;

/// A page, and whether its secrets were read.
type Key = (Place, bool);

#[derive(Clone)]
pub(super) struct Reading {
    pub page: Result<Arc<Read>, Refusal>,
    /// Browsers are told to come back then.
    pub expires_at: Instant,
}

impl Reading {
    fn failed(refusal: Refusal) -> Self {
        Self { page: Err(refusal), expires_at: Instant::now() + FRESH }
    }
}

pub(super) struct Cache {
    entries: Mutex<HashMap<Key, Arc<OnceCell<Reading>>>>,
    turns: Semaphore,
}

impl Default for Cache {
    fn default() -> Self {
        Self { entries: Mutex::default(), turns: Semaphore::new(MOST_CONNECTIONS) }
    }
}

impl Cache {
    /// Awaits `read` only if no reading is fresh or under way. It waits for its turn for `patience`.
    pub async fn get(
        self: &Arc<Self>,
        key: Key,
        patience: Duration,
        read: impl Future<Output = Result<Arc<Read>, Refusal>> + Send + 'static,
    ) -> Reading {
        // The overview reads its two halves at once.
        let connections = if key.0 == Place::Overview { 2 } else { 1 };
        let (cache, entry) = (self.clone(), self.entry(key));
        // A task, so that it keeps its turn when the browser leaves: the statement would run on anyway.
        let task = tokio::spawn(async move {
            entry.get_or_init(|| cache.read_in_turn(connections, patience, read)).await.clone()
        });
        task.await.unwrap_or_else(|_| Reading::failed(Error::Stopped.into()))
    }

    async fn read_in_turn(
        &self,
        connections: u32,
        patience: Duration,
        read: impl Future<Output = Result<Arc<Read>, Refusal>>,
    ) -> Reading {
        let Ok(_turn) = timeout(patience, self.turns.acquire_many(connections)).await else {
            return Reading::failed(
                Error::Unavailable("it has not yet answered for other pages".into()).into(),
            );
        };
        let began = Instant::now();
        read.await.map_or_else(Reading::failed, |page| {
            let rest = (began.elapsed() * REST).clamp(FRESH, LONGEST_REST);
            Reading { page: Ok(page), expires_at: Instant::now() + rest }
        })
    }

    fn entry(&self, key: Key) -> Arc<OnceCell<Reading>> {
        let (mut entries, now) = (self.entries(), Instant::now());
        entries.retain(|_, entry| match entry.get() {
            Some(reading) => reading.expires_at > now,
            None => Arc::strong_count(entry) > 1,
        });
        if entries.len() >= MOST_ENTRIES {
            return entries.get(&key).cloned().unwrap_or_default();
        }
        entries.entry(key).or_default().clone()
    }

    /// Forgets readings under way too, as they may have begun before a change.
    pub fn clear(&self) {
        self.entries().clear();
    }

    fn entries(&self) -> MutexGuard<'_, HashMap<Key, Arc<OnceCell<Reading>>>> {
        self.entries.lock()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    use futures_util::future::join_all;
    use maud::Markup;
    use tokio::time::sleep;

    use super::*;
    use crate::ui::action::FormToken;
    use crate::ui::pages::Page;
    use crate::ui::place::RowName;

    struct Blank;

    impl Page for Blank {
        fn title(&self) -> String {
            String::new()
        }

        fn content(&self, _: Option<&FormToken>) -> Markup {
            Markup::default()
        }
    }

    async fn open(cache: &Arc<Cache>, key: usize, seconds: f64, reads: &Arc<AtomicU32>) -> Reading {
        let reads = reads.clone();
        let read = async move {
            reads.fetch_add(1, Relaxed);
            sleep(Duration::from_secs_f64(seconds)).await;
            Ok(Arc::new(Read { page: Box::new(Blank), token: None }))
        };
        let place = Place::Row(RowName::new("sync", &key.to_string()));
        cache.get((place, false), Duration::from_secs(30), read).await
    }

    #[tokio::test(start_paused = true)]
    async fn ten_browsers_share_a_reading_until_it_expires_and_a_slow_one_lasts_longer() {
        for (seconds, lasts) in [(0.1, 3), (2.0, 10), (20.0, 30)] {
            let (cache, reads) = (Arc::<Cache>::default(), Arc::default());
            join_all((0..10).map(|_| open(&cache, 0, seconds, &reads))).await;
            sleep(Duration::from_secs(lasts) - Duration::from_millis(5)).await;
            open(&cache, 0, seconds, &reads).await;
            assert_eq!(reads.load(Relaxed), 1);
            sleep(Duration::from_millis(10)).await;
            open(&cache, 0, seconds, &reads).await;
            assert_eq!(reads.load(Relaxed), 2);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn two_pages_are_read_at_a_time_and_the_others_do_not_wait_for_ever() {
        let (cache, reads) = (Arc::<Cache>::default(), Arc::default());
        let readings = join_all((0..200).map(|key| open(&cache, key, 20.0, &reads))).await;
        assert_eq!(readings.iter().filter(|reading| reading.page.is_ok()).count(), 4);
        assert_eq!((reads.load(Relaxed), cache.entries().len()), (4, MOST_ENTRIES));
    }

    #[tokio::test(start_paused = true)]
    async fn browsers_that_leave_start_no_more_readings() {
        let (cache, reads) = (Arc::<Cache>::default(), Arc::default());
        for key in 0..12 {
            assert!(
                timeout(Duration::from_secs(1), open(&cache, key % 3, 20.0, &reads)).await.is_err()
            );
        }
        assert_eq!(reads.load(Relaxed), 2);
    }
}
