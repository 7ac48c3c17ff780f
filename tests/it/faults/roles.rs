//! Roles as teams set them up.

use pgfleet::{StopReason, Tick};
use tokio_postgres::Client;
use tracing::Level;

use crate::support::cli::ok;
use crate::support::db::{TestDb, connect};
use crate::support::fleet::{LONG, replica, value};
use crate::support::holder::{Holder, entries, ledger, write, writing};
use crate::support::logs::Logs;
use crate::support::wait::{eventually, within};

/// A database whose objects belong to the role `app`, which two logins switch to.
async fn with_logins() -> (TestDb, Client) {
    let db = TestDb::private().await;
    let sql = ledger(&db).await;
    let roles = "CREATE ROLE app; CREATE SCHEMA pgfleet AUTHORIZATION app; GRANT ALL ON ledger TO app;
                 CREATE UNIQUE INDEX ON ledger (n);
                 CREATE ROLE login1 LOGIN PASSWORD 'pw' IN ROLE app; ALTER ROLE login1 SET role = app;
                 CREATE ROLE login2 LOGIN PASSWORD 'pw' IN ROLE app; ALTER ROLE login2 SET role = app";
    sql.batch_execute(roles).await.unwrap();
    (db, sql)
}

/// Lets the lease of the replica `a` expire, and returns the first tick of its successor.
async fn take_over(sql: &Client, url: &str) -> (Holder, Tick) {
    let mut b = Holder::start(replica(url, "b", LONG)).await;
    let expire = "UPDATE pgfleet.lease SET expires_at = now() WHERE name = 'a'";
    sql.batch_execute(expire).await.unwrap();
    let tick = b.tick().await;
    (b, tick)
}

/// A replica that neither reconciles nor renews within a test, as if it were frozen.
async fn frozen_holder(url: &str) -> (Holder, Tick) {
    let rarely = pgfleet::ManagerConfig::default().instance_ttl(LONG).reconcile_interval(LONG);
    let mut a = Holder::start(replica(url, "a", LONG).config(rarely).listen(false)).await;
    let tick = a.run("x").await;
    (a, tick)
}

#[tokio::test]
async fn a_login_that_switches_role_ends_its_frozen_peers_transaction() {
    let (db, sql) = with_logins().await;
    let url = db.url_as("login1", "pw");
    let (_a, old) = frozen_holder(&url).await;
    let _frozen = writing(&old, 1).await;
    let (_b, new) = take_over(&sql, &url).await;
    within("the successor's write", writing(&new, 1)).await.commit().await.unwrap();
    assert_eq!(entries(&sql).await, [1]);
}

#[tokio::test]
async fn a_transaction_that_the_sweep_may_not_end_is_warned_of() {
    let (db, sql) = with_logins().await;
    let logs = Logs::capture();
    let (_a, old) = frozen_holder(&db.url_as("login1", "pw")).await;
    let frozen = writing(&old, 1).await;
    let pid: i32 = value(frozen.client(), "SELECT pg_backend_pid()").await;
    let _b = take_over(&sql, &db.url_as("login2", "pw")).await;
    let warnings = async || logs.containing("pg_signal_backend");
    let warnings = eventually("a warning", warnings, |found| !found.is_empty()).await;
    assert_eq!(warnings[0].level, Level::WARN);
    assert!(format!("{warnings:?}").contains(&format!("process {pid}")), "{warnings:?}");
}

#[tokio::test]
async fn a_fenced_transaction_may_switch_to_a_role_with_no_rights_on_the_schema() {
    let db = TestDb::private().await;
    let sql = ledger(&db).await;
    let tenant = r#"CREATE ROLE "it's a tenant"; GRANT INSERT ON ledger TO "it's a tenant";
        CREATE FUNCTION check_role() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN ASSERT current_user = 'it''s a tenant', current_user; RETURN NULL; END $$;
        CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON ledger INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION check_role()"#;
    sql.batch_execute(tenant).await.unwrap();
    let switch = r#"SET LOCAL ROLE "it's a tenant""#;
    let (_a, tick) = Holder::of_x(db.url()).await;

    let other_driver = format!(
        "BEGIN; SELECT pgfleet.fence({}); {switch}; INSERT INTO ledger (n) VALUES (1); COMMIT",
        tick.token()
    );
    connect(db.url()).await.batch_execute(&other_driver).await.unwrap();

    let tx = tick.transaction().await.unwrap();
    tx.batch_execute(switch).await.unwrap();
    tx.save_checkpoint(&2).await.unwrap();
    assert_eq!(tx.checkpoint::<i64>().await.unwrap(), Some(2));
    tx.suspend("done").await.unwrap();
    assert_eq!(value::<String>(tx.client(), "SELECT current_user::text").await, "it's a tenant");
    write(&tx, &tick, 2).await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(tick.stop_reason(), Some(StopReason::Suspended));
    assert_eq!(entries(&sql).await, [1, 2]);
}

#[tokio::test]
async fn a_pool_that_sets_its_own_role_keeps_it_for_the_fence() {
    let db = TestDb::private().await;
    let sql = ledger(&db).await;
    ok(db.url(), "migrate").await;
    let roles = r"CREATE ROLE login LOGIN NOINHERIT PASSWORD 'pw' IN ROLE postgres";
    sql.batch_execute(roles).await.unwrap();
    let config = db.url_as("login", "pw").parse().unwrap();
    let manager = deadpool_postgres::Manager::new(config, tokio_postgres::NoTls);
    let pool = deadpool_postgres::Pool::builder(manager).max_size(1).build().unwrap();
    pool.get().await.unwrap().batch_execute("SET ROLE postgres").await.unwrap();

    let tick = Holder::start(replica(db.url(), "a", LONG).pool(pool.clone())).await.run("x").await;
    let tx = writing(&tick, 1).await;
    tx.batch_execute("SET LOCAL ROLE NONE").await.unwrap();
    tx.save_checkpoint(&1).await.unwrap();
    tx.commit().await.unwrap();
    let client = pool.get().await.unwrap();
    assert_eq!(value::<String>(&client, "SELECT current_user::text").await, "postgres");
}
