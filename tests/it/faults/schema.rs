//! Migrating: together, with few rights, and from another version.

use futures_util::future::join_all;
use pgfleet::{Error, Fleet, migration_sql};
use tokio_postgres::Client;

use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica, value};
use crate::support::holder::{Holder, job, ledger, stepping, steps_go_on};
use crate::support::logs::Logs;

#[tokio::test]
async fn sixteen_first_starts_at_once_all_succeed_and_migrate_once() {
    let db = TestDb::new().await;
    let (sql, logs) = (db.client().await, Logs::capture());
    let starts = (0..16).map(|n| Holder::start(replica(db.url(), &n.to_string(), LONG)));
    let holders = join_all(starts).await;
    assert_eq!(logs.containing("migrated the schema").len(), 1);
    let active = "SELECT count(*) FROM pgfleet.replica WHERE state = 'active'";
    assert_eq!(value::<i64>(&sql, active).await, 16);
    for outcome in join_all(holders.iter().map(|holder| holder.fleet.shutdown())).await {
        outcome.unwrap();
    }
}

/// Creates a role that may only log in and add to the ledger. Returns its name and URL.
async fn role(db: &TestDb, sql: &Client) -> (String, String) {
    let name = format!("role_of_{}", db.name());
    let create = format!("CREATE ROLE {name} LOGIN PASSWORD 'p'; GRANT INSERT ON ledger TO {name}");
    sql.batch_execute(&create).await.unwrap();
    let url = db.url_as(&name, "p");
    (name, url)
}

#[tokio::test]
async fn a_role_that_owns_only_the_schema_migrates_it() {
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    let (role, url) = role(&db, &sql).await;
    let database = db.name();
    let own = format!(
        "CREATE SCHEMA pgfleet AUTHORIZATION {role}; REVOKE TEMP ON DATABASE {database} FROM PUBLIC"
    );
    sql.batch_execute(&own).await.unwrap();
    let a = stepping(replica(&url, "a", LONG)).await;
    a.send(job("x")).await.unwrap();
    steps_go_on(&sql, 1).await;
    a.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_role_that_only_reads_and_writes_is_told_what_to_run_and_then_starts() {
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    let (role, url) = role(&db, &sql).await;
    for builder in [Fleet::builder(&url), Fleet::builder(db.url()).migrate(false)] {
        let Err(Error::Schema(advice)) = builder.start().await else { panic!("not refused") };
        assert!(
            advice.contains("needs migration 1") && advice.contains("pgfleet migrate"),
            "{advice}"
        );
    }

    sql.batch_execute(&migration_sql("pgfleet").unwrap()).await.unwrap();
    let grant = format!(
        "GRANT USAGE ON SCHEMA pgfleet TO {role};
         GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA pgfleet TO {role}"
    );
    sql.batch_execute(&grant).await.unwrap();
    let a = stepping(replica(&url, "a", LONG)).await;
    a.send(job("x")).await.unwrap();
    steps_go_on(&sql, 1).await;
    a.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_newer_schema_is_refused_and_left_untouched() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    sql.batch_execute(&migration_sql("pgfleet").unwrap()).await.unwrap();
    sql.batch_execute("INSERT INTO pgfleet.migration VALUES (1000, 1000)").await.unwrap();
    let refused = replica(db.url(), "a", LONG).worker_fn("job", async |_| Ok(())).start().await;
    let Err(Error::Schema(advice)) = refused else { panic!("{refused:?}") };
    assert!(advice.contains("version 1000") && advice.contains("upgrade"), "{advice}");
    let touched =
        "SELECT EXISTS (SELECT FROM pgfleet.worker) OR EXISTS (SELECT FROM pgfleet.replica)";
    assert!(!value::<bool>(&sql, touched).await);
}

#[tokio::test]
async fn any_name_will_do_for_the_schema() {
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    let longest = "é".repeat(31) + "x";
    let names = ["public", "Select", r#"a "b", 'c' $$ $migration$ {work} \ %I; --"#, " ", &longest];
    for (n, name) in (0..).zip(names) {
        let a = stepping(replica(db.url(), "a", LONG).schema(name)).await;
        a.send(job(&n.to_string())).await.unwrap();
        steps_go_on(&sql, 1).await;
        a.shutdown().await.unwrap();
        let is_there = "SELECT FROM pg_tables WHERE schemaname = $1 AND tablename = 'worker'";
        sql.query_one(is_there, &[&name]).await.unwrap();
    }
}
