//! A row is never claimed by a replica that is not eligible.

use pgfleet::testing::TestInstance;

use super::*;

#[tokio::test]
async fn a_row_waits_for_a_replica_with_every_label_that_it_requires() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let bare = idling(steady(&db, "bare"), "sync").await;
    let eu = idling(steady(&db, "eu").label("region", "eu").label("gpu", "no"), "sync").await;
    let rows = [
        Declare::new("sync", "both").requires([("region", "eu"), ("gpu", "yes")]),
        Declare::new("sync", "case").requires([("region", "EU")]),
        Declare::new("sync", "each").requires([("region", "eu")]).target(pgfleet::Target::NoLimit),
        Declare::new("sync", "empty").requires([("region", "")]),
        Declare::new("sync", "one").requires([("region", "eu")]),
    ];
    eu.send(Declare::many(rows)).await.unwrap();
    until(
        &sql,
        PLACES,
        "both missing_labels, case missing_labels, each eu, empty missing_labels, one eu",
    )
    .await;

    let gpu = idling(steady(&db, "gpu").label("region", "eu").label("gpu", "yes"), "sync").await;
    until(&sql, PLACES, "both gpu, case missing_labels, each gpu+eu, empty missing_labels, one eu")
        .await;
    shut_down([eu, gpu]).await;
    stays_still(&sql).await;
    let claimants = "SELECT DISTINCT replica AS line FROM pgfleet.history";
    assert_eq!(lines(&sql, claimants).await, "eu, gpu");
    shut_down([bare]).await;
}

#[tokio::test]
async fn a_changed_requires_moves_the_row_with_its_checkpoint_even_if_it_is_pinned() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let pinned = || Kind::new("sync").pinned();
    let eu = counting_starts(steady(&db, "eu").label("region", "eu"), pinned()).await;
    let us = counting_starts(steady(&db, "us").label("region", "us"), pinned()).await;
    let row = || Declare::new("sync", "x");
    eu.send(row().requires([("region", "us")])).await.unwrap();
    until_started(&sql, 1).await;

    assert_eq!(eu.send(row().requires([("region", "us")])).await, Ok(0));
    assert_eq!(eu.send(row().requires([("region", "eu")])).await, Ok(1));
    until_started(&sql, 2).await;
    assert_eq!(lines(&sql, PLACES).await, "x eu");
    assert_eq!(lines(&sql, RELEASES).await, "us ineligible");

    sql.batch_execute(r#"UPDATE pgfleet.worker SET requires = '{"region": "ap"}' WHERE key = 'x'"#)
        .await
        .unwrap();
    until(&sql, PLACES, "x missing_labels").await;
    assert_eq!(eu.send(row().requires_nothing()).await, Ok(1));
    until_started(&sql, 3).await;
    shut_down([eu, us]).await;
}

#[tokio::test]
async fn a_test_instance_runs_a_row_whatever_it_requires_or_weighs() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let builder = || {
        let kind = Kind::new("sync").max_weight(1);
        steady(&db, "a").label("region", "us").worker_fn(kind, async |_: Tick| Ok(()))
    };
    // The second declaration leaves the labels and the weight as the first has stored them.
    let row = || Declare::new("sync", "x");
    for row in [row().requires([("region", "eu")]).weight(1000), row()] {
        let mut instance = TestInstance::claim(builder(), row).await.unwrap();
        instance.tick().await.unwrap();
        assert_eq!(lines(&sql, WEIGHTS).await, "a 1000");
    }
}
