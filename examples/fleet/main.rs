//! Three replica processes share a dozen rows. One is stopped and one is killed, and every row
//! carries on from where it was.
//!
//! `replica.rs` is the code that an app would write. This file runs the show and checks it.

mod account;
#[path = "../support/process.rs"]
mod process;
mod replica;
#[path = "../support/mod.rs"]
mod support;

use std::collections::BTreeSet;
use std::time::{Duration, Instant, SystemTime};

use pgfleet::deadpool_postgres::Object;
use pgfleet::{BoxError, Declare, Fleet};
use tokio::time::{sleep, timeout};

use self::account::{Account, Holding};
use self::process::{Process, Signal};
use self::replica::{CRASH_GRACE, KIND, News, Replica};
use self::support::Database;

const TENANTS: [&str; 12] = [
    "acme", "bolt", "cove", "dune", "echo", "fern", "gale", "halo", "iris", "jade", "kite", "lark",
];

/// Only a run that has gone wrong waits this long for a step.
const PATIENCE: Duration = Duration::from_secs(60);

const TIME_TO_READ: Duration = Duration::from_secs(2);

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    if let Some(replica) = process::role::<Replica>()? {
        return replica.run().await;
    }
    let db = Database::open("fleet")?;
    // With no kinds registered, a fleet only sends control messages.
    let control = Fleet::builder(&db.url).schema(&db.schema).start().await?;
    let rows = TENANTS.map(|key| Declare::new(KIND, key).poll_rate(Duration::from_millis(250)));
    control.send(Declare::many(rows)).await?;
    let sql = control.pool().get().await?;
    let ledger = "CREATE TABLE ledger (key text, n bigint, token bigint)";
    sql.batch_execute(&format!("SET search_path = {}; {ledger}", db.schema)).await?;

    let show = Show {
        db: &db,
        sql,
        account: Account::new(),
        replicas: Vec::new(),
        backed_off: BTreeSet::new(),
    };
    tokio::select! {
        outcome = show.run() => outcome?,
        _ = tokio::signal::ctrl_c() => return Err("interrupted".into()),
    }
    Ok(control.shutdown().await?)
}

struct Show<'a> {
    db: &'a Database,
    sql: Object,
    account: Account,
    replicas: Vec<(&'static str, Process<News>)>,
    /// The replicas whose decline streak has reached 4, and so a wait of 8 s.
    backed_off: BTreeSet<&'static str>,
}

impl Show<'_> {
    async fn run(mut self) -> Result<(), BoxError> {
        println!("Twelve rows, one for each tenant, count upwards in fenced transactions.");
        println!(
            "Leases last the default 30s, with a crash_grace of {CRASH_GRACE:?}. To keep this short, rebalancing is quicker.\n"
        );

        self.account.scene("1. The first replica claims every row.");
        self.start("web-1")?;
        self.until_each_holds(12).await?;

        self.account.scene("2. Two more join. They are declined and back off, then get a share.");
        self.start("web-2")?;
        self.start("web-3")?;
        self.until("the backoff to climb", async |show| Ok(show.backed_off.len() >= 2)).await?;
        self.account.hide_declines();
        self.until_each_holds(4).await?;

        self.account.scene("3. web-1 gets SIGTERM. Its rows move at once, whatever the backoff.");
        self.take_down(Signal::TERM, "SIGTERM").await?;

        self.account.scene(
            "4. web-2 gets SIGKILL. Postgres sees its session close, so its rows move early.",
        );
        self.take_down(Signal::KILL, "SIGKILL").await?;

        self.account.scene("5. Every row went on from its checkpoint.");
        self.audit().await
    }

    fn start(&mut self, name: &'static str) -> Result<(), BoxError> {
        let (url, schema) = (self.db.url.clone(), self.db.schema.clone());
        let command = process::again(&Replica { url, schema, name: name.into() })?;
        self.replicas.push((name, Process::spawn(command)?));
        Ok(())
    }

    /// Signals the oldest replica, and follows its rows to the others.
    async fn take_down(&mut self, signal: Signal, signal_name: &str) -> Result<(), BoxError> {
        sleep(TIME_TO_READ).await;
        let sent: SystemTime = self.sql.query_one("SELECT clock_timestamp()", &[]).await?.get(0);
        let (name, mut process) = self.replicas.remove(0);
        process.signal(signal)?;
        let exit = timeout(PATIENCE, process.exit()).await??;
        while let Some(news) = process.hear().await {
            self.account.note(name, news);
        }
        self.account.flush();
        self.account.ended(name, exit);
        if signal == Signal::TERM && !exit.success() {
            return Err(format!("{name} did not shut down cleanly").into());
        }
        self.until_each_holds(TENANTS.len() / self.replicas.len()).await?;

        let moves = "
            SELECT string_agg(key, ' ' ORDER BY key), next.replica, max(next.at)
            FROM history gone, LATERAL (
                SELECT replica, at FROM history
                WHERE key = gone.key AND token > gone.token ORDER BY at LIMIT 1) AS next
            WHERE gone.replica = $1 AND gone.event <> 'claimed' AND gone.at > $2
            GROUP BY next.replica ORDER BY next.replica";
        for row in self.sql.query(moves, &[&name, &sent]).await? {
            let took = row.get::<_, SystemTime>(2).duration_since(sent)?;
            self.account.handoff(row.get(0), name, row.get(1), took, signal_name);
        }
        println!();
        Ok(())
    }

    /// Waits until each replica holds so many rows and has counted on them, and shows that.
    async fn until_each_holds(&mut self, rows: usize) -> Result<(), BoxError> {
        let mut holdings = Vec::new();
        self.until(&format!("each replica to run {rows} rows"), async |show| {
            holdings = show.holdings().await?;
            Ok(holdings.iter().all(|holding| holding.rows.len() == rows))
        })
        .await?;
        self.account.board(&holdings);
        Ok(())
    }

    async fn holdings(&self) -> Result<Vec<Holding>, BoxError> {
        let counts = "SELECT key, max(n) FROM instance JOIN ledger USING (key, token)
                      WHERE replica = $1 GROUP BY key ORDER BY key";
        let mut holdings = Vec::new();
        for &(replica, _) in &self.replicas {
            let rows = self.sql.query(counts, &[&replica]).await?;
            let rows = rows.iter().map(|row| (row.get(0), row.get(1))).collect();
            holdings.push(Holding { replica, rows });
        }
        Ok(holdings)
    }

    /// Prints the replicas' news until `done` says so.
    async fn until(
        &mut self,
        what: &str,
        mut done: impl AsyncFnMut(&Self) -> Result<bool, BoxError>,
    ) -> Result<(), BoxError> {
        let deadline = Instant::now() + PATIENCE;
        while Instant::now() < deadline {
            let finished = done(self).await?;
            sleep(Duration::from_millis(100)).await;
            for (name, process) in &mut self.replicas {
                while let Ok(news) = timeout(Duration::from_millis(2), process.hear()).await {
                    let news = news.ok_or_else(|| format!("{name} ended by itself"))?;
                    if let News::Declined { streak: 4.., .. } = news {
                        self.backed_off.insert(name);
                    }
                    self.account.note(name, news);
                }
            }
            self.account.flush();
            if finished {
                return Ok(());
            }
        }
        Err(format!("waited {PATIENCE:?} for {what}").into())
    }

    async fn audit(mut self) -> Result<(), BoxError> {
        for (_, process) in &mut self.replicas {
            process.signal(Signal::TERM)?;
            timeout(PATIENCE, process.exit()).await??;
        }
        let totals = "
            SELECT sum(entries)::bigint, sum(claims)::bigint,
                   sum(highest - numbers)::bigint, sum(entries - numbers)::bigint
            FROM (SELECT count(*) AS entries, count(DISTINCT token) AS claims,
                         max(n) AS highest, count(DISTINCT n) AS numbers
                  FROM ledger GROUP BY key) AS rows";
        let totals = self.sql.query_one(totals, &[]).await?;
        let [entries, claims, gaps, duplicates] = [0, 1, 2, 3].map(|i| totals.get::<_, i64>(i));
        println!("{entries} entries under {claims} claims: {gaps} gaps, {duplicates} duplicates.");
        if gaps + duplicates > 0 {
            return Err("the ledger is wrong".into());
        }
        Ok(())
    }
}
