//! Replicas inside the test's own process.

use std::time::Duration;

use pgfleet::{Builder, Fleet, GetStatus, ManagerConfig, Status};
use tokio_postgres::Client;
use tokio_postgres::types::FromSqlOwned;

use super::wait::eventually;

/// A replica with this name and a lease of `ttl`, which reconciles often so that tests are short.
pub fn replica(url: &str, name: &str, ttl: Duration) -> Builder {
    Fleet::builder(url).name(name).config(quick(ttl))
}

pub fn quick(ttl: Duration) -> ManagerConfig {
    ManagerConfig::default().instance_ttl(ttl).reconcile_interval(Duration::from_millis(200))
}

/// A TTL that no test outlasts.
pub const LONG: Duration = Duration::from_secs(300);

pub async fn status(fleet: &Fleet) -> Status {
    fleet.send(GetStatus).await.unwrap()
}

/// Waits until the replica runs exactly the rows with these keys, which are in sorted order.
pub async fn holds(fleet: &Fleet, keys: &[&str]) -> Status {
    let wanted = |status: &Status| {
        let mut held: Vec<_> = status.instances.iter().map(|instance| &instance.key).collect();
        held.sort();
        held == keys
    };
    eventually(&format!("a replica to hold {keys:?}"), async || status(fleet).await, wanted).await
}

/// The one value that `sql` selects.
pub async fn value<T: FromSqlOwned>(client: &Client, sql: &str) -> T {
    client.query_one(sql, &[]).await.unwrap_or_else(|error| panic!("{sql}: {error:?}")).get(0)
}
