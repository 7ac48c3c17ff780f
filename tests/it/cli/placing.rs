//! Labels, weights, ceilings and `move`.

use pgfleet::{Builder, Fleet, Kind, Tick};
use serde_json::json;

use super::{migrated, syncing};
use crate::support::cli::{fails, json, ok, run};
use crate::support::fleet::{LONG, holds, replica};
use crate::support::proxy::Proxy;
use crate::support::wait::eventually_eq;

async fn with_ceiling(builder: Builder, weight: u64) -> Fleet {
    let kind = Kind::new("sync").max_weight(weight);
    builder.worker_fn(kind, async |_: Tick| Ok(())).start().await.unwrap()
}

fn assert_shows(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}

#[tokio::test]
async fn declare_sets_keeps_replaces_and_clears_labels_and_refuses_bad_ones() {
    let db = migrated().await;
    let url = db.url();
    for (flags, done, requires, weight) in [
        ("--requires a=b=c --requires d= --weight 5", "created", json!({"a": "b=c", "d": ""}), 5),
        ("--weight 6", "updated", json!({"a": "b=c", "d": ""}), 6),
        ("--requires region=eu", "updated", json!({"region": "eu"}), 6),
        ("--requires region=eu", "unchanged", json!({"region": "eu"}), 6),
        ("--requires-nothing", "updated", json!({}), 6),
    ] {
        assert_shows(&ok(url, &format!("declare sync x {flags}")).await, &[done]);
        let row = &json(url, "workers").await[0];
        assert_eq!((&row["requires"], &row["weight"]), (&requires, &json!(weight)), "{flags}");
    }
    for (flags, why) in [
        ("--requires eu", "region=eu"),
        ("--requires region=eu,gpu=yes", "its own --requires"),
        ("--requires =eu", "is empty"),
        ("--requires region=eu --requires region=us", "twice"),
        ("--requires region=eu --requires-nothing", "cannot be used with"),
        ("--weight 0", "from 1 to 1000000"),
        ("--weight 1000001", "from 1 to 1000000"),
    ] {
        fails(url, &format!("declare sync x {flags}"), 2, why).await;
    }
}

#[tokio::test]
async fn the_tables_show_placement_only_to_a_fleet_that_uses_it() {
    let db = migrated().await;
    let url = db.url();
    let plain = syncing(&db, "plain").await;
    ok(url, "declare sync x").await;
    holds(&plain, &["x"]).await;
    let tables = async || ok(url, "status").await + &ok(url, "workers").await;
    let headings = ["SIZE", "LOAD", "LABELS", "WEIGHT", "REQUIRES"];
    let before = tables().await;
    assert!(!headings.iter().chain(&["SICK"]).any(|heading| before.contains(heading)), "{before}");

    let eu = replica(url, "eu", LONG).label("region", "eu").label("note", "\x1b[2J");
    let eu = with_ceiling(eu.relative_size(2), 10).await;
    ok(url, "declare sync y --requires region=eu --weight 5").await;
    ok(url, "declare sync z --requires region=ap").await;
    holds(&eu, &["y"]).await;
    let after = tables().await;
    assert_shows(&after, &headings);
    assert_shows(&after, &["sync 2.5 (weight 5 of 10)", r"note=\u{1b}[2J,region=eu"]);
    assert_shows(&after, &["no replica that runs it has region=ap"]);

    let shown = &json(url, "replicas").await[0];
    let fields =
        ["relative_size", "weight", "load", "max_weight", "sick_in"].map(|name| &shown[name]);
    assert_eq!(json!(fields), json!([2, {"sync": 5}, {"sync": 2.5}, {"sync": 10}, []]));
    assert_eq!(json(url, "instances --key y").await[0]["replica_labels"], shown["labels"]);
    plain.shutdown().await.unwrap();
    eu.shutdown().await.unwrap();
}

#[tokio::test]
async fn the_loads_of_many_kinds_keep_the_columns_in_line() {
    let db = migrated().await;
    let kinds = ["invoices", "payments", "shipments", "reminders", "statements"];
    let builder = kinds.iter().fold(replica(db.url(), "a", LONG), |builder, &kind| {
        builder.worker_fn(Kind::new(kind).max_weight(100), async |_: Tick| Ok(()))
    });
    let fleet = builder.start().await.unwrap();
    for command in ["status", "replicas"] {
        let shown = ok(db.url(), command).await;
        let column = |text| {
            let before = shown.lines().find_map(|line| Some(line.split_once(text)?.0));
            before.unwrap_or_else(|| panic!("no {text:?} in:\n{shown}")).chars().count()
        };
        assert_eq!(column("VERSION"), column(env!("CARGO_PKG_VERSION")), "{shown}");
        assert_eq!(shown.matches(" 0 of 100").count(), kinds.len(), "{shown}");
    }
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn check_names_the_rows_that_fit_nowhere_among_many_other_problems() {
    let db = migrated().await;
    let url = db.url();
    let fleet = with_ceiling(replica(url, "a", LONG), 30).await;
    let rows = "INSERT INTO pgfleet.worker (kind, key, target) SELECT 'sync', n, 2 FROM generate_series(1, 20) n";
    db.client().await.batch_execute(rows).await.unwrap();
    let held = async || json(url, "replicas").await[0]["instances"].clone();
    eventually_eq("the rows held", held, 20).await;
    ok(url, "declare sync whale --weight 11").await;

    let ran = run(url, "check").await;
    assert_eq!(ran.code, 1);
    assert_shows(
        &ran.out,
        &[
            "1 row of sync has been waiting for a replica with room",
            "whale",
            "no replica has room for its weight of 11",
        ],
    );
    assert_shows(&ran.out, &["held by 1 of 2; no other live replica", "--wait-reason no_replica"]);
    assert_eq!(json(url, "status").await["rows_without_room"], 1);
    let listed = json(url, "workers --wait-reason no_room,missing_labels").await;
    assert_eq!((listed.as_array().unwrap().len(), &listed[0]["key"]), (1, &json!("whale")));
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn move_waits_for_the_row_to_arrive_and_says_why_it_cannot_go() {
    let db = migrated().await;
    let url = db.url();
    let a = syncing(&db, "a").await;
    ok(url, "declare sync x").await;
    holds(&a, &["x"]).await;
    fails(url, "move sync x", 1, "replica").await;
    let b = syncing(&db, "b").await;
    fails(url, "move sync absent", 1, "no row").await;
    fails(url, "move sync x --to nobody", 1, "no active replica is named \"nobody\"\n").await;
    assert_shows(&ok(url, "move sync x --to a --wait").await, &["already there"]);

    for (flags, holder) in [("--to b --wait", "b"), ("--wait", "a")] {
        let said = ok(url, &format!("move sync x {flags}")).await;
        assert_shows(&said, &[&format!("it runs on {holder:?}")]);
        assert_eq!(json(url, "workers").await[0]["holders"], json!([holder]));
    }
    assert_shows(&ok(url, "history").await, &["moved"]);
    a.shutdown().await.unwrap();
    b.shutdown().await.unwrap();
}

#[tokio::test]
async fn move_gives_up_waiting_for_a_holder_that_does_not_let_go() {
    let db = migrated().await;
    let frozen = replica(db.url(), "frozen", LONG).worker_fn("sync", async |_: Tick| Ok(()));
    let row = pgfleet::Declare::new("sync", "x");
    let _held = pgfleet::testing::TestInstance::claim(frozen, row).await.unwrap();
    let b = syncing(&db, "b").await;
    fails(db.url(), "move sync x --wait --timeout 3s", 1, "had not arrived after 3s").await;
    b.shutdown().await.unwrap();
}

#[tokio::test]
async fn move_stops_waiting_when_the_row_is_back_where_it_was() {
    let db = migrated().await;
    let url = db.url();
    let a = syncing(&db, "a").await;
    ok(url, "declare sync x").await;
    holds(&a, &["x"]).await;
    // Its lease stands, but it never hears of the offer.
    let proxy = Proxy::start(db.port());
    let cut_off = replica(&db.url_via(proxy.port()), "b", LONG);
    let b = cut_off.worker_fn("sync", async |_: Tick| Ok(())).start().await.unwrap();
    let active = async || json(url, "replicas --state active").await.as_array().unwrap().len();
    eventually_eq("the active replicas", active, 2).await;
    proxy.all().refuse();
    proxy.all().cut_open();

    for flags in ["--to b --wait", "--wait"] {
        fails(url, &format!("move sync x {flags} --timeout 50s"), 1, "is back on \"a\"").await;
    }
    proxy.heal();
    a.shutdown().await.unwrap();
    b.shutdown().await.unwrap();
}
