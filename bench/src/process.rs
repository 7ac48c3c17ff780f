//! The benchmark's handle on a replica process.

use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use futures_util::future::try_join_all;
use rustix::process::{Pid, Signal, kill_process};
use serde::Serialize;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, Command};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::{sleep, timeout};

use crate::replica::{Counts, Request, Role, URL_VARIABLE};

/// How long anything may take before the case fails.
const PATIENCE: Duration = Duration::from_secs(300);

/// The declines in a row after which the delay has doubled up to its cap.
pub const AT_CAP: u32 = 6;

/// Dropping it kills the process.
pub struct Process {
    pub pid: u32,
    requests: ChildStdin,
    answers: UnboundedReceiver<String>,
    child: Child,
}

impl Process {
    /// Returns once the replica has started.
    pub async fn replica(url: &str, name: &str, role: &Role) -> Result<Self> {
        let role = serde_json::to_string(role)?;
        let mut process = Self::spawn(&std::env::current_exe()?, &["replica", name, &role], url)?;
        process.ask(Request::Counts).await?;
        Ok(process)
    }

    pub async fn replicas(url: &str, count: usize, role: &Role) -> Result<Vec<Self>> {
        let start = async |number| Self::replica(url, &format!("replica-{number}"), role).await;
        try_join_all((0..count).map(start)).await
    }

    pub fn spawn(program: &Path, arguments: &[&str], url: &str) -> Result<Self> {
        let mut child = Command::new(program)
            .args(arguments)
            .env(URL_VARIABLE, url)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .with_context(|| format!("cannot start {}", program.display()))?;
        let requests = child.stdin.take().context("no input")?;
        let mut lines = BufReader::new(child.stdout.take().context("no output")?).lines();
        let (sender, answers) = unbounded_channel();
        // pg_lease prints a line for every attempt, which must not fill the pipe.
        tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                if line.starts_with('{') && sender.send(line).is_err() {
                    return;
                }
            }
        });
        Ok(Self { pid: child.id().context("no process id")?, requests, answers, child })
    }

    pub async fn ask(&mut self, request: impl Serialize) -> Result<Counts> {
        let line = serde_json::to_string(&request)? + "\n";
        self.requests.write_all(line.as_bytes()).await.context("a replica has ended")?;
        let answer = timeout(PATIENCE, self.answers.recv()).await.context("a replica hangs")?;
        Ok(serde_json::from_str(&answer.context("a replica has ended")?)?)
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        let pid = Pid::from_raw(self.pid.try_into()?).context("no process id")?;
        Ok(kill_process(pid, signal)?)
    }

    pub async fn exit(mut self) -> Result<ExitStatus> {
        Ok(timeout(PATIENCE, self.child.wait()).await.context("a replica does not end")??)
    }
}

pub async fn ask_all(processes: &mut [Process], request: Request) -> Result<Vec<Counts>> {
    try_join_all(processes.iter_mut().map(|process| process.ask(request))).await
}

/// The sum of one count over the processes.
pub async fn total(processes: &mut [Process], count: fn(&Counts) -> u64) -> Result<u64> {
    Ok(ask_all(processes, Request::Counts).await?.iter().map(count).sum())
}

/// Asks `done` every 10 ms.
pub async fn until(what: &str, mut done: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let began = Instant::now();
    while !done().await? {
        if began.elapsed() > PATIENCE {
            bail!("waited {PATIENCE:?} until {what}");
        }
        sleep(Duration::from_millis(10)).await;
    }
    Ok(())
}

pub async fn until_held(processes: &mut [Process], rows: u64) -> Result<()> {
    until("every row is held", async || Ok(total(processes, |c| c.held).await? == rows)).await
}

pub async fn until_running(processes: &mut [Process], rows: u64) -> Result<()> {
    until("every row ticks", async || Ok(total(processes, |c| c.running).await? == rows)).await
}
