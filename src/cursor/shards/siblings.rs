//! A shard's siblings, and what a cursor checks before it starts on rows that they may have had.
//!
//! If the number of shards is edited, the old rows stop, since their checkpoints name the old
//! shards. But a row that the same edit added has no checkpoint to stop it, so it looks at theirs.

use std::time::Duration;

use pgfleet_actors::json;
use serde_json::json;
use tokio::time::timeout;

use super::shard::{Shard, describe};
use crate::cursor::checkpoint::position::Position;
use crate::cursor::executor::Executor;
use crate::pg::{Params, quote};
use crate::worker::step::Reader;
use crate::{BoxError, Tick, Transaction};

/// Whether the row `other` follows the same table as the row `own`, with the same filter.
const SAME_ROWS: &str = "
    other.kind = own.kind AND other.key <> own.key AND other.config -> 'follow' = own.config -> 'follow'
    AND (other.config ->> 'schema' = own.config ->> 'schema') IS NOT FALSE
    AND coalesce(other.config -> 'filter', '{}') = coalesce(own.config -> 'filter', '{}')";

/// Runs in the transaction that stores a shard's first checkpoint. It locks the shard's row, so an
/// edit either comes first and is seen here, or comes later and finds that checkpoint.
pub(crate) async fn check_shard(
    tx: &Transaction,
    tick: &Tick,
    shard: &Shard,
) -> Result<(), BoxError> {
    let (schema, mut params) = (quote(tick.schema()), Params::default());
    let (kind, key, own) =
        (params.add(tick.kind()), params.add(tick.key()), params.add(json!(shard)));
    let name = params.add(shard.name_in(tick.key()).unwrap_or(tick.key()));
    let prefix = params.add(json!(shard.prefix_in(tick.key())));
    let has_own_split = |json: &str| {
        format!(
            "({json} #> '{{shard,by}}', {json} #> '{{shard,of}}')
             IS NOT DISTINCT FROM ({own}::jsonb -> 'by', {own}::jsonb -> 'of')"
        )
    };
    let (config_agrees, checkpoint_agrees) =
        (has_own_split("other.config"), has_own_split("c.value"));
    // A row is a sibling by its key, whatever its config says, or by having the same split.
    let sql = format!(
        "SELECT (own.config -> 'shard' = {own}::jsonb) IS TRUE, (
             SELECT other.key FROM {schema}.worker other
             LEFT JOIN {schema}.checkpoint c ON (c.kind, c.key, c.slot) = (other.kind, other.key, 0)
             WHERE {SAME_ROWS} AND CASE
                 WHEN {config_agrees} THEN c.value ? 'identity' AND NOT {checkpoint_agrees}
                 ELSE other.key IN ({name}::text, ({prefix}::jsonb #>> '{{}}') || (other.config #>> '{{shard,index}}')) END
             LIMIT 1)
         FROM {schema}.worker own WHERE own.kind = {kind} AND own.key = {key} FOR SHARE OF own"
    );
    let rows = timeout(Duration::from_secs(30), params.query(tx, &sql)).await;
    let rows = rows.map_err(|_| "the database gave no answer in 30s")??;
    let row = rows.first().ok_or("the row was removed as the shard was starting")?;
    if !row.try_get::<_, bool>(0)? {
        return Err("the row's config changed as the shard was starting".into());
    }
    row.try_get::<_, Option<&str>>(1)?.map_or(Ok(()), |other| Err(refusal(Some(shard), other)))
}

/// An app that still declares a cursor which has since been split into shards must not run it.
pub(crate) async fn check_unsharded(reader: &mut Reader, tick: &Tick) -> Result<(), BoxError> {
    let (schema, mut params) = (quote(tick.schema()), Params::default());
    let first_shard = format!("{}/0", tick.key());
    let sql = format!(
        "SELECT FROM {schema}.worker own JOIN {schema}.worker other ON {SAME_ROWS}
         WHERE own.kind = {} AND own.key = {} AND other.key = {} AND other.config ? 'shard'",
        params.add(tick.kind()),
        params.add(tick.key()),
        params.add(&first_shard)
    );
    match reader.query(tick, &sql, &params).await?.is_empty() {
        true => Ok(()),
        false => Err(refusal(None, &first_shard)),
    }
}

/// The checkpoints of the other shards of this one's cursor.
pub(crate) async fn positions(
    database: &mut Executor<'_>,
    tick: &Tick,
    shard: &Shard,
) -> Result<Vec<Position>, BoxError> {
    let (schema, mut params) = (quote(tick.schema()), Params::default());
    let prefix = shard.prefix_in(tick.key());
    let sql = format!(
        "SELECT other.key, c.value::text FROM {schema}.worker own JOIN {schema}.worker other ON {SAME_ROWS}
         JOIN {schema}.checkpoint c ON (c.kind, c.key, c.slot) = (other.kind, other.key, 0)
         WHERE own.kind = {} AND own.key = {} AND starts_with(other.key, {}) AND c.value ? 'shard'",
        params.add(tick.kind()),
        params.add(tick.key()),
        params.add(prefix.unwrap_or_default())
    );
    let mut positions = Vec::new();
    for row in database.query(&sql, &params).await? {
        let key: &str = row.try_get(0)?;
        let position: Position = json::from_str(row.try_get(1)?)
            .map_err(|error| format!("cannot read the checkpoint of the shard {key:?}: {error}"))?;
        let is_sibling = |other: &Shard| {
            other.split() == shard.split() && other != shard && other.prefix_in(key) == prefix
        };
        if position.shard.as_ref().is_some_and(is_sibling) {
            positions.push(position);
        }
    }
    Ok(positions)
}

fn refusal(shard: Option<&Shard>, other: &str) -> BoxError {
    format!(
        "this row is {}, but the row {other:?} splits the same table's rows in another way, and some \
         would be delivered twice; change the shards with `pgfleet reshard`, or remove this row",
        describe(shard)
    )
    .into()
}
