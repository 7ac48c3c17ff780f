//! A requested firing waits out a holder of the release, which can read all that it leaves behind.

use crate::database::{APP, Database, Migration};
use crate::ledger::{self, until_none};
use crate::programs::{Replica, Version};

#[tokio::test]
async fn a_requested_firing_waits_for_todays_code_and_the_release_goes_on_after_it() {
    let db = Database::of_the_release().await;
    db.migrate(Migration::ByCommand).await;
    let old = Replica::start(&db, Version::Release, "old", &["x"]).await;
    let first = "SELECT 1 WHERE NOT EXISTS (SELECT FROM firing)";
    until_none(&db, "a regular firing", first).await;
    Version::Today.run(&db.url(APP), "fire schedule x").await;
    until_none(&db, "the wake to be answered", "SELECT FROM pgfleet.wake_request").await;
    // Only a requested firing is not on a whole second.
    let requested = "FROM firing WHERE due <> date_trunc('second', due)";
    assert_eq!(db.value::<i64>(&format!("SELECT count(*) {requested}")).await, 0);
    old.stop(&db).await;

    let new = Replica::start(&db, Version::Today, "new", &[]).await;
    until_none(&db, "the request to be taken", "SELECT FROM pgfleet.fire_request").await;
    new.stop(&db).await;
    let back = Replica::start(&db, Version::Release, "back", &[]).await;
    db.execute(ledger::PUBLISH).await;
    let later = format!(
        "SELECT 1 WHERE NOT EXISTS (SELECT FROM firing WHERE at > {})",
        ledger::now(&db).await
    );
    until_none(&db, "the release to fire again", &later).await;
    ledger::cursors_catch_up(&db).await;
    back.stop(&db).await;

    assert_eq!(db.value::<i64>(&format!("SELECT count(*) {requested}")).await, 1);
    db.execute(&format!("DELETE {requested}")).await;
    ledger::assert_exactly_once(&db).await;
    db.assert_no_statement_was_refused();
}
