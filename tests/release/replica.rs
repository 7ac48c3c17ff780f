//! The replica that `scripts/check-release` builds on each release's library and on today's. So it
//! may use only what the first release offered, apart from mail. That came with the feature
//! `inspect`, by which the build tells the two apart.
//!
//! It takes a connection string, a name, and the keys to declare in each kind that writes. Each line
//! of its standard input is the key of one more row to declare, and it prints whether that worked.
//! It shuts down when its standard input closes, so it never outlives the test.

#![allow(unexpected_cfgs, reason = "the first release has no feature `inspect`")]

use std::time::Duration;

use pgfleet::cursor::{self, Batch, Cursor};
use pgfleet::schedule::{self, Firing, Missed, Schedule};
use pgfleet::tokio_postgres::{self, Client, NoTls};
use pgfleet::{
    BoxError, Claimed, Declare, Fleet, ManagerConfig, RetryAfter, RetryPolicy, Tick, Worker,
};
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, BufReader};

/// Long enough that a loaded machine loses no lease, and short enough to wait for its end.
const TTL: Duration = Duration::from_secs(15);

const ADD_STEP: &str = "INSERT INTO step (kind, key, slot, n, token) VALUES ($1, $2, $3, $4, $5)";

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [url, name, keys @ ..] = arguments.as_slice() else {
        return Err("this program is run by scripts/check-release".into());
    };
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(false).init();

    let retry = RetryPolicy::new(Duration::from_millis(100), Duration::from_secs(1));
    let config = ManagerConfig::default()
        .instance_ttl(TTL)
        .tick_retry(retry)
        .rebalance_delay(Duration::from_millis(200));
    let sql_url = url.clone();
    let builder = Fleet::builder(url);
    #[cfg(feature = "inspect")]
    let builder = builder.worker_fn("mail", read_mail);
    let fleet = builder
        .name(name)
        .config(config)
        .worker_fn("step", step)
        .worker("sql", move |_: Claimed| SqlStep::connect(sql_url.clone()))
        .worker("schedule", schedule::worker(fire))
        .worker("cursor", cursor::worker(deliver))
        .worker_fn("idle", async |_| Ok(()))
        .worker_fn("limited", async |_| {
            Err(RetryAfter::new(Duration::from_secs(3600), "rate limited").into())
        })
        .start()
        .await?;

    let row = |kind, key: &str| Declare::new(kind, key).poll_rate(Duration::from_millis(250));
    for key in keys {
        let every_second = Schedule::new("* * * * * *")?
            .time_zone("Europe/Lisbon")?
            .missed(Missed::All)
            .grace(Duration::from_secs(90));
        let outbox = Cursor::new(("public", "outbox")).filter("topic", "wanted").batch_size(3);
        let row = |kind| row(kind, key);
        let schedule = row("schedule").config(every_second);
        let rows = [row("step"), row("sql"), schedule, row("cursor").config(outbox)];
        fleet.send(Declare::many(rows)).await?;
    }

    println!("started");
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    while let Some(key) = lines.next_line().await? {
        println!("{}", fleet.send(row("step", &key)).await.is_ok());
    }
    Ok(fleet.shutdown().await?)
}

/// Records the number after its checkpoint.
async fn step(tick: Tick) -> Result<(), BoxError> {
    let n = tick.checkpoint::<i64>().await?.unwrap_or(0) + 1;
    let tx = tick.transaction().await?;
    tx.execute(ADD_STEP, &[&"step", &tick.key(), &tick.slot(), &n, &tick.token()]).await?;
    tx.save_checkpoint(&n).await?;
    Ok(tx.commit().await?)
}

/// Does the same through the public SQL functions, as an app on another driver would.
struct SqlStep(Client);

impl SqlStep {
    async fn connect(url: String) -> Result<Self, BoxError> {
        let (client, connection) = tokio_postgres::connect(&url, NoTls).await?;
        tokio::spawn(connection);
        Ok(Self(client))
    }
}

impl Worker for SqlStep {
    async fn tick(&mut self, tick: Tick) -> Result<(), BoxError> {
        let token = tick.token();
        let tx = self.0.transaction().await?;
        tx.execute("SELECT pgfleet.fence($1)", &[&token]).await?;
        let next = "SELECT coalesce(pgfleet.load_checkpoint($1)::bigint, 0) + 1";
        let n: i64 = tx.query_one(next, &[&token]).await?.get(0);
        tx.execute(ADD_STEP, &[&"sql", &tick.key(), &tick.slot(), &n, &token]).await?;
        let save = "SELECT pgfleet.save_checkpoint($1, to_jsonb($2::bigint))";
        tx.execute(save, &[&token, &n]).await?;
        Ok(tx.commit().await?)
    }
}

async fn fire(firing: Firing) -> Result<(), BoxError> {
    let tx = firing.transaction().await?;
    let add = "INSERT INTO firing (key, due, token) VALUES ($1, $2, $3)";
    tx.execute(add, &[&firing.key(), &firing.system_time(), &firing.tick().token()]).await?;
    Ok(())
}

#[derive(Deserialize)]
struct Message {
    id: i64,
}

async fn deliver(batch: Batch<Message>) -> Result<(), BoxError> {
    let ids: Vec<i64> = batch.rows().iter().map(|message| message.id).collect();
    let tx = batch.transaction().await?;
    // The shards of one cursor share its name.
    let add = "INSERT INTO delivery (key, id, token) SELECT split_part($1, '/', 1), unnest($2::bigint[]), $3";
    tx.execute(add, &[&batch.key(), &ids, &batch.tick().token()]).await?;
    Ok(())
}

/// Records each number, and sets a negative one aside.
#[cfg(feature = "inspect")]
async fn read_mail(tick: Tick) -> Result<(), BoxError> {
    while let Some(mail) = tick.try_receive::<i64>().await? {
        if *mail.body() < 0 {
            mail.refuse("negative").await?;
            continue;
        }
        let tx = tick.transaction().await?;
        tx.execute("INSERT INTO letter (n) VALUES ($1)", &[mail.body()]).await?;
        mail.done_in(&tx).await?;
        tx.commit().await?;
    }
    Ok(())
}
