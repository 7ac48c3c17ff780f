//! No claim takes a replica over its ceiling.

use super::*;

const WAITING: &str = "
    SELECT wait_reason || ' ' || count(*) AS line FROM pgfleet.worker_state
    WHERE wait_reason IS NOT NULL GROUP BY wait_reason";

async fn with_ceiling(db: &TestDb, name: &str, weight: u64) -> Fleet {
    idling(steady(db, name), Kind::new("sync").max_weight(weight)).await
}

#[tokio::test]
async fn a_survivor_stops_at_its_ceiling_and_a_newcomer_takes_the_rest() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let (a, b) = (with_ceiling(&db, "a", 17).await, with_ceiling(&db, "b", 17).await);
    a.send(rows("", 10, |row| row.weight(2))).await.unwrap();
    until(&sql, "SELECT count(*)::text AS line FROM pgfleet.instance", "10").await;
    shut_down([b]).await;
    until(&sql, WEIGHTS, "a 16").await;
    assert_eq!(lines(&sql, WAITING).await, "no_room 2");
    stays_still(&sql).await;

    // What is left under the ceiling still takes a light row.
    a.send(Declare::new("sync", "light")).await.unwrap();
    until(&sql, WEIGHTS, "a 17").await;
    let c = with_ceiling(&db, "c", 17).await;
    until(&sql, WEIGHTS, "a 17, c 4").await;
    assert_eq!(lines(&sql, WAITING).await, "");
    shut_down([a, c]).await;
}

#[tokio::test]
async fn a_raised_weight_evicts_nothing_and_a_lowered_one_makes_room() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let a = with_ceiling(&db, "a", 10).await;
    a.send(Declare::new("sync", "x")).await.unwrap();
    until(&sql, PLACES, "x a").await;
    let rows = [Declare::new("sync", "x").weight(50), Declare::new("sync", "y").weight(3)];
    a.send(Declare::many(rows)).await.unwrap();
    until(&sql, WEIGHTS, "a 50").await;
    stays_still(&sql).await;
    assert_eq!(lines(&sql, PLACES).await, "x a, y no_room");

    a.send(Declare::new("sync", "x").weight(7)).await.unwrap();
    until(&sql, PLACES, "x a, y a").await;
    assert_eq!(lines(&sql, RELEASES).await, "");
    shut_down([a]).await;
}

#[tokio::test]
async fn a_row_with_no_limit_counts_against_the_ceiling_too() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let (a, b) = (with_ceiling(&db, "a", 4).await, with_ceiling(&db, "b", u64::MAX).await);
    a.send(Declare::new("sync", "x").weight(5).target(pgfleet::Target::NoLimit)).await.unwrap();
    until(&sql, PLACES, "x b no_room").await;
    stays_still(&sql).await;
    assert_eq!(lines(&sql, WEIGHTS).await, "a 0, b 5");
    shut_down([a, b]).await;
}
