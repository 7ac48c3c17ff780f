//! The scenarios of `crash_grace`, with a TTL of 30 s and, unless they say otherwise, a grace of 1 s.
//!
//! The fleets are those of `handoff`. Besides crashes, the scenarios have the events that must move no row, and
//! those after which the rows must wait for the TTL.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use futures_util::FutureExt;
use rustix::process::Signal;
use tokio::time::sleep;

use super::pgbouncer::PgBouncer;
use super::stage::{Stage, WAITS};
use super::{Figures, TTL, Turn, figure, side_by_side};
use crate::proxy::Proxy;
use crate::report::Report;
use crate::size::Size;

const GRACE: Duration = Duration::from_secs(1);

/// A grace, the time between two reconciles, and the seconds that a takeover may then take.
struct Timings(Duration, Duration, f64);

const USUAL: Timings = Timings(GRACE, Duration::from_secs(1), 2.5);
const QUICK: Timings = Timings(Duration::from_millis(250), Duration::from_millis(250), 1.0);

/// Why a crashed or unreachable replica's rows must wait for the TTL.
#[derive(Clone, Copy, PartialEq)]
enum Wait {
    Stopped,
    Silent,
    Pooled,
    OptionOff,
}

pub async fn run(size: &Size, report: &mut Report) -> Result<()> {
    let stage = async || {
        let mut stage = Stage::new(size).await?;
        stage.template.crash_grace = Some(GRACE);
        anyhow::Ok(stage)
    };
    let turn = &Turn::default();
    // They take their turns in this order, so those that wait longest come first.
    let scenarios = vec![
        ("Idle with a grace", idle([stage().await?, Stage::new(size).await?], turn).boxed_local()),
        ("SIGKILL with a grace", sigkill(stage().await?, turn, USUAL).boxed_local()),
        ("SIGKILL, 250 ms timings", sigkill(stage().await?, turn, QUICK).boxed_local()),
        ("Connections are reset", reset(stage().await?, turn).boxed_local()),
        ("Reset, and refused for 5 s", refused(stage().await?, turn).boxed_local()),
        ("Postgres restarts", server_restart(stage().await?, turn).boxed_local()),
        ("A shared proxy restarts", proxy_restart(stage().await?, turn).boxed_local()),
        ("SIGSTOP", ttl_decides(stage().await?, turn, Wait::Stopped).boxed_local()),
        ("A silent network", ttl_decides(stage().await?, turn, Wait::Silent).boxed_local()),
        ("SIGKILL behind PgBouncer", ttl_decides(stage().await?, turn, Wait::Pooled).boxed_local()),
        (
            "SIGKILL, the option off",
            ttl_decides(stage().await?, turn, Wait::OptionOff).boxed_local(),
        ),
    ];
    side_by_side(scenarios, report).await
}

/// Three replicas with every worker built. `a` alone reaches the server through the proxy.
async fn with_a_behind_a_proxy(stage: &mut Stage, turn: &Turn) -> Result<Proxy> {
    let _turn = turn.lock().await;
    let proxy = Proxy::start(stage.server.port());
    let url = stage.server.url_via(&proxy);
    stage.start_with("a", |a| a.url = url).await?;
    stage.fill(&["b", "c"]).await?;
    Ok(proxy)
}

async fn builds(stage: &mut Stage) -> Result<f64> {
    let mut total = 0;
    for name in ["a", "b", "c"] {
        total += stage.counts(name).await?.builds;
    }
    Ok(total as f64)
}

async fn settle() {
    sleep(Duration::from_secs(2)).await;
}

/// The kill comes just after both witnesses have looked, which is the worst moment.
async fn sigkill(
    mut stage: Stage,
    turn: &Turn,
    Timings(grace, interval, limit): Timings,
) -> Figures {
    let _turn = turn.lock().await;
    (stage.template.crash_grace, stage.template.reconcile_interval) = (Some(grace), Some(interval));
    stage.fill(&["a", "b", "c"]).await?;
    settle().await;
    // Both witnesses look now, because of the notification. Neither will for a whole interval.
    stage.server.client.batch_execute("NOTIFY pgfleet").await?;
    sleep(Duration::from_millis(70)).await;
    let sent = stage.end("a", Signal::KILL).await?;
    sleep(Duration::from_secs_f64(limit)).await;
    stage.until_even().await?;
    Ok(vec![figure("seconds to the last claim", stage.last_claim(sent).await?, limit)])
}

/// The figures of an event that must move no row and rebuild no worker.
async fn nothing_moves(
    stage: &mut Stage,
    event: impl AsyncFnOnce(&mut Stage) -> Result<()>,
) -> Figures {
    settle().await;
    let (built, began) = (builds(stage).await?, stage.now().await?);
    event(stage).await?;
    // Longer than the TTL, so that a lease which was lost would show.
    sleep(Duration::from_secs_f64(TTL + 2.0)).await;
    let last_pass = stage.counts("a").await?.last_pass;
    let idle_for = UNIX_EPOCH.elapsed()?.saturating_sub(last_pass);
    Ok(vec![
        figure("moves", stage.moves(began).await?, 0.0),
        figure("workers rebuilt", builds(stage).await? - built, 0.0),
        figure("afterwards, seconds since a pass", idle_for.as_secs_f64(), 1.0),
    ])
}

async fn reset(mut stage: Stage, turn: &Turn) -> Figures {
    let proxy = with_a_behind_a_proxy(&mut stage, turn).await?;
    nothing_moves(&mut stage, async |_| {
        let _turn = turn.lock().await;
        proxy.all().cut_open();
        settle().await;
        Ok(())
    })
    .await
}

async fn refused(mut stage: Stage, turn: &Turn) -> Figures {
    let proxy = with_a_behind_a_proxy(&mut stage, turn).await?;
    settle().await;
    let _turn = turn.lock().await;
    let began = stage.now().await?;
    proxy.all().refuse();
    sleep(Duration::from_secs(5)).await;
    proxy.heal();
    settle().await;
    // It has no rows again until a rebalance.
    let last_pass = UNIX_EPOCH + stage.counts("a").await?.last_pass;
    let stopped = last_pass.duration_since(began).unwrap_or_default().as_secs_f64();
    let first_claim = stage.measure(&format!("SELECT min(wait) FROM {WAITS}"), began).await?;
    Ok(vec![
        figure("seconds to its last pass", stopped, first_claim),
        figure("seconds to the last claim", stage.last_claim(began).await?, 2.5),
    ])
}

/// The server is down for 5 s, and `a` cannot reach it for 5 s more.
async fn server_restart(mut stage: Stage, turn: &Turn) -> Figures {
    let proxy = with_a_behind_a_proxy(&mut stage, turn).await?;
    nothing_moves(&mut stage, async |stage| {
        // Stopping and starting the server block the thread, so nothing else may be timed meanwhile.
        let held = turn.lock().await;
        stage.server.crash()?;
        proxy.all().refuse();
        let back = sleep(Duration::from_secs(10));
        sleep(Duration::from_secs(5)).await;
        stage.server.restart().await?;
        drop(held);
        back.await;
        proxy.heal();
        Ok(())
    })
    .await
}

/// The proxy is down for 5 s, and `a` cannot reach it for 5 s more.
async fn proxy_restart(mut stage: Stage, turn: &Turn) -> Figures {
    let held = turn.lock().await;
    let shared = Proxy::start(stage.server.port());
    let own = Proxy::start(shared.port());
    stage.template.url = stage.server.url_via(&shared);
    let url = stage.server.url_via(&own);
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

async fn ttl_decides(mut stage: Stage, turn: &Turn, wait: Wait) -> Figures {
    let held = turn.lock().await;
    let proxy = Proxy::start(stage.server.port());
    let pooler =
        if wait == Wait::Pooled { Some(PgBouncer::start(stage.server.url()).await) } else { None };
    let url = match &pooler {
        Some(pooler) => pooler.url().to_owned(),
        None => stage.server.url_via(&proxy),
    };
    let grace = Some(GRACE).filter(|_| wait != Wait::OptionOff);
    stage.start_with("a", |a| (a.url, a.crash_grace) = (url, grace)).await?;
    stage.fill(&["b", "c"]).await?;
    drop(held);
    settle().await;
    let warnings = stage.counts("a").await?.warnings;

    let began = stage.now().await?;
    match wait {
        Wait::Stopped => stage.signal("a", Signal::STOP)?,
        Wait::Silent => proxy.all().silence(),
        Wait::Pooled | Wait::OptionOff => stage.signal("a", Signal::KILL)?,
    }
    settle().await;
    let expiry: SystemTime =
        stage.server.value("SELECT expires_at FROM replica WHERE name = 'a'").await?;
    let rows = stage.rows();
    stage.until(&format!("SELECT sum(instances) = {rows} FROM replica WHERE name <> 'a'")).await?;
    let early = "SELECT count(*) FROM history WHERE event = 'expired' AND at < $1";
    Ok(vec![
        figure("rows freed before the lease's expiry", stage.measure(early, expiry).await?, 0.0),
        figure("seconds to the last claim", stage.last_claim(began).await?, TTL + 2.0),
        figure("warnings before the event", warnings as f64, f64::from(wait == Wait::Pooled)),
    ])
}

/// Two fleets side by side, one with the option and one without.
async fn idle(mut stages: [Stage; 2], turn: &Turn) -> Figures {
    /// Two rounds of declined claims, and one of tidying.
    const WINDOW: Duration = Duration::from_secs(60);
    let held = turn.lock().await;
    for stage in &mut stages {
        stage.server.client.batch_execute("ALTER SYSTEM SET autovacuum = off").await?;
        stage.server.client.batch_execute("SELECT pg_reload_conf()").await?;
        stage.fill(&["a", "b", "c"]).await?;
    }
    drop(held);
    for stage in &mut stages {
        stage.until_at_cap().await?;
    }
    let cost = async |stage: &Stage| {
        let usage = stage.server.measure(1, WINDOW).await?;
        // The store's pool grows whenever two calls happen to overlap.
        let connections = "SELECT count(*)::float8 FROM pg_stat_activity
                           WHERE application_name LIKE 'pgfleet %' AND application_name <> 'pgfleet store'";
        anyhow::Ok((usage, stage.server.value::<f64>(connections).await?))
    };
    let ((on, with), (off, without)) = tokio::try_join!(cost(&stages[0]), cost(&stages[1]))?;
    Ok(vec![
        figure("connections, over the option off", with - without, 0.0),
        figure("statements a second for a replica", on.calls[0] / 3.0, 2.0),
        figure("Postgres CPU, against the option off", on.cores[0] / off.cores[0], 1.2),
    ])
}
