//! What the release stored opens whole after today's migration, and today's code goes on from it.

use serde_json::{Map, Value};

use crate::database::{ADMIN, Database, MONITOR, Migration};
use crate::json::losses;
use crate::ledger::{self, PUBLISH, every_row_goes_on, until_none};
use crate::programs::{Replica, Version};

/// Rows with every field set, and in every state.
const ROWS: &str = r#"
    INSERT INTO pgfleet.worker (kind, key, scope, poll_rate, target, suspended, suspended_reason, config) VALUES
        ('step', 'two-slots', 'eu/orders', '250 ms', 2, false, NULL, '{"big": 12345678901234567890.5, "list": [null, "é"]}'),
        ('step', 'hourly', '', '1 hour', 1, false, NULL, '{}'),
        ('step', 'hourly-woken', '', '1 hour', 1, false, NULL, '{}'),
        ('step', 'suspended', '', '366 days', 1, true, E'unpaid:\n"März"', '[]'),
        ('step', 'disabled', '', '1 second', 0, false, NULL, 'null'),
        ('idle', '', '', '1.5 seconds', NULL, false, NULL, '{}'),
        ('limited', 'it''s 日本', '', '1 second', 1, false, NULL, '{}'),
        ('unserved', 'x', 'us', '1 ms', 10000, false, NULL, '"text"');
    UPDATE pgfleet.setting SET notify = false"#;

/// Leaves the schedule `stuck` with a firing that was begun, and the cursor `stuck` in the middle
/// of its backlog.
const OBSTACLES: &str = "
    ALTER TABLE firing ADD CONSTRAINT obstacle CHECK (key <> 'stuck');
    ALTER TABLE delivery ADD CONSTRAINT obstacle CHECK (key <> 'stuck' OR id < 12)";

/// The public tables and views, each with an order for its rows.
const RELATIONS: [(&str, &str); 7] = [
    ("worker", "kind, key"),
    ("setting", "notify"),
    ("worker_state", "kind, key"),
    ("replica", "id"),
    ("instance", "token"),
    ("checkpoint", "kind, key, slot"),
    ("history", "token, event"),
];

#[tokio::test]
async fn what_the_release_stored_opens_whole_and_goes_on_exactly_once() {
    let db = Database::of_the_release().await;
    store_with_the_release(&db).await;

    let before = contents(&db, Version::Release).await;
    db.migrate(Migration::ByCommand).await;
    for version in [Version::Release, Version::Today] {
        let lost = losses("", &before, &contents(&db, version).await, &[]);
        assert!(lost.is_empty(), "the migration changed data, as {version:?} reads it: {lost:#?}");
    }

    let waiting =
        "SELECT key, failures, last_error, retry_at, last_run_at FROM pgfleet.worker_state
                   WHERE kind = 'limited' OR key = 'hourly' ORDER BY key";
    let waiting_before = db.rows(waiting).await;
    db.execute("ALTER TABLE firing DROP CONSTRAINT obstacle").await;
    db.execute("ALTER TABLE delivery DROP CONSTRAINT obstacle").await;
    let fleet = [
        Replica::start(&db, Version::Today, "new-0", &[]).await,
        Replica::start(&db, Version::Today, "new-1", &[]).await,
    ];
    let unwell = "SELECT kind, key, state, last_error FROM pgfleet.worker_state
                  WHERE state IN ('short', 'failing') AND kind <> 'limited'";
    until_none(&db, "every row to be held, and to recover", unwell).await;
    let unanswered =
        "SELECT 2 AS missing_step EXCEPT SELECT n FROM step WHERE key = 'hourly-woken'";
    until_none(&db, "the pending wake to bring its tick", unanswered).await;
    every_row_goes_on(&db).await;
    ledger::cursors_catch_up(&db).await;
    for replica in fleet {
        replica.stop(&db).await;
    }

    ledger::assert_exactly_once(&db).await;
    db.assert_no_statement_was_refused();
    assert_eq!(db.rows(waiting).await, waiting_before, "a row ticked before its time");
    let woken = "SELECT max(n) FROM step WHERE key = 'hourly-woken'";
    assert_eq!(db.value::<i64>(woken).await, 2, "the pending wake brought several ticks");
    let stopped = "SELECT * FROM step WHERE key IN ('suspended', 'disabled')";
    assert_eq!(db.rows(stopped).await, [""; 0], "a stopped row ticked");
}

/// Runs the release until it has stored something of every sort, and leaves no replica up.
async fn store_with_the_release(db: &Database) {
    db.execute(ROWS).await;
    db.execute(OBSTACLES).await;
    // This message has the lowest id, and commits only when the replicas are gone.
    let late = db.connect(ADMIN).await;
    late.batch_execute(&format!("BEGIN; {PUBLISH}")).await.unwrap();
    db.execute("INSERT INTO outbox (topic) SELECT 'wanted' FROM generate_series(1, 20)").await;

    let stopping = Replica::start(db, Version::Release, "old-0", &["healthy", "stuck"]).await;
    let crashing = Replica::start(db, Version::Release, "old-1", &[]).await;
    let missing = "
        SELECT what FROM (VALUES
            ('three failing rows', (SELECT count(*) = 3 FROM pgfleet.worker_state WHERE state = 'failing')),
            ('a retry time', (SELECT count(retry_at) = 1 FROM pgfleet.worker_state WHERE kind = 'limited')),
            ('two last runs', (SELECT count(last_run_at) = 2 FROM pgfleet.worker_state WHERE key LIKE 'hourly%')),
            ('two slots', (SELECT count(*) = 2 FROM pgfleet.checkpoint WHERE key = 'two-slots')),
            ('a begun firing', EXISTS (SELECT FROM pgfleet.checkpoint WHERE key = 'stuck' AND value ? 'pending')),
            ('part of a backlog', EXISTS (SELECT FROM delivery WHERE key = 'stuck')),
            ('every effect', (SELECT count(DISTINCT kind) = 4 FROM effect WHERE key = 'healthy'))
        ) wanted (what, stored) WHERE NOT stored";
    until_none(db, "the release to store something of every sort", missing).await;
    stopping.stop(db).await;
    let free = "SELECT key FROM pgfleet.worker_state WHERE state = 'short' AND holders = '{}'";
    until_none(db, "the other replica to hold the rows", free).await;
    crashing.kill().await;

    late.batch_execute("COMMIT").await.unwrap();
    db.execute("SELECT pgfleet.wake('step', 'hourly-woken')").await;
    // The views go by the clock, so they keep still only when the lease has run out.
    let live = "SELECT name FROM pgfleet.replica WHERE state <> 'expired'";
    until_none(db, "the crashed replica's lease to expire", live).await;
}

/// All that is public, as SQL reads it and as a version's CLI does.
async fn contents(db: &Database, version: Version) -> Value {
    let mut contents = Map::new();
    for (name, order) in RELATIONS {
        // Two columns of `worker` are internal.
        let row =
            if name == "worker" { "to_jsonb(r) - 'id' - 'switched_at'" } else { "to_jsonb(r)" };
        // As text, each value is compared exactly, however long a number or deep an object it is.
        let sql = format!(
            "SELECT (SELECT jsonb_object_agg(key, value::text) FROM jsonb_each({row}))
             FROM pgfleet.{name} r ORDER BY {order}"
        );
        contents.insert(name.to_owned(), db.column::<Value>(&sql).await.into());
    }
    for listing in ["workers", "replicas", "checkpoints", "history"] {
        let line = format!("{listing} --json");
        let listed = version.json(&db.url(MONITOR), &line).await;
        contents.insert(line, listed);
    }
    contents.into()
}
