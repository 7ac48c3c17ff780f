//! One scenario's server and replica processes.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use pgfleet::Declare;
use rustix::process::Signal;
use tokio::time::sleep;

use super::replica::{Counts, Settings};
use crate::process::{AT_CAP, Process, until};
use crate::replica::{Request, Role};
use crate::server::Server;
use crate::size::Size;

/// The seconds from `$1` to each claim after it.
pub const WAITS: &str = "(SELECT date_part('epoch', at - $1) AS wait FROM history
                          WHERE event = 'claimed' AND at > $1) AS claims";

pub struct Stage {
    // The replicas go before their server does.
    replicas: BTreeMap<String, Process>,
    /// What the next replica starts from.
    pub template: Settings,
    /// How many rows `fill` declares of each kind.
    sizes: Vec<u32>,
    /// The time between two looks of a wait.
    pause: Duration,
    pub server: Server,
}

impl Stage {
    /// Its rows are of three kinds, none of which divides by three.
    pub async fn new(size: &Size) -> Result<Self> {
        let server = Server::start_unshared().await?;
        server.control().await?.shutdown().await?;
        let (url, claim_retry) = (server.url().into(), size.claim_retry);
        let template = Settings { url, listen: true, size: 1, claim_retry, ..Settings::default() };
        let (rows, pause) = (size.scenario_rows, size.poll_rate / 2);
        let stage = Self { replicas: BTreeMap::new(), template, sizes: Vec::new(), pause, server };
        Ok(stage.with_kinds(&[rows / 2, rows * 3 / 10 + 1, rows / 5 - 1]))
    }

    /// `sizes` has the number of rows of each kind.
    pub fn with_kinds(mut self, sizes: &[u32]) -> Self {
        self.template.kinds = (0..sizes.len()).map(|n| format!("kind-{n}")).collect();
        self.sizes = sizes.into();
        self
    }

    pub fn rows(&self) -> u32 {
        self.sizes.iter().sum()
    }

    /// Starts these replicas, declares the rows, and waits for an even spread.
    pub async fn fill(&mut self, names: &[&str]) -> Result<()> {
        for name in names {
            self.start(name).await?;
        }
        let kinds = self.template.kinds.iter().zip(&self.sizes);
        let rows = kinds
            .flat_map(|(kind, &size)| (0..size).map(move |n| Declare::new(kind, n.to_string())));
        self.server.declare(Declare::many(rows)).await?;
        self.until_even().await
    }

    pub async fn start(&mut self, name: &str) -> Result<()> {
        self.start_with(name, |_| {}).await
    }

    /// Starts a replica that differs from the others as `change` says.
    pub async fn start_with(
        &mut self,
        name: &str,
        change: impl FnOnce(&mut Settings),
    ) -> Result<()> {
        let mut settings = self.template.clone();
        change(&mut settings);
        let url = std::mem::take(&mut settings.url);
        let process = Process::replica(&url, name, &Role::Scenario(settings)).await?;
        self.replicas.insert(name.into(), process);
        Ok(())
    }

    pub fn signal(&self, name: &str, signal: Signal) -> Result<()> {
        self.replicas.get(name).context("no such replica")?.signal(signal)
    }

    pub async fn counts(&mut self, name: &str) -> Result<Counts> {
        let process = self.replicas.get_mut(name).context("no such replica")?;
        Ok(process.ask(Request::Counts).await?.scenario)
    }

    /// Returns the database's time just before the signal, once the process has ended.
    pub async fn end(&mut self, name: &str, signal: Signal) -> Result<SystemTime> {
        let process = self.replicas.remove(name).context("no such replica")?;
        let sent = self.now().await?;
        process.signal(signal)?;
        let exit = process.exit().await?;
        ensure!(signal != Signal::TERM || exit.success(), "{name} ended with {exit}");
        Ok(sent)
    }

    pub async fn now(&self) -> Result<SystemTime> {
        self.server.value("SELECT clock_timestamp()").await
    }

    /// Waits until `sql` selects true.
    pub async fn until(&self, sql: &str) -> Result<()> {
        self.server.until(sql, self.pause).await
    }

    /// The number that `sql` selects, with `$1` as `since`.
    pub async fn measure(&self, sql: &str, since: SystemTime) -> Result<f64> {
        let sql = format!("SELECT ({sql})::float8");
        let row = self.server.client.query_one(&sql, &[&since]).await?;
        row.try_get::<_, Option<f64>>(0)?.context("nothing happened to measure")
    }

    pub async fn last_claim(&self, since: SystemTime) -> Result<f64> {
        self.measure(&format!("SELECT max(wait) FROM {WAITS}"), since).await
    }

    pub async fn moves(&self, since: SystemTime) -> Result<f64> {
        self.measure(&format!("SELECT count(*) FROM {WAITS}"), since).await
    }

    pub async fn until_at_cap(&mut self) -> Result<()> {
        for process in self.replicas.values_mut() {
            until("every backoff is at its cap", async || {
                sleep(self.pause).await;
                Ok(process.ask(Request::Backoff).await?.least_streak >= Some(AT_CAP))
            })
            .await?;
        }
        Ok(())
    }

    /// Waits until the running replicas hold every row, and their totals differ by 1 at most.
    pub async fn until_even(&self) -> Result<()> {
        let names: Vec<_> = self.replicas.keys().map(String::as_str).collect();
        let (names, rows) = (names.join(","), self.rows());
        let even = format!(
            "SELECT sum(instances) = {rows} AND max(instances) - min(instances) <= 1
             FROM replica WHERE name = ANY ('{{{names}}}')"
        );
        self.until(&even).await
    }
}
