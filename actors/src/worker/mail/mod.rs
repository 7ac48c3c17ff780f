//! Mail: messages for one row's worker, which the database keeps until they are answered.
//!
//! ```text
//! Tell, Ask ──▶ store ──listing──▶ InstanceActor ──▶ Mailbox ◀──take, answer── pass
//! ```
//!
//! News of mail comes with a listing, as a wake does, and only marks the row's [`Mailbox`]. The mail
//! itself is read when a pass asks for it, unless it is a small ask, which the listing brings along.
//! Sending, reading, answering and noting tries are done by four tasks on the actors' thread, each of which puts
//! what is waiting into one call. So a pass that is dropped interrupts no call, and none needs a
//! connection from the passes' pool.

pub(crate) mod backlog;
mod batch;
mod blame;
mod busy;
mod delivery;
mod hold_back;
mod mailbox;
mod receive;
pub(crate) mod sender;
mod sending;
mod stale_timers;
mod suspects;
mod taken;
mod turns;
mod watch;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use serde::Serialize;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::spawn_local;

use self::backlog::Backlog;
pub(crate) use self::blame::without_tries;
pub use self::blame::{Blame, RowsInHand, blame};
use self::delivery::{AnswerRequest, NoteRequest, ReadRequest};
pub use self::mailbox::{Mailbox, PassEnd};
pub use self::receive::{receive, try_receive, try_receive_many};
use self::sender::Sender;
pub use self::stale_timers::ChangedTimer;
pub use self::taken::{Taken, storable_reason};
pub use self::watch::{KILLS_HOLDERS, Watch};
use crate::messages::to_json;
use crate::observe::metrics::{AskMetrics, MailMetrics};
use crate::observe::row_log::RowLog;
use crate::store::{AskerId, MailStore};
use crate::{Error, Kind, RetryPolicy};

/// Writes a reply as JSON that Postgres can store.
pub fn reply_json(reply: &(impl Serialize + ?Sized)) -> Result<Arc<str>, Error> {
    to_json("the reply", reply).map_err(Error::Invalid)
}

/// The way to one replica's mail tasks, from any thread.
#[derive(Clone)]
pub struct MailClient(Arc<Channels>);

struct Channels {
    reads: mpsc::UnboundedSender<ReadRequest>,
    answers: mpsc::UnboundedSender<AnswerRequest>,
    notes: mpsc::UnboundedSender<NoteRequest>,
    /// Recorded tries share these, and one that must be alone takes them all.
    watches: Arc<Semaphore>,
    sender: mpsc::UnboundedSender<sender::Request>,
    backlog: Backlog,
    asker: AskerId,
    retry: RetryPolicy,
    kinds: BTreeMap<Arc<str>, KindMail>,
    ask_metrics: AskMetrics,
}

struct KindMail {
    metrics: MailMetrics,
    set_aside_after: Option<u32>,
    is_long_running: bool,
}

/// What the mail tasks need of a replica's settings.
#[derive(Clone)]
pub struct MailSetup {
    pub(crate) name: String,
    pub(crate) kinds: Vec<Kind>,
    pub(crate) retry: RetryPolicy,
    pub(crate) asker: AskerId,
}

impl MailSetup {
    /// Starts the tasks on the current `LocalSet`. They make no call until there is mail.
    pub fn start(self, store: Rc<dyn MailStore>) -> MailClient {
        let Self { name, kinds, retry, asker } = self;
        let (reads, read_requests) = mpsc::unbounded_channel();
        let (answers, answer_requests) = mpsc::unbounded_channel();
        let (sender, to_send) = mpsc::unbounded_channel();
        spawn_local(delivery::read_pages(store.clone(), read_requests));
        let ((notes, note_requests), row_log) = (mpsc::unbounded_channel(), RowLog::new(name));
        spawn_local(delivery::store_answers(store.clone(), answer_requests, row_log.clone()));
        spawn_local(delivery::store_notes(store.clone(), note_requests, row_log));
        spawn_local(Sender::new(store, asker).run(to_send));
        let of_kind = |Kind { name, set_aside_after, long_running, .. }| {
            let metrics = MailMetrics::register(&name);
            (name, KindMail { metrics, set_aside_after, is_long_running: long_running })
        };
        MailClient(Arc::new(Channels {
            reads,
            answers,
            notes,
            watches: Arc::new(Semaphore::new(watch::ALL_PERMITS as usize)),
            sender,
            backlog: Backlog::new(),
            asker,
            retry,
            kinds: kinds.into_iter().map(of_kind).collect(),
            ask_metrics: AskMetrics::register(),
        }))
    }
}

impl MailClient {
    /// The kind's [`set_aside_after`](Kind::set_aside_after).
    pub fn set_aside_after(&self, kind: &str) -> Option<u32> {
        self.0.kinds.get(kind)?.set_aside_after
    }
}

impl std::fmt::Debug for MailClient {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("MailClient").finish_non_exhaustive()
    }
}
