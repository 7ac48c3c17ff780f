//! A test's view of a row's delayed mail, and its way to make that due.

use std::time::{Duration, SystemTime};

use pgfleet_actors::model::RowId;
use serde::de::DeserializeOwned;
use tokio_postgres::types::Type;

use crate::BoxError;
use crate::fenced::Connections;

/// Mail that is not due yet, from [`TestInstance::timers`](super::TestInstance::timers).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Timer<T> {
    /// The name from [`Tell::timer`](crate::Tell::timer), if it has one.
    pub name: Option<String>,
    /// When it is due.
    pub at: SystemTime,
    /// The time from its sending until then, to the nearest second.
    pub after: Duration,
    /// What was sent.
    pub body: T,
}

pub(super) async fn list<T: DeserializeOwned>(
    connections: &Connections,
    row: RowId,
) -> Result<Vec<Timer<T>>, BoxError> {
    let sql = format!(
        "SELECT timer, deliver_at, extract(epoch FROM deliver_at - sent_at)::bigint, body::text
         FROM {}.stored_mail WHERE worker_id = $1 AND state = 'delayed' ORDER BY deliver_at, id",
        connections.schema
    );
    let found = connections.get().await?.query_typed(&sql, &[(&row.0, Type::INT8)]).await?;
    let timer = |row: &tokio_postgres::Row| {
        Ok(Timer {
            name: row.try_get(0)?,
            at: row.try_get(1)?,
            after: Duration::from_secs(row.try_get::<_, i64>(2)?.try_into()?),
            body: pgfleet_actors::json::from_str(row.try_get(3)?)?,
        })
    };
    found.iter().map(timer).collect()
}

/// Makes the row's timer of this name due, or else all its delayed mail, in order. Returns how many.
pub(super) async fn make_due(
    connections: &Connections,
    row: RowId,
    name: Option<&str>,
) -> Result<u64, BoxError> {
    let sql = format!(
        "UPDATE {schema}.stored_mail m SET deliver_at = now() - later * interval '1 microsecond'
         FROM (SELECT id, row_number() OVER (ORDER BY deliver_at DESC, id DESC) AS later FROM {schema}.stored_mail
               WHERE worker_id = $1 AND state = 'delayed' AND ($2 IS NULL OR timer = $2)) chosen
         WHERE m.worker_id = $1 AND m.state = 'delayed' AND m.id = chosen.id",
        schema = connections.schema
    );
    let params = [(&row.0 as _, Type::INT8), (&name as _, Type::TEXT)];
    Ok(connections.get().await?.execute_typed(&sql, &params).await?)
}
