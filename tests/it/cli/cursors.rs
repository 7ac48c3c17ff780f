//! The commands on cursors.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pgfleet::Declare;
use pgfleet::cursor::{self, Batch, Cursor};
use serde_json::{Value, json};

use super::*;
use crate::support::cli::{self, fails};
use crate::support::holder::{impatient, job};
use crate::support::pgbouncer::PgBouncer;
use crate::support::wait::eventually;

async fn create_table(db: &TestDb, name: &str, rows: u32) {
    let create = format!(
        "CREATE TABLE {name} (id bigserial PRIMARY KEY, xid xid8 NOT NULL DEFAULT pg_current_xact_id(), tenant text);
         CREATE INDEX ON {name} (xid); INSERT INTO {name} (tenant) SELECT 'a' FROM generate_series(1, {rows})"
    );
    db.client().await.batch_execute(&create).await.unwrap();
}

#[tokio::test]
async fn a_monitor_sees_each_lag_and_a_cursor_that_cannot_be_counted_harms_no_other() {
    let db = TestDb::private().await;
    let fleet = Fleet::builder(db.url()).start().await.unwrap();
    for (table, rows) in [("event", 3), ("huge", 100_500), ("secret", 1), ("locked", 1)] {
        create_table(&db, table, rows).await;
    }
    let configs = [
        ("a-missing", json!({"follow": "gone\u{1b}[2J"})),
        ("b-secret", json!({"follow": "secret"})),
        ("c-broken", json!({"follow": "event", "shard": [[7]]})),
        ("e-huge", json!({"follow": "huge", "schema": "public"})),
        ("no-cursor", json!({"page": 1})),
    ];
    let rows = configs.map(|(key, config)| Declare::new("k", key).config(config));
    let locked = Cursor::new("locked").shards("k", "d-locked", "tenant", 5);
    let shards = Cursor::new("event").shards("k", "x", "tenant", 2);
    fleet.send(Declare::many(rows.into_iter().chain(locked).chain(shards))).await.unwrap();
    let sql = db.client().await;
    let role = "CREATE ROLE monitor LOGIN PASSWORD 'pw'; GRANT USAGE ON SCHEMA pgfleet TO monitor;
        GRANT SELECT ON pgfleet.migration, pgfleet.worker_state, pgfleet.checkpoint, event, huge, locked TO monitor";
    sql.batch_execute(role).await.unwrap();
    sql.batch_execute("BEGIN; LOCK locked").await.unwrap();

    let monitor = db.url_as("monitor", "pw");
    let listed = cli::json(&monitor, "cursors").await;
    let listed = listed.as_array().unwrap();
    let (slow, skipped) = ("the table is locked", "not counted");
    let causes = [
        "there is no table",
        "permission denied",
        "not a valid cursor",
        slow,
        slow,
        slow,
        skipped,
        skipped,
    ];
    for (line, cause) in listed.iter().zip(causes) {
        assert!(
            line["lag"].is_null() && line["lag_error"].as_str().unwrap().contains(cause),
            "{line}"
        );
    }
    let counted = |line: &Value| json!([line["key"], line["lag"], line["lag_is_capped"]]);
    let counted: Value = listed[8..].iter().map(counted).collect();
    assert_eq!(counted, json!([["e-huge", 100_000, true], ["x/0", 3, false], ["x/1", 0, false]]));
    let whole = json!({
        "kind": "k", "key": "x/0", "schema": null, "follow": "event", "state": "unserved", "saved_at": null,
        "last_error": null,
        "shard": {"by": "tenant", "index": 0, "of": 2}, "lag": 3, "lag_is_capped": false, "lag_error": null,
    });
    assert_eq!(listed[9], whole);

    sql.batch_execute("COMMIT").await.unwrap();
    let table = ok(&monitor, "cursors").await;
    let words = table.split_whitespace().collect::<Vec<_>>().join(" ");
    for line in [
        "k x/0 event 0 of 2 by tenant unserved 3 -",
        "k e-huge public.huge unserved 100000+ -",
        "secret unserved ? - ",
    ] {
        assert!(words.contains(line), "{table}");
    }
    assert!(!table.contains('\u{1b}') && !table.contains("no-cursor"), "{table}");
    assert_eq!(cli::json(&monitor, "cursors --key-prefix x/ --limit 1").await, json!([whole]));
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_failing_cursors_line_has_its_error_until_a_batch_commits() {
    let db = TestDb::new().await;
    create_table(&db, "event", 2).await;
    let is_mended = Arc::new(AtomicBool::new(false));
    let mended = is_mended.clone();
    // The second batch never ends, and so neither does the pass in which the first one commits.
    let worker = cursor::worker(move |batch: Batch| {
        let is_mended = mended.load(Ordering::Relaxed);
        async move {
            match (is_mended, batch.rows()[0]["id"] == 1) {
                (false, _) => Err("the shop said 500".into()),
                (true, true) => Ok(()),
                (true, false) => Err(batch.tick().cancelled().await.into()),
            }
        }
    });
    let fleet = Fleet::builder(db.url()).worker(impatient(), worker).start().await.unwrap();
    fleet.send(job("x").config(Cursor::new("event").batch_size(1))).await.unwrap();
    let listing = async || ok(db.url(), "cursors").await;
    eventually("the error", listing, |table| table.contains("the shop said 500")).await;
    is_mended.store(true, Ordering::Relaxed);
    let table = eventually("the recovery", listing, |table| table.contains("running")).await;
    assert!(!table.contains("the shop said"), "{table}");
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn reshard_splits_a_cursor_behind_pgbouncer_and_says_what_it_did() {
    let db = migrated().await;
    create_table(&db, "event", 3).await;
    let bouncer = PgBouncer::start(db.url()).await;
    let url = bouncer.url();
    fails(url, "reshard k x --of 2", 1, "has no row \"x\"").await;
    ok(url, r#"declare k x --config {"follow":"event"}"#).await;
    fails(url, "reshard k x --of 2", 2, "--by").await;
    fails(url, "reshard k x --of 0 --by tenant", 2, "--of").await;
    fails(url, "reshard k x --of 2 --by tenent", 1, "has no column \"tenent\"").await;
    let said = ok(url, "reshard k x --of 2 --by tenant").await;
    assert_eq!(said, "resharded: \"x\" of kind \"k\" has 2 shards by \"tenant\"\n");
    assert!(ok(url, "reshard k x --of 2").await.starts_with("unchanged"));
    fails(url, "reshard k x/0 --of 3", 1, "give the cursor's name, \"x\"").await;
    ok(url, "reshard k x --of 3").await;

    ok(
        url,
        r#"declare k y-0 --config {"follow":"event","shard":{"by":"tenant","index":0,"of":1}}"#,
    )
    .await;
    ok(url, "reshard k y- --of 2").await;
    let listed = cli::json(url, "cursors").await;
    let lags: Value =
        listed.as_array().unwrap().iter().map(|line| json!([line["key"], line["lag"]])).collect();
    assert_eq!(lags, json!([["x/0", 0], ["x/1", 0], ["x/2", 3], ["y-0", 3], ["y-1", 0]]));
}
