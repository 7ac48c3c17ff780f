//! `tick.sqlx_transaction()`: its outcomes, and what it works with.

use std::error::Error;
use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;
use pgfleet::FencedError::{Aborted, ClaimLost, OutcomeUnknown, Unavailable};
use pgfleet::{
    Drain, ManagerConfig, SqlxTransaction, SqlxTransactionError, StopReason, Tick, Wake,
};

use super::pool::{pool, write, writing};
use super::sqlx::{self, Connection, Executor, PgPool, Row};
use crate::support::db::TestDb;
use crate::support::fleet::{LONG, holds, replica, value};
use crate::support::holder::{Holder, entries, ledger, until};
use crate::support::proxy::{Loss, Proxy};
use crate::support::wait::within;

const LEVELS: [&str; 3] = [
    "SET TRANSACTION ISOLATION LEVEL READ COMMITTED",
    "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ",
    "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE",
];

async fn writing_at(level: &'static str, tick: &Tick, pool: &PgPool) -> SqlxTransaction<PgPool> {
    let mut tx = tick.sqlx_transaction(pool).await.unwrap();
    tx.execute(level).await.unwrap();
    tx.execute("SELECT FROM ledger").await.unwrap();
    write(&mut tx, 1).await.unwrap();
    tx
}

/// The SQLSTATE of an abort, and whether it is worth retrying.
#[track_caller]
fn abort(outcome: Result<(), SqlxTransactionError<sqlx::Error>>) -> (String, bool) {
    let error = outcome.unwrap_err();
    assert!(error.source().is_some_and(|source| source.is::<sqlx::Error>()), "{error:?}");
    let Aborted(sqlx::Error::Database(refusal)) = &error else { panic!("{error:?}") };
    (refusal.code().unwrap().into_owned(), error.is_retryable())
}

#[tokio::test]
async fn a_commit_after_a_takeover_is_a_lost_claim_at_every_level() {
    let db = TestDb::new().await;
    let (sql, pool) = (ledger(&db).await, pool(db.url(), 4));
    let (a, old) = Holder::of_x(db.url()).await;
    let mut b = Holder::start(replica(db.url(), "b", LONG)).await;
    let mut open = Vec::new();
    for level in LEVELS {
        open.push(writing_at(level, &old, &pool).await);
    }
    a.fleet.send(Drain).await.unwrap();
    let new = b.tick().await;

    assert!(matches!(old.sqlx_transaction(&pool).await, Err(ClaimLost)));
    for tx in open {
        let outcome = tx.commit().await;
        assert!(matches!(outcome, Err(ClaimLost)), "{outcome:?}");
    }
    writing(&new, &pool, 2).await.commit().await.unwrap();
    assert_eq!(entries(&sql).await, [2]);
}

#[tokio::test]
async fn a_takeover_ends_a_frozen_holders_transaction_and_the_holder_learns_of_it() {
    let db = TestDb::new().await;
    let (sql, pool) = (ledger(&db).await, pool(db.url(), 2));
    sql.batch_execute("CREATE UNIQUE INDEX ON ledger (n)").await.unwrap();
    let rarely = ManagerConfig::default().instance_ttl(LONG).reconcile_interval(LONG);
    let mut a = Holder::start(replica(db.url(), "a", LONG).config(rarely).listen(false)).await;
    let old = a.run("x").await;
    let frozen = writing(&old, &pool, 1).await;
    let mut b = Holder::start(replica(db.url(), "b", LONG)).await;
    sql.batch_execute("UPDATE pgfleet.lease SET expires_at = now() WHERE name = 'a'")
        .await
        .unwrap();
    let new = b.tick().await;
    within("the successor's write", writing(&new, &pool, 1)).await.commit().await.unwrap();

    frozen.commit().await.unwrap_err();
    assert!(matches!(writing(&old, &pool, 2).await.commit().await, Err(ClaimLost)));
    assert_eq!(old.stop_reason(), Some(StopReason::ClaimLost));
    assert_eq!(entries(&sql).await, [1]);
}

#[tokio::test]
async fn a_commit_that_takes_no_effect_is_an_abort() {
    let db = TestDb::new().await;
    let (sql, pool) = (ledger(&db).await, pool(db.url(), 2));
    let (_a, tick) = Holder::of_x(db.url()).await;
    // sqlx's own commit returns Ok here.
    let mut failed = writing(&tick, &pool, 7).await;
    failed.execute("SELECT 1 / 0").await.unwrap_err();
    assert_eq!(abort(failed.commit().await), ("25P02".into(), false));

    let mut ended = writing(&tick, &pool, 7).await;
    ended.execute("ROLLBACK").await.unwrap();
    assert_eq!(abort(ended.commit().await), ("25000".into(), false));

    let first = writing_at(LEVELS[2], &tick, &pool).await;
    let skewed = writing_at(LEVELS[2], &tick, &pool).await;
    first.commit().await.unwrap();
    assert_eq!(abort(skewed.commit().await), ("40001".into(), true));

    sql.batch_execute("ALTER TABLE ledger ADD UNIQUE (n) INITIALLY DEFERRED").await.unwrap();
    assert_eq!(abort(writing(&tick, &pool, 1).await.commit().await), ("23505".into(), false));
    assert_eq!(tick.stop_reason(), None);
    assert_eq!(entries(&sql).await, [1]);
}

#[tokio::test]
async fn a_commit_whose_reply_is_lost_has_an_unknown_outcome() {
    let db = TestDb::new().await;
    let (sql, proxy) = (ledger(&db).await, Proxy::start(db.port()));
    let pool = pool(&db.url_via(proxy.port()), 2);
    let (_a, tick) = Holder::of_x(db.url()).await;
    let mut tx = writing(&tick, &pool, 1).await;
    tx.save_checkpoint(&1).await.unwrap();
    proxy.lose_reply("_commit(", Loss::Cut);
    let outcome = tx.commit().await;
    assert!(matches!(outcome, Err(OutcomeUnknown(_))), "{outcome:?}");
    // It goes either way: the clean-up may end the backend before it has committed.
    let committed = tick.checkpoint().await.unwrap() == Some(1);
    assert_eq!(entries(&sql).await.contains(&1), committed);
}

#[tokio::test]
async fn the_next_transaction_begins_only_once_a_dropped_commit_can_no_longer_take_effect() {
    let db = TestDb::new().await;
    let (sql, pool) = (ledger(&db).await, pool(db.url(), 2));
    let slow = "CREATE FUNCTION linger() RETURNS trigger LANGUAGE plpgsql AS
                    'BEGIN PERFORM pg_sleep(600); RETURN NULL; END';
                CREATE CONSTRAINT TRIGGER linger AFTER INSERT ON ledger INITIALLY DEFERRED
                    FOR EACH ROW EXECUTE FUNCTION linger()";
    sql.batch_execute(slow).await.unwrap();
    let (_a, tick) = Holder::of_x(db.url()).await;
    let committing = "EXISTS (SELECT FROM pg_stat_activity
                              WHERE datname = current_database() AND wait_event = 'PgSleep'
                                AND query LIKE '%AND CHAIN')";
    let tx = writing(&tick, &pool, 1).await;
    tokio::select! {
        outcome = tx.commit() => panic!("{outcome:?}"),
        () = until(&sql, committing) => {}
    }
    let _next = tick.sqlx_transaction(&pool).await.unwrap();
    assert!(!value::<bool>(&sql, &format!("SELECT {committing}")).await);
}

#[tokio::test]
async fn a_nested_transaction_is_a_savepoint() {
    let db = TestDb::new().await;
    let (sql, pool) = (ledger(&db).await, pool(db.url(), 1));
    let (_a, tick) = Holder::of_x(db.url()).await;
    let mut tx = tick.sqlx_transaction(&pool).await.unwrap();
    let mut kept: sqlx::Transaction<'_, sqlx::Postgres> = tx.begin().await.unwrap();
    write(&mut kept, 1).await.unwrap();
    kept.commit().await.unwrap();
    assert_eq!(entries(&sql).await, [0; 0]);

    let mut failed = tx.begin().await.unwrap();
    write(&mut failed, 2).await.unwrap();
    failed.execute("SELECT 1 / 0").await.unwrap_err();
    drop(failed);
    tx.commit().await.unwrap();
    assert_eq!(entries(&sql).await, [1]);
}

#[tokio::test]
async fn no_statement_runs_once_sqlx_has_ended_the_transaction() {
    let db = TestDb::new().await;
    let (sql, pool) = (ledger(&db).await, pool(db.url(), 1));
    let (_a, tick) = Holder::of_x(db.url()).await;
    let mut tx = writing(&tick, &pool, 1).await;
    tx.execute("SELECT 1 / 0").await.unwrap_err();
    tx.begin().await.unwrap_err();

    let further = AssertUnwindSafe(async { write(&mut tx, 2).await }).catch_unwind().await;
    assert!(further.unwrap_err().downcast::<String>().unwrap().contains("a nested begin() failed"));
    assert!(matches!(tx.save_checkpoint(&2).await, Err(OutcomeUnknown(_))));
    assert!(matches!(tx.commit().await, Err(OutcomeUnknown(_))));
    writing(&tick, &pool, 3).await.commit().await.unwrap();
    assert_eq!((entries(&sql).await, tick.checkpoint::<i64>().await.unwrap()), (vec![3], None));
}

#[tokio::test]
async fn checkpoints_and_a_suspension_take_effect_only_with_the_commit() {
    let db = TestDb::new().await;
    let (sql, pool) = (ledger(&db).await, pool(db.url(), 1));
    let (a, tick) = Holder::of_x(db.url()).await;
    for commits in [false, true] {
        let mut tx = tick.sqlx_transaction(&pool).await.unwrap();
        assert_eq!(tx.checkpoint::<String>().await.unwrap(), None);
        tx.save_checkpoint("it's \\ here").await.unwrap();
        assert_eq!(tx.checkpoint::<String>().await.unwrap().unwrap(), "it's \\ here");
        let wrong_type = tx.checkpoint::<i64>().await;
        assert!(matches!(wrong_type, Err(SqlxTransactionError::Checkpoint(_))));
        tx.suspend("it's \\ revoked\0").await.unwrap();
        assert_eq!(tick.stop_reason(), None);
        if commits { tx.commit().await.unwrap() } else { tx.rollback().await }
    }
    assert_eq!(tick.stop_reason(), Some(StopReason::Suspended));
    holds(&a.fleet, &[]).await;
    let stored =
        "SELECT suspended_reason || value::text FROM pgfleet.worker_state, pgfleet.checkpoint";
    assert_eq!(value::<String>(&sql, stored).await, "it's \\ revoked\u{fffd}\"it's \\\\ here\"");
}

#[tokio::test]
async fn a_pass_may_switch_to_a_role_with_no_rights_on_the_schema() {
    let db = TestDb::private().await;
    let (sql, pool) = (ledger(&db).await, pool(db.url(), 1));
    sql.batch_execute("CREATE ROLE tenant; GRANT ALL ON ledger TO tenant").await.unwrap();
    let (_a, tick) = Holder::of_x(db.url()).await;
    let mut tx = tick.sqlx_transaction(&pool).await.unwrap();
    tx.execute("SET LOCAL ROLE tenant").await.unwrap();
    tx.save_checkpoint(&1).await.unwrap();
    assert_eq!(tx.send(Wake::new("job", "x")).await, Ok(1));
    let role: String = tx.fetch_one("SELECT current_user::text").await.unwrap().get(0);
    assert_eq!(role, "tenant");
    write(&mut tx, 1).await.unwrap();
    tx.commit().await.unwrap();

    // A call that is dropped may leave the first role in force, so nothing more is committed.
    let mut tx = writing(&tick, &pool, 2).await;
    sql.batch_execute("BEGIN; LOCK pgfleet.worker").await.unwrap();
    assert!(tx.suspend("").now_or_never().is_none());
    sql.batch_execute("COMMIT").await.unwrap();
    assert!(matches!(tx.commit().await, Err(Unavailable(_))));
    assert_eq!(entries(&sql).await, [1]);
}
