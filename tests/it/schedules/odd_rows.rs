//! Rows with a misleading expression, an old zone name or a time that is no date.

use tracing::Level;

use super::*;
use crate::processes::process::{self, Process, say};
use crate::support::logs::{Event, Logs};
use crate::support::wait::within;

/// The warnings of a replica that has run a row for each of these expressions.
async fn warnings(crons: impl IntoIterator<Item = String>) -> Vec<Event> {
    let ((db, sql), logs) = (database().await, Logs::capture());
    let rows: Vec<_> = (crons.into_iter().enumerate())
        .map(|(key, cron)| row(&key.to_string(), &cron, Missed::Skip).poll_rate(LONG))
        .collect();
    let count = i64::try_from(rows.len()).unwrap();
    declare_earlier(&db, "0", rows).await;
    let fleet = start(replica(db.url(), "a", LONG)).await;
    let saved = async || value::<i64>(&sql, "SELECT count(*) FROM pgfleet.checkpoint").await;
    eventually_eq("checkpoints", saved, count).await;
    fleet.shutdown().await.unwrap();
    let mut warnings = logs.at_least(Level::WARN);
    warnings.retain(|event| event.target.starts_with("pgfleet::schedule"));
    warnings
}

#[tokio::test]
async fn rows_that_share_a_misleading_field_give_one_warning_that_says_what_it_does() {
    let odd =
        (0..24).flat_map(|hour| [format!("*/90 {hour} * * *"), format!("0 0 {hour} ? * 2-6")]);
    let plain = ["*/15 * * * *", "*/60 * * * *", "0 9 * * 2-6", "0 0 9 * * 2", "0 0 9 ? * MON#2"];
    let warnings = warnings(odd.chain(plain.map(String::from))).await;
    assert_eq!(warnings.len(), 2, "{warnings:#?}");
    for part in ["only minute 0 of each hour", "2 is Tuesday and 6 is Saturday"] {
        let warning = warnings.iter().find(|warning| warning.message.contains(part)).expect(part);
        assert!(warning.field("key").is_some());
    }
}

#[tokio::test]
async fn warnings_about_different_expressions_stop_at_a_limit() {
    let warnings = warnings((61..121).map(|step| format!("*/{step} * * * *"))).await;
    assert_eq!(warnings.len(), 21);
    assert_eq!(warnings.iter().filter(|event| event.message.contains("not logged")).count(), 1);
}

#[tokio::test]
async fn a_schedule_whose_years_were_over_when_it_was_declared_is_warned_of() {
    let warnings = warnings(["0 0 0 1 1 * 2020".to_owned()]).await;
    assert!(matches!(&warnings[..], [one] if one.message.contains("never fire")), "{warnings:?}");
}

#[tokio::test]
async fn a_configured_at_that_is_no_date_fails_that_row_alone_until_it_is_set() {
    let (db, sql) = database().await;
    let odd = ["infinity", "-infinity", "20000-01-01"];
    let keys = odd.into_iter().chain(["good"]);
    declare_earlier(&db, "0", keys.map(|key| row(key, EVERY_SECOND, Missed::Latest))).await;
    let spoil = "UPDATE pgfleet.worker SET configured_at = key::timestamptz
                 WHERE kind = 'job' AND key <> 'good'";
    sql.batch_execute(spoil).await.unwrap();
    let fleet = start(replica(db.url(), "a", LONG)).await;
    fires(&sql, 1).await;
    for key in odd {
        let error = fails_with(&sql, key, "configured_at").await;
        assert!(error.contains(key) && error.contains("now()"), "{error}");
    }

    sql.batch_execute("UPDATE pgfleet.worker SET configured_at = now()").await.unwrap();
    let fired = async || value::<i64>(&sql, "SELECT count(DISTINCT key) FROM fired").await;
    eventually_eq("the rows that fired", fired, 4).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_zone_that_the_system_lacks_comes_from_the_compiled_in_copy() {
    if let Some(zones) = process::role::<Vec<String>>().unwrap() {
        let midnight = |zone: &String| {
            let schedule = Schedule::new("@daily").unwrap().time_zone(zone).ok()?;
            Some(schedule.next_after("2026-01-01T12:00Z".parse().unwrap())?.to_string())
        };
        say(&zones.iter().map(midnight).collect::<Vec<_>>());
        std::process::exit(0);
    }
    // The system has one zone, in the first version of the TZif format: always UTC, named "ONE".
    let system = tempfile::tempdir().unwrap();
    let counts = [0, 0, 0, 0, 1, 4].map(u32::to_be_bytes).concat();
    let zone = [b"TZif".as_slice(), &[0; 16], &counts, &[0; 6], b"ONE\0"].concat();
    std::fs::write(system.path().join("Only"), zone).unwrap();

    let mut command = process::again(&["Only", "Asia/Calcutta", "US/Central"]).unwrap();
    let entry = "schedules::odd_rows::a_zone_that_the_system_lacks_comes_from_the_compiled_in_copy";
    command.args(["--exact", entry, "--nocapture"]).env("TZDIR", system.path());
    let mut child = Process::<Vec<Option<String>>>::spawn(command).unwrap();
    let midnights = within("the child's answer", child.hear()).await.unwrap();
    let expected = ["2026-01-02T00:00:00Z", "2026-01-01T18:30:00Z", "2026-01-02T06:00:00Z"];
    assert_eq!(midnights, expected.map(|time| Some(time.to_owned())));
}
