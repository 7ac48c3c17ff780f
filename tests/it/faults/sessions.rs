//! What `crash_grace` costs, what it says behind a pooler, and the races of a witness's last look.

use std::time::Duration;

use pgfleet::{Fleet, Reconcile};
use tokio_postgres::Client;
use tracing::Level;

use crate::support::db::TestDb;
use crate::support::fleet::{LONG, holds, quick, value};
use crate::support::logs::Logs;
use crate::support::pgbouncer::PgBouncer;
use crate::support::proxy::Proxy;
use crate::support::wait::{eventually, eventually_eq};

/// Ends each of the library's statements.
const SYNC: &[u8] = b"S\0\0\0\x04";

async fn start(url: &str, grace: Option<Duration>) -> Fleet {
    let config = grace.into_iter().fold(quick(LONG), |config, grace| config.crash_grace(grace));
    let builder = Fleet::builder(url).config(config).worker_fn("k", async |_| Ok(()));
    builder.start().await.unwrap()
}

async fn until(sql: &Client, condition: &str) {
    eventually_eq(condition, async || value::<bool>(sql, condition).await, true).await;
}

#[tokio::test]
async fn an_idle_replica_needs_no_further_connection_or_statement() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    // The migration's text names every function, so it must not pass the proxy.
    Fleet::builder(db.url()).start().await.unwrap().shutdown().await.unwrap();
    for grace in [None, Some(Duration::from_secs(1))] {
        let proxy = Proxy::start(db.port());
        let fleet = start(&db.url_via(proxy.port()), grace).await;
        fleet.send(pgfleet::Declare::new("k", "x")).await.unwrap();
        holds(&fleet, &["x"]).await;
        if grace.is_some() {
            until(&sql, "SELECT renewals >= 2 FROM pgfleet.lease").await;
        }
        let others = || proxy.requests(SYNC).abs_diff(proxy.requests("_listing("));
        let quiet = async || {
            let before = others();
            for _ in 0..5 {
                fleet.send(Reconcile).await.unwrap();
            }
            others().abs_diff(before)
        };
        eventually_eq("the statements beside five reconciles", quiet, 0).await;
        assert_eq!(proxy.requests("pgfleet lease"), 1);
        assert_eq!(proxy.requests("pgfleet reconcile"), 1);
        for function in ["_sessions(", "_renew_on_session("] {
            assert_eq!(proxy.requests(function) > 0, grace.is_some());
        }
        fleet.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn a_replica_behind_a_pooler_warns_once_and_takes_no_lock() {
    let (db, logs) = (TestDb::new().await, Logs::capture());
    let (sql, bouncer) = (db.client().await, PgBouncer::start(db.url()).await);
    let port = bouncer.url().parse::<tokio_postgres::Config>().unwrap().get_ports()[0];
    let proxy = Proxy::start(port);
    let fleet = start(&db.url_via(proxy.port()), Some(Duration::from_secs(1))).await;
    for session in 1..=3 {
        until(&sql, &format!("SELECT session >= {session} FROM pgfleet.lease")).await;
        proxy.matching("pgfleet lease").cut_open();
    }
    let warnings = async || logs.containing("pooler");
    let warnings = eventually("a warning", warnings, |seen| !seen.is_empty()).await;
    assert!(matches!(&warnings[..], [one] if one.level == Level::WARN), "{warnings:?}");
    let is_free =
        "SELECT crash_grace IS NULL AND NOT pgfleet._session_is_open(tag, 1) FROM pgfleet.lease";
    assert!(value::<bool>(&sql, is_free).await);
    fleet.shutdown().await.unwrap();
}

/// Renews every 2 s.
async fn start_renewing(url: &str, sql: &Client) -> Fleet {
    let config = quick(Duration::from_secs(6)).crash_grace(Duration::from_secs(1));
    let builder = Fleet::builder(url).config(config).worker_fn("k", async |_| Ok(()));
    let fleet = builder.start().await.unwrap();
    until(sql, "SELECT session = 1 FROM pgfleet.lease").await;
    fleet
}

async fn two_more_renewals(sql: &Client) {
    let (id, renewals): (i64, i64) = (
        value(sql, "SELECT id FROM pgfleet.lease").await,
        value(sql, "SELECT renewals FROM pgfleet.lease").await,
    );
    let renewed = format!(
        "SELECT EXISTS (SELECT FROM pgfleet.lease WHERE id = {id} AND renewals >= {renewals} + 2)"
    );
    until(sql, &renewed).await;
}

#[tokio::test]
async fn neither_an_idle_timeout_nor_a_refused_renewal_replaces_the_session() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let timeout = format!("ALTER DATABASE {} SET idle_session_timeout = '1s'", db.name());
    sql.batch_execute(&timeout).await.unwrap();
    let fleet = start_renewing(db.url(), &sql).await;
    let refuse_once = "
        CREATE SEQUENCE attempt;
        CREATE FUNCTION refuse_once() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF nextval('public.attempt') = 1 THEN RAISE 'not now' USING ERRCODE = 'lock_not_available'; END IF;
            RETURN NEW;
        END $$;
        CREATE TRIGGER refuse_once BEFORE UPDATE ON pgfleet.lease FOR EACH ROW EXECUTE FUNCTION refuse_once()";
    sql.batch_execute(refuse_once).await.unwrap();
    two_more_renewals(&sql).await;
    assert_eq!(value::<i64>(&sql, "SELECT session FROM pgfleet.lease").await, 1);
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_lock_that_another_session_holds_costs_only_the_quick_takeover() {
    let db = TestDb::new().await;
    let (sql, proxy) = (db.client().await, Proxy::start(db.port()));
    let fleet = start_renewing(&db.url_via(proxy.port()), &sql).await;
    let take_next = "SELECT pg_advisory_lock(pgfleet._session_key(tag, n)) FROM pgfleet.lease, generate_series(2, 500) n";
    sql.batch_execute(take_next).await.unwrap();
    proxy.matching("pgfleet lease").cut_open();
    two_more_renewals(&sql).await;
    assert!(value::<bool>(&sql, "SELECT crash_grace IS NULL FROM pgfleet.replica").await);
    fleet.shutdown().await.unwrap();
}

const LAST_LOOK: &str =
    "SELECT pgfleet._end_abandoned(id, 1, pgfleet._server_run()) FROM pgfleet.lease";

/// A lease with two claims, whose first session is recorded and gone.
async fn abandoned(db: &TestDb) -> Client {
    Fleet::builder(db.url()).start().await.unwrap().shutdown().await.unwrap();
    let (sql, holder) = (db.client().await, db.client().await);
    let set_up = "
        SET search_path = pgfleet;
        INSERT INTO worker (kind, key) VALUES ('k', 'x'), ('k', 'y');
        SELECT _join('a', '', '{k}', '{}', 300000000, NULL, '', '{}', 1, '{}', 3);
        INSERT INTO slot (worker_id, lease_id, slot, kind, token) SELECT w.id, l.id, 0, kind, w.id FROM worker w, lease l;
        SELECT _renew_on_session(id, 1, 1000000) FROM lease";
    holder.batch_execute(set_up).await.unwrap();
    drop(holder);
    until(&sql, "SELECT NOT pgfleet._session_is_open(tag, 1) FROM pgfleet.lease").await;
    sql
}

#[tokio::test]
async fn a_last_look_yields_to_a_new_session_that_is_being_recorded() {
    let db = TestDb::new().await;
    let (sql, holder) = (abandoned(&db).await, db.client().await);
    let record = "BEGIN; SELECT pgfleet._renew_on_session(id, 2, 1000000) FROM pgfleet.lease";
    holder.batch_execute(record).await.unwrap();
    assert!(!value::<bool>(&sql, LAST_LOOK).await);
    holder.batch_execute("COMMIT").await.unwrap();
    assert!(!value::<bool>(&sql, LAST_LOOK).await);
    assert_eq!(value::<i64>(&sql, "SELECT count(*) FROM pgfleet.instance").await, 2);
}

#[tokio::test]
async fn a_lease_that_is_ended_early_keeps_its_expiry_and_its_reason_for_later_sweeps() {
    let db = TestDb::new().await;
    let (sql, writer) = (abandoned(&db).await, db.client().await);
    let lock =
        "BEGIN; SELECT FROM pgfleet.slot WHERE worker_id = pgfleet._row_id('k', 'x') FOR KEY SHARE";
    writer.batch_execute(lock).await.unwrap();
    let expiry = "SELECT expires_at::text FROM pgfleet.replica";
    let before: String = value(&sql, expiry).await;
    assert!(value::<bool>(&sql, LAST_LOOK).await);
    assert_eq!(value::<String>(&sql, expiry).await, before);
    assert_eq!(value::<String>(&sql, "SELECT state FROM pgfleet.replica").await, "expired");

    writer.batch_execute("COMMIT; SELECT pgfleet._sweep()").await.unwrap();
    let history = "SELECT array_agg(concat_ws(' ', key, event, reason) ORDER BY at) FROM pgfleet.history WHERE event <> 'claimed'";
    let history: Vec<String> = value(&sql, history).await;
    assert_eq!(history, ["y expired session closed", "x expired session closed"]);
}
