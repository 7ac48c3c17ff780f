//! A slot is updated in place, so the fence must tell a report from the end of a claim, whatever
//! version of the slot the transaction's snapshot sees.

use tokio_postgres::Client;

use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica, value};
use crate::support::holder::{Holder, entries, ledger, report_failures, until};

const LEVELS: [&str; 3] = ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"];

/// Begins a fenced transaction that has its snapshot, and has written.
async fn begin(app: &Client, level: &str, token: i64) {
    let fenced = format!(
        "BEGIN ISOLATION LEVEL {level}; SELECT pgfleet.fence({token}); INSERT INTO ledger (n) VALUES (1)"
    );
    app.batch_execute(&fenced).await.unwrap();
}

fn release(token: i64) -> String {
    format!("SELECT cardinality(pgfleet._free('{{{token}}}', 'drain')) = 0")
}

#[tokio::test]
async fn reports_neither_wait_for_a_fence_nor_fail_it_nor_let_a_release_past_it() {
    let db = TestDb::new().await;
    let (sql, app) = (ledger(&db).await, db.client().await);
    let (_a, tick) = Holder::of_x(db.url()).await;
    for level in LEVELS {
        begin(&app, level, tick.token()).await;
        report_failures(&sql, "x", 1).await;
        sql.batch_execute("BEGIN").await.unwrap();
        report_failures(&sql, "x", 2).await;
        app.batch_execute("SET CONSTRAINTS ALL IMMEDIATE").await.unwrap();
        sql.batch_execute("COMMIT").await.unwrap();
        report_failures(&sql, "x", 3).await;
        assert_eq!(value::<i64>(&sql, "SELECT failures FROM pgfleet.instance").await, 3);
        assert!(!value::<bool>(&sql, &release(tick.token())).await, "{level}");
        app.batch_execute("COMMIT").await.unwrap();
    }
    assert_eq!(entries(&sql).await, [1; 3]);
}

#[tokio::test]
async fn nothing_commits_after_a_release_a_takeover_or_a_removal() {
    let db = TestDb::new().await;
    let (sql, app) = (ledger(&db).await, db.client().await);
    let mut a = Holder::start(replica(db.url(), "a", LONG)).await;
    // So the replica itself frees no claim.
    let _lingering = a.linger().await;
    for level in LEVELS {
        for (end, reports) in [("release", 0), ("release", 2), ("takeover", 2), ("removal", 2)] {
            let key = format!("{level} {end} {reports}");
            let token = a.run(&key).await.token();
            begin(&app, level, token).await;
            for failures in 0..reports {
                report_failures(&sql, &key, failures).await;
            }
            match end {
                "removal" => {
                    sql.execute("DELETE FROM pgfleet.worker WHERE key = $1", &[&key])
                        .await
                        .unwrap();
                }
                _ => assert!(value::<bool>(&sql, &release(token)).await),
            }
            if end == "takeover" {
                let claim = format!(
                    "SELECT pgfleet._claim_picks(l.id, l.epoch, NULL, ARRAY[w.id], ARRAY[w.id], ARRAY[w.id], '{{1}}', '{{1}}')
                     FROM pgfleet.lease l, pgfleet.worker w WHERE key = '{key}'"
                );
                sql.batch_execute(&claim).await.unwrap();
                until(&sql, &format!("(SELECT max(token) FROM pgfleet.instance) > {token}")).await;
            }
            let refusal = app.batch_execute("COMMIT").await.expect_err(&key);
            let expected = if level == LEVELS[0] { "PF001" } else { "40001" };
            assert_eq!(refusal.code().unwrap().code(), expected, "{key}");
        }
    }
    assert_eq!(entries(&sql).await, [0; 0]);
}
