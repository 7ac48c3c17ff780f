//! One replica: an app with one kind of worker.

use std::time::Duration;

use pgfleet::{BoxError, Event, Events, Fleet, ManagerConfig, Subscribe, Tick};
use serde::{Deserialize, Serialize};

use crate::process::say;

pub const KIND: &str = "count";
pub const CRASH_GRACE: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub struct Replica {
    pub url: String,
    pub schema: String,
    pub name: String,
}

impl Replica {
    pub async fn run(self) -> Result<(), BoxError> {
        let config = ManagerConfig::default()
            .crash_grace(CRASH_GRACE)
            .rebalance_delay(Duration::from_secs(7));
        let insert = format!("INSERT INTO {}.ledger VALUES ($1, $2, $3)", self.schema);
        let fleet = Fleet::builder(self.url)
            .name(self.name)
            .schema(self.schema)
            .config(config)
            .worker_fn(KIND, move |tick| count(tick, insert.clone()))
            .start()
            .await?;
        let reporting = tokio::spawn(report(fleet.send(Subscribe).await?));
        fleet.shutdown_on_signal().await?;
        Ok(reporting.await?)
    }
}

/// Adds the number after the row's checkpoint to the ledger. Nothing but the fence keeps a replica
/// that has lost the row from adding the same number as its successor.
async fn count(tick: Tick, insert: String) -> Result<(), BoxError> {
    let n = tick.checkpoint::<i64>().await?.unwrap_or(0) + 1;
    let tx = tick.transaction().await?;
    tx.execute(&insert, &[&tick.key(), &n, &tick.token()]).await?;
    tx.save_checkpoint(&n).await?;
    Ok(tx.commit().await?)
}

/// The events that the show prints.
#[derive(Serialize, Deserialize)]
pub enum News {
    Claimed { key: String },
    Declined { streak: u32, retry_in: Duration },
    Stopped { key: String, reason: String },
    Failed { key: String, error: String },
}

async fn report(mut events: Events) {
    while let Some(event) = events.recv().await {
        say(&match event {
            Event::Claimed { key, .. } => News::Claimed { key },
            Event::Declined { streak, retry_in, .. } => News::Declined { streak, retry_in },
            Event::Stopped { key, reason, .. } => News::Stopped { key, reason: reason.to_string() },
            Event::Failed { key, error, .. } => News::Failed { key, error },
            _ => continue,
        });
    }
}
