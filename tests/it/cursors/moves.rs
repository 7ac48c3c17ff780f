//! A failover that loses commits, a move by logical replication, and `pg_upgrade`.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use pgfleet::testing::TempPostgres;

use super::*;

#[tokio::test]
async fn rows_are_delivered_once_when_a_failover_loses_commits_and_reuses_their_ids() {
    let (mut db, sql) = with_tables(TestDb::private().await).await;
    let fleet = following(db.url()).await;
    insert(&sql, 2).await;
    delivers(&sql, "x", 1..=2).await;
    // A copy of the stopped server stands for a standby that got no further than this.
    let folder = db.server().socket_dir().to_owned();
    let (data, standby) = (folder.join("data"), folder.join("standby"));
    db.server_mut().crash().unwrap();
    assert!(Command::new("cp").arg("-a").args([&data, &standby]).status().unwrap().success());
    db.server_mut().restart().unwrap();

    let sql = db.client().await;
    use_transaction_ids(&sql, 500).await;
    let insert = "INSERT INTO event DEFAULT VALUES RETURNING ARRAY[id, xid::text::bigint]";
    let lost = value::<Vec<i64>>(&sql, insert).await;
    delivers(&sql, "x", [1, 2, lost[0]]).await;
    db.server_mut().crash().unwrap();
    std::fs::remove_dir_all(&data).unwrap();
    std::fs::rename(&standby, &data).unwrap();
    db.server_mut().restart().unwrap();

    let sql = db.client().await;
    let new = value::<Vec<i64>>(&sql, insert).await;
    assert!(new[0] == lost[0] && new[1] < lost[1], "{new:?} after {lost:?}");
    delivers(&sql, "x", [1, 2, new[0]]).await;
    ticks_pass(&fleet, 2).await;
    assert_eq!((delivered(&sql, "x").await.len(), lag(&sql, "x").await), (3, 0));
    fleet.shutdown().await.unwrap();
}

/// Delivers rows 1 to 3, inserts row 4, and moves the table and the checkpoint to a cluster whose
/// transaction ids are behind. Logical replication leaves the sequence at its start.
async fn moved() -> (TestDb, Client) {
    let publisher = TempPostgres::builder().setting("wal_level", "logical");
    let (old, new) = tokio::join!(TestDb::private_with(publisher), TestDb::private());
    let ((old, source), (new, sql)) = tokio::join!(with_tables(old), with_tables(new));
    use_transaction_ids(&source, 3000).await;
    insert(&source, 2).await;
    source.batch_execute("CREATE PUBLICATION app FOR TABLE event").await.unwrap();
    let subscribe = format!("CREATE SUBSCRIPTION app CONNECTION '{}' PUBLICATION app", old.url());
    sql.batch_execute(&subscribe).await.unwrap();
    let fleet = following(old.url()).await;
    insert(&source, 1).await;
    delivers(&source, "x", 1..=3).await;
    fleet.shutdown().await.unwrap();
    insert(&source, 1).await;
    let copied = async || value::<i64>(&sql, "SELECT count(*) FROM event").await;
    eventually_eq("the copied rows", copied, 4).await;
    sql.batch_execute("ALTER SUBSCRIPTION app DISABLE").await.unwrap();

    let sender = Fleet::builder(new.url()).start().await.unwrap();
    declare(&sender, "x", Cursor::new("event")).await;
    sender.shutdown().await.unwrap();
    let checkpoint = "SELECT quote_literal(value) FROM pgfleet.checkpoint";
    set_checkpoint(&sql, "x", &value::<String>(&source, checkpoint).await).await;
    (new, sql)
}

#[tokio::test]
async fn a_cursor_goes_on_after_logical_replication_if_the_sequence_was_set() {
    let (db, sql) = moved().await;
    sql.batch_execute("ALTER TABLE event ALTER id RESTART WITH 1000").await.unwrap();
    let fleet = following(db.url()).await;
    delivers(&sql, "x", [4]).await;
    insert(&sql, 1).await;
    delivers(&sql, "x", [4, 1000]).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_sequence_that_a_move_left_behind_stops_the_cursor_until_it_is_set_and_accepted() {
    let (db, sql) = moved().await;
    let fleet = following(db.url()).await;
    refuses(&sql, "have gone back").await;
    sql.batch_execute("SELECT setval('event_id_seq', 4)").await.unwrap();
    accept(&sql).await;
    insert(&sql, 1).await;
    delivers(&sql, "x", [4, 5]).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn ids_that_were_used_again_are_noticed_even_if_the_sequence_has_caught_up() {
    let (db, sql) = moved().await;
    sql.batch_execute("DELETE FROM event").await.unwrap();
    insert(&sql, 5).await;
    let fleet = following(db.url()).await;
    refuses(&sql, "under ids that the cursor has passed").await;
    accept(&sql).await;
    delivers(&sql, "x", 1..=5).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_cursor_goes_on_by_itself_after_pg_upgrade() {
    // pg_upgrade logs in to both servers, whose passwords differ.
    let logins = "local all all trust\nhost all all 127.0.0.1/32 trust";
    let server = || TestDb::private_with(TempPostgres::builder().file("pg_hba.conf", logins));
    let (old, mut new) = tokio::join!(server(), server());
    let (old, sql) = with_tables(old).await;
    sql.batch_execute("ALTER TABLE event ALTER id SET INCREMENT 50").await.unwrap();
    insert_ids(&sql, &[2, 52]).await;
    let fleet = following(old.url()).await;
    delivers(&sql, "x", [2, 52]).await;
    fleet.shutdown().await.unwrap();
    insert_ids(&sql, &[3]).await;

    let folder = new.server().socket_dir();
    let run = |program: &str, arguments: &[&str]| {
        let mut command = Command::new(new.server().bin_dir().join(program));
        command.uid(folder.metadata().unwrap().uid()).current_dir(folder).args(arguments);
        let output = command.output().unwrap();
        assert!(output.status.success(), "{output:?}");
    };
    let [from, to] = [&old, &new].map(|db| format!("{}/data", db.server().socket_dir().display()));
    run("pg_ctl", &["stop", "-D", &from]);
    run("pg_ctl", &["stop", "-D", &to]);
    let bin = new.server().bin_dir().to_str().unwrap();
    run("pg_upgrade", &["-U", "postgres", "-b", bin, "-B", bin, "-d", &from, "-D", &to, "--link"]);
    new.server_mut().restart().unwrap();

    let sql = new.client().await;
    insert_ids(&sql, &[4, 53]).await;
    let fleet = following(new.url()).await;
    delivers(&sql, "x", [2, 52, 3, 4, 53]).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn rows_that_a_live_subscription_brings_are_delivered() {
    let publisher = TempPostgres::builder().setting("wal_level", "logical");
    let (old, new) = tokio::join!(TestDb::private_with(publisher), TestDb::private());
    let ((old, source), (new, sql)) = tokio::join!(with_tables(old), with_tables(new));
    use_transaction_ids(&sql, 1000).await;
    insert(&source, 1).await;
    source.batch_execute("CREATE PUBLICATION app FOR TABLE event").await.unwrap();
    let subscribe = format!("CREATE SUBSCRIPTION app CONNECTION '{}' PUBLICATION app", old.url());
    sql.batch_execute(&subscribe).await.unwrap();
    let fleet = following(new.url()).await;
    for last in 1..=3 {
        delivers(&sql, "x", 1..=last).await;
        insert(&source, 1).await;
    }
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn rows_that_a_physical_clone_takes_before_the_cursor_starts_there_are_delivered() {
    let (mut db, sql) = with_tables(TestDb::private().await).await;
    insert(&sql, 2).await;
    let fleet = following(db.url()).await;
    delivers(&sql, "x", 1..=2).await;
    fleet.shutdown().await.unwrap();
    let folder = db.server().socket_dir().to_owned();
    let (data, clone) = (folder.join("data"), folder.join("clone"));
    db.server_mut().crash().unwrap();
    assert!(Command::new("cp").arg("-a").args([&data, &clone]).status().unwrap().success());
    db.server_mut().restart().unwrap();

    let sql = db.client().await;
    use_transaction_ids(&sql, 200).await;
    insert_ids(&sql, &[3]).await;
    let fleet = following(db.url()).await;
    delivers(&sql, "x", 1..=3).await;
    fleet.shutdown().await.unwrap();
    let checkpoint: String =
        value(&sql, "SELECT quote_literal(value) FROM pgfleet.checkpoint").await;
    let xid: String = value(&sql, "SELECT xid::text FROM event WHERE id = 3").await;
    db.server_mut().crash().unwrap();
    std::fs::remove_dir_all(&data).unwrap();
    std::fs::rename(&clone, &data).unwrap();
    db.server_mut().restart().unwrap();

    let sql = db.client().await;
    sql.batch_execute(&format!("INSERT INTO event (id, xid) VALUES (3, '{xid}')")).await.unwrap();
    set_checkpoint(&sql, "x", &checkpoint).await;
    insert_ids(&sql, &[4, 5, 6]).await;
    use_transaction_ids(&sql, 500).await;
    let fleet = following(db.url()).await;
    delivers(&sql, "x", [1, 2, 4, 5, 6]).await;
    fleet.shutdown().await.unwrap();
}
