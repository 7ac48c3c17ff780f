//! A fleet rolls from the release to today's code and back, while its rows keep writing.

use std::time::Duration;

use tokio::task::JoinHandle;
use tokio_postgres::Client;

use crate::database::{ADMIN, Database, Migration, REPLICA};
use crate::grants;
use crate::ledger::{self, PUBLISH, every_row_goes_on, until_none};
use crate::programs::{Replica, Version};

#[tokio::test]
async fn a_fleet_rolls_forward_and_back_after_the_migrate_command() {
    roll_forward_and_back(Migration::ByCommand).await;
}

#[tokio::test]
async fn a_fleet_rolls_forward_and_back_after_the_printed_sql() {
    roll_forward_and_back(Migration::ByPrintedSql).await;
}

/// A crash may well be the reason for going back.
#[tokio::test]
async fn the_release_takes_over_from_a_crashed_replica_of_today() {
    let db = Database::of_the_release().await;
    db.migrate(Migration::ByCommand).await;
    let publisher = keep_publishing(&db).await;
    let crashing = start(&db, Version::Today, "new").await;
    crashing.kill().await;

    let survivor = start(&db, Version::Release, "back").await;
    every_row_goes_on(&db).await;
    stop_publishing(&db, publisher).await;
    survivor.stop(&db).await;
    ledger::assert_exactly_once(&db).await;
    db.assert_no_statement_was_refused();
}

#[tokio::test]
async fn beside_replicas_with_a_crash_grace_the_release_keeps_its_whole_ttl() {
    let db = Database::of_the_release().await;
    db.migrate(Migration::ByCommand).await;
    let publisher = keep_publishing(&db).await;
    let witness = Replica::start_with_crash_grace(&db, "witness", &["witness"]).await;
    let new = Replica::start_with_crash_grace(&db, "new", &["new"]).await;
    let old = start(&db, Version::Release, "old").await;
    every_lease_is_renewed(&db).await;
    let ends = "SELECT DISTINCT replica, reason FROM pgfleet.history WHERE event = 'expired'";

    new.kill().await;
    every_row_goes_on(&db).await;
    assert_eq!(db.rows(ends).await, [r#"{"replica":"new","reason":"session closed"}"#]);
    let history = Version::Release.run(&db.url(REPLICA), "history --event expired").await;
    assert!(history.contains("session closed"), "{history}");

    let expiry = "SELECT quote_literal(expires_at) FROM pgfleet.replica WHERE name = 'old'";
    let expiry: String = db.value(expiry).await;
    old.kill().await;
    every_row_goes_on(&db).await;
    let waited = format!(
        "SELECT min(at) >= {expiry} FROM pgfleet.history WHERE event = 'expired' AND replica = 'old'"
    );
    assert_eq!(db.value::<Option<bool>>(&waited).await, Some(true));

    stop_publishing(&db, publisher).await;
    witness.stop(&db).await;
    ledger::assert_exactly_once(&db).await;
    db.assert_no_statement_was_refused();
}

async fn roll_forward_and_back(migration: Migration) {
    let db = Database::of_the_release().await;
    let publisher = keep_publishing(&db).await;
    let mut fleet = Vec::new();
    for name in ["old-0", "old-1", "old-2"] {
        fleet.push(start(&db, Version::Release, name).await);
    }
    every_row_goes_on(&db).await;

    let powers = grants::powers(&db).await;
    db.migrate(migration).await;
    Version::Today.run(&db.url(REPLICA), "tell step old-0 1").await;
    every_row_goes_on(&db).await;
    every_lease_is_renewed(&db).await;
    the_fleet_tidies(&db).await;
    // The release's replicas have run the row and tidied since.
    assert_eq!(db.column::<String>("SELECT state FROM pgfleet.mail").await, ["waiting"]);
    grants::assert_no_new_power(&db, &powers).await;
    grants::assert_the_monitor_only_reads(&db, "old-0").await;
    grants::assert_the_app_declares_and_wakes(&db).await;

    let definition = db.definition().await;
    roll(&db, &mut fleet, Version::Today, "new").await;
    the_fleet_tidies(&db).await;
    roll(&db, &mut fleet, Version::Release, "back").await;
    every_lease_is_renewed(&db).await;
    assert!(db.definition().await == definition, "rolling the fleet changed the schema");

    stop_publishing(&db, publisher).await;
    for replica in fleet {
        replica.stop(&db).await;
    }
    ledger::assert_exactly_once(&db).await;
    db.assert_no_statement_was_refused();
    let expired = db.rows("SELECT * FROM pgfleet.history WHERE event = 'expired'").await;
    assert!(expired.is_empty(), "a lease was lost: {expired:#?}");
}

/// Replaces each replica in turn: its successor starts and takes a share, and then it stops.
async fn roll(db: &Database, fleet: &mut [Replica], version: Version, prefix: &str) {
    for (place, replica) in fleet.iter_mut().enumerate() {
        let successor = start(db, version, &format!("{prefix}-{place}")).await;
        assert_version_is_shown(db, &successor, version).await;
        std::mem::replace(replica, successor).stop(db).await;
        every_row_goes_on(db).await;
    }
}

/// Starts a replica, and waits until it has committed in every kind. Each replica declares rows of
/// its own, so rows that either version made are later run by the other.
async fn start(db: &Database, version: Version, name: &str) -> Replica {
    let replica = Replica::start(db, version, name, &[name]).await;
    let idle_kinds = format!(
        "SELECT unnest('{{step,sql,schedule,cursor}}'::text[]) AS kind
         EXCEPT SELECT kind FROM effect WHERE token IN (SELECT token FROM pgfleet.history WHERE replica = '{name}')"
    );
    until_none(db, &format!("{name} to commit in every kind"), &idle_kinds).await;
    replica
}

async fn assert_version_is_shown(db: &Database, replica: &Replica, version: Version) {
    let shown =
        format!("SELECT 'pgfleet ' || version FROM pgfleet.replica WHERE id = {}", replica.lease);
    assert_eq!(db.value::<String>(&shown).await, version.run("", "--version").await.trim_end());
}

/// A stage can be shorter than a lease, so renewals that fail would otherwise go unseen.
async fn every_lease_is_renewed(db: &Database) {
    let now = ledger::now(db).await;
    let waiting = format!("SELECT name, state FROM pgfleet.replica WHERE renewed_at < {now}");
    until_none(db, "every lease to be renewed", &waiting).await;
}

/// Makes the tidying due, which replicas otherwise do only once a minute, and waits for it.
async fn the_fleet_tidies(db: &Database) {
    db.execute("UPDATE pgfleet.horizon SET marked_at = '2000-01-01'").await;
    let due = "SELECT marked_at FROM pgfleet.horizon WHERE marked_at < '2000-01-02'";
    until_none(db, "a replica to tidy", due).await;
}

/// Publishes messages from two sessions, so that lower ids keep committing after higher ones.
async fn keep_publishing(db: &Database) -> JoinHandle<()> {
    let connect = async || -> Client {
        let client = db.connect(ADMIN).await;
        client.batch_execute("SET application_name = 'publisher'").await.unwrap();
        client
    };
    let (late, prompt) = (connect().await, connect().await);
    tokio::spawn(async move {
        loop {
            late.batch_execute(&format!("BEGIN; {PUBLISH}")).await.unwrap();
            prompt.batch_execute(PUBLISH).await.unwrap();
            tokio::time::sleep(Duration::from_millis(500)).await;
            late.batch_execute("COMMIT").await.unwrap();
        }
    })
}

/// Returns when the cursors have delivered all that was published.
async fn stop_publishing(db: &Database, publisher: JoinHandle<()>) {
    // The publisher's last statement may still commit, so its sessions must end first.
    publisher.abort();
    let sessions = "SELECT pid FROM pg_stat_activity WHERE application_name = 'publisher'";
    until_none(db, "the publisher to disconnect", sessions).await;
    ledger::cursors_catch_up(db).await;
}
