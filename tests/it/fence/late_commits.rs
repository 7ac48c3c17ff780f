//! A checkpoint is never read while the commit that may change it is in doubt.

use std::time::Duration;

use pgfleet::TransactionError;
use tokio::time::timeout;
use tokio_postgres::error::SqlState;

use crate::support::db::TestDb;
use crate::support::fleet::value;
use crate::support::holder::{Holder, until, until_blocked};

#[tokio::test]
async fn a_load_above_read_committed_never_returns_what_a_commit_has_just_replaced() {
    let db = TestDb::new().await;
    let (sql, saver, loader) = (db.client().await, db.client().await, db.client().await);
    let (_a, tick) = Holder::of_x(db.url()).await;
    let load = format!("SELECT pgfleet.load_checkpoint({})::text", tick.token());
    // The first save inserts the checkpoint, and the others update it.
    let modes = ["REPEATABLE READ", "SERIALIZABLE", "REPEATABLE READ READ ONLY"];
    for (step, mode) in (1..).zip(modes) {
        let default = format!("SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL {mode}");
        loader.batch_execute(&default).await.unwrap();
        let save = format!("BEGIN; SELECT pgfleet.save_checkpoint({}, '{step}')", tick.token());
        saver.batch_execute(&save).await.unwrap();
        let (loaded, ()) = tokio::join!(loader.query_one(&load, &[]), async {
            until_blocked(&sql).await;
            saver.batch_execute("COMMIT").await.unwrap();
        });
        assert_eq!(
            loaded.unwrap_err().code(),
            Some(&SqlState::T_R_SERIALIZATION_FAILURE),
            "{mode}"
        );
        assert_eq!(value::<String>(&loader, &load).await, step.to_string());
    }
}

#[tokio::test]
async fn a_load_above_read_committed_notices_a_commit_since_its_snapshot_and_saves_nothing() {
    let db = TestDb::new().await;
    let (sql, loader) = (db.client().await, db.client().await);
    let (_a, tick) = Holder::of_x(db.url()).await;
    let load = format!("SELECT pgfleet.load_checkpoint({}) IS NULL", tick.token());
    loader.batch_execute("SET default_transaction_isolation = 'repeatable read'").await.unwrap();
    assert!(value::<bool>(&loader, &load).await);
    assert_eq!(value::<i64>(&sql, "SELECT count(*) FROM pgfleet.checkpoint").await, 0);

    loader.batch_execute("BEGIN; SELECT 1").await.unwrap();
    sql.execute("SELECT pgfleet.save_checkpoint($1, '1')", &[&tick.token()]).await.unwrap();
    let stale = loader.batch_execute(&load).await.unwrap_err();
    assert_eq!(stale.code(), Some(&SqlState::T_R_SERIALIZATION_FAILURE));
}

#[tokio::test]
async fn a_commit_that_no_synchronous_standby_has_stays_in_doubt() {
    let db = TestDb::private().await;
    let sql = db.client().await;
    let (_a, tick) = Holder::of_x(db.url()).await;
    let require_standby = async |name: &str| {
        let set = format!("ALTER SYSTEM SET synchronous_standby_names = '{name}'");
        sql.batch_execute(&set).await.unwrap();
        sql.batch_execute("SELECT pg_reload_conf()").await.unwrap();
    };
    require_standby("absent").await;
    // The setting takes a moment to reach the server's processes.
    let mut saved = 0;
    loop {
        saved += 1;
        let tx = tick.transaction().await.unwrap();
        tx.save_checkpoint(&saved).await.unwrap();
        tokio::select! {
            committed = tx.commit() => committed.unwrap(),
            () = until(&sql, "EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep'
                                      AND application_name LIKE 'pgfleet:%')") => break,
        }
    }
    let read = timeout(Duration::from_secs(3), tick.checkpoint::<i64>()).await;
    assert!(matches!(read, Err(_) | Ok(Err(TransactionError::Unavailable(_)))), "{read:?}");

    require_standby("").await;
    assert_eq!(tick.checkpoint::<i64>().await.unwrap(), Some(saved));
}

#[tokio::test]
async fn a_load_that_stays_open_above_read_committed_keeps_no_first_save_waiting() {
    let db = TestDb::new().await;
    let (loader, (_a, tick)) = (db.client().await, Holder::of_x(db.url()).await);
    let load = format!(
        "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pgfleet.load_checkpoint({})",
        tick.token()
    );
    loader.batch_execute(&load).await.unwrap();
    let tx = tick.transaction().await.unwrap();
    tx.batch_execute("SET LOCAL lock_timeout = '1s'").await.unwrap();
    tx.save_checkpoint(&1).await.unwrap();
    tx.commit().await.unwrap();
}
