//! Tells whoever has woken, fired, told or declared a row that nothing will run it.

use pgfleet::inspect::{Query, Row, State, WaitReason};
use serde::Deserialize;

use crate::context::{Context, Filter};
use crate::failure::Failure;
use crate::screen::note;
use crate::text::count;

/// Writes notes on standard error about one row, or about all the rows of a kind.
///
/// The change has been made, so a look that fails does not fail the command. The table is read
/// first, as a role that only declares and wakes may not read `worker_state`.
pub async fn explain(db: &Context, kind: &String, key: Option<&String>) {
    let _ = match key {
        Some(key) => explain_row(db, kind, key).await,
        None => explain_kind(db, &Filter::row(Some(kind), None)).await,
    };
}

/// The rows that no replica can take as things are, as a condition on `worker_state`.
const HAS_NO_TAKER: &str =
    "(state = 'unserved' OR holders = '{}' AND wait_reason IN ('standby', 'no_room'))";

async fn explain_row(db: &Context, kind: &String, key: &String) -> Result<(), Failure> {
    #[derive(Deserialize)]
    struct Switches {
        suspended: bool,
        suspended_reason: Option<String>,
        target: Option<u32>,
    }
    let (schema, filter) = (&db.schema, &Filter::row(Some(kind), Some(key)));
    let sql =
        format!("SELECT suspended, suspended_reason, target FROM {schema}.worker WHERE {filter}");
    for row in db.sql.select(&sql, filter).await?.parse::<Switches>()? {
        if row.suspended {
            let why = row.suspended_reason.map(|why| format!(" ({why})")).unwrap_or_default();
            note(&format!("the row is suspended{why}, and will not run until `pgfleet resume`"));
        }
        if row.target == Some(0) {
            note("the row is disabled, and will not run until its target is above 0");
        }
    }
    for row in db.inspector.list(&Query::<Row>::new().kind(kind).key(key)).await?.items {
        let state = match (row.state, row.wait_reason) {
            (State::Unserved, _) => "is unserved",
            (_, Some(WaitReason::Standby | WaitReason::NoRoom)) if row.holders.is_empty() => {
                "waits for a replica"
            }
            _ => continue,
        };
        note(&format!("the row {state}: {}", row.why_waiting().unwrap_or_default()));
    }
    Ok(())
}

async fn explain_kind(db: &Context, filter: &Filter) -> Result<(), Failure> {
    for (relation, condition, why) in [
        ("worker", "suspended", "suspended"),
        ("worker", "target = 0 AND NOT suspended", "disabled"),
        ("worker_state", HAS_NO_TAKER, "unserved, or waiting for an active replica with room"),
    ] {
        let rows = db.sql.count(relation, &filter.clone().and_always(condition)).await?;
        if rows > 0 {
            note(&format!("{} will not run for now: {why}", count(rows, "row")));
        }
    }
    Ok(())
}
