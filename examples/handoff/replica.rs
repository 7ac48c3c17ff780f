//! A replica with the default settings, whose passes do nothing.

use std::time::{Duration, SystemTime};

use pgfleet::{BoxError, Fleet, GetStatus};
use serde::{Deserialize, Serialize};

use crate::process::say;

/// The waits are 1, 2, 4, 8 and 16 s, and then the cap of 30 s.
const STREAK_AT_CAP: u32 = 6;

#[derive(Clone, Serialize, Deserialize)]
pub struct Replica {
    pub url: String,
    pub schema: String,
    pub name: String,
    pub kinds: Vec<String>,
    pub listen: bool,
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
        let builder =
            self.kinds.iter().fold(builder, |b, kind| b.worker_fn(kind, async |_| Ok(())));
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
