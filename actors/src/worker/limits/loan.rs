//! The turns that one call has borrowed, on this replica's clock.
//!
//! The database read its own clock at some moment between the call and the answer. So a turn's
//! beginning counts from the answer, and its end from the call.

use std::time::Duration;

use tokio::time::Instant;

use crate::store::Lent;

/// A turn with less than this left would be over before its caller runs.
const SHORTEST_REST: Duration = Duration::from_millis(1);

/// Callers that have been away for this long are not expected back.
const BUSY_GAP: Duration = Duration::from_millis(100);

pub(super) struct Loan {
    called: Instant,
    answered: Instant,
    lent: Lent,
    /// The first turn that is neither used nor over.
    next: u32,
    used: u32,
    last_used: Option<Instant>,
}

/// A negative time counts as none.
pub(super) fn seconds(time: f64) -> Duration {
    Duration::try_from_secs_f64(time).unwrap_or_default()
}

impl Loan {
    pub(super) fn new(lent: Lent, called: Instant, answered: Instant) -> Self {
        Self { called, answered, lent, next: 0, used: 0, last_used: None }
    }

    pub(super) fn rate_version(&self) -> Option<i64> {
        self.lent.rate_version
    }

    fn offset(&self, turn: u32) -> f64 {
        self.lent.first_turn_in + f64::from(turn) * self.lent.spacing
    }

    fn beginning(&self, turn: u32) -> Instant {
        self.answered + seconds(self.offset(turn))
    }

    fn end(&self, turn: u32) -> Instant {
        self.called + seconds(self.offset(turn) + self.lent.turn_lasts)
    }

    pub(super) fn left(&self) -> u32 {
        self.lent.turns - self.next
    }

    pub(super) fn next_beginning(&self) -> Option<Instant> {
        (self.left() > 0).then(|| self.beginning(self.next))
    }

    pub(super) fn last_end(&self) -> Instant {
        self.end(self.lent.turns.saturating_sub(1))
    }

    /// Drops the turns that are over, and those that begin during a pause.
    pub(super) fn drop_void_turns(&mut self, now: Instant, paused_until: Option<Instant>) {
        while let Some(beginning) = self.next_beginning()
            && (self.end(self.next) <= now + SHORTEST_REST || Some(beginning) < paused_until)
        {
            self.next += 1;
        }
    }

    /// Uses the next turn if it has begun, and returns its end.
    pub(super) fn take(&mut self, now: Instant) -> Option<Instant> {
        self.next_beginning().filter(|&beginning| beginning <= now)?;
        (self.next, self.used, self.last_used) = (self.next + 1, self.used + 1, Some(now));
        Some(self.end(self.next - 1))
    }

    /// Whether it ran out unused, although a caller has been waiting since this time.
    pub(super) fn was_missed(&self, waiting_since: Instant, now: Instant) -> bool {
        self.used == 0 && (waiting_since..=now + SHORTEST_REST).contains(&self.last_end())
    }

    /// How many turns the next loan should have, for a caller that has just found this one spent.
    /// Turns that nobody uses are lost to the fleet, so it grows only by what the callers had time for.
    pub(super) fn size_of_next(&self, now: Instant) -> u32 {
        if self.last_used.is_none_or(|at| at + BUSY_GAP < now) {
            return 0;
        }
        let unused_time = self.last_end().saturating_duration_since(now);
        if unused_time.is_zero() {
            return self.used;
        }
        let took = now.saturating_duration_since(self.beginning(0)).max(SHORTEST_REST);
        let growth = (unused_time.div_duration_f64(took) / 2.0).min(1.0);
        self.used + (f64::from(self.used) * growth).ceil() as u32
    }
}
