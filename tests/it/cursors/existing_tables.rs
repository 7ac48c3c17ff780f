//! The DDL for a table that is already in use: from a cursor's error, and from the manual.

use std::sync::atomic::{AtomicBool, Ordering};

use tokio::process::Command;

use super::*;

const COLUMNS: &str = "(id uuid NOT NULL DEFAULT gen_random_uuid(), part integer NOT NULL, touched integer DEFAULT 0)";
const FILL: &str = "INSERT INTO orders (part) SELECT n % 3 FROM generate_series(1, 30000) n";

/// Gives the statements to psql as a user would, and returns its complaint if one fails.
async fn psql(db: &TestDb, statements: &str) -> Result<(), String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, statements).unwrap();
    let mut psql = Command::new(db.server().bin_dir().join("psql"));
    psql.args(["-X", "-v", "ON_ERROR_STOP=1", "-d", db.url(), "-f"]).arg(file.path());
    let output = within("psql", psql.kill_on_drop(true).output()).await.unwrap();
    output.status.success().then_some(()).ok_or(String::from_utf8_lossy(&output.stderr).into())
}

fn steps_in(error: &str) -> &str {
    let steps = error.split_once("run: ").unwrap_or_else(|| panic!("{error}")).1;
    assert!(steps.ends_with(';'), "{error}");
    steps
}

/// A replica that notes each row's `column` as its id.
async fn projecting(db: &TestDb, column: &'static str) -> Fleet {
    let worker = cursor::worker(move |batch: Batch| async move {
        let ids: Vec<_> = batch.rows().iter().map(|row| row[column].as_i64()).collect();
        let insert = "INSERT INTO projection (key, id) SELECT 'x', unnest($1::bigint[])";
        batch.transaction().await?.execute(insert, &[&ids]).await?;
        Ok(())
    });
    replica(db.url(), "a", LONG).worker(eager("follow"), worker).start().await.unwrap()
}

/// Runs `change` while a role that has rights on the table alone inserts and updates its rows, and
/// checks that no write fails and that the table is not rewritten.
async fn while_in_use(db: &TestDb, sql: &Client, change: impl Future<Output = ()>) {
    let role = "CREATE ROLE writer LOGIN PASSWORD 'pw'; GRANT SELECT, INSERT, UPDATE ON ALL TABLES IN SCHEMA public TO writer";
    sql.batch_execute(role).await.unwrap();
    let files = "SELECT array_agg(relfilenode ORDER BY oid) FROM pg_class WHERE relname LIKE 'orders%' AND relkind = 'r'";
    let (before, done) = (value::<Vec<u32>>(sql, files).await, AtomicBool::new(false));
    let write = async |statement: &str| {
        let writer = connect(&db.url_as("writer", "pw")).await;
        while !done.load(Ordering::Relaxed) {
            writer.batch_execute(statement).await.unwrap();
            tokio::time::sleep(FAST).await;
        }
    };
    let update =
        "BEGIN; UPDATE orders SET touched = touched + 1 WHERE part = 1 AND random() < 0.01;
                  SELECT pg_sleep(0.03); COMMIT";
    tokio::join!(write("INSERT INTO orders (part) VALUES (0), (2)"), write(update), async {
        change.await;
        done.store(true, Ordering::Relaxed);
    });
    assert_eq!(value::<Vec<u32>>(sql, files).await, before, "the table was rewritten");
}

/// Waits until each row has been delivered once, under an id of its own.
async fn delivers_orders(sql: &Client, column: &str) {
    let count = async || value::<i64>(sql, "SELECT count(*) FROM projection").await;
    eventually_eq("the deliveries", count, value::<i64>(sql, "SELECT count(*) FROM orders").await)
        .await;
    let same = format!(
        "SELECT ARRAY(SELECT id FROM projection ORDER BY 1) = ARRAY(SELECT DISTINCT {column}::bigint FROM orders ORDER BY 1)"
    );
    assert!(value::<bool>(sql, &same).await);
}

/// The steps that the cursor `x` still asks for, in full.
async fn steps_left(sql: &Client) -> Option<String> {
    let error = cursor::lag(sql, "pgfleet", "follow", "x").await.err()?.to_string();
    Some(steps_in(&error).to_owned())
}

async fn run_all_steps(db: &TestDb, sql: &Client, error: &str) {
    psql(db, steps_in(error)).await.unwrap();
    if error.contains("first steps") {
        psql(db, &steps_left(sql).await.unwrap()).await.unwrap();
    }
}

#[tokio::test]
async fn a_busy_table_with_a_uuid_key_is_made_fit_by_the_ddl_in_the_error() {
    let tables = [
        format!("CREATE ROLE owner; CREATE TABLE orders {COLUMNS}; ALTER TABLE orders ADD PRIMARY KEY (id), OWNER TO owner"),
        format!(
            "CREATE TABLE orders {COLUMNS} PARTITION BY LIST (part);
             CREATE TABLE orders_0 PARTITION OF orders FOR VALUES IN (0);
             CREATE TABLE orders_rest PARTITION OF orders DEFAULT PARTITION BY HASH (id);
             CREATE TABLE orders_a PARTITION OF orders_rest FOR VALUES WITH (MODULUS 2, REMAINDER 0);
             CREATE TABLE orders_b PARTITION OF orders_rest FOR VALUES WITH (MODULUS 2, REMAINDER 1)"
        ),
        format!(
            "CREATE TABLE orders {COLUMNS}; CREATE TABLE orders_child () INHERITS (orders);
             INSERT INTO orders_child (part) VALUES (1), (1)"
        ),
    ];
    for (at, create) in tables.iter().enumerate() {
        let (db, sql) = with_tables(TestDb::private().await).await;
        sql.batch_execute(&format!("{create}; {FILL}")).await.unwrap();
        let fleet = projecting(&db, "cursor_id").await;
        declare(&fleet, "x", Cursor::new("orders")).await;
        let error = fails_with(&sql, "x", "set id_column to \"cursor_id\"").await;
        assert!(at > 0 || !error.contains("first steps"), "{error}");
        while_in_use(&db, &sql, async {
            run_all_steps(&db, &sql, &error).await;
            let asks = async || fails_with(&sql, "x", "set id_column").await;
            eventually("no step to be left", asks, |error| !error.contains("run: ")).await;
            declare(&fleet, "x", Cursor::new("orders").id_column("cursor_id").batch_size(5000))
                .await;
        })
        .await;
        delivers_orders(&sql, "cursor_id").await;
        let old_first = "SELECT max(n) FILTER (WHERE id < 1e12) < min(n) FILTER (WHERE id >= 1e12) FROM projection";
        assert!(value::<bool>(&sql, old_first).await);
        let twice = "SELECT count(*) FROM (SELECT FROM pg_index WHERE indrelid::regclass::text LIKE 'orders%'
                     GROUP BY indrelid, indkey::text HAVING count(*) > 1 OR NOT bool_and(indisvalid)) twice";
        assert_eq!(value::<i64>(&sql, twice).await, 0, "an index was built twice, or is not valid");
        fleet.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn a_missing_or_nullable_transaction_id_is_added_while_the_table_is_in_use() {
    for more in ["ADD PRIMARY KEY (n)", "ADD xid xid8, ALTER n DROP NOT NULL"] {
        let (db, sql) = with_tables(TestDb::private().await).await;
        let create = format!(
            "CREATE TABLE orders {COLUMNS}; ALTER TABLE orders ADD n serial; ALTER TABLE orders {more};
             GRANT USAGE ON orders_n_seq TO PUBLIC; {FILL}"
        );
        sql.batch_execute(&create).await.unwrap();
        let fleet = projecting(&db, "n").await;
        declare(&fleet, "x", Cursor::new("orders").id_column("n").batch_size(5000)).await;
        let error = fails_with(&sql, "x", "No step rewrites the table").await;
        while_in_use(&db, &sql, run_all_steps(&db, &sql, &error)).await;
        delivers_orders(&sql, "n").await;
        fleet.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn the_manuals_recipe_works_as_it_stands() {
    let (db, sql) = with_tables(TestDb::private().await).await;
    sql.batch_execute(&format!("CREATE TABLE orders {COLUMNS}; {FILL}")).await.unwrap();
    let (_, section) =
        include_str!("../../../src/cursor/existing_table.md").split_once("# An existing").unwrap();
    let block = |language| section.split_once(language).unwrap().1.split_once("```").unwrap().0;
    let config: serde_json::Value = serde_json::from_str(block("```json\n")).unwrap();
    let fleet = projecting(&db, "cursor_id").await;
    fleet.send(Declare::new("follow", "x").poll_rate(FAST).config(config)).await.unwrap();
    while_in_use(&db, &sql, async { psql(&db, block("```sql\n")).await.unwrap() }).await;
    delivers_orders(&sql, "cursor_id").await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn after_a_step_has_failed_the_next_error_goes_on_from_there() {
    let (db, sql) = with_tables(TestDb::private().await).await;
    sql.batch_execute(&format!("CREATE TABLE orders {COLUMNS}; {FILL}")).await.unwrap();
    let fleet = projecting(&db, "cursor_id").await;
    declare(&fleet, "x", Cursor::new("orders").id_column("cursor_id").batch_size(5000)).await;
    let go_on = async || psql(&db, &steps_left(&sql).await.unwrap()).await;

    // A long transaction makes the first step give up, rather than keep the writers waiting.
    let other = db.client().await;
    other.batch_execute("BEGIN; INSERT INTO orders (part) VALUES (0)").await.unwrap();
    assert!(go_on().await.unwrap_err().contains("lock timeout"));
    other.batch_execute("COMMIT").await.unwrap();

    let trigger = "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'no more'; END $$;
        CREATE TRIGGER refuse BEFORE UPDATE ON orders FOR EACH ROW WHEN (OLD.ctid > '(150,0)') EXECUTE FUNCTION refuse()";
    sql.batch_execute(trigger).await.unwrap();
    assert!(go_on().await.unwrap_err().contains("no more"));
    // Even with all else in place, the cursor waits for the rows that have no number yet.
    let rest = "DROP TRIGGER refuse ON orders; CREATE INDEX ON orders (cursor_id);
                ALTER TABLE orders ADD xid xid8 NOT NULL DEFAULT pg_current_xact_id()";
    sql.batch_execute(rest).await.unwrap();
    other.batch_execute("BEGIN; INSERT INTO orders (part) VALUES (0)").await.unwrap();
    let cut_short =
        psql(&db, "SET lock_timeout = 100; CREATE INDEX CONCURRENTLY ON orders (xid)").await;
    assert!(cut_short.unwrap_err().contains("lock timeout"));
    other.batch_execute("COMMIT").await.unwrap();

    go_on().await.unwrap();
    delivers_orders(&sql, "cursor_id").await;
    assert_eq!(value::<i64>(&sql, "SELECT count(*) FROM pg_index WHERE NOT indisvalid").await, 0);
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_step_that_cannot_succeed_ends_and_leaves_the_table_writable() {
    let (db, sql) = with_tables(TestDb::private().await).await;
    let tables = "CREATE TABLE orders (id bigint UNIQUE, xid xid8 NOT NULL DEFAULT pg_current_xact_id(), note text);
        INSERT INTO orders (id) VALUES (1), (NULL);
        CREATE TABLE frozen AS SELECT 1 AS n;
        CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN OLD; END';
        CREATE TRIGGER keep BEFORE UPDATE ON frozen FOR EACH ROW EXECUTE FUNCTION keep();
        CREATE TABLE read (id serial PRIMARY KEY, xid xid8)";
    sql.batch_execute(tables).await.unwrap();
    let fleet = Fleet::builder(db.url()).start().await.unwrap();
    let steps_for = async |table| {
        declare(&fleet, "x", Cursor::new(table)).await;
        steps_left(&sql).await.unwrap()
    };
    assert!(psql(&db, &steps_for("orders").await).await.unwrap_err().contains("still have a NULL"));
    sql.batch_execute("UPDATE orders SET note = 'writable'").await.unwrap();
    assert!(
        psql(&db, &steps_for("frozen").await)
            .await
            .unwrap_err()
            .contains("a trigger, rule or lock")
    );

    // psql carries on by default, here after the step that sets the default has timed out.
    let steps = steps_for("read").await;
    psql(&db, steps.split_once("COMMIT;").unwrap().1).await.unwrap();
    sql.batch_execute("INSERT INTO read DEFAULT VALUES").await.unwrap();
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn odd_names_and_many_partitions_get_whole_statements_in_several_errors() {
    let (db, sql) = with_tables(TestDb::private().await).await;
    let table = r#""My 'App"."a$$%s\""b""#;
    let mut create = format!(
        r#"CREATE SCHEMA "My 'App"; CREATE TABLE {table} (_page integer) PARTITION BY LIST (_page);"#
    );
    for n in 0..30 {
        create += &format!(r#"CREATE TABLE "Part {n}" PARTITION OF {table} FOR VALUES IN ({n});"#);
    }
    sql.batch_execute(&format!("{create} INSERT INTO {table} SELECT generate_series(0, 29)"))
        .await
        .unwrap();
    let fleet = projecting(&db, "%n'$$").await;
    declare(&fleet, "x", Cursor::new(("My 'App", r#"a$$%s\"b"#)).id_column("%n'$$")).await;
    let mut error = fails_with(&sql, "x", "These are the first steps").await;
    loop {
        psql(&db, steps_in(&error)).await.unwrap();
        if !error.contains("first steps") {
            break;
        }
        // An error that was stored while the steps ran may list some that are done.
        let left = steps_left(&sql).await.unwrap();
        let next = async || fails_with(&sql, "x", "run: ").await;
        error = eventually("the next steps", next, |error| left.starts_with(steps_in(error))).await;
    }
    delivers(&sql, "x", 1..=30).await;
    fleet.shutdown().await.unwrap();
}
