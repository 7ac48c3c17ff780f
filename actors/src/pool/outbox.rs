//! What the pool still has to write: instances' reports, and releases.
//!
//! Incidents, the runs of slow rows and answered wakes are stored in one statement a second, or more often while
//! there is a backlog, and before the claim is released.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use crate::model::{RowId, StopReason, Token};
use crate::store::{Mark, Record, Report, Run, RunOutcome, merge_runs};

/// Reports are stored this often at most, unless a whole batch of them is waiting.
const REPORT_GAP: Duration = Duration::from_secs(1);

/// A batch of reports ends before their errors, marks and runs pass this size.
const BATCH_BYTES: usize = 1 << 20;

/// What a run counts for in that size, beside its error.
const RUN_BYTES: usize = 100;

/// The wait before a claim that a fenced transaction had locked is released again.
const LOCKED_WAIT: Duration = Duration::from_millis(200);

/// Everything stays here until the store has confirmed it.
#[derive(Debug, Default)]
pub(super) struct Outbox {
    /// They are boxed, as tokens come in rising order, which leaves the map's nodes half empty.
    reports: BTreeMap<Token, Box<Report>>,
    /// Those that tell of a failure or a recovery, which someone may be waiting to see.
    urgent: BTreeSet<Token>,
    sequence: i64,
    next_report: Option<Instant>,
    /// The token from which the next batch of reports goes on.
    next_turn: Option<Token>,
    releases: BTreeMap<(RowId, Token), StopReason>,
    locked: BTreeMap<(RowId, Token), StopReason>,
    unlock_at: Option<Instant>,
}

/// Claims to release, with their rows.
pub(super) type Releases = Vec<((RowId, Token), StopReason)>;

/// Returns a test that passes reports, or the lack of one, for as long as they fit in so many bytes.
/// The first always fits.
fn fits_in(most_bytes: usize) -> impl FnMut(Option<&Report>) -> bool {
    let mut bytes = 0;
    move |report| {
        let error = report.and_then(|report| report.record.as_ref()?.error.as_deref());
        let mark = report.and_then(|report| report.woken.as_ref());
        let runs = report.iter().flat_map(|report| &report.runs);
        let is_first = bytes == 0;
        bytes += runs.map(|run| RUN_BYTES + run.error().map_or(0, str::len)).sum::<usize>();
        bytes += error.map_or(0, str::len) + mark.map_or(0, |mark| mark.0.len());
        is_first || bytes <= most_bytes
    }
}

impl Outbox {
    /// Merges with what the claim has reported before.
    pub(super) fn report(
        &mut self,
        token: Token,
        mut record: Option<Record>,
        woken: Option<Mark>,
        new_runs: Vec<Run>,
    ) {
        if new_runs.iter().any(|run| run.error().is_some() || run.outcome == RunOutcome::Recovered)
        {
            self.urgent.insert(token);
        }
        let earlier = self.reports.remove(&token);
        let earlier = earlier.map(|report| (report.record, report.woken, report.runs));
        let (earlier_record, earlier_woken, mut runs) = earlier.unwrap_or_default();
        merge_runs(&mut runs, new_runs);
        if let (Some(record), Some(earlier)) = (&mut record, &earlier_record) {
            record.error = record.error.take().or_else(|| earlier.error.clone());
            record.last_run = record.last_run.or(earlier.last_run);
        }
        self.sequence += 1;
        let (record, woken) = (record.or(earlier_record), woken.or(earlier_woken));
        let report = Report { token, sequence: self.sequence, record, woken, runs };
        self.reports.insert(token, Box::new(report));
    }

    fn report_of(&self, token: Token) -> Option<&Report> {
        self.reports.get(&token).map(Box::as_ref)
    }

    fn forget_report(&mut self, token: Token) {
        self.reports.remove(&token);
        self.urgent.remove(&token);
    }

    pub(super) fn unreported(&self) -> usize {
        self.reports.len()
    }

    pub(super) fn has_report(&self, token: Token) -> bool {
        self.reports.contains_key(&token)
    }

    pub(super) fn release(&mut self, row: RowId, token: Token, reason: StopReason) {
        if !self.locked.contains_key(&(row, token)) {
            self.releases.entry((row, token)).or_insert(reason);
        }
    }

    pub(super) fn is_releasing(&self, row: RowId) -> bool {
        let claims = (row, Token(i64::MIN))..=(row, Token(i64::MAX));
        [&self.releases, &self.locked].iter().any(|map| map.range(claims.clone()).next().is_some())
    }

    pub(super) fn unreleased(&self) -> usize {
        self.releases.len() + self.locked.len()
    }

    pub(super) fn unreleased_claims(&self) -> impl Iterator<Item = (RowId, Token)> {
        self.releases.keys().chain(self.locked.keys()).copied()
    }

    /// The next claims to release, and their reports, which count only if they are stored first.
    pub(super) fn releases(&mut self, now: Instant, most: usize) -> (Releases, Vec<Report>) {
        if self.unlock_at.take_if(|at| *at <= now).is_some() {
            self.releases.append(&mut self.locked);
        }
        let mut fits = fits_in(BATCH_BYTES);
        let releases: Releases = (self.releases.iter().take(most))
            .take_while(|((_, token), _)| fits(self.report_of(*token)))
            .map(|(&claim, &reason)| (claim, reason))
            .collect();
        let reports = releases.iter().filter_map(|((_, token), _)| self.report_of(*token).cloned());
        let reports = reports.collect();
        (releases, reports)
    }

    pub(super) fn released(&mut self, releases: &Releases, locked: &[Token], now: Instant) {
        for &(claim @ (_, token), reason) in releases {
            self.releases.remove(&claim);
            self.forget_report(token);
            if locked.contains(&token) {
                self.locked.insert(claim, reason);
                self.unlock_at.get_or_insert(now + LOCKED_WAIT);
            }
        }
    }

    /// The next reports to store, if it is time. Urgent ones have up to half of the batch. For the
    /// rest the claims take turns in the order of their tokens, so none is starved, and a batch costs
    /// the same however many wait.
    pub(super) fn reports(&self, now: Instant, most: usize) -> Vec<Report> {
        if self.next_report.is_some_and(|at| now < at) {
            return Vec::new();
        }
        let first = self.next_turn.unwrap_or(Token(i64::MIN));
        let in_turn = self.reports.range(first..).chain(self.reports.range(..first));
        let mut fits = fits_in(BATCH_BYTES);
        let mut fits_in_half = fits_in(BATCH_BYTES / 2);
        let urgent = self.urgent.iter().filter_map(|token| self.reports.get_key_value(token));
        let urgent: BTreeMap<_, _> =
            urgent.take(most / 2).take_while(|(_, report)| fits_in_half(Some(report))).collect();
        let others = in_turn.filter(|(token, _)| !urgent.contains_key(token));
        let reports = urgent.values().copied().chain(others.map(|(_, report)| report));
        let reports = reports.take(most).map(Box::as_ref);
        reports.take_while(|report| fits(Some(report))).cloned().collect()
    }

    pub(super) fn reported(&mut self, reports: &[Report], now: Instant) {
        for sent in reports {
            match self.reports.get_mut(&sent.token) {
                Some(newer) if newer.sequence != sent.sequence => {
                    newer.runs.retain(|run| !sent.runs.contains(run));
                }
                _ => self.forget_report(sent.token),
            }
        }
        self.next_turn = reports.last().map(|last| Token(last.token.0.saturating_add(1)));
        self.next_report = Some(now + REPORT_GAP);
    }

    pub(super) fn put_reports_off(&mut self, until: Instant) {
        self.next_report = Some(until);
    }

    pub(super) fn next_report(&self) -> Option<Instant> {
        self.next_report.filter(|_| !self.reports.is_empty())
    }

    /// When the claims that were locked are tried again.
    pub(super) fn next_release(&self) -> Option<Instant> {
        self.unlock_at
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(failures: u32, error: Option<&str>) -> Option<Record> {
        let error = error.map(Into::into);
        let (last_run, retry_at, next_tick) = (None, None, None);
        Some(Record { failures, only_builds_failed: false, error, last_run, retry_at, next_tick })
    }

    #[test]
    fn a_report_that_arrives_during_a_write_is_kept_and_merged() {
        let (mut outbox, now) = (Outbox::default(), Instant::now());
        outbox.report(Token(1), record(1, Some("boom")), None, vec![]);
        let sent = outbox.reports(now, 10);
        outbox.report(Token(1), record(0, None), None, vec![]);
        outbox.reported(&sent, now);
        assert_eq!(outbox.reports(now, 10), []);
        assert_eq!(outbox.reports(now + REPORT_GAP, 10)[0].record, record(0, Some("boom")));
    }

    #[test]
    fn claims_that_keep_reporting_do_not_starve_the_others() {
        let (mut outbox, now) = (Outbox::default(), Instant::now());
        let batches = [0, 1, 2].map(|round| {
            (1..=3).for_each(|token| outbox.report(Token(token), record(1, None), None, vec![]));
            let sent = outbox.reports(now + REPORT_GAP * round, 2);
            outbox.reported(&sent, now + REPORT_GAP * round);
            Vec::from_iter(sent.iter().map(|report| report.token.0))
        });
        assert_eq!(batches, [[1, 2], [3, 1], [2, 3]]);
    }

    #[test]
    fn a_locked_claim_waits_and_holds_no_other_up() {
        let (mut outbox, now) = (Outbox::default(), Instant::now());
        outbox.release(RowId(1), Token(1), StopReason::Drain);
        let (sent, _) = outbox.releases(now, 10);
        outbox.released(&sent, &[Token(1)], now);
        outbox.release(RowId(2), Token(2), StopReason::Drain);
        assert!(outbox.is_releasing(RowId(1)));
        assert_eq!(outbox.releases(now, 10).0.len(), 1);
        assert_eq!(outbox.releases(now + LOCKED_WAIT, 10).0.len(), 2);
    }
}
