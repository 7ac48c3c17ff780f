//! A replica, by default with the default settings, whose passes do nothing but succeed or fail.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use pgfleet::{BoxError, Claimed, Fleet, GetStatus, Kind, ManagerConfig, Tick, Worker};
use serde::{Deserialize, Serialize};
use tracing_subscriber::filter::LevelFilter;

use crate::process::say;

/// The waits are 1, 2, 4, 8 and 16 s, and then the cap of 30 s.
const STREAK_AT_CAP: u32 = 6;

static BUILDS: AtomicU64 = AtomicU64::new(0);
static WARNINGS: AtomicU64 = AtomicU64::new(0);

/// In microseconds since 1970.
static LAST_PASS: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Replica {
    pub url: String,
    pub schema: String,
    pub name: String,
    pub kinds: Vec<String>,
    pub listen: bool,
    pub scope: String,
    pub size: u32,
    /// Its ceiling in each kind.
    pub max_weight: Option<u64>,
    /// Whether every pass fails.
    pub fails: bool,
    pub crash_grace: Option<Duration>,
    pub reconcile_interval: Option<Duration>,
}

/// Sent when the replica has started, and then every second.
#[derive(Serialize, Deserialize)]
pub struct Report {
    pub at: SystemTime,
    /// Whether every row that it does not hold waits at the backoff's cap.
    pub at_cap: bool,
    /// How many workers it has built, and how many warnings it has logged.
    pub builds: u64,
    pub warnings: u64,
    pub last_pass: SystemTime,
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

impl Replica {
    pub async fn run(self) -> Result<(), BoxError> {
        let count_warning = || {
            WARNINGS.fetch_add(1, Relaxed);
            std::io::sink()
        };
        tracing_subscriber::fmt()
            .with_max_level(LevelFilter::WARN)
            .with_writer(count_warning)
            .init();
        let config =
            self.crash_grace.into_iter().fold(ManagerConfig::default(), ManagerConfig::crash_grace);
        let config =
            self.reconcile_interval.into_iter().fold(config, ManagerConfig::reconcile_interval);
        let builder =
            Fleet::builder(self.url).name(self.name).schema(self.schema).listen(self.listen);
        let mut builder = builder.scope(self.scope).relative_size(self.size).config(config);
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
        tokio::spawn(report(fleet.clone()));
        Ok(fleet.shutdown_on_signal().await?)
    }
}

async fn report(fleet: Fleet) {
    while let Ok(status) = fleet.send(GetStatus).await {
        let capped = status.backing_off.iter().filter(|row| row.streak >= STREAK_AT_CAP).count();
        let at_cap = capped + status.instances.len() == status.rows_listed;
        let (builds, warnings) = (BUILDS.load(Relaxed), WARNINGS.load(Relaxed));
        let last_pass = UNIX_EPOCH + Duration::from_micros(LAST_PASS.load(Relaxed));
        say(&Report { at: SystemTime::now(), at_cap, builds, warnings, last_pass });
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
