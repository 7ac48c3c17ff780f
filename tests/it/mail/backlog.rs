//! What reading, answering and tidying cost when there is much mail, or much that is dead.

use pgfleet::{Ask, Remove};

use super::*;
use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica};
use crate::support::holder::{Holder, until};

/// The pages of mail that have been looked at so far. A session reports its own when it ends.
async fn pages(db: &TestDb) -> i64 {
    let sql = db.client().await;
    let all_ended = "NOT EXISTS (SELECT FROM pg_stat_activity
        WHERE datname = current_database() AND pid <> pg_backend_pid() AND state <> 'idle in transaction')";
    until(&sql, all_ended).await;
    // Postgres 14 hands statistics on twice a second.
    let delay = "SELECT pg_sleep(0.7) WHERE current_setting('server_version_num')::int < 150000";
    sql.batch_execute(delay).await.unwrap();
    let pages = "SELECT heap_blks_hit + heap_blks_read + idx_blks_hit + idx_blks_read
                 FROM pg_statio_user_tables WHERE relname = 'stored_mail'";
    value(&sql, pages).await
}

async fn declare_x(db: &TestDb) {
    let fleet = Fleet::builder(db.url()).start().await.unwrap();
    fleet.send(Declare::new("job", "x")).await.unwrap();
    fleet.shutdown().await.unwrap();
}

const FILL: &str = "SELECT count(pgfleet.tell('job', 'x', '0')) FROM generate_series(1, 10000)";

#[tokio::test]
async fn an_open_snapshot_does_not_make_mail_dearer() {
    let db = TestDb::new().await;
    declare_x(&db).await;
    let pages_of_an_ask = async || {
        let before = pages(&db).await;
        let fleet = doubling(replica(db.url(), "a", LONG)).await;
        for body in 0..100 {
            assert_eq!(fleet.ask(Ask::new("job", "x", body)).await, Ok(2 * body));
        }
        fleet.shutdown().await.unwrap();
        (pages(&db).await - before) / 100
    };
    let at_first = pages_of_an_ask().await;
    let snapshot = db.client().await;
    snapshot.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").await.unwrap();
    let come_and_go = format!("{FILL}; DELETE FROM pgfleet.stored_mail WHERE state = 'waiting'");
    for _ in 0..2 {
        db.client().await.batch_execute(&come_and_go).await.unwrap();
    }
    // To walk over the dead mail once takes 400 pages.
    let later = pages_of_an_ask().await;
    assert!(at_first > 0 && later < at_first + 100, "{later} pages, up from {at_first}");
}

#[tokio::test]
async fn taking_a_full_mailbox_before_answering_reads_each_mail_once() {
    let db = TestDb::new().await;
    declare_x(&db).await;
    db.client().await.batch_execute(FILL).await.unwrap();
    let before = pages(&db).await;
    let (a, tick) = Holder::of_x(db.url()).await;
    let mut last_id = 0;
    for _ in 0..10_000 {
        let id = next(&tick).await.id();
        assert!(std::mem::replace(&mut last_id, id) < id);
    }
    a.fleet.shutdown().await.unwrap();
    drop((a, tick));
    let pages = pages(&db).await - before;
    assert!((100..10_000).contains(&pages), "{pages}");
}

#[tokio::test]
async fn a_removed_rows_large_mail_is_deleted_a_part_at_a_time() {
    let db = TestDb::new().await;
    let (sql, fleet) = (db.client().await, Fleet::builder(db.url()).start().await.unwrap());
    fleet.send(Declare::new("job", "x")).await.unwrap();
    let uncompressed = "ALTER TABLE pgfleet.stored_mail ALTER body SET STORAGE EXTERNAL;
        SELECT pgfleet.tell('job', 'x', to_jsonb(repeat('a', 1000000))) FROM generate_series(1, 40)";
    sql.batch_execute(uncompressed).await.unwrap();
    fleet.send(Remove::new("job", "x")).await.unwrap();
    let stored = "SELECT count(*) FROM pgfleet.stored_mail WHERE state = 'waiting'";
    tidy(&sql).await;
    assert!((5..10).contains(&value::<i64>(&sql, stored).await));
    tidy(&sql).await;
    assert_eq!(value::<i64>(&sql, stored).await, 0);
}
