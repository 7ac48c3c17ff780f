//! The dashboard: over plain HTTP, and in a browser.

mod actions;
mod browser;
mod guards;
mod login;
mod mail;
mod once;
mod pages;

use std::net::SocketAddr;
use std::process::Stdio;

use pgfleet::ui::{Access, Dashboard};
use pgfleet::{Builder, Declare, Fleet, schedule};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::TcpListener;
use tokio::process::{Child, Command};

use crate::support::db::TestDb;
use crate::support::fleet::value;
use crate::support::http::{Reply, get};
use crate::support::incident::Upstream;
use crate::support::wait::within;

const SUSPEND: &str = "/suspend?kind=sync&key=x";
const CHANGE: &str = "/change?kind=sync&key=x";
const ROW: &str = "/row?kind=sync&key=x";

async fn one_row() -> (TestDb, Fleet) {
    let db = TestDb::new().await;
    let fleet = Fleet::builder(db.url()).start().await.unwrap();
    fleet
        .send(Declare::new("sync", "x").config(serde_json::json!({ "follow": "secret-config" })))
        .await
        .unwrap();
    (db, fleet)
}

/// A replica that also runs schedules of the kind `report`.
fn reporting(upstream: &Upstream, db: &TestDb, name: &str) -> Builder {
    upstream.replica(db.url(), name).worker("report", schedule::worker(|_| async { Ok(()) }))
}

async fn is_suspended(db: &TestDb) -> bool {
    value(&db.client().await, "SELECT suspended FROM pgfleet.worker WHERE key = 'x'").await
}

fn everything() -> Access {
    Access::read_only().allow_actions(true).show_secrets(true)
}

/// A dashboard that asks for no login, for as long as the test runs.
async fn serve(fleet: &Fleet, access: Access) -> SocketAddr {
    let dashboard = Dashboard::new(fleet).allow_anyone(access);
    in_axum(axum::Router::new().fallback_service(dashboard.axum_0_8())).await
}

/// A page of a dashboard that has read nothing yet.
async fn fresh(fleet: &Fleet, path: &str) -> Reply {
    get(serve(fleet, everything()).await, path).await
}

async fn in_axum(app: axum::Router) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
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

/// A running `pgfleet ui`, and the two parts of the link that it printed.
struct Ui {
    process: Child,
    address: SocketAddr,
    path: String,
}

async fn launch(command: &mut Command) -> Ui {
    let mut process = command
        .args(["--listen", "127.0.0.1:0"])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
    let line = within("the address", lines.next_line()).await.unwrap().unwrap();
    let link = line.split_once("http://").unwrap().1;
    let (address, path) = link.split_at(link.find('/').unwrap());
    Ui { process, address: address.parse().unwrap(), path: path.into() }
}
