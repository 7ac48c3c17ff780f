//! The statements that take, renew and end a lease.

use std::time::Duration;

use async_trait::async_trait;
use pgfleet_actors::model::LeaseId;
use pgfleet_actors::store::{Candidate, Grant, HealthNote, LeaseStore, Standing};
use tokio::time::Instant;
use tokio_postgres::Row;
use tokio_postgres::types::{Json, Type};

use super::{PgStore, micros};
use crate::Error;
use crate::pg::lane::Lane;
use crate::pg::{Fields, first};
use crate::schema::script::LATEST;

/// How long one call goes on freeing the claims of ended leases. The next reconcile frees more.
const SWEEP_TIME: Duration = Duration::from_millis(500);

#[async_trait(?Send)]
impl LeaseStore for PgStore {
    async fn join(&self, candidate: &Candidate) -> Result<Grant, Error> {
        let params = [
            (&candidate.name as _, Type::TEXT),
            (&candidate.scope as _, Type::TEXT),
            (&candidate.kinds as _, Type::TEXT_ARRAY),
            (&candidate.pinned as _, Type::TEXT_ARRAY),
            (&micros(candidate.ttl) as _, Type::INT8),
            (&candidate.replaces.map(|lease| lease.0) as _, Type::INT8),
            (&env!("CARGO_PKG_VERSION") as _, Type::TEXT),
            (&Json(&candidate.labels) as _, Type::JSONB),
            (&candidate.size.cast_signed() as _, Type::INT4),
            (&Json(&candidate.ceilings) as _, Type::JSONB),
            (&LATEST.cast_signed() as _, Type::INT4),
            (&candidate.on_demand as _, Type::TEXT_ARRAY),
        ];
        let sql = self.call("_join($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)");
        let rows = self.explained(self.leases.query(&sql, &params).await).await?;
        Ok(Grant { id: LeaseId(first(&rows)?.field(0)?), tag: first(&rows)?.field(1)? })
    }

    async fn renew(&self, lease: LeaseId) -> Result<bool, Error> {
        first(&self.for_lease(&self.leases, "_renew($1)", lease).await?)?.field(0)
    }

    async fn claim_manager(&self, lease: LeaseId) -> Result<Standing, Error> {
        self.explained(self.sweep_leases().await).await?;
        let rows = self.for_lease(&self.reconciles, "_claim_manager($1)", lease).await?;
        Ok(standing(first(&rows)?.field(0)?))
    }

    async fn publish_health(&self, lease: LeaseId, note: &HealthNote) -> Result<(), Error> {
        let params = [(&lease.0 as _, Type::INT8), (&Json(note) as _, Type::JSONB)];
        self.claims.query(&self.call("_publish_health($1, $2)"), &params).await.map(drop)
    }

    async fn drain(&self, lease: LeaseId) -> Result<(), Error> {
        self.for_lease(&self.claims, "_drain($1)", lease).await.map(drop)
    }

    async fn leave(&self, lease: LeaseId) -> Result<(), Error> {
        // The first call ends the lease, and the other replicas sweep whatever these leave.
        let until = Instant::now() + SWEEP_TIME;
        while first(&self.for_lease(&self.leases, "_give_back($1)", lease).await?)?.field(0)?
            && Instant::now() < until
        {}
        Ok(())
    }
}

impl PgStore {
    pub(super) async fn sweep_leases(&self) -> Result<(), Error> {
        let (sql, until) = (self.call("_sweep()"), Instant::now() + SWEEP_TIME);
        while first(&self.reconciles.query(&sql, &[]).await?)?.field(0)? && Instant::now() < until {
        }
        Ok(())
    }

    async fn for_lease(
        &self,
        lane: &Lane,
        function: &str,
        lease: LeaseId,
    ) -> Result<Vec<Row>, Error> {
        lane.query(&self.call(function), &[(&lease.0, Type::INT8)]).await
    }
}

pub(super) fn standing(word: &str) -> Standing {
    match word {
        "managing" => Standing::Managing,
        "unclaimed" => Standing::Unclaimed,
        "draining" => Standing::Draining,
        _ => Standing::Expired,
    }
}
