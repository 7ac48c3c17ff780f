//! Who may retire rows, take them back and remove them.

use super::*;
use crate::support::cli::{fails, ok};

#[tokio::test]
async fn rights_on_the_table_worker_are_enough_and_its_row_security_holds() {
    let db = TestDb::private().await;
    ok(db.url(), "migrate").await;
    let admin = db.client().await;
    let role = "CREATE ROLE app LOGIN PASSWORD 'pw'; GRANT USAGE ON SCHEMA pgfleet TO app;
                GRANT SELECT ON pgfleet.migration TO app; GRANT SELECT, INSERT, UPDATE ON pgfleet.worker TO app";
    run(&admin, role).await;
    let app = &db.url_as("app", "pw");
    for key in ["x", "y", "z"] {
        ok(app, &format!("declare job {key}")).await;
    }
    fails(app, "retire job x", 3, "permission denied").await;
    run(&admin, "SELECT pgfleet.retire('job', 'x')").await;
    fails(app, "remove job x", 3, "permission denied").await;

    run(&admin, "GRANT DELETE ON pgfleet.worker TO app").await;
    for line in ["retire job --all", "declare job x", "remove job y"] {
        ok(app, line).await;
    }
    fails(app, "remove job --all --confirm 1", 1, "--confirm 2").await;

    let only_own = "ALTER TABLE pgfleet.worker ENABLE ROW LEVEL SECURITY;
                    CREATE POLICY own ON pgfleet.worker USING (key = 'own')";
    run(&admin, only_own).await;
    fails(app, "retire job x", 1, "no row").await;
    fails(app, "declare job z", 3, "row-level security").await;
    fails(app, "remove job z", 3, "DELETE on the view retired").await;
    let takeover =
        "BEGIN; ALTER POLICY own ON pgfleet.worker USING (scope = 'own'); SET LOCAL ROLE app;
                    INSERT INTO pgfleet.worker (kind, key, scope) VALUES ('job', 'z', 'own')";
    let refusal = admin.batch_execute(takeover).await.unwrap_err();
    assert_eq!(refusal.code(), Some(&SqlState::INSUFFICIENT_PRIVILEGE), "{refusal:?}");
    run(&admin, "ROLLBACK").await;
    assert_eq!(keys_in(&admin, "worker").await, ["x"]);
    assert_eq!(keys_in(&admin, "retired").await, ["z"]);
}
