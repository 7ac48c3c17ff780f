//! Where rows run: labels, weights, ceilings, sick replicas and `Move`. The simulation checks the
//! timing; these tests check that the same rules hold on the real SQL.

mod balance;
mod ceilings;
mod labels;
mod limits;
mod locate;
mod many_kinds;
mod moves;
mod sickness;

use std::time::Duration;

use pgfleet::{Builder, Declare, DeclareMany, Fleet, Kind, RetryPolicy, Tick};
use tokio::time::sleep;
use tokio_postgres::Client;

use crate::support::db::TestDb;
use crate::support::fleet::{LONG, quick, replica, value};
use crate::support::wait::eventually_eq;

/// Balance waits for two renewals, so a test of it needs a short lease.
const TTL: Duration = Duration::from_secs(6);

/// A replica that balances within seconds, and retries a failed pass at once.
fn balancing(db: &TestDb, name: &str) -> Builder {
    let soon = Duration::from_millis(50);
    let config = quick(TTL).rebalance_delay(soon).tick_retry(RetryPolicy::new(soon, soon));
    Fleet::builder(db.url()).name(name).config(config)
}

/// A replica that no test lasts long enough to see balance.
fn steady(db: &TestDb, name: &str) -> Builder {
    replica(db.url(), name, LONG)
}

/// Starts a replica whose passes of this kind do nothing.
async fn idling(builder: Builder, kind: impl Into<Kind>) -> Fleet {
    builder.worker_fn(kind, async |_: Tick| Ok(())).start().await.unwrap()
}

/// Starts a replica on which each claim adds its token to its checkpoint.
async fn counting_starts(builder: Builder, kind: impl Into<Kind>) -> Fleet {
    let pass = async |tick: Tick| {
        let mut tokens = tick.checkpoint::<Vec<i64>>().await?.unwrap_or_default();
        if tokens.last() != Some(&tick.token()) {
            tokens.push(tick.token());
            let tx = tick.transaction().await?;
            tx.save_checkpoint(&tokens).await?;
            tx.commit().await?;
        }
        Ok(())
    };
    builder.worker_fn(kind, pass).start().await.unwrap()
}

/// Waits until the one checkpoint has counted so many claims.
async fn until_started(sql: &Client, times: i32) {
    let starts = "SELECT (SELECT jsonb_array_length(value) FROM pgfleet.checkpoint)";
    let look = async || value::<Option<i32>>(sql, starts).await;
    eventually_eq("the starts in the checkpoint", look, Some(times)).await;
}

/// So many rows of `sync`, whose keys are the prefix and a number.
fn rows(prefix: &str, count: usize, shape: impl Fn(Declare) -> Declare) -> DeclareMany {
    Declare::many((0..count).map(|n| shape(Declare::new("sync", format!("{prefix}{n}")))))
}

/// The texts that `select` gives in a column `line`, sorted, with commas between them.
async fn lines(sql: &Client, select: &str) -> String {
    let all =
        format!("SELECT coalesce(string_agg(line, ', ' ORDER BY line), '') FROM ({select}) s");
    value(sql, &all).await
}

async fn until(sql: &Client, select: &str, expected: &str) {
    eventually_eq(select, async || lines(sql, select).await, expected).await;
}

/// Each replica with the weight of `sync` that it holds.
const WEIGHTS: &str =
    "SELECT name || ' ' || coalesce(weight ->> 'sync', '0') AS line FROM pgfleet.replica";

/// Each row with its holders, or with why it waits.
const PLACES: &str = "
    SELECT concat_ws(' ', key, nullif(array_to_string(holders, '+'), ''), wait_reason) AS line
    FROM pgfleet.worker_state";

/// Each replica with the reasons for which it has released rows.
const RELEASES: &str = "
    SELECT DISTINCT replica || ' ' || reason AS line FROM pgfleet.history WHERE event = 'released'";

async fn claims(sql: &Client) -> i64 {
    value(sql, "SELECT count(*) FROM pgfleet.history WHERE event = 'claimed'").await
}

/// Asserts that no row is claimed for as long as balance would need to move one.
async fn stays_still(sql: &Client) {
    let before = claims(sql).await;
    sleep(TTL).await;
    assert_eq!(claims(sql).await, before, "{}", lines(sql, RELEASES).await);
}

async fn shut_down<const N: usize>(fleets: [Fleet; N]) {
    for fleet in fleets {
        fleet.shutdown().await.unwrap();
    }
}
