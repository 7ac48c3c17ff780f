//! The typed listings, page by page.

use std::time::Duration;

use pgfleet::inspect::{
    Checkpoint, ClaimEvent, Inspector, Instance, Mail, Query, Record, Replica, Row, Run,
};
use pgfleet::{Declare, Error, Remove, Tell, Tick};
use serde_json::{Value, json};

use super::observer;
use crate::support::cli::{json, ok};
use crate::support::fleet::{LONG, replica};
use crate::support::holder::until;

pub async fn all<R: Record>(inspector: &Inspector, mut query: Query<R>) -> Vec<R> {
    let mut records = Vec::new();
    loop {
        let page = inspector.list(&query).await.unwrap();
        records.extend(page.items);
        let Some(next) = page.next else { return records };
        query = query.after(next.to_string().parse().unwrap());
    }
}

/// `field` tells the records apart, and does not change while they are read.
async fn pages_match_one_read<R: Record>(inspector: &Inspector, field: &str, at_least: usize) {
    let fields = |records: Vec<R>| {
        Value::from_iter(
            records.iter().map(|record| json!([json!(record)["key"], json!(record)[field]])),
        )
    };
    let whole = all(inspector, Query::<R>::new().limit(1000)).await;
    assert!(whole.len() >= at_least, "only {} of {}", whole.len(), std::any::type_name::<R>());
    assert_eq!(fields(all(inspector, Query::<R>::new().limit(1)).await), fields(whole));
}

#[tokio::test]
async fn pages_of_one_add_up_to_the_whole_listing_of_every_record() {
    let (db, fleet) = observer().await;
    let keys = ["", " ", "B", "a", "a.b", "é", "z'\\"];
    let row = |key| Declare::new("sync", key).target(2).poll_rate(Duration::from_secs(3600));
    fleet.send(Declare::many(keys.map(row))).await.unwrap();
    for key in keys.iter().chain(&keys) {
        fleet.send(Tell::new("sync", *key, 1)).await.unwrap();
    }
    let pass = |tick: Tick| async move {
        let tx = tick.transaction().await?;
        tx.save_checkpoint(&1).await?;
        tx.commit().await?;
        Err(pgfleet::RetryAfter::new(Duration::from_secs(3600), "later").into())
    };
    let mut holders = Vec::new();
    for (name, kind) in [("b", "sync"), ("B", "sync"), ("a", "other"), ("a", "other")] {
        holders.push(replica(db.url(), name, LONG).worker_fn(kind, pass).start().await.unwrap());
    }
    until(&db.client().await, "SELECT count(*) = 14 FROM pgfleet.run").await;

    let inspector = fleet.inspect();
    pages_match_one_read::<Row>(&inspector, "kind", 7).await;
    pages_match_one_read::<Replica>(&inspector, "id", 4).await;
    pages_match_one_read::<Instance>(&inspector, "token", 14).await;
    pages_match_one_read::<ClaimEvent>(&inspector, "token", 14).await;
    pages_match_one_read::<Run>(&inspector, "slot", 14).await;
    let latest_first = all(&inspector, Query::<Run>::new().latest_first().limit(1)).await;
    assert!(latest_first.len() == 14 && latest_first.is_sorted_by(|a, b| a.at >= b.at));
    pages_match_one_read::<Checkpoint>(&inspector, "slot", 14).await;
    pages_match_one_read::<Mail>(&inspector, "id", 14).await;
}

#[tokio::test]
async fn a_removal_shifts_no_page_and_a_token_of_another_listing_is_refused() {
    let (_db, fleet) = observer().await;
    fleet
        .send(Declare::many(["a", "b", "c"].map(|key| Declare::new("sync", key).config("hunter2"))))
        .await
        .unwrap();
    let (inspector, query) = (fleet.inspect(), Query::<Row>::new().limit(2));
    let first = inspector.list(&query).await.unwrap();
    assert!(first.items[0].config.is_none());
    fleet.send(Remove::new("sync", "b")).await.unwrap();

    let token = first.next.unwrap();
    let second = inspector.list(&query.with_config().after(token.clone())).await.unwrap();
    assert_eq!((json!(second.items)[0]["key"].clone(), &second.next), (json!("c"), &None));
    assert!(
        json!(second).to_string().contains("hunter2") && !format!("{second:?}").contains("hunter2")
    );
    let misplaced = inspector.list(&Query::<Run>::new().after(token)).await;
    assert!(matches!(misplaced, Err(Error::Invalid(_))), "{misplaced:?}");
}

#[tokio::test]
async fn the_command_prints_a_listing_of_many_pages_whole() {
    let (db, _fleet) = observer().await;
    let rows = "INSERT INTO pgfleet.worker (kind, key) SELECT 'sync', n FROM generate_series(10000, 16000) n";
    db.client().await.batch_execute(rows).await.unwrap();
    let listed = json(db.url(), "workers").await;
    let keys = listed
        .as_array()
        .unwrap()
        .iter()
        .map(|row| row["key"].as_str().unwrap().parse::<u32>().unwrap());
    assert!(keys.eq(10_000..=16_000));
    assert_eq!(ok(db.url(), "workers --limit 5500").await.lines().count(), 5501);
}
