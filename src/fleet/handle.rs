//! The app's handle on a running replica.

use std::sync::Arc;

use actix::{Addr, Handler, Message};
use deadpool_postgres::Pool;
use pgfleet_actors::shut_down;
use serde::de::DeserializeOwned;
use tokio_postgres::GenericClient;

use super::host::{Host, Started};
use super::locate::locate;
use super::signals::StopSignals;
use crate::fenced::Connections;
use crate::pg::{Params, translate};
use crate::store::command;
use crate::{Ask, Builder, Error, Health, Holder, Manager, Permit, RowMessage};

/// A cheap, cloneable handle on one running replica.
///
/// The replica runs until [`shutdown`](Self::shutdown), whether or not a handle is kept. If the
/// process ends without one, its rows wait for the lease to expire. A fleet with no kinds
/// registered takes no lease, and only sends control messages.
#[derive(Clone)]
pub struct Fleet(Arc<Inner>);

struct Inner {
    host: Host,
    started: Started,
    connections: Arc<Connections>,
    signals: StopSignals,
}

impl Fleet {
    /// Begins to set up a fleet on this database. The connection string is read as libpq reads it,
    /// as a URL or as keywords, with the `PG*` variables for what it leaves out.
    pub fn builder(connection_string: impl Into<String>) -> Builder {
        Builder::new(connection_string.into())
    }

    pub(crate) fn new(
        host: Host,
        started: Started,
        connections: Arc<Connections>,
        signals: StopSignals,
    ) -> Self {
        Self(Arc::new(Inner { host, started, connections, signals }))
    }

    /// Sends a control message, and waits for its answer.
    pub async fn send<M, T>(&self, message: M) -> Result<T, Error>
    where
        M: Message<Result = Result<T, Error>> + Send + 'static,
        T: Send + 'static,
        Manager: Handler<M>,
    {
        match self.0.started.manager.send(message).await {
            Ok(Err(Error::Stopped)) | Err(_) => Err(self.why_gone().await),
            Ok(answer) => answer,
        }
    }

    /// Sends mail to a row's worker, wherever it runs, and waits for its reply. It works on a fleet
    /// with no kinds too. [`Ask`] lists the errors.
    ///
    /// ```no_run
    /// # async fn read(fleet: pgfleet::Fleet) -> Result<(), pgfleet::Error> {
    /// let celsius: f64 = fleet.ask(pgfleet::Ask::new("device", "17", "read temperature")).await?;
    /// # Ok(()) }
    /// ```
    pub async fn ask<R: DeserializeOwned + Send + 'static>(&self, ask: Ask<R>) -> Result<R, Error> {
        self.send(ask).await
    }

    /// Waits for a permit of a [shared limit](crate::SetLimit), outside a worker. It is safe to cancel.
    ///
    /// On a fleet with no kinds, a limit that has an `at_once` is [`Error::Invalid`]: such a fleet
    /// takes no lease, so its permits could not come back after a crash.
    pub async fn acquire(&self, limit: &str) -> Result<Permit, Error> {
        self.acquire_for(limit, "").await
    }

    /// As [`acquire`](Self::acquire), from this key's own budget.
    pub async fn acquire_for(&self, limit: &str, key: &str) -> Result<Permit, Error> {
        self.0.started.limits.acquire(limit, key).await
    }

    /// As [`acquire`](Self::acquire), but gives `None` if there is no permit now, and an error if the
    /// database is unavailable.
    pub async fn try_acquire(&self, limit: &str) -> Result<Option<Permit>, Error> {
        self.try_acquire_for(limit, "").await
    }

    /// As [`try_acquire`](Self::try_acquire), from this key's own budget.
    pub async fn try_acquire_for(&self, limit: &str, key: &str) -> Result<Option<Permit>, Error> {
        self.0.started.limits.try_acquire(limit, key).await
    }

    async fn why_gone(&self) -> Error {
        self.stopped()
            .await
            .err()
            .filter(|error| matches!(error, Error::Died(_)))
            .unwrap_or(Error::Stopped)
    }

    /// Runs a message that changes rows, or a [`Tell`](crate::Tell), on the app's own connection, so that it commits or rolls
    /// back with the app's transaction.
    ///
    /// For a deadpool transaction pass `&*tx`. A fenced one has [`send`](crate::Transaction::send).
    ///
    /// ```no_run
    /// # use pgfleet::{BoxError, Declare, Fleet, tokio_postgres::Client};
    /// # async fn create(fleet: Fleet, mut client: Client) -> Result<(), BoxError> {
    /// let tx = client.transaction().await?;
    /// tx.execute("INSERT INTO tenant (name) VALUES ('acme')", &[]).await?;
    /// fleet.send_in(&tx, Declare::new("sync", "acme")).await?;
    /// tx.commit().await?;
    /// # Ok(()) }
    /// ```
    pub async fn send_in(
        &self,
        client: &(impl GenericClient + Sync),
        message: impl RowMessage,
    ) -> Result<u64, Error> {
        let query = |sql: String, params: Params| async move {
            let answer = client.query_typed_one(&sql, &params.typed()).await;
            command::count(&answer.map_err(translate)?)
        };
        command::check_and_apply(&self.0.connections.schema, message, query).await
    }

    /// As [`send_in`](Self::send_in), on a transaction or a connection of sqlx. Behind a pooler in
    /// transaction mode it must be a transaction. Needs the feature `sqlx-0_9` or `sqlx-0_8`.
    ///
    /// ```no_run
    /// # use pgfleet::{BoxError, Declare, Fleet};
    /// # async fn create(fleet: Fleet, pool: sqlx::PgPool) -> Result<(), BoxError> {
    /// let mut tx = pool.begin().await?;
    /// sqlx::query("INSERT INTO tenant (name) VALUES ('acme')").execute(&mut *tx).await?;
    /// fleet.send_in_sqlx(&mut tx, Declare::new("sync", "acme")).await?;
    /// tx.commit().await?;
    /// # Ok(()) }
    /// ```
    #[cfg(any(feature = "sqlx-0_8", feature = "sqlx-0_9"))]
    pub async fn send_in_sqlx(
        &self,
        connection: &mut impl crate::SqlxConnection,
        message: impl RowMessage,
    ) -> Result<u64, Error> {
        crate::fenced::sqlx::send_in(&self.0.connections.schema, connection, message).await
    }

    /// The live replicas that hold a row, in the order of their slots, so that an app can route a
    /// request to one. It is empty while nobody does, as during a handoff.
    ///
    /// It sends one statement on a connection from [`pool`](Self::pool), and works on a fleet with
    /// no kinds too. The row may move just afterwards, and a crashed replica is listed until its
    /// lease expires. If there is no such row, the error is [`Error::UnknownRow`].
    ///
    /// ```no_run
    /// # async fn route(fleet: pgfleet::Fleet) -> Result<(), pgfleet::Error> {
    /// let holders = fleet.locate("room", "lobby").await?;
    /// let address = holders.first().and_then(|holder| holder.labels.get("address"));
    /// # Ok(()) }
    /// ```
    pub async fn locate(&self, kind: &str, key: &str) -> Result<Vec<Holder>, Error> {
        locate(&self.0.connections, kind, key).await
    }

    #[cfg(feature = "inspect")]
    pub(crate) fn checked_schema(&self) -> &crate::schema::Schema {
        &self.0.connections.schema
    }

    /// The Manager's address, for an app's own actors to send control messages to.
    pub fn addr(&self) -> Addr<Manager> {
        self.0.started.manager.clone()
    }

    /// The pool that passes borrow from. If pgfleet made it, it closes at shutdown.
    pub fn pool(&self) -> &Pool {
        &self.0.connections.pool
    }

    /// The name of the schema that the fleet lives in.
    pub fn schema(&self) -> &str {
        self.0.connections.schema.name()
    }

    /// The answer for a probe. It asks neither the database nor an actor.
    pub fn health(&self) -> Health {
        self.0.started.health.get()
    }

    /// Hands the replica's rows over as [`Drain`](crate::Drain) does, gives the lease back, and
    /// ends its threads and connections. That takes at most `drain_timeout` and two seconds.
    ///
    /// Once begun it goes on even if this future is dropped. Every caller gets the same outcome.
    pub async fn shutdown(&self) -> Result<(), Error> {
        shut_down(&self.0.started.manager);
        self.stopped().await
    }

    /// Waits for SIGTERM or Ctrl-C, and then shuts down. Returns early if the fleet ends otherwise.
    ///
    /// On Unix, a Ctrl-C after that first signal ends the process at once with status 130, even
    /// when this has returned. In PID 1, as in many containers, a signal that came since
    /// [`start`](Builder::start) began counts too. So does one that came since an earlier call was
    /// dropped, as happens in a `select!` loop.
    pub async fn shutdown_on_signal(&self) -> Result<(), Error> {
        self.wait_for_signal().await?;
        self.shutdown().await
    }

    /// As [`shutdown_on_signal`](Self::shutdown_on_signal), but leaves the fleet running. A web server
    /// can then finish its requests, which may need the fleet, before it calls [`shutdown`](Self::shutdown).
    pub async fn wait_for_signal(&self) -> Result<(), Error> {
        tokio::select! {
            outcome = self.stopped() => outcome,
            signal = self.0.signals.wait() => {
                signal.map_err(|error| Error::Invalid(format!("cannot listen for signals: {error}")))
            }
        }
    }

    /// Waits until the fleet has ended, without asking it to. If it died, the error says why.
    pub async fn stopped(&self) -> Result<(), Error> {
        self.0.host.ended().await
    }
}

impl std::fmt::Debug for Fleet {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("Fleet");
        fields
            .field("schema", &self.schema())
            .field("health", &self.health())
            .finish_non_exhaustive()
    }
}
