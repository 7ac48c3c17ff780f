//! One seed's database, replica and open transactions, and how each step changes them.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU32, Ordering::Relaxed};

use pgfleet::cursor::Passed;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::time::timeout;
use tokio_postgres::error::SqlState;

use super::checks::{Ledger, Tally};
use super::steps::{ACCOUNTS, Plan, Shape, Step, TENANTS};
use crate::cursors::*;
use crate::support::backup::Dump;

/// The handlers' own error, which is no stop.
pub const NOT_NOW: &str = "not now";

/// A row's `tag` says which row it is, whatever becomes of its id and its transaction id.
const COLUMNS: &str = "
    id bigint NOT NULL DEFAULT nextval('event_id'), xid xid8 NOT NULL DEFAULT pg_current_xact_id(),
    tag bigint NOT NULL DEFAULT nextval('tag'), tenant text, account text, part integer, note integer";

pub struct World<'a> {
    pub plan: &'a Plan,
    pub sql: Client,
    pub fleet: Fleet,
    pub ledger: Ledger,
    pub tally: Tally,
    /// How many more batches the handlers take.
    pub batches: Arc<AtomicI64>,
    clusters: &'a [TestDb; 2],
    cluster: usize,
    url: String,
    rng: StdRng,
    open: VecDeque<Client>,
    /// Whether an open transaction holds a lock on the table's list of parts.
    is_attaching: bool,
    /// The numbers of the tables `part_N` that belong to the followed table, and of those outside.
    inside: Vec<u32>,
    outside: Vec<u32>,
    /// Those of the tables `former_N`, which had the followed table's name.
    former: Vec<u32>,
    parts: u32,
    account_is_uuid: bool,
    asked: Option<Passed>,
}

#[derive(Deserialize)]
struct Tagged {
    tag: i64,
}

async fn run_replica(url: &str, batches: &Arc<AtomicI64>) -> Fleet {
    let batches = batches.clone();
    let worker = cursor::worker(move |batch: Batch<Tagged>| {
        let is_allowed = batches.fetch_sub(1, Relaxed) > 0;
        async move {
            let tags: Vec<_> = batch.rows().iter().map(|row| row.tag).collect();
            let insert = "INSERT INTO delivery SELECT split_part($1, '/', 1), unnest($2::bigint[])";
            batch.transaction().await?.execute(insert, &[&batch.key(), &tags]).await?;
            if is_allowed { Ok(()) } else { Err(NOT_NOW.into()) }
        }
    });
    replica(url, "a", LONG).worker(eager("follow"), worker).start().await.unwrap()
}

async fn new_database(cluster: &TestDb) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let name = format!("seed_{}", NEXT.fetch_add(1, Relaxed));
    cluster.client().await.batch_execute(&format!("CREATE DATABASE {name}")).await.unwrap();
    format!("{}/{name}", cluster.url().rsplit_once('/').unwrap().0)
}

async fn drop_database(cluster: &TestDb, url: &str) {
    let drop = format!("DROP DATABASE {} WITH (FORCE)", url.rsplit_once('/').unwrap().1);
    cluster.client().await.batch_execute(&drop).await.unwrap();
}

/// In upper case, which the type `uuid` does not keep.
fn account(number: Option<u32>) -> String {
    number.map_or("NULL".to_owned(), |n| format!("'ABCDEF00-0000-0000-0000-{n:012}'"))
}

impl<'a> World<'a> {
    pub async fn new(plan: &'a Plan, clusters: &'a [TestDb; 2]) -> Self {
        let cluster = (plan.seed / 3 % 2) as usize;
        let url = new_database(&clusters[cluster]).await;
        let sql = connect(&url).await;
        let (options, first_parts) = match plan.shape {
            Shape::Partitioned => (
                "PARTITION BY LIST (part)",
                "CREATE TABLE part_0 PARTITION OF event FOR VALUES IN (0);
                 CREATE TABLE part_1 PARTITION OF event FOR VALUES IN (1)",
            ),
            _ => ("", ""),
        };
        let create = format!(
            "CREATE SEQUENCE event_id CACHE {}; CREATE SEQUENCE tag;
             CREATE TABLE delivery (name text, tag bigint);
             CREATE TABLE event ({COLUMNS}) {options};
             CREATE INDEX ON event (id); CREATE INDEX ON event (xid); {first_parts}",
            plan.id_cache
        );
        sql.batch_execute(&create).await.unwrap();
        let batches = Arc::new(AtomicI64::new(i64::MAX));
        let mut world = Self {
            fleet: run_replica(&url, &batches).await,
            ledger: Ledger::default(),
            tally: Tally::default(),
            rng: StdRng::seed_from_u64(plan.seed),
            open: VecDeque::new(),
            is_attaching: false,
            inside: Vec::new(),
            outside: Vec::new(),
            former: Vec::new(),
            parts: 1,
            account_is_uuid: false,
            asked: None,
            plan,
            sql,
            batches,
            clusters,
            cluster,
            url,
        };
        world.follow("all", None).await;
        world.follow("filtered", Some("a")).await;
        world.ledger.set_filter("shard", None);
        let shards = world.cursor().shards("follow", "shard", "account", 2);
        world.fleet.send(Declare::many(shards.map(|row| row.poll_rate(FAST)))).await.unwrap();
        world
    }

    pub async fn end(self) -> Tally {
        self.fleet.shutdown().await.unwrap();
        drop_database(&self.clusters[self.cluster], &self.url).await;
        self.tally
    }

    fn cursor(&self) -> Cursor {
        Cursor::new("event").batch_size(if self.plan.has_many_rows() { 60 } else { 3 })
    }

    async fn follow(&mut self, name: &'static str, tenant: Option<&'static str>) {
        let filtered =
            tenant.iter().fold(self.cursor(), |all, tenant| all.filter("tenant", tenant));
        declare(&self.fleet, name, filtered).await;
        self.ledger.set_filter(name, tenant);
    }

    /// A statement that inserts random rows into the table with this number, or the followed one.
    fn insert(&mut self, outside: Option<u32>, rows: u32) -> String {
        let parts = [&[0, 1], &self.inside[..]].concat();
        let mut part = || parts[self.rng.random_range(0..parts.len())];
        let parts: Vec<_> = (0..rows).map(|_| outside.unwrap_or_else(&mut part)).collect();
        // A child gets no rows through its parent.
        let child =
            Some(parts[0]).filter(|part| self.plan.shape == Shape::WithChildren && *part > 1);
        let table = outside.or(child).map_or("event".to_owned(), |n| format!("part_{n}"));
        let row = |part: &u32| {
            let tenant = TENANTS[self.rng.random_range(0..TENANTS.len())];
            let number = Some(self.rng.random_range(0..=ACCOUNTS)).filter(|&n| n < ACCOUNTS);
            format!("('{tenant}', {}, {part})", account(number))
        };
        let rows: Vec<_> = parts.iter().map(row).collect();
        format!("INSERT INTO {table} (tenant, account, part) VALUES {}", rows.join(", "))
    }

    /// Runs statements in one transaction, again if they deadlock with a cursor.
    pub async fn run(&self, statements: &str) {
        while let Err(error) = self.sql.batch_execute(statements).await {
            assert_eq!(
                error.code(),
                Some(&SqlState::T_R_DEADLOCK_DETECTED),
                "{statements}: {error:?}"
            );
        }
    }

    async fn begin(&mut self, statements: &str, in_savepoint: bool, stays_open: bool) {
        let client = connect(&self.url).await;
        let savepoint = if in_savepoint { "SAVEPOINT nested;" } else { "" };
        let end = if stays_open { "" } else { "COMMIT" };
        client.batch_execute(&format!("BEGIN; {savepoint} {statements}; {end}")).await.unwrap();
        self.open.extend(stays_open.then_some(client));
    }

    pub async fn commit_all(&mut self) {
        for client in self.open.drain(..) {
            client.batch_execute("COMMIT").await.unwrap();
        }
        self.is_attaching = false;
    }

    /// For statements that would wait for the open transactions.
    async fn alter(&mut self, statements: &str) {
        self.commit_all().await;
        self.run(&format!("LOCK TABLE event; {statements}")).await;
    }

    /// Changes a column's type in the followed table and in those outside.
    async fn change_type(&mut self, column: &str, to: &str) {
        let outside = self.outside.iter().map(|n| format!("part_{n}"));
        let former = self.former.iter().map(|n| format!("former_{n}"));
        let tables = outside.chain(former).chain(["event".to_owned()]);
        let change =
            |table| format!("ALTER TABLE {table} ALTER {column} TYPE {to} USING {column}::{to};");
        self.alter(&tables.map(change).collect::<String>()).await;
    }

    async fn new_table_outside(&mut self) -> u32 {
        self.parts += 1;
        let n = self.parts;
        self.run(&format!("CREATE TABLE part_{n} (LIKE event INCLUDING ALL)")).await;
        n
    }

    async fn attach(&mut self, n: u32, in_savepoint: bool, stays_open: bool) {
        if self.is_attaching {
            self.commit_all().await;
        }
        let attach = match self.plan.shape {
            Shape::Partitioned => {
                format!("ALTER TABLE event ATTACH PARTITION part_{n} FOR VALUES IN ({n})")
            }
            _ => format!("ALTER TABLE part_{n} INHERIT event"),
        };
        self.begin(&attach, in_savepoint, stays_open).await;
        // One that may yet be rolled back gets no further rows.
        self.inside.extend((!stays_open).then_some(n));
        self.is_attaching = stays_open;
    }

    pub async fn restart(&mut self) {
        self.fleet.shutdown().await.unwrap();
        self.fleet = run_replica(&self.url, &self.batches).await;
    }

    async fn restore(&mut self, elsewhere: bool) {
        self.commit_all().await;
        self.fleet.shutdown().await.unwrap();
        let dump = Dump::of(&self.clusters[self.cluster], &["--dbname", &self.url]).await;
        drop_database(&self.clusters[self.cluster], &self.url).await;
        self.cluster ^= usize::from(elsewhere);
        self.url = new_database(&self.clusters[self.cluster]).await;
        let options = ["--single-transaction", "--dbname", &self.url];
        dump.restore(&self.clusters[self.cluster], &options).await;
        (self.sql, self.asked) = (connect(&self.url).await, None);
        self.fleet = run_replica(&self.url, &self.batches).await;
    }

    async fn reshard(&mut self, by: &str, of: u32) {
        let mut client = connect(&self.url).await;
        let mut job = pin!(cursor::reshard(&mut client, "pgfleet", "follow", "shard", by, of));
        let outcome = match timeout(Duration::from_secs(1), &mut job).await {
            Ok(outcome) => outcome,
            // It may be waiting for the open transactions.
            Err(_) => tokio::join!(job, self.commit_all()).0,
        };
        if let Err(error) = outcome {
            let may_refuse =
                !self.plan.is_ordinary || error.to_string().contains("yet to catch up");
            assert!(may_refuse && matches!(error, pgfleet::Error::Invalid(_)), "{error}");
        }
    }

    async fn ask(&self) -> Option<Passed> {
        let passed = cursor::passed(&self.sql, "pgfleet", "event").await;
        passed.map_err(|error| self.may_refuse(&error)).ok()
    }

    fn may_refuse(&self, error: &pgfleet::Error) {
        let is_refusal = matches!(error, pgfleet::Error::Invalid(_));
        assert!(is_refusal && !self.plan.is_ordinary, "pruning failed: {error}");
    }

    async fn prune(&mut self, by_condition: bool) {
        let asked = match self.asked.take() {
            None => self.ask().await,
            earlier => earlier,
        };
        let Some(passed) = asked else { return };
        let before = self.note_rows().await;
        if by_condition {
            let delete = format!("DELETE FROM event WHERE {}", passed.condition());
            self.sql.execute(&delete, &[passed.parameter()]).await.unwrap();
        } else if let Err(error) = passed.delete(&self.sql).await {
            self.may_refuse(&error);
        }
        let deleted = &before - &self.note_rows().await;
        self.check_pruned(&deleted).await;
    }

    /// For the app's own ways to take rows out of the table, after which they are not owed.
    async fn take_out(&mut self, statement: &str) {
        self.commit_all().await;
        let before = self.note_rows().await;
        self.alter(statement).await;
        let gone = &before - &self.note_rows().await;
        self.ledger.forget(&gone);
    }

    pub async fn take(&mut self, step: Step) {
        let has_parts = self.plan.shape != Shape::Plain;
        match step {
            Step::Insert(rows) => {
                let insert = self.insert(None, rows);
                self.run(&insert).await;
            }
            Step::RollBack(rows) => {
                let insert = self.insert(None, rows);
                self.run(&format!("BEGIN; {insert}; ROLLBACK")).await;
            }
            Step::Begin { in_savepoint } => {
                let insert = self.insert(None, 3);
                self.begin(&insert, in_savepoint, true).await;
            }
            Step::End { oldest, commits } => {
                if let Some(client) =
                    if oldest { self.open.pop_front() } else { self.open.pop_back() }
                {
                    client
                        .batch_execute(if commits { "COMMIT" } else { "ROLLBACK" })
                        .await
                        .unwrap();
                }
            }
            Step::Update(n) => {
                self.run(&format!("UPDATE event SET note = 1, part = tag % 2 WHERE tag % 3 = {n}"))
                    .await;
            }
            Step::Delete(n) => {
                self.take_out(&format!("DELETE FROM event WHERE tag % 7 = {n}")).await
            }
            Step::UseTransactionIds(count) => use_transaction_ids(&self.sql, count).await,
            Step::Rewrite => {
                self.change_type("note", "bigint").await;
                self.change_type("note", "integer").await;
            }
            Step::AddEmptyPart if has_parts => {
                let n = self.new_table_outside().await;
                self.attach(n, false, false).await;
            }
            Step::DetachPart if !self.inside.is_empty() => {
                let n = self.inside.remove(0);
                let detach = match self.plan.shape {
                    Shape::Partitioned => format!("ALTER TABLE event DETACH PARTITION part_{n}"),
                    _ => format!("ALTER TABLE part_{n} NO INHERIT event"),
                };
                self.take_out(&detach).await;
                self.outside.push(n);
            }
            Step::Suspend(key) => {
                self.run(&format!(
                    "UPDATE pgfleet.worker SET suspended = true WHERE key = '{key}'"
                ))
                .await;
            }
            Step::FailAfter(batches) => self.batches.store(batches, Relaxed),
            Step::Restart => self.restart().await,
            Step::Reshard { by, of } => self.reshard(by, of).await,
            Step::DeclareAnother { from_present } if !self.ledger.has("another") => {
                let start = if from_present { Start::Present } else { Start::Beginning };
                declare(&self.fleet, "another", self.cursor().start(start)).await;
                self.ledger.set_filter("another", None);
                self.begin_anew("another", start).await;
            }
            Step::Restore { elsewhere } => self.restore(elsewhere).await,
            Step::Ask => self.asked = self.ask().await,
            Step::Prune { by_condition } => self.prune(by_condition).await,
            Step::Settle => self.settle().await,

            Step::Stage(rows) => {
                let n = self.new_table_outside().await;
                let insert = self.insert(Some(n), rows);
                self.run(&insert).await;
                self.outside.push(n);
            }
            Step::Import { new_ids, stays_open } if !self.outside.is_empty() => {
                let (n, kept) = (self.outside.remove(0), if new_ids { "" } else { "id, tag," });
                let columns = format!("{kept} xid, tenant, account");
                let import = format!(
                    "INSERT INTO event ({columns}, part) SELECT {columns}, 0 FROM part_{n}"
                );
                self.begin(&import, false, stays_open).await;
            }
            Step::Attach { in_savepoint, stays_open } if has_parts && !self.outside.is_empty() => {
                let n = self.outside.remove(0);
                self.attach(n, in_savepoint, stays_open).await;
            }
            Step::Copy(n) => {
                let columns = "xid, tenant, account, part";
                self.run(&format!(
                    "INSERT INTO event ({columns}) SELECT {columns} FROM event WHERE tag % 5 = {n}"
                ))
                .await;
            }
            Step::InsertWithXid(offset) => {
                let xid = format!("(pg_current_xact_id()::text::bigint + {offset})::text::xid8");
                self.run(&format!("INSERT INTO event (xid, tenant, part) VALUES ({xid}, 'a', 0)"))
                    .await;
            }
            Step::ChangeShardType => {
                self.account_is_uuid ^= true;
                self.change_type("account", if self.account_is_uuid { "uuid" } else { "text" })
                    .await;
                self.asked = None;
            }
            Step::ChangeAccount { from, to } => {
                let (from, to) = (account(Some(from)), account(to));
                self.run(&format!("UPDATE event SET account = {to} WHERE account = {from}")).await;
            }
            Step::ChangeFilter(tenant) => self.follow("filtered", tenant).await,
            Step::Swap { copies } if !has_parts => {
                self.commit_all().await;
                self.note_rows().await;
                let n = self.new_table_outside().await;
                self.former.push(n);
                self.alter(&format!(
                    "INSERT INTO part_{n} SELECT * FROM event WHERE {copies};
                     ALTER TABLE event RENAME TO former_{n}; ALTER TABLE part_{n} RENAME TO event"
                ))
                .await;
            }
            // The table has no part for it, or there is nothing to bring in.
            _ => {}
        }
    }
}
