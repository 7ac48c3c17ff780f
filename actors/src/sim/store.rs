//! The [`Store`] over the tables.

use async_trait::async_trait;
use futures_util::stream::{self, LocalBoxStream, StreamExt};
use tokio::sync::mpsc;

use super::{Database, Step};
use crate::Error;
use crate::command::Command;
use crate::pass::StopReason;
use crate::row::{RowId, Token};
use crate::store::{
    Attempt, Candidate, Claim, Grant, Granted, LeaseId, Listing, Report, Request, Standing, Store,
};

pub(super) struct MemoryStore(pub(super) Database);

#[async_trait(?Send)]
impl Store for MemoryStore {
    async fn join(&self, candidate: &Candidate) -> Result<Grant, Error> {
        Ok(self.0.tables().join(candidate))
    }

    async fn renew(&self, lease: LeaseId) -> Result<bool, Error> {
        Ok(self.0.tables().renew(lease))
    }

    async fn drain(&self, lease: LeaseId) -> Result<(), Error> {
        self.0.tables().drain(lease);
        Ok(())
    }

    async fn leave(&self, lease: LeaseId) -> Result<(), Error> {
        self.0.tables().end(lease, Step::Left);
        Ok(())
    }

    async fn claim_manager(&self, lease: LeaseId) -> Result<Standing, Error> {
        Ok(self.0.tables().claim_manager(lease))
    }

    async fn reconcile(&self, request: &Request) -> Result<Listing, Error> {
        Ok(self.0.tables().reconcile(request))
    }

    async fn claim(&self, attempt: &Attempt) -> Result<Granted, Error> {
        Ok(self.0.tables().claim(attempt))
    }

    async fn resync(&self, lease: LeaseId, epoch: u32) -> Result<Vec<Claim>, Error> {
        Ok(self.0.tables().resync(lease, epoch))
    }

    async fn rows_held(&self, lease: LeaseId) -> Result<Vec<RowId>, Error> {
        Ok(self.0.tables().claims_of(lease).iter().map(|claim| claim.row).collect())
    }

    async fn report(&self, reports: &[Report]) -> Result<(), Error> {
        let mut tables = self.0.tables();
        reports.iter().for_each(|report| tables.report(report));
        Ok(())
    }

    async fn release(&self, claims: &[(Token, StopReason)]) -> Result<Vec<Token>, Error> {
        Ok(self.0.tables().release(claims))
    }

    async fn apply(&self, command: &Command) -> Result<u64, Error> {
        self.0.tables().apply(command)
    }

    fn listen(&self) -> Option<LocalBoxStream<'static, ()>> {
        // Notifications that nobody has read yet merge, as those of one transaction do.
        let (listener, mut notifications) = mpsc::channel(1);
        self.0.tables().listeners.push(listener);
        let later = stream::poll_fn(move |cx| notifications.poll_recv(cx));
        Some(stream::iter([()]).chain(later).boxed_local())
    }
}
