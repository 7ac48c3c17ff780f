//! Ordered messages that each take effect exactly once, as mail and as pg-boss's jobs.
//!
//! pg-boss 12.40.0 is a job queue. Both sides drain a backlog of numbered messages, in one process. The handler
//! runs one prepared `INSERT` for each message, in the transaction that answers its batch. Both drivers send a
//! batch's `INSERT`s without waiting for each. Afterwards every message must be in the table once and in its
//! key's order, and none may be left waiting. A first round warms both sides up.
//!
//! - pgfleet has an hourly row for each key, and the default settings. A batch is up to 250 mails of one key from
//!   `try_receive_many`, with `done_in` for each in one fenced transaction, pipelined with `try_join_all`. Its
//!   clock starts when the transaction that tells them has committed.
//! - pg-boss has a queue with the policy `key_strict_fifo`, in a table of its own. A batch is the first job of
//!   each of many keys, handled as `transactional`, and pipelined with `Promise.all` and node-postgres's
//!   `pipeline`. It has `burstWhenBatchFull`, and `drain` so that no worker sleeps, and no scheduling or
//!   maintenance. Its clock starts at `work`, after the jobs are stored, vacuumed and analyzed.
//!
//! pg-boss runs with 1, 2 and 4 workers on 1,000 keys, and with 1 and 2 on 8 keys. The batch size is the keys
//! divided by the workers, and the comparison is with the fastest. Its batches span keys and pgfleet's do not, so
//! one message on each of many keys is its best case, and a deep backlog on few keys is pgfleet's. It also keeps
//! completed jobs, where answered mail is deleted.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use pgfleet::{BoxError, Tick};
use serde::{Deserialize, Serialize};

use crate::mailbox::HANDLED;
use crate::process::{Process, until, until_held};
use crate::replica::{KIND, Request, Role};
use crate::report::{Figure, Report, TIMES, Unit, count, mean, ratios};
use crate::server::{HOUR, Server, declare};
use crate::size::Size;

const TABLE: &str = "CREATE TABLE handled (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, key text NOT NULL, number bigint NOT NULL)";
const INSERT: &str = "INSERT INTO handled (key, number) VALUES ($1, $2)";
const BATCH: usize = 250;

/// Each key's messages are numbered from 1.
#[derive(Deserialize)]
struct Message {
    number: i64,
    /// Whether its `INSERT` is sent without waiting for the one before.
    is_pipelined: bool,
}

/// What pg-boss.mjs does besides counting.
#[derive(Serialize)]
enum PeerRequest {
    /// Stops the workers, and replaces the jobs with new ones.
    Fill,
    /// Starts so many workers, each with its share of the keys as its batch size.
    Work(u64),
}

pub async fn pass(tick: Tick) -> Result<(), BoxError> {
    loop {
        let mails = tick.try_receive_many::<Message>(BATCH).await?;
        let Some(first) = mails.first() else { return Ok(()) };
        let tx = tick.transaction().await?;
        let statement = tx.prepare_cached(INSERT).await?;
        let (key, numbers) = (tick.key(), mails.iter().map(|mail| mail.body().number));
        let numbers: Vec<_> = numbers.collect();
        let (writer, statement) = (&tx, &statement);
        let insert = |number: i64| async move { writer.execute(statement, &[&key, &number]).await };
        if first.body().is_pipelined {
            try_join_all(numbers.iter().copied().map(insert)).await?;
        } else {
            for &number in &numbers {
                insert(number).await?;
            }
        }
        for mail in mails {
            mail.done_in(&tx).await?;
        }
        tx.commit().await?;
        HANDLED.fetch_add(numbers.len() as u64, Relaxed);
    }
}

struct Stage {
    ours: Process,
    theirs: Process,
    server: Server,
    keys: u64,
    each: u64,
}

impl Stage {
    /// Messages a second, from the commit of the transaction that tells them.
    async fn mail(&mut self, is_pipelined: bool) -> Result<f64> {
        let sql = format!(
            "SELECT count(tell(kind, key, jsonb_build_object('number', n, 'is_pipelined', {is_pipelined})))
             FROM (SELECT kind, key, n FROM worker, generate_series(1, {}) n WHERE kind = '{KIND}' ORDER BY n) m",
            self.each
        );
        let goal = self.ours.ask(Request::Counts).await?.handled + self.keys * self.each;
        self.server.client.batch_execute("VACUUM").await?;
        self.server.client.batch_execute(&sql).await?;
        let began = Instant::now();
        until("the mail is handled", async || {
            Ok(self.ours.ask(Request::Counts).await?.handled >= goal)
        })
        .await?;
        self.checked_rate(began, "SELECT count(*) FROM mail").await
    }

    /// Jobs a second, from the start of the workers.
    async fn jobs(&mut self, workers: u64) -> Result<f64> {
        let goal = self.theirs.ask(PeerRequest::Fill).await?.handled + self.keys * self.each;
        let began = Instant::now();
        self.theirs.ask(PeerRequest::Work(workers)).await?;
        until("the jobs are handled", async || {
            Ok(self.theirs.ask(Request::Counts).await?.handled >= goal)
        })
        .await?;
        self.checked_rate(began, "SELECT count(*) FROM pgboss.job WHERE state <> 'completed'").await
    }

    /// Waits for the last commit, and checks that each message took effect once and in its key's order.
    async fn checked_rate(&self, began: Instant, count_left: &str) -> Result<f64> {
        let (server, messages) = (&self.server, self.keys * self.each);
        let sql = format!("SELECT count(*) >= {messages} FROM handled");
        until(&sql, async || server.value(&sql).await).await?;
        let rate = messages as f64 / began.elapsed().as_secs_f64();
        let sql = format!(
            "SELECT count(*) = {messages} AND bool_and(number = place) AND max(number) = {}
             FROM (SELECT number, row_number() OVER (PARTITION BY key ORDER BY id) place FROM handled) h",
            self.each
        );
        ensure!(server.value::<bool>(&sql).await?, "a message was lost, repeated or overtaken");
        let left: i64 = server.value(count_left).await?;
        ensure!(left == 0, "{count_left} gives {left}");
        server.client.batch_execute("TRUNCATE handled").await?;
        Ok(rate)
    }
}

pub async fn run(size: &Size, folder: Option<&Path>, report: &mut Report) -> Result<()> {
    for (keys, each, workers, must) in
        [(size.mailboxes, 16, &[1, 2, 4][..], 2.0), (8, size.mailboxes / 2, &[1, 2], 10.0)]
    {
        let server = Server::start(size).await?;
        server.client.batch_execute(TABLE).await?;
        server.declare(declare(keys, HOUR)).await?;
        let mut ours = Process::replica(server.url(), "holder", &Role::MailBatches).await?;
        until_held(std::slice::from_mut(&mut ours), keys).await?;
        let theirs = super::node(folder, "pg-boss.mjs", &[keys, each], &server).await?;
        let mut stage = Stage { ours, theirs, server, keys, each };

        let (mut jobs, mut pipelined, mut one_by_one) =
            (vec![Vec::new(); workers.len()], Vec::new(), Vec::new());
        // The first round warms both sides up, and is not counted.
        for _ in 0..=size.repetitions {
            for (rates, &workers) in jobs.iter_mut().zip(workers) {
                rates.push(stage.jobs(workers).await?);
            }
            one_by_one.push(stage.mail(false).await?);
            stage.server.take_statements().await?;
            pipelined.push(stage.mail(true).await?);
        }
        report.detail(format!("mail on {keys} keys"), stage.server.take_statements().await?)?;

        let rate = |what: &str, rates: &[f64]| {
            let name = format!("{} keys with {each} each: {what}", count(keys));
            Figure::new(name, Unit::Plain, rates).more_is_better()
        };
        for (rates, workers) in jobs.iter().zip(workers) {
            report.add(rate(
                &format!("pg-boss's jobs a second, concurrency {workers}"),
                &rates[1..],
            ))?;
        }
        let fastest =
            jobs.iter().map(|rates| &rates[1..]).max_by(|a, b| mean(a).total_cmp(&mean(b)));
        let (jobs, pipelined, one_by_one) =
            (fastest.unwrap_or_default(), &pipelined[1..], &one_by_one[1..]);
        report.add(rate("mails a second, in batches", pipelined))?;
        let lead =
            Figure::new("The same, against pg-boss's fastest", TIMES, ratios(pipelined, jobs));
        report.add(lead.at_least(must))?;
        let name = "The same, if the pass waits for each `INSERT` before it sends the next";
        report.add(Figure::new(name, TIMES, ratios(one_by_one, jobs)).more_is_better())?;
    }
    Ok(())
}
