//! Migrating a million hourly rows from format 2.
//!
//! A schema of format 2 is filled by SQL, as a fleet leaves it that has run 1,000,000 hourly rows for 20 hours
//! and has then shut down. Each row has a track record, 20 recent runs, and a claim and a release in the history.
//! The time is that of the whole `pgfleet migrate` process, measured once. Afterwards the views must show as much
//! history as before, and the same past for one row.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::replica::KIND;
use crate::report::{Figure, Report, SECONDS, count};
use crate::server::Server;
use crate::size::Size;

const FORMAT_2: &str = include_str!("../../../tests/fixtures/format-2.sql");

/// What a fleet leaves that has run each row for 20 hours under one claim, and has then shut down.
const PAST: &str = "
    CREATE TEMPORARY VIEW past AS
        SELECT id, kind, key, row_number() OVER (ORDER BY id) AS token FROM worker;
    INSERT INTO track_record (worker_id, slot, token, sequence, failures, last_run_at, next_tick_at)
        SELECT id, 0, token, 20, 0, now() - interval '1 minute', now() + interval '59 minutes' FROM past;
    INSERT INTO recent_success (worker_id, slot, token, number, began, micros, replicas)
        SELECT id, 0, token, 20,
               ARRAY(SELECT now() - interval '1 minute' - hours * interval '1 hour' FROM generate_series(19, 0, -1) hours),
               array_fill(100::bigint, '{20}'), array_fill('replica-0'::text, '{20}')
        FROM past;
    INSERT INTO claim_log (at, token, slot, event, kind, key, replica, reason)
        SELECT now() - interval '20 hours', token, 0, 'claimed', kind, key, 'replica-0', NULL FROM past
        UNION ALL
        SELECT now(), token, 0, 'released', kind, key, 'replica-0', 'shutdown' FROM past;
    DROP VIEW past";

/// What the views show of all the history, and of one row.
const SHOWN: &str = "
    SELECT jsonb_build_array(
        (SELECT count(*) FROM history),
        (SELECT jsonb_agg(h ORDER BY at) FROM history h WHERE (kind, key) = (w.kind, w.key)),
        (SELECT jsonb_agg(at ORDER BY at) FROM run WHERE (kind, key) = (w.kind, w.key)),
        w.last_run_at)
    FROM worker_state w WHERE (kind, key) = (SELECT kind, key FROM worker LIMIT 1)";

pub async fn run(size: &Size, report: &mut Report) -> Result<()> {
    let (rows, server) = (size.most_rows() * 10, Server::start(size).await?);
    let declare = format!(
        "INSERT INTO worker (kind, key, poll_rate)
         SELECT '{KIND}', 'row-' || n, '1 hour' FROM generate_series(1, {rows}) AS n"
    );
    for sql in [FORMAT_2, &declare, PAST, "VACUUM ANALYZE", "CHECKPOINT"] {
        server.client.batch_execute(sql).await?;
    }
    let before: Value = server.value(SHOWN).await?;

    let began = Instant::now();
    let output = server.command("migrate")?.output().await?;
    let seconds = began.elapsed().as_secs_f64();
    ensure!(output.status.success(), "the migration failed: {output:?}");
    let format: i32 = server.value("SELECT max(version) FROM migration").await?;
    ensure!(format > 2, "the schema still has format {format}");
    let after: Value = server.value(SHOWN).await?;
    ensure!(after == before, "the views showed {before}, and after the migration {after}");

    let name = format!("Migrating {} hourly rows from format 2", count(rows));
    report.add(Figure::new(name, SECONDS, [seconds]).at_most(60.0))
}
