//! When replicas count as dying one after another.

use pgfleet::Fleet;

use crate::support::cli::{json, ok, run};
use crate::support::db::TestDb;

#[tokio::test]
async fn replicas_that_die_together_pass_the_check_and_three_in_turn_do_not() {
    let db = TestDb::new().await;
    let (_fleet, sql) = (Fleet::builder(db.url()).start().await.unwrap(), db.client().await);
    let die = async |count: u32| {
        let join = "pgfleet._join('a', '', '{job}', '{}', 1, NULL, '', '{}', 1, '{}', 3)";
        sql.batch_execute(&format!("SELECT {join} FROM generate_series(1, {count})"))
            .await
            .unwrap();
        sql.batch_execute("SELECT pgfleet._sweep()").await.unwrap();
    };
    die(5).await;
    die(1).await;
    ok(db.url(), "check").await;
    die(1).await;
    let checked = run(db.url(), "check --grace 1h").await;
    assert!(checked.code == 1 && checked.out.contains("7 have died in the last"), "{checked:?}");
    let first = async || json(db.url(), "status").await["verdict"]["findings"][0]["trouble"].take();
    assert_eq!(first().await, "crash_loop");
    sql.batch_execute("INSERT INTO pgfleet.worker (kind, key) VALUES ('job', 'x')").await.unwrap();
    assert_eq!(first().await, "replicas_stopped");
    assert_eq!(json(db.url(), "history").await, serde_json::json!([]));
}
