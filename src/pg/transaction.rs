//! A transaction that carries its deadline, so that a pooler in transaction mode changes nothing.

use std::time::Duration;

use tokio::time::timeout;
use tokio_postgres::Client;

use super::lane::NO_TRANSACTION_TIMEOUT;
use super::{Lent, TimedPool, borrow, cause, silence, translate};
use crate::Error;

/// An open transaction. If it is dropped before it has committed, its connection is closed.
pub(crate) struct TimedTransaction(Lent);

impl TimedTransaction {
    pub(crate) fn client(&self) -> &Client {
        self.0.client()
    }

    pub(crate) async fn commit(self) -> Result<(), Error> {
        self.client().batch_execute("COMMIT").await.map_err(translate)?;
        self.0.give_back();
        Ok(())
    }
}

impl TimedPool {
    /// Opens a transaction whose statements the server ends at the deadline.
    pub(crate) async fn begin(&self) -> Result<TimedTransaction, Error> {
        let millis = self.timeout.as_millis().min(i32::MAX as u128);
        // Compiling the views' plans takes longer than running them.
        let begin = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = {millis};
             SET LOCAL idle_in_transaction_session_timeout = '10s'; SET LOCAL jit = off;
             SET LOCAL timezone = 'UTC'; SET LOCAL datestyle = 'ISO'; SET LOCAL extra_float_digits = 1;
             {NO_TRANSACTION_TIMEOUT}"
        );
        let begun = borrow(self, self.timeout, |lent| async {
            lent.client().batch_execute(&begin).await.map_err(cause)?;
            Ok(TimedTransaction(lent))
        });
        let begun = timeout(self.timeout, begun).await;
        begun.unwrap_or_else(|_| Err(Error::Unavailable(silence(self.timeout))))
    }

    /// Awaits a transaction's work. The server gives up first if it can, as then nothing is in doubt.
    pub(crate) async fn in_time<T, E: From<Error>>(
        &self,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        let outcome = timeout(self.timeout + Duration::from_secs(1), work).await;
        outcome.unwrap_or_else(|_| Err(Error::Unavailable(silence(self.timeout)).into()))
    }
}
