//! The library's own connections. Work in one lane never waits behind work in another.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::future::join3;
use tokio::sync::{Notify, Semaphore, watch};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_postgres::error::SqlState;
use tokio_postgres::{AsyncMessage, Client, Row, SimpleQueryMessage};

use super::{Connector, TypedParams, handshake, silence, translate};
use crate::Error;

/// How long the server may work on a statement, unless the caller says otherwise.
const DEADLINE: Duration = Duration::from_secs(10);

/// A control message that was answered must survive a crash.
const DURABLY: &str = "SELECT pg_catalog.set_config('synchronous_commit', 'on', true) \
                       WHERE pg_catalog.current_setting('synchronous_commit') = 'off'";

/// Only Postgres 17 and later have this setting.
pub(crate) const NO_TRANSACTION_TIMEOUT: &str = "SELECT pg_catalog.set_config('transaction_timeout', '0', true) \
     WHERE pg_catalog.current_setting('transaction_timeout', true) IS NOT NULL";

/// The SQLSTATE of the warnings that our functions raise for the log.
const OUR_WARNING: &str = "01PF1";

/// How long a statement that is under way has left once its connection is retired.
const LAST_CHANCE: Duration = Duration::from_secs(1);

/// A connection that is closed when dropped, even if a statement is under way.
pub(crate) struct OwnConnection {
    pub(crate) client: Client,
    /// No other connection of this process has the same.
    id: u64,
    /// Whether it is known to lead straight to the server, and not to a pooler.
    pub(crate) is_direct: bool,
    driver: JoinHandle<()>,
    /// The driver holds the sender, and never sends.
    driver_runs: watch::Receiver<()>,
    /// Whether the session's defaults suit our statements, so that they need no explicit transaction.
    plain: bool,
    generation: u64,
    /// Whether a statement is under way.
    busy: Cell<bool>,
    warnings: Arc<Notify>,
}

impl OwnConnection {
    /// Notes that no statement is under way.
    pub(crate) fn finished(&self) {
        self.busy.set(false);
    }

    /// Waits until either end has closed it.
    pub(crate) async fn closed(&self) {
        let _ = self.driver_runs.clone().changed().await;
    }

    /// Waits until one of our functions raises a warning.
    pub(crate) async fn warned(&self) {
        self.warnings.notified().await;
    }
}

impl Drop for OwnConnection {
    fn drop(&mut self) {
        // An idle one says goodbye by itself once its client is gone.
        if self.busy.get() {
            self.driver.abort();
        }
    }
}

/// Where the lanes of one store get their connections. Clones retire their connections together.
#[derive(Clone)]
pub(crate) struct ConnectionSource {
    pub(crate) connector: Connector,
    /// Rises whenever the open connections are retired.
    generation: watch::Sender<u64>,
}

impl ConnectionSource {
    pub(crate) fn new(connector: Connector) -> Rc<Self> {
        Rc::new(Self { connector, generation: watch::Sender::new(0) })
    }

    /// Gives up the open connections, as they may lead to a server that is no longer the primary.
    pub(crate) fn retire(&self) {
        self.generation.send_modify(|generation| *generation += 1);
    }

    /// Waits until the connections that are open now are retired.
    pub(crate) async fn retired(&self) {
        let _ = self.generation.subscribe().changed().await;
    }

    pub(crate) fn has_retired(&self, connection: &OwnConnection) -> bool {
        connection.generation != *self.generation.borrow()
    }

    /// Awaits an answer, but not for long once the connections are retired: a server that was
    /// replaced may never give one.
    pub(crate) async fn unless_replaced<T>(
        &self,
        answer: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let replaced = async {
            self.retired().await;
            sleep(LAST_CHANCE).await;
        };
        tokio::select! {
            biased;
            answer = answer => answer,
            () = replaced => Err(Error::Unavailable("the server was replaced during a statement".into())),
        }
    }

    /// Sends one statement. The connection stays busy if no answer comes.
    pub(crate) async fn send(
        &self,
        connection: &OwnConnection,
        sql: &str,
        params: &TypedParams<'_>,
        deadline: Option<Duration>,
    ) -> Result<Vec<Row>, Error> {
        let client = &connection.client;
        connection.busy.set(true);
        let answer = async {
            if connection.plain && deadline.is_none() {
                return client.query_typed(sql, params).await;
            }
            let millis = deadline.unwrap_or(DEADLINE).as_millis();
            let begin = format!(
                "BEGIN ISOLATION LEVEL READ COMMITTED; \
                 SET LOCAL statement_timeout = {millis}; SET LOCAL lock_timeout = {0}; \
                 SET LOCAL idle_in_transaction_session_timeout = {0}; \
                 {NO_TRANSACTION_TIMEOUT}; {DURABLY}",
                DEADLINE.as_millis() / 2
            );
            // Sent together, so that a frozen client hardly ever leaves the transaction open.
            let (begun, rows, committed) = join3(
                client.batch_execute(&begin),
                client.query_typed(sql, params),
                client.batch_execute("COMMIT"),
            )
            .await;
            begun.and(rows).and_then(|rows| committed.map(|()| rows))
        };
        let patience = deadline.map_or(DEADLINE, |deadline| deadline + Duration::from_secs(2));
        let answer =
            timeout(patience, answer).await.map_err(|_| Error::Unavailable(silence(patience)))?;
        connection.finished();
        answer.map_err(|error| {
            if error.code() == Some(&SqlState::READ_ONLY_SQL_TRANSACTION) {
                self.retire();
            }
            translate(error)
        })
    }

    pub(crate) async fn open(&self, role: &str) -> Result<OwnConnection, Error> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let connected = self.connector.connect(role).await;
        let (client, mut connection) =
            connected.map_err(|error| Error::Unavailable(crate::Cause::new(error)))?;
        let warnings = Arc::new(Notify::new());
        let warned = warnings.clone();
        // The client's next call reports whatever ended the connection.
        let (running, driver_runs) = watch::channel(());
        let driver = tokio::spawn(async move {
            let _running = running;
            let mut logged = BTreeSet::new();
            while let Some(Ok(message)) = poll_fn(|cx| connection.poll_message(cx)).await {
                if let AsyncMessage::Notice(notice) = message
                    && notice.code().code() == OUR_WARNING
                {
                    warned.notify_one();
                    log_once(&mut logged, notice.message());
                }
            }
        });
        let generation = *self.generation.borrow();
        Ok(OwnConnection {
            client,
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            is_direct: false,
            driver,
            driver_runs,
            plain: false,
            generation,
            busy: Cell::new(true),
            warnings,
        })
    }
}

/// A sweep that is tried again every second raises the same warning each time.
fn log_once(logged: &mut BTreeSet<String>, warning: &str) {
    if logged.len() > 1000 {
        logged.clear();
    }
    if logged.insert(warning.to_owned()) {
        // It may hold the name of a role.
        let line: String = warning.chars().filter(|letter| !letter.is_control()).collect();
        tracing::warn!("{line}");
    }
}

/// Places for statements that run at once. It opens a connection only if none is idle.
pub(crate) struct Lane {
    source: Rc<ConnectionSource>,
    role: &'static str,
    idle: Rc<RefCell<Vec<OwnConnection>>>,
    turns: Semaphore,
}

impl Lane {
    pub(crate) fn new(source: &Rc<ConnectionSource>, role: &'static str, places: usize) -> Self {
        Self { source: source.clone(), role, idle: Rc::default(), turns: Semaphore::new(places) }
    }

    /// Another lane on the same connections, with places of its own.
    pub(crate) fn beside(&self, places: usize) -> Self {
        Self { idle: self.idle.clone(), ..Self::new(&self.source, self.role, places) }
    }

    /// Runs one of our functions, which bound their own waits for locks.
    pub(crate) async fn query(
        &self,
        sql: &str,
        params: &TypedParams<'_>,
    ) -> Result<Vec<Row>, Error> {
        self.source.unless_replaced(self.run(sql, params, None)).await
    }

    /// Runs a statement that the server itself must give up on by `deadline`.
    pub(crate) async fn query_within(
        &self,
        deadline: Duration,
        sql: &str,
        params: &TypedParams<'_>,
    ) -> Result<Vec<Row>, Error> {
        self.run(sql, params, Some(deadline)).await
    }

    /// Like [`query`](Self::query), but only on the connection with this id. `None` if that is gone.
    pub(crate) async fn query_on(
        &self,
        id: u64,
        sql: &str,
        params: &TypedParams<'_>,
    ) -> Result<Option<Vec<Row>>, Error> {
        let answer = async {
            let _turn = self.turns.acquire().await;
            match self.take_idle(|idle| idle.id == id) {
                Some(connection) => self.run_on(connection, sql, params, None).await.map(Some),
                None => Ok(None),
            }
        };
        self.source.unless_replaced(answer).await
    }

    /// The id of the connection that last answered, unless it leads to a pooler.
    pub(crate) fn direct_connection(&self) -> Option<u64> {
        self.idle.borrow().last().filter(|idle| idle.is_direct).map(|idle| idle.id)
    }

    /// Takes a connection out of the lane for good, or opens one.
    pub(crate) async fn take(&self) -> Result<OwnConnection, Error> {
        if let Some(connection) = self.take_idle(|_| true) {
            return Ok(connection);
        }
        let mut connection = self.source.open(self.role).await?;
        let probe = connection.client.simple_query(include_str!("probe.sql"));
        let answer =
            timeout(DEADLINE, probe).await.map_err(|_| Error::Unavailable(silence(DEADLINE)))?;
        for message in answer.map_err(translate)? {
            if let SimpleQueryMessage::Row(row) = message {
                connection.plain = matches!(row.try_get(0), Ok(Some("t")));
                let backend = row.try_get(1).ok().flatten().and_then(|id| id.parse().ok());
                connection.is_direct =
                    backend.is_some() && backend == handshake::process_id(&connection.client);
            }
        }
        Ok(connection)
    }

    fn take_idle(&self, suits: impl Fn(&OwnConnection) -> bool) -> Option<OwnConnection> {
        let mut idle = self.idle.borrow_mut();
        idle.retain(|idle| !self.source.has_retired(idle) && !idle.client.is_closed());
        idle.pop_if(|idle| suits(idle))
    }

    async fn run(
        &self,
        sql: &str,
        params: &TypedParams<'_>,
        deadline: Option<Duration>,
    ) -> Result<Vec<Row>, Error> {
        let _turn = self.turns.acquire().await;
        self.run_on(self.take().await?, sql, params, deadline).await
    }

    /// The connection goes back only after an answer, so a dropped call takes it along.
    async fn run_on(
        &self,
        connection: OwnConnection,
        sql: &str,
        params: &TypedParams<'_>,
        deadline: Option<Duration>,
    ) -> Result<Vec<Row>, Error> {
        let answer = self.source.send(&connection, sql, params, deadline).await;
        match answer {
            // A refusal leaves the connection as it was. The crash watch needs to keep its own, and a sender
            // that keeps meeting a full mailbox should not reconnect each time.
            Ok(_) | Err(Error::Database { .. } | Error::Invalid(_)) => {
                self.idle.borrow_mut().push(connection)
            }
            // The server did not answer, and may be silent on the other connections too.
            Err(_) if connection.busy.get() => self.idle.borrow_mut().clear(),
            Err(_) => {}
        }
        answer
    }
}
