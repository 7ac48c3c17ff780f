//! A real nginx, with nothing set but where it listens and keeps its files.

use std::net::TcpListener;
use std::process::Stdio;
use std::{env, fs};

use tempfile::TempDir;
use tokio::process::{Child, Command};

use super::wait::eventually;

/// Dropping it ends nginx, which runs as one process.
pub struct Nginx {
    pub port: u16,
    _process: Child,
    _dir: TempDir,
}

impl Nginx {
    /// `locations` go into its one `server` block.
    pub async fn start(locations: &str) -> Self {
        let path = env::var_os("PATH").unwrap_or_default();
        let binary = (env::split_paths(&path).chain(["/usr/sbin".into()]))
            .map(|dir| dir.join("nginx"))
            .find(|file| file.is_file())
            .expect("found no `nginx`: run scripts/test, which installs it");
        let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|name| format!("{name}_temp_path {name};"))
            .concat();
        for _ in 0..5 {
            let (dir, port) = (
                TempDir::new().unwrap(),
                TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port(),
            );
            let config = format!(
                "daemon off; master_process off; pid pid; error_log stderr; events {{}}
                 http {{ access_log off; {folders} server {{ listen 127.0.0.1:{port}; {locations} }} }}"
            );
            fs::write(dir.path().join("nginx.conf"), config).unwrap();
            let mut command = Command::new(&binary);
            command
                .arg("-p")
                .arg(dir.path())
                .args(["-c", "nginx.conf"])
                .stdin(Stdio::null())
                .kill_on_drop(true);
            let mut process = command.spawn().unwrap();
            // It writes that file once it has its port, and ends if another process has taken that.
            let look = async || (dir.path().join("pid").exists(), process.try_wait().unwrap());
            if eventually("nginx to start", look, |(is_up, ended)| *is_up || ended.is_some())
                .await
                .0
            {
                return Self { port, _process: process, _dir: dir };
            }
        }
        panic!("nginx did not start; its errors are above");
    }
}
