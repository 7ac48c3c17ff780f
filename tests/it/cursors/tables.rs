//! Tables and configs of every shape.

use serde_json::{Value, json};

use super::*;
use crate::support::pgbouncer::PgBouncer;

#[tokio::test]
async fn a_bad_config_fails_that_row_alone_and_names_the_cause() {
    let (db, sql) = database().await;
    insert(&sql, 1).await;
    sql.batch_execute("CREATE VIEW recent AS TABLE event").await.unwrap();
    let fleet = following(db.url()).await;
    let cases = [
        (json!({"follow": "recent"}), "public.recent is a view"),
        (json!({"follow": "evnt"}), "there is no table \"evnt\""),
        (json!({"follow": "event; DROP TABLE event"}), "there is no table"),
        (json!({"follow": "event", "fliter": {}}), "unknown field `fliter`"),
        (json!({"follow": "event", "filter": {"tenent": "a"}}), "has no column \"tenent\""),
        (json!({"follow": "event", "filter": {"tenant": null}}), "must be a string, a number"),
        (json!({"follow": "event", "filter": {"id": "one"}}), "is not a value of type bigint"),
        (json!({"follow": "event", "id_column": "tenant"}), "is of type text, not bigint"),
        (json!({"follow": "event", "batch_size": 0}), "batch_size is 0"),
    ];
    for (key, (config, _)) in cases.iter().enumerate() {
        fleet.send(Declare::new("follow", key.to_string()).config(config)).await.unwrap();
    }
    for (key, (_, reason)) in cases.iter().enumerate() {
        fails_with(&sql, &key.to_string(), reason).await;
    }
    delivers(&sql, "x", [1]).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn odd_names_and_filters_of_any_type_work_behind_pgbouncer() {
    const UUID: &str = "6f1c2a34-0000-4000-8000-000000000001";
    let (db, sql) = database().await;
    let create = format!(
        r#"CREATE SCHEMA "My ""App""";
        CREATE TYPE "My ""App""".mood AS ENUM ('glad', 'sad');
        CREATE TABLE "My ""App"""."Out.box; --" (
            "No." serial PRIMARY KEY, "$1" xid8 NOT NULL DEFAULT pg_current_xact_id(),
            id integer GENERATED ALWAYS AS ("No.") STORED,
            t uuid, shard bigint, "it's" text, mood "My ""App""".mood, code char(3));
        CREATE INDEX ON "My ""App"""."Out.box; --" ("$1");
        INSERT INTO "My ""App"""."Out.box; --" (t, shard, "it's", mood, code) VALUES
            ('{UUID}', 1, '', 'sad', 'a'), (NULL, 9007199254740993, '', 'sad', 'a'),
            (NULL, 1, ''' OR true --', 'sad', 'a'), (NULL, 1, '', 'glad', 'a'), (NULL, 1, '', 'glad', 'abc')"#
    );
    sql.batch_execute(&create).await.unwrap();
    let bouncer = PgBouncer::start(db.url()).await;
    let fleet = start(replica(bouncer.url(), "a", LONG).listen(false)).await;
    let table = ("My \"App\"", "Out.box; --");
    let odd = || Cursor::new(table).id_column("No.").xid_column("$1");
    declare(&fleet, "uuid", odd().filter("t", UUID)).await;
    declare(&fleet, "text", odd().filter("it's", "' OR true --")).await;
    declare(&fleet, "two", odd().filter("mood", "glad").filter("code", "abc")).await;
    let mut by_number = serde_json::to_value(odd()).unwrap();
    by_number["filter"] = json!({"shard": 9007199254740993_i64});
    fleet.send(Declare::new("follow", "bigint").config(by_number)).await.unwrap();
    for (key, id) in [("uuid", 1), ("bigint", 2), ("text", 3), ("two", 5)] {
        delivers(&sql, key, [id]).await;
    }

    let pooled = fleet.pool().get().await.unwrap();
    assert_eq!(lag(&pooled, "two").await, 0);
    let passed = cursor::passed(&pooled, "pgfleet", table).await.unwrap();
    assert_eq!(passed.delete(&pooled).await.unwrap(), 4);
    let errors = "SELECT max(last_error) FROM pgfleet.worker_state";
    assert_eq!(value::<Option<String>>(&sql, errors).await, None);
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_partitioned_table_is_followed_and_a_new_column_shows_at_once() {
    let (db, sql) = database().await;
    let create = "CREATE TABLE log (id bigserial, xid xid8 NOT NULL DEFAULT pg_current_xact_id(),
            part integer, PRIMARY KEY (id, part)) PARTITION BY LIST (part);
        CREATE INDEX ON log (xid);
        CREATE TABLE log_0 PARTITION OF log FOR VALUES IN (0);
        CREATE TABLE log_1 PARTITION OF log FOR VALUES IN (1);
        INSERT INTO log (part) VALUES (1), (0), (1)";
    sql.batch_execute(create).await.unwrap();
    let (sender, mut batches) = tokio::sync::mpsc::unbounded_channel();
    let worker = cursor::worker(move |batch: Batch| {
        let _ = sender.send(batch.rows().to_vec());
        async { Ok(()) }
    });
    let fleet = replica(db.url(), "a", LONG).worker("follow", worker).start().await.unwrap();
    declare(&fleet, "x", Cursor::new("log").batch_size(2)).await;
    let mut next = async |column: &str| -> Value {
        let rows = within("a batch", batches.recv()).await.unwrap();
        rows.iter().map(|row| row[column].clone()).collect()
    };
    assert_eq!(next("id").await, json!([1, 2]));
    assert_eq!(next("id").await, json!([3]));
    let widen = "ALTER TABLE log ADD note text; INSERT INTO log (part, note) VALUES (0, 'new')";
    sql.batch_execute(widen).await.unwrap();
    assert_eq!(next("note").await, json!(["new"]));
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_row_that_does_not_fit_the_handlers_type_stops_the_cursor_and_is_named() {
    #[derive(Deserialize)]
    struct Numbered {
        tenant: char,
    }
    let (db, sql) = database().await;
    sql.batch_execute("INSERT INTO event (tenant) VALUES ('a'), ('long')").await.unwrap();
    let worker = cursor::worker(|batch: Batch<Numbered>| async move {
        assert_eq!(batch.rows()[0].tenant, 'a');
        Ok(())
    });
    let fleet = replica(db.url(), "a", LONG).worker("follow", worker).start().await.unwrap();
    declare(&fleet, "x", Cursor::new("event").batch_size(1)).await;
    fails_with(&sql, "x", "the row of public.event with id 2 does not fit").await;
    assert_eq!(lag(&sql, "x").await, 1);
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_checkpoint_follows_a_renamed_table_but_is_not_applied_to_another() {
    let (db, sql) = database().await;
    insert(&sql, 2).await;
    let fleet = following(db.url()).await;
    delivers(&sql, "x", 1..=2).await;
    let change = "ALTER TABLE event RENAME TO renamed; INSERT INTO renamed DEFAULT VALUES;
                  CREATE TABLE other (LIKE renamed INCLUDING ALL); INSERT INTO other DEFAULT VALUES";
    sql.batch_execute(change).await.unwrap();
    declare(&fleet, "x", Cursor::new("renamed")).await;
    delivers(&sql, "x", 1..=3).await;

    declare(&fleet, "x", Cursor::new("other")).await;
    fails_with(&sql, "x", "the checkpoint is of public.renamed, not public.other").await;
    let passed = cursor::passed(&sql, "pgfleet", "other").await.unwrap();
    assert_eq!(passed.delete(&sql).await.unwrap(), 0);
    set_checkpoint(&sql, "x", "NULL").await;
    delivers(&sql, "x", [1, 2, 3, 1]).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_table_that_is_swapped_for_one_with_rows_of_its_own_stops_the_cursor() {
    let (db, sql) = database().await;
    let beside = "CREATE TABLE next (LIKE event INCLUDING ALL);
                  INSERT INTO next SELECT FROM generate_series(1, 3)";
    sql.batch_execute(beside).await.unwrap();
    insert(&sql, 2).await;
    let fleet = following(db.url()).await;
    delivers(&sql, "x", 1..=2).await;
    sql.batch_execute(SWAP).await.unwrap();
    refuses(&sql, "under ids that the cursor has passed").await;
    accept(&sql).await;
    delivers(&sql, "x", [1, 2, 1, 2, 3]).await;
    fleet.shutdown().await.unwrap();
}

const SWAP: &str = "ALTER TABLE event RENAME TO previous; ALTER TABLE next RENAME TO event";

#[tokio::test]
async fn a_table_that_is_swapped_for_a_copy_delivers_nothing_twice() {
    for columns in ["id, xid", "id"] {
        let (db, sql) = database().await;
        insert(&sql, 2).await;
        let fleet = following(db.url()).await;
        delivers(&sql, "x", 1..=2).await;
        let copy = format!(
            "CREATE TABLE next (LIKE event INCLUDING ALL); SELECT setval('next_id_seq', 2);
             INSERT INTO next ({columns}) SELECT {columns} FROM event; {SWAP}"
        );
        sql.batch_execute(&copy).await.unwrap();
        insert(&sql, 1).await;
        if columns == "id" {
            refuses(&sql, r#"{"after_id": 2}"#).await;
            set_checkpoint(&sql, "x", r#"'{"after_id": 2}'"#).await;
        }
        delivers(&sql, "x", 1..=3).await;
        fleet.shutdown().await.unwrap();
    }
}
