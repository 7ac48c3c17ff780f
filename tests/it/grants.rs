//! Migrating by hand, and the grants that docs/sql.md gives.

use std::process::Stdio;
use std::time::Duration;

use pgfleet::{Ask, Declare, Error, Fleet, Remove, Tick, Wake};
use tokio_postgres::error::SqlState;

use crate::support::backup::{FORMAT_1, FORMAT_2};
use crate::support::cli::{fails, ok, run};
use crate::support::db::{TestDb, connect};
use crate::support::fleet::{LONG, holds, replica, value};
use crate::support::wait::{eventually, within};

/// The first block of SQL under a heading of the manual.
pub fn documented(heading: &str) -> &'static str {
    let (_, section) = include_str!("../../docs/sql.md").split_once(heading).unwrap();
    section.split_once("```sql\n").unwrap().1.split_once("```").unwrap().0
}

#[tokio::test]
async fn the_printed_migration_applied_by_psql_is_accepted() {
    let db = TestDb::new().await;
    let verifying = || {
        let builder = replica(db.url(), "a", LONG).schema("Odd name").migrate(false);
        builder.worker_fn("sync", |_: Tick| async { Ok(()) }).start()
    };
    assert!(matches!(verifying().await, Err(Error::Schema(_))));

    let mut print =
        crate::support::cli::command("", &["migrate", "--print", "--schema", "Odd name"]);
    let mut print = print.stdout(Stdio::piped()).spawn().unwrap();
    let script: Stdio = print.stdout.take().unwrap().try_into().unwrap();
    let mut psql = tokio::process::Command::new(db.server().bin_dir().join("psql"));
    psql.args(["--no-psqlrc", "--single-transaction", "--set", "ON_ERROR_STOP=1", db.url()]);
    let applied = within("psql", psql.stdin(script).output()).await.unwrap();
    assert!(applied.status.success() && applied.stderr.is_empty(), "{applied:?}");

    let fleet = verifying().await.unwrap();
    fleet.send(Declare::new("sync", "x")).await.unwrap();
    holds(&fleet, &["x"]).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn each_role_does_its_job_with_the_documented_grants_and_no_more() {
    each_role_does_its_job("").await;
}

#[tokio::test]
async fn the_documented_grants_suffice_where_new_functions_are_closed_to_the_public() {
    each_role_does_its_job("ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC")
        .await;
}

#[tokio::test]
async fn a_role_with_only_usage_is_refused_by_every_function_that_writes_as_its_owner() {
    let db = TestDb::private().await;
    ok(db.url(), "migrate").await;
    let admin = db.client().await;
    let role = "CREATE ROLE guest LOGIN PASSWORD 'pw'; GRANT USAGE ON SCHEMA pgfleet TO guest";
    admin.batch_execute(role).await.unwrap();
    // The first only draws a number, and the second does nothing for a role that is no replica.
    let calls = "SELECT array_agg(format('SELECT %s(%s)', oid::regproc,
                     (SELECT string_agg('NULL::' || t::regtype, ', ') FROM unnest(proargtypes) AS t)))
                 FROM pg_proc
                 WHERE pronamespace = 'pgfleet'::regnamespace AND prosecdef AND provolatile = 'v'
                   AND proname NOT IN ('_next_row_id', '_note_refusal')";
    let calls: Vec<String> = value(&admin, calls).await;
    assert!(calls.iter().any(|call| call.contains("pgfleet.wake(")), "{calls:?}");
    let guest = connect(&db.url_as("guest", "pw")).await;
    for call in calls {
        let refusal = guest.batch_execute(&call).await.expect_err(&call);
        assert_eq!(refusal.code(), Some(&SqlState::INSUFFICIENT_PRIVILEGE), "{call}");
    }
}

#[tokio::test]
async fn an_upgrade_keeps_wake_for_the_roles_that_could_call_it_and_closes_it_to_later_ones() {
    let db = TestDb::private().await;
    let admin = db.client().await;
    admin.batch_execute(r#"CREATE ROLE "Old app"; CREATE ROLE later"#).await.unwrap();
    let closed = "REVOKE EXECUTE ON FUNCTION pgfleet.wake FROM PUBLIC";
    let open_to_all = "GRANT USAGE ON SCHEMA pgfleet TO PUBLIC";
    for (format, change, expected) in [
        (FORMAT_1, "", [true, false]),
        (FORMAT_2, "", [true, false]),
        (FORMAT_2, closed, [false, false]),
        (FORMAT_2, open_to_all, [true, true]),
    ] {
        admin.batch_execute(format).await.unwrap();
        let grant = format!(r#"GRANT USAGE ON SCHEMA pgfleet TO "Old app"; {change}"#);
        admin.batch_execute(&grant).await.unwrap();
        ok(db.url(), "migrate").await;
        let may_wake =
            "SELECT array_agg(has_function_privilege(role, 'pgfleet.wake(text, text)', 'EXECUTE'))
                        FROM unnest('{Old app, later}'::name[]) AS role";
        assert_eq!(value::<Vec<bool>>(&admin, may_wake).await, expected, "{change}");
        admin.batch_execute("DROP SCHEMA pgfleet CASCADE").await.unwrap();
    }
}

async fn each_role_does_its_job(migrators_defaults: &str) {
    let db = TestDb::private().await;
    let admin = db.client().await;
    let roles = ["fleet_migrator", "fleet_replica", "fleet_app", "fleet_monitor"];
    for role in roles {
        admin.batch_execute(&format!("CREATE ROLE {role} LOGIN PASSWORD 'pw'")).await.unwrap();
    }
    let [migrator, runner, app, monitor] = roles.map(|role| db.url_as(role, "pw"));
    admin.batch_execute(documented("### The migrator")).await.unwrap();
    connect(&migrator).await.batch_execute(migrators_defaults).await.unwrap();
    ok(&migrator, "migrate").await;
    for heading in ["### A replica", "### An app that declares", "### A read-only monitor"] {
        connect(&migrator).await.batch_execute(documented(heading)).await.unwrap();
    }

    // The pass goes through both fences, and then fails so that a report is written too.
    let pass = |tick: Tick| async move {
        let count = tick.checkpoint::<i64>().await?.unwrap_or(0);
        let tx = tick.transaction().await?;
        tx.save_checkpoint(&(count + 1)).await?;
        tx.commit().await?;
        let fenced = format!("BEGIN; SELECT pgfleet.fence({}); COMMIT", tick.token());
        tick.connection().await?.batch_execute(&fenced).await?;
        Err("all went through".into())
    };
    let fleet = replica(&runner, "a", LONG).worker_fn("sync", pass).start().await.unwrap();
    let sender = Fleet::builder(&app).start().await.unwrap();
    for millis in [20, 10] {
        let row = Declare::new("sync", "x").poll_rate(Duration::from_millis(millis));
        assert_eq!(sender.send(row).await, Ok(1));
    }
    assert_eq!(sender.send(Wake::new("sync", "x")).await, Ok(1));
    let check = async || run(&monitor, "check").await.out;
    eventually("the report", check, |out| out.contains("all went through")).await;
    for line in ["status", "workers", "replicas", "instances", "history", "checkpoint get sync x"] {
        assert!(!ok(&monitor, line).await.is_empty());
    }
    for line in ["runs", "workers --problems"] {
        assert!(ok(&monitor, line).await.contains("all went through"));
    }
    ok(&monitor, "top").await;

    assert_eq!(sender.locate("sync", "x").await.unwrap()[0].replica, "a");
    assert!(ok(&runner, "move sync x --to a").await.contains("already there"));
    fails(&app, "move sync x", 3, "permission denied").await;

    ok(&app, r#"declare report x --config {"cron":"@daily"}"#).await;
    for url in [&app, &runner] {
        ok(url, "fire report x").await;
        ok(url, "fire report --all").await;
    }
    only_a_role_that_may_wake_and_change_any_row_may_fire(&db).await;

    for url in [&app, &runner] {
        ok(url, "tell sync x 1").await;
        fails(url, "ask report x 1", 1, "nobody serves").await;
    }
    assert!(ok(&monitor, "mail list").await.contains("waiting"));
    ok(&runner, "mail resend sync x --all").await;
    fails(&app, "mail drop sync x --all", 3, "permission denied").await;
    an_app_asks_a_replica(&runner, &sender).await;

    let removed = sender.send(Remove::new("sync", "x")).await;
    assert!(matches!(removed, Err(Error::Database { sqlstate, .. }) if sqlstate == "42501"));
    fails(&app, "drain a", 3, "permission denied").await;
    for (url, statement) in [
        (&monitor, "SELECT pgfleet.wake('sync', 'x')"),
        (&monitor, "SELECT pgfleet.fire('report', 'x')"),
        (&monitor, "SELECT pgfleet.tell('sync', 'x', '1')"),
        (&monitor, "SELECT pgfleet._send_mail(1, '{sync}', '{x}', '{1}', '{1000}')"),
        (&monitor, "SELECT pgfleet._withdraw_asks(1, '{}', '{}')"),
        (&monitor, "SELECT pgfleet._collect_replies(1, '{}', '{}', '{}')"),
        (&monitor, "SELECT pgfleet._deliver_due('-infinity')"),
        (&monitor, "SELECT pgfleet.cancel_timer('sync', 'x', 'trial')"),
        (&monitor, "SELECT pgfleet.drop_mail('sync', 'x')"),
        (&monitor, "SELECT pgfleet.drain('a')"),
        (&monitor, "UPDATE pgfleet.worker SET suspended = true"),
        (&runner, "DELETE FROM pgfleet.migration"),
    ] {
        let refusal = connect(url).await.batch_execute(statement).await.unwrap_err();
        assert_eq!(refusal.code(), Some(&SqlState::INSUFFICIENT_PRIVILEGE), "{statement}");
    }

    // Makes the tidying due, which a replica otherwise does once a minute.
    admin.batch_execute("UPDATE pgfleet.horizon SET marked_at = '2000-01-01'").await.unwrap();
    let tidied = "SELECT marked_at > '2000-01-02' FROM pgfleet.horizon";
    eventually("the tidying", async || value::<bool>(&admin, tidied).await, |done| *done).await;
    let lines =
        "wake sync x, suspend sync x --wait, checkpoint clear sync x, drain a, remove sync x";
    for line in lines.split(", ") {
        ok(&runner, line).await;
    }
    fleet.shutdown().await.unwrap();
    sender.shutdown().await.unwrap();
}

async fn an_app_asks_a_replica(replicas_url: &str, app: &Fleet) {
    let echo = replica(replicas_url, "echo", LONG).worker_fn("echo", async |tick: Tick| {
        while let Some(mail) = tick.try_receive::<bool>().await? {
            let tx = tick.transaction().await?;
            if *mail.body() {
                mail.reply_in(&tx, 1).await?
            } else {
                mail.reply(0).await?
            }
            tx.commit().await?;
        }
        Ok(())
    });
    let echo = echo.start().await.unwrap();
    app.send(Declare::new("echo", "x")).await.unwrap();
    for is_fenced in [false, true] {
        assert_eq!(app.ask(Ask::new("echo", "x", is_fenced)).await, Ok(u8::from(is_fenced)));
    }
    echo.shutdown().await.unwrap();
}

async fn only_a_role_that_may_wake_and_change_any_row_may_fire(db: &TestDb) {
    for (change, role) in [
        ("GRANT EXECUTE ON FUNCTION pgfleet.wake TO PUBLIC", "fleet_monitor"),
        ("REVOKE EXECUTE ON FUNCTION pgfleet.wake FROM fleet_app", "fleet_app"),
        ("ALTER TABLE pgfleet.worker ENABLE ROW LEVEL SECURITY", "fleet_app"),
    ] {
        let fire = format!("{change}; SET LOCAL ROLE {role}; SELECT pgfleet.fire('report', 'x')");
        let refusal = db.client().await.batch_execute(&fire).await.expect_err(change);
        assert_eq!(refusal.code(), Some(&SqlState::INSUFFICIENT_PRIVILEGE), "{change}");
    }
}
