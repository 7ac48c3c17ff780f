//! However its owner ends, a throwaway server leaves no process, folder or shared memory.
//!
//! Each test runs this binary again as the owner, and under root once more as `nobody`. What is left
//! is read from `/proc`.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;
use std::{env, fs, thread};

use pgfleet::testing::TempPostgres;
use tempfile::TempDir;

use crate::support::wait::{eventually, eventually_eq};

/// Set in the owner's environment.
const IS_OWNER: &str = "PGFLEET_TEST_IS_OWNER";
const NOBODY: u32 = 65534;

/// A process that keeps a server in a static, and exits when its input ends.
struct Owner {
    process: Child,
    /// The owner's `TMPDIR`, which every process that it starts inherits.
    tmp: TempDir,
    segment: Option<String>,
}

impl Owner {
    /// One owner for each user to try. In an owner, this plays the part and never returns.
    fn each() -> impl Iterator<Item = Self> {
        if env::var_os(IS_OWNER).is_some() {
            static SERVER: OnceLock<TempPostgres> = OnceLock::new();
            let server = SERVER.get_or_init(|| TempPostgres::start().unwrap());
            println!("\nstarted in {}", server.socket_dir().display());
            std::io::stdin().lines().for_each(drop);
            std::process::exit(0);
        }
        let root = fs::metadata("/proc/self").unwrap().uid() == 0;
        [None].into_iter().chain(root.then_some(Some(NOBODY))).map(Self::spawn)
    }

    fn spawn(user: Option<u32>) -> Self {
        // The space and the comma would each break an unquoted path.
        let tmp = tempfile::Builder::new().prefix("owner, ").tempdir_in("/tmp").unwrap();
        fs::set_permissions(&tmp, fs::Permissions::from_mode(0o1777)).unwrap();
        // This link works even where `nobody` may not enter the build folder.
        let mut command = Command::new("/proc/self/exe");
        command
            .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
            .env(IS_OWNER, "1")
            .env("TMPDIR", tmp.path())
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        if let Some(id) = user {
            command.uid(id).gid(id);
        }
        Self { process: command.spawn().unwrap(), tmp, segment: None }
    }

    /// Waits for the server, checks that its traces can be seen, and returns its pid.
    fn await_server(&mut self) -> String {
        let dir = BufReader::new(self.process.stdout.as_mut().unwrap())
            .lines()
            .find_map(|line| line.unwrap().strip_prefix("started in ").map(PathBuf::from))
            .expect("the owner started no server");
        let (pid, segment) = pid_and_segment(&dir);
        self.segment = Some(segment);
        let traces = self.traces();
        for kind in ["folder", "process", "segment"] {
            assert!(traces.iter().any(|trace| trace.starts_with(kind)), "{traces:?}");
        }
        pid
    }

    fn traces(&self) -> Vec<String> {
        let folders = fs::read_dir(&self.tmp).unwrap().flatten();
        let mut traces: Vec<_> =
            folders.map(|entry| format!("folder {:?}", entry.path())).collect();
        traces.extend(processes_in(self.tmp.path()));
        traces.extend(self.segment.as_deref().and_then(segment_trace));
        traces
    }

    fn signal_group(&self, name: &str) {
        signal(name, &format!("-{}", self.process.id()));
    }

    async fn leaves_nothing(mut self) {
        self.process.wait().unwrap();
        eventually("nothing to be left", async || self.traces(), Vec::is_empty).await;
    }
}

fn signal(name: &str, target: &str) {
    let kill = format!("kill -s {name} -- {target}");
    assert!(Command::new("/bin/sh").args(["-c", &kill]).status().unwrap().success());
}

/// The postmaster's pid, and the id of its System V segment.
fn pid_and_segment(dir: &Path) -> (String, String) {
    let file = fs::read_to_string(dir.join("data/postmaster.pid")).unwrap();
    let lines: Vec<_> = file.lines().collect();
    let segment = lines[6].split_whitespace().nth(1).unwrap();
    (lines[0].to_owned(), segment.to_owned())
}

fn segment_trace(id: &str) -> Option<String> {
    let table = fs::read_to_string("/proc/sysvipc/shm").unwrap();
    let row = table.lines().find(|row| row.split_whitespace().nth(1) == Some(id));
    row.map(|row| format!("segment {row}"))
}

/// The processes that name this folder in their arguments, or work inside it.
fn processes_in(dir: &Path) -> Vec<String> {
    let dir = dir.to_str().unwrap();
    let describe = |process: PathBuf| {
        let arguments = fs::read_to_string(process.join("cmdline")).ok()?;
        let cwd = fs::read_link(process.join("cwd")).unwrap_or_default();
        (arguments.contains(dir) || cwd.starts_with(dir)).then(|| format!("process {arguments}"))
    };
    let entries = fs::read_dir("/proc").unwrap().flatten();
    entries.filter_map(|entry| describe(entry.path())).collect()
}

#[test]
fn nothing_is_left_when_drop_returns() {
    let server = TempPostgres::start().unwrap();
    let dir = server.socket_dir().to_owned();
    let (pid, segment) = pid_and_segment(&dir);
    assert_eq!(server.pid(), pid.parse().ok());
    assert!(processes_in(&dir).len() > 1 && segment_trace(&segment).is_some());
    // With no segment there, none can be left there. The server's own folder may be there too.
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    assert!(!maps.replace(dir.to_str().unwrap(), "").contains("/dev/shm/"));

    drop(server);
    assert!(!dir.exists());
    assert_eq!(processes_in(&dir), [""; 0]);
    assert_eq!(segment_trace(&segment), None);
}

#[tokio::test]
async fn nothing_is_left_by_a_static_that_is_never_dropped() {
    for mut owner in Owner::each() {
        owner.await_server();
        owner.leaves_nothing().await;
    }
}

#[tokio::test]
async fn nothing_is_left_after_ctrl_c() {
    for mut owner in Owner::each() {
        owner.await_server();
        owner.signal_group("INT");
        owner.leaves_nothing().await;
    }
}

#[tokio::test]
async fn nothing_is_left_after_kill_9() {
    for mut owner in Owner::each() {
        owner.await_server();
        owner.signal_group("KILL");
        owner.leaves_nothing().await;
    }
}

#[tokio::test]
async fn nothing_is_left_after_kill_9_during_start_up() {
    for owner in Owner::each() {
        let begun = async || {
            let mut folders = fs::read_dir(&owner.tmp).unwrap().flatten();
            folders.any(|folder| folder.path().join("data").exists())
        };
        eventually_eq("initdb to begin", begun, true).await;
        owner.signal_group("KILL");
        owner.leaves_nothing().await;
    }
}

#[tokio::test]
async fn nothing_is_left_by_a_server_that_was_killed_or_frozen() {
    for name in ["KILL", "STOP"] {
        for mut owner in Owner::each() {
            signal(name, &owner.await_server());
            owner.leaves_nothing().await;
        }
    }
}
