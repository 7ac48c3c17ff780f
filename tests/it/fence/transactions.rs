//! `tick.transaction()`: its outcomes, and what it works with.

use std::time::Duration;

use deadpool_postgres::{Manager, Pool};
use pgfleet::{
    Declare, Drain, Error, Kind, Remove, SetPollRate, StopReason, Tick, TransactionError,
};
use tokio_postgres::IsolationLevel::{self, ReadCommitted, RepeatableRead, Serializable};
use tokio_postgres::NoTls;
use tokio_postgres::error::SqlState;

use crate::support::db::TestDb;
use crate::support::fleet::{LONG, holds, replica, value};
use crate::support::holder::{Holder, entries, job, ledger, until, write, writing};
use crate::support::proxy::{Loss, Proxy};
use crate::support::wait::within;

const LEVELS: [IsolationLevel; 3] = [ReadCommitted, RepeatableRead, Serializable];

#[track_caller]
fn assert_aborted(outcome: Result<(), TransactionError>, code: &SqlState) {
    match outcome {
        Err(TransactionError::Aborted(error)) => assert_eq!(error.code(), Some(code), "{error:?}"),
        other => panic!("expected an abort, but got {other:?}"),
    }
}

#[tokio::test]
async fn the_app_chooses_the_isolation_level() {
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    let (a, tick) = Holder::of_x(db.url()).await;
    let names = ["read committed", "repeatable read", "serializable"];
    for (n, (level, name)) in (1..).zip(LEVELS.into_iter().zip(names)) {
        let tx = tick.transaction_with(level).await.unwrap();
        write(&tx, &tick, n).await.unwrap();
        assert_eq!(value::<String>(&tx, "SHOW transaction_isolation").await, name);
        // A change to the row that leaves the claim standing is no conflict.
        a.fleet.send(SetPollRate::new("job", "x", Duration::from_secs(n as u64))).await.unwrap();
        tx.commit().await.unwrap();
    }
    assert_eq!(entries(&sql).await, [1, 2, 3]);
}

#[tokio::test]
async fn a_commit_after_a_takeover_is_a_lost_claim_at_every_level() {
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    let (a, old) = Holder::of_x(db.url()).await;
    let mut b = Holder::start(replica(db.url(), "b", LONG)).await;
    let mut open = Vec::new();
    for level in LEVELS {
        let tx = old.transaction_with(level).await.unwrap();
        write(&tx, &old, 1).await.unwrap();
        open.push(tx);
    }
    a.fleet.send(Drain).await.unwrap();
    let new = b.tick().await;
    assert!(new.token() > old.token());

    assert!(matches!(old.transaction().await, Err(TransactionError::ClaimLost)));
    for tx in open {
        let outcome = tx.commit().await;
        assert!(matches!(outcome, Err(TransactionError::ClaimLost)), "{outcome:?}");
    }
    writing(&new, 2).await.commit().await.unwrap();
    assert_eq!(entries(&sql).await, [2]);
}

#[tokio::test]
async fn a_commit_after_a_failed_statement_is_an_abort_at_every_level() {
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    let (_a, tick) = Holder::of_x(db.url()).await;
    for level in LEVELS {
        let tx = tick.transaction_with(level).await.unwrap();
        write(&tx, &tick, 1).await.unwrap();
        tx.batch_execute("SELECT 1 / 0").await.unwrap_err();
        assert_aborted(tx.commit().await, &SqlState::IN_FAILED_SQL_TRANSACTION);
    }
    assert_eq!(tick.stop_reason(), None);
    assert_eq!(entries(&sql).await, [0; 0]);
}

#[tokio::test]
async fn a_refusal_at_the_commit_is_an_abort_and_no_lost_claim() {
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    let (_a, tick) = Holder::of_x(db.url()).await;
    let mut skewed = Vec::new();
    for n in [1, 2] {
        let tx = tick.transaction_with(Serializable).await.unwrap();
        assert_eq!(entries(&tx).await, [0; 0]);
        write(&tx, &tick, n).await.unwrap();
        skewed.push(tx);
    }
    skewed.remove(0).commit().await.unwrap();
    assert_aborted(skewed.remove(0).commit().await, &SqlState::T_R_SERIALIZATION_FAILURE);

    sql.batch_execute("ALTER TABLE ledger ADD UNIQUE (n) INITIALLY DEFERRED").await.unwrap();
    assert_aborted(writing(&tick, 1).await.commit().await, &SqlState::UNIQUE_VIOLATION);
    assert_eq!(tick.stop_reason(), None);
    assert_eq!(entries(&sql).await, [1]);
}

#[tokio::test]
async fn a_commit_whose_reply_is_lost_has_an_unknown_outcome_at_every_level() {
    let db = TestDb::new().await;
    let (sql, proxy) = (ledger(&db).await, Proxy::start(db.port()));
    let (_a, tick) = Holder::of_x(&db.url_via(proxy.port())).await;
    for (n, level) in (1..).zip(LEVELS) {
        let tx = tick.transaction_with(level).await.unwrap();
        write(&tx, &tick, n).await.unwrap();
        tx.save_checkpoint(&n).await.unwrap();
        proxy.lose_reply("_commit(", Loss::Cut);
        let outcome = tx.commit().await;
        assert!(matches!(outcome, Err(TransactionError::OutcomeUnknown(_))), "{outcome:?}");
        // It goes either way: the clean-up may end the backend before it has committed.
        let committed = tick.checkpoint().await.unwrap() == Some(n);
        assert_eq!(entries(&sql).await.contains(&n), committed);
    }
}

#[tokio::test]
async fn a_pass_that_ended_the_transaction_itself_is_not_told_that_it_committed() {
    let db = TestDb::new().await;
    let (_a, tick) = Holder::of_x(db.url()).await;
    let tx = tick.transaction().await.unwrap();
    tx.batch_execute("ROLLBACK").await.unwrap();
    assert_aborted(tx.commit().await, &SqlState::INVALID_TRANSACTION_STATE);
}

#[tokio::test]
async fn helpers_for_a_generic_client_write_inside_the_transaction() {
    async fn plain(client: &impl tokio_postgres::GenericClient) {
        client.execute("INSERT INTO ledger (n) VALUES (1)", &[]).await.unwrap();
    }
    async fn pooled(client: &impl deadpool_postgres::GenericClient) {
        let insert = client.prepare_cached("INSERT INTO ledger (n) VALUES (2)").await.unwrap();
        client.execute(&insert, &[]).await.unwrap();
    }
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    let (_a, tick) = Holder::of_x(db.url()).await;
    for commits in [false, true] {
        let tx = tick.transaction().await.unwrap();
        plain(tx.client()).await;
        pooled(&*tx).await;
        tx.batch_execute("SAVEPOINT s; SELECT 1 / 0").await.unwrap_err();
        tx.batch_execute("ROLLBACK TO s").await.unwrap();
        if commits { tx.commit().await.unwrap() } else { tx.rollback().await }
    }
    assert_eq!(entries(&sql).await, [1, 2]);
}

fn app_pool(db: &TestDb) -> Pool {
    let mut config: tokio_postgres::Config = db.url().parse().unwrap();
    config.application_name("app");
    Pool::builder(Manager::new(config, NoTls)).max_size(1).build().unwrap()
}

#[tokio::test]
async fn the_apps_own_pool_is_fenced_and_left_as_it_was() {
    let db = TestDb::new().await;
    let (sql, pool) = (ledger(&db).await, app_pool(&db));
    let backend: i32 = value(&pool.get().await.unwrap(), "SELECT pg_backend_pid()").await;
    let mut a = Holder::start(replica(db.url(), "a", LONG).pool(pool.clone())).await;
    let tick = a.run("x").await;
    writing(&tick, 1).await.commit().await.unwrap();
    let late = writing(&tick, 2).await;
    assert_eq!(value::<i32>(&late, "SELECT pg_backend_pid()").await, backend);
    a.fleet.send(Drain).await.unwrap();
    assert!(matches!(late.commit().await, Err(TransactionError::ClaimLost)));
    a.fleet.shutdown().await.unwrap();

    let client = pool.get().await.unwrap();
    assert_eq!(value::<String>(&client, "SHOW application_name").await, "app");
    assert_eq!(entries(&sql).await, [1]);
}

/// Each name is an entry of its own in pg_stat_statements, and thousands would push the app's out.
#[tokio::test]
async fn transactions_that_wait_for_a_connection_take_no_name_meanwhile() {
    let db = TestDb::new().await;
    let mut a = Holder::start(replica(db.url(), "a", LONG).pool(app_pool(&db))).await;
    let tick = a.run("x").await;
    let name = async || {
        let tx = tick.transaction().await.unwrap();
        let name: String = value(&tx, "SHOW application_name").await;
        tx.commit().await.unwrap();
        name
    };
    let names = futures_util::future::join_all((0..20).map(|_| name())).await;
    assert!(names.iter().all(|name| *name == names[0]), "{names:?}");
}

#[tokio::test]
async fn a_pooled_connection_that_turned_read_only_is_replaced() {
    let db = TestDb::new().await;
    let (sql, pool) = (ledger(&db).await, app_pool(&db));
    let mut a = Holder::start(replica(db.url(), "a", LONG).pool(pool.clone())).await;
    let tick = a.run("x").await;
    let demote = "SET default_transaction_read_only = on";

    pool.get().await.unwrap().batch_execute(demote).await.unwrap();
    assert_eq!(tick.checkpoint::<i64>().await.unwrap(), None);
    let read_only = "SHOW transaction_read_only";
    assert_eq!(value::<String>(&pool.get().await.unwrap(), read_only).await, "off");

    pool.get().await.unwrap().batch_execute(demote).await.unwrap();
    writing(&tick, 1).await.commit().await.unwrap();
    assert_eq!(entries(&sql).await, [1]);
}

#[tokio::test]
async fn a_pass_dropped_at_any_await_leaves_a_clean_connection() {
    let db = TestDb::new().await;
    let (sql, pool) = (ledger(&db).await, app_pool(&db));
    let mut a = Holder::start(replica(db.url(), "a", LONG).pool(pool.clone())).await;
    let tick = a.run("x").await;
    let (mut awaits, mut finished_passes) = (0, 0);
    // The number of wake-ups varies from pass to pass, so one series may step over the COMMIT. They
    // go on until a pass that was dropped there has taken effect.
    while finished_passes == 0 || entries(&sql).await.len() == finished_passes {
        assert!(finished_passes < 20, "no pass that was dropped in its COMMIT took effect");
        awaits += 1;
        let mut pass = Box::pin(crate::support::holder::step(tick.clone()));
        let (mut polls, mut finished) = (0, false);
        // Each poll but the first follows a wake-up, so the pass is dropped one await later each time.
        std::future::poll_fn(|cx| {
            polls += 1;
            finished = pass.as_mut().poll(cx).map(Result::unwrap).is_ready();
            if finished || polls == awaits { ().into() } else { std::task::Poll::Pending }
        })
        .await;
        drop(pass);

        let next = within("the pool's one connection", pool.get()).await.unwrap();
        let clean =
            "SELECT current_setting('application_name') = 'app' AND now() = statement_timestamp()";
        let answer = next.simple_query(clean).await.unwrap();
        assert!(
            matches!(&answer[1], tokio_postgres::SimpleQueryMessage::Row(row) if row.get(0) == Some("t")),
            "dropped at await {awaits}: {answer:?}"
        );
        if finished {
            assert!(awaits > 3, "a step takes more round trips than {awaits}");
            (awaits, finished_passes) = (0, finished_passes + 1);
        }
    }
    let steps = entries(&sql).await;
    assert_eq!(steps, Vec::from_iter(1..=steps.len() as i64));
}

#[tokio::test]
async fn a_pass_that_times_out_has_its_statement_ended_and_its_failure_stored() {
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    let never = pgfleet::RetryPolicy::new(LONG, LONG);
    let kind = Kind::new("job").timeout(Duration::from_secs(1)).tick_retry(never);
    let a = replica(db.url(), "a", LONG).worker_fn(kind, |tick: Tick| async move {
        let tx = tick.transaction().await?;
        write(&tx, &tick, 1).await?;
        tx.batch_execute("SELECT pg_sleep(600)").await?;
        Ok(tx.commit().await?)
    });
    a.start().await.unwrap().send(job("x")).await.unwrap();
    until(&sql, "SELECT last_error = 'timed out after 1s' FROM pgfleet.worker_state").await;
    within("the pass's locks", sql.batch_execute("BEGIN; LOCK ledger; COMMIT")).await.unwrap();
    assert_eq!(entries(&sql).await, [0; 0]);
}

#[tokio::test]
async fn a_pass_suspends_its_row_only_if_it_commits() {
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    let (a, tick) = Holder::of_x(db.url()).await;
    let tx = writing(&tick, 1).await;
    tx.suspend("never mind").await.unwrap();
    tx.rollback().await;
    assert_eq!(tick.stop_reason(), None);

    let tx = writing(&tick, 2).await;
    tx.suspend("it's \\ revoked\0").await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(tick.stop_reason(), Some(StopReason::Suspended));
    holds(&a.fleet, &[]).await;
    let why = "SELECT state || ': ' || suspended_reason FROM pgfleet.worker_state";
    assert_eq!(value::<String>(&sql, why).await, "suspended: it's \\ revoked\u{fffd}");
    assert_eq!(entries(&sql).await, [2]);
}

#[tokio::test]
async fn a_pass_may_remove_its_own_row_at_every_level() {
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    let mut a = Holder::start(replica(db.url(), "a", LONG)).await;
    for (n, level) in (1..).zip(LEVELS) {
        let tick = a.run("x").await;
        let tx = tick.transaction_with(level).await.unwrap();
        write(&tx, &tick, n).await.unwrap();
        a.fleet.send_in(tx.client(), Remove::new("job", "x")).await.unwrap();
        tx.commit().await.unwrap();
        assert_eq!(within("the stop", tick.cancelled()).await, StopReason::Removed);
    }
    assert_eq!(entries(&sql).await, [1, 2, 3]);
}

#[tokio::test]
async fn a_pass_sends_row_messages_while_its_claim_stands() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let (_a, tick) = Holder::of_x(db.url()).await;
    assert_eq!(tick.send(Declare::new("sync", "alone")).await, Ok(1));
    assert!(matches!(
        tick.send(Remove::new("sync", "absent")).await,
        Err(Error::UnknownRow { .. })
    ));
    assert!(matches!(tick.send(Declare::new("", "x")).await, Err(Error::Invalid(_))));
    for (key, commits) in [("rolled back", false), ("committed", true)] {
        let tx = tick.transaction().await.unwrap();
        assert_eq!(tx.send(Declare::new("sync", key)).await, Ok(1));
        if commits { tx.commit().await.unwrap() } else { tx.rollback().await }
    }

    sql.batch_execute("DELETE FROM pgfleet.slot WHERE kind = 'job'").await.unwrap();
    assert_eq!(tick.send(Declare::new("sync", "late")).await, Err(Error::ClaimLost));
    let keys = "SELECT array_agg(key ORDER BY key) FROM pgfleet.worker WHERE kind = 'sync'";
    assert_eq!(value::<Vec<String>>(&sql, keys).await, ["alone", "committed"]);
}
