//! A cursor that has been split into shards is not run again by an app that is still on the release.

use crate::database::{Database, Migration, REPLICA};
use crate::ledger::{self, until_none};
use crate::programs::{Replica, Version};

#[tokio::test]
async fn the_release_does_not_start_over_on_a_cursor_that_has_been_split() {
    let db = Database::of_the_release().await;
    db.migrate(Migration::ByCommand).await;
    let old = Replica::start(&db, Version::Release, "old", &["x"]).await;
    ledger::every_row_goes_on(&db).await;
    ledger::cursors_catch_up(&db).await;
    old.stop(&db).await;
    Version::Today.run(&db.url(REPLICA), "reshard cursor x --of 2 --by id").await;

    // It declares the unsharded row again.
    let back = Replica::start(&db, Version::Release, "back", &["x"]).await;
    let stopped = "SELECT 1 WHERE 3 > (SELECT count(*) FROM pgfleet.worker_state WHERE kind = 'cursor'
                                       AND state = CASE key WHEN 'x' THEN 'suspended' ELSE 'failing' END)";
    until_none(&db, "the cursor to be suspended and its shards to fail", stopped).await;
    back.stop(&db).await;
    assert_eq!(db.value::<i64>("SELECT count(*) - count(DISTINCT id) FROM delivery").await, 0);
}
