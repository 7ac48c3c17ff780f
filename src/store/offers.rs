//! The statements that give rows to other members.

use std::collections::HashSet;

use pgfleet_actors::model::{LeaseId, RowId};
use pgfleet_actors::store::{Offered, Offers};
use tokio_postgres::types::Type;

use super::page::PAGE;
use super::{Fields, PgStore, first, ids, parse};
use crate::Error;

impl PgStore {
    pub(super) async fn holders_of(&self, rows: &[RowId]) -> Result<Vec<(RowId, LeaseId)>, Error> {
        let (sql, mut holders) = (self.call("_holders($1)"), Vec::new());
        for page in rows.chunks(PAGE) {
            for row in self.claims.query(&sql, &[(&ids(page), Type::INT8_ARRAY)]).await? {
                holders.push((RowId(row.field(0)?), LeaseId(row.field(1)?)));
            }
        }
        Ok(holders)
    }

    /// As with a claim, the statement that holds the lock returns little, and a second reads the rest.
    pub(super) async fn make_offers(&self, batch: &Offers) -> Result<Offered, Error> {
        let Offers { lease, epoch, seen, offers } = batch;
        let (leases, changes): (Vec<_>, Vec<_>) =
            seen.iter().map(|(lease, changes)| (lease.0, changes.cast_signed())).unzip();
        let (rows, recipients): (Vec<_>, Vec<_>) =
            offers.iter().map(|offer| (offer.row.0, offer.to.0)).unzip();
        let reasons: Vec<_> = offers.iter().map(|offer| offer.reason.to_string()).collect();
        let params = [
            (&lease.0 as _, Type::INT8),
            (&i64::from(*epoch) as _, Type::INT8),
            (&leases as _, Type::INT8_ARRAY),
            (&changes as _, Type::INT8_ARRAY),
            (&rows as _, Type::INT8_ARRAY),
            (&recipients as _, Type::INT8_ARRAY),
            (&reasons as _, Type::TEXT_ARRAY),
        ];
        let sql = self.call("_offer($1, $2, $3, $4, $5, $6, $7)");
        let refused: Option<Vec<i64>> =
            first(&self.claims.query(&sql, &params).await?)?.field(0)?;
        let accepted = refused.map(HashSet::<i64>::from_iter).map(|refused| {
            rows.into_iter().filter(|row| !refused.contains(row)).map(RowId).collect()
        });
        let members = self.claims.query(&self.call("_members()"), &[]).await?;
        Ok(Offered { accepted, members: parse(first(&members)?.field(0)?)? })
    }
}
