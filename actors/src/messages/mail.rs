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
/// Through a fleet, it fails after 10 s in which no message has gone through.
///
/// The mail stays until the worker has answered or refused it, through handoffs, crashes and
/// suspensions. One that is sent again after [`Error::Unavailable`] may be stored twice, unless it has an
/// [idempotency key](Self::idempotency_key).
///
/// The answer is 1, or [`Error::UnknownRow`], [`Error::MailboxFull`], [`Error::KeyReused`], or
/// [`Error::Invalid`] for a row with no limit, a body over 1 MiB or more than 10,000 delayed messages.
#[derive(Clone, Debug)]
#[must_use]
pub struct Tell(Outgoing);

impl Tell {
    /// To the row of this kind and key. The worker gets `body` by way of JSON.
    pub fn new(kind: impl Into<String>, key: impl Into<String>, body: impl Serialize) -> Self {
        Self(outgoing(kind.into(), key.into(), &body))
    }

    /// Keeps the mail out of the mailbox until this time on the database's clock, at most 100 years
    /// from now. If that has passed, it is delivered at once. The times of jiff, chrono and time convert.
    pub fn at(mut self, time: impl TryInto<SystemTime>) -> Self {
        self.0.due = Some(time.try_into().map_or(Due::After(Duration::MAX), Due::At));
        self
    }

    /// As [`at`](Self::at), counted from when the mail is stored.
    pub fn after(mut self, delay: Duration) -> Self {
        self.0.due = Some(Due::After(delay));
        self
    }

    /// Gives the mail a name of 1 to 512 bytes. It replaces the row's timer of that name, which then
    /// cannot be answered, even if a pass has taken it. [`CancelTimer`] does the same and sets no other.
    ///
    /// The pass that handles a timer may set it again, through its `Tick` or its transaction.
    pub fn timer(mut self, name: impl Into<String>) -> Self {
        self.0.timer = Some(name.into());
        self
    }

    /// Makes it safe to send again. If the row knows this key of 1 to 512 bytes, nothing is stored and
    /// the answer is still 1. The row remembers it until 24 hours after the mail was answered.
    ///
    /// The same key with another body or timer's name is [`Error::KeyReused`].
    pub fn idempotency_key(mut self, key: impl Into<String>) -> Self {
        self.0.idempotency_key = Some(key.into());
        self
    }

    /// Sets the mail's trace context, as the value of a W3C `traceparent` header. One that is not
    /// valid is ignored. With the feature `opentelemetry`, it is that of the current span by default.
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
/// | [`UnknownRow`](Error::UnknownRow), [`Suspended`](Error::Suspended), [`Unserved`](Error::Unserved), [`MailboxFull`](Error::MailboxFull), [`KeyReused`](Error::KeyReused), [`Invalid`](Error::Invalid), [`QueueFull`](Error::QueueFull), [`Stopped`](Error::Stopped) | No. It was not stored. |
/// | [`Refused`](Error::Refused) | The worker refused it, or could not read it. |
/// | [`UnreadableReply`](Error::UnreadableReply) | Yes, but the reply is not an `R`. |
/// | [`NoAnswer`](Error::NoAnswer), [`PoolExhausted`](Error::PoolExhausted), [`Unavailable`](Error::Unavailable), [`Died`](Error::Died) | It may have. |
#[must_use]
pub struct Ask<R = serde_json::Value> {
    pub(crate) mail: Outgoing,
    timeout: Duration,
    reply: PhantomData<fn() -> R>,
}

impl<R> Ask<R> {
    /// To the row of this kind and key. The worker gets `body` by way of JSON.
    pub fn new(kind: impl Into<String>, key: impl Into<String>, body: impl Serialize) -> Self {
        let mail = outgoing(kind.into(), key.into(), &body);
        Self { mail, timeout: Duration::from_secs(30), reply: PhantomData }
    }

    /// How long to wait for the reply, from 1 ms to 366 days. It is 30 s by default.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Makes it safe to send again. If the row knows this key of 1 to 512 bytes, this gets the first
    /// ask's answer, or waits for it. The row remembers it until 24 hours after that answer.
    ///
    /// The same key with another body is [`Error::KeyReused`].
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
