//! What declaring one row costs a fleet of many replicas.
//!
//! Ten rows are declared to 60 replicas, one every 3 s. The figure is the statements from the first declaration
//! until 30 s after the last, less those of an idle fleet in the same time, divided by ten.

use std::time::Instant;

use anyhow::Result;
use pgfleet::Declare;
use tokio::time::sleep;

use crate::process::{Process, until_running};
use crate::replica::{KIND, Role};
use crate::report::{Figure, Report, Unit};
use crate::server::{HOUR, Server, key};
use crate::size::Size;

/// The rows that are declared in one repetition, one at a time.
const DECLARATIONS: u32 = 10;

pub async fn run(size: &Size, report: &mut Report) -> Result<()> {
    let (members, server) = (size.many_replicas * 2, Server::start(size).await?);
    let role = Role::Idle { claim_retry: size.claim_retry };
    let mut replicas = Process::replicas(server.url(), members, &role).await?;
    let control = server.control().await?;
    let (gap, mut rows, mut costs) = (size.poll_rate * 3, 0, Vec::new());
    sleep(size.busy_window).await;
    for _ in 0..size.repetitions {
        let idle_rate = server.measure(1, size.peer_window).await?.calls[0];
        let began = Instant::now();
        for _ in 0..DECLARATIONS {
            control.send(Declare::new(KIND, key(rows)).poll_rate(HOUR)).await?;
            rows += 1;
            sleep(gap).await;
        }
        // The other replicas' retries of these rows count too, until their backoff is at its cap.
        sleep(size.peer_window).await;
        let statements = server.take_statements().await?;
        let calls: i64 = statements.iter().map(|statement| statement.calls).sum();
        let extra = calls as f64 - idle_rate * began.elapsed().as_secs_f64();
        costs.push(extra / f64::from(DECLARATIONS));
        report.detail("declare", statements)?;
        until_running(&mut replicas, rows).await?;
    }
    control.shutdown().await?;
    let name = format!("Statements that one `Declare` costs, {members} replicas");
    report.add(Figure::new(name, Unit::Plain, costs).at_most(150.0))
}
