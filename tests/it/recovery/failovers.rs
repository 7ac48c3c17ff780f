//! The database goes back in time under running replicas.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::join_all;
use pgfleet::{Declare, Drain, Fleet, Reconcile, Resume, StopReason, Suspend, TransactionError};
use tokio_postgres::Client;

use crate::support::backup::{BaseBackup, Dump, FORMAT_1, Standby, use_up_transaction_ids};
use crate::support::cli::ok;
use crate::support::db::TestDb;
use crate::support::fleet::{LONG, holds, replica, status, value};
use crate::support::holder::{Holder, job, ledger, stepping, steps_go_on, until};
use crate::support::logs::Logs;
use crate::support::proxy::Proxy;
use crate::support::wait::{eventually, within};

const ROWS: usize = 12;

fn rows() -> impl Iterator<Item = Declare> {
    (0..ROWS).map(|key| job(&key.to_string()).poll_rate(Duration::from_millis(100)))
}

/// Waits until each row runs once, under the claim that the database has, and returns the tokens.
async fn one_holder_each(fleets: &[Fleet], sql: &Client) -> BTreeSet<i64> {
    let look = async || {
        let statuses = join_all(fleets.iter().map(status)).await;
        let mut running: Vec<_> = (statuses.iter())
            .flat_map(|status| status.instances.iter().map(|row| (row.token, status.name.clone())))
            .collect();
        running.sort();
        let claims = "SELECT token, replica FROM pgfleet.instance ORDER BY token";
        let claims = sql.query(claims, &[]).await.unwrap();
        (running, claims.iter().map(|row| (row.get(0), row.get(1))).collect::<Vec<_>>())
    };
    let agree = |(running, claims): &(Vec<_>, Vec<_>)| running.len() == ROWS && running == claims;
    eventually("one holder each", look, agree).await.0.into_iter().map(|(token, _)| token).collect()
}

#[tokio::test]
async fn a_replica_that_outlives_its_schema_rejoins_and_its_tokens_pass_no_fence() {
    for from_dump in [false, true] {
        let db = TestDb::new().await;
        let (sql, proxy) = (db.client().await, Proxy::start(db.port()));
        ok(db.url(), "migrate").await;
        let dump = Dump::of(&db, &[]).await;
        let (_a, old) = Holder::of_x(&db.url_via(proxy.port())).await;

        proxy.all().refuse();
        match from_dump {
            true => dump.restore(&db, &["--clean"]).await,
            false => sql.batch_execute("DROP SCHEMA pgfleet CASCADE").await.unwrap(),
        }
        let new = Holder::start(replica(db.url(), "b", LONG)).await.run("x").await;
        assert!(new.token() > old.token(), "{} after {}", new.token(), old.token());
        let fenced = sql.execute("SELECT pgfleet.fence($1)", &[&old.token()]).await.unwrap_err();
        assert_eq!(fenced.code().unwrap().code(), "PF001");

        proxy.heal();
        assert_eq!(within("the old pass to stop", old.cancelled()).await, StopReason::LeaseLost);
        until(&sql, "SELECT count(*) = 2 FROM pgfleet.replica WHERE state = 'active'").await;
    }
}

#[tokio::test]
async fn a_restored_copy_issues_no_token_again_and_leaves_one_holder_for_each_row() {
    let mut db = TestDb::private().await;
    let (sql, proxy) = (ledger(&db).await, Proxy::start(db.port()));
    let url = db.url_via(proxy.port());
    let fleets = join_all(["a", "b", "c"].map(|name| stepping(replica(&url, name, LONG)))).await;
    fleets[0].send(Declare::many(rows())).await.unwrap();
    fleets[0].send(Suspend::kind("job")).await.unwrap();
    join_all(fleets.iter().map(|fleet| fleet.send(Reconcile))).await;
    until(&sql, "NOT EXISTS (SELECT FROM pgfleet.instance)").await;
    let backup = BaseBackup::of(&db, &[]).await;
    fleets[0].send(Resume::kind("job")).await.unwrap();
    let lost = one_holder_each(&fleets, &sql).await;

    proxy.all().refuse();
    backup.restore(db.server_mut()).await;
    let sql = db.client().await;
    sql.batch_execute("UPDATE pgfleet.worker SET suspended = false").await.unwrap();
    use_up_transaction_ids(&sql).await;
    proxy.heal();

    let issued = one_holder_each(&fleets, &sql).await;
    assert!(issued.first() > lost.last(), "{issued:?} after {lost:?}");
    steps_go_on(&sql, ROWS as i64).await;
}

#[tokio::test]
async fn a_promoted_standby_that_lost_a_handoff_revives_no_released_token() {
    let mut db = TestDb::private().await;
    let sql = ledger(&db).await;
    let standby = Standby::of(&db).await;
    let proxy = Proxy::start(standby.port());
    let url = format!(
        "host=127.0.0.1,127.0.0.1 port={},{} user=postgres password={} dbname=postgres \
         target_session_attrs=read-write",
        db.port(),
        proxy.port(),
        db.password()
    );
    let fleets = join_all(["a", "b", "c"].map(|name| stepping(replica(&url, name, LONG)))).await;
    fleets[0].send(Declare::many(rows())).await.unwrap();
    let released = one_holder_each(&fleets, &sql).await;
    steps_go_on(&sql, ROWS as i64).await;

    // The standby never learns that `a` drained, nor that every row got a new claim.
    standby.fall_behind(&sql).await;
    fleets[0].send(Drain).await.unwrap();
    fleets[0].send(Suspend::kind("job")).await.unwrap();
    until(&sql, "NOT EXISTS (SELECT FROM pgfleet.instance)").await;
    fleets[0].send(Resume::kind("job")).await.unwrap();
    let lost = one_holder_each(&fleets, &sql).await;
    steps_go_on(&sql, ROWS as i64).await;

    proxy.all().refuse();
    db.server_mut().crash().unwrap();
    standby.promote().await;
    use_up_transaction_ids(&standby.sql).await;
    proxy.heal();

    let issued = one_holder_each(&fleets, &standby.sql).await;
    assert!(issued.first() > lost.last(), "{issued:?} after {released:?} and {lost:?}");
    holds(&fleets[0], &[]).await;
    steps_go_on(&standby.sql, ROWS as i64).await;
}

#[tokio::test]
async fn a_change_that_a_restore_undid_is_undone_on_the_replicas_too() {
    let mut db = TestDb::private().await;
    let proxy = Proxy::start(db.port());
    // Between two reconciles, so that no failed statement gives the restore away.
    let rarely = pgfleet::ManagerConfig::default().instance_ttl(LONG).reconcile_interval(LONG);
    let builder = Fleet::builder(db.url_via(proxy.port())).config(rarely).listen(false);
    let mut a = Holder::start(builder).await;
    a.run("kept").await;
    let backup = BaseBackup::of(&db, &[]).await;
    let undone = a.run("undone").await;
    let open = undone.transaction().await.unwrap();
    tokio::time::sleep(Duration::from_millis(300)).await;

    backup.restore(db.server_mut()).await;
    use_up_transaction_ids(&db.client().await).await;
    a.fleet.send(Reconcile).await.unwrap();
    holds(&a.fleet, &["kept"]).await;
    assert!(open.commit().await.is_err());
    assert!(matches!(undone.transaction().await, Err(TransactionError::ClaimLost)));
}

#[tokio::test]
async fn a_restore_from_before_the_upgrade_stops_the_replicas_until_it_is_migrated() {
    let db = TestDb::new().await;
    let (sql, logs) = (db.client().await, Logs::capture());
    sql.batch_execute(FORMAT_1).await.unwrap();
    sql.batch_execute("INSERT INTO pgfleet.worker (kind, key) VALUES ('job', 'x')").await.unwrap();
    let dump = Dump::of(&db, &["--schema=pgfleet"]).await;
    let (mut a, old) = Holder::of_x(db.url()).await;

    sql.batch_execute("DROP SCHEMA pgfleet CASCADE").await.unwrap();
    dump.restore(&db, &["--single-transaction"]).await;
    assert_eq!(within("the pass to stop", old.cancelled()).await, StopReason::LeaseLost);
    let advice = async || format!("{:?}", logs.at_least(tracing::Level::WARN));
    eventually("a warning that says what to run", advice, |log| log.contains("pgfleet migrate"))
        .await;
    assert_eq!(value::<i32>(&sql, "SELECT max(version) FROM pgfleet.migration").await, 1);

    ok(db.url(), "migrate").await;
    assert!(a.tick().await.token() > old.token());
}
