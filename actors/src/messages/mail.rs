//! The messages that send mail to a row's worker.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use actix::Message;
use serde::Serialize;

use super::RowMessage;
use crate::Error;
use crate::model::check_period;
use crate::store::Outgoing;
use crate::store::command::{Command, refusal};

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
    Outgoing { kind, key, body: to_json("the body", body) }
}

/// Sends mail to a row's worker, wherever it runs, and waits only until the mail is stored.
/// Through a fleet, it fails after 10 s in which no message has gone through.
///
/// The mail stays until the worker has answered or refused it, through handoffs, crashes and
/// suspensions. One that is sent again after [`Error::Unavailable`] may be stored twice.
///
/// The answer is 1, or [`Error::UnknownRow`], [`Error::MailboxFull`], or [`Error::Invalid`] for a
/// row with no limit or a body over 1 MiB.
#[derive(Clone, Debug)]
#[must_use]
pub struct Tell(Outgoing);

impl Tell {
    /// To the row of this kind and key. The worker gets `body` by way of JSON.
    pub fn new(kind: impl Into<String>, key: impl Into<String>, body: impl Serialize) -> Self {
        Self(outgoing(kind.into(), key.into(), &body))
    }
}

impl Message for Tell {
    type Result = Result<u64, Error>;
}

impl RowMessage for Tell {}

impl From<Tell> for Command {
    fn from(Tell(mail): Tell) -> Self {
        Self::Tell(mail)
    }
}

/// Sends mail to a row's worker, wherever it runs, and waits for its reply as an `R`.
///
/// A handoff only delays it. It is not handed to the worker after its time-out, and dropping the
/// future withdraws it if the worker has not read it yet.
///
/// | Error | Did it take effect? |
/// | --- | --- |
/// | [`UnknownRow`](Error::UnknownRow), [`Suspended`](Error::Suspended), [`Unserved`](Error::Unserved), [`MailboxFull`](Error::MailboxFull), [`Invalid`](Error::Invalid), [`QueueFull`](Error::QueueFull), [`Stopped`](Error::Stopped) | No. It was not stored. |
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
