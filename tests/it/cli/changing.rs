//! The commands that change something.

use std::io::{Seek, Write};
use std::time::Duration;

use pgfleet::{Declare, Tick};
use serde_json::json;
use tokio::sync::{mpsc, watch};

use super::{migrated, syncing};
use crate::support::cli::{command, fails, finish, json, ok, run};
use crate::support::db::TestDb;
use crate::support::fleet::{LONG, holds, replica, value};
use crate::support::wait::within;

#[tokio::test]
async fn only_migrate_creates_the_schema() {
    let db = TestDb::new().await;
    let (url, sql) = (db.url(), db.client().await);
    fails(url, "declare sync acme", 3, "pgfleet migrate").await;
    assert!(ok("", "migrate --print").await.contains("CREATE TABLE worker"));
    assert!(value::<bool>(&sql, "SELECT to_regnamespace('pgfleet') IS NULL").await);

    for outcome in ["was migrated", "is up to date"] {
        let said = ok(url, "migrate --schema My\"Fleet").await;
        assert!(said.contains(outcome), "{said}");
    }
    for line in ["declare sync acme", "status", "checkpoints"] {
        ok(url, &format!("{line} --schema My\"Fleet")).await;
    }
    assert_eq!(value::<String>(&sql, r#"SELECT key FROM "My""Fleet".worker"#).await, "acme");
}

#[tokio::test]
async fn declare_sets_only_the_fields_that_it_names() {
    let db = migrated().await;
    let url = db.url();
    assert!(ok(url, "declare sync acme --poll-rate 1d").await.starts_with("created"));
    assert!(ok(url, "declare sync acme --target 3").await.starts_with("updated"));
    assert!(ok(url, "declare sync acme --target 4 --if-absent").await.starts_with("unchanged"));
    let mut input = tempfile::tempfile().unwrap();
    input.write_all(b"{\"region\":\n\"eu\"}\n").and_then(|()| input.rewind()).unwrap();
    let piped =
        finish(command(url, &["declare", "sync", "acme", "--config", "-"]).stdin(input)).await;
    assert_eq!(piped.code, 0, "{piped:?}");

    fails(url, "declare sync acme --target 10001", 2, "from 0 to 10000").await;
    fails(url, "declare sync acme --poll-rate 5", 2, "500ms").await;
    fails(url, "declare sync acme --config {", 2, "not valid JSON").await;
    let row = &json(url, "workers").await[0];
    let fields = json!([row["poll_rate"], row["target"], row["config"]]);
    assert_eq!(fields, json!([86_400, 3, {"region": "eu"}]));
}

#[tokio::test]
async fn removing_a_whole_kind_takes_all_and_the_right_count() {
    let db = migrated().await;
    let (url, sql) = (db.url(), db.client().await);
    let rows = "INSERT INTO pgfleet.worker VALUES ('a', '1'), ('a', '2'), ('a', '3'), ('b', '1')";
    sql.batch_execute(rows).await.unwrap();
    let left = async || value::<i64>(&sql, "SELECT count(*) FROM pgfleet.worker").await;

    fails(url, "remove a", 2, "--all").await;
    fails(url, "remove a ", 1, "no row").await;
    fails(url, "remove a --confirm 3", 2, "<KEY>").await;
    fails(url, "remove a --all", 2, "--confirm 3").await;
    fails(url, "remove a --all --confirm 2", 1, "--confirm 3").await;
    assert_eq!(left().await, 4);

    assert_eq!(ok(url, "remove a 1").await, "removed 1 row\n");
    fails(url, "remove a 1", 1, "no row").await;
    assert_eq!(ok(url, "remove a 1 --if-exists").await, "removed 0 rows\n");
    assert_eq!(ok(url, "remove a --all --confirm 2").await, "removed 2 rows\n");
    assert_eq!(left().await, 1);
}

#[tokio::test]
async fn resuming_a_kind_by_reason_leaves_other_suspensions() {
    let db = migrated().await;
    let url = db.url();
    for line in ["declare sync a", "declare sync b", "suspend sync a --reason unpaid"] {
        ok(url, line).await;
    }
    let suspended = ok(url, "suspend sync --all --reason deploy").await;
    assert_eq!(suspended, "suspended 1 row; 1 unchanged\n");
    ok(url, "resume sync --all --reason deploy").await;
    let rows = json(url, "workers").await;
    assert_eq!(
        json!([rows[0]["suspended_reason"], rows[1]["suspended"]]),
        json!(["unpaid", false])
    );
    assert_eq!(ok(url, "resume sync a").await, "resumed 1 row\n");
    fails(url, "suspend snyc --all", 1, "no row of kind \"snyc\"").await;
}

#[tokio::test]
async fn a_checkpoint_is_set_only_once_the_instance_has_stopped() {
    let db = migrated().await;
    let url = db.url();
    let (report, mut seen) = mpsc::unbounded_channel();
    let (open, gate) = watch::channel(false);
    let pass = move |tick: Tick| {
        let (report, mut gate) = (report.clone(), gate.clone());
        async move {
            report.send(tick.checkpoint::<i64>().await?)?;
            gate.wait_for(|open| *open).await?;
            Ok(())
        }
    };
    let fleet = replica(url, "a", LONG).worker_fn("sync", pass).start().await.unwrap();
    fleet.send(Declare::new("sync", "x").poll_rate(Duration::from_secs(86_400))).await.unwrap();
    assert_eq!(within("a pass", seen.recv()).await, Some(None));

    fails(url, "checkpoint get sync x", 1, "no checkpoint").await;
    fails(url, "checkpoint get sync y", 1, "no row").await;
    fails(url, "checkpoint set sync x 7", 1, "suspend the row").await;
    fails(url, "suspend sync x --wait --timeout 2s", 1, "1 instance had not stopped").await;
    fails(url, "checkpoint set sync x 7", 1, "still held").await;
    open.send_replace(true);
    ok(url, "suspend sync x --wait").await;
    ok(url, "checkpoint set sync x 7").await;
    assert_eq!(ok(url, "checkpoint clear sync x").await, "cleared the checkpoint; it was 7\n");
    ok(url, "checkpoint set sync x -8").await;
    assert_eq!(ok(url, "checkpoint get sync x").await, "-8\n");
    assert_eq!(json(url, "checkpoints --kind sync").await[0]["value"], -8);

    ok(url, "resume sync x").await;
    assert_eq!(ok(url, "wake sync x").await, "woke 1 row\n");
    assert_eq!(within("a woken pass", seen.recv()).await, Some(Some(-8)));
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn drain_moves_a_replicas_rows_to_another() {
    let db = migrated().await;
    let url = db.url();
    ok(url, "declare sync x").await;
    let a = syncing(&db, "a").await;
    holds(&a, &["x"]).await;
    let b = syncing(&db, "b").await;

    fails(url, "drain c", 1, "no live replica is named \"c\"").await;
    ok(url, "drain a --wait").await;
    assert_eq!(json(url, "instances --replica a").await, json!([]));
    holds(&b, &["x"]).await;
    fails(url, "drain b", 0, "no replica is active now").await;
    for fleet in [a, b] {
        fleet.shutdown().await.unwrap();
    }
}

/// What a command that succeeds writes on standard error, given that it prints `out`.
async fn notes(url: &str, line: &str, out: &str) -> String {
    let ran = run(url, line).await;
    assert_eq!((ran.code, &*ran.out), (0, out), "{line}: {ran:?}");
    ran.err
}

#[tokio::test]
async fn wake_and_declare_say_on_standard_error_when_nothing_will_run_the_row() {
    let db = migrated().await;
    let url = db.url();
    let done = |verb: &str, key: &str| format!("{verb}: kind \"sync\", key \"{key}\"\n");
    let unserved = "the row is unserved: no live replica runs its kind\n";
    assert_eq!(notes(url, "declare sync x", &done("created", "x")).await, unserved);
    assert_eq!(notes(url, "wake sync x", "woke 1 row\n").await, unserved);

    let kind = pgfleet::Kind::new("sync").max_weight(5);
    let fleet = replica(url, "a", LONG).worker_fn(kind, async |_: Tick| Ok(()));
    let fleet = fleet.start().await.unwrap();
    holds(&fleet, &["x"]).await;
    assert_eq!(notes(url, "wake sync --all", "woke 1 row\n").await, "");
    assert_eq!(notes(url, "wake sync absent --if-exists", "woke 0 rows\n").await, "");
    for (key, flags, expected) in [
        ("fine", "--weight 2", ""),
        (
            "off",
            "--target 0",
            "the row is disabled, and will not run until its target is above 0\n",
        ),
        ("eu", "--requires at=eu", "the row is unserved: no replica that runs it has at=eu\n"),
        (
            "big",
            "--weight 6",
            "the row waits for a replica: no replica has room for its weight of 6\n",
        ),
    ] {
        let line = format!("declare sync {key} {flags}");
        assert_eq!(notes(url, &line, &done("created", key)).await, expected);
    }

    ok(url, "suspend sync x --reason un\x1bpaid").await;
    let suspended =
        "the row is suspended (un\\u{1b}paid), and will not run until `pgfleet resume`\n";
    assert_eq!(notes(url, "declare sync x", &done("unchanged", "x")).await, suspended);
    assert_eq!(notes(url, "wake sync x", "woke 1 row\n").await, suspended);
    assert_eq!(
        notes(url, "wake sync --all", "woke 5 rows\n").await,
        "1 row will not run for now: suspended\n\
         1 row will not run for now: disabled\n\
         2 rows will not run for now: unserved, or waiting for an active replica with room\n"
    );
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_role_that_may_not_read_the_states_still_wakes_and_hears_of_a_suspension() {
    let db = migrated().await;
    let grants = "CREATE ROLE only_wakes;
        GRANT USAGE ON SCHEMA pgfleet TO only_wakes;
        GRANT SELECT ON pgfleet.migration, pgfleet.worker TO only_wakes;
        GRANT EXECUTE ON FUNCTION pgfleet.wake TO only_wakes;
        INSERT INTO pgfleet.worker (kind, key, suspended) VALUES ('sync', 'x', true), ('sync', 'y', false)";
    db.client().await.batch_execute(grants).await.unwrap();
    let wake = async |key| {
        let mut wake = command(db.url(), &["wake", "sync", key]);
        let ran = finish(wake.env("PGOPTIONS", "-c role=only_wakes")).await;
        assert_eq!((ran.code, &*ran.out), (0, "woke 1 row\n"), "{ran:?}");
        ran.err
    };
    assert!(wake("x").await.starts_with("the row is suspended, and"));
    assert_eq!(wake("y").await, "");
}
