//! The command that serves the dashboard.

use std::env::{self, VarError};
use std::net::SocketAddr;

use clap::Args;
use pgfleet::ui::{Access, Dashboard};
use tokio::net::TcpListener;

use crate::database::Database;
use crate::failure::Failure;
use crate::screen::{note, say};

const PASSWORD: &str = "PGFLEET_UI_PASSWORD";

#[derive(Args)]
pub struct Options {
    /// Where to listen. Any address but loopback needs a password in PGFLEET_UI_PASSWORD
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7447", value_parser = address)]
    listen: SocketAddr,
    /// Offer no actions
    #[arg(long)]
    read_only: bool,
    /// Show configs, checkpoints and mail bodies, which may hold secrets
    #[arg(long)]
    show_secrets: bool,
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let numeric = text.strip_prefix("localhost:").map(|port| format!("127.0.0.1:{port}"));
    let address = numeric.as_deref().unwrap_or(text).parse();
    address.map_err(|_| "give an IP address and a port, as in 127.0.0.1:7447 or [::1]:7447")
}

pub async fn serve(db: &Database, options: Options) -> Result<(), Failure> {
    let Options { listen, read_only, show_secrets } = options;
    let password = match env::var(PASSWORD) {
        Err(VarError::NotUnicode(_)) => {
            return Err(Failure::Usage(format!("{PASSWORD} is not UTF-8")));
        }
        password => password.ok().filter(|password| !password.is_empty()),
    };
    let is_loopback = listen.ip().to_canonical().is_loopback();
    if !is_loopback && password.is_none() {
        return Err(Failure::Usage(format!(
            "other machines could reach {listen}, so the dashboard needs a password: set {PASSWORD}"
        )));
    }
    let cannot_listen = |error| Failure::CouldNot(format!("cannot listen on {listen}: {error}"));
    let listener = TcpListener::bind(listen).await.map_err(cannot_listen)?;
    say(&format!("the dashboard is at http://{}/", listener.local_addr().map_err(cannot_listen)?))?;
    if !is_loopback {
        note(
            "it speaks plain HTTP: unless the network is yours alone, put a proxy with TLS before it",
        );
    }
    let access = Access::read_only().allow_actions(!read_only).show_secrets(show_secrets);
    let dashboard = Dashboard::new(&db.fleet).timeout(db.timeout);
    tokio::select! {
        ended = dashboard.serve(listener, password, access) => Ok(ended?),
        Ok(()) = tokio::signal::ctrl_c() => Ok(()),
    }
}
