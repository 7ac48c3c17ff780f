//! Sets up a [`Fleet`].

use std::sync::Arc;

use deadpool_postgres::Pool;
use pgfleet_actors::Setup;
use pgfleet_actors::model::Labels;
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::runtime::Handle;

use super::host::{Host, Plan};
use super::signals::StopSignals;
use crate::fenced::Connections;
use crate::pg::{Connector, PasswordSource};
use crate::rows_from;
use crate::schema::Schema;
use crate::worker::{self, FnWorker, Unbound};
use crate::{BoxError, Claimed, Error, Fleet, Kind, ManagerConfig, RunnerConfig, Tick, Worker};

/// The settings and kinds of a [`Fleet`]. Mistakes in them are reported by [`start`](Self::start).
#[must_use]
pub struct Builder {
    connection: String,
    password: Option<PasswordSource>,
    name: Option<String>,
    schema: String,
    scope: String,
    labels: Labels,
    size: u32,
    config: ManagerConfig,
    runner: RunnerConfig,
    pool: Option<Pool>,
    pool_size: usize,
    runtime: Option<Handle>,
    migrate: bool,
    listen: bool,
    kinds: Vec<(Kind, Unbound)>,
    /// Each with the kind whose rows it gives.
    queries: Vec<(String, String)>,
}

impl Builder {
    pub(crate) fn new(connection: String) -> Self {
        Self {
            connection,
            password: None,
            name: None,
            schema: "pgfleet".into(),
            scope: String::new(),
            labels: Labels::new(),
            size: 1,
            config: ManagerConfig::default(),
            runner: RunnerConfig::default(),
            pool: None,
            pool_size: 10,
            runtime: None,
            migrate: true,
            listen: true,
            kinds: Vec::new(),
            queries: Vec::new(),
        }
    }

    /// The replica's name in the views and the history. By default, the host name and process id. It need not be
    /// unique.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// The schema that everything lives in, `pgfleet` by default. Each schema is its own fleet.
    pub fn schema(mut self, schema: impl Into<String>) -> Self {
        self.schema = schema.into();
        self
    }

    /// The replica's scope, a path such as `eu/orders`. It runs the rows in that scope, in those
    /// above it and in those below it. The default is the root, which runs them all.
    ///
    /// So a scope alone does not keep a row off a replica. For that, use a [`label`](Self::label).
    pub fn scope(mut self, scope: impl Into<String>) -> Self {
        self.scope = scope.into();
        self
    }

    /// Gives the replica a label, such as its region or its address. Rows can [require](crate::Declare::requires)
    /// labels, and [`Fleet::locate`] returns a holder's. They are fixed once the replica has started.
    ///
    /// A replica has at most 32, with names of 1 to 128 bytes and values of up to 512. A name that is given again
    /// takes the later value. Labels show in the views, so keep secrets out of them.
    pub fn label(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.insert(name.into(), value.into());
        self
    }

    /// The replica's size against the others, from 1, the default, to 1,000,000. One of size 2 is
    /// given twice the weight of one of size 1.
    pub fn relative_size(mut self, size: u32) -> Self {
        self.size = size;
        self
    }

    /// The replica's timings.
    pub fn config(mut self, config: ManagerConfig) -> Self {
        self.config = config;
        self
    }

    /// How the replica stands by when its scope's manager row has a limit.
    pub fn runner_config(mut self, config: RunnerConfig) -> Self {
        self.runner = config;
        self
    }

    /// Lets passes borrow from the app's own pool, which must lead to the same database.
    /// Coordination never uses it, so exhausting it costs no claim.
    ///
    /// Kinds take turns at the pool, whether it is the app's or pgfleet's own. So even if one kind has thousands of
    /// passes waiting for a connection, a pass of another kind waits only about as long as one pass keeps a
    /// connection. A pass that already has a connection and asks for another does not wait behind the rest of its
    /// kind.
    pub fn pool(mut self, pool: Pool) -> Self {
        self.pool = Some(pool);
        self
    }

    /// The size of the pool that pgfleet makes for passes if the app gives none. 10 by default.
    pub fn pool_size(mut self, connections: usize) -> Self {
        self.pool_size = connections;
        self
    }

    /// The runtime that passes run on. By default, the one that is current at [`start`](Self::start).
    pub fn runtime(mut self, runtime: Handle) -> Self {
        self.runtime = Some(runtime);
        self
    }

    /// Supplies the password at each connect, for tokens that expire. It replaces any other password, and runs on the
    /// app's runtime, under `connect_timeout`.
    ///
    /// While it fails, or takes longer than a quarter of a second, the last password that it gave
    /// is tried. So a blocked runtime costs no lease as long as that password is good. Only if the server
    /// refuses it does the connect wait for the callback, or report its error.
    pub fn password<F, Fut>(mut self, password: F) -> Self
    where
        F: Fn() -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<String, BoxError>> + Send + 'static,
    {
        self.password = Some(Arc::new(move || Box::pin(password())));
        self
    }

    /// Whether to create and update the schema, as by default. With `false` it is only verified.
    pub fn migrate(mut self, migrate: bool) -> Self {
        self.migrate = migrate;
        self
    }

    /// Whether to LISTEN for changes, as by default. Without it they are found one reconcile
    /// later at most. Switch it off behind a pooler in transaction mode.
    ///
    /// Mail is such a change. An asker then finds its reply within half a second more.
    pub fn listen(mut self, listen: bool) -> Self {
        self.listen = listen;
        self
    }

    /// Registers a kind whose rows each get a [`Worker`], built from the row's typed config.
    ///
    /// If the config is not a `C`, or `build` fails, that row alone fails, and is tried again.
    pub fn worker<C, W, F, Fut>(mut self, kind: impl Into<Kind>, build: F) -> Self
    where
        C: DeserializeOwned + 'static,
        W: Worker,
        F: Fn(Claimed<C>) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<W, BoxError>> + Send + 'static,
    {
        self.kinds.push((kind.into(), worker::from_constructor(build)));
        self
    }

    /// Registers a kind whose pass is a function, with no state between ticks.
    pub fn worker_fn<F, Fut>(self, kind: impl Into<Kind>, pass: F) -> Self
    where
        F: Fn(Tick) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<(), BoxError>> + Send + 'static,
    {
        let pass = Arc::new(pass);
        self.worker(kind, move |_: Claimed<IgnoredAny>| {
            std::future::ready(Ok(FnWorker(pass.clone())))
        })
    }

    /// Keeps the rows of `kind` in step with a query on the app's own tables, within 5 s of any change.
    ///
    /// ```
    /// let builder = pgfleet::Fleet::builder("postgres://localhost/app")
    ///     .rows_from("sync", "SELECT id AS key, settings AS config FROM tenant WHERE active");
    /// ```
    ///
    /// | Column | May be | NULL means |
    /// | --- | --- | --- |
    /// | `key`, which is required | Any type, such as an integer or a uuid. It is taken as text. | The result row is not valid. |
    /// | `config`, `requires` | `jsonb`, `json`, or JSON as text | `{}` |
    /// | `poll_rate` | An interval, text such as `'5 min'`, or a number of seconds | 1 s |
    /// | `weight` | A number | 1 |
    /// | `scope` | Text | The root |
    ///
    /// The query decides the columns that it has, and undoes a change to them by hand. It leaves other columns and
    /// suspensions alone. A row of the kind that is not in the result is [retired](crate::Retire), and goes on from
    /// its checkpoint if it comes back. A config that differs each time, as one with `now()` does, rebuilds every
    /// worker at every run of the query.
    ///
    /// The replicas' role needs `SELECT` on what the query reads. The kind cannot be [on demand](Kind::on_demand),
    /// and its name and the replica's scope may have 109 bytes together. `examples/shop.rs` is a whole program.
    ///
    /// # Who runs the query
    ///
    /// The query is the pass of a row of its own, here of the kind `pgfleet.rows_from.sync` with the key `sync`. One
    /// of the replicas that have the query holds that row, whether or not it runs `sync`. You can suspend the row,
    /// wake it, or change its `poll_rate` of 4 s. If you remove it, it comes back within a minute.
    ///
    /// Each pass borrows a connection from the passes' pool, runs the query and scans the kind's rows, inside
    /// Postgres. If neither has changed, it writes nothing. Otherwise all its changes commit together.
    ///
    /// - When a deploy changes the query, the holder's version applies until the old replicas have stopped.
    /// - If the holder crashes, changes wait until another replica has taken the row over.
    /// - If no live replica has the query, the kind's rows stay as they are. The query's row stays in `worker`, but
    ///   leaves `worker_state`, `pgfleet status` and `pgfleet check`.
    ///
    /// # Several scopes
    ///
    /// Each scope whose replicas have a query runs its own, in a row such as `pgfleet.rows_from.sync@eu`. It retires
    /// no row outside its scope that lies in another query's, even while that one's replicas are down. Without a
    /// column `scope`, its new rows are in its own scope, and it leaves the scopes beside that alone. If one query's
    /// scope lies above another's, both must give the same rows for the lower one.
    ///
    /// # When it fails
    ///
    /// Each of these makes the query's row `failing`. It is tried again every 4 s.
    ///
    /// - If the query fails, lacks `key` or has an unknown column, no row changes.
    /// - The same goes if row security applies to `worker` or to a table that the query reads, as hidden rows would
    ///   be retired. Give the role `BYPASSRLS`, or select from a view of the table's owner.
    /// - If a result row has a NULL or repeated key, or a value that is not valid or is past a limit, its row stays
    ///   as it is, and all others follow the query. The error names up to five keys, and quotes no config.
    /// - The same goes for a row that must change, if another transaction keeps it locked for two passes.
    pub fn rows_from(mut self, kind: impl Into<String>, query: impl Into<String>) -> Self {
        self.queries.push((kind.into(), query.into()));
        self
    }

    /// Connects, migrates, takes a lease and reconciles once. A migration first waits until the
    /// replicas of an older version have stopped, and logs their names.
    ///
    /// It fails promptly if a setting is impossible or the database is out of reach. Once it has
    /// started, the fleet rides out every outage by itself.
    pub async fn start(self) -> Result<Fleet, Error> {
        let signals = StopSignals::new();
        let (plan, connections) = self.plan()?;
        let (host, started) = Host::start(plan).await?;
        Ok(Fleet::new(host, started, connections, signals))
    }

    /// Checks the settings, and connects to nothing yet.
    pub(crate) fn plan(self) -> Result<(Plan, Arc<Connections>), Error> {
        let runtime = self.runtime.or_else(|| Handle::try_current().ok()).ok_or_else(|| {
            Error::Invalid(
                "there is no tokio runtime for the passes; start inside one, or give one".into(),
            )
        })?;
        if self.pool_size == 0 {
            return Err(Error::Invalid("pool_size is 0, so no pass could get a connection".into()));
        }
        let schema = Schema::new(&self.schema)?;
        let kinds = rows_from::with_queries(self.kinds, &self.queries, &self.scope, &schema)?;
        let mut connector =
            Connector::new(&self.connection).map_err(|error| Error::Invalid(error.to_string()))?;
        if let Some(password) = self.password {
            connector = connector.password_source(on_runtime(password, runtime.clone()));
        }
        let is_own = self.pool.is_none();
        let pool =
            self.pool.unwrap_or_else(|| connector.pool("pgfleet pass", self.pool_size.min(10_000)));
        let connections =
            Connections::new(pool.clone(), is_own, &connector, schema.clone(), runtime.clone());
        let setup = Setup {
            name: self.name.unwrap_or_else(default_name),
            scope: self.scope,
            labels: self.labels,
            size: self.size,
            config: self.config,
            runner: self.runner,
            kinds: kinds
                .into_iter()
                .map(|(kind, bind)| (kind, bind(connections.clone())))
                .collect(),
            runtime,
            seed: rand::random(),
        };
        setup.check()?;
        let (migrate, listen, own_pool) = (self.migrate, self.listen, is_own.then_some(pool));
        Ok((Plan { setup, connector, schema, migrate, listen, own_pool }, connections))
    }
}

fn default_name() -> String {
    format!("{}-{}", gethostname::gethostname().to_string_lossy(), std::process::id())
}

/// The callback is the app's code, so it stays off the library's thread.
fn on_runtime(password: PasswordSource, runtime: Handle) -> PasswordSource {
    Arc::new(move || {
        let password = password.clone();
        let mut task = tokio::task::JoinSet::new();
        task.spawn_on(async move { password().await }, &runtime);
        Box::pin(async move {
            task.join_next()
                .await
                .and_then(Result::ok)
                .unwrap_or_else(|| Err("the callback panicked".into()))
        })
    })
}

// The connection string holds a password.
impl std::fmt::Debug for Builder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let kinds: Vec<_> = self.kinds.iter().map(|(kind, _)| kind.name()).collect();
        let mut fields = f.debug_struct("Builder");
        fields.field("name", &self.name).field("schema", &self.schema).field("scope", &self.scope);
        fields.field("labels", &self.labels).field("relative_size", &self.size);
        fields.field("config", &self.config).field("kinds", &kinds).finish_non_exhaustive()
    }
}
