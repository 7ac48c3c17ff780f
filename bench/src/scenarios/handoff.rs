//! The scenarios in which all rows and all replicas are alike.
//!
//! Three replicas with the default settings hold 1,000 rows. Before each signal, every replica's wait between
//! attempts to claim a row has reached its cap. The clock is the database's, and runs from just before the signal
//! to the claim's entry in `history`. In the rolling restart, a replica starts or stops every 5 s, the new one
//! first.
//!
//! A handoff after SIGTERM is three statements in a row: the release, and a claim by each other replica.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use futures_util::FutureExt;
use futures_util::future::try_join_all;
use rustix::process::Signal;
use tokio::time::sleep;

use super::stage::{Stage, WAITS};
use super::{AFTERMATH, Figures, TTL, Turn, figure, side_by_side};
use crate::report::{Figure, Report, Unit, count};
use crate::size::Size;

const WIDEST_GAP_IN_A_KIND: &str = "
    SELECT max(gap) FROM (
        SELECT max(held) - min(held) AS gap FROM (
            SELECT kind, (SELECT count(*) FROM instance WHERE replica_id = r.id AND kind = k.kind) AS held
            FROM replica r, unnest(r.kinds) AS k (kind)) AS counts
        GROUP BY kind) AS gaps";

/// How replicas learn of a freed row.
#[derive(Clone, Copy, PartialEq)]
enum News {
    Notified,
    Polled,
}

pub async fn run(size: &Size, report: &mut Report) -> Result<()> {
    let (stage, turn) = (|| Stage::new(size), &Turn::default());
    let scenarios = vec![
        ("SIGKILL", sigkill(stage().await?, turn, News::Notified).boxed_local()),
        ("SIGTERM, no NOTIFY", polled_sigterm(stage().await?, turn).boxed_local()),
        ("SIGKILL, no NOTIFY", sigkill(stage().await?, turn, News::Polled).boxed_local()),
        ("Two replicas join one", join(stage().await?, turn).boxed_local()),
        ("30 kinds of one row each", many_kinds(stage().await?).boxed_local()),
        ("Rolling restart", rolling_restart(stage().await?, turn).boxed_local()),
        ("Nothing changes for 150 s", nothing_changes(stage().await?).boxed_local()),
        ("One replica crash-loops", crash_loop(stage().await?).boxed_local()),
    ];
    side_by_side(scenarios, report).await
}

/// Each sample has a fleet of its own, so that their backoffs climb at the same time.
pub async fn run_sigterm(size: &Size, report: &mut Report) -> Result<()> {
    let start = async |_| three_at_cap(Stage::new(size).await?, News::Notified).await;
    let (mut medians, mut lasts) = (Vec::new(), Vec::new());
    for mut stage in try_join_all((0..size.repetitions).map(start)).await? {
        let (median, last) = sigterm(&mut stage).await?;
        medians.push(median * 1000.0);
        lasts.push(last * 1000.0);
    }
    let (rows, millis) = (count(size.scenario_rows.into()), Unit::Suffix(" ms"));
    let name = format!("{rows} rows: from SIGTERM to the last claim");
    report.add(Figure::new(name, millis, lasts).beats_release(1.5))?;
    report.add(Figure::new("The same, to the median claim", millis, medians))
}

async fn three_at_cap(mut stage: Stage, news: News) -> Result<Stage> {
    if news == News::Polled {
        stage.template.listen = false;
        stage.server.client.batch_execute("UPDATE setting SET notify = false").await?;
    }
    stage.fill(&["a", "b", "c"]).await?;
    stage.until_at_cap().await?;
    Ok(stage)
}

/// The seconds from the signal to the median claim, and to the last.
async fn sigterm(stage: &mut Stage) -> Result<(f64, f64)> {
    let sent = stage.end("a", Signal::TERM).await?;
    stage.until_even().await?;
    let median = format!("SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY wait) FROM {WAITS}");
    Ok((stage.measure(&median, sent).await?, stage.last_claim(sent).await?))
}

async fn polled_sigterm(stage: Stage, turn: &Turn) -> Figures {
    let mut stage = three_at_cap(stage, News::Polled).await?;
    let _turn = turn.lock().await;
    let (median, last) = sigterm(&mut stage).await?;
    Ok(vec![
        figure("seconds to the median claim", median, 1.1),
        figure("seconds to the last claim", last, 2.0),
    ])
}

async fn sigkill(stage: Stage, turn: &Turn, news: News) -> Figures {
    let mut stage = three_at_cap(stage, news).await?;
    let _turn = turn.lock().await;
    // The worst moment, as the lease then has a whole TTL to run.
    let renewed = "SELECT renewed_at > now() - interval '50 ms' FROM replica WHERE name = 'a'";
    while !stage.server.value::<bool>(renewed).await? {
        sleep(Duration::from_millis(20)).await;
    }
    let sent = stage.end("a", Signal::KILL).await?;
    stage.until_even().await?;
    let last = stage.last_claim(sent).await?;
    // Polling may take one reconcile longer.
    let must = TTL + if news == News::Polled { 3.0 } else { 2.0 };
    Ok(vec![figure("seconds to the last claim", last, must)])
}

/// Returns when the two were started.
async fn two_join_one(stage: &mut Stage) -> Result<SystemTime> {
    stage.fill(&["a"]).await?;
    let began = stage.now().await?;
    stage.start("b").await?;
    stage.start("c").await?;
    stage.until_even().await?;
    Ok(began)
}

async fn join(mut stage: Stage, turn: &Turn) -> Figures {
    let turn = turn.lock().await;
    let began = two_join_one(&mut stage).await?;
    drop(turn);
    sleep(AFTERMATH).await;
    let gap: i64 = stage.server.value(WIDEST_GAP_IN_A_KIND).await?;
    let fewest = f64::from(stage.rows() * 2 / 3);
    Ok(vec![
        figure("seconds to the last move", stage.last_claim(began).await?, 25.0),
        figure("widest gap in a kind's counts", gap as f64, 1.0),
        figure("moves, over the fewest possible", stage.moves(began).await? / fewest, 1.1),
    ])
}

async fn many_kinds(stage: Stage) -> Figures {
    let mut stage = stage.with_kinds(&[1; 30]);
    two_join_one(&mut stage).await?;
    sleep(AFTERMATH).await;
    let off: i64 = stage.server.value("SELECT max(abs(instances - 10)) FROM replica").await?;
    Ok(vec![figure("most rows over or under 10 on a replica", off as f64, 1.0)])
}

async fn rolling_restart(stage: Stage, turn: &Turn) -> Figures {
    const STEP: Duration = Duration::from_secs(5);
    let mut stage = three_at_cap(stage, News::Notified).await?;
    let turn = turn.lock().await;
    let began = stage.now().await?;
    for (old, new) in [("a", "d"), ("b", "e"), ("c", "f")] {
        stage.start(new).await?;
        sleep(STEP).await;
        stage.end(old, Signal::TERM).await?;
        sleep(STEP).await;
    }
    drop(turn);
    sleep(AFTERMATH).await;
    stage.until_even().await?;
    let unheld = "
        SELECT max(date_part('epoch', unheld)) FROM (
            SELECT event, at - lag(at) OVER (PARTITION BY kind, key ORDER BY at) AS unheld
            FROM history WHERE at > $1) AS events
        WHERE event = 'claimed'";
    Ok(vec![
        figure("moves per row", stage.moves(began).await? / f64::from(stage.rows()), 1.2),
        figure("longest that a row was unheld, seconds", stage.measure(unheld, began).await?, 1.0),
    ])
}

async fn nothing_changes(stage: Stage) -> Figures {
    let stage = three_at_cap(stage, News::Notified).await?;
    let began = stage.now().await?;
    sleep(Duration::from_secs(150)).await;
    stage.until_even().await?;
    Ok(vec![figure("moves", stage.moves(began).await?, 0.0)])
}

async fn crash_loop(stage: Stage) -> Figures {
    /// Seconds down and then up. The longest pause lets all of its leases expire.
    const LIVES: [(u64, u64); 9] =
        [(1, 2), (1, 1), (2, 5), (10, 3), (20, 1), (35, 8), (25, 2), (1, 1), (1, 1)];
    let mut stage = three_at_cap(stage, News::Notified).await?;
    let began = stage.now().await?;
    for (down, up) in LIVES {
        stage.end("c", Signal::KILL).await?;
        sleep(Duration::from_secs(down)).await;
        stage.start("c").await?;
        sleep(Duration::from_secs(up)).await;
    }
    let lost =
        "SELECT count(*) FROM history WHERE replica <> 'c' AND event <> 'claimed' AND at > $1";
    Ok(vec![figure("rows that the healthy two gave up", stage.measure(lost, began).await?, 0.0)])
}
