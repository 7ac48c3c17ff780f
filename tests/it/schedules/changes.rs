//! What becomes of firings that are due when the expression or the zone changes.

use serde_json::{Value, json};

use super::*;

/// Hourly rows that were declared three hours ago, and the minute at which they fire.
async fn owing(db: &TestDb, sql: &Client, keys: &[&str], missed: Missed) -> String {
    let cron = hourly(sql).await;
    declare_earlier(db, "3 hours", keys.iter().map(|key| row(key, &cron, missed))).await;
    cron.replace(" * * * *", "")
}

async fn change(sql: &Client, key: &str, fields: Value) {
    let change = "UPDATE pgfleet.worker SET config = config || $2::text::jsonb WHERE key = $1";
    sql.execute(change, &[&key, &fields.to_string()]).await.unwrap();
}

async fn fired_by_one_tick(db: &TestDb, sql: &Client, key: &str) -> Vec<i32> {
    tick_once(db, key).await.unwrap();
    hours_ago(sql, key).await
}

#[tokio::test]
async fn a_due_time_that_the_new_schedule_also_names_fires_once() {
    let (db, sql) = database().await;
    let keys = ["added", "space", "zone", "moved", "unrun"];
    let minute = owing(&db, &sql, &keys, Missed::All).await;
    // This leaves the checkpoint that a holder had three hours ago.
    let save = "INSERT INTO pgfleet.saved_checkpoint (worker_id, slot, value)
                SELECT id, 0, jsonb_build_object('after', configured_at, 'schedule', pgfleet._schedule_of(config))
                FROM pgfleet.worker WHERE kind = 'job' AND key <> 'unrun'";
    sql.batch_execute(save).await.unwrap();
    let other = (minute.parse::<u32>().unwrap() + 50) % 60;
    for (key, fields, expected) in [
        ("added", json!({"cron": format!("{minute},{other} * * * *")}), &[2, 1, 0][..]),
        ("unrun", json!({"cron": format!("{minute},{other} * * * *")}), &[2, 1, 0]),
        ("space", json!({"cron": format!("{minute}  * * * *")}), &[2, 1, 0]),
        ("zone", json!({"time_zone": "Etc/UTC"}), &[2, 1, 0]),
        ("moved", json!({"cron": format!("{other} * * * *")}), &[]),
    ] {
        change(&sql, key, fields).await;
        for _ in 0..2 {
            assert_eq!(fired_by_one_tick(&db, &sql, key).await, expected, "{key}");
        }
    }
}

#[tokio::test]
async fn under_latest_the_last_time_that_both_name_fires() {
    let (db, sql) = database().await;
    let minute = owing(&db, &sql, &["x"], Missed::Latest).await;
    let later = (minute.parse::<u32>().unwrap() + 10) % 60;
    change(&sql, "x", json!({"cron": format!("{minute},{later} * * * *")})).await;
    assert_eq!(fired_by_one_tick(&db, &sql, "x").await, [0]);
    let fired = "SELECT to_char(due AT TIME ZONE 'UTC', 'FMMI') FROM fired";
    assert_eq!(value::<String>(&sql, fired).await, minute);
}

#[tokio::test]
async fn a_due_time_outlasts_several_changes_and_a_config_that_was_mistyped() {
    let (db, sql) = database().await;
    let minute = owing(&db, &sql, &["x"], Missed::All).await;
    for cron in [NEVER, "no cron", &format!("0 {minute} * * * *")] {
        change(&sql, "x", json!({"cron": cron})).await;
    }
    change(&sql, "x", json!({"timezone": "Etc/UTC"})).await;
    sql.batch_execute("UPDATE pgfleet.worker SET config = config - 'timezone'").await.unwrap();
    assert_eq!(fired_by_one_tick(&db, &sql, "x").await, [2, 1, 0]);
}

#[tokio::test]
async fn a_holder_that_has_not_heard_of_a_change_fires_nothing_by_the_old_expression() {
    let (db, sql) = database().await;
    let builder = recording(Fleet::builder(db.url()));
    let mut behind =
        TestInstance::claim(builder, row("x", EVERY_SECOND, Missed::All)).await.unwrap();
    behind.tick().await.unwrap();
    change(&sql, "x", json!({"cron": NEVER})).await;
    let changed = "(SELECT configured_at FROM pgfleet.worker WHERE key = 'x')";
    until(&sql, &format!("now() > {changed} + interval '1 s'")).await;
    behind.tick().await.unwrap();
    let late = format!("SELECT count(*) FROM fired WHERE due > {changed}");
    assert_eq!(value::<i64>(&sql, &late).await, 0);
}
