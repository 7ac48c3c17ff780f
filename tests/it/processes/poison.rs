//! Mail and rows that kill their process, and a rewind among processes that are killed.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use pgfleet::cursor::{self, Batch, Cursor};
use pgfleet::{BoxError, Declare, Fleet, Rewind, Tick, Transaction};
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_postgres::Client;

use super::{Process, Role, Signal, TTL, command, serve};
use crate::support::cli::{self, ok};
use crate::support::db::TestDb;
use crate::support::fleet::{quick, value};
use crate::support::holder::until;
use crate::support::passes::{FAST, eager, fails_with};
use crate::support::wait::eventually;

const TABLES: &str = "
    CREATE TABLE poison (n bigint);
    CREATE TABLE handled (n bigint);
    CREATE TABLE event (id bigserial PRIMARY KEY, xid xid8 NOT NULL DEFAULT pg_current_xact_id());
    CREATE INDEX ON event (xid)";

#[derive(Clone, Serialize, Deserialize)]
pub struct Replica {
    url: String,
    sets_aside: bool,
}

#[derive(Deserialize)]
struct Event {
    id: i64,
}

async fn handle(tx: &Transaction, numbers: Vec<i64>) -> Result<(), BoxError> {
    let add = "WITH added AS (INSERT INTO handled SELECT unnest($1::bigint[])) SELECT FROM poison WHERE n = ANY ($1)";
    if !tx.query(add, &[&numbers]).await?.is_empty() {
        // The same as an abort to everyone else, and it leaves no core dump.
        rustix::process::kill_process(rustix::process::getpid(), Signal::KILL)?;
    }
    Ok(())
}

async fn take(tick: Tick) -> Result<(), BoxError> {
    let mails = tick.try_receive_many::<i64>(10).await?;
    if mails.is_empty() {
        return Ok(());
    }
    let tx = tick.transaction().await?;
    handle(&tx, mails.iter().map(|mail| *mail.body()).collect()).await?;
    for mail in &mails {
        mail.done_in(&tx).await?;
    }
    Ok(tx.commit().await?)
}

async fn project(batch: Batch<Event>) -> Result<(), BoxError> {
    handle(batch.transaction().await?, batch.rows().iter().map(|event| event.id).collect()).await
}

impl Replica {
    pub async fn run(self) -> Result<(), BoxError> {
        let kind =
            |name| if self.sets_aside { eager(name).set_aside_after(5) } else { eager(name) };
        let config = quick(TTL).crash_grace(Duration::from_millis(500));
        let builder = Fleet::builder(&self.url).config(config).worker_fn(kind("job"), take);
        serve(builder.worker(kind("follow"), cursor::worker(project)).start().await?, ()).await
    }
}

/// Two replicas, each of which is started again whenever it dies.
struct Stage {
    replicas: JoinSet<()>,
    deaths: Arc<AtomicUsize>,
    fleet: Fleet,
    sql: Client,
    db: TestDb,
}

impl Stage {
    async fn prepare(setup: &str) -> Self {
        let db = TestDb::new().await;
        let (fleet, sql) = (Fleet::builder(db.url()).start().await.unwrap(), db.client().await);
        sql.batch_execute(&format!("{TABLES}; {setup}")).await.unwrap();
        Self { replicas: JoinSet::new(), deaths: Arc::default(), fleet, sql, db }
    }

    /// Each process is killed after the time that `lives` gives for the number of deaths so far.
    fn start(&mut self, sets_aside: bool, lives: fn(usize) -> Duration) {
        for _ in 0..2 {
            let role = Role::Poisoned(Replica { url: self.db.url().into(), sets_aside });
            let deaths = self.deaths.clone();
            self.replicas.spawn(async move {
                loop {
                    let mut process = Process::<()>::spawn(command(&role)).unwrap();
                    process.hear().await;
                    let _ = timeout(lives(deaths.load(Relaxed)), process.exit()).await;
                    deaths.fetch_add(1, Relaxed);
                }
            });
        }
    }

    async fn has_handled_once(&self, numbers: &str) {
        until(&self.sql, &format!("NOT EXISTS ({numbers} EXCEPT TABLE handled)")).await;
        let surplus =
            format!("SELECT count(*) FROM (TABLE handled EXCEPT ALL ({numbers})) surplus");
        assert_eq!(value::<i64>(&self.sql, &surplus).await, 0);
    }
}

fn for_ever(_: usize) -> Duration {
    Duration::from_secs(3600)
}

/// A thousand good mails on fifty rows, and on the row `x` the mails -1, -2 and -3, of which -2 kills.
const MAIL: &str = "
    INSERT INTO poison VALUES (-2);
    INSERT INTO pgfleet.worker (kind, key, poll_rate) SELECT 'job', n::text, '1 h' FROM generate_series(0, 49) n;
    INSERT INTO pgfleet.worker (kind, key, poll_rate) VALUES ('job', 'x', '1 h');
    SELECT pgfleet.tell('job', (n % 50)::text, to_jsonb(n)) FROM generate_series(0, 999) n;
    SELECT pgfleet.tell('job', 'x', to_jsonb(-n)) FROM generate_series(1, 3) n";

#[tokio::test]
async fn after_three_crashes_a_row_fails_with_the_id_of_the_mail_that_kills() {
    let mut stage = Stage::prepare(MAIL).await;
    stage.start(false, for_ever);
    let (sql, url) = (&stage.sql, stage.db.url());
    let id: i64 = value(sql, "SELECT id FROM pgfleet.mail WHERE body = '-2'").await;
    let error = fails_with(sql, "x", &format!("at mail {id};")).await;
    assert!(error.starts_with("replicas have died"), "{error}");
    stage.has_handled_once("SELECT generate_series(-1, 999)").await;
    assert_eq!(stage.deaths.load(Relaxed), 3);
    let checked = cli::run(url, "check").await;
    let names = checked.out.split_once("3 have died").and_then(|(_, rest)| rest.lines().nth(2));
    assert_eq!((checked.code, names), (1, Some("job   x")), "{checked:?}");

    sql.batch_execute("DELETE FROM poison").await.unwrap();
    ok(url, &format!("mail resend job x {id}")).await;
    stage.has_handled_once("SELECT generate_series(-3, 999)").await;
    until(sql, "SELECT bool_and(state = 'running') FROM pgfleet.worker_state").await;
    assert_eq!(cli::run(url, "check").await.code, 1);
    sql.batch_execute("UPDATE pgfleet.claim_log SET at = at - interval '10 min'").await.unwrap();
    ok(url, "check").await;
}

#[tokio::test]
async fn if_the_kind_allows_it_that_mail_and_no_other_is_set_aside() {
    let mut stage = Stage::prepare(MAIL).await;
    stage.start(true, for_ever);
    stage.has_handled_once("SELECT generate_series(-3, 999) EXCEPT SELECT -2").await;
    let left = "SELECT string_agg(state || ' ' || body, ', ') FROM pgfleet.mail";
    assert_eq!(
        (&*value::<String>(&stage.sql, left).await, stage.deaths.load(Relaxed)),
        ("set_aside -2", 3)
    );
}

#[tokio::test]
async fn a_cursors_row_that_kills_is_set_aside_after_three_crashes() {
    let rows =
        "INSERT INTO poison VALUES (130); INSERT INTO event SELECT FROM generate_series(1, 300)";
    let mut stage = Stage::prepare(rows).await;
    let cursor = Cursor::new("event").batch_size(100);
    stage.fleet.send(Declare::new("follow", "x").config(cursor)).await.unwrap();
    stage.start(true, for_ever);
    stage.has_handled_once("SELECT id FROM event WHERE id <> 130").await;
    assert_eq!(stage.deaths.load(Relaxed), 3);
    stage
        .sql
        .batch_execute("DELETE FROM poison; SELECT pgfleet.resend_mail('follow', 'x')")
        .await
        .unwrap();
    stage.has_handled_once("SELECT id FROM event").await;
}

#[tokio::test]
async fn a_sharded_projection_that_is_emptied_and_rewound_under_writes_and_kills_ends_equal_to_its_table()
 {
    let mut stage = Stage::prepare("INSERT INTO event SELECT FROM generate_series(1, 2000)").await;
    let shards = Cursor::new("event").batch_size(50).shards("follow", "x", "id", 4);
    stage.fleet.send(Declare::many(shards.map(|shard| shard.poll_rate(FAST)))).await.unwrap();
    stage.start(false, |deaths| match deaths {
        ..3 => Duration::from_millis(1500 + 700 * deaths as u64 + rand::random_range(0..1500)),
        _ => for_ever(deaths),
    });
    let writer = stage.db.client().await;
    let writing = async {
        loop {
            writer
                .batch_execute("INSERT INTO event SELECT FROM generate_series(1, 3)")
                .await
                .unwrap();
            sleep(Duration::from_millis(10)).await;
        }
    };
    let rewinding = async {
        let mut rounds = 0;
        while stage.deaths.load(Relaxed) < 4 || rounds < 6 {
            until(&stage.sql, "EXISTS (SELECT FROM handled)").await;
            let emptying = ["TRUNCATE handled", "DELETE FROM handled"][rounds % 2];
            let attempt = async || {
                stage.sql.batch_execute("ROLLBACK; BEGIN").await?;
                stage.fleet.send_in(&stage.sql, Rewind::new("follow", "x")).await?;
                stage
                    .sql
                    .batch_execute(&format!("{emptying}; COMMIT"))
                    .await
                    .map_err(BoxError::from)
            };
            eventually("a rewind", attempt, Result::is_ok).await.unwrap();
            rounds += 1;
            sleep(Duration::from_millis(rand::random_range(0..400))).await;
        }
    };
    tokio::select! {
        () = writing => {}
        () = rewinding => {}
    }
    writer.batch_execute("").await.unwrap();
    stage.has_handled_once("SELECT id FROM event").await;
}
