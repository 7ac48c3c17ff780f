//! Mail that waits for an app's open transaction, which has its timer, its key or its row locked.
//!
//! The store does not wait for that, as it would hold up the mail to every other row. So the sender
//! keeps the mail here, with all later mail to its row, and tries again.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::sender::Unsent;
use crate::store::SendProblem;

/// The pause doubles for as long as some row is busy, within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct BusyRows {
    /// By kind and key, in order.
    mail: BTreeMap<(String, String), Vec<Unsent>>,
    /// The end and the length of the last pause.
    pause: Option<(Instant, Duration)>,
}

impl BusyRows {
    pub(super) fn has_row_of(&self, unsent: &Unsent) -> bool {
        !self.mail.is_empty() && self.mail.contains_key(&unsent.row())
    }

    /// Keeps the mail for the next try. If its time would be over by then, it fails now, with the cause.
    pub(super) fn hold(&mut self, unsent: Unsent) {
        let now = Instant::now();
        if self.mail.is_empty() {
            let length = match self.pause {
                Some((end, last)) if now < end + LONGEST_PAUSE => (2 * last).min(LONGEST_PAUSE),
                _ => SHORTEST_PAUSE,
            };
            self.pause = Some((now + length, length));
        }
        let last_chance = self.pause.map_or(now, |(end, length)| end + length);
        if last_chance < unsent.ticket.departure.deadline.at() {
            self.mail.entry(unsent.row()).or_default().push(unsent);
        } else {
            let error = SendProblem::Busy.into_error(&unsent.mail);
            unsent.fail(error);
        }
    }

    pub(super) fn retry_at(&self) -> Option<Instant> {
        self.pause.filter(|_| !self.mail.is_empty()).map(|(end, _)| end)
    }

    /// Takes out all the mail, if the pause is over.
    pub(super) fn take_due(&mut self) -> Vec<Unsent> {
        if self.retry_at().is_none_or(|at| Instant::now() < at) {
            return Vec::new();
        }
        std::mem::take(&mut self.mail).into_values().flatten().collect()
    }
}
