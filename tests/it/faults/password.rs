//! The password callback, which runs on the app's runtime.

use std::time::Duration;

use pgfleet::Health;

use crate::support::db::TestDb;
use crate::support::fleet::{replica, value};
use crate::support::wait::eventually;

#[tokio::test]
async fn the_lease_reconnects_with_the_last_password_while_the_apps_runtime_is_blocked() {
    let db = TestDb::new().await;
    let app = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    let app = app.unwrap();
    let password = db.password().to_owned();
    let fleet = replica(&db.url_as("postgres", "replaced"), "a", Duration::from_secs(9))
        .runtime(app.handle().clone())
        .password(move || std::future::ready(Ok(password.clone())))
        .worker_fn("job", async |_| Ok(()));
    let fleet = fleet.start().await.unwrap();
    let (unblock, blocked) = std::sync::mpsc::channel::<()>();
    let (began, blocking) = tokio::sync::oneshot::channel();
    app.spawn(async move { (began.send(()), blocked.recv()) });
    blocking.await.unwrap();
    // Dropping a runtime inside another one panics, and would hide why the test failed.
    let app = std::mem::ManuallyDrop::new(app);

    let sql = db.client().await;
    let cut = "SELECT count(pg_terminate_backend(pid, 10000)) FROM pg_stat_activity
               WHERE datname = current_database() AND application_name LIKE 'pgfleet %'";
    assert!(value::<i64>(&sql, cut).await > 0);
    let cut_at: String = value(&sql, "SELECT now()::text").await;
    let renewed = format!(
        "SELECT count(*) FROM pgfleet.replica WHERE started_at < '{cut_at}' AND renewed_at > '{cut_at}'"
    );
    let state = async || (value::<i64>(&sql, &renewed).await, fleet.health());
    eventually("the lease to be renewed", state, |state| *state == (1, Health::Healthy)).await;

    drop(unblock);
    fleet.shutdown().await.unwrap();
    std::mem::ManuallyDrop::into_inner(app).shutdown_background();
}
