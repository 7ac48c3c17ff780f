//! Signals that come before `shutdown_on_signal` listens, or after it has heard one.

use std::io::Write;
use std::process::ExitStatus;
use std::time::Duration;

use futures_util::FutureExt;
use pgfleet::{BoxError, Declare, Fleet, Tick};
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::low_level;
use tokio::process::Command;
use tokio::signal::unix::{SignalKind, signal};

use super::{Process, Role, Signal, command, say, serve};
use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica, value};
use crate::support::wait::within;

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Behaviour {
    /// Its pass blocks the app's only thread once it is told to stop.
    BlocksWhileDraining,
    /// It shuts down, and then hangs in the app's own code.
    HangsAfterShutdown,
    /// It shuts down, and then starts a second fleet that waits for a signal too.
    StartsAgain,
    /// It goes on using the fleet after a signal, as a web server's last requests do.
    FinishesRequests,
    /// It sends itself SIGTERM while the fleet starts.
    SignalledEarly,
    /// It sends itself Ctrl-C, whose handlers are held up for a while.
    HandlesSlowly,
    /// It sends itself SIGTERM between two waits, as in one turn of a `select!` loop.
    SignalledBetweenWaits,
    /// The same, and a second fleet begins to wait before the first one does again.
    SignalledBeforeAnotherFleetWaits,
}

#[derive(Serialize, Deserialize)]
pub struct Replica {
    url: String,
    behaviour: Behaviour,
}

impl Replica {
    pub async fn run(self) -> Result<(), BoxError> {
        let builder = || {
            replica(&self.url, "a", LONG).worker_fn("blocks", async |tick: Tick| {
                say(&"ticking");
                tick.cancelled().await;
                say(&"draining");
                loop {
                    std::thread::park();
                }
            })
        };
        match self.behaviour {
            Behaviour::BlocksWhileDraining => {
                let fleet = builder().start().await?;
                let declare = fleet.send(Declare::new("blocks", "x"));
                Ok(futures_util::future::join(fleet.shutdown_on_signal(), declare).await.0?)
            }
            Behaviour::HangsAfterShutdown => {
                serve(builder().start().await?, "ready").await?;
                say(&"shut down");
                std::future::pending().await
            }
            Behaviour::StartsAgain => {
                serve(builder().start().await?, "ready").await?;
                serve(builder().start().await?, "ready again").await
            }
            Behaviour::FinishesRequests => {
                let fleet = builder().start().await?;
                futures_util::future::join(fleet.wait_for_signal(), async { say(&"ready") })
                    .await
                    .0?;
                fleet.send(Declare::new("other", "x")).await?;
                Ok(fleet.shutdown().await?)
            }
            Behaviour::SignalledEarly => {
                let own_id = rustix::process::getpid();
                let signal = async { rustix::process::kill_process(own_id, Signal::TERM) };
                let (fleet, sent) = futures_util::future::join(builder().start(), signal).await;
                sent?;
                Ok(fleet?.shutdown_on_signal().await?)
            }
            Behaviour::HandlesSlowly => handle_ctrl_c_slowly(builder().start().await?).await,
            Behaviour::SignalledBetweenWaits => {
                let fleet = builder().start().await?;
                assert!(fleet.shutdown_on_signal().now_or_never().is_none());
                low_level::raise(SIGTERM)?;
                // A busy loop polls each wait only once.
                assert!(fleet.shutdown_on_signal().now_or_never().is_none_or(|end| end.is_ok()));
                Ok(tokio::time::timeout(Duration::from_secs(30), fleet.stopped()).await??)
            }
            Behaviour::SignalledBeforeAnotherFleetWaits => {
                let (fleet, other) = (builder().start().await?, builder().start().await?);
                assert!(fleet.shutdown_on_signal().now_or_never().is_none());
                low_level::raise(SIGTERM)?;
                assert!(other.shutdown_on_signal().now_or_never().is_none());
                // One signal serves all of a fleet's waits.
                tokio::try_join!(fleet.shutdown_on_signal(), fleet.shutdown_on_signal())?;
                fleet.shutdown_on_signal().await?;
                // This is the first signal of the other fleet.
                low_level::raise(SIGINT)?;
                Ok(other.shutdown_on_signal().await?)
            }
        }
    }
}

/// Holds a Ctrl-C up between tokio's handler and the fleet's own, as a busy machine may. The
/// handler that is put between them writes to a full pipe. The shutdown must wait for them all.
async fn handle_ctrl_c_slowly(fleet: Fleet) -> Result<(), BoxError> {
    let _first_handler = signal(SignalKind::interrupt())?;
    let (mut reader, mut writer) = std::io::pipe()?;
    low_level::pipe::register(SIGINT, writer.try_clone()?)?;
    // Registering has set the pipe not to block.
    while writer.write(&[0]).is_ok() {}
    rustix::io::ioctl_fionbio(&writer, false)?;

    let mut shutdown = std::pin::pin!(fleet.shutdown_on_signal());
    assert!((&mut shutdown).now_or_never().is_none());
    let handlers = std::thread::spawn(|| low_level::raise(SIGINT));
    assert!(tokio::time::timeout(Duration::from_millis(500), &mut shutdown).await.is_err());
    assert!(!handlers.is_finished());

    std::thread::spawn(move || std::io::copy(&mut reader, &mut std::io::sink()));
    handlers.join().unwrap()?;
    Ok(shutdown.await?)
}

fn child(db: &TestDb, behaviour: Behaviour) -> Command {
    command(&Role::Signalled(Replica { url: db.url().into(), behaviour }))
}

/// Sends each signal when the child has said the words beside it, and waits for it to end.
async fn exit_after(command: Command, steps: &[(&str, Signal)]) -> ExitStatus {
    let mut child = Process::<String>::spawn(command).unwrap();
    for &(words, signal) in steps {
        assert_eq!(within(words, child.hear()).await.as_deref(), Some(words));
        child.signal(signal).unwrap();
    }
    within("the exit", child.exit()).await.unwrap()
}

#[tokio::test]
async fn ctrl_c_during_a_shutdown_ends_the_process_even_if_its_runtime_is_blocked() {
    let db = TestDb::new().await;
    let steps = [("ticking", Signal::TERM), ("draining", Signal::INT)];
    let status = exit_after(child(&db, Behaviour::BlocksWhileDraining), &steps).await;
    assert_eq!(status.code(), Some(130));
}

#[tokio::test]
async fn a_second_ctrl_c_ends_a_process_that_hangs_after_its_shutdown() {
    let db = TestDb::new().await;
    let steps = [("ready", Signal::INT), ("shut down", Signal::INT)];
    let status = exit_after(child(&db, Behaviour::HangsAfterShutdown), &steps).await;
    assert_eq!(status.code(), Some(130));
}

#[tokio::test]
async fn waiting_for_a_signal_leaves_the_fleet_running() {
    let db = TestDb::new().await;
    let child = child(&db, Behaviour::FinishesRequests);
    assert!(exit_after(child, &[("ready", Signal::TERM)]).await.success());
}

#[tokio::test]
async fn a_ctrl_c_is_counted_once_and_before_its_shutdown_begins() {
    let db = TestDb::new().await;
    assert_eq!(exit_after(child(&db, Behaviour::HandlesSlowly), &[]).await.code(), Some(0));
}

#[tokio::test]
async fn a_signal_between_two_waits_is_not_lost() {
    let db = TestDb::new().await;
    assert_eq!(exit_after(child(&db, Behaviour::SignalledBetweenWaits), &[]).await.code(), Some(0));
}

#[tokio::test]
async fn one_fleet_does_not_erase_the_signal_of_another() {
    let db = TestDb::new().await;
    let child = child(&db, Behaviour::SignalledBeforeAnotherFleetWaits);
    assert_eq!(exit_after(child, &[]).await.code(), Some(0));
}

#[tokio::test]
async fn a_fleet_that_starts_after_a_signal_shuts_down_cleanly_on_its_own_ctrl_c() {
    let db = TestDb::new().await;
    let steps = [("ready", Signal::INT), ("ready again", Signal::INT)];
    assert!(exit_after(child(&db, Behaviour::StartsAgain), &steps).await.success());
}

#[tokio::test]
async fn a_sigterm_during_the_start_ends_an_ordinary_process_as_usual() {
    use std::os::unix::process::ExitStatusExt;

    let db = TestDb::new().await;
    let status = exit_after(child(&db, Behaviour::SignalledEarly), &[]).await;
    assert_eq!(status.signal(), Some(Signal::TERM.as_raw()));
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_sigterm_during_the_start_shuts_pid_1_down() {
    let as_pid_1 = || {
        let mut command = Command::new("unshare");
        command.args(["--user", "--map-root-user", "--pid", "--kill-child"]);
        command
    };
    if !as_pid_1().arg("true").status().await.is_ok_and(|status| status.success()) {
        return eprintln!("not tested: this system does not let `unshare` make a PID namespace");
    }
    let db = TestDb::new().await;
    let (inner, mut outer) = (child(&db, Behaviour::SignalledEarly).into_std(), as_pid_1());
    outer.arg(inner.get_program()).args(inner.get_args());
    outer.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
    assert!(exit_after(outer, &[]).await.success());
    let replicas = "SELECT count(*) FROM pgfleet.replica";
    assert_eq!(value::<i64>(&db.client().await, replicas).await, 0);
}
