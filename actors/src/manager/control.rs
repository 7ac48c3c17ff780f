//! The control messages that change rows or look at the replica.

use actix::prelude::*;

use super::Manager;
use super::reconcile::Notified;
use crate::messages::{GetStatus, RowMessage, Subscribe};
use crate::pool::Describe;
use crate::store::Notification;
use crate::store::command::Command;
use crate::{Error, Events, Status};

impl<M: RowMessage> Handler<M> for Manager {
    type Result = ResponseFuture<Result<u64, Error>>;

    fn handle(&mut self, message: M, ctx: &mut Context<Self>) -> Self::Result {
        let command: Command = message.into();
        if let Err(refusal) = command.check() {
            return Box::pin(async { Err(refusal) });
        }
        let (store, manager) = (self.replica.store.clone(), ctx.address());
        Box::pin(self.messages.in_order(command, async move |command| {
            let rows = store.apply(command).await?;
            // Mail concerns only its row's holder, which the store notifies.
            if rows > 0 && !matches!(command, Command::Tell(_)) {
                manager.do_send(Notified(Notification::Change));
            }
            Ok(rows)
        }))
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
