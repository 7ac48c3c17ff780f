//! Which rows each cursor owes, the checks against what it delivered, and the operator who gets a
//! stopped cursor going again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;

use super::world::{NOT_NOW, World};
use crate::cursors::*;
use crate::support::fleet::status;

type Tags = BTreeSet<i64>;

/// After this many passes a cursor has looked for rows that came with an old transaction id.
const PASSES_TO_NOTICE: u32 = 24;
/// One whose record has many gaps takes longer, but also looks when it starts.
const PASSES_TO_RESTART: u32 = 50;
/// After this many, a row that it has not delivered counts as skipped.
const MOST_PASSES: u32 = 1000;

const NEW_XID: &str = "pg_current_xact_id()";

/// The shards of one cursor have one name, and owe its rows together.
#[derive(Default)]
pub struct Ledger {
    /// The tenant of each row that has been in the table, unless the app or pruning took it out.
    rows: BTreeMap<i64, String>,
    cursors: BTreeMap<&'static str, Account>,
    /// A tag for each time that the operator agreed to have its row again, such as by giving it a
    /// new transaction id.
    may_repeat: Vec<i64>,
}

#[derive(Default)]
struct Account {
    tenant: Option<&'static str>,
    /// The operator has told the cursor to do without the rows up to this tag.
    excused_up_to: i64,
    /// Rows that had left the table when the cursor began.
    gone: Tags,
}

/// How much a run has checked, to show that it is not vacuous.
#[derive(Debug, Default)]
pub struct Tally {
    pub delivered: usize,
    pub pruned: usize,
    pub stops: usize,
    /// Stops that it took a cleared checkpoint to end.
    pub fresh_starts: usize,
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.delivered += other.delivered;
        self.pruned += other.pruned;
        self.stops += other.stops;
        self.fresh_starts += other.fresh_starts;
    }
}

impl Ledger {
    pub fn has(&self, name: &str) -> bool {
        self.cursors.contains_key(name)
    }

    pub fn set_filter(&mut self, name: &'static str, tenant: Option<&'static str>) {
        self.cursors.entry(name).or_default().tenant = tenant;
    }

    pub fn forget(&mut self, tags: &Tags) {
        self.rows.retain(|tag, _| !tags.contains(tag));
    }
}

impl World<'_> {
    /// Adds the table's rows to the ledger, and returns their tags.
    pub async fn note_rows(&mut self) -> Tags {
        let rows = self.sql.query("SELECT tag, tenant FROM event", &[]).await.unwrap();
        self.ledger.rows.extend(rows.iter().map(|row| (row.get(0), row.get(1))));
        rows.iter().map(|row| row.get(0)).collect()
    }

    /// Checks that no row has come twice, and returns the rows that each cursor still owes.
    async fn owed(&self) -> BTreeMap<&'static str, Tags> {
        let mut owed = BTreeMap::new();
        for (&name, Account { tenant, excused_up_to, gone }) in &self.ledger.cursors {
            let select = format!("SELECT ARRAY(SELECT tag FROM delivery WHERE name = '{name}')");
            let (mut tags, mut delivered) =
                (value::<Vec<i64>>(&self.sql, &select).await, Tags::new());
            tags.retain(|&tag| !delivered.insert(tag));
            for allowed in &self.ledger.may_repeat {
                tags.iter().position(|tag| tag == allowed).map(|at| tags.remove(at));
            }
            assert!(tags.is_empty(), "{name} delivered the rows {tags:?} twice");
            let rows = self.ledger.rows.range(excused_up_to + 1..);
            let own = rows.filter(|(_, of)| tenant.is_none_or(|tenant| tenant == *of));
            let own: Tags = own.map(|(&tag, _)| tag).collect();
            owed.insert(name, &(&own - &delivered) - gone);
        }
        owed.retain(|_, tags| !tags.is_empty());
        owed
    }

    pub async fn check_pruned(&mut self, deleted: &Tags) {
        for (name, owed) in self.owed().await {
            let lost = &owed & deleted;
            assert!(lost.is_empty(), "the rows {lost:?} were pruned before {name} had them");
        }
        self.ledger.forget(deleted);
        self.tally.pruned += deleted.len();
    }

    /// Notes that the cursor owes the rows that are in the table, or only those that come later.
    pub async fn begin_anew(&mut self, name: &str, start: Start) {
        let here = self.note_rows().await;
        let last_tag = "SELECT coalesce(pg_sequence_last_value('tag'), 0)";
        let account = self.ledger.cursors.get_mut(name).unwrap();
        account.gone = self.ledger.rows.keys().copied().filter(|tag| !here.contains(tag)).collect();
        account.excused_up_to =
            if start == Start::Present { value(&self.sql, last_tag).await } else { 0 };
    }

    /// Lets every cursor run until it has delivered all that it owes. Wherever one stops, the
    /// operator tries the error's remedy, then accepts the table, and then clears the checkpoint.
    pub async fn settle(&mut self) {
        self.batches.store(i64::MAX, Relaxed);
        let mut tries = BTreeMap::<String, u32>::new();
        while let Some((key, error)) = self.run_until_done_or_stopped().await {
            println!("seed {}: {key} stopped: {error}", self.plan.seed);
            assert!(!self.plan.is_ordinary, "{key} stopped on an ordinary table: {error}");
            self.commit_all().await;
            let name = key.split('/').next().unwrap();
            let has_remedy = error.contains(NEW_XID) || error.contains("run: ");
            let tried = tries.entry(key.clone()).or_insert(u32::from(!has_remedy));
            *tried += 1;
            self.tally.stops += usize::from(*tried == 1 + u32::from(!has_remedy));
            match tried {
                1 => self.follow_remedy(name, &error).await,
                2 => {
                    let accepted =
                        "(SELECT value - 'table' - 'ids_went_back' FROM pgfleet.checkpoint c
                                     WHERE c.key = worker.key)";
                    if error.contains("perhaps for the second time") {
                        self.ledger.may_repeat.extend(self.ledger.rows.keys());
                    }
                    set_checkpoint(&self.sql, &key, accepted).await;
                    self.begin_anew(name, Start::Present).await;
                }
                3 => self.clear(name).await,
                _ => panic!("nothing gets {key} going again: {error}"),
            }
        }
    }

    /// Does what the error says will deliver the rows, as an operator who knows which ones are owed.
    async fn follow_remedy(&mut self, name: &str, error: &str) {
        if error.contains(NEW_XID) {
            let owed = Vec::from_iter(self.owed().await.remove(name).unwrap_or_default());
            let renew = "UPDATE event SET xid = pg_current_xact_id() WHERE tag = ANY ($1)";
            self.sql.execute(renew, &[&owed]).await.unwrap();
            self.ledger.may_repeat.extend(owed);
        } else {
            self.run(statement_in(error)).await;
        }
    }

    async fn clear(&mut self, name: &str) {
        let these = format!("split_part(key, '/', 1) = '{name}' AND kind = 'follow'");
        self.run(&format!("UPDATE pgfleet.worker SET suspended = true WHERE {these}")).await;
        let clear = format!(
            "SELECT pgfleet.set_checkpoint(kind, key, NULL) FROM pgfleet.worker WHERE {these};
             DELETE FROM delivery WHERE name = '{name}'"
        );
        let cleared = async || self.sql.batch_execute(&clear).await;
        eventually("the checkpoints to be cleared", cleared, Result::is_ok).await.unwrap();
        self.begin_anew(name, Start::Beginning).await;
        let start = format!("UPDATE pgfleet.worker SET config = config - 'start' WHERE {these}");
        self.run(&start).await;
        self.tally.fresh_starts += 1;
    }

    /// Returns the key and the error of a cursor that has stopped, if there is one.
    async fn run_until_done_or_stopped(&mut self) -> Option<(String, String)> {
        self.run("UPDATE pgfleet.worker SET suspended = false WHERE suspended").await;
        self.note_rows().await;
        let least = if self.plan.is_ordinary { 2 } else { PASSES_TO_NOTICE };
        for passes in 1..=MOST_PASSES {
            if passes == PASSES_TO_RESTART {
                self.restart().await;
            }
            let failing = self.one_more_pass().await;
            if passes < least {
                continue;
            }
            let Some(key) = failing else {
                if self.owed().await.is_empty() {
                    return None;
                }
                continue;
            };
            let look = format!("SELECT last_error FROM pgfleet.worker_state WHERE key = '{key}'");
            let error = value::<Option<String>>(&self.sql, &look).await;
            if let Some(error) =
                error.filter(|error| passes >= PASSES_TO_NOTICE && !error.starts_with(NOT_NOW))
            {
                return Some((key, error));
            }
        }
        panic!("these rows were skipped in silence: {:?}", self.owed().await);
    }

    /// Wakes every cursor, and waits until each has begun another pass. Returns the key of one that
    /// has failed several times in a row.
    async fn one_more_pass(&self) -> Option<String> {
        let wake = "SELECT pgfleet.wake(kind, key) FROM pgfleet.worker WHERE kind = 'follow'";
        let before = status(&self.fleet).await.instances;
        let rows = self.sql.execute(wake, &[]).await.unwrap() as usize;
        let has_gone_on = |now: &pgfleet::InstanceStatus| {
            let before = before.iter().find(|before| before.token == now.token);
            !now.stopping && now.ticks > before.map_or(0, |before| before.ticks)
        };
        let instances = async || status(&self.fleet).await.instances;
        let all = |now: &Vec<_>| now.len() == rows && now.iter().all(has_gone_on);
        let now = eventually("another pass of each cursor", instances, all).await;
        now.into_iter().find(|instance| instance.failures > 0).map(|instance| instance.key)
    }

    /// Nothing may be left over, or come again once the cursors open the table anew.
    pub async fn finish(&mut self) {
        self.commit_all().await;
        self.settle().await;
        self.restart().await;
        self.take(super::steps::Step::Insert(6)).await;
        self.settle().await;
        for key in
            value::<Vec<String>>(&self.sql, "SELECT array_agg(key) FROM pgfleet.checkpoint").await
        {
            eventually_eq(&format!("the lag of {key}"), async || lag(&self.sql, &key).await, 0)
                .await;
        }
        self.owed().await;
        if self.plan.is_ordinary {
            // A change to the table can fail the pass that it meets, which is no stop.
            let errors = format!(
                "SELECT max(error) FROM pgfleet.run WHERE NOT starts_with(error, '{NOT_NOW}') AND error !~ 'deadlock|rewritten'"
            );
            assert_eq!(value::<Option<String>>(&self.sql, &errors).await, None, "a cursor failed");
        }
        let count = value::<i64>(&self.sql, "SELECT count(*) FROM delivery").await;
        self.tally.delivered += count as usize;
    }
}
