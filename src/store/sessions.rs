//! The calls behind `crash_grace`: the holder's session, and the other replicas' looks at it.

use std::rc::Rc;
use std::time::Duration;

use async_trait::async_trait;
use pgfleet_actors::model::LeaseId;
use pgfleet_actors::store::{
    ObserverConnection, Session, SessionState, SessionStates, SessionStore,
};
use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::{PgStore, duration, micros};
use crate::Error;
use crate::pg::lane::{ConnectionSource, OwnConnection};
use crate::pg::{Fields, first, parse};

/// The lease's connection, taken out of its lane so that no failure closes it.
struct PgSession {
    connection: OwnConnection,
    source: Rc<ConnectionSource>,
    renewal: String,
}

#[async_trait(?Send)]
impl Session for PgSession {
    fn is_direct(&self) -> bool {
        self.connection.is_direct
    }

    fn is_retired(&self) -> bool {
        self.source.has_retired(&self.connection)
    }

    async fn renew(
        &self,
        lease: LeaseId,
        number: u64,
        grace: Option<Duration>,
    ) -> Result<bool, Error> {
        let params = [
            (&lease.0 as _, Type::INT8),
            (&number.cast_signed() as _, Type::INT8),
            (&grace.map(micros) as _, Type::INT8),
        ];
        let answer = self.source.send(&self.connection, &self.renewal, &params, None);
        first(&self.source.unless_replaced(answer).await?)?.field(0)
    }

    async fn closed(&self) {
        self.connection.closed().await;
    }
}

#[async_trait(?Send)]
impl SessionStore for PgStore {
    async fn open_session(&self) -> Result<Rc<dyn Session>, Error> {
        let connection = self.leases.take().await?;
        let renewal = self.call("_renew_on_session($1, $2, $3)");
        Ok(Rc::new(PgSession { connection, source: self.source.clone(), renewal }))
    }

    async fn read_sessions(&self) -> Result<Option<SessionStates>, Error> {
        let sql = self.call_with_sessions("_server_run() AS run", true);
        let rows = self.reconciles.query(&sql, &[]).await?;
        self.session_states(first(&rows)?, first(&rows)?.field("run")?)
    }

    async fn end_lease_if_session_closed(
        &self,
        observer: &ObserverConnection,
        lease: LeaseId,
        number: u64,
    ) -> Result<bool, Error> {
        let params = [
            (&lease.0 as _, Type::INT8),
            (&number.cast_signed() as _, Type::INT8),
            (&&*observer.server_run as _, Type::TEXT),
        ];
        let sql = self.call("_end_abandoned($1, $2, $3)");
        match self.reconciles.query_on(observer.connection, &sql, &params).await? {
            Some(rows) => first(&rows)?.field(0),
            None => Ok(false),
        }
    }
}

impl PgStore {
    /// A statement that calls `function`, and has the column `sessions` too if that is wanted.
    pub(super) fn call_with_sessions(&self, function: &str, wanted: bool) -> String {
        match wanted {
            true => {
                format!("SELECT *, {0}._sessions() AS sessions FROM {0}.{function}", self.schema)
            }
            false => self.call(function),
        }
    }

    /// Reads the column `sessions`. Nothing may be awaited between that statement and this call,
    /// or the lane may have another connection by then.
    pub(super) fn session_states(
        &self,
        row: &Row,
        run: &str,
    ) -> Result<Option<SessionStates>, Error> {
        let Some(connection) = self.reconciles.direct_connection() else { return Ok(None) };
        let found: Vec<(LeaseId, u64, i64, bool)> = parse(row.field("sessions")?)?;
        let state = |(lease, number, grace, is_open)| SessionState {
            lease,
            number,
            grace: duration(grace),
            is_open,
        };
        let observer = ObserverConnection { connection, server_run: run.into() };
        Ok(Some(SessionStates { observer, sessions: found.into_iter().map(state).collect() }))
    }
}
