//! The checkpoint and the answers that wait for the commit, on sqlx.

use futures_util::FutureExt;

use super::pool::{pool, write, writing};
use super::sqlx::{self, Connection, Executor};
use crate::fence::pending::{mails, unanswered};
use crate::fence::round_trips::FarPasses;
use crate::support::db::TestDb;
use crate::support::holder::{Holder, entries, ledger};

#[tokio::test]
async fn a_rollback_to_a_savepoint_undoes_what_came_after_it_and_no_more() {
    let db = TestDb::new().await;
    let (sql, pool) = (ledger(&db).await, pool(db.url(), 1));
    let (a, tick) = Holder::of_x(db.url()).await;
    let [before, undone, after] = mails(&a, &tick).await;
    let mut tx = writing(&tick, &pool, 1).await;
    // Each of these two leaves an answer unread.
    drop(tx.begin().await.unwrap());
    tx.save_checkpoint("before").await.unwrap();
    assert!(tx.execute("SELECT pg_sleep(0.05)").now_or_never().is_none());
    before.done_in(&mut tx).await.unwrap();

    tx.execute("SAVEPOINT s").await.unwrap();
    tx.save_checkpoint("undone").await.unwrap();
    undone.done_in(&mut tx).await.unwrap();
    tx.execute("SELECT 1 / 0").await.unwrap_err();
    tx.execute("ROLLBACK TO s").await.unwrap();

    after.done_in(&mut tx).await.unwrap();
    let mut nested = tx.begin().await.unwrap();
    write(&mut nested, 2).await.unwrap();
    drop(nested);
    tx.commit().await.unwrap();
    assert_eq!(tick.checkpoint::<String>().await.unwrap().unwrap(), "before");
    assert_eq!((unanswered(&sql).await, entries(&sql).await), (vec![2], vec![1]));
}

/// sqlx adds two of its own: it tests a connection as it lends it, and as it takes it back.
#[tokio::test]
async fn the_guides_pattern_takes_three_round_trips() {
    let db = TestDb::new().await;
    let (far, (_a, tick)) = (FarPasses::start(&db).await, Holder::of_x(db.url()).await);
    let pool = pool(&far.url, 1);
    for (checkpoint, round_trips) in [(serde_json::json!(1), 3 + 2), ("a string".into(), 4 + 2)] {
        let pass = async || {
            tick.checkpoint::<serde_json::Value>().await.unwrap();
            let mut tx = tick.sqlx_transaction(&pool).await.unwrap();
            let insert = sqlx::query("INSERT INTO ledger (n) VALUES ($1)").bind(1_i64);
            insert.execute(&mut *tx).await.unwrap();
            tx.save_checkpoint(&checkpoint).await.unwrap();
            tx.commit().await.unwrap();
            crate::support::wait::eventually_eq("idle connections", async || pool.num_idle(), 1)
                .await;
        };
        assert_eq!(far.round_trips(pass).await, round_trips);
    }
}
