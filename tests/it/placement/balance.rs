//! A fleet settles by load, across scopes too, and then stays still.

use super::*;
use crate::support::holder::{Holder, until_blocked};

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

/// Otherwise two givers would both fill the same gap, or both give a sick replica its one trial.
#[tokio::test]
async fn an_offer_that_waited_for_its_turn_sees_the_one_before_it() {
    let db = TestDb::new().await;
    let (sql, first, second) = (db.client().await, db.client().await, db.client().await);
    let (_a, _tick) = Holder::of_x(db.url()).await;
    let changes = "SELECT sum(changes)::bigint FROM pgfleet.lease_load";
    let offer = async || {
        let seen: i64 = value(&sql, changes).await;
        format!(
            "SELECT pgfleet._offer(id, epoch, ARRAY[id], '{{{seen}}}', '{{}}', '{{}}', '{{}}') IS NOT NULL
             FROM pgfleet.lease"
        )
    };
    let stale = offer().await;
    let earlier_offer =
        "BEGIN; SELECT pgfleet._lock_claims(); UPDATE pgfleet.lease_load SET changes = changes + 1";
    first.batch_execute(earlier_offer).await.unwrap();
    let (is_current, ()) = tokio::join!(value::<bool>(&second, &stale), async {
        until_blocked(&sql).await;
        first.batch_execute("COMMIT").await.unwrap();
    });
    assert!(!is_current);
    assert!(value::<bool>(&second, &offer().await).await);
}

/// The store must claim the rows of a pick in the order given, and not by id.
#[tokio::test]
async fn neighbours_are_dealt_to_different_replicas() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let fleets = [idling(steady(&db, "a"), "sync").await, idling(steady(&db, "b"), "sync").await];
    let active = "SELECT name AS line FROM pgfleet.replica WHERE state = 'active'";
    until(&sql, active, "a, b").await;
    fleets[1].send(rows("", 8, |row| row)).await.unwrap();
    until(&sql, WEIGHTS, "a 4, b 4").await;
    let halves =
        "SELECT count(DISTINCT replica)::text AS line FROM pgfleet.instance GROUP BY key < '4'";
    assert_eq!(lines(&sql, halves).await, "2, 2");
    shut_down(fleets).await;
}
