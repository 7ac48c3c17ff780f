//! What the holder of a mailbox needs of the database.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::SenderStore;
use crate::Error;
use crate::model::Token;

/// The calls for mail. As with the rest of the [`Store`](crate::store::Store), each ends by a
/// deadline, and its outcome is unknown after an error.
#[async_trait(?Send)]
pub trait MailStore: SenderStore {
    /// Reads a page of each mailbox, or `None` if its claim is lost or is not on slot 0. It may
    /// leave out the last reads, but not all, to keep its answer small.
    async fn read_mail(&self, reads: &[Read]) -> Result<Vec<Option<Page>>, Error>;

    /// Takes mail out of its mailbox. An ask's answer is kept for its asker, unless it was withdrawn.
    /// Told mail that is refused is set aside.
    ///
    /// An ask that has expired or was withdrawn can still be answered, once.
    async fn answer_mail(&self, answers: &[Answering]) -> Result<Vec<Answered>, Error>;

    /// Stores these in order, and says of each whether it set mail aside. A lost claim's note does nothing.
    async fn note_tries(&self, notes: &[(Token, TryNote)]) -> Result<Vec<bool>, Error>;
}

/// What a holder stores of its tries at mail.
#[derive(Clone, Debug)]
pub enum TryNote {
    /// It is handling this mail and no other. If its lease expires now, that counts as a crash for each.
    UnderWay(Vec<MailId>),
    /// A pass has failed on this mail.
    Failed {
        /// The mail.
        mail: MailId,
        /// How many tries have failed, with this one.
        failures: u32,
        /// If given, an ask is refused for this reason. Told mail is set aside for it, unless the row has
        /// [`MOST_SET_ASIDE`] that were set aside after failing.
        give_up: Option<Arc<str>>,
    },
}

/// How much of a row's failing mail is set aside without an operator.
pub const MOST_SET_ASIDE: u32 = 100;

/// How the earlier tries at some mail, or at a cursor's rows, have ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tries {
    /// How many failed through a fault of its own.
    pub failures: u32,
    /// How many holders died during a try that was [recorded](TryNote::UnderWay).
    pub crashes: u32,
    /// Whether it was waiting when the row last lost a holder.
    pub follows_crash: bool,
}

impl Tries {
    /// Whether each try is recorded before it begins.
    pub fn are_recorded(self) -> bool {
        self.follows_crash || self.crashes > 0
    }

    /// Whether it has killed a holder that was making no other recorded try. It then gets no further one.
    pub fn kill_holders(self) -> bool {
        self.crashes >= 2
    }
}

/// Names mail. A mailbox is read in the order of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MailId(pub i64);

/// The ids from one to another, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MailRange {
    /// The lowest.
    pub first: MailId,
    /// The highest.
    pub last: MailId,
}

impl MailRange {
    /// A whole mailbox.
    pub const ALL: Self = Self { first: MailId(i64::MIN), last: MailId(i64::MAX) };

    /// The smallest range that has both.
    pub(crate) fn spanning(self, other: Self) -> Self {
        Self { first: self.first.min(other.first), last: self.last.max(other.last) }
    }
}

impl From<MailId> for MailRange {
    fn from(id: MailId) -> Self {
        Self { first: id, last: id }
    }
}

/// Asks for the first mail in a part of one mailbox.
#[derive(Clone, Debug)]
pub struct Read {
    /// The claim on its row.
    pub token: Token,
    /// The part to read.
    pub ids: MailRange,
    /// The mail in it that the pass has already, which is left out. It is in order.
    pub taken: Vec<MailId>,
    /// How many to read at most.
    pub most: usize,
}

/// What a [`Read`] found.
#[derive(Clone, Default)]
pub struct Page {
    /// The mail, in order. Asks that are past their deadline are left out. Only the first may be a timer.
    pub mail: Vec<Incoming>,
    /// If mail is left in the part that was read, the ids of its first and its last.
    pub rest: Option<MailRange>,
    /// Mail that waits before the part that was read, and whose transaction also sent some of the page.
    pub earlier: Vec<MailId>,
}

/// Mail that was read.
#[derive(Clone)]
pub struct Incoming {
    /// Its place in the mailbox.
    pub id: MailId,
    /// For mail that was delayed, the id that its sender got.
    pub sent_as: Option<MailId>,
    /// Its name as a timer.
    pub timer: Option<Arc<str>>,
    /// Its W3C trace context.
    pub traceparent: Option<Arc<str>>,
    /// Its body as JSON. It need not be UTF-8.
    pub body: Vec<u8>,
    /// The time since it was sent, or came due.
    pub age: Duration,
    /// For an ask, the time until its deadline.
    pub time_left: Option<Duration>,
    /// Its earlier tries.
    pub tries: Tries,
    /// Whether it is a cursor's copy of a row of its table. No sender can make one.
    pub is_copy: bool,
}

// A body may hold credentials.
impl std::fmt::Debug for Incoming {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Incoming").field("id", &self.id).finish_non_exhaustive()
    }
}

/// What a worker says to mail.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    /// It has dealt with it. This is its reply, as JSON.
    Reply(Arc<str>),
    /// It will not, for this reason.
    Refusal(Arc<str>),
}

impl Answer {
    pub(crate) fn bytes(&self) -> usize {
        let (Self::Reply(text) | Self::Refusal(text)) = self;
        text.len()
    }
}

/// An answer to store.
#[derive(Clone, Debug)]
pub struct Answering {
    /// The claim on the mail's row.
    pub token: Token,
    /// The mail.
    pub mail: MailId,
    /// The answer.
    pub answer: Answer,
}

/// What became of an [`Answering`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answered {
    /// It was stored.
    Stored,
    /// The claim is lost, or its row was removed.
    ClaimLost,
    /// The mail was answered or dropped before, or is a timer that was replaced or cancelled.
    Gone,
    /// Another transaction has the mail locked.
    Locked,
}
