//! Sequences that are restarted, that go back, or whose ids do not only grow.

use super::*;

/// A replica whose cursor has delivered 3 rows, and then the last again above an `after_id` of 2.
async fn following_above_2(url: &str, sql: &Client) -> Fleet {
    let fleet = following(url).await;
    delivers(sql, "x", 1..=3).await;
    set_checkpoint(sql, "x", r#"'{"after_id": 2}'"#).await;
    delivers(sql, "x", [1, 2, 3, 3]).await;
    fleet
}

#[tokio::test]
async fn a_sequence_that_is_restarted_higher_up_has_not_gone_back() {
    let restarts = [
        "ALTER TABLE event ALTER id RESTART WITH 5000",
        "SELECT setval('event_id_seq', 5000, false)",
    ];
    for (restart, may) in restarts.into_iter().zip(["SELECT", "USAGE"]) {
        let (db, sql) = database().await;
        insert(&sql, 3).await;
        let role = db.name();
        let create = format!(
            "CREATE ROLE {role} LOGIN PASSWORD 'pw'; GRANT CREATE ON DATABASE {role} TO {role};
             GRANT ALL ON event, projection, projection_n_seq TO {role};
             GRANT {may} ON event_id_seq TO {role}; {restart}"
        );
        sql.batch_execute(&create).await.unwrap();
        let fleet = following_above_2(&db.url_as(role, "pw"), &sql).await;
        assert_eq!(lag(&sql, "x").await, 0);
        insert(&sql, 1).await;
        delivers(&sql, "x", [1, 2, 3, 3, 5000]).await;
        fleet.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn a_sequence_that_goes_back_under_a_running_cursor_stops_it() {
    let not_owned = "ALTER TABLE event ALTER id DROP IDENTITY; CREATE SEQUENCE event_id_seq;
                     ALTER TABLE event ALTER id SET DEFAULT nextval('event_id_seq')";
    for change in ["", not_owned] {
        let (db, sql) = database().await;
        sql.batch_execute(change).await.unwrap();
        insert(&sql, 3).await;
        let fleet = following_above_2(db.url(), &sql).await;
        sql.batch_execute("DELETE FROM event; ALTER SEQUENCE event_id_seq RESTART").await.unwrap();
        insert(&sql, 1).await;
        refuses(&sql, "have gone back").await;
        set_checkpoint(&sql, "x", "NULL").await;
        delivers(&sql, "x", [1, 2, 3, 3, 1]).await;
        fleet.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn a_sequence_that_cycles_or_counts_down_loses_no_row_below_an_after_id() {
    for (options, next) in [("MAXVALUE 3 CYCLE", [1, 2]), ("INCREMENT -1", [2, 1])] {
        let (db, sql) = database().await;
        insert(&sql, 3).await;
        sql.batch_execute(&format!("ALTER SEQUENCE event_id_seq {options}")).await.unwrap();
        let fleet = following_above_2(db.url(), &sql).await;
        sql.batch_execute("DELETE FROM event").await.unwrap();
        for count in 1..=2 {
            insert(&sql, 1).await;
            delivers(&sql, "x", [&[1, 2, 3, 3], &next[..count]].concat()).await;
        }
        assert_eq!(passed(&sql).await, [1, 2]);
        fleet.shutdown().await.unwrap();
    }
}
