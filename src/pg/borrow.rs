//! Borrowing a connection that works. A pool hands out dead ones, so a broken one is not yet a failure.

use std::time::Duration;

use deadpool_postgres::Pool;
use tokio::time::timeout;

use super::{DriverError, Lent, pool_cause, silence};
use crate::{Cause, Error};

pub(crate) trait Lender: Sync {
    type Connection: Send;
    type Error;

    /// How many connections are tried.
    const TRIES: u32 = 3;

    fn lend(&self) -> impl Future<Output = Result<Self::Connection, Self::Error>> + Send;

    /// Hears that a connection was of no use, and returns the error to give if it was the last.
    fn discard(&self, why: Cause) -> Self::Error;
}

/// Borrows a connection and gives it to `first_use`, which must be safe to repeat. If that fails or
/// overruns `deadline`, the connection is closed and another is tried.
pub(crate) async fn borrow<L: Lender, T, F: Future<Output = Result<T, Cause>>>(
    lender: &L,
    deadline: Duration,
    first_use: impl Fn(L::Connection) -> F,
) -> Result<T, L::Error> {
    let mut tries = 1;
    loop {
        let connection = lender.lend().await?;
        let why = match timeout(deadline, first_use(connection)).await {
            Ok(Ok(outcome)) => return Ok(outcome),
            Ok(Err(why)) => why,
            Err(_) => silence(deadline),
        };
        let error = lender.discard(why);
        if tries == L::TRIES {
            return Err(error);
        }
        tries += 1;
    }
}

/// Fails if the connection broke. A statement that the server refused has been answered.
pub(crate) fn answered<T, E: DriverError>(outcome: Result<T, E>) -> Result<Result<T, E>, Cause> {
    match outcome {
        Err(error) if !error.is_refusal() => Err(error.into_cause()),
        answer => Ok(answer),
    }
}

/// What broke one connection has most likely broken the idle ones too.
pub(crate) fn close_idle(pool: &Pool) {
    pool.retain(|_, _| false);
}

/// A pool as it is used outside a pass, with a deadline for a connection and for each statement.
#[derive(Clone, Debug)]
pub(crate) struct TimedPool {
    pool: Pool,
    pub(crate) timeout: Duration,
}

impl TimedPool {
    pub(crate) fn new(pool: &Pool, timeout: Duration) -> Self {
        Self { pool: pool.clone(), timeout }
    }

    pub(crate) async fn get(&self) -> Result<Lent, Cause> {
        // Boxed, as making a connection has a large state, which every caller's future would carry.
        let client = timeout(self.timeout, Box::pin(self.pool.get())).await;
        let client =
            client.map_err(|_| format!("the pool gave no connection in {:?}", self.timeout))?;
        Ok(Lent::new(client.map_err(pool_cause)?, None))
    }
}

impl Lender for TimedPool {
    type Connection = Lent;
    type Error = Error;

    const TRIES: u32 = 2;

    async fn lend(&self) -> Result<Lent, Error> {
        let error =
            |why| if self.pool.is_closed() { Error::Stopped } else { Error::Unavailable(why) };
        self.get().await.map_err(error)
    }

    fn discard(&self, why: Cause) -> Error {
        close_idle(&self.pool);
        Error::Unavailable(why)
    }
}
