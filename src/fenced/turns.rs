//! Makes the kinds take turns at a pool that passes borrow from.
//!
//! The pool serves its queue in order. Each kind may have as many borrowers in that queue as the
//! pool has connections, and the rest wait in a queue of the kind's own. So a kind alone can use the
//! whole pool, and yet its backlog costs another kind, or the app itself, one round of the pool.

use std::collections::BTreeMap;
use std::sync::Arc;

use deadpool_postgres::{Object, Pool, PoolError, TimeoutType};
use parking_lot::Mutex;
use pgfleet_actors::worker::WorkerContext;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

/// For each kind and size of pool, the kind's places in the pool's queue.
#[derive(Default)]
pub(super) struct Turns(Mutex<BTreeMap<KindAndSize, Arc<Semaphore>>>);

type KindAndSize = (Arc<str>, usize);

impl Turns {
    pub(super) async fn get(
        &self,
        pool: &Pool,
        context: &WorkerContext,
    ) -> Result<Object, PoolError> {
        let turn = self.wait(context, pool.status().max_size);
        let _place = match pool.timeouts().wait {
            Some(limit) => {
                timeout(limit, turn).await.map_err(|_| PoolError::Timeout(TimeoutType::Wait))?
            }
            None => turn.await,
        };
        pool.get().await
    }

    /// Waits until the pass may join the queue of a pool of this size. It keeps its place there
    /// until the result is dropped.
    pub(super) async fn wait(
        &self,
        context: &WorkerContext,
        size: usize,
    ) -> Option<OwnedSemaphorePermit> {
        // Behind its kind's backlog, this pass would keep the connection that it has from them all.
        if context.has_connection() {
            return None;
        }
        self.places(&context.claim().kind, size).acquire_owned().await.ok()
    }

    fn places(&self, kind: &Arc<str>, size: usize) -> Arc<Semaphore> {
        let mut kinds = self.0.lock();
        let places = || Arc::new(Semaphore::new(size.max(1)));
        kinds.entry((kind.clone(), size)).or_insert_with(places).clone()
    }
}
