//! What the tests of schedules and cursors share.

use std::time::Duration;

use pgfleet::{Fleet, Kind, RetryPolicy};
use tokio_postgres::Client;

use super::fleet::{status, value};
use super::wait::eventually;

pub const FAST: Duration = Duration::from_millis(20);

/// A kind that retries a failed pass at once.
pub fn eager(name: &str) -> Kind {
    Kind::new(name).tick_retry(RetryPolicy::new(FAST, FAST * 2)).start_window(Duration::ZERO)
}

/// Waits until each of the replica's rows has run this many more whole passes.
pub async fn ticks_pass(fleet: &Fleet, passes: u64) {
    let before = eventually("a claim", async || status(fleet).await.instances, |i| !i.is_empty());
    for instance in before.await {
        let ticks = async || {
            let now = status(fleet).await.instances;
            now.iter().find(|now| now.token == instance.token).map(|now| now.ticks)
        };
        eventually("more ticks", ticks, |&ticks| ticks > Some(instance.ticks + passes)).await;
    }
}

/// Waits until the row with this key is failing for this reason, and returns the whole error.
pub async fn fails_with(sql: &Client, key: &str, reason: &str) -> String {
    let look = format!(
        "SELECT coalesce(max(last_error), '') FROM pgfleet.worker_state
         WHERE key = '{key}' AND state = 'failing'"
    );
    let error = async || value::<String>(sql, &look).await;
    eventually(&format!("{key} to fail with {reason:?}"), error, |e| e.contains(reason)).await
}

/// Suspends the row with this key, sets its checkpoint to an SQL expression, and resumes it.
pub async fn set_checkpoint(sql: &Client, key: &str, checkpoint: &str) {
    let suspend = "UPDATE pgfleet.worker SET suspended = $1 WHERE key = $2";
    sql.execute(suspend, &[&true, &key]).await.unwrap();
    let set = format!(
        "SELECT pgfleet.set_checkpoint(kind, key, {checkpoint}) FROM pgfleet.worker WHERE key = $1"
    );
    eventually(
        "the checkpoint to be set",
        async || sql.execute(&set, &[&key]).await,
        Result::is_ok,
    )
    .await
    .unwrap();
    sql.execute(suspend, &[&false, &key]).await.unwrap();
}
