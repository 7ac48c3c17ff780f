//! What holds for every command: deadlines, poolers, secrets, escapes and pipes.

use std::process::Stdio;

use super::migrated;
use crate::support::cli::{command, fails, finish, json, ok, run};
use crate::support::db::TestDb;
use crate::support::fleet::value;
use crate::support::pgbouncer::PgBouncer;
use crate::support::proxy::Proxy;
use crate::support::wait::within;

#[tokio::test]
async fn the_flag_comes_before_either_variable_and_nothing_is_assumed() {
    let db = migrated().await;
    let (right, wrong) = (db.url(), db.url_as("postgres", "wrong"));
    ok(&wrong, &format!("check --database-url {right}")).await;
    for (own, common) in [(right, wrong.as_str()), ("", right)] {
        assert_eq!(finish(command(own, &["check"]).env("DATABASE_URL", common)).await.code, 0);
    }
    // Should the refusal ever go, libpq's defaults still lead to this test's server.
    let mut unnamed = command("", &["check"]);
    let ran = finish(unnamed.env("PGHOST", "127.0.0.1").env("PGPORT", db.port().to_string())).await;
    assert!(ran.code == 2 && ran.err.contains("--database-url"), "{ran:?}");
}

#[tokio::test]
async fn no_help_and_no_error_shows_a_password() {
    let db = TestDb::new().await;
    let url = db.url_as("postgres", "hunter2");
    for (line, code) in [
        ("--help".to_owned(), 0),
        ("status --help".to_owned(), 0),
        ("status".to_owned(), 3),
        (format!("status --database-url {url}?sslmode=odd"), 2),
        (format!("status {url}"), 2),
        (format!("{url} status"), 2),
        (format!("status --timeout={url}"), 2),
        ("status password=hunter2".to_owned(), 2),
    ] {
        let ran = run(&url, &line).await;
        assert!(ran.code == code && !format!("{ran:?}").contains("hunter2"), "{line}: {ran:?}");
    }
}

#[tokio::test]
async fn control_characters_and_changes_of_direction_are_shown_escaped() {
    const ODD: &str = "a\x1b[2J\u{9b}\u{202e}\rb";
    let db = migrated().await;
    let (url, sql) = (db.url(), db.client().await);
    ok(url, &format!("declare {ODD} {ODD}")).await;
    ok(url, &format!("declare sync {ODD}")).await;
    ok(url, &format!("suspend sync {ODD} --reason {ODD}")).await;
    // With no replica at all, `check` would name no row.
    let join =
        "SELECT pgfleet._join('a', '', '{other}', '{}', 300000000, NULL, '', '{}', 1, '{}', 3)";
    sql.batch_execute(join).await.unwrap();
    let refuse = "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql
                      AS $$ BEGIN RAISE 'keep %', OLD.key; END $$;
                  CREATE TRIGGER refuse BEFORE DELETE ON pgfleet.worker
                      FOR EACH ROW EXECUTE FUNCTION refuse()";
    sql.batch_execute(refuse).await.unwrap();

    let listings = ["workers", "workers --json", "status", "status --json", "check"];
    let errors =
        [format!("remove sync {ODD}"), format!("drain {ODD}"), "status x\u{202e}".to_owned()];
    for line in listings.into_iter().chain(errors.iter().map(String::as_str)) {
        let ran = run(url, line).await;
        let shown = ran.out + &ran.err;
        assert!(shown.contains("202e"), "{line:?}: {shown:?}");
        assert!(!shown.contains(['\x1b', '\u{9b}', '\u{202e}', '\r']), "{line:?}: {shown:?}");
    }
    assert_eq!(json(url, "workers").await[0]["key"], ODD);
}

#[tokio::test]
async fn a_closed_pipe_changes_no_exit_code_but_a_full_disk_does() {
    let db = migrated().await;
    ok(db.url(), "declare sync acme").await;
    let lines =
        [(&["workers"][..], 0), (&["check"], 1), (&["--help"], 0), (&["wake", "a", "b"], 1)];
    for (args, code) in lines {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = command(db.url(), args);
        let status = command.stdout(writer.try_clone().unwrap()).stderr(writer).status();
        assert_eq!(within("pgfleet to end", status).await.unwrap().code(), Some(code), "{args:?}");
    }
    if cfg!(target_os = "linux") {
        let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
        let status = command(db.url(), &["workers"]).stdout(full).stderr(Stdio::null()).status();
        assert_eq!(within("pgfleet to end", status).await.unwrap().code(), Some(3));
    }
}

#[tokio::test]
async fn a_lock_or_a_silent_server_ends_at_the_deadline() {
    let db = migrated().await;
    let (url, sql) = (db.url(), db.client().await);
    ok(url, "declare sync acme").await;
    sql.batch_execute("BEGIN; SELECT FROM pgfleet.worker FOR UPDATE").await.unwrap();
    fails(url, "suspend sync acme --timeout 2s", 3, "statement timeout").await;
    sql.batch_execute("ROLLBACK").await.unwrap();
    assert!(!value::<bool>(&sql, "SELECT suspended FROM pgfleet.worker FOR UPDATE").await);

    let proxy = Proxy::start(db.port());
    let url = db.url_via(proxy.port());
    proxy.matching("worker_state").silence();
    fails(&url, "check --timeout 1s", 3, "no answer in 1s").await;
    proxy.all().silence();
    fails(&url, "check --timeout 200ms", 3, "no answer in 200ms").await;
}

#[tokio::test]
async fn commands_work_behind_pgbouncer_and_leave_no_setting_there() {
    let db = TestDb::new().await;
    let bouncer = PgBouncer::start(db.url()).await;
    let lines = "migrate, declare sync a, declare sync b, wake sync --all, suspend sync a --wait, \
        checkpoint set sync a 1, checkpoint get sync a, checkpoints, resume sync a, status, \
        workers, replicas, instances, history, remove sync --all --confirm 2, check";
    for line in lines.split(", ") {
        ok(bouncer.url(), line).await;
    }
    let next = crate::support::db::connect(bouncer.url()).await;
    let timeout = next.query_typed_one("SELECT current_setting('statement_timeout')", &[]).await;
    assert_eq!(timeout.unwrap().get::<_, &str>(0), "0");
}

#[tokio::test]
async fn a_warning_of_the_connect_is_shown_even_if_the_command_ends_at_once() {
    let (db, folder) = (TestDb::new().await, tempfile::tempdir().unwrap());
    let (login, server) = db.url().rsplit_once('@').unwrap();
    let url = format!("{}@{server}", login.rsplit_once(':').unwrap().0);
    // A folder is no password file, so the login fails and the command ends at once.
    let ran = finish(command(&url, &["status"]).env("PGPASSFILE", folder.path())).await;
    assert!(ran.code == 3 && ran.out.is_empty(), "{ran:?}");
    assert!(ran.err.contains("warning: ignoring the password file"), "{ran:?}");
}
