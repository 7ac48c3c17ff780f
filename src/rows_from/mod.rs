//! Keeps a kind's rows in step with a query on the app's own tables.
//!
//! The work is the pass of an ordinary row, whose kind only the replicas with that query register.
//! So one of them does it, its writes are fenced, and its failures show wherever a row's do.
//!
//! A pass first takes a digest of the query's result and of the kind's rows, which writes nothing.
//! Only if that has changed does it compare the two, and apply the differences.

mod query;
mod statement;

use std::sync::Arc;
use std::time::Duration;

use pgfleet_actors::model::ROWS_FROM_PREFIX;
use serde::de::IgnoredAny;
use tokio_postgres::{IsolationLevel, Row};

use self::query::{Columns, Query};
use crate::pg::DriverError;
use crate::schema::Schema;
use crate::worker::{self, Unbound};
use crate::{BoxError, Claimed, Error, Kind, RetryPolicy, Tick, Transaction, Worker};

/// With row security off, a query that a policy would cut short is an error instead.
const SETTINGS: &str =
    "SET LOCAL row_security = off; SET LOCAL jit = off; SET LOCAL work_mem = '64MB'";

/// The app's kinds, and one more for each of its queries.
pub(crate) fn with_queries(
    mut kinds: Vec<(Kind, Unbound)>,
    queries: &[(String, String)],
    scope: &str,
    schema: &Schema,
) -> Result<Vec<(Kind, Unbound)>, Error> {
    for (kind, _) in &kinds {
        let name = kind.name();
        if name.starts_with(ROWS_FROM_PREFIX) {
            return Err(Error::Invalid(format!("kind {name:?}: that kind is reserved")));
        }
        if kind.is_on_demand() && queries.iter().any(|(of_kind, _)| of_kind == name) {
            return Err(Error::Invalid(format!(
                "kind {name:?} is on demand and has rows_from, and each would retire the other's rows"
            )));
        }
    }
    for (kind, text) in queries {
        kinds.push(kind_that_runs(Query::new(kind, text, scope, schema)?));
    }
    Ok(kinds)
}

fn kind_that_runs(query: Query) -> (Kind, Unbound) {
    // One bad result row fails every pass, and must not slow the others' changes down.
    let no_backoff = RetryPolicy::new(Duration::from_secs(1), Duration::from_secs(1));
    let kind = Kind::new(query.own_kind()).start_window(Duration::ZERO).tick_retry(no_backoff);
    let query = Arc::new(query);
    let build = move |_: Claimed<IgnoredAny>| {
        std::future::ready(Ok(Follower { query: query.clone(), last: None }))
    };
    (kind, worker::from_constructor(build))
}

struct Follower {
    query: Arc<Query>,
    last: Option<Comparison>,
}

/// What a comparison found.
struct Comparison {
    /// Of what it compared, unless it changed any row: another may undo that before the next look.
    digest: Option<String>,
    /// Whether it passed over a row for a reason that the digest does not cover, such as a lock.
    must_repeat: bool,
    /// Names the rows that it passed over.
    complaint: Option<String>,
}

impl Worker for Follower {
    async fn tick(&mut self, tick: Tick) -> Result<(), BoxError> {
        tokio::select! {
            outcome = self.follow(&tick) => outcome?,
            reason = tick.cancelled() => return Err(Error::Cancelled(reason).into()),
        }
        let complaint = self.last.as_ref().and_then(|last| last.complaint.as_deref());
        complaint.map_or(Ok(()), |complaint| Err(complaint.into()))
    }
}

impl Follower {
    async fn follow(&mut self, tick: &Tick) -> Result<(), BoxError> {
        let tx = tick.transaction_with(IsolationLevel::ReadCommitted).await?;
        match self.compare_if_changed(&tx).await {
            Ok((found, has_written)) => {
                // The fence locks the claim, which is a write.
                if has_written {
                    tx.commit().await?
                } else {
                    tx.rollback().await
                }
                self.last = found.or(self.last.take());
                Ok(())
            }
            Err(why) => {
                let kind = &self.query.kind;
                Err(format!("the query for kind {kind:?} failed, so no row was changed: {why}")
                    .into())
            }
        }
    }

    /// Also returns whether the transaction has written anything.
    async fn compare_if_changed(
        &self,
        tx: &Transaction,
    ) -> Result<(Option<Comparison>, bool), BoxError> {
        let query = &self.query;
        tx.batch_execute(SETTINGS).await.map_err(explain)?;
        let names: Vec<String> = select(tx, &query.describe()).await?.try_get(0)?;
        let columns = Columns::new(&names)?;
        let settled = self.last.as_ref().filter(|last| !last.must_repeat);
        if let Some(digest) = settled.and_then(|last| last.digest.as_deref())
            && select(tx, &query.digest(&columns)).await?.try_get::<_, &str>(0)? == digest
        {
            return Ok((None, false));
        }

        select(tx, &query.take_turn()).await?;
        let found = select(tx, &query.compare(&columns)).await?;
        let (passed_over, must_repeat): (i64, bool) = (found.try_get(1)?, found.try_get(2)?);
        let examples: Vec<String> = found.try_get(3)?;
        // Most locks are gone by the next pass, and are not worth a failure.
        let is_excused = must_repeat && settled.is_some_and(|last| last.complaint.is_none());
        let complaint = (passed_over > 0 && !is_excused).then(|| {
            let (kind, examples) = (&query.kind, examples.join("; "));
            format!(
                "the rows of kind {kind:?} follow their query, except for {passed_over}: {examples}"
            )
        });
        let has_written = select(tx, "SELECT pg_current_xact_id_if_assigned() IS NOT NULL").await?;
        let has_written: bool = has_written.try_get(0)?;
        let before: String = found.try_get(0)?;
        // A row that it had to pass over counts as a write, though that was rolled back.
        let is_unchanged = !has_written
            || select(tx, &query.digest(&columns)).await?.try_get::<_, &str>(0)? == before;
        let digest = is_unchanged.then_some(before);
        Ok((Some(Comparison { digest, must_repeat, complaint }), has_written))
    }
}

/// The statement is not prepared, so it works behind a pooler.
async fn select(tx: &Transaction, sql: &str) -> Result<Row, String> {
    tx.query_typed_one(sql, &[]).await.map_err(explain)
}

fn explain(error: tokio_postgres::Error) -> String {
    let is_row_security = error.as_db_error().and_then(|e| e.routine()) == Some("check_enable_rls");
    let advice = "; give the replicas' role BYPASSRLS, or select from a view of the table's owner";
    error.masked() + if is_row_security { advice } else { "" }
}
