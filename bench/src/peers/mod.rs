//! The same work done by pgfleet and by another library, in turns on one server.
//!
//! `scripts/bench` installs a peer when a case needs it, and `--quick` leaves the peers out. The results of both
//! sides are checked. pg-boss and graphile-worker come from npm, at the versions in
//! bench/node/package-lock.json. They need Node 22.18 or later. If that is missing, the script installs
//! it from conda-forge with `micromamba`, in `target/peer`. PgQ is Debian's package, so it needs Debian's
//! Postgres.
//!
//! pg_lease 0.1.3 has no module here: it is part of the case `idle`, and its replica is bench/peer. That
//! starts one of its loopers for each row on each replica. Its settings are the cheapest that still keep a 30 s
//! TTL with a margin: claims every 30 s, two heartbeats in a TTL, no jitter, and a pool of 10 connections without
//! sqlx's test before each use. The two libraries differ in these ways:
//!
//! - pg_lease has a lease for each row, and renews each with an `UPDATE`, here every 15 s. pgfleet has one for
//!   each replica, and renews it every 10 s.
//! - Its declined claim is an upsert for each row, which writes even when it loses. pgfleet's is a read the first
//!   time, for up to 5,000 rows in a statement, and then usually nothing.
//! - Its takeover after a crash takes up to the TTL plus the claim interval, here 60 s. pgfleet's takes the TTL
//!   plus 2 s.
//! - Its rows are whatever loopers the app starts, and go to whoever asks first. pgfleet's are a table, whose
//!   changes the replicas follow, and are spread in even shares.
//! - Its `verify_lease_held` is a read that takes no lock. pgfleet's fence is a lock, held through the commit.

pub mod graphile_worker;
#[cfg(feature = "newest-calls")]
pub mod pg_boss;
pub mod pgq;

use std::path::Path;

use anyhow::{Context, Result};

use crate::process::Process;
use crate::replica::Request;
use crate::server::Server;

/// Runs one of the programs in bench/node, and returns once it has started.
async fn node(
    folder: Option<&Path>,
    program: &str,
    arguments: &[u64],
    server: &Server,
) -> Result<Process> {
    let program = folder.context("run this case through scripts/bench")?.join(program);
    let mut line = vec![program.display().to_string()];
    line.extend(arguments.iter().map(u64::to_string));
    let line: Vec<_> = line.iter().map(String::as_str).collect();
    let mut process = Process::spawn(Path::new("node"), &line, server.url())?;
    process.ask(Request::Counts).await?;
    Ok(process)
}
