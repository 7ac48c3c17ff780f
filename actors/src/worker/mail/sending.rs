//! The caller's end of sending mail, and of waiting for an ask's reply.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use super::MailClient;
use super::backlog::{Backlog, Ticket};
use super::sender::{ReplySender, Request, Unsent};
use crate::Error;
use crate::messages::Ask;
use crate::store::{Answer, Outgoing};

/// Dropping it before the outcome has come withdraws the ask.
struct Waiter {
    client: MailClient,
    outcome: oneshot::Receiver<Result<Answer, Error>>,
}

impl Drop for Waiter {
    fn drop(&mut self) {
        if !self.outcome.is_terminated() {
            self.outcome.close();
            let _ = self.client.0.sender.send(Request::Abandoned);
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
        let (ticket, reply_to, reply) = self.admit_ask(&ask)?;
        let deadline = ticket.departure.deadline.at();
        let _ = timeout_at(deadline, self.send(ask.mail.into(), ticket, Some(reply_to))).await;
        Ok(reply)
    }

    pub(crate) fn backlog(&self) -> &Backlog {
        &self.0.backlog
    }

    /// Checks an ask, and starts its time. The future gives its outcome once it is [sent](Self::send).
    pub(crate) fn admit_ask<R: DeserializeOwned>(
        &self,
        ask: &Ask<R>,
    ) -> Result<(Ticket, ReplySender, impl Future<Output = Result<R, Error>> + use<R>), Error> {
        let timeout = ask.checked_timeout()?;
        let ticket = self.0.backlog.admit(ask.mail.bytes(), timeout, timeout)?;
        let (began, departure, no_answer) =
            (Instant::now(), ticket.departure.clone(), ask.no_answer());
        let (reply_to, outcome) = oneshot::channel();
        let waiter = Waiter { client: self.clone(), outcome };
        let reply = async move {
            let mut waiter = waiter;
            let reply = match timeout_at(departure.deadline.at(), &mut waiter.outcome).await {
                Ok(Ok(Ok(Answer::Reply(json)))) => read_reply(&json),
                Ok(Ok(Ok(Answer::Refusal(why)))) => Err(Error::Refused(why.to_string())),
                Ok(Ok(Err(error))) => Err(error),
                Ok(Err(_)) if departure.call_off() => Err(Error::Stopped),
                Ok(Err(_)) | Err(_) => Err(no_answer),
            };
            waiter.client.0.ask_metrics.record(reply.as_ref().err(), began.elapsed());
            reply
        };
        Ok((ticket, reply_to, reply))
    }

    /// Queues mail now, behind the earlier mail to its row. The receiver hears whether it was stored.
    pub(crate) fn send(
        &self,
        mail: Arc<Outgoing>,
        ticket: Ticket,
        reply_to: Option<ReplySender>,
    ) -> oneshot::Receiver<Result<(), Error>> {
        let (stored, outcome) = oneshot::channel();
        let _ = self.0.sender.send(Request::Send(Unsent { mail, ticket, stored, reply_to }));
        outcome
    }

    /// Passes on a notification that the asker with this address has a reply.
    pub(crate) fn notify_of_reply(&self, address: u32) {
        if address == self.0.asker.address() {
            let _ = self.0.sender.send(Request::Replied);
        }
    }

    /// Ends the asks that still wait, and returns once they are withdrawn.
    pub(crate) async fn close(&self) {
        let (closing, closed) = oneshot::channel();
        let _ = self.0.sender.send(Request::Close(closing));
        let _ = closed.await;
    }
}
