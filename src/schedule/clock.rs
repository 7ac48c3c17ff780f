//! Estimates the database's time without a statement, to tell when it is worth asking.

use std::time::{Duration, Instant, SystemTime};

use jiff::Timestamp;
use parking_lot::{Mutex, MutexGuard};

/// How long a reading is trusted. It bounds what drift, or a step of the database's clock, can delay.
const TRUSTED: Duration = Duration::from_secs(600);

/// A moment on both of this machine's clocks. Only the time between two of them is used.
#[derive(Clone, Copy)]
pub(super) struct Local(Instant, SystemTime);

impl Local {
    pub(super) fn now() -> Self {
        Self(Instant::now(), SystemTime::now())
    }

    /// The monotonic clock stands still while the machine sleeps, and the wall clock can be set
    /// back. The longer of the two errs towards asking.
    fn since(self, earlier: Self) -> Duration {
        let wall = self.1.duration_since(earlier.1).unwrap_or_default();
        self.0.duration_since(earlier.0).max(wall)
    }
}

/// The last reading of the database's clock, shared by a kind's rows on one replica.
#[derive(Default)]
pub(super) struct Clock(Mutex<Option<Sample>>);

/// The database's clock read `answer` at some moment from `asked` to `answered`.
#[derive(Clone, Copy)]
struct Sample {
    asked: Local,
    answered: Local,
    answer: Timestamp,
}

impl Clock {
    /// `asked` is from before the statement was sent.
    pub(super) fn set(&self, asked: Local, answer: Timestamp) {
        *self.reading() = Some(Sample { asked, answered: Local::now(), answer });
    }

    /// How long until the database's clock has reached `time`. It errs towards late, so that a tick
    /// after this wait finds its firing due.
    pub(super) fn time_until(&self, time: Timestamp) -> Duration {
        self.reading().map_or(Duration::ZERO, |Sample { answered, answer, .. }| {
            let ahead = Duration::try_from(time.duration_since(answer)).unwrap_or_default();
            ahead.saturating_sub(Local::now().since(answered))
        })
    }

    /// It errs towards yes, so that a slow answer makes nothing late.
    pub(super) fn may_have_reached(&self, time: Timestamp, now: Local) -> bool {
        self.reading().is_none_or(|Sample { asked, answer, .. }| {
            let elapsed = now.since(asked);
            elapsed >= TRUSTED || answer.checked_add(elapsed).ok().is_none_or(|guess| guess >= time)
        })
    }

    fn reading(&self) -> MutexGuard<'_, Option<Sample>> {
        self.0.lock()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether to ask about a firing `due_in` seconds after a reading, once the clocks have moved.
    fn asks(due_in: i64, monotonic: u64, wall: i64) -> bool {
        let (clock, asked) = (Clock::default(), Local::now());
        // The database is decades away from this machine's wall clock.
        clock.set(asked, Timestamp::UNIX_EPOCH);
        let step = Duration::from_secs(wall.unsigned_abs());
        let wall = if wall < 0 { asked.1 - step } else { asked.1 + step };
        let now = Local(asked.0 + Duration::from_secs(monotonic), wall);
        clock.may_have_reached(Timestamp::from_second(due_in).unwrap(), now)
    }

    #[test]
    fn the_replicas_wall_time_does_not_matter() {
        assert!(!asks(100, 99, 99));
        assert!(asks(100, 100, 100));
    }

    #[test]
    fn a_sleeping_machine_or_a_clock_set_back_delays_nothing() {
        assert!(asks(100, 1, 100));
        assert!(asks(100, 100, -300));
    }

    #[test]
    fn an_old_reading_is_renewed_before_drift_adds_up() {
        assert!(!asks(86_400, 599, 599));
        assert!(asks(86_400, 600, 600));
    }
}
