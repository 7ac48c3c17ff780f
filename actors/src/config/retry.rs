//! The one backoff that every retry climbs.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::model::check_period;

/// A delay that starts at `base` and doubles with each failure in a row, up to `cap`.
///
/// Each delay is jittered by the fleet's `jitter_fraction`, but never past `cap`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RetryPolicy {
    base: Duration,
    cap: Duration,
}

impl RetryPolicy {
    /// A policy from `base` to `cap`. With the two equal, the delay is flat.
    pub const fn new(base: Duration, cap: Duration) -> Self {
        Self { base, cap }
    }

    /// The delay before jitter, after `streak` failures in a row.
    pub fn delay(&self, streak: u32) -> Duration {
        let doublings = streak.saturating_sub(1).min(63);
        let nanos = self.base.as_nanos().saturating_mul(1 << doublings);
        u64::try_from(nanos).map_or(self.cap, |nanos| Duration::from_nanos(nanos).min(self.cap))
    }

    /// The delays that jitter allows.
    pub(crate) fn window(&self, streak: u32, jitter: f64) -> RangeInclusive<Duration> {
        let (least, most) = around(self.delay(streak), jitter).into_inner();
        least..=most.min(self.cap)
    }

    pub(crate) fn check(&self, name: &str) -> Result<(), String> {
        let Self { base, cap } = *self;
        check_period(&format!("the base of {name}"), base)?;
        check_period(&format!("the cap of {name}"), cap)?;
        if base > cap {
            return Err(format!("the base of {name}, {base:?}, is above its cap, {cap:?}"));
        }
        Ok(())
    }
}

/// The durations within a fraction `jitter` of `middle`.
pub(crate) fn around(middle: Duration, jitter: f64) -> RangeInclusive<Duration> {
    let spread = middle.mul_f64(jitter);
    middle.saturating_sub(spread)..=middle + spread
}

/// The point that lies the fraction `draw` of the way through `window`.
pub(crate) fn pick(window: &RangeInclusive<Duration>, draw: f64) -> Duration {
    *window.start() + window.end().saturating_sub(*window.start()).mul_f64(draw)
}

#[cfg(test)]
mod tests {
    use super::*;

    const POLICY: RetryPolicy = RetryPolicy::new(Duration::from_secs(1), Duration::from_secs(30));

    #[test]
    fn the_delay_doubles_up_to_the_cap() {
        let delays: Vec<_> = (1..=7).map(|streak| POLICY.delay(streak).as_secs()).collect();
        assert_eq!(delays, [1, 2, 4, 8, 16, 30, 30]);
    }

    #[test]
    fn any_streak_gives_a_positive_delay_within_the_cap() {
        for streak in [0, 32, 33, 64, 65, 128, 1_000_000, u32::MAX] {
            for draw in [0.0, 0.5, 1.0] {
                let delay = pick(&POLICY.window(streak, 0.1), draw);
                assert!(delay > Duration::ZERO && delay <= POLICY.cap, "{streak}: {delay:?}");
            }
        }
    }

    #[test]
    fn jitter_at_the_cap_only_shortens() {
        assert_eq!(POLICY.window(9, 0.1), Duration::from_secs(27)..=Duration::from_secs(30));
    }
}
