//! How soon a wake brings its tick, and what waking from a trigger costs the writers.
//!
//! A statement trigger calls `wake` on each insert. For the latency, one writer inserts at random moments about
//! 50 ms apart, and the clock runs from before the insert is sent to the start of the pass. For the cost, 32
//! writers each commit one prepared insert at a time, with the trigger on and off in turns of 1 s.
//!
//! A wake costs two more inserts, a deferred trigger, and up to 50 reconciles a second on the same cores. A
//! transaction pays that once for each row that it wakes, however much else it writes.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use pgfleet::{Declare, Fleet};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::{sleep, timeout};
use tokio_postgres::{Client, Statement};

use super::fence::{INSERT, TABLE, Writer, rate};
use crate::report::{Figure, Report, Unit, ratios};
use crate::server::{Server, connect};
use crate::size::Size;

const WRITERS: usize = 32;

const TRIGGER: &str = "
    CREATE FUNCTION wake_relay() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN PERFORM pgfleet.wake('relay', 'all'); RETURN NULL; END $$;
    CREATE TRIGGER wake AFTER INSERT ON entry EXECUTE FUNCTION wake_relay()";

/// Commits each insert by itself, where the trigger weighs the most.
struct Autocommit(Client, Statement);

impl Writer for Autocommit {
    async fn write(&mut self) -> Result<()> {
        self.0.execute(&self.1, &[&1i64]).await?;
        Ok(())
    }
}

/// The median milliseconds from sending an insert, and so from before its commit, to the tick.
async fn latency(
    writer: &mut Autocommit,
    ticks: &mut UnboundedReceiver<Instant>,
    span: Duration,
) -> Result<f64> {
    let (began, mut samples) = (Instant::now(), Vec::new());
    while samples.is_empty() || began.elapsed() < span {
        // At random, so that some wakes meet the pause between two reconciles.
        sleep(Duration::from_millis(rand::random_range(0..100))).await;
        while ticks.try_recv().is_ok() {}
        let sent = Instant::now();
        writer.write().await?;
        let tick = timeout(Duration::from_secs(30), ticks.recv()).await?;
        samples.push(tick.context("the fleet has ended")?.saturating_duration_since(sent));
    }
    samples.sort();
    Ok(samples[samples.len() / 2].as_secs_f64() * 1000.0)
}

pub async fn run(size: &Size, report: &mut Report) -> Result<()> {
    let server = Server::start(size).await?;
    let (ticked, mut ticks) = unbounded_channel();
    let pass = move |_| std::future::ready(ticked.send(Instant::now()).map_err(Into::into));
    let fleet = Fleet::builder(server.url()).worker_fn("relay", pass).start().await?;
    fleet.send(Declare::new("relay", "all").poll_rate(Duration::from_secs(3600))).await?;
    ticks.recv().await;

    server.client.batch_execute(&format!("{TABLE}; {TRIGGER}")).await?;
    let mut writers = Vec::new();
    for _ in 0..WRITERS {
        let client = connect(server.url()).await?;
        let insert = client.prepare(INSERT).await?;
        writers.push(Autocommit(client, insert));
    }

    let mut latencies = Vec::new();
    for _ in 0..size.repetitions {
        latencies.push(latency(&mut writers[0], &mut ticks, size.busy_window).await?);
    }
    let (mut waking, mut plain) = (vec![0.0; size.repetitions], vec![0.0; size.repetitions]);
    for turn in 0..size.repetitions * size.turns as usize {
        for (switch, rates) in [("ENABLE", &mut waking), ("DISABLE", &mut plain)] {
            server
                .client
                .batch_execute(&format!("ALTER TABLE entry {switch} TRIGGER wake"))
                .await?;
            let rate = rate(&server, &mut writers, size.busy_window / size.turns).await?;
            rates[turn / size.turns as usize] += rate / f64::from(size.turns);
        }
    }
    fleet.shutdown().await?;

    let name = "From an insert whose trigger wakes a row to its tick, median";
    report.add(Figure::new(name, Unit::Suffix(" ms"), latencies).at_most(20.0))?;
    let share = ratios(&waking, &plain);
    let name = format!("Inserts a second with that trigger, {WRITERS} writers");
    report.add(Figure::new(name, Unit::Plain, waking).more_is_better())?;
    report
        .add(Figure::new("The same, against no trigger", Unit::Suffix("×"), share).more_is_better())
}
