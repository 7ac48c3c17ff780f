//! One replica: a worker that holds a socket to each of its devices, and routes that reach any device.

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use pgfleet::{Ask, BoxError, Error, Fleet, Kind, Tell, Tick};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;

use crate::process::say;

pub const KIND: &str = "device";

/// A row's config.
#[derive(Serialize, Deserialize)]
pub struct Device {
    pub address: SocketAddr,
}

/// All that a device's worker can be sent.
#[derive(Serialize, Deserialize)]
enum Command {
    SetLevel(u32),
    ReadLevel,
}

/// Holds the device's socket until the pass is told to stop, which ends `receive`. After any other
/// error the next pass reconnects, and gets the unanswered mail first.
async fn hold_socket(tick: Tick) -> Result<(), BoxError> {
    let socket = TcpStream::connect(tick.config::<Device>()?.address).await?;
    let (reader, mut writer) = socket.into_split();
    let mut lines = BufReader::new(reader).lines();
    loop {
        let mail = tokio::select! {
            mail = tick.receive::<Command>() => mail?,
            _ = lines.next_line() => return Err("the device hung up".into()),
        };
        // Mail may come twice after a crash. Its id lets the device tell.
        let request = match mail.body() {
            Command::SetLevel(level) => format!("set {} {level}\n", mail.id()),
            Command::ReadLevel => "read\n".to_owned(),
        };
        writer.write_all(request.as_bytes()).await?;
        let line = timeout(Duration::from_secs(10), lines.next_line()).await??;
        let level: u32 = line.ok_or("the device hung up")?.parse()?;
        mail.reply(level).await?;
        tick.healthy();
    }
}

async fn set_level(State(fleet): State<Fleet>, Path((id, level)): Path<(String, u32)>) -> Answer {
    fleet.send(Tell::new(KIND, id, Command::SetLevel(level))).await.map_err(failure)?;
    Ok("accepted".into())
}

async fn read_level(State(fleet): State<Fleet>, Path(id): Path<String>) -> Answer {
    let level: u32 = fleet.ask(Ask::new(KIND, id, Command::ReadLevel)).await.map_err(failure)?;
    Ok(level.to_string())
}

type Answer = Result<String, (StatusCode, String)>;

fn failure(error: Error) -> (StatusCode, String) {
    let status = match error {
        Error::UnknownRow { .. } => StatusCode::NOT_FOUND,
        Error::NoAnswer { .. } => StatusCode::GATEWAY_TIMEOUT,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    (status, error.to_string())
}

#[derive(Serialize, Deserialize)]
pub struct Replica {
    pub url: String,
    pub schema: String,
    pub name: String,
}

impl Replica {
    pub async fn run(self) -> Result<(), BoxError> {
        let mut terminate = signal(SignalKind::terminate())?;
        let fleet = Fleet::builder(self.url)
            .name(self.name)
            .schema(self.schema)
            .worker_fn(Kind::new(KIND).long_running(), hold_socket)
            .start()
            .await?;
        let routes = Router::new()
            .route("/devices/{id}/level/{level}", post(set_level))
            .route("/devices/{id}/level", get(read_level))
            .with_state(fleet.clone());
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        say(&listener.local_addr()?);

        // The requests under way finish first, since a shutdown ends the asks that still wait.
        let until_signal = async move { _ = terminate.recv().await };
        axum::serve(listener, routes).with_graceful_shutdown(until_signal).await?;
        Ok(fleet.shutdown().await?)
    }
}
