//! Hash shards: which rows each gets, and what an edit of its config does.

use pgfleet::Remove;
use serde_json::json;

use super::*;

/// Of four shards by `tenant`, these are in shards 0, 1, 2 and 3.
pub(super) const TENANTS: &str = "INSERT INTO event (tenant) VALUES ('f'), ('g'), ('a'), ('c')";

/// Declares the shards `x/0`, `x/1` and so on, by `tenant`.
pub(super) async fn declare_shards(fleet: &Fleet, cursor: Cursor, of: u32) {
    let shards = cursor.shards("follow", "x", "tenant", of).map(|row| row.poll_rate(FAST));
    fleet.send(Declare::many(shards)).await.unwrap();
}

/// Waits until the table's rows have been delivered, and checks that each was delivered once.
pub(super) async fn all_delivered_once(sql: &Client) {
    let look = "SELECT (SELECT count(*) FROM (SELECT id FROM event EXCEPT SELECT id FROM projection) missing),
                       (SELECT max(last_error) FROM pgfleet.worker_state WHERE state = 'failing')";
    let progress = async || {
        let row = sql.query_one(look, &[]).await.unwrap();
        (row.get::<_, i64>(0), row.get::<_, Option<String>>(1))
    };
    eventually("every row", progress, |(missing, _)| *missing == 0).await;
    let twice = "SELECT ARRAY(SELECT id FROM projection GROUP BY id HAVING count(*) > 1)";
    assert_eq!(value::<Vec<i64>>(sql, twice).await, [0; 0], "delivered twice");
}

#[tokio::test]
async fn known_values_are_in_known_shards_whatever_the_encoding_and_the_settings() {
    // The first four bytes of the value's SHA-256, worked out with another program.
    let known: [(&str, &str, u32); 16] = [
        ("smallint", "42", 1_934_056_628),
        ("integer", "42", 1_934_056_628),
        ("bigint", "-7", 2_809_189_159),
        ("numeric", "42.000", 1_934_056_628),
        ("numeric(9, 4)", "1.5", 2_670_305_584),
        ("text", "'acme'", 2_183_869_357),
        ("text", "''", 3_820_012_610),
        ("text", "'é'", 1_251_562_878),
        ("varchar(9)", "'acme'", 2_183_869_357),
        ("char(9)", "'acme'", 2_183_869_357),
        ("inner_name", "'acme'", 2_183_869_357),
        ("uuid", "'6F1C2A34-0000-4000-8000-000000000001'", 1_158_619_954),
        ("bytea", r"'\x00ff'", 116_096_362),
        ("boolean", "true", 3_049_169_947),
        ("text", "NULL", 0),
        ("uuid", "NULL", 0),
    ];
    let db = TestDb::private().await;
    for encoding in ["UTF8", "LATIN1", "SQL_ASCII"] {
        let name = encoding.to_lowercase();
        let create =
            format!("CREATE DATABASE {name} ENCODING {encoding} LOCALE 'C' TEMPLATE template0");
        db.client().await.batch_execute(&create).await.unwrap();
        let url = format!("{}/{name}", db.url().rsplit_once('/').unwrap().0);
        let (sql, fleet) = (connect(&url).await, Fleet::builder(&url).start().await.unwrap());
        let setup = "CREATE DOMAIN outer_name AS text; CREATE DOMAIN inner_name AS outer_name;
                     INSERT INTO event DEFAULT VALUES;
                     SET TimeZone = 'Asia/Kathmandu'; SET DateStyle = 'German'; SET extra_float_digits = -3;
                     SET bytea_output = 'escape'; SET standard_conforming_strings = on";
        sql.batch_execute(&format!("{TABLES}; {setup}")).await.unwrap();
        for (at, (of_type, literal, hash)) in known.into_iter().enumerate() {
            let add = format!("ALTER TABLE event ADD c{at} {of_type} DEFAULT {literal}");
            sql.batch_execute(&add).await.unwrap();
            for (index, of, rows) in
                [(hash % 1021, 1021, 1), (hash % 1024, 1024, 1), ((hash + 1) % 7, 7, 0)]
            {
                declare(&fleet, "x", Cursor::new("event").shard(format!("c{at}"), index, of)).await;
                assert_eq!(lag(&sql, "x").await, rows, "{of_type} {literal} in {encoding}");
            }
        }
        if encoding == "SQL_ASCII" {
            sql.batch_execute(r"UPDATE event SET tenant = E'\xff'").await.unwrap();
            declare(&fleet, "x", Cursor::new("event").shard("tenant", 0, 1)).await;
            assert_eq!(lag(&sql, "x").await, 1, "text that is not UTF-8");
        }
        fleet.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn every_row_goes_to_one_shard_and_equal_values_to_the_same() {
    let (db, sql) = database().await;
    let fill = "ALTER TABLE event ALTER tenant DROP NOT NULL;
                INSERT INTO event (tenant) SELECT nullif(n % 200, 0) FROM generate_series(1, 2000) n";
    sql.batch_execute(fill).await.unwrap();
    let fleet = start(replica(db.url(), "a", LONG)).await;
    declare_shards(&fleet, Cursor::new("event").batch_size(70), 4).await;
    all_delivered_once(&sql).await;
    let split = "SELECT count(*) FROM (SELECT FROM projection JOIN event USING (id)
                 GROUP BY tenant HAVING count(DISTINCT key) > 1) split";
    assert_eq!(value::<i64>(&sql, split).await, 0);
    for index in 0..4 {
        let (key, rows) = (format!("x/{index}"), 300..700);
        let ids = delivered(&sql, &key).await;
        assert!(ids.is_sorted() && rows.contains(&ids.len()), "{} rows in {key}", ids.len());
        assert_eq!(ids.contains(&200), index == 0, "a NULL is in shard 0");
    }
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_bad_shard_or_a_column_with_no_steady_hash_fails_that_row_and_says_why() {
    let (db, sql) = database().await;
    let columns = "CREATE TYPE mood AS ENUM ('glad'); CREATE DOMAIN public.uuid AS float8;
        CREATE COLLATION loose FROM \"C\";
        ALTER TABLE event ADD at timestamptz, ADD ratio float8, ADD doc jsonb, ADD mood mood,
            ADD tags text[], ADD fake public.uuid, ADD email text COLLATE loose";
    sql.batch_execute(columns).await.unwrap();
    // Only ICU offers such collations, and not every build of Postgres has it.
    let loosen = "UPDATE pg_collation SET collisdeterministic = false WHERE collname = 'loose'";
    sql.batch_execute(loosen).await.unwrap();
    let fleet = start(replica(db.url(), "a", LONG)).await;
    let by = |column| json!({"by": column, "index": 0, "of": 2});
    let mut cases = vec![
        (by("tenent"), "has no column \"tenent\""),
        (by("email"), "its collation is not deterministic"),
        (
            json!({"by": "id", "index": 2, "of": 2}),
            "index is 2; with 2 shards it must be from 0 to 1",
        ),
        (json!({"by": "id", "index": 0, "of": 0}), "the number of shards is 0"),
        (json!({"by": "id", "index": 0, "of": 1025}), "it must be from 1 to 1024"),
        (json!({"by": "id", "index": 0}), "missing field `of`"),
        (json!({"by": "id", "index": 0, "of": 2, "seed": 1}), "unknown field `seed`"),
    ];
    let unsteady = ["at", "ratio", "doc", "mood", "tags", "fake"];
    cases.extend(unsteady.map(|column| (by(column), "has no hash that is sure to stay the same")));
    for (key, (shard, reason)) in cases.into_iter().enumerate() {
        let config = json!({"follow": "event", "shard": shard});
        fleet.send(Declare::new("follow", format!("{key}.")).config(config)).await.unwrap();
        fails_with(&sql, &format!("{key}."), reason).await;
    }
    declare_shards(&fleet, Cursor::new("event"), 0).await;
    fails_with(&sql, "x/0", "the number of shards is 0").await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_shard_holds_back_its_own_rows_even_when_its_row_is_missing() {
    // With the usual keys, two cursors of one kind are told apart by name, and otherwise by count.
    for (separator, gone) in [("/", &["x/1", "y/0", "y/2", "y/3"][..]), ("-", &["x-1"])] {
        let (db, sql) = database().await;
        sql.batch_execute(TENANTS).await.unwrap();
        let fleet = start(replica(db.url(), "a", LONG)).await;
        declare(&fleet, "all", Cursor::new("event")).await;
        delivers(&sql, "all", 1..=4).await;
        for (name, index) in ["x", "y"].into_iter().flat_map(|name| (0..4).map(move |i| (name, i)))
        {
            let key = format!("{name}{separator}{index}");
            declare(&fleet, &key, Cursor::new("event").shard("tenant", index, 4)).await;
            delivers(&sql, &key, [i64::from(index) + 1]).await;
        }
        assert_eq!(passed(&sql).await, [1, 2, 3, 4]);
        fleet.shutdown().await.unwrap();

        let fleet = Fleet::builder(db.url()).start().await.unwrap();
        sql.batch_execute("INSERT INTO event (tenant) VALUES ('c'), ('c')").await.unwrap();
        for (index, rows) in [(0, 0), (3, 2)] {
            assert_eq!(lag(&sql, &format!("x{separator}{index}")).await, rows);
        }
        for key in gone {
            fleet.send(Remove::new("follow", *key)).await.unwrap();
        }
        let left: &[i64] = if separator == "/" { &[] } else { &[1, 3, 4] };
        assert_eq!(passed(&sql).await, left);
        fleet.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn an_edit_of_a_shard_that_has_run_stops_it_until_the_config_is_put_back() {
    let (db, sql) = database().await;
    sql.batch_execute(TENANTS).await.unwrap();
    let fleet = start(replica(db.url(), "a", LONG)).await;
    let shard = |by, index, of| Cursor::new("event").shard(by, index, of);
    declare(&fleet, "x", shard("tenant", 1, 4)).await;
    delivers(&sql, "x", [2]).await;
    for (edited, now) in [
        (shard("tenant", 1, 2), "shard 1 of 2 by \"tenant\""),
        (shard("tenant", 0, 4), "shard 0 of 4 by \"tenant\""),
        (shard("id", 1, 4), "shard 1 of 4 by \"id\""),
        (Cursor::new("event"), "an unsharded cursor"),
    ] {
        declare(&fleet, "x", edited).await;
        refuses(&sql, &format!("is of shard 1 of 4 by \"tenant\", but the config is of {now}"))
            .await;
    }
    // Accepting the table is no way round it.
    accept(&sql).await;
    refuses(&sql, "but the config is of an unsharded cursor").await;
    sql.batch_execute(TENANTS).await.unwrap();
    declare(&fleet, "x", shard("tenant", 1, 4)).await;
    delivers(&sql, "x", [2, 6]).await;

    declare(&fleet, "whole", Cursor::new("event")).await;
    delivers(&sql, "whole", 1..=8).await;
    declare(&fleet, "whole", shard("tenant", 0, 2)).await;
    fails_with(&sql, "whole", "the checkpoint is of an unsharded cursor").await;
    set_checkpoint(&sql, "whole", r#"'{"after_id": 4}'"#).await;
    delivers(&sql, "whole", (1..=8).chain([5, 7])).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn shards_that_an_edit_adds_do_not_start_over_on_delivered_rows() {
    let usual: fn(u32) -> String = |index| format!("x/{index}");
    for key in [usual, |index| format!("part {index} of x")] {
        let (db, sql) = database().await;
        sql.batch_execute(TENANTS).await.unwrap();
        let fleet = start(replica(db.url(), "a", LONG)).await;
        let shards = |of| {
            let config = move |index| Cursor::new("event").shard("tenant", index, of);
            Declare::many((0..of).map(|i| Declare::new("follow", key(i)).config(config(i))))
        };
        fleet.send(shards(2)).await.unwrap();
        all_delivered_once(&sql).await;
        if key(0) == "x/0" {
            // The usual keys give it away even before the others are edited.
            declare(&fleet, "x/2", Cursor::new("event").shard("tenant", 2, 4)).await;
            fails_with(&sql, "x/2", "would be delivered twice").await;
            declare(&fleet, "x", Cursor::new("event")).await;
            fails_with(&sql, "x", "would be delivered twice").await;
        }
        fleet.send(shards(4)).await.unwrap();
        for index in 0..4 {
            fails_with(&sql, &key(index), "`pgfleet reshard`").await;
        }
        all_delivered_once(&sql).await;
        fleet.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn a_shard_that_gets_no_rows_still_stores_how_far_the_table_has_grown() {
    let (db, sql) = database().await;
    insert(&sql, 50).await;
    let fleet = start(replica(db.url(), "a", LONG)).await;
    declare(&fleet, "x", Cursor::new("event").shard("tenant", 0, 4)).await;
    let stored = "SELECT max(value ->> 'highest_id') FROM pgfleet.checkpoint WHERE value ->> 'seen' IS NOT NULL";
    let highest = async || value::<Option<String>>(&sql, stored).await;
    eventually_eq("the checkpoint", highest, Some("50".to_owned())).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_shard_that_is_finishing_restored_rows_does_not_count_new_ones_among_them() {
    let (old, new) = tokio::join!(TestDb::private(), TestDb::private());
    let (old, sql) = with_tables(old).await;
    use_transaction_ids(&sql, 1500).await;
    insert(&sql, 2).await;
    let stuck_after_one = async |url: &str, error: &'static str| {
        let worker = cursor::worker(move |batch: Batch<Event>| async move {
            if batch.rows()[0].id > 1 { Err(error.into()) } else { project(&batch).await }
        });
        let fleet = replica(url, "a", LONG).worker(eager("follow"), worker).start().await.unwrap();
        declare(&fleet, "x", Cursor::new("event").shard("tenant", 0, 1).batch_size(1)).await;
        fails_with(&connect(url).await, "x", error).await;
        fleet.shutdown().await.unwrap();
    };
    stuck_after_one(old.url(), "stuck here").await;
    // The open window has nothing left, and row 3 waits behind it.
    sql.batch_execute("DELETE FROM event WHERE id = 2; INSERT INTO event DEFAULT VALUES")
        .await
        .unwrap();
    let url = super::restore::restore(&old, &new, "copy").await;
    let sql = connect(&url).await;
    insert(&sql, 1).await;
    stuck_after_one(&url, "stuck there").await;
    let fleet = start(replica(&url, "b", LONG)).await;
    eventually_eq("the lag", async || lag(&sql, "x").await, 0).await;
    assert_eq!(delivered(&sql, "x").await, [1, 3, 4]);
    fleet.shutdown().await.unwrap();
}
