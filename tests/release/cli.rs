//! Today's CLI has the last release's commands and flags, and prints its JSON. `stored` compares
//! the values too.

use std::collections::BTreeSet;

use crate::database::{Database, Migration, REPLICA};
use crate::json::shape;
use crate::ledger::until_none;
use crate::programs::{Replica, Version};
use crate::wait::eventually;

const RELEASE: Version = Version::Format2;

/// Each command that has `--json`.
const READINGS: [&str; 10] = [
    "status",
    "top",
    "runs",
    "workers",
    "replicas",
    "instances",
    "history",
    "checkpoints",
    "cursors",
    "mail list --bodies",
];

/// Rows in each state, so that few fields stay null.
const ROWS: &str = r#"
    INSERT INTO pgfleet.worker (kind, key, scope, poll_rate, target, suspended, suspended_reason, requires, config) VALUES
        ('step', 'acme', 'eu/orders', '1 hour', 1, false, NULL, '{}', '{"shop": 7}'),
        ('step', 'short', '', '1 hour', 3, false, NULL, '{}', '{}'),
        ('step', 'disabled', '', '1 hour', 0, false, NULL, '{}', '{}'),
        ('step', 'suspended', '', '1.5 seconds', 1, true, 'unpaid', '{}', '{}'),
        ('limited', 'failing', '', '1 second', 1, false, NULL, '{}', '{}'),
        ('mail', 'inbox', '', '1 second', 1, false, NULL, '{}', '{}'),
        ('unserved', 'x', 'us', '1 second', NULL, false, NULL, '{"gpu": "yes"}', '{}');
    SELECT pgfleet.tell('mail', 'inbox', '-1'), pgfleet.tell('step', 'suspended', '1');
    INSERT INTO outbox (topic) VALUES ('wanted')"#;

#[tokio::test]
async fn the_json_keeps_each_field_and_its_type() {
    let (old, new) = tokio::join!(running(RELEASE), running(Version::Today));
    for line in READINGS {
        let line = format!("{line} --json");
        let mut released = shape(&RELEASE.json(&old.0.url(REPLICA), &line).await);
        assert!(released.len() > 5, "`{line}` found nothing: {released:?}");
        // Inside a checkpoint is what its worker stored.
        released.retain(|path| !path.starts_with("[].value."));
        let missing = async || {
            let found = shape(&Version::Today.json(&new.0.url(REPLICA), &line).await);
            &released - &found
        };
        eventually(&format!("`{line}` to lack no field"), missing, BTreeSet::is_empty).await;
    }
}

async fn running(version: Version) -> (Database, Replica) {
    let db = Database::of(RELEASE).await;
    if version == Version::Today {
        db.migrate(Migration::ByCommand).await;
    }
    db.execute(ROWS).await;
    let replica = Replica::start(&db, version, "one", &["busy"]).await;
    let missing = "
        SELECT what FROM (VALUES
            ('timings', EXISTS (SELECT FROM pgfleet.row_activity)),
            ('both sorts of run', (SELECT count(DISTINCT outcome) >= 2 FROM pgfleet.run)),
            ('set-aside mail', EXISTS (SELECT FROM pgfleet.mail WHERE state = 'set_aside'))
        ) wanted (what, stored) WHERE NOT stored";
    until_none(&db, "the fleet to store something of every sort", missing).await;
    (db, replica)
}

#[tokio::test]
async fn each_command_and_flag_is_still_there() {
    let flags = |help: &str| -> BTreeSet<String> {
        let of_line = |line: &str| -> Vec<String> {
            let words = line.split([' ', ',']).filter(|word| !word.is_empty());
            words.take_while(|word| word.starts_with('-')).map(str::to_owned).collect()
        };
        help.lines().flat_map(of_line).collect()
    };
    let mut commands = vec![String::new()];
    while let Some(command) = commands.pop() {
        let help = RELEASE.run("", &format!("{command}-h")).await;
        let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
        let names = listed.map_while(|line| line.split_whitespace().next());
        commands
            .extend(names.filter(|name| *name != "help").map(|name| format!("{command}{name} ")));

        let gone = &flags(&help) - &flags(&Version::Today.run("", &format!("{command}-h")).await);
        assert!(gone.is_empty(), "`{command}` has lost {gone:?}");
        let is_read = READINGS.iter().any(|line| format!("{line} ").starts_with(&command));
        assert!(is_read || !flags(&help).contains("--json"), "no test reads `{command}--json`");
    }
}
