//! The commands on one checkpoint.

use pgfleet::inspect::{self, Query};
use pgfleet::tokio_postgres::types::Type;

use crate::args::{self, Checkpoint, Slot};
use crate::change::unknown;
use crate::context::{Context, Filter};
use crate::failure::Failure;
use crate::screen::say;
use crate::text::escape_json;

pub async fn run(db: &Context, command: Checkpoint) -> Result<(), Failure> {
    match command {
        Checkpoint::Get(slot) => get(db, &slot).await,
        Checkpoint::Set { slot, value } => {
            set(db, &slot, Some(args::json("the checkpoint", value)?.get())).await
        }
        Checkpoint::Clear(slot) => set(db, &slot, None).await,
    }
}

async fn get(db: &Context, slot: &Slot) -> Result<(), Failure> {
    if let Some(value) = read(db, slot).await? {
        return say(&value);
    }
    match db.sql.count("worker_state", &Filter::row(Some(&slot.kind), Some(&slot.key))).await? {
        0 => Err(unknown(&slot.kind, Some(&slot.key))),
        _ => Err(Failure::No(format!("slot {} of the row has no checkpoint", slot.slot))),
    }
}

/// Prints the value that it replaces, which is the only way back from a mistake.
async fn set(db: &Context, slot: &Slot, value: Option<&str>) -> Result<(), Failure> {
    let old = read(db, slot).await?;
    let sql = format!("SELECT {}.set_checkpoint($1, $2, $3::jsonb, $4)", db.schema);
    let params = [
        (&slot.kind as _, Type::TEXT),
        (&slot.key as _, Type::TEXT),
        (&value as _, Type::TEXT),
        (&slot.slot as _, Type::INT4),
    ];
    db.transaction(async |client| Ok(client.execute_typed(&sql, &params).await?)).await?;
    let verb = if value.is_some() { "set" } else { "cleared" };
    match old {
        Some(old) => say(&format!("{verb} the checkpoint; it was {old}")),
        None => say(&format!("{verb} the checkpoint; there was none")),
    }
}

async fn read(db: &Context, slot: &Slot) -> Result<Option<String>, Failure> {
    let query = Query::<inspect::Checkpoint>::new().kind(&slot.kind).key(&slot.key);
    let query = query.slot(slot.slot.unsigned_abs()).with_value();
    let found = db.inspector.list(&query).await?.items.pop();
    Ok(found.and_then(|checkpoint| checkpoint.value).map(|value| escape_json(value.get())))
}
