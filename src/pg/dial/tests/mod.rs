//! Every test passes its own environment, so none sees the machine's variables or home folder.

mod hosts;
#[allow(dead_code, reason = "the integration tests use the rest of it")]
#[path = "../../../../tests/it/support/logs.rs"]
mod logs;
mod parse;
mod passwords;
mod secrecy;
#[cfg(feature = "tls")]
mod tls;

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use tokio_postgres::{Client, SimpleQueryMessage};

use super::Env;
use crate::pg::Connector;
use crate::testing::{TempPostgres, TempPostgresBuilder};

const TRUST: &str = "local all all trust\nhost all all 127.0.0.1/32 trust\n";

fn env(vars: &[(&str, &str)]) -> Env {
    vars.iter().map(|&(name, value)| (name.into(), value.into())).collect()
}

fn connector(string: &str) -> Connector {
    Connector::with_env(string, &Env::new()).unwrap()
}

fn trusting() -> TempPostgresBuilder {
    TempPostgres::builder().file("pg_hba.conf", TRUST)
}

/// Reaches `ports` on the loopback address as the superuser, with time to spare on a busy machine.
fn local(ports: &[u16], extra: &str) -> String {
    let hosts = vec!["127.0.0.1"; ports.len()].join(",");
    let ports: Vec<_> = ports.iter().map(u16::to_string).collect();
    format!("host={hosts} port={} user=postgres connect_timeout=60 {extra}", ports.join(","))
}

/// Writes a file that only its owner can read, and returns its path.
fn write(dir: &Path, name: &str, contents: &str) -> String {
    let path = dir.join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, contents).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
    path.to_str().unwrap().to_owned()
}

async fn open(connector: &Connector) -> Result<Client, String> {
    let (client, connection) =
        connector.connect("pgfleet test").await.map_err(|e| e.to_string())?;
    tokio::spawn(connection);
    Ok(client)
}

/// The first value that `sql` gives on a new connection, or why there is no connection.
async fn ask(connector: &Connector, sql: &str) -> Result<String, String> {
    let messages = open(connector).await?.simple_query(sql).await.unwrap();
    let value = messages.iter().find_map(|message| match message {
        SimpleQueryMessage::Row(row) => row.get(0),
        _ => None,
    });
    Ok(value.unwrap().to_owned())
}

/// The warnings so far, once there is one. They are logged by another task.
async fn warnings(logs: &logs::Logs) -> Vec<logs::Event> {
    for _ in 0..3000 {
        let warnings = logs.at_least(tracing::Level::WARN);
        if !warnings.is_empty() {
            return warnings;
        }
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    panic!("nothing was warned of");
}

#[track_caller]
fn assert_says(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}
