//! Ways in which a pass could write around the fence through sqlx, by mistake.

use futures_util::FutureExt;
use pgfleet::cursor::{self, Batch};
use pgfleet::{BoxError, Fleet, Tick};

use super::pool::{pool, write, writing};
use super::sqlx::{Connection, Executor, PgConnection};
use crate::drivers::{Event, cursor_on_events, five_events};
use crate::support::backup::Dump;
use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica, value};
use crate::support::holder::{Holder, entries, impatient, job, ledger, until};
use crate::support::pgbouncer::PgBouncer;

#[tokio::test]
async fn a_pool_on_another_fleets_database_fails_the_row_with_the_cause() {
    let (db, other) = (TestDb::new().await, TestDb::new().await);
    Fleet::builder(other.url()).start().await.unwrap();
    let (sql, other_sql, pool) = (db.client().await, ledger(&other).await, pool(other.url(), 1));
    let pass = move |tick: Tick| {
        let pool = pool.clone();
        async move {
            let mut tx = tick.sqlx_transaction(&pool).await?;
            write(&mut tx, 1).await?;
            Ok::<_, BoxError>(tx.commit().await?)
        }
    };
    let a = replica(db.url(), "a", LONG).worker_fn(impatient(), pass).start().await.unwrap();
    a.send(job("x")).await.unwrap();
    until(&sql, "SELECT state = 'failing' AND failures > 1 FROM pgfleet.worker_state").await;
    let error: String = value(&sql, "SELECT last_error FROM pgfleet.worker_state").await;
    assert!(error.contains(db.name()) && error.contains(other.name()), "{error}");
    assert_eq!(value::<i64>(&sql, "SELECT count(*) FROM pgfleet.history").await, 1);
    assert_eq!(entries(&other_sql).await, [0; 0]);
}

#[tokio::test]
async fn a_pool_on_a_copy_that_has_the_claim_gives_no_transaction() {
    let (db, copy) = (TestDb::new().await, TestDb::new().await);
    let (sql, (_a, tick)) = (ledger(&db).await, Holder::of_x(db.url()).await);
    Dump::of(&db, &[]).await.restore(&copy, &[]).await;
    writing(&tick, &pool(db.url(), 1), 1).await.commit().await.unwrap();
    let error = tick.sqlx_transaction(&pool(copy.url(), 1)).await.unwrap_err();
    assert!(error.to_string().contains(copy.name()) && !error.is_retryable(), "{error}");
    assert_eq!(entries(&sql).await, [1]);
}

/// Writes each number in a savepoint, or else without one, whatever has failed before.
async fn careless(connection: &mut PgConnection) {
    for n in 2..5 {
        if let Ok(mut nested) = connection.begin().await {
            let _ = write(&mut nested, n).await;
            let _ = nested.commit().await;
        }
        let _ = write(connection, n).await;
    }
}

#[tokio::test]
async fn a_helper_that_goes_on_after_a_failed_begin_commits_nothing() {
    let db = TestDb::new().await;
    let (sql, pool) = (ledger(&db).await, pool(db.url(), 1));
    let (_a, tick) = Holder::of_x(db.url()).await;

    let mut tx = writing(&tick, &pool, 1).await;
    tx.execute("SELECT 1 / 0").await.unwrap_err();
    careless(&mut tx).await;
    tx.commit().await.unwrap_err();

    let mut tx = writing(&tick, &pool, 1).await;
    let connection: &mut PgConnection = &mut tx;
    // The answer to SAVEPOINT cannot come before that of the dropped statement.
    assert!(connection.execute("SELECT pg_sleep(0.2)").now_or_never().is_none());
    assert!(connection.begin().now_or_never().is_none());
    careless(connection).await;
    tx.commit().await.unwrap_err();
    assert_eq!(entries(&sql).await, [0; 0]);

    // However a transaction ends, the pool's next borrower can write.
    writing(&tick, &pool, 5).await.commit().await.unwrap();
    write(&mut pool.acquire().await.unwrap(), 6).await.unwrap();
    drop(writing(&tick, &pool, 0).await);
    write(&mut pool.acquire().await.unwrap(), 7).await.unwrap();
    assert_eq!(entries(&sql).await, [5, 6, 7]);
}

#[tokio::test]
async fn a_failed_begin_leaves_a_poolers_server_connection_writable() {
    let db = TestDb::new().await;
    let (sql, bouncer) = (ledger(&db).await, PgBouncer::start(db.url()).await);
    let server: super::sqlx::postgres::PgConnectOptions = bouncer.url().parse().unwrap();
    let pool = super::sqlx::PgPool::connect_lazy_with(server.extra_float_digits(None));
    let (_a, tick) = Holder::of_x(db.url()).await;
    let mut tx = writing(&tick, &pool, 1).await;
    let connection: &mut PgConnection = &mut tx;
    connection.execute("SELECT 1 / 0").await.unwrap_err();
    connection.begin().await.unwrap_err();
    // sqlx 0.9 first fails to roll back to the savepoint.
    let _ = connection.ping().await;
    connection.ping().await.unwrap();
    pool.execute("INSERT INTO ledger (n) VALUES (2)").await.unwrap();
    assert_eq!(entries(&sql).await, [2]);
}

#[tokio::test]
async fn a_pass_that_sends_commit_itself_gets_no_further_transaction() {
    let db = TestDb::new().await;
    let (sql, pool) = (ledger(&db).await, pool(db.url(), 1));
    let (_a, tick) = Holder::of_x(db.url()).await;
    let mut tx = writing(&tick, &pool, 1).await;
    tx.execute("COMMIT").await.unwrap();
    write(&mut tx, 2).await.unwrap_err();
    for error in [tx.commit().await.unwrap_err(), tick.sqlx_transaction(&pool).await.unwrap_err()] {
        assert!(error.to_string().contains("sent COMMIT itself"), "{error}");
    }
    assert_eq!(entries(&sql).await, [1]);
}

#[tokio::test]
async fn a_handler_gets_no_transaction_from_its_tick() {
    let db = TestDb::new().await;
    let (_sql, pool) = (five_events(&db).await, pool(db.url(), 1));
    let worker = cursor::worker(move |batch: Batch<Event>| {
        let pool = pool.clone();
        async move { Ok(batch.tick().sqlx_transaction(&pool).await?.commit().await?) }
    });
    let mut cursor = cursor_on_events(Fleet::builder(db.url()).worker("job", worker)).await;
    let error = cursor.tick().await.unwrap_err().to_string();
    assert!(error.contains("would be repeated"), "{error}");
}
