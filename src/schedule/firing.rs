//! What a schedule's handler is given.

use std::any::type_name;
use std::sync::Arc;
use std::time::SystemTime;

use jiff::ZonedDateTime;
use pgfleet_actors::json;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::Schedule;
use super::progress::Due;
use crate::worker::step::Step;
use crate::{BoxError, Tick, Transaction, TransactionError};

/// One firing of one row, as the handler gets it.
pub struct Firing {
    step: Arc<Step>,
    time: ZonedDateTime,
    system_time: SystemTime,
    missed: u32,
    is_requested: bool,
    data: Option<Arc<RawValue>>,
}

impl Firing {
    pub(super) fn new(
        step: Arc<Step>,
        schedule: &Schedule,
        Due { time, missed }: Due,
        is_requested: bool,
    ) -> Result<Self, BoxError> {
        Ok(Self {
            step,
            time: time.to_zoned_datetime(schedule.zone.clone()),
            system_time: time.try_into()?,
            missed,
            is_requested,
            data: schedule.data.clone(),
        })
    }

    /// The row's key.
    pub fn key(&self) -> &str {
        self.step.tick.key()
    }

    /// The scheduled time, in the schedule's zone, or for a requested firing, when it was asked
    /// for. It is the same at every retry.
    pub fn time(&self) -> &ZonedDateTime {
        &self.time
    }

    /// The same time, in the type that tokio-postgres takes for a `timestamptz`.
    pub fn system_time(&self) -> SystemTime {
        self.system_time
    }

    /// How many regular firings the [`Missed`](super::Missed) policy has passed over since the last
    /// one that ran. The count stops at 10,000, and is 0 for a requested firing.
    pub fn missed(&self) -> u32 {
        self.missed
    }

    /// Whether this is an extra firing that [`Fire`](crate::Fire) asked for.
    ///
    /// A requested firing is unlike a regular one in these ways:
    ///
    /// - It runs at once, whatever the `poll_rate` and the `spread`. It waits only for a firing that is running, and for
    ///   regular ones that are due or failing. If the config changed in the same transaction as the request, it never
    ///   sees the older config.
    /// - Its [`time`](Self::time) is when it was asked for, by the database's clock, to the microsecond. That is never a
    ///   whole second, so it cannot equal a regular firing's time, and still works in an idempotency key.
    /// - No `missed` policy drops it, and neither does setting the checkpoint. Its transaction deletes the request, so
    ///   the writes in that transaction happen exactly once.
    /// - A regular firing that falls due meanwhile runs after it. That wait does not count against `grace`, unless
    ///   the row changes holder. If several fall due, they follow the [`Missed`](super::Missed) policy.
    /// - If it fails, it is retried, and later requests wait. Each retry first runs the regular firings that are due, so
    ///   the backoff can delay them but not block them.
    /// - If it is withdrawn while it runs, it cannot commit, and counts as one failure. Removing the row withdraws its
    ///   requests too.
    ///
    /// Requests that are made at the same moment may pass the limit of 100 for each row a little.
    pub fn is_requested(&self) -> bool {
        self.is_requested
    }

    /// Parses the schedule's [`data`](Schedule::data). If it has none, that reads as `None`, or as a
    /// struct whose fields all have defaults.
    ///
    /// No number is rounded: one that a [`serde_json::Value`] cannot hold arrives as a string.
    pub fn data<T: DeserializeOwned>(&self) -> Result<T, BoxError> {
        match &self.data {
            Some(data) => json::from_str(data.get())
                .map_err(|error| format!("the schedule's data is not valid: {error}").into()),
            None => json::from_str("null").or_else(|_| json::from_str("{}")).map_err(|_| {
                format!("the schedule has no `data`, and the handler needs a {}", type_name::<T>())
                    .into()
            }),
        }
    }

    /// The tick that this firing runs in, for its token and its signal to stop. It gives no transaction
    /// and sends no message, as those would not record the firing.
    pub fn tick(&self) -> &Tick {
        &self.step.tick
    }

    /// The fenced transaction that records this firing. It opens at the first call, and commits
    /// when the handler returns `Ok`. The row's checkpoint is the schedule's own, so it saves no other.
    /// A statement that fails aborts it, so put one that may fail in a savepoint.
    ///
    /// Until the first call the handler holds no connection, and may take as long as it needs.
    pub async fn transaction(&self) -> Result<&Transaction, TransactionError> {
        self.step.transaction().await
    }

    /// As [`transaction`](Self::transaction), on a connection from the app's own sqlx pool. Needs the
    /// feature `sqlx-0_9` or `sqlx-0_8`.
    ///
    /// Dropping the result does not end the transaction. Once it is dropped, the next call gives the
    /// same transaction again, whichever pool it is given.
    #[cfg(any(feature = "sqlx-0_8", feature = "sqlx-0_9"))]
    pub async fn sqlx_transaction<P: crate::SqlxPool>(
        &self,
        pool: &P,
    ) -> Result<crate::SqlxTransactionRef<'_, P>, crate::SqlxTransactionError<P::Error>> {
        self.step.sqlx_transaction(pool).await
    }

    /// For any other driver: the text to pass to the SQL function `record_progress`, as the first
    /// statement of the handler's own transaction. What that writes then happens exactly once.
    ///
    /// A handler that takes the receipt must commit such a transaction before it returns `Ok`. So one with
    /// nothing to write should not take it. docs/drivers.md has an example, and what each outcome leads to.
    pub fn receipt(&self) -> Result<String, TransactionError> {
        self.step.receipt()
    }
}

impl std::fmt::Debug for Firing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("Firing");
        fields.field("tick", self.tick()).field("time", &self.time);
        fields.field("is_requested", &self.is_requested).finish_non_exhaustive()
    }
}
