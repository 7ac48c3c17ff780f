//! What the sender of mail needs of the database.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;

use super::command::refusal;
use super::{Answer, MailId, MailRange};
use crate::Error;
use crate::model::{MAILBOX_LIMIT, RowId, check_key, check_kind, check_name};

/// The calls that send mail and fetch replies. As with the rest of the [`Store`](crate::store::Store),
/// each ends by a deadline, and its outcome is unknown after an error.
#[async_trait(?Send)]
pub trait SenderStore {
    /// Stores tells and asks, in order and in one transaction. Unlike the other calls, it is not safe to repeat.
    ///
    /// An ask that repeats an idempotency key gets an id of its own, under which the first one's answer comes.
    async fn send_mail(
        &self,
        asker: AskerId,
        mail: &[NewMail],
    ) -> Result<Vec<Result<SentMail, SendProblem>>, Error>;

    /// Keeps these asks from being read again.
    async fn withdraw_asks(&self, asker: AskerId, asks: &[SentMail]) -> Result<(), Error>;

    /// Deletes the answers to the asks that have `ended`, and returns some of those whose ids are `awaited`.
    async fn collect_replies(
        &self,
        asker: AskerId,
        awaited: &[MailRange],
        ended: &[MailId],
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
#[derive(Clone)]
pub struct NewMail {
    /// The mail, which has been checked.
    pub mail: Arc<Outgoing>,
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum SendProblem {
    /// There is no such row.
    NoRow,
    /// The row is retired, and its kind is not on demand.
    Retired,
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
    /// It has as much delayed mail as it may.
    DelayedFull,
    /// The row has had its idempotency key with another message.
    KeyReused,
    /// Another transaction has its timer, its key or its row locked, or those of earlier mail to the row.
    Busy,
}

impl SendProblem {
    /// The error for this mail.
    pub(crate) fn into_error(self, mail: &Outgoing) -> Error {
        let (kind, key) = (mail.kind.clone(), mail.key.clone());
        let invalid = |why: &str| Error::Invalid(format!("row {key:?} of kind {kind:?}: {why}"));
        match self {
            Self::NoRow | Self::Retired => Error::UnknownRow { kind, key },
            Self::NoLimit => invalid("it has no limit, and so takes no mail; give it a target"),
            Self::TooLong => invalid("the body is over the limit of 1 MiB as Postgres writes it"),
            Self::Suspended => Error::Suspended { kind, key },
            Self::Unserved => Error::Unserved { kind, key },
            Self::Full => Error::MailboxFull { kind, key },
            Self::DelayedFull => {
                invalid(&format!("it has {MAILBOX_LIMIT} delayed messages, which is the limit"))
            }
            Self::KeyReused => Error::IdempotencyKeyReused { kind, key },
            Self::Busy => Error::Unavailable(
                "the mail was not stored, as an open transaction has its timer, its idempotency key or its row locked".into(),
            ),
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
    /// When it joins the mailbox, if not at once.
    pub due: Option<Due>,
    /// Its name as a timer.
    pub timer: Option<String>,
    /// The key by which a repeat is known.
    pub idempotency_key: Option<String>,
    /// Its W3C trace context.
    pub traceparent: Option<Arc<str>>,
}

/// When delayed mail is due, on the database's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Due {
    /// At this time.
    At(SystemTime),
    /// This long after it is stored.
    After(Duration),
}

impl Due {
    /// The longest delay, which is 100 years.
    const LONGEST: Duration = Duration::from_secs(36_524 * 24 * 3600);

    /// The time from now until then, by this machine's clock.
    pub fn wait(self) -> Duration {
        match self {
            Self::At(time) => time.duration_since(SystemTime::now()).unwrap_or_default(),
            Self::After(delay) => delay,
        }
    }
}

impl Outgoing {
    /// Mail that is due at once, and has no name, key or trace.
    pub fn new(kind: String, key: String, body: Result<Arc<str>, String>) -> Self {
        Self { kind, key, body, due: None, timer: None, idempotency_key: None, traceparent: None }
    }

    /// Refuses a body, a name or a due time that is past a limit.
    pub(crate) fn check(&self) -> Result<(), Error> {
        let body = self.body.as_ref().map(drop).map_err(String::clone);
        let due = match self.due.is_some_and(|due| due.wait() > Due::LONGEST) {
            true => Err("the mail is due more than 100 years from now, which is the limit".into()),
            false => Ok(()),
        };
        let checked = (check_kind(&self.kind).and(check_key(&self.key)).and(body).and(due))
            .and(check_name("the timer's name", self.timer.as_deref()))
            .and(check_name("the idempotency key", self.idempotency_key.as_deref()));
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
