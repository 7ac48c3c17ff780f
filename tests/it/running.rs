//! The main job, end to end: rows are claimed, tick, and move when their holder goes.

use std::time::Duration;

use pgfleet::{Builder, Declare, Tick};

use crate::support::db::TestDb;
use crate::support::fleet::{LONG, holds, replica, status, value};
use crate::support::wait::eventually;

/// Each pass adds the next number to a ledger, and saves it as the checkpoint.
fn counting(builder: Builder) -> Builder {
    builder.worker_fn("count", |tick: Tick| async move {
        let next = tick.checkpoint::<i64>().await?.unwrap_or(0) + 1;
        let tx = tick.transaction().await?;
        tx.execute("INSERT INTO ledger VALUES ($1, $2, $3)", &[&tick.key(), &next, &tick.token()])
            .await?;
        tx.save_checkpoint(&next).await?;
        tx.commit().await?;
        Ok(())
    })
}

#[tokio::test]
async fn a_row_carries_on_from_its_checkpoint_on_the_replica_that_was_declined() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    sql.batch_execute("CREATE TABLE ledger (key text, n bigint, token bigint)").await.unwrap();
    let a = counting(replica(db.url(), "a", LONG)).start().await.unwrap();
    a.send(Declare::new("count", "x").poll_rate(Duration::from_millis(20))).await.unwrap();
    holds(&a, &["x"]).await;
    let b = counting(replica(db.url(), "b", LONG)).start().await.unwrap();
    eventually("b to be declined", async || status(&b).await, |b| b.claims_declined > 0).await;

    let holders = async || value::<i64>(&sql, "SELECT count(DISTINCT token) FROM ledger").await;
    eventually("a to write", holders, |&holders| holders == 1).await;
    a.shutdown().await.unwrap();
    eventually("b to write", holders, |&holders| holders == 2).await;
    assert_eq!(value::<String>(&sql, "SELECT state FROM pgfleet.worker_state").await, "running");
    b.shutdown().await.unwrap();

    let gapless = "SELECT count(*) = max(n) AND count(DISTINCT n) = max(n) FROM ledger";
    assert!(value::<bool>(&sql, gapless).await);
    let history =
        "SELECT string_agg(replica || ' ' || event, ', ' ORDER BY at) FROM pgfleet.history";
    assert_eq!(
        value::<String>(&sql, history).await,
        "a claimed, a released, b claimed, b released"
    );
}
