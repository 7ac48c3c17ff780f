//! The bounds on what is stored of runs and timings.

use std::time::Duration;

use pgfleet::inspect::TopQuery;
use pgfleet::testing::TestInstance;
use pgfleet::{Declare, Remove, Tick};
use serde_json::{Value, json};
use tokio_postgres::Client;

use super::observer;
use crate::support::db::TestDb;
use crate::support::fleet::{replica, value};
use crate::support::incident::Upstream;
use crate::support::wait::eventually_eq;

async fn hold(db: &TestDb) -> TestInstance {
    let builder = Upstream::broken().replica(db.url(), "web-1");
    TestInstance::claim(builder, Declare::new("sync", "x")).await.unwrap()
}

/// Entry `number` began `1000 - number` seconds ago, and took that many microseconds.
fn entry(number: u64, outcome: &str, count: u64) -> Value {
    let ago = (1000 - number) * 1_000_000;
    json!({ "number": number, "outcome": outcome, "count": count, "first_ago": ago, "ago": ago, "micros": number })
}

async fn report(sql: &Client, sequence: u64, runs: impl IntoIterator<Item = Value>) {
    let token: i64 = value(sql, "SELECT token FROM pgfleet.instance WHERE key = 'x'").await;
    let (successes, mut incidents): (Vec<_>, Vec<_>) =
        runs.into_iter().partition(|run| run["outcome"] == "succeeded");
    for incident in &mut incidents {
        (incident["token"], incident["sequence"]) = (token.into(), sequence.into());
    }
    let report = "
        SELECT pgfleet._report(ARRAY[$1::bigint], '{}', '{}', '{}', '{}', '{}', '{}', '{}', '{}', array_agg(1), array_agg(turn::integer),
                               array_agg(number), array_agg(ago), array_agg(micros), '{}', '{}', $3)
        FROM ROWS FROM (jsonb_to_recordset($2) AS (number bigint, ago bigint, micros bigint))
            WITH ORDINALITY AS run (number, ago, micros, turn)";
    sql.execute(report, &[&token, &json!(successes), &json!(incidents)]).await.unwrap();
}

async fn kept(sql: &Client, outcome: &str) -> Vec<i32> {
    let numbers = "(extract(epoch FROM duration) * 1000000)::integer";
    value(sql, &format!("SELECT ARRAY(SELECT {numbers} FROM pgfleet.run WHERE outcome = '{outcome}' ORDER BY at)")).await
}

#[tokio::test]
async fn a_row_keeps_its_last_50_incidents_and_20_successes_and_neither_crowds_out_the_other() {
    let db = TestDb::new().await;
    let (_held, sql) = (hold(&db).await, db.client().await);
    for (outcome, first) in [("failed", 0), ("succeeded", 100)] {
        for batch in 0..10 {
            let numbers = (0..8).map(|offset| first + batch * 8 + offset);
            report(&sql, first + batch, numbers.map(|number| entry(number, outcome, 1))).await;
        }
    }
    assert_eq!(kept(&sql, "failed").await, Vec::from_iter(30..80));
    assert_eq!(kept(&sql, "succeeded").await, Vec::from_iter(160..180));
}

#[tokio::test]
async fn a_report_that_is_repeated_or_late_adds_nothing() {
    let db = TestDb::new().await;
    let (_held, sql) = (hold(&db).await, db.client().await);
    for (sequence, count) in [(1, 1), (3, 7), (3, 7), (2, 4)] {
        report(&sql, sequence, [entry(1, "succeeded", 1), entry(2, "failed", count)]).await;
    }
    let counts: Vec<i64> =
        value(&sql, "SELECT ARRAY(SELECT count FROM pgfleet.run ORDER BY at)").await;
    assert_eq!(counts, [1, 7]);
    for numbers in [3..6, 3..8, 4..7] {
        report(&sql, 4, numbers.map(|number| entry(number, "succeeded", 1))).await;
    }
    assert_eq!(kept(&sql, "succeeded").await, [1, 3, 4, 5, 6, 7]);
}

#[tokio::test]
async fn idle_kinds_share_one_stored_entry_and_each_shows_in_the_view() {
    let db = TestDb::new().await;
    let (kinds, sql) = (["a", "b", "c", "busy"], db.client().await);
    let builder = replica(db.url(), "web-1", Duration::from_secs(6));
    let builder = kinds
        .iter()
        .fold(builder, |builder, &kind| builder.worker_fn(kind, async |_: Tick| Ok(())));
    let fleet = builder.start().await.unwrap();
    for (kind, key) in [("a", "1"), ("a", "2"), ("b", "1"), ("c", "1")] {
        fleet.send(Declare::new(kind, key).poll_rate(Duration::from_secs(3600))).await.unwrap();
    }
    fleet.send(Declare::new("busy", "1").poll_rate(Duration::from_millis(50))).await.unwrap();
    let latest = "
        SELECT concat_ws(' in ', string_agg(concat_ws(' ', kind, instances, (passes > 0)::text), ', ' ORDER BY kind),
                         (SELECT count(*) FROM pgfleet.kind_summary WHERE at = max(a.at)))
        FROM pgfleet.activity a WHERE at = (SELECT max(at) FROM pgfleet.activity)";
    let expected = "a 2 false, b 1 false, busy 1 true, c 1 false in 2";
    eventually_eq("the last summary", async || value::<String>(&sql, latest).await, expected).await;
    fleet.shutdown().await.unwrap();
}

const SUMMARIES: &str = "
    INSERT INTO pgfleet.kind_summary
    SELECT now() - step * interval '10 seconds', 1, 10000000, 5, 0, 50, 1, 5000000, 300000, 2500000, 100000, 9000,
           'sync', 'gone', '{}', '{}', '{}', '{}', '{}'
    FROM generate_series(0, 400) step";

#[tokio::test]
async fn the_sweep_takes_old_timings_old_incidents_and_all_of_a_removed_row() {
    let (db, fleet) = observer().await;
    let (held, sql) = (hold(&db).await, db.client().await);
    report(&sql, 1, [entry(1, "failed", 1), entry(2, "failed", 1), entry(3, "succeeded", 1)]).await;
    let age = "UPDATE pgfleet.incident SET at = now() - interval '31 days' WHERE number = 1";
    sql.batch_execute(&format!("{age}; {SUMMARIES}; SELECT pgfleet._sweep_records(1000)"))
        .await
        .unwrap();
    assert_eq!(kept(&sql, "failed").await, [2]);
    let oldest = "SELECT now() - min(at) BETWEEN '1 hour' AND '63 minutes' FROM pgfleet.activity";
    assert!(value::<bool>(&sql, oldest).await);

    held.lose_claim().await.unwrap();
    fleet.send(Remove::new("sync", "x")).await.unwrap();
    sql.batch_execute(SUMMARIES).await.unwrap();
    let round = "UPDATE pgfleet.horizon SET marked_at = '2000-01-01'; SELECT pgfleet._tidy(0)";
    sql.batch_execute(round).await.unwrap();
    let is_gone =
        "SELECT NOT EXISTS (TABLE pgfleet.incident) AND NOT EXISTS (TABLE pgfleet.recent_success)";
    assert!(value::<bool>(&sql, is_gone).await && value::<bool>(&sql, oldest).await);
}

#[tokio::test]
async fn summaries_add_up_to_rates_and_to_sixty_whole_minutes() {
    let (db, fleet) = observer().await;
    db.client().await.batch_execute(SUMMARIES).await.unwrap();
    let top = fleet.inspect().top(&TopQuery::new()).await.unwrap();
    assert!(top.replicas.is_empty(), "that replica has gone");
    let minutes = fleet.inspect().last_hour(&TopQuery::new()).await.unwrap();
    assert!(
        minutes.len() == 60 && minutes.iter().all(|minute| minute.timings.failures == 6),
        "{minutes:?}"
    );
    for timings in minutes.iter().map(|minute| &minute.timings).chain([&top.kinds[0].timings]) {
        let rates =
            [timings.passes_per_second - 5.0, timings.threads - 0.25, timings.concurrency - 0.5];
        assert!(rates.iter().all(|error| error.abs() < 1e-6), "{timings:?}");
        let times = [
            timings.mean_duration,
            timings.max_duration,
            timings.mean_lateness,
            timings.max_lateness,
        ];
        assert_eq!(times, [100, 300, 2, 9].map(Duration::from_millis));
    }
}
