//! How soon and how fast mail starts the rows of an on-demand kind, both new ones and retired ones.
//!
//! The kind is on demand, and its passes `reply` to what is there. Each set of keys is used twice: while the rows
//! are new, and after they have been retired by hand. For the median, one caller asks 40 rows, about 50 ms apart.
//! For the rate, 64 callers tell 5,000 rows, and the clock runs from the first sending to the last answer.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use pgfleet::{Ask, Fleet, Tell};
use tokio::time::sleep;

use super::{CALLERS, answered_rate};
use crate::mailbox::Command;
use crate::process::{Process, until_held};
use crate::replica::{KIND, Role};
use crate::report::{Figure, Report, Unit, count};
use crate::server::{Server, key};
use crate::size::Size;

const SORTS: [&str; 2] = ["new", "retired"];

async fn retire_all(server: &Server, replicas: &mut [Process], rows: u64) -> Result<()> {
    let sql = format!(
        "SELECT count(*) FILTER (WHERE retire(kind, key)) FROM worker WHERE kind = '{KIND}'"
    );
    let retired: i64 = server.value(&sql).await?;
    ensure!(retired.unsigned_abs() == rows, "{retired} of {rows} rows could be retired");
    until_held(replicas, 0).await?;
    let released = "SELECT count(*) = 0 FROM slot WHERE lease_id IS NOT NULL";
    server.until(released, Duration::from_millis(50)).await
}

/// The median milliseconds of an ask to each of these rows.
async fn median_ask(control: &Fleet, rows: Range<u64>) -> Result<f64> {
    let mut times = Vec::new();
    for row in rows {
        sleep(Duration::from_millis(rand::random_range(0..100))).await;
        let sent = Instant::now();
        let echo: u64 = control.ask(Ask::new(KIND, key(row), Command::Echo(row))).await?;
        times.push(sent.elapsed());
        ensure!(echo == row, "an ask got the reply to another");
    }
    times.sort();
    Ok(times[times.len() / 2].as_secs_f64() * 1000.0)
}

pub async fn run(size: &Size, report: &mut Report) -> Result<()> {
    let server = Server::start(size).await?;
    let mut replicas = Process::replicas(server.url(), 3, &Role::OnDemand).await?;
    let control = server.control().await?;
    let (asked, told) = (size.mailboxes.div_ceil(25), size.mailboxes * 5);
    let (mut medians, mut rates): ([Vec<f64>; 2], [Vec<f64>; 2]) = Default::default();

    // Each repetition has keys of its own. They are new the first time, and retired the second.
    let repetitions = size.repetitions as u64;
    for first in (0..repetitions).map(|repetition| repetition * asked) {
        for medians in &mut medians {
            medians.push(median_ask(&control, first..first + asked).await?);
            retire_all(&server, &mut replicas, asked).await?;
        }
    }
    for first in (0..repetitions).map(|repetition| repetitions * asked + repetition * told) {
        for (sort, rates) in SORTS.into_iter().zip(&mut rates) {
            let tell = async |_, row| {
                control.send(Tell::new(KIND, key(first + row), Command::Echo(row))).await?;
                Ok(())
            };
            server.take_statements().await?;
            rates.push(answered_rate(&server, &mut replicas, told, CALLERS, tell).await?);
            report.detail(format!("waking {sort} rows"), server.take_statements().await?)?;
            retire_all(&server, &mut replicas, told).await?;
        }
    }

    for (sort, medians) in SORTS.into_iter().zip(medians) {
        let name = format!("An ask to a {sort} row of an on-demand kind, median");
        report.add(Figure::new(name, Unit::Suffix(" ms"), medians).at_most(25.0))?;
    }
    for (sort, rates) in SORTS.into_iter().zip(rates) {
        let name = format!("{} {sort} rows, each sent a tell: rows woken a second", count(told));
        report.add(Figure::new(name, Unit::Plain, rates).at_least(1000.0))?;
    }
    Ok(control.shutdown().await?)
}
