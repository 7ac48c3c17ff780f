//! A worker that counts its ticks, and never loses or repeats one.

use std::time::Duration;

use pgfleet::{BoxError, Declare, Fleet, Remove, Tick, testing::TempPostgres};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let throwaway;
    let url = match std::env::var("PGFLEET_DATABASE_URL") {
        Ok(url) => url,
        Err(_) => {
            throwaway = TempPostgres::start()?;
            throwaway.url().to_owned()
        }
    };

    // Every replica of the app does the same. Each row runs on one of them.
    let fleet = Fleet::builder(url).worker_fn("count", count).start().await?;
    fleet.send(Declare::new("count", "acme").poll_rate(Duration::from_millis(500))).await?;

    // An app would go on to `fleet.shutdown_on_signal().await`.
    tokio::time::sleep(Duration::from_secs(3)).await;
    let saved = "SELECT FROM pgfleet.checkpoint WHERE kind = 'count' AND key = 'acme'";
    fleet.pool().get().await?.query_one(saved, &[]).await?;
    fleet.send(Remove::new("count", "acme")).await?;
    Ok(fleet.shutdown().await?)
}

async fn count(tick: Tick) -> Result<(), BoxError> {
    let count = tick.checkpoint::<u64>().await?.unwrap_or(0) + 1;
    let tx = tick.transaction().await?; // commits only while this replica holds the row
    tx.save_checkpoint(&count).await?;
    tx.commit().await?;
    println!("{} has ticked {count} times", tick.key());
    Ok(())
}
