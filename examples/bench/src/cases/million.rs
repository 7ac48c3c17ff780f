//! A million hourly rows: starting them, their cost between ticks, and handing a third of them over.

use std::time::Instant;

use anyhow::{Context, Result};
use pgfleet::Declare;
use tokio::time::sleep;

use crate::os;
use crate::process::{Process, until_held, until_running};
use crate::replica::{KIND, Request, Role};
use crate::report::{Figure, Report, Unit, count, mean};
use crate::server::{CpuTimes, HOUR, Server, key};
use crate::size::Size;

const SECONDS: Unit = Unit::Suffix(" s");

pub async fn run(size: &Size, report: &mut Report) -> Result<()> {
    let (rows, server) = (size.most_rows() * 10, Server::start(size).await?);
    let role = Role::Idle { claim_retry: size.claim_retry };
    let mut replicas = Process::replicas(server.url(), 3, &role).await?;
    start(size, &server, &mut replicas, rows, report).await?;
    idle(size, &server, &replicas, report).await?;
    hand_over(&server, replicas, rows, report).await
}

async fn start(
    size: &Size,
    server: &Server,
    replicas: &mut [Process],
    rows: u64,
    report: &mut Report,
) -> Result<()> {
    let control = server.control().await?;
    let (began, cpu) = (Instant::now(), CpuTimes::read(server, replicas)?);
    for first in (0..rows).step_by(size.most_rows().try_into()?) {
        let row = |row| Declare::new(KIND, key(row)).poll_rate(HOUR);
        control.send(Declare::many((first..first + size.most_rows()).map(row))).await?;
    }
    let declared = began.elapsed();
    until_held(replicas, rows).await?;
    let held = began.elapsed();
    eprintln!(
        "declared in {declared:.1?}, held after {held:.1?}; {}",
        cpu.since(server, replicas)?
    );
    control.shutdown().await?;
    report.detail("million, start", server.take_statements().await?)?;

    let name =
        format!("{} hourly rows: from the last declaration until all are claimed", count(rows));
    let claimed = Figure::new(name, SECONDS, [(held - declared).as_secs_f64()]);
    report.add(claimed.at_most(45.0, Some(20.0)))?;
    report.add(Figure::new(
        "The same, from the first declaration",
        SECONDS,
        [held.as_secs_f64()],
    ))?;
    until_running(replicas, rows).await
}

async fn idle(
    size: &Size,
    server: &Server,
    replicas: &[Process],
    report: &mut Report,
) -> Result<()> {
    // The backoffs reach their cap, and the first ticks are reported.
    sleep(size.peer_window * 2).await;
    // Autovacuum would do this once, some time in the first minutes.
    server.client.batch_execute("VACUUM ANALYZE").await?;
    let windows = server.measure(size.repetitions, size.idle_window).await?;
    report.detail("million, idle", &windows.statements)?;
    let each: Vec<_> = windows.calls.iter().map(|calls| calls / replicas.len() as f64).collect();
    let name = "Between their ticks: statements a second per replica";
    let statements = Figure::new(name, Unit::Plain, &*each).with_mean(mean(&each));
    report.add(statements.at_most(2.0, Some(2.0)))?;
    let cores = Figure::new("Between their ticks: Postgres cores", Unit::Plain, &*windows.cores);
    report.add(cores.with_mean(mean(&windows.cores)).at_most(0.05, Some(0.01)))?;

    let peaks = replicas.iter().map(|replica| os::peak_mb(replica.pid));
    let peaks = peaks.collect::<Result<Vec<_>>>()?;
    let memory = Figure::new("Peak memory of a replica", Unit::Suffix(" MB"), peaks);
    report.add(memory.at_most(600.0, Some(400.0)))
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
    report.add(Figure::new(name, SECONDS, [held.as_secs_f64()]).at_most(20.0, Some(8.0)))
}
