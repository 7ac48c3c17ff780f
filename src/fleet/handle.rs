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
///
/// # Connections
///
/// | `application_name` | Connections | For |
/// | --- | --- | --- |
/// | `pgfleet lease` | 1; with a `crash_grace`, a second while the first is being replaced | Renewals |
/// | `pgfleet reconcile` | 1 | Reading changes, and clearing away expired leases |
/// | `pgfleet store` | 1, and up to 7 on demand | Control messages, mail and permits. 2 are reserved for claims, releases and the results of passes. |
/// | `pgfleet listen` | 1, or 0 with `listen(false)` | LISTEN. A fleet with no kinds opens it at its first ask. |
/// | `pgfleet pass` | Up to `pool_size`, on demand; 0 if the app gives its own pool | Passes, and [`locate`](Self::locate) |
/// | `pgfleet check` | 1 for a moment, beyond the usual 20 | Checking that an app's pool leads to the fleet's database, at its first use and after a restart of the server |
///
/// # Logs
///
/// | Level | What |
/// | --- | --- |
/// | ERROR | The fleet died. |
/// | WARN, of the replica | An outage began. The lease was lost. The library's thread was blocked. `crash_grace` is set behind a pooler. The app dropped pgfleet's prepared statements. |
/// | WARN, of a row | It failed for the 1st, 2nd, 4th, 8th… time in a row. A pass ran far too long. A pass or a stop hook was dropped at its deadline, or a stop hook panicked. Mail was set aside. A pass returned `Ok` after dropping a transaction that had its checkpoint or its answers. |
/// | INFO | The schema was migrated. The replica's state changed. An outage ended. A failing row recovered. With a `crash_grace`: the lease's session closed, or the replica ended a lease whose session had. |
/// | DEBUG | Each claim, declined claim and stop. The other failures, and the lines about rows beyond 20 of a sort in 10 s. |
///
/// pgfleet calls your `tracing` subscriber on the thread that starts ticks, so no tick begins while the subscriber
/// blocks. The lease is still renewed, from another thread. After about a minute, or two TTLs if that is longer,
/// renewals stop so that other replicas take the rows, and the health becomes [`Health::Stalled`]. Once the
/// subscriber unblocks, the replica logs a warning and joins again.
///
/// A logger of the `log` crate that does not feed `tracing`, such as `env_logger`, can still be called on the thread
/// that renews the lease, and block it. Keep such a logger at INFO or above for `tokio_postgres`, which logs each
/// statement at DEBUG.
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
    /// `docs/connecting.md` covers time-outs, several hosts, TLS, poolers and the differences from libpq.
    ///
    #[doc = include_str!("../pg/conninfo/parameters.md")]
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

    /// Waits for a permit of a [shared limit](crate::SetLimit), outside a worker, as
    /// [`Tick::acquire`](crate::Tick::acquire) does. It is safe to cancel.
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

    /// The answer for a probe. It asks neither the database nor an actor, and works on any thread.
    pub fn health(&self) -> Health {
        self.0.started.health.get()
    }

    /// Hands the replica's rows over as [`Drain`](crate::Drain) does, gives the lease back, and
    /// ends its threads and connections. That takes at most `drain_timeout` and two seconds.
    ///
    /// Once begun it goes on even if this future is dropped. Every caller gets the same outcome.
    ///
    /// The lease is renewed throughout these steps:
    ///
    /// 1. The replica stops claiming, and releases its idle instances.
    /// 2. Running passes are told through [`Tick::cancelled`](crate::Tick::cancelled), and can still commit. Each
    ///    row is released as its pass ends.
    /// 3. A pass that is still running after `drain_timeout` is dropped, and its open transaction rolls back.
    /// 4. The lease is given back, control messages under way are finished, and waiting asks are withdrawn.
    ///
    /// A replica with several hundred thousand rows may not release them all in time. It then ends its lease, and the
    /// other replicas free the rest at once. The history shows those claims as `expired`.
    ///
    /// # Errors
    ///
    /// [`Error::Unreleased`] means that the database was out of reach, or that a pass blocks its thread. Those rows
    /// move when the lease expires. With a `crash_grace` they move once that time has passed, even if the blocked pass
    /// is still running, so let the process end. If messages that were under way may be lost, the error is
    /// [`Error::Unconfirmed`] instead.
    pub async fn shutdown(&self) -> Result<(), Error> {
        shut_down(&self.0.started.manager);
        self.stopped().await
    }

    /// Waits for SIGTERM or Ctrl-C, and then shuts down. Returns early if the fleet ends otherwise.
    ///
    /// It listens from when it is first polled, so await it soon after [`start`](Builder::start). Its handlers stay
    /// installed for the life of the process, so let the process end when this returns, even with an error.
    ///
    /// On Unix:
    ///
    /// - A signal that comes before it listens ends the process as usual. In PID 1, as in many containers, one that
    ///   came since `start` began is remembered instead, and the kernel drops any earlier one.
    /// - A signal that came since an earlier call was dropped counts too, as happens in a `select!` loop.
    /// - After the first signal, Ctrl-C ends the process at once with status 130, even when this has returned. Rows
    ///   that it still holds then wait for the lease to expire. A second SIGTERM does nothing.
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
