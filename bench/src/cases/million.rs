//! A million hourly rows: starting them, their cost between ticks, and handing a third of them over.
//!
//! One `INSERT` declares 1,000,000 hourly rows to three running replicas, and the clock runs from its commit
//! until all are claimed. When every first tick is stored, the tables are vacuumed, and three idle windows follow
//! as in `idle`. Peak memory is the highest resident size up to then. Then one replica shuts down, and the clock
//! runs until the other two hold every row. Each of the two times is measured once.
//!
//! A replica's memory is about 1.2 KB for each instance, of which 740 bytes are the actor with its actix context
//! and mailbox. Each row takes another 64 bytes on every replica. While idle, each replica's audit adds about
//! 1 s of CPU every five minutes.
//!
//! Both cores are full during the start, about half of it in Postgres. Of the statements' time, 41% goes to
//! claiming, 33% to storing first ticks, and 9% to listing the rows on each replica. No function of the replicas
//! takes over a twelfth of theirs. The handoff is two thirds Postgres: 42% claiming and 36% releasing.

use std::time::Instant;

use anyhow::{Context, Result};
use tokio::time::sleep;

use crate::os;
use crate::process::{Process, until_held, until_running};
use crate::replica::{KIND, Request, Role};
use crate::report::{Figure, Report, SECONDS, Unit, count, mean};
use crate::server::{CpuTimes, Server};
use crate::size::Size;

pub async fn run(size: &Size, report: &mut Report) -> Result<()> {
    let (rows, server) = (size.most_rows() * 10, Server::start(size).await?);
    let role = Role::Idle { claim_retry: size.claim_retry };
    let mut replicas = Process::replicas(server.url(), 3, &role).await?;
    start(&server, &mut replicas, rows, report).await?;
    server.until_runs_are_stored(rows, size.poll_rate).await?;
    // Autovacuum would do this once, some time in the first minutes.
    server.client.batch_execute("VACUUM ANALYZE").await?;
    server.client.batch_execute("CHECKPOINT").await?;
    if size.has_slow_figures {
        idle(size, &server, &replicas, report).await?;
    }
    let peaks = replicas.iter().map(|replica| os::peak_mb(replica.pid));
    let peaks = peaks.collect::<Result<Vec<_>>>()?;
    let memory = Figure::new("Peak memory of a replica", Unit::Suffix(" MB"), peaks);
    report.add(memory.at_most(500.0))?;
    hand_over(&server, replicas, rows, report).await
}

async fn start(
    server: &Server,
    replicas: &mut [Process],
    rows: u64,
    report: &mut Report,
) -> Result<()> {
    // In one transaction, so that no row is claimed before the clock starts.
    let insert = format!(
        "INSERT INTO pgfleet.worker (kind, key, poll_rate)
         SELECT '{KIND}', 'row-' || n, '1 hour' FROM generate_series(1, {rows}) AS n"
    );
    server.client.batch_execute(&insert).await?;
    let (began, cpu) = (Instant::now(), CpuTimes::read(server, replicas)?);
    until_held(replicas, rows).await?;
    let held = began.elapsed();
    eprintln!("claimed in {held:.1?}; {}", cpu.since(server, replicas)?);
    report.detail("million, start", server.take_statements().await?)?;
    let name = format!("{} hourly rows, from declared to all claimed", count(rows));
    let start = Figure::new(name, SECONDS, [held.as_secs_f64()]);
    report.add(start.beats_release(2.0))?;
    until_running(replicas, rows).await
}

async fn idle(
    size: &Size,
    server: &Server,
    replicas: &[Process],
    report: &mut Report,
) -> Result<()> {
    // Each row has one more look-up after the last change of the members.
    sleep(size.peer_window).await;
    let windows = server.measure(size.repetitions, size.idle_window).await?;
    report.detail("million, idle", &windows.statements)?;
    let each: Vec<_> = windows.calls.iter().map(|calls| calls / replicas.len() as f64).collect();
    let name = "Between their ticks: statements a second per replica";
    let statements = Figure::new(name, Unit::Plain, &*each).with_mean(mean(&each));
    report.add(statements.at_most(2.0))?;
    let cores = Figure::new("Between their ticks: Postgres cores", Unit::Plain, &*windows.cores);
    report.add(cores.with_mean(mean(&windows.cores)).at_most(0.05))
}

async fn hand_over(
    server: &Server,
    mut replicas: Vec<Process>,
    rows: u64,
    report: &mut Report,
) -> Result<()> {
    let mut leaving = replicas.pop().context("no replica")?;
    let (began, cpu) = (Instant::now(), CpuTimes::read(server, &replicas)?);
    let taken = async { until_held(&mut replicas, rows).await.map(|()| began.elapsed()) };
    let (_, held) = tokio::try_join!(leaving.ask(Request::Shutdown), taken)?;
    eprintln!("handed over in {held:.1?}; {}", cpu.since(server, &replicas)?);
    report.detail("million, handoff", server.take_statements().await?)?;
    let name = "From one replica's shutdown until all are claimed again";
    let handoff = Figure::new(name, SECONDS, [held.as_secs_f64()]);
    report.add(handoff.beats_release(2.0))
}
