//! The task that sends a replica's asks and collects their replies, and the caller's wait for one.
//!
//! The task makes one call at a time, so it never meets a reply before it knows of its ask.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout_at};

use super::MailClient;
use super::batch::{BATCH, outcome_of_each, take_batch};
use crate::Error;
use crate::messages::Ask;
use crate::store::{Answer, AskerId, MailId, MailStore, NewAsk, SentAsk};

/// Notifications may be off or lost, so replies are also polled for. The wait is the time since the
/// last ask was sent, within these bounds.
const SHORTEST_POLL: Duration = Duration::from_millis(25);
const LONGEST_POLL: Duration = Duration::from_millis(500);

type Outcome = Result<Answer, Error>;

pub(super) enum AskRequest {
    Send(Unsent),
    /// Some caller has stopped waiting.
    Abandoned,
    /// A notification says that a reply has come.
    Replied,
    /// Give up every ask, and drop this sender once they are withdrawn.
    Close(oneshot::Sender<()>),
}

/// An ask that is ready to be sent.
pub(crate) struct Unsent {
    ask: NewAsk,
    deadline: Instant,
    outcome: oneshot::Sender<Outcome>,
    /// Dropped when the store has answered the call that sends it.
    _in_flight: Option<oneshot::Sender<()>>,
}

/// The caller's end of an ask. Dropping it before the outcome has come withdraws the ask.
struct Waiter {
    client: MailClient,
    outcome: oneshot::Receiver<Outcome>,
}

impl Drop for Waiter {
    fn drop(&mut self) {
        if !self.outcome.is_terminated() {
            self.outcome.close();
            let _ = self.client.0.asks.send(AskRequest::Abandoned);
        }
    }
}

fn read_reply<R: DeserializeOwned>(json: &str) -> Result<R, Error> {
    crate::json::from_str(json).map_err(|error| {
        Error::UnreadableReply(match json {
            "null" => "it is null, as from `done` or `done_in`".into(),
            _ => crate::Cause::new(error),
        })
    })
}

impl MailClient {
    /// Sends an ask. Once it is stored or has failed, returns a future that waits for the reply.
    pub async fn ask<R: DeserializeOwned>(
        &self,
        ask: Ask<R>,
    ) -> Result<impl Future<Output = Result<R, Error>> + use<R>, Error> {
        let (unsent, reply) = self.prepare(&ask)?;
        let _ = timeout_at(unsent.deadline, self.send(unsent)).await;
        Ok(reply)
    }

    /// Checks an ask, and starts its time. The future gives its outcome once it is [sent](Self::send).
    pub(crate) fn prepare<R: DeserializeOwned>(
        &self,
        ask: &Ask<R>,
    ) -> Result<(Unsent, impl Future<Output = Result<R, Error>> + use<R>), Error> {
        let ask = ask.checked()?;
        let (began, (sender, outcome)) = (Instant::now(), oneshot::channel());
        let (deadline, kind, key) = (began + ask.timeout, ask.kind.clone(), ask.key.clone());
        let waiter = Waiter { client: self.clone(), outcome };
        let reply = async move {
            let mut waiter = waiter;
            let reply = match timeout_at(deadline, &mut waiter.outcome).await {
                Ok(Ok(Ok(Answer::Reply(json)))) => read_reply(&json),
                Ok(Ok(Ok(Answer::Refusal(why)))) => Err(Error::Refused(why.to_string())),
                Ok(Ok(Err(error))) => Err(error),
                Ok(Err(_)) | Err(_) => Err(Error::NoAnswer { kind, key }),
            };
            waiter.client.0.ask_metrics.record(reply.as_ref().err(), began.elapsed());
            reply
        };
        Ok((Unsent { ask, deadline, outcome: sender, _in_flight: None }, reply))
    }

    /// Returns once the ask is stored, or has failed.
    pub(crate) async fn send(&self, unsent: Unsent) {
        let (in_flight, landed) = oneshot::channel();
        let request = AskRequest::Send(Unsent { _in_flight: Some(in_flight), ..unsent });
        let _ = self.0.asks.send(request);
        let _ = landed.await;
    }

    /// Passes on a notification that the asker with this address has a reply.
    pub(crate) fn notify_of_reply(&self, address: u32) {
        if address == self.0.asker.address() {
            let _ = self.0.asks.send(AskRequest::Replied);
        }
    }

    /// Ends the asks that still wait, and returns once they are withdrawn.
    pub(crate) async fn close(&self) {
        let (closing, closed) = oneshot::channel();
        let _ = self.0.asks.send(AskRequest::Close(closing));
        let _ = closed.await;
    }
}

pub(super) struct Asker {
    store: Rc<dyn MailStore>,
    id: AskerId,
    unsent: Vec<Unsent>,
    waiting: BTreeMap<MailId, (SentAsk, oneshot::Sender<Outcome>)>,
    /// Replies that have arrived, and that the store has yet to delete.
    received: Vec<MailId>,
    last_sent_at: Instant,
    /// When to collect replies next. `None` if there is nothing to collect or delete.
    collect_at: Option<Instant>,
}

impl Asker {
    pub(super) fn new(store: Rc<dyn MailStore>, id: AskerId) -> Self {
        let (unsent, waiting, received) = Default::default();
        Self {
            store,
            id,
            unsent,
            waiting,
            received,
            last_sent_at: Instant::now(),
            collect_at: None,
        }
    }

    pub(super) async fn run(mut self, mut channel: mpsc::UnboundedReceiver<AskRequest>) {
        let mut requests = Vec::new();
        loop {
            let due = if self.unsent.is_empty() { self.collect_at } else { Some(Instant::now()) };
            let next = channel.recv_many(&mut requests, usize::MAX);
            let count = match due {
                Some(at) => timeout_at(at, next).await.ok(),
                None => Some(next.await),
            };
            if count == Some(0) {
                return;
            }
            let mut has_abandoned = false;
            for request in requests.drain(..) {
                match request {
                    AskRequest::Send(ask) => self.unsent.push(ask),
                    AskRequest::Abandoned => has_abandoned = true,
                    AskRequest::Replied => self.collect_by(Instant::now()),
                    AskRequest::Close(_closed) => return self.close().await,
                }
            }
            if has_abandoned {
                self.withdraw_where(oneshot::Sender::is_closed).await;
            }
            if self.collect_at.is_some_and(|at| at <= Instant::now()) {
                self.collect().await;
            }
            self.send_batch().await;
        }
    }

    fn collect_by(&mut self, at: Instant) {
        self.collect_at = Some(self.collect_at.map_or(at, |earlier| earlier.min(at)));
    }

    async fn send_batch(&mut self) {
        self.unsent.retain(|unsent| !unsent.outcome.is_closed());
        let batch = take_batch(&mut self.unsent, |unsent| unsent.ask.body.len());
        if batch.is_empty() {
            return;
        }
        let send = async |some: &[Unsent]| {
            let now = Instant::now();
            let ask =
                |unsent: &Unsent| NewAsk { timeout: unsent.deadline - now, ..unsent.ask.clone() };
            self.store.send_asks(self.id, &some.iter().map(ask).collect::<Vec<_>>()).await
        };
        let outcomes = outcome_of_each(&batch, send).await;
        self.last_sent_at = Instant::now();
        for (Unsent { ask, outcome, .. }, sent) in batch.into_iter().zip(outcomes) {
            match sent
                .and_then(|sent| sent.map_err(|problem| problem.into_error(ask.kind, ask.key)))
            {
                Ok(sent) => {
                    self.waiting.insert(sent.mail, (sent, outcome));
                    self.collect_by(self.last_sent_at + SHORTEST_POLL);
                }
                Err(error) => drop(outcome.send(Err(error))),
            }
        }
    }

    /// A withdrawal that fails is not tried again, as each ask has its deadline.
    async fn withdraw_where(&mut self, is_given_up: impl Fn(&oneshot::Sender<Outcome>) -> bool) {
        let given_up = self.waiting.values().filter(|(_, outcome)| is_given_up(outcome));
        let asks: Vec<_> = given_up.map(|(ask, _)| *ask).collect();
        asks.iter().for_each(|ask| drop(self.waiting.remove(&ask.mail)));
        for asks in asks.chunks(10 * BATCH) {
            if let Err(error) = self.store.withdraw_asks(self.id, asks).await {
                return tracing::debug!(%error, "could not withdraw some asks");
            }
        }
    }

    async fn collect(&mut self) {
        let replies = self.store.collect_replies(self.id, &self.received).await;
        let replies =
            replies.inspect_err(|error| tracing::debug!(%error, "could not collect replies"));
        // After a failure, replies that were received are collected again, or else swept.
        let replies = replies.unwrap_or_default();
        self.received.clear();
        for (mail, answer) in replies.answers {
            self.received.push(mail);
            if let Some((_, outcome)) = self.waiting.remove(&mail) {
                let _ = outcome.send(Ok(answer));
            }
        }
        let now = Instant::now();
        self.collect_at = if replies.may_have_more {
            Some(now)
        } else if !self.waiting.is_empty() {
            Some(now + (now - self.last_sent_at).clamp(SHORTEST_POLL, LONGEST_POLL))
        } else {
            (!self.received.is_empty()).then_some(now + LONGEST_POLL)
        };
    }

    async fn close(mut self) {
        for unsent in self.unsent.drain(..) {
            let _ = unsent.outcome.send(Err(Error::Stopped));
        }
        if !self.waiting.is_empty() || !self.received.is_empty() {
            self.collect().await;
        }
        self.withdraw_where(|_| true).await;
    }
}
