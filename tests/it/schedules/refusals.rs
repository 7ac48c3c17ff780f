//! What is refused when it is entered, and what fails its row because only a replica can tell.

use pgfleet::cursor::Cursor;
use pgfleet::{Error, Fire};
use serde_json::json;

use super::*;

async fn sql_refusal(sql: &Client, statement: &str) -> String {
    let error = sql.batch_execute(statement).await.expect_err(statement);
    error.as_db_error().unwrap().message().to_owned()
}

#[track_caller]
fn assert_invalid(answer: Result<u64, Error>, why: &str) {
    assert!(matches!(&answer, Err(Error::Invalid(text)) if text.contains(why)), "{answer:?}");
}

#[tokio::test]
async fn a_schedule_or_a_cursor_with_several_instances_is_refused_when_it_is_entered() {
    let (db, sql) = database().await;
    let fleet = Fleet::builder(db.url()).start().await.unwrap();
    let why = "runs on one replica at a time";
    for config in [json!({"cron": "@daily"}), json!(Cursor::new("event").shard("by", 0, 2))] {
        let row = || Declare::new("job", "x").config(&config);
        for target in [Target::Replicas(2), Target::NoLimit] {
            assert_invalid(fleet.send(row().target(target)).await, why);
        }
        let insert = format!(
            "INSERT INTO pgfleet.worker (kind, key, target, config) VALUES ('job', 'x', 2, '{config}')"
        );
        assert!(sql_refusal(&sql, &insert).await.contains(why));

        fleet.send(Declare::new("job", "x").target(2)).await.unwrap();
        assert_invalid(fleet.send(row()).await, why);
        fleet.send(row().target(0)).await.unwrap();
        assert_invalid(fleet.send(SetTarget::kind("job", 2)).await, r#"key "x""#);
        assert!(sql_refusal(&sql, "UPDATE pgfleet.worker SET target = NULL").await.contains(why));
        fleet.send(pgfleet::Remove::kind("job")).await.unwrap();
    }
    let plain = json!({"cron": "@daily", "follow": "someone"});
    fleet.send(Declare::new("job", "x").config(plain).target(2)).await.unwrap();
}

#[tokio::test]
async fn a_year_that_is_over_is_refused_unless_the_row_has_it_already() {
    let (db, sql) = database().await;
    let fleet = Fleet::builder(db.url()).start().await.unwrap();
    fleet.send(row("x", "0 0 0 1 1 * 2020-2999", Missed::All)).await.unwrap();
    for (key, years) in [("x", "2020"), ("y", "2020"), ("y", "2001,2010-2020/2")] {
        let over = row(key, &format!("0 0 0 1 1 * {years}"), Missed::All);
        assert_invalid(fleet.send(over).await, "is over");
    }

    // An app that declares its one firing at every start must still start in the years after it.
    let back_then = r#"INSERT INTO pgfleet.worker (kind, key, config, configured_at)
                       VALUES ('job', 'once', '{"cron": "0 0 0 1 6 * 2020"}', '2020-01-01')"#;
    sql.batch_execute(back_then).await.unwrap();
    fleet.send(row("once", "0 0 0 1 6 * 2020", Missed::All)).await.unwrap();
    for _ in 0..2 {
        tick_once(&db, "once").await.unwrap();
    }
    assert_eq!(hours_ago(&sql, "once").await.len(), 1);
}

#[tokio::test]
async fn a_schedule_whose_last_time_was_before_its_declaration_fails() {
    let (db, sql) = database().await;
    let fleet = Fleet::builder(db.url()).start().await.unwrap();
    let just_now = "SELECT to_char(now() AT TIME ZONE 'UTC' - interval '1 min', 'FMSS FMMI FMHH24 FMDD FMMM * YYYY')";
    fleet.send(row("x", &value::<String>(&sql, just_now).await, Missed::All)).await.unwrap();
    fleet.send(Fire::new("job", "x")).await.unwrap();
    let error = tick_once(&db, "x").await.unwrap_err().to_string();
    assert!(error.contains("will never fire"), "{error}");
    assert_eq!(value::<Vec<bool>>(&sql, "SELECT array_agg(requested) FROM fired").await, [true]);
}

#[tokio::test]
async fn a_misleading_spelling_written_by_sql_fails_its_row_and_never_fires() {
    let (db, sql) = database().await;
    let fleet = Fleet::builder(db.url()).start().await.unwrap();
    for (key, config, why) in [
        ("step", json!({"cron": "*/90 * * * *"}), "`0 * * * *`"),
        ("quartz", json!({"cron": "0 0 9 ? * 2-6"}), "`0 0 9 ? * MON-FRI`"),
    ] {
        fleet.send(Declare::new("job", key).config(config)).await.unwrap();
        fleet.send(Fire::new("job", key)).await.unwrap();
        let error = tick_once(&db, key).await.unwrap_err().to_string();
        assert!(error.contains(why), "{error}");
    }
    assert_eq!(value::<i64>(&sql, "SELECT count(*) FROM fired").await, 0);
}

#[tokio::test]
async fn a_checkpoint_that_the_schedule_could_not_read_is_refused_and_so_is_clearing_it() {
    let (db, sql) = database().await;
    declare_earlier(&db, "0", [row("x", NEVER, Missed::All)]).await;
    for after in ["2026-03-01T00:00:00Z", "2026-03-01 00:00+02", "2026-03-01t00:00:00.5-05:30"] {
        set_checkpoint(&sql, "x", &format!("'{}'", json!({"after": after}))).await;
        tick_once(&db, "x").await.expect(after);
    }
    sql.batch_execute("UPDATE pgfleet.worker SET suspended = true WHERE key = 'x'").await.unwrap();
    for checkpoint in [
        r#"'{"after": "2026-03-01T00:00:00"}'"#,
        r#"'{"after": "2026-03-01"}'"#,
        r#"'{"after": "2026-02-30T00:00:00Z"}'"#,
        r#"'{"after": "2026-03-01T00:00:00Z", "pending": "2026-03-01T00:00:00"}'"#,
        r#"'{"afer": "2026-03-01T00:00:00Z"}'"#,
        r#"'"2026-03-01T00:00:00Z"'"#,
        "NULL",
    ] {
        let set = format!("SELECT pgfleet.set_checkpoint('job', 'x', {checkpoint})");
        let why = sql_refusal(&sql, &set).await;
        assert!(why.contains(r#"{"after": "20"#), "{checkpoint}: {why}");
    }
}
