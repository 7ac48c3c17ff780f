//! What a pass can do in a fenced transaction, whichever driver carries it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use pgfleet_actors::json;
use pgfleet_actors::messages::to_json;
use pgfleet_actors::store::command::Command;
use pgfleet_actors::worker::mail::{ChangedTimer, Taken};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::FencedClaim;
use super::connections::BLOCKING_TIMEOUT;
use super::pending::{Pending, READ_MARKERS};
use super::wire::{Message, Selected, Wire};
use crate::pg::{Params, Value, silence};
use crate::schema::Schema;
use crate::store::command;
use crate::{Error, FencedError, RowMessage};

/// What is known of an open transaction.
pub(super) struct Fence {
    pub(super) claim: FencedClaim,
    /// The statement that switches to the role that the transaction began with.
    pub(super) to_first_role: Arc<str>,
    pub(super) pending: Mutex<Pending>,
    pub(super) suspends: AtomicBool,
}

impl Fence {
    pub(super) fn schema(&self) -> &Schema {
        &self.claim.connections.schema
    }

    pub(super) async fn checkpoint<W: Wire, T: DeserializeOwned>(
        &self,
        mut wire: W,
    ) -> Result<Option<T>, FencedError<W::Error>> {
        self.forget_undone(&mut wire).await?;
        let pending = self.pending.lock().checkpoint();
        if let Some(json) = pending.or_else(|| self.claim.recall_checkpoint()) {
            return parse_checkpoint(Some(&json));
        }
        let stored = self.select(&mut wire, self.claim.select_checkpoint().into()).await?;
        parse_checkpoint(stored.text.as_deref())
    }

    pub(super) fn save_checkpoint<E>(
        &self,
        value: &(impl Serialize + ?Sized),
    ) -> Result<(), FencedError<E>> {
        if self.claim.is_in_handler {
            let why = "a schedule or a cursor keeps its own position in the row's checkpoint; \
                       write the handler's state to a table instead";
            return Err(FencedError::Invalid(why.into()));
        }
        let json = to_json("it", value)
            .map_err(|why| FencedError::Checkpoint(serde::ser::Error::custom(why)))?;
        self.pending.lock().set_checkpoint(json).map_err(FencedError::Invalid)
    }

    /// `reply` is JSON.
    pub(super) async fn answer(
        &self,
        mut wire: impl Wire,
        mail: &Taken,
        reply: Arc<str>,
    ) -> Result<(), Error> {
        if mail.is_answered() || self.pending.lock().has_answer(mail) {
            self.forget_undone(&mut wire).await.map_err(FencedError::into_answer)?;
        }
        self.pending.lock().answer(mail, reply)
    }

    pub(super) async fn suspend<W: Wire>(
        &self,
        mut wire: W,
        reason: &str,
    ) -> Result<(), FencedError<W::Error>> {
        let sql = format!("SELECT {}._suspend({}, $1)::text", self.schema(), self.claim.token());
        // Postgres stores no NUL.
        let params = Params(vec![Value::Text(Some(reason.replace('\0', "\u{fffd}")))]);
        self.select(&mut wire, Message { sql, params }).await?;
        self.suspends.store(true, Ordering::Relaxed);
        Ok(())
    }

    pub(super) async fn send(
        &self,
        mut wire: impl Wire,
        message: impl RowMessage,
    ) -> Result<u64, Error> {
        let command: Command = message.into();
        self.pending.lock().changed_timers.extend(ChangedTimer::by(&command, &self.claim.context));
        let query = |sql, params| async move {
            let count = self.select(&mut wire, Message { sql, params }).await;
            Ok(count.map_err(FencedError::into_answer)?.bigint)
        };
        command::check_and_apply(self.schema(), command, query).await
    }

    /// Drops the pending writes that a rollback to a savepoint has undone.
    pub(super) async fn forget_undone<W: Wire>(
        &self,
        wire: &mut W,
    ) -> Result<(), FencedError<W::Error>> {
        wire.check_usable()?;
        if self.pending.lock().has_markers() {
            let forget = self.pending.lock().forget_undone();
            let standing = self.ask(wire, None, READ_MARKERS.to_owned().into()).await?;
            forget(&mut self.pending.lock(), &standing.text.unwrap_or_default());
        }
        Ok(())
    }

    /// Runs a SELECT under the first role, and switches back in the same statement.
    async fn select<W: Wire>(
        &self,
        wire: &mut W,
        mut select: Message,
    ) -> Result<Selected, FencedError<W::Error>> {
        let switch = format!(
            "SELECT pg_catalog.set_config('pgfleet.role', pg_catalog.current_setting('role'), true); {}",
            self.to_first_role
        );
        select.sql +=
            ", pg_catalog.set_config('role', pg_catalog.current_setting('pgfleet.role'), true)";
        self.ask(wire, Some(switch.into()), select).await
    }

    async fn ask<W: Wire>(
        &self,
        wire: &mut W,
        first: Option<Message>,
        last: Message,
    ) -> Result<Selected, FencedError<W::Error>> {
        wire.check_usable()?;
        match timeout(BLOCKING_TIMEOUT, wire.send(first, last)).await {
            Ok(answer) => answer.map_err(|error| FencedError::refused(error, &self.claim)),
            Err(_) => Err(FencedError::Unavailable(silence(BLOCKING_TIMEOUT))),
        }
    }
}

pub(crate) fn parse_checkpoint<T: DeserializeOwned, E>(
    json: Option<&str>,
) -> Result<Option<T>, FencedError<E>> {
    json.map(json::from_str).transpose().map_err(FencedError::Checkpoint)
}
