//! The pool's calls to the store as values, and the sending of one.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until, timeout};

use super::outbox::Releases;
use crate::model::{LeaseId, RowId, Token};
use crate::store::{
    Attempt, Claim, ClaimsChecksum, Free, HealthNote, Offered, Offers, Pick, Report, Store,
    Versions,
};
use crate::{Error, Lease};

/// The most rows in one statement.
pub(super) const BATCH: usize = 5000;

/// How long in all a call may take if a listing misses something meanwhile. The call may have gone
/// to a server that will never answer, and the resync that finds lost claims waits behind it.
const HURRIED_DEADLINE: Duration = Duration::from_secs(2);

pub(super) enum Call {
    /// Tells the peers that the lease is draining.
    Drain(LeaseId),
    /// Stores the claims' last reports, waiting `patience` for each of two tries, and frees them.
    Release { releases: Releases, reports: Vec<Report>, patience: Duration },
    /// Reads the lease's claims again. `after_miss` says that a listing missed something.
    Resync { lease: Arc<Lease>, epoch: u32, known: Option<Token>, after_miss: bool },
    /// Brings the lease's load in line with these rows' weights.
    Reweigh(LeaseId, Vec<RowId>),
    /// Tells the peers how the kinds fare here.
    PublishHealth(LeaseId, HealthNote),
    /// The first half of an attempt, and all of one that is declined.
    FindFree { lease: LeaseId, epoch: u32, rows: Vec<RowId> },
    /// The second half.
    Claim { lease: Arc<Lease>, attempt: Attempt, overdue: Vec<RowId> },
    /// Reads who else holds these rows, before any of them is offered.
    Holders(Vec<RowId>),
    /// Records to whom rows are about to be given.
    Offer(Offers),
    /// Asks in which of these rows the lease should move to slot 0.
    FirstSlots(LeaseId, Vec<RowId>),
    /// One page of an audit of the rows.
    Versions { lease: LeaseId, after: RowId },
    /// The last step of an audit.
    ClaimsChecksum(LeaseId),
}

/// What a call came to, if it went through.
pub(super) enum Answer {
    Done,
    Released { reported: Option<Result<(), Error>>, locked: Vec<Token> },
    Claims(Vec<Claim>),
    Free(Free),
    Holders(Vec<(RowId, LeaseId)>),
    Offered(Offered),
    Rows(Vec<RowId>),
    Versions(Versions),
    ClaimsChecksum(ClaimsChecksum),
}

/// The rows that were found free and chosen, until the call that claims them.
pub(super) struct Chosen {
    pub(super) picks: Vec<Pick>,
    pub(super) overdue: Vec<RowId>,
}

impl Call {
    /// Waits for the answer, but only until [`HURRIED_DEADLINE`] if `hurried` fires.
    pub(super) async fn send(
        &self,
        store: &dyn Store,
        hurried: oneshot::Receiver<()>,
    ) -> Result<Answer, Error> {
        let deadline = Instant::now() + HURRIED_DEADLINE;
        let too_late = async {
            match hurried.await {
                Ok(()) => sleep_until(deadline).await,
                Err(_) => pending().await,
            }
        };
        tokio::select! {
            biased;
            answer = self.ask(store) => answer,
            () = too_late => Err(Error::Unavailable(format!(
                "no answer in {HURRIED_DEADLINE:?}, while another connection works"
            ).into())),
        }
    }

    async fn ask(&self, store: &dyn Store) -> Result<Answer, Error> {
        Ok(match self {
            Self::Drain(lease) => store.drain(*lease).await.map(|()| Answer::Done)?,
            Self::Release { releases, reports, patience } => {
                let reported = match reports.is_empty() {
                    true => None,
                    false => Some(report_before_release(store, reports, *patience).await),
                };
                let claims: Vec<_> =
                    releases.iter().map(|&((_, token), reason)| (token, reason)).collect();
                Answer::Released { reported, locked: store.release(&claims).await? }
            }
            Self::Resync { lease, epoch, known, .. } => {
                Answer::Claims(store.resync(lease.id, *epoch, *known).await?)
            }
            Self::Reweigh(lease, rows) => {
                store.reweigh(*lease, rows).await.map(|()| Answer::Done)?
            }
            Self::PublishHealth(lease, note) => {
                store.publish_health(*lease, note).await.map(|()| Answer::Done)?
            }
            Self::FindFree { lease, epoch, rows } => {
                Answer::Free(store.find_free(*lease, *epoch, rows).await?)
            }
            Self::Claim { attempt, .. } => Answer::Claims(store.claim(attempt).await?),
            Self::Holders(rows) => Answer::Holders(store.holders(rows).await?),
            Self::Offer(offers) => Answer::Offered(store.offer(offers).await?),
            Self::FirstSlots(lease, rows) => {
                Answer::Rows(store.without_first_slot(*lease, rows).await?)
            }
            Self::Versions { lease, after } => {
                Answer::Versions(store.versions(*lease, *after).await?)
            }
            Self::ClaimsChecksum(lease) => {
                Answer::ClaimsChecksum(store.claims_checksum(*lease).await?)
            }
        })
    }
}

/// No report counts once its claim is released. This tries twice, because the first try may only
/// find that the connection was reset.
async fn report_before_release(
    store: &dyn Store,
    reports: &[Report],
    patience: Duration,
) -> Result<(), Error> {
    let send = async || {
        let answer = timeout(patience, store.report(reports)).await;
        answer.unwrap_or_else(|_| {
            Err(Error::Unavailable(format!("no answer in {patience:?}").into()))
        })
    };
    match send().await {
        Ok(()) => Ok(()),
        Err(_) => send().await,
    }
}
