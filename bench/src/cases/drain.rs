//! Whether a cursor drains one huge transaction in linear time.
//!
//! A cursor with batches of 500 follows a table that one transaction filled. Each row has a text of 32 bytes. The
//! handler only checks the order and the texts' length.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use pgfleet::cursor::{self, Batch, Cursor};
use pgfleet::{Declare, Fleet, Kind};
use tokio::sync::mpsc::unbounded_channel;
use tokio::time::timeout;

use super::fence::INSERT;
use crate::report::{Figure, Report, SECONDS, Unit, count, ratios};
use crate::server::Server;
use crate::size::Size;

pub const TABLE: &str = "
    CREATE TABLE event (
        id   bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        xid  xid8 NOT NULL DEFAULT pg_current_xact_id(),
        body text NOT NULL);
    CREATE INDEX ON event (xid)";

#[derive(serde::Deserialize)]
pub struct Event {
    pub id: u64,
    /// An MD5 sum in hexadecimal.
    pub body: String,
}

impl Event {
    /// Checks that it is whole and follows `last`, and makes it the last.
    pub fn check(&self, last: &mut u64) -> Result<()> {
        let Self { id, body } = self;
        ensure!(
            *id == *last + 1 && body.len() == 32,
            "row {id} with {body:?} came after row {last}"
        );
        *last = *id;
        Ok(())
    }
}

async fn drain(server: &Server, rows: u64) -> Result<f64> {
    let fill = format!(
        "{TABLE}; INSERT INTO event (body) SELECT md5(n::text) FROM generate_series(1, {rows}) n"
    );
    server.client.batch_execute(&fill).await?;
    server.client.batch_execute("CHECKPOINT").await?;
    follow(server, rows, false).await
}

/// The seconds from declaring a cursor until its handler has had the last of `rows` rows. Drops the table.
/// If it `writes`, the handler inserts the size of each batch into `entry`.
pub async fn follow(server: &Server, rows: u64, writes: bool) -> Result<f64> {
    let ((sender, mut checked), last) = (unbounded_channel(), Mutex::new(0));
    let worker = cursor::worker(move |batch: Batch<Event>| {
        let mut last = last.lock().unwrap_or_else(PoisonError::into_inner);
        let outcome = batch.rows().iter().try_for_each(|event| event.check(&mut last));
        let end = (outcome.is_err() || *last == rows).then(|| sender.clone());
        async move {
            if writes {
                let (tx, size) = (batch.transaction().await?, i64::try_from(batch.rows().len())?);
                tx.execute(&tx.prepare_cached(INSERT).await?, &[&size]).await?;
            }
            Ok(end.map_or(Ok(()), |end| end.send(outcome))?)
        }
    });
    let kind = Kind::new("drain").start_window(Duration::ZERO);
    let fleet = Fleet::builder(server.url()).worker(kind, worker).start().await?;
    let began = Instant::now();
    fleet.send(Declare::new("drain", "all").config(Cursor::new("event"))).await?;
    timeout(Duration::from_secs(120), checked.recv()).await?.context("the fleet has ended")??;
    let seconds = began.elapsed().as_secs_f64();
    fleet.shutdown().await?;
    server.client.batch_execute("DELETE FROM worker").await?;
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
    report.add(Figure::new(name, Unit::Suffix("×"), growth).at_most(12.0))
}
