//! Changes that give a row to another shard, another filter or another table.

use super::shards::{TENANTS, all_delivered_once, declare_shards};
use super::*;

/// Two shards by `tenant`, which have had `rows` rows, except that the one `behind` has had none.
async fn one_shard_behind(setup: &str, rows: u32, behind: &str) -> (TestDb, Client) {
    let (db, sql) = database().await;
    let fill = format!(
        "CREATE TABLE tenant (name text PRIMARY KEY); ALTER TABLE event ALTER tenant DROP NOT NULL;
         ALTER TABLE event ALTER tenant DROP DEFAULT; {setup};
         INSERT INTO tenant SELECT upper(md5(n::text)) FROM generate_series(1, {rows}) n;
         INSERT INTO event (tenant) SELECT name FROM tenant ORDER BY name"
    );
    sql.batch_execute(&fill).await.unwrap();
    let behind = behind.to_owned();
    let stuck = behind.clone();
    let worker = cursor::worker(move |batch: Batch<Event>| {
        let is_stuck = batch.key() == stuck;
        async move { if is_stuck { Err("stuck".into()) } else { project(&batch).await } }
    });
    let fleet = replica(db.url(), "a", LONG).worker(eager("follow"), worker).start().await.unwrap();
    declare_shards(&fleet, Cursor::new("event"), 2).await;
    fails_with(&sql, &behind, "stuck").await;
    let ahead = if behind == "x/0" { "x/1" } else { "x/0" };
    eventually_eq("the other shard's lag", async || lag(&sql, ahead).await, 0).await;
    fleet.shutdown().await.unwrap();
    (db, sql)
}

const TO_UUID: &str = "ALTER TABLE event ALTER tenant TYPE uuid USING tenant::uuid";
const SET_NULL: &str =
    "ALTER TABLE event ADD FOREIGN KEY (tenant) REFERENCES tenant ON DELETE SET NULL";

#[tokio::test]
async fn rows_that_change_shards_while_one_is_behind_are_delivered_once() {
    for (setup, change, behind) in [
        ("", TO_UUID, "x/1"),
        (SET_NULL, "DELETE FROM tenant", "x/1"),
        (SET_NULL, "DELETE FROM tenant", "x/0"),
        ("", "UPDATE event SET tenant = lower(tenant)", "x/0"),
    ] {
        let (db, sql) = one_shard_behind(setup, 100, behind).await;
        sql.batch_execute(change).await.unwrap();
        let delivered: Vec<i64> = value(&sql, "SELECT array_agg(id) FROM projection").await;
        assert!(passed(&sql).await.iter().all(|id| delivered.contains(id)), "{change}");
        let fleet = start(replica(db.url(), "b", LONG)).await;
        all_delivered_once(&sql).await;
        eventually_eq("the passed rows", async || passed(&sql).await.len(), 100).await;
        all_delivered_once(&sql).await;
        fleet.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn rows_that_change_shards_just_before_a_reshard_are_delivered_once() {
    let (db, mut sql) = one_shard_behind("", 100, "x/1").await;
    sql.batch_execute(TO_UUID).await.unwrap();
    cursor::reshard(&mut sql, "pgfleet", "follow", "x", "tenant", 3).await.unwrap();
    let fleet = start(replica(db.url(), "b", LONG)).await;
    eventually_eq("the passed rows", async || passed(&sql).await.len(), 100).await;
    all_delivered_once(&sql).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn shards_stop_if_more_rows_change_shards_than_their_checkpoints_list() {
    for (setup, change, behind, stops, reason) in [
        ("", TO_UUID, "x/1", "x/1", "may have come from another shard"),
        (SET_NULL, "DELETE FROM tenant", "x/0", "x/0", "may have come from another shard"),
        (SET_NULL, "DELETE FROM tenant", "x/1", "x/0", "that the cursor has not delivered"),
    ] {
        let (db, sql) = one_shard_behind(setup, 900, behind).await;
        sql.batch_execute(change).await.unwrap();
        let fleet = start(replica(db.url(), "b", LONG)).await;
        fails_with(&sql, stops, reason).await;
        let twice = "SELECT count(*) - count(DISTINCT id) FROM projection";
        assert_eq!(value::<i64>(&sql, twice).await, 0, "{change}");
        fleet.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn an_update_of_another_column_stops_no_shard_however_far_behind() {
    let (db, sql) = one_shard_behind("ALTER TABLE event ADD note text", 900, "x/0").await;
    sql.batch_execute("UPDATE event SET note = 'read'").await.unwrap();
    cursor::passed(&sql, "pgfleet", "event").await.unwrap().delete(&sql).await.unwrap();
    let fleet = start(replica(db.url(), "b", LONG)).await;
    all_delivered_once(&sql).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_row_whose_null_is_corrected_is_delivered_by_its_new_shard() {
    #[derive(Deserialize)]
    struct Owned {
        id: i64,
        #[serde(rename = "tenant")]
        _tenant: String,
    }
    let (db, sql) = database().await;
    let fill = "ALTER TABLE event ALTER tenant DROP NOT NULL;
                INSERT INTO event (tenant) VALUES ('g'), (NULL), ('g')";
    sql.batch_execute(fill).await.unwrap();
    let worker = cursor::worker(|batch: Batch<Owned>| async move {
        let ids: Vec<_> = batch.rows().iter().map(|row| row.id).collect();
        let note = "INSERT INTO projection (key, id) SELECT $1, unnest($2::bigint[])";
        Ok(batch.transaction().await?.execute(note, &[&batch.key(), &ids]).await.map(drop)?)
    });
    let fleet = replica(db.url(), "a", LONG).worker(eager("follow"), worker).start().await.unwrap();
    declare_shards(&fleet, Cursor::new("event"), 2).await;
    fails_with(&sql, "x/0", "with id 2 does not fit").await;
    delivers(&sql, "x/1", [1, 3]).await;
    sql.batch_execute("UPDATE event SET tenant = 'g' WHERE id = 2").await.unwrap();
    delivers(&sql, "x/1", [1, 3, 2]).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_changed_filter_stops_the_cursor_only_if_rows_would_be_skipped() {
    let (db, sql) = database().await;
    let of = |tenant| Cursor::new("event").filter("tenant", tenant);
    sql.batch_execute("INSERT INTO event (tenant) VALUES ('secret'), ('a')").await.unwrap();
    let fleet = start(replica(db.url(), "a", LONG)).await;
    declare(&fleet, "x", Cursor::new("event").filter("tenant", "a").filter("id", 2)).await;
    delivers(&sql, "x", [2]).await;
    declare(&fleet, "x", of("a")).await;
    insert(&sql, 1).await;
    delivers(&sql, "x", [2, 3]).await;

    declare(&fleet, "x", of("secret")).await;
    assert!(!refuses(&sql, "the filter has changed").await.contains("secret"));
    accept(&sql).await;
    sql.batch_execute("INSERT INTO event (tenant) VALUES ('secret')").await.unwrap();
    delivers(&sql, "x", [2, 3, 4]).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_filter_value_that_does_not_fit_its_column_is_not_quoted() {
    let (db, sql) = database().await;
    let fleet = start(replica(db.url(), "a", LONG)).await;
    let cursor = Cursor::new("event").filter("id", "hunter2");
    assert!(!format!("{cursor:?}").contains("hunter2"));
    declare(&fleet, "x", cursor).await;
    let error = fails_with(&sql, "x", "bigint").await;
    let lag = cursor::lag(&sql, "pgfleet", "follow", "x").await.unwrap_err().to_string();
    for error in [error, lag] {
        assert!(error.contains("the filter on \"id\"") && !error.contains("hunter2"), "{error}");
    }
    fleet.shutdown().await.unwrap();
}

const ROTATE: &str = "INSERT INTO event DEFAULT VALUES; ALTER TABLE event RENAME TO last_year;
                      CREATE TABLE event (LIKE last_year INCLUDING ALL);
                      ALTER TABLE event ALTER id RESTART WITH 100";

#[tokio::test]
async fn a_table_that_is_rotated_with_a_row_undelivered_stops_the_cursor_until_that_is_copied() {
    for before in [0, 2] {
        let (db, sql) = database().await;
        insert(&sql, before).await;
        let fleet = following(db.url()).await;
        delivers(&sql, "x", 1..=before.into()).await;
        ticks_pass(&fleet, 1).await;
        sql.batch_execute(ROTATE).await.unwrap();
        insert(&sql, 1).await;
        let error = refuses(&sql, "public.last_year").await;
        sql.batch_execute(statement_in(&error)).await.unwrap();
        delivers(&sql, "x", (1..=i64::from(before) + 1).chain([100])).await;
        fleet.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn a_cursor_that_stopped_at_a_rotation_stays_stopped_after_a_restore() {
    let (db, sql) = database().await;
    insert(&sql, 1).await;
    let fleet = following(db.url()).await;
    delivers(&sql, "x", [1]).await;
    sql.batch_execute(ROTATE).await.unwrap();
    refuses(&sql, "public.last_year").await;
    fleet.shutdown().await.unwrap();
    let url = super::restore::restore(&db, &db, &format!("{}_copy", db.name())).await;
    let refusal = cursor::lag(&connect(&url).await, "pgfleet", "follow", "x").await.unwrap_err();
    assert!(refusal.to_string().contains("public.last_year"), "{refusal}");
}

#[tokio::test]
async fn an_id_that_may_still_be_null_somewhere_is_refused() {
    let (db, sql) = database().await;
    let version = "SELECT current_setting('server_version_num')::integer";
    // Before Postgres 18 only a child table can escape its parent's NOT NULL.
    let loosen = if value::<i32>(&sql, version).await >= 180_000 {
        "ALTER TABLE event DROP CONSTRAINT event_pkey, ALTER id DROP IDENTITY;
         ALTER TABLE event ALTER id DROP NOT NULL; CREATE INDEX ON event (id);
         INSERT INTO event DEFAULT VALUES; ALTER TABLE event ADD NOT NULL id NOT VALID"
    } else {
        "CREATE TABLE child () INHERITS (event); ALTER TABLE child ALTER id DROP NOT NULL;
         INSERT INTO child DEFAULT VALUES"
    };
    sql.batch_execute(loosen).await.unwrap();
    let fleet = following(db.url()).await;
    fails_with(&sql, "x", "every row, old or new, has a value in \"id\"").await;
    sql.batch_execute("UPDATE event SET id = 7; ALTER TABLE event ALTER id SET NOT NULL")
        .await
        .unwrap();
    delivers(&sql, "x", [7]).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_shard_that_is_rewound_after_a_reshard_replays_rows_that_were_updated() {
    let (db, mut sql) = database().await;
    sql.batch_execute(&format!("{TENANTS}; {TENANTS}")).await.unwrap();
    let fleet = following(db.url()).await;
    delivers(&sql, "x", 1..=8).await;
    sql.batch_execute("UPDATE event SET tenant = tenant WHERE id < 8").await.unwrap();
    cursor::reshard(&mut sql, "pgfleet", "follow", "x", "tenant", 2).await.unwrap();
    set_checkpoint(&sql, "x/1", "NULL").await;
    eventually_eq("the shard's lag", async || lag(&sql, "x/1").await, 0).await;
    assert_eq!(delivered(&sql, "x/1").await, [2, 4, 6, 8]);
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_row_is_not_taken_for_another_shards_row_that_has_the_same_id() {
    let (db, sql) = database().await;
    let number_each_tenant = "ALTER TABLE event DROP CONSTRAINT event_pkey, ALTER id DROP IDENTITY;
                              ALTER TABLE event ADD PRIMARY KEY (id, tenant);
                              INSERT INTO event (id, tenant) VALUES (1, 'f')";
    sql.batch_execute(number_each_tenant).await.unwrap();
    let fleet = start(replica(db.url(), "a", LONG)).await;
    declare_shards(&fleet, Cursor::new("event"), 2).await;
    delivers(&sql, "x/0", [1]).await;
    sql.batch_execute("UPDATE pgfleet.worker SET suspended = key = 'x/1'").await.unwrap();
    let running = "SELECT count(*) FROM pgfleet.instance WHERE key = 'x/1'";
    eventually_eq("the shard to stop", async || value::<i64>(&sql, running).await, 0).await;

    let in_savepoint =
        "BEGIN; SAVEPOINT nested; INSERT INTO event (id, tenant) VALUES (1, 'g'), (2, 'f'); COMMIT";
    sql.batch_execute(in_savepoint).await.unwrap();
    delivers(&sql, "x/0", [1, 2]).await;
    sql.batch_execute("UPDATE pgfleet.worker SET suspended = false").await.unwrap();
    eventually_eq("the shard's lag", async || lag(&sql, "x/1").await, 0).await;
    assert_eq!(delivered(&sql, "x/1").await, [1]);
    fleet.shutdown().await.unwrap();
}
