//! The app's pool gets its connections back as it gave them.

use std::time::Duration;

use pgfleet::{BoxError, Kind, RetryPolicy, SqlxTransaction, SqlxTransactionError, Tick};

use super::sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use super::sqlx::{self, Executor, PgConnection, PgPool, Row};
use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica};
use crate::support::holder::{Holder, entries, job, ledger, until};
use crate::support::pgbouncer::PgBouncer;
use crate::support::proxy::Proxy;
use crate::support::wait::{DEADLINE, eventually_eq, within};

fn options(size: u32) -> PgPoolOptions {
    PgPoolOptions::new().max_connections(size).acquire_timeout(DEADLINE)
}

pub fn pool(url: &str, size: u32) -> PgPool {
    let server: PgConnectOptions = url.parse().unwrap();
    options(size).connect_lazy_with(server.application_name("app"))
}

pub async fn write(connection: &mut PgConnection, n: i64) -> Result<(), sqlx::Error> {
    let insert = sqlx::query("INSERT INTO public.ledger (n) VALUES ($1)").persistent(false);
    insert.bind(n).execute(connection).await.map(drop)
}

/// An open transaction that has written `n` to the ledger.
pub async fn writing(tick: &Tick, pool: &PgPool, n: i64) -> SqlxTransaction<PgPool> {
    let mut tx = tick.sqlx_transaction(pool).await.unwrap();
    write(&mut tx, n).await.unwrap();
    tx
}

async fn step(tick: &Tick, pool: &PgPool) -> Result<(), BoxError> {
    let mut tx = tick.sqlx_transaction(pool).await?;
    let next = tx.checkpoint::<i64>().await?.unwrap_or(0) + 1;
    write(&mut tx, next).await?;
    tx.save_checkpoint(&next).await?;
    Ok(tx.commit().await?)
}

async fn is_clean(pool: &PgPool) -> bool {
    let clean =
        "SELECT current_setting('application_name') = 'app' AND now() = statement_timestamp()";
    within("the pool's one connection", pool.fetch_one(clean)).await.unwrap().get(0)
}

#[tokio::test]
async fn a_pass_dropped_at_any_await_leaves_a_clean_connection() {
    let db = TestDb::new().await;
    // sqlx does not wait for an answer that has already come.
    let proxy = Proxy::start(db.port());
    proxy.all().delay_replies(Duration::from_millis(10));
    let (sql, pool) = (ledger(&db).await, pool(&db.url_via(proxy.port()), 1));
    let (_a, tick) = Holder::of_x(db.url()).await;
    let mut finished = false;
    for awaits in 1.. {
        assert!(is_clean(&pool).await, "after being dropped at await {}", awaits - 1);
        if finished {
            assert!(awaits > 4, "a step takes more round trips than {awaits}");
            break;
        }
        let (mut pass, mut polls) = (Box::pin(step(&tick, &pool)), 0);
        // Each poll but the first follows a wake-up, so the pass is dropped one await later each time.
        std::future::poll_fn(|cx| {
            polls += 1;
            finished = pass.as_mut().poll(cx).map(Result::unwrap).is_ready();
            if finished || polls == awaits { ().into() } else { std::task::Poll::Pending }
        })
        .await;
    }
    let steps = entries(&sql).await;
    assert_eq!(steps, Vec::from_iter(1..=steps.len() as i64));
}

#[tokio::test]
async fn commits_and_rollbacks_keep_the_connection_and_draw_no_warning() {
    let db = TestDb::private().await;
    let (_sql, pool) = (ledger(&db).await, pool(db.url(), 1));
    let (_a, tick) = Holder::of_x(db.url()).await;
    let backend =
        async || pool.fetch_one("SELECT pg_backend_pid()").await.unwrap().get::<i32, _>(0);
    let first = backend().await;
    writing(&tick, &pool, 1).await.commit().await.unwrap();
    writing(&tick, &pool, 2).await.rollback().await;
    drop(writing(&tick, &pool, 3).await);
    assert_eq!(backend().await, first);
    assert!(is_clean(&pool).await);
    assert!(!db.server().log().unwrap().contains("WARNING"));
}

#[tokio::test]
async fn a_pass_that_times_out_has_its_statement_ended() {
    let db = TestDb::new().await;
    let (sql, pool) = (ledger(&db).await, pool(db.url(), 1));
    let kind = Kind::new("job").timeout(Duration::from_secs(2));
    let kind = kind.tick_retry(RetryPolicy::new(LONG, LONG));
    let passes = pool.clone();
    let a = replica(db.url(), "a", LONG).worker_fn(kind, move |tick: Tick| {
        let pool = passes.clone();
        async move {
            let mut tx = writing(&tick, &pool, 1).await;
            tx.execute("SELECT pg_sleep(600)").await?;
            Ok(tx.commit().await?)
        }
    });
    a.start().await.unwrap().send(job("x")).await.unwrap();
    until(&sql, "SELECT last_error = 'timed out after 2s' FROM pgfleet.worker_state").await;
    within("the pass's locks", sql.batch_execute("BEGIN; LOCK ledger; COMMIT")).await.unwrap();
    assert!(is_clean(&pool).await);
    assert_eq!(entries(&sql).await, [0; 0]);
}

#[tokio::test]
async fn a_dead_or_read_only_connection_is_replaced_and_a_useless_pool_is_unavailable() {
    let db = TestDb::new().await;
    let (sql, (_a, tick)) = (ledger(&db).await, Holder::of_x(db.url()).await);
    let pool = options(1).test_before_acquire(false).connect(db.url()).await.unwrap();
    let backend: i32 = pool.fetch_one("SELECT pg_backend_pid()").await.unwrap().get(0);
    eventually_eq("idle connections", async || pool.num_idle(), 1).await;
    sql.execute("SELECT pg_terminate_backend($1, 60000)", &[&backend]).await.unwrap();
    writing(&tick, &pool, 1).await.commit().await.unwrap();

    pool.execute("SET default_transaction_read_only = on").await.unwrap();
    writing(&tick, &pool, 2).await.commit().await.unwrap();

    let why_not = async |pool: &PgPool| match tick.sqlx_transaction(pool).await {
        Err(SqlxTransactionError::Unavailable(why)) => why.to_string(),
        other => panic!("{other:?}"),
    };
    let standby = db.url().parse::<PgConnectOptions>().unwrap();
    let standby = standby.options([("default_transaction_read_only", "on")]);
    assert_eq!(why_not(&options(1).connect_lazy_with(standby)).await, "the server is read-only");
    pool.close().await;
    assert!(why_not(&pool).await.contains("closed pool"));
}

#[tokio::test]
async fn a_silent_connection_gives_up_its_place_in_the_pool() {
    let db = TestDb::new().await;
    let (sql, proxy) = (ledger(&db).await, Proxy::start(db.port()));
    sql.batch_execute("CREATE UNIQUE INDEX ON ledger (n)").await.unwrap();
    let pool = pool(&db.url_via(proxy.port()), 1);
    let (_a, tick) = Holder::of_x(db.url()).await;
    let tx = writing(&tick, &pool, 1).await;
    proxy.all().silence_open();
    drop(tx);
    within("the next transaction", writing(&tick, &pool, 1)).await.commit().await.unwrap();
    assert_eq!(entries(&sql).await, [1]);
}

#[tokio::test]
async fn a_kinds_backlog_leaves_the_app_its_turn() {
    let db = TestDb::new().await;
    let (sql, pool) = (ledger(&db).await, pool(db.url(), 1));
    let mut a = Holder::start(replica(db.url(), "a", LONG).pool_size(1)).await;
    let tick = a.run("x").await;
    let busy = pool.acquire().await.unwrap();
    let backlog: Vec<_> = (0..20)
        .map(|_| {
            let (tick, pool) = (tick.clone(), pool.clone());
            tokio::spawn(async move { writing(&tick, &pool, 0).await.commit().await.unwrap() })
        })
        .collect();
    // This runtime has one thread, so by the end of a round trip they all wait.
    sql.batch_execute("SELECT pg_sleep(0.1)").await.unwrap();
    let queue_of_its_own = within("a read on the fleet's pool", tick.checkpoint::<i64>());
    assert_eq!(queue_of_its_own.await.unwrap(), None);
    let count = pool.fetch_one("SELECT count(*) FROM ledger");
    let (ahead, ()) = tokio::join!(count, async { drop(busy) });
    assert_eq!(ahead.unwrap().get::<i64, _>(0), 1);
    futures_util::future::try_join_all(backlog).await.unwrap();
}

#[tokio::test]
async fn it_works_behind_a_pooler_in_transaction_mode() {
    let db = TestDb::new().await;
    let (sql, pooler) = (ledger(&db).await, PgBouncer::start(db.url()).await);
    let server: PgConnectOptions = pooler.url().parse().unwrap();
    let pool = options(4).connect_lazy_with(server.extra_float_digits(None));
    let mut a = Holder::start(replica(db.url(), "a", LONG)).await;
    let ticks = [a.run("x").await, a.run("y").await, a.run("z").await];
    for _ in 0..10 {
        let steps = ticks.iter().map(|tick| step(tick, &pool));
        futures_util::future::try_join_all(steps).await.unwrap();
    }
    assert_eq!(entries(&sql).await, Vec::from_iter((1..=10).flat_map(|n| [n; 3])));
}
