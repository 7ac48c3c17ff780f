//! What waiting timers and retired rows cost an idle fleet. Three fleets are measured at the same time.
//!
//! Each has 990 rows and a server of its own, and is measured in the windows of the case `idle`. One has nothing
//! else, one has 1,000,000 timers on those rows, and one has 2,000,000 retired rows. The timers and the retired
//! rows are copies of a real one, and the tables are vacuumed before the replicas start. Memory is each replica's
//! resident size at the end.

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;

use crate::cases::idle;
use crate::os;
use crate::process::Process;
use crate::report::{Figure, Report, TIMES, count, mean, ratios};
use crate::server::{Server, Usage, declare};
use crate::size::Size;

// One by one, these would take many minutes. So one of each is made in the usual way, and then copied.
pub const ONE_TIMER: &str =
    "SELECT tell('bench', 'row-0', '0', deliver_at => now() + interval '1 day', timer => 'timer-')";

pub const COPY_TIMER: &str = "
    INSERT INTO stored_mail (worker_id, state, id, body, deliver_at, timer)
    SELECT rows.ids[1 + n % cardinality(rows.ids)], state, id + n, body, deliver_at + n * interval '1 second', timer || n
    FROM stored_mail, (SELECT array_agg(id) AS ids FROM worker WHERE kind = 'bench') rows, generate_series(1, $1::bigint - 1) AS n
    WHERE state = 'delayed'";

pub const ONE_RETIRED_ROW: &str = "INSERT INTO worker (kind, key) VALUES ('bench', 'retired-'); SELECT retire('bench', 'retired-')";

pub const COPY_RETIRED_ROW: &str = "
    INSERT INTO retired_worker (kind, key, id, scope, poll_rate, target, suspended, config, switched_at, configured_at, requires, weight)
    SELECT kind, key || n, n, scope, poll_rate, target, suspended, config, switched_at, configured_at, requires, weight
    FROM retired_worker, generate_series(1, $1::bigint - 1) AS n";

/// What a fleet has besides its running rows.
struct Extra {
    name: &'static str,
    count: u64,
    make_one: &'static str,
    copy: &'static str,
    /// The public view that shows them.
    view: &'static str,
}

struct Idle {
    replicas: Vec<Process>,
    server: Server,
}

impl Idle {
    async fn start(size: &Size, extra: Option<&Extra>) -> Result<Self> {
        let (server, rows) = (Server::start(size).await?, size.rows[0]);
        server.declare(declare(rows, size.poll_rate)).await?;
        if let Some(extra) = extra {
            server.client.batch_execute(extra.make_one).await?;
            server.client.execute(extra.copy, &[&i64::try_from(extra.count)?]).await?;
        }
        // The replicas start with all that in place, and the rows then come back with their timers.
        server
            .client
            .batch_execute("SELECT retire(kind, key) FROM worker WHERE kind = 'bench'")
            .await?;
        server.client.batch_execute("VACUUM ANALYZE").await?;
        server.client.batch_execute("CHECKPOINT").await?;
        let replicas = idle::fleet(size, &server, rows, 3, size.claim_retry).await?;
        Ok(Self { replicas, server })
    }

    /// Also gives each replica's memory at the end, the least first.
    async fn measure(&self, size: &Size) -> Result<(Usage, Vec<f64>)> {
        let usage = self.server.measure(size.repetitions, size.idle_window).await?;
        let megabytes = self.replicas.iter().map(|replica| os::resident_mb(replica.pid));
        let mut megabytes = megabytes.collect::<Result<Vec<_>>>()?;
        megabytes.sort_by(f64::total_cmp);
        Ok((usage, megabytes))
    }
}

pub async fn run(size: &Size, report: &mut Report) -> Result<()> {
    let extras = [
        Extra {
            name: "waiting timers",
            count: size.most_rows() * 10,
            make_one: ONE_TIMER,
            copy: COPY_TIMER,
            view: "mail",
        },
        Extra {
            name: "retired rows",
            count: size.most_rows() * 20,
            make_one: ONE_RETIRED_ROW,
            copy: COPY_RETIRED_ROW,
            view: "retired",
        },
    ];
    let starting = [None, Some(&extras[0]), Some(&extras[1])].map(|extra| Idle::start(size, extra));
    let fleets = try_join_all(starting).await?;
    let measured = try_join_all(fleets.iter().map(|fleet| fleet.measure(size))).await?;

    let (plain, plain_megabytes) = &measured[0];
    for ((extra, fleet), (usage, megabytes)) in extras.iter().zip(&fleets[1..]).zip(&measured[1..])
    {
        let left: i64 = fleet.server.value(&format!("SELECT count(*) FROM {}", extra.view)).await?;
        let name = format!("{} {}", count(extra.count), extra.name);
        ensure!(left.unsigned_abs() == extra.count, "of {name}, {left} are left");
        report.detail(&name, &usage.statements)?;
        let cores = ratios(&usage.cores, &plain.cores);
        let cores = Figure::new(format!("{name}: idle Postgres CPU, against none"), TIMES, cores);
        report.add(cores.with_mean(mean(&usage.cores) / mean(&plain.cores)).at_most(1.2))?;
        let memory =
            Figure::new("The same: a replica's memory", TIMES, ratios(megabytes, plain_megabytes));
        report.add(memory.at_most(1.2))?;
    }
    Ok(())
}
