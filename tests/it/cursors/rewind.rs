//! Taking a cursor back.

use pgfleet::{Error, Rewind};

use super::*;
use crate::support::cli::{fails, ok};
use crate::support::holder::until_blocked;

fn rewind() -> Rewind {
    Rewind::new("follow", "x")
}

async fn with_ten_delivered() -> (TestDb, Client, Fleet) {
    let (db, sql) = database().await;
    let fleet = following(db.url()).await;
    insert(&sql, 10).await;
    delivers(&sql, "x", 1..=10).await;
    (db, sql, fleet)
}

#[tokio::test]
async fn an_idle_cursor_goes_back_at_once_to_the_start_or_to_an_id_and_never_forward() {
    let (db, sql, fleet) = with_ten_delivered().await;
    fleet.send(pgfleet::SetPollRate::new("follow", "x", Duration::from_secs(3600))).await.unwrap();
    assert_eq!(fleet.send(rewind()).await, Ok(1));
    delivers(&sql, "x", (1..=10).chain(1..=10)).await;
    fails(db.url(), "rewind follow x --truncate nothing", 3, "does not exist").await;
    assert!(
        ok(db.url(), "rewind follow x --truncate projection")
            .await
            .ends_with("emptied: projection\n")
    );
    delivers(&sql, "x", 1..=10).await;
    sql.batch_execute("TRUNCATE projection").await.unwrap();
    assert!(ok(db.url(), "rewind follow x --after-id 7").await.contains("above id 7"));
    delivers(&sql, "x", 8..=10).await;
    insert(&sql, 2).await;
    sql.batch_execute("SELECT pgfleet.rewind('follow', 'x', after_id => 11)").await.unwrap();
    delivers(&sql, "x", 8..=12).await;
    assert_eq!(
        value::<i64>(&sql, "SELECT count(*) FROM pgfleet.run WHERE outcome = 'failed'").await,
        0
    );
}

#[tokio::test]
async fn a_row_below_the_id_that_commits_late_is_still_delivered() {
    let (db, sql, fleet) = with_ten_delivered().await;
    let late = db.client().await;
    late.batch_execute("BEGIN; INSERT INTO event DEFAULT VALUES").await.unwrap();
    insert(&sql, 2).await;
    delivers(&sql, "x", (1..=10).chain(12..=13)).await;
    fleet.send(rewind().after_id(12)).await.unwrap();
    delivers(&sql, "x", (1..=10).chain([12, 13, 13])).await;
    late.batch_execute("COMMIT").await.unwrap();
    delivers(&sql, "x", (1..=10).chain([12, 13, 13, 11])).await;
}

#[tokio::test]
async fn it_refuses_if_rows_in_its_range_were_pruned_unless_told_to_go_on() {
    for cursor in [Cursor::new("event"), Cursor::new("event").filter("tenant", 0)] {
        let (db, sql) = database().await;
        let rows = "INSERT INTO event (tenant) SELECT n % 2 FROM generate_series(1, 1000) n";
        sql.batch_execute(rows).await.unwrap();
        let fleet = start(replica(db.url(), "a", LONG)).await;
        declare(&fleet, "x", cursor).await;
        let has_caught_up =
            async || eventually_eq("the lag", async || lag(&sql, "x").await, 0).await;
        has_caught_up().await;
        assert_eq!(fleet.send(rewind()).await, Ok(1));
        has_caught_up().await;

        sql.batch_execute("DELETE FROM event WHERE id <= 100").await.unwrap();
        for refused in [rewind(), rewind().after_id(50)] {
            let answer = fleet.send(refused).await;
            assert!(
                matches!(&answer, Err(Error::Invalid(why)) if why.contains("no longer in")),
                "{answer:?}"
            );
        }
        assert_eq!(fleet.send(rewind().after_id(200)).await, Ok(1));
        has_caught_up().await;
        fails(db.url(), "rewind follow x", 1, "add --despite-pruning").await;
        ok(db.url(), "rewind follow x --despite-pruning").await;
    }
}

#[tokio::test]
async fn pruning_deletes_nothing_beside_an_open_rewind_and_a_rewind_waits_for_open_pruning() {
    let (db, sql, _fleet) = with_ten_delivered().await;
    let (other, call) = (db.client().await, "SELECT pgfleet.rewind('follow', 'x')");
    let passed = cursor::passed(&sql, "pgfleet", "event").await.unwrap();
    other.batch_execute(&format!("BEGIN; {call}")).await.unwrap();
    assert_eq!(passed.delete(&sql).await, Ok(0));
    other.batch_execute("ROLLBACK; BEGIN").await.unwrap();

    assert_eq!(passed.delete(&other).await, Ok(10));
    let watcher = db.client().await;
    let (refused, ()) = tokio::join!(sql.batch_execute(call), async {
        until_blocked(&watcher).await;
        other.batch_execute("COMMIT").await.unwrap();
    });
    assert!(refused.unwrap_err().as_db_error().unwrap().message().contains("no longer in"));
}

#[tokio::test]
async fn it_refuses_after_a_delete_that_a_batch_may_have_missed() {
    let (_db, sql, _fleet) = with_ten_delivered().await;
    let call = "SELECT pgfleet.rewind('follow', 'x')";
    let refused = sql.batch_execute(&format!("DELETE FROM projection WHERE id > 1; {call}")).await;
    assert!(refused.unwrap_err().as_db_error().unwrap().message().contains("rewind first"));
    for emptying in ["DELETE FROM projection", "TRUNCATE projection"] {
        sql.batch_execute(&format!("{emptying}; {call}; INSERT INTO event (tenant) VALUES ('b')"))
            .await
            .unwrap();
        delivers(
            &sql,
            "x",
            value::<Vec<i64>>(&sql, "SELECT array_agg(id ORDER BY id) FROM event").await,
        )
        .await;
    }
}

#[tokio::test]
async fn it_takes_all_the_shards_and_nothing_else() {
    let (db, sql) = database().await;
    let fleet = start(replica(db.url(), "a", LONG)).await;
    fleet.send(Declare::many(Cursor::new("event").shards("follow", "x", "id", 3))).await.unwrap();
    fleet.send(Declare::many(Cursor::new("event").shards("follow", "x2", "id", 2))).await.unwrap();
    fleet.send(Declare::new("plain", "x")).await.unwrap();
    sql.batch_execute("SELECT pgfleet.retire('follow', 'x/2')").await.unwrap();
    assert_eq!(fleet.send(rewind()).await, Ok(3));
    fails(db.url(), "rewind follow x/1", 1, r#"give the cursor's name, "x""#).await;
    fails(db.url(), "rewind plain x", 1, "is not a cursor").await;
    assert!(matches!(fleet.send(Rewind::new("follow", "y")).await, Err(Error::UnknownRow { .. })));
}

#[tokio::test]
async fn a_row_that_was_set_aside_comes_again_from_the_table_and_not_also_from_its_copy() {
    let (db, sql) = database().await;
    sql.batch_execute("ALTER TABLE projection ADD CONSTRAINT bad CHECK (id <> 2)").await.unwrap();
    let fleet = following(db.url()).await;
    insert(&sql, 3).await;
    fails_with(&sql, "x", "at row 2").await;
    sql.batch_execute("SELECT pgfleet.set_aside_mail('follow', 'x', 2)").await.unwrap();
    delivers(&sql, "x", [1, 3]).await;
    sql.batch_execute("BEGIN; ALTER TABLE projection DROP CONSTRAINT bad; TRUNCATE projection")
        .await
        .unwrap();
    fleet.send_in(&sql, rewind()).await.unwrap();
    sql.batch_execute("COMMIT").await.unwrap();
    delivers(&sql, "x", 1..=3).await;
    assert_eq!(value::<i64>(&sql, "SELECT count(*) FROM pgfleet.mail").await, 0);
}

#[tokio::test]
async fn it_is_refused_under_an_older_snapshot_and_in_the_cursors_own_batch() {
    let (db, sql) = database().await;
    let worker = cursor::worker(async |batch: Batch<Event>| {
        Ok(batch.transaction().await?.send(rewind()).await.map(drop)?)
    });
    let fleet = replica(db.url(), "a", LONG).worker("follow", worker).start().await.unwrap();
    declare(&fleet, "x", Cursor::new("event")).await;
    insert(&sql, 1).await;
    fails_with(&sql, "x", "cannot rewind its own cursor").await;
    sql.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ").await.unwrap();
    let answer = fleet.send_in(&sql, rewind()).await;
    assert!(
        matches!(&answer, Err(Error::Invalid(why)) if why.contains("READ COMMITTED")),
        "{answer:?}"
    );
}

#[tokio::test]
async fn a_cursor_that_starts_at_the_present_can_go_back_before_it_has_run() {
    let (db, sql) = database().await;
    insert(&sql, 5).await;
    let control = Fleet::builder(db.url()).start().await.unwrap();
    declare(&control, "x", Cursor::new("event").start(Start::Present)).await;
    control.send(rewind().after_id(3)).await.unwrap();
    let _fleet = start(replica(db.url(), "a", LONG)).await;
    delivers(&sql, "x", [4, 5]).await;
}
