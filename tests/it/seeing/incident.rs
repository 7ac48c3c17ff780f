//! The questions of whoever is on call, asked of real replicas through the command.

use std::future::pending;
use std::time::Duration;

use pgfleet::inspect::TopQuery;
use pgfleet::{BoxError, Claimed, Declare, Kind, MANAGER_KIND, Suspend, Tick, Worker};
use serde_json::{Value, json};

use super::observer;
use crate::support::cli::{json, ok, run};
use crate::support::fleet::{LONG, replica, value};
use crate::support::holder::until;
use crate::support::incident::{Upstream, declare};
use crate::support::wait::eventually;

const IS_STUCK: &str = "SELECT bool_or(stuck_since IS NOT NULL) FROM pgfleet.worker_state";

#[tokio::test]
async fn a_hung_row_fails_check_until_its_pass_ends() {
    let ((db, fleet), upstream) = (observer().await, Upstream::broken());
    let (url, sql) = (db.url(), db.client().await);
    declare(&fleet, &["hung", "well"]).await;
    let _holder = upstream.replica(url, "web-1").start().await.unwrap();
    until(&sql, IS_STUCK).await;

    let check = run(url, "check").await;
    assert!(
        check.code == 1 && check.out.starts_with("PROBLEM: 1 row of sync has been stuck for"),
        "{check:?}"
    );
    assert!(ok(url, "status").await.contains("its pass has run for"));
    assert_eq!(run(url, "check --grace 1h").await.code, 0);
    let stuck = json(url, "workers --stuck").await;
    assert_eq!(
        (&stuck[0]["key"], &stuck[0]["stuck_in"], &stuck[1]),
        (&json!("hung"), &json!("pass"), &Value::Null)
    );
    assert!(json(url, "instances --key hung").await[0]["stuck_since"].is_string());

    upstream.stop_hanging();
    until(&sql, &format!("NOT ({IS_STUCK})")).await;
    assert_eq!(run(url, "check").await.code, 0);
    let runs = json(url, "runs --kind sync --key hung").await;
    assert!(runs[0]["outcome"] == "stuck" && runs[0]["duration"].as_f64() >= Some(3.0), "{runs}");
}

#[tokio::test]
async fn a_hung_constructor_is_stuck_only_while_its_holder_lives() {
    struct Never;
    impl Worker for Never {
        async fn tick(&mut self, _: Tick) -> Result<(), BoxError> {
            Ok(())
        }
    }
    let (db, fleet) = observer().await;
    let sql = db.client().await;
    fleet.send(Declare::new("sync", "x")).await.unwrap();
    let kind = Kind::new("sync").overlong_after(Duration::from_millis(100));
    let build = |_: Claimed<Value>| pending::<Result<Never, BoxError>>();
    let _holder = replica(db.url(), "web-1", LONG).worker(kind, build).start().await.unwrap();
    until(&sql, "SELECT stuck_in = 'constructor' FROM pgfleet.worker_state").await;
    assert!(run(db.url(), "check").await.out.contains("its constructor has run for"));

    sql.batch_execute("BEGIN; UPDATE pgfleet.lease SET expires_at = now()").await.unwrap();
    assert!(!value::<bool>(&sql, IS_STUCK).await);
}

#[tokio::test]
async fn check_can_overlook_a_row_that_obeys_retry_after_and_no_other() {
    let ((db, fleet), upstream) = (observer().await, Upstream::broken());
    let (url, sql) = (db.url(), db.client().await);
    declare(&fleet, &["limited"]).await;
    let _holder = upstream.replica(url, "web-1").start().await.unwrap();
    until(&sql, "SELECT state = 'failing' FROM pgfleet.worker_state").await;
    assert_eq!(run(url, "check").await.code, 1);
    assert!(ok(url, "check --allow-retry-after").await.contains("1 waiting to retry"));

    declare(&fleet, &["failing"]).await;
    until(&sql, "SELECT bool_and(state = 'failing') FROM pgfleet.worker_state").await;
    let check = run(url, "check --allow-retry-after").await;
    assert!(check.code == 1 && check.out.contains("1 of 2 rows"), "{check:?}");
    assert_eq!(json(url, "runs --limit 1").await[0]["key"], "failing", "the latest of any row");
    assert!(json(url, "workers --key failing").await[0]["next_run_at"].is_string());

    // Its next try is still an hour away, but it is no longer the error that holds it back.
    let long_past = "UPDATE pgfleet.slot SET retry_at = now() - interval '6 minutes' WHERE retry_at IS NOT NULL";
    sql.batch_execute(long_past).await.unwrap();
    assert!(run(url, "check --allow-retry-after").await.out.contains("2 of 2 rows"));
}

#[tokio::test]
async fn the_500_is_still_there_after_a_403_and_a_recovery() {
    let ((db, fleet), upstream) = (observer().await, Upstream::broken());
    let (url, sql) = (db.url(), db.client().await);
    declare(&fleet, &["failing"]).await;
    let _holder = upstream.replica(url, "web-1").start().await.unwrap();
    for (seen, next) in
        [("count > 2", 403), ("error LIKE '%403'", 200), ("outcome = 'recovered'", 200)]
    {
        until(&sql, &format!("SELECT bool_or({seen}) FROM pgfleet.run")).await;
        upstream.answer_with(next);
    }
    let runs = json(url, "runs --kind sync --key failing").await;
    let told: Vec<_> = runs
        .as_array()
        .unwrap()
        .iter()
        .map(|run| json!([run["outcome"], run["error"], run["replica"]]))
        .collect();
    let expected = json!([
        ["failed", "the API answered 500", "web-1"],
        ["failed", "the API answered 403", "web-1"],
        ["recovered", null, "web-1"]
    ]);
    assert_eq!(json!(told), expected);
    assert_eq!(json(url, "runs sync failing --limit 1").await[0]["outcome"], "recovered");
    assert!(ok(url, "runs").await.contains("the API answered 500"));
    let listing = ok(url, "workers --kind sync --key failing").await;
    assert!(listing.contains("running") && listing.contains("the API answered 403"), "{listing}");
}

#[tokio::test]
async fn top_names_the_slow_row_the_costly_row_and_the_hot_replica() {
    let ((db, fleet), upstream) = (observer().await, Upstream::broken());
    let url = db.url();
    assert_eq!(json(url, "top").await["slowest"], json!([]));
    let mut holders = Vec::new();
    for (name, keys) in [("cool", &["slow", "failing"][..]), ("hot", &["costly"])] {
        declare(&fleet, keys).await;
        for key in keys {
            fleet.send(Declare::new("sync", *key).requires([("host", name)])).await.unwrap();
        }
        holders.push(upstream.replica(url, name).label("host", name));
    }
    let _holders =
        futures_util::future::try_join_all(holders.into_iter().map(|holder| holder.start()))
            .await
            .unwrap();

    let is_clear = |top: &Value| {
        (&top["slowest"][0]["key"], &top["costliest"][0]["key"])
            == (&json!("slow"), &json!("costly"))
            && (&top["replicas"][0]["name"], &top["replicas"][1]["name"])
                == (&json!("hot"), &json!("cool"))
    };
    let top = eventually("the summaries", async || json(url, "top").await, is_clear).await;
    assert!(top["slowest"][0]["max_duration"].as_f64() >= Some(1.2), "{top}");
    assert_eq!(top["replicas"][0]["timings"]["failures"], 0);
    assert!(top["replicas"][1]["timings"]["failures"].as_u64() > Some(0), "{top}");
    assert_eq!(
        (&top["kinds"][0]["kind"], &top["kinds"][0]["instances"]),
        (&json!("sync"), &json!(3))
    );
    assert_eq!(json(url, "top --replica hot").await["slowest"][0]["key"], "costly");
    assert_eq!(json(url, "top --kind other").await["kinds"], json!([]));
    assert!(ok(url, "top --kind other").await.contains("no timings match"));
    let table = ok(url, "top").await;
    assert!(["slow", "costly", "hot"].iter().all(|word| table.contains(word)), "{table}");
    let minutes = fleet.inspect().last_hour(&TopQuery::new()).await.unwrap();
    assert!(minutes.iter().any(|minute| minute.timings.failures > 0), "{minutes:?}");
}

#[tokio::test]
async fn each_run_of_a_slow_row_and_of_a_schedule_has_its_duration() {
    let (db, fleet) = observer().await;
    let mut builder = Upstream::broken().replica(db.url(), "web-1");
    let mut rows = vec![Declare::new("sync", "slow").poll_rate(Duration::from_secs(60))];
    #[cfg(feature = "schedule")]
    {
        let report = |_| async {
            tokio::time::sleep(Duration::from_millis(1200)).await;
            Ok(())
        };
        builder = builder.worker("report", pgfleet::schedule::worker(report));
        rows.push(Declare::new("report", "x").config(json!({ "cron": "* * * * * *" })));
    }
    let count = fleet.send(Declare::many(rows)).await.unwrap();
    let _holder = builder.start().await.unwrap();
    let sql = db.client().await;
    until(&sql, &format!("SELECT count(DISTINCT kind) = {count} FROM pgfleet.run")).await;
    let all_timed =
        "SELECT bool_and(outcome = 'succeeded' AND duration >= '1.2 s') FROM pgfleet.run";
    assert!(value::<bool>(&sql, all_timed).await);
}

#[tokio::test]
async fn status_says_that_a_manager_row_is_suspended() {
    let (db, fleet) = observer().await;
    let _holder = Upstream::broken().replica(db.url(), "web-1").start().await.unwrap();
    fleet.send(Suspend::new(MANAGER_KIND, "").reason("restore")).await.unwrap();
    let status = ok(db.url(), "status").await;
    assert!(
        status.contains("the manager row of the root scope has been suspended")
            && status.contains("(restore)"),
        "{status}"
    );
    assert_eq!(json(db.url(), "status").await["suspended_managers"][0]["reason"], "restore");
}
