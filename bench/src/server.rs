//! A Postgres of one case's own, and the meters on it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use pgfleet::testing::TempPostgres;
use pgfleet::{Declare, DeclareMany, Fleet};
use serde::Serialize;
use tokio::process::Command;
use tokio::sync::OnceCell;
use tokio::time::sleep;
use tokio_postgres::types::FromSqlOwned;
use tokio_postgres::{Client, NoTls};

use crate::os;
use crate::process::{Process, until};
use crate::proxy::Proxy;
use crate::replica::KIND;
use crate::size::Size;

pub const HOUR: Duration = Duration::from_secs(3600);

pub struct Server {
    /// The benchmark's own session, which neither meter counts.
    pub client: Client,
    backend: u32,
    url: String,
    postgres: Arc<TempPostgres>,
}

/// What one statement has cost since the last reset, with all that it ran inside functions.
#[derive(Serialize)]
pub struct Statement {
    pub query: String,
    pub calls: i64,
    pub millis: f64,
    pub buffers: i64,
    pub wal_records: i64,
}

/// What the server did in consecutive windows.
#[derive(Default)]
pub struct Usage {
    /// Statements a second.
    pub calls: Vec<f64>,
    pub cores: Vec<f64>,
    pub statements: Vec<Vec<Statement>>,
}

/// The CPU time so far, which tells where the seconds went.
pub struct CpuTimes {
    postgres: Duration,
    replicas: Duration,
}

impl CpuTimes {
    pub fn read(server: &Server, replicas: &[Process]) -> Result<Self> {
        let replicas = replicas.iter().map(|replica| os::cpu(replica.pid)).sum::<Result<_>>()?;
        Ok(Self { postgres: server.cpu()?, replicas })
    }

    pub fn since(self, server: &Server, replicas: &[Process]) -> Result<String> {
        let now = Self::read(server, replicas)?;
        let postgres = now.postgres.saturating_sub(self.postgres);
        let replicas = now.replicas.saturating_sub(self.replicas);
        Ok(format!("CPU {postgres:.2?} in Postgres, {replicas:.2?} in replicas"))
    }
}

impl Server {
    pub async fn start(size: &Size) -> Result<Self> {
        if !size.shares_server {
            return Self::start_unshared().await;
        }
        let (url, postgres) = new_database().await?;
        Self::open(url, postgres).await
    }

    pub async fn start_unshared() -> Result<Self> {
        let postgres = launch().await?;
        Self::open(postgres.url().into(), postgres).await
    }

    async fn open(url: String, postgres: Arc<TempPostgres>) -> Result<Self> {
        let (client, backend) = unmetered_session(&url).await?;
        client.batch_execute("CREATE EXTENSION pg_stat_statements").await?;
        Ok(Self { client, backend, url, postgres })
    }

    fn unshared(&mut self) -> Result<&mut TempPostgres> {
        Arc::get_mut(&mut self.postgres).context("the server is shared")
    }

    pub fn crash(&mut self) -> Result<()> {
        Ok(self.unshared()?.crash()?)
    }

    pub async fn restart(&mut self) -> Result<()> {
        self.unshared()?.restart()?;
        (self.client, self.backend) = unmetered_session(&self.url).await?;
        Ok(())
    }

    pub fn port(&self) -> u16 {
        self.postgres.port()
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn url_via(&self, proxy: &Proxy) -> String {
        self.url.replace(&format!(":{}/", self.port()), &format!(":{}/", proxy.port()))
    }

    /// A fleet that runs nothing, and only sends control messages.
    pub async fn control(&self) -> Result<Fleet> {
        Ok(Fleet::builder(self.url()).start().await?)
    }

    /// Declares rows from a fleet that is gone afterwards, so that no meter sees it.
    pub async fn declare(&self, rows: DeclareMany) -> Result<()> {
        let control = self.control().await?;
        control.send(rows).await?;
        Ok(control.shutdown().await?)
    }

    /// The `pgfleet` command that was built beside the benchmark.
    pub fn command(&self, line: &str) -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?.with_file_name("pgfleet"));
        command.args(line.split(' ')).env_clear().env("PGFLEET_DATABASE_URL", self.url());
        command.kill_on_drop(true);
        Ok(command)
    }

    pub async fn value<T: FromSqlOwned>(&self, sql: &str) -> Result<T> {
        Ok(self.client.query_one(sql, &[]).await?.try_get(0)?)
    }

    /// Waits until `sql` selects true. The pause before each look leaves the cores to the replicas.
    pub async fn until(&self, sql: &str, pause: Duration) -> Result<()> {
        until(sql, async || {
            sleep(pause).await;
            Ok(self.value::<Option<bool>>(sql).await? == Some(true))
        })
        .await
    }

    /// Waits until so many slow rows have stored their first run.
    pub async fn until_runs_are_stored(&self, rows: u64, pause: Duration) -> Result<()> {
        self.until(&format!("SELECT count(*) >= {rows} FROM run"), pause).await
    }

    /// The CPU time of all the server's processes so far.
    pub fn cpu(&self) -> Result<Duration> {
        os::family_cpu(self.postgres.pid().context("the server is down")?, self.backend)
    }

    pub async fn measure(&self, windows: usize, window: Duration) -> Result<Usage> {
        let mut usage = Usage::default();
        self.take_statements().await?;
        for _ in 0..windows {
            let (began, cpu) = (Instant::now(), self.cpu()?);
            sleep(window).await;
            let (elapsed, cpu) = (began.elapsed(), self.cpu()?.saturating_sub(cpu));
            let statements = self.take_statements().await?;
            let calls: i64 = statements.iter().map(|statement| statement.calls).sum();
            let cores = cpu.div_duration_f64(elapsed);
            eprintln!("{cores:.4} cores, {calls} statements in {elapsed:.0?}");
            usage.calls.push(calls as f64 / elapsed.as_secs_f64());
            usage.cores.push(cores);
            usage.statements.push(statements);
        }
        Ok(usage)
    }

    /// The statements since the last call, the slowest first.
    pub async fn take_statements(&self) -> Result<Vec<Statement>> {
        let database = "(SELECT oid FROM pg_database WHERE datname = current_database())";
        let sql = format!(
            "SELECT query, calls, total_exec_time, shared_blks_hit + shared_blks_read, wal_records
             FROM pg_stat_statements WHERE dbid = {database} ORDER BY total_exec_time DESC"
        );
        let rows = self.client.query(&sql, &[]).await?;
        let reset = format!("SELECT pg_stat_statements_reset(dbid => {database})");
        self.client.batch_execute(&reset).await?;
        let statement = |row: &tokio_postgres::Row| Statement {
            query: row.get(0),
            calls: row.get(1),
            millis: row.get(2),
            buffers: row.get(3),
            wal_records: row.get(4),
        };
        Ok(rows.iter().map(statement).collect())
    }
}

/// A session whose statements are not counted, and its process id.
async fn unmetered_session(url: &str) -> Result<(Client, u32)> {
    let client = connect(url).await?;
    let setup =
        "SET pg_stat_statements.track = 'none'; SET jit = off; SET search_path = public, pgfleet";
    client.batch_execute(setup).await?;
    let backend: i32 = client.query_one("SELECT pg_backend_pid()", &[]).await?.get(0);
    Ok((client, backend.try_into()?))
}

async fn launch() -> Result<Arc<TempPostgres>> {
    let builder =
        TempPostgres::builder().durable().setting("shared_preload_libraries", "pg_stat_statements");
    Ok(Arc::new(tokio::task::spawn_blocking(|| builder.start()).await??))
}

/// The URL of a new database on the one shared server.
async fn new_database() -> Result<(String, Arc<TempPostgres>)> {
    static SHARED: OnceCell<Arc<TempPostgres>> = OnceCell::const_new();
    let postgres = SHARED.get_or_try_init(launch).await?.clone();
    let database = format!("bench_{}", rand::random::<u64>());
    connect(postgres.url()).await?.batch_execute(&format!("CREATE DATABASE {database}")).await?;
    let (host, _) = postgres.url().rsplit_once('/').context("no database in the URL")?;
    Ok((format!("{host}/{database}"), postgres))
}

pub async fn connect(url: &str) -> Result<Client> {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}

pub fn key(row: u64) -> String {
    format!("row-{row}")
}

pub fn declare(rows: u64, poll_rate: Duration) -> DeclareMany {
    Declare::many((0..rows).map(|row| Declare::new(KIND, key(row)).poll_rate(poll_rate)))
}
