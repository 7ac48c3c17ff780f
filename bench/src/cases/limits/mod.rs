//! Shared limits, against a mock API on loopback that enforces them.
//!
//! Each replica has eight pollers, which acquire a permit and call a mock API on loopback, again and again. The
//! API answers at once, and counts a call as refused if as many as the rate have arrived in the second before it.
//! Each figure has 10 s to settle, and then three windows of 5 s.
//!
//! - **A 429.** The API tells one caller to pause. The clock runs from that answer to the last call that arrives.
//!   That caller's replica has the turn just then, so a pause from SQL is the harder case.
//! - **One hot row.** The baseline. Each call is one prepared `UPDATE` that reserves the next free moment, with
//!   the same 5% kept back, and a sleep until then.
//! - **Well within the budget.** Four pollers make calls of 10 ms under a limit of 2,000 a second.
//! - **New keys.** A fleet with no kinds acquires one permit for each of 1,000,000 keys.
//! - **Kills and handoffs.** Under 200 a second and 5 at once, seven replicas are replaced, in turn after
//!   `kill -9` and a shutdown. The case fails if more than five calls were open.

mod api;
pub mod poller;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use pgfleet::{Declare, SetLimit, Target};
use tokio::time::sleep;

use self::api::{Api, Call};
use self::poller::{LIMIT, Settings};
use crate::process::{Process, until, until_held};
use crate::replica::{KIND, Request, Role};
use crate::report::{Figure, Report, Unit, ratios};
use crate::server::{Server, key};
use crate::size::Size;

const SECOND: Duration = Duration::from_secs(1);
const PERCENT: Unit = Unit::Suffix("%");
const MILLIS: Unit = Unit::Suffix(" ms");

/// On each replica.
const POLLERS: u64 = 8;

struct Stage {
    server: Server,
    api: Api,
    role: Role,
    replicas: Vec<Process>,
}

/// What happened in one window.
struct Window {
    calls: Vec<Call>,
    per_second: f64,
    statements: f64,
    cores: f64,
}

impl Stage {
    async fn new(size: &Size, replicas: usize, pollers: u64, on_hot_row: bool) -> Result<Self> {
        let (server, api) = (Server::start(size).await?, Api::start().await?);
        server.control().await?.shutdown().await?;
        server.client.batch_execute(poller::HOT_ROW).await?;
        let role = Role::Poller(Settings { api: api.address, on_hot_row });
        let replicas = Process::replicas(server.url(), replicas, &role).await?;
        let mut stage = Self { server, api, role, replicas };
        stage.limit(20, None, Duration::ZERO).await?;
        let rows = (0..pollers).map(|row| Declare::new(KIND, key(row)).target(Target::NoLimit));
        stage.server.declare(Declare::many(rows)).await?;
        let claims = pollers * stage.replicas.len() as u64;
        until_held(&mut stage.replicas, claims).await?;
        Ok(stage)
    }

    /// Raises the limit, first in the API.
    async fn limit(&self, rate: u32, at_once: Option<u32>, call_takes: Duration) -> Result<()> {
        self.api.enforce(rate, at_once, call_takes);
        let limit =
            at_once.into_iter().fold(SetLimit::new(LIMIT).rate(rate, SECOND), SetLimit::at_once);
        let control = self.server.control().await?;
        control.send(limit).await?;
        self.server.client.execute("UPDATE hot_row SET rate = $1", &[&f64::from(rate)]).await?;
        Ok(control.shutdown().await?)
    }

    async fn windows(&self, size: &Size) -> Result<Vec<Window>> {
        sleep(size.busy_window * 2).await;
        let mut windows = Vec::new();
        for _ in 0..size.repetitions {
            self.server.take_statements().await?;
            let (began, cpu, _) = (Instant::now(), self.server.cpu()?, self.api.take_calls());
            sleep(size.busy_window).await;
            until("there is a call", async || Ok(self.api.has_calls())).await?;
            let (calls, seconds) = (self.api.take_calls(), began.elapsed().as_secs_f64());
            let cores = (self.server.cpu()? - cpu).as_secs_f64() / seconds;
            let statements = self.server.take_statements().await?;
            let own = statements
                .iter()
                .filter(|one| one.query.contains("._borrow(") || one.query.contains("hot_row"));
            let statements = own.map(|one| one.calls).sum::<i64>() as f64 / calls.len() as f64;
            windows.push(Window {
                per_second: calls.len() as f64 / seconds,
                calls,
                statements,
                cores,
            });
        }
        Ok(windows)
    }
}

fn each(windows: &[Window], figure: impl Fn(&Window) -> f64) -> Vec<f64> {
    windows.iter().map(figure).collect()
}

/// In percent, of three replicas.
fn least_share(Window { calls, .. }: &Window) -> f64 {
    let mut counts = std::collections::BTreeMap::<_, f64>::new();
    calls
        .iter()
        .for_each(|call| *counts.entry(call.process).or_default() += 100.0 / calls.len() as f64);
    if counts.len() < 3 { 0.0 } else { counts.into_values().fold(100.0, f64::min) }
}

fn median_wait(Window { calls, .. }: &Window) -> f64 {
    let mut waits = Vec::from_iter(calls.iter().map(|call| call.waited));
    waits.sort();
    waits[waits.len() / 2].as_secs_f64() * 1000.0
}

pub async fn run(size: &Size, report: &mut Report) -> Result<()> {
    let (mut refused, mut costs) = (0, Vec::new());
    for replicas in [1, 3, size.many_replicas] {
        let stage = Stage::new(size, replicas, POLLERS, false).await?;
        for rate in [20, 2000] {
            stage.limit(rate, None, Duration::ZERO).await?;
            let (windows, case) = (
                stage.windows(size).await?,
                format!("{rate} calls a second on {replicas} replicas"),
            );
            let used = each(&windows, |window| window.per_second * 100.0 / f64::from(rate));
            report.add(
                Figure::new(format!("{case}: share of the budget used"), PERCENT, used)
                    .at_least(90.0),
            )?;
            if rate == 2000 {
                let statements = each(&windows, |window| window.statements);
                report.add(
                    Figure::new("The same: statements for each permit", Unit::Plain, statements)
                        .at_most(0.05),
                )?;
            }
            if replicas == 3 {
                let share = each(&windows, least_share);
                report.add(
                    Figure::new("The same: the least that one replica gets", PERCENT, share)
                        .at_least(25.0),
                )?;
                costs = each(&windows, |window| window.cores);
            }
        }
        refused += stage.api.refused();
        if replicas == 3 {
            pauses(size, &stage, report).await?;
        }
    }
    report.add(
        Figure::new("Calls that the API refused in all of those", Unit::Plain, [refused as f64])
            .at_most(0.0),
    )?;
    hot_row(size, &costs, report).await?;
    within_the_budget(size, report).await?;
    kills(size, report).await
}

/// The replica that draws the 429 is the one whose turn it is, so a pause from outside is the harder case.
async fn pauses(size: &Size, stage: &Stage, report: &mut Report) -> Result<()> {
    let in_sql = "SELECT pause_limit($1, make_interval(secs => $2))";
    for (is_from_api, start) in [(true, "a 429"), (false, "a `pause_limit` in SQL")] {
        let mut samples = Vec::new();
        for _ in 0..size.repetitions * 3 {
            sleep(size.busy_window.mul_f64(0.1 + rand::random::<f64>() / 10.0)).await;
            until("the calls go on", async || Ok(stage.api.has_calls())).await?;
            let mut asked = Instant::now();
            if is_from_api {
                asked = stage.api.ask_for_pause().await?;
            } else {
                stage
                    .server
                    .client
                    .execute(in_sql, &[&LIMIT, &poller::PAUSE.as_secs_f64()])
                    .await?;
            }
            sleep(poller::PAUSE * 3 / 4).await;
            let last = stage.api.take_calls().last().context("no call")?.at;
            samples.push(last.saturating_duration_since(asked).as_secs_f64() * 1000.0);
        }
        let name = format!("From {start} to the last call on any of three replicas");
        report.add(Figure::new(name, MILLIS, samples).at_most(100.0))?;
    }
    Ok(())
}

async fn hot_row(size: &Size, own_cores: &[f64], report: &mut Report) -> Result<()> {
    let stage = Stage::new(size, 3, POLLERS, true).await?;
    stage.limit(2000, None, Duration::ZERO).await?;
    let windows = stage.windows(size).await?;
    let (used, cores) =
        (each(&windows, |window| window.per_second / 20.0), each(&windows, |window| window.cores));
    report.add(Figure::new(
        "One hot row, 2000 calls a second on 3 replicas: share of the budget used",
        PERCENT,
        used,
    ))?;
    report.add(Figure::new(
        "The same: statements for each permit",
        Unit::Plain,
        each(&windows, |window| window.statements),
    ))?;
    report.add(Figure::new(
        "The same: calls that the API refused",
        Unit::Plain,
        [stage.api.refused() as f64],
    ))?;
    report.add(Figure::new(
        "The same: Postgres CPU, against a shared limit's",
        crate::report::TIMES,
        ratios(&cores, own_cores),
    ))
}

async fn within_the_budget(size: &Size, report: &mut Report) -> Result<()> {
    let stage = Stage::new(size, 1, 4, false).await?;
    for (at_once, terms) in [(None, "a rate"), (Some(100), "a rate and an `at_once`")] {
        stage.limit(2000, at_once, Duration::from_millis(10)).await?;
        let waits = each(&stage.windows(size).await?, median_wait);
        report.add(
            Figure::new(format!("`acquire` well within {terms}, median"), MILLIS, waits)
                .at_most(0.1),
        )?;
    }
    stage
        .server
        .client
        .batch_execute("UPDATE worker SET suspended = true WHERE kind = 'bench'")
        .await?;
    stage
        .server
        .until("SELECT NOT EXISTS (SELECT FROM instance WHERE kind = 'bench')", SECOND / 2)
        .await?;
    sleep(SECOND / 2).await;
    let statements =
        stage.server.measure(1, size.busy_window).await?.statements.into_iter().flatten();
    let idle =
        statements.filter(|one| one.query.contains("._borrow(")).map(|one| one.calls).sum::<i64>()
            as f64;
    report.add(
        Figure::new("Statements for a limit that nobody uses", Unit::Plain, [idle]).at_most(0.0),
    )?;

    let (fleet, keys) = (stage.server.control().await?, size.rows[2] * 10);
    fleet.send(SetLimit::new("keyed").rate(1, SECOND)).await?;
    let began = Instant::now();
    let caller = async |first| {
        for number in (first..keys).step_by(64) {
            drop(fleet.acquire_for("keyed", &key(number)).await?);
        }
        anyhow::Ok(())
    };
    try_join_all((0..64).map(caller)).await?;
    let rate = keys as f64 / began.elapsed().as_secs_f64();
    report.add(
        Figure::new(
            "Permits a second, each for a new key, 64 callers of the `Fleet`",
            Unit::Plain,
            [rate],
        )
        .more_is_better(),
    )?;
    Ok(fleet.shutdown().await?)
}

async fn kills(size: &Size, report: &mut Report) -> Result<()> {
    let mut stage = Stage::new(size, 3, POLLERS, false).await?;
    stage.limit(200, Some(5), Duration::from_millis(22)).await?;
    sleep(SECOND / 2).await;
    let before = stage.api.over_at_once();
    for turn in 0..size.repetitions * 7 / 3 {
        stage.api.take_calls();
        sleep(size.busy_window / 3).await;
        until("the calls go on", async || Ok(stage.api.has_calls())).await?;
        let mut old = stage.replicas.remove(0);
        if turn % 2 == 1 {
            old.ask(Request::Shutdown).await?;
        }
        drop(old);
        stage
            .replicas
            .push(Process::replica(stage.server.url(), &format!("new-{turn}"), &stage.role).await?);
    }
    ensure!(stage.api.over_at_once() == before, "more calls were open than at_once allows");
    let refused = [stage.api.refused() as f64];
    report.add(
        Figure::new("Calls over the rate, through kills and handoffs", Unit::Plain, refused)
            .at_most(0.0),
    )
}
