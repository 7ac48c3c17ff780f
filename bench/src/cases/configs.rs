//! The memory of a replica that holds nothing, beside rows with large configs.
//!
//! One replica holds 2,000 pinned rows, each with 100 KB of random letters as its config. A second one starts,
//! and its peak memory is read when it has been declined every row.

use std::slice;

use anyhow::{Result, ensure};
use pgfleet::Declare;
use rand::distr::{Alphanumeric, SampleString};

use crate::os;
use crate::process::{Process, until, until_running};
use crate::replica::{KIND, Request, Role};
use crate::report::{Figure, Report, Unit, count};
use crate::server::{HOUR, Server, key};
use crate::size::Size;

const CONFIG_BYTES: usize = 100_000;

pub async fn run(size: &Size, report: &mut Report) -> Result<()> {
    let (rows, server) = (size.mailboxes * 2, Server::start(size).await?);
    let mut holder = Process::replica(server.url(), "holder", &Role::Pinned).await?;
    let control = server.control().await?;
    let config = Alphanumeric.sample_string(&mut rand::rng(), CONFIG_BYTES);
    for row in 0..rows {
        control.send(Declare::new(KIND, key(row)).poll_rate(HOUR).config(&config)).await?;
    }
    control.shutdown().await?;
    until_running(slice::from_mut(&mut holder), rows).await?;

    let mut peaks = Vec::new();
    for _ in 0..size.repetitions {
        let mut idle = Process::replica(server.url(), "idle", &Role::Pinned).await?;
        let declined = async || Ok(idle.ask(Request::Counts).await?.declined >= rows);
        until("the second replica has been declined every row", declined).await?;
        ensure!(idle.ask(Request::Counts).await?.held == 0, "the second replica holds rows");
        peaks.push(os::peak_mb(idle.pid)?);
        idle.ask(Request::Shutdown).await?;
    }
    let name = format!(
        "Peak memory of a replica that holds nothing, beside {} configs of 100 KB",
        count(rows)
    );
    report.add(Figure::new(name, Unit::Suffix(" MB"), peaks).at_most(40.0))
}
