//! Declaring, seeing and firing schedules.

use pgfleet::schedule;
use tokio::sync::mpsc;

use super::migrated;
use crate::support::cli::{Ran, command, fails, finish, json, ok};
use crate::support::fleet::{LONG, replica};
use crate::support::wait::{eventually, within};

async fn declare(url: &str, key: &str, config: &str) -> Ran {
    let ran = finish(&mut command(url, &["declare", "report", key, "--config", config])).await;
    assert_eq!(ran.code, 0, "{ran:?}");
    ran
}

#[tokio::test]
async fn declare_prints_the_next_firings_or_why_there_are_none() {
    let db = migrated().await;
    let url = db.url();
    let config =
        r#"{"cron": "0 0 9 1 1,7 * 2998-2999", "time_zone": "Europe/Oslo", "data": "hunter2"}"#;
    let out = declare(url, "acme", config).await.out;
    let times: Vec<_> =
        out.lines().filter_map(|line| Some(line.split_once(", in ")?.0.trim())).collect();
    let expected = [
        "Mon 2998-01-01 09:00:00 CET",
        "Sun 2998-07-01 09:00:00 CEST",
        "Tue 2999-01-01 09:00:00 CET",
    ];
    assert_eq!(times, expected, "{out}");
    assert!(ok(url, "declare report acme --weight 2").await.contains(expected[0]));

    let typo = declare(url, "odd", r#"{"cron": "@daily", "timezone": "UTC"}"#).await;
    assert!(typo.err.contains("unknown field `timezone`"), "{typo:?}");
    for config in [r#""cron""#, r#"["cron"]"#, "7", "{}"] {
        let ran = declare(url, "plain", config).await;
        assert!(!ran.err.contains("schedule") && ran.out.lines().count() == 1, "{ran:?}");
    }
}

#[tokio::test]
async fn workers_shows_the_expression_and_the_next_run_and_fire_fires() {
    let db = migrated().await;
    let url = db.url();
    let config = r#"{"cron": "TZ=Asia/Tokyo 0 0 9 1 1 * 2999", "data": "hunter2"}"#;
    declare(url, "acme", config).await;
    ok(url, "declare sync acme --poll-rate 5s").await;
    let (fired, mut firings) = mpsc::unbounded_channel();
    let worker = schedule::worker(move |firing| {
        fired.send(firing.is_requested()).unwrap();
        async { Ok(()) }
    });
    let fleet = replica(url, "a", LONG).worker("report", worker).start().await.unwrap();
    let next = async || json(url, "workers").await[0]["next_run_at"].clone();
    let next = eventually("the next run", next, |next| !next.is_null()).await;
    assert_eq!(next, "2999-01-01T00:00:00+00:00");
    let table = ok(url, "workers").await;
    for part in ["NEXT RUN", "0 0 9 1 1 * 2999 (Asia/Tokyo)  in ", " 5s "] {
        assert!(table.contains(part), "no {part:?} in:\n{table}");
    }
    assert!(!table.contains("hunter2"), "{table}");

    for line in ["fire report acme", "fire report --all"] {
        assert_eq!(ok(url, line).await, "asked to fire 1 row\n");
        assert_eq!(within("the firing", firings.recv()).await, Some(true));
    }
    fails(url, "fire sync acme", 1, "is not a schedule").await;
    fails(url, "fire sync --all", 1, "is a schedule").await;
    fails(url, "fire report typo", 1, "there is no row").await;
    ok(url, "fire report typo --if-exists").await;
    ok(url, "suspend report acme --wait").await;
    fails(url, "fire report acme", 0, "suspended").await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn what_a_schedule_could_not_use_is_refused_when_it_is_typed() {
    let db = migrated().await;
    let url = db.url();
    for (config, why) in [
        (r#"{"cron": "0 0 0 1 1 * 2020"}"#, "has passed"),
        (r#"{"cron": "0 0 31 2 *"}"#, "no date matches"),
        (r#"{"cron": "*/120 * * * *"}"#, "`0 */2 * * *`"),
        (r#"{"cron": "@daily", "time_zone": "localtime"}"#, "IANA"),
    ] {
        let ran = finish(&mut command(url, &["declare", "report", "x", "--config", config])).await;
        assert!(ran.code == 2 && ran.err.contains(why), "{ran:?}");
    }
    assert_eq!(json(url, "workers").await, serde_json::json!([]));

    declare(url, "x", r#"{"cron": "@daily"}"#).await;
    fails(url, "declare report x --target 2", 2, "one replica at a time").await;
    ok(url, "suspend report x").await;
    fails(url, r#"checkpoint set report x {"after":"2026-03-01T00:00:00"}"#, 1, "offset").await;
}

#[tokio::test]
async fn requests_can_be_withdrawn_and_runs_say_what_they_were_for() {
    let db = migrated().await;
    let url = db.url();
    declare(url, "x", r#"{"cron": "0 0 0 1 1 * 2001-2004,2999"}"#).await;
    for line in ["suspend report x", "fire report x", "fire report x"] {
        ok(url, line).await;
    }
    ok(url, r#"checkpoint set report x {"after":"2000-06-01T00:00:00Z"}"#).await;
    assert_eq!(ok(url, "withdraw-firings report x").await, "withdrew 2 requested firings\n");
    assert_eq!(ok(url, "withdraw-firings report --all").await, "withdrew 0 requested firings\n");
    fails(url, "withdraw-firings report typo", 1, "there is no row").await;

    ok(url, "resume report x").await;
    let worker = schedule::worker(async |_| Ok(()));
    let fleet = replica(url, "a", LONG).worker("report", worker).start().await.unwrap();
    let runs = async || ok(url, "runs").await;
    eventually("the run", runs, |runs| runs.contains("for 2004-01-01T00:00:00Z, after 3 missed"))
        .await;
    fleet.shutdown().await.unwrap();
}
