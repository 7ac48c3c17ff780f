//! The scenarios with regions, weights, ceilings and failures.

use std::time::Duration;

use anyhow::Result;
use futures_util::FutureExt;
use pgfleet::{Declare, DeclareMany};
use rustix::process::Signal;
use tokio::time::sleep;

use super::stage::Stage;
use super::{AFTERMATH, Figures, Turn, figure, side_by_side};
use crate::report::Report;
use crate::size::Size;

/// The name that a stage gives to its first kind.
const KIND: &str = "kind-0";

/// The seconds in which a fleet must settle.
const SETTLING: u64 = 30;

pub async fn run(size: &Size, report: &mut Report) -> Result<()> {
    let stage = async || anyhow::Ok(Stage::new(size).await?.with_kinds(&[size.scenario_rows]));
    let turn = &Turn::default();
    let scenarios = vec![
        ("Two regions", two_regions(stage().await?).boxed_local()),
        ("Weights and sizes", weights_and_sizes(stage().await?).boxed_local()),
        ("Weights wobble by 5%", wobbling_weights(stage().await?).boxed_local()),
        ("A crash leaves 80% room", no_room(stage().await?, turn).boxed_local()),
        ("A kind fails on one", sick_replica(stage().await?).boxed_local()),
        ("A row fails everywhere", failing_everywhere(stage().await?).boxed_local()),
    ];
    side_by_side(scenarios, report).await
}

fn rows(prefix: &str, count: u32, shape: impl Fn(Declare, u32) -> Declare) -> DeclareMany {
    Declare::many((0..count).map(|n| shape(Declare::new(KIND, format!("{prefix}-{n}")), n)))
}

/// One row in 50 is 50 times as heavy as the others.
fn uneven_rows(count: u32, light: u32) -> DeclareMany {
    rows("row", count, |row, n| row.weight(if n % 50 == 0 { 50 * light } else { light }))
}

const ALL_RUNNING: &str = "SELECT bool_and(state = 'running') FROM worker_state";

async fn two_regions(mut stage: Stage) -> Figures {
    stage.start_with("us", |replica| replica.scope = "us".into()).await?;
    stage.server.declare(rows("root", 86, |row, _| row)).await?;
    stage.until(ALL_RUNNING).await?;
    stage.server.declare(rows("eu", 36, |row, _| row.scope("eu"))).await?;
    let began = stage.now().await?;
    for name in ["eu-1", "eu-2"] {
        stage.start_with(name, |replica| replica.scope = "eu".into()).await?;
    }
    sleep(Duration::from_secs(SETTLING) + AFTERMATH).await;
    stage.until(ALL_RUNNING).await?;
    let gap: i64 =
        stage.server.value("SELECT max(instances) - min(instances) FROM replica").await?;
    Ok(vec![
        figure("seconds to the last move", stage.last_claim(began).await?, SETTLING as f64),
        figure("widest gap in the counts", gap as f64, 1.0),
    ])
}

async fn weights_and_sizes(mut stage: Stage) -> Figures {
    stage.start("a").await?;
    stage.server.declare(uneven_rows(stage.rows(), 1)).await?;
    let total: f64 = stage.server.value("SELECT sum(weight)::float8 FROM worker_state").await?;
    let even_load = total / (1.0 + 1.0 + 2.0);
    stage.until(ALL_RUNNING).await?;
    let began = stage.now().await?;
    stage.start("b").await?;
    stage.start_with("c", |replica| replica.size = 2).await?;
    sleep(Duration::from_secs(SETTLING) + AFTERMATH).await;
    stage.until(ALL_RUNNING).await?;
    let highest = format!("SELECT max((load -> '{KIND}')::float8) FROM replica");
    let highest: f64 = stage.server.value(&highest).await?;
    let moved = "SELECT sum(weight) FROM history JOIN worker USING (kind, key)
                 WHERE event = 'claimed' AND at > $1";
    let moved = stage.measure(moved, began).await?;
    Ok(vec![
        figure("seconds to the last move", stage.last_claim(began).await?, SETTLING as f64),
        figure("highest load, over an even one", highest / even_load, 1.05),
        figure("weight moved, over the least possible", moved / (total - even_load), 1.2),
    ])
}

async fn wobbling_weights(mut stage: Stage) -> Figures {
    for name in ["a", "b", "c"] {
        stage.start(name).await?;
    }
    stage.server.declare(uneven_rows(stage.rows(), 100)).await?;
    sleep(Duration::from_secs(SETTLING)).await;
    stage.until(ALL_RUNNING).await?;
    let began = stage.now().await?;
    // Each row's weight is drawn afresh from within 5% of the one that it was declared with.
    let wobble = format!(
        "UPDATE worker SET weight = CASE WHEN weight > 1000 THEN 5000 ELSE 100 END * (0.95 + random() / 10)
         WHERE kind = '{KIND}'"
    );
    for _ in 0..2 {
        stage.server.client.batch_execute(&wobble).await?;
        sleep(Duration::from_secs(60)).await;
    }
    Ok(vec![figure("moves", stage.moves(began).await?, 0.0)])
}

async fn no_room(mut stage: Stage, turn: &Turn) -> Figures {
    let ceiling = u64::from(stage.rows()) * 2 / 5;
    for name in ["a", "b", "c"] {
        stage.start_with(name, |replica| replica.max_weight = Some(ceiling)).await?;
    }
    stage.server.declare(rows("row", stage.rows(), |row, _| row)).await?;
    stage.until(ALL_RUNNING).await?;
    stage.end("a", Signal::KILL).await?;
    let full = format!("SELECT count(*) = 2 AND min(instances) >= {ceiling} FROM replica");
    stage.until(&full).await?;
    sleep(AFTERMATH).await;
    let most: i64 = stage.server.value("SELECT max(instances) FROM replica").await?;
    let unexplained = "SELECT count(*) FROM worker_state
                       WHERE holders = '{}' AND wait_reason IS DISTINCT FROM 'no_room'";
    let unexplained: i64 = stage.server.value(unexplained).await?;

    let _turn = turn.lock().await;
    let began = stage.now().await?;
    stage.start_with("d", |replica| replica.max_weight = Some(ceiling)).await?;
    stage.until(ALL_RUNNING).await?;
    let taken = "SELECT date_part('epoch', max(at) - $1) FROM history WHERE event = 'claimed'";
    Ok(vec![
        figure("most rows on a survivor", most as f64, ceiling as f64),
        figure("unheld rows that do not say no_room", unexplained as f64, 0.0),
        figure("seconds until a newcomer has the rest", stage.measure(taken, began).await?, 2.0),
    ])
}

async fn sick_replica(mut stage: Stage) -> Figures {
    for name in ["a", "b", "c"] {
        stage.start_with(name, |replica| replica.fails = name == "c").await?;
    }
    let began = stage.now().await?;
    stage.server.declare(rows("row", stage.rows(), |row, _| row)).await?;
    let healthy = "SELECT count(*) FROM instance WHERE replica <> 'c' AND failures = 0";
    stage.until(&format!("SELECT ({healthy}) = {}", stage.rows())).await?;
    let (seconds, settled) = (stage.last_claim(began).await?, stage.now().await?);
    // The replica's first trial falls within this time, and its second does not.
    sleep(Duration::from_secs(100)).await;
    let tried =
        "SELECT count(*) FROM history WHERE event = 'claimed' AND replica = 'c' AND at > $1";
    Ok(vec![
        figure("seconds until the others run its rows", seconds, SETTLING as f64),
        figure(
            "rows that it is given in the next 100 s",
            stage.measure(tried, settled).await?,
            1.0,
        ),
    ])
}

async fn failing_everywhere(mut stage: Stage) -> Figures {
    // With four, there is a replica left that a third move could go to.
    for name in ["a", "b", "c", "d"] {
        stage.start_with(name, |replica| replica.fails = true).await?;
    }
    stage.server.declare(rows("row", 1, |row, _| row)).await?;
    stage.until("SELECT count(*) = 1 FROM instance").await?;
    let first_claim = stage.server.value("SELECT min(at) FROM history").await?;
    sleep(Duration::from_secs(140)).await;
    Ok(vec![figure("moves in 140 s", stage.moves(first_claim).await?, 2.0)])
}
