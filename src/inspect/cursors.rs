//! Cursors, with how many rows each has yet to deliver.

use std::collections::HashMap;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::database::Views;
use super::listing::{KEY, KIND, Listed, SortKey};
use super::{State, json};
use crate::pg::translate;
use crate::{Error, cursor};

/// A lag is counted up to this many rows.
const MOST_LAG: u64 = 100_000;

/// The longest that one statement of a count may take.
const PATIENCE: Duration = Duration::from_secs(2);

/// After this many counts on one table have run out of time, its other cursors are not counted.
const MOST_TIME_OUTS: u32 = 3;

/// A row whose config has `follow`, with its lag. Counting that takes `SELECT` on the followed table.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cursor {
    /// The row's kind.
    pub kind: String,
    /// The row's key.
    pub key: String,
    /// The table's schema, if the config names one.
    pub schema: Option<String>,
    /// The table that it follows.
    pub follow: String,
    /// The config's `shard`. A config may be broken, so this may be any JSON.
    pub shard: Option<Box<RawValue>>,
    /// The row's state.
    pub state: State,
    /// The row's last error.
    pub last_error: Option<String>,
    /// When its checkpoint was stored.
    #[serde(with = "json")]
    pub saved_at: Option<Timestamp>,
    /// How many committed rows it has yet to deliver, up to 100,000.
    pub lag: Option<u64>,
    /// Whether the count stopped at that limit.
    #[serde(default)]
    pub lag_is_capped: bool,
    /// Why there is no count.
    pub lag_error: Option<String>,
}

impl Cursor {
    /// The table's name, after its schema if the config names one.
    #[doc(hidden)]
    pub fn table(&self) -> String {
        match &self.schema {
            None => self.follow.clone(),
            Some(schema) => format!("{schema}.{}", self.follow),
        }
    }

    /// The inner error is this cursor's alone. Each count has its own transaction, so none harms another.
    async fn count_lag(
        &self,
        db: &Views,
        time_outs: &mut u32,
    ) -> Result<Result<u64, String>, Error> {
        if *time_outs >= MOST_TIME_OUTS {
            return Ok(Err("not counted, as other counts on its table took too long".into()));
        }
        let limit =
            format!("SET LOCAL statement_timeout = {}", PATIENCE.min(db.pool.timeout).as_millis());
        let transaction = db.pool.begin().await?;
        let counted = db.pool.in_time(async {
            let client = transaction.client();
            client.batch_execute(&limit).await.map_err(translate)?;
            let lag =
                cursor::lag_up_to(client, db.schema.name(), &self.kind, &self.key, MOST_LAG).await;
            transaction.commit().await.map(|()| lag)
        });
        // The connection outlived the error, so "unavailable" means that the statement was cancelled.
        Ok(counted.await?.map_err(|error| match error {
            Error::Unavailable(why) => {
                *time_outs += 1;
                format!("the table is locked, or too slow to count: {why}")
            }
            error => error.to_string(),
        }))
    }
}

impl Listed for Cursor {
    const VIEW: &str = "worker_state";
    const COLUMNS: &str = "kind, key, config ->> 'schema' AS schema, config ->> 'follow' AS follow, \
        config -> 'shard' AS shard, state, last_error, \
        (SELECT saved_at FROM {schema}.checkpoint c \
         WHERE (c.kind, c.key, c.slot) = (worker_state.kind, worker_state.key, 0))";
    const CONDITION: &str = "config ->> 'follow' IS NOT NULL";
    const SORT_KEY: SortKey = &[KIND, KEY];

    async fn complete(db: &Views, cursors: &mut [Self]) -> Result<(), Error> {
        let mut time_outs = HashMap::new();
        for cursor in cursors {
            let time_outs = time_outs.entry(cursor.table()).or_default();
            match Box::pin(cursor.count_lag(db, time_outs)).await? {
                Ok(lag) => (cursor.lag, cursor.lag_is_capped) = (Some(lag), lag == MOST_LAG),
                Err(why) => cursor.lag_error = Some(why),
            }
        }
        Ok(())
    }
}
