//! A schedule for each tenant. Its firings commit exactly once, through a failure and an outage.

mod support;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use pgfleet::schedule::{self, Firing, Missed, Schedule};
use pgfleet::{BoxError, Declare, Fleet};
use tokio::time::{sleep, timeout};

use crate::support::Database;

static PRINTER_JAMMED: AtomicBool = AtomicBool::new(true);

async fn report(firing: Firing) -> Result<(), BoxError> {
    // This commits together with the record of the firing, or not at all.
    let tx = firing.transaction().await?;
    let insert = format!("INSERT INTO {}.report VALUES ($1, $2)", firing.tick().schema());
    tx.execute(&insert, &[&firing.key(), &firing.system_time()]).await?;

    let time = firing.time().strftime("%T %Z");
    if firing.key() == "acme" && PRINTER_JAMMED.swap(false, Ordering::Relaxed) {
        println!("acme: the report for {time} fails, and will be retried");
        return Err("the printer is jammed".into());
    }
    println!("{}: report for {time}", firing.key());
    Ok(())
}

async fn replica(db: &Database) -> Result<Fleet, BoxError> {
    let builder = Fleet::builder(&db.url).schema(&db.schema);
    Ok(builder.worker("report", schedule::worker(report)).start().await?)
}

/// Waits until acme has this many reports.
async fn reports(fleet: &Fleet, wanted: i64) -> Result<(), BoxError> {
    let count = format!("SELECT count(*) FROM {}.report WHERE tenant = 'acme'", fleet.schema());
    let client = fleet.pool().get().await?;
    while client.query_one(&count, &[]).await?.get::<_, i64>(0) < wanted {
        sleep(Duration::from_millis(50)).await;
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let db = Database::open("schedule")?;
    let fleet = replica(&db).await?;
    let create = format!("CREATE TABLE {}.report (tenant text, due timestamptz)", db.schema);
    fleet.pool().get().await?.batch_execute(&create).await?;

    // Six fields begin with seconds. A nightly report would have "0 2 * * *".
    let acme = Schedule::new("* * * * * *")?.time_zone("America/New_York")?.missed(Missed::All);
    let globex = Schedule::new("* * * * * *")?.time_zone("Asia/Tokyo")?;
    for (tenant, schedule) in [("acme", acme), ("globex", globex)] {
        fleet.send(Declare::new("report", tenant).config(schedule)).await?;
    }
    timeout(Duration::from_secs(10), reports(&fleet, 2)).await??;

    fleet.shutdown().await?;
    println!("No replica runs for 3 s. Then acme gets all that it missed, and globex the latest.");
    sleep(Duration::from_secs(3)).await;
    let fleet = replica(&db).await?;
    timeout(Duration::from_secs(10), reports(&fleet, 6)).await??;

    let check = format!(
        "SELECT count(*) = count(DISTINCT due) AND count(*) = extract(epoch FROM max(due) - min(due)) + 1
         FROM {}.report WHERE tenant = 'acme'",
        db.schema
    );
    let each_second_once: bool = fleet.pool().get().await?.query_one(&check, &[]).await?.get(0);
    fleet.shutdown().await?;
    if !each_second_once {
        return Err("a report of acme's is missing or repeated".into());
    }
    println!("acme has exactly one report for every second.");
    Ok(())
}
