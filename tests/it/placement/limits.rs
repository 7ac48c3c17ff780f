//! Rust and SQL accept the same values, and refuse the same.

use std::collections::BTreeMap;

use pgfleet::{Error, MANAGER_KIND};
use serde_json::json;
use tokio_postgres::error::SqlState;

use super::*;

type Labels = BTreeMap<String, String>;

/// Labels on both sides of each limit, with what the refusal says if there is one.
fn label_cases() -> Vec<(Labels, Option<&'static str>)> {
    let one = |name: &str, value: &str| Labels::from([(name.into(), value.into())]);
    let many = |count| (0..count).map(|n| (format!("{n:0128}"), "\u{1}".repeat(512))).collect();
    vec![
        (Labels::new(), None),
        (many(32), None),
        (many(33), Some("the limit is 32")),
        (one("n", ""), None),
        (one("", "v"), Some("is empty")),
        // The limits count bytes, and this letter has two.
        (one(&"é".repeat(64), "v"), None),
        (one(&("é".repeat(64) + "x"), "v"), Some("the limit is 128")),
        (one("n", &"é".repeat(256)), None),
        (one("n", &("é".repeat(256) + "x")), Some("the limit is 512")),
        (one("\"it's\" \\ $1", "{}"), None),
        (one("n\0", "v"), Some("NUL")),
        (one("n", "\0"), Some("NUL")),
    ]
}

fn assert_outcome<T: std::fmt::Debug>(outcome: &Result<T, Error>, refusal: Option<&str>) {
    match (outcome, refusal) {
        (Ok(_), None) => {}
        (Err(Error::Invalid(why)), Some(cause)) if why.contains(cause) => {}
        _ => panic!("expected {refusal:?}, and got {outcome:?}"),
    }
}

/// Sets a column of the one row of this kind. Returns the SQLSTATE if that is refused.
async fn update(sql: &Client, kind: &str, column: &str, value: &str) -> Option<SqlState> {
    let cast = if column == "weight" { "integer" } else { "jsonb" };
    let update = format!("UPDATE pgfleet.worker SET {column} = $1::text::{cast} WHERE kind = $2");
    match sql.execute(&update, &[&value, &kind]).await {
        Ok(1) => None,
        Ok(rows) => panic!("{rows} rows were updated"),
        Err(error) => Some(error.code().unwrap().clone()),
    }
}

async fn with_one_row() -> (TestDb, Client, Fleet) {
    let db = TestDb::new().await;
    let control = Fleet::builder(db.url()).start().await.unwrap();
    control.send(Declare::new("sync", "x")).await.unwrap();
    let sql = db.client().await;
    (db, sql, control)
}

#[tokio::test]
async fn requires_has_the_same_limits_in_rust_and_sql() {
    let (_db, sql, control) = with_one_row().await;
    for (labels, refusal) in label_cases() {
        let text = json!(labels).to_string();
        assert_outcome(&control.send(Declare::new("sync", "x").requires(labels)).await, refusal);
        let expected = refusal.map(|cause| match cause {
            "NUL" => SqlState::UNTRANSLATABLE_CHARACTER,
            _ => SqlState::CHECK_VIOLATION,
        });
        assert_eq!(update(&sql, "sync", "requires", &text).await, expected, "{refusal:?}");
    }

    let manager = || Declare::new(MANAGER_KIND, "").target(1);
    assert_outcome(&control.send(manager().requires_nothing()).await, None);
    assert_outcome(&control.send(manager().requires([("a", "b")])).await, Some("manager row"));
    let refusal = update(&sql, MANAGER_KIND, "requires", r#"{"a": "b"}"#).await;
    assert_eq!(refusal, Some(SqlState::CHECK_VIOLATION));
    shut_down([control]).await;
}

#[tokio::test]
async fn requires_is_an_object_of_strings() {
    let (_db, sql, control) = with_one_row().await;
    let values = ["1", "true", "null", "[]", r#"["eu"]"#, "{}", r#"{"a": "b"}"#];
    let objects = values.map(|value| format!(r#"{{"ok": "yes", "region": {value}}}"#));
    let others = ["null", "1", "true", r#""eu""#, "[]", r#"["eu"]"#, r#"[{"region": "eu"}]"#];
    for odd in objects.iter().map(String::as_str).chain(others) {
        let refusal = update(&sql, "sync", "requires", odd).await;
        assert_eq!(refusal, Some(SqlState::CHECK_VIOLATION), "{odd}");
    }
    for column in ["requires", "weight"] {
        let refusal =
            sql.batch_execute(&format!("UPDATE pgfleet.worker SET {column} = NULL")).await;
        assert_eq!(refusal.unwrap_err().code(), Some(&SqlState::NOT_NULL_VIOLATION));
    }
    shut_down([control]).await;
}

#[tokio::test]
async fn weight_has_the_same_limits_in_rust_and_sql() {
    let (_db, sql, control) = with_one_row().await;
    for (weight, is_allowed) in [(0, false), (1, true), (1_000_000, true), (1_000_001, false)] {
        let outcome = control.send(Declare::new("sync", "x").weight(weight)).await;
        assert_outcome(&outcome, (!is_allowed).then_some("from 1 to 1000000"));
        let refusal = update(&sql, "sync", "weight", &weight.to_string()).await;
        assert_eq!(refusal, (!is_allowed).then_some(SqlState::CHECK_VIOLATION), "{weight}");
    }
    assert_outcome(&control.send(Declare::new("sync", "x").weight(u32::MAX)).await, Some("weight"));
    assert_eq!(update(&sql, "sync", "weight", "-1").await, Some(SqlState::CHECK_VIOLATION));
    shut_down([control]).await;
}

#[tokio::test]
async fn a_replica_starts_within_the_limits_and_says_which_it_is_past() {
    let (db, _, control) = with_one_row().await;
    let start = async |builder: Builder, ceiling| {
        let kind = Kind::new("sync").max_weight(ceiling);
        let fleet = builder.worker_fn(kind, async |_: Tick| Ok(())).start().await?;
        crate::support::fleet::holds(&fleet, &["x"]).await;
        let labels = fleet.locate("sync", "x").await?.remove(0).labels;
        fleet.shutdown().await.map(|()| labels)
    };
    for (labels, refusal) in label_cases() {
        if refusal.is_none() {
            control.send(Declare::new("sync", "x").requires(labels.clone())).await.unwrap();
        }
        let builder = labels.iter().fold(steady(&db, "a"), |b, (name, value)| b.label(name, value));
        let outcome = start(builder, 1).await;
        assert_outcome(&outcome, refusal);
        assert!(outcome.is_err() || outcome == Ok(labels));
    }
    control.send(Declare::new("sync", "x").requires_nothing()).await.unwrap();
    for (size, is_allowed) in [(0, false), (1, true), (1_000_000, true), (1_000_001, false)] {
        let outcome = start(steady(&db, "a").relative_size(size), u64::MAX).await;
        assert_outcome(&outcome, (!is_allowed).then_some("relative_size"));
    }
    assert_outcome(&start(steady(&db, "a"), 0).await, Some("max_weight is 0"));
    shut_down([control]).await;
}
