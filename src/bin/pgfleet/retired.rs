//! The listing of retired rows.

use jiff::Timestamp;
use pgfleet::inspect::{Query, RetiredRow};

use crate::args::Listing;
use crate::context::Context;
use crate::failure::Failure;
use crate::list;
use crate::records::{Tabular, key};
use crate::table::Table;
use crate::text::ago;

pub async fn list(db: &Context, args: Listing) -> Result<(), Failure> {
    list::print(db, list::narrowed(Query::<RetiredRow>::new(), &args), &args).await
}

impl Tabular for RetiredRow {
    fn table(rows: &[Self], now: Timestamp) -> Table {
        let cells = |row: &Self| {
            let suspension =
                row.suspended.then(|| row.suspended_reason.as_deref().unwrap_or("yes"));
            [
                (&row.kind).into(),
                key(&row.key),
                (&row.scope).into(),
                ago(row.retired_at, now).into(),
                suspension.unwrap_or_default().into(),
            ]
        };
        Table::new(["KIND", "KEY", "SCOPE", "RETIRED", "SUSPENDED"], rows.iter().map(cells))
    }
}
