//! Migrating the schemas of the two releases. These tests play an older replica by calling its SQL
//! functions; `scripts/check-release` runs the real ones.

use std::time::Duration;

use pgfleet::{Error, Fleet, migration_sql, migration_sql_from};
use tokio::time::sleep;
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;

use crate::support::backup::{Dump, FORMAT_1, FORMAT_2, tool};
use crate::support::cli::{self, fails, ok};
use crate::support::db::{TestDb, connect};
use crate::support::fleet::value;
use crate::support::holder::{Holder, until};
use crate::support::logs::Logs;
use crate::support::wait::{eventually, within};

const FORMATS: [(i32, &str); 2] = [(1, FORMAT_1), (2, FORMAT_2)];

const EXPIRE: &str = "UPDATE pgfleet.lease SET expires_at = now()";

async fn with_schema(script: &str) -> (TestDb, Client) {
    let db = TestDb::new().await;
    let sql = db.client().await;
    sql.batch_execute(script).await.unwrap();
    (db, sql)
}

async fn version(sql: &Client) -> i32 {
    value(sql, "SELECT max(version) FROM pgfleet.migration").await
}

/// How a replica of the first release takes a lease. Both older schemas accept that.
const JOIN: &str = "SELECT new_id FROM pgfleet._join('old', '', '{job}', '{}', 300000000, NULL)";

/// Joins and claims the row `x`. Returns the lease and the token.
async fn old_replica(sql: &Client) -> (i64, i64) {
    sql.batch_execute("INSERT INTO pgfleet.worker (kind, key) VALUES ('job', 'x')").await.unwrap();
    let lease = value(sql, JOIN).await;
    let claim = format!(
        "SELECT first_token FROM pgfleet.worker, pgfleet._claim({lease}, 0, ARRAY[id], '{{true}}', '{{}}')"
    );
    (lease, value(sql, &claim).await)
}

async fn assert_it_is_shut_out(sql: &Client, (lease, token): (i64, i64)) {
    assert!(!value::<bool>(sql, &format!("SELECT pgfleet._renew({lease})")).await);
    // The first is the fence that its library calls.
    for (fence, code) in
        [(format!("_hold({token}, false)"), "42883"), (format!("fence({token})"), "PF001")]
    {
        let refusal = sql.batch_execute(&format!("SELECT pgfleet.{fence}")).await;
        assert_eq!(refusal.unwrap_err().code().unwrap().code(), code);
    }
    // The last is what a join that was under way at the migration goes on with.
    for join in [
        JOIN,
        "SELECT pgfleet._join('old', '', '{job}', '{}', 300000000, NULL, '0.1.1', '{}', 1, '{}')",
        "INSERT INTO pgfleet.lease (name, scope, kinds, pinned, ttl, expires_at, version)
         VALUES ('old', '', '{job}', '{}', '5 min', now() + '5 min', '0.1.1')",
    ] {
        sql.batch_execute(join).await.unwrap_err();
    }
}

/// Pipes a script to psql, and returns what that printed on standard error.
async fn psql(db: &TestDb, script: &str, arguments: &[&str]) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, script).unwrap();
    let mut psql = tokio::process::Command::new(db.server().bin_dir().join("psql"));
    psql.args(["--no-psqlrc", db.url()]).args(arguments).stdin(file.reopen().unwrap());
    String::from_utf8(psql.output().await.unwrap().stderr).unwrap()
}

async fn definitions(db: &TestDb) -> Vec<String> {
    let dump = tool(db, "pg_dump", &["--schema-only"]).await;
    // A dump may begin and end with a random key for psql.
    dump.lines().filter(|line| !line.starts_with('\\')).map(str::to_owned).collect()
}

#[tokio::test]
async fn an_upgraded_schema_is_the_same_as_a_new_one() {
    let new = TestDb::new().await;
    ok(new.url(), "migrate").await;
    let expected = definitions(&new).await;
    let is_as_new = async |upgraded: &TestDb| {
        ok(upgraded.url(), "migrate").await;
        let found = definitions(upgraded).await;
        assert_eq!(found.iter().zip(&expected).find(|(found, expected)| found != expected), None);
        assert_eq!(found.len(), expected.len());
    };
    is_as_new(&with_schema(FORMAT_2).await.0).await;
    let (upgraded, sql) = with_schema(FORMAT_1).await;
    let dump = Dump::of(&upgraded, &[]).await;
    is_as_new(&upgraded).await;

    // This puts the old tables back, and leaves what the dump does not know of. Of that, only the views
    // would be in the way.
    let views = "DROP VIEW pgfleet.mail, pgfleet.run, pgfleet.activity, pgfleet.row_activity, pgfleet.retired, pgfleet.limit_use";
    sql.batch_execute(views).await.unwrap();
    let mut restore = tokio::process::Command::new(upgraded.server().bin_dir().join("pg_restore"));
    restore.args(["--clean", "--dbname", upgraded.url(), dump.path()]).output().await.unwrap();
    assert_eq!(version(&sql).await, 1);
    is_as_new(&upgraded).await;
}

#[tokio::test]
async fn an_upgrade_lets_only_replicas_tell_whatever_the_default_privileges() {
    let (db, sql) = with_schema(FORMAT_1).await;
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
            "SELECT ARRAY[has_function_privilege('{role}', 'pgfleet.tell'::regproc, 'EXECUTE'),
                          has_table_privilege('{role}', 'pgfleet.mail', 'SELECT')]"
        );
        assert_eq!(value::<Vec<bool>>(&sql, &rights).await, [expected; 2], "{role}");
    }
}

#[tokio::test]
async fn an_upgrade_says_that_it_was_made_and_nothing_else() {
    for (from, schema) in FORMATS {
        let script = ok("", &format!("migrate --print --from {from}")).await;
        let (db, _) = with_schema(schema).await;
        assert_eq!(psql(&db, &script, &["--single-transaction", "--file=-"]).await, "");
        let (db, _) = with_schema(schema).await;
        assert_eq!(ok(db.url(), "migrate").await, "schema \"pgfleet\" was migrated\n");
    }
}

#[tokio::test]
async fn the_printed_upgrade_applies_once_and_only_to_the_version_that_it_is_for() {
    for (from, schema) in FORMATS {
        let (db, sql) = with_schema(schema).await;
        let refused = Fleet::builder(db.url()).migrate(false).start().await;
        let Err(Error::Schema(advice)) = refused else { panic!("an old schema was accepted") };
        let print = format!("migrate --print --from {from}");
        assert!(advice.contains(&print), "{advice}");

        for other in [0, 3 - from.unsigned_abs()] {
            let other = migration_sql_from("pgfleet", other).unwrap();
            let wrong = sql.batch_execute(&other).await.unwrap_err();
            let hint = wrong.as_db_error().unwrap().hint();
            assert!(hint.is_some_and(|hint| hint.contains(&print)), "{hint:?}");
        }

        let script = ok("", &print).await;
        sql.batch_execute("SET default_transaction_isolation = serializable").await.unwrap();
        for _ in 0..2 {
            sql.batch_execute(&script).await.unwrap();
            assert_eq!(version(&sql).await, 3);
        }
        Fleet::builder(db.url()).migrate(false).start().await.unwrap();

        let empty = TestDb::new().await.client().await.batch_execute(&script).await.unwrap_err();
        assert!(empty.as_db_error().unwrap().message().contains("holds no fleet"), "{empty:?}");
        sql.batch_execute(&migration_sql_from("pgfleet", 3).unwrap()).await.unwrap();
    }
    assert_eq!(migration_sql_from("pgfleet", 0).unwrap(), migration_sql("pgfleet").unwrap());
    fails("", "migrate --print --from 4", 2, "version 4").await;
}

#[tokio::test]
async fn the_printed_sql_changes_nothing_outside_a_transaction() {
    for (from, schema) in [(0, ""), (1, FORMAT_1), (2, FORMAT_2)] {
        let (db, sql) = with_schema(schema).await;
        let (before, script) =
            (definitions(&db).await, migration_sql_from("pgfleet", from).unwrap());
        let errors = psql(&db, &script, &[]).await;
        assert!(errors.contains("must be applied in one transaction"), "{errors:.2000}");
        assert!(definitions(&db).await == before, "the SQL from version {from} changed something");

        psql(&db, &script, &["--single-transaction"]).await;
        assert_eq!(version(&sql).await, 3);
    }
}

#[tokio::test]
async fn the_printed_sql_puts_its_callers_settings_back() {
    let settings =
        "SELECT string_agg(name || '=' || setting, ' ' ORDER BY name) || current_setting('role')
                    FROM pg_settings WHERE name NOT LIKE 'plpgsql.%'";
    for (from, schema) in [(0, ""), (1, FORMAT_1), (2, FORMAT_2)] {
        let (_db, sql) = with_schema(schema).await;
        let tool = "CREATE SCHEMA app; SET search_path = app; BEGIN;
                    SET LOCAL lock_timeout = '7s'; SET statement_timeout = '1min'";
        sql.batch_execute(tool).await.unwrap();
        let before: String = value(&sql, settings).await;
        sql.batch_execute(&migration_sql_from("pgfleet", from).unwrap()).await.unwrap();
        assert_eq!(value::<String>(&sql, settings).await, before);
        sql.batch_execute("CREATE TABLE own (); COMMIT; SELECT FROM app.own").await.unwrap();
    }
}

#[tokio::test]
async fn a_migration_waits_for_older_replicas_and_shuts_them_out_afterwards() {
    for (from, schema) in FORMATS {
        let (db, sql) = with_schema(schema).await;
        let (old, logs) = (old_replica(&sql).await, Logs::capture());
        let advice =
            r#"older pgfleet are running: "old"; stop them all, or run `pgfleet migrate --drain`"#;

        let printed = migration_sql_from("pgfleet", from.unsigned_abs()).unwrap();
        let refusal = sql.batch_execute(&printed).await.unwrap_err();
        assert!(refusal.as_db_error().unwrap().message().contains(advice), "{refusal:?}");

        let starting = tokio::spawn(Fleet::builder(db.url()).start());
        let mut command = cli::command(db.url(), &["migrate", "--timeout", "5s"]);
        let migrating = tokio::spawn(async move { cli::finish(&mut command).await });
        let warnings = async || logs.containing(advice).len();
        eventually("a warning", warnings, |&count| count > 0).await;
        let goes_on = format!("SELECT pgfleet._renew({}), pgfleet._hold({}, false)", old.0, old.1);
        assert!(value::<bool>(&sql, &goes_on).await);
        assert_eq!(value::<String>(&sql, "SELECT state FROM pgfleet.replica").await, "standby");
        assert_eq!(version(&sql).await, from);

        sql.batch_execute(EXPIRE).await.unwrap();
        within("the migration", starting).await.unwrap().unwrap();
        assert_eq!(migrating.await.unwrap().code, 0);
        assert_it_is_shut_out(&sql, old).await;
        let end = "SELECT reason FROM pgfleet.history WHERE event = 'expired'";
        assert_eq!(value::<String>(&sql, end).await, "upgrade");
    }
}

#[tokio::test]
async fn migrate_with_drain_waits_until_the_older_replicas_hold_nothing() {
    for (from, schema) in FORMATS {
        let (db, sql) = with_schema(schema).await;
        let old = old_replica(&sql).await;
        let mut command = cli::command(db.url(), &["migrate", "--drain"]);
        let migrating = tokio::spawn(async move { cli::finish(&mut command).await });
        until(&sql, "SELECT state = 'draining' FROM pgfleet.replica").await;
        // One that restarts meanwhile is asked too.
        sql.batch_execute(JOIN).await.unwrap();
        until(&sql, "SELECT bool_and(state = 'draining') FROM pgfleet.replica").await;
        sleep(Duration::from_millis(1500)).await;
        assert_eq!(version(&sql).await, from);

        let release = format!("SELECT pgfleet._release('{{{}}}', '{{drain}}')", old.1);
        sql.batch_execute(&release).await.unwrap();
        let ran = migrating.await.unwrap();
        assert!(ran.code == 0 && ran.err.contains(r#"hand their rows back: "old""#), "{ran:?}");
        assert_it_is_shut_out(&sql, old).await;
    }
}

#[tokio::test]
async fn a_role_that_may_not_migrate_drains_nobody() {
    let (db, sql) = with_schema(FORMAT_2).await;
    old_replica(&sql).await;
    let role = format!("{}_runner", db.name());
    let grants = format!(
        "CREATE ROLE {role} LOGIN PASSWORD 'pw'; GRANT USAGE ON SCHEMA pgfleet TO {role};
         GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA pgfleet TO {role}"
    );
    sql.batch_execute(&grants).await.unwrap();
    fails(&db.url_as(&role, "pw"), "migrate --drain", 3, "this role may not apply").await;
    assert_eq!(value::<String>(&sql, "SELECT state FROM pgfleet.replica").await, "standby");
}

#[tokio::test]
async fn a_migration_ends_the_transaction_of_a_frozen_replica() {
    for (_, schema) in FORMATS {
        let (db, sql) = with_schema(schema).await;
        let (old, frozen) = (old_replica(&sql).await, db.client().await);
        let begin = format!("BEGIN; SELECT pgfleet.save_checkpoint({}, '7')", old.1);
        frozen.batch_execute(&begin).await.unwrap();
        sql.batch_execute(EXPIRE).await.unwrap();
        ok(db.url(), "migrate").await;
        frozen.batch_execute("COMMIT").await.unwrap_err();
        assert_eq!(value::<i64>(&sql, "SELECT count(*) FROM pgfleet.checkpoint").await, 0);
    }
}

#[tokio::test]
async fn a_migration_names_the_transaction_that_it_waits_for_and_keeps_nobody_waiting() {
    let (db, sql) = with_schema(FORMAT_2).await;
    let (open, logs) = (db.client().await, Logs::capture());
    let dump = "SET application_name = pg_dump; BEGIN; LOCK pgfleet.lease IN ACCESS SHARE MODE";
    open.batch_execute(dump).await.unwrap();
    let who: String = value(&open, "SELECT format('process %s (pg_dump', pg_backend_pid())").await;

    let starting = tokio::spawn(Fleet::builder(db.url()).start());
    eventually("a warning", async || logs.containing(&who).len(), |&count| count > 0).await;
    // Any wait for a lock would be an error here. Other schemas do not wait either.
    let work = "BEGIN; LOCK pgfleet.lease, pgfleet.worker IN ROW EXCLUSIVE MODE NOWAIT; COMMIT";
    for _ in 0..40 {
        sql.batch_execute(work).await.unwrap();
        sleep(Duration::from_millis(25)).await;
    }
    within("another fleet", Fleet::builder(db.url()).schema("other").start()).await.unwrap();

    // A replica that joins during the wait is waited for too.
    sql.batch_execute(JOIN).await.unwrap();
    open.batch_execute("COMMIT").await.unwrap();
    let warnings = async || logs.containing("older pgfleet are running").len();
    eventually("a warning", warnings, |&count| count > 0).await;
    assert_eq!(version(&sql).await, 2);
    sql.batch_execute(EXPIRE).await.unwrap();
    within("the migration", starting).await.unwrap().unwrap();
}

#[tokio::test]
async fn a_migration_finds_its_turn_among_transactions_of_the_app_that_always_overlap() {
    let (db, sql) = with_schema(FORMAT_2).await;
    sql.batch_execute("INSERT INTO pgfleet.worker (kind, key) VALUES ('job', 'x')").await.unwrap();
    let mut load = tokio::task::JoinSet::new();
    for n in 0..4 {
        let client = db.client().await;
        let work =
            format!("BEGIN; SELECT pgfleet.tell('job', 'x', '1'), pg_sleep(0.3{n}{n}); COMMIT");
        load.spawn(async move {
            loop {
                client.batch_execute(&work).await.unwrap();
            }
        });
        sleep(Duration::from_millis(80)).await;
    }
    ok(db.url(), "migrate").await;
    assert_eq!(version(&sql).await, 3);
    assert!(load.try_join_next().is_none(), "a transaction of the app failed");
}

#[tokio::test]
async fn a_migration_finds_its_turn_while_monitors_keep_reading_the_views() {
    for (_, schema) in FORMATS {
        let (db, sql) = with_schema(schema).await;
        let mut monitors = tokio::task::JoinSet::new();
        for view in ["worker_state", "checkpoint"] {
            let (client, read) = (db.client().await, format!("SELECT FROM pgfleet.{view}"));
            monitors.spawn(async move {
                loop {
                    client.batch_execute(&read).await.unwrap();
                    sleep(Duration::from_millis(10)).await;
                }
            });
        }
        within("the migration", Fleet::builder(db.url()).start()).await.unwrap();
        assert_eq!(version(&sql).await, 3);
        assert!(monitors.try_join_next().is_none(), "a monitor failed");
    }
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
    until(&admin, "NOT EXISTS (SELECT FROM pgfleet.saved_checkpoint)").await;
    for line in ["status", "top", "runs"] {
        ok(&monitor, line).await;
    }
    for statement in [
        "SELECT pgfleet.wake('job', 'x')",
        "SELECT pgfleet.fire('job', 'x')",
        "SELECT pgfleet._sweep()",
        "INSERT INTO pgfleet.lease DEFAULT VALUES",
        "SELECT pgfleet._draw_tokens(1)",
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
    let (db, sql) = with_schema(FORMAT_1).await;
    let closed = "REVOKE EXECUTE ON FUNCTION pgfleet.drain FROM PUBLIC;
                  ALTER VIEW pgfleet.checkpoint SET (security_barrier = true)";
    sql.batch_execute(closed).await.unwrap();
    ok(db.url(), "migrate").await;
    let is_open = "SELECT has_function_privilege('public', 'pgfleet.drain(text)', 'EXECUTE')";
    assert!(!value::<bool>(&sql, is_open).await);
    let options = "SELECT reloptions FROM pg_class WHERE oid = 'pgfleet.checkpoint'::regclass";
    assert_eq!(value::<Vec<String>>(&sql, options).await, ["security_barrier=true"]);
}
