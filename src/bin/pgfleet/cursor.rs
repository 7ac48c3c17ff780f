//! The commands that act on all of a cursor's shards.

use std::time::Duration;

use pgfleet::cursor;
use pgfleet::deadpool_postgres::Object;
use pgfleet::tokio_postgres::Client;
use pgfleet::tokio_postgres::types::Type;
use serde::Deserialize;
use tokio::time::timeout;

use crate::args::{Reshard, Rewind};
use crate::context::{Context, Filter, silence};
use crate::failure::Failure;
use crate::screen;
use crate::text::count;

pub async fn reshard(db: &Context, args: Reshard) -> Result<(), Failure> {
    #[derive(Deserialize)]
    struct Found {
        by: Option<String>,
    }
    let Reshard { kind, name, of, by } = args;
    let filter = Filter::row(Some(&kind), None).and(
        "(key = ? OR starts_with(key, ?) AND substr(key, length(?) + 1) ~ '^/{0,1}[0-9]+$' AND config -> 'shard' IS NOT NULL)",
        Some(&name),
    );
    // The library prefers keys of the form NAME/INDEX too, and a slash sorts before the digits.
    let sql = format!(
        "SELECT config #>> '{{shard,by}}' AS by FROM {}.worker WHERE {filter} ORDER BY key LIMIT 1",
        db.schema
    );
    let Some(found) = db.sql.select(&sql, &filter).await?.parse::<Found>()?.pop() else {
        return Err(Failure::No(format!(
            "kind {kind:?} has no row {name:?}, and no shards of that name"
        )));
    };
    let by = by.or(found.by).ok_or_else(|| {
        Failure::Usage(
            "the cursor has no shards yet; give the column to split it by with --by".into(),
        )
    })?;

    let lent = timeout(db.timeout, db.fleet.pool().get()).await.map_err(|_| silence(db.timeout))?;
    let mut client = Object::take(lent.map_err(|error| Failure::unavailable(&error))?);
    // The library waits up to a minute for the old shards to stop.
    let patience = Duration::from_secs(60) + db.timeout;
    let change = cursor::reshard(&mut client, db.fleet.schema(), &kind, &name, &by, of);
    let changed = timeout(patience, change).await.map_err(|_| silence(patience))?;
    let done = if changed.map_err(Failure::refusal)? { "resharded" } else { "unchanged" };
    let shards = count(of.into(), "shard");
    screen::say(&format!("{done}: {name:?} of kind {kind:?} has {shards} by {by:?}"))
}

pub async fn rewind(db: &Context, args: Rewind) -> Result<(), Failure> {
    let Rewind { kind, name, after_id, truncate, despite_pruning } = args;
    let rewind =
        after_id.into_iter().fold(pgfleet::Rewind::new(&kind, &name), pgfleet::Rewind::after_id);
    let rewind = if despite_pruning { rewind.despite_pruning() } else { rewind };
    let work = async |client: &Client| {
        let shards =
            db.fleet.send_in(client, rewind.clone()).await.map_err(|error| match error {
                pgfleet::Error::Invalid(why) => {
                    Failure::No(why.replace("set despite_pruning", "add --despite-pruning"))
                }
                other => other.into(),
            })?;
        let quoted = "SELECT string_agg(name::regclass::text, ', ') FROM unnest($1) AS name";
        let tables = client.query_typed_one(quoted, &[(&truncate, Type::TEXT_ARRAY)]).await?;
        let tables: Option<String> = tables.try_get(0)?;
        if let Some(tables) = &tables {
            client.batch_execute(&format!("TRUNCATE {tables}")).await?;
        }
        Ok((shards, tables))
    };
    let (shards, emptied) = db.transaction(work).await?;
    let to = after_id.map_or("its first row".into(), |id| format!("the rows above id {id}"));
    let shards = if shards > 1 { format!(", in all {shards} shards") } else { String::new() };
    screen::say(&format!("rewound: {name:?} of kind {kind:?} goes on from {to}{shards}"))?;
    match emptied {
        Some(tables) => screen::say(&format!("emptied: {tables}")),
        None => {
            screen::note(
                "what its handler has written stays. To rebuild a table, run this again with --truncate TABLE",
            );
            Ok(())
        }
    }
}
