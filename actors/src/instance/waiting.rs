//! What an instance waits for, apart from orders: a permit, its job, and its alarm.

use std::pin::Pin;
use std::task::{self, Poll, ready};

use actix::{ActorFuture, Context};
use futures_util::FutureExt;
use tokio::time::Instant;

use super::{InstanceActor, State};

/// An instance's only future, which is polled whenever the actor is woken, and after each order. It
/// never ends, and so keeps the actor alive although nobody holds a strong address.
pub(super) struct Waiting;

impl ActorFuture<InstanceActor> for Waiting {
    type Output = ();

    fn poll(
        self: Pin<&mut Self>,
        actor: &mut InstanceActor,
        ctx: &mut Context<InstanceActor>,
        task: &mut task::Context<'_>,
    ) -> Poll<()> {
        while !matches!(actor.agenda.state, State::Stopped)
            && let Poll::Ready(now) = actor.poll_progress(task)
        {
            actor.step(now, ctx);
        }
        actor.queue_alarm(task);
        Poll::Pending
    }
}

impl InstanceActor {
    /// Takes in the next thing that has happened, and gives the time. The job comes before the
    /// alarm, so that one that has ended in time is not taken for a late one.
    fn poll_progress(&mut self, task: &mut task::Context<'_>) -> Poll<Instant> {
        if let Poll::Ready(now) = self.poll_permit_or_job(task) {
            return Poll::Ready(now);
        }
        match self.alarm.take_if(|time| self.shared.alarms.has_rung(*time)) {
            Some(_) => Poll::Ready(Instant::now()),
            None => Poll::Pending,
        }
    }

    fn poll_permit_or_job(&mut self, task: &mut task::Context<'_>) -> Poll<Instant> {
        let Some(agenda) = self.agenda.get_mut() else { return Poll::Pending };
        if let State::Queued(permit) = &mut agenda.state {
            let (permit, now) = (ready!(permit.poll_unpin(task)), Instant::now());
            self.start_build_or_tick(permit.ok(), now);
            return Poll::Ready(now);
        }
        let Some(job) = &mut agenda.job else { return Poll::Pending };
        let ended = job.poll_unpin(task);
        // This is looked at second but counts first, even if the pass ended right after saying it.
        if let State::Ticking(ticking) = &mut agenda.state
            && ticking.says_healthy.take_if(|said| said.poll_unpin(task).is_ready()).is_some()
        {
            self.count_running_pass_as_success();
        }
        let (finished, now) = (ready!(ended), Instant::now());
        self.agenda.job = None;
        self.finish_job(finished.ok(), now);
        Poll::Ready(now)
    }

    /// Makes sure that the alarm rings no later than `at`.
    pub(super) fn set_alarm(&mut self, at: Instant) {
        let time = self.shared.alarms.time_of(at);
        if self.alarm.is_none_or(|set_for| time < set_for) {
            self.clear_alarm();
            (self.alarm, self.is_alarm_queued) = (Some(time), false);
        }
    }

    /// This is a step of its own, because only a future is given the actor's waker.
    fn queue_alarm(&mut self, task: &task::Context<'_>) {
        if let Some(time) = self.alarm.filter(|_| !self.is_alarm_queued) {
            self.shared.alarms.add(time, self.row, task.waker().clone());
            self.is_alarm_queued = true;
        }
    }

    /// Takes the alarm out of the queue. An entry that stayed behind would keep the actor's memory
    /// until its time.
    pub(super) fn clear_alarm(&mut self) {
        if let Some(time) = self.alarm.take() {
            self.shared.alarms.remove(time, self.row);
        }
    }
}
