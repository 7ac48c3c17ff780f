//! Replicas as real processes. Each is this binary again, running the one test below.

mod chaos;
mod frozen;
mod lifecycle;
mod poison;
#[path = "../../../examples/support/process.rs"]
pub mod process;
mod signals;
mod takeover;

use std::time::Duration;

use pgfleet::{BoxError, Fleet};
use serde::{Deserialize, Serialize};
use tokio::process::Command;

use self::process::{Process, Signal, say};
use crate::support::wait::within;

const TTL: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
enum Role {
    Chaos(chaos::Replica),
    Frozen(frozen::Replica),
    Plain(lifecycle::Replica),
    Poisoned(poison::Replica),
    Signalled(signals::Replica),
    Takeover(takeover::Replica),
    /// Waits for ever.
    Idle,
    /// Starts an idle child, stops it, and waits for ever.
    Parent,
}

fn command(role: &Role) -> Command {
    let mut command = process::again(role).unwrap();
    let entry = "processes::a_stopped_child_dies_with_its_killed_parent";
    command.args(["--exact", entry, "--nocapture"]);
    command
}

/// Runs a child's fleet. It says `ready` only once it listens for signals.
async fn serve(fleet: Fleet, ready: impl Serialize) -> Result<(), BoxError> {
    Ok(futures_util::future::join(fleet.shutdown_on_signal(), async { say(&ready) }).await.0?)
}

async fn play(role: Role) -> Result<(), BoxError> {
    let filter = tracing_subscriber::EnvFilter::try_from_default_env().unwrap_or("off".into());
    tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).init();
    match role {
        Role::Chaos(replica) => replica.run().await,
        Role::Frozen(replica) => replica.run().await,
        Role::Plain(replica) => replica.run().await,
        Role::Poisoned(replica) => replica.run().await,
        Role::Signalled(replica) => replica.run().await,
        Role::Takeover(replica) => replica.run().await,
        Role::Idle => {
            let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
            say(&listener.local_addr()?.port());
            std::future::pending().await
        }
        Role::Parent => {
            let mut child = Process::<u16>::spawn(command(&Role::Idle))?;
            let port = child.hear().await;
            child.signal(Signal::STOP)?;
            say(&port);
            std::future::pending().await
        }
    }
}

#[tokio::test]
async fn a_stopped_child_dies_with_its_killed_parent() {
    if let Some(role) = process::role().unwrap() {
        let outcome = play(role).await.inspect_err(|error| eprintln!("a child failed: {error}"));
        std::process::exit(outcome.is_err().into());
    }

    let mut parent = Process::<u16>::spawn(command(&Role::Parent)).unwrap();
    let port = within("the child's port", parent.hear()).await.unwrap();
    // Nobody accepts this connection, so it breaks when the child's socket closes.
    let connection = tokio::net::TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    parent.signal(Signal::KILL).unwrap();
    within("the child to die", connection.readable()).await.unwrap();
    assert!(!matches!(connection.try_read(&mut [0]), Ok(1)));
}
