//! A row's life on real Postgres: retiring it, taking it back, and kinds on demand.

mod on_demand;
mod races;
mod retired;
mod rights;

use std::time::Duration;

use pgfleet::{BoxError, Builder, Declare, Error, Fleet, Kind, Remove, Retire, Tell, Tick};
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;

use crate::support::db::TestDb;
use crate::support::fleet::{LONG, holds, replica, value};
use crate::support::holder::{Holder, job, ledger, until, until_blocked};
use crate::support::wait::within;

async fn run(sql: &Client, statements: &str) {
    sql.batch_execute(statements).await.unwrap_or_else(|error| panic!("{statements}: {error:?}"));
}

async fn keys_in(sql: &Client, relation: &str) -> Vec<String> {
    let keys = format!("SELECT key FROM pgfleet.{relation} WHERE kind = 'job' ORDER BY key");
    value(sql, &format!("SELECT ARRAY({keys})")).await
}

async fn save(tick: &Tick, checkpoint: i64) {
    let tx = tick.transaction().await.unwrap();
    tx.save_checkpoint(&checkpoint).await.unwrap();
    tx.commit().await.unwrap();
}

async fn checkpoint(tick: &Tick) -> Option<i64> {
    tick.checkpoint().await.unwrap()
}

/// Waits until all that the removed and retired rows left has been swept.
async fn sweep(sql: &Client) {
    until(sql, "NOT EXISTS (SELECT FROM pgfleet.instance WHERE removed)").await;
    let is_swept = async || {
        run(
            sql,
            "UPDATE pgfleet.horizon SET marked_at = '2000-01-01'; SELECT pgfleet._tidy(3600000000)",
        )
        .await;
        value(sql, "SELECT NOT EXISTS (SELECT FROM pgfleet.worker_removal)").await
    };
    crate::support::wait::eventually_eq::<bool, _>("the sweep", is_swept, true).await;
}
