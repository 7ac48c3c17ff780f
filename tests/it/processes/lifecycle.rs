//! Replica processes that are signalled, restarted, or wrong about the time of day.

use std::time::{Duration, SystemTime};

use pgfleet::{BoxError, Fleet, Tick};
use serde::{Deserialize, Serialize};
use tokio::process::Command;
use tokio_postgres::Client;

use super::{Process, Role, Signal, TTL, command, serve};
use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica, value};
use crate::support::wait::{eventually, within};

#[derive(Serialize, Deserialize)]
pub struct Replica {
    url: String,
    name: String,
    ttl: Duration,
}

impl Replica {
    /// Its one message is the time on its wall clock.
    pub async fn run(self) -> Result<(), BoxError> {
        let fleet = replica(&self.url, &self.name, self.ttl)
            .worker_fn("quick", async |tick: Tick| note(&tick, "tick").await)
            .worker_fn("busy", async |tick: Tick| {
                note(&tick, "began").await?;
                let reason = tick.cancelled().await;
                tokio::time::sleep(Duration::from_millis(300)).await;
                note(&tick, &format!("finished after {reason:?}")).await
            });
        serve(fleet.start().await?, SystemTime::now()).await
    }
}

async fn note(tick: &Tick, what: &str) -> Result<(), BoxError> {
    let tx = tick.transaction().await?;
    tx.execute("INSERT INTO note (token, what) VALUES ($1, $2)", &[&tick.token(), &what]).await?;
    Ok(tx.commit().await?)
}

/// A database with one row of this kind.
async fn one_row(kind: &str) -> (TestDb, Client) {
    let db = TestDb::new().await;
    Fleet::builder(db.url()).start().await.unwrap().shutdown().await.unwrap();
    let sql = db.client().await;
    let set_up = format!(
        "CREATE TABLE note (token bigint, what text, at timestamptz DEFAULT clock_timestamp());
         INSERT INTO pgfleet.worker (kind, key, poll_rate) VALUES ('{kind}', 'x', '100 ms')"
    );
    sql.batch_execute(&set_up).await.unwrap();
    (db, sql)
}

fn plain(db: &TestDb, name: &str, ttl: Duration) -> Command {
    command(&Role::Plain(Replica { url: db.url().into(), name: name.into(), ttl }))
}

async fn start(command: Command) -> (Process<SystemTime>, SystemTime) {
    let mut process = Process::spawn(command).unwrap();
    let clock = within("a replica to start", process.hear()).await.unwrap();
    (process, clock)
}

/// Waits for a note under a later token than `after`, and returns that token.
async fn writer(sql: &Client, after: i64) -> i64 {
    let latest = async || value::<i64>(sql, "SELECT coalesce(max(token), 0) FROM note").await;
    eventually("a new holder to write", latest, |&token| token > after).await
}

async fn history(sql: &Client) -> String {
    let events =
        "SELECT string_agg(replica || ' ' || event, ', ' ORDER BY at) FROM pgfleet.history";
    value(sql, events).await
}

async fn lets_the_pass_finish_and_releases(signal: Signal) {
    let (db, sql) = one_row("busy").await;
    let (mut a, _) = start(plain(&db, "a", LONG)).await;
    writer(&sql, 0).await;
    a.signal(signal).unwrap();
    assert_eq!(within("the exit", a.exit()).await.unwrap().code(), Some(0));

    let notes = "SELECT string_agg(what, ', ' ORDER BY at) FROM note";
    assert_eq!(value::<String>(&sql, notes).await, "began, finished after Shutdown");
    assert_eq!(history(&sql).await, "a claimed, a released");
    assert_eq!(value::<i64>(&sql, "SELECT count(*) FROM pgfleet.replica").await, 0);
}

#[tokio::test]
async fn sigterm_lets_the_pass_finish_and_gives_the_lease_back() {
    lets_the_pass_finish_and_releases(Signal::TERM).await;
}

#[tokio::test]
async fn sigint_lets_the_pass_finish_and_gives_the_lease_back() {
    lets_the_pass_finish_and_releases(Signal::INT).await;
}

#[tokio::test]
async fn a_restart_under_the_same_name_inherits_no_token() {
    let (db, sql) = one_row("quick").await;
    let (first, _) = start(plain(&db, "a", TTL)).await;
    let old = writer(&sql, 0).await;
    first.signal(Signal::KILL).unwrap();
    let _second = start(plain(&db, "a", LONG)).await;
    let new = writer(&sql, old).await;

    assert_eq!(history(&sql).await, "a claimed, a expired, a claimed");
    let fence = async |token: i64| {
        sql.batch_execute(&format!("BEGIN; SELECT pgfleet.fence({token}); COMMIT")).await
    };
    fence(new).await.unwrap();
    assert_eq!(fence(old).await.unwrap_err().code().unwrap().code(), "PF001");
}

/// Debian keeps it in a folder for each architecture, Fedora in `lib64`.
#[cfg(target_os = "linux")]
fn libfaketime() -> std::path::PathBuf {
    let folders = std::fs::read_dir("/usr/lib").unwrap().map(|entry| entry.unwrap().path());
    folders
        .chain(["/usr/lib".into(), "/usr/lib64".into()])
        .flat_map(|folder| [folder.join("faketime"), folder])
        .map(|folder| folder.join("libfaketimeMT.so.1"))
        .find(|library| library.exists())
        .expect("found no libfaketime; scripts/test installs it")
}

#[cfg(target_os = "linux")]
async fn holds_and_takes_over_in_time(holder_off: f64, peer_off: f64) {
    let (db, sql) = one_row("quick").await;
    let skewed = async |name, seconds: f64| {
        let mut command = plain(&db, name, TTL);
        command.env("LD_PRELOAD", libfaketime()).env("FAKETIME", format!("{seconds:+}"));
        command.env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
        let (process, clock) = start(command).await;
        let since_1970 =
            |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs_f64();
        let off = since_1970(clock) - since_1970(SystemTime::now());
        assert!((off - seconds).abs() < 60.0, "{name}'s clock is {off} s off");
        process
    };
    let a = skewed("a", holder_off).await;
    let token = writer(&sql, 0).await;
    let _b = skewed("b", peer_off).await;

    let outlived = "SELECT count(*) FROM pgfleet.replica
                        WHERE state = 'active' AND started_at + (expires_at - renewed_at) < now()";
    let outlived = async || value::<i64>(&sql, outlived).await;
    eventually("both leases to outlive their TTL", outlived, |&leases| leases == 2).await;
    assert_eq!(history(&sql).await, "a claimed");

    a.signal(Signal::KILL).unwrap();
    let expiry = "SELECT expires_at FROM pgfleet.replica WHERE name = 'a'";
    let expiry: SystemTime = value(&sql, expiry).await;
    writer(&sql, token).await;
    assert_eq!(history(&sql).await, "a claimed, a expired, b claimed");
    let taken = "SELECT at FROM pgfleet.history WHERE event = 'expired'";
    assert!(value::<SystemTime>(&sql, taken).await >= expiry);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn wall_clocks_five_minutes_off_change_nothing() {
    tokio::join!(
        holds_and_takes_over_in_time(300.0, -300.0),
        holds_and_takes_over_in_time(-300.0, 300.0),
    );
}
