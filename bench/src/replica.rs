//! The replica process. It answers each request on standard input with a line of JSON, and ends
//! when its input does.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, anyhow};
use metrics::HistogramFn;
use pgfleet::cursor::{self, Batch};
use pgfleet::schedule::{self, Firing};
use pgfleet::{
    BoxError, Claimed, Fleet, GetStatus, Kind, ManagerConfig, RetryPolicy, Tick, Worker,
};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, BufReader, stdin};
use tokio::time::{Instant, MissedTickBehavior, interval_at};

use crate::cases::schedules;
use crate::mailbox;
use crate::meter::Meter;
use crate::scenarios::replica::{self as scenario, Settings};

pub const KIND: &str = "bench";
pub const URL_VARIABLE: &str = "PGFLEET_BENCH_URL";

#[derive(Clone, Serialize, Deserialize)]
pub enum Role {
    /// Empty passes. The backoff is the shipped one unless its base and cap are given.
    Idle { claim_retry: Option<(Duration, Duration)> },
    /// Passes that now and then save a checkpoint or fail, with a short history.
    Churn { retention: Duration },
    /// Passes that deal with their mail.
    Mail,
    /// Passes that answer their mail in batches.
    #[cfg(feature = "newest-calls")]
    MailBatches,
    /// Passes that record when they took each mail.
    #[cfg(feature = "newest-calls")]
    Timers,
    /// As `Mail`, on an on-demand kind.
    #[cfg(feature = "newest-calls")]
    OnDemand,
    /// No passes, and a query that declares the rows.
    #[cfg(feature = "newest-calls")]
    RowsFrom,
    /// Passes that call a mock API under a limit.
    #[cfg(feature = "newest-calls")]
    Poller(crate::cases::limits::poller::Settings),
    /// Empty passes, on rows that balance does not move.
    Pinned,
    /// Cursors that count the rows that they are given.
    Cursors,
    /// Schedules that insert a row in each firing's transaction.
    Schedules,
    /// Passes that only succeed or fail, on a replica that shuts down on SIGTERM.
    Scenario(Settings),
    /// No fleet: a tokio task for each row, as the floor.
    Bare { rows: u64, poll_rate: Duration },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Request {
    Counts,
    /// Adds `least_streak`, which takes a walk over every row.
    Backoff,
    /// Adds `lateness_p99_ms`, since the last such request.
    Lateness,
    /// Sets whether the passes look in their mailboxes.
    ReadMail(bool),
    Shutdown,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Counts {
    pub ticks: u64,
    /// Rows that are claimed.
    pub held: u64,
    /// Rows that are claimed and have ticked.
    pub running: u64,
    pub declined: u64,
    /// The echoes and writes that mail has asked for and got, or the rows that cursors delivered.
    pub handled: u64,
    /// What only a replica of a scenario counts.
    pub scenario: scenario::Counts,
    pub least_streak: Option<u32>,
    pub lateness_p99_ms: Option<f64>,
}

static TICKS: AtomicU64 = AtomicU64::new(0);
static RUNNING: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy)]
enum Work {
    Nothing,
    Churn,
    Mail,
}

struct Row {
    work: Work,
    ticked: bool,
}

impl Worker for Row {
    async fn tick(&mut self, tick: Tick) -> Result<(), BoxError> {
        TICKS.fetch_add(1, Relaxed);
        if !std::mem::replace(&mut self.ticked, true) {
            RUNNING.fetch_add(1, Relaxed);
        }
        // Boxed, so that an empty pass does not carry its state.
        match self.work {
            Work::Nothing => Ok(()),
            Work::Churn => Box::pin(churn(tick)).await,
            Work::Mail => Box::pin(mailbox::pass(tick)).await,
        }
    }
}

impl Drop for Row {
    fn drop(&mut self) {
        RUNNING.fetch_sub(self.ticked.into(), Relaxed);
    }
}

async fn churn(tick: Tick) -> Result<(), BoxError> {
    match rand::random_range(0..400) {
        0 => Err("a failure on purpose".into()),
        1 | 2 => {
            let tx = tick.transaction().await?;
            tx.save_checkpoint(&TICKS.load(Relaxed)).await?;
            Ok(tx.commit().await?)
        }
        _ => Ok(()),
    }
}

async fn count_rows(batch: Batch<IgnoredAny>) -> Result<(), BoxError> {
    mailbox::HANDLED.fetch_add(batch.rows().len() as u64, Relaxed);
    Ok(())
}

async fn note_firing(firing: Firing) -> Result<(), BoxError> {
    let tx = firing.transaction().await?;
    tx.execute(
        &tx.prepare_cached(schedules::INSERT).await?,
        &[&firing.key(), &firing.system_time()],
    )
    .await?;
    Ok(())
}

/// Gives `None` for the role that has no fleet.
async fn start(name: &str, role: Role, meter: &Meter) -> Result<Option<Fleet>> {
    let rows = |work| move |_: Claimed<IgnoredAny>| async move { Ok(Row { work, ticked: false }) };
    let builder = Fleet::builder(std::env::var(URL_VARIABLE)?).name(name);
    let config = ManagerConfig::default();
    let builder = match role {
        Role::Idle { claim_retry: None } => builder.worker(KIND, rows(Work::Nothing)),
        Role::Idle { claim_retry: Some((base, cap)) } => builder
            .config(config.claim_retry(RetryPolicy::new(base, cap)))
            .worker(KIND, rows(Work::Nothing)),
        Role::Churn { retention } => {
            builder.config(config.history_retention(retention)).worker(KIND, rows(Work::Churn))
        }
        Role::Mail => builder.worker(KIND, rows(Work::Mail)),
        #[cfg(feature = "newest-calls")]
        Role::MailBatches => builder.worker_fn(KIND, crate::peers::pg_boss::pass),
        #[cfg(feature = "newest-calls")]
        Role::Timers => builder.worker_fn(KIND, crate::cases::life::timers::pass),
        #[cfg(feature = "newest-calls")]
        Role::OnDemand => {
            builder.worker(Kind::new(KIND).on_demand(crate::server::HOUR), rows(Work::Mail))
        }
        #[cfg(feature = "newest-calls")]
        Role::RowsFrom => builder.rows_from(KIND, crate::cases::life::rows_from::QUERY),
        #[cfg(feature = "newest-calls")]
        Role::Poller(settings) => settings.register(builder),
        Role::Pinned => builder.worker(Kind::new(KIND).pinned(), rows(Work::Nothing)),
        Role::Cursors => builder.worker(KIND, cursor::worker(count_rows)),
        Role::Schedules => builder.worker(KIND, schedule::worker(note_firing)),
        Role::Scenario(settings) => return settings.start(builder).await.map(Some),
        Role::Bare { rows, poll_rate } => {
            start_bare(rows, poll_rate, meter);
            return Ok(None);
        }
    };
    Ok(Some(builder.start().await?))
}

fn start_bare(rows: u64, poll_rate: Duration, meter: &Meter) {
    for _ in 0..rows {
        let lateness = meter.lateness.clone();
        tokio::spawn(async move {
            let mut ticks =
                interval_at(Instant::now() + poll_rate.mul_f64(rand::random()), poll_rate);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
            RUNNING.fetch_add(1, Relaxed);
            loop {
                lateness.record(ticks.tick().await.elapsed().as_secs_f64());
                TICKS.fetch_add(1, Relaxed);
            }
        });
    }
}

pub async fn run(name: &str, role: Role) -> Result<()> {
    // A process that was stopped by a signal would not see its input end.
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    let meter = Meter::default();
    metrics::set_global_recorder(meter.clone()).map_err(|error| anyhow!("{error}"))?;
    let fleet = start(name, role, &meter).await?;
    let mut requests = BufReader::new(stdin()).lines();
    while let Some(request) = requests.next_line().await? {
        let mut extra = Counts::default();
        match (serde_json::from_str(&request)?, &fleet) {
            (Request::Backoff, Some(fleet)) => {
                let waiting = fleet.send(GetStatus).await?.backing_off;
                extra.least_streak = waiting.iter().map(|row| row.streak).min();
            }
            (Request::Lateness, _) => extra.lateness_p99_ms = meter.lateness.take_p99(),
            (Request::ReadMail(reads), _) => mailbox::READS.store(reads, Relaxed),
            (Request::Shutdown, Some(fleet)) => fleet.shutdown().await?,
            _ => {}
        }
        let counts = Counts {
            ticks: TICKS.load(Relaxed),
            held: meter.instances(),
            running: RUNNING.load(Relaxed),
            declined: meter.declined(),
            handled: mailbox::HANDLED.load(Relaxed),
            scenario: scenario::Counts::read(),
            ..extra
        };
        println!("{}", serde_json::to_string(&counts)?);
    }
    Ok(())
}
