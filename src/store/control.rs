//! Sends control messages so that one that waits for a locked row holds up none about other rows.
//!
//! A waiting message takes up a connection, and if it is about many rows, also the lock by which
//! such messages take turns. So not all of the connections may wait, and that lock is taken only by
//! a message that has met a locked row.

use std::rc::Rc;

use pgfleet_actors::store::command::Command;
use tokio::sync::Semaphore;
use tokio_postgres::Row;
use tokio_postgres::error::SqlState;

use super::{command, first};
use crate::Error;
use crate::pg::lane::{ConnectionSource, Lane};
use crate::schema::Schema;

const CONNECTIONS: usize = 4;

/// Ends a statement's text, and makes it fail rather than wait for a lock.
const WITHOUT_WAITING: &str = "FROM pg_catalog.set_config('lock_timeout', '10ms', true)";

pub(super) struct Controls {
    lane: Lane,
    /// A statement needs one of these to wait for locks. There is one fewer than connections.
    may_wait: Semaphore,
}

impl Controls {
    pub(super) fn new(source: &Rc<ConnectionSource>) -> Self {
        let lane = Lane::new(source, "pgfleet control", CONNECTIONS);
        Self { lane, may_wait: Semaphore::new(CONNECTIONS - 1) }
    }

    pub(super) async fn apply(&self, schema: &Schema, command: &Command) -> Result<u64, Error> {
        let query = |sql, params| async move {
            command::count(first(&self.send(schema, command, sql, params).await?)?)
        };
        command::apply(schema, command, query).await
    }

    async fn send(
        &self,
        schema: &Schema,
        command: &Command,
        mut sql: String,
        params: command::Values,
    ) -> Result<Vec<Row>, Error> {
        let (deadline, params) = (command::deadline(command), params.borrow());
        let is_for_many_rows = command::is_for_many_rows(command);
        if is_for_many_rows || self.may_wait.available_permits() == 0 {
            let sql = format!("{sql} {WITHOUT_WAITING}");
            let answer = self.lane.query_within(deadline, &sql, &params).await;
            if !failed_with(&answer, &SqlState::LOCK_NOT_AVAILABLE) && !is_deadlock(&answer) {
                return answer;
            }
        }
        let _may_wait = self.may_wait.acquire().await;
        if is_for_many_rows {
            sql += &format!(" FROM {schema}._take_turn()");
        }
        let mut tries = 1;
        loop {
            let answer = self.lane.query_within(deadline, &sql, &params).await;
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
