//! Faults of the network, the server and the pooler.

use std::time::Duration;

use pgfleet::testing::TempPostgres;
use pgfleet::{Declare, Fleet, Health, Remove, Suspend};
use tracing::Level;

use crate::support::db::TestDb;
use crate::support::fleet::{LONG, holds, replica, status, value};
use crate::support::holder::{
    Holder, SHORT, history, job, ledger, stepping, steps_go_on, until, writing,
};
use crate::support::logs::Logs;
use crate::support::pgbouncer::PgBouncer;
use crate::support::proxy::{Loss, Proxy};
use crate::support::wait::{eventually, eventually_eq};

async fn becomes(fleet: &Fleet, health: Health) {
    eventually_eq("the health", async || fleet.health(), health).await;
}

fn warnings(logs: &Logs) -> Vec<String> {
    logs.at_least(Level::WARN).into_iter().map(|event| event.message).collect()
}

#[tokio::test]
async fn fresh_connections_save_the_lease_when_the_open_ones_go_silent() {
    let db = TestDb::new().await;
    let (sql, proxy) = (ledger(&db).await, Proxy::start(db.port()));
    let mut a = Holder::start(replica(&db.url_via(proxy.port()), "a", SHORT)).await;
    let tick = a.run("x").await;
    let _b = Holder::start(replica(db.url(), "b", LONG)).await;
    let (one, other) = (writing(&tick, 1).await, writing(&tick, 2).await);
    one.commit().await.unwrap();
    other.commit().await.unwrap();

    proxy.all().silence_open();
    let expiry: String = value(&sql, "SELECT min(expires_at)::text FROM pgfleet.replica").await;
    writing(&tick, 3).await.commit().await.unwrap();
    until(&sql, &format!("now() > '{expiry}'")).await;
    assert_eq!(tick.stop_reason(), None);
    assert_eq!(history(&sql).await, "a claimed");
}

#[tokio::test]
async fn polling_finds_changes_while_listen_is_silent_and_it_listens_again() {
    let db = TestDb::new().await;
    let (sql, proxy) = (db.client().await, Proxy::start(db.port()));
    // Silent from its first answer on, which spares the test the wait for the next ping.
    let trap = proxy.lose_reply("LISTEN", Loss::Silence);
    let (a, _) = Holder::of_x(&db.url_via(proxy.port())).await;
    eventually_eq("the silence", async || trap.sprung(), true).await;

    sql.batch_execute("INSERT INTO pgfleet.worker (kind, key) VALUES ('job', 'y')").await.unwrap();
    holds(&a.fleet, &["x", "y"]).await;
    sql.batch_execute("DELETE FROM pgfleet.worker WHERE key = 'x'").await.unwrap();
    holds(&a.fleet, &["y"]).await;
    eventually("a second LISTEN", async || proxy.requests("LISTEN"), |&sent| sent > 1).await;
    eventually_eq("listening connections", async || proxy.matching("LISTEN").open(), 1).await;
}

#[tokio::test]
async fn a_server_that_turns_read_only_is_left_for_the_next_host() {
    leaves_a_read_only_server(false).await;
}

/// The pool's connection is next used to read a checkpoint, under a claim that its server has never heard of.
#[tokio::test]
async fn a_server_that_turns_read_only_is_left_even_if_no_pass_was_running() {
    leaves_a_read_only_server(true).await;
}

async fn leaves_a_read_only_server(is_idle: bool) {
    let (old, new) = tokio::join!(TestDb::private(), TestDb::private());
    let (old_sql, new_sql) = (ledger(&old).await, ledger(&new).await);
    let same_password = format!("ALTER ROLE postgres PASSWORD '{}'", old.password());
    stepping(replica(new.url(), "setup", LONG)).await.shutdown().await.unwrap();
    new_sql.batch_execute(&same_password).await.unwrap();
    let declare = "INSERT INTO pgfleet.worker (kind, key, poll_rate) VALUES ('job', 'x', '20 ms')";
    new_sql.batch_execute(declare).await.unwrap();

    let logs = Logs::capture();
    let (ports, password) = (format!("{},{}", old.port(), new.port()), old.password());
    let hosts = format!("host=127.0.0.1,127.0.0.1 port={ports} user=postgres password={password}");
    let a = stepping(replica(&hosts, "a", SHORT)).await;
    a.send(job("x")).await.unwrap();
    steps_go_on(&old_sql, 1).await;
    if is_idle {
        a.send(pgfleet::Suspend::new("job", "x")).await.unwrap();
        until(&old_sql, "SELECT holders = '{}' FROM pgfleet.worker_state").await;
    }

    old_sql.batch_execute("ALTER SYSTEM SET default_transaction_read_only = on").await.unwrap();
    old_sql.batch_execute("SELECT pg_reload_conf()").await.unwrap();
    until(&new_sql, "SELECT holders = '{a}' FROM pgfleet.worker_state").await;
    steps_go_on(&new_sql, 1).await;
    a.send(job("y")).await.unwrap();
    steps_go_on(&new_sql, 2).await;
    let ours = "SELECT FROM pg_stat_activity WHERE application_name ^@ 'pgfleet'";
    until(&old_sql, &format!("NOT EXISTS ({ours})")).await;
    until(&new_sql, &format!("EXISTS ({ours} AND application_name = 'pgfleet listen')")).await;
    assert!(warnings(&logs).len() <= 5, "{:#?}", warnings(&logs));
}

#[tokio::test]
async fn an_outage_is_one_warning_and_its_end_one_line() {
    let db = TestDb::new().await;
    let (sql, proxy, logs) = (db.client().await, Proxy::start(db.port()), Logs::capture());
    let (a, tick) = Holder::of_x(&db.url_via(proxy.port())).await;
    for outages in 1..=2 {
        let retries = logs.containing("still retrying").len();
        proxy.all().refuse();
        let retried = async || logs.containing("still retrying").len();
        eventually("retries", retried, |&count| count >= retries + 2).await;
        assert_eq!(a.fleet.health(), Health::Reconnecting);
        let missed = format!("INSERT INTO pgfleet.worker (kind, key) VALUES ('job', '{outages}')");
        sql.batch_execute(&missed).await.unwrap();

        proxy.heal();
        becomes(&a.fleet, Health::Healthy).await;
        let held = async || status(&a.fleet).await.instances.len();
        eventually_eq("the rows held", held, outages + 1).await;
        assert_eq!(warnings(&logs), vec!["lost the database; retrying"; outages]);
        assert_eq!(logs.containing("the database answers again").len(), outages);
    }
    assert_eq!(tick.stop_reason(), None);
}

#[tokio::test]
async fn a_crashed_server_is_ridden_out_with_no_gap_and_no_duplicate() {
    let mut db = TestDb::private().await;
    let sql = ledger(&db).await;
    let a = stepping(replica(db.url(), "a", SHORT)).await;
    let b = stepping(replica(db.url(), "b", LONG)).await;
    a.send(Declare::many(["1", "2", "3", "4"].map(job))).await.unwrap();
    steps_go_on(&sql, 4).await;

    // Long enough for one replica to lose its lease, and the other to keep it.
    db.server_mut().crash().unwrap();
    becomes(&b, Health::Reconnecting).await;
    holds(&a, &[]).await;
    db.server_mut().restart().unwrap();

    let sql = db.client().await;
    steps_go_on(&sql, 4).await;
    let rejoined =
        "SELECT array_agg(name ORDER BY id) = '{b,a}' FROM pgfleet.replica WHERE state = 'active'";
    until(&sql, rejoined).await;
    a.shutdown().await.unwrap();
    steps_go_on(&sql, 4).await;
    b.shutdown().await.unwrap();
}

#[tokio::test]
async fn claims_and_control_messages_survive_a_crash_without_synchronous_commit() {
    let lazy = TempPostgres::builder().setting("synchronous_commit", "off");
    let mut db = TestDb::private_with(lazy.setting("wal_writer_delay", "10s")).await;
    let (a, tick) = Holder::of_x(db.url()).await;
    let mut crash = async || {
        db.server_mut().crash().unwrap();
        db.server_mut().restart().unwrap();
        db.client().await
    };
    assert_eq!(
        value::<i64>(&crash().await, "SELECT token FROM pgfleet.instance").await,
        tick.token()
    );

    let suspend = async || a.fleet.send(Suspend::new("job", "x")).await.is_ok();
    let lingering = a.linger().await;
    eventually_eq("the suspension", suspend, true).await;
    assert!(value::<bool>(&crash().await, "SELECT suspended FROM pgfleet.worker_state").await);
    drop(lingering);
}

#[tokio::test]
async fn everything_works_through_pgbouncer_in_transaction_mode() {
    let db = TestDb::new().await;
    let (sql, logs) = (ledger(&db).await, Logs::capture());
    let bouncer = PgBouncer::start(db.url()).await;
    // One replica has not been told that LISTEN is of no use here.
    let (a, b) = tokio::join!(
        stepping(replica(bouncer.url(), "a", Duration::from_secs(6)).pool_size(1)),
        stepping(replica(bouncer.url(), "b", LONG).pool_size(1).listen(false)),
    );
    a.send(Declare::many(["1", "2", "3", "4"].map(job))).await.unwrap();
    steps_go_on(&sql, 4).await;
    until(&sql, "SELECT renewals > 0 FROM pgfleet.lease WHERE name = 'a'").await;
    a.shutdown().await.unwrap();
    b.send(Remove::new("job", "4")).await.unwrap();
    holds(&b, &["1", "2", "3"]).await;
    steps_go_on(&sql, 3).await;
    b.shutdown().await.unwrap();
    assert_eq!(warnings(&logs), [""; 0]);
}
