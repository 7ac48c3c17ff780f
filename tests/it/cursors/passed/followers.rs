//! Cursors that hold rows back although their configs do not simply name the table.

use serde_json::json;

use super::*;

#[tokio::test]
async fn a_cursor_whose_table_cannot_be_found_lets_nothing_be_deleted() {
    let (db, sql) = database().await;
    insert(&sql, 2).await;
    sql.batch_execute("CREATE VIEW recent AS SELECT * FROM event").await.unwrap();
    let fleet = delivered_up_to(&db, &sql, 2).await;
    let rows = [
        ("audit", json!({"follow": "public.event"})),
        ("audit", json!({"follow": "Event"})),
        ("audit", json!({"follow": "evnet"})),
        ("audit", json!({"follow": "recent"})),
        ("audit", json!({"follow": "event", "schema": "pubic"})),
        ("audit", json!({"follow": "public.event", "batch": 5})),
        ("audit", json!({"follow": ["event"]})),
        ("audit", json!(r#"{"follow": "event"}"#)),
        ("follow", json!({"table": "event"})),
        ("follow", json!({})),
    ];
    for (kind, config) in rows {
        fleet.send(Declare::new(kind, "lost").config(&config)).await.unwrap();
        let outcome = prune(&sql, "event").await;
        let named = format!("row \"lost\" of kind \"{kind}\"");
        assert!(
            matches!(&outcome, Err(Error::Invalid(why)) if why.contains(&named)),
            "{config}: {outcome:?}"
        );
        fleet.send(Remove::new(kind, "lost")).await.unwrap();
    }
    assert_eq!(prune(&sql, "event").await.unwrap(), 2);
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn rows_that_have_nothing_to_do_with_the_table_do_not_hold_it_up() {
    let (db, sql) = database().await;
    insert(&sql, 2).await;
    let create = "CREATE TABLE other (LIKE event INCLUDING ALL);
                  CREATE TABLE dropped (LIKE event INCLUDING ALL); INSERT INTO dropped DEFAULT VALUES";
    sql.batch_execute(create).await.unwrap();
    let running = start(replica(db.url(), "a", LONG)).await;
    declare(&running, "old", Cursor::new("dropped")).await;
    delivers(&sql, "old", [1]).await;
    running.shutdown().await.unwrap();
    let fleet = delivered_up_to(&db, &sql, 2).await;
    sql.batch_execute("DROP TABLE dropped").await.unwrap();
    let rows = [
        ("audit", json!({"follow": "other", "strat": "present"})),
        ("crawl", json!({"follow": true})),
        ("social", json!({"follow": "@someone", "every": 5})),
        ("prune", json!({"table": "event"})),
    ];
    for (kind, config) in rows {
        fleet.send(Declare::new(kind, "y").config(config)).await.unwrap();
    }
    assert_eq!(prune(&sql, "event").await.unwrap(), 2);
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_name_that_postgres_shortens_still_names_the_table() {
    let (db, sql) = database().await;
    let (name, longer) = ("e".repeat(63), "e".repeat(70));
    insert(&sql, 1).await;
    let fleet = delivered_up_to(&db, &sql, 1).await;
    sql.batch_execute(&format!("ALTER TABLE event RENAME TO {name}")).await.unwrap();
    declare(&fleet, "long", Cursor::new(&*longer)).await;
    assert_eq!(prune(&sql, &name).await.unwrap(), 0);
    fleet.shutdown().await.unwrap();
}

const PARTITIONED: &str = "DROP TABLE event;
    CREATE TABLE event (id bigserial, xid xid8 NOT NULL DEFAULT pg_current_xact_id(), tenant text)
        PARTITION BY LIST (tenant);
    CREATE INDEX ON event (id); CREATE INDEX ON event (xid);
    CREATE TABLE middle PARTITION OF event FOR VALUES IN ('a') PARTITION BY RANGE (id);
    CREATE TABLE of_a PARTITION OF middle DEFAULT;
    CREATE TABLE of_b PARTITION OF event FOR VALUES IN ('b');
    INSERT INTO event (tenant) VALUES ('a'), ('b')";

#[tokio::test]
async fn a_suspended_cursor_on_a_partition_or_the_parent_holds_back_the_rows_that_it_follows() {
    let cases = [("event", "of_a", 3), ("of_a", "event", 1)];
    for (pruned, suspended_on, deleted) in cases {
        let (db, sql) = database().await;
        sql.batch_execute(PARTITIONED).await.unwrap();
        let fleet = start(replica(db.url(), "a", LONG)).await;
        let lag_ends = async |key| eventually_eq("the lag", async || lag(&sql, key).await, 0).await;
        declare(&fleet, "x", Cursor::new(pruned)).await;
        declare(&fleet, "paused", Cursor::new(suspended_on)).await;
        lag_ends("paused").await;
        fleet.send(Suspend::new("follow", "paused")).await.unwrap();
        holds(&fleet, &["x"]).await;
        sql.batch_execute("INSERT INTO event (tenant) VALUES ('a'), ('b')").await.unwrap();
        lag_ends("x").await;
        assert_eq!(prune(&sql, pruned).await.unwrap(), deleted, "{pruned}");

        fleet.send(pgfleet::Resume::new("follow", "paused")).await.unwrap();
        lag_ends("paused").await;
        assert!(delivered(&sql, "paused").await.contains(&3));
        assert_eq!(prune(&sql, pruned).await.unwrap(), 1, "{pruned}");
        fleet.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn a_child_is_held_back_by_a_cursor_on_its_other_parent_or_on_a_column_of_its_own() {
    let (db, sql) = database().await;
    let create = "CREATE TABLE audited (LIKE event); CREATE TABLE child (extra text) INHERITS (event, audited);
                  INSERT INTO event DEFAULT VALUES; INSERT INTO child (id, extra) VALUES (nextval('event_id_seq'), 'e')";
    sql.batch_execute(create).await.unwrap();
    let fleet = delivered_up_to(&db, &sql, 2).await;
    assert_eq!(passed(&sql).await, [1, 2]);
    for cursor in [Cursor::new("audited"), Cursor::new("child").filter("extra", "e")] {
        declare(&fleet, "y", cursor).await;
        assert_eq!(passed(&sql).await, [1]);
    }
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_cursor_of_another_fleet_holds_rows_back() {
    let (db, sql) = database().await;
    insert(&sql, 2).await;
    let fleet = following(db.url()).await;
    let other = start(replica(db.url(), "b", LONG).schema("other fleet")).await;
    declare(&other, "y", Cursor::new("event")).await;
    delivers(&sql, "y", 1..=2).await;
    other.shutdown().await.unwrap();
    insert(&sql, 1).await;
    delivers(&sql, "x", 1..=3).await;
    fleet.shutdown().await.unwrap();
    assert_eq!(passed(&sql).await, [1, 2]);
}

#[tokio::test]
async fn a_fleet_that_cannot_be_read_stops_pruning_only_if_it_can_read_the_table() {
    let (db, sql) = database().await;
    let [own, other] = ["own", "other"].map(|role| format!("{}_{role}", db.name()));
    let create = format!(
        "CREATE ROLE {own} LOGIN PASSWORD 'pw'; CREATE ROLE {other} LOGIN PASSWORD 'pw';
         GRANT CREATE ON DATABASE {} TO {own}, {other};
         GRANT ALL ON event, event_id_seq, projection, projection_n_seq TO {own}",
        db.name()
    );
    sql.batch_execute(&create).await.unwrap();
    insert(&sql, 1).await;
    let fleet = following(&db.url_as(&own, "pw")).await;
    delivers(&sql, "x", [1]).await;
    let theirs = Fleet::builder(db.url_as(&other, "pw")).schema("theirs").start().await.unwrap();
    let pruner = connect(&db.url_as(&own, "pw")).await;
    assert_eq!(passed(&pruner).await, [1]);

    sql.batch_execute(&format!("GRANT SELECT ON event TO {other}")).await.unwrap();
    declare(&theirs, "y", Cursor::new("event")).await;
    let error = prune(&pruner, "event").await.unwrap_err().to_string();
    assert!(error.contains("the fleet in the schema theirs"), "{error}");
    sql.batch_execute(error.split_once("run: ").unwrap().1).await.unwrap();
    assert_eq!(prune(&pruner, "event").await.unwrap(), 0);
    theirs.send(Remove::new("follow", "y")).await.unwrap();
    assert_eq!(prune(&pruner, "event").await.unwrap(), 1);
    fleet.shutdown().await.unwrap();
    theirs.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_cursor_that_has_never_run_passes_no_row_of_a_table_that_only_has_the_same_name() {
    let (db, sql) = database().await;
    let create = "CREATE SCHEMA archive; CREATE TABLE archive.event (LIKE event INCLUDING ALL);
                  INSERT INTO archive.event DEFAULT VALUES";
    sql.batch_execute(create).await.unwrap();
    let fleet = Fleet::builder(db.url()).start().await.unwrap();
    declare(&fleet, "x", Cursor::new("event").start(Start::Present)).await;
    declare(&fleet, "y", Cursor::new("event")).await;
    set_checkpoint(&sql, "y", r#"'{"after_id": 1}'"#).await;
    let passed = cursor::passed(&sql, "pgfleet", ("archive", "event")).await.unwrap();
    assert_eq!(passed.delete(&sql).await.unwrap(), 0);
    fleet.shutdown().await.unwrap();
}
