//! `Fleet::locate`.

use pgfleet::testing::TestInstance;
use pgfleet::{Error, MANAGER_KIND, Remove, Target};

use super::*;
use crate::support::backup::FORMAT_1;
use crate::support::pgbouncer::PgBouncer;
use crate::support::proxy::Proxy;

async fn hold(db: &TestDb, name: &str, row: Declare) -> TestInstance {
    let builder = steady(db, name).label("address", format!("{name}:80"));
    TestInstance::claim(builder.worker_fn("sync", async |_: Tick| Ok(())), row).await.unwrap()
}

/// The name, address and slot of each holder of the row with this key.
async fn located(fleet: &Fleet, key: &str) -> Vec<String> {
    let holders = fleet.locate("sync", key).await.unwrap();
    let describe = |holder: &pgfleet::Holder| {
        format!("{} {} {:?}", holder.replica, holder.labels["address"], holder.slot)
    };
    holders.iter().map(describe).collect()
}

#[tokio::test]
async fn a_fleet_with_no_kinds_finds_the_live_holders_through_pgbouncer() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let _b = hold(&db, "b", Declare::new("sync", "it's").target(2)).await;
    let _a = hold(&db, "a", Declare::new("sync", "it's")).await;
    let _c = hold(&db, "c", Declare::new("sync", "each").target(Target::NoLimit)).await;
    let bouncer = PgBouncer::start(db.url()).await;
    let router = Fleet::builder(bouncer.url()).listen(false).start().await.unwrap();
    // More often than PgBouncer has connections to the server.
    for _ in 0..10 {
        assert_eq!(located(&router, "it's").await, ["b b:80 Some(0)", "a a:80 Some(1)"]);
    }
    assert_eq!(located(&router, "each").await, ["c c:80 None"]);
    let token = value::<i64>(&sql, "SELECT token FROM pgfleet.instance WHERE key = 'each'").await;
    assert_eq!(router.locate("sync", "each").await.unwrap()[0].token, token);

    let expire = "UPDATE pgfleet.lease SET expires_at = clock_timestamp() WHERE name = 'b'";
    sql.batch_execute(expire).await.unwrap();
    assert_eq!(located(&router, "it's").await, ["a a:80 Some(1)"]);
    shut_down([router]).await;
}

#[tokio::test]
async fn a_row_that_does_not_exist_is_told_from_one_that_nobody_holds() {
    let db = TestDb::new().await;
    let _a = hold(&db, "a", Declare::new("sync", "x")).await;
    let router = Fleet::builder(db.url()).start().await.unwrap();

    // The claim on the removed row stands until its instance has stopped.
    router.send(Remove::new("sync", "x")).await.unwrap();
    let unknown = Error::UnknownRow { kind: "sync".into(), key: "x".into() };
    assert_eq!(router.locate("sync", "x").await, Err(unknown));
    router.send(Declare::new("sync", "x")).await.unwrap();
    assert_eq!(router.locate("sync", "x").await, Ok(vec![]));

    for (kind, key) in [("sync", "\0"), (MANAGER_KIND, "")] {
        assert!(matches!(router.locate(kind, key).await, Err(Error::Invalid(_))), "{kind}");
    }
    router.shutdown().await.unwrap();
    assert_eq!(router.locate("sync", "x").await, Err(Error::Stopped));
}

#[tokio::test]
async fn a_silent_connection_is_replaced_and_an_outage_is_an_error() {
    let db = TestDb::new().await;
    let _a = hold(&db, "a", Declare::new("sync", "x")).await;
    let proxy = Proxy::start(db.port());
    let router = Fleet::builder(db.url_via(proxy.port())).start().await.unwrap();
    assert_eq!(located(&router, "x").await.len(), 1);
    proxy.all().silence_open();
    assert_eq!(located(&router, "x").await.len(), 1);

    proxy.all().refuse();
    proxy.all().cut_open();
    assert!(matches!(router.locate("sync", "x").await, Err(Error::Unavailable(_))));
    proxy.heal();
    assert_eq!(located(&router, "x").await.len(), 1);
    shut_down([router]).await;
}

#[tokio::test]
async fn it_reads_only_its_own_row_and_claim_in_a_large_fleet() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let a = idling(steady(&db, "a").label("address", "a:80"), "sync").await;
    a.send(rows("", 3000, |row| row.poll_rate(LONG))).await.unwrap();
    until(&sql, WEIGHTS, "a 3000").await;

    // The pool's one connection stays in a transaction, whose own statistics count what is read.
    let router = Fleet::builder(db.url()).pool_size(1).start().await.unwrap();
    let connection = async || router.pool().get().await.unwrap();
    connection().await.batch_execute("BEGIN").await.unwrap();
    assert_eq!(located(&router, "1500").await, ["a a:80 Some(0)"]);
    let read = "SELECT sum(seq_tup_read + idx_tup_fetch)::bigint FROM pg_stat_xact_user_tables";
    let read: i64 = value(&*connection().await, read).await;
    assert!((2..20).contains(&read), "{read} rows were read");
    shut_down([router, a]).await;
}

#[tokio::test]
async fn a_schema_that_is_gone_or_back_at_the_first_version_is_named_as_the_cause() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let router = Fleet::builder(db.url()).start().await.unwrap();
    for (change, advice) in [
        ("DROP SCHEMA pgfleet CASCADE", "holds no fleet"),
        (FORMAT_1, "is at version 1 and needs migration 2"),
    ] {
        sql.batch_execute(change).await.unwrap();
        let answer = router.locate("sync", "x").await;
        assert!(matches!(&answer, Err(Error::Schema(why)) if why.contains(advice)), "{answer:?}");
    }
    shut_down([router]).await;
}
