//! What the lease's connection meets first reaches the log, although its thread logs nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::support::db::TestDb;
use crate::support::fleet::{replica, value};
use crate::support::logs::Logs;
use crate::support::wait::eventually;

#[tokio::test]
async fn a_password_callback_that_first_fails_for_the_lease_is_warned_of() {
    let (db, logs) = (TestDb::new().await, Logs::capture());
    let (password, is_down) = (db.password().to_owned(), Arc::new(AtomicBool::new(false)));
    let callback = {
        let is_down = is_down.clone();
        move || {
            let is_down = is_down.load(Ordering::Relaxed);
            std::future::ready(if is_down {
                Err("it is down".into())
            } else {
                Ok(password.clone())
            })
        }
    };
    let builder = replica(db.url(), "a", std::time::Duration::from_secs(6)).password(callback);
    let fleet =
        builder.worker_fn("idle", |_: pgfleet::Tick| async { Ok(()) }).start().await.unwrap();
    let sql = db.client().await;
    let lease = "FROM pg_stat_activity
                 WHERE datname = current_database() AND application_name = 'pgfleet lease'";
    let renewing = format!("SELECT count(*) {lease} AND query LIKE '%renew%'");
    eventually("a renewal", async || value::<i64>(&sql, &renewing).await, |&n| n > 0).await;

    is_down.store(true, Ordering::Relaxed);
    sql.batch_execute(&format!("SELECT pg_terminate_backend(pid) {lease}")).await.unwrap();
    let warnings = async || logs.containing("the password callback gives no password").len();
    eventually("the warning", warnings, |&count| count == 1).await;
    fleet.shutdown().await.unwrap();
}
