//! How fast mail is, and what it costs the replicas that it is not for. The holders are processes of
//! their own, and the benchmark's process sends.
//!
//! The rows are hourly, and each pass takes what is there with `try_receive`.
//!
//! - **Asks.** One holder of 1,000 rows replies to each. For the median, one caller asks a random row at random
//!   moments about 50 ms apart. For the rate, 64 callers each ask again as soon as they have their reply.
//! - **Answers.** Eight rows each get 1,000 tells in one transaction, and the clock runs from its commit. Each
//!   tell is one prepared `INSERT` and `done_in` in a fenced transaction. The same rows then make as many of
//!   those transactions with no mail.
//! - **Statements.** One row gets 20 messages a second. What the fleet sends in an idle window is subtracted, and
//!   renewals and declined claims are left out. A control message counts with the statements of its transaction.
//! - **Backlog.** 1,000 suspended rows are filled, and a new process is started. The clock runs from resuming
//!   them until all the mail has had its `reply`.
//! - **Empty mailboxes.** One process runs 100,000 rows at 1 s. Its passes call `try_receive` in one window, and
//!   do nothing in the next.
//!
//! A quiet ask is four statements and two notifications in a row, and the ask and its answer each wait for the
//! disk. With 64 callers, sending is 37% of the statements' time, answering 30%, and reconciling 16%. In a fenced
//! answer, the commit's statement runs for 78 µs, against 9 µs with no mail.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use pgfleet::{Ask, Fleet, Resume, Suspend, Tell, Wake};
use tokio::time::sleep;

use super::fence::TABLE;
use crate::mailbox::Command;
use crate::os;
use crate::process::{Process, until, until_running};
use crate::replica::{KIND, Request, Role};
use crate::report::{Figure, Report, SECONDS, Unit, count, ratios};
use crate::server::{HOUR, Server, declare, key};
use crate::size::Size;

const CALLERS: usize = 64;
const WRITERS: u64 = 8;

struct Stage {
    replicas: Vec<Process>,
    control: Fleet,
    server: Server,
}

impl Stage {
    async fn start(size: &Size, rows: u64, poll_rate: Duration, replicas: usize) -> Result<Self> {
        let server = Server::start(size).await?;
        let control = server.control().await?;
        control.send(declare(rows, poll_rate)).await?;
        let mut replicas = Process::replicas(server.url(), replicas, &Role::Mail).await?;
        until_running(&mut replicas, rows).await?;
        Ok(Self { replicas, control, server })
    }

    async fn ask(&self, row: u64) -> Result<()> {
        let number = rand::random();
        let echo: u64 = self.control.ask(Ask::new(KIND, key(row), Command::Echo(number))).await?;
        ensure!(echo == number, "an ask got the reply to another");
        Ok(())
    }

    /// Tells every row the same thing so many times, in one transaction.
    async fn fill(&self, command: Command, times: u64) -> Result<()> {
        let sql = "SELECT count(pgfleet.tell(kind, key, $2)) FROM pgfleet.worker, generate_series(1, $3::bigint)
                   WHERE kind = $1";
        let (body, times) = (serde_json::to_value(command)?, i64::try_from(times)?);
        self.server.client.execute(sql, &[&KIND, &body, &times]).await?;
        Ok(())
    }

    /// The seconds from now until the first replica has done so many more things than `before`.
    async fn time_until_handled(&mut self, before: u64, more: u64) -> Result<f64> {
        let began = Instant::now();
        until("the mail is handled", async || Ok(self.handled().await? >= before + more)).await?;
        Ok(began.elapsed().as_secs_f64())
    }

    async fn handled(&mut self) -> Result<u64> {
        Ok(self.replicas[0].ask(Request::Counts).await?.handled)
    }

    /// Renewals and declined claims come on timers of their own, and are left out.
    async fn take_statement_count(&self) -> Result<f64> {
        let mut statements = self.server.take_statements().await?;
        // Format 2, which `--against` may build, has the last name for a declined claim.
        let left_out = ["_renew", "_read_slots", "_vacancies"];
        statements.retain(|one| !left_out.iter().any(|name| one.query.contains(name)));
        Ok(statements.iter().map(|one| one.calls as f64).sum())
    }

    async fn end(self) -> Result<()> {
        Ok(self.control.shutdown().await?)
    }
}

pub async fn run(size: &Size, report: &mut Report) -> Result<()> {
    disturbance(size, report).await?;
    backlog(size, report).await?;
    empty_mailboxes(size, report).await
}

pub async fn asks(size: &Size, report: &mut Report) -> Result<()> {
    let rows = size.mailboxes;
    let stage = Stage::start(size, rows, HOUR, 1).await?;
    let (mut medians, mut rates) = (Vec::new(), Vec::new());
    for _ in 0..size.repetitions {
        let (began, mut times) = (Instant::now(), Vec::new());
        while times.is_empty() || began.elapsed() < size.busy_window {
            sleep(Duration::from_millis(rand::random_range(0..100))).await;
            let sent = Instant::now();
            stage.ask(rand::random_range(0..rows)).await?;
            times.push(sent.elapsed());
        }
        times.sort();
        medians.push(times[times.len() / 2].as_secs_f64() * 1000.0);
    }
    stage.server.take_statements().await?;
    for _ in 0..size.repetitions {
        let began = Instant::now();
        let call = async |_| {
            let mut asks = 0;
            while began.elapsed() < size.busy_window {
                stage.ask(rand::random_range(0..rows)).await?;
                asks += 1;
            }
            anyhow::Ok(f64::from(asks))
        };
        let asks: f64 = try_join_all((0..CALLERS).map(call)).await?.iter().sum();
        rates.push(asks / began.elapsed().as_secs_f64());
    }
    report.detail("asks", stage.server.take_statements().await?)?;
    let name = "An ask on a quiet fleet, median";
    let median = Figure::new(name, Unit::Suffix(" ms"), medians).at_most(10.0);
    report.add(median.beats_release(1.5))?;
    let name = format!("Asks a second, {CALLERS} callers on {} rows", count(rows));
    let rate = Figure::new(name, Unit::Plain, rates).at_least(1000.0);
    report.add(rate.beats_release(1.5))?;
    stage.end().await
}

pub async fn fenced_answers(size: &Size, report: &mut Report) -> Result<()> {
    let (mut stage, each) = (Stage::start(size, WRITERS, HOUR, 1).await?, size.mailboxes);
    stage.server.client.batch_execute(TABLE).await?;
    let mut rate = async |command, times| {
        let before = stage.handled().await?;
        stage.fill(command, times).await?;
        anyhow::Ok(
            (WRITERS * each) as f64 / stage.time_until_handled(before, WRITERS * each).await?,
        )
    };
    rate(Command::WriteMany(each), 1).await?;
    let (mut with_mail, mut alone) = (Vec::new(), Vec::new());
    for _ in 0..size.repetitions {
        with_mail.push(rate(Command::Write, each).await?);
        alone.push(rate(Command::WriteMany(each), 1).await?);
    }
    let rows: i64 = stage.server.value("SELECT count(*) FROM entry").await?;
    let waiting: i64 = stage.server.value("SELECT count(*) FROM mail").await?;
    let writes = stage.handled().await?;
    ensure!(
        (rows.unsigned_abs(), waiting) == (writes, 0),
        "{writes} writes left {rows} rows and {waiting} mails"
    );
    report.detail("fenced answers", stage.server.take_statements().await?)?;
    let share = ratios(&with_mail, &alone);
    let name = format!("Tells taken a second, each with its own fenced `done_in`, {WRITERS} rows");
    report.add(Figure::new(name, Unit::Plain, with_mail).more_is_better().beats_release(1.5))?;
    let name = "The same, against fenced transactions alone";
    report.add(Figure::new(name, Unit::Suffix("×"), share).at_least(0.4))?;
    stage.end().await
}

/// For a tell, an ask and a wake: the statements that each costs above an idle fleet's, at 20 a second.
async fn statements_each(size: &Size, replicas: usize) -> Result<[Vec<f64>; 3]> {
    let (stage, gap) = (Stage::start(size, 1, HOUR, replicas).await?, Duration::from_millis(50));
    let messages = size.busy_window.div_duration_f64(gap).ceil() as u32;
    let mut costs: [Vec<f64>; 3] = Default::default();
    sleep(size.busy_window).await;
    for _ in 0..size.repetitions {
        stage.take_statement_count().await?;
        sleep(size.busy_window).await;
        let idle_rate = stage.take_statement_count().await? / size.busy_window.as_secs_f64();
        for (sort, costs) in costs.iter_mut().enumerate() {
            let began = Instant::now();
            for _ in 0..messages {
                match sort {
                    0 => _ = stage.control.send(Tell::new(KIND, key(0), Command::Echo(0))).await?,
                    1 => stage.ask(0).await?,
                    _ => _ = stage.control.send(Wake::new(KIND, key(0))).await?,
                }
                sleep(gap).await;
            }
            let extra =
                stage.take_statement_count().await? - idle_rate * began.elapsed().as_secs_f64();
            costs.push(extra / f64::from(messages));
        }
    }
    stage.end().await?;
    Ok(costs)
}

async fn disturbance(size: &Size, report: &mut Report) -> Result<()> {
    let (few, many) =
        (statements_each(size, 3).await?, statements_each(size, size.many_replicas).await?);
    for ((what, few), many) in ["a tell", "an ask", "a wake"].into_iter().zip(few).zip(many) {
        let growth = ratios(&many, &few);
        report.add(Figure::new(format!("Statements for {what}, 3 replicas"), Unit::Plain, few))?;
        let name = format!("The same, {} replicas against 3", size.many_replicas);
        report.add(Figure::new(name, Unit::Suffix("×"), growth).at_most(1.5))?;
    }
    Ok(())
}

async fn backlog(size: &Size, report: &mut Report) -> Result<()> {
    let (mut stage, depths) = (Stage::start(size, size.mailboxes, HOUR, 1).await?, [10, 100]);
    let (mut seconds, mut megabytes): ([Vec<f64>; 2], [Vec<f64>; 2]) = Default::default();
    for _ in 0..size.repetitions {
        for (place, depth) in depths.into_iter().enumerate() {
            stage.replicas[0].ask(Request::Shutdown).await?;
            stage.control.send(Suspend::kind(KIND)).await?;
            stage.fill(Command::Echo(0), depth).await?;
            stage.replicas = Process::replicas(stage.server.url(), 1, &Role::Mail).await?;
            stage.control.send(Resume::kind(KIND)).await?;
            seconds[place].push(stage.time_until_handled(0, depth * size.mailboxes).await?);
            megabytes[place].push(os::peak_mb(stage.replicas[0].pid)?);
        }
    }
    let (time, memory) = (ratios(&seconds[1], &seconds[0]), ratios(&megabytes[1], &megabytes[0]));
    report.detail("backlog, peak megabytes", megabytes)?;
    let [_, long] = seconds;
    let name = format!("Draining {} mailboxes of {} tells each", count(size.mailboxes), depths[1]);
    report.add(Figure::new(name, SECONDS, long))?;
    let name = format!("The same, against {} each", depths[0]);
    report.add(Figure::new(name, Unit::Suffix("×"), time).at_most(12.0))?;
    let name = "The holder's peak memory in the longer drain, against the shorter";
    report.add(Figure::new(name, Unit::Suffix("×"), memory).at_most(1.5))?;
    stage.end().await
}

/// One replica's passes call `try_receive` in one window, and do nothing in the next.
async fn empty_mailboxes(size: &Size, report: &mut Report) -> Result<()> {
    let mut stage = Stage::start(size, size.most_rows(), size.poll_rate, 1).await?;
    let (mut for_mail, mut cpu) = (Vec::new(), [Vec::new(), Vec::new()]);
    for _ in 0..size.repetitions {
        for reads in [false, true] {
            let pid = stage.replicas[0].pid;
            let ticks = stage.replicas[0].ask(Request::ReadMail(reads)).await?.ticks;
            stage.server.take_statements().await?;
            let before = os::cpu(pid)?;
            sleep(size.busy_window).await;
            let ticks = stage.replicas[0].ask(Request::Counts).await?.ticks - ticks;
            cpu[usize::from(reads)].push((os::cpu(pid)? - before).as_secs_f64() / ticks as f64);
            let statements = stage.server.take_statements().await?;
            let mail = statements.iter().filter(|one| one.query.contains("_mail"));
            for_mail.extend(reads.then(|| mail.fold(0.0, |sum, one| sum + one.calls as f64)));
        }
    }
    let name = format!(
        "Statements for {} empty mailboxes, each read at every tick",
        count(size.most_rows())
    );
    report.add(Figure::new(name, Unit::Plain, for_mail).at_most(0.0))?;
    let name = "The CPU of such a tick, against one that does not look";
    report.add(Figure::new(name, Unit::Suffix("×"), ratios(&cpu[1], &cpu[0])))?;
    stage.end().await
}
