//! A backlog of events, drained by a cursor and by a consumer of PgQ.
//!
//! PgQ 3.5 is a queue of events that, like a cursor, reads the difference of two snapshots. Each side gets
//! 200,000 events with a text of 32 bytes, written in transactions of 500, and is vacuumed and analyzed. One
//! consumer on tokio-postgres then reads them in batches of 500, checks their order, and commits its position
//! after each. The handler either only reads, as a relay does, or also inserts one row in the batch's
//! transaction.
//!
//! PgQ's ticks are made beforehand, one for each batch, so its ticker costs it nothing. Its statements are
//! prepared, and pipelined so that a batch takes two round trips, or three with the write. The cursor's time
//! includes declaring it, claiming it and checking its table.
//!
//! The cursor's time in Postgres goes to turning each row into JSON, about 0.4 ms a batch, and to the batch's
//! fenced commit, 0.15 ms.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tokio_postgres::types::ToSql;

use crate::cases::drain::{self, Event};
use crate::cases::fence;
use crate::report::{Figure, Report, TIMES, Unit, ratios};
use crate::server::{Server, connect};
use crate::size::Size;

/// The events in each transaction of the writer's, and in each batch. It is a cursor's default.
const BATCH: u64 = 500;

/// Runs `insert` on the numbers `n` up to `events`, with a transaction for each batch and `then` after it.
async fn fill(server: &Server, events: u64, insert: &str, then: &str) -> Result<()> {
    let sql = format!(
        "DO $$ BEGIN FOR low IN 1..{events} BY {BATCH} LOOP
             {insert} FROM generate_series(low, least(low + {BATCH} - 1, {events})) n; COMMIT; {then} COMMIT;
         END LOOP; END $$"
    );
    for sql in [&sql, "VACUUM ANALYZE", "CHECKPOINT"] {
        server.client.batch_execute(sql).await?;
    }
    Ok(())
}

async fn cursor_seconds(server: &Server, events: u64, writes: bool) -> Result<f64> {
    server.client.batch_execute(drain::TABLE).await?;
    fill(server, events, "INSERT INTO event (body) SELECT md5(n::text)", "").await?;
    drain::follow(server, events, writes).await
}

/// Each batch is taken, read and finished in one transaction, in two round trips, and a third if it `writes`.
async fn pgq_seconds(server: &Server, events: u64, writes: bool) -> Result<f64> {
    let create = "SELECT pgq.create_queue('q'), pgq.register_consumer('q', 'c')";
    server.client.batch_execute(create).await?;
    // A tick ends a batch. Without these settings the ticker would wait for more time to pass.
    let settings = "SELECT pgq.set_queue_config('q', 'ticker_max_lag', '0')";
    server.client.batch_execute(settings).await?;
    let insert = "PERFORM pgq.insert_event('q', 'event', md5(n::text))";
    fill(server, events, insert, "PERFORM pgq.ticker('q');").await?;

    let client = connect(server.url()).await?;
    let read = "SELECT batch, ev_id, ev_data FROM pgq.next_batch('q', 'c') batch, pgq.get_batch_events(batch)";
    let (read, finish) =
        (client.prepare(read).await?, client.prepare("SELECT pgq.finish_batch($1)").await?);
    let write = client.prepare(fence::INSERT).await?;
    let (began, mut last) = (Instant::now(), 0);
    while last < events {
        let ((), rows) =
            tokio::try_join!(biased; client.batch_execute("BEGIN"), client.query(&read, &[]))?;
        let batch: i64 = rows.first().context("PgQ gave an empty batch")?.get(0);
        ensure!(
            rows.len() as u64 == BATCH.min(events - last),
            "PgQ gave a batch of {}",
            rows.len()
        );
        for row in &rows {
            Event { id: row.get::<_, i64>(1).try_into()?, body: row.get(2) }.check(&mut last)?;
        }
        if writes {
            client.execute(&write, &[&i64::try_from(rows.len())?]).await?;
        }
        let batch: [&(dyn ToSql + Sync); 1] = [&batch];
        tokio::try_join!(biased; client.execute(&finish, &batch), client.batch_execute("COMMIT"))?;
    }
    let seconds = began.elapsed().as_secs_f64();
    ensure!(
        server.value::<bool>("SELECT pgq.next_batch('q', 'c') IS NULL").await?,
        "PgQ has a batch left"
    );
    server.client.batch_execute("SELECT pgq.drop_queue('q', true)").await?;
    Ok(seconds)
}

pub async fn run(size: &Size, report: &mut Report) -> Result<()> {
    let (server, events) = (Server::start(size).await?, size.most_rows() * 2);
    server.client.batch_execute(&format!("CREATE EXTENSION pgq; {}", fence::TABLE)).await?;
    for (writes, handler) in [(false, "that only reads"), (true, "that writes once for each batch")]
    {
        let rate = async |seconds: f64| {
            let sql = "WITH gone AS (DELETE FROM entry RETURNING amount) SELECT coalesce(sum(amount), 0)::bigint FROM gone";
            let written: i64 = server.value(sql).await?;
            ensure!(
                written.unsigned_abs() == events * u64::from(writes),
                "{written} events were written"
            );
            Ok(events as f64 / seconds)
        };
        let (mut theirs, mut ours) = (Vec::new(), Vec::new());
        for _ in 0..size.repetitions {
            theirs.push(rate(pgq_seconds(&server, events, writes).await?).await?);
            ours.push(rate(cursor_seconds(&server, events, writes).await?).await?);
        }
        report.detail(format!("pgq, with a handler {handler}"), server.take_statements().await?)?;
        let lead = Figure::new("The same, against PgQ", TIMES, ratios(&ours, &theirs));
        for (what, rates) in [("PgQ", theirs), ("a cursor", ours)] {
            let name = format!("Events a second from {what}, to a handler {handler}");
            report.add(Figure::new(name, Unit::Plain, rates).more_is_better())?;
        }
        report.add(if writes { lead.more_is_better() } else { lead.at_least(1.0) })?;
    }
    Ok(())
}
