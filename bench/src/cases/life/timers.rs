//! How late a timer is on a quiet fleet, and how long a great many take that are due at once.
//!
//! The rows are hourly. Each pass takes one mail at a time, and answers it in a fenced transaction with one
//! `INSERT`. The case fails if a mail is lost, answered twice, or taken before its time.
//!
//! - **Lateness.** About every 50 ms, one of 1,000 rows is given a named timer that is due 50 ms to 2 s later. A
//!   sample has about 150 of them. Lateness runs until the pass has the mail.
//! - **Due at once.** One transaction sets 10,000 named timers for the same moment, and commits before it. The
//!   clock runs from that moment to the last `INSERT`. For the tells, one transaction sends as many to the same
//!   rows, and the clock runs from its commit.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use pgfleet::{BoxError, Tell, Tick};
use tokio::time::sleep;

use super::{ensure_handled, until_handled};
use crate::mailbox::HANDLED;
use crate::process::Process;
use crate::replica::{KIND, Role};
use crate::report::{Figure, Report, SECONDS, TIMES, Unit, count, ratios};
use crate::server::{HOUR, Server, declare, key};
use crate::size::Size;

const TABLE: &str = "CREATE TABLE answered (
    n bigint NOT NULL, taken_at timestamptz NOT NULL, at timestamptz NOT NULL DEFAULT clock_timestamp())";

/// Answers each mail in a fenced transaction, which records its number and when it was taken.
pub async fn pass(tick: Tick) -> Result<(), BoxError> {
    while let Some(mail) = tick.try_receive::<i64>().await? {
        let taken_at = SystemTime::now();
        let tx = tick.transaction().await?;
        let insert = tx.prepare_cached("INSERT INTO answered VALUES ($1, $2)").await?;
        tx.execute(&insert, &[mail.body(), &taken_at]).await?;
        mail.done_in(&tx).await?;
        tx.commit().await?;
        HANDLED.fetch_add(1, Relaxed);
    }
    Ok(())
}

struct Stage {
    replicas: Vec<Process>,
    server: Server,
    /// The mails that were sent so far.
    sent: u64,
}

impl Stage {
    async fn start(size: &Size, rows: u64) -> Result<Self> {
        let server = Server::start(size).await?;
        server.client.batch_execute(TABLE).await?;
        let replicas = Process::replicas(server.url(), 3, &Role::Timers).await?;
        server.declare(declare(rows, HOUR)).await?;
        server.until_runs_are_stored(rows, size.poll_rate / 4).await?;
        Ok(Self { replicas, server, sent: 0 })
    }

    /// Waits for the mails that are numbered from 0 and due at these times. Returns the seconds
    /// from each one's time until it was taken, and until it was answered.
    async fn delays(&mut self, due: &[SystemTime]) -> Result<[Vec<f64>; 2]> {
        self.sent += due.len() as u64;
        until_handled(&mut self.replicas, self.sent).await?;
        ensure_handled(&self.server, &mut self.replicas, self.sent).await?;
        let sql = "WITH taken AS (DELETE FROM answered RETURNING *) SELECT * FROM taken ORDER BY n";
        let rows = self.server.client.query(sql, &[]).await?;
        let numbers = rows.iter().map(|row| row.get::<_, i64>("n"));
        ensure!(numbers.eq(0..due.len() as i64), "a mail was lost or answered twice");
        let mut delays: [Vec<f64>; 2] = Default::default();
        for (row, &due) in rows.iter().zip(due) {
            for (column, delays) in ["taken_at", "at"].into_iter().zip(&mut delays) {
                let delay = row.get::<_, SystemTime>(column).duration_since(due);
                delays.push(delay.context("a mail came early")?.as_secs_f64());
            }
        }
        Ok(delays)
    }

    /// Sends each row so many mails in a transaction that it leaves open. With a time, they are timers.
    async fn fill(&self, each: i64, due: Option<SystemTime>) -> Result<()> {
        let sql = "SELECT count(pgfleet.tell(kind, key, to_jsonb(n), deliver_at => $3::timestamptz,
                                             timer => CASE WHEN $3::timestamptz IS NOT NULL THEN 'timer-' || place END))
                   FROM (SELECT kind, key, place, row_number() OVER () - 1 AS n
                         FROM pgfleet.worker, generate_series(1, $2::bigint) AS place WHERE kind = $1) numbered";
        self.server.client.batch_execute("BEGIN").await?;
        self.server.client.execute(sql, &[&KIND, &each, &due]).await?;
        Ok(())
    }

    /// Commits the open transaction, and returns the seconds from `due` until its last mail is answered.
    async fn commit_and_time(&mut self, mails: u64, due: SystemTime) -> Result<f64> {
        self.server.client.batch_execute("COMMIT").await?;
        let [_, answered] = self.delays(&vec![due; mails as usize]).await?;
        Ok(answered.into_iter().fold(0.0, f64::max))
    }
}

pub async fn run(size: &Size, report: &mut Report) -> Result<()> {
    lateness(size, report).await?;
    burst(size, size.schedules(), 1, report).await?;
    burst(size, size.mailboxes, 10, report).await
}

/// The time after `delay`, cut to the microsecond as Postgres has it.
fn time_after(delay: Duration) -> Result<SystemTime> {
    let since_1970 = SystemTime::now().duration_since(UNIX_EPOCH)? + delay;
    Ok(UNIX_EPOCH + Duration::from_micros(since_1970.as_micros().try_into()?))
}

async fn lateness(size: &Size, report: &mut Report) -> Result<()> {
    let mut stage = Stage::start(size, size.mailboxes).await?;
    let (control, mut percentiles) = (stage.server.control().await?, Vec::new());
    for _ in 0..size.repetitions {
        let (began, mut due) = (Instant::now(), Vec::new());
        while due.is_empty() || began.elapsed() < size.busy_window * 3 / 2 {
            sleep(Duration::from_millis(rand::random_range(0..100))).await;
            let (n, at) =
                (due.len(), time_after(size.poll_rate.mul_f64(rand::random_range(0.05..2.0)))?);
            let row = key(rand::random_range(0..size.mailboxes));
            control.send(Tell::new(KIND, row, n).at(at).timer(format!("timer-{n}"))).await?;
            due.push(at);
        }
        let [mut taken, _] = stage.delays(&due).await?;
        taken.sort_by(f64::total_cmp);
        percentiles.push(taken[taken.len() * 99 / 100] * 1000.0);
    }
    let name = "A timer's lateness on a quiet fleet, p99";
    report.add(Figure::new(name, Unit::Suffix(" ms"), percentiles).at_most(100.0))?;
    Ok(control.shutdown().await?)
}

async fn burst(size: &Size, rows: u64, each: i64, report: &mut Report) -> Result<()> {
    let (mut stage, mails) = (Stage::start(size, rows).await?, rows * each.unsigned_abs());
    let (mut tells, mut timers) = (Vec::new(), Vec::new());
    for _ in 0..size.repetitions {
        let began = Instant::now();
        stage.fill(each, None).await?;
        let mut notice = began.elapsed() * 2;
        tells.push(stage.commit_and_time(mails, time_after(Duration::ZERO)?).await?);

        // The timers must all be stored well before they are due.
        let due = loop {
            let due = time_after(notice + size.poll_rate)?;
            stage.fill(each, Some(due)).await?;
            if SystemTime::now() + size.poll_rate / 2 < due {
                break due;
            }
            stage.server.client.batch_execute("ROLLBACK").await?;
            notice *= 2;
        };
        stage.server.take_statements().await?;
        timers.push(stage.commit_and_time(mails, due).await?);
    }
    let name = format!("{} rows with {each} each", count(rows));
    report.detail(format!("timers, {name}"), stage.server.take_statements().await?)?;
    let share = ratios(&timers, &tells);
    let name = format!("{} timers due at once, {name}: until all are answered", count(mails));
    report.add(Figure::new(name, SECONDS, timers))?;
    report.add(Figure::new("The same, against as many tells", TIMES, share).at_most(1.5))
}
