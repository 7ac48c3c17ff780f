//! Gathers the claims' timings into one bounded [`Summary`], about as often as the lease is renewed.
//!
//! A summary is sent once. If that fails, the views have a gap, and nothing is counted twice.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::state::Pool;
use crate::model::RowId;
use crate::store::{KindSummary, Summary, Totals};
use crate::worker::HeldClaim;

/// How many of each kind's slowest rows a summary names, and how many of its costliest.
const TOP_ROWS: usize = 10;

#[derive(Default)]
pub(super) struct Summarizer {
    /// When the time that the next summary covers began. `None` while there is nothing to sum up.
    since: Option<Instant>,
    /// Each kind of which a row has been held in that time.
    kinds: BTreeMap<Arc<str>, Gathered>,
}

/// What is known of one kind so far.
#[derive(Default)]
struct Gathered {
    claims: u64,
    totals: Totals,
    slowest: Ranking,
    costliest: Ranking,
}

/// The rows with the highest scores so far, highest first.
#[derive(Default)]
struct Ranking(Vec<(Duration, RowId, Totals)>);

impl Ranking {
    fn offer(&mut self, score: Duration, row: RowId, totals: Totals) {
        if score > self.0.get(TOP_ROWS - 1).map_or(Duration::ZERO, |last| last.0) {
            self.0.truncate(TOP_ROWS - 1);
            let place = self.0.partition_point(|entry| entry.0 >= score);
            self.0.insert(place, (score, row, totals));
        }
    }
}

impl Summarizer {
    pub(super) fn note_claim(&mut self, kind: &Arc<str>) {
        self.kinds.entry(kind.clone()).or_default().claims += 1;
    }

    /// Takes a claim's timings into the next summary.
    pub(super) fn collect(&mut self, row: RowId, held: &HeldClaim) {
        let Some((totals, kind)) = held.timings.take().zip(self.kinds.get_mut(&held.kind)) else {
            return;
        };
        kind.totals += totals;
        kind.slowest.offer(totals.max_duration, row, totals);
        kind.costliest.offer(totals.polling, row, totals);
    }
}

impl Pool {
    /// When the next summary is due, unless it has to wait for a lease or a report.
    pub(super) fn summary_due(&self) -> Option<Instant> {
        let period = self.rules.config.instance_ttl / 3;
        let period = period.clamp(Duration::from_secs(1), Duration::from_secs(10));
        let may_send = self.mode.lease().is_some() && !self.reporter.is_calling;
        Some(self.summarizer.since.filter(|_| may_send)? + period)
    }

    /// The next summary, if it is time for one. It takes its turn with the reports.
    pub(super) fn next_summary(&mut self, now: Instant) -> Option<Summary> {
        if !self.summarizer.kinds.is_empty() {
            self.summarizer.since.get_or_insert(now);
        }
        self.summary_due().filter(|&due| due <= now)?;
        for (&row, running) in &self.claims.running {
            self.summarizer.collect(row, &running.held);
        }
        let Summarizer { since, kinds } = std::mem::take(&mut self.summarizer);
        let mut summary =
            Summary { lease: self.mode.lease()?.id, span: now - since?, kinds: Vec::new() };
        for (kind, Gathered { claims, totals, slowest, costliest }) in kinds {
            let (instances, _) = self.counts(&kind);
            if instances > 0 {
                self.summarizer.since = Some(now);
                self.summarizer.kinds.insert(kind.clone(), Gathered::default());
            }
            let ranked = slowest.0.into_iter().chain(costliest.0);
            let rows: BTreeMap<_, _> = ranked.map(|(_, row, totals)| (row, totals)).collect();
            let rows = rows.into_iter().collect();
            summary.kinds.push(KindSummary { kind, instances, claims, totals, rows });
        }
        self.reporter.is_calling = true;
        Some(summary)
    }

    /// The call that stores a summary has ended, one way or the other.
    pub(super) fn summary_sent(&mut self) {
        self.reporter.is_calling = false;
    }
}
