//! How a fenced transaction ends: by its commit, by a rollback, or by being dropped.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use pgfleet_actors::worker::mail::Taken;
use postgres_protocol::escape::escape_literal;
use tokio::time::timeout;

use super::FencedError::{Aborted, ClaimLost, OutcomeUnknown};
use super::calls::Fence;
use super::connections::{BLOCKING_TIMEOUT, Name, PROMPT_TIMEOUT};
use super::error::NOT_PREPARED;
use super::pending::Pending;
use super::wire::{Borrowed, Wire};
use super::{FencedClaim, FencedError};
use crate::StopReason;
use crate::pg::{DriverError, silence};

/// The SQLSTATE of our commit, if the pass has ended the transaction itself.
const ENDED_BY_PASS: &str = "25000";

/// Its SQLSTATE if the stored checkpoint is not the one that the work began from.
const CHECKPOINT_CHANGED: &str = "PF002";

/// Its SQLSTATE if mail that it answers has left the mailbox.
const MAIL_IS_GONE: &str = "PF003";

const SERIALIZATION_FAILURE: &str = "40001";

/// Follows ROLLBACK. It selects the mark, and clears it.
const TAKE_MARK: &str =
    "SELECT coalesce(pg_catalog.current_setting('pgfleet.mark', true), ''); RESET pgfleet.mark";

/// A fenced transaction that has begun. Dropping it rolls it back in the background.
pub(super) struct Open<C: Borrowed> {
    pub(super) fence: Fence,
    /// Taken when the transaction has ended.
    begun: Option<(C, Name)>,
    /// Whether COMMIT was sent and has not been answered.
    is_committing: bool,
}

const IS_OPEN: &str = "the connection is only taken when the transaction is consumed";

impl<C: Borrowed> Open<C> {
    pub(super) fn new(
        claim: &FencedClaim,
        connection: C,
        name: Name,
        to_first_role: Arc<str>,
    ) -> Self {
        claim.context.checkpoint_memory().began();
        let (pending, suspends) = Default::default();
        let fence = Fence { claim: claim.clone(), to_first_role, pending, suspends };
        Self { fence, begun: Some((connection, name)), is_committing: false }
    }

    pub(super) fn connection(&self) -> &C {
        &self.begun.as_ref().expect(IS_OPEN).0
    }

    pub(super) fn parts(&mut self) -> (&Fence, &mut C) {
        (&self.fence, &mut self.begun.as_mut().expect(IS_OPEN).0)
    }

    /// `receipt` is that of the firing or batch that the transaction records, if any.
    pub(super) async fn commit(
        mut self,
        receipt: Option<&str>,
    ) -> Result<(), FencedError<C::Error>> {
        let (fence, connection) = self.parts();
        let sorted = fence.forget_undone(&mut connection.wire()).await;
        let pending = std::mem::take(&mut *fence.pending.lock());
        sorted?;

        let saved = pending.checkpoint();
        let expected = fence.claim.context.checkpoint_memory().commit_begins(saved.is_some());
        let (values, arguments) = pending.arguments(expected.as_deref());
        let timer = fence.claim.context.claim().mailbox.handled_timer();
        let timer = timer.filter(|&timer| pending.answered().all(|mail| mail.id != timer));
        let stores_nothing =
            pending.is_empty() && expected.is_none() && receipt.is_none() && timer.is_none();
        let (schema, token) = (fence.schema(), fence.claim.token());
        let receipt = receipt.map_or("NULL".into(), escape_literal);
        let timer = timer.map_or("NULL".into(), |id| id.0.to_string());
        let call = match connection.is_prepared() {
            // These are the settings that `_commit` and `_check_fence` would have.
            true if stores_nothing => format!(
                "RESET pgfleet.mark; SET LOCAL enable_seqscan = off; SET LOCAL lock_timeout = 500; \
                 EXECUTE pgfleet_bare_commit({token}); SET LOCAL lock_timeout = DEFAULT"
            ),
            true => format!("EXECUTE pgfleet_commit({token}, {arguments}, {receipt}, {timer})"),
            false => format!("SELECT {schema}._commit({token}, {arguments}, {receipt}, {timer})"),
        };
        // The deferred triggers fire first, under the pass's own role.
        let ((before, after), to_first_role) = (C::AROUND_COMMIT, &fence.to_first_role);
        let sql = format!(
            "{before}SET CONSTRAINTS ALL IMMEDIATE; {to_first_role}; {call}; COMMIT{after}"
        );

        self.is_committing = !self.connection().is_closed();
        let answer =
            timeout(BLOCKING_TIMEOUT, self.parts().1.wire().send(values, sql.into())).await;
        match answer.map_err(|_| OutcomeUnknown(silence(BLOCKING_TIMEOUT)))? {
            Ok(_) => self.give_back(),
            Err(error) if error.is_refusal() || !self.is_committing => {
                self.is_committing = false;
                if error.sqlstate() == Some(MAIL_IS_GONE) && !pending.has_second_answer() {
                    self.fence.claim.context.claim().mailbox.note_lost_mail();
                }
                return Err(self.explain(error).await);
            }
            Err(error) => return Err(OutcomeUnknown(error.into_cause())),
        }
        let context = &self.fence.claim.context;
        match saved.or(expected) {
            Some(_) if self.fence.claim.knows_token => context.checkpoint_memory().forget(),
            Some(stored) => context.checkpoint_memory().committed(stored),
            None => {}
        }
        if !pending.is_empty() {
            context.set_dropped_writes(false);
        }
        pending.answered().for_each(Taken::note_fenced_answer);
        if *self.fence.suspends.get_mut() {
            context.cancel(StopReason::Suspended);
        }
        Ok(())
    }

    async fn explain(mut self, error: C::Error) -> FencedError<C::Error> {
        let claim = self.fence.claim.clone();
        match error.sqlstate() {
            Some(ENDED_BY_PASS) => {
                self.rollback().await;
                return claim.refuse_if_escaped().err().unwrap_or(Aborted(error));
            }
            Some(CHECKPOINT_CHANGED) => claim.context.checkpoint_memory().forget(),
            Some(NOT_PREPARED) if claim.connections.may_prepare.swap(false, Ordering::Relaxed) => {
                tracing::warn!(
                    "the app has dropped pgfleet's prepared statements, so commits go without them"
                );
            }
            // Above READ COMMITTED a lost claim shows so too. A new snapshot tells the two apart.
            Some(SERIALIZATION_FAILURE) => {
                let (schema, token) = (self.fence.schema(), claim.token());
                let look = format!("ROLLBACK; BEGIN; SELECT FROM {schema}._claim_of({token})");
                let mut wire = self.parts().1.wire();
                if let Ok(Err(second)) = timeout(PROMPT_TIMEOUT, wire.send(None, look.into())).await
                    && let ClaimLost = FencedError::refused(second, &claim)
                {
                    return ClaimLost;
                }
            }
            _ => {}
        }
        FencedError::refused(error, &claim)
    }

    /// Rolls back, and waits for the server to say so.
    pub(super) async fn rollback(mut self) {
        *self.fence.pending.get_mut() = Pending::default();
        let Some((connection, name)) = &mut self.begun else { return };
        if let Ok(Some(mark)) = timeout(PROMPT_TIMEOUT, connection.roll_back(TAKE_MARK)).await {
            let claim = &self.fence.claim;
            claim.connections.rolled_back(claim.token(), name, &mark);
            self.give_back();
        }
    }

    fn give_back(&mut self) {
        if let Some((connection, name)) = self.begun.take() {
            connection.give_back();
            self.fence.claim.connections.recycle(&name);
        }
    }
}

impl<C: Borrowed> Drop for Open<C> {
    fn drop(&mut self) {
        let claim = &self.fence.claim;
        if !self.fence.pending.get_mut().is_empty() {
            claim.context.set_dropped_writes(true);
        }
        if let Some((mut connection, name)) = self.begun.take() {
            if self.is_committing {
                claim.context.checkpoint_memory().forget();
            }
            let rollback = async move {
                let mark = connection.roll_back(TAKE_MARK).await?;
                connection.give_back();
                Some(mark)
            };
            claim.connections.abandon(rollback, claim.token(), name, self.is_committing);
        }
        claim.context.checkpoint_memory().ended();
        claim.context.claim().mailbox.recheck_held_back();
    }
}
