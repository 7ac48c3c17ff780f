//! `Move`, and the SQL function `move`.

use pgfleet::{Error, Move, Suspend, Target};

use super::*;

#[tokio::test]
async fn a_move_takes_a_pinned_row_and_its_checkpoint_to_the_named_or_the_lightest_replica() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let start = async |name| counting_starts(steady(&db, name), Kind::new("sync").pinned()).await;
    let a = start("a").await;
    a.send(Declare::new("sync", "x")).await.unwrap();
    until_started(&sql, 1).await;
    let b = start("b").await;
    let big = steady(&db, "big").relative_size(5);
    let big = counting_starts(big, Kind::new("sync").pinned()).await;

    assert_eq!(a.send(Move::new("sync", "x").to("a")).await, Ok(0));
    assert_eq!(big.send(Move::new("sync", "x").to("b")).await, Ok(1));
    until_started(&sql, 2).await;
    assert_eq!(lines(&sql, PLACES).await, "x b");

    assert!(!value::<bool>(&sql, "SELECT pgfleet.move('sync', 'x', 'b')").await);
    assert!(value::<bool>(&sql, "SELECT pgfleet.move('sync', 'x')").await);
    until_started(&sql, 3).await;
    assert_eq!(lines(&sql, PLACES).await, "x big");
    assert_eq!(lines(&sql, RELEASES).await, "a moved, b moved");
    shut_down([a, b, big]).await;
}

#[tokio::test]
async fn a_move_in_a_transaction_that_rolls_back_moves_nothing() {
    let db = TestDb::new().await;
    let mut sql = db.client().await;
    let a = idling(steady(&db, "a"), "sync").await;
    a.send(Declare::new("sync", "x")).await.unwrap();
    until(&sql, PLACES, "x a").await;
    let b = idling(steady(&db, "b"), "sync").await;
    let tx = sql.transaction().await.unwrap();
    assert_eq!(a.send_in(&tx, Move::new("sync", "x")).await, Ok(1));
    tx.rollback().await.unwrap();
    stays_still(&sql).await;
    assert_eq!(lines(&sql, PLACES).await, "x a");
    shut_down([a, b]).await;
}

#[tokio::test]
async fn balance_makes_up_for_a_move_with_another_row() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let (a, b) = (balancing(&db, "a"), balancing(&db, "b"));
    let (a, b) = (idling(a, "sync").await, idling(b, "sync").await);
    a.send(rows("", 4, |row| row)).await.unwrap();
    until(&sql, WEIGHTS, "a 2, b 2").await;
    let before = claims(&sql).await;
    let key: String =
        value(&sql, "SELECT min(key) FROM pgfleet.instance WHERE replica = 'a'").await;
    a.send(Move::new("sync", &key).to("b")).await.unwrap();
    eventually_eq("the claims", async || claims(&sql).await, before + 2).await;
    stays_still(&sql).await;
    assert_eq!(lines(&sql, WEIGHTS).await, "a 2, b 2");
    assert_eq!(a.locate("sync", &key).await.unwrap()[0].replica, "b");
    shut_down([a, b]).await;
}

#[tokio::test]
async fn a_move_that_cannot_be_made_is_refused_alike_in_rust_and_sql() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let a = idling(steady(&db, "a").label("region", "eu"), "sync").await;
    let rows = [
        Declare::new("sync", "eu").requires([("region", "eu")]),
        Declare::new("sync", "each").requires([("region", "eu")]).target(Target::NoLimit),
        Declare::new("sync", "heavy").weight(5),
        Declare::new("sync", "off"),
    ];
    a.send(Declare::many(rows)).await.unwrap();
    a.send(Suspend::new("sync", "off")).await.unwrap();
    let places = "each a, eu a, heavy a, off";
    until(&sql, PLACES, places).await;
    let small = idling(steady(&db, "small"), Kind::new("sync").max_weight(4)).await;
    let mail = idling(steady(&db, "mail"), "mail").await;
    let drained = idling(steady(&db, "drained"), "sync").await;
    drained.send(pgfleet::Drain).await.unwrap();

    let refusal = async |key: &str, to: Option<&str>| {
        let error = sql.execute("SELECT pgfleet.move('sync', $1, $2)", &[&key, &to]).await;
        error.unwrap_err().as_db_error().unwrap().clone()
    };
    for (key, to) in [
        ("eu", Some("small")),
        ("eu", None),
        ("heavy", Some("small")),
        ("heavy", Some("mail")),
        ("heavy", Some("drained")),
        ("heavy", Some("nobody")),
        ("heavy", None),
        ("each", None),
        ("off", None),
    ] {
        let in_sql = refusal(key, to).await;
        assert_eq!(in_sql.code().code(), "55000", "{key} to {to:?}: {in_sql}");
        let message = to.into_iter().fold(Move::new("sync", key), Move::to);
        let in_rust = a.send(message).await;
        let is_alike =
            matches!(&in_rust, Err(Error::Invalid(why)) if in_sql.message().ends_with(why));
        assert!(is_alike, "{in_rust:?}, but {in_sql}");
    }
    assert_eq!(refusal("absent", None).await.code().code(), "P0002");
    let unknown = Error::UnknownRow { kind: "sync".into(), key: "absent".into() };
    assert_eq!(a.send(Move::new("sync", "absent")).await, Err(unknown));
    assert_eq!(lines(&sql, PLACES).await, places);
    shut_down([a, small, mail, drained]).await;
}

#[tokio::test]
async fn a_move_to_a_replica_that_is_not_eligible_says_what_it_lacks() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let a = idling(steady(&db, "a").label("region", "eu").label("gpu", "yes"), "sync").await;
    let row = Declare::new("sync", "x").scope("shop").requires([("region", "eu"), ("gpu", "yes")]);
    a.send(row).await.unwrap();
    until(&sql, PLACES, "x a").await;
    let mail = idling(steady(&db, "mail"), "mail").await;
    let far = idling(steady(&db, "far").scope("bank"), "sync").await;
    let bare = idling(steady(&db, "bare"), "sync").await;
    let us = idling(steady(&db, "us").label("region", "us").label("gpu", "yes"), "sync").await;
    for (to, expected) in [
        (Some("mail"), r#"replica "mail" is not eligible: it does not run the row's kind"#),
        (Some("far"), r#"it is in scope "bank", outside the chain of the row's scope "shop""#),
        (Some("bare"), r#"it lacks the labels "gpu=yes", "region=eu""#),
        (Some("us"), r#"it lacks the label "region=eu""#),
        (None, r#"is eligible: the nearest, "us", lacks the label "region=eu""#),
    ] {
        let refusal = a.send(to.into_iter().fold(Move::new("sync", "x"), Move::to)).await;
        let says_so = matches!(&refusal, Err(Error::Invalid(why)) if why.ends_with(expected));
        assert!(says_so, "{refusal:?}");
    }
    shut_down([a, mail, far, bare, us]).await;
}
