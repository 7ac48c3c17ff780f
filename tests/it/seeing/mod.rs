//! What is stuck, slow or hot: in SQL, in the `inspect` module and in the command.

mod deaths;
mod incident;
mod paging;
mod runs;
mod survey;
mod timings;
mod verdict;

use pgfleet::Fleet;

use crate::support::db::TestDb;

/// A migrated database, and a fleet on it that runs nothing.
async fn observer() -> (TestDb, Fleet) {
    let db = TestDb::new().await;
    let fleet = Fleet::builder(db.url()).start().await.unwrap();
    (db, fleet)
}
