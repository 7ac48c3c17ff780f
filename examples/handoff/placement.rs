//! The scenarios with regions, weights, ceilings and failures.

use std::time::Duration;

use pgfleet::Declare;
use tokio::time::sleep;

use crate::figure::{AFTERMATH, Figures, Turn, count, fraction, last_claim, moves};
use crate::process::Signal;
use crate::stage::Stage;
use crate::support::Database;

/// The name that a stage gives to its first kind.
const KIND: &str = "kind-0";

/// The seconds in which a fleet must settle.
const SETTLING: u64 = 30;

fn rows(prefix: &str, count: u32, shape: impl Fn(Declare, u32) -> Declare) -> Vec<Declare> {
    (0..count).map(|n| shape(Declare::new(KIND, format!("{prefix}-{n}")), n)).collect()
}

/// 1,000 rows, of which 1 in 50 is 50 times as heavy as the others.
fn uneven_rows(light: u32) -> Vec<Declare> {
    rows("row", 1000, |row, n| row.weight(if n % 50 == 0 { 50 * light } else { light }))
}

async fn one_kind(db: Database) -> Result<Stage, pgfleet::BoxError> {
    Stage::new(db, &[0], true).await
}

const ALL_RUNNING: &str = "SELECT bool_and(state = 'running') FROM worker_state";

pub async fn two_regions(db: Database) -> Figures {
    let mut stage = one_kind(db).await?;
    stage.start_with("us", |replica| replica.scope = "us".into()).await?;
    stage.declare(rows("root", 86, |row, _| row)).await?;
    stage.until(ALL_RUNNING).await?;
    stage.declare(rows("eu", 36, |row, _| row.scope("eu"))).await?;
    let began = stage.now().await?;
    for name in ["eu-1", "eu-2"] {
        stage.start_with(name, |replica| replica.scope = "eu".into()).await?;
    }
    sleep(Duration::from_secs(SETTLING) + AFTERMATH).await;
    stage.until(ALL_RUNNING).await?;
    let gap: i64 = stage.value("SELECT max(instances) - min(instances) FROM replica").await?;
    Ok(vec![
        fraction("seconds to the last move", last_claim(&stage, began).await?, SETTLING as f64),
        count("widest gap in the counts", gap as f64, 1.0),
    ])
}

pub async fn weights_and_sizes(db: Database) -> Figures {
    const TOTAL: f64 = 980.0 + 20.0 * 50.0;
    const EVEN_LOAD: f64 = TOTAL / (1.0 + 1.0 + 2.0);
    let mut stage = one_kind(db).await?;
    stage.start("a").await?;
    stage.declare(uneven_rows(1)).await?;
    stage.until(ALL_RUNNING).await?;
    let began = stage.now().await?;
    stage.start("b").await?;
    stage.start_with("c", |replica| replica.size = 2).await?;
    sleep(Duration::from_secs(SETTLING) + AFTERMATH).await;
    stage.until(ALL_RUNNING).await?;
    let highest = format!("SELECT max((load -> '{KIND}')::float8) FROM replica");
    let highest: f64 = stage.value(&highest).await?;
    let moved = "SELECT sum(weight) FROM history JOIN worker USING (kind, key)
                 WHERE event = 'claimed' AND at > $1";
    let moved = stage.measure(moved, began).await?;
    Ok(vec![
        fraction("seconds to the last move", last_claim(&stage, began).await?, SETTLING as f64),
        fraction("highest load, over an even one", highest / EVEN_LOAD, 1.05),
        fraction("weight moved, over the least possible", moved / (TOTAL - EVEN_LOAD), 1.2),
    ])
}

pub async fn wobbling_weights(db: Database) -> Figures {
    let mut stage = one_kind(db).await?;
    for name in ["a", "b", "c"] {
        stage.start(name).await?;
    }
    stage.declare(uneven_rows(100)).await?;
    sleep(Duration::from_secs(SETTLING)).await;
    stage.until(ALL_RUNNING).await?;
    let began = stage.now().await?;
    // Each row's weight is drawn afresh from within 5% of the one that it was declared with.
    let wobble = format!(
        "UPDATE worker SET weight = CASE WHEN weight > 1000 THEN 5000 ELSE 100 END * (0.95 + random() / 10)
         WHERE kind = '{KIND}'"
    );
    for _ in 0..2 {
        stage.execute(&wobble).await?;
        sleep(Duration::from_secs(60)).await;
    }
    Ok(vec![count("moves", moves(&stage, began).await?, 0.0)])
}

pub async fn no_room(db: Database, turn: &Turn) -> Figures {
    const CEILING: u64 = 400;
    let mut stage = one_kind(db).await?;
    for name in ["a", "b", "c"] {
        stage.start_with(name, |replica| replica.max_weight = Some(CEILING)).await?;
    }
    stage.declare(rows("row", 1000, |row, _| row)).await?;
    stage.until(ALL_RUNNING).await?;
    stage.end("a", Signal::KILL).await?;
    let full = format!("SELECT count(*) = 2 AND min(instances) >= {CEILING} FROM replica");
    stage.until(&full).await?;
    sleep(AFTERMATH).await;
    let most: i64 = stage.value("SELECT max(instances) FROM replica").await?;
    let unexplained = "SELECT count(*) FROM worker_state
                       WHERE holders = '{}' AND wait_reason IS DISTINCT FROM 'no_room'";
    let unexplained: i64 = stage.value(unexplained).await?;

    let _turn = turn.lock().await;
    let began = stage.now().await?;
    stage.start_with("d", |replica| replica.max_weight = Some(CEILING)).await?;
    stage.until(ALL_RUNNING).await?;
    let taken = "SELECT date_part('epoch', max(at) - $1) FROM history WHERE event = 'claimed'";
    Ok(vec![
        count("most rows on a survivor", most as f64, CEILING as f64),
        count("unheld rows that do not say no_room", unexplained as f64, 0.0),
        fraction("seconds until a newcomer has the rest", stage.measure(taken, began).await?, 2.0),
    ])
}

pub async fn sick_replica(db: Database) -> Figures {
    let mut stage = one_kind(db).await?;
    for name in ["a", "b", "c"] {
        stage.start_with(name, |replica| replica.fails = name == "c").await?;
    }
    let began = stage.now().await?;
    stage.declare(rows("row", 1000, |row, _| row)).await?;
    stage
        .until("SELECT count(*) = 1000 FROM instance WHERE replica <> 'c' AND failures = 0")
        .await?;
    let (seconds, settled) = (last_claim(&stage, began).await?, stage.now().await?);
    // The replica's first trial falls within this time, and its second does not.
    sleep(Duration::from_secs(100)).await;
    let tried =
        "SELECT count(*) FROM history WHERE event = 'claimed' AND replica = 'c' AND at > $1";
    Ok(vec![
        fraction("seconds until the others run its rows", seconds, SETTLING as f64),
        count("rows that it is given in the next 100 s", stage.measure(tried, settled).await?, 1.0),
    ])
}

pub async fn failing_everywhere(db: Database) -> Figures {
    let mut stage = one_kind(db).await?;
    // With four, there is a replica left that a third move could go to.
    for name in ["a", "b", "c", "d"] {
        stage.start_with(name, |replica| replica.fails = true).await?;
    }
    stage.declare(rows("row", 1, |row, _| row)).await?;
    stage.until("SELECT count(*) = 1 FROM instance").await?;
    let first_claim = stage.value("SELECT min(at) FROM history").await?;
    sleep(Duration::from_secs(140)).await;
    Ok(vec![count("moves in 140 s", moves(&stage, first_claim).await?, 2.0)])
}
