//! A holder that is stopped by SIGSTOP in the middle of a transaction, past its TTL.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::TryStreamExt;
use pgfleet::{BoxError, Tick};
use serde::{Deserialize, Serialize};
use tokio_postgres::Client;

use super::{Process, Role, Signal, TTL, command, say, serve};
use crate::support::db::{TestDb, connect};
use crate::support::fleet::{LONG, holds, replica, value};
use crate::support::wait::{eventually_eq, within};

/// Every writer of a key wants the same row lock.
const WRITE: &str = "UPDATE account SET writers = writers || $1::text WHERE key = $2";

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Moment {
    MidTransaction,
    ReceivingRows,
    AfterSqlFence,
    /// The app has made the fence take its locks early.
    HoldingTheFence,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Replica {
    url: String,
    moment: Moment,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Told {
    Ready,
    Freezing,
    Committed(bool),
}

impl Replica {
    pub async fn run(self) -> Result<(), BoxError> {
        static FROZE: AtomicBool = AtomicBool::new(false);
        let builder = replica(&self.url, "a", TTL).worker_fn("write", move |tick: Tick| {
            let this = self.clone();
            async move {
                if tick.key() != "x" || FROZE.swap(true, Ordering::SeqCst) {
                    return write(tick, "a").await;
                }
                // A task of its own goes on after the thaw, where a pass would just be dropped.
                let stale = async move { say(&Told::Committed(this.write(tick).await.is_ok())) };
                Ok(tokio::spawn(stale).await?)
            }
        });
        serve(builder.start().await?, Told::Ready).await
    }

    async fn write(&self, tick: Tick) -> Result<(), BoxError> {
        if matches!(self.moment, Moment::AfterSqlFence | Moment::HoldingTheFence) {
            let client = connect(&self.url).await;
            client.batch_execute(&format!("BEGIN; SELECT pgfleet.fence({})", tick.token())).await?;
            client.execute(WRITE, &[&"stale", &"x"]).await?;
            if self.moment == Moment::HoldingTheFence {
                client.batch_execute("SET CONSTRAINTS ALL IMMEDIATE").await?;
            }
            freeze()?;
            return Ok(client.batch_execute("COMMIT").await?);
        }
        let tx = tick.transaction().await?;
        tx.execute(WRITE, &[&"stale", &"x"]).await?;
        if self.moment == Moment::ReceivingRows {
            let large = "SELECT repeat('x', 10000) FROM generate_series(1, 100000)";
            let mut rows = pin!(tx.query_raw(large, [0; 0]).await?);
            rows.try_next().await?;
            freeze()?;
            while rows.try_next().await?.is_some() {}
        } else {
            freeze()?;
        }
        Ok(tx.commit().await?)
    }
}

/// The process stops itself, so that it stops at just this point.
fn freeze() -> Result<(), BoxError> {
    say(&Told::Freezing);
    rustix::process::kill_process(rustix::process::getpid(), Signal::STOP)?;
    // Another thread may take the signal, and stop this one a moment later.
    std::thread::sleep(Duration::from_millis(200));
    Ok(())
}

async fn write(tick: Tick, writer: &str) -> Result<(), BoxError> {
    let tx = tick.transaction().await?;
    tx.execute(WRITE, &[&writer, &tick.key()]).await?;
    Ok(tx.commit().await?)
}

async fn wrote_everywhere(sql: &Client, writer: &str) {
    let last =
        format!("SELECT count(*) FROM account WHERE writers[cardinality(writers)] = '{writer}'");
    let what = format!("the rows that {writer} wrote last");
    eventually_eq(&what, async || value::<i64>(sql, &last).await, 3).await;
}

async fn next(process: &mut Process<Told>) -> Option<Told> {
    loop {
        match within("a message from the replica", process.hear()).await {
            Some(Told::Ready) => {}
            told => return told,
        }
    }
}

/// `waits_for` is what the frozen transaction's backend must be seen waiting for.
async fn is_overtaken_commits_nothing_and_rejoins(moment: Moment, waits_for: &str) {
    let db = TestDb::new().await;
    let sql = db.client().await;
    pgfleet::Fleet::builder(db.url()).start().await.unwrap().shutdown().await.unwrap();
    let set_up = "
        CREATE TABLE account AS SELECT unnest('{x,y,z}'::text[]) AS key, '{}'::text[] AS writers;
        INSERT INTO pgfleet.worker (kind, key, poll_rate) SELECT 'write', key, '100 ms' FROM account";
    sql.batch_execute(set_up).await.unwrap();
    let role = Role::Frozen(Replica { url: db.url().into(), moment });
    let mut a = Process::spawn(command(&role)).unwrap();
    assert_eq!(next(&mut a).await, Some(Told::Freezing));
    let stuck = format!(
        "SELECT EXISTS (SELECT FROM pg_stat_activity WHERE datname = current_database()
                        AND backend_xid IS NOT NULL AND wait_event = '{waits_for}')"
    );
    eventually_eq("a stuck backend", async || value::<bool>(&sql, &stuck).await, true).await;

    let b = replica(db.url(), "b", LONG).worker_fn("write", |tick| write(tick, "b"));
    let b = b.start().await.unwrap();
    holds(&b, &["x", "y", "z"]).await;
    wrote_everywhere(&sql, "b").await;

    a.signal(Signal::CONT).unwrap();
    assert_eq!(next(&mut a).await, Some(Told::Committed(false)));
    b.shutdown().await.unwrap();
    wrote_everywhere(&sql, "a").await;
    let stale = "SELECT count(*) FROM account WHERE 'stale' = ANY (writers)";
    assert_eq!(value::<i64>(&sql, stale).await, 0);
}

#[tokio::test]
async fn a_holder_stopped_mid_transaction_blocks_nobody_and_commits_nothing() {
    is_overtaken_commits_nothing_and_rejoins(Moment::MidTransaction, "ClientRead").await;
}

#[tokio::test]
async fn a_holder_stopped_while_it_receives_rows_blocks_nobody_and_commits_nothing() {
    is_overtaken_commits_nothing_and_rejoins(Moment::ReceivingRows, "ClientWrite").await;
}

#[tokio::test]
async fn a_holder_stopped_after_the_sql_fence_blocks_nobody_and_commits_nothing() {
    tokio::join!(
        is_overtaken_commits_nothing_and_rejoins(Moment::AfterSqlFence, "ClientRead"),
        is_overtaken_commits_nothing_and_rejoins(Moment::HoldingTheFence, "ClientRead"),
    );
}
