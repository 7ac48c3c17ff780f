//! Mail: messages for one row's worker, which the database keeps until they are answered.
//!
//! ```text
//! Tell, Ask ──▶ store ──listing──▶ InstanceActor ──▶ Mailbox ◀──take, answer── pass
//! ```
//!
//! News of mail comes with a listing, as a wake does, and only marks the row's [`Mailbox`]. The mail
//! itself is read when a pass asks for it. Reads, answers and asks are made by three tasks on the
//! actors' thread, each of which puts what is waiting into one call. So a pass that is dropped
//! interrupts no call, and none needs a connection from the passes' pool.

mod asks;
mod batch;
mod delivery;
mod mailbox;
mod receive;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use serde::Serialize;
use tokio::sync::mpsc;
use tokio::task::spawn_local;

use self::asks::{AskRequest, Asker};
use self::delivery::AnswerRequest;
pub use self::mailbox::{Mailbox, PassEnd};
pub use self::receive::{Taken, receive, try_receive};
use crate::model::{check_key, check_kind};
use crate::observe::metrics::{AskMetrics, MailMetrics};
use crate::observe::row_log::RowLog;
use crate::store::{AskerId, MailStore};
use crate::worker::WorkerContext;
use crate::{Error, RetryPolicy, Setup};

/// The most mail that may wait for one row.
pub const MAILBOX_LIMIT: usize = 10_000;

/// The most bytes of a body or a reply, as JSON.
const MOST_BYTES: usize = 1 << 20;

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

/// Writes a body or a reply as JSON that Postgres can store. `what` names it in an error.
pub(crate) fn to_json(what: &str, value: &(impl Serialize + ?Sized)) -> Result<Arc<str>, String> {
    let json = crate::json::to_string(value)
        .map_err(|error| format!("{what} does not serialize to JSON: {error}"))?;
    if json.len() > MOST_BYTES {
        return Err(format!("{what} is {} bytes long; the limit is 1 MiB", json.len()));
    }
    // An escaped backslash may be followed by the same letters.
    if json.contains(r"\u0000") && json.replace(r"\\", "").contains(r"\u0000") {
        return Err(format!("{what} holds a NUL character, which Postgres cannot store"));
    }
    Ok(json.into())
}

/// Writes a reply as JSON that Postgres can store.
pub fn reply_json(reply: &(impl Serialize + ?Sized)) -> Result<Arc<str>, Error> {
    to_json("the reply", reply).map_err(Error::Invalid)
}

/// The way to one replica's mail tasks, from any thread.
#[derive(Clone)]
pub struct MailClient(Arc<Channels>);

struct Channels {
    reads: mpsc::UnboundedSender<WorkerContext>,
    answers: mpsc::UnboundedSender<AnswerRequest>,
    asks: mpsc::UnboundedSender<AskRequest>,
    asker: AskerId,
    retry: RetryPolicy,
    kind_metrics: BTreeMap<Arc<str>, MailMetrics>,
    ask_metrics: AskMetrics,
}

/// What the mail tasks need of a replica's [`Setup`].
#[derive(Clone)]
pub struct MailSetup {
    name: String,
    kinds: Vec<Arc<str>>,
    retry: RetryPolicy,
    asker: AskerId,
}

impl MailSetup {
    /// Takes it from `setup`.
    pub fn of(setup: &Setup) -> Self {
        Self {
            name: setup.name.clone(),
            kinds: setup.kinds.iter().map(|(kind, _)| kind.name.clone()).collect(),
            retry: setup.config.database_retry,
            asker: AskerId(setup.seed.cast_signed()),
        }
    }

    /// Starts the tasks on the current `LocalSet`. They make no call until there is mail.
    pub fn start(self, store: Rc<dyn MailStore>) -> MailClient {
        let Self { name, kinds, retry, asker } = self;
        let (reads, read_requests) = mpsc::unbounded_channel();
        let (answers, answer_requests) = mpsc::unbounded_channel();
        let (asks, ask_requests) = mpsc::unbounded_channel();
        spawn_local(delivery::read_pages(store.clone(), read_requests));
        spawn_local(delivery::store_answers(store.clone(), answer_requests, RowLog::new(name)));
        spawn_local(Asker::new(store, asker).run(ask_requests));
        let with_metrics = |kind: Arc<str>| (kind.clone(), MailMetrics::register(&kind));
        MailClient(Arc::new(Channels {
            reads,
            answers,
            asks,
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
