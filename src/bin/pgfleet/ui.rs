//! The command that serves the dashboard.

use std::env::{self, VarError};
use std::net::SocketAddr;

use clap::Args;
use pgfleet::ui::{Access, Dashboard};
use tokio::net::TcpListener;

use crate::context::Context;
use crate::failure::Failure;
use crate::screen::{note, say};

const PASSWORD: &str = "PGFLEET_UI_PASSWORD";

#[derive(Args)]
pub struct Options {
    /// Where to listen. The password is PGFLEET_UI_PASSWORD, or else a random one in the printed link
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

pub async fn serve(db: &Context, options: Options) -> Result<(), Failure> {
    let Options { listen, read_only, show_secrets } = options;
    let password = match env::var(PASSWORD) {
        Err(VarError::NotUnicode(_)) => {
            return Err(Failure::Usage(format!("{PASSWORD} is not UTF-8")));
        }
        // A file of secrets often ends in a newline, which no browser could send.
        password => password.unwrap_or_default().trim_end_matches(['\r', '\n']).to_owned(),
    };
    let password = Some(password).filter(|password| !password.is_empty());
    let cannot_listen = |error| Failure::CouldNot(format!("cannot listen on {listen}: {error}"));
    let listener = TcpListener::bind(listen).await.map_err(cannot_listen)?;
    let address = listener.local_addr().map_err(cannot_listen)?;
    // With no password, the dashboard prints its link itself.
    let has_password = password.is_some();
    let announce = async {
        if has_password {
            say(&format!("the dashboard is at http://{address}/"))?;
        }
        if !address.ip().to_canonical().is_loopback() {
            note(
                "it speaks plain HTTP: unless the network is yours alone, put a proxy with TLS before it",
            );
        }
        std::future::pending().await
    };
    let access = Access::read_only().allow_actions(!read_only).show_secrets(show_secrets);
    let dashboard = Dashboard::new(&db.fleet).timeout(db.timeout);
    tokio::select! {
        // A password that is refused ends it before the address is printed.
        biased;
        ended = dashboard.serve(listener, password, access) => Ok(ended?),
        failed = announce => failed,
        Ok(()) = tokio::signal::ctrl_c() => Ok(()),
    }
}
