//! One timer for all the instances of a replica.
//!
//! A tokio timer takes 176 bytes, and an entry here about a third of that. An instance's alarm may
//! ring with nothing due, because a deadline can move away after the alarm was set.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{self, Poll, Waker};
use std::time::Duration;

use actix::{ActorFuture, ActorFutureExt, AsyncContext, Context, fut};
use tokio::sync::Notify;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep_until};

use super::{InstanceActor, State};
use crate::model::RowId;

/// Nanoseconds since the [`Alarms`] were made. That is half the size of an `Instant`. It is never
/// zero, so that an `Option` of it takes no more room.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct AlarmTime(NonZeroU64);

pub(super) struct Alarms {
    queue: Rc<Queue>,
    timer: AbortHandle,
}

struct Queue {
    origin: Instant,
    sleepers: RefCell<BTreeMap<(AlarmTime, RowId), Waker>>,
    /// When the timer last woke the instances that were due.
    rung_at: Cell<Option<AlarmTime>>,
    has_new_first: Notify,
}

impl Alarms {
    pub(super) fn start() -> Self {
        let queue = Rc::new(Queue {
            origin: Instant::now(),
            sleepers: RefCell::default(),
            rung_at: Cell::new(None),
            has_new_first: Notify::new(),
        });
        Self { timer: tokio::task::spawn_local(queue.clone().run()).abort_handle(), queue }
    }
}

impl Drop for Alarms {
    fn drop(&mut self) {
        self.timer.abort();
    }
}

impl Queue {
    fn time_of(&self, at: Instant) -> AlarmTime {
        let nanos = at.saturating_duration_since(self.origin).as_nanos();
        AlarmTime(NonZeroU64::new(nanos.try_into().unwrap_or(u64::MAX)).unwrap_or(NonZeroU64::MIN))
    }

    fn first(&self) -> Option<AlarmTime> {
        self.sleepers.borrow().first_key_value().map(|(&(time, _), _)| time)
    }

    async fn run(self: Rc<Self>) {
        loop {
            let Some(AlarmTime(nanos)) = self.first() else {
                self.has_new_first.notified().await;
                continue;
            };
            tokio::select! {
                biased;
                () = sleep_until(self.origin + Duration::from_nanos(nanos.get())) => self.wake_due(),
                () = self.has_new_first.notified() => {}
            }
        }
    }

    fn wake_due(&self) {
        let (now, mut sleepers) = (self.time_of(Instant::now()), self.sleepers.borrow_mut());
        self.rung_at.set(Some(now));
        while let Some(due) = sleepers.first_entry().filter(|entry| entry.key().0 <= now) {
            due.remove().wake();
        }
    }
}

impl InstanceActor {
    /// Calls `step` whenever the alarm rings.
    pub(super) fn listen_for_alarms(&self, ctx: &mut Context<Self>) {
        ctx.spawn(Listen);
    }

    /// Makes sure that the alarm rings no later than `at`.
    pub(super) fn set_alarm(&mut self, at: Instant, ctx: &mut Context<Self>) {
        let time = self.shared.alarms.queue.time_of(at);
        if self.alarm.is_none_or(|set_for| time < set_for) {
            self.clear_alarm();
            self.alarm = Some(time);
            ctx.spawn(Enqueue);
        }
    }

    /// Takes the alarm out of the queue. An entry that stayed behind would keep the memory of the
    /// actor's task until its time.
    pub(super) fn clear_alarm(&mut self) {
        if let Some(time) = self.alarm.take() {
            self.shared.alarms.queue.sleepers.borrow_mut().remove(&(time, self.row));
        }
    }
}

/// Puts the actor's waker in the queue. It is a future because only a future is given that waker.
struct Enqueue;

impl ActorFuture<InstanceActor> for Enqueue {
    type Output = ();

    fn poll(
        self: Pin<&mut Self>,
        actor: &mut InstanceActor,
        _: &mut Context<InstanceActor>,
        task: &mut task::Context<'_>,
    ) -> Poll<()> {
        if let Some(time) = actor.alarm {
            let queue = &actor.shared.alarms.queue;
            if queue.first().is_none_or(|first| time < first) {
                queue.has_new_first.notify_one();
            }
            queue.sleepers.borrow_mut().insert((time, actor.row), task.waker().clone());
        }
        Poll::Ready(())
    }
}

/// Looks whether the alarm has rung, whenever the actor is woken. It never ends, and so keeps the
/// actor alive although nobody holds a strong address.
struct Listen;

impl ActorFuture<InstanceActor> for Listen {
    type Output = ();

    fn poll(
        self: Pin<&mut Self>,
        actor: &mut InstanceActor,
        ctx: &mut Context<InstanceActor>,
        _: &mut task::Context<'_>,
    ) -> Poll<()> {
        let rung_at = actor.shared.alarms.queue.rung_at.get();
        if actor.alarm.take_if(|time| Some(*time) <= rung_at).is_none() {
            return Poll::Pending;
        }
        if matches!(actor.agenda.state, State::Idle) {
            actor.step(ctx);
        } else {
            // The job may have ended in time, with its result still waiting. A new future is polled
            // after that result has been taken, so such a job is not taken for a late one.
            ctx.spawn(fut::ready(()).map(|(), actor: &mut InstanceActor, ctx| actor.step(ctx)));
        }
        Poll::Pending
    }
}
