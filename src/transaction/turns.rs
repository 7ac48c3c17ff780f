//! Makes the kinds take turns at the pool that passes borrow from.
//!
//! The pool serves its queue in order. Each kind may have as many borrowers in that queue as the
//! pool has connections, and the rest wait in a queue of the kind's own. So a kind alone can use the
//! whole pool, and yet its backlog costs another kind, or the app itself, one round of the pool.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use deadpool_postgres::{Object, Pool, PoolError, TimeoutType};
use pgfleet_actors::pass::Pass;
use tokio::sync::Semaphore;
use tokio::time::timeout;

/// For each kind, its places in the pool's queue.
#[derive(Default)]
pub(super) struct Turns(Mutex<BTreeMap<Arc<str>, Arc<Semaphore>>>);

impl Turns {
    pub(super) async fn get(&self, pool: &Pool, pass: &Pass) -> Result<Object, PoolError> {
        // Behind its kind's backlog, this pass would keep the connection that it has from them all.
        if pass.has_connection() {
            return pool.get().await;
        }
        let places = self.places(pool, &pass.hold().kind);
        let _place = match pool.timeouts().wait {
            Some(limit) => timeout(limit, places.acquire())
                .await
                .map_err(|_| PoolError::Timeout(TimeoutType::Wait))?,
            None => places.acquire().await,
        };
        pool.get().await
    }

    fn places(&self, pool: &Pool, kind: &Arc<str>) -> Arc<Semaphore> {
        let mut kinds = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let places = || Arc::new(Semaphore::new(pool.status().max_size.max(1)));
        kinds.entry(kind.clone()).or_insert_with(places).clone()
    }
}
