//! The [`Store`] over the tables. Each use of them is one statement.

use std::collections::BTreeSet;

use async_trait::async_trait;
use futures_util::future::LocalBoxFuture;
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

pub(super) struct MemoryStore {
    pub(super) db: Database,
    /// Awaited between the statements of a call.
    pub(super) between: Box<dyn Fn() -> LocalBoxFuture<'static, Result<(), Error>>>,
}

#[async_trait(?Send)]
impl Store for MemoryStore {
    async fn join(&self, candidate: &Candidate) -> Result<Grant, Error> {
        Ok(self.db.tables().join(candidate))
    }

    async fn renew(&self, lease: LeaseId) -> Result<bool, Error> {
        Ok(self.db.tables().renew(lease))
    }

    async fn drain(&self, lease: LeaseId) -> Result<(), Error> {
        self.db.tables().drain(lease);
        Ok(())
    }

    async fn leave(&self, lease: LeaseId) -> Result<(), Error> {
        self.db.tables().end(lease, Step::Left, usize::MAX);
        Ok(())
    }

    async fn claim_manager(&self, lease: LeaseId) -> Result<Standing, Error> {
        self.db.tables().sweep();
        (self.between)().await?;
        Ok(self.db.tables().claim_manager(lease))
    }

    async fn reconcile(&self, request: &Request) -> Result<Listing, Error> {
        if self.db.tables().sweep() {
            (self.between)().await?;
        }
        let mut listing = self.db.tables().look(request);
        if listing.complete || !listing.changed.is_empty() {
            (self.between)().await?;
            listing.rows = self.db.tables().rows_for(request.lease, &listing);
        }
        Ok(listing)
    }

    async fn claim(&self, attempt: &Attempt) -> Result<Granted, Error> {
        let (mut left, worth_claiming) = self.db.tables().find_free(attempt);
        let mut claims = Vec::new();
        if worth_claiming {
            (self.between)().await?;
            let Some(tokens) = self.db.tables().claim(attempt, &left) else {
                return Ok(Granted::default());
            };
            (self.between)().await?;
            let tables = self.db.tables();
            claims.extend(tokens.into_iter().filter_map(|token| tables.read_claim(token)));
        }
        let won: BTreeSet<_> = claims.iter().map(|claim| claim.row).collect();
        left.retain(|row| !won.contains(row));
        Ok(Granted { claims, left })
    }

    async fn resync(&self, lease: LeaseId, epoch: u32) -> Result<Vec<Claim>, Error> {
        self.db.tables().raise_epoch(lease, epoch);
        (self.between)().await?;
        Ok(self.db.tables().claims_of(lease))
    }

    async fn rows_held(&self, lease: LeaseId) -> Result<Vec<RowId>, Error> {
        Ok(self.db.tables().claims_of(lease).iter().map(|claim| claim.row).collect())
    }

    async fn report(&self, reports: &[Report]) -> Result<(), Error> {
        let mut tables = self.db.tables();
        reports.iter().for_each(|report| tables.report(report));
        Ok(())
    }

    async fn release(&self, claims: &[(Token, StopReason)]) -> Result<Vec<Token>, Error> {
        Ok(self.db.tables().release(claims))
    }

    async fn apply(&self, command: &Command) -> Result<u64, Error> {
        self.db.tables().apply(command)
    }

    fn listen(&self) -> Option<LocalBoxStream<'static, ()>> {
        // Notifications that nobody has read yet merge, as those of one transaction do.
        let (listener, mut notifications) = mpsc::channel(1);
        self.db.tables().listeners.push(listener);
        let later = stream::poll_fn(move |cx| notifications.poll_recv(cx));
        Some(stream::iter([()]).chain(later).boxed_local())
    }
}
