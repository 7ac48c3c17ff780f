//! What an operator does to rows and replicas.

use std::time::Duration;

use tokio_postgres::Client;

use super::Views;
use crate::inspect::Inspector;
use crate::pg::{Params, Value, translate};
use crate::store::command;
use crate::{Error, Move, RowMessage, Target};

/// Takes each action in a transaction under the inspector's time-out, so that the server drops a
/// change that took too long.
pub struct Actions<'a>(&'a Views);

/// The settings to change. `None` leaves one as it is.
#[derive(Default, PartialEq)]
pub struct RowSettings {
    pub poll_rate: Option<Duration>,
    pub target: Option<Target>,
    pub weight: Option<u32>,
}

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

    /// Unlike `Declare`, it does not bring back a row that has just been removed.
    pub async fn change(&self, kind: &str, key: &str, new: RowSettings) -> Result<(), Error> {
        let mut params = Params::default();
        let (kind_is, key_is) = (params.add(kind), params.add(key));
        let poll_rate = new.poll_rate.map_or("poll_rate".into(), |rate| {
            params.add(format!("{} seconds", rate.as_secs_f64()))
        });
        let target = new.target.map_or("target".into(), |target| match target {
            Target::Replicas(count) => params.add(count),
            _ => "NULL".into(),
        });
        let weight = new.weight.map_or("weight".into(), |weight| params.add(weight));
        let sql = format!(
            "WITH changed AS (
                UPDATE {}.worker SET poll_rate = {poll_rate}, target = {target}, weight = {weight}
                WHERE kind = {kind_is} AND key = {key_is} RETURNING true)
             SELECT count(*) FROM changed",
            self.0.schema
        );
        match self.count(sql, params).await? {
            Some(1..) => Ok(()),
            _ => Err(Error::UnknownRow { kind: kind.into(), key: key.into() }),
        }
    }
}
