//! The schedules and cursors of a chaos run. A cursor adds each event's number to the ledger, and a
//! schedule that fires every second adds the number of seconds since it was declared.

use std::time::Duration;

use pgfleet::cursor::{self, Batch};
use pgfleet::schedule::{self, Firing};
use pgfleet::{BoxError, Builder};
use serde_json::{Value, json};
use sqlx::PgPool;
use tokio_postgres::{Client, NoTls};

use super::replica::work;

/// The numbers have no gaps, as the ids do after a crash.
pub const EVENTS: &str = "
    CREATE TABLE event (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
                        xid xid8 NOT NULL DEFAULT pg_current_xact_id(), n bigint NOT NULL UNIQUE);
    CREATE INDEX ON event (xid)";

/// How many events the cursors owe, and how many firings the schedules owe beyond the last five.
pub const OWED: &str = "
    SELECT sum(greatest(0, CASE WHEN config ? 'cron' THEN floor(extract(epoch FROM now() - configured_at)) - 5
                                ELSE (SELECT max(n) FROM event) END
                           - (SELECT max(n) FROM ledger WHERE key = w.key)))::bigint
    FROM pgfleet.worker w WHERE config <> '{}' AND kind <> 'bad-cursor'";

const ADD_EVENTS: &str = "INSERT INTO ledger (key, n, token) SELECT $1, unnest($2::bigint[]), $3";

const ADD_FIRING: &str = "
    INSERT INTO ledger (key, n, token)
    SELECT key, $2::bigint - floor(extract(epoch FROM configured_at)), $3 FROM pgfleet.worker WHERE key = $1";

#[derive(serde::Deserialize)]
struct Event {
    n: i64,
}

pub fn configs() -> [(&'static str, Value); 3] {
    let cursor = json!({"follow": "event", "batch_size": 10});
    let schedule = json!({"cron": "* * * * * *", "missed": "all"});
    [("sqlx-schedule", schedule), ("sqlx-cursor", cursor.clone()), ("receipt-cursor", cursor)]
}

pub fn register(builder: Builder, url: &str, pool: &PgPool) -> Builder {
    let (for_firings, for_batches, url) = (pool.clone(), pool.clone(), url.to_owned());
    builder
        .worker("sqlx-schedule", schedule::worker(move |firing| fire(firing, for_firings.clone())))
        .worker("sqlx-cursor", cursor::worker(move |batch| project(batch, for_batches.clone())))
        .worker("receipt-cursor", cursor::worker(move |batch| project_by_sql(batch, url.clone())))
}

async fn fire(firing: Firing, pool: PgPool) -> Result<(), BoxError> {
    let mut tx = firing.sqlx_transaction(&pool).await?;
    let add =
        sqlx::query(ADD_FIRING).bind(firing.key()).bind(firing.time().timestamp().as_second());
    add.bind(firing.tick().token()).execute(&mut *tx).await?;
    work().await;
    Ok(())
}

fn numbers(batch: &Batch<Event>) -> Vec<i64> {
    batch.rows().iter().map(|event| event.n).collect()
}

async fn project(batch: Batch<Event>, pool: PgPool) -> Result<(), BoxError> {
    let mut tx = batch.sqlx_transaction(&pool).await?;
    let add = sqlx::query(ADD_EVENTS).bind(batch.key()).bind(numbers(&batch));
    add.bind(batch.tick().token()).execute(&mut *tx).await?;
    work().await;
    Ok(())
}

/// Writes from a task that it sometimes abandons, as a blocking driver's timed-out pass would.
async fn project_by_sql(batch: Batch<Event>, url: String) -> Result<(), BoxError> {
    let (receipt, numbers, tick) = (batch.receipt()?, numbers(&batch), batch.tick().clone());
    let writing = tokio::spawn(async move {
        let mut client = connect(&url).await?;
        let tx = client.transaction().await?;
        tx.execute("SELECT pgfleet.record_progress($1)", &[&receipt]).await?;
        tx.execute(ADD_EVENTS, &[&tick.key(), &numbers, &tick.token()]).await?;
        work().await;
        tx.commit().await
    });
    if rand::random_ratio(1, 8) {
        return Err("abandoned".into());
    }
    Ok(writing.await??)
}

/// Adds ten events a second whenever the server is up.
pub async fn write_events(url: String) {
    let mut client = None;
    loop {
        tokio::time::sleep(Duration::from_millis(100)).await;
        let add = "INSERT INTO event (n) SELECT coalesce(max(n), 0) + 1 FROM event";
        client = match client {
            Some(open) => Client::batch_execute(&open, add).await.ok().map(|()| open),
            None => connect(&url).await.ok(),
        };
    }
}

async fn connect(url: &str) -> Result<Client, tokio_postgres::Error> {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}
