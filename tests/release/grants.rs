//! The roles that a team made for a release keep their jobs, and gain no power.

use std::collections::BTreeSet;

use tokio_postgres::error::SqlState;

use crate::database::{APP, Database, MONITOR};
use crate::programs::Version;

/// Functions that a release lacked, that run as their owner, and that every role may call, so that
/// the grants which a team has made go on sufficing. Each checks its caller itself.
const OPEN_TO_ALL: [&str; 13] = [
    // These ask for a replica's grants.
    "_deliver_due",
    "_draw_tokens",
    "_prepare_lease_id",
    "_note_refusal",
    "_restore_setting",
    // These, for the rights that could already make a schedule fire.
    "_has_had_firing_key",
    "fire",
    "withdraw_firings",
    // This, for the right to remove a row.
    "_remove_retired",
    // These, for the right to call `tell`.
    "cancel_timer",
    "_send_mail",
    "_withdraw_asks",
    "_collect_replies",
];

/// The ways in which the monitor and the app can change something in the schema: by a grant on a
/// table or a sequence, or through a function that runs as its owner and is able to write.
/// Functions go by name, as `tell` keeps its grants when it gains arguments.
pub async fn powers(db: &Database) -> BTreeSet<String> {
    let open_to_all = OPEN_TO_ALL.join(",");
    let sql = format!(
        "WITH role (name) AS (VALUES ('{MONITOR}'), ('{APP}'))
         SELECT format('%s may %s %s', name, privilege, c.oid::regclass)
         FROM role, pg_class c, unnest('{{INSERT,UPDATE,DELETE,TRUNCATE,TRIGGER}}'::text[]) privilege
         WHERE relnamespace = 'pgfleet'::regnamespace AND has_table_privilege(name, c.oid, privilege)
         UNION ALL
         SELECT format('%s may call %s', name, proname) FROM role, pg_proc p
         WHERE pronamespace = 'pgfleet'::regnamespace AND has_function_privilege(name, p.oid, 'EXECUTE')
           AND prosecdef AND provolatile = 'v' AND prorettype <> 'trigger'::regtype
           AND proname <> ALL ('{{{open_to_all}}}')"
    );
    db.column(&sql).await.into_iter().collect()
}

pub async fn assert_no_new_power(db: &Database, before: &BTreeSet<String>) {
    let after = powers(db).await;
    let gained: Vec<_> = after.difference(before).collect();
    assert!(gained.is_empty(), "the migration gave new powers: {gained:#?}");
}

/// It needs a running fleet with a row of kind `step` and this key, which has a checkpoint.
pub async fn assert_the_monitor_only_reads(db: &Database, key: &str) {
    let url = db.url(MONITOR);
    for line in
        ["status", "workers", "replicas", "instances", "history", "checkpoints", "top", "runs"]
    {
        Version::Today.run(&url, line).await;
    }
    Version::Today.run(&url, &format!("checkpoint get step {key}")).await;

    let monitor = db.connect(MONITOR).await;
    for statement in [
        format!("SELECT pgfleet.wake('step', '{key}')"),
        format!("SELECT pgfleet.fire('step', '{key}')"),
        format!("SELECT pgfleet.withdraw_firings('step', '{key}')"),
        format!("SELECT pgfleet.tell('step', '{key}', '1')"),
        format!("SELECT pgfleet.set_checkpoint('step', '{key}', '0')"),
        "SELECT pgfleet.save_checkpoint(max(token), '0') FROM pgfleet.instance".to_owned(),
        "SELECT pgfleet.drain(name) FROM pgfleet.replica".to_owned(),
        "UPDATE pgfleet.worker SET suspended = true".to_owned(),
    ] {
        let outcome = monitor.batch_execute(&statement).await;
        let code = outcome.as_ref().err().and_then(|error| error.code());
        assert_eq!(code, Some(&SqlState::INSUFFICIENT_PRIVILEGE), "{statement}: {outcome:?}");
    }
}

pub async fn assert_the_app_declares_and_wakes(db: &Database) {
    let url = db.url(APP);
    for command in ["declare", "wake", "suspend", "resume"] {
        Version::Today.run(&url, &format!("{command} idle of-the-app")).await;
    }
}
