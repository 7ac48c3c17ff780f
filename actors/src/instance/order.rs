//! What the pool tells an instance, and what each order changes.

use std::sync::atomic::Ordering::Relaxed;

use actix::{Context, Handler, Message};
use tokio::time::Instant;

use super::{InstanceActor, State, Wake};
use crate::model::{Details, StopReason, earliest};
use crate::store::{Incoming, MailId, MailRange, Mark};

/// What the pool tells an instance.
pub(crate) enum Order {
    /// The row's current `poll_rate` and config, which may be the same as before.
    Update(Details),
    /// Run one extra tick, which answers the wake requests up to this mark.
    Wake(Mark),
    /// Mail has arrived. Each has its id if that is known, in ascending order.
    Mail(Vec<Option<MailId>>),
    /// The same, for asks that the listing read at this time.
    Asks(Vec<Incoming>, Instant),
    /// The mailbox is not empty, though none of its mail is known to be new.
    MailWaits,
    /// Stop. A build or a pass that still runs at the deadline is dropped.
    Stop(StopReason, Option<Instant>),
}

impl Message for Order {
    type Result = ();
}

impl Handler<Order> for InstanceActor {
    type Result = ();

    fn handle(&mut self, order: Order, ctx: &mut Context<Self>) {
        let now = Instant::now();
        match order {
            Order::Update(details) => self.update(details, now),
            Order::Wake(mark) => {
                let arrived = self.agenda.wake.take().map_or(now, |earlier| earlier.arrived);
                self.agenda.wake = Some(Wake { arrived, mark });
            }
            Order::Mail(ids) => {
                let ranges = ids.into_iter().map(|id| id.map_or(MailRange::ALL, MailRange::from));
                let (mailbox, ids) =
                    (&self.context.claim().mailbox, ranges.reduce(MailRange::spanning));
                self.mail_arrived(ids.is_some_and(|ids| mailbox.announce(ids)), now);
            }
            Order::Asks(asks, read_at) => {
                self.mail_arrived(self.context.claim().mailbox.announce_asks(asks, read_at), now);
            }
            Order::MailWaits => self.context.claim().mailbox.look_again(),
            Order::Stop(reason, deadline) => self.order_stop(reason, deadline),
        }
        self.step(now, ctx);
    }
}

impl InstanceActor {
    fn mail_arrived(&mut self, is_new: bool, now: Instant) {
        // A running pass may take it yet, so the mailbox decides on a tick when that ends.
        if is_new && !matches!(self.agenda.state, State::Ticking(_)) {
            self.agenda.mail_tick_at = earliest([self.agenda.mail_tick_at, Some(now)]);
        }
    }

    fn update(&mut self, details: Details, now: Instant) {
        if details.poll_rate != self.cadence.rate() {
            self.cadence.set_rate(now, details.poll_rate);
            self.report_new_rate();
        }
        if *details.config == *self.agenda.new_config.as_deref().unwrap_or(self.context.config()) {
            return;
        }
        self.agenda.new_config = Some(details.config);
        self.agenda.rebuild = Some(StopReason::ConfigChanged);
        self.agenda.build_at = Some(self.cadence.retry_at().unwrap_or(now));
        self.tick_schedule_at(now);
        // The new config may correct what made the passes fail, so it skips the backoff.
        let passes_failed =
            self.context.claim().failures.load(Relaxed) > 0 && !self.only_builds_failed;
        let long_running = self.kind.options.long_running;
        if passes_failed || long_running {
            self.cadence.make_due(now);
        }
        // An ordinary pass is left to finish. A long-running one never would, and a constructor
        // may be hanging because of the old config.
        if long_running || matches!(self.agenda.state, State::Building(_)) {
            let deadline = now + self.shared.replica.config.drain_timeout;
            self.interrupt(StopReason::ConfigChanged, Some(deadline));
        }
    }

    fn order_stop(&mut self, reason: StopReason, deadline: Option<Instant>) {
        // The first reason is kept, unless the lease or the claim is lost: the stop hook must
        // learn that the row may already run elsewhere.
        let lost = matches!(reason, StopReason::LeaseLost | StopReason::ClaimLost);
        self.agenda.stop = self.agenda.stop.filter(|_| !lost).or(Some(reason));
        self.interrupt(reason, deadline);
    }

    /// Tells the running job to stop, and has it dropped if it still runs at the deadline.
    fn interrupt(&mut self, reason: StopReason, deadline: Option<Instant>) {
        self.context.cancel(reason);
        self.agenda.deadline = earliest([self.agenda.deadline, deadline]);
    }
}
