//! pgfleet's benchmark. `scripts/bench` runs it, and docs/benchmarks.md has the main figures.
//!
//! Each case's module has its own method. In all of them, each fleet gets a throwaway Postgres on the same
//! machine, over TCP, with the default settings (`fsync`, `synchronous_commit` and autovacuum on) and
//! `pg_stat_statements` loaded. Unless a case says otherwise, there are three replicas with the default config,
//! each a process, and every row has an empty pass and a `poll_rate` of 1 s. Each figure is the median of three
//! samples, and a ratio divides the samples pair by pair.
//!
//! - Postgres CPU is the `schedstat` of the postmaster and all its children, to the nanosecond, plus the time of
//!   children that have exited, to 10 ms. The benchmark's own session is left out.
//! - Statements are the top-level calls in `pg_stat_statements`. Most of pgfleet's are functions that run a few
//!   queries, which the CPU figure includes. The empty ping on the LISTEN connection, one every 10 s, is not
//!   counted.
//! - Ticks are counted in the pass, and compared with those that were due.
//! - Tries to claim and lateness come from the library's own metrics. The `metrics` feature is on in every case.
//!
//! A figure's *must* is the limit beyond which the run fails. After each case, `target/bench`
//! has `results.md` (the table), `results.json` (every sample, and the cost of each statement) and
//! `idle-cpu.svg`.
//!
//! `--short` cuts the idle windows to 30 s, so they miss the audit that a replica makes every five minutes. It
//! leaves out the idle fleets of 100,000 and 1,000,000 rows, the ten browsers, and `pgfleet workers --json`. In
//! `schedules`, it fires every 15 s.

mod cases;
mod chart;
mod comparison;
mod mailbox;
mod meter;
mod os;
mod peers;
mod process;
#[allow(dead_code)]
#[path = "../../tests/it/support/proxy.rs"]
mod proxy;
mod replica;
mod report;
mod scenarios;
mod server;
mod size;

use std::fs;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand, ValueEnum};

use crate::comparison::Other;
use crate::report::Report;
use crate::size::Size;

/// Measures pgfleet on throwaway Postgres servers. Fails if a figure misses its "must".
#[derive(Parser)]
#[command(name = "scripts/bench")]
struct Arguments {
    /// The cases to run [default: all but churn]
    cases: Vec<Case>,
    /// Runs tiny cases, and only checks that they work [default cases: all but handoff, placement, takeover and the peers]
    #[arg(long, conflicts_with = "short")]
    quick: bool,
    /// Runs the cases at full size, but without the longest waits and the figures that need them
    #[arg(long)]
    short: bool,
    /// Runs each case on this commit's library too, and shows the figures side by side
    #[arg(long, value_name = "COMMIT", requires = "other")]
    against: Option<String>,
    /// The benchmark that scripts/bench has built on that commit
    #[arg(long, hide = true)]
    other: Option<PathBuf>,
    /// Set in that benchmark, whose figures are neither shown nor judged
    #[arg(long, hide = true)]
    is_other: bool,
    /// The folder for results.json, results.md and idle-cpu.svg
    #[arg(long, default_value = "target/bench")]
    out: PathBuf,
    /// The pg_lease replica to compare with, which scripts/bench builds
    #[arg(long, hide = true)]
    peer: Option<PathBuf>,
    /// The folder in which scripts/bench has installed bench/node
    #[arg(long, hide = true)]
    node: Option<PathBuf>,
    #[command(subcommand)]
    child: Option<Child>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Case {
    /// What idle fleets cost Postgres, beside pg_lease (14 minutes)
    Idle,
    /// Starting 100,000 rows, and handing a third of them over
    Scale,
    /// From a SIGTERM to the last claim, with 1,000 rows
    Sigterm,
    /// Crashes, joins and restarts, with 1,000 rows (3 minutes)
    Handoff,
    /// Regions, weights, ceilings and failures (3 minutes)
    Placement,
    /// Takeovers with a `crash_grace` (2 minutes; needs PgBouncer)
    Takeover,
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
    /// Fenced transactions and passes with a checkpoint, against the same by hand
    Fence,
    /// The time from a wake to its tick, and its cost to 32 writers
    Wake,
    /// A cursor on one transaction of 1,000,000 rows, against one of 100,000
    Drain,
    /// An ask's time on a quiet fleet, and asks a second
    Asks,
    /// Mail with a fenced transaction for each
    Answers,
    /// Backlogs of mail, empty mailboxes, and what mail costs the other replicas (5 minutes)
    Mail,
    /// A timer's lateness, and 10,000 that are due at once
    #[cfg(feature = "newest-calls")]
    Timers,
    /// What 1,000,000 waiting timers or 2,000,000 retired rows cost an idle fleet (6 minutes)
    #[cfg(feature = "newest-calls")]
    Dormant,
    /// Asks and tells to rows that are not running yet
    #[cfg(feature = "newest-calls")]
    OnDemand,
    /// Tells with an idempotency key, against tells without
    #[cfg(feature = "newest-calls")]
    Keys,
    /// What `rows_from` costs on 100,000 unchanged rows
    #[cfg(feature = "newest-calls")]
    RowsFrom,
    /// Shared limits against a mock API, beside one hot row (6 minutes)
    #[cfg(feature = "newest-calls")]
    Limits,
    /// Mail in batches, against pg-boss (needs Node 22 or micromamba)
    #[cfg(feature = "newest-calls")]
    PgBoss,
    /// 10,000 schedules, against graphile-worker (5 minutes; needs Node 22 or micromamba)
    GraphileWorker,
    /// Draining an outbox, against PgQ (needs Debian's Postgres)
    Pgq,
    /// `status`, `check` and the dashboard at 100,000 and 1,000,000 rows (10 minutes, 4 GB)
    Seeing,
    /// The pages that each statement reads at 100,000 rows, whatever the statistics
    Plans,
    /// Migrating 1,000,000 rows from format 2
    Migration,
    /// Whether memory and tables level off under constant change (20 minutes)
    Churn,
}

impl Case {
    fn runs_by_default(self, quick: bool) -> bool {
        match self {
            Self::Churn => quick,
            // They wait for leases to expire and for rebalances, however few rows they have.
            Self::Handoff | Self::Placement | Self::Takeover => !quick,
            _ => !(quick && self.is_against_a_peer()),
        }
    }

    /// The other commit may have nothing to migrate or lack the calls, and a peer is a comparison already.
    fn runs_only_here(self) -> bool {
        match self {
            #[cfg(feature = "newest-calls")]
            Self::Timers
            | Self::Dormant
            | Self::OnDemand
            | Self::Keys
            | Self::RowsFrom
            | Self::Limits => true,
            other => other == Self::Migration || other.is_against_a_peer(),
        }
    }

    fn is_against_a_peer(self) -> bool {
        match self {
            #[cfg(feature = "newest-calls")]
            Self::PgBoss => true,
            other => matches!(other, Self::GraphileWorker | Self::Pgq),
        }
    }

    async fn run(self, size: &Size, arguments: &Arguments, report: &mut Report) -> Result<()> {
        let (peer, node) = (arguments.peer.as_deref(), arguments.node.as_deref());
        match self {
            Self::Idle => cases::idle::run(size, peer, report).await,
            Self::Scale => cases::scale::run(size, report).await,
            Self::Sigterm => scenarios::handoff::run_sigterm(size, report).await,
            Self::Handoff => scenarios::handoff::run(size, report).await,
            Self::Placement => scenarios::placement::run(size, report).await,
            Self::Takeover => scenarios::takeover::run(size, report).await,
            Self::Million => cases::million::run(size, report).await,
            Self::Configs => cases::configs::run(size, report).await,
            Self::Cursors => cases::cursors::run(size, report).await,
            Self::Schedules => cases::schedules::run(size, report).await,
            Self::Declare => cases::declare::run(size, report).await,
            Self::Ticks => cases::ticks::run(size, report).await,
            Self::Fence => cases::fence::run(size, report).await,
            Self::Wake => cases::wake::run(size, report).await,
            Self::Drain => cases::drain::run(size, report).await,
            Self::Asks => cases::mail::asks(size, report).await,
            Self::Answers => cases::mail::fenced_answers(size, report).await,
            Self::Mail => cases::mail::run(size, report).await,
            #[cfg(feature = "newest-calls")]
            Self::Timers => cases::life::timers::run(size, report).await,
            #[cfg(feature = "newest-calls")]
            Self::Dormant => cases::life::dormant::run(size, report).await,
            #[cfg(feature = "newest-calls")]
            Self::OnDemand => cases::life::on_demand::run(size, report).await,
            #[cfg(feature = "newest-calls")]
            Self::Keys => cases::life::keys::run(size, report).await,
            #[cfg(feature = "newest-calls")]
            Self::RowsFrom => cases::life::rows_from::run(size, report).await,
            #[cfg(feature = "newest-calls")]
            Self::Limits => cases::limits::run(size, report).await,
            #[cfg(feature = "newest-calls")]
            Self::PgBoss => peers::pg_boss::run(size, node, report).await,
            Self::GraphileWorker => peers::graphile_worker::run(size, node, report).await,
            Self::Pgq => peers::pgq::run(size, report).await,
            Self::Seeing => cases::seeing::run(size, report).await,
            Self::Plans => cases::plans::run(size, report).await,
            Self::Migration => cases::migration::run(size, report).await,
            Self::Churn => cases::churn::run(size, report).await,
        }
    }
}

#[derive(Subcommand)]
enum Child {
    #[command(hide = true)]
    Replica { name: String, role: String },
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments = Arguments::parse();
    if let Some(Child::Replica { name, role }) = &arguments.child {
        return replica::run(name, serde_json::from_str(role)?).await;
    }
    ensure!(cfg!(target_os = "linux"), "the benchmark reads /proc, so it needs Linux");
    let Arguments { quick, short, is_other, out, .. } = &arguments;
    let mut cases = arguments.cases.clone();
    if cases.is_empty() {
        cases.extend(Case::value_variants().iter().filter(|case| case.runs_by_default(*quick)));
    }
    let size = match (quick, short) {
        (true, _) => &Size::QUICK,
        (_, true) => &Size::SHORT,
        _ => &Size::FULL,
    };
    fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;

    let (began, mut failed) = (Instant::now(), Vec::new());
    let mut report = Report::new(machine(size).await?, arguments.against.clone());
    let (other, is_judged) = (Other::new(&arguments), !quick && !is_other);
    for case in cases {
        let mut theirs = Vec::new();
        if let Some(other) = other.as_ref().filter(|_| !case.runs_only_here()) {
            let has_worked;
            (theirs, has_worked) = other.run(case).await?;
            failed.extend((!has_worked).then(|| format!("{case:?} on {}", other.commit)));
        }
        if !is_other {
            eprintln!("==> {case:?}, at {} s", began.elapsed().as_secs());
        }
        let first = report.figures.len();
        if let Err(error) = case.run(size, &arguments, &mut report).await {
            eprintln!("{case:?} failed: {error:#}");
            failed.push(format!("{case:?}"));
        }
        comparison::pair(&mut report.figures[first..], &theirs);
        report.add_gains(first);
        report.save(out)?;
        if is_judged {
            eprintln!("{}", report.table());
        }
    }
    eprintln!("Done in {} s. The results are in {}.", began.elapsed().as_secs(), out.display());
    if is_judged {
        println!("\n{}\n\n{}", report.machine, report.table());
    }
    ensure!(failed.is_empty(), "these cases failed: {}", failed.join(", "));
    ensure!(!is_judged || report.misses() == 0, "{} figures miss their must", report.misses());
    Ok(())
}

async fn machine(size: &Size) -> Result<String> {
    let server = server::Server::start(size).await?;
    let version: String = server.client.query_one("SHOW server_version", &[]).await?.get(0);
    Ok(format!("{}, Postgres {version}", os::hardware()?))
}
