//! Mail: messages for one row's worker, which the database keeps until they are answered.
//!
//! ```text
//! Tell, Ask ──▶ store ──listing──▶ InstanceActor ──▶ Mailbox ◀──take, answer── pass
//! ```
//!
//! News of mail comes with a listing, as a wake does, and only marks the row's [`Mailbox`]. The mail
//! itself is read when a pass asks for it, unless it is a small ask, which the listing brings along.
//! Sending, reading and answering are done by three tasks on the actors' thread, each of which puts
//! what is waiting into one call. So a pass that is dropped interrupts no call, and none needs a
//! connection from the passes' pool.

pub(crate) mod backlog;
mod batch;
mod busy;
mod delivery;
mod hold_back;
mod mailbox;
mod receive;
pub(crate) mod sender;
mod sending;
mod stale_timers;
mod turns;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use serde::Serialize;
use tokio::sync::mpsc;
use tokio::task::spawn_local;

use self::backlog::Backlog;
use self::delivery::{AnswerRequest, ReadRequest};
pub use self::mailbox::{Mailbox, PassEnd};
pub use self::receive::{Taken, receive, try_receive, try_receive_many};
use self::sender::Sender;
pub use self::stale_timers::ChangedTimer;
use crate::messages::to_json;
use crate::observe::metrics::{AskMetrics, MailMetrics};
use crate::observe::row_log::RowLog;
use crate::store::{AskerId, MailStore};
use crate::{Error, RetryPolicy};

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
    sender: mpsc::UnboundedSender<sender::Request>,
    backlog: Backlog,
    asker: AskerId,
    retry: RetryPolicy,
    kind_metrics: BTreeMap<Arc<str>, MailMetrics>,
    ask_metrics: AskMetrics,
}

/// What the mail tasks need of a replica's settings.
#[derive(Clone)]
pub struct MailSetup {
    pub(crate) name: String,
    pub(crate) kinds: Vec<Arc<str>>,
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
        spawn_local(delivery::store_answers(store.clone(), answer_requests, RowLog::new(name)));
        spawn_local(Sender::new(store, asker).run(to_send));
        let with_metrics = |kind: Arc<str>| (kind.clone(), MailMetrics::register(&kind));
        MailClient(Arc::new(Channels {
            reads,
            answers,
            sender,
            backlog: Backlog::new(),
            asker,
            retry,
            kind_metrics: kinds.into_iter().map(with_metrics).collect(),
            ask_metrics: AskMetrics::register(),
        }))
    }
}

impl std::fmt::Debug for MailClient {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("MailClient").finish_non_exhaustive()
    }
}
