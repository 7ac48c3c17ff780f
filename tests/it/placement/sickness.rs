//! A row that keeps failing is tried elsewhere, and a replica on which a kind fails is spared it.

use super::*;

const SICK: &str = "SELECT name || ' ' || unnest(sick_in) AS line FROM pgfleet.replica";

async fn failing(builder: Builder, kind: impl Into<Kind>) -> Fleet {
    builder
        .worker_fn(kind, async |_: Tick| Err("no route to the API".into()))
        .start()
        .await
        .unwrap()
}

fn fast(row: Declare) -> Declare {
    row.poll_rate(Duration::from_millis(50))
}

#[tokio::test]
async fn the_rows_of_a_sick_replica_run_elsewhere_until_nobody_else_can_take_them() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let broken = failing(balancing(&db, "broken"), "sync").await;
    broken.send(rows("", 6, fast)).await.unwrap();
    until(&sql, WEIGHTS, "broken 6").await;
    let good = idling(balancing(&db, "good"), "sync").await;
    until(&sql, WEIGHTS, "broken 0, good 6").await;
    until(&sql, SICK, "broken sync").await;
    until(&sql, "SELECT DISTINCT state AS line FROM pgfleet.worker_state", "running").await;
    assert!(lines(&sql, RELEASES).await.contains("broken failing"));
    stays_still(&sql).await;
    let table = crate::support::cli::ok(db.url(), "status").await;
    assert!(table.contains("SICK IN"), "{table}");

    good.send(fast(Declare::new("sync", "new"))).await.unwrap();
    until(&sql, WEIGHTS, "broken 0, good 7").await;
    shut_down([good]).await;
    until(&sql, WEIGHTS, "broken 7").await;
    shut_down([broken]).await;
}

#[tokio::test]
async fn a_row_that_fails_everywhere_moves_twice_and_makes_nobody_sick() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let start = async |name| failing(balancing(&db, name), "sync").await;
    let fleets = [start("a").await, start("b").await, start("c").await, start("d").await];
    fleets[0].send(fast(Declare::new("sync", "x"))).await.unwrap();
    eventually_eq("the claims", async || claims(&sql).await, 3).await;
    stays_still(&sql).await;
    let claimants = "SELECT count(DISTINCT replica) FROM pgfleet.history";
    assert_eq!(value::<i64>(&sql, claimants).await, 3);
    assert_eq!(lines(&sql, SICK).await, "");
    shut_down(fleets).await;
}

#[tokio::test]
async fn a_pinned_row_stays_where_it_fails() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let broken = failing(balancing(&db, "broken"), Kind::new("sync").pinned()).await;
    broken.send(fast(Declare::new("sync", "x"))).await.unwrap();
    until(&sql, PLACES, "x broken").await;
    let good = idling(balancing(&db, "good"), Kind::new("sync").pinned()).await;
    until(&sql, "SELECT (failures > 3)::text AS line FROM pgfleet.worker_state", "true").await;
    stays_still(&sql).await;
    assert_eq!(lines(&sql, PLACES).await, "x broken");
    shut_down([broken, good]).await;
}
