//! Storing the instances' reports.
//!
//! Reports only inform, so they are sent beside the pool's other calls, with a backoff of their
//! own, and their failures leave the replica's health alone.

use std::time::Duration;

use actix::prelude::*;
use tokio::time::{Instant, timeout};

use super::PoolActor;
use super::calls::BATCH;
use crate::store::{Report, Store};
use crate::{Error, Health};

/// How long reports must have failed before that is warned of. An outage shows itself sooner, and
/// has a warning of its own.
const WARN_AFTER: Duration = Duration::from_secs(3);

/// How long a release waits for each of its two tries to store its reports.
const RELEASE_PATIENCE: Duration = Duration::from_secs(2);

/// The same, when reports are known to fail while the other calls go through.
const SHORT_RELEASE_PATIENCE: Duration = Duration::from_millis(250);

/// How the calls that store reports are going.
#[derive(Default)]
pub(super) struct Reporter {
    busy: bool,
    failures: u32,
    failing_since: Option<Instant>,
    /// Whether this streak of failures has had its warning.
    warned: bool,
}

/// Stores the reports of claims that are about to be released, as no report counts afterwards. It
/// tries twice, because the first try may only find that the connection was reset.
pub(super) async fn store_before_release(
    store: &dyn Store,
    reports: &[Report],
    patience: Duration,
) -> Result<(), Error> {
    let send = async || {
        let answer = timeout(patience, store.report(reports)).await;
        answer.unwrap_or_else(|_| Err(Error::Unavailable(format!("no answer in {patience:?}"))))
    };
    match send().await {
        Ok(()) => Ok(()),
        Err(_) => send().await,
    }
}

impl PoolActor {
    pub(super) fn next_report_at(&self) -> Option<Instant> {
        self.outbox.next_report().filter(|_| !self.reporter.busy)
    }

    /// Sends the next batch, if it is time.
    pub(super) fn report_next(&mut self, ctx: &mut Context<Self>) {
        if self.reporter.busy {
            return;
        }
        let reports = self.outbox.reports(Instant::now(), BATCH);
        if reports.is_empty() {
            return;
        }
        self.reporter.busy = true;
        let (store, was_healthy) = (self.replica.store.clone(), self.is_healthy());
        let answer = async move { store.report(&reports).await.map(|()| reports) };
        ctx.spawn(answer.into_actor(self).map(move |answer, this, ctx| {
            let now = Instant::now();
            this.reporter.busy = false;
            match answer {
                Ok(reports) => {
                    this.outbox.reported(&reports, now);
                    if this.line.is_busy() {
                        this.reported_meanwhile.extend(reports.iter().map(|report| report.token));
                    }
                    this.reports_stored();
                }
                Err(error) => {
                    let since = this.reports_failed(&error, now);
                    if since + WARN_AFTER <= now && was_healthy && this.is_healthy() {
                        this.warn_of_reports(&error);
                    }
                }
            }
            this.step(ctx);
        }));
    }

    pub(super) fn release_patience(&self) -> Duration {
        match self.reporter.failures >= 2 && self.is_healthy() {
            true => SHORT_RELEASE_PATIENCE,
            false => RELEASE_PATIENCE,
        }
    }

    /// Notes what became of the reports of a release that went through.
    pub(super) fn reported_before_release(&mut self, outcome: Result<(), Error>) {
        match outcome {
            Ok(()) => self.reports_stored(),
            Err(error) => {
                self.reports_failed(&error, Instant::now());
                self.warn_of_reports(&error);
            }
        }
    }

    fn is_healthy(&self) -> bool {
        self.replica.health.get() == Health::Healthy
    }

    fn reports_stored(&mut self) {
        if self.reporter.warned {
            tracing::info!(replica = self.replica.name, "reports are stored again");
        }
        self.reporter = Reporter { busy: self.reporter.busy, ..Reporter::default() };
    }

    /// Adds to the streak and puts the next try off. Returns when the streak began.
    fn reports_failed(&mut self, error: &Error, now: Instant) -> Instant {
        let (reporter, replica) = (&mut self.reporter, &self.replica);
        tracing::debug!(replica = replica.name, %error, "a batch of reports failed");
        reporter.failures = reporter.failures.saturating_add(1);
        let wait = replica.backoff(&replica.config.database_retry, reporter.failures);
        self.outbox.put_reports_off(now + wait);
        *reporter.failing_since.get_or_insert(now)
    }

    fn warn_of_reports(&mut self, error: &Error) {
        if !std::mem::replace(&mut self.reporter.warned, true) {
            tracing::warn!(
                replica = self.replica.name,
                %error,
                "could not store the rows' errors, run times and answered wakes; retrying. \
                 Rows still run, but one that changes hands may tick early"
            );
        }
    }
}
