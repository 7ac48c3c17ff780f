//! The [`Store`] that a replica sees: each call goes over its link.

use std::future::ready;
use std::rc::Rc;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::stream::{LocalBoxStream, StreamExt};
use pgfleet_actors::Error;
use pgfleet_actors::model::{LeaseId, RowId, StopReason, Token};
use pgfleet_actors::store::command::Command;
use pgfleet_actors::store::{
    Attempt, AuditPage, Borrowing, Candidate, Claim, ClaimStore, Grant, HealthNote, LeaseStore,
    Lent, LimitStore, Listing, ListingStore, Notification, ObserverConnection, Offered, Offers,
    Report, ReportStore, Request, Run, Session, SessionStates, SessionStore, Slots, Standing,
    Store, Summary,
};
use tokio::time::Instant;

use super::{Call, Fate, Link, Resynced};

#[async_trait(?Send)]
impl LeaseStore for Link {
    async fn join(&self, candidate: &Candidate) -> Result<Grant, Error> {
        let (candidate, sent) = (candidate.clone(), Instant::now());
        let grant = self.send(Call::Join, async move |store| store.join(&candidate).await).await;
        grant.inspect(|grant| self.lease.set(Some((grant.id, sent))))
    }

    async fn renew(&self, lease: LeaseId) -> Result<bool, Error> {
        let sent = Instant::now();
        let renewed = self.send(Call::Renew, async move |store| store.renew(lease).await).await?;
        self.note_renewal(renewed.then_some((lease, sent)));
        Ok(renewed)
    }

    async fn claim_manager(&self, lease: LeaseId) -> Result<Standing, Error> {
        self.send(Call::ClaimManager, async move |store| store.claim_manager(lease).await).await
    }

    async fn publish_health(&self, lease: LeaseId, note: &HealthNote) -> Result<(), Error> {
        let note = note.clone();
        self.send(Call::PublishHealth, async move |store| store.publish_health(lease, &note).await)
            .await
    }

    async fn drain(&self, lease: LeaseId) -> Result<(), Error> {
        self.send(Call::Drain, async move |store| store.drain(lease).await).await
    }

    async fn leave(&self, lease: LeaseId) -> Result<(), Error> {
        self.send(Call::Leave, async move |store| store.leave(lease).await).await
    }
}

#[async_trait(?Send)]
impl SessionStore for Link {
    async fn open_session(&self) -> Result<Rc<dyn Session>, Error> {
        self.this.upgrade().unwrap().connect().await
    }

    async fn read_sessions(&self) -> Result<Option<SessionStates>, Error> {
        let connection = self.connections.reconcile.get();
        let look = self.send(Call::Look, async |store| store.read_sessions().await).await?;
        Ok(self.seen_from(connection, look))
    }

    async fn end_lease_if_session_closed(
        &self,
        observer: &ObserverConnection,
        lease: LeaseId,
        number: u64,
    ) -> Result<bool, Error> {
        self.this.upgrade().unwrap().look_a_last_time(observer.clone(), lease, number).await
    }
}

#[async_trait(?Send)]
impl ListingStore for Link {
    async fn reconcile(&self, request: &Request) -> Result<Listing, Error> {
        let (lease, request) = (request.lease, request.clone());
        let connection = self.connections.reconcile.get();
        let answer =
            self.send(Call::Reconcile, async move |store| store.reconcile(&request).await).await;
        if matches!(answer, Err(Error::Schema(_))) {
            self.app.void(lease);
        }
        answer.map(|listing| Listing {
            sessions: self.seen_from(connection, listing.sessions),
            ..listing
        })
    }

    async fn audit(&self, lease: LeaseId, after: RowId) -> Result<AuditPage, Error> {
        self.send(Call::Audit, async move |store| store.audit(lease, after).await).await
    }

    /// A refused notification ends the stream, as a broken connection would.
    fn listen(&self) -> Option<LocalBoxStream<'static, Notification>> {
        let (notifications, plan) =
            (self.listens.then(|| self.store.listen())??, self.plan.clone());
        let fates = notifications.map(move |sent| (sent, plan.borrow_mut()(Call::Notify)));
        let connected = fates.take_while(|(_, fate)| ready(!matches!(fate, Fate::Refused)));
        let heard = connected
            .filter_map(|(sent, fate)| ready(matches!(fate, Fate::Answered(..)).then_some(sent)));
        Some(heard.boxed_local())
    }
}

#[async_trait(?Send)]
impl ClaimStore for Link {
    async fn read_slots(&self, rows: &[RowId], kinds: &[Arc<str>]) -> Result<Slots, Error> {
        let call = if kinds.is_empty() { Call::Holders } else { Call::FindFree };
        self.looked_up.update(|so_far| so_far + rows.len());
        let (rows, kinds) = (rows.to_vec(), kinds.to_vec());
        self.send(call, async move |store| store.read_slots(&rows, &kinds).await).await
    }

    async fn claim(&self, attempt: &Attempt) -> Result<Vec<Claim>, Error> {
        let (attempt, place) = (attempt.clone(), self.calls.borrow().len());
        let (app, resynced) = (self.app.clone(), self.resynced.clone());
        let restores = app.restores();
        let claim = async move |store: Rc<dyn Store>| {
            let claims = store.claim(&attempt).await?;
            // Its caller gave up on it and has read its claims since, so it will not look again.
            // A restore can undo the resync, and then the caller does look again.
            let read = resynced.get();
            if read.place > place
                && app.restores() == restores
                && claims.iter().any(|claim| Some(claim.token) > read.newest)
            {
                app.violated(format!("a row is held by nobody: {claims:?}"));
            }
            Ok(claims)
        };
        self.send(Call::Claim, claim).await
    }

    async fn resync(
        &self,
        lease: LeaseId,
        epoch: u32,
        known: Option<Token>,
    ) -> Result<Vec<Claim>, Error> {
        let (place, resynced) = (self.calls.borrow().len(), self.resynced.clone());
        let db = self.db.clone();
        let resync = async move |store: Rc<dyn Store>| {
            if place > resynced.get().place {
                resynced
                    .set(Resynced { place, newest: db.claims().last().map(|claim| claim.token) });
            }
            store.resync(lease, epoch, known).await
        };
        self.send(Call::Resync, resync).await
    }

    async fn reweigh(&self, lease: LeaseId, rows: &[RowId]) -> Result<(), Error> {
        let rows = rows.to_vec();
        self.send(Call::Reweigh, async move |store| store.reweigh(lease, &rows).await).await
    }

    async fn offer(&self, offers: &Offers) -> Result<Offered, Error> {
        let offers = offers.clone();
        self.send(Call::Offer, async move |store| store.offer(&offers).await).await
    }

    async fn retire_idle(&self, claims: &[Token]) -> Result<(), Error> {
        let claims = claims.to_vec();
        self.send(Call::Retire, async move |store| store.retire_idle(&claims).await).await
    }

    async fn release(&self, claims: &[(Token, StopReason)]) -> Result<Vec<Token>, Error> {
        self.app.released(claims.iter().map(|&(token, _)| token));
        let claims = claims.to_vec();
        self.send(Call::Release, async move |store| store.release(&claims).await).await
    }
}

#[async_trait(?Send)]
impl ReportStore for Link {
    async fn report(&self, reports: &[Report]) -> Result<(), Error> {
        let runs = || reports.iter().flat_map(|report| &report.runs);
        let errors = reports.iter().filter_map(|report| report.record.as_ref()?.error.as_deref());
        let bytes = errors.chain(runs().filter_map(Run::error)).map(str::len).sum();
        self.largest_report.set(self.largest_report().max(bytes));
        let sent = reports.to_vec();
        self.send(Call::Report, async move |store| store.report(&sent).await).await?;
        self.runs.borrow_mut().extend(runs().cloned());
        Ok(())
    }

    async fn store_summary(&self, summary: &Summary) -> Result<(), Error> {
        let sent = summary.clone();
        self.send(Call::Summary, async move |store| store.store_summary(&sent).await).await?;
        self.summaries.borrow_mut().push(summary.clone());
        Ok(())
    }
}

#[async_trait(?Send)]
impl LimitStore for Link {
    async fn borrow(&self, call: &Borrowing) -> Result<Vec<Option<Lent>>, Error> {
        let call = call.clone();
        self.send(Call::Borrow, async move |store| LimitStore::borrow(&*store, &call).await).await
    }
}

#[async_trait(?Send)]
impl Store for Link {
    async fn apply(&self, command: &Command) -> Result<u64, Error> {
        let command = command.clone();
        self.send(Call::Apply, async move |store| store.apply(&command).await).await
    }
}
