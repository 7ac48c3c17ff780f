//! The built `pgfleet` command.

use std::process::Stdio;

use serde_json::Value;
use tokio::process::Command;

use super::wait::within;

/// The command, with none of the caller's variables, so that it can only reach `url`.
pub fn command(url: &str, args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pgfleet"));
    command.env_clear().env("PGFLEET_DATABASE_URL", url).args(args);
    command.stdin(Stdio::null()).kill_on_drop(true);
    command
}

#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub out: String,
    pub err: String,
}

pub async fn finish(command: &mut Command) -> Ran {
    let output = within("pgfleet to end", command.output()).await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ran { code: output.status.code().unwrap(), out: text(output.stdout), err: text(output.stderr) }
}

/// Runs a command line whose words are parted by spaces.
pub async fn run(url: &str, line: &str) -> Ran {
    finish(&mut command(url, &line.split(' ').collect::<Vec<_>>())).await
}

/// The output of a command that must succeed.
pub async fn ok(url: &str, line: &str) -> String {
    let ran = run(url, line).await;
    assert_eq!(ran.code, 0, "{line}: {ran:?}");
    ran.out
}

pub async fn json(url: &str, line: &str) -> Value {
    serde_json::from_str(&ok(url, &format!("{line} --json")).await).unwrap()
}

/// Asserts that a command ends with `code`, and that its error says `why`.
pub async fn fails(url: &str, line: &str, code: i32, why: &str) {
    let ran = run(url, line).await;
    assert!(ran.code == code && ran.err.contains(why), "{line}: {ran:?}");
}
