//! The time that the machine has spent asleep, which `Instant` leaves out on most systems.

use std::time::Duration;

/// How long the machine has slept since the first call. It reads real clocks only, so virtual time
/// does not affect it.
#[cfg(any(target_os = "linux", target_os = "android", target_vendor = "apple"))]
pub(super) fn slept() -> Duration {
    use std::sync::LazyLock;
    use std::time::Instant;

    use rustix::time::{ClockId, clock_gettime};

    #[cfg(not(target_vendor = "apple"))]
    const COUNTS_SLEEP: ClockId = ClockId::Boottime;
    #[cfg(target_vendor = "apple")]
    const COUNTS_SLEEP: ClockId = ClockId::Monotonic;

    fn with_sleep() -> Duration {
        clock_gettime(COUNTS_SLEEP).try_into().unwrap_or_default()
    }

    // The clocks are read in such an order that a delay between two readings never passes for sleep.
    static FIRST: LazyLock<(Instant, Duration)> = LazyLock::new(|| (Instant::now(), with_sleep()));
    let (awake_from, from) = *FIRST;
    with_sleep().saturating_sub(from).saturating_sub(awake_from.elapsed())
}

/// This system has no second clock to compare with.
#[cfg(not(any(target_os = "linux", target_os = "android", target_vendor = "apple")))]
pub(super) fn slept() -> Duration {
    Duration::ZERO
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn neither_waiting_nor_virtual_time_counts_as_sleep() {
        let before = slept();
        std::thread::sleep(Duration::from_millis(20));
        tokio::time::sleep(Duration::from_secs(3600)).await;
        assert!(slept() < before + Duration::from_millis(10));
    }
}
