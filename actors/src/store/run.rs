//! What is worth remembering of a row's passes: failures, recoveries, overlong jobs, and the runs
//! of slow rows and schedules.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use crate::trace::TraceId;

/// How many successful runs are kept for a slot. The SQL has the same two limits.
pub(crate) const KEPT_SUCCESSES: usize = 20;

/// How many entries of the other sorts are kept for a row.
const KEPT_INCIDENTS: usize = 50;

/// One entry of a row's recent runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    /// Names the entry under its claim. A repeat keeps the number, and replaces what is stored.
    pub number: u64,
    /// What happened.
    pub outcome: RunOutcome,
    /// How many times in a row it happened. Failures and overlong jobs are counted separately. Errors are the same
    /// if they differ only in words with six digits or more, or in the number of a try.
    pub count: u32,
    /// When the first of those happened.
    pub first_at: Instant,
    /// When the last of those happened: when its job began, or if that failed, when it ended.
    pub at: Instant,
    /// How long the last took. `None` while an overlong job is still running.
    pub duration: Option<Duration>,
    /// Present for a schedule's firing that succeeded. It is boxed, as most runs are not.
    pub fired: Option<Box<Fired>>,
    /// The trace of the last failure, or of the mail that it left unanswered. It is boxed too.
    pub trace_id: Option<Box<TraceId>>,
}

/// Which firing a [`Run`] was.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fired {
    /// The time that it was for.
    pub time: SystemTime,
    /// How many firings were passed over before it.
    pub missed: u32,
}

/// What a [`Run`] records.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RunOutcome {
    /// A pass of a slow row, or a firing of a schedule, succeeded.
    Succeeded,
    /// A pass or a constructor failed with this error.
    Failed(Arc<str>),
    /// A streak of failures ended.
    Recovered,
    /// A pass became overlong.
    StuckInPass,
    /// A constructor became overlong.
    StuckInConstructor,
}

impl Run {
    /// The error, if it is a failure.
    pub fn error(&self) -> Option<&str> {
        match &self.outcome {
            RunOutcome::Failed(error) => Some(error),
            _ => None,
        }
    }
}

/// Adds `newer` to runs that wait to be stored, and drops the oldest that the store would not keep.
pub(crate) fn merge_runs(runs: &mut Vec<Run>, newer: Vec<Run>) {
    if runs.is_empty() {
        *runs = newer;
        return;
    }
    let is_success = |run: &Run| run.outcome == RunOutcome::Succeeded;
    for run in newer {
        runs.retain(|earlier| earlier.number != run.number);
        let most = if is_success(&run) { KEPT_SUCCESSES } else { KEPT_INCIDENTS };
        let mut alike = (0..runs.len()).filter(|&at| is_success(&runs[at]) == is_success(&run));
        if let Some(oldest) = alike.next().filter(|_| alike.count() + 1 >= most) {
            runs.remove(oldest);
        }
        runs.push(run);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiting_runs_are_bounded_and_successes_push_out_no_failure() {
        let now = Instant::now();
        let run = |number, outcome, count| {
            vec![Run {
                number,
                outcome,
                count,
                first_at: now,
                at: now,
                duration: None,
                fired: None,
                trace_id: None,
            }]
        };
        let mut runs = Vec::new();
        (1..=3).for_each(|count| merge_runs(&mut runs, run(0, RunOutcome::StuckInPass, count)));
        (1..=100).for_each(|number| merge_runs(&mut runs, run(number, RunOutcome::Succeeded, 1)));
        assert_eq!((runs.len(), runs[0].count, runs[1].number), (1 + KEPT_SUCCESSES, 3, 81));
        (101..=200).for_each(|number| merge_runs(&mut runs, run(number, RunOutcome::Recovered, 1)));
        assert_eq!(runs.len(), KEPT_SUCCESSES + KEPT_INCIDENTS);
    }
}
