//! A database as a team has it that runs a release with the least grants of its manual.

use pgfleet::testing::TempPostgres;
use tokio::process::Command;
use tokio_postgres::types::FromSqlOwned;
use tokio_postgres::{Client, NoTls};

use crate::ledger;
use crate::programs::{Version, output};

pub const ADMIN: &str = "postgres";
pub const MIGRATOR: &str = "fleet_migrator";
pub const REPLICA: &str = "fleet_replica";
pub const APP: &str = "fleet_app";
pub const MONITOR: &str = "fleet_monitor";

/// The two ways in which a team migrates when its replicas may not.
#[derive(Clone, Copy)]
pub enum Migration {
    ByCommand,
    ByPrintedSql,
}

pub struct Database {
    admin: Client,
    server: TempPostgres,
}

impl Database {
    /// Starts a server with a release's schema, the roles of its manual and the app's tables.
    pub async fn of(release: Version) -> Self {
        let server = TempPostgres::builder().setting("log_line_prefix", "%u %e ").start().unwrap();
        let db = Self { admin: connect(server.url()).await, server };
        let password = db.server.url().split([':', '@']).nth(2).unwrap();
        for role in [MIGRATOR, REPLICA, APP, MONITOR] {
            db.execute(&format!("CREATE ROLE {role} LOGIN PASSWORD '{password}'")).await;
        }
        db.execute(&documented(release, "### The migrator")).await;
        release.run(&db.url(MIGRATOR), "migrate").await;
        let migrator = db.connect(MIGRATOR).await;
        for heading in ["### A replica", "### An app that declares", "### A read-only monitor"] {
            migrator.batch_execute(&documented(release, heading)).await.unwrap();
        }
        db.execute(ledger::TABLES).await;
        db
    }

    /// Brings the schema to today's version, and grants nothing.
    pub async fn migrate(&self, how: Migration) {
        let url = self.url(MIGRATOR);
        match how {
            Migration::ByCommand => Version::Today.run(&url, "migrate").await,
            Migration::ByPrintedSql => {
                let from: i32 = self.value("SELECT max(version) FROM pgfleet.migration").await;
                let sql = Version::Today.run(&url, &format!("migrate --print --from {from}")).await;
                let mut psql = self.client_program("psql");
                psql.args(["--no-psqlrc", "--single-transaction", "--set=ON_ERROR_STOP=1", &url]);
                output(&mut psql, &sql, 0).await
            }
        };
        // Every command but `migrate` refuses a schema that is behind.
        Version::Today.run(&self.url(REPLICA), "replicas").await;
    }

    /// A replica rides out a refused statement, so only the server's log is sure to show one.
    /// SQLSTATE class 42 covers missing grants, functions, tables and columns.
    pub fn assert_no_statement_was_refused(&self) {
        let (log, refusal) = (self.server.log().unwrap(), format!("{REPLICA} 42"));
        let is_refusal = |line: &&str| line.starts_with(&refusal) && line.contains("ERROR:");
        let refused: Vec<_> = log.lines().filter(is_refusal).take(20).collect();
        assert!(refused.is_empty(), "the schema refused a replica's statements: {refused:#?}");
    }

    fn client_program(&self, name: &str) -> Command {
        let mut command = Command::new(self.server.bin_dir().join(name));
        command.env_clear().kill_on_drop(true);
        command
    }

    /// Every role has the superuser's password.
    pub fn url(&self, role: &str) -> String {
        self.server.url().replacen(&format!("//{ADMIN}:"), &format!("//{role}:"), 1)
    }

    pub async fn connect(&self, role: &str) -> Client {
        connect(&self.url(role)).await
    }

    pub async fn execute(&self, sql: &str) {
        self.admin.batch_execute(sql).await.expect(sql);
    }

    /// The one value that a query returns.
    pub async fn value<T: FromSqlOwned>(&self, sql: &str) -> T {
        self.admin.query_one(sql, &[]).await.expect(sql).get(0)
    }

    /// The first column of a query's rows.
    pub async fn column<T: FromSqlOwned>(&self, sql: &str) -> Vec<T> {
        self.admin.query(sql, &[]).await.expect(sql).iter().map(|row| row.get(0)).collect()
    }

    /// The rows of a query, each as text. A query for faults then shows what it found.
    pub async fn rows(&self, sql: &str) -> Vec<String> {
        self.column(&format!("SELECT row_to_json(found)::text FROM ({sql}) found")).await
    }
}

async fn connect(url: &str) -> Client {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}

/// The first block of SQL under a heading of a release's manual.
fn documented(release: Version, heading: &str) -> String {
    let manual = std::fs::read_to_string(release.dir().join("source/docs/sql.md")).unwrap();
    let (_, section) = manual.split_once(heading).unwrap();
    section.split_once("```sql\n").unwrap().1.split_once("```").unwrap().0.to_owned()
}
