//! The ledger and its audit. Lateness is judged by the server's own commit timestamps, so it rests
//! on nothing that the library records.

use std::fmt;

use tokio_postgres::Client;

use super::replica::Told;
use crate::support::db::TestDb;
use crate::support::fleet::value;

/// The ledger has no constraint, so only the fence can keep it right.
pub const TABLES: &str = "
    CREATE TABLE ledger (id bigint, key text, n bigint, token bigint, at timestamptz DEFAULT now());
    CREATE TABLE granted (key text, token bigint);
    CREATE FUNCTION note_grant() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        INSERT INTO public.granted VALUES (coalesce((SELECT key FROM pgfleet.worker WHERE id = NEW.worker_id),
            (SELECT key FROM pgfleet.retired_worker WHERE id = NEW.worker_id),
            (SELECT key FROM pgfleet.worker_removal WHERE id = NEW.worker_id)), NEW.token);
        RETURN NULL;
    END $$;
    CREATE TRIGGER note_grant AFTER INSERT OR UPDATE OF token ON pgfleet.slot
        FOR EACH ROW EXECUTE FUNCTION note_grant();";

/// An entry is in time if it committed after its own claim did, and before the next on its row.
const LATE: &str = "
    WITH tenure AS (
        SELECT key, token, began, lead(began, 1, 'infinity') OVER (PARTITION BY key ORDER BY began) AS ended
        FROM (SELECT key, token, pg_xact_commit_timestamp(xmin) AS began FROM granted) AS grants
    )
    SELECT count(*) FROM ledger LEFT JOIN tenure USING (key, token)
    WHERE (pg_xact_commit_timestamp(ledger.xmin) BETWEEN began AND ended) IS NOT TRUE";

const GAPS: &str = "
    SELECT coalesce(sum(missing), 0)::bigint
    FROM (SELECT max(n) - count(DISTINCT n) AS missing FROM ledger GROUP BY key) AS rows";

/// Only plain passes, which have no config, save their last number.
const WRONG_CHECKPOINTS: &str = "
    SELECT count(*) FROM (SELECT key, max(n) AS n FROM ledger GROUP BY key) AS last
    FULL JOIN pgfleet.checkpoint USING (key) JOIN pgfleet.worker USING (key)
    WHERE config = '{}' AND value IS DISTINCT FROM to_jsonb(n)";

pub struct Audit {
    pub entries: i64,
    /// Commits that returned `Ok`.
    pub confirmed: usize,
    /// Times that a row's entries went on under another claim.
    pub handoffs: i64,
    /// Claims that were taken from an expired lease.
    pub takeovers: i64,
    pub late: i64,
    pub gaps: i64,
    pub duplicates: i64,
    pub wrong_checkpoints: i64,
    pub confirmed_but_missing: i64,
    pub denied_but_present: i64,
}

impl Audit {
    pub async fn of(sql: &Client, told: &[Told]) -> Self {
        let (mut confirmed, mut denied) = (Vec::new(), Vec::new());
        for told in told {
            match *told {
                Told::Confirmed(id) => confirmed.push(id),
                Told::Denied(id) => denied.push(id),
                Told::Ready => {}
            }
        }
        let present = async |ids: &Vec<i64>| -> i64 {
            let query = "SELECT count(*) FROM (SELECT unnest($1::bigint[]) INTERSECT SELECT id FROM ledger) AS found";
            sql.query_one(query, &[ids]).await.unwrap().get(0)
        };
        let count = async |what: &str| value(sql, &format!("SELECT {what}")).await;
        Self {
            entries: count("count(*) FROM ledger").await,
            confirmed: confirmed.len(),
            handoffs: count("count(DISTINCT token) - count(DISTINCT key) FROM ledger").await,
            takeovers: count("count(*) FROM pgfleet.history WHERE event = 'expired'").await,
            late: value(sql, LATE).await,
            gaps: value(sql, GAPS).await,
            duplicates: count("count(*) - count(DISTINCT (key, n)) FROM ledger").await,
            wrong_checkpoints: value(sql, WRONG_CHECKPOINTS).await,
            confirmed_but_missing: confirmed.len() as i64 - present(&confirmed).await,
            denied_but_present: present(&denied).await,
        }
    }
}

impl fmt::Display for Audit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { entries, confirmed, handoffs, takeovers, late, gaps, duplicates, .. } = self;
        writeln!(
            f,
            "{entries} entries ({confirmed} confirmed), {handoffs} handoffs, {takeovers} takeovers"
        )?;
        writeln!(f, "{late} late commits, {gaps} gaps, {duplicates} duplicates")?;
        write!(
            f,
            "{} wrong checkpoints, {} confirmed but missing, {} denied but present",
            self.wrong_checkpoints, self.confirmed_but_missing, self.denied_but_present
        )
    }
}

/// How often each guard stopped a transaction, from the server's log.
pub struct Guards {
    /// Commits that got as far as the fence and were refused there: those through tokio-postgres,
    /// through sqlx, and after the SQL function `fence`.
    pub refused_commits: [usize; 3],
    pub terminated_backends: usize,
}

impl Guards {
    pub fn of(db: &TestDb) -> Self {
        let log = db.server().log().unwrap();
        let refusals = log.split("ERROR:  pgfleet: the claim with token").skip(1);
        let mut refused_commits = [0; 3];
        for (context, rest) in refusals.filter_map(|entry| entry.split_once("STATEMENT:")) {
            if context.contains("_hold_at_commit(") {
                refused_commits[2] += 1;
            } else if context.contains("_commit(") {
                let is_sqlx = rest.lines().next().is_some_and(|sql| sql.ends_with("AND CHAIN"));
                refused_commits[usize::from(is_sqlx)] += 1;
            }
        }
        let terminated_backends = log.matches("due to administrator command").count();
        Self { refused_commits, terminated_backends }
    }
}

impl fmt::Display for Guards {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { refused_commits: [native, sqlx, sql], terminated_backends } = self;
        write!(
            f,
            "refused at the commit: {native} through tokio-postgres, {sqlx} through sqlx, {sql} by SQL; \
             {terminated_backends} backends terminated"
        )
    }
}
