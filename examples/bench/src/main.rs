//! pgfleet's benchmark. docs/benchmarks.md describes the method, and `scripts/bench` runs it.

mod cases;
mod chart;
mod mailbox;
mod meter;
mod os;
mod process;
mod replica;
mod report;
mod server;
mod size;

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand, ValueEnum};

use crate::report::Report;
use crate::size::Size;

/// Measures pgfleet on throwaway Postgres servers. Fails if a figure misses its "must", or, where
/// docs/benchmarks.md reports that miss, if it is 15% worse than reported there.
#[derive(Parser)]
#[command(name = "scripts/bench")]
struct Arguments {
    /// The cases to run [default: all but churn]
    cases: Vec<Case>,
    /// Runs tiny cases, churn included, and only checks that they work
    #[arg(long)]
    quick: bool,
    /// Shortens each idle window to this many seconds, which leaves out the five-minute audit
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(30..=100))]
    window: Option<u64>,
    /// The folder for results.json, results.md and idle-cpu.svg
    #[arg(long, default_value = "target/bench")]
    out: PathBuf,
    /// The pg_lease replica to compare with, which scripts/bench builds
    #[arg(long, hide = true)]
    peer: Option<PathBuf>,
    #[command(subcommand)]
    child: Option<Child>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Case {
    /// What idle fleets cost Postgres, beside pg_lease (14 minutes)
    Idle,
    /// Starting 100,000 rows, and handing a third of them over
    Scale,
    /// Starting 1,000,000 hourly rows, their idle cost, and a handoff (9 minutes, 4 GB)
    Million,
    /// The memory of a replica that holds none of 2,000 large configs
    Configs,
    /// What 1,000 idle cursors on one table cost Postgres
    Cursors,
    /// 10,000 schedules that are due in the same second (5 minutes)
    Schedules,
    /// The statements that one Declare costs 60 replicas (5 minutes)
    Declare,
    /// CPU, memory and lateness of 100,000 rows in one process
    Ticks,
    /// Fenced transactions against unfenced ones
    Fence,
    /// The time from a wake to its tick, and its cost to 32 writers
    Wake,
    /// A cursor on one transaction of 1,000,000 rows, against one of 100,000
    Drain,
    /// Asks, fenced answers, backlogs, and what mail costs the other replicas (6 minutes)
    Mail,
    /// `status`, `check` and the dashboard at 100,000 and 1,000,000 rows (10 minutes, 4 GB)
    Seeing,
    /// The pages that each statement reads at 100,000 rows, whatever the statistics
    Plans,
    /// Whether memory and tables level off under constant change (20 minutes)
    Churn,
}

#[derive(Subcommand)]
enum Child {
    #[command(hide = true)]
    Replica { name: String, role: String },
}

#[tokio::main]
async fn main() -> Result<()> {
    let Arguments { mut cases, quick, window, out, peer, child } = Arguments::parse();
    if let Some(Child::Replica { name, role }) = child {
        return replica::run(&name, serde_json::from_str(&role)?).await;
    }
    ensure!(cfg!(target_os = "linux"), "the benchmark reads /proc, so it needs Linux");
    if cases.is_empty() {
        cases.extend(Case::value_variants().iter().filter(|&&case| quick || case != Case::Churn));
    }
    let size = if quick { Size::QUICK } else { Size::FULL };
    let size = &Size { idle_window: window.map_or(size.idle_window, Duration::from_secs), ..size };
    fs::create_dir_all(&out).with_context(|| format!("cannot create {}", out.display()))?;

    let (mut report, began, mut failed) = (Report::default(), Instant::now(), Vec::new());
    report.machine = machine(size).await?;
    for case in cases {
        eprintln!("==> {case:?}, at {} s", began.elapsed().as_secs());
        let outcome = match case {
            Case::Idle => cases::idle::run(size, peer.as_deref(), &mut report).await,
            Case::Scale => cases::scale::run(size, &mut report).await,
            Case::Million => cases::million::run(size, &mut report).await,
            Case::Configs => cases::configs::run(size, &mut report).await,
            Case::Cursors => cases::cursors::run(size, &mut report).await,
            Case::Schedules => cases::schedules::run(size, &mut report).await,
            Case::Declare => cases::declare::run(size, &mut report).await,
            Case::Ticks => cases::ticks::run(size, &mut report).await,
            Case::Fence => cases::fence::run(size, &mut report).await,
            Case::Wake => cases::wake::run(size, &mut report).await,
            Case::Drain => cases::drain::run(size, &mut report).await,
            Case::Mail => cases::mail::run(size, &mut report).await,
            Case::Seeing => cases::seeing::run(size, &mut report).await,
            Case::Plans => cases::plans::run(size, &mut report).await,
            Case::Churn => cases::churn::run(size, &mut report).await,
        };
        if let Err(error) = outcome {
            eprintln!("{case:?} failed: {error:#}");
            failed.push(case);
        }
        fs::write(out.join("results.json"), serde_json::to_string_pretty(&report)?)?;
        fs::write(out.join("results.md"), report.table())?;
        if !quick {
            eprintln!("{}", report.table());
        }
        if let Some(chart) = report.chart.take() {
            fs::write(out.join("idle-cpu.svg"), chart)?;
        }
    }
    eprintln!("Done in {} s. The results are in {}.", began.elapsed().as_secs(), out.display());
    if !quick {
        println!("\n{}\n\n{}", report.machine, report.table());
    }
    ensure!(failed.is_empty(), "these cases failed: {failed:?}");
    ensure!(quick || report.misses() == 0, "{} figures miss their must", report.misses());
    Ok(())
}

async fn machine(size: &Size) -> Result<String> {
    let server = server::Server::start(size).await?;
    let version: String = server.client.query_one("SHOW server_version", &[]).await?.get(0);
    Ok(format!("{}, Postgres {version}", os::hardware()?))
}
