//! The reason for a row's state, in words.

use jiff::Timestamp;

use super::phrases::{between, count, pairs};
use super::{Row, State, WaitReason};

impl Row {
    /// Why the row is not simply running, in a few words for people. It is empty if nothing is amiss.
    ///
    /// `now` is the database's time, as a [`Page`](crate::inspect::Page) gives it. The text may quote an error.
    pub fn explain(&self, now: Timestamp) -> String {
        let stuck = self.stuck_since.zip(self.stuck_in);
        let stuck =
            stuck.map(|(since, job)| format!("its {job} has run for {}", between(since, now)));
        let held = self.holders.len();
        let (of_state, waiting) = match (self.state, self.target) {
            (State::Suspended, _) if stuck.is_some() => {
                (Some("it is suspended, and being stopped".into()), None)
            }
            (State::Suspended, _) => (self.suspended_reason.clone(), None),
            (State::Failing, _) => (Some(self.failure(now)), None),
            (State::Unserved, _) => (None, self.why_waiting()),
            (State::Short, Some(target)) => {
                (Some(format!("held by {held} of {target}")), self.why_waiting())
            }
            (State::Short, None) => {
                (Some(format!("held by {held}, not by every replica")), self.why_waiting())
            }
            _ => (None, None),
        };
        [stuck, of_state, waiting].into_iter().flatten().collect::<Vec<_>>().join("; ")
    }

    fn failure(&self, now: Timestamp) -> String {
        format!("{}: {}", self.streak(now), self.last_error.as_deref().unwrap_or_default())
    }

    /// As in "4 failures, retry in 8s".
    pub(super) fn streak(&self, now: Timestamp) -> String {
        let retry = self.next_run_at.or(self.retry_at).filter(|&at| at > now);
        let retry = retry.map(|at| format!(", retry in {}", between(now, at)));
        count(self.failures, "failure") + &retry.unwrap_or_default()
    }

    /// What keeps the row from getting another holder, in words for people, unless one is on its way.
    #[doc(hidden)]
    pub fn why_waiting(&self) -> Option<String> {
        let other = if self.holders.is_empty() { "" } else { "other " };
        Some(match self.wait_reason? {
            WaitReason::NoReplica if self.scope.is_empty() => {
                format!("no {other}live replica runs its kind")
            }
            WaitReason::NoReplica => {
                format!("no {other}live replica runs its kind for {}", self.scope)
            }
            WaitReason::MissingLabels => {
                format!("no {other}replica that runs it has {}", pairs(&self.requires))
            }
            WaitReason::Standby => format!("every {other}eligible replica stands by"),
            WaitReason::NoRoom => {
                format!("no {other}replica has room for its weight of {}", self.weight)
            }
            WaitReason::Pending => return None,
        })
    }
}
