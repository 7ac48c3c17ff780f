//! A kind's rows that follow a query on the app's own tables.

use std::time::Duration;

use pgfleet::{Builder, Declare, Error, Fleet, Kind, Remove, SetPollRate, Suspend, Tick, Wake};
use tokio_postgres::Client;

use crate::support::cli::{json, ok, run};
use crate::support::db::TestDb;
use crate::support::fleet::{LONG, holds, replica, status, value};
use crate::support::pgbouncer::PgBouncer;
use crate::support::wait::{eventually, eventually_eq};

const OWN_KIND: &str = "pgfleet.rows_from.sync";
const KEYS: &str = "SELECT name AS key FROM tenant";
const ALL_COLUMNS: &str =
    "SELECT name AS key, config, poll_rate, weight, requires, scope FROM tenant";

/// A database with the table `tenant`, whose columns are text so that they can hold anything.
struct App {
    db: TestDb,
    client: Client,
}

impl App {
    async fn with(tenants: &[&str]) -> Self {
        Self::on(TestDb::new().await, tenants).await
    }

    async fn on(db: TestDb, tenants: &[&str]) -> Self {
        let app = Self { client: db.client().await, db };
        app.run(
            "CREATE TABLE tenant (name text, config text, poll_rate text, weight text, requires text, scope text)",
        )
        .await;
        let insert = "INSERT INTO tenant (name) SELECT unnest($1::text[])";
        app.client.execute(insert, &[&tenants]).await.unwrap();
        app
    }

    async fn run(&self, sql: &str) {
        self.client.batch_execute(sql).await.unwrap_or_else(|error| panic!("{sql}: {error:?}"));
    }

    fn replica(&self, name: &str) -> Builder {
        replica(self.db.url(), name, LONG)
    }

    /// Starts a replica that has the query and runs no kind, and has it look often.
    async fn follow(&self, query: &str) -> Fleet {
        self.hurry(self.replica("a").rows_from("sync", query)).await
    }

    async fn hurry(&self, builder: Builder) -> Fleet {
        let fleet = builder.start().await.unwrap();
        self.run(
            "UPDATE pgfleet.worker SET poll_rate = '50 ms' WHERE kind LIKE 'pgfleet.rows_from.%'",
        )
        .await;
        fleet
    }

    /// Waits until the rows of the kind are these, as the expression `shown` gives them.
    async fn shows(&self, shown: &str, expected: &[&str]) {
        let sql = format!(
            "SELECT ARRAY(SELECT ({shown})::text FROM pgfleet.worker WHERE kind = 'sync' ORDER BY key)"
        );
        let look = async || value::<Vec<String>>(&self.client, &sql).await;
        eventually_eq("the rows", look, expected).await;
    }

    async fn has(&self, keys: &[&str]) {
        self.shows("key", keys).await;
    }

    /// Waits until the query's row is failing with an error that has this text, and returns the error.
    async fn fails_with(&self, text: &str) -> String {
        let sql = "SELECT coalesce(max(last_error), '') FROM pgfleet.worker_state
                   WHERE kind LIKE 'pgfleet.%' AND state = 'failing'";
        let look = async || value::<String>(&self.client, sql).await;
        eventually(text, look, |error| error.contains(text)).await
    }

    async fn recovers(&self) {
        let sql = "SELECT bool_and(state = 'running') FROM pgfleet.worker_state WHERE kind LIKE 'pgfleet.%'";
        eventually_eq("a recovery", async || value::<bool>(&self.client, sql).await, true).await;
    }
}

/// Waits until each query of the replica has had two whole passes more.
async fn two_passes(fleet: &Fleet) {
    let ticks = async || {
        let instances = status(fleet).await.instances;
        let own = instances.iter().filter(|instance| instance.kind.starts_with("pgfleet."));
        own.map(|instance| instance.ticks).min().unwrap_or(0)
    };
    let before = ticks().await;
    eventually("two passes", ticks, |&now| now >= before + 3).await;
}

fn idle(builder: Builder) -> Builder {
    builder.worker_fn("sync", |_: Tick| async { Ok(()) })
}

#[tokio::test]
async fn rows_come_change_and_go_with_the_result_and_null_is_the_default() {
    let app = App::with(&["a", "b"]).await;
    let _fleet = app.follow(ALL_COLUMNS).await;
    let shown = "concat_ws(' ', key, config, poll_rate, weight, requires, nullif(scope, ''))";
    app.shows(shown, &["a {} 00:00:01 1 {}", "b {} 00:00:01 1 {}"]).await;
    app.run(
        r#"UPDATE tenant SET name = 'c', config = '{"n":1}', poll_rate = '2 min', weight = '3',
                             requires = '{"gpu":"yes"}', scope = 'eu' WHERE name = 'b'"#,
    )
    .await;
    app.shows(shown, &["a {} 00:00:01 1 {}", r#"c {"n": 1} 00:02:00 3 {"gpu": "yes"} eu"#]).await;
    assert_eq!(value::<String>(&app.client, "SELECT key FROM pgfleet.retired").await, "b");
    app.run("DELETE FROM tenant; INSERT INTO tenant (name) VALUES ('c')").await;
    app.shows(shown, &["c {} 00:00:01 1 {}"]).await;
    app.run("TRUNCATE tenant").await;
    app.has(&[]).await;
}

#[tokio::test]
async fn by_default_it_looks_at_the_start_and_every_four_seconds_and_a_wake_brings_a_look() {
    let app = App::with(&["a"]).await;
    let fleet = idle(app.replica("a")).rows_from("sync", KEYS).start().await.unwrap();
    holds(&fleet, &["a", "sync"]).await;
    let rate = "SELECT poll_rate::text FROM pgfleet.worker WHERE key = 'sync'";
    assert_eq!(value::<String>(&app.client, rate).await, "00:00:04");
    app.run("INSERT INTO tenant VALUES ('b')").await;
    holds(&fleet, &["a", "b", "sync"]).await;

    fleet.send(SetPollRate::new(OWN_KIND, "sync", Duration::from_secs(3600))).await.unwrap();
    app.run("INSERT INTO tenant VALUES ('c')").await;
    fleet.send(Wake::new(OWN_KIND, "sync")).await.unwrap();
    app.has(&["a", "b", "c"]).await;
}

#[tokio::test]
async fn a_change_by_hand_is_undone_but_only_in_the_columns_that_the_query_has() {
    let app = App::with(&["a", "b"]).await;
    let fleet = app.follow("SELECT name AS key, 5 AS weight FROM tenant").await;
    let shown = "concat_ws(' ', key, weight, target, poll_rate)";
    app.shows(shown, &["a 5 1 00:00:01", "b 5 1 00:00:01"]).await;
    for by_hand in [
        "UPDATE pgfleet.worker SET weight = 9, target = 2, poll_rate = '7 s' WHERE key = 'a'",
        "DELETE FROM pgfleet.worker WHERE key = 'b'",
        "INSERT INTO pgfleet.worker (kind, key) VALUES ('sync', 'stray')",
        "SELECT pgfleet.retire('sync', 'b')",
    ] {
        two_passes(&fleet).await;
        app.run(by_hand).await;
        app.shows(shown, &["a 5 2 00:00:07", "b 5 1 00:00:01"]).await;
    }
}

#[tokio::test]
async fn a_suspension_stands_through_a_change_and_a_retirement() {
    let app = App::with(&["a"]).await;
    let fleet = app.follow(ALL_COLUMNS).await;
    app.has(&["a"]).await;
    fleet.send(Suspend::new("sync", "a").reason("unpaid")).await.unwrap();
    let shown = "concat_ws(' ', weight, suspended, suspended_reason)";
    app.run("UPDATE tenant SET weight = 2").await;
    app.shows(shown, &["2 t unpaid"]).await;
    app.run("DELETE FROM tenant").await;
    app.has(&[]).await;
    app.run("INSERT INTO tenant (name, weight) VALUES ('a', 3)").await;
    app.shows(shown, &["3 t unpaid"]).await;
}

#[tokio::test]
async fn unchanged_rows_take_no_transaction_id_even_on_a_new_holder() {
    let app = App::on(TestDb::private().await, &["a", "b"]).await;
    // Neither text is what Postgres would write for the stored value.
    let query = r#"SELECT name AS key, '{"n":1}'::json AS config, '5s' AS poll_rate FROM tenant"#;
    let first = app.follow(query).await;
    app.has(&["a", "b"]).await;
    let versions =
        "SELECT string_agg(concat(xmin, '/', xmax), ' ') FROM pgfleet.worker WHERE kind = 'sync'";
    let before: String = value(&app.client, versions).await;
    first.shutdown().await.unwrap();
    let fleet = app.follow(query).await;
    two_passes(&fleet).await;
    assert_eq!(value::<String>(&app.client, versions).await, before);

    // The replica itself writes now and then, but not in every such span.
    let next_xid = "SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint";
    let xids_taken = async || {
        let before: i64 = value(&app.client, next_xid).await;
        two_passes(&fleet).await;
        value::<i64>(&app.client, next_xid).await - before
    };
    eventually_eq("the transaction ids that two passes take", xids_taken, 0).await;
}

#[tokio::test]
async fn it_takes_the_types_and_endings_that_people_write() {
    let app = App::with(&[]).await;
    let uuid = "7c9e6679-7425-40de-944b-e07fc1f90ae7";
    for (query, row) in [
        ("SELECT 17 AS key;", "17 {} 00:00:01 1".to_owned()),
        (&format!("SELECT '{uuid}'::uuid AS key -- the tenant"), format!("{uuid} {{}} 00:00:01 1")),
        (
            "WITH result AS (SELECT '{kind};' AS key) SELECT key, json_build_object('n', 1) AS config,
                 30 AS poll_rate, 2::bigint AS weight FROM result ORDER BY 1 LIMIT 5; -- it's all\n",
            r#"{kind}; {"n": 1} 00:00:30 2"#.to_owned(),
        ),
        (
            "SELECT 'x'::varchar AS key, to_jsonb('a'::text) AS config, interval '1 month' AS poll_rate,
                 NULL AS weight",
            r#"x "a" 30 days 1"#.to_owned(),
        ),
    ] {
        let fleet = app.follow(query).await;
        app.shows("concat_ws(' ', key, config, poll_rate, weight)", &[&row]).await;
        fleet.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn a_query_that_fails_changes_nothing_and_shows_in_check() {
    let app = App::with(&["a", "b"]).await;
    app.run("CREATE VIEW wanted AS SELECT name AS key FROM tenant").await;
    let builder = idle(app.replica("a")).rows_from("sync", "SELECT * FROM wanted");
    let _fleet = app.hurry(builder).await;
    app.has(&["a", "b"]).await;
    for (view, why) in [
        (
            "SELECT 'new' AS key UNION ALL SELECT (1 / (length(name) - 1))::text FROM tenant",
            "division by zero",
        ),
        ("SELECT name FROM tenant", r#"no column "key", only ["name"]"#),
        ("SELECT name AS key, 1 AS pollrate FROM tenant", r#"its column "pollrate" is none of"#),
    ] {
        app.run(&format!("DROP VIEW wanted; CREATE VIEW wanted AS {view}")).await;
        app.fails_with(why).await;
        app.has(&["a", "b"]).await;
    }
    let check = run(app.db.url(), "check --grace 0s").await;
    assert!(check.code == 1 && check.out.contains("pollrate"), "{check:?}");
    app.run("DROP VIEW wanted; CREATE VIEW wanted AS SELECT 'c' AS key").await;
    app.has(&["c"]).await;
    app.recovers().await;
}

#[tokio::test]
async fn bad_result_rows_are_named_and_harm_no_other() {
    let app = App::with(&["config", "rate", "twice", "weight"]).await;
    let _fleet = app.follow(ALL_COLUMNS).await;
    app.has(&["config", "rate", "twice", "weight"]).await;
    app.run(
        r#"UPDATE tenant SET config = '{"token": hunter2}' WHERE name = 'config';
           UPDATE tenant SET poll_rate = 'often' WHERE name = 'rate';
           UPDATE tenant SET weight = 0, config = '"hunter2"' WHERE name = 'weight';
           INSERT INTO tenant (name, weight) VALUES ('twice', 2), (NULL, 1), (repeat('x', 513), 1), ('good', 1)"#,
    )
    .await;
    let error = app.fails_with("except for 6").await;
    for named in [
        r#"key "config": its config or requires is no JSON"#,
        r#"key "rate": its poll_rate is no interval"#,
        r#"key "twice": the result has this key more than once"#,
        "weight_is_1_to_1000000",
        "key_is_at_most_512_bytes",
    ] {
        assert!(error.contains(named) && !error.contains("hunter2"), "{error}");
    }
    app.shows("key || weight", &["config1", "good1", "rate1", "twice1", "weight1"]).await;

    app.run("DELETE FROM tenant WHERE name <> 'good'; INSERT INTO tenant VALUES ('later')").await;
    app.fails_with("except for 1: key NULL").await;
    app.has(&["good", "later"]).await;
    app.run("DELETE FROM tenant WHERE name IS NULL").await;
    app.recovers().await;
}

#[tokio::test]
async fn rows_that_an_open_transaction_has_locked_wait_alone() {
    let app = App::with(&["changes", "goes", "other"]).await;
    let fleet = app.follow(ALL_COLUMNS).await;
    app.has(&["changes", "goes", "other"]).await;
    let mut client = app.db.client().await;
    let open = client.transaction().await.unwrap();
    let lock = "SELECT FROM pgfleet.worker WHERE key IN ('changes', 'goes') FOR UPDATE";
    open.batch_execute(lock).await.unwrap();
    fleet.send_in(&open, Declare::new("sync", "comes")).await.unwrap();
    app.run(
        "DELETE FROM tenant WHERE name = 'goes'; INSERT INTO tenant VALUES ('comes'), ('new');
         UPDATE tenant SET weight = 2",
    )
    .await;
    app.fails_with(r#"except for 3: key "changes": another transaction has its row locked"#).await;
    app.shows("key || weight", &["changes1", "goes1", "new2", "other2"]).await;
    open.rollback().await.unwrap();
    app.shows("key || weight", &["changes2", "comes2", "new2", "other2"]).await;
    app.recovers().await;
}

#[tokio::test]
async fn a_stale_scan_retires_no_row_that_was_just_added_or_declared_again() {
    let app = App::with(&["again", "goes", "stays"]).await;
    // Each run of the query waits here after it has taken its snapshot.
    let query =
        "SELECT name AS key FROM tenant WHERE (SELECT pg_advisory_xact_lock_shared(1))::text = ''";
    let first = app.follow(query).await;
    app.has(&["again", "goes", "stays"]).await;
    first.shutdown().await.unwrap();
    app.run(
        "DELETE FROM tenant WHERE name <> 'stays'; SELECT pg_advisory_lock(1);
         CREATE TABLE went (key text);
         CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
             AS 'BEGIN INSERT INTO public.went VALUES (OLD.key); RETURN NULL; END';
         CREATE TRIGGER note AFTER DELETE ON pgfleet.worker FOR EACH ROW EXECUTE FUNCTION note()",
    )
    .await;
    let fleet = app.follow(query).await;
    let waiting = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'
                   AND query LIKE '%differences%'";
    eventually_eq("the scan to wait", async || value::<i64>(&app.client, waiting).await, 1).await;
    app.run(
        "INSERT INTO tenant VALUES ('added'), ('again');
         INSERT INTO pgfleet.worker (kind, key) VALUES ('sync', 'added');
         UPDATE pgfleet.worker SET weight = 2 WHERE key = 'again'",
    )
    .await;
    app.run("SELECT pg_advisory_unlock(1)").await;
    two_passes(&fleet).await;
    app.has(&["added", "again", "stays"]).await;
    assert_eq!(
        value::<Vec<String>>(&app.client, "SELECT array_agg(key) FROM went").await,
        ["goes"]
    );
}

#[tokio::test]
async fn a_replicas_grants_suffice_and_row_security_is_an_error_and_no_empty_result() {
    let app = App::on(TestDb::private().await, &["a", "b"]).await;
    ok(app.db.url(), "migrate").await;
    app.run(
        "CREATE ROLE fleet_replica LOGIN PASSWORD 'pw'; GRANT SELECT ON tenant TO fleet_replica",
    )
    .await;
    app.run(crate::grants::documented("### A replica")).await;
    let builder = replica(&app.db.url_as("fleet_replica", "pw"), "a", LONG).migrate(false);
    let _fleet = app.hurry(builder.rows_from("sync", KEYS)).await;
    app.has(&["a", "b"]).await;

    app.run(
        "ALTER TABLE tenant ENABLE ROW LEVEL SECURITY; DELETE FROM tenant WHERE name = 'b';
         CREATE POLICY own ON tenant USING (name = current_setting('app.tenant', true))",
    )
    .await;
    assert!(app.fails_with("row-level security").await.contains("BYPASSRLS"));
    app.has(&["a", "b"]).await;
    app.run("ALTER ROLE fleet_replica BYPASSRLS").await;
    app.has(&["a"]).await;

    // The error's other remedy.
    app.run(
        "ALTER ROLE fleet_replica NOBYPASSRLS; ALTER TABLE tenant RENAME TO secured;
         CREATE VIEW tenant AS TABLE secured; GRANT SELECT ON tenant TO fleet_replica;
         INSERT INTO secured VALUES ('c')",
    )
    .await;
    app.has(&["a", "c"]).await;
}

#[tokio::test]
async fn a_tenant_that_is_deleted_and_inserted_again_imports_nothing_twice() {
    let app = App::with(&["acme"]).await;
    app.run("CREATE TABLE imported (event integer)").await;
    let import = |tick: Tick| async move {
        let event = tick.checkpoint::<i32>().await?.unwrap_or(0) + 1;
        let tx = tick.transaction().await?;
        tx.execute("INSERT INTO imported VALUES ($1)", &[&event]).await?;
        tx.save_checkpoint(&event).await?;
        Ok(tx.commit().await?)
    };
    let builder = app.replica("a").worker_fn("sync", import);
    let query = "SELECT name AS key, interval '10 ms' AS poll_rate FROM tenant";
    let fleet = app.hurry(builder.rows_from("sync", query)).await;
    let imported = async || value::<i64>(&app.client, "SELECT count(*) FROM imported").await;
    eventually("some imports", imported, |&count| count >= 5).await;
    app.run("DELETE FROM tenant").await;
    holds(&fleet, &["sync"]).await;
    let before = imported().await;
    app.run("INSERT INTO tenant VALUES ('acme')").await;
    eventually("more imports", imported, |&count| count >= before + 5).await;
    let once_each =
        "SELECT count(*) = count(DISTINCT event) AND count(*) = max(event) FROM imported";
    assert!(value::<bool>(&app.client, once_each).await);
}

#[tokio::test]
async fn one_replica_with_the_query_runs_it_and_a_deploy_may_change_or_drop_it() {
    let app = App::with(&["a", "b"]).await;
    let _without = idle(app.replica("without")).start().await.unwrap();
    let old = app.hurry(app.replica("old").rows_from("sync", KEYS)).await;
    app.has(&["a", "b"]).await;
    let new = app.replica("new").rows_from("sync", "SELECT 'b' AS key").start().await.unwrap();
    two_passes(&old).await;
    holds(&new, &[]).await;
    app.has(&["a", "b"]).await;
    old.shutdown().await.unwrap();
    app.has(&["b"]).await;
    let kinds = async || json(app.db.url(), "status").await["kinds"].as_array().unwrap().len();
    assert_eq!(kinds().await, 2);

    new.shutdown().await.unwrap();
    assert_eq!(kinds().await, 1);
    eventually_eq("check", async || run(app.db.url(), "check --grace 0s").await.code, 0).await;
    app.has(&["b"]).await;
}

#[tokio::test]
async fn the_row_that_runs_the_query_comes_back_if_it_is_removed() {
    let app = App::with(&["a"]).await;
    let fleet = app.follow(KEYS).await;
    app.has(&["a"]).await;
    fleet.send(Remove::new(OWN_KIND, "sync")).await.unwrap();
    app.run("INSERT INTO tenant VALUES ('b')").await;
    // This makes the round of tidying due, which comes once a minute.
    app.run("UPDATE pgfleet.horizon SET marked_at = '-infinity'").await;
    app.has(&["a", "b"]).await;
}

#[tokio::test]
async fn the_query_of_one_scope_leaves_the_rows_of_another_alone() {
    let app = App::with(&["eu-1", "us-1"]).await;
    let start = async |scope: &str| {
        let query = format!("{KEYS} WHERE name LIKE '{scope}-%'");
        app.hurry(app.replica(scope).scope(scope).rows_from("sync", query)).await
    };
    let (eu, us) = (start("eu").await, start("us").await);
    app.shows("key || ' ' || scope", &["eu-1 eu", "us-1 us"]).await;
    two_passes(&us).await;
    us.shutdown().await.unwrap();
    app.run("UPDATE tenant SET name = 'eu-2' WHERE name = 'eu-1'").await;
    app.has(&["eu-2", "us-1"]).await;

    // The replicas of that scope may be about to start.
    let strays = "INSERT INTO pgfleet.worker (kind, key, scope) VALUES ('sync', 'asia-1', 'asia'), ('sync', 'stray', '')";
    app.run(strays).await;
    two_passes(&eu).await;
    app.has(&["asia-1", "eu-2", "us-1"]).await;
}

#[tokio::test]
async fn a_row_that_is_removed_just_after_the_query_declared_it_comes_back() {
    let app = App::with(&["a"]).await;
    let fleet = app.replica("a").rows_from("sync", KEYS).start().await.unwrap();
    app.has(&["a"]).await;
    fleet.send(Remove::new("sync", "a")).await.unwrap();
    fleet.send(Wake::new(OWN_KIND, "sync")).await.unwrap();
    app.has(&["a"]).await;
}

#[tokio::test]
async fn a_kind_and_a_schema_with_odd_names_work_behind_a_pooler() {
    let app = App::with(&["a"]).await;
    let bouncer = PgBouncer::start(app.db.url()).await;
    let kind = r"it's@{kind}\";
    let builder = replica(bouncer.url(), "a", LONG).listen(false).schema("My {app}").scope("e@u");
    let _fleet = builder.rows_from(kind, KEYS).start().await.unwrap();
    let rows =
        r#"SELECT ARRAY(SELECT kind || ' ' || key FROM "My {app}".worker_state ORDER BY kind)"#;
    let own = format!(r"pgfleet.rows_from.it's@@{{kind}}\@e@u {kind}");
    let look = async || value::<Vec<String>>(&app.client, rows).await;
    eventually_eq("the rows", look, [format!("{kind} a"), own.clone()]).await;
    app.run("UPDATE tenant SET name = 'b'").await;
    eventually_eq("the rows", look, [format!("{kind} b"), own]).await;
}

#[tokio::test]
async fn many_rows_with_a_bad_one_among_them_are_declared_and_retired() {
    let app = App::with(&[]).await;
    app.run(
        "INSERT INTO tenant (name, weight) SELECT i, abs(i - 1234) FROM generate_series(1, 3000) i",
    )
    .await;
    let _fleet = app.follow(ALL_COLUMNS).await;
    app.fails_with(r#"except for 1: key "1234""#).await;
    let count = "SELECT count(*) FROM pgfleet.worker WHERE kind = 'sync'";
    assert_eq!(value::<i64>(&app.client, count).await, 2999);
    app.run("DELETE FROM tenant WHERE name <> '7'").await;
    app.has(&["7"]).await;
}

#[tokio::test]
async fn a_mistake_that_needs_no_database_is_refused_at_the_start() {
    let builder = || Fleet::builder("postgres://localhost:1/none");
    let on_demand = Kind::new("sync").on_demand(Duration::from_secs(1));
    let pass = |_: Tick| async { Ok(()) };
    for (builder, why) in [
        (builder().rows_from("sync", "SELECT 1; SELECT 2"), "more than one statement"),
        (builder().rows_from("sync", KEYS).rows_from("sync", KEYS), "twice"),
        (builder().rows_from("pgfleet.manager", KEYS), "reserved"),
        (builder().rows_from("k".repeat(100), KEYS).scope("s".repeat(10)), "109 bytes"),
        (builder().worker_fn(OWN_KIND, pass), "reserved"),
        (builder().worker_fn(on_demand, pass).rows_from("sync", KEYS), "on demand"),
    ] {
        let error = builder.start().await.unwrap_err();
        assert!(matches!(&error, Error::Invalid(text) if text.contains(why)), "{error}");
    }
}
