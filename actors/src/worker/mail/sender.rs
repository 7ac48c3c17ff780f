//! The task that stores a replica's tells and asks, and collects the replies.
//!
//! It makes one call at a time. So mail to one row is stored in order, and no reply comes before its
//! ask is known to be stored.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout_at};

use super::backlog::{Ticket, not_sent};
use super::batch::{BATCH, outcome_of_each};
use super::busy::BusyRows;
use super::turns::Turns;
use crate::Error;
use crate::store::{
    Answer, AskerId, MailId, MailRange, MailStore, NewMail, Outgoing, SendProblem, SentMail,
};

/// Notifications may be off or lost, so replies are also polled for. The wait is the time since the
/// last ask was sent, within these bounds.
const SHORTEST_POLL: Duration = Duration::from_millis(25);
const LONGEST_POLL: Duration = Duration::from_millis(500);

/// Replies are looked up by their ids, which passes over those that are deleted and not yet vacuumed.
/// If more asks than this are waiting, neighbours share a range.
const MOST_RANGES: usize = 256;

pub(crate) type ReplySender = oneshot::Sender<Result<Answer, Error>>;

pub(super) enum Request {
    Send(Unsent),
    /// Some caller has stopped waiting for a reply.
    Abandoned,
    /// A notification says that a reply has come.
    Replied,
    /// Give up every ask, and drop this sender once they are withdrawn.
    Close(oneshot::Sender<()>),
}

/// Mail that has been checked and accepted.
pub(super) struct Unsent {
    pub(super) mail: Arc<Outgoing>,
    pub(super) ticket: Ticket,
    pub(super) stored: oneshot::Sender<Result<(), Error>>,
    /// Only an ask has one.
    pub(super) reply_to: Option<ReplySender>,
}

impl Unsent {
    pub(super) fn row(&self) -> (String, String) {
        (self.mail.kind.clone(), self.mail.key.clone())
    }

    fn for_store(&self) -> NewMail {
        let time_left = self.ticket.departure.deadline.at() - Instant::now();
        NewMail { mail: self.mail.clone(), timeout: self.reply_to.is_some().then_some(time_left) }
    }

    pub(super) fn fail(self, error: Error) {
        self.reply_to.map(|asker| asker.send(Err(error.clone())));
        let _ = self.stored.send(Err(error));
    }
}

/// An ask that is stored, and has no reply yet.
struct Waiting {
    ask: SentMail,
    reply_to: ReplySender,
}

pub(super) struct Sender {
    store: Rc<dyn MailStore>,
    id: AskerId,
    /// By kind and key.
    unsent: Turns<(String, String), Unsent>,
    busy: BusyRows,
    waiting: BTreeMap<MailId, Waiting>,
    /// The asks that have ended, and whose replies the store has yet to delete.
    ended: Vec<MailId>,
    last_asked_at: Instant,
    /// When to collect replies next. `None` if there is nothing to collect or delete.
    collect_at: Option<Instant>,
}

impl Sender {
    pub(super) fn new(store: Rc<dyn MailStore>, id: AskerId) -> Self {
        let (busy, waiting, ended, collect_at) = Default::default();
        let (unsent, now) = (Turns::new(), Instant::now());
        Self { store, id, unsent, busy, waiting, ended, last_asked_at: now, collect_at }
    }

    pub(super) async fn run(mut self, mut channel: mpsc::UnboundedReceiver<Request>) {
        let mut requests = Vec::new();
        loop {
            let count = match self.collect_at.into_iter().chain(self.busy.retry_at()).min() {
                _ if channel.is_empty() && !self.unsent.is_empty() => None,
                Some(at) => timeout_at(at, channel.recv_many(&mut requests, usize::MAX)).await.ok(),
                None => Some(channel.recv_many(&mut requests, usize::MAX).await),
            };
            if count == Some(0) {
                return;
            }
            let mut has_abandoned = false;
            for request in requests.drain(..) {
                match request {
                    Request::Send(unsent) => self.queue(unsent),
                    Request::Abandoned => has_abandoned = true,
                    Request::Replied if self.waiting.is_empty() => {}
                    Request::Replied => self.collect_by(Instant::now()),
                    Request::Close(_closed) => return self.close().await,
                }
            }
            self.retry_busy_rows();
            self.send_batch().await;
            if self.collect_at.is_some_and(|at| at <= Instant::now()) {
                self.collect().await;
            }
            if has_abandoned {
                self.withdraw_where(ReplySender::is_closed).await;
            }
        }
    }

    fn queue(&mut self, unsent: Unsent) {
        self.unsent.push(unsent.row(), unsent.ticket.size(), unsent);
    }

    /// Puts their mail back in the queue, before all that came after it.
    fn retry_busy_rows(&mut self) {
        let earlier = self.busy.take_due();
        if !earlier.is_empty() {
            let later = self.unsent.take_older_than(Duration::ZERO);
            earlier.into_iter().chain(later).for_each(|unsent| self.queue(unsent));
        }
    }

    fn collect_by(&mut self, at: Instant) {
        self.collect_at = Some(self.collect_at.map_or(at, |earlier| earlier.min(at)));
    }

    fn take_batch(&mut self) -> Vec<Unsent> {
        let (mut batch, fitting) =
            (Vec::new(), self.unsent.batch(|unsent| unsent.mail.bytes()).len());
        for unsent in std::iter::from_fn(|| self.unsent.pop()).take(fitting) {
            let is_abandoned = unsent.reply_to.as_ref().is_some_and(ReplySender::is_closed);
            if !is_abandoned && self.busy.has_row_of(&unsent) {
                self.busy.hold(unsent);
            } else if is_abandoned || !unsent.ticket.departure.begin() {
                unsent.fail(not_sent());
            } else {
                batch.push(unsent);
            }
        }
        batch
    }

    async fn send_batch(&mut self) {
        let batch = self.take_batch();
        if batch.is_empty() {
            return;
        }
        // Mail that is sent alone must not pass earlier mail to its row either.
        let mut busy_rows = BTreeSet::new();
        let send = async |some: &[Unsent]| {
            if !busy_rows.is_empty() && busy_rows.contains(&some[0].row()) {
                return Ok(vec![Err(SendProblem::Busy)]);
            }
            let mail = Vec::from_iter(some.iter().map(Unsent::for_store));
            let outcomes = self.store.send_mail(self.id, &mail).await?;
            if outcomes == [Err(SendProblem::Busy)] {
                busy_rows.insert(some[0].row());
            }
            Ok(outcomes)
        };
        let outcomes = outcome_of_each(&batch, send).await;
        for (unsent, outcome) in batch.into_iter().zip(outcomes) {
            if outcome == Ok(Err(SendProblem::Busy)) {
                self.busy.hold(unsent);
                continue;
            } else if outcome.is_ok() {
                unsent.ticket.note_progress();
            }
            match outcome.and_then(|sent| sent.map_err(|problem| problem.into_error(&unsent.mail)))
            {
                Ok(sent) => {
                    let _ = unsent.stored.send(Ok(()));
                    if let Some(reply_to) = unsent.reply_to {
                        self.waiting.insert(sent.mail, Waiting { ask: sent, reply_to });
                        self.last_asked_at = Instant::now();
                        self.collect_by(self.last_asked_at + SHORTEST_POLL);
                    }
                }
                Err(error) => unsent.fail(error),
            }
        }
    }

    /// A withdrawal that fails is not tried again, as each ask has its deadline.
    async fn withdraw_where(&mut self, is_given_up: impl Fn(&ReplySender) -> bool) {
        let given_up = self.waiting.values().filter(|waiting| is_given_up(&waiting.reply_to));
        let asks: Vec<_> = given_up.map(|waiting| waiting.ask).collect();
        for ask in &asks {
            self.waiting.remove(&ask.mail);
            self.ended.push(ask.mail);
        }
        for asks in asks.chunks(BATCH) {
            if let Err(error) = self.store.withdraw_asks(self.id, asks).await {
                return tracing::debug!(%error, "could not withdraw some asks");
            }
        }
    }

    async fn collect(&mut self) {
        let awaited: Vec<_> = self.waiting.keys().copied().collect();
        let neighbours = awaited.chunks(awaited.len().div_ceil(MOST_RANGES).max(1));
        let ranges: Vec<_> =
            neighbours.map(|ids| MailRange { first: ids[0], last: ids[ids.len() - 1] }).collect();
        // Deleting would slow a lone ask down, so it waits for a batch or a pause. A shared range would
        // bring the same replies again.
        let deletes = self.ended.len() >= BATCH || !(1..=MOST_RANGES).contains(&awaited.len());
        let ended = if deletes { std::mem::take(&mut self.ended) } else { Vec::new() };
        let replies = self.store.collect_replies(self.id, &ranges, &ended).await;
        let replies =
            replies.inspect_err(|error| tracing::debug!(%error, "could not collect replies"));
        // Replies that a failed call has not deleted are swept.
        let replies = replies.unwrap_or_default();
        for (mail, answer) in replies.answers {
            self.ended.push(mail);
            if let Some(Waiting { reply_to, .. }) = self.waiting.remove(&mail) {
                let _ = reply_to.send(Ok(answer));
            }
        }
        let now = Instant::now();
        self.collect_at = if replies.may_have_more {
            Some(now)
        } else if !self.waiting.is_empty() {
            Some(now + (now - self.last_asked_at).clamp(SHORTEST_POLL, LONGEST_POLL))
        } else {
            (!self.ended.is_empty()).then_some(now + LONGEST_POLL)
        };
    }

    async fn close(mut self) {
        (self.unsent, self.busy) = (Turns::new(), BusyRows::default());
        if !self.waiting.is_empty() {
            self.collect().await;
        }
        self.withdraw_where(|_| true).await;
        if !self.ended.is_empty() {
            self.collect().await;
        }
    }
}
