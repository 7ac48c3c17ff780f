//! Turns what happens to an instance into [`Run`]s, and counts repeats instead of adding entries.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::store::{Fired, Run, RunOutcome};
use crate::trace::TraceId;
use crate::worker::mail::without_tries;

/// A word with at least this many digits is taken for an id or a time.
const DIGITS_OF_AN_ID: usize = 6;

#[derive(Default)]
pub(super) struct Journal {
    entries: u64,
    /// `None` while there is nothing in it, as for most instances.
    recent: Option<Box<Recent>>,
}

#[derive(Default)]
struct Recent {
    /// The entries that the next of their sort may repeat. They are kept apart because a row that
    /// hangs until its time-out has one of each in turn.
    last_failure: Option<Run>,
    last_stuck: Option<Run>,
    unreported: Vec<Run>,
}

impl Journal {
    pub(super) fn succeeded(&mut self, began: Instant, duration: Duration) {
        self.note(None, RunOutcome::Succeeded, began, Some(duration));
    }

    pub(super) fn fired(&mut self, began: Instant, duration: Duration, fired: Fired) {
        self.succeeded(began, duration);
        if let Some(run) = self.recent().unreported.last_mut() {
            run.fired = Some(Box::new(fired));
        }
    }

    /// It is dated by its end, as a long-running pass may have begun weeks ago.
    pub(super) fn failed(
        &mut self,
        error: Arc<str>,
        trace_id: Option<TraceId>,
        began: Instant,
        ended: Instant,
    ) {
        let last = self.recent().last_failure.take();
        let mut run = self.note(last, RunOutcome::Failed(error), ended, Some(ended - began));
        run.trace_id = trace_id.map(Box::new);
        if let Some(unreported) = self.recent().unreported.last_mut() {
            unreported.trace_id.clone_from(&run.trace_id);
        }
        self.recent().last_failure = Some(run);
    }

    pub(super) fn recovered(&mut self, now: Instant) {
        self.recent().last_failure = None;
        self.note(None, RunOutcome::Recovered, now, Some(Duration::ZERO));
    }

    /// The entry has no duration until [`job_ended`](Self::job_ended).
    pub(super) fn job_is_stuck(&mut self, outcome: RunOutcome, began: Instant) {
        let last = self.recent().last_stuck.take();
        self.recent().last_stuck = Some(self.note(last, outcome, began, None));
    }

    /// A pass that ends in time ends a series of stuck jobs.
    pub(super) fn job_ended(&mut self, was_pass: bool, now: Instant) {
        let Some(recent) = self.recent.as_deref_mut() else { return };
        match &mut recent.last_stuck {
            Some(stuck @ Run { duration: None, .. }) => {
                stuck.duration = Some(now - stuck.at);
                recent.unreported.push(stuck.clone());
            }
            Some(_) if was_pass => recent.last_stuck = None,
            _ => {}
        }
    }

    pub(super) fn take_unreported(&mut self) -> Vec<Run> {
        let unreported = self.recent.as_mut().map(|recent| std::mem::take(&mut recent.unreported));
        self.recent.take_if(|recent| recent.last_failure.is_none() && recent.last_stuck.is_none());
        unreported.unwrap_or_default()
    }

    fn recent(&mut self) -> &mut Recent {
        self.recent.get_or_insert_default()
    }

    /// Counts it in `last` if it repeats that, and otherwise adds an entry.
    fn note(
        &mut self,
        last: Option<Run>,
        outcome: RunOutcome,
        at: Instant,
        duration: Option<Duration>,
    ) -> Run {
        let run = match last.filter(|last| repeats(&last.outcome, &outcome)) {
            Some(last) => {
                Run { outcome, count: last.count.saturating_add(1), at, duration, ..last }
            }
            None => {
                self.entries += 1;
                Run {
                    number: self.entries,
                    outcome,
                    count: 1,
                    first_at: at,
                    at,
                    duration,
                    fired: None,
                    trace_id: None,
                }
            }
        };
        // It is nearly always the only one, and a million of these may wait to be stored.
        self.recent().unreported.reserve_exact(1);
        self.recent().unreported.push(run.clone());
        run
    }
}

/// Errors that differ only in a request's id or a time are repeats. Otherwise an hour of one such
/// error would push every earlier error out of the row's entries.
fn repeats(last: &RunOutcome, next: &RunOutcome) -> bool {
    fn words_but_ids(error: &str) -> impl Iterator<Item = &str> {
        let words =
            without_tries(error).split(|c: char| !c.is_alphanumeric() && !matches!(c, '-' | ':'));
        words.filter(|word| word.bytes().filter(u8::is_ascii_digit).count() < DIGITS_OF_AN_ID)
    }
    match (last, next) {
        (RunOutcome::Failed(last), RunOutcome::Failed(next)) => {
            last == next || words_but_ids(last).eq(words_but_ids(next))
        }
        _ => last == next,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_that_differ_only_in_ids_and_times_are_repeats() {
        let same = |last: &str, next: &str| {
            repeats(&RunOutcome::Failed(last.into()), &RunOutcome::Failed(next.into()))
        };
        assert!(same(
            "HTTP 500 at 2026-03-02T03:04:05Z, request 7c9e6679-7425-40de-944b-e07fc1f90ae7",
            "HTTP 500 at 2026-03-02T03:05:09Z, request 16fd2706-8baf-433b-82eb-8c7fada847da",
        ));
        assert!(!same("HTTP 500", "HTTP 403"));
        assert!(!same(r#"{"status":500,"id":123456789}"#, r#"{"status":403,"id":123456789}"#));
    }
}
