//! What empty ticks cost the process that runs them.
//!
//! One process runs 100,000 rows, and its CPU time over 10 s is divided by its ticks. The floor is a process with
//! one tokio task and one `interval` for each row. Lateness runs from a tick's deadline to the start of its pass.
//! Peak memory is the process's highest resident size, start-up included.
//!
//! Each tick crosses from the library's thread to the app's runtime and back. Most of the time goes to cache
//! misses on the actor, its mailbox and its claim, and then to the job's tokio task.

use std::slice;
use std::time::Instant;

use anyhow::{Context, Result};
use tokio::time::sleep;

use crate::os;
use crate::process::{Process, until_running};
use crate::replica::{Request, Role};
use crate::report::{Figure, Report, Unit, count, ratios};
use crate::server::{Server, declare};
use crate::size::Size;

#[derive(Default)]
struct Samples {
    micros: Vec<f64>,
    peak_mb: Vec<f64>,
    lateness_ms: Vec<f64>,
    delivered: Vec<f64>,
}

impl Samples {
    async fn take(&mut self, size: &Size, name: &str, mut process: Process) -> Result<()> {
        until_running(slice::from_mut(&mut process), size.most_rows()).await?;
        sleep(size.poll_rate * 2).await;
        let before = process.ask(Request::Lateness).await?;
        let (began, cpu) = (Instant::now(), os::cpu(process.pid)?);
        sleep(size.busy_window * 2).await;
        let after = process.ask(Request::Lateness).await?;
        let (elapsed, cpu) = (began.elapsed(), os::cpu(process.pid)?.saturating_sub(cpu));

        let ticks = after.ticks - before.ticks;
        let micros = cpu.as_secs_f64() * 1e6 / ticks as f64;
        let lateness = after.lateness_p99_ms.context("no tick reported its lateness")?;
        let peak = os::peak_mb(process.pid)?;
        eprintln!("{name}: {micros:.2} µs a tick, p99 {lateness} ms late, {peak:.0} MB");
        self.micros.push(micros);
        self.peak_mb.push(peak);
        self.lateness_ms.push(lateness);
        self.delivered.push(size.delivered(ticks, size.most_rows(), elapsed));
        Ok(())
    }
}

pub async fn run(size: &Size, report: &mut Report) -> Result<()> {
    let (rows, poll_rate) = (size.most_rows(), size.poll_rate);
    let (mut ours, mut bare) = (Samples::default(), Samples::default());
    for _ in 0..size.repetitions {
        let process = Process::replica("", "bare", &Role::Bare { rows, poll_rate }).await?;
        bare.take(size, "bare tasks", process).await?;

        let server = Server::start(size).await?;
        server.declare(declare(rows, poll_rate)).await?;
        let role = Role::Idle { claim_retry: None };
        ours.take(size, "pgfleet", Process::replica(server.url(), "only", &role).await?).await?;
    }
    let (micros, millis) = (Unit::Suffix(" µs"), Unit::Suffix(" ms"));
    let times = ratios(&ours.micros, &bare.micros);
    let figures = [
        Figure::new(
            format!("CPU per empty tick, {} rows in one process", count(rows)),
            micros,
            ours.micros,
        ),
        Figure::new("CPU per tick of bare tokio tasks", micros, bare.micros),
        Figure::new("CPU per empty tick, against bare tasks", Unit::Suffix("×"), times)
            .at_most(3.0),
        Figure::new("Peak memory of that process", Unit::Suffix(" MB"), ours.peak_mb)
            .at_most(400.0),
        Figure::new("Its lateness, p99", millis, ours.lateness_ms).at_most(50.0),
        Figure::new("Lateness of bare tasks, p99", millis, bare.lateness_ms),
        Figure::new("Ticks delivered by that process", Unit::Suffix("%"), ours.delivered)
            .at_least(99.0),
    ];
    figures.into_iter().try_for_each(|figure| report.add(figure))
}
