//! Makes the kinds take turns at a pool that passes borrow from.
//!
//! The pool serves its queue in order. Each kind may have as many borrowers in that queue as the
//! pool has connections, and the rest wait in a queue of the kind's own. So a kind alone can use the
//! whole pool, and yet its backlog costs another kind, or the app itself, one round of the pool.
//!
//! A borrower waits for as long as the queue moves, however long the backlog is.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use deadpool_postgres::{Object, Pool, PoolError, TimeoutType};
use futures_util::TryFutureExt;
use parking_lot::Mutex;
use pgfleet_actors::worker::WorkerContext;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout, timeout_at};

use crate::Cause;
use crate::pg::pool_cause;

/// A borrower gives up once the pool has given no pass a connection for this long.
const STALLED_AFTER: Duration = Duration::from_secs(30);

/// The queue of each pool.
#[derive(Default)]
pub(super) struct PoolQueues(Mutex<BTreeMap<PoolKey, Arc<PoolQueue>>>);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct PoolKey {
    /// That of something which all the pool's handles share.
    pub(super) address: usize,
    pub(super) size: usize,
}

impl PoolQueues {
    pub(super) fn queue(&self, pool: PoolKey) -> Arc<PoolQueue> {
        let mut queues = self.0.lock();
        if let Some(queue) = queues.get(&pool) {
            return queue.clone();
        }
        // An app may make pools for ever, and a queue that nobody is in holds nothing of worth.
        queues.retain(|_, queue| Arc::strong_count(queue) > 1);
        queues
            .entry(pool)
            .or_insert(Arc::new(PoolQueue { size: pool.size, ..PoolQueue::default() }))
            .clone()
    }

    /// Whether any pass is waiting for a connection.
    pub(super) fn has_waiting_passes(&self) -> bool {
        let is_waited_in = |queue: &Arc<PoolQueue>| {
            queue.places.lock().values().any(|places| places.available_permits() < queue.size)
        };
        self.0.lock().values().any(is_waited_in)
    }

    /// The time-out of an app's pool also holds for the wait for a turn.
    pub(super) async fn get(
        &self,
        pool: &Pool,
        context: Option<&WorkerContext>,
    ) -> Result<Object, Cause> {
        let queue = self.queue(PoolKey {
            address: std::ptr::from_ref(pool.manager()).addr(),
            size: pool.status().max_size,
        });
        let turn = timeout(pool.timeouts().wait.unwrap_or(Duration::MAX), queue.turn(context));
        let turn = turn.map_err(|_| pool_cause(PoolError::Timeout(TimeoutType::Wait)));
        queue.wait(turn, pool.get().map_err(pool_cause), Cause::to_string).await?
    }
}

#[derive(Default)]
pub(super) struct PoolQueue {
    size: usize,
    /// Each kind's places in the pool's own queue.
    places: Mutex<BTreeMap<Arc<str>, Arc<Semaphore>>>,
    last_served: Mutex<Option<Served>>,
    /// Why the pool failed a borrower, if it has served none since.
    last_failure: Mutex<Option<String>>,
}

#[derive(Clone, Copy)]
struct Served {
    /// When the borrower joined the pool's own queue.
    joined: Instant,
    at: Instant,
}

impl PoolQueue {
    /// Waits until the pass may join the pool's own queue. It keeps its place there until the result
    /// is dropped.
    pub(super) async fn turn(
        &self,
        context: Option<&WorkerContext>,
    ) -> Option<OwnedSemaphorePermit> {
        // Behind its kind's backlog, a pass would keep the connection that it has from them all.
        let kind = context.filter(|context| !context.has_connection())?.claim().kind.clone();
        let new = || Arc::new(Semaphore::new(self.size.max(1)));
        let places = self.places.lock().entry(kind).or_insert_with(new).clone();
        places.acquire_owned().await.ok()
    }

    /// Awaits `turn` and then `get`. The inner error is the pool's own.
    pub(super) async fn wait<Place, T, E>(
        &self,
        turn: impl Future<Output = Result<Place, Cause>>,
        get: impl Future<Output = Result<T, E>>,
        describe: fn(&E) -> String,
    ) -> Result<Result<T, E>, Cause> {
        let joined = OnceLock::new();
        let mut borrow = pin!(async {
            let _place = turn.await?;
            let joined = *joined.get_or_init(Instant::now);
            let outcome = get.await;
            *self.last_failure.lock() = outcome.as_ref().err().map(describe);
            if outcome.is_ok() {
                *self.last_served.lock() = Some(Served { joined, at: Instant::now() });
            }
            Ok(outcome)
        });
        let (mut since, mut is_overtaken) = (Instant::now(), false);
        loop {
            if let Ok(outcome) = timeout_at(since + STALLED_AFTER, &mut borrow).await {
                return outcome;
            }
            let served = self.last_served.lock().filter(|last| last.at > since && !is_overtaken);
            let Some(served) = served else { return Err(self.stalled()) };
            // The pool serves in order. So this borrower waits for a connection that hangs, and the
            // progress of the others is none of its own.
            is_overtaken = joined.get().is_some_and(|joined| served.joined > *joined);
            since = served.at;
        }
    }

    fn stalled(&self) -> Cause {
        let busy = || format!("all {} are in use, or the server does not answer", self.size);
        let why = self.last_failure.lock().clone().unwrap_or_else(busy);
        format!("the pool gave no connection in {STALLED_AFTER:?}: {why}").into()
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use futures_util::future::join_all;
    use tokio::time::sleep;

    use super::*;

    async fn borrow<T>(
        queue: &PoolQueue,
        get: impl Future<Output = Result<T, Cause>>,
    ) -> Result<T, String> {
        let outcome = queue.wait(ready(Ok(())), get, Cause::to_string).await;
        outcome.and_then(|outcome| outcome).map_err(|why| why.to_string())
    }

    #[tokio::test(start_paused = true)]
    async fn a_backlog_waits_for_as_long_as_the_pool_moves() {
        let (queue, pool) = (PoolQueue { size: 10, ..PoolQueue::default() }, Semaphore::new(10));
        let pass = async |_| {
            let _connection = borrow(&queue, pool.acquire().map_err(Cause::new)).await?;
            sleep(Duration::from_millis(1200)).await;
            Ok::<_, String>(())
        };
        assert_eq!(join_all((0..3000).map(pass)).await, vec![Ok(()); 3000]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_pool_that_stands_still_fails_its_borrowers_with_the_cause() {
        let (queue, began) = (PoolQueue { size: 10, ..PoolQueue::default() }, Instant::now());
        let why = borrow::<()>(&queue, pending()).await.unwrap_err();
        assert!(why.contains("all 10 are in use"), "{why}");
        assert_eq!(began.elapsed(), STALLED_AFTER);

        let refused = borrow::<()>(&queue, ready(Err("cannot connect".into())));
        let (waiting, _) = tokio::join!(borrow::<()>(&queue, pending()), refused);
        assert_eq!(waiting.unwrap_err(), "the pool gave no connection in 30s: cannot connect");
    }

    #[tokio::test(start_paused = true)]
    async fn a_borrower_whose_connection_hangs_gives_up_while_others_are_served() {
        let queue = PoolQueue { size: 10, ..PoolQueue::default() };
        let others = async {
            for _ in 0..61 {
                sleep(Duration::from_secs(1)).await;
                borrow(&queue, ready(Ok(()))).await.unwrap();
            }
        };
        tokio::select! {
            hung = borrow::<()>(&queue, pending()) => assert!(hung.is_err()),
            () = others => panic!("it still waits"),
        }
    }
}
