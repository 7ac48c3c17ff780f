//! Finds the replicas that hold a row.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio_postgres::Row;
use tokio_postgres::types::Type;

use crate::fenced::Connections;
use crate::pg::{Fields, TimedPool, answered, borrow, parse, translate};
use crate::schema::migrate::explain_on;
use crate::{Error, MANAGER_KIND};

/// The longest wait for a connection, and then for its answer.
const DEADLINE: Duration = Duration::from_secs(5);

/// A live replica's claim on a row, as [`Fleet::locate`](crate::Fleet::locate) finds it.
///
/// It can be out of date by the time that a request arrives. So have a replica reject requests for a row that it does
/// not run, and have the sender then call `locate` again. That is one indexed statement, which works behind PgBouncer
/// and with an app's grants. From another language, read the view `instance`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holder {
    /// The replica's name.
    pub replica: String,
    /// The replica's labels.
    pub labels: BTreeMap<String, String>,
    /// The slot that it holds, unless the row has no limit.
    pub slot: Option<u32>,
    /// The claim's token. A later holder of the slot has a higher one.
    pub token: i64,
}

pub(crate) async fn locate(
    connections: &Connections,
    kind: &str,
    key: &str,
) -> Result<Vec<Holder>, Error> {
    if kind == MANAGER_KIND {
        let why = "a manager row has no holder to route to; the view `replica` says who is active";
        return Err(Error::Invalid(why.into()));
    }
    let schema = &connections.schema;
    let sql = format!(
        "SELECT i.replica, i.replica_labels::text, i.slot, i.token
         FROM {schema}.worker w
         LEFT JOIN {schema}.instance i ON i.kind = w.kind AND i.key = w.key AND NOT i.removed
         WHERE w.kind = $1 AND w.key = $2
         ORDER BY i.slot, i.token"
    );
    let params = [(&kind as _, Type::TEXT), (&key as _, Type::TEXT)];
    let pool = TimedPool::new(&connections.pool, DEADLINE);
    let (answer, lent) = borrow(&pool, DEADLINE, |lent| async {
        Ok((answered(lent.client().query_typed(&sql, &params).await)?, lent))
    })
    .await?;
    let rows = match answer {
        Ok(rows) => rows,
        // A restore may have taken the schema back to a version that lacks these columns.
        Err(refusal) => return Err(explain_on(lent.client(), schema, translate(refusal)).await),
    };
    lent.give_back();
    if rows.is_empty() {
        return Err(Error::UnknownRow { kind: kind.into(), key: key.into() });
    }
    rows.iter().filter_map(|row| holder(row).transpose()).collect()
}

/// `None` for the one row of NULLs that stands for a row with no holder.
fn holder(row: &Row) -> Result<Option<Holder>, Error> {
    let Some(replica) = row.field(0)? else { return Ok(None) };
    Ok(Some(Holder {
        replica,
        labels: parse(row.field(1)?)?,
        slot: row.field::<Option<i32>>(2)?.map(i32::unsigned_abs),
        token: row.field(3)?,
    }))
}
