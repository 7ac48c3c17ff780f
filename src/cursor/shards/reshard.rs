//! Changing the number of a cursor's shards: its rows are stopped, and replaced in one transaction.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use tokio_postgres::{Client, IsolationLevel};

use super::handover::Handover;
use super::shard::Shard;
use crate::Error;
use crate::cursor::progress::declared::{Declared, query, value};
use crate::pg::{Params, quote, translate};

/// The `suspended_reason` of the rows that wait to be replaced.
const REASON: &str = "resharding";

/// How long the old shards get to stop. It is longer than the default lease.
const PATIENCE: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_millis(100);

/// Splits the cursor `name` of `kind` into `of` shards by the column `by`, with no row lost or
/// delivered twice. `schema` is the fleet's, and `client` needs a replica's grants.
///
/// The cursor is the rows `name/0`, `name/1` and so on, as [`Cursor::shards`](crate::cursor::Cursor::shards)
/// declares them, or the unsharded row `name`. They are suspended, and once they have stopped, the
/// new shards replace them and go on from where each had come to. If `by` stays the same, the rows
/// with one value of it stay in order. It needs no replica to be up, and no backlog to be drained.
///
/// It returns whether it changed anything. If there is no such cursor or it already has these
/// shards, it does nothing, so every replica can call it before it declares them.
///
/// If the old shards have not stopped within a minute, they are resumed and it fails. If the future
/// is dropped or the connection breaks, they may stay suspended, with the reason `resharding`, until it is
/// called again.
///
/// ```no_run
/// # use pgfleet::{BoxError, Declare, cursor::{self, Cursor}};
/// # async fn run(fleet: pgfleet::Fleet) -> Result<(), BoxError> {
/// let mut client = fleet.pool().get().await?;
/// cursor::reshard(&mut client, fleet.schema(), "project", "balances", "account", 8).await?;
/// let shards = Cursor::new("event").shards("project", "balances", "account", 8);
/// fleet.send(Declare::many(shards)).await?;
/// # Ok(()) }
/// ```
///
/// A replica that calls this at its start sets the number of shards to the one in its own code. So an old replica that
/// restarts during a deploy changes them back. That is safe, but pauses the cursor each time. To avoid it, reshard from
/// the deploy instead.
///
/// - It works while shards are failing, and replaces them all in one transaction.
/// - A new shard copies the settings of the old shard with the same key, or of the first old shard if there is none. If
///   an old shard was suspended, the new ones all are.
/// - If you change the column `by`, each row is still delivered once, but the order can break during the change. A row
///   that was waiting in one old shard may come after a later row with the same value in the new column, which another
///   old shard had already delivered.
/// - It refuses if one of the old shards has been removed. If `Declare::exactly` has retired some, declare the old
///   shards again first. After a restore, or a checkpoint that was set by hand, it may ask you to let them catch up.
/// - For keys of another form, such as `ledger-0`, give what comes before the index as the name: `ledger-`.
/// - Splitting a cursor is one-way: an `of` of 1 leaves one shard. If an older version of your app declares the
///   unsharded row again, that row fails and delivers nothing. Remove it, because until then it holds up this function
///   and [`passed`](crate::cursor::passed).
pub async fn reshard(
    client: &mut Client,
    schema: &str,
    kind: &str,
    name: &str,
    by: &str,
    of: u32,
) -> Result<bool, Error> {
    let shard = |index| Shard { by: by.to_owned(), index, of };
    shard(0).check()?;
    let shards = (0..of).map(shard).collect();
    let mut job = Reshard { schema, kind, name, shards, first_xid: None, suspended: Vec::new() };
    let deadline = Instant::now() + PATIENCE;
    let error = loop {
        match job.attempt(client).await {
            Ok(Outcome::Done { changed }) => return Ok(changed),
            Ok(Outcome::WaitFor(_)) if Instant::now() < deadline => sleep(PAUSE).await,
            Ok(Outcome::WaitFor(what)) => {
                break Error::Unavailable(format!(
                    "the shards of {name:?} were left as they are, after {PATIENCE:?} of waiting for {what}"
                ).into());
            }
            Err(error) => break error,
        }
    };
    if !job.suspended.is_empty() {
        // If this fails too, the first error says more.
        let _ = job.resume(client, &job.suspended).await;
    }
    Err(error)
}

enum Outcome {
    Done { changed: bool },
    WaitFor(&'static str),
}

const STOPPING: Outcome = Outcome::WaitFor("their instances to stop");

struct Reshard<'a> {
    schema: &'a str,
    kind: &'a str,
    name: &'a str,
    /// The new shards.
    shards: Vec<Shard>,
    /// The id of the first transaction that found the old rows stopped.
    first_xid: Option<u64>,
    /// The keys of the rows that this call has suspended.
    suspended: Vec<String>,
}

/// The rows that the cursor has now.
struct Rows {
    /// What comes before the index in a shard's key.
    prefix: String,
    rows: Vec<Declared>,
}

impl Rows {
    fn keys(&self) -> Vec<String> {
        self.rows.iter().map(|row| row.key.clone()).collect()
    }

    fn key_of(&self, shard: &Shard) -> String {
        format!("{}{}", self.prefix, shard.index)
    }

    fn are(&self, shards: &[Shard]) -> bool {
        let is_there = |shard: &Shard| {
            let key = self.key_of(shard);
            self.rows.iter().find(|row| row.key == key).is_some_and(|row| {
                row.cursor.shard.as_ref() == Some(shard)
                    && row.position.as_ref().is_none_or(|stored| stored.suits(Some(shard)))
            })
        };
        self.rows.len() == shards.len() && shards.iter().all(is_there)
    }
}

impl Reshard<'_> {
    /// Does as much as can be done now, in one transaction.
    async fn attempt(&mut self, client: &mut Client) -> Result<Outcome, Error> {
        let begin = client.build_transaction().isolation_level(IsolationLevel::ReadCommitted);
        let tx = begin.start().await.map_err(translate)?;
        let limits = "SET LOCAL statement_timeout = '30s'; SET LOCAL jit = off;
                      SET LOCAL idle_in_transaction_session_timeout = '30s'";
        tx.batch_execute(limits).await.map_err(translate)?;
        let outcome = self.step(tx.client()).await?;
        tx.commit().await.map_err(translate)?;
        Ok(outcome)
    }

    async fn step(&mut self, client: &Client) -> Result<Outcome, Error> {
        let (schema, old) = (quote(self.schema), self.read(client).await?);
        let keys = old.keys();
        if keys.is_empty() || old.are(&self.shards) {
            self.resume(client, &keys).await?;
            return Ok(Outcome::Done { changed: false });
        }
        let (these, params) = self.these(&keys);
        let sql =
            format!("SELECT EXISTS (SELECT FROM {schema}.worker WHERE {these} AND NOT suspended)");
        if value(client, &sql, &params).await? {
            // What would be refused is refused before anything is stopped.
            self.refuse_copies(client, &keys).await?;
            Handover::plan(client, &old.prefix, &old.rows, &self.shards).await?;
            let sql = format!(
                "UPDATE {schema}.worker SET suspended = true, suspended_reason = '{REASON}' WHERE id IN (
                     SELECT id FROM {schema}.worker WHERE {these} AND NOT suspended ORDER BY key FOR NO KEY UPDATE)"
            );
            query(client, &sql, &params).await?;
            self.suspended = keys;
            return Ok(STOPPING);
        }
        // An earlier call may have suspended them.
        self.suspended.clone_from(&keys);
        let sql = format!("SELECT EXISTS (SELECT FROM {schema}.instance WHERE {these})");
        if value(client, &sql, &params).await? {
            return Ok(STOPPING);
        }

        // A holder whose lease has expired can still commit. The fence cannot pass this lock, so the
        // checkpoints that are read after it are the last.
        let sql = format!(
            "SELECT ARRAY(SELECT key FROM {schema}.worker WHERE {these} AND suspended ORDER BY key FOR UPDATE)"
        );
        let locked: Vec<String> = value(client, &sql, &params).await?;
        let old = self.read(client).await?;
        if locked != keys || old.keys() != keys {
            return Ok(Outcome::WaitFor("other changes to their rows to end"));
        }
        self.refuse_copies(client, &keys).await?;
        let handover = Handover::plan(client, &old.prefix, &old.rows, &self.shards).await?;
        let sql = "SELECT pg_current_xact_id()::text::bigint";
        let xid = value::<i64>(client, sql, &Params::default()).await?.unsigned_abs();
        if !handover.is_settled(*self.first_xid.get_or_insert(xid)) {
            return Ok(Outcome::WaitFor("the transactions that were open at the start to end"));
        }
        self.replace(client, &old, &handover).await?;
        Ok(Outcome::Done { changed: true })
    }

    /// They would go with the old shards.
    async fn refuse_copies(&self, client: &Client, keys: &[String]) -> Result<(), Error> {
        let (schema, (these, params)) = (quote(self.schema), self.these(keys));
        let sql = format!(
            "SELECT min(key) FROM {schema}.worker WHERE {these} AND {schema}._lanes(id) <> '{{}}'"
        );
        value::<Option<String>>(client, &sql, &params).await?.map_or(Ok(()), |key| {
            Err(Error::Invalid(format!(
                "{key:?} has rows that were set aside; replay them with `pgfleet mail resend` or drop them, and then reshard"
            )))
        })
    }

    async fn read(&self, client: &Client) -> Result<Rows, Error> {
        let mut params = Params::default();
        let (kind, name) = (params.add(self.kind), params.add(self.name));
        let which = format!(
            "w.kind = {kind} AND (w.key = {name}::text OR starts_with(w.key, {name}::text)
                 AND substr(w.key, length({name}::text) + 1) ~ '^/?[0-9]+$' AND (w.config ? 'shard' OR c.value ? 'shard'))"
        );
        let worker = format!("{}.worker", quote(self.schema));
        let mut rows = Declared::read(client, (self.schema, &worker), &which, &params).await?;
        let own_prefix =
            |row: &Declared| row.cursor.shard.as_ref()?.prefix_in(&row.key).map(str::to_owned);
        if let Some(prefix) = rows.iter().find(|row| row.key == self.name).and_then(own_prefix) {
            let name = prefix.strip_suffix('/').unwrap_or(&prefix);
            return Err(Error::Invalid(format!(
                "{:?} is the key of one shard; give the cursor's name, {name:?}",
                self.name
            )));
        }
        let usual = format!("{}/", self.name);
        let is_usual = |row: &Declared| row.key == self.name || row.key.starts_with(&usual);
        if !rows.iter().any(is_usual) {
            // The keys are of another form, such as `ledger-0`, and the name is all but the index.
            return Ok(Rows { prefix: self.name.to_owned(), rows });
        }
        rows.retain(is_usual);
        Ok(Rows { prefix: usual, rows })
    }

    /// The new rows get new ids, which revokes any claim that is left on an old one. If somebody
    /// else had suspended an old row, they are all suspended for that reason.
    async fn replace(&self, client: &Client, old: &Rows, handover: &Handover) -> Result<(), Error> {
        let (schema, keys) = (quote(self.schema), old.keys());
        let new_rows = self.shards.iter().map(|shard| {
            let key = old.key_of(shard);
            let like = if keys.contains(&key) { &key } else { &handover.model_key };
            json!({"key": key, "like": like, "shard": shard})
        });
        let (these, mut params) = self.these(&keys);
        let sql = format!(
            "WITH old AS (DELETE FROM {schema}.worker WHERE {these} RETURNING *),
             other AS (SELECT count(*) AS how_many, min(suspended_reason) AS reason FROM old
                       WHERE suspended_reason IS DISTINCT FROM '{REASON}')
             INSERT INTO {schema}.worker (kind, key, scope, poll_rate, target, requires, weight, config, suspended, suspended_reason)
             SELECT old.kind, new.key, scope, poll_rate, target, requires, weight, config || jsonb_build_object('shard', shard),
                    true, CASE how_many WHEN 0 THEN '{REASON}' ELSE reason END
             FROM other, jsonb_to_recordset({}::jsonb) new (key text, \"like\" text, shard jsonb) JOIN old ON old.key = new.like",
            params.add(Value::from_iter(new_rows))
        );
        query(client, &sql, &params).await?;
        for shard in &self.shards {
            let Some(position) = handover.checkpoint(shard) else { break };
            let mut params = Params::default();
            let (kind, key) = (params.add(self.kind), params.add(old.key_of(shard)));
            let position = params.add(json!(position));
            let sql = format!("SELECT {schema}.set_checkpoint({kind}, {key}, {position})");
            query(client, &sql, &params).await?;
        }
        let new_keys: Vec<_> = self.shards.iter().map(|shard| old.key_of(shard)).collect();
        self.resume(client, &new_keys).await
    }

    async fn resume(&self, client: &Client, keys: &[String]) -> Result<(), Error> {
        let (schema, (these, params)) = (quote(self.schema), self.these(keys));
        let sql = format!(
            "UPDATE {schema}.worker SET suspended = false WHERE id IN (
                 SELECT id FROM {schema}.worker WHERE {these} AND suspended_reason = '{REASON}' ORDER BY key FOR NO KEY UPDATE)"
        );
        query(client, &sql, &params).await.map(drop)
    }

    /// A condition for the rows with these keys.
    fn these(&self, keys: &[String]) -> (String, Params) {
        let mut params = Params::default();
        let (kind, keys) = (params.add(self.kind), params.add(json!(keys)));
        let keys = format!("ARRAY(SELECT jsonb_array_elements_text({keys}::jsonb))");
        (format!("kind = {kind} AND key = ANY ({keys})"), params)
    }
}
