//! Restored rows that are updated once the new cluster has reached their transaction ids. Such a
//! row looks like one that was inserted here in a savepoint.

use super::restore::{BLOCKS, delivered_in_blocks, restore};
use super::*;

const RESTORED: [i64; 5] = [2, 52, 3, 53, 54];
const UPDATE: &str = "UPDATE event SET tenant = 'b' WHERE id = 3";

/// Restores into a cluster whose transaction ids are behind, and runs the cursor there.
async fn restored(old: &TestDb, new: &TestDb) -> (String, Client, Fleet) {
    let url = restore(old, new, "restored").await;
    let sql = connect(&url).await;
    insert_ids(&sql, &[54]).await;
    let fleet = following(&url).await;
    delivers(&sql, "x", RESTORED).await;
    (url, sql, fleet)
}

/// Says that the rows in doubt are copies, in the way that the error gives.
async fn pass_over(sql: &Client, error: &str) {
    let addition = error.split_once("|| ").unwrap().1.split_once(',').unwrap().0;
    let checkpoint = format!("(SELECT value || {addition} FROM pgfleet.checkpoint)");
    set_checkpoint(sql, "x", &checkpoint).await;
}

#[tokio::test]
async fn a_copy_that_is_updated_after_an_idle_cursor_went_past_it_is_not_delivered_again() {
    let (old, new) = tokio::join!(delivered_in_blocks(BLOCKS), TestDb::private());
    let (url, sql, fleet) = restored(&old, &new).await;
    use_transaction_ids(&sql, 3500).await;
    ticks_pass(&fleet, 3).await;
    fleet.shutdown().await.unwrap();
    sql.batch_execute(UPDATE).await.unwrap();
    insert_ids(&sql, &[4]).await;
    let fleet = following(&url).await;
    delivers(&sql, "x", [&RESTORED[..], &[4]].concat()).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_copy_that_is_updated_while_the_cursor_is_stopped_is_left_to_the_operator() {
    let old = delivered_in_blocks(BLOCKS).await;
    for (is_new, expected) in [(false, &[4][..]), (true, &[3, 4])] {
        let new = TestDb::private().await;
        let (url, sql, fleet) = restored(&old, &new).await;
        fleet.shutdown().await.unwrap();
        use_transaction_ids(&sql, 3500).await;
        sql.batch_execute(UPDATE).await.unwrap();
        insert_ids(&sql, &[4]).await;
        let fleet = following(&url).await;
        let error = refuses(&sql, "cannot tell whether").await;
        match is_new {
            true => assert_eq!(sql.execute(statement_in(&error), &[]).await.unwrap(), 1),
            false => pass_over(&sql, &error).await,
        }
        delivers(&sql, "x", [&RESTORED, expected].concat()).await;
        fleet.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn a_copy_that_is_updated_between_two_ticks_stops_a_running_cursor() {
    let (old, new) = tokio::join!(delivered_in_blocks(BLOCKS), TestDb::private());
    let (_, sql, fleet) = restored(&old, &new).await;
    // Each subtransaction that writes uses an id, and the lock keeps the cursor from looking meanwhile.
    let update = format!(
        "LOCK event; CREATE TEMP TABLE filler (); DO $$ BEGIN FOR n IN 1..3500 LOOP
             BEGIN INSERT INTO filler DEFAULT VALUES; EXCEPTION WHEN others THEN END; END LOOP;
             BEGIN {UPDATE}; EXCEPTION WHEN division_by_zero THEN END; END $$"
    );
    sql.batch_execute(&update).await.unwrap();
    let error = refuses(&sql, "cannot tell whether").await;
    pass_over(&sql, &error).await;
    insert_ids(&sql, &[4]).await;
    delivers(&sql, "x", [&RESTORED[..], &[4]].concat()).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn an_update_of_every_row_by_the_very_transaction_that_a_copy_names_is_noticed() {
    let (old, new) = tokio::join!(delivered_in_blocks(BLOCKS), TestDb::private());
    let (url, sql, fleet) = restored(&old, &new).await;
    fleet.shutdown().await.unwrap();
    let update = "DO $$ DECLARE first xid8 := (SELECT xid FROM event WHERE id = 2); BEGIN
                      WHILE pg_current_xact_id() < first LOOP COMMIT; END LOOP;
                      UPDATE event SET tenant = 'b', xid = CASE id WHEN 2 THEN pg_current_xact_id() ELSE xid END;
                  END $$";
    sql.batch_execute(update).await.unwrap();
    let fleet = following(&url).await;
    let error = refuses(&sql, "cannot tell whether").await;
    pass_over(&sql, &error).await;
    insert_ids(&sql, &[4]).await;
    delivers(&sql, "x", [&RESTORED[..], &[4]].concat()).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_copy_that_its_namesake_updates_is_noticed_by_a_role_that_cannot_read_the_sequence() {
    let (old, new) = tokio::join!(TestDb::private(), TestDb::private());
    let (old, sql) = with_tables(old).await;
    use_transaction_ids(&sql, 3000).await;
    insert(&sql, 1).await;
    let fleet = following(old.url()).await;
    delivers(&sql, "x", [1]).await;
    fleet.shutdown().await.unwrap();

    let url = restore(&old, &new, "restored").await;
    let sql = connect(&url).await;
    let grants = "CREATE ROLE least LOGIN PASSWORD 'pw'; GRANT USAGE ON SCHEMA pgfleet TO least;
        GRANT ALL ON ALL TABLES IN SCHEMA pgfleet TO least; GRANT ALL ON ALL SEQUENCES IN SCHEMA pgfleet TO least;
        GRANT ALL ON ALL FUNCTIONS IN SCHEMA pgfleet TO least;
        GRANT SELECT ON event TO least; GRANT ALL ON projection, projection_n_seq TO least";
    sql.batch_execute(grants).await.unwrap();
    let url = format!("{}/restored", new.url_as("least", "pw").rsplit_once('/').unwrap().0);
    let fleet = following(&url).await;
    insert(&sql, 1).await;
    delivers(&sql, "x", [1, 2]).await;
    fleet.shutdown().await.unwrap();
    let update = "DO $$ DECLARE first xid8 := (SELECT xid FROM event WHERE id = 1); BEGIN
                      WHILE pg_current_xact_id() < first LOOP COMMIT; END LOOP;
                      UPDATE event SET tenant = 'b', xid = pg_current_xact_id() WHERE id = 1;
                  END $$";
    sql.batch_execute(update).await.unwrap();
    let fleet = following(&url).await;
    pass_over(&sql, &fails_with(&sql, "x", "cannot tell whether").await).await;
    insert(&sql, 1).await;
    delivers(&sql, "x", [1, 2, 3]).await;
    fleet.shutdown().await.unwrap();
}
