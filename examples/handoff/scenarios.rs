//! The scenarios in which all rows and all replicas are alike.

use std::time::{Duration, SystemTime};

use pgfleet::BoxError;
use tokio::time::sleep;

use crate::figure::{AFTERMATH, Figures, Turn, WAITS, count, fraction, last_claim, moves};
use crate::process::Signal;
use crate::stage::Stage;
use crate::support::Database;

/// 1,000 rows, in kinds that do not divide by three.
const SIZES: [usize; 3] = [500, 301, 199];
const ROWS: f64 = 1000.0;
const TTL: f64 = 30.0;

const WIDEST_GAP_IN_A_KIND: &str = "
    SELECT max(gap) FROM (
        SELECT max(held) - min(held) AS gap FROM (
            SELECT kind, (SELECT count(*) FROM instance WHERE replica_id = r.id AND kind = k.kind) AS held
            FROM replica r, unnest(r.kinds) AS k (kind)) AS counts
        GROUP BY kind) AS gaps";

/// How replicas learn of a freed row.
#[derive(Clone, Copy, PartialEq)]
pub enum News {
    Notified,
    Polled,
}

impl News {
    /// Polling may take one reconcile longer, in seconds.
    fn allowance(self) -> f64 {
        if self == Self::Polled { 1.0 } else { 0.0 }
    }
}

async fn three_at_cap(db: Database, news: News) -> Result<Stage, BoxError> {
    let mut stage = Stage::new(db, &SIZES, news == News::Notified).await?;
    stage.fill(&["a", "b", "c"]).await?;
    stage.until_at_cap().await?;
    Ok(stage)
}

pub async fn sigterm(db: Database, turn: &Turn, news: News) -> Figures {
    let mut stage = three_at_cap(db, news).await?;
    let _turn = turn.lock().await;
    let sent = stage.end("a", Signal::TERM).await?;
    stage.until_even().await?;
    let median = format!("SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY wait) FROM {WAITS}");
    let (median, last) = (stage.measure(&median, sent).await?, last_claim(&stage, sent).await?);
    Ok(vec![
        fraction("seconds to the median claim", median, 0.1 + news.allowance()),
        fraction("seconds to the last claim", last, 1.0 + news.allowance()),
    ])
}

pub async fn sigkill(db: Database, turn: &Turn, news: News) -> Figures {
    let mut stage = three_at_cap(db, news).await?;
    let _turn = turn.lock().await;
    // The worst moment, as the lease then has a whole TTL to run.
    let renewed = "SELECT renewed_at > now() - interval '50 ms' FROM replica WHERE name = 'a'";
    while !stage.value::<bool>(renewed).await? {
        sleep(Duration::from_millis(20)).await;
    }
    let sent = stage.end("a", Signal::KILL).await?;
    stage.until_even().await?;
    let last = last_claim(&stage, sent).await?;
    Ok(vec![fraction("seconds to the last claim", last, TTL + 2.0 + news.allowance())])
}

/// Returns when the two were started.
async fn two_join_one(stage: &mut Stage) -> Result<SystemTime, BoxError> {
    stage.fill(&["a"]).await?;
    let began = stage.now().await?;
    stage.start("b").await?;
    stage.start("c").await?;
    stage.until_even().await?;
    Ok(began)
}

pub async fn join(db: Database, turn: &Turn) -> Figures {
    let mut stage = Stage::new(db, &SIZES, true).await?;
    let turn = turn.lock().await;
    let began = two_join_one(&mut stage).await?;
    drop(turn);
    sleep(AFTERMATH).await;
    let gap: i64 = stage.value(WIDEST_GAP_IN_A_KIND).await?;
    let fewest = ROWS - (ROWS / 3.0).ceil();
    Ok(vec![
        fraction("seconds to the last move", last_claim(&stage, began).await?, 25.0),
        count("widest gap in a kind's counts", gap as f64, 1.0),
        fraction("moves, over the fewest possible", moves(&stage, began).await? / fewest, 1.1),
    ])
}

pub async fn many_kinds(db: Database) -> Figures {
    let mut stage = Stage::new(db, &[1; 30], true).await?;
    two_join_one(&mut stage).await?;
    sleep(AFTERMATH).await;
    let off: i64 = stage.value("SELECT max(abs(instances - 10)) FROM replica").await?;
    Ok(vec![count("most rows over or under 10 on a replica", off as f64, 1.0)])
}

pub async fn rolling_restart(db: Database, turn: &Turn) -> Figures {
    const STEP: Duration = Duration::from_secs(5);
    let mut stage = three_at_cap(db, News::Notified).await?;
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
        fraction("moves per row", moves(&stage, began).await? / ROWS, 1.2),
        fraction(
            "longest that a row was unheld, seconds",
            stage.measure(unheld, began).await?,
            1.0,
        ),
    ])
}

pub async fn nothing_changes(db: Database) -> Figures {
    let stage = three_at_cap(db, News::Notified).await?;
    let began = stage.now().await?;
    sleep(Duration::from_secs(150)).await;
    stage.until_even().await?;
    Ok(vec![count("moves", moves(&stage, began).await?, 0.0)])
}

pub async fn crash_loop(db: Database) -> Figures {
    /// Seconds down and then up. The longest pause lets all of its leases expire.
    const LIVES: [(u64, u64); 9] =
        [(1, 2), (1, 1), (2, 5), (10, 3), (20, 1), (35, 8), (25, 2), (1, 1), (1, 1)];
    let mut stage = three_at_cap(db, News::Notified).await?;
    let began = stage.now().await?;
    for (down, up) in LIVES {
        stage.end("c", Signal::KILL).await?;
        sleep(Duration::from_secs(down)).await;
        stage.start("c").await?;
        sleep(Duration::from_secs(up)).await;
    }
    let lost =
        "SELECT count(*) FROM history WHERE replica <> 'c' AND event <> 'claimed' AND at > $1";
    Ok(vec![count("rows that the healthy two gave up", stage.measure(lost, began).await?, 0.0)])
}
