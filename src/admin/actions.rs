//! What an operator does to rows and replicas.

use tokio_postgres::Client;

use super::Views;
use crate::inspect::Inspector;
use crate::pg::{Params, Value, translate};
use crate::store::command;
use crate::{Error, Move, RowMessage};

/// Takes each action in a transaction under the inspector's time-out, so that the server drops a
/// change that took too long.
pub struct Actions<'a>(&'a Views);

impl<'a> Actions<'a> {
    pub fn new(inspector: &'a Inspector) -> Self {
        Self(inspector.database())
    }

    /// Runs `body` in a transaction, which commits if it succeeds.
    pub async fn transaction<T, E: From<Error>>(
        &self,
        body: impl AsyncFnOnce(&Client) -> Result<T, E>,
    ) -> Result<T, E> {
        let transaction = self.0.pool.begin().await?;
        let work = async {
            let value = body(transaction.client()).await?;
            transaction.commit().await?;
            Ok(value)
        };
        self.0.pool.in_time(work).await
    }

    /// Runs a statement that selects one `bigint`.
    async fn count(&self, sql: String, params: Params) -> Result<Option<i64>, Error> {
        self.transaction(async move |client| {
            command::count(&client.query_typed_one(&sql, &params.typed()).await.map_err(translate)?)
        })
        .await
    }

    /// The answer is as from [`Fleet::send`](crate::Fleet::send).
    pub async fn send(&self, message: impl RowMessage) -> Result<u64, Error> {
        let query = |sql, params| self.count(sql, params);
        command::check_and_apply(&self.0.schema, message, query).await
    }

    /// Returns false if the row is already there. If it cannot move, [`Error::Invalid`] says why.
    pub async fn move_row(&self, kind: &str, key: &str, to: Option<&str>) -> Result<bool, Error> {
        let message = to.into_iter().fold(Move::new(kind, key), Move::to);
        Ok(self.send(message).await? > 0)
    }

    /// Returns how many live replicas have that name.
    pub async fn drain(&self, replica: &str) -> Result<u64, Error> {
        let sql = format!("SELECT {}.drain($1)", self.0.schema);
        let told = self.count(sql, Params(vec![Value::Text(Some(replica.into()))])).await?;
        Ok(told.unwrap_or(0).unsigned_abs())
    }
}
