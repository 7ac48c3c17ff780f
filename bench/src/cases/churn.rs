//! Whether memory and the library's tables level off while rows and replicas come and go.
//!
//! For 20 minutes, 2,000 rows tick while up to 40 control messages a second declare, remove, wake, change,
//! suspend and resume them. One pass in 200 saves a checkpoint, and one in 400 fails. Two replicas stay up. A
//! third is replaced every minute, in turn after a shutdown and after `kill -9`. The history is kept for one
//! minute, and a `REPEATABLE READ` snapshot stays open for the first half.
//!
//! The tables grow while the snapshot keeps their dead rows, and shrink once it ends.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use pgfleet::{Declare, Fleet, Remove, Resume, SetPollRate, Suspend, Wake};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::{MissedTickBehavior, interval, sleep};

use crate::os;
use crate::process::{Process, total, until};
use crate::replica::{KIND, Request, Role};
use crate::report::{Figure, Report, Unit};
use crate::server::{Server, connect, declare, key};
use crate::size::Size;

const SAMPLES: usize = 40;
const RESTARTS: u32 = 20;
const STEP: Duration = Duration::from_millis(100);

#[derive(Serialize)]
struct Sample {
    seconds: u64,
    /// The larger of the two replicas that never restart.
    memory_mb: f64,
    tables_mb: f64,
    bytes_by_table: Value,
    postgres_cores: f64,
    ticks: u64,
}

/// Each step declares a row, removes the oldest, wakes one and changes one.
async fn change_rows(control: &Fleet, size: &Size) -> Result<()> {
    let mut steps = interval(STEP);
    steps.set_missed_tick_behavior(MissedTickBehavior::Delay);
    for oldest in 0.. {
        steps.tick().await;
        let newest = oldest + size.churn_rows;
        let any = || key(rand::random_range(oldest + 1..=newest));
        control.send(Declare::new(KIND, key(newest)).poll_rate(size.poll_rate)).await?;
        control.send(Remove::new(KIND, key(oldest))).await?;
        control.send(Wake::new(KIND, any())).await?;
        let rate = size.poll_rate.mul_f64(rand::random_range(0.5..2.0));
        match oldest % 4 {
            0 => control.send(SetPollRate::new(KIND, any(), rate)).await?,
            1 => control.send(Suspend::new(KIND, any())).await?,
            2 => control.send(Declare::new(KIND, any()).config(json!({ "step": oldest }))).await?,
            _ => control.send(Resume::kind(KIND)).await?,
        };
    }
    Ok(())
}

/// Keeps a third replica, which in turn shuts down and is killed.
async fn restart(server: &Server, role: &Role, size: &Size) -> Result<()> {
    for life in 0.. {
        let mut process = Process::replica(server.url(), "restarting", role).await?;
        sleep(size.churn / RESTARTS).await;
        if life % 2 == 0 {
            process.ask(Request::Shutdown).await?;
        }
    }
    Ok(())
}

/// Takes the samples, with a snapshot held open for the first half of them.
async fn watch(server: &Server, steady: &mut [Process], size: &Size) -> Result<Vec<Sample>> {
    let snapshot = connect(server.url()).await?;
    let hold = "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM pgfleet.worker";
    snapshot.batch_execute(hold).await?;
    let sizes = "SELECT sum(pg_total_relation_size(oid))::float8 / 1e6,
                        jsonb_object_agg(relname, pg_total_relation_size(oid))
                 FROM pg_class WHERE relnamespace = 'pgfleet'::regnamespace AND relkind = 'r'";
    let (began, mut series) = (Instant::now(), Vec::new());
    while series.len() < SAMPLES {
        let (since, cpu) = (Instant::now(), server.cpu()?);
        sleep(size.churn / SAMPLES as u32).await;
        let tables = server.client.query_one(sizes, &[]).await?;
        let sample = Sample {
            seconds: began.elapsed().as_secs(),
            memory_mb: os::resident_mb(steady[0].pid)?.max(os::resident_mb(steady[1].pid)?),
            tables_mb: tables.get(0),
            bytes_by_table: tables.get(1),
            postgres_cores: server.cpu()?.saturating_sub(cpu).div_duration_f64(since.elapsed()),
            ticks: total(steady, |counts| counts.ticks).await?,
        };
        let Sample { seconds, memory_mb, tables_mb, postgres_cores, .. } = sample;
        series.push(sample);
        if series.len() % 4 == 0 {
            eprintln!(
                "{seconds} s: replica {memory_mb:.1} MB, tables {tables_mb:.1} MB, Postgres {postgres_cores:.3} cores"
            );
        }
        if series.len() == SAMPLES / 2 {
            snapshot.batch_execute("COMMIT").await?;
        }
    }
    Ok(series)
}

/// The highest value in the last eighth of the run, against that in the one before. Earlier
/// samples still hold what the snapshot kept, which would hide any growth.
fn growth(series: &[Sample], level: fn(&Sample) -> f64) -> f64 {
    let peak = |part: &[Sample]| part.iter().map(level).fold(0.0, f64::max);
    let (before, last) = series[SAMPLES * 3 / 4..].split_at(SAMPLES / 8);
    peak(last) / peak(before)
}

pub async fn run(size: &Size, report: &mut Report) -> Result<()> {
    let server = Server::start(size).await?;
    let role = Role::Churn { retention: size.churn / 20 };
    let mut steady = Process::replicas(server.url(), 2, &role).await?;
    let control = server.control().await?;
    control.send(declare(size.churn_rows, size.poll_rate)).await?;
    until("a row ticks", async || Ok(total(&mut steady, |counts| counts.ticks).await? > 0)).await?;

    let leases = "SELECT array_agg(id) FROM pgfleet.replica";
    let leases: Vec<i64> = server.client.query_one(leases, &[]).await?.get(0);
    ensure!(leases.len() == steady.len(), "the leases are {leases:?}");

    let series = tokio::select! {
        series = watch(&server, &mut steady, size) => series?,
        Err(error) = change_rows(&control, size) => return Err(error),
        Err(error) = restart(&server, &role, size) => return Err(error),
    };
    control.shutdown().await?;
    ensure!(series[SAMPLES - 1].ticks > series[SAMPLES / 2].ticks, "the ticks stopped");
    report.detail("churn", &series)?;
    report.detail("churn statements", server.take_statements().await?)?;

    let kept = "SELECT count(*) FROM pgfleet.replica WHERE id = ANY ($1) AND state = 'active'";
    let kept: i64 = server.client.query_one(kept, &[&leases]).await?.get(0);
    let leases_lost = leases.len() as i64 - kept;
    let name = "Churn: leases that healthy replicas lost";
    report.add(Figure::new(name, Unit::Plain, [leases_lost as f64]).at_most(0.0))?;
    for (what, growth) in [
        ("replica memory", growth(&series, |sample| sample.memory_mb)),
        ("size of the tables", growth(&series, |sample| sample.tables_mb)),
    ] {
        let name = format!("Churn: {what}, last eighth of the run against the one before");
        report.add(Figure::new(name, Unit::Suffix("×"), [growth]).at_most(1.05))?;
    }
    Ok(())
}
