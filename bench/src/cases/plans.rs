//! Whether the hot statements keep to their indexes when the planner's statistics are wrong.
//!
//! Two replicas cache their plans on nearly empty tables, which then grow. A statement about one
//! row that scans a table or a whole index reads hundreds of pages, however fast the machine is.
//!
//! Autovacuum is off. The tables grow to 100,000 rows, and one more row is declared, claimed, declined, woken,
//! checkpointed, changed, moved, suspended, resumed and removed, before and after `ANALYZE`. The figure is the
//! worst of three starts: never analyzed, analyzed when empty, and analyzed with 4 rows. The sweep that runs once
//! a minute may scan, and is left out.
//!
//! Each row takes up to 15 pages to declare it, 12 to store its first tick, and 7 to claim it. Claiming one row,
//! or offering it to another replica, takes 50 to 60. The costliest statement, at 137, is a renewal that is
//! planned afresh after the first `ANALYZE`, and reads the catalogs for that. Otherwise a renewal takes 7,
//! however many rows there are.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use pgfleet::{
    BoxError, Declare, Fleet, ManagerConfig, Move, Reconcile, Remove, Resume, RetryPolicy,
    SetPollRate, Suspend, Tick, Wake,
};

use crate::process::until;
use crate::replica::KIND;
use crate::report::{Figure, Report, Unit, count};
use crate::server::{HOUR, Server, Statement, declare};
use crate::size::Size;

const PROBE: &str = "probe";

#[derive(Clone, Copy, PartialEq)]
enum Statistics {
    None,
    Empty,
    FewRows,
}

struct Subject {
    fleets: Vec<Fleet>,
    probe_ticks: Arc<AtomicU64>,
    server: Server,
}

async fn pass(tick: Tick, probe_ticks: Arc<AtomicU64>) -> Result<(), BoxError> {
    if tick.key() == PROBE {
        let count = tick.checkpoint::<u64>().await?.unwrap_or(0);
        let tx = tick.transaction().await?;
        tx.save_checkpoint(&(count + 1)).await?;
        tx.commit().await?;
        probe_ticks.fetch_add(1, Relaxed);
    }
    Ok(())
}

impl Subject {
    async fn start(size: &Size, statistics: Statistics) -> Result<Self> {
        let server = Server::start(size).await?;
        server.client.batch_execute("ALTER SYSTEM SET autovacuum = off").await?;
        server.client.batch_execute("SELECT pg_reload_conf()").await?;
        server.control().await?.shutdown().await?;
        if statistics == Statistics::Empty {
            server.client.batch_execute("VACUUM ANALYZE").await?;
        }
        let (mut fleets, probe_ticks) = (Vec::new(), Arc::<AtomicU64>::default());
        for _ in 0..2 {
            // With no retries in bulk, every attempt in the rounds is about one row.
            let config = ManagerConfig::default().claim_retry(RetryPolicy::new(HOUR, HOUR));
            let ticks = probe_ticks.clone();
            let kind = pgfleet::Kind::new(KIND).start_window(Duration::from_millis(1));
            let builder = Fleet::builder(server.url()).config(config);
            fleets.push(
                builder.worker_fn(kind, move |tick| pass(tick, ticks.clone())).start().await?,
            );
        }
        Ok(Self { fleets, probe_ticks, server })
    }

    async fn until(&self, sql: &str) -> Result<()> {
        self.server.until(sql, Duration::ZERO).await
    }

    /// A renewal comes only every 10 s, so the rounds alone would not have it planned on the small tables.
    async fn until_each_has_renewed(&self) -> Result<()> {
        let now: String = self.server.value("SELECT now()::text").await?;
        let renewed = format!("SELECT bool_and(renewed_at > '{now}') FROM replica");
        self.server.until(&renewed, Duration::from_millis(100)).await
    }

    /// Declares slow rows, so that each also stores when it last ran.
    async fn load(&self, size: &Size, rows: u64) -> Result<()> {
        self.fleets[0].send(declare(rows, HOUR)).await?;
        self.server.until_runs_are_stored(rows, size.poll_rate / 2).await
    }

    async fn move_probe(&self) -> Result<()> {
        let token = async || {
            let holders = self.fleets[0].locate(KIND, PROBE).await?;
            Ok::<_, pgfleet::Error>(holders.first().map(|holder| holder.token))
        };
        let before = token().await?;
        self.fleets[0].send(Move::new(KIND, PROBE)).await?;
        until("the probe moves", async || Ok(token().await? > before)).await
    }

    /// Takes one row through its life, again and again. Each step waits for its effect, so that every
    /// statement on the way has run.
    async fn rounds(&self, rounds: usize) -> Result<Vec<Statement>> {
        let fleet = &self.fleets[0];
        let held = |count| {
            format!(
                "SELECT count(*) = {count} FROM instance WHERE kind = '{KIND}' AND key = '{PROBE}'"
            )
        };
        let weight =
            format!("SELECT coalesce(sum((weight -> '{KIND}')::bigint), 0)::bigint FROM replica");
        let others_weight: i64 = self.server.value(&weight).await?;
        let ticked = async |before| {
            until("the probe ticks", async || Ok(self.probe_ticks.load(Relaxed) > before)).await
        };
        for fleet in &self.fleets {
            fleet.send(Reconcile).await?;
        }
        self.server.take_statements().await?;
        for _ in 0..rounds {
            let before = self.probe_ticks.load(Relaxed);
            fleet.send(Declare::new(KIND, PROBE).poll_rate(HOUR)).await?;
            ticked(before).await?;
            fleet.send(Wake::new(KIND, PROBE)).await?;
            ticked(before + 1).await?;
            fleet.send(Declare::new(KIND, PROBE).config(1)).await?;
            fleet.send(SetPollRate::new(KIND, PROBE, HOUR * 2)).await?;
            fleet.send(Declare::new(KIND, PROBE).weight(2)).await?;
            self.until(&format!("SELECT ({weight}) = {others_weight} + 2")).await?;
            self.move_probe().await?;
            fleet.send(Suspend::new(KIND, PROBE)).await?;
            self.until(&held(0)).await?;
            fleet.send(Resume::new(KIND, PROBE)).await?;
            self.until(&held(1)).await?;
            fleet.send(Remove::new(KIND, PROBE)).await?;
            self.until(&held(0)).await?;
        }
        self.server.take_statements().await
    }
}

/// The most pages that a statement read in a call. The sweep, once a minute, may scan.
fn worst(statements: &[Statement]) -> f64 {
    let hot = statements.iter().filter(|statement| !statement.query.contains("._tidy("));
    hot.map(|statement| statement.buffers as f64 / statement.calls as f64).fold(0.0, f64::max)
}

pub async fn run(size: &Size, report: &mut Report) -> Result<()> {
    let rows = size.most_rows();
    let rounds = size.plan_rounds;
    let [mut loading, mut before, mut after] = [const { Vec::new() }; 3];
    for (statistics, name) in [
        (Statistics::None, "never analyzed"),
        (Statistics::Empty, "analyzed when empty"),
        (Statistics::FewRows, "analyzed with 4 rows"),
    ] {
        let subject = Subject::start(size, statistics).await?;
        if statistics == Statistics::FewRows {
            subject.load(size, 4).await?;
            subject.server.client.batch_execute("VACUUM ANALYZE").await?;
        }
        subject.rounds(rounds).await?;
        subject.until_each_has_renewed().await?;
        subject.load(size, rows).await?;
        let load = subject.server.take_statements().await?;
        let stale = subject.rounds(rounds).await?;
        subject.server.client.batch_execute("ANALYZE").await?;
        let fresh = subject.rounds(rounds).await?;
        for fleet in &subject.fleets {
            fleet.shutdown().await?;
        }

        let per_row =
            load.iter().map(|statement| statement.buffers as f64).sum::<f64>() / rows as f64;
        let (stale_pages, fresh_pages) = (worst(&stale), worst(&fresh));
        eprintln!(
            "{name}: {per_row:.0} pages a row to load, {stale_pages:.0} a call, {fresh_pages:.0} after ANALYZE"
        );
        loading.push(per_row);
        before.push(stale_pages);
        after.push(fresh_pages);
        let detail =
            serde_json::json!({ "load": load, "before_analyze": stale, "after_analyze": fresh });
        report.detail(format!("plans, {name}"), detail)?;
    }
    // Each sample comes from other statistics, so the worst one counts.
    let rows = count(rows);
    for (name, samples, must) in [
        (format!("Pages read per row to declare, claim and record {rows} rows"), loading, 35.0),
        (
            format!(
                "Pages read by the costliest one-row statement at {rows} rows, before `ANALYZE`"
            ),
            before,
            150.0,
        ),
        ("The same, after `ANALYZE`".into(), after, 150.0),
    ] {
        let worst = samples.into_iter().fold(0.0, f64::max);
        report.add(Figure::new(name, Unit::Plain, [worst]).at_most(must))?;
    }
    Ok(())
}
