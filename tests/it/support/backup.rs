//! Dumps, copies and standbys of a test's server.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use pgfleet::testing::TempPostgres;
use tokio::process::Command;
use tokio_postgres::Client;

use super::db::{TestDb, connect};
use super::holder::until;
use super::wait::within;

/// The schema as the first release creates it.
pub const FORMAT_1: &str = include_str!("../../fixtures/format-1.sql");

/// The same of the second release.
pub const FORMAT_2: &str = include_str!("../../fixtures/format-2.sql");

async fn output(command: &mut Command) -> String {
    let output = within("a program to end", command.kill_on_drop(true).output()).await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Runs one of Postgres's programs on this database, and returns what it printed.
pub async fn tool(db: &TestDb, name: &str, args: &[&str]) -> String {
    let mut command = Command::new(db.server().bin_dir().join(name));
    output(command.args(["--dbname", db.url()]).args(args)).await
}

/// A dump of a database, in pg_dump's custom format.
pub struct Dump(tempfile::NamedTempFile);

impl Dump {
    pub async fn of(db: &TestDb, args: &[&str]) -> Self {
        let dump = Self(tempfile::NamedTempFile::new().unwrap());
        tool(db, "pg_dump", &[&["--format=custom", "--file", dump.path()], args].concat()).await;
        dump
    }

    pub async fn restore(&self, db: &TestDb, args: &[&str]) {
        tool(db, "pg_restore", &[args, &[self.path()]].concat()).await;
    }

    pub fn path(&self) -> &str {
        self.0.path().to_str().unwrap()
    }
}

fn data_folder(server: &TempPostgres) -> PathBuf {
    server.socket_dir().join("data")
}

/// A physical backup of a server.
pub struct BaseBackup(tempfile::TempDir);

impl BaseBackup {
    pub async fn of(db: &TestDb, args: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let to = folder.path().join("data");
        let usual = ["--checkpoint=fast", "--no-sync", "--pgdata", to.to_str().unwrap()];
        tool(db, "pg_basebackup", &[&usual, args].concat()).await;
        Self(folder)
    }

    /// Stops the server, and starts it again on this backup, with its own settings.
    pub async fn restore(&self, server: &mut TempPostgres) {
        server.crash().unwrap();
        let data = data_folder(server);
        let owner = data.metadata().unwrap();
        let settings = std::fs::read(data.join("postgresql.conf")).unwrap();
        std::fs::remove_dir_all(&data).unwrap();
        output(Command::new("cp").arg("-Rp").arg(self.data()).arg(&data)).await;
        std::fs::write(data.join("postgresql.conf"), settings).unwrap();
        let owner = format!("{}:{}", owner.uid(), owner.gid());
        output(Command::new("chown").args(["-R", &owner]).arg(&data)).await;
        server.restart().unwrap();
    }

    fn data(&self) -> PathBuf {
        self.0.path().join("data")
    }
}

/// An asynchronous standby of a private server.
pub struct Standby {
    server: TempPostgres,
    pub sql: Client,
}

impl Standby {
    pub async fn of(primary: &TestDb) -> Self {
        let mut server = tokio::task::spawn_blocking(TempPostgres::start).await.unwrap().unwrap();
        BaseBackup::of(primary, &["--write-recovery-conf"]).await.restore(&mut server).await;
        Self { sql: connect(&primary.url_via(server.port())).await, server }
    }

    pub fn port(&self) -> u16 {
        self.server.port()
    }

    /// Lets it catch up, and then has it miss all that the primary commits.
    pub async fn fall_behind(&self, primary: &Client) {
        let written: String =
            super::fleet::value(primary, "SELECT pg_current_wal_flush_lsn()::text").await;
        until(&self.sql, &format!("pg_last_wal_replay_lsn() >= '{written}'")).await;
        self.sql.batch_execute("ALTER SYSTEM SET primary_conninfo = ''").await.unwrap();
        self.sql.batch_execute("SELECT pg_reload_conf()").await.unwrap();
        until(&self.sql, "NOT EXISTS (SELECT FROM pg_stat_wal_receiver)").await;
    }

    pub async fn promote(&self) {
        self.sql.batch_execute("SELECT pg_promote()").await.unwrap();
    }
}

/// Uses up transaction ids, as a busy app does. A snapshot from before a restore then looks like
/// one from this server's own past.
pub async fn use_up_transaction_ids(sql: &Client) {
    let busy =
        "DO $$ BEGIN FOR n IN 1..20000 LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$";
    sql.batch_execute(busy).await.unwrap();
}
