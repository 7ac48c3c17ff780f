//! Many schedules that are all due in the same second.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use pgfleet::Declare;
use pgfleet::schedule::{Missed, Schedule};
use tokio::time::sleep;

use crate::process::{Process, until, until_held};
use crate::replica::{KIND, Role};
use crate::report::{Figure, Report, SECONDS, Unit, count};
use crate::server::{Server, key};
use crate::size::Size;

const TABLE: &str = "CREATE TABLE fired (due timestamptz NOT NULL, at timestamptz NOT NULL DEFAULT clock_timestamp())";

/// What each handler runs in its firing's transaction.
pub const INSERT: &str = "INSERT INTO fired (due) VALUES ($1)";

pub async fn run(size: &Size, report: &mut Report) -> Result<()> {
    let (schedules, server) = (size.mailboxes * 10, Server::start(size).await?);
    let (expression, period) = size.schedule;
    server.client.batch_execute(TABLE).await?;
    let mut replicas = Process::replicas(server.url(), 3, &Role::Schedules).await?;
    let schedule = Schedule::new(expression)?.missed(Missed::All);
    let row = |row| Declare::new(KIND, key(row)).poll_rate(size.poll_rate).config(&schedule);
    server.declare(Declare::many((0..schedules).map(row))).await?;
    until_held(&mut replicas, schedules).await?;

    let (mut statements, mut delays) = (Vec::new(), Vec::new());
    // The first round is not counted, as the workers' first ticks may fall into it.
    for round in 0..=size.repetitions {
        let due = next_multiple(period)?;
        let wait = due.duration_since(SystemTime::now()).unwrap_or_default();
        sleep(wait.saturating_sub(size.poll_rate / 4)).await;
        server.take_statements().await?;
        let sql =
            "SELECT count(*), extract(epoch FROM max(at) - $1)::float8 FROM fired WHERE due = $1";
        let all_fired = async || {
            sleep(size.poll_rate / 4).await;
            let fired: i64 = server.client.query_one(sql, &[&due]).await?.get(0);
            Ok(fired.unsigned_abs() == schedules)
        };
        until("every schedule has fired", all_fired).await?;
        let sent = server.take_statements().await?;
        let calls: i64 = sent.iter().map(|statement| statement.calls).sum();
        let delay: f64 = server.client.query_one(sql, &[&due]).await?.get(1);
        eprintln!("{calls} statements, and the last firing {delay:.1} s late");
        if round > 0 {
            // The handler's own INSERT is not the library's. The rounding leaves out the reconciles.
            statements.push((calls as f64 / schedules as f64 * 10.0).round() / 10.0 - 1.0);
            delays.push(delay);
            report.detail("schedules", sent)?;
        }
    }
    let name = format!("{} schedules due in one second: statements a firing", count(schedules));
    report.add(Figure::new(name, Unit::Plain, statements).at_most(7.0, Some(5.0)))?;
    let delay = Figure::new("The same: the last one's delay", SECONDS, delays);
    report.add(delay.at_most(10.0, Some(4.0)))
}

/// The next time that is a whole number of periods after 1970.
fn next_multiple(period: Duration) -> Result<SystemTime> {
    let periods = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs() / period.as_secs();
    Ok(UNIX_EPOCH + Duration::from_secs((periods + 1) * period.as_secs()))
}
