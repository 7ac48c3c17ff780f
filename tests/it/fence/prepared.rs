//! The commit's prepared statements, and the connections that get none.

use deadpool_postgres::{Manager, ManagerConfig, Pool, RecyclingMethod};
use pgfleet::{Tick, TransactionError};
use tokio_postgres::NoTls;

use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica, value};
use crate::support::holder::{Holder, entries, ledger, writing};
use crate::support::pgbouncer::PgBouncer;

const PREPARED: &str = "SELECT count(*) FROM pg_prepared_statements WHERE name LIKE 'pgfleet%'";

/// Commits with nothing to store, with a number and with a text. Returns how many of our statements are prepared.
async fn commit_in_each_form(tick: &Tick) -> i64 {
    tick.transaction().await.unwrap().commit().await.unwrap();
    for checkpoint in [serde_json::json!(1), "a text".into()] {
        let tx = tick.transaction().await.unwrap();
        tx.save_checkpoint(&checkpoint).await.unwrap();
        tx.commit().await.unwrap();
        assert_eq!(tick.checkpoint().await.unwrap(), Some(checkpoint));
    }
    let tx = tick.transaction().await.unwrap();
    let prepared = tx.query_typed_one(PREPARED, &[]).await.unwrap().get(0);
    tx.commit().await.unwrap();
    prepared
}

#[tokio::test]
async fn only_a_direct_connection_of_the_fleets_own_pool_is_prepared() {
    let db = TestDb::new().await;
    let bouncer = PgBouncer::start(db.url()).await;
    let config = ManagerConfig { recycling_method: RecyclingMethod::Custom("DISCARD ALL".into()) };
    let manager = Manager::from_config(db.url().parse().unwrap(), NoTls, config);
    let resetting = Pool::builder(manager).max_size(1).build().unwrap();
    for (builder, prepared) in [
        (replica(db.url(), "a", LONG).schema("My 100% \"own\" $1").pool_size(1), 2),
        (replica(bouncer.url(), "a", LONG).schema("pooled").listen(false), 0),
        (replica(db.url(), "a", LONG).pool(resetting), 0),
    ] {
        let mut a = Holder::start(builder).await;
        assert_eq!(commit_in_each_form(&a.run("x").await).await, prepared);
    }
}

#[tokio::test]
async fn an_app_that_drops_prepared_statements_loses_one_commit_and_may_retry_it() {
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    let mut a = Holder::start(replica(db.url(), "a", LONG).pool_size(1)).await;
    let tick = a.run("x").await;
    commit_in_each_form(&tick).await;
    a.fleet.pool().get().await.unwrap().batch_execute("DISCARD ALL").await.unwrap();
    assert!(writing(&tick, 1).await.commit().await.unwrap_err().is_retryable());
    writing(&tick, 2).await.commit().await.unwrap();
    assert_eq!((commit_in_each_form(&tick).await, entries(&sql).await), (0, vec![2]));
}

#[tokio::test]
async fn a_bare_commit_waits_briefly_for_a_locked_table_and_leaves_the_settings_alone() {
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    let mut a = Holder::start(replica(db.url(), "a", LONG).pool_size(1)).await;
    let tick = a.run("x").await;
    let tx = writing(&tick, 1).await;
    sql.batch_execute("BEGIN; LOCK TABLE pgfleet.worker").await.unwrap();
    let Err(TransactionError::Aborted(error)) = tx.commit().await else { panic!("not aborted") };
    assert_eq!(error.code().unwrap().code(), "55P03");
    sql.batch_execute("ROLLBACK").await.unwrap();

    writing(&tick, 2).await.commit().await.unwrap();
    let settings =
        "SELECT concat_ws(' ', current_setting('lock_timeout'), current_setting('enable_seqscan'))";
    assert_eq!(value::<String>(&a.fleet.pool().get().await.unwrap(), settings).await, "0 on");
    assert_eq!(entries(&sql).await, [2]);
}

#[tokio::test]
async fn a_bare_commit_scans_no_table_however_small_that_seems() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let mut a = Holder::start(replica(db.url(), "a", LONG).pool_size(1)).await;
    let tick = a.run("x").await;
    sql.batch_execute("VACUUM ANALYZE pgfleet.slot, pgfleet.worker").await.unwrap();
    for _ in 0..10 {
        tick.transaction().await.unwrap().commit().await.unwrap();
    }
    // The session keeps the plan that it settled on.
    let client = a.fleet.pool().get().await.unwrap();
    let plan = client.simple_query("EXPLAIN EXECUTE pgfleet_bare_commit(0)").await.unwrap();
    let plan = format!("{:?}", plan.iter().filter_map(line).collect::<Vec<_>>());
    assert!(plan.contains("token = $1") && !plan.contains("Seq Scan"), "{plan}");
}

#[tokio::test]
async fn a_bare_commit_uses_no_operator_of_the_passes_search_path() {
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    let always_equal = "CREATE SCHEMA odd; CREATE FUNCTION odd.yes(bigint, bigint) RETURNS boolean RETURN true;
                        CREATE OPERATOR odd.= (LEFTARG = bigint, RIGHTARG = bigint, FUNCTION = odd.yes)";
    sql.batch_execute(always_equal).await.unwrap();
    let (_a, tick) = Holder::of_x(db.url()).await;
    let tx = writing(&tick, 1).await;
    tx.batch_execute("SET LOCAL search_path = odd, pg_catalog").await.unwrap();
    sql.batch_execute("UPDATE pgfleet.slot SET token = token + 1000").await.unwrap();
    assert!(matches!(tx.commit().await, Err(TransactionError::ClaimLost)));
}

fn line(message: &tokio_postgres::SimpleQueryMessage) -> Option<&str> {
    let tokio_postgres::SimpleQueryMessage::Row(row) = message else { return None };
    row.get(0)
}

#[tokio::test]
async fn a_commit_that_was_planned_on_small_tables_reads_only_its_own_rows() {
    let db = TestDb::new().await;
    let (sql, (_a, tick)) = (db.client().await, Holder::of_x(db.url()).await);
    // A first save, a second, a check of the checkpoint that was read, and a receipt.
    let commits = format!(
        r#"SELECT pgfleet._commit({0}, NULL, NULL, NULL, '1', false, NULL, NULL);
           SELECT pgfleet._commit({0}, NULL, NULL, '1', '2', false, NULL, NULL);
           SELECT pgfleet._commit({0}, NULL, NULL, '2', NULL, false, NULL, NULL);
           SELECT pgfleet._commit({0}, NULL, NULL, NULL, NULL, false, '{{"from": 2, "to": 3}}', NULL);"#,
        tick.token()
    );
    sql.batch_execute("VACUUM ANALYZE").await.unwrap();
    sql.batch_execute("BEGIN; SET LOCAL application_name = 'pgfleet:'").await.unwrap();
    let round = format!("{commits} DELETE FROM pgfleet.saved_checkpoint;");
    sql.batch_execute(&round.repeat(8)).await.unwrap();
    let grow = "INSERT INTO pgfleet.worker (kind, key) SELECT 'other', n FROM generate_series(1, 1000) n;
                INSERT INTO pgfleet.slot (worker_id, slot, kind, token) SELECT id, 0, kind, -id FROM pgfleet.worker WHERE kind = 'other';
                INSERT INTO pgfleet.saved_checkpoint (worker_id, slot, value) SELECT id, 0, '0' FROM pgfleet.worker WHERE kind = 'other'";
    sql.batch_execute(grow).await.unwrap();

    let read = "SELECT sum(pg_stat_get_xact_tuples_returned(oid))::bigint FROM pg_class
                WHERE relnamespace = 'pgfleet'::regnamespace";
    let before: i64 = value(&sql, read).await;
    sql.batch_execute(&commits).await.unwrap();
    let rows = value::<i64>(&sql, read).await - before;
    assert!((1..200).contains(&rows), "four commits read {rows} rows");
}
