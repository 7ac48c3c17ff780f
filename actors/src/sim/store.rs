//! The [`Store`] over the tables. Each use of them is one statement.

use std::rc::Rc;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::{self, LocalBoxStream, StreamExt};
use tokio::sync::mpsc;

use super::listing::Change;
use super::sessions::MemorySession;
use super::{Database, Step};
use crate::Error;
use crate::model::{LeaseId, RowId, StopReason, Token};
use crate::store::command::Command;
use crate::store::{
    Attempt, AuditPage, Candidate, Claim, ClaimStore, Grant, HealthNote, LeaseStore, Listing,
    ListingStore, Notification, ObserverConnection, Offered, Offers, Report, ReportStore, Request,
    Session, SessionStates, SessionStore, Slots, Standing, Store, Summary,
};

pub(super) struct MemoryStore {
    pub(super) db: Database,
    /// Names the connection that it looks at sessions from.
    pub(super) connection: u64,
    /// Awaited between the statements of a call.
    pub(super) between: Box<dyn Fn() -> LocalBoxFuture<'static, Result<(), Error>>>,
}

#[async_trait(?Send)]
impl LeaseStore for MemoryStore {
    async fn join(&self, candidate: &Candidate) -> Result<Grant, Error> {
        Ok(self.db.tables().join(candidate))
    }

    async fn renew(&self, lease: LeaseId) -> Result<bool, Error> {
        Ok(self.db.tables().renew(lease))
    }

    async fn claim_manager(&self, lease: LeaseId) -> Result<Standing, Error> {
        self.db.tables().sweep();
        (self.between)().await?;
        Ok(self.db.tables().claim_manager(lease))
    }

    async fn publish_health(&self, lease: LeaseId, note: &HealthNote) -> Result<(), Error> {
        let mut tables = self.db.tables();
        tables.leases.entry(lease).and_modify(|lease| lease.health = note.clone());
        tables.announce(Change::Members);
        Ok(())
    }

    async fn drain(&self, lease: LeaseId) -> Result<(), Error> {
        self.db.tables().drain(lease);
        Ok(())
    }

    async fn leave(&self, lease: LeaseId) -> Result<(), Error> {
        self.db.tables().end(lease, Step::Left, usize::MAX);
        Ok(())
    }
}

#[async_trait(?Send)]
impl SessionStore for MemoryStore {
    async fn open_session(&self) -> Result<Rc<dyn Session>, Error> {
        Ok(Rc::new(MemorySession::new(self.db.clone())))
    }

    async fn read_sessions(&self) -> Result<Option<SessionStates>, Error> {
        Ok(Some(self.db.tables().session_states(self.connection)))
    }

    async fn end_lease_if_session_closed(
        &self,
        observer: &ObserverConnection,
        lease: LeaseId,
        number: u64,
    ) -> Result<bool, Error> {
        Ok(self.db.tables().end_lease_if_session_closed(self.connection, observer, lease, number))
    }
}

#[async_trait(?Send)]
impl ListingStore for MemoryStore {
    async fn reconcile(&self, request: &Request) -> Result<Listing, Error> {
        if self.db.tables().sweep() {
            (self.between)().await?;
        }
        if self.db.tables().deliver_due(request.lease) {
            (self.between)().await?;
        }
        let mut listing = self.db.tables().look(request);
        listing.sessions =
            request.sessions.then(|| self.db.tables().session_states(self.connection));
        if listing.missed || !listing.changed.is_empty() {
            (self.between)().await?;
            listing.rows = self.db.tables().rows_for(request.lease, &listing);
        }
        Ok(listing)
    }

    async fn audit(&self, lease: LeaseId, after: RowId) -> Result<AuditPage, Error> {
        Ok(self.db.tables().audit(lease, after))
    }

    fn listen(&self) -> Option<LocalBoxStream<'static, Notification>> {
        let (listener, mut notifications) = mpsc::unbounded_channel();
        self.db.tables().listeners.push(listener);
        let later = stream::poll_fn(move |cx| notifications.poll_recv(cx));
        Some(stream::iter([Notification::Change]).chain(later).boxed_local())
    }
}

#[async_trait(?Send)]
impl ClaimStore for MemoryStore {
    async fn read_slots(&self, rows: &[RowId], kinds: &[Arc<str>]) -> Result<Slots, Error> {
        Ok(self.db.tables().read_slots(rows, kinds))
    }

    async fn claim(&self, attempt: &Attempt) -> Result<Vec<Claim>, Error> {
        let tokens = self.db.tables().claim(attempt);
        if !tokens.is_empty() {
            (self.between)().await?;
        }
        let tables = self.db.tables();
        Ok(tokens.into_iter().filter_map(|token| tables.read_claim(token, None)).collect())
    }

    async fn resync(
        &self,
        lease: LeaseId,
        epoch: u32,
        known: Option<Token>,
    ) -> Result<Vec<Claim>, Error> {
        self.db.tables().raise_epoch(lease, epoch);
        (self.between)().await?;
        Ok(self.db.tables().claims_of(lease, known))
    }

    async fn reweigh(&self, lease: LeaseId, rows: &[RowId]) -> Result<(), Error> {
        self.db.tables().reweigh(lease, rows);
        Ok(())
    }

    async fn offer(&self, offers: &Offers) -> Result<Offered, Error> {
        Ok(self.db.tables().offer(offers))
    }

    async fn retire_idle(&self, claims: &[Token]) -> Result<(), Error> {
        self.db.tables().retire_idle(claims);
        Ok(())
    }

    async fn release(&self, claims: &[(Token, StopReason)]) -> Result<Vec<Token>, Error> {
        Ok(self.db.tables().release(claims))
    }
}

#[async_trait(?Send)]
impl ReportStore for MemoryStore {
    async fn report(&self, reports: &[Report]) -> Result<(), Error> {
        let mut tables = self.db.tables();
        reports.iter().for_each(|report| tables.report(report));
        Ok(())
    }

    /// No actor reads a summary back, so only the SQL store keeps them.
    async fn store_summary(&self, _: &Summary) -> Result<(), Error> {
        Ok(())
    }
}

#[async_trait(?Send)]
impl Store for MemoryStore {
    async fn apply(&self, command: &Command) -> Result<u64, Error> {
        self.db.tables().apply(command)
    }
}
