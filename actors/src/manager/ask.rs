//! Handles an [`Ask`]. Like any message about a row, it is stored after the earlier ones.

use actix::dev::{MessageResponse, OneshotSender};
use actix::prelude::*;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use serde::de::DeserializeOwned;

use super::Manager;
use crate::Error;
use crate::messages::Ask;
use crate::store::command::Command;

impl<R: DeserializeOwned + Send + 'static> Handler<Ask<R>> for Manager {
    type Result = UntilAbandoned<Result<R, Error>>;

    fn handle(&mut self, ask: Ask<R>, ctx: &mut Context<Self>) -> Self::Result {
        let client = self.replica.mail.clone();
        let (unsent, reply) = match client.prepare(&ask) {
            Ok(prepared) => prepared,
            Err(refusal) => return UntilAbandoned(async { Err(refusal) }.boxed_local()),
        };
        // A fleet with no kinds has had no reason to listen until now.
        self.listen(ctx);
        let in_turn = async move |_: &Command| client.send(unsent).await;
        actix::spawn(self.messages.in_order(Command::Tell(ask.mail), in_turn));
        UntilAbandoned(reply.boxed_local())
    }
}

/// A response whose future is dropped when the caller stops waiting. Those of actix run to their end.
pub struct UntilAbandoned<T>(LocalBoxFuture<'static, T>);

impl<M: Message> MessageResponse<Manager, M> for UntilAbandoned<M::Result> {
    fn handle(self, _: &mut Context<Manager>, caller: Option<OneshotSender<M::Result>>) {
        actix::spawn(async move {
            let Some(mut caller) = caller else { return drop(self.0.await) };
            tokio::select! {
                biased;
                answer = self.0 => drop(caller.send(answer)),
                () = caller.closed() => {}
            }
        });
    }
}
