//! What a fleet costs Postgres when nothing changes.
//!
//! A fleet is started once, and measured from when every row ticks, the rows are spread evenly and every backoff
//! is at its cap. The three samples are consecutive windows of 100 s. Together they hold the audit that a replica
//! makes every five minutes. A median would drop the window with that audit, so the table also gives the mean.
//! Both must keep the limit, and the chart draws the mean.
//!
//! The light fleets run side by side, each on its own server: pgfleet at 990 rows (with the shipped backoff and
//! with a flat one) and at 9,630 rows (with 3 replicas and with 30), and pg_lease at 990 rows. Then pgfleet at
//! 100,000 rows runs alone. So does pg_lease at 9,630 rows, for windows of 30 s, its longest cycle.
//!
//! The reconcile is 44% of pgfleet's Postgres CPU, at 0.5 ms a call, and the other statements are 14%. The rest is
//! outside any statement: waking a backend, parsing, and the server's own processes.
//!
//! The ratio to pg_lease at 9,630 rows swings widely, as its two sides are measured one after the other.
//! peers/mod.rs has pg_lease's settings.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use serde::Serialize;
use tokio::time::sleep;

use crate::chart::{self, Series};
use crate::process::{AT_CAP, Process, ask_all, total, until, until_running};
use crate::replica::{Request, Role};
use crate::report::{Figure, Report, Unit, count, mean, ratios};
use crate::server::{Server, Statement, declare};
use crate::size::Size;

#[derive(Clone, Copy)]
enum System<'a> {
    Pgfleet,
    /// pgfleet, trying each declined row every second.
    Flat,
    Peer(&'a Path),
}

struct Idle {
    name: String,
    rows: u64,
    replicas: Vec<Process>,
    server: Server,
}

/// One sample of each figure for each window.
#[derive(Default, Serialize)]
struct Windows {
    name: String,
    rows: u64,
    /// The rows that each replica ran at the end.
    spread: Vec<u64>,
    cores: Vec<f64>,
    statements_per_replica: Vec<f64>,
    declines_per_row_and_standby: Vec<f64>,
    delivered: Vec<f64>,
    statements: Vec<Vec<Statement>>,
}

impl Idle {
    /// Returns once every row ticks, and every backoff is at its cap.
    async fn start(size: &Size, system: System<'_>, rows: u64, replicas: usize) -> Result<Self> {
        let server = Server::start(size).await?;
        let second = Duration::from_secs(1);
        let (name, processes) = match system {
            System::Pgfleet => {
                ("pgfleet", fleet(size, &server, rows, replicas, size.claim_retry).await?)
            }
            System::Flat => {
                let flat = size.claim_retry.map_or(second, |(base, _)| base);
                ("flat backoff", fleet(size, &server, rows, replicas, Some((flat, flat))).await?)
            }
            System::Peer(program) => {
                ("pg_lease", peers(size, &server, rows, replicas, program).await?)
            }
        };
        let name = format!("{name}, {} rows, {replicas} replicas", count(rows));
        eprintln!("{name}: settled");
        Ok(Self { name, rows, replicas: processes, server })
    }

    async fn measure(mut self, size: &Size, window: Duration) -> Result<Windows> {
        let mut windows = Windows { name: self.name, rows: self.rows, ..Windows::default() };
        let replicas = self.replicas.len() as f64;
        self.server.take_statements().await?;
        let mut read = async || {
            let ticks = total(&mut self.replicas, |counts| counts.ticks).await?;
            let at = Instant::now();
            let declined = total(&mut self.replicas, |counts| counts.declined).await?;
            anyhow::Ok((at, self.server.cpu()?, ticks, declined))
        };
        let mut last = read().await?;
        for _ in 0..size.repetitions {
            sleep(window).await;
            let (began, cpu, ticks, declined) = last;
            last = read().await?;
            let (elapsed, cpu, ticks, declined) =
                (last.0 - began, last.1.saturating_sub(cpu), last.2 - ticks, last.3 - declined);
            let statements = self.server.take_statements().await?;
            let calls: i64 = statements.iter().map(|statement| statement.calls).sum();
            ensure!(ticks > 0 && calls > 0 && !cpu.is_zero(), "{} did nothing", windows.name);

            let (seconds, cores) = (elapsed.as_secs_f64(), cpu.div_duration_f64(elapsed));
            let standing_by = self.rows as f64 * (replicas - 1.0);
            eprintln!("{}: {cores:.4} cores, {calls} statements in {seconds:.0} s", windows.name);
            windows.cores.push(cores);
            windows.statements_per_replica.push(calls as f64 / replicas / seconds);
            windows.declines_per_row_and_standby.push(declined as f64 / standing_by / seconds);
            windows.delivered.push(size.delivered(ticks, self.rows, elapsed));
            windows.statements.push(statements);
        }
        let counts = ask_all(&mut self.replicas, Request::Counts).await?;
        windows.spread = counts.iter().map(|counts| counts.running).collect();
        Ok(windows)
    }
}

pub async fn fleet(
    size: &Size,
    server: &Server,
    rows: u64,
    replicas: usize,
    claim_retry: Option<(Duration, Duration)>,
) -> Result<Vec<Process>> {
    let mut processes =
        Process::replicas(server.url(), replicas, &Role::Idle { claim_retry }).await?;
    server.declare(declare(rows, size.poll_rate)).await?;
    until_running(&mut processes, rows).await?;
    until("the rows are spread evenly and every backoff is at its cap", async || {
        sleep(size.poll_rate * 2).await;
        Ok(ask_all(&mut processes, Request::Backoff).await?.iter().all(|counts| {
            counts.running.abs_diff(rows / replicas as u64) <= 1
                && counts.least_streak >= Some(AT_CAP)
        }))
    })
    .await?;
    Ok(processes)
}

async fn peers(
    size: &Size,
    server: &Server,
    rows: u64,
    replicas: usize,
    program: &Path,
) -> Result<Vec<Process>> {
    // Each of pg_lease's loops creates this table, and gives up if it loses that race.
    let table =
        "CREATE TABLE _pg_lease (name text PRIMARY KEY, worker_id text, held_until timestamptz)";
    server.client.batch_execute(table).await?;
    let start = |number| {
        Process::spawn(program, &[&format!("replica-{number}"), &rows.to_string()], server.url())
    };
    let mut processes = (0..replicas).map(start).collect::<Result<Vec<_>>>()?;
    until_running(&mut processes, rows).await?;
    sleep(size.peer_window / 2).await;
    Ok(processes)
}

/// Measures fleets in the same windows, each on a server of its own.
async fn side_by_side(
    size: &Size,
    window: Duration,
    fleets: &[(System<'_>, u64, usize)],
) -> Result<Vec<Windows>> {
    let start = |&(system, rows, replicas)| Idle::start(size, system, rows, replicas);
    let fleets = try_join_all(fleets.iter().map(start)).await?;
    try_join_all(fleets.into_iter().map(|fleet| fleet.measure(size, window))).await
}

fn figure(name: String, unit: Unit, samples: &[f64]) -> Figure {
    Figure::new(name, unit, samples).with_mean(mean(samples))
}

fn ratio(name: String, unit: Unit, above: &[f64], below: &[f64]) -> Figure {
    Figure::new(name, unit, ratios(above, below)).with_mean(mean(above) / mean(below))
}

pub async fn run(size: &Size, peer: Option<&Path>, report: &mut Report) -> Result<()> {
    let [few, more, most] = size.rows;
    let mut light = vec![
        (System::Pgfleet, few, 3),
        (System::Pgfleet, more, 3),
        (System::Pgfleet, more, size.many_replicas),
        (System::Flat, few, 3),
    ];
    light.extend(peer.map(|peer| (System::Peer(peer), few, 3)));
    let mut light = side_by_side(size, size.idle_window, &light).await?;
    let mut theirs = light.split_off(4);
    let [small, medium, wide, flat] = light.try_into().ok().context("four fleets")?;
    let mut large = None;
    if size.has_slow_figures {
        let fleet = Idle::start(size, System::Pgfleet, most, 3).await?;
        large = Some(fleet.measure(size, size.idle_window).await?);
    }
    if let Some(peer) = peer {
        let fleet = Idle::start(size, System::Peer(peer), more, 3).await?;
        theirs.push(fleet.measure(size, size.peer_window).await?);
    }

    let ours: Vec<_> = [&small, &medium].into_iter().chain(&large).collect();
    let all: Vec<_> = ours.iter().copied().chain([&wide, &flat]).chain(&theirs).collect();
    report.detail("idle", &all)?;
    for fleet in &ours {
        let name = format!("Idle statements a second per replica, {} rows", count(fleet.rows));
        report.add(figure(name, Unit::Plain, &fleet.statements_per_replica).at_most(5.0))?;
    }
    for fleet in ours.iter().copied().chain([&wide]).chain(&theirs) {
        report.add(figure(
            format!("Idle Postgres cores: {}", fleet.name),
            Unit::Plain,
            &fleet.cores,
        ))?;
    }
    for ((ours, theirs), must) in ours.iter().zip(&theirs).zip([8.0, 65.0]) {
        let name = format!("Idle Postgres CPU against pg_lease, {} rows", count(ours.rows));
        let share = ratio(name, Unit::Fraction, &ours.cores, &theirs.cores);
        report.add(share.at_most(1.0 / must))?;
    }
    if let Some(large) = &large {
        let name = format!("Idle Postgres CPU, {} rows against {}", count(most), count(few));
        let growth = ratio(name, Unit::Suffix("×"), &large.cores, &small.cores);
        report.add(growth.at_most(3.0))?;
    }
    let name = format!("Idle Postgres CPU per replica, {} replicas against 3", size.many_replicas);
    let per_three: Vec<_> =
        wide.cores.iter().map(|cores| cores * 3.0 / size.many_replicas as f64).collect();
    report.add(ratio(name, Unit::Suffix("×"), &per_three, &medium.cores).at_most(1.5))?;

    let name = "Declined reads per row and standby, against a flat 1 s".into();
    let (shipped, flat) = (&small.declines_per_row_and_standby, &flat.declines_per_row_and_standby);
    report.add(ratio(name, Unit::Fraction, shipped, flat).at_most(1.0 / 25.0))?;

    let least =
        |window: usize| all.iter().map(|fleet| fleet.delivered[window]).fold(f64::MAX, f64::min);
    let least: Vec<_> = (0..size.repetitions).map(least).collect();
    let name = "Ticks delivered by the worst idle fleet".into();
    report.add(figure(name, Unit::Suffix("%"), &least).at_least(99.0))?;

    let point = |fleet: &Windows| (fleet.rows, mean(&fleet.cores));
    let series = [
        Series { name: "pg_lease", colour: "#b3540a", points: theirs.iter().map(point).collect() },
        Series {
            name: "pgfleet",
            colour: "#1763a6",
            points: ours.into_iter().map(point).collect(),
        },
    ];
    report.chart = Some(chart::draw(size.rows, &series));
    Ok(())
}
