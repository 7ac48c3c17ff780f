//! The app's own settings in a schedule's config.

use std::sync::{Arc, Mutex};

use pgfleet::Fire;
use serde::{Deserialize, Serialize};

use super::*;

/// What a handler reads as a `T` from this config, which goes through the database as text.
async fn read<T>(db: &TestDb, key: &str, config: impl Serialize) -> Result<T, String>
where
    T: serde::de::DeserializeOwned + Send + 'static,
{
    let seen = Arc::new(Mutex::new(None));
    let keep = seen.clone();
    let worker = schedule::worker(move |firing| {
        assert!(!format!("{firing:?}").contains("hunter2"));
        *keep.lock().unwrap() = Some(firing.data::<T>().map_err(|error| error.to_string()));
        async { Ok(()) }
    });
    let builder = Fleet::builder(db.url()).worker("job", worker);
    let row = Declare::new("job", key).config(config);
    let mut instance = TestInstance::claim(builder, row).await.unwrap();
    db.client().await.execute("SELECT pgfleet.fire('job', $1)", &[&key]).await.unwrap();
    instance.tick().await.unwrap();
    seen.lock().unwrap().take().expect("the handler ran")
}

#[tokio::test]
async fn data_arrives_typed_with_no_number_rounded() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Numbers(u128, i64, Vec<f64>);
    let db = TestDb::new().await;
    let numbers =
        Numbers(u128::MAX, i64::MIN, vec![0.1 + 0.2, 1.2345678901234567e300, 5e-324, f64::MAX]);
    let schedule = Schedule::new(NEVER).unwrap().data(&numbers).unwrap();
    assert_eq!(read(&db, "typed", schedule).await, Ok(numbers));

    let digits = "0.123456789012345678901234567890";
    let config = format!(r#"{{"cron": "{NEVER}", "data": {digits}}}"#);
    let config = serde_json::value::RawValue::from_string(config).unwrap();
    assert_eq!(read::<String>(&db, "text", config).await.unwrap(), digits);
}

#[tokio::test]
async fn missing_data_is_none_and_wrong_data_is_an_error_that_quotes_no_value() {
    #[derive(Debug, Deserialize)]
    struct Optional {
        port: Option<u16>,
    }
    let db = TestDb::new().await;
    let plain = || Schedule::new(NEVER).unwrap();
    assert_eq!(read::<Option<u8>>(&db, "none", plain()).await, Ok(None));
    assert_eq!(read::<Optional>(&db, "defaults", plain()).await.unwrap().port, None);
    assert!(read::<u8>(&db, "needed", plain()).await.unwrap_err().contains("has no `data`"));

    let wrong = plain().data(serde_json::json!({"port": "hunter2"})).unwrap();
    let error = read::<Optional>(&db, "wrong", wrong).await.unwrap_err();
    assert!(error.contains("expected u16") && !error.contains("hunter2"), "{error}");
}

#[tokio::test]
async fn changing_the_data_of_a_running_schedule_loses_and_repeats_no_firing() {
    let (db, sql) = database().await;
    let fleet = start(replica(db.url(), "a", LONG)).await;
    for version in 0..3 {
        let schedule = Schedule::new(EVERY_SECOND).unwrap().missed(Missed::All);
        let config = schedule.data(version).unwrap();
        fleet.send(Declare::new("job", "x").poll_rate(FAST).config(config)).await.unwrap();
        until(&sql, &format!("EXISTS (SELECT FROM fired WHERE data = {version})")).await;
    }
    fleet.shutdown().await.unwrap();
    assert_each_second_once(&sql).await;
}

#[tokio::test]
async fn changing_the_data_before_any_replica_has_run_the_row_loses_no_firing() {
    let (db, sql) = database().await;
    let cron = hourly(&sql).await;
    let rows = [row("data", &cron, Missed::All)];
    declare_earlier(&db, "3 hours", rows).await;
    let change = r#"
        UPDATE pgfleet.worker SET config = config || '{"data": 1}';
        UPDATE pgfleet.worker SET config = config - 'time_zone' || '{"data": 2}'"#;
    sql.batch_execute(change).await.unwrap();
    let fleet = start(replica(db.url(), "a", LONG)).await;
    until(&sql, "(SELECT count(*) = 1 FROM pgfleet.checkpoint)").await;
    ticks_pass(&fleet, 2).await;
    fleet.shutdown().await.unwrap();
    assert_eq!(hours_ago(&sql, "data").await, [2, 1, 0]);
}

#[tokio::test]
async fn a_firing_that_was_requested_with_new_data_never_gets_the_old() {
    let (db, sql) = database().await;
    let config = |version: i32| {
        Declare::new("job", "x").config(Schedule::new(NEVER).unwrap().data(version).unwrap())
    };
    let builder = recording(Fleet::builder(db.url()));
    // This instance never hears of the change, like one whose replica has not listed it yet.
    let mut behind = TestInstance::claim(builder, config(1)).await.unwrap();
    let control = Fleet::builder(db.url()).start().await.unwrap();
    control.send(config(2)).await.unwrap();
    control.send(Fire::new("job", "x")).await.unwrap();
    behind.tick().await.unwrap();
    behind.lose_claim().await.unwrap();

    let fleet = start(replica(db.url(), "a", LONG)).await;
    fires(&sql, 1).await;
    fleet.shutdown().await.unwrap();
    assert_eq!(value::<i32>(&sql, "SELECT data FROM fired").await, 2);
}
