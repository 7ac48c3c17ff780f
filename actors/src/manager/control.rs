//! The control messages that change rows, send mail, or look at the replica.

use std::time::Duration;

use actix::prelude::*;
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;

use super::Manager;
use super::reconcile::Notified;
use super::response::Response;
use crate::messages::{Ask, GetStatus, RowMessage, Subscribe};
use crate::pool::Describe;
use crate::store::Notification;
use crate::store::command::Command;
use crate::worker::mail::backlog::{Ticket, not_sent};
use crate::worker::mail::sender::ReplySender;
use crate::{Error, Events, Status};

/// A tell fails once no message has gone through for this long since it arrived.
const TELL_PATIENCE: Duration = Duration::from_secs(10);

/// The same, for any other message that waits for the earlier ones about its rows.
const TURN_PATIENCE: Duration = Duration::from_secs(30);

/// No message waits longer to be sent, however well the others go through.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

fn unconfirmed() -> Error {
    Error::Unavailable("the message was sent and not confirmed; it may have taken effect".into())
}

impl Manager {
    /// Takes a message to the store in its turn, whether or not anyone waits for the outcome.
    fn deliver(
        &mut self,
        command: Command,
        ticket: Ticket,
        reply_to: Option<ReplySender>,
        ctx: &mut Context<Self>,
    ) -> oneshot::Receiver<Result<u64, Error>> {
        let (replica, manager) = (self.replica.clone(), ctx.address());
        let (answer, outcome) = oneshot::channel();
        let mut place = self.messages.enter(command, reply_to.is_some());
        actix::spawn(async move {
            place.wait_for_turn().await;
            let outcome = match place.command() {
                // Mail concerns only its row's holder, which the store notifies.
                Command::Tell(mail) => {
                    let stored = replica.mail.send(mail.clone(), ticket, reply_to);
                    place.let_mail_follow();
                    let Ok(stored) = stored.await else { return };
                    stored.map(|()| 1)
                }
                _ if !ticket.departure.begin() => Err(not_sent()),
                command => replica.store.apply(command).await.inspect(|&rows| {
                    ticket.note_progress();
                    if rows > 0 {
                        manager.do_send(Notified(Notification::Change));
                    }
                }),
            };
            place.leave(&outcome);
            let _ = answer.send(outcome);
        });
        outcome
    }
}

impl<M: RowMessage> Handler<M> for Manager {
    type Result = Response<u64>;

    fn handle(&mut self, message: M, ctx: &mut Context<Self>) -> Self::Result {
        let command: Command = message.into();
        let is_tell = matches!(command, Command::Tell(_));
        let patience = if is_tell { TELL_PATIENCE } else { TURN_PATIENCE };
        let backlog = self.replica.mail.backlog();
        let ticket = match command
            .check()
            .and_then(|()| backlog.admit(command.bytes(), patience, LONGEST_WAIT))
        {
            Ok(ticket) => ticket,
            Err(refusal) => return Response::refusal(&self.messages, refusal),
        };
        let (departure, cut_off) = (ticket.departure.clone(), ticket.departure.clone());
        let mut outcome = self.deliver(command, ticket, None, ctx);
        let answer = async move {
            let outcome = match departure.deadline.wait(&mut outcome).await {
                Some(outcome) => outcome,
                None if departure.call_off() => return Err(not_sent()),
                None if is_tell => return Err(unconfirmed()),
                // The store has a deadline of its own, which grows with the message.
                None => outcome.await,
            };
            outcome.unwrap_or_else(|_| {
                Err(if departure.call_off() { Error::Stopped } else { unconfirmed() })
            })
        };
        Response::new(&self.messages, answer, cut_off, unconfirmed())
    }
}

impl<R: DeserializeOwned + Send + 'static> Handler<Ask<R>> for Manager {
    type Result = Response<R>;

    fn handle(&mut self, ask: Ask<R>, ctx: &mut Context<Self>) -> Self::Result {
        let (ticket, reply_to, reply) = match self.replica.mail.admit_ask(&ask) {
            Ok(admitted) => admitted,
            Err(refusal) => return Response::refusal(&self.messages, refusal),
        };
        // A fleet with no kinds has had no reason to listen until now.
        self.listen(ctx);
        let response =
            Response::new(&self.messages, reply, ticket.departure.clone(), ask.no_answer());
        self.deliver(Command::Tell(ask.mail.into()), ticket, Some(reply_to), ctx);
        response
    }
}

impl Handler<GetStatus> for Manager {
    type Result = ResponseFuture<Result<Status, Error>>;

    fn handle(&mut self, _: GetStatus, _: &mut Context<Self>) -> Self::Result {
        let described = self.pool.send(Describe(Status {
            name: self.replica.name.clone(),
            state: self.state,
            health: self.replica.health.get(),
            rows_listed: 0,
            instances: Vec::new(),
            backing_off: Vec::new(),
            reconciles: self.reconciler.completed,
            claims_won: 0,
            claims_declined: 0,
        }));
        Box::pin(async { described.await.map_err(|_| Error::Stopped) })
    }
}

impl Handler<Subscribe> for Manager {
    type Result = Result<Events, Error>;

    fn handle(&mut self, _: Subscribe, _: &mut Context<Self>) -> Self::Result {
        Ok(self.replica.subscribe())
    }
}
