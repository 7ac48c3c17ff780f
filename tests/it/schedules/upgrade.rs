//! Schedules that earlier formats stored.

use std::time::SystemTime;

use pgfleet::{Error, Suspend};
use serde_json::json;

use super::*;
use crate::support::backup::{FORMAT_1, FORMAT_2};

/// A row as it would be at the start of 2026, with a checkpoint that counts in `counted_in`.
async fn store(sql: &Client, key: &str, cron: &str, counted_in: &str) {
    let config = json!({"cron": cron, "time_zone": "UTC", "missed": "all"});
    let checkpoint = json!({"after": "2026-01-01T00:00:00Z", "schedule": [counted_in, "UTC"]});
    let insert = format!(
        "INSERT INTO pgfleet.worker (kind, key, config, configured_at) VALUES ('job', '{key}', '{config}', '2026-01-03Z');
         INSERT INTO pgfleet.saved_checkpoint (worker_id, slot, value)
         SELECT id, 0, '{checkpoint}' FROM pgfleet.worker WHERE key = '{key}'"
    );
    sql.batch_execute(&insert).await.unwrap();
}

async fn first_firings(db: &TestDb, sql: &Client, key: &str) -> Vec<String> {
    tick_once(db, key).await.unwrap();
    let times = format!(
        "SELECT ARRAY(SELECT to_char(due AT TIME ZONE 'UTC', 'MM-DD Dy HH24:MI') FROM fired
                      WHERE key = '{key}' ORDER BY n LIMIT 3)"
    );
    value(sql, &times).await
}

#[tokio::test]
async fn a_stored_schedule_keeps_its_times_though_its_spelling_is_refused() {
    let rows = [
        ("step", "*/90 */36 1 * *", ["02-01 Sun 00:00", "03-01 Sun 00:00", "04-01 Wed 00:00"]),
        ("quartz", "0 0 9 ? 1 2-6", ["01-01 Thu 09:00", "01-02 Fri 09:00", "01-03 Sat 09:00"]),
        ("days", "0 0 1-2 1 */7", ["01-02 Fri 00:00", "01-04 Sun 00:00", "01-11 Sun 00:00"]),
    ];
    for format in [FORMAT_1, FORMAT_2] {
        let (db, sql) = database().await;
        sql.batch_execute(format).await.unwrap();
        for (key, cron, _) in rows {
            store(&sql, key, cron, cron).await;
        }
        store(&sql, "changed", "0 2,14 1-4 1 *", "0 2 1-4 1 *").await;
        let fleet = Fleet::builder(db.url()).start().await.unwrap();
        for (key, cron, expected) in rows {
            let again = json!({"cron": cron, "missed": "all", "data": 1});
            fleet.send(Declare::new("job", key).config(again)).await.unwrap();
            assert_eq!(first_firings(&db, &sql, key).await, expected, "{key}");
        }
        let owed = ["01-01 Thu 02:00", "01-02 Fri 02:00", "01-03 Sat 02:00"];
        assert_eq!(first_firings(&db, &sql, "changed").await, owed);

        let another = Declare::new("job", "step").config(json!({"cron": "*/100 * * * *"}));
        fleet.send(another).await.unwrap();
        assert!(tick_once(&db, "step").await.unwrap_err().to_string().contains("starts again"));
    }
}

#[tokio::test]
async fn requests_the_next_run_and_rows_that_could_not_be_entered_go_on() {
    let (db, sql) = database().await;
    sql.batch_execute(FORMAT_2).await.unwrap();
    for (key, cron) in [("x", NEVER), ("two", NEVER), ("over", "0 0 0 1 1 * 2020")] {
        store(&sql, key, cron, cron).await;
    }
    let stored = "UPDATE pgfleet.worker SET target = 2 WHERE key = 'two';
        UPDATE pgfleet.saved_checkpoint SET due_at = CASE WHEN value::text ~ '2020' THEN timestamptz 'infinity' ELSE '2999-01-01Z' END";
    sql.batch_execute(stored).await.unwrap();
    let asked: SystemTime = value(&sql, "SELECT pgfleet.fire('job', 'over')").await;
    let fleet = Fleet::builder(db.url()).start().await.unwrap();

    let next = "SELECT array_agg(key::text ORDER BY key) FROM pgfleet.worker_state WHERE next_run_at = '2999-01-01Z'";
    assert_eq!(value::<Vec<String>>(&sql, next).await, ["two", "x"]);
    for key in ["over", "two"] {
        tick_once(&db, key).await.unwrap();
    }
    assert_eq!(value::<SystemTime>(&sql, "SELECT due FROM fired").await, asked);

    assert_eq!(fleet.send(row("two", EVERY_SECOND, Missed::All).target(2)).await, Ok(1));
    assert_eq!(fleet.send(Suspend::kind("job")).await, Ok(3));
    assert!(matches!(fleet.send(SetTarget::new("job", "two", 3)).await, Err(Error::Invalid(_))));
    let reload = "CREATE TEMP TABLE backup AS TABLE pgfleet.worker;
                  DELETE FROM pgfleet.worker; INSERT INTO pgfleet.worker TABLE backup";
    sql.batch_execute(reload).await.unwrap();
}

#[tokio::test]
async fn a_schedule_that_is_stored_while_the_migration_waits_keeps_its_spelling() {
    let (db, sql) = database().await;
    sql.batch_execute(FORMAT_2).await.unwrap();
    let migrator = db.client().await;
    migrator.batch_execute("BEGIN").await.unwrap();
    let declare = r#"INSERT INTO pgfleet.worker (kind, key, config) VALUES ('job', 'x', '{"cron": "*/90 * * * *"}')"#;
    sql.batch_execute(declare).await.unwrap();
    let upgrade = pgfleet::migration_sql_from("pgfleet", 2).unwrap();
    migrator.batch_execute(&(upgrade + "COMMIT")).await.unwrap();
    tick_once(&db, "x").await.unwrap();
}
