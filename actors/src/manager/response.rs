//! The answer to a message that goes to the database.

use actix::dev::{MessageResponse, OneshotSender};
use actix::prelude::*;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use super::Manager;
use super::order::PendingMessages;
use crate::Error;
use crate::worker::mail::backlog::Departure;

/// Unlike the responses of actix, its future is dropped when the caller stops waiting, and the caller
/// gets an answer even if the actors end first.
pub struct Response<T> {
    outcome: LocalBoxFuture<'static, Result<T, Error>>,
    messages: PendingMessages,
    /// The error to give if the actors end after the message was sent.
    if_cut_off: Option<(Departure, Error)>,
}

impl<T: 'static> Response<T> {
    pub(super) fn new(
        messages: &PendingMessages,
        outcome: impl Future<Output = Result<T, Error>> + 'static,
        departure: Departure,
        if_cut_off: Error,
    ) -> Self {
        Self {
            outcome: outcome.boxed_local(),
            messages: messages.clone(),
            if_cut_off: Some((departure, if_cut_off)),
        }
    }

    pub(super) fn refusal(messages: &PendingMessages, error: Error) -> Self {
        Self {
            outcome: async { Err(error) }.boxed_local(),
            messages: messages.clone(),
            if_cut_off: None,
        }
    }
}

struct Caller<T> {
    answer: Option<OneshotSender<Result<T, Error>>>,
    if_cut_off: Option<(Departure, Error)>,
}

impl<T> Drop for Caller<T> {
    fn drop(&mut self) {
        let Some(answer) = self.answer.take().filter(|answer| !answer.is_closed()) else { return };
        let was_sent = self.if_cut_off.take().filter(|(departure, _)| !departure.call_off());
        let _ = answer.send(Err(was_sent.map_or(Error::Stopped, |(_, error)| error)));
    }
}

impl<T: 'static, M: Message<Result = Result<T, Error>>> MessageResponse<Manager, M>
    for Response<T>
{
    fn handle(self, _: &mut Context<Manager>, answer: Option<OneshotSender<M::Result>>) {
        let (caller, outcome) = (Caller { answer, if_cut_off: self.if_cut_off }, self.outcome);
        let messages = self.messages;
        actix::spawn(async move {
            let mut caller = caller;
            let Some(answer) = &mut caller.answer else {
                if let Err(error) = outcome.await {
                    messages.note_unheard(&error);
                }
                return;
            };
            let outcome = tokio::select! {
                biased;
                outcome = outcome => outcome,
                () = answer.closed() => return,
            };
            caller.answer.take().map(|answer| answer.send(outcome));
        });
    }
}
