//! What the sender of mail needs of the database.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::command::refusal;
use super::{Answer, MailId, MailRange};
use crate::Error;
use crate::model::{RowId, check_key, check_kind};

/// The calls that send mail and fetch replies. As with the rest of the [`Store`](crate::store::Store),
/// each ends by a deadline, and its outcome is unknown after an error.
#[async_trait(?Send)]
pub trait SenderStore {
    /// Stores tells and asks, in order and in one transaction. Unlike the other calls, it is not safe to repeat.
    ///
    /// A crash of the database may lose an ask until it is answered or [flushed](Self::collect_replies).
    async fn send_mail(
        &self,
        asker: AskerId,
        mail: &[NewMail<'_>],
    ) -> Result<Vec<Result<SentMail, SendProblem>>, Error>;

    /// Keeps these asks from being read again.
    async fn withdraw_asks(&self, asker: AskerId, asks: &[SentMail]) -> Result<(), Error>;

    /// Deletes the answers to the asks that have `ended`, and returns some of those whose ids are `awaited`.
    /// With `flush`, it makes the asks that were stored so far durable.
    async fn collect_replies(
        &self,
        asker: AskerId,
        awaited: &[MailRange],
        ended: &[MailId],
        flush: bool,
    ) -> Result<Replies, Error>;
}

/// Names a running fleet to the workers that answer its asks. It is random.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AskerId(pub i64);

impl AskerId {
    /// The part of it that a notification carries.
    pub fn address(self) -> u32 {
        self.0 as u32
    }
}

/// A tell or an ask to store.
#[derive(Clone, Copy)]
pub struct NewMail<'a> {
    /// The row's kind.
    pub kind: &'a str,
    /// The row's key.
    pub key: &'a str,
    /// The body as JSON.
    pub body: &'a str,
    /// For an ask, the time from now to its deadline.
    pub timeout: Option<Duration>,
}

/// Mail that was stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SentMail {
    /// Its row.
    pub row: RowId,
    /// Its id.
    pub mail: MailId,
}

/// Why mail was not stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendProblem {
    /// There is no such row.
    NoRow,
    /// The row has no limit, and so no slot 0.
    NoLimit,
    /// The body is over 1 MiB as the database writes it.
    TooLong,
    /// The row is suspended. A tell is stored all the same.
    Suspended,
    /// Its target is 0, or no live replica holds its slot 0 and none could claim that. A tell is
    /// stored all the same.
    Unserved,
    /// Its mailbox is full.
    Full,
}

impl SendProblem {
    /// The error for this mail.
    pub(crate) fn into_error(self, mail: &Outgoing) -> Error {
        let (kind, key) = (mail.kind.clone(), mail.key.clone());
        let invalid = |why| Error::Invalid(format!("row {key:?} of kind {kind:?}: {why}"));
        match self {
            Self::NoRow => Error::UnknownRow { kind, key },
            Self::NoLimit => invalid("it has no limit, and so takes no mail; give it a target"),
            Self::TooLong => invalid("the body is over the limit of 1 MiB as Postgres writes it"),
            Self::Suspended => Error::Suspended { kind, key },
            Self::Unserved => Error::Unserved { kind, key },
            Self::Full => Error::MailboxFull { kind, key },
        }
    }
}

/// The answers to some of an asker's asks.
#[derive(Clone, Debug, Default)]
pub struct Replies {
    /// Each with the id of its ask.
    pub answers: Vec<(MailId, Answer)>,
    /// Whether others were left out to keep this small.
    pub may_have_more: bool,
}

/// Mail on its way to the store.
#[derive(Clone)]
pub struct Outgoing {
    /// The row's kind.
    pub kind: String,
    /// The row's key.
    pub key: String,
    /// The body as JSON, or why it cannot be sent.
    pub body: Result<Arc<str>, String>,
}

impl Outgoing {
    /// Refuses a body or a row's name that is past a limit.
    pub(crate) fn check(&self) -> Result<(), Error> {
        let body = self.body.as_ref().map(drop).map_err(String::clone);
        let checked = check_kind(&self.kind).and_then(|()| check_key(&self.key)).and(body);
        checked.map_err(|why| refusal(&self.kind, Some(&self.key), &why))
    }

    pub(crate) fn bytes(&self) -> usize {
        self.body.as_deref().map_or(0, str::len)
    }
}

// A body may hold credentials.
impl std::fmt::Debug for Outgoing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("Outgoing");
        fields.field("kind", &self.kind).field("key", &self.key).finish_non_exhaustive()
    }
}
