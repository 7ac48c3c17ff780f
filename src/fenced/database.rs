//! Tells whether one of the app's pools leads to the fleet's own database.
//!
//! The fence cannot: in another fleet's database every claim looks lost, and in a copy of this one a
//! claim may stand for ever.

use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};
use tokio_postgres::Client;

use super::connections::{BLOCKING_TIMEOUT, promptly};
use super::error::FencedError;
use crate::Cause;
use crate::pg::{Connector, TimedPool, silence};

/// An expression for words that name the database. A physical copy shares all else with its original, but not
/// the microsecond at which its server started.
pub(super) const IDENTITY: &str = "pg_catalog.format('the database %s on the server that started at %s UTC', \
     pg_catalog.to_json(pg_catalog.current_database()), \
     pg_catalog.to_char(pg_catalog.pg_postmaster_start_time() AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS.US'))";

/// The database that the fleet's connection string leads to.
pub(super) struct FleetDatabase {
    /// Its one connection is closed after each use.
    pool: TimedPool,
    /// What [`IDENTITY`] last gave there, and when it was sent.
    known: Mutex<Option<(String, Instant)>>,
}

impl FleetDatabase {
    pub(super) fn new(connector: &Connector) -> Self {
        Self {
            pool: TimedPool::new(&connector.pool("pgfleet check", 1), BLOCKING_TIMEOUT),
            known: Mutex::default(),
        }
    }

    /// `found` is what [`IDENTITY`] has just given on the app's pool. The fleet's own database is
    /// asked only the first time and when the two differ, as they do after a restart.
    pub(super) async fn check<E>(&self, found: &str) -> Result<(), FencedError<E>> {
        let found_at = Instant::now();
        let own = self.identity(|last, asked_at| last == found || asked_at > found_at).await?;
        if own == found {
            return Ok(());
        }
        Err(FencedError::Invalid(format!(
            "the app's pool leads to {found}, but the fleet is in {own}; connect both to the same one"
        )))
    }

    /// What [`IDENTITY`] gives there. It is asked anew unless `is_current` accepts the last answer.
    pub(super) async fn identity<E>(
        &self,
        is_current: impl Fn(&str, Instant) -> bool,
    ) -> Result<String, FencedError<E>> {
        let known = timeout(BLOCKING_TIMEOUT, self.known.lock()).await;
        let mut known = known.map_err(|_| FencedError::Unavailable(silence(BLOCKING_TIMEOUT)))?;
        let (own, _) = match &mut *known {
            Some(last) if is_current(&last.0, last.1) => last,
            stale => stale.insert(self.ask().await.map_err(FencedError::Unavailable)?),
        };
        Ok(own.clone())
    }

    async fn ask(&self) -> Result<(String, Instant), Cause> {
        let asked_at = Instant::now();
        let lent = self.pool.get().await?;
        Ok((promptly(identify(lent.client())).await?, asked_at))
    }
}

pub(super) async fn identify(client: &Client) -> Result<String, tokio_postgres::Error> {
    client.query_typed_one(&format!("SELECT {IDENTITY}"), &[]).await?.try_get(0)
}
