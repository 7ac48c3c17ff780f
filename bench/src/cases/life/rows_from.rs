//! What `rows_from` costs while its query's result stays the same.
//!
//! A query on a table of 100,000 tenants gives `key` and `config`. The replicas have the query and do not run the
//! kind, so that no tick is counted. The cores are all of Postgres and of the three replicas, in windows of 12 s.
//! A write is a row of `worker` with a new version, or a WAL record from a statement that runs the query. At the
//! end, one tenant leaves the result.

use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::time::sleep;

use crate::os;
use crate::process::Process;
use crate::replica::{KIND, Role};
use crate::report::{Figure, Report, SECONDS, Unit, count};
use crate::server::{Server, Usage};
use crate::size::Size;

pub const QUERY: &str = "SELECT id AS key, settings AS config FROM tenant WHERE is_active";

const VERSIONS: &str = "SELECT ARRAY(SELECT xmin::text FROM worker ORDER BY id)";

pub async fn run(size: &Size, report: &mut Report) -> Result<()> {
    let (server, rows) = (Server::start(size).await?, size.most_rows());
    let table = format!(
        "CREATE TABLE tenant (id bigint PRIMARY KEY, settings jsonb NOT NULL, is_active boolean NOT NULL DEFAULT true);
         INSERT INTO tenant SELECT n, jsonb_build_object('account', n, 'region', 'eu') FROM generate_series(1, {rows}) AS n"
    );
    server.client.batch_execute(&table).await?;
    let replicas = Process::replicas(server.url(), 3, &Role::RowsFrom).await?;
    let declared = format!("SELECT count(*) = {rows} FROM worker WHERE kind = '{KIND}'");
    server.until(&declared, size.poll_rate).await?;
    server.client.batch_execute("VACUUM ANALYZE").await?;
    // The pass after a change compares the rows once more.
    sleep(size.busy_window).await;

    let replicas_cpu =
        || replicas.iter().map(|replica| os::cpu(replica.pid)).sum::<Result<Duration>>();
    let before: Vec<String> = server.value(VERSIONS).await?;
    let (mut cores, mut wal_records) = (Vec::new(), 0);
    for _ in 0..size.repetitions {
        let cpu = replicas_cpu()?;
        let Usage { cores: postgres, statements, .. } =
            server.measure(1, size.query_window).await?;
        cores.push(postgres[0] + (replicas_cpu()? - cpu).div_duration_f64(size.query_window));
        let of_query = statements[0].iter().filter(|one| one.query.contains("tenant"));
        wal_records += of_query.map(|one| one.wal_records).sum::<i64>();
        report.detail("rows_from", statements)?;
    }
    let after: Vec<String> = server.value(VERSIONS).await?;
    let rewritten = before.iter().zip(&after).filter(|(before, after)| before != after).count();

    // A query that had stopped running would cost nothing either.
    let began = Instant::now();
    server.client.batch_execute("UPDATE tenant SET is_active = false WHERE id = 1").await?;
    server.until("SELECT count(*) = 1 FROM retired", size.poll_rate / 20).await?;
    let delay = began.elapsed().as_secs_f64();

    let name = format!("`rows_from` on {} unchanged rows: writes", count(rows));
    let writes = [rewritten as f64 + wal_records as f64];
    report.add(Figure::new(name, Unit::Plain, writes).at_most(0.0))?;
    let cores = Figure::new("The same: cores, in Postgres and the replicas", Unit::Plain, cores);
    report.add(cores.at_most(0.05))?;
    report.add(Figure::new("The same: until a change is applied", SECONDS, [delay]).at_most(5.0))
}
