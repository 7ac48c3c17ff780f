//! Releasing claims, and telling the peers of a drain.

use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::backoff::NextAttempt;
use super::calls::{BATCH, Call};
use super::outbox::Releases;
use super::state::{Moment, Pool};
use crate::Error;
use crate::model::{LeaseId, StopReason, Token};
use crate::store::{Report, Store};

pub(super) fn drain_call(lease: LeaseId) -> Call {
    Call::new(
        lease,
        async |store, &lease| store.drain(lease).await,
        |pool, lease, answer, _| {
            if answer.is_none() && pool.mode.has_lease(lease) {
                pool.calls.owe_drain();
            }
        },
    )
}

impl Pool {
    /// Stores the last reports of the claims whose instances have stopped, and frees those claims.
    pub(super) fn release_call(&mut self, now: Instant) -> Option<Call> {
        let (releases, reports) = self.outbox.releases(now, BATCH);
        let patience = self.release_patience();
        let release = async move |store: &dyn Store, releases: &Releases| {
            let reported = match reports.is_empty() {
                true => None,
                false => Some(report_before_release(store, &reports, patience).await),
            };
            let claims: Vec<_> = releases.iter().map(|&((_, token), why)| (token, why)).collect();
            Ok((reported, store.release(&claims).await?))
        };
        (!releases.is_empty()).then(|| {
            Call::new(releases, release, |pool, releases, answer, moment| {
                let Some((reported, locked)) = answer else { return };
                match reported {
                    Some(Ok(())) => pool.reports_stored(),
                    Some(Err(error)) => pool.reports_failed(error, Some(Duration::ZERO), moment),
                    None => {}
                }
                pool.released(&releases, &locked, moment);
            })
        })
    }

    fn released(&mut self, releases: &Releases, locked: &[Token], moment: Moment<'_>) {
        self.outbox.released(releases, locked, moment.now);
        for &((id, _), reason) in releases {
            self.wait_for_if_wanted(id);
            if let Some(streak) = self.claims.refused.remove(&id) {
                self.backoff.withdraw(&mut self.rows, id, streak);
                self.decline(id, NextAttempt::LookUp, moment);
            }
            if reason == StopReason::Rebalance {
                self.giving.balancer.gave(moment.now);
            }
        }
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
