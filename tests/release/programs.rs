//! The CLI and the replica, of the releases and of today.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::NamedTempFile;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};

use crate::database::{Database, REPLICA};
use crate::wait::{eventually, within};

const REPLICA_PROGRAM: &str = "examples/release-replica";

/// A release is named after the format that it stores.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Version {
    Format1,
    Format2,
    Today,
}

impl Version {
    /// Holds a release's files in `source`. Any version's programs are in `debug`.
    pub fn dir(self) -> PathBuf {
        let releases = std::env::var_os("PGFLEET_RELEASES_DIR")
            .expect("these tests need the releases built; run them with scripts/check-release");
        match self {
            Self::Format1 => Path::new(&releases).join("format-1"),
            Self::Format2 => Path::new(&releases).join("format-2"),
            Self::Today => {
                Path::new(env!("CARGO_BIN_EXE_pgfleet")).ancestors().nth(2).unwrap().into()
            }
        }
    }

    /// The command for one of its programs. It has none of the caller's variables, so it can reach
    /// only the test's database.
    fn program(self, path: &str) -> Command {
        let mut command = Command::new(self.dir().join("debug").join(path));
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
    name: String,
    process: Child,
    log: NamedTempFile,
}

impl Replica {
    /// Starts one under a replica's least grants. It declares a row for each of `keys` in every kind
    /// that writes.
    pub fn spawn(db: &Database, version: Version, name: &str, keys: &[&str]) -> Self {
        Self::spawn_as(&db.url(REPLICA), version, name, keys)
    }

    pub fn spawn_as(url: &str, version: Version, name: &str, keys: &[&str]) -> Self {
        let log = NamedTempFile::new().unwrap();
        let mut command = version.program(REPLICA_PROGRAM);
        command.args([url, name]).args(keys).stdin(Stdio::piped()).stdout(Stdio::piped());
        let process = command.stderr(log.reopen().unwrap()).spawn().unwrap();
        Self { name: name.to_owned(), process, log }
    }

    /// The same, and waits until it has declared its rows.
    pub async fn start(db: &Database, version: Version, name: &str, keys: &[&str]) -> Self {
        let mut replica = Self::spawn(db, version, name, keys);
        replica.has_started().await;
        replica
    }

    pub async fn has_started(&mut self) {
        assert_eq!(self.next_line().await, "started", "{} could not start", self.name);
    }

    /// Has it declare a row of the kind `step`. Returns whether the library said that it did.
    pub async fn declare(&mut self, key: &str) -> bool {
        let input = self.process.stdin.as_mut().unwrap();
        input.write_all(format!("{key}\n").as_bytes()).await.unwrap();
        self.next_line().await.parse().unwrap()
    }

    async fn next_line(&mut self) -> String {
        let mut lines = BufReader::new(self.process.stdout.as_mut().unwrap()).lines();
        within("a replica's answer", lines.next_line()).await.unwrap().unwrap_or_default()
    }

    fn log(&self) -> String {
        std::fs::read_to_string(self.log.path()).unwrap_or_default()
    }

    pub async fn logs(&self, text: &str) {
        let what = format!("{} to log {text:?}", self.name);
        eventually(&what, async || self.log().contains(text), |&found| found).await;
    }

    pub fn signal(&self, signal: Signal) {
        let pid = Pid::from_raw(self.process.id().unwrap().cast_signed()).unwrap();
        kill_process(pid, signal).unwrap();
    }

    /// Tells it to shut down, and returns whether it ended without an error.
    pub async fn stop(mut self) -> bool {
        drop(self.process.stdin.take());
        within("a replica to stop", self.process.wait()).await.unwrap().success()
    }

    pub async fn kill(mut self) {
        self.process.kill().await.unwrap();
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let last = &lines[lines.len().saturating_sub(20)..];
            eprintln!("The log of {} ends with:\n{}\n", self.name, last.join("\n"));
        }
    }
}
