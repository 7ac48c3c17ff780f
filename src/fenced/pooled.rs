//! A connection of the tokio-postgres pool, from the fenced transaction's BEGIN until it is given back.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::future::{OptionFuture, join};
use postgres_protocol::escape::escape_literal;
use tokio_postgres::{Client, SimpleQueryMessage};

use super::Connections;
use super::pending::SEND_AHEAD;
use super::wire::{Borrowed, Message, READ_ONLY, Selected, Wire};
use crate::Cause;
use crate::pg::{Lent, answered, handshake};

type DriverResult<T> = Result<T, tokio_postgres::Error>;

pub(super) struct Pooled {
    pub(super) lent: Lent,
    pub(super) is_prepared: bool,
}

/// Returns whether the commit's statements are prepared. It tries that once for each connection.
pub(super) async fn prepare(lent: &mut Lent, connections: &Connections) -> Result<bool, Cause> {
    if !connections.may_prepare.load(Ordering::Relaxed) {
        return Ok(false);
    }
    if lent.session.is_prepared.is_none() {
        let process_id = handshake::process_id(lent.client()).unwrap_or(0);
        let sql = format!("SELECT WHERE {}._prepare_session({process_id})", connections.schema);
        let rows = answered(lent.client().query_typed(&sql, &[]).await)?;
        let is_prepared = rows.is_ok_and(|rows| !rows.is_empty())
            && answered(lent.client().prepare_cached(SEND_AHEAD).await)?.is_ok();
        lent.session.is_prepared = Some(is_prepared);
    }
    Ok(lent.session.is_prepared == Some(true))
}

/// Runs `sql`, and gives the statement that switches to the connection's own role.
pub(super) async fn begin(lent: &Lent, sql: String) -> Result<DriverResult<Arc<str>>, Cause> {
    if let Some(known) = &lent.session.to_role {
        return Ok(answered(lent.client().batch_execute(&sql).await)?.map(|()| known.clone()));
    }
    let role = select_if_writable(lent.client(), &format!("{sql}; SHOW role")).await?;
    let role = role.map(|role| escape_literal(role.as_deref().unwrap_or("none")));
    Ok(role.map(|role| format!("SET LOCAL role = {role}").into()))
}

/// Runs `sql`, and gives the value that it selects. A connection that has turned read-only is of no
/// use: after a failover it leads to the old server, whose checkpoints are stale.
pub(super) async fn select_if_writable(
    client: &Client,
    sql: &str,
) -> Result<DriverResult<Option<String>>, Cause> {
    let sql = format!("{sql}; SHOW transaction_read_only");
    match answered(client.simple_query(&sql).await)?.map(first_columns) {
        Ok(mut values) => match values.pop().flatten().as_deref() {
            Some("off") => Ok(Ok(values.pop().flatten())),
            _ => Err(READ_ONLY.into()),
        },
        // The old server also refuses a claim that was made on the new one.
        Err(refusal) => {
            match client.simple_query("SHOW transaction_read_only").await.map(first_columns) {
                Ok(values) if values == [Some("on".to_owned())] => Err(READ_ONLY.into()),
                _ => Ok(Err(refusal)),
            }
        }
    }
}

fn first_columns(answer: Vec<SimpleQueryMessage>) -> Vec<Option<String>> {
    let value = |message| match message {
        SimpleQueryMessage::Row(row) => Some(row.try_get(0).ok().flatten().map(str::to_owned)),
        _ => None,
    };
    answer.into_iter().filter_map(value).collect()
}

async fn send_one(client: &Client, message: Message) -> DriverResult<Selected> {
    if message.params.0.is_empty() {
        let text = first_columns(client.simple_query(&message.sql).await?).pop().flatten();
        return Ok(Selected { text, bigint: None });
    }
    let row = message.params.query(client, &message.sql).await?.pop();
    Ok(row
        .map(|row| Selected { text: row.try_get(0).ok(), bigint: row.try_get(0).ok() })
        .unwrap_or_default())
}

impl Wire for &Pooled {
    type Error = tokio_postgres::Error;

    /// Both are sent in the same poll, so a call that is dropped is not left halfway.
    async fn send(&mut self, first: Option<Message>, last: Message) -> DriverResult<Selected> {
        let client = self.lent.client();
        let to_prepare =
            first.as_ref().filter(|first| self.is_prepared && !first.params.0.is_empty());
        let prepared =
            OptionFuture::from(to_prepare.map(|first| client.prepare_cached(&first.sql)));
        let prepared = prepared.await.transpose()?;
        let first = first.map(async |first| match prepared {
            Some(statement) => {
                let params = first.params.typed();
                let values: Vec<_> = params.iter().map(|(value, _)| *value).collect();
                client.execute(&statement, &values).await.map(drop)
            }
            None => send_one(client, first).await.map(drop),
        });
        let (first, last) = join(OptionFuture::from(first), send_one(client, last)).await;
        first.transpose().and(last)
    }
}

impl Borrowed for Pooled {
    type Error = tokio_postgres::Error;

    const AROUND_COMMIT: (&str, &str) = ("", "");

    fn wire(&mut self) -> impl Wire<Error = Self::Error> {
        &*self
    }

    fn is_prepared(&self) -> bool {
        self.is_prepared
    }

    fn is_closed(&self) -> bool {
        self.lent.client().is_closed()
    }

    async fn roll_back(&mut self, take_mark: &str) -> Option<String> {
        // The server may have turned read-only, which the next BEGIN then finds out.
        self.lent.session.to_role = None;
        self.wire().send(None, format!("ROLLBACK; {take_mark}").into()).await.ok()?.text
    }

    fn give_back(self) {
        self.lent.give_back();
    }
}
