//! An upgrade under a release's running replicas. Whether such a replica is live, draining or frozen
//! at the migration, it commits nothing afterwards, and today's replicas go on exactly once.

use std::time::Duration;

use rustix::process::Signal;
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tokio_postgres::Client;

use crate::database::{ADMIN, Database, MIGRATOR, REPLICA};
use crate::ledger::{self, PUBLISH, every_row_goes_on, until_none};
use crate::programs::{Replica, Version};

/// Notes when each effect was committed, which may be long after its transaction began.
const STAMP_COMMITS: &str = "
    CREATE TABLE committed (token bigint, at timestamptz);
    CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER AS $$
    BEGIN INSERT INTO committed VALUES (NEW.token, clock_timestamp()); RETURN NULL; END $$;
    CREATE CONSTRAINT TRIGGER stamp AFTER INSERT ON step INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION stamp();
    CREATE CONSTRAINT TRIGGER stamp AFTER INSERT ON firing INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION stamp();
    CREATE CONSTRAINT TRIGGER stamp AFTER INSERT ON delivery INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION stamp()";

const LATE_COMMITS: &str = "
    SELECT h.replica, h.kind, h.key, c.at FROM committed c JOIN pgfleet.history h USING (token)
    WHERE h.event = 'claimed' AND h.replica LIKE 'old-%'
      AND c.at > (SELECT applied_at FROM pgfleet.migration WHERE version = 3)";

#[tokio::test]
async fn replicas_of_format_1_commit_nothing_after_the_migration() {
    upgrade_under(Version::Format1).await;
}

#[tokio::test]
async fn replicas_of_format_2_commit_nothing_after_the_migration() {
    upgrade_under(Version::Format2).await;
}

async fn upgrade_under(release: Version) {
    let db = Database::of(release).await;
    db.execute(STAMP_COMMITS).await;
    db.execute(&format!("GRANT pg_signal_backend TO {MIGRATOR}")).await;
    let publisher = keep_publishing(&db).await;
    let mut live = start(&db, release, "old-live").await;
    let draining = start(&db, release, "old-draining").await;
    let frozen = start(&db, release, "old-frozen").await;

    a_canary_waits_and_stops_nothing(&db).await;
    release.run(&db.url(REPLICA), "drain old-draining").await;
    freeze_in_a_transaction(&db, &frozen).await;
    Version::Today.run(&db.url(MIGRATOR), "migrate --drain").await;

    // With no new replica up yet, only the migration can keep the old ones from their rows.
    frozen.signal(Signal::CONT);
    let old_tokens =
        "SELECT token FROM pgfleet.history WHERE event = 'claimed' AND replica = 'old-frozen'";
    let replica = db.connect(REPLICA).await;
    for token in db.column::<i64>(old_tokens).await {
        let fenced =
            replica.batch_execute(&format!("BEGIN; SELECT pgfleet.fence({token}); COMMIT")).await;
        assert_eq!(fenced.unwrap_err().code().unwrap().code(), "PF001");
        replica.batch_execute("ROLLBACK").await.unwrap();
    }
    let late_starter = Replica::spawn(&db, release, "old-late", &[]);
    late_starter.logs("so upgrade it").await;
    assert!(!late_starter.stop().await);
    let was_declared = live.declare("from-an-old-process").await;
    sleep(Duration::from_secs(3)).await;
    let held = "SELECT name FROM pgfleet.replica WHERE state <> 'expired'
                UNION ALL SELECT replica FROM pgfleet.instance";
    assert_eq!(db.rows(held).await, [""; 0]);
    let stored = "SELECT EXISTS (SELECT FROM pgfleet.worker WHERE key = 'from-an-old-process')";
    assert_eq!(db.value::<bool>(stored).await, was_declared);

    let new = start(&db, Version::Today, "new").await;
    every_row_goes_on(&db).await;
    stop_publishing(&db, publisher).await;
    assert!(new.stop().await);
    for old in [live, draining, frozen] {
        old.stop().await;
    }
    assert_eq!(db.rows(LATE_COMMITS).await, [""; 0]);
    ledger::assert_exactly_once(&db).await;
}

async fn a_canary_waits_and_stops_nothing(db: &Database) {
    let canary = Replica::spawn_as(&db.url(MIGRATOR), Version::Today, "canary", &[]);
    canary.logs(r#"running: "old-draining", "old-frozen", "old-live"; stop them"#).await;
    every_row_goes_on(db).await;
    let changed = "SELECT version::text FROM pgfleet.migration WHERE version > 2
                   UNION ALL SELECT name FROM pgfleet.replica WHERE state <> 'active'";
    assert_eq!(db.rows(changed).await, [""; 0]);
    canary.kill().await;
}

/// Stops the process between a fenced write and its commit.
async fn freeze_in_a_transaction(db: &Database, replica: &Replica) {
    let lock = db.connect(ADMIN).await;
    lock.batch_execute("BEGIN; LOCK step IN SHARE MODE").await.unwrap();
    let not_waiting = "
        SELECT name FROM pgfleet.lease WHERE name = 'old-frozen' AND NOT EXISTS (
            SELECT FROM pg_stat_activity WHERE starts_with(application_name, tag) AND wait_event = 'relation')";
    until_none(db, "a pass to wait for the table", not_waiting).await;
    replica.signal(Signal::STOP);
    lock.batch_execute("COMMIT").await.unwrap();
}

/// Starts a replica with rows of its own, and waits until it has committed in every kind.
async fn start(db: &Database, version: Version, name: &str) -> Replica {
    let replica = Replica::start(db, version, name, &[name]).await;
    let idle_kinds = format!(
        "SELECT unnest('{{step,sql,schedule,cursor}}'::text[]) AS kind
         EXCEPT SELECT kind FROM effect WHERE token IN (SELECT token FROM pgfleet.history WHERE replica = '{name}')"
    );
    until_none(db, &format!("{name} to commit in every kind"), &idle_kinds).await;
    replica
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
