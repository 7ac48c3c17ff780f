//! Limits that the whole fleet shares: how a replica borrows permits, and gives them to its callers.
//!
//! ```text
//! acquire ──▶ Budgets ──▶ Budget ◀──turns and places── store
//! ```
//!
//! A caller joins its budget's queue, and is served on its own thread if something is at hand. Two tasks on
//! the actors' thread do the rest: one keeps the time, and one makes a call for all the budgets that need one.
//!
//! A permit is given only on a fresh answer from the database. So a pause stops every replica even if its
//! notification is lost, and an outage does too.

mod budget;
mod budgets;
mod loan;
mod permit;
mod tasks;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::task::spawn_local;
use tokio::time::Instant;

use self::budgets::Budgets;
pub use self::permit::Permit;
use self::permit::Request;
use crate::model::{check_key, check_limit_name};
use crate::observe::metrics::LimitMetrics;
use crate::store::{BudgetName, LimitNews, LimitStore};
use crate::worker::WorkerContext;
use crate::{Error, Lease, RetryPolicy};

/// A longer pause is cut to this, so that one wrong header cannot stop a fleet for long.
pub const LONGEST_PAUSE: Duration = Duration::from_secs(3600);

/// The way to one replica's permits, from any thread.
#[derive(Clone)]
pub struct LimitClient(Arc<Mutex<Budgets>>);

/// What the tasks need of a replica's settings.
#[derive(Clone, Copy)]
pub struct LimitSetup {
    pub(crate) borrower: i64,
    pub(crate) takes_lease: bool,
    pub(crate) retry: RetryPolicy,
}

impl LimitSetup {
    /// Starts the tasks on the current `LocalSet`. They make no call until a permit is wanted.
    pub fn start(self, store: Rc<dyn LimitStore>) -> LimitClient {
        let client = LimitClient(Arc::new(Mutex::new(Budgets::new(self.takes_lease))));
        spawn_local(tasks::keep_time(client.clone()));
        spawn_local(tasks::borrow(tasks::CloseOnDrop(client.clone()), store, self));
        client
    }
}

impl LimitClient {
    /// Waits for a permit.
    pub async fn acquire(&self, limit: &str, key: &str) -> Result<Permit, Error> {
        self.acquire_for(None, limit, key).await
    }

    /// Gives a permit if one can be had now, which may take a call to find out.
    pub async fn try_acquire(&self, limit: &str, key: &str) -> Result<Option<Permit>, Error> {
        let name = budget_name(limit, key)?;
        let permit = loop {
            let mut request = Request::new(self, &name, false, None)?;
            match request.outcome().await? {
                Outcome::Permit(permit) => break Some(permit),
                Outcome::Refused => break None,
                Outcome::TooLate => {}
            }
        };
        LimitMetrics::count(limit, if permit.is_some() { "given" } else { "refused" });
        Ok(permit)
    }

    /// As [`acquire`](Self::acquire). A pass's wait ends when it is told to stop, and is not its time.
    pub async fn acquire_for(
        &self,
        pass: Option<&WorkerContext>,
        limit: &str,
        key: &str,
    ) -> Result<Permit, Error> {
        let (name, began, mut number) = (budget_name(limit, key)?, Instant::now(), None);
        let _wait = pass.map(WorkerContext::begin_wait);
        loop {
            if let Some(reason) = pass.and_then(WorkerContext::stop_reason) {
                return Err(Error::Cancelled(reason));
            }
            let mut request = Request::new(self, &name, true, number)?;
            number = Some(request.number);
            let outcome = match pass {
                None => request.outcome().await?,
                Some(pass) => tokio::select! {
                    biased;
                    outcome = request.outcome() => outcome?,
                    reason = pass.cancelled() => return Err(Error::Cancelled(reason)),
                },
            };
            match outcome {
                Outcome::Permit(permit) => {
                    LimitMetrics::count(limit, "given");
                    LimitMetrics::record_wait(limit, began.elapsed());
                    return Ok(permit);
                }
                // Only a test's script refuses one that would wait.
                Outcome::Refused => {
                    return Err(Error::Cancelled(crate::model::StopReason::Shutdown));
                }
                Outcome::TooLate => {}
            }
        }
    }

    /// Sets the lease that keeps this replica's places.
    pub fn set_lease(&self, lease: Arc<Lease>) {
        self.budgets().set_lease(lease);
    }

    /// For a test: gives or refuses every permit of this limit, and leaves the database alone.
    pub fn script(&self, limit: &str, gives: bool) {
        self.budgets().scripts.entry(limit.into()).or_default().gives = gives;
    }

    /// The pauses that such a limit's permits have asked for.
    pub fn scripted_pauses(&self, limit: &str) -> Vec<Duration> {
        self.budgets().scripts.get(limit).map(|script| script.pauses.clone()).unwrap_or_default()
    }

    pub(crate) fn notify(&self, news: LimitNews) {
        self.budgets().take_news(news);
    }

    fn budgets(&self) -> MutexGuard<'_, Budgets> {
        self.0.lock()
    }
}

/// How a request for a permit ended.
enum Outcome {
    Permit(Permit),
    Refused,
    /// Its turn was over before the caller ran.
    TooLate,
}

fn budget_name(limit: &str, key: &str) -> Result<BudgetName, Error> {
    check_limit_name(limit).and(check_key(key)).map_err(Error::Invalid)?;
    Ok(BudgetName { limit: limit.into(), key: key.into() })
}

impl std::fmt::Debug for LimitClient {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("LimitClient").finish_non_exhaustive()
    }
}
