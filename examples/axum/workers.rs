//! The app's background work. Each of the three takes effect exactly once.

use std::time::Duration;

use pgfleet::cursor::{self, Batch, Cursor};
use pgfleet::schedule::{self, Firing, Schedule};
use pgfleet::{BoxError, Builder, Declare, Fleet, SetLimit, Tick};
use serde::{Deserialize, Serialize};
use sqlx::PgPool;

use crate::vendor::{self, Payment, Response};

pub fn register(builder: Builder, pool: &PgPool) -> Builder {
    let (for_poll, for_project, for_report) = (pool.clone(), pool.clone(), pool.clone());
    builder
        .worker_fn("poll", move |tick| poll(tick, for_poll.clone()))
        .worker("project", cursor::worker(move |batch| project(batch, for_project.clone())))
        .worker("report", schedule::worker(move |firing| report(firing, for_report.clone())))
}

/// Sets up what does not depend on a tenant. Every replica may do so at its start.
pub async fn declare(fleet: &Fleet, payments: Cursor) -> Result<(), BoxError> {
    // One call is left spare, in case a busy machine holds a call up after its permit.
    let limit = SetLimit::new("vendor").rate(vendor::CALLS_A_SECOND - 1, Duration::from_secs(1));
    fleet.send(limit).await?;

    let shards = payments.shards("project", "balances", "account", 4);
    fleet.send(Declare::many(shards.map(|row| row.poll_rate(Duration::from_millis(200))))).await?;

    let nightly = Schedule::new("0 2 * * *")?.time_zone("Europe/Oslo")?;
    let nightly = nightly.data(ReportSettings { least_cents: 1_000 })?;
    fleet.send(Declare::new("report", "nightly").config(nightly)).await?;
    Ok(())
}

/// One for each tenant. Its checkpoint is the last page that it has stored.
async fn poll(tick: Tick, pool: PgPool) -> Result<(), BoxError> {
    let page = tick.checkpoint::<i64>().await?.unwrap_or(0) + 1;
    let permit = tick.acquire("vendor").await?;
    let payments = match vendor::fetch_page(tick.key(), page).await {
        Response::Page(payments) => payments,
        Response::TooManyRequests { retry_after } => return Ok(permit.pause(retry_after).await?),
    };
    if payments.is_empty() {
        return Ok(());
    }
    let mut tx = tick.sqlx_transaction(&pool).await?;
    for payment in payments {
        sqlx::query("INSERT INTO payment (account, cents) VALUES ($1, $2)")
            .bind(payment.account)
            .bind(payment.cents)
            .execute(&mut *tx)
            .await?;
    }
    tx.save_checkpoint(&page).await?;
    Ok(tx.commit().await?)
}

/// One for each shard. An account's payments all reach the same one, in order.
async fn project(batch: Batch<Payment>, pool: PgPool) -> Result<(), BoxError> {
    let mut tx = batch.sqlx_transaction(&pool).await?;
    for payment in batch.rows() {
        sqlx::query(
            "INSERT INTO balance VALUES ($1, $2, $3)
             ON CONFLICT (account) DO UPDATE SET cents = balance.cents + excluded.cents",
        )
        .bind(&payment.account)
        .bind(payment.cents)
        .bind(batch.key())
        .execute(&mut *tx)
        .await?;
    }
    Ok(())
}

#[derive(Serialize, Deserialize)]
struct ReportSettings {
    least_cents: i64,
}

/// Counts the large accounts, each night and whenever someone asks.
async fn report(firing: Firing, pool: PgPool) -> Result<(), BoxError> {
    let settings: ReportSettings = firing.data()?;
    let mut tx = firing.sqlx_transaction(&pool).await?;
    sqlx::query("INSERT INTO report SELECT $1::date, $2, count(*) FROM balance WHERE cents >= $3")
        .bind(firing.time().date().to_string())
        .bind(firing.is_requested())
        .bind(settings.least_cents)
        .execute(&mut *tx)
        .await?;
    Ok(())
}
