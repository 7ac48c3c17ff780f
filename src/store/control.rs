//! Sends control messages so that one that waits for a locked row holds up none about other rows.
//!
//! A waiting message takes up a connection, and if it is about many rows, also the lock by which
//! such messages take turns. So not all of the connections may wait, and that lock is taken only by
//! a message that has met a locked row.

use std::cell::Cell;
use std::pin::pin;
use std::time::Duration;

use pgfleet_actors::store::command::Command;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout_at};
use tokio_postgres::Row;
use tokio_postgres::error::SqlState;

use super::{PgStore, command, first};
use crate::Error;
use crate::pg::Params;

/// How many messages may be under way. Their lane has one more place, so that mail goes on.
pub(super) const PLACES: usize = 3;

/// Ends a statement's text, and makes it fail rather than wait for a lock.
const WITHOUT_WAITING: &str = "FROM pg_catalog.set_config('lock_timeout', '10ms', true)";

/// A message gives up waiting for a connection once no other has gone through for this long.
const STALLED_AFTER: Duration = Duration::from_secs(10);

/// It gives up after this long in any case.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

pub(super) struct Controls {
    places: Semaphore,
    /// A statement needs one of these to wait for locks. There is one fewer than places.
    may_wait: Semaphore,
    last_success: Cell<Instant>,
}

impl Controls {
    pub(super) fn new() -> Self {
        Self {
            places: Semaphore::new(PLACES),
            may_wait: Semaphore::new(PLACES - 1),
            last_success: Cell::new(Instant::now()),
        }
    }

    /// Waits for a permit, for a message that has been waiting since `began`.
    async fn acquire<'a>(
        &self,
        permits: &'a Semaphore,
        began: Instant,
    ) -> Result<SemaphorePermit<'a>, Error> {
        let deadline =
            || (self.last_success.get().max(began) + STALLED_AFTER).min(began + LONGEST_WAIT);
        let mut permit = pin!(permits.acquire());
        loop {
            match timeout_at(deadline(), &mut permit).await {
                Ok(permit) => return permit.map_err(|_| Error::Stopped),
                Err(_) if Instant::now() < deadline() => {}
                Err(_) => {
                    let why = "the message had no effect, as the ones before it kept every connection busy";
                    return Err(Error::Unavailable(why.into()));
                }
            }
        }
    }
}

impl PgStore {
    pub(super) async fn apply_command(&self, command: &Command) -> Result<u64, Error> {
        let query = |sql, params| async move {
            command::count(first(&self.send_command(command, sql, params).await?)?)
        };
        command::apply(&self.schema, command, query).await
    }

    async fn send_command(
        &self,
        command: &Command,
        mut sql: String,
        params: Params,
    ) -> Result<Vec<Row>, Error> {
        let (deadline, params) = (command::deadline(command), params.typed());
        let (Controls { places, may_wait, last_success }, began) = (&self.controls, Instant::now());
        let send = async |sql: &str| {
            let _place = self.controls.acquire(places, began).await?;
            let answer = self.messages.query_within(deadline, sql, &params).await;
            answer.inspect(|_| last_success.set(Instant::now()))
        };
        let is_for_many_rows = command::is_for_many_rows(command);
        if is_for_many_rows || may_wait.available_permits() == 0 {
            let answer = send(&format!("{sql} {WITHOUT_WAITING}")).await;
            if !failed_with(&answer, &SqlState::LOCK_NOT_AVAILABLE) && !is_deadlock(&answer) {
                return answer;
            }
        }
        let _may_wait = self.controls.acquire(may_wait, began).await?;
        if is_for_many_rows {
            sql += &format!(" FROM {}._take_turn()", self.schema);
        }
        let mut tries = 1;
        loop {
            let answer = send(&sql).await;
            // The app's own statements may lock rows in any order.
            if !is_deadlock(&answer) || tries == 5 {
                return answer;
            }
            tries += 1;
        }
    }
}

fn is_deadlock<T>(answer: &Result<T, Error>) -> bool {
    failed_with(answer, &SqlState::T_R_DEADLOCK_DETECTED)
}

fn failed_with<T>(answer: &Result<T, Error>, state: &SqlState) -> bool {
    matches!(answer, Err(Error::Database { sqlstate, .. }) if sqlstate == state.code())
}
