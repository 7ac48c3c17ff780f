//! What each release stored opens whole after today's migration, and today's code goes on from it.

use serde_json::{Map, Value};

use crate::database::{ADMIN, Database, MONITOR, Migration, REPLICA};
use crate::grants;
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
        ('schedule', 'odd-step', '', '1 second', 1, false, NULL, '{"cron": "*/90 * * * *"}'),
        ('unserved', 'x', 'us', '1 ms', 10000, false, NULL, '"text"');
    UPDATE pgfleet.setting SET notify = false"#;

/// What only the second format can hold. The suspensions keep the mail and the request waiting.
const ROWS_OF_FORMAT_2: &str = r#"
    INSERT INTO pgfleet.worker (kind, key, suspended, requires, weight, config) VALUES
        ('step', 'labelled', true, '{"gpu": "yes"}', 7, '{}'),
        ('mail', 'inbox', false, '{}', 1, '{}'),
        ('schedule', 'requested', true, '{}', 1, '{"cron": "0 0 29 2 *"}');
    SELECT pgfleet.fire('schedule', 'requested');
    SELECT pgfleet.tell('mail', 'inbox', to_jsonb(n)) FROM unnest('{1, -1, 2, 3, 4}'::integer[]) AS n;
    ALTER TABLE letter ADD CONSTRAINT obstacle CHECK (n < 3)"#;

const MAIL_AND_REQUEST_NOT_DONE_ONCE: &str = "
    SELECT * FROM (SELECT ARRAY(SELECT n FROM letter ORDER BY place) AS letters,
                          ARRAY(SELECT state || ' ' || body FROM pgfleet.mail) AS mail,
                          (SELECT count(*) FROM firing WHERE key = 'requested') AS firings) seen
    WHERE (letters, mail, firings) <> ('{1, 2, 3, 4}', '{set_aside -1}', 1)";

/// Leaves the schedule `stuck` with a firing that was begun, and the cursor `stuck` in the middle
/// of its backlog.
const OBSTACLES: &str = "
    ALTER TABLE firing ADD CONSTRAINT obstacle CHECK (key <> 'stuck');
    ALTER TABLE delivery ADD CONSTRAINT obstacle CHECK (key <> 'stuck' OR id < 12)";

/// The public tables and views, each with the first format that has it, and which of its rows to read.
const RELATIONS: [(Version, &str, &str); 11] = [
    (Version::Format1, "worker", "ORDER BY kind, key"),
    (Version::Format1, "setting", ""),
    (Version::Format1, "worker_state", "ORDER BY kind, key"),
    (Version::Format1, "replica", "ORDER BY id"),
    (Version::Format1, "instance", "ORDER BY token"),
    // A migration may rewrite the library's own checkpoints. The ledger shows that they go on.
    (Version::Format1, "checkpoint", "WHERE kind IN ('step', 'sql') ORDER BY kind, key, slot"),
    (Version::Format1, "history", "WHERE reason IS DISTINCT FROM 'upgrade' ORDER BY token, event"),
    (Version::Format2, "mail", "ORDER BY id"),
    (Version::Format2, "run", "ORDER BY kind, key, slot, at, outcome"),
    (Version::Format2, "activity", "ORDER BY at, replica_id, kind"),
    (Version::Format2, "row_activity", "ORDER BY at, replica_id, kind, key"),
];

/// The same for the CLI.
const LISTINGS: [(Version, &str); 6] = [
    (Version::Format1, "workers"),
    (Version::Format1, "replicas"),
    (Version::Format1, "checkpoints --kind step"),
    (Version::Format1, "history --event claimed,released"),
    (Version::Format2, "mail list --bodies"),
    (Version::Format2, "runs"),
];

/// Fields that go by the clock, or by the end of the crashed replica's claims.
const MOVING: [&str; 4] = ["age", "age_seconds", "since", "next_run_at"];

#[tokio::test]
async fn what_format_1_stored_opens_whole_and_goes_on_exactly_once() {
    opens_whole_and_goes_on(Version::Format1, Migration::ByCommand).await;
}

#[tokio::test]
async fn what_format_2_stored_opens_whole_and_goes_on_exactly_once() {
    opens_whole_and_goes_on(Version::Format2, Migration::ByPrintedSql).await;
}

async fn opens_whole_and_goes_on(release: Version, migration: Migration) {
    let db = Database::of(release).await;
    store_with(&db, release).await;

    let (before, powers) = (contents(&db, release, release).await, grants::powers(&db).await);
    db.migrate(migration).await;
    let before = with_quoted_rows_masked(&before);
    let lost = losses("", &before, &contents(&db, release, Version::Today).await, &MOVING);
    assert!(lost.is_empty(), "the migration changed data: {lost:#?}");
    grants::assert_no_new_power(&db, &powers).await;

    let waiting =
        "SELECT key, failures, last_error, retry_at, last_run_at FROM pgfleet.worker_state
                   WHERE kind = 'limited' OR key = 'hourly' ORDER BY key";
    let waiting_before = db.rows(waiting).await;
    db.execute("ALTER TABLE firing DROP CONSTRAINT obstacle").await;
    db.execute("ALTER TABLE delivery DROP CONSTRAINT obstacle").await;
    db.execute("ALTER TABLE letter DROP CONSTRAINT IF EXISTS obstacle").await;
    db.execute("UPDATE pgfleet.worker SET suspended = false WHERE key = 'requested'").await;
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
    // New declarations cannot use this spelling. Both releases read it as hourly.
    let off_the_hour = "SELECT next_run_at FROM pgfleet.worker_state WHERE key = 'odd-step'
                        AND next_run_at IS DISTINCT FROM date_trunc('hour', now(), 'UTC') + '1 hour'";
    until_none(&db, "a stored schedule to keep its times", off_the_hour).await;
    if release == Version::Format2 {
        until_none(&db, "the mail and the request", MAIL_AND_REQUEST_NOT_DONE_ONCE).await;
    }
    grants::assert_the_monitor_only_reads(&db, "healthy").await;
    grants::assert_the_app_declares_and_wakes(&db).await;
    for replica in fleet {
        assert!(replica.stop().await);
    }

    ledger::assert_exactly_once(&db).await;
    db.assert_no_statement_was_refused();
    if release == Version::Format2 {
        assert_eq!(db.rows(MAIL_AND_REQUEST_NOT_DONE_ONCE).await, [""; 0]);
    }
    assert_eq!(db.rows(waiting).await, waiting_before, "a row ticked before its time");
    let woken = "SELECT max(n) FROM step WHERE key = 'hourly-woken'";
    assert_eq!(db.value::<i64>(woken).await, 2, "the pending wake brought several ticks");
    let stopped = "SELECT * FROM step WHERE key IN ('suspended', 'disabled')";
    assert_eq!(db.rows(stopped).await, [""; 0], "a stopped row ticked");
}

/// Runs a release until it has stored something of every sort, and leaves no replica up.
async fn store_with(db: &Database, release: Version) {
    db.execute(ROWS).await;
    db.execute(OBSTACLES).await;
    if release == Version::Format2 {
        db.execute(ROWS_OF_FORMAT_2).await;
    }
    // This message has the lowest id, and commits only when the replicas are gone.
    let late = db.connect(ADMIN).await;
    late.batch_execute(&format!("BEGIN; {PUBLISH}")).await.unwrap();
    db.execute("INSERT INTO outbox (topic) SELECT 'wanted' FROM generate_series(1, 20)").await;

    let stopping = Replica::start(db, release, "old-0", &["healthy", "sharded", "stuck"]).await;
    let crashing = Replica::start(db, release, "old-1", &[]).await;
    let missing = "
        SELECT what FROM (VALUES
            ('three failing rows', (SELECT count(*) = 3 FROM pgfleet.worker_state WHERE state = 'failing' AND kind <> 'mail')),
            ('a retry time', (SELECT count(retry_at) = 1 FROM pgfleet.worker_state WHERE kind = 'limited')),
            ('two last runs', (SELECT count(last_run_at) = 2 FROM pgfleet.worker_state WHERE key LIKE 'hourly%')),
            ('two slots', (SELECT count(*) = 2 FROM pgfleet.checkpoint WHERE key = 'two-slots')),
            ('a begun firing', EXISTS (SELECT FROM pgfleet.checkpoint WHERE key = 'stuck' AND value ? 'pending')),
            ('part of a backlog', EXISTS (SELECT FROM delivery WHERE key = 'stuck')),
            ('every effect', (SELECT count(DISTINCT kind) = 4 FROM effect WHERE key = 'healthy'))
        ) wanted (what, stored) WHERE NOT stored";
    until_none(db, "the release to store something of every sort", missing).await;
    if release == Version::Format2 {
        release.run(&db.url(REPLICA), "reshard cursor sharded --of 2 --by id").await;
        until_none(db, "some mail to be read", "SELECT 2 EXCEPT SELECT n FROM letter").await;
    }
    assert!(stopping.stop().await);
    let free = "SELECT key FROM pgfleet.worker_state WHERE state = 'short' AND holders = '{}'";
    until_none(db, "the other replica to hold the rows", free).await;
    crashing.kill().await;

    late.batch_execute("COMMIT").await.unwrap();
    db.execute("SELECT pgfleet.wake('step', 'hourly-woken')").await;
    // The views go by the clock, so they keep still only when the lease has run out.
    let live = "SELECT name FROM pgfleet.replica WHERE state <> 'expired'";
    until_none(db, "the crashed replica's lease to expire", live).await;
}

/// The one change that the migration is meant to make here: stored errors quote no row of a table.
fn with_quoted_rows_masked(contents: &Value) -> Value {
    let text = contents.to_string();
    let (start, rest) = text.split_once("Failing row contains ").unwrap();
    let after_rows =
        rest.split("Failing row contains ").map(|part| part.split_once(").").unwrap().1);
    let masked: Vec<_> = std::iter::once(start).chain(after_rows).collect();
    serde_json::from_str(&masked.join("***")).unwrap()
}

/// All that `release` made public, as SQL reads it and as the CLI of `reader` does.
async fn contents(db: &Database, release: Version, reader: Version) -> Value {
    let is_there = |since: Version| since == Version::Format1 || release == Version::Format2;
    let mut contents = Map::new();
    for (_, name, rows) in RELATIONS.into_iter().filter(|relation| is_there(relation.0)) {
        let internal = if name == "worker" { "id, switched_at, expression_set_at" } else { "" };
        // As text, each value is compared exactly, however long a number or deep an object it is.
        let sql = format!(
            "SELECT (SELECT jsonb_object_agg(key, value::text) FROM jsonb_each(to_jsonb(r) - '{{{internal}}}'::text[]))
             FROM pgfleet.{name} r {rows}"
        );
        contents.insert(name.to_owned(), db.column::<Value>(&sql).await.into());
    }
    for (_, listing) in LISTINGS.into_iter().filter(|listing| is_there(listing.0)) {
        let line = format!("{listing} --json");
        let listed = reader.json(&db.url(MONITOR), &line).await;
        contents.insert(line, listed);
    }
    contents.into()
}
