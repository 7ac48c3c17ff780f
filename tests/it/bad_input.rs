//! Mistakes get a prompt error that names the cause, and harm nothing else.

use std::time::Duration;

use pgfleet::{
    Builder, Claimed, Declare, Error, Fleet, Kind, ManagerConfig, RetryPolicy, RunnerConfig,
    SetPollRate, SetTarget,
};
use serde_json::json;

use crate::support::db::{TestDb, connect};
use crate::support::fleet::{LONG, replica, status, value};
use crate::support::proxy::Proxy;
use crate::support::recorder::Recorder;
use crate::support::wait::{eventually_eq, within};

const SECOND: Duration = Duration::from_secs(1);

#[track_caller]
fn assert_invalid<T: std::fmt::Debug>(outcome: Result<T, Error>, cause: &str) {
    assert!(
        matches!(&outcome, Err(Error::Invalid(why)) if why.contains(cause)),
        "{cause}: {outcome:?}"
    );
}

#[tokio::test]
async fn an_impossible_setting_is_refused_before_the_database_is_touched() {
    let db = TestDb::new().await;
    let fleet = || Fleet::builder(db.url());
    let config = |change: fn(ManagerConfig) -> ManagerConfig| {
        fleet().config(change(ManagerConfig::default()))
    };
    let kind = |builder: Builder, kind: Kind| builder.worker_fn(kind, |_| async { Ok(()) });
    let cases = [
        (config(|c| c.instance_ttl(Duration::ZERO)), "instance_ttl is 0ns"),
        (config(|c| c.instance_ttl(Duration::MAX)), "instance_ttl"),
        (config(|c| c.crash_grace(Duration::from_millis(99))), "crash_grace is 99ms"),
        (config(|c| c.crash_grace(Duration::MAX)), "crash_grace"),
        (config(|c| c.crash_grace(SECOND * 30)), "shorter than instance_ttl, which is 30s"),
        (config(|c| c.reconcile_interval(Duration::ZERO)), "reconcile_interval"),
        (config(|c| c.jitter_fraction(1.0)), "jitter_fraction is 1"),
        (config(|c| c.jitter_fraction(f64::NAN)), "jitter_fraction is NaN"),
        (
            config(|c| c.claim_retry(RetryPolicy::new(SECOND * 2, SECOND))),
            "claim_retry, 2s, is above its cap",
        ),
        (fleet().runner_config(RunnerConfig::default().retry_delay(Duration::ZERO)), "retry_delay"),
        (kind(kind(fleet(), "k".into()), "k".into()), "kind \"k\" is registered twice"),
        (kind(fleet(), "pgfleet.mine".into()), "reserved"),
        (kind(fleet(), "pgfleet.manager".into()), "reserved"),
        (kind(fleet(), Kind::new("k").concurrency(0)), "concurrency is 0"),
        (kind(fleet(), Kind::new("k").concurrency(2).long_running()), "would never run"),
        (fleet().scope("eu//orders"), "empty part"),
        (fleet().schema("x".repeat(64)), "1 to 63 bytes"),
        (fleet().name(""), "name is empty"),
        (fleet().pool_size(0), "pool_size is 0"),
        (Fleet::builder("mysql://localhost/app"), "mysql"),
    ];
    for (builder, cause) in cases {
        assert_invalid(builder.start().await, cause);
    }
    assert!(value::<bool>(&db.client().await, "SELECT to_regnamespace('pgfleet') IS NULL").await);
}

#[tokio::test]
async fn a_value_past_a_limit_is_refused_by_rust_and_by_sql_alike() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let fleet = Fleet::builder(db.url()).start().await.unwrap();
    let row = || Declare::new("k", "x");
    let x = |bytes: usize| "x".repeat(bytes);
    let year = SECOND * 366 * 24 * 3600;
    let cases = [
        (Declare::new("", "x"), "kind", "''"),
        (Declare::new(x(129), "x"), "kind", "repeat('x', 129)"),
        (Declare::new("pgfleet.x", "x"), "kind", "'pgfleet.x'"),
        (Declare::new("k", "é".repeat(257)), "key", "repeat('é', 257)"),
        (row().scope(x(513)), "scope", "repeat('x', 513)"),
        (row().scope("eu/"), "scope", "'eu/'"),
        (row().poll_rate(Duration::from_micros(999)), "poll_rate", "'999 microseconds'"),
        (row().poll_rate(year + SECOND), "poll_rate", "'366 days 1 second'"),
        (row().target(10_001), "target", "10001"),
        (row().config(x(1 << 20)), "config", "to_jsonb(repeat('x', 1048576))"),
        // Within the limit as sent, and past it as Postgres writes it.
        (row().config(vec![0; 500_000]), "config", "to_jsonb(array_fill(0, '{500000}'))"),
    ];
    fleet.send(row()).await.unwrap();
    for (declare, column, value) in cases {
        assert_invalid(
            fleet.send(Declare::many([Declare::new("k", "fine"), declare])).await,
            column,
        );
        let error = sql
            .batch_execute(&format!("UPDATE pgfleet.worker SET {column} = {value}"))
            .await
            .unwrap_err();
        let constraint = error.as_db_error().and_then(|error| error.constraint());
        assert!(constraint.is_some_and(|name| name.starts_with(column)), "{error:?}");
    }
    assert_invalid(fleet.send(Declare::new("k", "a\0b")).await, "NUL");
    assert_invalid(fleet.send(Declare::many([row(), row()])).await, "declared twice");
    assert_invalid(fleet.send(Declare::exactly("other", [row()])).await, "not of the kind");
    assert_invalid(fleet.send(SetPollRate::new("k", "x", Duration::MAX)).await, "poll_rate");
    assert_invalid(fleet.send(SetTarget::new("k", "x", u32::MAX)).await, "target");
    assert_eq!(value::<i64>(&sql, "SELECT count(*) FROM pgfleet.worker").await, 1);

    let largest = Declare::new(x(128), x(512)).scope(x(512)).poll_rate(year).target(10_000);
    assert_eq!(fleet.send(largest.config(x((1 << 20) - 2))).await, Ok(1));
}

#[tokio::test]
async fn an_unreachable_database_is_named_and_its_password_is_not() {
    let db = TestDb::new().await;
    let proxy = Proxy::start(db.port());
    proxy.all().refuse();
    let wrong = "not-the-password";
    let cases = [
        (db.url_via(proxy.port()), proxy.port().to_string()),
        (db.url_as("postgres", wrong), "password authentication failed".into()),
        (format!("{}_missing", db.url()), "does not exist".into()),
    ];
    for (url, cause) in cases {
        let builder = Fleet::builder(url);
        let shown = format!("{builder:?}");
        let error = within("start to fail", builder.start()).await.unwrap_err();
        assert!(matches!(&error, Error::Unavailable(why) if why.contains(&cause)), "{error}");
        let shown = format!("{shown} {error} {error:?}");
        assert!(!shown.contains(db.password()) && !shown.contains(wrong), "{shown}");
    }
}

#[tokio::test]
async fn a_config_that_does_not_deserialize_fails_alone_and_recovers() {
    #[derive(serde::Deserialize)]
    struct Config {
        port: u16,
    }
    let db = TestDb::new().await;
    let sql = db.client().await;
    let fleet = replica(db.url(), "a", LONG)
        .worker("k", |row: Claimed<Config>| async move {
            assert_eq!(row.config.port, 80);
            Ok(Recorder::unobserved())
        })
        .worker("plain", |_: Claimed<()>| async { Ok(Recorder::unobserved()) })
        .start()
        .await
        .unwrap();
    let daily =
        |key, port| Declare::new("k", key).poll_rate(SECOND * 86_400).config(json!({"port": port}));
    let rows =
        [daily("bad", json!("eighty")), daily("good", json!(80)), Declare::new("plain", "none")];
    fleet.send(Declare::many(rows)).await.unwrap();

    let states = async || {
        let states = "SELECT string_agg(state || ' ' || (last_run_at IS NOT NULL), ', ' ORDER BY key) FROM pgfleet.worker_state";
        value::<String>(&sql, states).await
    };
    eventually_eq("the states", &states, "failing true, running true, running false").await;
    let error: String =
        value(&sql, "SELECT last_error FROM pgfleet.worker_state WHERE key = 'bad'").await;
    assert!(error.contains("config is not valid") && error.contains("expected u16"), "{error}");

    fleet.send(daily("bad", json!(80))).await.unwrap();
    eventually_eq("the states", &states, "running true, running true, running false").await;
}

#[tokio::test]
async fn an_error_that_the_databases_encoding_cannot_hold_is_stored_escaped() {
    let db = TestDb::private().await;
    let create = "CREATE DATABASE postgres_latin ENCODING LATIN1 TEMPLATE template0";
    db.client().await.batch_execute(create).await.unwrap();
    let url = format!("{}_latin", db.url());
    let pass = |_| async { Err("costs 5 €".into()) };
    let fleet = replica(&url, "a", LONG).worker_fn("k", pass).start().await.unwrap();
    fleet.send(Declare::new("k", "x")).await.unwrap();

    let sql = connect(&url).await;
    let stored = "SELECT coalesce(last_error, '') FROM pgfleet.worker_state";
    eventually_eq("the error", async || value::<String>(&sql, stored).await, "costs 5 \\u{20ac}")
        .await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn rows_with_the_largest_configs_are_all_listed() {
    let db = TestDb::new().await;
    let start = async |name| {
        Recorder::register(replica(db.url(), name, LONG), "k").0.start().await.unwrap()
    };
    let early = start("early").await;
    let large = "INSERT INTO pgfleet.worker (kind, key, target, config)
                 SELECT 'k', n, 0, to_jsonb(repeat('x', 1000000)) FROM generate_series(1, 20) n";
    db.client().await.batch_execute(large).await.unwrap();
    for fleet in [early, start("late").await] {
        eventually_eq("the rows listed", async || status(&fleet).await.rows_listed, 20).await;
    }
}
