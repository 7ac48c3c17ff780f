//! A scenario's replica, whose passes do nothing but succeed or fail.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use pgfleet::{BoxError, Builder, Claimed, Fleet, Kind, ManagerConfig, RetryPolicy, Tick, Worker};
use serde::{Deserialize, Serialize};
use tracing::{Event, Subscriber};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

static BUILDS: AtomicU64 = AtomicU64::new(0);
static WARNINGS: AtomicU64 = AtomicU64::new(0);

/// In microseconds since 1970.
static LAST_PASS: AtomicU64 = AtomicU64::new(0);

/// What is `None` keeps the library's default.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Settings {
    pub url: String,
    pub kinds: Vec<String>,
    pub listen: bool,
    pub scope: String,
    pub size: u32,
    /// Its ceiling in each kind.
    pub max_weight: Option<u64>,
    /// Whether every pass fails.
    pub fails: bool,
    pub claim_retry: Option<(Duration, Duration)>,
    pub crash_grace: Option<Duration>,
    pub reconcile_interval: Option<Duration>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Counts {
    /// The workers that it has built.
    pub builds: u64,
    pub warnings: u64,
    /// The time from 1970 to its last pass.
    pub last_pass: Duration,
}

impl Counts {
    pub fn read() -> Self {
        let last_pass = Duration::from_micros(LAST_PASS.load(Relaxed));
        Self { builds: BUILDS.load(Relaxed), warnings: WARNINGS.load(Relaxed), last_pass }
    }
}

struct Trivial {
    fails: bool,
}

impl Worker for Trivial {
    async fn tick(&mut self, _: Tick) -> Result<(), BoxError> {
        LAST_PASS.fetch_max(UNIX_EPOCH.elapsed()?.as_micros().try_into()?, Relaxed);
        if self.fails { Err("it failed".into()) } else { Ok(()) }
    }
}

struct CountWarnings;

impl<S: Subscriber> Layer<S> for CountWarnings {
    fn on_event(&self, _: &Event<'_>, _: Context<'_, S>) {
        WARNINGS.fetch_add(1, Relaxed);
    }
}

impl Settings {
    /// Starts the fleet. The process ends once a signal has shut that down.
    pub async fn start(self, builder: Builder) -> Result<Fleet> {
        let warnings = tracing_subscriber::registry().with(LevelFilter::WARN).with(CountWarnings);
        tracing::subscriber::set_global_default(warnings)?;
        let mut config = ManagerConfig::default();
        if let Some((base, cap)) = self.claim_retry {
            config = config.claim_retry(RetryPolicy::new(base, cap));
        }
        config = self.crash_grace.into_iter().fold(config, ManagerConfig::crash_grace);
        config =
            self.reconcile_interval.into_iter().fold(config, ManagerConfig::reconcile_interval);
        let mut builder =
            builder.listen(self.listen).scope(self.scope).relative_size(self.size).config(config);
        let fails = self.fails;
        let build = move |_: Claimed| async move {
            BUILDS.fetch_add(1, Relaxed);
            Ok(Trivial { fails })
        };
        for name in self.kinds {
            let kind = self.max_weight.into_iter().fold(Kind::new(name), Kind::max_weight);
            builder = builder.worker(kind, build);
        }
        let fleet = builder.start().await?;
        let handle = fleet.clone();
        tokio::spawn(async move {
            let outcome = handle.shutdown_on_signal().await;
            std::process::exit(outcome.is_err().into());
        });
        Ok(fleet)
    }
}
