//! Schedules on real Postgres. Clock changes are tested on plain values, in the library.

mod changes;
mod data;
mod faults;
mod next_run;
mod odd_rows;
mod refusals;
mod requests;
mod retired;
mod upgrade;

use std::time::Duration;

use pgfleet::schedule::{self, Firing, Missed, Schedule};
use pgfleet::testing::TestInstance;
use pgfleet::{BoxError, Builder, Declare, Fleet, SetTarget, Target};
use tokio_postgres::Client;

use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica, value};
use crate::support::holder::until;
use crate::support::passes::{FAST, eager, fails_with, set_checkpoint, ticks_pass};
use crate::support::pgbouncer::PgBouncer;
use crate::support::proxy::Proxy;
use crate::support::wait::{eventually, eventually_eq};

const EVERY_SECOND: &str = "* * * * * *";

/// An expression whose only time no test lives to see.
const NEVER: &str = "0 0 0 1 1 * 2999";

async fn database() -> (TestDb, Client) {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let create = "CREATE TABLE fired (
        n serial, key text, due timestamptz, token bigint, requested boolean, data integer,
        at timestamptz DEFAULT clock_timestamp())";
    sql.batch_execute(create).await.unwrap();
    (db, sql)
}

async fn record(firing: &Firing) -> Result<(), BoxError> {
    let insert = "INSERT INTO fired (key, due, token, requested, data) VALUES ($1, $2, $3, $4, $5)";
    let (key, due, token) = (firing.key(), firing.system_time(), firing.tick().token());
    let (requested, data) = (firing.is_requested(), firing.data::<Option<i32>>()?);
    firing.transaction().await?.execute(insert, &[&key, &due, &token, &requested, &data]).await?;
    Ok(())
}

fn recording(builder: Builder) -> Builder {
    let worker = schedule::worker(|firing| async move { record(&firing).await });
    builder.worker(eager("job"), worker)
}

async fn start(builder: Builder) -> Fleet {
    recording(builder).start().await.unwrap()
}

fn row(key: &str, cron: &str, missed: Missed) -> Declare {
    Declare::new("job", key).poll_rate(FAST).config(Schedule::new(cron).unwrap().missed(missed))
}

/// An hourly expression whose last firing was half an hour ago.
async fn hourly(sql: &Client) -> String {
    value(sql, "SELECT to_char(now() AT TIME ZONE 'UTC' - interval '30 min', 'FMMI') || ' * * * *'")
        .await
}

/// Declares the rows while no replica runs, as if that had been some time ago.
async fn declare_earlier(db: &TestDb, ago: &str, rows: impl IntoIterator<Item = Declare>) {
    let control = Fleet::builder(db.url()).start().await.unwrap();
    control.send(Declare::many(rows)).await.unwrap();
    control.shutdown().await.unwrap();
    let backdate = format!("UPDATE pgfleet.worker SET configured_at = now() - interval '{ago}'");
    db.client().await.batch_execute(&backdate).await.unwrap();
}

/// Claims the row as it is stored, runs one pass, and gives the claim back.
async fn tick_once(db: &TestDb, key: &str) -> Result<(), BoxError> {
    let builder = recording(Fleet::builder(db.url()));
    let mut instance = TestInstance::claim(builder, Declare::new("job", key)).await.unwrap();
    let outcome = instance.tick().await;
    instance.lose_claim().await.unwrap();
    outcome
}

/// How many whole hours ago each of the row's firings was due, in the order that they ran.
async fn hours_ago(sql: &Client, key: &str) -> Vec<i32> {
    let hours = "floor(extract(epoch FROM now() - due) / 3600)::integer";
    value(sql, &format!("SELECT ARRAY(SELECT {hours} FROM fired WHERE key = '{key}' ORDER BY n)"))
        .await
}

async fn fires(sql: &Client, times: i64) {
    let count = async || value::<i64>(sql, "SELECT count(*) FROM fired").await;
    eventually("firings", count, |&count| count >= times).await;
}

/// Every second from the first firing on has fired once, in order, and none early.
async fn assert_each_second_once(sql: &Client) {
    let wrong = "SELECT count(*) FROM (SELECT *, lag(due) OVER (ORDER BY n) FROM fired WHERE requested IS NOT TRUE) f
                 WHERE at < due OR due - lag <> interval '1 second'";
    assert_eq!(value::<i64>(sql, wrong).await, 0);
}

#[tokio::test]
async fn a_spread_delays_each_row_by_its_own_time_and_keeps_the_scheduled_one() {
    let (db, sql) = database().await;
    let spread = |cron| {
        Schedule::new(cron).unwrap().missed(Missed::All).spread(Duration::from_secs(100)).unwrap()
    };
    let delay = spread(NEVER).delay_of("acme").as_secs();
    declare_earlier(
        &db,
        &format!("{delay} s"),
        [Declare::new("job", "acme").config(spread(EVERY_SECOND))],
    )
    .await;
    let fleet = start(replica(db.url(), "a", LONG)).await;
    fires(&sql, 4).await;
    assert_each_second_once(&sql).await;
    assert!(
        value::<bool>(&sql, &format!("SELECT bool_and(at >= due + '{delay} s') FROM fired")).await
    );

    fleet.send(Declare::new("job", "acme").config(spread(NEVER))).await.unwrap();
    fleet.send(Declare::new("job", "globex").config(spread(NEVER))).await.unwrap();
    let next = "SELECT extract(epoch FROM next_run_at - '2999-01-01Z')::bigint FROM pgfleet.worker_state WHERE key = 'globex'";
    let expected = i64::try_from(spread(NEVER).delay_of("globex").as_secs()).ok();
    eventually_eq("the next run", async || value::<Option<i64>>(&sql, next).await, expected).await;
    fleet.send(pgfleet::Fire::new("job", "globex")).await.unwrap();
    until(&sql, "SELECT EXISTS (SELECT FROM fired WHERE key = 'globex' AND requested)").await;
}

#[tokio::test]
async fn a_firing_that_is_on_time_is_stored_as_pending_without_reading_the_checkpoint() {
    let (db, sql) = database().await;
    // Only passes go through the proxy.
    let proxy = Proxy::start(db.port());
    let through = Fleet::builder(db.url_via(proxy.port())).listen(false).start().await.unwrap();
    let worker = schedule::worker(|firing: Firing| async move {
        let is_pending = "SELECT 1 / count(*) FROM pgfleet.checkpoint WHERE (value ->> 'pending')::timestamptz = $1";
        firing.transaction().await?.execute(is_pending, &[&firing.system_time()]).await?;
        record(&firing).await
    });
    let builder = replica(db.url(), "a", LONG).pool(through.pool().clone());
    let fleet = builder.worker(eager("job"), worker).start().await.unwrap();
    fleet.send(row("x", EVERY_SECOND, Missed::All)).await.unwrap();
    // On a busy machine a firing can be late, and then takes a whole pass.
    let reads_in_two_firings = async || {
        let reads = || proxy.requests("_load_checkpoint") + proxy.requests("SHOW");
        let (before, fired) = (reads(), value::<i64>(&sql, "SELECT count(*) FROM fired").await);
        fires(&sql, fired + 2).await;
        reads() - before
    };
    eventually_eq("the statements that only read", reads_in_two_firings, 0).await;
    fleet.shutdown().await.unwrap();
    through.shutdown().await.unwrap();
    assert_each_second_once(&sql).await;
}

#[tokio::test]
async fn firings_that_are_due_together_begin_together_and_a_locked_row_holds_up_no_other() {
    let (db, sql) = database().await;
    let (proxy, locker) = (Proxy::start(db.port()), db.client().await);
    let fleet = start(replica(&db.url_via(proxy.port()), "a", LONG)).await;
    let rows = (0..20).map(|key| row(&key.to_string(), EVERY_SECOND, Missed::All));
    fleet.send(Declare::many(rows)).await.unwrap();
    until(&sql, "SELECT count(DISTINCT key) = 20 FROM fired").await;
    let lock = "BEGIN; SELECT FROM pgfleet.saved_checkpoint
                WHERE worker_id = (SELECT id FROM pgfleet.worker WHERE key = '0') FOR UPDATE";
    locker.batch_execute(lock).await.unwrap();
    let statements_in_38_firings = async || {
        let sent = || proxy.requests("_begin_firings(") + proxy.requests("_load_checkpoint(");
        let (before, fired) = (sent(), value::<i64>(&sql, "SELECT count(*) FROM fired").await);
        fires(&sql, fired + 38).await;
        sent() - before
    };
    eventually("firings to share statements", statements_in_38_firings, |&sent| sent < 19).await;
    let waiting = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()
                   AND wait_event_type = 'Lock' AND query LIKE '%_begin_firings(%'";
    assert_eq!(value::<i64>(&sql, waiting).await, 0);
}

#[tokio::test]
async fn each_time_fires_once_and_never_early_across_a_handoff_behind_pgbouncer() {
    let (db, sql) = database().await;
    let bouncer = PgBouncer::start(db.url()).await;
    let a = start(replica(bouncer.url(), "a", LONG).listen(false)).await;
    a.send(row("x", EVERY_SECOND, Missed::All)).await.unwrap();
    fires(&sql, 1).await;
    let b = start(replica(bouncer.url(), "b", LONG).listen(false)).await;
    a.shutdown().await.unwrap();
    let holders = async || value::<i64>(&sql, "SELECT count(DISTINCT token) FROM fired").await;
    eventually_eq("the holders that fired", holders, 2).await;
    b.shutdown().await.unwrap();

    assert_each_second_once(&sql).await;
    let first = "SELECT (SELECT min(due) FROM fired) - configured_at BETWEEN '0' AND '1 second'
                 FROM pgfleet.worker WHERE key = 'x'";
    assert!(value::<bool>(&sql, first).await, "the first firing follows the declaration");
}

#[tokio::test]
async fn firings_since_a_declaration_that_nobody_ran_follow_the_policy() {
    let (db, sql) = database().await;
    let cron = hourly(&sql).await;
    let patient =
        Schedule::new(&cron).unwrap().missed(Missed::Skip).grace(Duration::from_secs(3600));
    let rows = [
        row("all", &cron, Missed::All),
        row("latest", &cron, Missed::Latest),
        row("skip", &cron, Missed::Skip),
        row("patient", &cron, Missed::Skip).config(patient),
    ];
    declare_earlier(&db, "3 hours", rows).await;
    let fleet = start(replica(db.url(), "a", LONG)).await;
    fleet.send(row("new", &cron, Missed::All)).await.unwrap();
    let saved = async || value::<i64>(&sql, "SELECT count(*) FROM pgfleet.checkpoint").await;
    eventually_eq("checkpoints", saved, 5).await;
    ticks_pass(&fleet, 3).await;
    fleet.shutdown().await.unwrap();

    assert_eq!(hours_ago(&sql, "all").await, [2, 1, 0]);
    assert_eq!(hours_ago(&sql, "latest").await, [0]);
    assert_eq!(hours_ago(&sql, "patient").await, [0]);
    assert_eq!(hours_ago(&sql, "skip").await, [0; 0]);
    assert_eq!(hours_ago(&sql, "new").await, [0; 0]);
}

#[tokio::test]
async fn a_long_catch_up_goes_on_in_batches_without_waiting_for_the_poll_rate() {
    let (db, sql) = database().await;
    let slow = row("x", &hourly(&sql).await, Missed::All).poll_rate(Duration::from_secs(3600));
    declare_earlier(&db, "250 hours", [slow]).await;
    let fleet = start(replica(db.url(), "a", LONG)).await;
    fires(&sql, 250).await;
    assert!(crate::support::fleet::status(&fleet).await.instances[0].ticks >= 3);
    fleet.shutdown().await.unwrap();
    assert_eq!(hours_ago(&sql, "x").await, (0..250).rev().collect::<Vec<_>>());
}

#[tokio::test]
async fn a_changed_expression_counts_from_the_change_and_a_checkpoint_set_by_hand_backfills() {
    let (db, sql) = database().await;
    declare_earlier(&db, "3 hours", [row("x", "0 0 29 2 +MON", Missed::All)]).await;
    let fleet = start(replica(db.url(), "a", LONG)).await;
    ticks_pass(&fleet, 1).await;
    let cron = hourly(&sql).await;
    fleet.send(row("x", &cron, Missed::All)).await.unwrap();
    let saved = async || value::<String>(&sql, "SELECT value::text FROM pgfleet.checkpoint").await;
    eventually("the new expression", saved, |saved| saved.contains(&cron)).await;
    ticks_pass(&fleet, 2).await;
    assert_eq!(hours_ago(&sql, "x").await, [0; 0]);

    set_checkpoint(&sql, "x", "jsonb_build_object('after', now() - interval '2 hours')").await;
    eventually_eq("the backfill", async || hours_ago(&sql, "x").await, [1, 0]).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn firings_during_a_suspension_are_missed_ones() {
    let (db, sql) = database().await;
    let fleet = start(replica(db.url(), "a", LONG)).await;
    fleet.send(row("x", EVERY_SECOND, Missed::All)).await.unwrap();
    fires(&sql, 1).await;
    fleet.send(pgfleet::Suspend::new("job", "x")).await.unwrap();
    let quiet = "SELECT now() - max(due) > '2 seconds' FROM fired";
    eventually_eq("two seconds without a firing", async || value::<bool>(&sql, quiet).await, true)
        .await;
    let before = value::<i64>(&sql, "SELECT count(*) FROM fired").await;
    fleet.send(pgfleet::Resume::new("job", "x")).await.unwrap();
    fires(&sql, before + 2).await;
    fleet.shutdown().await.unwrap();
    assert_each_second_once(&sql).await;
}

#[tokio::test]
async fn a_tick_with_nothing_due_sends_no_statement() {
    let (db, sql) = database().await;
    // Only passes go through the proxy.
    let proxy = Proxy::start(db.port());
    let through = Fleet::builder(db.url_via(proxy.port())).listen(false).start().await.unwrap();
    let fleet = start(replica(db.url(), "a", LONG).pool(through.pool().clone())).await;
    fleet.send(row("x", &hourly(&sql).await, Missed::Latest)).await.unwrap();
    ticks_pass(&fleet, 1).await;
    let sent = || proxy.requests("SELECT") + proxy.requests("BEGIN");
    let (before, clock_reads) = (sent(), proxy.requests("SELECT clock_timestamp(),"));
    assert_eq!(clock_reads, 1);
    ticks_pass(&fleet, 25).await;
    assert_eq!(sent(), before);

    fleet.send(pgfleet::Fire::new("job", "x")).await.unwrap();
    fires(&sql, 1).await;
    until(&sql, "NOT EXISTS (SELECT FROM pgfleet.wake_request)").await;
    let after_a_request = sent();
    ticks_pass(&fleet, 25).await;
    assert_eq!(sent(), after_a_request);
    fleet.shutdown().await.unwrap();
    through.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_bad_config_written_by_sql_fails_that_row_alone() {
    let (db, sql) = database().await;
    let fleet = start(replica(db.url(), "a", LONG)).await;
    let insert = r#"INSERT INTO pgfleet.worker (kind, key, config) VALUES
        ('job', 'zone', '{"cron": "@daily", "time_zone": "Mars/Olympus"}'),
        ('job', 'date', '{"cron": "0 0 31 2 *"}'),
        ('job', 'typo', '{"cron": "@daily", "mised": "all"}'),
        ('job', 'none', '{}'),
        ('job', 'good', '{"cron": "* * * * * *", "time_zone": "Europe/Oslo"}')"#;
    sql.batch_execute(insert).await.unwrap();
    fails_with(&sql, "zone", r#""Mars/Olympus" is unknown"#).await;
    fails_with(&sql, "date", "no date matches").await;
    fails_with(&sql, "typo", "unknown field `mised`").await;
    fails_with(&sql, "none", "missing field `cron`").await;
    fires(&sql, 1).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_schedule_ticks_when_it_is_due_whatever_its_poll_rate() {
    let (db, sql) = database().await;
    let slow = |cron| row("x", cron, Missed::Latest).poll_rate(Duration::from_secs(3600));
    let a = start(replica(db.url(), "a", LONG)).await;
    a.send(slow(NEVER)).await.unwrap();
    until(&sql, "EXISTS (SELECT FROM pgfleet.checkpoint)").await;
    a.send(slow(EVERY_SECOND)).await.unwrap();
    fires(&sql, 2).await;
    a.shutdown().await.unwrap();
    let before = value::<i64>(&sql, "SELECT count(*) FROM fired").await;
    let b = start(replica(db.url(), "b", LONG)).await;
    fires(&sql, before + 2).await;
    b.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_run_says_which_time_it_was_for_and_how_many_were_passed_over() {
    let (db, sql) = database().await;
    let cron = hourly(&sql).await;
    declare_earlier(&db, "3 hours", [row("x", &cron, Missed::Latest)]).await;
    let fleet = start(replica(db.url(), "a", LONG)).await;
    until(&sql, "EXISTS (SELECT FROM pgfleet.run)").await;
    fleet.send(pgfleet::Fire::new("job", "x")).await.unwrap();
    until(&sql, "(SELECT count(*) = 2 FROM pgfleet.run)").await;
    fleet.shutdown().await.unwrap();
    let missed =
        "SELECT array_agg(missed ORDER BY n) FROM pgfleet.run JOIN fired ON due = firing_time";
    assert_eq!(value::<Vec<i32>>(&sql, missed).await, [2, 0]);
}

#[tokio::test]
async fn a_late_firing_says_how_many_were_passed_over() {
    let (db, (sender, mut missed)) = (TestDb::new().await, tokio::sync::mpsc::unbounded_channel());
    declare_earlier(&db, "3 hours", [row("x", "* * * * *", Missed::Latest)]).await;
    let worker = schedule::worker(move |firing: Firing| {
        std::future::ready(sender.send(firing.missed()).map_err(Into::into))
    });
    let _fleet = replica(db.url(), "a", LONG).worker(eager("job"), worker).start().await.unwrap();
    // Another minute may have begun since.
    assert!(matches!(missed.recv().await, Some(179 | 180)));
}
