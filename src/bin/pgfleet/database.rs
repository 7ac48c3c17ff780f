//! The way to the database. Every statement runs in a transaction that carries its deadline, and
//! none is prepared, so a pooler in transaction mode changes nothing.

use std::time::Duration;

use jiff::Timestamp;
use pgfleet::Fleet;
use pgfleet::deadpool_postgres::Object;
use pgfleet::tokio_postgres::Client;
use pgfleet::tokio_postgres::types::{ToSql, Type};
use postgres_protocol::escape::escape_identifier;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use crate::args::Connection;
use crate::failure::Failure;
use crate::text;

pub struct Database {
    pub fleet: Fleet,
    /// The schema as a quoted identifier.
    pub schema: String,
    pub timeout: Duration,
}

impl Database {
    pub async fn open(connection: &Connection, migrate: bool) -> Result<Self, Failure> {
        let variable = |name| std::env::var(name).ok().filter(|url| !url.is_empty());
        let url = (connection.database_url.clone())
            .or_else(|| variable("PGFLEET_DATABASE_URL"))
            .or_else(|| variable("DATABASE_URL"))
            // An unset shell variable must not lead to whichever server is the local default.
            .filter(|url| !url.trim().is_empty())
            .ok_or_else(|| {
                let ways = "give --database-url, or set PGFLEET_DATABASE_URL or DATABASE_URL";
                Failure::Usage(format!("no database was named: {ways}"))
            })?;
        let builder = || Fleet::builder(&url).schema(&connection.schema).listen(false);
        let checked = timeout(connection.timeout, builder().migrate(false).start()).await;
        let fleet = match checked.map_err(|_| silence(connection.timeout))? {
            // A migration waits for as long as it must, and says what for.
            Err(pgfleet::Error::Schema(_)) if migrate => builder().start().await?,
            checked => checked?,
        };
        Ok(Self {
            fleet,
            schema: escape_identifier(&connection.schema),
            timeout: connection.timeout,
        })
    }

    pub async fn close(self) {
        // It holds no lease, so this only says goodbye to the server.
        let _ = self.fleet.shutdown().await;
    }

    /// Runs `body` in a transaction, which commits if it succeeds.
    pub async fn transaction<T>(
        &self,
        body: impl AsyncFnOnce(&Client) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let lent = timeout(self.timeout, self.fleet.pool().get()).await;
        let lent = lent.map_err(|_| silence(self.timeout))?;
        let client = lent.map_err(|error| Failure::unavailable(&error))?;
        let millis = self.timeout.as_millis().min(i32::MAX as u128);
        // Compiling the views' plans takes longer than running them.
        let begin = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = {millis};
             SET LOCAL idle_in_transaction_session_timeout = '10s';
             SET LOCAL jit = off; SET LOCAL timezone = 'UTC'; SET LOCAL extra_float_digits = 1;
             SELECT set_config('transaction_timeout', '0', true)
             WHERE current_setting('transaction_timeout', true) IS NOT NULL"
        );
        let work = async {
            client.batch_execute(&begin).await?;
            let value = body(&client).await?;
            client.batch_execute("COMMIT").await?;
            Ok(value)
        };
        // The server gives up first if it can, as then nothing is left in doubt.
        let outcome = timeout(self.timeout + Duration::from_secs(1), work).await;
        let outcome = outcome.unwrap_or_else(|_| Err(silence(self.timeout)));
        if outcome.is_err() {
            drop(Object::take(client));
        }
        outcome
    }

    /// Runs a query, and returns its rows as JSON objects.
    pub async fn select(&self, sql: &str, filter: &Filter) -> Result<Answer, Failure> {
        // As bytes, since one key that is not UTF-8 would fail the whole answer as text.
        let sql = format!(
            "SELECT {}._utf8_bytes(row_to_json(answer)::text) FROM ({sql}) answer",
            self.schema
        );
        let params: Vec<_> =
            filter.values.iter().map(|value| (value as &(dyn ToSql + Sync), Type::TEXT)).collect();
        self.transaction(async |client| {
            let now = client.query_typed_one("SELECT to_json(now())::text", &[]).await?;
            let rows = client.query_typed(&sql, &params).await?;
            let objects = rows
                .into_iter()
                .map(|row| row.try_get(0).map(|bytes| String::from_utf8_lossy(bytes).into_owned()));
            let objects = objects.collect::<Result<_, _>>()?;
            Ok(Answer { now: parse(now.try_get(0)?)?, objects })
        })
        .await
    }

    /// How many rows of a table or view pass the filter.
    pub async fn count(&self, relation: &str, filter: &Filter) -> Result<u64, Failure> {
        #[derive(serde::Deserialize)]
        struct Count {
            count: u64,
        }
        let sql = format!("SELECT count(*) FROM {}.{relation} WHERE {filter}", self.schema);
        let counts = self.select(&sql, filter).await?.parse::<Count>()?;
        Ok(counts.iter().map(|row| row.count).sum())
    }
}

pub fn silence(waited: Duration) -> Failure {
    Failure::CouldNot(format!("the database gave no answer in {}", text::exact(waited)))
}

pub struct Answer {
    /// The database's clock, which ages are counted from.
    pub now: Timestamp,
    pub objects: Vec<String>,
}

impl Answer {
    pub fn parse<T: DeserializeOwned>(&self) -> Result<Vec<T>, Failure> {
        self.objects.iter().map(|object| parse(object)).collect()
    }
}

fn parse<T: DeserializeOwned>(json: &str) -> Result<T, Failure> {
    serde_json::from_str(json)
        .map_err(|error| Failure::CouldNot(format!("the schema gave an odd answer: {error}")))
}

/// Conditions that must all hold, with their values as parameters. It displays as SQL.
#[derive(Clone, Default)]
pub struct Filter {
    conditions: Vec<String>,
    values: Vec<String>,
}

impl Filter {
    /// Adds a condition if there is a value. Each `?` in it stands for the value, as text.
    pub fn and(mut self, condition: &str, value: Option<impl Into<String>>) -> Self {
        if let Some(value) = value {
            self.values.push(value.into());
            self.conditions.push(condition.replace('?', &format!("${}", self.values.len())));
        }
        self
    }

    /// Adds a condition that has no value.
    pub fn and_always(mut self, condition: &str) -> Self {
        self.conditions.push(condition.into());
        self
    }

    pub fn row(kind: Option<&String>, key: Option<&String>) -> Self {
        Self::default().and("kind = ?", kind).and("key = ?", key)
    }

    pub fn within(self, scope: Option<&String>) -> Self {
        let scope = scope.filter(|scope| !scope.is_empty());
        self.and("starts_with(scope || '/', ? || '/')", scope)
    }

    /// Lets `column` be any of `choices`, unless there are none.
    pub fn among(self, column: &str, choices: &[impl clap::ValueEnum]) -> Self {
        let words: Vec<_> = choices.iter().map(crate::args::word).collect();
        let words = (!words.is_empty()).then(|| words.join(","));
        self.and(&format!("{column} = ANY (string_to_array(?, ','))"), words)
    }
}

impl std::fmt::Display for Filter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("true")?;
        self.conditions.iter().try_for_each(|condition| write!(f, " AND {condition}"))
    }
}
