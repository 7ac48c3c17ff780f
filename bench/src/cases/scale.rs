//! Starting many rows at once, and handing a third of them over.
//!
//! The clock starts before one `Declare::many` to three running replicas, and stops when every row has ticked.
//! Then one replica shuts down, and the clock runs until the other two have claimed its rows, and until they have
//! ticked them. Both waits for a tick include the start window of 1 s. All the running rows keep ticking
//! meanwhile, on the same cores.
//!
//! On two cores, the start of 100,000 rows takes 2.5 s of CPU in Postgres and 1.5 s in the replicas. The
//! declaration alone takes 1.2 s, and the start window 1 s. The handoff takes 0.8 s of CPU in Postgres and as much
//! in the replicas, which keep the other rows ticking. Of the statements' time, 47% goes to claiming, 33% to
//! releasing, and 8% to reading the claims back.

use std::time::Instant;

use anyhow::{Context, Result};

use crate::process::{Process, until_held, until_running};
use crate::replica::{Request, Role};
use crate::report::{Figure, Report, SECONDS, Unit, count, ratios};
use crate::server::{CpuTimes, Server, declare};
use crate::size::Size;

/// Declares `rows` to three running replicas, and returns the seconds until each has ticked.
async fn start(size: &Size, server: &Server, rows: u64) -> Result<(Vec<Process>, f64)> {
    let mut replicas =
        Process::replicas(server.url(), 3, &Role::Idle { claim_retry: None }).await?;
    let control = server.control().await?;
    let (began, cpu) = (Instant::now(), CpuTimes::read(server, &replicas)?);
    control.send(declare(rows, size.poll_rate)).await?;
    let declared = began.elapsed();
    until_running(&mut replicas, rows).await?;
    let ticked = began.elapsed();
    let cpu = cpu.since(server, &replicas)?;
    control.shutdown().await?;
    eprintln!(
        "{} rows: declared in {declared:.2?}, ticking after {ticked:.2?}; {cpu}",
        count(rows)
    );
    Ok((replicas, ticked.as_secs_f64()))
}

/// Shuts one replica down, and returns the seconds until the others hold its rows, and until they
/// have ticked them.
async fn hand_over(server: &Server, mut replicas: Vec<Process>, rows: u64) -> Result<(f64, f64)> {
    let mut leaving = replicas.pop().context("no replica")?;
    let moving = leaving.ask(Request::Counts).await?.held;
    let (began, cpu) = (Instant::now(), CpuTimes::read(server, &replicas)?);
    let taken = async {
        until_held(&mut replicas, rows).await?;
        let held = began.elapsed();
        until_running(&mut replicas, rows).await?;
        anyhow::Ok((held, began.elapsed()))
    };
    let (_, (held, ticked)) = tokio::try_join!(leaving.ask(Request::Shutdown), taken)?;
    let cpu = cpu.since(server, &replicas)?;
    eprintln!(
        "{} rows handed over: held after {held:.2?}, ticking after {ticked:.2?}; {cpu}",
        count(moving)
    );
    Ok((held.as_secs_f64(), ticked.as_secs_f64()))
}

pub async fn run(size: &Size, report: &mut Report) -> Result<()> {
    let (rows, tenth) = (size.most_rows(), size.most_rows() / 10);
    let [mut small, mut large, mut held, mut ticked] = [const { Vec::new() }; 4];
    for _ in 0..size.repetitions {
        small.push(start(size, &Server::start(size).await?, tenth).await?.1);

        let server = Server::start(size).await?;
        let (replicas, seconds) = start(size, &server, rows).await?;
        large.push(seconds);
        report.detail("start", server.take_statements().await?)?;
        let seconds = hand_over(&server, replicas, rows).await?;
        held.push(seconds.0);
        ticked.push(seconds.1);
        report.detail("handoff", server.take_statements().await?)?;
    }
    let (rows, tenth, growth) = (count(rows), count(tenth), ratios(&large, &small));
    let name = format!("Declare, claim and first tick of {rows} rows");
    report.add(Figure::new(name, SECONDS, large).at_most(15.0))?;
    let name = format!("The same, against {tenth} rows");
    report.add(Figure::new(name, Unit::Suffix("×"), growth).at_most(12.0))?;
    let name = format!("Clean handoff of a third of {rows} rows, until all are claimed");
    report.add(Figure::new(name, SECONDS, held).beats_release(2.0))?;
    let ticked = Figure::new("The same, until all have ticked", SECONDS, ticked);
    report.add(ticked.at_most(5.0))
}
