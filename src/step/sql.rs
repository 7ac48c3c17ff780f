//! Statements outside a transaction that are safe behind a pooler, and that end.

use std::time::Duration;

use bytes::BytesMut;
use tokio::time::timeout;
use tokio_postgres::types::{Format, IsNull, ToSql, Type, to_sql_checked};
use tokio_postgres::{Client, Row};

use crate::transaction::DriverError;
use crate::{BoxError, Tick};

const PATIENCE: Duration = Duration::from_secs(30);

/// A statement's parameters. Each travels as text of no declared type, so the server reads it as
/// whatever the statement needs there, be that a uuid or an enum, and plans with its value.
#[derive(Default)]
pub(crate) struct Params(Vec<Untyped>);

impl Params {
    /// Returns the value's placeholder, which the statement must use.
    pub(crate) fn add(&mut self, value: impl ToString) -> String {
        self.0.push(Untyped(value.to_string()));
        format!("${}", self.0.len())
    }

    /// Runs `sql` unprepared. It must select only built-in types: the driver looks any other up
    /// with a prepared statement, and can deadlock doing so.
    pub(crate) async fn query(
        &self,
        client: &Client,
        sql: &str,
    ) -> Result<Vec<Row>, tokio_postgres::Error> {
        let params: Vec<_> = self.0.iter().map(|value| (value as _, Type::UNKNOWN)).collect();
        client.query_typed(sql, &params).await
    }
}

#[derive(Debug)]
struct Untyped(String);

impl ToSql for Untyped {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, BoxError> {
        out.extend_from_slice(self.0.as_bytes());
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        Format::Text
    }

    to_sql_checked!();
}

/// Runs one worker's statements, which must be safe to repeat.
#[derive(Default)]
pub(crate) struct Reader {
    /// Each one doubles the deadline, so that a statement that really needs long gets there.
    time_outs: u32,
}

impl Reader {
    pub(crate) async fn query(
        &mut self,
        tick: &Tick,
        sql: &str,
        params: &Params,
    ) -> Result<Vec<Row>, BoxError> {
        let patience = PATIENCE * (1 << self.time_outs.min(8));
        let outcome = tokio::select! {
            biased;
            reason = tick.cancelled() => return Err(reason.into()),
            outcome = timeout(patience, on_live_connection(tick, sql, params)) => outcome,
        };
        self.time_outs += u32::from(outcome.is_err());
        outcome.map_err(|_| format!("the database gave no answer in {patience:?}"))?
    }

    /// Restores the first deadline, after a tick that went through.
    pub(crate) fn reset(&mut self) {
        self.time_outs = 0;
    }

    /// For a statement that always selects one row.
    pub(crate) async fn query_one(
        &mut self,
        tick: &Tick,
        sql: &str,
        params: &Params,
    ) -> Result<Row, BoxError> {
        Ok(self.query(tick, sql, params).await?.pop().ok_or("the statement selected no row")?)
    }
}

/// A pool hands out dead connections, so a broken one is not yet a failure.
async fn on_live_connection(tick: &Tick, sql: &str, params: &Params) -> Result<Vec<Row>, BoxError> {
    let mut attempts = 0;
    loop {
        attempts += 1;
        // If the statement is abandoned, the connection closes, so that no borrower waits behind it.
        let lent = tick.connections.lend(tick).await?;
        let outcome = params.query(lent.client(), sql).await;
        let is_broken = outcome.as_ref().is_err_and(|error| !error.is_plain_error());
        if !is_broken {
            lent.give_back();
        }
        if !is_broken || attempts == 3 {
            return Ok(outcome?);
        }
    }
}
