//! Ways in which a pass could write around the fence by mistake.

use deadpool_postgres::{Manager, Pool};
use pgfleet::Tick;
use tokio_postgres::NoTls;

use crate::support::backup::Dump;
use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica, value};
use crate::support::holder::{Holder, entries, ledger, until, writing};
use crate::support::wait::eventually;

const LEFT_OPEN: [&str; 2] = [
    "BEGIN; INSERT INTO ledger (n) VALUES (0)",
    "BEGIN; INSERT INTO ledger (n) VALUES (0); SELECT 1 / 0",
];

fn app_pool(db: &TestDb) -> Pool {
    Pool::builder(Manager::new(db.url().parse().unwrap(), NoTls)).max_size(1).build().unwrap()
}

#[tokio::test]
async fn a_transaction_left_open_on_a_passs_connection_is_rolled_back_at_once() {
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    let mut a = Holder::start(replica(db.url(), "a", LONG).pool(app_pool(&db))).await;
    let tick = a.run("x").await;
    for (n, statements) in (1..).zip(LEFT_OPEN) {
        let _ = tick.connection().await.unwrap().batch_execute(statements).await;
        writing(&tick, n).await.commit().await.unwrap();
    }
    assert_eq!(entries(&sql).await, [1, 2]);

    tick.connection().await.unwrap().batch_execute(LEFT_OPEN[0]).await.unwrap();
    until(&sql, "NOT EXISTS (SELECT FROM pg_locks WHERE relation = 'ledger'::regclass)").await;
}

#[tokio::test]
async fn a_transaction_left_open_on_the_fleets_pool_is_rolled_back() {
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    let mut a = Holder::start(replica(db.url(), "a", LONG).pool_size(1)).await;
    let tick = a.run("x").await;
    for (n, statements) in (1..).zip(LEFT_OPEN) {
        let _ = a.fleet.pool().get().await.unwrap().batch_execute(statements).await;
        writing(&tick, n).await.commit().await.unwrap();
    }
    assert_eq!(entries(&sql).await, [1, 2]);

    // A connection that only pgfleet has used costs its next borrower no statement.
    let client = a.fleet.pool().get().await.unwrap();
    let last = "SELECT count(*) FROM pg_stat_activity
                WHERE datname = current_database() AND application_name = 'pgfleet pass' AND query LIKE '%_commit(%'";
    assert_eq!(value::<i64>(&sql, last).await, 1);
    drop(client);
}

#[tokio::test]
async fn the_apps_pool_on_a_copy_of_the_database_gives_no_connection() {
    let (db, copy) = (TestDb::new().await, TestDb::new().await);
    ledger(&db).await;
    let mut a = Holder::start(replica(db.url(), "a", LONG).pool(app_pool(&copy))).await;
    let tick = a.run("x").await;
    Dump::of(&db, &[]).await.restore(&copy, &[]).await;
    for error in [
        tick.transaction().await.unwrap_err(),
        tick.checkpoint::<i64>().await.unwrap_err(),
        tick.connection().await.unwrap_err(),
    ] {
        let error = error.to_string();
        assert!(error.contains(db.name()) && error.contains(copy.name()), "{error}");
    }
    assert_eq!(tick.stop_reason(), None);
}

async fn refusal(tick: &Tick) -> Option<String> {
    tick.transaction().await.err().map(|error| error.to_string())
}

#[tokio::test]
async fn a_pass_that_sends_commit_itself_gets_no_further_transaction() {
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    let mut a = Holder::start(replica(db.url(), "a", LONG).pool_size(1)).await;
    let (commits, drops, innocent) = (a.run("x").await, a.run("y").await, a.run("z").await);

    let tx = commits.transaction().await.unwrap();
    tx.save_checkpoint("kept in memory").await.unwrap();
    tx.commit().await.unwrap();
    commits.checkpoint::<String>().await.unwrap();
    let tx = writing(&commits, 1).await;
    tx.batch_execute("COMMIT").await.unwrap();
    let error = tx.commit().await.unwrap_err();
    assert!(error.to_string().contains("sent COMMIT itself") && !error.is_retryable(), "{error}");
    assert_eq!(refusal(&commits).await, Some(error.to_string()));

    writing(&drops, 2).await.batch_execute("COMMIT; BEGIN").await.unwrap();
    let why = eventually("a refusal", async || refusal(&drops).await, Option::is_some).await;
    assert_eq!(why, Some(error.to_string()));

    drop(writing(&innocent, 0).await);
    writing(&innocent, 3).await.commit().await.unwrap();
    assert_eq!(entries(&sql).await, [1, 2, 3]);
}

#[tokio::test]
async fn no_checkpoint_is_saved_once_the_pass_has_rolled_back_itself() {
    let db = TestDb::new().await;
    let (_a, tick) = Holder::of_x(db.url()).await;
    let tx = tick.transaction().await.unwrap();
    tx.batch_execute("ROLLBACK").await.unwrap();
    tx.save_checkpoint(&1).await.unwrap();
    tx.commit().await.unwrap_err();
    assert_eq!(tick.checkpoint::<i64>().await.unwrap(), None);
}

#[tokio::test]
async fn the_sql_fence_is_refused_outside_a_transaction() {
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    let (_a, tick) = Holder::of_x(db.url()).await;
    let (token, write) = (tick.token(), "INSERT INTO ledger (n) VALUES (1)");
    let fence = format!("SELECT pgfleet.fence({token})");
    for outcome in [sql.batch_execute(&fence).await, sql.execute(&fence, &[]).await.map(drop)] {
        assert_eq!(outcome.unwrap_err().code().unwrap().code(), "25P01");
    }
    for whole in [
        format!("{fence}; {write}"),
        format!("WITH written AS ({write}) {fence}"),
        format!("BEGIN; {fence}; COMMIT"),
        format!("SELECT pgfleet.save_checkpoint({token}, '7')"),
    ] {
        sql.batch_execute(&whole).await.expect(&whole);
    }
    for statement in ["BEGIN", "SET CONSTRAINTS ALL IMMEDIATE", &fence, "COMMIT"] {
        sql.execute(statement, &[]).await.expect(statement);
    }
    assert_eq!((entries(&sql).await, tick.checkpoint().await.unwrap()), (vec![1, 1], Some(7)));
}

#[tokio::test]
async fn one_statement_that_does_all_the_work_needs_no_begin() {
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    let mut a = Holder::start(replica(db.url(), "a", LONG).schema("public")).await;
    let token = a.run("x").await.token();
    let function = "CREATE FUNCTION write_all(token bigint, numbers bigint[]) RETURNS void LANGUAGE plpgsql AS $$
                    BEGIN
                        PERFORM fence(token);
                        IF numbers <> '{}' THEN INSERT INTO ledger (n) SELECT unnest(numbers); END IF;
                    END $$";
    sql.batch_execute(function).await.unwrap();
    let mut refused = Vec::new();
    for whole in [
        format!("WITH written AS (INSERT INTO ledger (n) VALUES (1)) SELECT fence({token})"),
        format!("SELECT fence({token}), tell('job', 'x', '1')"),
        format!("SELECT write_all({token}, '{{2}}')"),
        format!("SELECT write_all({token}, '{{}}')"),
    ] {
        refused.extend(sql.execute(&whole, &[]).await.err().map(|_| whole));
    }
    assert_eq!((refused, entries(&sql).await), (vec![], vec![1, 2]));
}
