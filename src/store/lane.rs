//! The library's own connections. Each activity has a lane, so that none waits behind another.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join3;
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Row, SimpleQueryMessage};

use super::translate;
use crate::Error;
use crate::connect::Connector;

/// Typed, so that a statement takes one round trip and nothing is prepared, as a pooler needs.
pub(crate) type Params<'a> = [(&'a (dyn ToSql + Sync), Type)];

/// How long the server may work on a statement, unless the caller says otherwise.
const DEADLINE: Duration = Duration::from_secs(10);

/// A control message that was answered must survive a crash.
const DURABLY: &str = "SELECT pg_catalog.set_config('synchronous_commit', 'on', true) \
                       WHERE pg_catalog.current_setting('synchronous_commit') = 'off'";

/// A connection that is closed when dropped, even if a statement is under way.
pub(super) struct Connection {
    pub(super) client: Client,
    driver: JoinHandle<()>,
    /// Whether the session's defaults suit our statements, so that they need no explicit transaction.
    plain: bool,
    generation: u64,
    /// Whether a statement is under way.
    busy: Cell<bool>,
}

impl Connection {
    /// Notes that no statement is under way.
    pub(super) fn finished(&self) {
        self.busy.set(false);
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // An idle one says goodbye by itself once its client is gone.
        if self.busy.get() {
            self.driver.abort();
        }
    }
}

/// Where the lanes of one store get their connections.
pub(super) struct Source {
    pub(super) connector: Connector,
    /// Rises when the server turns out to be read-only, which retires every open connection.
    generation: watch::Sender<u64>,
}

impl Source {
    pub(super) fn new(connector: Connector) -> Rc<Self> {
        Rc::new(Self { connector, generation: watch::Sender::new(0) })
    }

    /// Waits until the connections that are open now are retired.
    pub(super) async fn retired(&self) {
        let _ = self.generation.subscribe().changed().await;
    }

    pub(super) async fn open(&self, role: &str) -> Result<Connection, Error> {
        let connected = self.connector.connect(role).await;
        let (client, connection) =
            connected.map_err(|error| Error::Unavailable(error.to_string()))?;
        // The client's next call reports whatever ended the connection.
        let driver = tokio::spawn(async { drop(connection.await) });
        let generation = *self.generation.borrow();
        Ok(Connection { client, driver, plain: false, generation, busy: Cell::new(true) })
    }
}

pub(super) struct Lane {
    source: Rc<Source>,
    role: &'static str,
    idle: RefCell<Vec<Connection>>,
    turns: Semaphore,
}

impl Lane {
    pub(super) fn new(source: &Rc<Source>, role: &'static str, connections: usize) -> Self {
        Self {
            source: source.clone(),
            role,
            idle: RefCell::default(),
            turns: Semaphore::new(connections),
        }
    }

    /// Runs one of our functions, which bound their own waits for locks.
    pub(super) async fn query(&self, sql: &str, params: &Params<'_>) -> Result<Vec<Row>, Error> {
        self.run(sql, params, None).await
    }

    /// Runs a statement that the server itself must give up on by `deadline`.
    pub(super) async fn query_within(
        &self,
        deadline: Duration,
        sql: &str,
        params: &Params<'_>,
    ) -> Result<Vec<Row>, Error> {
        self.run(sql, params, Some(deadline)).await
    }

    /// The connection goes back only after an answer, so a dropped call takes it along.
    async fn run(
        &self,
        sql: &str,
        params: &Params<'_>,
        deadline: Option<Duration>,
    ) -> Result<Vec<Row>, Error> {
        let _turn = self.turns.acquire().await;
        let connection = self.connection().await?;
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
                 SET LOCAL idle_in_transaction_session_timeout = {0}; {DURABLY}",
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
        match timeout(patience, answer).await {
            Ok(Ok(rows)) => {
                connection.finished();
                self.idle.borrow_mut().push(connection);
                Ok(rows)
            }
            Ok(Err(error)) => {
                connection.finished();
                if error.code() == Some(&SqlState::READ_ONLY_SQL_TRANSACTION) {
                    self.source.generation.send_modify(|generation| *generation += 1);
                }
                Err(translate(&error))
            }
            Err(_) => {
                self.idle.borrow_mut().clear();
                Err(silence(patience))
            }
        }
    }

    async fn connection(&self) -> Result<Connection, Error> {
        let generation = *self.source.generation.borrow();
        self.idle
            .borrow_mut()
            .retain(|idle| idle.generation == generation && !idle.client.is_closed());
        if let Some(connection) = self.idle.borrow_mut().pop() {
            return Ok(connection);
        }
        let mut connection = self.source.open(self.role).await?;
        let probe = connection.client.simple_query(include_str!("probe.sql"));
        let answer = timeout(DEADLINE, probe).await.map_err(|_| silence(DEADLINE))?;
        connection.plain = (answer.map_err(|error| translate(&error))?.iter())
            .any(|message| matches!(message, SimpleQueryMessage::Row(row) if matches!(row.try_get(0), Ok(Some("t")))));
        Ok(connection)
    }
}

pub(super) fn silence(waited: Duration) -> Error {
    Error::Unavailable(format!("no answer in {waited:?}"))
}
