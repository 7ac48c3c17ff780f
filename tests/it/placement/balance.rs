//! A fleet settles by load, across scopes too, and then stays still.

use super::*;

#[tokio::test]
async fn replicas_in_two_scopes_even_out_the_rows_that_both_may_run() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let us = idling(balancing(&db, "us").scope("us"), "sync").await;
    us.send(rows("root", 14, |row| row)).await.unwrap();
    us.send(rows("eu", 4, |row| row.scope("eu"))).await.unwrap();
    until(&sql, WEIGHTS, "us 14").await;
    let one = idling(balancing(&db, "eu-1").scope("eu"), "sync").await;
    let two = idling(balancing(&db, "eu-2").scope("eu"), "sync").await;
    until(&sql, WEIGHTS, "eu-1 6, eu-2 6, us 6").await;
    stays_still(&sql).await;
    shut_down([us, one, two]).await;
}

#[tokio::test]
async fn a_replica_of_twice_the_size_carries_twice_the_weight() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let small = idling(balancing(&db, "small"), "sync").await;
    small.send(rows("heavy", 2, |row| row.weight(10))).await.unwrap();
    small.send(rows("light", 10, |row| row)).await.unwrap();
    until(&sql, WEIGHTS, "small 30").await;
    let big = idling(balancing(&db, "big").relative_size(2), "sync").await;
    until(&sql, WEIGHTS, "big 20, small 10").await;
    let loads = "SELECT concat_ws(' ', name, relative_size, load ->> 'sync') AS line
                 FROM pgfleet.replica";
    assert_eq!(lines(&sql, loads).await, "big 2 10, small 1 10");
    stays_still(&sql).await;
    shut_down([small, big]).await;
}

#[tokio::test]
async fn changed_weights_move_rows_only_when_the_gap_is_wide() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let (a, b) = (balancing(&db, "a"), balancing(&db, "b"));
    let (a, b) = (idling(a, "sync").await, idling(b, "sync").await);
    a.send(rows("", 60, |row| row.weight(100))).await.unwrap();
    until(&sql, WEIGHTS, "a 3000, b 3000").await;
    stays_still(&sql).await;
    let reweigh = "UPDATE pgfleet.worker SET weight = $1
                   WHERE kind = 'sync' AND key IN (SELECT key FROM pgfleet.instance WHERE replica = 'a')";

    // Moving one row would lower the higher load, but that is under 5% above the mean.
    sql.execute(reweigh, &[&110]).await.unwrap();
    until(&sql, WEIGHTS, "a 3300, b 3000").await;
    stays_still(&sql).await;

    sql.execute(reweigh, &[&300]).await.unwrap();
    until(&sql, WEIGHTS, "a 6000, b 6000").await;
    shut_down([a, b]).await;
}
