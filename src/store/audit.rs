//! The statements of an audit.

use pgfleet_actors::model::{LeaseId, RowId, RowVersion};
use pgfleet_actors::store::{ClaimsChecksum, Versions};
use tokio_postgres::types::{FromSql, Type};

use super::{Fields, PgStore, first};
use crate::{BoxError, Error};

/// A row's `xmin`: the transaction that wrote it.
pub(super) struct Xmin(pub(super) RowVersion);

impl FromSql<'_> for Xmin {
    fn from_sql(_: &Type, raw: &[u8]) -> Result<Self, BoxError> {
        Ok(Self(RowVersion(u32::from_be_bytes(raw.try_into()?))))
    }

    fn accepts(sql_type: &Type) -> bool {
        *sql_type == Type::XID
    }
}

impl PgStore {
    pub(super) async fn read_versions(
        &self,
        lease: LeaseId,
        after: RowId,
    ) -> Result<Versions, Error> {
        let page = self.scan(&self.claims, "_row_versions($1, $2, $3)", lease, after.0).await?;
        let page = first(&page)?;
        let (ids, versions): (Vec<i64>, Vec<Xmin>) = (page.field("ids")?, page.field("versions")?);
        let mut rows: Vec<_> =
            ids.into_iter().zip(versions).map(|(id, xmin)| (RowId(id), xmin.0)).collect();
        rows.sort_unstable();
        Ok(Versions { rows, goes_on_after: page.field::<Option<i64>>("last_seen")?.map(RowId) })
    }

    pub(super) async fn sum_up_claims(&self, lease: LeaseId) -> Result<ClaimsChecksum, Error> {
        let (mut sum, mut next) = (ClaimsChecksum::default(), Some(0));
        while let Some(after) = next {
            let page =
                self.scan(&self.claims, "_claims_checksum($1, $2, $3)", lease, after).await?;
            let page = first(&page)?;
            sum.count += page.field::<i64>("claims")?.unsigned_abs();
            sum.tokens ^= page.field::<i64>("tokens")?;
            sum.has_requests |= page.field::<bool>("has_requests")?;
            next = page.field("last_seen")?;
        }
        Ok(sum)
    }
}
