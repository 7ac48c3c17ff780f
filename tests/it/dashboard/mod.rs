//! The dashboard: over plain HTTP, and in a browser.

mod actions;
mod browser;
mod guards;
mod pages;

use std::net::SocketAddr;
use std::process::Stdio;

use pgfleet::Fleet;
use pgfleet::ui::{Access, Dashboard};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::TcpListener;
use tokio::process::{Child, Command};

use crate::support::wait::within;

fn everything() -> Access {
    Access::read_only().allow_actions(true).show_secrets(true)
}

async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

/// A dashboard on a port of its own, for as long as the test runs.
async fn serve(fleet: &Fleet, access: Access) -> SocketAddr {
    let (dashboard, (listener, address)) = (Dashboard::new(fleet), listen().await);
    tokio::spawn(async move { dashboard.serve(listener, None, access).await });
    address
}

async fn in_axum(app: axum::Router) -> SocketAddr {
    let (listener, address) = listen().await;
    tokio::spawn(async { axum::serve(listener, app).await });
    address
}

/// An app that strips trailing slashes, as many do, with `mount` under `/tools`.
async fn in_actix_web(mount: impl Fn() -> actix_web::Scope + Clone + Send + 'static) -> SocketAddr {
    use actix_web::{App, HttpServer, middleware, web};
    let app = move || {
        App::new()
            .wrap(middleware::NormalizePath::trim())
            .service(web::scope("/tools").service(mount()))
    };
    let server = HttpServer::new(app).workers(1).disable_signals().bind("127.0.0.1:0").unwrap();
    let address = server.addrs()[0];
    tokio::spawn(server.run());
    address
}

/// Starts `pgfleet ui`, and returns it with the address that it printed.
async fn launch(command: &mut Command) -> (Child, SocketAddr) {
    let mut child = command
        .args(["--listen", "127.0.0.1:0"])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let line = within("the address", lines.next_line()).await.unwrap().unwrap();
    (child, line.split_once("http://").unwrap().1.trim_end_matches('/').parse().unwrap())
}
