//! `worker_state.next_run_at`, for schedules and for slow rows.

use std::time::SystemTime;

use pgfleet::{Kind, Resume, RetryAfter, RetryPolicy, SetPollRate, Suspend, Tick, Wake};

use super::*;

const HOUR: Duration = Duration::from_secs(3600);

async fn next_run(sql: &Client, key: &str) -> Option<SystemTime> {
    value(sql, &format!("SELECT next_run_at FROM pgfleet.worker_state WHERE key = '{key}'")).await
}

/// Waits until the row's next run is this many hours away, to the nearest hour.
async fn runs_in_hours(sql: &Client, key: &str, hours: i32) {
    let away = format!(
        "SELECT round(extract(epoch FROM next_run_at - now()) / 3600)::integer
         FROM pgfleet.worker_state WHERE key = '{key}'"
    );
    let away = async || value::<Option<i32>>(sql, &away).await;
    eventually_eq(&format!("the hours until {key} runs"), away, Some(hours)).await;
}

fn at(time: &str) -> Option<SystemTime> {
    Some(time.parse::<jiff::Timestamp>().unwrap().try_into().unwrap())
}

#[tokio::test]
async fn a_schedule_shows_its_next_firing_only_while_that_is_true() {
    let (db, sql) = database().await;
    let claim = async |cron: &str| {
        let row = Declare::new("job", "x").config(serde_json::json!({"cron": cron}));
        TestInstance::claim(recording(Fleet::builder(db.url())), row).await.unwrap()
    };
    let change = async |columns: &str| {
        sql.batch_execute(&format!("UPDATE pgfleet.worker SET {columns}")).await.unwrap();
        next_run(&sql, "x").await
    };
    let mut instance = claim(" CRON_TZ=Asia/Tokyo  0 0 9 1 1 * 2999 ").await;
    assert_eq!(next_run(&sql, "x").await, None);
    instance.tick().await.unwrap();
    let first = at("2999-01-01T00:00Z");
    assert_eq!(next_run(&sql, "x").await, first);

    // A checkpoint that was edited by hand must not break the view.
    let mut stored = instance.checkpoint::<serde_json::Value>().await.unwrap().unwrap();
    let intact = stored.clone();
    for junk in [serde_json::json!("soon"), serde_json::json!(1e30)] {
        stored["due_at"] = junk;
        instance.set_checkpoint(&stored).await.unwrap();
        assert_eq!(next_run(&sql, "x").await, None);
    }
    instance.set_checkpoint(&intact).await.unwrap();
    instance.lose_claim().await.unwrap();

    assert_eq!(change(r#"config = config || '{"data": 1}'"#).await, first);
    assert_eq!(change("suspended = true").await, None);
    assert_eq!(change("suspended = false, target = 0").await, None);
    assert_eq!(change("target = 1").await, first);
    let mut instance = claim("0 0 0 1 1 * 2998").await;
    assert_eq!(next_run(&sql, "x").await, None);
    instance.tick().await.unwrap();
    assert_eq!(next_run(&sql, "x").await, at("2998-01-01T00:00Z"));
}

#[tokio::test]
async fn the_next_firing_is_stored_with_the_last_one() {
    let (db, sql) = database().await;
    let fleet = start(replica(db.url(), "a", LONG)).await;
    fleet.send(row("x", EVERY_SECOND, Missed::All)).await.unwrap();
    let gap =
        "SELECT next_run_at - (SELECT max(due) FROM fired) = '1 second' FROM pgfleet.worker_state";
    for count in 1..=2 {
        fires(&sql, count).await;
        assert!(value::<bool>(&sql, gap).await);
    }
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_failing_row_shows_its_retry() {
    let (db, sql) = database().await;
    let patient = |name| eager(name).tick_retry(RetryPolicy::new(HOUR * 2, HOUR * 2));
    let fail = |key: &str| -> Result<(), BoxError> {
        Err(if key == "told" { RetryAfter::new(HOUR * 5, "429").into() } else { "no".into() })
    };
    let fleet = replica(db.url(), "a", LONG)
        .worker(
            patient("job"),
            schedule::worker(move |firing| std::future::ready(fail(firing.key()))),
        )
        .worker_fn(patient("plain"), move |tick: Tick| std::future::ready(fail(tick.key())));
    let fleet = fleet.start().await.unwrap();
    let rows = [
        row("x", EVERY_SECOND, Missed::All),
        row("told", EVERY_SECOND, Missed::All),
        Declare::new("plain", "slow").poll_rate(HOUR / 60),
    ];
    fleet.send(Declare::many(rows)).await.unwrap();
    runs_in_hours(&sql, "told", 5).await;
    // The backoff has a random part.
    let backing_off =
        "(SELECT bool_and((next_run_at - now() BETWEEN '50 min' AND '2 hours') IS TRUE)
                        FROM pgfleet.worker_state WHERE key <> 'told')";
    until(&sql, backing_off).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_slow_row_shows_its_next_tick_and_other_rows_show_none() {
    let (db, sql) = database().await;
    let socket = Kind::new("socket").long_running().start_window(Duration::ZERO);
    let fleet = replica(db.url(), "a", LONG)
        .worker_fn(eager("plain"), async |_| Ok(()))
        .worker_fn(socket, async |_| Ok(()));
    let fleet = fleet.start().await.unwrap();
    let rows = [
        Declare::new("plain", "slow").poll_rate(HOUR),
        Declare::new("plain", "fast").poll_rate(FAST),
        Declare::new("socket", "socket").poll_rate(HOUR),
    ];
    fleet.send(Declare::many(rows)).await.unwrap();
    runs_in_hours(&sql, "slow", 1).await;
    assert_eq!((next_run(&sql, "fast").await, next_run(&sql, "socket").await), (None, None));

    // A wake brings an extra tick, and the holder keeps to its cadence.
    let slow = "FROM pgfleet.worker_state WHERE key = 'slow'";
    until(&sql, &format!("(SELECT last_run_at < now() - interval '2 s' {slow})")).await;
    fleet.send(Wake::new("plain", "slow")).await.unwrap();
    until(&sql, &format!("(SELECT next_run_at - last_run_at < '3599 s' {slow})")).await;

    fleet.send(SetPollRate::kind("plain", HOUR * 3)).await.unwrap();
    runs_in_hours(&sql, "slow", 3).await;
    runs_in_hours(&sql, "fast", 3).await;
    fleet.send(Suspend::new("plain", "slow")).await.unwrap();
    assert_eq!(next_run(&sql, "slow").await, None);
    fleet.send(Resume::new("plain", "slow")).await.unwrap();
    fleet.shutdown().await.unwrap();

    // The next holder will count from the last run.
    sql.batch_execute("UPDATE pgfleet.worker SET poll_rate = '7 hours'").await.unwrap();
    assert!(
        value::<bool>(&sql, &format!("SELECT next_run_at - last_run_at = '7 hours' {slow}")).await
    );
}

#[tokio::test]
async fn a_slow_row_whose_constructor_fails_shows_when_that_is_tried_again() {
    struct Idle;
    impl pgfleet::Worker for Idle {
        async fn tick(&mut self, _: Tick) -> Result<(), pgfleet::BoxError> {
            Ok(())
        }
    }
    let (db, sql) = database().await;
    let kind = Kind::new("job").tick_retry(RetryPolicy::new(HOUR * 2, HOUR * 2));
    let build = |_: pgfleet::Claimed<u32>| async { Ok(Idle) };
    let fleet = replica(db.url(), "a", LONG).worker(kind, build).start().await.unwrap();
    let daily = pgfleet::Declare::new("job", "x").poll_rate(HOUR * 24);
    fleet.send(daily.clone().config(1)).await.unwrap();
    runs_in_hours(&sql, "x", 24).await;
    fleet.send(daily.clone().config("no number")).await.unwrap();
    runs_in_hours(&sql, "x", 2).await;
    fleet.send(daily.config(2)).await.unwrap();
    runs_in_hours(&sql, "x", 24).await;
}
