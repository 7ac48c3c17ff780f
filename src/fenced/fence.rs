//! The statements and the bookkeeping of a fenced transaction, whichever driver carries it.
//!
//! Its first statement names the transaction after its lease, so that a sweep can end it if this
//! process freezes. The fence and COMMIT travel in one message, so that a frozen process cannot sit
//! on the fence's locks.
//!
//! A pass may switch to a role that has no rights on our schema. So each of our statements runs
//! under the role that the transaction began with, and leaves the pass its own.
//!
//! Postgres cannot be made to refuse a COMMIT that the pass sends itself, short of taking the snapshot
//! before the pass can choose an isolation level. So the transaction sets a *mark* on its session, which
//! our commit clears and a rollback undoes. A mark that is still there shows such a COMMIT.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use pgfleet_actors::json;
use pgfleet_actors::worker::mail::Taken;
use postgres_protocol::escape::escape_literal;
use serde::Serialize;

use super::FencedClaim;
use super::connections::Name;
use crate::pg::{Params, Value};
use crate::schema::Schema;
use crate::{Error, FencedError, StopReason};

/// The SQLSTATE of our commit, if the pass has ended the transaction itself.
pub(super) const ENDED_BY_PASS: &str = "25000";

/// Follows ROLLBACK. It selects the mark, and clears it.
pub(super) const TAKE_MARK: &str =
    "SELECT coalesce(pg_catalog.current_setting('pgfleet.mark', true), ''); RESET pgfleet.mark";

/// The SQLSTATE of a second answer to mail.
const ALREADY_ANSWERED: &str = "PF003";

/// The functions that take the token and one text.
pub(super) const LOAD_CHECKPOINT: &str = "_load_checkpoint($1)::text";
pub(super) const SAVE_CHECKPOINT: &str = "_save_checkpoint($1, $2::jsonb)";
pub(super) const SUSPEND: &str = "_suspend($1, $2)";

pub(super) struct Fence {
    pub(super) claim: FencedClaim,
    /// Taken once it has a connection, or each transaction that waits for one would need its own.
    name: OnceLock<Name>,
    /// The role that the transaction began with, as a string literal.
    first_role: String,
    /// Whether COMMIT was sent and has not been answered.
    pub(super) committing: bool,
    suspends: AtomicBool,
    /// The mail that the transaction has answered.
    answered: Mutex<Vec<Taken>>,
}

impl Fence {
    /// Fails if the claim has been given up. A task that outlives its pass could otherwise keep the
    /// claim locked, commit after commit, and so keep it from being released.
    pub(super) fn new<E>(claim: &FencedClaim) -> Result<Self, FencedError<E>> {
        if claim.context.claim().is_given_up() {
            return Err(FencedError::ClaimLost);
        }
        refuse_if_escaped(claim)?;
        Ok(Self {
            claim: claim.clone(),
            name: OnceLock::new(),
            first_role: String::new(),
            committing: false,
            suspends: false.into(),
            answered: Mutex::default(),
        })
    }

    pub(super) fn schema(&self) -> &Schema {
        &self.claim.connections.schema
    }

    /// Follows BEGIN, and selects the role for [`began_as`](Self::began_as). It takes no snapshot.
    pub(super) fn opening_sql(&self) -> String {
        format!("{}; SHOW role", self.naming_sql())
    }

    pub(super) fn naming_sql(&self) -> String {
        let name = self.name.get_or_init(|| self.claim.connections.name(&self.claim));
        format!("SET LOCAL application_name = '{0}'; SET pgfleet.mark = '{0}'", name.text)
    }

    pub(super) fn began_as(&mut self, role: Option<&str>) {
        self.first_role = escape_literal(role.unwrap_or("none"));
    }

    /// The statements that run `select` under the first role: one without parameters that switches
    /// to it, and one that selects the same as `select` and switches back.
    pub(super) fn under_first_role(&self, select: &str) -> (String, String) {
        let switch = format!(
            "SELECT pg_catalog.set_config('pgfleet.role', pg_catalog.current_setting('role'), true); \
             SET LOCAL role = {}",
            self.first_role
        );
        let back =
            "pg_catalog.set_config('role', pg_catalog.current_setting('pgfleet.role'), true)";
        (switch, format!("{select}, {back}"))
    }

    /// The deferred triggers fire first, under the pass's own role. `receipt` is that of the firing or
    /// batch that the transaction records, if any.
    pub(super) fn commit_sql(&self, receipt: Option<&str>) -> String {
        let (schema, token) = (self.schema(), self.claim.token());
        let record =
            |receipt| format!("{schema}._record_progress({token}, {}), ", escape_literal(receipt));
        format!(
            "SET CONSTRAINTS ALL IMMEDIATE; SET LOCAL role = {}; RESET pgfleet.mark; \
             SELECT {}{schema}._check_fence({token}, true); COMMIT",
            self.first_role,
            receipt.map(record).unwrap_or_default(),
        )
    }

    /// Above READ COMMITTED, a lost claim shows as a failure to serialize. This statement, sent
    /// after the transaction has ended, tells the two apart.
    pub(super) fn fresh_look_sql(&self) -> String {
        format!("SELECT {}._claim_of({})", self.schema(), self.claim.token())
    }

    /// The JSON of a checkpoint to save.
    pub(super) fn checkpoint_json<E>(
        &self,
        value: &(impl Serialize + ?Sized),
    ) -> Result<String, FencedError<E>> {
        if self.claim.is_in_handler {
            let why = "a schedule or a cursor keeps its own position in the row's checkpoint; \
                       write the handler's state to a table instead";
            return Err(FencedError::Invalid(why.into()));
        }
        json::to_string(value).map_err(FencedError::Checkpoint)
    }

    pub(super) fn note_suspension(&self) {
        self.suspends.store(true, Ordering::Relaxed);
    }

    /// The statement that answers mail with a reply, which is JSON.
    pub(super) fn answer_sql(&self, mail: &Taken, reply: &str) -> (String, Params) {
        let [token, id] = [self.claim.token(), mail.id.0].map(|id| Value::BigInt(Some(id)));
        let params = Params(vec![token, id, Value::Text(Some(reply.into()))]);
        (format!("SELECT {}._answer_mail($1, $2, $3::jsonb)", self.schema()), params)
    }

    /// Takes in the outcome of [`answer_sql`](Self::answer_sql).
    pub(super) fn note_answer(
        &self,
        mail: &Taken,
        outcome: Result<(), Error>,
    ) -> Result<(), Error> {
        outcome.map_err(|error| match error {
            Error::Database { sqlstate, .. } if sqlstate == ALREADY_ANSWERED => {
                Error::AlreadyAnswered
            }
            other => other,
        })?;
        self.answered.lock().push(mail.clone());
        Ok(())
    }

    pub(super) fn committed(&mut self) {
        self.ended();
        self.answered.lock().iter().for_each(Taken::note_fenced_answer);
        if *self.suspends.get_mut() {
            self.claim.context.cancel(StopReason::Suspended);
        }
    }

    /// The transaction has ended for certain.
    pub(super) fn ended(&self) {
        self.name.get().into_iter().for_each(|name| self.claim.connections.recycle(name));
    }

    /// The server has confirmed the rollback, and given this mark.
    pub(super) fn rolled_back(&self, mark: &str) {
        if let Some(name) = self.name.get() {
            self.claim.connections.rolled_back(self.claim.token(), name, mark);
        }
        self.ended();
    }

    /// Ends the transaction in the background. `rollback` gives the mark, if the server confirmed it.
    pub(super) fn abandon(
        &mut self,
        rollback: impl Future<Output = Option<String>> + Send + 'static,
    ) {
        // One that has no name has not begun.
        if let Some(name) = self.name.take() {
            self.claim.connections.abandon(rollback, self.claim.token(), name, self.committing);
        }
    }
}

pub(super) fn refuse_if_escaped<E>(claim: &FencedClaim) -> Result<(), FencedError<E>> {
    let why = "a pass sent COMMIT itself, so its writes were committed around the fence, and a retry \
               would repeat them; it gets no further transaction under this claim. End a transaction \
               only with commit(), and nest one with a savepoint";
    match claim.connections.has_escaped(claim.token()) {
        true => Err(FencedError::Invalid(why.into())),
        false => Ok(()),
    }
}

/// Postgres stores no NUL.
pub(super) fn storable(reason: &str) -> String {
    reason.replace('\0', "\u{fffd}")
}
