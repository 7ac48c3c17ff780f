//! The replica of a chaos run. Each pass adds the number after its checkpoint to the ledger.

use std::time::Duration;

use pgfleet::{BoxError, Claimed, FencedError, Fleet, ManagerConfig, RetryPolicy, Tick, Worker};
use serde::{Deserialize, Serialize};
use sqlx::PgPool;
use sqlx::postgres::PgPoolOptions;
use tokio::time::{sleep, timeout};
use tokio_postgres::{Client, NoTls};

use super::{TTL, bad, carts, mail, steps};
use crate::processes::{say, serve};
use crate::support::fleet::quick;
use crate::support::holder::token_of;

/// All but the first write from a spawned task, which the lease's local deadline does not stop.
pub const KINDS: [&str; 4] = ["inline", "spawned", "sqlx", "sql"];

/// Each attempt has a random id. A sequence would not do: after a crash it may give out again the
/// number of a transaction that never committed.
const ADD: &str = "INSERT INTO ledger (id, key, n, token) VALUES ($1, $2, $3, $4)";

#[derive(Clone, Serialize, Deserialize)]
pub struct Replica {
    pub name: String,
    pub url: String,
    pub crash_grace: Option<Duration>,
}

/// What a replica tells the parent. A commit of unknown outcome is not told.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Told {
    Ready,
    /// The commit of this entry returned `Ok`.
    Confirmed(i64),
    /// It returned an error which says that nothing was committed.
    Denied(i64),
}

impl Replica {
    pub async fn run(self) -> Result<(), BoxError> {
        loop {
            match self.start().await {
                // A shutdown may well fail here, as the server may be down.
                Ok(fleet) => {
                    tokio::spawn(mail::send(fleet.clone()));
                    tokio::spawn(carts::send(fleet.clone()));
                    return serve(fleet, Told::Ready).await.or_else(|error| {
                        let unreleased =
                            matches!(error.downcast_ref(), Some(pgfleet::Error::Unreleased(_)));
                        if unreleased { Ok(()) } else { Err(error) }
                    });
                }
                Err(error) => tracing::warn!(%error, "cannot start yet"),
            }
            sleep(Duration::from_millis(100)).await;
        }
    }

    async fn start(&self) -> Result<Fleet, pgfleet::Error> {
        let retry = RetryPolicy::new(Duration::from_millis(50), Duration::from_millis(500));
        let config = quick(TTL).tick_retry(retry).database_retry(retry).drain_timeout(TTL);
        let config = self.crash_grace.into_iter().fold(config, ManagerConfig::crash_grace);
        let url = self.url.clone();
        let pool = PgPoolOptions::new().acquire_timeout(TTL).connect_lazy(&url).unwrap();
        mail::register(
            steps::register(carts::register(bad::register(Fleet::builder(&url))), &url, &pool),
            &pool,
        )
        .name(&self.name)
        .config(config.rebalance_delay(Duration::from_millis(500)))
        .worker_fn("inline", add)
        .worker_fn("spawned", async |tick| tokio::spawn(add(tick)).await?)
        .worker_fn("sqlx", move |tick| {
            let adding = tokio::spawn(add_by_sqlx(tick, pool.clone()));
            async { adding.await? }
        })
        .worker("sql", move |_: Claimed| {
            std::future::ready(Ok(PlainConnection { url: url.clone(), client: None }))
        })
        .start()
        .await
    }
}

/// Comes last in a transaction, so that a fault most often leaves only the commit to be sent.
pub async fn work() {
    sleep(Duration::from_millis(rand::random_range(40..100))).await;
}

/// Now and then a task takes so long that it outlives its pass, and its claim too.
async fn work_in_task() {
    if rand::random_ratio(1, 15) {
        sleep(TTL * 3 / 2).await;
    }
    work().await;
}

async fn add(tick: Tick) -> Result<(), BoxError> {
    let n = tick.checkpoint::<i64>().await?.unwrap_or(0) + 1;
    let tx = tick.transaction().await?;
    let id: i64 = rand::random();
    tx.execute(&tx.prepare_cached(ADD).await?, &[&id, &tick.key(), &n, &token_of(&tick)]).await?;
    tx.save_checkpoint(&n).await?;
    if tick.kind() == "inline" {
        work().await
    } else {
        work_in_task().await
    }
    tell_outcome(id, tx.commit()).await
}

/// Gives up on a slow commit, which may then arrive after the next pass has begun.
async fn tell_outcome<E>(
    id: i64,
    commit: impl Future<Output = Result<(), FencedError<E>>>,
) -> Result<(), BoxError>
where
    FencedError<E>: std::error::Error + Send + Sync + 'static,
{
    let outcome = timeout(TTL / 4, commit).await?;
    match outcome {
        Ok(()) => say(&Told::Confirmed(id)),
        Err(FencedError::OutcomeUnknown(_)) => {}
        Err(_) => say(&Told::Denied(id)),
    }
    Ok(outcome?)
}

async fn add_by_sqlx(tick: Tick, pool: PgPool) -> Result<(), BoxError> {
    let n = tick.checkpoint::<i64>().await?.unwrap_or(0) + 1;
    let mut tx = tick.sqlx_transaction(&pool).await?;
    let id: i64 = rand::random();
    sqlx::query(ADD)
        .bind(id)
        .bind(tick.key())
        .bind(n)
        .bind(token_of(&tick))
        .execute(&mut *tx)
        .await?;
    tx.save_checkpoint(&n).await?;
    work_in_task().await;
    tell_outcome(id, tx.commit()).await
}

/// Writes as an app on another driver would, through the public SQL functions.
struct PlainConnection {
    url: String,
    client: Option<Client>,
}

impl Worker for PlainConnection {
    async fn tick(&mut self, tick: Tick) -> Result<(), BoxError> {
        let client = match self.client.take() {
            Some(client) => client,
            None => {
                let (client, connection) = tokio_postgres::connect(&self.url, NoTls).await?;
                tokio::spawn(connection);
                client
            }
        };
        self.client = Some(tokio::spawn(add_by_sql(client, tick)).await??);
        Ok(())
    }
}

async fn add_by_sql(client: Client, tick: Tick) -> Result<Client, BoxError> {
    let token = tick.token();
    // The lock waits out this claim's own earlier commit, whose reply may have been lost. It is
    // on the token, so it does nothing to keep two holders apart.
    let begin =
        format!("BEGIN; SELECT pgfleet.fence({token}); SELECT pg_advisory_xact_lock({token})");
    client.batch_execute(&begin).await?;
    let next = format!("SELECT coalesce(pgfleet.load_checkpoint({token})::bigint, 0) + 1");
    let next = client.query_one(&next, &[]).await?;
    let (id, n): (i64, i64) = (rand::random(), next.get(0));
    client.execute(ADD, &[&id, &tick.key(), &n, &token]).await?;
    client.batch_execute(&format!("SELECT pgfleet.save_checkpoint({token}, '{n}')")).await?;
    work_in_task().await;
    let outcome = client.batch_execute("COMMIT").await;
    match &outcome {
        Ok(()) => say(&Told::Confirmed(id)),
        Err(error) if error.code().is_some_and(|code| code.code() == "PF001") => {
            say(&Told::Denied(id));
        }
        Err(_) => {}
    }
    Ok(outcome.map(|()| client)?)
}
