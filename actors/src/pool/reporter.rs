//! How the calls that store the instances' reports are going.
//!
//! Reports only inform, so they are sent beside the pool's other calls, with a backoff of their
//! own, and their failures leave the replica's health alone.

use std::time::Duration;

use tokio::time::Instant;

use super::calls::BATCH;
use super::state::{Action, Moment, Pool};
use crate::Error;
use crate::store::Report;

/// How long reports must have failed before that is warned of. An outage shows itself sooner, and
/// has a warning of its own.
const WARN_AFTER: Duration = Duration::from_secs(3);

/// How long a release waits for each of its two tries to store its reports.
const RELEASE_PATIENCE: Duration = Duration::from_secs(2);

/// The same, when reports are known to fail while the other calls go through.
const SHORT_RELEASE_PATIENCE: Duration = Duration::from_millis(250);

/// The pause between the batches of a backlog, which keeps a replica within five statements a second.
const BACKLOG_GAP: Duration = Duration::from_millis(300);

/// How many reports may wait while rows are being claimed. Each takes about 300 bytes.
const LARGEST_BACKLOG: usize = 20_000;

#[derive(Default)]
pub(super) struct Reporter {
    pub(super) is_calling: bool,
    streak: Option<Streak>,
}

/// Failures in a row.
struct Streak {
    since: Instant,
    failures: u32,
    warned: bool,
}

impl Pool {
    /// The next batch of reports, if it is time for one.
    pub(super) fn next_reports(&mut self, now: Instant) -> Option<Vec<Report>> {
        if self.reporter.is_calling {
            return None;
        }
        let reports = self.outbox.reports(now, BATCH);
        self.reporter.is_calling = !reports.is_empty();
        self.reporter.is_calling.then_some(reports)
    }

    /// `in_outage` says that the replica's other calls have failed too.
    pub(super) fn take_report_answer(
        &mut self,
        answer: Result<Vec<Report>, Error>,
        in_outage: bool,
        moment: Moment<'_>,
    ) {
        self.reporter.is_calling = false;
        match answer {
            Ok(reports) => {
                self.outbox.reported(&reports, moment.now);
                // While rows are being claimed, the claims come first for as long as memory allows.
                match (self.backoff.has_due(), self.outbox.unreported()) {
                    (true, LARGEST_BACKLOG..) => self.outbox.put_reports_off(moment.now),
                    (false, BATCH..) => self.outbox.put_reports_off(moment.now + BACKLOG_GAP),
                    _ => {}
                }
                if self.calls.is_calling() {
                    self.meanwhile.reported.extend(reports.iter().map(|report| report.token));
                }
                self.reports_stored();
            }
            Err(error) => self.reports_failed(error, (!in_outage).then_some(WARN_AFTER), moment),
        }
    }

    pub(super) fn release_patience(&self) -> Duration {
        let keep_failing = self.reporter.streak.as_ref().is_some_and(|streak| streak.failures >= 2);
        match keep_failing && !self.calls.has_failures() {
            true => SHORT_RELEASE_PATIENCE,
            false => RELEASE_PATIENCE,
        }
    }

    pub(super) fn reports_stored(&mut self) {
        if self.reporter.streak.take().is_some_and(|streak| streak.warned) {
            self.actions.push(Action::ReportsRecovered);
        }
    }

    /// Puts the next try off, and warns once if the streak has lasted for `warn_after`.
    pub(super) fn reports_failed(
        &mut self,
        error: Error,
        warn_after: Option<Duration>,
        moment: Moment<'_>,
    ) {
        let new = Streak { since: moment.now, failures: 0, warned: false };
        let streak = self.reporter.streak.get_or_insert(new);
        streak.failures = streak.failures.saturating_add(1);
        self.outbox.put_reports_off(moment.now + self.rules.database_wait(streak.failures, moment));
        if !streak.warned && warn_after.is_some_and(|after| streak.since + after <= moment.now) {
            streak.warned = true;
            self.actions.push(Action::ReportsFail(error));
        }
    }
}
