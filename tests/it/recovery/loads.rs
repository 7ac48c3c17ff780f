//! Schemas and data that come from dumps, logical replication and test cleaners.

use pgfleet::testing::TempPostgres;
use pgfleet::{Declare, Remove};
use tokio_postgres::Client;

use crate::support::backup::{Dump, FORMAT_1};
use crate::support::cli::ok;
use crate::support::db::TestDb;
use crate::support::fleet::{LONG, holds, replica, value};
use crate::support::holder::{Holder, job, until};
use crate::support::passes::fails_with;

const KEYS: [&str; 4] = ["a", "b", "c", "d"];

/// Leaves the rows a, b, c and d, each with its key as its checkpoint. Returns the last token.
async fn store_rows(db: &TestDb) -> i64 {
    let mut holder = Holder::start(replica(db.url(), "first", LONG)).await;
    let mut token = 0;
    for key in KEYS {
        let tick = holder.run(key).await;
        let tx = tick.transaction().await.unwrap();
        tx.save_checkpoint(key).await.unwrap();
        tx.commit().await.unwrap();
        token = tick.token();
    }
    holder.fleet.shutdown().await.unwrap();
    token
}

/// Starts a replica, and checks that each row has its own checkpoint and a higher token.
async fn rows_go_on(db: &TestDb, last_token: i64, how: &str) {
    let mut holder = Holder::start(replica(db.url(), "second", LONG)).await;
    let sql = db.client().await;
    sql.batch_execute("UPDATE pgfleet.horizon SET marked_at = '2000-01-01'").await.unwrap();
    until(&sql, "SELECT marked_at > '2000-01-02' FROM pgfleet.horizon").await;
    for _ in KEYS {
        let tick = holder.tick().await;
        assert_eq!(
            tick.checkpoint::<String>().await.unwrap().as_deref(),
            Some(tick.key()),
            "{how}"
        );
        assert!(tick.token() > last_token, "{how}");
    }
    assert_eq!(holder.run("new").await.checkpoint::<String>().await.unwrap(), None, "{how}");
    holder.fleet.shutdown().await.unwrap();
}

/// The schema's tables by name.
async fn tables(sql: &Client) -> Vec<String> {
    let names = "SELECT ARRAY(SELECT 'pgfleet.' || tablename FROM pg_tables
                              WHERE schemaname = 'pgfleet' ORDER BY 1)";
    value(sql, names).await
}

#[tokio::test]
async fn each_row_has_its_own_checkpoint_when_schema_and_data_are_loaded_apart() {
    let source = TestDb::new().await;
    let token = store_rows(&source).await;
    let ways: [(&[&str], &[&str]); 4] = [
        (&[], &["--data-only"]),
        (&[], &["--data-only", "--jobs=4"]),
        (&[], &["--data-only", "--disable-triggers"]),
        (&["--column-inserts"], &["--data-only", "--single-transaction"]),
    ];
    for (dumped, loaded) in ways {
        let (dump, db) = (Dump::of(&source, dumped).await, TestDb::new().await);
        dump.restore(&db, &["--schema-only"]).await;
        dump.restore(&db, loaded).await;
        rows_go_on(&db, token, &format!("{dumped:?} {loaded:?}")).await;
    }
}

#[tokio::test]
async fn each_row_has_its_own_checkpoint_when_the_tables_are_emptied_and_loaded_again() {
    for way in ["TRUNCATE", "DELETE FROM"] {
        let db = TestDb::new().await;
        let (token, sql) = (store_rows(&db).await, db.client().await);
        let dump = Dump::of(&db, &[]).await;
        let mut tables = tables(&sql).await;
        // The rows go last, so that whatever their removal leaves behind stays.
        tables.sort_by_key(|table| table == "pgfleet.worker");
        for table in tables {
            sql.batch_execute(&format!("{way} {table}")).await.unwrap();
        }
        dump.restore(&db, &["--data-only"]).await;
        rows_go_on(&db, token, way).await;
    }
}

#[tokio::test]
async fn each_row_has_its_own_checkpoint_when_the_rows_are_loaded_before_their_checkpoints() {
    let db = TestDb::new().await;
    let (token, sql) = (store_rows(&db).await, db.client().await);
    let dump = Dump::of(&db, &[]).await;
    sql.batch_execute("DELETE FROM pgfleet.worker; DELETE FROM pgfleet.saved_checkpoint")
        .await
        .unwrap();
    for table in ["--table=worker", "--table=saved_checkpoint"] {
        dump.restore(&db, &["--data-only", table]).await;
    }
    rows_go_on(&db, token, "table by table").await;
}

#[tokio::test]
async fn a_copy_of_a_row_that_was_removed_here_or_still_exists_is_a_new_row() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    store_rows(&db).await;
    let copies = "
        CREATE TABLE copy AS SELECT * FROM pgfleet.worker WHERE key IN ('a', 'b');
        DELETE FROM pgfleet.worker WHERE key = 'a';
        UPDATE copy SET key = 'clone of b' WHERE key = 'b';
        INSERT INTO pgfleet.worker SELECT * FROM copy;
        INSERT INTO pgfleet.worker (kind, key, id, switched_at)
        SELECT 'twin', n, 7, '2020-01-01' FROM generate_series(1, 2) n;
        WITH gone AS (DELETE FROM pgfleet.worker WHERE key = 'c' RETURNING *)
        INSERT INTO pgfleet.worker SELECT * FROM gone";
    sql.batch_execute(copies).await.unwrap();
    let saved = "SELECT ARRAY(SELECT key FROM pgfleet.checkpoint ORDER BY 1)";
    assert_eq!(value::<Vec<String>>(&sql, saved).await, ["b", "d"]);

    let emptied =
        "INSERT INTO copy SELECT * FROM pgfleet.worker WHERE key = 'd'; TRUNCATE pgfleet.worker;
                   INSERT INTO pgfleet.worker SELECT * FROM copy WHERE key = 'd'";
    sql.batch_execute(emptied).await.unwrap();
    assert_eq!(value::<Vec<String>>(&sql, saved).await, [""; 0]);
    let mut sweeper = Holder::start(replica(db.url(), "a", LONG)).await;
    // The claim of `d` locks the entry of its earlier life, which a sweep would leave for the next round.
    sweeper.tick().await;
    sql.batch_execute("UPDATE pgfleet.horizon SET marked_at = '2000-01-01'").await.unwrap();
    until(&sql, "NOT EXISTS (SELECT FROM pgfleet.saved_checkpoint)").await;
}

#[tokio::test]
async fn a_fleet_carries_on_after_a_move_by_logical_replication_without_its_sequences() {
    let source =
        TestDb::private_with(TempPostgres::builder().setting("wal_level", "logical")).await;
    let db = TestDb::new().await;
    let (from, sql) = (source.client().await, db.client().await);
    let token = store_rows(&source).await;
    let failing = |url, error: &'static str| {
        replica(url, error, LONG).worker_fn("job", move |_| async move { Err(error.into()) })
    };
    let before = failing(source.url(), "before the move").start().await.unwrap();
    fails_with(&from, "a", "before the move").await;
    before.shutdown().await.unwrap();

    Dump::of(&source, &[]).await.restore(&db, &["--schema-only"]).await;
    from.batch_execute("CREATE PUBLICATION moving FOR ALL TABLES").await.unwrap();
    let subscribe =
        format!("CREATE SUBSCRIPTION moving CONNECTION '{}' PUBLICATION moving", source.url());
    sql.batch_execute(&subscribe).await.unwrap();
    until(&sql, "SELECT bool_and(srsubstate IN ('s', 'r')) FROM pg_subscription_rel").await;
    sql.batch_execute("DROP SUBSCRIPTION moving").await.unwrap();

    let after = failing(db.url(), "after the move").start().await.unwrap();
    fails_with(&sql, "a", "after the move").await;
    let more = (0..20).map(|key| Declare::new("other", key.to_string()));
    assert_eq!(after.send(Declare::many(more)).await, Ok(20));
    after.shutdown().await.unwrap();
    rows_go_on(&db, token, "logical replication").await;
}

#[tokio::test]
async fn a_schema_that_was_loaded_without_its_data_starts() {
    for is_current in [true, false] {
        let (source, db) = (TestDb::new().await, TestDb::new().await);
        match is_current {
            true => drop(ok(source.url(), "migrate").await),
            false => source.client().await.batch_execute(FORMAT_1).await.unwrap(),
        }
        Dump::of(&source, &[]).await.restore(&db, &["--schema-only"]).await;
        let mut holder = Holder::start(replica(db.url(), "a", LONG).migrate(!is_current)).await;
        assert_eq!(holder.run("x").await.key(), "x");
        let sql = db.client().await;
        assert_eq!(sql.execute("UPDATE pgfleet.setting SET notify = false", &[]).await.unwrap(), 1);
    }
}

#[tokio::test]
async fn a_fleet_works_after_a_test_cleaner_has_emptied_its_tables() {
    for way in ["TRUNCATE {} RESTART IDENTITY", "DELETE FROM {}"] {
        let db = TestDb::new().await;
        let sql = db.client().await;
        let (mut a, old) = Holder::of_x(db.url()).await;
        let mut tables = tables(&sql).await;
        tables.retain(|table| table != "pgfleet.migration");
        let clean: Vec<_> = tables.iter().map(|table| way.replace("{}", table)).collect();
        // The cleaner's locks may meet the replica's in any order.
        while sql.batch_execute(&clean.join(";")).await.is_err() {}

        holds(&a.fleet, &[]).await;
        assert!(a.run("x").await.token() > old.token());
        let b = Holder::start(replica(db.url(), "b", LONG)).await;
        b.fleet.send(Remove::new("job", "x")).await.unwrap();
        b.fleet.send(job("y").target(2)).await.unwrap();
        holds(&a.fleet, &["y"]).await;
    }
}
