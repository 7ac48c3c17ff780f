//! The mail of a chaos run. Every replica sends some from transactions that also record it, and the
//! holders record what they handle, in the transactions that answer it.

use std::fmt;
use std::time::Duration;

use pgfleet::{BoxError, Builder, Fleet, Kind, Tell, Tick};
use serde::{Deserialize, Serialize};
use sqlx::PgPool;
use tokio::time::{sleep, timeout};
use tokio_postgres::Client;

use super::TTL;
use crate::support::fleet::value;
use crate::support::holder::token_of;

/// The first takes a batch at each tick, and the second waits for mail in one long pass.
pub const KINDS: [&str; 2] = ["mail", "sqlx-mail"];

pub const ROWS_OF_EACH: usize = 2;

pub const TABLES: &str = "
    CREATE TABLE sent (sender bigint, n bigint);
    CREATE TABLE handled (key text, place bigint, sender bigint, n bigint);
    GRANT EXECUTE ON FUNCTION pgfleet.tell TO PUBLIC";

const RECORD: &str = "
    WITH entry AS (INSERT INTO ledger (key, n, token) VALUES ($1, $2, $3))
    INSERT INTO handled VALUES ($1, $2, $4, $5)";

/// A sender's numbers rise. After any error it goes on as a new sender, as its last commit may yet land.
#[derive(Serialize, Deserialize)]
struct Body {
    sender: i64,
    n: i64,
}

pub fn register(builder: Builder, pool: &PgPool) -> Builder {
    let pool = pool.clone();
    let waiting = Kind::new(KINDS[1]).long_running();
    builder.worker_fn(KINDS[0], take).worker_fn(waiting, move |tick| wait(tick, pool.clone()))
}

pub async fn pause() {
    sleep(Duration::from_millis(rand::random_range(5..40))).await;
}

async fn take(tick: Tick) -> Result<(), BoxError> {
    let mails = tick.try_receive_many::<Body>(4).await?;
    if mails.is_empty() {
        return Ok(());
    }
    let tx = tick.transaction().await?;
    for mail in &mails {
        let Body { sender, n } = mail.body();
        let place = tx.checkpoint::<i64>().await?.unwrap_or(0) + 1;
        tx.execute(RECORD, &[&tick.key(), &place, &token_of(&tick), sender, n]).await?;
        tx.save_checkpoint(&place).await?;
        mail.reply_in(&tx, "done").await?;
    }
    pause().await;
    Ok(tx.commit().await?)
}

async fn wait(tick: Tick, pool: PgPool) -> Result<(), BoxError> {
    loop {
        let mail = tick.receive::<Body>().await?;
        let mut tx = tick.sqlx_transaction(&pool).await?;
        let place = tx.checkpoint::<i64>().await?.unwrap_or(0) + 1;
        let record = sqlx::query(RECORD).bind(tick.key()).bind(place).bind(token_of(&tick));
        record.bind(mail.body().sender).bind(mail.body().n).execute(&mut *tx).await?;
        tx.save_checkpoint(&place).await?;
        mail.done_in(&mut tx).await?;
        pause().await;
        tx.commit().await?;
    }
}

/// Sends mail for as long as the process lives, and rolls a quarter of it back.
pub async fn send(fleet: Fleet) {
    let mut last = Body { sender: rand::random(), n: 0 };
    loop {
        sleep(Duration::from_millis(rand::random_range(0..600))).await;
        if !matches!(timeout(2 * TTL, send_some(&fleet, &mut last)).await, Ok(Ok(()))) {
            last.sender = rand::random();
        }
    }
}

async fn send_some(fleet: &Fleet, last: &mut Body) -> Result<(), BoxError> {
    let kind = KINDS[rand::random_range(0..KINDS.len())];
    let key = format!("{kind}-{}", rand::random_range(0..ROWS_OF_EACH));
    let mut client = fleet.pool().get().await?;
    let tx = client.transaction().await?;
    for _ in 0..rand::random_range(1..=3) {
        last.n += 1;
        tx.execute("INSERT INTO sent VALUES ($1, $2)", &[&last.sender, &last.n]).await?;
        fleet.send_in(&*tx, Tell::new(kind, &key, &*last)).await?;
        pause().await;
    }
    if rand::random_ratio(1, 4) { Ok(tx.rollback().await?) } else { Ok(tx.commit().await?) }
}

pub struct MailAudit {
    pub handled: i64,
    /// Committed, and neither handled nor still waiting.
    pub lost: i64,
    pub doubled: i64,
    /// Handled though its transaction did not commit.
    pub never_sent: i64,
    /// Handled before an earlier one from the same sender to the same row.
    pub out_of_order: i64,
}

impl MailAudit {
    pub async fn of(sql: &Client) -> Self {
        let count =
            async |rows: &str| value(sql, &format!("SELECT count(*) FROM ({rows}) found")).await;
        let waiting = "SELECT (body -> 'sender')::bigint, (body -> 'n')::bigint FROM pgfleet.mail WHERE state = 'waiting' AND kind IN ('mail', 'sqlx-mail')";
        let delivered = format!("(SELECT sender, n FROM handled UNION ALL {waiting})");
        Self {
            handled: count("TABLE handled").await,
            lost: count(&format!("TABLE sent EXCEPT {delivered}")).await,
            doubled: count(&format!("{delivered} EXCEPT ALL SELECT DISTINCT * FROM {delivered} once")).await,
            never_sent: count(&format!("{delivered} EXCEPT TABLE sent")).await,
            out_of_order: count(
                "SELECT FROM (SELECT n, lag(n) OVER (PARTITION BY key, sender ORDER BY place) AS earlier FROM handled) pairs
                 WHERE n <= earlier",
            )
            .await,
        }
    }
}

impl fmt::Display for MailAudit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { handled, lost, doubled, never_sent, out_of_order } = self;
        write!(
            f,
            "{handled} mails handled: {lost} lost, {doubled} doubled, {never_sent} never sent, {out_of_order} out of order"
        )
    }
}
