//! The [`Store`] on Postgres. Its logic is in the SQL functions of `schema/sql`; each method
//! here calls one or a few of them.

mod claims;
pub(crate) mod command;
#[cfg(all(test, unix))]
mod contract;
mod control;
mod leases;
mod limits;
mod listen;
mod listing;
mod mail;
mod reports;
mod rows;
mod sending;
mod sessions;
mod spans;

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use pgfleet_actors::model::RowId;
use pgfleet_actors::store::Store;
use pgfleet_actors::store::command::Command;
use tokio::time::Instant;
use tokio_postgres::Row;
use tokio_postgres::row::RowIndex;
use tokio_postgres::types::FromSql;

use self::control::Controls;
use crate::Error;
use crate::pg::lane::{ConnectionSource, Lane};
use crate::pg::{Connector, Fields, first};
use crate::schema::script::OlderReplicas;
use crate::schema::{Schema, migrate};

/// The most rows in one answer.
const PAGE: usize = 10_000;

pub(crate) struct PgStore {
    schema: Schema,
    source: Rc<ConnectionSource>,
    listen: bool,
    leases: Lane,
    reconciles: Lane,
    claims: Lane,
    /// Control messages, mail and summaries.
    messages: Lane,
    limits: Lane,
    controls: Controls,
    tidy_paused_until: Cell<Option<Instant>>,
    /// No delayed mail that the listings so far could see is due before this.
    next_due: Cell<Option<SystemTime>>,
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
            limits: claims.beside(1),
            claims,
            controls: Controls::new(),
            tidy_paused_until: Cell::new(None),
            next_due: Cell::default(),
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
}

#[async_trait(?Send)]
impl Store for PgStore {
    async fn apply(&self, command: &Command) -> Result<u64, Error> {
        self.apply_command(command).await
    }

    async fn next_refused_connection(&self) -> Error {
        Error::Unavailable(self.source.connector.next_refusal_for_room().await.into())
    }
}

/// Reads an array, which is empty if it is NULL.
fn list<'a, T: FromSql<'a>>(
    row: &'a Row,
    column: impl RowIndex + Display,
) -> Result<Vec<T>, Error> {
    row.field::<Option<_>>(column).map(Option::unwrap_or_default)
}

fn column<'a, T, V>(items: &'a [T], field: impl Fn(&'a T) -> V) -> Vec<V> {
    items.iter().map(field).collect()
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
