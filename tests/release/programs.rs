//! The CLI and the replica, of the release and of today.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use serde_json::Value;
use tempfile::NamedTempFile;
use tokio::process::{Child, Command};

use crate::database::{Database, REPLICA};
use crate::wait::{eventually, within};

const REPLICA_PROGRAM: &str = "examples/release-replica";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Version {
    Release,
    Today,
}

/// Holds the release's files in `source`, and its programs in `debug`.
pub fn release_dir() -> PathBuf {
    let dir = std::env::var_os("PGFLEET_RELEASE_DIR");
    dir.expect("these tests need the release built; run them with scripts/check-release").into()
}

impl Version {
    /// The command for one of its programs. It has none of the caller's variables, so it can reach
    /// only the test's database.
    fn program(self, path: &str) -> Command {
        let dir = match self {
            Self::Release => release_dir().join("debug"),
            Self::Today => Path::new(env!("CARGO_BIN_EXE_pgfleet")).parent().unwrap().to_owned(),
        };
        let mut command = Command::new(dir.join(path));
        command.env_clear().kill_on_drop(true);
        command
    }

    /// Its CLI, with a command line whose words are parted by spaces.
    pub fn cli(self, url: &str, line: &str) -> Command {
        let mut command = self.program("pgfleet");
        command.env("PGFLEET_DATABASE_URL", url).args(line.split(' '));
        command
    }

    /// What a command line prints. It must succeed.
    pub async fn run(self, url: &str, line: &str) -> String {
        output(&mut self.cli(url, line), "", 0).await
    }

    pub async fn json(self, url: &str, line: &str) -> Value {
        serde_json::from_str(&self.run(url, line).await).unwrap()
    }
}

/// What a command prints when it is given `input`. It must exit with `code`.
pub async fn output(command: &mut Command, input: &str, code: i32) -> String {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(input.as_bytes()).unwrap();
    let output = within("a command to end", command.stdin(file.reopen().unwrap()).output()).await;
    let output = output.unwrap();
    let (out, err) = (String::from_utf8(output.stdout), String::from_utf8(output.stderr));
    let (out, err, command) = (out.unwrap(), err.unwrap(), command.as_std());
    let (program, arguments) = (command.get_program(), command.get_args().collect::<Vec<_>>());
    assert_eq!(output.status.code(), Some(code), "{program:?} {arguments:?}\n{out}{err}");
    out
}

/// A running replica. If the test fails, its log is printed.
pub struct Replica {
    pub name: String,
    /// The id of the lease that it started with.
    pub lease: i64,
    process: Child,
    log: NamedTempFile,
}

impl Replica {
    /// Starts one under a replica's least grants, and waits until it is active. It declares a row
    /// for each of `keys` in every kind that writes.
    pub async fn start(db: &Database, version: Version, name: &str, keys: &[&str]) -> Self {
        Self::spawn(db, version.program(REPLICA_PROGRAM), name, keys).await
    }

    /// Starts one of today's, with a `crash_grace`.
    pub async fn start_with_crash_grace(db: &Database, name: &str, keys: &[&str]) -> Self {
        let mut command = Version::Today.program(REPLICA_PROGRAM);
        command.env("CRASH_GRACE", "on");
        Self::spawn(db, command, name, keys).await
    }

    async fn spawn(db: &Database, mut command: Command, name: &str, keys: &[&str]) -> Self {
        let log = NamedTempFile::new().unwrap();
        command.args([&db.url(REPLICA), name]).args(keys);
        let process = command.stdin(Stdio::piped()).stderr(log.reopen().unwrap()).spawn().unwrap();
        let mut replica = Self { name: name.to_owned(), lease: 0, process, log };

        let sql = format!(
            "SELECT max(id) FROM pgfleet.replica WHERE name = '{name}' AND state = 'active'"
        );
        let look = async || {
            assert_eq!(replica.process.try_wait().unwrap(), None, "{name} could not start");
            db.value::<Option<i64>>(&sql).await
        };
        let lease = eventually(&format!("{name} to be active"), look, Option::is_some).await;
        replica.lease = lease.unwrap();
        replica
    }

    /// Shuts it down in good order. It must still have its first lease.
    pub async fn stop(mut self, db: &Database) {
        let name = &self.name;
        let live =
            format!("SELECT id FROM pgfleet.replica WHERE name = '{name}' AND state <> 'expired'");
        assert_eq!(db.column::<i64>(&live).await, [self.lease], "{name} lost its lease");
        drop(self.process.stdin.take());
        let status = within("a replica to stop", self.process.wait()).await.unwrap();
        assert!(status.success(), "{name} ended with {status}");
        assert_eq!(db.column::<i64>(&live).await, [0; 0], "{name} left its lease behind");
    }

    pub async fn kill(mut self) {
        self.process.kill().await.unwrap();
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = std::fs::read_to_string(self.log.path()).unwrap_or_default();
            let lines: Vec<_> = log.lines().collect();
            let last = &lines[lines.len().saturating_sub(20)..];
            eprintln!("The log of {} ends with:\n{}\n", self.name, last.join("\n"));
        }
    }
}
