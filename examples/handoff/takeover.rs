//! The scenarios of `crash_grace`, with a TTL of 30 s and, unless they say otherwise, a grace of 1 s.
//!
//! Each needs a throwaway server: some restart it, put a proxy in front of it, or read its CPU time.

use std::time::{Duration, SystemTime};

use pgfleet::BoxError;
use pgfleet::testing::{TempPostgres, TempPostgresBuilder};
use tokio::time::sleep;

use crate::figure::{Figures, Turn, WAITS, count, fraction, last_claim, moves};
use crate::pgbouncer::PgBouncer;
use crate::process::Signal;
use crate::proxy::Proxy;
use crate::stage::Stage;
use crate::support::Database;

const TTL: f64 = 30.0;
const GRACE: Duration = Duration::from_secs(1);

/// A grace, the time between two reconciles, and the seconds that a takeover may then take.
pub struct Timings(Duration, Duration, f64);

pub const USUAL: Timings = Timings(GRACE, Duration::from_secs(1), 2.5);
pub const QUICK: Timings = Timings(Duration::from_millis(250), Duration::from_millis(250), 1.0);

/// Why a crashed or unreachable replica's rows must wait for the TTL.
#[derive(Clone, Copy, PartialEq)]
pub enum Wait {
    Stopped,
    Silent,
    Pooled,
    OptionOff,
}

async fn stage(settings: TempPostgresBuilder) -> Result<Stage, BoxError> {
    if std::env::var_os("PGFLEET_DATABASE_URL").is_some() {
        return Err("these scenarios need servers of their own; unset PGFLEET_DATABASE_URL".into());
    }
    let open = || Database::open_with("takeover", settings.durable());
    let db = tokio::task::spawn_blocking(open).await??;
    let mut stage = Stage::new(db, &[500, 301, 199], true).await?;
    stage.template.crash_grace = Some(GRACE);
    Ok(stage)
}

fn server(stage: &mut Stage) -> Result<&mut TempPostgres, BoxError> {
    Ok(stage.db.throwaway.as_mut().ok_or("the server is not a throwaway one")?)
}

fn url_via(stage: &mut Stage, proxy: &Proxy) -> Result<String, BoxError> {
    let (own, other) = (format!(":{}/", server(stage)?.port()), format!(":{}/", proxy.port()));
    Ok(stage.db.url.replace(&own, &other))
}

/// Three replicas with every worker built. `a` alone reaches the server through the proxy.
async fn with_a_behind_a_proxy(turn: &Turn) -> Result<(Stage, Proxy), BoxError> {
    let _turn = turn.lock().await;
    let mut stage = stage(TempPostgres::builder()).await?;
    let proxy = Proxy::start(server(&mut stage)?.port());
    let url = url_via(&mut stage, &proxy)?;
    stage.start_with("a", |a| a.url = url).await?;
    stage.fill(&["b", "c"]).await?;
    Ok((stage, proxy))
}

async fn builds(stage: &mut Stage) -> Result<f64, BoxError> {
    let mut total = 0;
    for name in ["a", "b", "c"] {
        total += stage.next_report(name).await?.builds;
    }
    Ok(total as f64)
}

async fn settle() {
    sleep(Duration::from_secs(2)).await;
}

/// The kill comes just after both witnesses have looked, which is the worst moment.
pub async fn sigkill(turn: &Turn, Timings(grace, interval, limit): Timings) -> Figures {
    let _turn = turn.lock().await;
    let mut stage = stage(TempPostgres::builder()).await?;
    (stage.template.crash_grace, stage.template.reconcile_interval) = (Some(grace), Some(interval));
    stage.fill(&["a", "b", "c"]).await?;
    settle().await;
    // Both witnesses look now, because of the notification. Neither will for a whole interval.
    stage.execute(&format!("NOTIFY {}", stage.db.schema)).await?;
    sleep(Duration::from_millis(70)).await;
    let sent = stage.end("a", Signal::KILL).await?;
    sleep(Duration::from_secs_f64(limit)).await;
    stage.until_even().await?;
    Ok(vec![fraction("seconds to the last claim", last_claim(&stage, sent).await?, limit)])
}

/// The figures of an event that must move no row and rebuild no worker.
async fn nothing_moves(
    stage: &mut Stage,
    event: impl AsyncFnOnce(&mut Stage) -> Result<(), BoxError>,
) -> Figures {
    settle().await;
    let (built, began) = (builds(stage).await?, stage.now().await?);
    event(stage).await?;
    // Longer than the TTL, so that a lease which was lost would show.
    sleep(Duration::from_secs_f64(TTL + 2.0)).await;
    stage.reconnect().await?;
    let report = stage.next_report("a").await?;
    let idle_for = report.at.duration_since(report.last_pass).unwrap_or_default();
    Ok(vec![
        count("moves", moves(stage, began).await?, 0.0),
        count("workers rebuilt", builds(stage).await? - built, 0.0),
        fraction("afterwards, seconds since a pass", idle_for.as_secs_f64(), 1.0),
    ])
}

pub async fn reset(turn: &Turn) -> Figures {
    let (mut stage, proxy) = with_a_behind_a_proxy(turn).await?;
    nothing_moves(&mut stage, async |_| {
        let _turn = turn.lock().await;
        proxy.all().cut_open();
        settle().await;
        Ok(())
    })
    .await
}

pub async fn refused(turn: &Turn) -> Figures {
    let (mut stage, proxy) = with_a_behind_a_proxy(turn).await?;
    settle().await;
    let _turn = turn.lock().await;
    let began = stage.now().await?;
    proxy.all().refuse();
    sleep(Duration::from_secs(5)).await;
    proxy.heal();
    settle().await;
    // It has no rows again until a rebalance.
    let last_pass = stage.next_report("a").await?.last_pass;
    let stopped = last_pass.duration_since(began).unwrap_or_default().as_secs_f64();
    let first_claim = stage.measure(&format!("SELECT min(wait) FROM {WAITS}"), began).await?;
    Ok(vec![
        fraction("seconds to its last pass", stopped, first_claim),
        fraction("seconds to the last claim", last_claim(&stage, began).await?, 2.5),
    ])
}

/// The server is down for 5 s, and `a` cannot reach it for 5 s more.
pub async fn server_restart(turn: &Turn) -> Figures {
    let (mut stage, proxy) = with_a_behind_a_proxy(turn).await?;
    nothing_moves(&mut stage, async |stage| {
        // Stopping and starting the server block the thread, so nothing else may be timed meanwhile.
        let held = turn.lock().await;
        server(stage)?.crash()?;
        proxy.all().refuse();
        let back = sleep(Duration::from_secs(10));
        sleep(Duration::from_secs(5)).await;
        server(stage)?.restart()?;
        drop(held);
        back.await;
        proxy.heal();
        Ok(())
    })
    .await
}

/// The proxy is down for 5 s, and `a` cannot reach it for 5 s more.
pub async fn proxy_restart(turn: &Turn) -> Figures {
    let held = turn.lock().await;
    let mut stage = stage(TempPostgres::builder()).await?;
    let shared = Proxy::start(server(&mut stage)?.port());
    let own = Proxy::start(shared.port());
    stage.template.url = url_via(&mut stage, &shared)?;
    let url = url_via(&mut stage, &own)?;
    stage.start_with("a", |a| a.url = url).await?;
    stage.fill(&["b", "c"]).await?;
    drop(held);
    nothing_moves(&mut stage, async |_| {
        shared.all().refuse();
        own.all().refuse();
        for proxy in [&shared, &own] {
            sleep(Duration::from_secs(5)).await;
            proxy.heal();
        }
        Ok(())
    })
    .await
}

pub async fn ttl_decides(turn: &Turn, wait: Wait) -> Figures {
    let held = turn.lock().await;
    let mut stage = stage(TempPostgres::builder()).await?;
    let proxy = Proxy::start(server(&mut stage)?.port());
    let pooler =
        if wait == Wait::Pooled { Some(PgBouncer::start(&stage.db.url).await) } else { None };
    let url = match &pooler {
        Some(pooler) => pooler.url().to_owned(),
        None => url_via(&mut stage, &proxy)?,
    };
    let grace = Some(GRACE).filter(|_| wait != Wait::OptionOff);
    stage.start_with("a", |a| (a.url, a.crash_grace) = (url, grace)).await?;
    stage.fill(&["b", "c"]).await?;
    drop(held);
    settle().await;
    let warnings = stage.next_report("a").await?.warnings;

    let began = stage.now().await?;
    match wait {
        Wait::Stopped => stage.signal("a", Signal::STOP)?,
        Wait::Silent => proxy.all().silence(),
        Wait::Pooled | Wait::OptionOff => stage.signal("a", Signal::KILL)?,
    }
    settle().await;
    let expiry: SystemTime = stage.value("SELECT expires_at FROM replica WHERE name = 'a'").await?;
    stage.until("SELECT sum(instances) = 1000 FROM replica WHERE name <> 'a'").await?;
    let early = "SELECT count(*) FROM history WHERE event = 'expired' AND at < $1";
    Ok(vec![
        count("rows freed before the lease's expiry", stage.measure(early, expiry).await?, 0.0),
        fraction("seconds to the last claim", last_claim(&stage, began).await?, TTL + 2.0),
        count("warnings before the event", warnings as f64, f64::from(wait == Wait::Pooled)),
    ])
}

/// What three idle replicas have cost their server so far.
#[derive(Clone, Copy)]
struct Cost {
    statements: f64,
    cpu_seconds: f64,
    connections: f64,
}

async fn cost(stage: &Stage) -> Result<Cost, BoxError> {
    let others = "SELECT array_agg(pid) FROM pg_stat_activity WHERE pid <> pg_backend_pid()";
    let mut nanoseconds = 0.0;
    for pid in stage.value::<Vec<i32>>(others).await? {
        // A process may have ended since.
        let Ok(stat) = std::fs::read_to_string(format!("/proc/{pid}/schedstat")) else { continue };
        nanoseconds += stat.split(' ').next().unwrap_or_default().parse::<f64>()?;
    }
    let connections = "SELECT count(*)::float8 FROM pg_stat_activity
                       WHERE application_name ~ '^pgfleet (lease|reconcile|claims|listen)$'";
    Ok(Cost {
        statements: stage.value("SELECT sum(calls)::float8 FROM pg_stat_statements").await?,
        cpu_seconds: nanoseconds / 1e9,
        connections: stage.value(connections).await?,
    })
}

/// Two fleets side by side, one with the option and one without. It reads `/proc`, so it needs Linux.
pub async fn idle(turn: &Turn) -> Figures {
    /// Two rounds of declined claims, and one of tidying.
    const WINDOW: Duration = Duration::from_secs(60);
    let (mut stages, held) = (Vec::new(), turn.lock().await);
    for grace in [Some(GRACE), None] {
        let settings = TempPostgres::builder().setting("autovacuum", "off");
        let mut stage =
            stage(settings.setting("shared_preload_libraries", "pg_stat_statements")).await?;
        stage
            .execute("SET pg_stat_statements.track = 'none'; CREATE EXTENSION pg_stat_statements")
            .await?;
        stage.template.crash_grace = grace;
        stage.fill(&["a", "b", "c"]).await?;
        stages.push(stage);
    }
    drop(held);
    for stage in &mut stages {
        stage.until_at_cap().await?;
    }
    let (on_before, off_before) = (cost(&stages[0]).await?, cost(&stages[1]).await?);
    sleep(WINDOW).await;
    let (on, off) = (cost(&stages[0]).await?, cost(&stages[1]).await?);
    let rate = (on.statements - on_before.statements) / WINDOW.as_secs_f64() / 3.0;
    let cpu = (on.cpu_seconds - on_before.cpu_seconds) / (off.cpu_seconds - off_before.cpu_seconds);
    Ok(vec![
        count("connections, over the option off", on.connections - off.connections, 0.0),
        fraction("statements a second for a replica", rate, 2.0),
        fraction("Postgres CPU, against the option off", cpu, 1.2),
    ])
}
