//! The sessions that leases record, and the other replicas' looks at them.

use std::cell::Cell;
use std::time::Duration;

use async_trait::async_trait;

use super::tables::Tables;
use super::{Database, Step};
use crate::Error;
use crate::model::LeaseId;
use crate::store::{ObserverConnection, Session, SessionState, SessionStates};

/// It is direct, and open until it is dropped.
pub(super) struct MemorySession {
    db: Database,
    /// The lock that it holds.
    key: Cell<Option<(LeaseId, u64)>>,
}

impl MemorySession {
    pub(super) fn new(db: Database) -> Self {
        Self { db, key: Cell::new(None) }
    }
}

#[async_trait(?Send)]
impl Session for MemorySession {
    fn is_direct(&self) -> bool {
        true
    }

    fn is_retired(&self) -> bool {
        false
    }

    async fn renew(
        &self,
        lease: LeaseId,
        number: u64,
        grace: Option<Duration>,
    ) -> Result<bool, Error> {
        let mut tables = self.db.tables();
        if grace.is_some() {
            self.key.set(Some((lease, number)));
            tables.open_sessions.insert((lease, number));
        }
        let renewed = tables.renew(lease);
        if let Some(stored) = tables.leases.get_mut(&lease)
            && renewed
            && stored.session < number
        {
            (stored.session, stored.crash_grace) = (number, grace);
        }
        Ok(renewed)
    }

    async fn closed(&self) {
        std::future::pending().await
    }
}

impl Drop for MemorySession {
    fn drop(&mut self) {
        if let Some(key) = self.key.get() {
            self.db.tables().open_sessions.remove(&key);
        }
    }
}

impl Tables {
    pub(super) fn session_states(&self, connection: u64) -> SessionStates {
        let live = self.leases.iter().filter(|(_, stored)| stored.is_live());
        let sessions = live.filter_map(|(&lease, stored)| {
            let (number, grace) = (stored.session, stored.crash_grace?);
            let is_open = self.open_sessions.contains(&(lease, number));
            Some(SessionState { lease, number, grace, is_open })
        });
        let observer = ObserverConnection { connection, server_run: self.run.to_string().into() };
        SessionStates { observer, sessions: sessions.collect() }
    }

    pub(super) fn end_lease_if_session_closed(
        &mut self,
        connection: u64,
        observer: &ObserverConnection,
        lease: LeaseId,
        number: u64,
    ) -> bool {
        let now = self.session_states(connection);
        let is_gone =
            |seen: &SessionState| (seen.lease, seen.number) == (lease, number) && !seen.is_open;
        let ends = now.observer == *observer && now.sessions.iter().any(is_gone);
        if ends {
            self.leases.entry(lease).and_modify(|stored| stored.expiry_step = Step::SessionClosed);
            self.end(lease, Step::SessionClosed, self.sweep_limit.unwrap_or(usize::MAX));
        }
        ends
    }
}
