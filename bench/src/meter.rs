//! A `metrics` recorder that keeps the three figures which only the library can know.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use metrics::{
    Counter, Gauge, Histogram, HistogramFn, Key, KeyName, Metadata, Recorder, SharedString, Unit,
};

const BUCKETS_PER_SECOND: usize = 10_000;

#[derive(Clone, Default)]
pub struct Meter {
    instances: Arc<AtomicU64>,
    declined: Arc<AtomicU64>,
    pub lateness: Arc<Lateness>,
}

impl Meter {
    pub fn instances(&self) -> u64 {
        f64::from_bits(self.instances.load(Relaxed)) as u64
    }

    pub fn declined(&self) -> u64 {
        self.declined.load(Relaxed)
    }
}

/// How long after their deadlines ticks began. The last bucket takes all beyond ten seconds.
pub struct Lateness(Vec<AtomicU64>);

impl Default for Lateness {
    fn default() -> Self {
        Self((0..10 * BUCKETS_PER_SECOND).map(|_| AtomicU64::new(0)).collect())
    }
}

impl HistogramFn for Lateness {
    fn record(&self, seconds: f64) {
        let bucket = (seconds * BUCKETS_PER_SECOND as f64) as usize;
        self.0[bucket.min(self.0.len() - 1)].fetch_add(1, Relaxed);
    }
}

impl Lateness {
    /// The 99th percentile since the last call, in milliseconds, rounded up.
    pub fn take_p99(&self) -> Option<f64> {
        let counts: Vec<_> = self.0.iter().map(|count| count.swap(0, Relaxed)).collect();
        let (total, mut seen) = (counts.iter().sum::<u64>(), 0);
        let bucket = counts.iter().position(|count| {
            seen += count;
            seen > 0 && seen * 100 >= total * 99
        })?;
        Some((bucket + 1) as f64 * 1000.0 / BUCKETS_PER_SECOND as f64)
    }
}

impl Recorder for Meter {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        match key.labels().any(|label| label.value() == "declined") {
            true => Counter::from_arc(self.declined.clone()),
            false => Counter::noop(),
        }
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        match key.name() {
            "pgfleet_instances" => Gauge::from_arc(self.instances.clone()),
            _ => Gauge::noop(),
        }
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        match key.name() {
            "pgfleet_tick_lateness_seconds" => Histogram::from_arc(self.lateness.clone()),
            _ => Histogram::noop(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_percentile_leaves_out_one_tick_in_a_hundred_and_no_more() {
        let lateness = Lateness::default();
        for (late, p99) in [(1, 1.1), (2, 10_000.0)] {
            (0..100).for_each(|tick| lateness.record(if tick < late { 60.0 } else { 0.00105 }));
            assert_eq!(lateness.take_p99(), Some(p99));
        }
        assert_eq!(lateness.take_p99(), None);
    }
}
