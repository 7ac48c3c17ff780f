//! A replica with the default settings, whose passes do nothing but succeed or fail.

use std::time::{Duration, SystemTime};

use pgfleet::{BoxError, Fleet, GetStatus, Kind};
use serde::{Deserialize, Serialize};

use crate::process::say;

/// The waits are 1, 2, 4, 8 and 16 s, and then the cap of 30 s.
const STREAK_AT_CAP: u32 = 6;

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
}

/// Sent when the replica has started, and then every second.
#[derive(Serialize, Deserialize)]
pub struct Report {
    pub at: SystemTime,
    /// Whether every row that it does not hold waits at the backoff's cap.
    pub at_cap: bool,
}

impl Replica {
    pub async fn run(self) -> Result<(), BoxError> {
        let builder =
            Fleet::builder(self.url).name(self.name).schema(self.schema).listen(self.listen);
        let mut builder = builder.scope(self.scope).relative_size(self.size);
        let fails = self.fails;
        let pass = move |_| async move { if fails { Err("it failed".into()) } else { Ok(()) } };
        for name in self.kinds {
            let kind = self.max_weight.into_iter().fold(Kind::new(name), Kind::max_weight);
            builder = builder.worker_fn(kind, pass);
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
        say(&Report { at: SystemTime::now(), at_cap });
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
