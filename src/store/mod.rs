//! The [`Store`] on Postgres. Its logic is in the SQL functions under `sql/`; each method
//! here calls one or a few of them.

mod audit;
mod claims;
pub(crate) mod command;
#[cfg(all(test, unix))]
mod contract;
mod control;
mod listen;
mod listing;
mod mail;
mod offers;
mod page;
mod reports;
mod sessions;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::stream::LocalBoxStream;
use pgfleet_actors::model::{LeaseId, RowId, StopReason, Token};
use pgfleet_actors::store::command::Command;
use pgfleet_actors::store::{
    Attempt, Candidate, Claim, ClaimsChecksum, Free, Grant, HealthNote, Listing, Mark,
    Notification, ObserverConnection, Offered, Offers, Report, Request, Session, SessionStates,
    Standing, Store, Summary, Versions,
};
use tokio::time::Instant;
use tokio_postgres::Row;
use tokio_postgres::types::{Json, Type};

use self::control::Controls;
use crate::Error;
use crate::pg::lane::{ConnectionSource, Lane};
use crate::pg::{Connector, Fields, first, parse};
use crate::schema::script::{LATEST, OlderReplicas};
use crate::schema::{Schema, migrate};

pub(crate) struct PgStore {
    schema: Schema,
    source: Rc<ConnectionSource>,
    listen: bool,
    leases: Lane,
    reconciles: Lane,
    claims: Lane,
    /// Control messages, mail and summaries.
    messages: Lane,
    controls: Controls,
    tidy_paused_until: Cell<Option<Instant>>,
    /// The last listing's lease and mark, if that lease was managing.
    managing: RefCell<Option<(LeaseId, Mark)>>,
    /// The run of the server that the last listing came from.
    server_run: RefCell<Option<String>>,
}

impl PgStore {
    /// Connects, and checks or migrates the schema. Its connections live on the current runtime.
    pub(crate) async fn open(
        connector: Connector,
        schema: Schema,
        migrate: bool,
        listen: bool,
    ) -> Result<Self, Error> {
        let source = ConnectionSource::new(connector);
        migrate::prepare(&source, &schema, migrate.then_some(OlderReplicas::Await)).await?;
        Ok(Self::new(source, schema, listen))
    }

    /// Returns what makes a second store on the same schema, whose connections are its own.
    pub(crate) fn for_another_thread(&self) -> impl FnOnce() -> Self + Send + use<> {
        let (source, schema) = (ConnectionSource::clone(&self.source), self.schema.clone());
        move || Self::new(Rc::new(source), schema, false)
    }

    /// Each lane connects when it is first used.
    fn new(source: Rc<ConnectionSource>, schema: Schema, listen: bool) -> Self {
        // One place for claims and releases, and one for reports.
        let claims = Lane::new(&source, "pgfleet store", 2);
        Self {
            leases: Lane::new(&source, "pgfleet lease", 1),
            // It shares no connection, as the crash watch must take each look on the same one.
            reconciles: Lane::new(&source, "pgfleet reconcile", 1),
            messages: claims.beside(control::PLACES + 1),
            claims,
            controls: Controls::new(),
            tidy_paused_until: Cell::new(None),
            managing: RefCell::new(None),
            server_run: RefCell::new(None),
            schema,
            source,
            listen,
        }
    }

    fn call(&self, function: &str) -> String {
        format!("SELECT * FROM {}.{function}", self.schema)
    }

    async fn explained<T>(&self, outcome: Result<T, Error>) -> Result<T, Error> {
        match outcome {
            Err(error) => Err(migrate::explain(&self.source, &self.schema, error).await),
            done => done,
        }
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

#[async_trait(?Send)]
impl Store for PgStore {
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
        ];
        let sql = self.call("_join($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)");
        let rows = self.explained(self.leases.query(&sql, &params).await).await?;
        Ok(Grant { id: LeaseId(first(&rows)?.field(0)?), tag: first(&rows)?.field(1)? })
    }

    async fn renew(&self, lease: LeaseId) -> Result<bool, Error> {
        first(&self.for_lease(&self.leases, "_renew($1)", lease).await?)?.field(0)
    }

    async fn open_session(&self) -> Result<Rc<dyn Session>, Error> {
        self.session().await
    }

    async fn read_sessions(&self) -> Result<Option<SessionStates>, Error> {
        self.sight_sessions().await
    }

    async fn end_lease_if_session_closed(
        &self,
        observer: &ObserverConnection,
        lease: LeaseId,
        number: u64,
    ) -> Result<bool, Error> {
        self.look_a_last_time(observer, lease, number).await
    }

    async fn drain(&self, lease: LeaseId) -> Result<(), Error> {
        self.for_lease(&self.claims, "_drain($1)", lease).await.map(drop)
    }

    async fn leave(&self, lease: LeaseId) -> Result<(), Error> {
        // The first call ends the lease, and the other replicas sweep whatever these leave.
        let until = Instant::now() + listing::SWEEP_TIME;
        while first(&self.for_lease(&self.leases, "_give_back($1)", lease).await?)?.field(0)?
            && Instant::now() < until
        {}
        Ok(())
    }

    async fn claim_manager(&self, lease: LeaseId) -> Result<Standing, Error> {
        self.explained(self.sweep_leases().await).await?;
        let rows = self.for_lease(&self.reconciles, "_claim_manager($1)", lease).await?;
        Ok(listing::standing(first(&rows)?.field(0)?))
    }

    async fn reconcile(&self, request: &Request) -> Result<Listing, Error> {
        self.explained(self.list(request).await).await
    }

    async fn find_free(&self, lease: LeaseId, epoch: u32, rows: &[RowId]) -> Result<Free, Error> {
        self.vacancies(lease, epoch, rows).await
    }

    async fn claim(&self, attempt: &Attempt) -> Result<Vec<Claim>, Error> {
        self.make_claims(attempt).await
    }

    async fn resync(
        &self,
        lease: LeaseId,
        epoch: u32,
        known: Option<Token>,
    ) -> Result<Vec<Claim>, Error> {
        let params = [(&lease.0 as _, Type::INT8), (&i64::from(epoch) as _, Type::INT8)];
        self.claims.query(&self.call("_raise_epoch($1, $2)"), &params).await?;
        self.claims_of(lease, 0..=i64::MAX, known).await
    }

    async fn versions(&self, lease: LeaseId, after: RowId) -> Result<Versions, Error> {
        self.read_versions(lease, after).await
    }

    async fn claims_checksum(&self, lease: LeaseId) -> Result<ClaimsChecksum, Error> {
        self.sum_up_claims(lease).await
    }

    async fn reweigh(&self, lease: LeaseId, rows: &[RowId]) -> Result<(), Error> {
        let params = [(&lease.0 as _, Type::INT8), (&ids(rows) as _, Type::INT8_ARRAY)];
        self.claims.query(&self.call("_reweigh($1, $2)"), &params).await.map(drop)
    }

    async fn holders(&self, rows: &[RowId]) -> Result<Vec<(RowId, LeaseId)>, Error> {
        self.holders_of(rows).await
    }

    async fn without_first_slot(
        &self,
        lease: LeaseId,
        rows: &[RowId],
    ) -> Result<Vec<RowId>, Error> {
        let params = [(&lease.0 as _, Type::INT8), (&ids(rows) as _, Type::INT8_ARRAY)];
        let found = self.claims.query(&self.call("_without_first_slot($1, $2)"), &params).await?;
        found.iter().map(|row| row.field(0).map(RowId)).collect()
    }

    async fn offer(&self, offers: &Offers) -> Result<Offered, Error> {
        self.make_offers(offers).await
    }

    async fn report(&self, reports: &[Report]) -> Result<(), Error> {
        let send = async |text: fn(&str) -> String| {
            let reports = reports::encode(reports, text);
            self.claims.query(&self.call("_report($1)"), &[(&reports, Type::JSONB)]).await.map(drop)
        };
        match send(str::to_owned).await {
            // The database's encoding lacks a character, and releases wait behind these reports.
            Err(Error::Invalid(_)) => send(|text| text.escape_default().to_string()).await,
            sent => sent,
        }
    }

    async fn publish_health(&self, lease: LeaseId, note: &HealthNote) -> Result<(), Error> {
        let params = [(&lease.0 as _, Type::INT8), (&Json(note) as _, Type::JSONB)];
        self.claims.query(&self.call("_publish_health($1, $2)"), &params).await.map(drop)
    }

    async fn store_summary(&self, summary: &Summary) -> Result<(), Error> {
        let (span, kinds) = (micros(summary.span), reports::encode_kinds(&summary.kinds));
        let params = [
            (&summary.lease.0 as _, Type::INT8),
            (&span as _, Type::INT8),
            (&kinds as _, Type::JSONB),
        ];
        self.messages.query(&self.call("_store_summary($1, $2, $3)"), &params).await.map(drop)
    }

    async fn release(&self, claims: &[(Token, StopReason)]) -> Result<Vec<Token>, Error> {
        let (tokens, reasons): (Vec<_>, Vec<_>) =
            claims.iter().map(|(token, reason)| (token.0, reason.to_string())).unzip();
        let params = [(&tokens as _, Type::INT8_ARRAY), (&reasons as _, Type::TEXT_ARRAY)];
        let rows = self.claims.query(&self.call("_release($1, $2)"), &params).await?;
        Ok(first(&rows)?.field::<Vec<i64>>(0)?.into_iter().map(Token).collect())
    }

    async fn apply(&self, command: &Command) -> Result<u64, Error> {
        self.apply_command(command).await
    }

    fn listen(&self) -> Option<LocalBoxStream<'static, Notification>> {
        self.listen.then(|| listen::notifications(self.source.clone(), self.schema.clone()))
    }
}

fn ids(rows: &[RowId]) -> Vec<i64> {
    rows.iter().map(|row| row.0).collect()
}

fn micros(duration: Duration) -> i64 {
    duration.as_micros().try_into().unwrap_or(i64::MAX)
}

/// A negative span, from a clock that was set back, counts as none.
fn duration(micros: i64) -> Duration {
    Duration::from_micros(micros.try_into().unwrap_or(0))
}
