//! What the fence and a checkpoint cost a transaction that inserts one row.
//!
//! Eight writers each repeat a transaction with one prepared `INSERT`. This is the fence's worst case: its cost
//! is fixed, and the transaction does almost nothing else. These shapes take turns of a third of a second, and a
//! sample is the mean of five turns:
//!
//! - **Unfenced.** `BEGIN`, the `INSERT` and `COMMIT`, on a tokio-postgres connection of its own.
//! - **Fenced.** `tick.transaction()`, the `INSERT` and `commit`.
//! - **A pass.** `tick.checkpoint()`, then `tick.transaction()` or `tick.sqlx_transaction(&pool)`, the `INSERT`,
//!   `save_checkpoint` and `commit`.
//! - **A progress row by hand.** `BEGIN`, the `INSERT`, a prepared `UPDATE` of its own row, and `COMMIT`, on the
//!   same driver. It keeps its position in memory.
//!
//! The writers loop within one tick, so the cost of ticking is not included. sqlx is 0.8, with its default pool,
//! which pings a connection when it lends it and when it gets it back. After each turn the table must have a row
//! for every commit, and at the end each checkpoint and progress row must equal its number of commits.
//!
//! For the figures 5 ms away, every connection goes through a proxy on loopback that holds each reply back for
//! 5 ms, rounded up to its timer's next millisecond. The proxy also counts the round trips: all that a connection
//! sends within one such delay is one.
//!
//! In the profile, the statement that takes the fence's two row locks runs for 8 µs. The rest of the fence's cost
//! is mostly the short statements that name the transaction and set its role. The function that also saves the
//! checkpoint runs for about 60 µs, and a text needs a further statement. A prepared statement in place of that
//! function is quicker, but gives no more passes a second.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use pgfleet::{Fleet, Tick};
use serde::{Deserialize, Serialize};
use sqlx::PgPool;
use tokio::sync::mpsc::unbounded_channel;
use tokio_postgres::{Client, Statement};

use crate::proxy::Proxy;
use crate::replica::KIND;
use crate::report::{Figure, Report, TIMES, Unit, mean, ratios};
use crate::server::{Server, connect, declare};
use crate::size::Size;

pub const TABLE: &str =
    "CREATE TABLE entry (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, amount bigint)";
pub const INSERT: &str = "INSERT INTO entry (amount) VALUES ($1)";
const PROGRESS: &str = "CREATE TABLE progress (key text PRIMARY KEY, value bigint NOT NULL)";
const UPDATE: &str = "UPDATE progress SET value = $2 WHERE key = $1";
const WRITERS: u64 = 8;
const DISTANCE: Duration = Duration::from_millis(5);

pub trait Writer: Send + 'static {
    /// Commits one row.
    fn write(&mut self) -> impl Future<Output = Result<()>> + Send;
}

/// Runs each writer in a task of its own for `span`, and returns the commits a second.
pub async fn rate<W: Writer>(server: &Server, writers: &mut Vec<W>, span: Duration) -> Result<f64> {
    server.client.batch_execute("TRUNCATE entry").await?;
    let began = Instant::now();
    let tasks = writers.drain(..).map(|mut writer| {
        tokio::spawn(async move {
            let mut commits = 0;
            while commits == 0 || began.elapsed() < span {
                writer.write().await?;
                commits += 1;
            }
            anyhow::Ok((writer, commits))
        })
    });
    let commits: Vec<i64>;
    (*writers, commits) = try_join_all(tasks).await?.into_iter().collect::<Result<_>>()?;
    let (elapsed, commits) = (began.elapsed(), commits.iter().sum::<i64>());
    let rows: i64 = server.value("SELECT count(*) FROM entry").await?;
    ensure!(rows == commits, "{commits} commits left {rows} rows");
    Ok(rows as f64 / elapsed.as_secs_f64())
}

/// What surrounds the `INSERT`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Shape {
    Plain,
    Fenced,
    ProgressRow,
    Checkpoint(Form),
    SqlxProgressRow,
    SqlxCheckpoint(Form),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Form {
    Number,
    Text,
}

/// A count of commits, as a checkpoint in either form.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Position {
    Number(i64),
    Text(String),
}

/// Reads the checkpoint, and gives the next count with its checkpoint.
async fn next_position(tick: &Tick, form: Form) -> Result<(i64, Position)> {
    let next = match tick.checkpoint().await? {
        None => 1,
        Some(Position::Number(last)) => last + 1,
        Some(Position::Text(last)) => last.trim_start_matches("page-").parse::<i64>()? + 1,
    };
    Ok(match form {
        Form::Number => (next, Position::Number(next)),
        Form::Text => (next, Position::Text(format!("page-{next}"))),
    })
}

impl Shape {
    const ALL: [Self; 8] = [
        Self::Plain,
        Self::Fenced,
        Self::ProgressRow,
        Self::Checkpoint(Form::Number),
        Self::Checkpoint(Form::Text),
        Self::SqlxProgressRow,
        Self::SqlxCheckpoint(Form::Number),
        Self::SqlxCheckpoint(Form::Text),
    ];
}

/// One row's writer, in any shape.
struct Pass {
    shape: Shape,
    tick: Tick,
    pool: PgPool,
    client: Client,
    insert: Statement,
    update: Statement,
    /// How many commits have moved its progress row on, and how many its checkpoint.
    progress: i64,
    checkpoints: i64,
}

impl Writer for Pass {
    async fn write(&mut self) -> Result<()> {
        let (tick, progress) = (&self.tick, self.progress + 1);
        match self.shape {
            Shape::Plain => {
                let tx = self.client.transaction().await?;
                tx.execute(&self.insert, &[&1i64]).await?;
                tx.commit().await?;
            }
            Shape::Fenced => {
                let tx = tick.transaction().await?;
                tx.execute(&tx.prepare_cached(INSERT).await?, &[&1i64]).await?;
                tx.commit().await?;
            }
            Shape::ProgressRow => {
                let tx = self.client.transaction().await?;
                tx.execute(&self.insert, &[&progress]).await?;
                tx.execute(&self.update, &[&tick.key(), &progress]).await?;
                tx.commit().await?;
                self.progress += 1;
            }
            Shape::Checkpoint(form) => {
                let (next, position) = next_position(tick, form).await?;
                let tx = tick.transaction().await?;
                tx.execute(&tx.prepare_cached(INSERT).await?, &[&next]).await?;
                tx.save_checkpoint(&position).await?;
                tx.commit().await?;
                self.checkpoints += 1;
            }
            Shape::SqlxProgressRow => {
                let mut tx = self.pool.begin().await?;
                sqlx::query(INSERT).bind(progress).execute(&mut *tx).await?;
                sqlx::query(UPDATE).bind(tick.key()).bind(progress).execute(&mut *tx).await?;
                tx.commit().await?;
                self.progress += 1;
            }
            Shape::SqlxCheckpoint(form) => {
                let (next, position) = next_position(tick, form).await?;
                let mut tx = tick.sqlx_transaction(&self.pool).await?;
                sqlx::query(INSERT).bind(next).execute(&mut *tx).await?;
                tx.save_checkpoint(&position).await?;
                tx.commit().await?;
                self.checkpoints += 1;
            }
        }
        Ok(())
    }
}

/// The writers, all of whose connections go to one URL.
struct Stage<'a> {
    server: &'a Server,
    fleet: Fleet,
    passes: Vec<Pass>,
}

impl<'a> Stage<'a> {
    async fn start(size: &Size, server: &'a Server, url: &str) -> Result<Self> {
        server.client.batch_execute(&format!("{TABLE}; {PROGRESS}")).await?;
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
        let fleet = Fleet::builder(url).worker_fn(KIND, pass).start().await?;
        fleet.send(declare(WRITERS, size.poll_rate)).await?;
        let (pool, mut passes) = (PgPool::connect(url).await?, Vec::new());
        for _ in 0..WRITERS {
            let (tick, client) =
                (lent.recv().await.context("the fleet has ended")?, connect(url).await?);
            client.execute("INSERT INTO progress VALUES ($1, 0)", &[&tick.key()]).await?;
            let (insert, update) =
                tokio::try_join!(client.prepare(INSERT), client.prepare(UPDATE))?;
            let (shape, pool) = (Shape::Plain, pool.clone());
            passes.push(Pass {
                shape,
                tick,
                pool,
                client,
                insert,
                update,
                progress: 0,
                checkpoints: 0,
            });
        }
        Ok(Self { server, fleet, passes })
    }

    async fn rate(&mut self, shape: Shape, span: Duration) -> Result<f64> {
        self.passes.iter_mut().for_each(|pass| pass.shape = shape);
        rate(self.server, &mut self.passes, span).await.with_context(|| format!("{shape:?}"))
    }

    /// Each shape's commits a second, in each repetition.
    async fn rates(&mut self, size: &Size) -> Result<HashMap<Shape, Vec<f64>>> {
        let (turn, mut turns) = (size.busy_window / 15, HashMap::<_, Vec<_>>::new());
        // The first round opens the pools' connections, and is not counted.
        for _ in 0..=size.repetitions * size.turns as usize {
            for shape in Shape::ALL {
                turns.entry(shape).or_default().push(self.rate(shape, turn).await?);
            }
        }
        let means = |turns: &[f64]| turns[1..].chunks(size.turns as usize).map(mean).collect();
        Ok(turns.iter().map(|(shape, turns)| (*shape, means(turns))).collect())
    }

    /// How often a pass of this shape waits for the server. The rounding leaves out the reconciles.
    async fn round_trips(&mut self, shape: Shape, proxy: &Proxy, size: &Size) -> Result<f64> {
        let before = proxy.round_trips();
        self.rate(shape, size.busy_window / 5).await?;
        let trips = proxy.round_trips() - before;
        let commits: i64 = self.server.value("SELECT count(*) FROM entry").await?;
        Ok((trips as f64 / commits as f64 * 10.0).round() / 10.0)
    }

    /// Checks that every stored position equals its number of commits.
    async fn end(self) -> Result<()> {
        let sql = "SELECT p.value, ltrim(c.value #>> '{}', 'page-')::bigint FROM progress p JOIN checkpoint c USING (key) WHERE key = $1";
        for Pass { tick, progress, checkpoints, .. } in &self.passes {
            let row = self.server.client.query_one(sql, &[&tick.key()]).await?;
            let (stored, commits) = ((row.get(0), row.get(1)), (*progress, *checkpoints));
            ensure!(stored == commits, "{commits:?} commits left the positions {stored:?}");
        }
        Ok(self.fleet.shutdown().await?)
    }
}

/// Only the figures on loopback have musts.
fn add_figures(report: &mut Report, rates: &HashMap<Shape, Vec<f64>>, is_near: bool) -> Result<()> {
    let place = if is_near {
        format!("{WRITERS} writers")
    } else {
        format!("{} ms away", DISTANCE.as_millis())
    };
    let rate = |name: &str, shape| {
        Figure::new(format!("{name}, {place}"), Unit::Plain, &*rates[&shape]).more_is_better()
    };
    let against = |name: &str, above, below| {
        let shares = ratios(&rates[&above], &rates[&below]);
        Figure::new(format!("The same, against {name}"), TIMES, shares).more_is_better()
    };
    report.add(rate("Fenced one-row transactions a second", Shape::Fenced))?;
    let share = against("unfenced", Shape::Fenced, Shape::Plain);
    report.add(if is_near { share.at_least(0.72) } else { share })?;
    for (driver, ours, by_hand, must) in [
        ("tokio-postgres", Shape::Checkpoint as fn(Form) -> Shape, Shape::ProgressRow, 2.0),
        ("sqlx", Shape::SqlxCheckpoint, Shape::SqlxProgressRow, 1.7),
    ] {
        for (form, name) in [(Form::Number, "number"), (Form::Text, "text")] {
            let passes = rate(
                &format!("Passes a second on {driver}, with a {name} as checkpoint"),
                ours(form),
            );
            report.add(if is_near { passes.beats_release(must) } else { passes })?;
            report.add(against("a progress row by hand", ours(form), by_hand))?;
        }
    }
    Ok(())
}

pub async fn run(size: &Size, report: &mut Report) -> Result<()> {
    let server = Server::start(size).await?;
    let mut stage = Stage::start(size, &server, server.url()).await?;
    let near = stage.rates(size).await?;
    stage.end().await?;
    report.detail("fence", server.take_statements().await?)?;
    add_figures(report, &near, true)?;

    let server = Server::start(size).await?;
    let proxy = Proxy::start(server.port());
    let mut stage = Stage::start(size, &server, &server.url_via(&proxy)).await?;
    proxy.all().delay_replies(DISTANCE);
    add_figures(report, &stage.rates(size).await?, false)?;
    let trips = stage.round_trips(Shape::Checkpoint(Form::Number), &proxy, size).await?;
    let name = "Round trips of a pass with a checkpoint, on tokio-postgres";
    report.add(Figure::new(name, Unit::Plain, [trips]).at_most(4.0))?;
    let trips = stage.round_trips(Shape::SqlxCheckpoint(Form::Number), &proxy, size).await?;
    report.add(Figure::new("The same on sqlx, with its pool's pings", Unit::Plain, [trips]))?;
    proxy.heal();
    stage.end().await
}
