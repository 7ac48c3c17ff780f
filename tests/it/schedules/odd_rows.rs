//! Rows with an old zone name, a time that is no date, or text that is not UTF-8.

use super::*;
use crate::processes::process::{self, Process, say};
use crate::support::db::connect;
use crate::support::wait::within;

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

#[tokio::test]
async fn a_row_whose_expression_was_not_utf8_runs_once_that_is_corrected() {
    let db = TestDb::new().await;
    let create =
        format!("CREATE DATABASE {}_ascii ENCODING SQL_ASCII TEMPLATE template0", db.name());
    db.client().await.batch_execute(&create).await.unwrap();
    let url = format!("{}_ascii", db.url());
    let correct = format!(
        r#"INSERT INTO pgfleet.worker (kind, key, config) VALUES ('job', 'x', E'{{"cron": "0\xa02 * * *"}}');
           UPDATE pgfleet.worker SET config = '{{"cron": "{NEVER}"}}' WHERE kind = 'job'"#
    );
    let script = pgfleet::migration_sql("pgfleet").unwrap() + &correct;
    connect(&url).await.batch_execute(&script).await.unwrap();
    let claim = TestInstance::claim(recording(Fleet::builder(url)), Declare::new("job", "x"));
    claim.await.unwrap().tick().await.unwrap();
}
