//! The way to the database. Every statement runs in a transaction that carries its deadline, and
//! none is prepared, so a pooler in transaction mode changes nothing.

use std::time::Duration;

use deadpool_postgres::Pool;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use tokio::time::timeout;
use tokio_postgres::Client;
use tokio_postgres::types::{ToSql, Type};

use super::filter::Filter;
use crate::admin::text::exact;
use crate::pg::{Lent, parse, pool_cause, translate};
use crate::schema::Schema;
use crate::schema::migrate::explain_on;
use crate::{Error, Fleet};

/// A fleet's pool and schema, with a deadline for each statement.
#[derive(Clone, Debug)]
pub struct TimedPool {
    pool: Pool,
    pub(crate) schema: Schema,
    pub(crate) timeout: Duration,
}

/// An open transaction. If it is dropped before it has committed, its connection is closed.
pub struct Transaction(Lent);

impl Transaction {
    pub fn client(&self) -> &Client {
        self.0.client()
    }

    pub async fn commit(self) -> Result<(), Error> {
        self.client().batch_execute("COMMIT").await.map_err(translate)?;
        self.0.give_back();
        Ok(())
    }
}

impl TimedPool {
    /// It borrows from the fleet's pool.
    pub fn new(fleet: &Fleet, timeout: Duration) -> Self {
        Self { pool: fleet.pool().clone(), schema: fleet.checked_schema().clone(), timeout }
    }

    /// Opens a transaction whose statements the server ends at the deadline.
    pub async fn begin(&self) -> Result<Transaction, Error> {
        let millis = self.timeout.as_millis().min(i32::MAX as u128);
        // Compiling the views' plans takes longer than running them.
        let begin = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = {millis};
             SET LOCAL idle_in_transaction_session_timeout = '10s'; SET LOCAL jit = off;
             SET LOCAL timezone = 'UTC'; SET LOCAL datestyle = 'ISO'; SET LOCAL extra_float_digits = 1;
             SELECT set_config('transaction_timeout', '0', true)
             WHERE current_setting('transaction_timeout', true) IS NOT NULL"
        );
        let begun = async {
            let first = self.borrow().await?;
            if first.client().batch_execute(&begin).await.is_ok() {
                return Ok(Transaction(first));
            }
            // A pool hands out dead connections, and what broke one has most likely broken them all.
            drop(first);
            self.pool.retain(|_, _| false);
            let second = self.borrow().await?;
            second.client().batch_execute(&begin).await.map_err(translate)?;
            Ok(Transaction(second))
        };
        timeout(self.timeout, begun).await.unwrap_or_else(|_| Err(self.silence()))
    }

    async fn borrow(&self) -> Result<Lent, Error> {
        // Boxed, as making a connection has a large state, which every caller's future would carry.
        match Box::pin(self.pool.get()).await {
            Ok(client) => Ok(Lent::new(client, None)),
            Err(_) if self.pool.is_closed() => Err(Error::Stopped),
            Err(error) => Err(Error::Unavailable(pool_cause(error))),
        }
    }

    /// Awaits a transaction's work. The server gives up first if it can, as then nothing is in doubt.
    pub async fn in_time<T, E: From<Error>>(
        &self,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        let outcome = timeout(self.timeout + Duration::from_secs(1), work).await;
        outcome.unwrap_or_else(|_| Err(self.silence().into()))
    }

    fn silence(&self) -> Error {
        Error::Unavailable(format!("no answer in {}", exact(self.timeout)).into())
    }

    /// Runs a statement with the filter's values as its parameters, and returns its rows as JSON objects.
    pub async fn select(&self, sql: &str, filter: &Filter) -> Result<Answer, Error> {
        // As bytes, since one key that is not UTF-8 would fail the whole answer as text.
        let sql = format!(
            "WITH answer AS ({sql}) SELECT {}._utf8_bytes(row_to_json(answer)::text) FROM answer",
            self.schema
        );
        let params: Vec<_> = filter
            .values()
            .iter()
            .map(|value| (value as &(dyn ToSql + Sync), Type::TEXT))
            .collect();
        let transaction = self.begin().await?;
        self.in_time(async {
            let client = transaction.client();
            let answer = match read(client, &sql, &params).await.map_err(translate) {
                // A restore may have taken the schema back to a version that lacks these views.
                Err(refusal @ Error::Database { .. }) => {
                    let _ = client.batch_execute("ROLLBACK").await;
                    return Err(Box::pin(explain_on(client, &self.schema, refusal)).await);
                }
                answer => answer?,
            };
            transaction.commit().await?;
            Ok(Answer { now: parse(&answer.0)?, objects: answer.1 })
        })
        .await
    }

    /// How many rows of a table or view pass the filter.
    pub async fn count(&self, relation: &str, filter: &Filter) -> Result<u64, Error> {
        #[derive(serde::Deserialize)]
        struct Count {
            count: u64,
        }
        let sql = format!("SELECT count(*) FROM {}.{relation} WHERE {filter}", self.schema);
        Ok(self.select(&sql, filter).await?.parse_one::<Count>()?.count)
    }
}

/// The server's time and the statement's rows, all as JSON.
async fn read(
    client: &Client,
    sql: &str,
    params: &[(&(dyn ToSql + Sync), Type)],
) -> Result<(String, Vec<String>), tokio_postgres::Error> {
    let now = client.query_typed_one("SELECT to_json(now())::text", &[]).await?;
    let rows = client.query_typed(sql, params).await?;
    let objects = rows
        .into_iter()
        .map(|row| row.try_get(0).map(|bytes| String::from_utf8_lossy(bytes).into_owned()));
    Ok((now.try_get(0)?, objects.collect::<Result<_, _>>()?))
}

/// A statement's rows, as JSON objects.
pub struct Answer {
    /// The database's clock, which ages are counted from.
    pub now: Timestamp,
    pub(super) objects: Vec<String>,
}

impl Answer {
    /// Each row as a `T`.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<Vec<T>, Error> {
        self.objects.iter().map(|object| parse(object)).collect()
    }

    pub(super) fn parse_one<T: DeserializeOwned>(&self) -> Result<T, Error> {
        parse(self.objects.last().ok_or_else(|| Error::Schema("the schema gave no answer".into()))?)
    }
}
