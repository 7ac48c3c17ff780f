//! The `pgfleet` command, through the built binary.

mod changing;
mod cursors;
mod mail;
mod manners;
mod placing;
#[cfg(feature = "schedule")]
mod schedules;
mod seeing;
mod typing;

use pgfleet::{Fleet, Tick};

use crate::support::cli::ok;
use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica};

async fn migrated() -> TestDb {
    let db = TestDb::new().await;
    ok(db.url(), "migrate").await;
    db
}

/// A replica whose `sync` rows succeed, apart from the one with the key `bad`.
async fn syncing(db: &TestDb, name: &str) -> Fleet {
    let pass = |tick: Tick| async move {
        if tick.key() == "bad" { Err("the API said no".into()) } else { Ok(()) }
    };
    replica(db.url(), name, LONG).worker_fn("sync", pass).start().await.unwrap()
}
