//! Whether a cursor drains one huge transaction in linear time.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use pgfleet::cursor::{self, Batch, Cursor};
use pgfleet::{Declare, Fleet, Kind, Remove};
use tokio::sync::mpsc::unbounded_channel;
use tokio::time::timeout;

use crate::report::{Figure, Report, SECONDS, Unit, count, ratios};
use crate::server::Server;
use crate::size::Size;

#[derive(serde::Deserialize)]
struct Event {
    id: u64,
}

/// The seconds from declaring a cursor until its handler has had the last of `rows` rows.
async fn drain(server: &Server, rows: u64) -> Result<f64> {
    let fill = format!(
        "CREATE TABLE event (
             id   bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
             xid  xid8 NOT NULL DEFAULT pg_current_xact_id(),
             body text NOT NULL);
         CREATE INDEX ON event (xid);
         INSERT INTO event (body) SELECT md5(n::text) FROM generate_series(1, {rows}) n"
    );
    server.client.batch_execute(&fill).await?;
    server.client.batch_execute("CHECKPOINT").await?;

    let (sender, mut batches) = unbounded_channel();
    let worker = cursor::worker(move |batch: Batch<Event>| {
        let sent = sender.send(batch.rows().iter().map(|event| event.id).collect::<Vec<_>>());
        async move { Ok(sent?) }
    });
    let kind = Kind::new("drain").start_window(Duration::ZERO);
    let fleet = Fleet::builder(server.url()).worker(kind, worker).start().await?;
    let (began, mut last) = (Instant::now(), 0);
    fleet.send(Declare::new("drain", "all").config(Cursor::new("event"))).await?;
    while last < rows {
        let batch = timeout(Duration::from_secs(60), batches.recv()).await?;
        for id in batch.context("the fleet has ended")? {
            ensure!(id == last + 1, "row {id} came after row {last}");
            last = id;
        }
    }
    let seconds = began.elapsed().as_secs_f64();
    fleet.send(Remove::new("drain", "all")).await?;
    fleet.shutdown().await?;
    server.client.batch_execute("DROP TABLE event").await?;
    Ok(seconds)
}

pub async fn run(size: &Size, report: &mut Report) -> Result<()> {
    let server = Server::start(size).await?;
    let (few, many) = (size.most_rows(), size.most_rows() * 10);
    let (mut short, mut long) = (Vec::new(), Vec::new());
    for _ in 0..size.repetitions {
        short.push(drain(&server, few).await?);
        long.push(drain(&server, many).await?);
    }
    let growth = ratios(&long, &short);
    for (rows, seconds) in [(few, short), (many, long)] {
        let name = format!("A cursor drains one transaction of {} rows", count(rows));
        report.add(Figure::new(name, SECONDS, seconds))?;
    }
    let name = "The larger drain, against the smaller";
    report.add(Figure::new(name, Unit::Suffix("×"), growth).at_most(12.0, None))
}
