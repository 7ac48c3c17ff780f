//! The release's command lines work on today's schema, in the release's CLI and in today's.

use std::process::Stdio;

use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::database::{Database, MIGRATOR, Migration, REPLICA};
use crate::json::losses;
use crate::ledger::until_none;
use crate::programs::{Replica, Version, output};
use crate::wait::{eventually, within};

/// What a command line reads when it is given `-`.
const INPUT: &str = r#"{"from": "stdin"}"#;

/// Command lines in the order in which they run, each with its exit code and with a condition on
/// the row `idle a` that must hold afterwards. They leave no row behind.
const CHANGES: &[(&str, i32, &str)] = &[
    ("declare idle a", 0, "poll_rate = '1 s' AND target = 1 AND scope = '' AND config = '{}'"),
    ("declare idle a --poll-rate 1h30m --scope eu", 0, "poll_rate = '90 min' AND scope = 'eu'"),
    ("declare idle a --target no-limit --config [1]", 0, "target IS NULL AND config = '[1]'"),
    ("declare idle a --target 2 --config -", 0, "target = 2 AND config ->> 'from' = 'stdin'"),
    ("declare idle a --target 3 --if-absent", 0, "target = 2"),
    ("declare idle a --poll-rate soon", 2, "poll_rate = '90 min'"),
    ("declare idle -- -b", 0, "rows = 2"),
    ("wake idle a", 0, "true"),
    ("wake idle --all", 0, "true"),
    ("wake idle missing", 1, "true"),
    ("wake idle missing --if-exists", 0, "true"),
    ("checkpoint set idle a 1", 1, "checkpoints IS NULL"),
    ("suspend idle a --reason unpaid --wait", 0, "suspended_reason = 'unpaid' AND holders = '{}'"),
    ("suspend idle --all --wait --if-exists", 0, "suspended_rows = 2"),
    ("checkpoint set idle a -7", 0, "checkpoints = '{\"0\": -7}'"),
    ("checkpoint set idle a - --slot 1", 0, "checkpoints -> '1' ->> 'from' = 'stdin'"),
    ("checkpoint get idle a --slot 1", 0, "true"),
    ("checkpoint clear idle a --slot 1", 0, "checkpoints = '{\"0\": -7}'"),
    ("checkpoint clear idle a", 0, "checkpoints IS NULL"),
    ("checkpoint get idle a", 1, "true"),
    ("resume idle a --reason other", 0, "suspended"),
    ("resume idle a --reason unpaid", 0, "NOT suspended AND suspended_rows = 1"),
    ("resume idle --all --if-exists", 0, "suspended_rows = 0"),
    ("remove idle -- -b", 0, "rows = 1"),
    ("remove idle missing --if-exists", 0, "rows = 1"),
    ("remove idle --all", 2, "rows = 1"),
    ("remove idle --all --confirm 5", 1, "rows = 1"),
    ("remove idle --all --confirm 1", 0, "rows = 0"),
    ("drain nobody", 1, "true"),
];

/// The columns that the conditions in [`CHANGES`] read.
const AFTER_A_CHANGE: &str = "
    (SELECT count(*) AS rows, count(*) FILTER (WHERE suspended) AS suspended_rows
     FROM pgfleet.worker WHERE kind = 'idle') counts
    LEFT JOIN pgfleet.worker_state ON (kind, key) = ('idle', 'a'),
    (SELECT jsonb_object_agg(slot, value) AS checkpoints FROM pgfleet.checkpoint WHERE kind = 'idle') saved";

/// Rows that come to rest in each state, so that two readings of them agree.
const RESTING_ROWS: &str = "
    INSERT INTO pgfleet.worker (kind, key, scope, poll_rate, target, suspended, suspended_reason, config) VALUES
        ('step', 'acme', 'eu/orders', '1 hour', 1, false, NULL, '{\"shop\": 7}'),
        ('step', 'apex', '', '1 hour', 1, false, NULL, '{}'),
        ('step', 'short', '', '1 hour', 3, false, NULL, '{}'),
        ('step', 'disabled', '', '1 hour', 0, false, NULL, '{}'),
        ('step', 'suspended', '', '1.5 seconds', 1, true, 'unpaid', '{}'),
        ('limited', 'failing', '', '1 second', 1, false, NULL, '{}'),
        ('unserved', 'x', 'us', '1 second', NULL, false, NULL, '{}')";

/// Command lines that find something among [`RESTING_ROWS`], and print it as a table or as JSON.
const READINGS: &[&str] = &[
    "status",
    "workers",
    "workers --kind step --key acme --scope eu --replica new --limit all",
    "workers --state running,failing,short,unserved,suspended,disabled",
    "workers --key-prefix a --limit 1",
    "replicas",
    "replicas --kind step --scope= --state active,standby,draining,expired",
    "instances",
    "instances --kind step --key acme --replica new",
    "instances --key-prefix a --limit 1",
    "history",
    "history --kind step --key acme --replica new --event claimed,released,expired --since 1h",
    "history --key-prefix a --limit 1",
    "checkpoints",
    "checkpoints --kind step --key acme",
    "checkpoints --key-prefix a --limit 1",
];

/// Command lines whose answer is their exit code.
const VERDICTS: &[(&str, i32)] = &[
    ("check", 1),
    ("check --grace 1h", 0),
    ("check --kind step --scope eu", 0),
    ("check --kind mistyped", 1),
    ("status --schema pgfleet --timeout 1m", 0),
    ("status --schema missing", 3),
    ("migrate --print", 0),
    ("--version", 0),
    ("-V", 0),
    ("help status", 0),
];

const WATCHES: [&str; 2] =
    ["status --json --watch --interval 10ms", "status --json -w --interval 1ms"];

#[tokio::test]
async fn each_command_line_of_the_release_works_in_both_clis() {
    let db = Database::of_the_release().await;
    let old = Replica::start(&db, Version::Release, "old", &[]).await;
    // This shows that the expected results are the release's own.
    change_rows(&db, Version::Release).await;

    db.migrate(Migration::ByCommand).await;
    let new = Replica::start(&db, Version::Today, "new", &[]).await;
    let definition = db.definition().await;
    for version in [Version::Release, Version::Today] {
        change_rows(&db, version).await;
        version.run(&db.url(MIGRATOR), "migrate").await;
        assert!(db.definition().await == definition, "{version:?} changed a current schema");
    }

    // Each CLI drains the other version's replica.
    db.execute(RESTING_ROWS).await;
    let unsaved = "SELECT 4 AS wanted EXCEPT SELECT count(*) FROM pgfleet.checkpoint";
    until_none(&db, "each held slot to have ticked", unsaved).await;
    drain(&db, Version::Today, "old").await;
    let moving = "SELECT unnest('{acme,apex,short,failing}'::text[]) AS key
                  EXCEPT SELECT key FROM pgfleet.instance WHERE kind = 'step' OR failures > 0";
    until_none(&db, "the rows to come to rest", moving).await;
    read_with_both(&db).await;
    drain(&db, Version::Release, "new").await;
    old.stop(&db).await;
    new.stop(&db).await;
}

/// Keeps the lists above complete, also when another commit becomes the release.
#[tokio::test]
async fn the_command_lines_cover_every_command_and_flag_of_the_release() {
    let changes = CHANGES.iter().map(|change| change.0);
    let mut lines: Vec<_> = changes.chain(VERDICTS.iter().map(|verdict| verdict.0)).collect();
    lines.extend(READINGS.iter().chain(&WATCHES).chain(&["drain NAME --wait"]));
    // The test above gives these itself, or they are the same for every command.
    let common = ["--json", "--database-url", "--schema", "--timeout", "--help", "-h"];

    let mut commands = vec![String::new()];
    while let Some(command) = commands.pop() {
        let help = Version::Release.run("", &format!("{command}-h")).await;
        let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
        let names = listed.map_while(|line| line.split_whitespace().next());
        commands
            .extend(names.filter(|name| *name != "help").map(|name| format!("{command}{name} ")));

        let uses = lines.iter().filter(|line| format!("{line} ").starts_with(&command));
        let used: Vec<_> = uses.flat_map(|line| line.split([' ', '='])).collect();
        assert!(!used.is_empty(), "no command line runs `{command}`");
        for line in help.lines() {
            let words = line.split([' ', ',']).filter(|word| !word.is_empty());
            for flag in words.take_while(|word| word.starts_with('-')) {
                let is_covered = used.contains(&flag) || common.contains(&flag);
                assert!(is_covered, "no command line runs `{command}{flag}`");
            }
        }
    }
}

async fn change_rows(db: &Database, version: Version) {
    for &(line, code, condition) in CHANGES {
        output(&mut version.cli(&db.url(REPLICA), line), INPUT, code).await;
        let wrong = format!("SELECT * FROM {AFTER_A_CHANGE} WHERE ({condition}) IS NOT TRUE");
        assert_eq!(db.rows(&wrong).await, [""; 0], "{version:?}: `{line}` must leave {condition}");
    }
}

async fn drain(db: &Database, version: Version, replica: &str) {
    version.run(&db.url(REPLICA), &format!("drain {replica} --wait")).await;
    let left =
        format!("SELECT state || ', ' || instances FROM pgfleet.replica WHERE name = '{replica}'");
    assert_eq!(db.value::<String>(&left).await, "draining, 0", "{version:?} drained {replica}");
}

async fn read_with_both(db: &Database) {
    let url = db.url(REPLICA);
    for version in [Version::Release, Version::Today] {
        for line in READINGS {
            assert_ne!(version.run(&url, line).await, "", "{version:?}: {line}");
        }
        for &(line, code) in VERDICTS {
            output(&mut version.cli(&url, line), "", code).await;
        }
        let by_flag = format!("checkpoint get step acme --database-url {url}");
        assert_eq!(version.json("", &by_flag).await, 1);
        let mut by_fallback = version.cli("", "status");
        output(by_fallback.env("DATABASE_URL", &url), "", 0).await;
        output(by_fallback.env("PGFLEET_SCHEMA", "missing"), "", 3).await;
        for line in WATCHES {
            watch(version, &url, line).await;
        }
    }

    for line in READINGS {
        let line = format!("{line} --json");
        // A replica may store a report between the two readings, so a difference must last to count.
        let compare = async || {
            let old = Version::Release.json(&url, &line).await;
            let new = Version::Today.json(&url, &line).await;
            let moving = if line.starts_with("status") { &["at"][..] } else { &[] };
            losses("", &old, &new, moving)
        };
        eventually(&format!("`{line}` to print the release's JSON"), compare, Vec::is_empty).await;
    }
}

/// Reads two updates from a command line that runs until it is ended.
async fn watch(version: Version, url: &str, line: &str) {
    let mut process = version.cli(url, line).stdout(Stdio::piped()).spawn().unwrap();
    let mut updates = BufReader::new(process.stdout.take().unwrap()).lines();
    for _ in 0..2 {
        let update = within("an update", updates.next_line()).await.unwrap();
        let update: Value = serde_json::from_str(&update.expect(line)).unwrap();
        assert_eq!(update["rows"], 7, "{version:?}: {line}");
    }
    process.kill().await.unwrap();
}
