//! A claim, together with the connections on which its transactions run.

use std::sync::Arc;

use pgfleet_actors::worker::WorkerContext;
use serde::de::DeserializeOwned;

use super::connections::PROMPT_TIMEOUT;
use super::pooled::select_if_writable;
use super::{Connections, parse_checkpoint};
use crate::pg::{Lender, Lent, borrow, close_idle};
use crate::{Cause, FencedError, TransactionError};

#[derive(Clone)]
pub(crate) struct FencedClaim {
    pub(crate) context: WorkerContext,
    pub(crate) connections: Arc<Connections>,
    /// Whether the handler of a firing or a batch is using it.
    pub(crate) is_in_handler: bool,
    /// Whether the worker was built with the token, and so could save its checkpoint through SQL.
    pub(crate) knows_token: bool,
}

impl FencedClaim {
    pub(crate) fn token(&self) -> i64 {
        self.context.claim().token.0
    }

    /// Reads the slot's checkpoint outside any transaction.
    pub(crate) async fn checkpoint<T: DeserializeOwned>(
        &self,
    ) -> Result<Option<T>, TransactionError> {
        self.connections.settle_doubts(self).await.map_err(FencedError::Unavailable)?;
        if let Some(json) = self.recall_checkpoint() {
            return parse_checkpoint(Some(&json));
        }
        let sql = &self.select_checkpoint();
        let read = borrow(self, PROMPT_TIMEOUT, |lent| async move {
            let json = select_if_writable(lent.client(), sql).await?;
            lent.give_back();
            Ok(json)
        });
        parse_checkpoint(read.await?.map_err(|error| FencedError::refused(error, self))?.as_deref())
    }

    pub(super) fn select_checkpoint(&self) -> String {
        format!("SELECT {}._load_checkpoint({})::text", self.connections.schema, self.token())
    }

    pub(super) fn recall_checkpoint(&self) -> Option<Arc<str>> {
        if self.context.claim().is_given_up() {
            return None;
        }
        self.context.checkpoint_memory().recall()
    }

    /// Returns once a transaction may begin: no earlier COMMIT under this claim can still take effect.
    pub(super) async fn wait_for_last_commit<E>(&self) -> Result<(), FencedError<E>> {
        self.check_may_begin()?;
        self.connections.settle_doubts(self).await.map_err(FencedError::Unavailable)
    }

    /// Fails if the claim has been given up. A task that outlives its pass could otherwise keep the
    /// claim locked, commit after commit, and so keep it from being released.
    pub(super) fn check_may_begin<E>(&self) -> Result<(), FencedError<E>> {
        if self.context.claim().is_given_up() {
            return Err(FencedError::ClaimLost);
        }
        self.refuse_if_escaped()
    }

    pub(super) fn refuse_if_escaped<E>(&self) -> Result<(), FencedError<E>> {
        let why = "a pass sent COMMIT itself, so its writes were committed around the fence, and a retry \
                   would repeat them; it gets no further transaction under this claim. End a transaction \
                   only with commit(), and nest one with a savepoint";
        match self.connections.has_escaped(self.token()) {
            true => Err(FencedError::Invalid(why.into())),
            false => Ok(()),
        }
    }

    pub(crate) fn describe(&self, name: &str, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let held = self.context.claim();
        let mut fields = f.debug_struct(name);
        fields.field("kind", &held.kind).field("key", &held.key).field("token", &self.token());
        fields.finish_non_exhaustive()
    }
}

impl Lender for FencedClaim {
    type Connection = Lent;
    type Error = TransactionError;

    async fn lend(&self) -> Result<Lent, TransactionError> {
        self.connections.lend(self).await
    }

    fn discard(&self, why: Cause) -> TransactionError {
        close_idle(&self.connections.pool);
        FencedError::Unavailable(why)
    }
}
