//! One scenario's database and replica processes.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use pgfleet::deadpool_postgres::Object;
use pgfleet::tokio_postgres::types::FromSqlOwned;
use pgfleet::{BoxError, Declare, Fleet};
use tokio::time::{sleep, timeout};

use crate::process::{self, Process, Signal};
use crate::replica::{Replica, Report};
use crate::support::Database;

/// Only a run that has gone wrong waits this long.
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Stage {
    // The replicas go before their database does.
    replicas: BTreeMap<String, Process<Report>>,
    sql: Object,
    control: Fleet,
    /// What the next replica starts from.
    pub template: Replica,
    rows: Vec<Declare>,
    pub db: Database,
}

impl Stage {
    /// `sizes` has the number of rows of each kind.
    pub async fn new(db: Database, sizes: &[usize], notify: bool) -> Result<Self, BoxError> {
        let (url, schema) = (db.url.clone(), db.schema.clone());
        let control = Fleet::builder(&url).schema(&schema).start().await?;
        let sql = control.pool().get().await?;
        let set_up = format!(
            "SET search_path = {schema}; SET jit = off; UPDATE setting SET notify = {notify}"
        );
        sql.batch_execute(&set_up).await?;
        let kinds: Vec<_> = (0..sizes.len()).map(|n| format!("kind-{n}")).collect();
        let rows = kinds
            .iter()
            .zip(sizes)
            .flat_map(|(kind, &size)| (0..size).map(move |n| Declare::new(kind, n.to_string())));
        let rows = rows.collect();
        let template =
            Replica { url, schema, kinds, listen: notify, size: 1, ..Replica::default() };
        Ok(Self { replicas: BTreeMap::new(), sql, control, template, rows, db })
    }

    /// Starts these replicas, declares the rows, and waits for an even spread.
    pub async fn fill(&mut self, names: &[&str]) -> Result<(), BoxError> {
        for name in names {
            self.start(name).await?;
        }
        self.declare(self.rows.clone()).await?;
        self.until_even().await
    }

    pub async fn declare(&self, rows: Vec<Declare>) -> Result<(), BoxError> {
        self.control.send(Declare::many(rows)).await?;
        Ok(())
    }

    pub async fn start(&mut self, name: &str) -> Result<(), BoxError> {
        self.start_with(name, |_| {}).await
    }

    /// Starts a replica that differs from the others as `change` says.
    pub async fn start_with(
        &mut self,
        name: &str,
        change: impl FnOnce(&mut Replica),
    ) -> Result<(), BoxError> {
        let mut role = Replica { name: name.into(), ..self.template.clone() };
        change(&mut role);
        let mut process = Process::spawn(process::again(&role)?)?;
        timeout(PATIENCE, process.hear()).await?.ok_or("a replica did not start")?;
        self.replicas.insert(name.into(), process);
        Ok(())
    }

    pub fn signal(&self, name: &str, signal: Signal) -> Result<(), BoxError> {
        Ok(self.replicas.get(name).ok_or("no such replica")?.signal(signal)?)
    }

    /// The first report that a replica makes from now on.
    pub async fn next_report(&mut self, name: &str) -> Result<Report, BoxError> {
        let (now, process) =
            (SystemTime::now(), self.replicas.get_mut(name).ok_or("no such replica")?);
        loop {
            let report =
                timeout(PATIENCE, process.hear()).await?.ok_or("a replica ended by itself")?;
            if report.at > now {
                return Ok(report);
            }
        }
    }

    /// Replaces the stage's own connection, which a restart of the server has closed.
    pub async fn reconnect(&mut self) -> Result<(), BoxError> {
        self.sql = self.control.pool().get().await?;
        self.execute(&format!("SET search_path = {}; SET jit = off", self.db.schema)).await
    }

    /// Returns the database's time just before the signal, once the process has ended.
    pub async fn end(&mut self, name: &str, signal: Signal) -> Result<SystemTime, BoxError> {
        let mut process = self.replicas.remove(name).ok_or("no such replica")?;
        let sent = self.now().await?;
        process.signal(signal)?;
        let exit = timeout(PATIENCE, process.exit()).await??;
        if signal == Signal::TERM && !exit.success() {
            return Err(format!("{name} ended with {exit}").into());
        }
        Ok(sent)
    }

    pub async fn now(&self) -> Result<SystemTime, BoxError> {
        self.value("SELECT clock_timestamp()").await
    }

    pub async fn value<T: FromSqlOwned>(&self, sql: &str) -> Result<T, BoxError> {
        Ok(self.sql.query_one(sql, &[]).await?.try_get(0)?)
    }

    pub async fn execute(&self, sql: &str) -> Result<(), BoxError> {
        Ok(self.sql.batch_execute(sql).await?)
    }

    /// Waits until `sql` selects true.
    pub async fn until(&self, sql: &str) -> Result<(), BoxError> {
        let waiting = async {
            while self.value::<Option<bool>>(sql).await? != Some(true) {
                sleep(Duration::from_millis(500)).await;
            }
            Ok(())
        };
        timeout(PATIENCE, waiting).await.map_err(|_| format!("this never came true: {sql}"))?
    }

    /// The number that `sql` selects, with `$1` as `since`.
    pub async fn measure(&self, sql: &str, since: SystemTime) -> Result<f64, BoxError> {
        let row = self.sql.query_one(&format!("SELECT ({sql})::float8"), &[&since]).await?;
        Ok(row.try_get::<_, Option<f64>>(0)?.ok_or("nothing happened to measure")?)
    }

    pub async fn until_at_cap(&mut self) -> Result<(), BoxError> {
        let now = SystemTime::now();
        for process in self.replicas.values_mut() {
            let capped = async {
                while let Some(report) = process.hear().await {
                    if report.at_cap && report.at > now {
                        return Ok(());
                    }
                }
                Err("a replica ended by itself")
            };
            timeout(PATIENCE, capped).await.map_err(|_| "the backoff did not reach its cap")??;
        }
        Ok(())
    }

    /// Waits until the running replicas hold every row, and their totals differ by 1 at most.
    pub async fn until_even(&self) -> Result<(), BoxError> {
        let names: Vec<_> = self.replicas.keys().map(String::as_str).collect();
        let (names, rows) = (names.join(","), self.rows.len());
        let even = format!(
            "SELECT sum(instances) = {rows} AND max(instances) - min(instances) <= 1
             FROM replica WHERE name = ANY ('{{{names}}}')"
        );
        self.until(&even).await
    }
}
