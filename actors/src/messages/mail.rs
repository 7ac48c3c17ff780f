//! The messages that send mail to a row's worker.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use actix::Message;
use serde::Serialize;

use super::RowMessage;
use crate::Error;
use crate::model::check_period;
use crate::store::command::{Command, refusal};
use crate::store::{Due, Outgoing};
use crate::trace::TraceParent;

/// The most bytes of a body or a reply, as JSON.
const MOST_BYTES: usize = 1 << 20;

/// Writes a body, a reply or a checkpoint as JSON that Postgres can store. `what` names it in an error.
pub fn to_json(what: &str, value: &(impl Serialize + ?Sized)) -> Result<Arc<str>, String> {
    let json = crate::json::to_string(value)
        .map_err(|error| format!("{what} does not serialize to JSON: {error}"))?;
    let len = crate::json::stored_len(&json)
        .map_err(|part| format!("{what} holds {part}, which Postgres cannot store"))?;
    if len > MOST_BYTES {
        return Err(format!(
            "{what} is {len} bytes long as Postgres writes it; the limit is 1 MiB"
        ));
    }
    Ok(json.into())
}

fn outgoing(kind: String, key: String, body: &impl Serialize) -> Outgoing {
    let mut mail = Outgoing::new(kind, key, to_json("the body", body));
    set_trace(&mut mail, TraceParent::current());
    mail
}

fn set_trace(mail: &mut Outgoing, parent: Option<TraceParent>) {
    if let Some(parent) = parent {
        mail.traceparent = Some(parent.to_string().into());
    }
}

/// Sends mail to a row's worker, wherever it runs, and waits only until the mail is stored.
///
/// The mail stays until the worker has answered or refused it, through handoffs, crashes and suspensions. It is
/// stored even if its row is suspended or no replica can run it. One that is sent again after [`Error::Unavailable`]
/// may be stored twice, unless it has an [idempotency key](Self::idempotency_key).
///
/// The answer is 1, or [`Error::UnknownRow`], [`Error::MailboxFull`], [`Error::IdempotencyKeyReused`], or [`Error::Invalid`] for
/// a row with no limit or a value past its limit. The sender's role needs EXECUTE on the SQL function `tell`, for
/// asks too.
///
/// Removing a row discards its mail. That is never delivered, even if the row is declared again, and is deleted
/// within a few minutes. A pass may still take mail that its replica had already fetched, but cannot answer it.
///
/// # Order
///
/// - A fleet stores each row's mail in the order in which it was given it, so many messages can be under way to one
///   row.
/// - Mail from one transaction arrives in the order in which it was sent.
/// - Mail that committed before other mail was sent comes first. Mail whose transaction commits late is delivered
///   then, and is never skipped.
/// - Mail that was set aside and is resent comes before what is sent afterwards. Mail that was already waiting may
///   come first, until the row's replica has heard of the resend.
///
/// # In a transaction
///
/// The mail is delivered only if the transaction commits. If the database refuses the mail, the transaction is
/// aborted. A sender reads the end of the mailbox, so two `SERIALIZABLE` transactions that send at once may fail to
/// serialize.
///
/// A transaction that sets or cancels a timer, or uses an idempotency key, has that timer or key locked until it
/// ends. Another transaction that wants the same one waits. A fleet keeps such mail in its queue, with all later mail
/// to that row, and sends other rows' mail meanwhile.
///
/// # Limits
///
/// - A mailbox holds 10,000 waiting messages, not counting set-aside mail and expired asks. Senders take no lock, so
///   concurrent transactions can exceed that by as much as they send. A full mailbox may go on refusing for 2 s,
///   unless its first mail has left.
/// - Through a fleet, a tell fails with [`Error::Unavailable`] after 10 s in which no message has gone through, or
///   after 10 minutes in all. The error's text says so if the mail was never sent. [`RowMessage`] has the bound on
///   that queue.
#[derive(Clone, Debug)]
#[must_use]
pub struct Tell(Outgoing);

impl Tell {
    /// To the row of this kind and key.
    ///
    /// The body may have 1 MiB as Postgres writes JSON, with a space after each comma and colon, and no NUL
    /// character. `Tick::checkpoint` says how values come back from JSON.
    pub fn new(kind: impl Into<String>, key: impl Into<String>, body: impl Serialize) -> Self {
        Self(outgoing(kind.into(), key.into(), &body))
    }

    /// Keeps the mail out of the mailbox until this time on the database's clock, at most 100 years
    /// from now. If that has passed, it is delivered at once. The times of jiff, chrono and time convert.
    ///
    /// Delayed mail is never early, and blocks nothing while it waits. It waits through outages, suspensions and the
    /// row's retirement. When it is due it joins the mailbox, even a full one, behind what was sent before that time.
    /// A row may have 10,000 delayed messages besides those in its mailbox, and replacing a timer is always allowed.
    ///
    /// It costs nothing until it is due, as a replica keeps only the earliest time. The oldest active replica
    /// delivers for the whole fleet. If that one hangs, any other does so at its next reconcile once the mail is a
    /// second overdue. Without LISTEN, mail can be up to two reconciles late.
    pub fn at(mut self, time: impl TryInto<SystemTime>) -> Self {
        self.0.due = Some(time.try_into().map_or(Due::After(Duration::MAX), Due::At));
        self
    }

    /// As [`at`](Self::at), counted from when the mail is stored.
    pub fn after(mut self, delay: Duration) -> Self {
        self.0.due = Some(Due::After(delay));
        self
    }

    /// Gives the mail a name of 1 to 512 bytes, and replaces the row's timer of that name, even one that was set
    /// aside. [`CancelTimer`] takes a timer away and sets no other.
    ///
    /// Once either has committed, the old timer cannot be answered, even by a pass that has taken it or is retrying
    /// it. That pass's commit fails, or its `done` gives [`Error::AlreadyAnswered`], and the row ticks again. This
    /// does not count as a failure of the row, unless it happens twice running. `Mail::timer` shows how a pass
    /// repeats a timer.
    ///
    /// While an old snapshot is open, Postgres keeps each replaced timer, and every further replacement of that timer
    /// has to read past them all.
    pub fn timer(mut self, name: impl Into<String>) -> Self {
        self.0.timer = Some(name.into());
        self
    }

    /// Makes it safe to send again. If the row knows this key of 1 to 512 bytes, nothing is stored and the answer is
    /// still 1. SQL and the CLI give the first mail's id.
    ///
    /// The row remembers the key until 24 hours after the mail was answered, cancelled or dropped, even if it is
    /// retired. The same key with another body, another timer's name or another sort of message is
    /// [`Error::IdempotencyKeyReused`]. The due time may differ, and the first one stands.
    pub fn idempotency_key(mut self, key: impl Into<String>) -> Self {
        self.0.idempotency_key = Some(key.into());
        self
    }

    /// Sets the mail's trace context, as the value of a W3C `traceparent` header. One that is not
    /// valid is ignored. With the feature `opentelemetry`, the default is that of the span in which `new` was called.
    pub fn traceparent(mut self, header: impl AsRef<str>) -> Self {
        set_trace(&mut self.0, TraceParent::parse(header.as_ref()));
        self
    }
}

impl Message for Tell {
    type Result = Result<u64, Error>;
}

impl RowMessage for Tell {}

impl From<Tell> for Command {
    fn from(Tell(mail): Tell) -> Self {
        Self::Tell(mail.into())
    }
}

/// Cancels a row's [timer](Tell::timer). Once this has committed, the timer cannot be answered, even
/// by a pass that has taken it.
///
/// The answer is 1, or 0 if there was no such timer, as when it has been answered already. A row that does
/// not exist is [`Error::UnknownRow`], unless its kind is on demand.
#[derive(Clone, Debug)]
#[must_use]
pub struct CancelTimer(Command);

impl CancelTimer {
    /// For the timer of this name, on the row of this kind and key. The row may be retired.
    pub fn new(kind: impl Into<String>, key: impl Into<String>, timer: impl Into<String>) -> Self {
        Self(Command::CancelTimer { kind: kind.into(), key: key.into(), timer: timer.into() })
    }
}

impl Message for CancelTimer {
    type Result = Result<u64, Error>;
}

impl RowMessage for CancelTimer {}

impl From<CancelTimer> for Command {
    fn from(CancelTimer(command): CancelTimer) -> Self {
        command
    }
}

/// Sends mail to a row's worker, wherever it runs, and waits for its reply as an `R`.
///
/// A handoff only delays it. It is not handed to the worker after its time-out, and dropping the
/// future withdraws it if the worker has not read it yet.
///
/// | Error | Did it take effect? |
/// | --- | --- |
/// | [`UnknownRow`](Error::UnknownRow), [`Suspended`](Error::Suspended), [`Unserved`](Error::Unserved), [`MailboxFull`](Error::MailboxFull), [`IdempotencyKeyReused`](Error::IdempotencyKeyReused), [`Invalid`](Error::Invalid), [`QueueFull`](Error::QueueFull), [`Stopped`](Error::Stopped) | No. It was not stored. |
/// | [`Refused`](Error::Refused) | The worker refused it, or could not read it. |
/// | [`UnreadableReply`](Error::UnreadableReply) | Yes, but the reply is not an `R`. |
/// | [`NoAnswer`](Error::NoAnswer), [`NoAnswerPoolHeld`](Error::NoAnswerPoolHeld), [`Unavailable`](Error::Unavailable), [`Died`](Error::Died) | It may have. |
///
/// The asker is not told that a pass has failed: that error is stored with the row, and the ask waits for the next
/// try. It does get `Refused` if the reply cannot be stored, or the ask is set aside. Asks that are waiting when
/// their fleet shuts down fail, so let your requests finish first. [`Tell`] has the order of mail and the mailbox's
/// limits.
#[must_use]
pub struct Ask<R = serde_json::Value> {
    pub(crate) mail: Outgoing,
    timeout: Duration,
    reply: PhantomData<fn() -> R>,
}

impl<R> Ask<R> {
    /// To the row of this kind and key. The body is as for [`Tell::new`].
    pub fn new(kind: impl Into<String>, key: impl Into<String>, body: impl Serialize) -> Self {
        let mail = outgoing(kind.into(), key.into(), &body);
        Self { mail, timeout: Duration::from_secs(30), reply: PhantomData }
    }

    /// How long to wait for the reply, from 1 ms to 366 days. It is 30 s by default.
    ///
    /// The deadline is measured on the database's clock, and no pass gets the ask after it. Dropping the future, as a
    /// web server does when its client hangs up, withdraws the ask sooner. That does not stop an ask that a pass has
    /// taken, and may not stop one that the holder has just fetched. The worker then answers as usual, and the reply
    /// is discarded.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Makes it safe to send again. If the row knows this key of 1 to 512 bytes, this gets the first ask's reply or
    /// refusal. If there is none yet, it waits for that, and the first ask stays in the mailbox or goes back there.
    /// Of the repeats that wait for one ask, the latest 1,000 get the reply.
    ///
    /// The row remembers the key until 24 hours after the answer. An ask that no pass has answered is forgotten an
    /// hour after its last asker gave up. The same key with another body or sort of message is [`Error::IdempotencyKeyReused`].
    pub fn idempotency_key(mut self, key: impl Into<String>) -> Self {
        self.mail.idempotency_key = Some(key.into());
        self
    }

    /// Sets the mail's trace context, as [`Tell::traceparent`] does.
    pub fn traceparent(mut self, header: impl AsRef<str>) -> Self {
        set_trace(&mut self.mail, TraceParent::parse(header.as_ref()));
        self
    }

    /// The time-out, unless it or the mail is past a limit.
    pub(crate) fn checked_timeout(&self) -> Result<Duration, Error> {
        let Outgoing { kind, key, .. } = &self.mail;
        check_period("the time-out", self.timeout).map_err(|why| refusal(kind, Some(key), &why))?;
        self.mail.check().map(|()| self.timeout)
    }

    pub(crate) fn no_answer(&self) -> Error {
        Error::NoAnswer { kind: self.mail.kind.clone(), key: self.mail.key.clone() }
    }
}

impl<R: 'static> Message for Ask<R> {
    type Result = Result<R, Error>;
}

// Deriving these two would ask the same of `R`.
impl<R> Clone for Ask<R> {
    fn clone(&self) -> Self {
        Self { mail: self.mail.clone(), ..*self }
    }
}

impl<R> std::fmt::Debug for Ask<R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Ask").field("mail", &self.mail).field("timeout", &self.timeout).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nul_is_refused_but_not_text_that_only_spells_its_escape() {
        for text in ["\0", "\\\0", "a\\\\\0b"] {
            assert!(to_json("it", text).unwrap_err().contains("NUL"), "{text:?}");
        }
        assert!(to_json("it", r"\u0000").is_ok());
    }
}
