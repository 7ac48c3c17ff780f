//! A replica that runs each row under a pg_lease lease and ticks it once a second.
//!
//! It takes its name and the number of rows as arguments, and answers each line on standard input
//! with its counts, as the benchmark's own replica does.

use std::error::Error;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use pg_lease::{LeaseContext, LeaseLooper, LeaseLooperOptions};
use sqlx::postgres::PgPoolOptions;
use tokio::io::{AsyncBufReadExt, BufReader, stdin};
use tokio::time::{MissedTickBehavior, interval};

type BoxError = Box<dyn Error + Send + Sync>;

/// One failed heartbeat ends a pg_lease lease, so a third heartbeat within the TTL would buy nothing.
const OPTIONS: LeaseLooperOptions = LeaseLooperOptions {
    loop_interval: Duration::from_secs(30),
    loop_interval_jitter: Duration::ZERO,
    lease_duration: Duration::from_secs(30),
    lease_heartbeat_interval: Duration::from_secs(15),
};

static TICKS: AtomicU64 = AtomicU64::new(0);
static RUNNING: AtomicU64 = AtomicU64::new(0);

struct Running;

impl Drop for Running {
    fn drop(&mut self) {
        RUNNING.fetch_sub(1, Relaxed);
    }
}

async fn run_row(_: LeaseContext, (): ()) -> Result<(), BoxError> {
    RUNNING.fetch_add(1, Relaxed);
    let _running = Running;
    let mut ticks = interval(Duration::from_secs(1));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    loop {
        ticks.tick().await;
        TICKS.fetch_add(1, Relaxed);
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let [_, name, rows] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: pgfleet-bench-peer NAME ROWS".into());
    };
    // By default sqlx would add a round trip to every statement, to test the connection.
    let pool = PgPoolOptions::new().max_connections(10).test_before_acquire(false);
    let pool = pool.connect(&std::env::var("PGFLEET_BENCH_URL")?).await?;
    for row in 0..rows.parse::<u64>()? {
        let lease = format!("row-{row}");
        LeaseLooper::new(lease, run_row, name.clone(), pool.clone(), OPTIONS, ()).start().await?;
    }
    let mut requests = BufReader::new(stdin()).lines();
    while requests.next_line().await?.is_some() {
        println!(r#"{{"ticks":{},"running":{}}}"#, TICKS.load(Relaxed), RUNNING.load(Relaxed));
    }
    std::process::exit(0)
}
