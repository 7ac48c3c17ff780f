//! Replicas as real processes: the program runs itself again, with a role in its environment.

use std::io::{self, Write};
use std::process::{ExitStatus, Stdio};

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, ChildStdin, Command};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

const ROLE: &str = "PGFLEET_PROCESS_ROLE";

/// Sets a child's messages apart from whatever else it prints.
const MARK: &str = "message for the parent: ";

/// A child that sends messages of type `M`. It dies when this is dropped, or the parent dies.
pub struct Process<M> {
    child: Child,
    messages: UnboundedReceiver<M>,
    /// The child ends when this closes.
    _lifeline: Option<ChildStdin>,
}

/// The command that runs this program again, in a role that [`role`] gives back there.
pub fn again(role: &impl Serialize) -> io::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.env(ROLE, serde_json::to_string(role)?);
    Ok(command)
}

impl<M: DeserializeOwned + Send + 'static> Process<M> {
    /// Starts a child. On Linux it also dies with the calling thread.
    pub fn spawn(mut command: Command) -> io::Result<Self> {
        // In a group of its own, a stopped child is woken and hung up on when it is orphaned.
        command.process_group(0).kill_on_drop(true);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let output = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
        let (sender, messages) = unbounded_channel();
        tokio::spawn(async move {
            let mut lines = BufReader::new(output).lines();
            while let Ok(Some(line)) = lines.next_line().await {
                let json = line.split_once(MARK).map(|(_, json)| json);
                if let Some(message) = json.and_then(|json| serde_json::from_str(json).ok()) {
                    let _ = sender.send(message);
                }
            }
        });
        Ok(Self { _lifeline: child.stdin.take(), child, messages })
    }

    /// Sends a signal. Once the child is reaped its id may be another's, so this then fails.
    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        let pid = self.child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        Ok(kill_process(pid.ok_or_else(|| io::Error::other("the child has ended"))?, signal)?)
    }

    /// The child's next message, or `None` once it has ended. Safe to cancel.
    pub async fn hear(&mut self) -> Option<M> {
        self.messages.recv().await
    }

    /// Waits for the child to end.
    pub async fn exit(&mut self) -> io::Result<ExitStatus> {
        self.child.wait().await
    }
}

/// This process's role, if it is a child. From then on it lives no longer than its parent.
pub fn role<R: DeserializeOwned>() -> io::Result<Option<R>> {
    let Ok(json) = std::env::var(ROLE) else { return Ok(None) };
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    std::thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(1);
    });
    Ok(Some(serde_json::from_str(&json)?))
}

/// Sends the parent a message, if it is still there.
pub fn say(message: &impl Serialize) {
    if let Ok(json) = serde_json::to_string(message) {
        let _ = io::stdout().write_all(format!("{MARK}{json}\n").as_bytes());
    }
}
