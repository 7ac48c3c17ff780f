//! Many schedules that are all due in the same second.
//!
//! Each of 10,000 schedules fires every minute, and inserts one row in its firing's transaction. That `INSERT` is
//! not counted. The delay runs from the scheduled time to the last of those inserts, by the database's clock.
//! Each schedule must have inserted exactly one.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use pgfleet::Declare;
use pgfleet::schedule::{Missed, Schedule};
use tokio::time::sleep;

use crate::process::{Process, until, until_held};
use crate::replica::{KIND, Role};
use crate::report::{Figure, Report, SECONDS, Unit, count};
use crate::server::{Server, key};
use crate::size::Size;

const TABLE: &str = "CREATE TABLE fired (
    key text NOT NULL, due timestamptz NOT NULL, at timestamptz NOT NULL DEFAULT clock_timestamp())";

/// What each handler runs in its firing's transaction.
pub const INSERT: &str = "INSERT INTO fired (key, due) VALUES ($1, $2)";

/// Three replicas that hold the schedules.
pub async fn start(size: &Size, server: &Server, expression: &str) -> Result<Vec<Process>> {
    server.client.batch_execute(TABLE).await?;
    let mut replicas = Process::replicas(server.url(), 3, &Role::Schedules).await?;
    let schedule = Schedule::new(expression)?.missed(Missed::All);
    let row = |row| Declare::new(KIND, key(row)).poll_rate(size.poll_rate).config(&schedule);
    server.declare(Declare::many((0..size.schedules()).map(row))).await?;
    until_held(&mut replicas, size.schedules()).await?;
    Ok(replicas)
}

/// Waits until every schedule has fired once for `due`, and gives the last one's delay in seconds.
/// The statements are counted from just before `due`.
pub async fn last_delay(size: &Size, server: &Server, due: SystemTime) -> Result<f64> {
    let (schedules, pause) = (size.schedules(), size.poll_rate / 4);
    sleep(due.duration_since(SystemTime::now()).unwrap_or_default().saturating_sub(pause)).await;
    server.take_statements().await?;
    let all_fired = async || {
        sleep(pause).await;
        let sql = "SELECT count(*) FROM fired WHERE due = $1";
        Ok(server.client.query_one(sql, &[&due]).await?.get::<_, i64>(0).unsigned_abs()
            >= schedules)
    };
    until("every schedule has fired", all_fired).await?;
    let sql = "SELECT count(*) = count(DISTINCT key), extract(epoch FROM max(at) - $1)::float8 FROM fired WHERE due = $1";
    let row = server.client.query_one(sql, &[&due]).await?;
    ensure!(row.get::<_, bool>(0), "a schedule fired twice");
    eprintln!("The last firing was {:.1} s late", row.get::<_, f64>(1));
    Ok(row.get(1))
}

pub async fn run(size: &Size, report: &mut Report) -> Result<()> {
    let (schedules, server) = (size.schedules(), Server::start(size).await?);
    let (expression, period) = size.schedule;
    let _replicas = start(size, &server, expression).await?;

    let (mut statements, mut delays) = (Vec::new(), Vec::new());
    // The first round is not counted, as the workers' first ticks may fall into it.
    for round in 0..=size.repetitions {
        let delay = last_delay(size, &server, next_multiple(period)?).await?;
        let sent = server.take_statements().await?;
        let calls: i64 = sent.iter().map(|statement| statement.calls).sum();
        if round > 0 {
            // The handler's own INSERT is not the library's. The rounding leaves out the reconciles.
            statements.push((calls as f64 / schedules as f64 * 10.0).round() / 10.0 - 1.0);
            delays.push(delay);
            report.detail("schedules", sent)?;
        }
    }
    let name = format!("{} schedules due in one second: statements a firing", count(schedules));
    report.add(Figure::new(name, Unit::Plain, statements).at_most(7.0))?;
    let delay = Figure::new("The same: the last one's delay", SECONDS, delays);
    report.add(delay.at_most(10.0))
}

/// The next time that is a whole number of periods after 1970.
pub fn next_multiple(period: Duration) -> Result<SystemTime> {
    let periods = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs() / period.as_secs();
    Ok(UNIX_EPOCH + Duration::from_secs((periods + 1) * period.as_secs()))
}
