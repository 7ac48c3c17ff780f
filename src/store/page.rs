//! What the pages of rows and of claims share: their size, and the details of a held row.

use pgfleet_actors::model::{Details, LeaseId};
use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::{Fields, PgStore, duration};
use crate::Error;
use crate::pg::lane::Lane;

/// The most rows in one answer.
pub(super) const PAGE: usize = 10_000;

/// How many rows or claims one statement looks through, if it returns little for each.
const SCAN: i64 = 50_000;

/// A page ends once its configs fill this, so that large ones cannot run it past its deadline.
pub(super) const PAGE_BYTES: usize = 8 << 20;

impl PgStore {
    /// Calls a function that looks through the next [`SCAN`] rows or claims above `after`.
    pub(super) async fn scan(
        &self,
        lane: &Lane,
        function: &str,
        lease: LeaseId,
        after: i64,
    ) -> Result<Vec<Row>, Error> {
        let params = [lease.0, after, SCAN];
        let params = params.each_ref().map(|number| (number as _, Type::INT8));
        lane.query(&self.call(function), &params).await
    }
}

/// Whether a page with these details may have ended for its size. The server counts bytes in its
/// own encoding.
pub(super) fn is_cut_short<'a>(page: impl Iterator<Item = &'a Option<Details>>) -> bool {
    page.flatten().map(|details| details.config.len()).sum::<usize>() >= PAGE_BYTES / 4
}

pub(super) fn details(row: &Row) -> Result<Option<Details>, Error> {
    let Some(config) = row.field::<Option<&str>>("config")? else { return Ok(None) };
    Ok(Some(Details {
        poll_rate: duration(row.field("poll_rate")?),
        config: config.into(),
        move_to: row.field::<Option<i64>>("move_to")?.map(LeaseId),
    }))
}
