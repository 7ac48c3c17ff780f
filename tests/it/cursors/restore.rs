//! A dump that is restored into another cluster, whose transaction ids are behind or ahead.

use std::process::Stdio;

use tokio::process::Command;

use super::*;
use crate::support::fleet::holds;

/// Copies `from` into a new database of `to`'s server, and returns its URL.
pub(super) async fn restore(from: &TestDb, to: &TestDb, name: &str) -> String {
    restore_from(from.url(), to, name).await
}

async fn restore_from(from: &str, to: &TestDb, name: &str) -> String {
    to.client().await.batch_execute(&format!("CREATE DATABASE {name}")).await.unwrap();
    let url = format!("{}/{name}", to.url().rsplit_once('/').unwrap().0);
    let (bin, file) = (to.server().bin_dir(), tempfile::NamedTempFile::new().unwrap());
    let mut dump = Command::new(bin.join("pg_dump"));
    dump.args(["-Fc", "-d", from, "-f"]).arg(file.path());
    let mut restore = Command::new(bin.join("pg_restore"));
    restore.args(["-1", "-d", &url]).arg(file.path());
    for mut command in [dump, restore] {
        assert!(command.stdin(Stdio::null()).status().await.unwrap().success());
    }
    url
}

#[tokio::test]
async fn a_restored_cursor_delivers_each_row_once_whether_transaction_ids_are_behind_or_ahead() {
    let (old, new) = tokio::join!(TestDb::private(), TestDb::private());
    let (old, sql) = with_tables(old).await;
    use_transaction_ids(&sql, 3000).await;
    // At the dump, 1 has committed late, 2 and 3 are delivered, and a window is open at 4.
    let slow = old.client().await;
    slow.batch_execute("BEGIN; INSERT INTO event DEFAULT VALUES").await.unwrap();
    insert(&sql, 4).await;
    let worker = cursor::worker(|batch: Batch<Event>| async move {
        if batch.rows()[0].id == 4 { Err("not yet".into()) } else { project(&batch).await }
    });
    let fleet =
        replica(old.url(), "a", LONG).worker(eager("follow"), worker).start().await.unwrap();
    declare(&fleet, "x", Cursor::new("event").batch_size(1)).await;
    fails_with(&sql, "x", "not yet").await;
    fleet.shutdown().await.unwrap();
    slow.batch_execute("INSERT INTO event DEFAULT VALUES; COMMIT").await.unwrap();

    // The second case is behind when the app writes row 7, and ahead by the time that anyone looks.
    let cases = [("behind", 0), ("overtaken", 3500), ("ahead", 0)];
    let mut urls = Vec::new();
    for (name, _) in cases {
        urls.push(restore(&old, &new, name).await);
    }
    for url in &urls[..2] {
        insert(&connect(url).await, 1).await;
    }
    let mut running = Vec::new();
    for ((name, used), url) in cases.into_iter().zip(&urls) {
        let sql = connect(url).await;
        use_transaction_ids(&sql, used).await;
        if name == "ahead" {
            insert(&sql, 1).await;
        }
        assert_eq!(lag(&sql, "x").await, 5, "{name}");
        let passed = cursor::passed(&sql, "pgfleet", "event").await.unwrap();
        let count = format!("SELECT count(*) FROM event WHERE {}", passed.condition());
        assert_eq!(sql.query_one(&count, &[passed.parameter()]).await.unwrap().get::<_, i64>(0), 2);

        let fleet = start(replica(url, "b", LONG)).await;
        declare(&fleet, "fresh", Cursor::new("event")).await;
        delivers(&sql, "fresh", 1..=7).await;
        let order = if name == "behind" { [2, 3, 4, 5, 1, 6, 7] } else { [2, 3, 1, 4, 5, 6, 7] };
        delivers(&sql, "x", order).await;
        running.push((fleet, sql));
    }

    // By now the counter has run past the restored rows' ids, and they must not come again.
    for (fleet, sql) in running {
        holds(&fleet, &["fresh", "x"]).await;
        insert(&sql, 1).await;
        for key in ["x", "fresh"] {
            eventually_eq("the lag", async || lag(&sql, key).await, 0).await;
            assert_eq!(delivered(&sql, key).await[6..], [7, 8]);
        }
        fleet.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn ids_that_have_gone_back_stop_the_cursor_and_it_says_how_to_go_on() {
    let (db, sql) = database().await;
    insert(&sql, 3).await;
    let fleet = following(db.url()).await;
    delivers(&sql, "x", 1..=3).await;
    sql.batch_execute(&format!("DROP TABLE event, projection; {TABLES}")).await.unwrap();
    fails_with(&sql, "x", "call set_checkpoint with NULL").await;
    insert(&sql, 1).await;
    set_checkpoint(&sql, "x", "NULL").await;
    delivers(&sql, "x", [1]).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_cursor_whose_ids_went_back_stays_stopped_and_lets_nothing_be_deleted() {
    let (db, sql) = database().await;
    let first = following(db.url()).await;
    insert(&sql, 5).await;
    delivers(&sql, "x", 1..=5).await;
    first.shutdown().await.unwrap();
    sql.batch_execute(&format!("DROP TABLE event, projection; {TABLES}")).await.unwrap();
    insert(&sql, 2).await;
    assert!(cursor::passed(&sql, "pgfleet", "event").await.is_err());

    let _second = following(db.url()).await;
    let failures = async || value::<i64>(&sql, "SELECT failures FROM pgfleet.worker_state").await;
    let so_far = eventually("the cursor to fail", &failures, |&failures| failures > 0).await;
    insert(&sql, 10).await;
    eventually("it to fail again", &failures, |&failures| failures > so_far + 1).await;
    let error = cursor::passed(&sql, "pgfleet", "event").await.unwrap_err();
    assert!(error.to_string().contains("have gone back"), "{error}");
    assert_eq!(delivered(&sql, "x").await, [0; 0]);
}

/// A stopped cursor that has delivered ids from two writers' blocks of 50, in a cluster whose
/// transaction ids are far ahead of a new one's.
pub(super) async fn delivered_in_blocks(change: &str) -> TestDb {
    let (old, sql) = with_tables(TestDb::private().await).await;
    sql.batch_execute(change).await.unwrap();
    use_transaction_ids(&sql, 3000).await;
    let fleet = following(old.url()).await;
    let ids = [2, 52, 3, 53];
    for count in 1..=ids.len() {
        insert_ids(&sql, &ids[count - 1..count]).await;
        delivers(&sql, "x", ids[..count].to_vec()).await;
    }
    fleet.shutdown().await.unwrap();
    old
}

pub(super) const BLOCKS: &str =
    "ALTER TABLE event ALTER id SET INCREMENT 50; SELECT setval('event_id_seq', 101)";

#[tokio::test]
async fn ids_that_are_given_out_in_blocks_are_delivered_once_across_a_restore() {
    let new = TestDb::private().await;
    let cached = "ALTER TABLE event ALTER id SET CACHE 50; SELECT setval('event_id_seq', 101)";
    let made_by_the_app = "ALTER TABLE event ALTER id DROP IDENTITY";
    let mut restored = Vec::new();
    for (name, change) in [("blocks", BLOCKS), ("cached", cached), ("app", made_by_the_app)] {
        let old = delivered_in_blocks(change).await;
        insert_ids(&old.client().await, &[6]).await;
        let url = restore(&old, &new, name).await;
        let sql = connect(&url).await;
        insert_ids(&sql, &[4, 54]).await;
        assert_eq!((lag(&sql, "x").await, passed(&sql).await), (3, vec![2, 3, 52, 53]), "{name}");
        let fleet = following(&url).await;
        delivers(&sql, "x", [2, 52, 3, 53, 6, 4, 54]).await;
        fleet.shutdown().await.unwrap();

        let nested = "BEGIN; SAVEPOINT nested; INSERT INTO event (id) VALUES (5); COMMIT";
        sql.batch_execute(nested).await.unwrap();
        assert_eq!((lag(&sql, "x").await, passed(&sql).await.contains(&5)), (1, false), "{name}");
        restored.push((url, sql));
    }

    // The counter runs past the restored rows' transaction ids, and they must not come again.
    use_transaction_ids(&new.client().await, 3500).await;
    for (url, sql) in restored {
        insert_ids(&sql, &[7]).await;
        let fleet = following(&url).await;
        delivers(&sql, "x", [2, 52, 3, 53, 6, 4, 54, 5, 7]).await;
        assert_eq!(lag(&sql, "x").await, 0);
        fleet.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn a_row_that_may_be_restored_or_new_stops_the_cursor_until_the_operator_decides() {
    let (old, new) = tokio::join!(delivered_in_blocks(BLOCKS), TestDb::private());
    for (name, expected) in
        [("known", &[4, 5, 54][..]), ("deliver", &[4, 5, 54]), ("pass", &[5, 54])]
    {
        let url = restore(&old, &new, name).await;
        let sql = connect(&url).await;
        if name != "known" {
            forget_delivered_ids(&sql).await;
        }
        let nested = "BEGIN; SAVEPOINT nested; INSERT INTO event (id) VALUES (4); COMMIT";
        sql.batch_execute(nested).await.unwrap();
        insert_ids(&sql, &[5, 54]).await;
        let fleet = following(&url).await;
        if name != "known" {
            let error = refuses(&sql, "cannot tell whether").await;
            match name {
                "deliver" => assert_eq!(sql.execute(statement_in(&error), &[]).await.unwrap(), 1),
                _ => accept(&sql).await,
            }
        }
        delivers(&sql, "x", [&[2, 52, 3, 53], expected].concat()).await;
        fleet.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn a_second_restore_does_not_hide_a_low_id_that_was_waiting() {
    let (old, new) = tokio::join!(delivered_in_blocks(BLOCKS), TestDb::private());
    let url = restore(&old, &new, "first").await;
    let sql = connect(&url).await;
    let fleet = following(&url).await;
    insert_ids(&sql, &[54]).await;
    delivers(&sql, "x", [2, 52, 3, 53, 54]).await;
    fleet.shutdown().await.unwrap();
    insert_ids(&sql, &[4]).await;

    let url = restore_from(&url, &new, "second").await;
    let sql = connect(&url).await;
    let fleet = following(&url).await;
    refuses(&sql, "cannot tell whether").await;
    accept(&sql).await;
    delivers(&sql, "x", [2, 52, 3, 53, 54, 4]).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn partitions_do_not_stop_a_cursor_that_is_restored_again_before_it_has_caught_up() {
    let (db, sql) = super::partitions::partitioned().await;
    insert(&sql, 1).await;
    let fleet = following(db.url()).await;
    delivers(&sql, "x", [3]).await;
    fleet.shutdown().await.unwrap();
    let behind = "INSERT INTO event SELECT FROM generate_series(4, 5);
                  UPDATE pgfleet.worker SET config = jsonb_set(config, '{batch_size}', '1') WHERE key = 'x';
                  UPDATE pgfleet.saved_checkpoint SET value = jsonb_set(value, '{highest_id}', '5')";
    sql.batch_execute(behind).await.unwrap();

    let url = restore(&db, &db, &format!("{}_first", db.name())).await;
    let worker = cursor::worker(|batch: Batch<Event>| async move {
        if batch.rows()[0].id == 5 { Err("not yet".into()) } else { project(&batch).await }
    });
    let fleet = replica(&url, "a", LONG).worker(eager("follow"), worker).start().await.unwrap();
    fails_with(&connect(&url).await, "x", "not yet").await;
    fleet.shutdown().await.unwrap();

    let url = restore_from(&url, &db, &format!("{}_second", db.name())).await;
    let sql = connect(&url).await;
    assert_eq!(passed(&sql).await, [3, 4]);
    let fleet = following(&url).await;
    delivers(&sql, "x", [3, 4, 5]).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn rows_that_are_loaded_from_another_cluster_do_not_hide_a_late_commit() {
    let (db, sql) = database().await;
    insert(&sql, 1).await;
    let fleet = following(db.url()).await;
    delivers(&sql, "x", [1]).await;
    fleet.shutdown().await.unwrap();
    let slow = db.client().await;
    slow.batch_execute("BEGIN; INSERT INTO event DEFAULT VALUES").await.unwrap();
    sql.batch_execute("INSERT INTO event (xid) VALUES ('4000000000')").await.unwrap();
    let fleet = following(db.url()).await;
    delivers(&sql, "x", [1, 3]).await;
    slow.batch_execute("COMMIT").await.unwrap();
    delivers(&sql, "x", [1, 3, 2]).await;
    fleet.shutdown().await.unwrap();
}
