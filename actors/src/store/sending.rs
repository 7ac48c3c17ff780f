//! What the sender of mail needs of the database.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::{Answer, MailId};
use crate::Error;
use crate::model::{RowId, check_key, check_kind};

/// The calls that send mail and fetch replies. As with the rest of the [`Store`](crate::store::Store),
/// each ends by a deadline, and its outcome is unknown after an error.
#[async_trait(?Send)]
pub trait SenderStore {
    /// Stores asks, in order. Unlike the other calls, it is not safe to repeat.
    async fn send_asks(
        &self,
        asker: AskerId,
        asks: &[NewAsk],
    ) -> Result<Vec<Result<SentAsk, AskProblem>>, Error>;

    /// Keeps these asks from being read again.
    async fn withdraw_asks(&self, asker: AskerId, asks: &[SentAsk]) -> Result<(), Error>;

    /// Deletes the answers that the asker has `received`, and returns some of its others.
    async fn collect_replies(&self, asker: AskerId, received: &[MailId]) -> Result<Replies, Error>;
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

/// An ask to store.
#[derive(Clone)]
pub struct NewAsk {
    /// The row's kind.
    pub kind: String,
    /// The row's key.
    pub key: String,
    /// The body as JSON.
    pub body: Arc<str>,
    /// The time from now to its deadline.
    pub timeout: Duration,
}

/// An ask that was stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SentAsk {
    /// Its row.
    pub row: RowId,
    /// Its id.
    pub mail: MailId,
}

/// Why an ask was not stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AskProblem {
    /// There is no such row.
    NoRow,
    /// The row has no limit, and so no slot 0.
    NoLimit,
    /// The body is over 1 MiB as the database writes it.
    TooLong,
    /// The row is suspended.
    Suspended,
    /// Its target is 0, or no live replica holds its slot 0 and none could claim that.
    Unserved,
    /// Its mailbox is full.
    Full,
}

impl AskProblem {
    /// The error for mail to this row.
    pub fn into_error(self, kind: String, key: String) -> Error {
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
    /// The body, unless it or the row's name is past a limit.
    pub(crate) fn checked_body(&self) -> Result<Arc<str>, String> {
        check_kind(&self.kind)?;
        check_key(&self.key)?;
        self.body.clone()
    }
}

// A body may hold credentials.
impl std::fmt::Debug for Outgoing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("Outgoing");
        fields.field("kind", &self.kind).field("key", &self.key).finish_non_exhaustive()
    }
}
