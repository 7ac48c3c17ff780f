//! PgBouncer in transaction mode, in front of a test's database.
//!
//! The benchmark includes this file by path: of the other support modules it may use only `wait`.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::{env, fs};

use tokio_postgres::Config;

use super::wait::eventually;

/// Owns PgBouncer and its folder, and removes both when its input ends, as it does however the test
/// process dies. PgBouncer refuses to run as root.
const KEEPER: &str = r#"
trap 'kill -s KILL $!; wait; rm -rf "$dir"' EXIT
trap exit HUP INT PIPE TERM
dir=$(mktemp -d /tmp/pgfleet-bouncer-XXXXXXXX) && cd "$dir" || exit
printf '%s\n' "$CONFIG" >pgbouncer.ini
printf '%s\n' "$USERS" >users
if [ "$(id -u)" = 0 ]; then chown -R nobody . && set -- "$1" -u nobody; fi
: >log
"$@" pgbouncer.ini </dev/null >>log 2>&1 &
echo "$dir"
read -r _
"#;

/// Fewer server connections than a test has clients, so that they really are shared.
const POOL_SIZE: usize = 4;

pub struct PgBouncer {
    keeper: Child,
    dir: PathBuf,
    url: String,
}

impl PgBouncer {
    /// `url` is the superuser's, on a server at 127.0.0.1.
    pub async fn start(url: &str) -> Self {
        Self::start_with(url, "").await
    }

    /// The same, with more lines for its configuration.
    pub async fn start_with(url: &str, settings: &str) -> Self {
        for _ in 0..20 {
            let bouncer = Self::spawn(url, settings);
            let settled = |log: &String| log.contains("process up") || log.contains("FATAL");
            let log = eventually("PgBouncer to start", async || bouncer.log(), settled).await;
            if !log.contains("FATAL") {
                return bouncer;
            }
            assert!(log.contains("Address already in use"), "PgBouncer did not start:\n{log}");
        }
        panic!("PgBouncer found no free port");
    }

    /// The superuser's URL for the test's database, through PgBouncer.
    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.dir.join("log")).unwrap()
    }

    fn spawn(url: &str, settings: &str) -> Self {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let server: Config = url.parse().unwrap();
        let (name, upstream) = (server.get_dbname().unwrap(), server.get_ports()[0]);
        let password = String::from_utf8_lossy(server.get_password().unwrap());
        // Round robin moves a client between server connections even when it is alone.
        let config = format!(
            "[databases]\n\
             {name} = host=127.0.0.1 port={upstream}\n\
             [pgbouncer]\n\
             listen_addr = 127.0.0.1\n\
             listen_port = {port}\n\
             unix_socket_dir =\n\
             auth_type = plain\n\
             auth_file = users\n\
             pool_mode = transaction\n\
             default_pool_size = {POOL_SIZE}\n\
             max_client_conn = 300\n\
             server_round_robin = 1\n\
             {settings}"
        );
        let mut keeper = Command::new("/bin/sh")
            .args(["-c", KEEPER, "pgbouncer-keeper"])
            .arg(binary())
            .env("CONFIG", config)
            .env("USERS", format!(r#""postgres" "{password}""#))
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let dir = BufReader::new(keeper.stdout.take().unwrap()).lines().next();
        let dir = dir.expect("cannot make a folder for PgBouncer").unwrap();
        Self {
            keeper,
            dir: dir.into(),
            url: url.replace(&format!(":{upstream}/"), &format!(":{port}/")),
        }
    }
}

impl Drop for PgBouncer {
    fn drop(&mut self) {
        // `wait` first closes the keeper's input.
        let _ = self.keeper.wait();
    }
}

fn binary() -> PathBuf {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path)
        .chain(["/usr/sbin".into()])
        .map(|dir| dir.join("pgbouncer"))
        .find(|file| file.is_file())
        .expect("found no `pgbouncer`: run scripts/test, which installs it")
}
