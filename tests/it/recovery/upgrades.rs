//! Migration 2, on the schema of the first release. `scripts/check-release` runs that release's
//! own replicas and CLI against it.

use std::time::Duration;

use pgfleet::{Error, Fleet, migration_sql, migration_sql_from};
use tokio::time::sleep;
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;

use crate::support::backup::{Dump, FORMAT_1, tool};
use crate::support::cli::{self, fails, json, ok};
use crate::support::db::{TestDb, connect};
use crate::support::fleet::{LONG, replica, value};
use crate::support::holder::Holder;
use crate::support::logs::Logs;
use crate::support::wait::{eventually, within};

async fn of_the_first_release() -> (TestDb, Client) {
    let db = TestDb::new().await;
    let sql = db.client().await;
    sql.batch_execute(FORMAT_1).await.unwrap();
    (db, sql)
}

async fn version(sql: &Client) -> i32 {
    value(sql, "SELECT max(version) FROM pgfleet.migration").await
}

/// Joins and claims the row `x` as a replica of the first release does. Returns its lease and token.
async fn old_replica(sql: &Client) -> (i64, i64) {
    sql.batch_execute("INSERT INTO pgfleet.worker (kind, key) VALUES ('job', 'x')").await.unwrap();
    let join = "SELECT new_id FROM pgfleet._join('old', '', '{job}', '{}', 300000000, NULL)";
    let lease = value(sql, join).await;
    let claim = format!(
        "SELECT first_token FROM pgfleet.worker, pgfleet._claim({lease}, 0, ARRAY[id], '{{true}}', '{{}}')"
    );
    (lease, value(sql, &claim).await)
}

async fn definitions(db: &TestDb) -> Vec<String> {
    let dump = tool(db, "pg_dump", &["--schema-only"]).await;
    // A dump may begin and end with a random key for psql.
    dump.lines().filter(|line| !line.starts_with('\\')).map(str::to_owned).collect()
}

#[tokio::test]
async fn an_upgraded_schema_is_the_same_as_a_new_one() {
    let ((upgraded, sql), new) = (of_the_first_release().await, TestDb::new().await);
    let dump = Dump::of(&upgraded, &[]).await;
    ok(new.url(), "migrate").await;
    let expected = definitions(&new).await;
    let is_as_new = async || {
        let found = definitions(&upgraded).await;
        assert_eq!(found.iter().zip(&expected).find(|(found, expected)| found != expected), None);
        assert_eq!(found.len(), expected.len());
    };
    ok(upgraded.url(), "migrate").await;
    is_as_new().await;

    // This puts the old tables back, and leaves what the dump does not know of. Of that, only the views
    // would be in the way.
    let views = "DROP VIEW pgfleet.mail, pgfleet.run, pgfleet.activity, pgfleet.row_activity";
    sql.batch_execute(views).await.unwrap();
    let mut restore = tokio::process::Command::new(upgraded.server().bin_dir().join("pg_restore"));
    restore.args(["--clean", "--dbname", upgraded.url(), dump.path()]).output().await.unwrap();
    assert_eq!(version(&sql).await, 1);
    ok(upgraded.url(), "migrate").await;
    is_as_new().await;
}

#[tokio::test]
async fn an_upgrade_lets_only_replicas_tell_whatever_the_default_privileges() {
    let (db, sql) = of_the_first_release().await;
    let [runner, monitor] = ["runner", "monitor"].map(|role| format!("{}_{role}", db.name()));
    let grants = format!(
        "CREATE ROLE {runner}; CREATE ROLE {monitor};
         GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA pgfleet TO {runner};
         ALTER DEFAULT PRIVILEGES IN SCHEMA pgfleet GRANT EXECUTE ON FUNCTIONS TO {monitor}"
    );
    sql.batch_execute(&grants).await.unwrap();
    ok(db.url(), "migrate").await;
    for (role, expected) in [(runner, true), (monitor, false)] {
        let rights = format!(
            "SELECT ARRAY[has_function_privilege('{role}', 'pgfleet.tell(text, text, jsonb)', 'EXECUTE'),
                          has_table_privilege('{role}', 'pgfleet.mail', 'SELECT')]"
        );
        assert_eq!(value::<Vec<bool>>(&sql, &rights).await, [expected; 2], "{role}");
    }
}

#[tokio::test]
async fn the_printed_upgrade_applies_once_and_only_to_the_version_that_it_is_for() {
    let (db, sql) = of_the_first_release().await;
    let Err(Error::Schema(advice)) = Fleet::builder(db.url()).migrate(false).start().await else {
        panic!("an old schema was accepted")
    };
    assert!(advice.contains("migrate --print --from 1"), "{advice}");

    let script = ok("", "migrate --print --from 1").await;
    assert_eq!(script, migration_sql_from("pgfleet", 1).unwrap());
    sql.batch_execute("SET default_transaction_isolation = serializable").await.unwrap();
    for _ in 0..2 {
        sql.batch_execute(&script).await.unwrap();
        assert_eq!(version(&sql).await, 2);
    }
    Fleet::builder(db.url()).migrate(false).start().await.unwrap();

    let empty = TestDb::new().await.client().await.batch_execute(&script).await.unwrap_err();
    assert!(empty.as_db_error().unwrap().message().contains("holds no fleet"), "{empty:?}");
    assert_eq!(migration_sql_from("pgfleet", 0), migration_sql("pgfleet"));
    sql.batch_execute(&migration_sql_from("pgfleet", 2).unwrap()).await.unwrap();
    fails("", "migrate --print --from 3", 2, "version 2").await;
}

#[tokio::test]
async fn a_migration_names_what_it_waits_for_and_keeps_no_renewal_waiting() {
    for blocker in ["pg_dump", "a fenced transaction"] {
        let (db, sql) = of_the_first_release().await;
        let ((lease, token), logs) = (old_replica(&sql).await, Logs::capture());
        let open = db.client().await;
        let begin = match blocker {
            "pg_dump" => {
                "SET application_name = pg_dump; BEGIN; LOCK pgfleet.lease IN ACCESS SHARE MODE"
                    .into()
            }
            _ => format!("BEGIN; SELECT pgfleet.save_checkpoint({token}, '7')"),
        };
        open.batch_execute(&begin).await.unwrap();
        let who = "SELECT format('process %s (%s', pg_backend_pid(), current_setting('application_name'))";
        let who: String = value(&open, who).await;

        let starting = tokio::spawn(Fleet::builder(db.url()).start());
        let mut command = cli::command(db.url(), &["migrate", "--timeout", "1s"]);
        let migrating = tokio::spawn(async move { cli::finish(&mut command).await });
        eventually("a warning", async || logs.containing(&who).len(), |&count| count > 0).await;
        // Any wait for a lock would be an error here. Other schemas do not wait either.
        let work = format!(
            "BEGIN; LOCK pgfleet.lease, pgfleet.claim, pgfleet.worker IN ROW EXCLUSIVE MODE NOWAIT;
             SELECT pgfleet._renew({lease}); COMMIT"
        );
        for _ in 0..100 {
            sql.batch_execute(&work).await.unwrap();
            sleep(Duration::from_millis(25)).await;
        }
        within("another fleet", Fleet::builder(db.url()).schema("other").start()).await.unwrap();
        assert_eq!(version(&sql).await, 1);

        open.batch_execute("COMMIT").await.unwrap();
        within("the migration", starting).await.unwrap().unwrap();
        let ran = migrating.await.unwrap();
        assert!(ran.code == 0 && ran.err.contains(&who), "{ran:?}");
        assert!(value::<bool>(&sql, &format!("SELECT pgfleet._renew({lease})")).await);
        sql.batch_execute(&format!("SELECT pgfleet.fence({token})")).await.unwrap();
    }
}

#[tokio::test]
async fn a_migration_finds_its_turn_among_fenced_transactions_that_always_overlap() {
    let (db, sql) = of_the_first_release().await;
    let (_, token) = old_replica(&sql).await;
    let mut load = tokio::task::JoinSet::new();
    for n in 0..4 {
        let client = db.client().await;
        let work = format!("BEGIN; SELECT pgfleet.fence({token}), pg_sleep(0.3{n}{n}); COMMIT");
        load.spawn(async move {
            loop {
                client.batch_execute(&work).await.unwrap();
            }
        });
        sleep(Duration::from_millis(80)).await;
    }
    ok(db.url(), "migrate").await;
    assert_eq!(version(&sql).await, 2);
    assert!(load.try_join_next().is_none(), "a fenced transaction failed");
}

#[tokio::test]
async fn the_replica_view_shows_each_replicas_library_version() {
    let (db, sql) = of_the_first_release().await;
    old_replica(&sql).await;
    let _new = Holder::start(replica(db.url(), "new", LONG)).await;
    let join = "SELECT pgfleet._join('rolled back', '', '{job}', '{}', 300000000, NULL)";
    sql.batch_execute(join).await.unwrap();
    let replicas = json(db.url(), "replicas").await;
    let versions: Vec<_> = replicas.as_array().unwrap().iter().map(|row| &row["version"]).collect();
    assert_eq!(versions, [env!("CARGO_PKG_VERSION"), "0.1.0", "0.1.0"]);
    assert!(ok(db.url(), "replicas").await.contains("0.1.0"));
}

#[tokio::test]
async fn grants_from_before_the_upgrade_still_suffice_and_give_no_new_power() {
    let db = TestDb::private().await;
    let admin = db.client().await;
    let hardened = "ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC;";
    let grants = "
        CREATE ROLE runner LOGIN PASSWORD 'pw'; CREATE ROLE monitor LOGIN PASSWORD 'pw';
        GRANT USAGE ON SCHEMA pgfleet TO runner, monitor;
        GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA pgfleet TO runner;
        GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA pgfleet TO runner;
        GRANT SELECT ON ALL TABLES IN SCHEMA pgfleet TO monitor;
        INSERT INTO pgfleet.worker (kind, key, suspended) VALUES ('job', 'removed', true);
        SELECT pgfleet.set_checkpoint('job', 'removed', '1');
        DELETE FROM pgfleet.worker";
    admin.batch_execute(&[hardened, FORMAT_1, grants].concat()).await.unwrap();
    ok(db.url(), "migrate").await;

    let (runner, monitor) = (db.url_as("runner", "pw"), db.url_as("monitor", "pw"));
    let (a, tick) = Holder::of_x(&runner).await;
    tick.transaction().await.unwrap().commit().await.unwrap();
    admin.batch_execute("UPDATE pgfleet.horizon SET marked_at = '2000-01-01'").await.unwrap();
    crate::support::holder::until(&admin, "NOT EXISTS (SELECT FROM pgfleet.saved_checkpoint)")
        .await;
    for line in ["status", "top", "runs"] {
        ok(&monitor, line).await;
    }
    for statement in [
        "SELECT pgfleet.wake('job', 'x')",
        "SELECT pgfleet.fire('job', 'x')",
        "SELECT pgfleet._sweep()",
        "SELECT pgfleet._join('m', '', '{}', '{}', 1, NULL)",
        "SELECT pgfleet._prepare_tokens()",
        "SELECT pgfleet._prepare_lease_id()",
        "SELECT pgfleet._restore_setting()",
        "INSERT INTO pgfleet.worker_removal SELECT id FROM pgfleet.worker",
    ] {
        let refusal = connect(&monitor).await.batch_execute(statement).await.unwrap_err();
        assert_eq!(refusal.code(), Some(&SqlState::INSUFFICIENT_PRIVILEGE), "{statement}");
    }
    connect(&monitor).await.batch_execute("SELECT pgfleet._note_refusal()").await.unwrap();
    assert!(!value::<bool>(&admin, "SELECT pgfleet._refused_lately()").await);
    a.fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn an_upgrade_keeps_what_a_team_has_closed() {
    let (db, sql) = of_the_first_release().await;
    let closed = "REVOKE EXECUTE ON FUNCTION pgfleet.drain FROM PUBLIC;
                  ALTER VIEW pgfleet.checkpoint SET (security_barrier = true)";
    sql.batch_execute(closed).await.unwrap();
    ok(db.url(), "migrate").await;
    let is_open = "SELECT has_function_privilege('public', 'pgfleet.drain(text)', 'EXECUTE')";
    assert!(!value::<bool>(&sql, is_open).await);
    let options = "SELECT reloptions FROM pg_class WHERE oid = 'pgfleet.checkpoint'::regclass";
    assert_eq!(value::<Vec<String>>(&sql, options).await, ["security_barrier=true"]);
}
