//! `status`, `check` and the listings.

use std::process::Stdio;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{migrated, syncing};
use crate::support::cli::{command, fails, json, ok, run};
use crate::support::fleet::holds;
use crate::support::proxy::Proxy;
use crate::support::wait::{eventually, eventually_eq, within};

/// One field of each object that a listing prints.
async fn column(url: &str, line: &str, field: &str) -> Value {
    json(url, line).await.as_array().unwrap().iter().map(|object| object[field].clone()).collect()
}

#[tokio::test]
async fn workers_json_has_the_public_columns_and_the_state() {
    let db = migrated().await;
    let url = db.url();
    assert_eq!(json(url, "workers").await, json!([]));
    let config = r#"{"id":123456789012345678901234567890}"#;
    let flags = format!("--poll-rate 1500ms --target no-limit --scope eu --config {config}");
    ok(url, &format!("declare sync acme {flags}")).await;
    assert!(ok(url, "workers --json").await.contains("123456789012345678901234567890"));

    let mut worker = json(url, "workers").await[0].take();
    let worker = worker.as_object_mut().unwrap();
    for time in ["since", "configured_at"] {
        worker.remove(time).unwrap().as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    }
    assert!(worker.remove("config").unwrap().is_object());
    let expected = json!({
        "kind": "sync", "key": "acme", "scope": "eu", "poll_rate": 1.5, "target": null,
        "suspended": false, "suspended_reason": null, "state": "unserved", "holders": [],
        "failures": 0, "last_error": null, "last_error_at": null, "retry_at": null,
        "last_run_at": null, "requires": {}, "weight": 1, "wait_reason": "no_replica",
        "next_run_at": null, "stuck_since": null, "stuck_in": null, "schedule": null,
    });
    assert_eq!(Some(&*worker), expected.as_object());
}

#[tokio::test]
async fn status_puts_what_is_wrong_first_and_the_listings_filter() {
    let db = migrated().await;
    let url = db.url();
    for row in ["sync bad", "sync good --scope eu/orders", "mail x --scope europe"] {
        ok(url, &format!("declare {row}")).await;
    }
    let fleet = syncing(&db, "web-1").await;
    holds(&fleet, &["bad", "good"]).await;
    let states = json!(["unserved", "failing", "running"]);
    eventually_eq("the states", async || column(url, "workers", "state").await, states).await;

    let status = ok(url, "status").await;
    let at = |text| status.find(text).unwrap_or_else(|| panic!("no {text:?} in:\n{status}"));
    assert!(at("PROBLEM: 2 things are wrong; 2 of 3 rows") < at("the API said no"));
    assert!(at("no live replica runs its kind") < at("████████████████ 100%"));
    let summary = json(url, "status").await;
    assert_eq!((&summary["rows"], &summary["problem_rows"]), (&json!(3), &json!(2)));
    assert_eq!(summary["kinds"][1]["failing"], 1);

    for (line, keys) in [
        ("workers --kind sync", json!(["bad", "good"])),
        ("workers --state failing,unserved", json!(["x", "bad"])),
        ("workers --scope eu", json!(["good"])),
        ("workers --replica web-1 --key-prefix g", json!(["good"])),
        ("workers --key-prefix %", json!([])),
        ("workers --limit 1", json!(["x"])),
        ("instances --replica web-1 --key bad", json!(["bad"])),
        ("instances --replica web-2", json!([])),
    ] {
        assert_eq!(column(url, line, "key").await, keys, "{line}");
    }
    fails(url, "workers --limit 1", 0, "there are more").await;
    assert_eq!(column(url, "replicas --kind sync --state active", "instances").await, json!([2]));
    assert_eq!(json(url, "replicas --kind mail").await, json!([]));
    assert!(ok(url, "instances").await.contains("the API said no"));

    fleet.shutdown().await.unwrap();
    for (line, events) in [
        ("history --key good --since 1h", json!(["claimed", "released"])),
        ("history --key good --limit 1", json!(["released"])),
        ("history --event claimed --replica web-1", json!(["claimed", "claimed"])),
        ("history --since 0s", json!([])),
    ] {
        assert_eq!(column(url, line, "event").await, events, "{line}");
    }
    assert!(ok(url, "history").await.contains("shutdown"));
}

#[tokio::test]
async fn check_tells_a_problem_from_not_knowing_and_allows_a_grace() {
    let db = migrated().await;
    let url = db.url();
    let code = async |line| run(url, line).await.code;
    assert_eq!(code("check").await, 0);
    assert_eq!(code("check --kind mistyped").await, 1);
    fails(url, "check --schema absent", 3, "pgfleet migrate").await;

    ok(url, "declare sync good").await;
    assert_eq!((code("check").await, code("check --grace 1h").await), (1, 0));
    let age = "UPDATE pgfleet.worker SET switched_at = now() - interval '2 hours'";
    db.client().await.batch_execute(age).await.unwrap();
    assert_eq!(code("check --grace 1h").await, 1);

    let fleet = syncing(&db, "web-1").await;
    holds(&fleet, &["good"]).await;
    assert_eq!(ok(url, "check").await, "OK: 1 of 1 row running\n");
    ok(url, "declare sync bad").await;
    let failing = |ran: &crate::support::cli::Ran| ran.out.contains("the API said no");
    assert_eq!(eventually("a failure", async || run(url, "check").await, failing).await.code, 1);
    ok(url, "suspend sync bad").await;
    assert_eq!(code("check").await, 0);

    // An old row that has just been released is in a handoff.
    fleet.shutdown().await.unwrap();
    assert_eq!((code("check").await, code("check --grace 1h").await), (1, 0));
}

#[tokio::test]
async fn watching_rides_out_an_outage_and_ends_with_its_reader() {
    let db = migrated().await;
    let proxy = Proxy::start(db.port());
    let args = ["status", "--watch", "--json", "--interval", "50ms"];
    let mut watch = command(&db.url_via(proxy.port()), &args);
    let mut watch = watch.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut frames = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut errors = BufReader::new(watch.stderr.take().unwrap()).lines();
    let mut rows = async || {
        let frame = frames.next_line().await.unwrap().unwrap();
        serde_json::from_str::<Value>(&frame).unwrap()["rows"].clone()
    };
    eventually_eq("the rows", &mut rows, 0).await;

    proxy.all().refuse();
    proxy.all().cut_open();
    let error = within("an error", errors.next_line()).await.unwrap().unwrap();
    assert!(error.contains("unavailable"), "{error}");
    ok(db.url(), "declare sync acme").await;
    proxy.heal();
    eventually_eq("the rows", &mut rows, 1).await;

    drop(frames);
    assert!(within("the watch to end", watch.wait()).await.unwrap().success());
}
