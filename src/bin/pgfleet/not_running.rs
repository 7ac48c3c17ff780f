//! Tells whoever has woken, fired or declared a row that nothing will run it.

use serde::Deserialize;

use crate::database::{Database, Filter};
use crate::failure::Failure;
use crate::records::{Record, Worker};
use crate::screen::note;
use crate::text::count;

/// Writes notes on standard error about one row, or about all the rows of a kind.
///
/// The change has been made, so a look that fails does not fail the command. The table is read
/// first, as a role that only declares and wakes may not read `worker_state`.
pub async fn explain(db: &Database, kind: &String, key: Option<&String>) {
    let filter = Filter::row(Some(kind), key);
    let _ = match key {
        Some(_) => explain_row(db, &filter).await,
        None => explain_kind(db, &filter).await,
    };
}

/// The rows that no replica can take as things are, as a condition on `worker_state`.
const HAS_NO_TAKER: &str =
    "(state = 'unserved' OR holders = '{}' AND wait_reason IN ('standby', 'no_room'))";

async fn explain_row(db: &Database, filter: &Filter) -> Result<(), Failure> {
    #[derive(Deserialize)]
    struct Switches {
        suspended: bool,
        suspended_reason: Option<String>,
        target: Option<u32>,
    }
    let schema = &db.schema;
    let sql =
        format!("SELECT suspended, suspended_reason, target FROM {schema}.worker WHERE {filter}");
    for row in db.select(&sql, filter).await?.parse::<Switches>()? {
        if row.suspended {
            let why = row.suspended_reason.map(|why| format!(" ({why})")).unwrap_or_default();
            note(&format!("the row is suspended{why}, and will not run until `pgfleet resume`"));
        }
        if row.target == Some(0) {
            note("the row is disabled, and will not run until its target is above 0");
        }
    }
    let columns = Worker::COLUMNS;
    let sql =
        format!("SELECT {columns} FROM {schema}.worker_state WHERE {filter} AND {HAS_NO_TAKER}");
    for row in db.select(&sql, filter).await?.parse::<Worker>()? {
        let state = if row.is_unserved() { "is unserved" } else { "waits for a replica" };
        note(&format!("the row {state}: {}", row.why_waiting().unwrap_or_default()));
    }
    Ok(())
}

async fn explain_kind(db: &Database, filter: &Filter) -> Result<(), Failure> {
    for (relation, condition, why) in [
        ("worker", "suspended", "suspended"),
        ("worker", "target = 0 AND NOT suspended", "disabled"),
        ("worker_state", HAS_NO_TAKER, "unserved, or waiting for an active replica with room"),
    ] {
        let rows = db.count(relation, &filter.clone().and_always(condition)).await?;
        if rows > 0 {
            note(&format!("{} will not run for now: {why}", count(rows, "row")));
        }
    }
    Ok(())
}
