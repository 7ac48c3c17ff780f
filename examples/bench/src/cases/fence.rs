//! What the fence costs a transaction that inserts one row.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use pgfleet::{Fleet, Tick};
use tokio::sync::mpsc::unbounded_channel;
use tokio_postgres::{Client, Statement};

use crate::replica::KIND;
use crate::report::{Figure, Report, Unit, ratios};
use crate::server::{Server, connect, declare};
use crate::size::Size;

pub const TABLE: &str =
    "CREATE TABLE entry (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, amount bigint)";
pub const INSERT: &str = "INSERT INTO entry (amount) VALUES ($1)";
const WRITERS: u64 = 8;

/// The two kinds of writer take this many turns in a repetition, so that both meet the same disk.
pub const TURNS: u32 = 5;

pub trait Writer: Send + 'static {
    fn write(&mut self) -> impl Future<Output = Result<()>> + Send;
}

impl Writer for Tick {
    async fn write(&mut self) -> Result<()> {
        let tx = self.transaction().await?;
        tx.execute(&tx.prepare_cached(INSERT).await?, &[&1i64]).await?;
        Ok(tx.commit().await?)
    }
}

impl Writer for (Client, Statement) {
    async fn write(&mut self) -> Result<()> {
        let tx = self.0.transaction().await?;
        tx.execute(&self.1, &[&1i64]).await?;
        Ok(tx.commit().await?)
    }
}

/// Runs each writer in a task of its own for `span`, and returns the commits a second.
pub async fn rate<W: Writer>(server: &Server, writers: &mut Vec<W>, span: Duration) -> Result<f64> {
    server.client.batch_execute("TRUNCATE entry").await?;
    let began = Instant::now();
    let tasks = writers.drain(..).map(|mut writer| {
        tokio::spawn(async move {
            while began.elapsed() < span {
                writer.write().await?;
            }
            anyhow::Ok(writer)
        })
    });
    *writers = try_join_all(tasks).await?.into_iter().collect::<Result<_>>()?;
    let elapsed = began.elapsed();
    let rows: i64 = server.client.query_one("SELECT count(*) FROM entry", &[]).await?.get(0);
    Ok(rows as f64 / elapsed.as_secs_f64())
}

pub async fn run(size: &Size, report: &mut Report) -> Result<()> {
    let server = Server::start(size).await?;
    server.client.batch_execute(TABLE).await?;

    // Each pass lends its tick out, and lasts until the end.
    let (lend, mut lent) = unbounded_channel();
    let pass = move |tick: Tick| {
        let sent = lend.send(tick.clone());
        async move {
            sent?;
            tick.cancelled().await;
            Ok(())
        }
    };
    let fleet = Fleet::builder(server.url()).worker_fn(KIND, pass).start().await?;
    fleet.send(declare(WRITERS, size.poll_rate)).await?;
    let (mut ticks, mut clients) = (Vec::new(), Vec::new());
    for _ in 0..WRITERS {
        ticks.push(lent.recv().await.context("the fleet has ended")?);
        let client = connect(server.url()).await?;
        let insert = client.prepare(INSERT).await?;
        clients.push((client, insert));
    }

    let turn = size.busy_window / TURNS;
    rate(&server, &mut ticks, turn).await.context("warming the pool up")?;
    let (mut fenced, mut plain) = (Vec::new(), Vec::new());
    for _ in 0..size.repetitions {
        let (mut with, mut without) = (0.0, 0.0);
        for _ in 0..TURNS {
            with += rate(&server, &mut ticks, turn).await? / f64::from(TURNS);
            without += rate(&server, &mut clients, turn).await? / f64::from(TURNS);
        }
        eprintln!("{with:.0} fenced and {without:.0} unfenced transactions a second");
        ensure!(with > 0.0, "no fenced transaction committed");
        fenced.push(with);
        plain.push(without);
    }
    fleet.shutdown().await?;
    report.detail("fence", server.take_statements().await?)?;

    let share = ratios(&fenced, &plain);
    let name = format!("Fenced one-row transactions a second, {WRITERS} writers");
    report.add(Figure::new(name, Unit::Plain, fenced).more_is_better())?;
    report.add(
        Figure::new("The same, against unfenced", Unit::Suffix("×"), share)
            .at_least(0.7, Some(0.8)),
    )
}
