//! Reading the rows: for a listing, and for an audit.

use std::sync::Arc;

use pgfleet_actors::model::{Labels, LeaseId, Row, RowId, RowVersion, Token};
use pgfleet_actors::store::AuditPage;
use serde::Deserialize;
use tokio_postgres::types::{FromSql, Type};

use super::spans::Spans;
use super::{PAGE, PgStore, list};
use crate::pg::{Fields, first, parse};
use crate::{BoxError, Error};

/// How many rows one statement of an audit looks through.
const AUDIT_PAGE: usize = 50_000;

/// What `_list_rows` returns.
#[derive(Deserialize)]
struct ListedRows {
    groups: Vec<AlikeRows>,
    held: Vec<i64>,
}

#[derive(Deserialize)]
struct AlikeRows {
    kind: String,
    scope: String,
    requires: Labels,
    target: Option<u32>,
    suspended: bool,
    ids: Vec<i64>,
    versions: Vec<u32>,
    keys: Vec<String>,
    weights: Vec<u32>,
}

impl AlikeRows {
    fn into_rows(self) -> impl Iterator<Item = Row> {
        let Self { requires, target, suspended, .. } = self;
        let (kind, scope) = (Arc::<str>::from(self.kind), Arc::<str>::from(self.scope));
        let rows = self.ids.into_iter().zip(self.versions).zip(self.keys).zip(self.weights);
        rows.map(move |(((id, version), key), weight)| Row {
            id: RowId(id),
            version: RowVersion(version),
            kind: kind.clone(),
            key: key.into(),
            scope: scope.clone(),
            requires: requires.clone(),
            weight,
            target,
            suspended,
            details: None,
        })
    }
}

/// A row's `xmin`: the transaction that wrote it.
struct Xmin(RowVersion);

impl FromSql<'_> for Xmin {
    fn from_sql(_: &Type, raw: &[u8]) -> Result<Self, BoxError> {
        Ok(Self(RowVersion(u32::from_be_bytes(raw.try_into()?))))
    }

    fn accepts(sql_type: &Type) -> bool {
        *sql_type == Type::XID
    }
}

impl PgStore {
    pub(super) async fn all_rows(&self, lease: LeaseId) -> Result<Vec<Row>, Error> {
        let (mut rows, mut next) = (Vec::new(), Some(i64::MIN));
        while let Some(after) = next {
            let params = [(&after as _, Type::INT8), (&(PAGE as i64) as _, Type::INT8)];
            let end = self.reconciles.query(&self.call("_span_end($1, $2)"), &params).await?;
            next = first(&end)?.field(0)?;
            let spans = Spans { firsts: vec![after + 1], lasts: vec![next.unwrap_or(i64::MAX)] };
            rows.extend(self.rows_in(lease, &spans).await?);
        }
        Ok(rows)
    }

    /// `ids` must be sorted.
    pub(super) async fn some_rows(&self, lease: LeaseId, ids: &[RowId]) -> Result<Vec<Row>, Error> {
        let mut rows = Vec::new();
        for page in ids.chunks(PAGE) {
            let found = self.rows_in(lease, &Spans::covering(page)).await?;
            rows.extend(found.into_iter().filter(|row| page.binary_search(&row.id).is_ok()));
        }
        Ok(rows)
    }

    async fn rows_in(&self, lease: LeaseId, spans: &Spans) -> Result<Vec<Row>, Error> {
        let params = [
            (&lease.0 as _, Type::INT8),
            (&spans.firsts as _, Type::INT8_ARRAY),
            (&spans.lasts as _, Type::INT8_ARRAY),
        ];
        let found = self.reconciles.query(&self.call("_list_rows($1, $2, $3)"), &params).await?;
        self.with_details(lease, first(&found)?.field(0)?).await
    }

    /// Decodes an answer of `_list_rows`, and reads the details of the rows that the lease holds.
    pub(super) async fn with_details(
        &self,
        lease: LeaseId,
        json: &[u8],
    ) -> Result<Vec<Row>, Error> {
        let ListedRows { groups, held } = parse(&String::from_utf8_lossy(json))?;
        let mut rows: Vec<_> = groups.into_iter().flat_map(AlikeRows::into_rows).collect();
        rows.sort_unstable_by_key(|row| row.id);
        let held = held.into_iter().map(RowId).collect();
        for claim in self.read_claims(&self.reconciles, lease, held, 0, None).await? {
            if let Ok(place) = rows.binary_search_by_key(&claim.row, |row| row.id) {
                rows[place].details = claim.details;
            }
        }
        Ok(rows)
    }

    pub(super) async fn audit_page(
        &self,
        lease: LeaseId,
        after: RowId,
        with_rows: bool,
    ) -> Result<AuditPage, Error> {
        let params = [
            (&lease.0 as _, Type::INT8),
            (&after.0 as _, Type::INT8),
            (&(AUDIT_PAGE as i64) as _, Type::INT8),
            (&with_rows as _, Type::BOOL),
        ];
        let page = self.claims.query(&self.call("_audit($1, $2, $3, $4)"), &params).await?;
        let page = first(&page)?;
        let ids = |column| list(page, column).map(|ids| ids.into_iter().map(RowId));
        let versions = list(page, "versions")?.into_iter().map(|Xmin(version)| version);
        let mut rows: Vec<_> = ids("ids")?.zip(versions).collect();
        let mut claims: Vec<_> =
            ids("held")?.zip(list(page, "tokens")?.into_iter().map(Token)).collect();
        rows.sort_unstable();
        claims.sort_unstable();
        Ok(AuditPage {
            rows,
            claims,
            has_requests: page.field("has_requests")?,
            goes_on_after: page.field::<Option<i64>>("span_end")?.map(RowId),
        })
    }
}
