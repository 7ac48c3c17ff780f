//! How long whoever is on call waits for the command and the dashboard, on a large fleet.
//!
//! Three replicas hold 100,000 rows and then 1,000,000, with a `poll_rate` of 50 s, and 100 more rows are
//! unserved. Beside them are a million timers, a million retired rows, 10,000 set-aside mails and a limit with
//! 10,000 keys. The summaries are copied to fill an hour, and the tables are vacuumed. A command's time is that
//! of its whole process. A page's time is that of the first request for it to a new `pgfleet ui`. The browsers
//! are clients that fetch the overview whenever it tells them to, as its script does, for 30 s.
//!
//! At 1,000,000 rows, `status` is four scans of about equal cost, which can use several cores. Three set aside
//! the rows that plainly run: one of the slots, one of the rows, and a join of their indexes. The fourth counts
//! the rows by kind. If the three find 10,000 rows or slots that are left, as in an outage, every row goes
//! through `worker_state`, which takes about twice as long.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use pgfleet::Declare;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::Child;
use tokio::time::sleep;

#[cfg(feature = "newest-calls")]
use super::life::dormant::{COPY_RETIRED_ROW, COPY_TIMER, ONE_RETIRED_ROW, ONE_TIMER};
use crate::os;
use crate::process::{Process, until_held};
use crate::replica::{KIND, Role};
use crate::report::{Figure, Report, SECONDS, Unit, count};
use crate::server::{Server, key};
use crate::size::Size;

const COMMANDS: [&str; 4] = ["status", "check", "check --grace 1h", "top"];
const PAGES: [&str; 11] = [
    "overview",
    "rows",
    "rows?state=problems",
    "rows?state=stuck",
    "rows?state=running",
    "rows?q=no-such-key",
    "rows?replica=replica-1",
    "row?kind=bench&key=row-7",
    "replicas",
    "replica?name=replica-1",
    "drain?name=replica-1",
];
/// The pages about timers, retired rows, set-aside mail and limits.
#[cfg(feature = "newest-calls")]
const DORMANT_PAGES: [&str; 7] = [
    "retired",
    "retired?q=no-such-key",
    "row?kind=bench&key=retired-7",
    "mail",
    "mail?kind=bench&key=row-7&state=delayed",
    "limits",
    "limits?name=vendor",
];

/// Copies one summary until it fills an hour, for so many replicas with so many kinds.
async fn fill_an_hour(server: &Server, replicas: u32, kinds: u32) -> Result<()> {
    let copy = format!(
        "DELETE FROM pgfleet.kind_summary WHERE kind <> '{KIND}';
         WITH known AS MATERIALIZED (SELECT ARRAY(SELECT id FROM pgfleet.worker ORDER BY random() LIMIT 5000) AS ids)
         INSERT INTO pgfleet.kind_summary
         SELECT copied.* FROM (SELECT s AS model, row_ids FROM pgfleet.kind_summary s ORDER BY cardinality(row_ids) DESC LIMIT 1) one, known,
         generate_series(0, 359) step, generate_series(1, {replicas}) nth, generate_series(1, {kinds}) copy,
         LATERAL (SELECT ARRAY(SELECT ids[1 + (step + nth * 150 + copy * 30 + n) % cardinality(ids)]
                               FROM generate_subscripts(row_ids, 1) n) AS picked) rows,
         jsonb_populate_record(model, jsonb_build_object(
             'at', now() - step * interval '10 seconds' - nth * interval '1 ms',
             'lease_id', nth, 'kind', 'kind-' || copy, 'row_ids', picked)) copied"
    );
    server.client.batch_execute(&copy).await?;
    // What autovacuum would have done on a fleet of that age.
    Ok(server.client.batch_execute("VACUUM ANALYZE").await?)
}

/// Ten timers and ten retired rows for each of the `rows`, and for every tenth, a set-aside mail and a key of a limit.
#[cfg(feature = "newest-calls")]
async fn add_dormant(server: &Server, rows: u64) -> Result<()> {
    for (make_one, copy) in [(ONE_TIMER, COPY_TIMER), (ONE_RETIRED_ROW, COPY_RETIRED_ROW)] {
        server.client.batch_execute(make_one).await?;
        server.client.execute(copy, &[&i64::try_from(rows * 10)?]).await?;
    }
    let others = format!(
        "INSERT INTO stored_mail (worker_id, state, id, body, set_aside_at, refusal)
         SELECT id, 'set_aside', n, '0', now(), 'refused' FROM worker, generate_series(1, {rows} / 50) n
         WHERE kind = '{KIND}' AND key BETWEEN 'row-5' AND 'row-9' AND length(key) = 5;
         INSERT INTO shared_limit (name, rate) VALUES ('vendor', 10);
         INSERT INTO limit_budget (name, key, rate_set_at, needed_until)
         SELECT 'vendor', n, now(), now() + interval '1 day' FROM generate_series(1, {rows} / 10) n;
         VACUUM ANALYZE"
    );
    for statement in others.split(';') {
        server.client.batch_execute(statement).await?;
    }
    Ok(())
}

pub async fn run(size: &Size, report: &mut Report) -> Result<()> {
    let server = Server::start(size).await?;
    let role = Role::Idle { claim_retry: None };
    let mut replicas = Process::replicas(server.url(), 3, &role).await?;
    let control = server.control().await?;
    control.send(Declare::many((0..100).map(|row| Declare::new("unserved", key(row))))).await?;
    let mut declared = 0;
    let mut grow_to = async |rows| {
        while declared < rows {
            let batch = declared..declared + size.most_rows();
            declared = batch.end;
            let row = |row| Declare::new(KIND, key(row)).poll_rate(size.poll_rate * 50);
            control.send(Declare::many(batch.map(row))).await?;
            until_held(&mut replicas, declared).await?;
        }
        sleep(size.busy_window * 4).await;
        fill_an_hour(&server, 3, 1).await
    };
    let (some, most) = (size.most_rows(), size.most_rows() * 10);
    let mut waits = Waits { size, server: &server, report };

    grow_to(some).await?;
    #[cfg(feature = "newest-calls")]
    {
        add_dormant(&server, some).await?;
        waits.measure(&[], &DORMANT_PAGES, &format!("{} rows", count(some)), Some(0.5)).await?;
    }
    waits.measure(&COMMANDS, &PAGES, &format!("{} rows", count(some)), Some(0.5)).await?;
    if size.has_slow_figures {
        measure_browsers(size, &server, waits.report).await?;
    }
    let many = size.many_replicas as u32;
    fill_an_hour(&server, many, many.div_ceil(6)).await?;
    let wide = format!("with the timings of {many} replicas and {} kinds", many.div_ceil(6));
    waits.measure(&["top"], &["overview"], &wide, Some(0.5)).await?;

    grow_to(most).await?;
    let setting = format!("{} rows", count(most));
    waits.measure(&COMMANDS[..1], &[], &setting, Some(1.05)).await?;
    waits.measure(&COMMANDS[1..], &PAGES, &setting, Some(3.0)).await?;
    drop(replicas);
    server.client.batch_execute("UPDATE pgfleet.lease SET expires_at = now()").await?;
    let down = format!("{} rows and every replica dead", count(most));
    waits.measure(&["status"], &["overview"], &down, Some(3.0)).await?;
    if size.has_slow_figures {
        measure_listing(&server, most, report).await?;
    }
    Ok(())
}

struct Waits<'a> {
    size: &'a Size,
    server: &'a Server,
    report: &'a mut Report,
}

impl Waits<'_> {
    async fn measure(
        &mut self,
        commands: &[&str],
        pages: &[&str],
        setting: &str,
        must: Option<f64>,
    ) -> Result<()> {
        for line in commands {
            let mut samples = Vec::new();
            for _ in 0..self.size.repetitions {
                let began = Instant::now();
                let output = self.server.command(line)?.output().await?;
                samples.push(began.elapsed().as_secs_f64());
                let has_answered = matches!(output.status.code(), Some(0 | 1));
                ensure!(has_answered && !output.stdout.is_empty(), "{line}: {output:?}");
            }
            self.add(format!("`pgfleet {line}`, {setting}"), samples, must)?;
        }
        let mut samples = vec![Vec::new(); pages.len()];
        for _ in 0..self.size.repetitions {
            // A new process has read nothing yet.
            let dashboard = Dashboard::start(self.server).await?;
            for (page, samples) in pages.iter().zip(&mut samples) {
                let began = Instant::now();
                dashboard.get(page).await?;
                samples.push(began.elapsed().as_secs_f64());
            }
        }
        let mut timed = pages.iter().zip(samples);
        timed.try_for_each(|(page, samples)| {
            self.add(format!("The page `{page}`, {setting}"), samples, must)
        })
    }

    fn add(&mut self, name: String, samples: Vec<f64>, must: Option<f64>) -> Result<()> {
        let figure = Figure::new(name, SECONDS, samples);
        self.report.add(match must {
            Some(must) => figure.at_most(must),
            None => figure,
        })
    }
}

async fn measure_browsers(size: &Size, server: &Server, report: &mut Report) -> Result<()> {
    let (dashboard, window) = (Dashboard::start(server).await?, size.busy_window * 6);
    let statements = async |browsers: u32| {
        server.take_statements().await?;
        try_join_all(
            (0..browsers).map(|nth| dashboard.watch(window / 10 * nth / browsers, window)),
        )
        .await?;
        let statements = server.take_statements().await?;
        // No replica sends such a statement.
        let is_a_read = |query: &str| query.starts_with("WITH answer");
        anyhow::Ok(
            statements
                .iter()
                .filter(|sent| is_a_read(&sent.query))
                .map(|sent| sent.calls)
                .sum::<i64>() as f64,
        )
    };
    let mut ratios = Vec::new();
    for _ in 0..size.repetitions {
        let one = statements(1).await?;
        ratios.push(statements(10).await? / one.max(1.0));
    }
    let name = "Reads for ten browsers on the overview, against one";
    report.add(Figure::new(name, Unit::Suffix("×"), ratios).at_most(1.25))
}

async fn measure_listing(server: &Server, rows: u64, report: &mut Report) -> Result<()> {
    let began = Instant::now();
    let mut child = server.command("workers --json")?.stdout(Stdio::piped()).spawn()?;
    let (pid, mut output) =
        (child.id().context("no process id")?, child.stdout.take().context("no output")?);
    let (mut peak, mut chunk, mut bytes) = (os::peak_mb(pid)?, vec![0; 1 << 16], 0);
    while let read @ 1.. = output.read(&mut chunk).await? {
        bytes += read as u64;
        peak = os::peak_mb(pid).unwrap_or(peak);
    }
    ensure!(child.wait().await?.success() && bytes > rows * 100, "the listing is not whole");
    let name = format!("`pgfleet workers --json`, {} rows", count(rows));
    report.add(Figure::new(name, SECONDS, [began.elapsed().as_secs_f64()]))?;
    report.add(Figure::new("Its peak memory", Unit::Suffix(" MB"), [peak]).at_most(100.0))
}

struct Dashboard {
    address: String,
    /// What logs in.
    cookie: String,
    _process: Child,
}

impl Dashboard {
    async fn start(server: &Server) -> Result<Self> {
        let mut process =
            server.command("ui --listen 127.0.0.1:0")?.stdout(Stdio::piped()).spawn()?;
        let line =
            BufReader::new(process.stdout.take().context("no output")?).lines().next_line().await?;
        let line = line.context("the dashboard did not start")?;
        let link = line.split_once("://").and_then(|(_, link)| link.split_once('/'));
        let (address, login) = link.context("no link")?;
        let mut dashboard =
            Self { address: address.into(), cookie: String::new(), _process: process };
        // The commit that is compared with may have no login.
        if let Some((_, cookie)) = dashboard.request(login).await?.split_once("set-cookie: ") {
            dashboard.cookie = cookie.split(';').next().unwrap_or_default().into();
        }
        Ok(dashboard)
    }

    async fn request(&self, page: &str) -> Result<String> {
        let mut stream = TcpStream::connect(&self.address).await?;
        let head =
            format!("GET /{page} HTTP/1.0\r\nHost: localhost\r\nCookie: {}\r\n\r\n", self.cookie);
        stream.write_all(head.as_bytes()).await?;
        let mut reply = String::new();
        stream.read_to_string(&mut reply).await?;
        Ok(reply)
    }

    async fn get(&self, page: &str) -> Result<String> {
        let reply = self.request(page).await?;
        ensure!(reply.starts_with("HTTP/1.0 200"), "{page}: {reply}");
        Ok(reply)
    }

    /// Opens the overview after `delay`, and fetches it again when it says, as its script does.
    async fn watch(&self, delay: Duration, window: Duration) -> Result<()> {
        let (end, mut wait) = (Instant::now() + window, delay);
        while Instant::now() + wait < end {
            sleep(wait).await;
            let page = self.get("overview").await?;
            let (_, rest) = page.split_once("data-refresh-in=\"").context("no time to refresh")?;
            wait = Duration::from_millis(rest.split('"').next().unwrap_or_default().parse()?);
        }
        sleep(end.saturating_duration_since(Instant::now())).await;
        Ok(())
    }
}
