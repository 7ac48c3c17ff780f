//! What an idempotency key costs a tell, from its sending to its answer.
//!
//! One holder of 1,000 hourly rows gets 5,000 tells without a key, and then 5,000 with random keys of 32 bytes.
//! The clock runs from the first sending to the last answer. In SQL, each `tell` is a transaction of its own. The
//! case fails if a repeat is stored.

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use pgfleet::Tell;

use super::{CALLERS, answered_rate, ensure_handled, handled};
use crate::mailbox::Command;
use crate::process::{Process, until_running};
use crate::replica::{KIND, Role};
use crate::report::{Figure, Report, TIMES, Unit, ratios};
use crate::server::{HOUR, Server, connect, declare, key};
use crate::size::Size;

const SESSIONS: usize = 8;

pub async fn run(size: &Size, report: &mut Report) -> Result<()> {
    let (server, rows) = (Server::start(size).await?, size.mailboxes);
    let control = server.control().await?;
    control.send(declare(rows, HOUR)).await?;
    let mut replicas = Process::replicas(server.url(), 1, &Role::Mail).await?;
    until_running(&mut replicas, rows).await?;

    let by_fleet = async |_, row, idempotency_key: Option<String>| {
        let tell = Tell::new(KIND, key(row), Command::Echo(0));
        control.send(idempotency_key.into_iter().fold(tell, Tell::idempotency_key)).await?;
        Ok(())
    };
    let name = format!("{CALLERS} callers of `Fleet::send`");
    compare(size, &server, &mut replicas, &name, CALLERS, by_fleet, report).await?;

    let open = async |_| {
        let client = connect(server.url()).await?;
        let tell = client.prepare("SELECT pgfleet.tell($1, $2, $3, idempotency_key => $4)").await?;
        anyhow::Ok((client, tell))
    };
    let sessions = try_join_all((0..SESSIONS).map(open)).await?;
    let body = serde_json::to_value(Command::Echo(0))?;
    let by_sql = async |caller: usize, row, idempotency_key: Option<String>| {
        let (client, tell) = &sessions[caller];
        client.execute(tell, &[&KIND, &key(row), &body, &idempotency_key]).await?;
        Ok(())
    };
    let name = format!("{SESSIONS} sessions in SQL");
    compare(size, &server, &mut replicas, &name, SESSIONS, by_sql, report).await?;
    Ok(control.shutdown().await?)
}

/// `tell` is given its caller's number, a row's, and perhaps a key.
async fn compare(
    size: &Size,
    server: &Server,
    replicas: &mut [Process],
    name: &str,
    callers: usize,
    tell: impl AsyncFn(usize, u64, Option<String>) -> Result<()>,
    report: &mut Report,
) -> Result<()> {
    let (rows, mut rates) = (size.mailboxes, [Vec::new(), Vec::new()]);
    server.take_statements().await?;
    for _ in 0..size.repetitions {
        // As random as UUIDs, which is the worst case for their index.
        let keys: Vec<_> =
            (0..rows * 5).map(|_| format!("{:032x}", rand::random::<u128>())).collect();
        for (has_key, rates) in [false, true].into_iter().zip(&mut rates) {
            let send = async |caller, n: u64| {
                tell(caller, n % rows, has_key.then(|| keys[n as usize].clone())).await
            };
            rates.push(answered_rate(server, replicas, keys.len() as u64, callers, send).await?);
        }
        let before = handled(replicas).await?;
        tell(0, 0, Some(keys[0].clone())).await?;
        ensure_handled(server, replicas, before).await.context("a repeat was stored")?;
    }
    report.detail(format!("keys, {name}"), server.take_statements().await?)?;
    let [without, with] = rates;
    let share = ratios(&with, &without);
    let name = format!("Tells with an idempotency key a second, {name}");
    report.add(Figure::new(name, Unit::Plain, with).more_is_better())?;
    report.add(Figure::new("The same, against tells without one", TIMES, share).at_least(0.6))
}
