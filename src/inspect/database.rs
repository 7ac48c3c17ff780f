//! Reads the fleet's views as JSON. No statement is prepared, and each has a deadline.

use std::time::Duration;

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use tokio_postgres::Client;

use super::filter::Filter;
use crate::pg::{Params, TimedPool, parse, translate};
use crate::schema::Schema;
use crate::schema::migrate::explain_on;
use crate::{Error, Fleet};

/// A fleet's pool and schema, with a deadline for each statement.
#[derive(Clone, Debug)]
pub struct Views {
    pub(crate) pool: TimedPool,
    pub(crate) schema: Schema,
}

impl Views {
    /// It borrows from the fleet's pool.
    pub fn new(fleet: &Fleet, timeout: Duration) -> Self {
        Self { pool: TimedPool::new(fleet.pool(), timeout), schema: fleet.checked_schema().clone() }
    }

    /// Runs a statement with the filter's values as its parameters, and returns its rows as JSON objects.
    pub async fn select(&self, sql: &str, filter: &Filter) -> Result<Answer, Error> {
        let transaction = self.pool.begin().await?;
        self.pool
            .in_time(async {
                let client = transaction.client();
                let answer = match self.select_on(client, sql, filter).await {
                    // A restore may have taken the schema back to a version that lacks these views.
                    Err(refusal @ Error::Database { .. }) => {
                        let _ = client.batch_execute("ROLLBACK").await;
                        return Err(Box::pin(explain_on(client, &self.schema, refusal)).await);
                    }
                    answer => answer?,
                };
                transaction.commit().await?;
                Ok(answer)
            })
            .await
    }

    /// The same, in the caller's transaction.
    pub(crate) async fn select_on(
        &self,
        client: &Client,
        sql: &str,
        filter: &Filter,
    ) -> Result<Answer, Error> {
        // As bytes, since one key that is not UTF-8 would fail the whole answer as text.
        let sql = format!(
            "WITH answer AS ({sql}) SELECT {}._utf8_bytes(row_to_json(answer)::text) FROM answer",
            self.schema
        );
        let (now, objects) = read(client, &sql, &filter.params).await.map_err(translate)?;
        Ok(Answer { now: parse(&now)?, objects })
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
    params: &Params,
) -> Result<(String, Vec<String>), tokio_postgres::Error> {
    let now = client.query_typed_one("SELECT to_json(now())::text", &[]).await?;
    let rows = params.query(client, sql).await?;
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

    pub(crate) fn parse_one<T: DeserializeOwned>(&self) -> Result<T, Error> {
        parse(self.objects.last().ok_or_else(|| Error::Schema("the schema gave no answer".into()))?)
    }
}
