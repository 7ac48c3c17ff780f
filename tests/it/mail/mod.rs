//! Mail on real Postgres.

mod answers;
mod asks;
mod backlog;
mod bad;
mod keeping;
mod keys;
mod limits;
mod order;
mod sending;
mod stranded;
mod timers;
mod traces;
mod upgrade;

use std::time::Duration;

use pgfleet::{BoxError, Builder, Declare, Fleet, Mail, Tell, Tick};
use tokio_postgres::Client;

use crate::support::fleet::value;
use crate::support::wait::within;

const HOUR: Duration = Duration::from_secs(3600);

async fn tell(fleet: &Fleet, body: i64) {
    assert_eq!(fleet.send(Tell::new("job", "x", body)).await, Ok(1));
}

async fn next(tick: &Tick) -> Mail<i64> {
    within("mail", tick.receive()).await.unwrap()
}

/// Replies with twice the body, and refuses a negative one.
async fn double(tick: Tick) -> Result<(), BoxError> {
    while let Some(mail) = tick.try_receive::<i64>().await? {
        match mail.body() {
            ..0 => mail.refuse("it's negative").await?,
            body => mail.reply(2 * body).await?,
        }
    }
    Ok(())
}

/// A replica whose hourly row `x` of the kind `job` [doubles](double).
async fn doubling(builder: Builder) -> Fleet {
    let fleet = builder.worker_fn("job", double).start().await.unwrap();
    fleet.send(Declare::new("job", "x").poll_rate(HOUR)).await.unwrap();
    fleet
}

/// The view `mail`, as in `waiting 1, set_aside 2`.
async fn listed(sql: &Client) -> String {
    let all =
        "SELECT coalesce(string_agg(state || ' ' || body, ', ' ORDER BY id), '') FROM pgfleet.mail";
    value(sql, all).await
}

/// Runs a whole round of tidying now.
async fn tidy(sql: &Client) {
    let round =
        "UPDATE pgfleet.horizon SET marked_at = now() - interval '2 min'; SELECT pgfleet._tidy(0)";
    sql.batch_execute(round).await.unwrap();
}

async fn retire(db: &crate::support::db::TestDb) {
    assert!(value::<bool>(&db.client().await, "SELECT pgfleet.retire('job', 'x')").await);
}
