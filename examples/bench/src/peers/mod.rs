//! The same work done by pgfleet and by another library, in turns on one server.

pub mod graphile_worker;
#[cfg(feature = "newest-calls")]
pub mod pg_boss;
pub mod pgq;

use std::path::Path;

use anyhow::{Context, Result};

use crate::process::Process;
use crate::replica::Request;
use crate::server::Server;

/// Runs one of the programs in examples/bench/node, and returns once it has started.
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
