//! One of the pool's calls to the store: what it asks, and what the pool makes of the answer.

use std::future::pending;
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until};

use super::call_order::CallKind;
use super::releasing::drain_call;
use super::state::{Mode, Moment, Pool};
use crate::Error;
use crate::model::LeaseId;
use crate::store::Store;

/// The most rows in one statement.
pub(super) const BATCH: usize = 5000;

/// How long in all a call may take if a listing misses something meanwhile. The call may have gone
/// to a server that will never answer, and the resync that finds lost claims waits behind it.
const HURRIED_DEADLINE: Duration = Duration::from_secs(2);

/// Takes a call's outcome into the pool.
type TakeOutcome = Box<dyn FnOnce(&mut Pool, Moment<'_>)>;

/// Fires if the call should not be waited for beyond [`HURRIED_DEADLINE`].
type Hurried = oneshot::Receiver<()>;

type Sent = LocalBoxFuture<'static, (Result<(), Error>, TakeOutcome)>;

pub(super) struct Call(Box<dyn FnOnce(Rc<dyn Store>, Hurried) -> Sent>);

impl Call {
    /// `take` gets the question back, with the answer. That is `None` if the call failed, and so has
    /// an unknown outcome: `take` should then note what is still to be done.
    pub(super) fn new<Q: 'static, A: 'static>(
        question: Q,
        ask: impl AsyncFnOnce(&dyn Store, &Q) -> Result<A, Error> + 'static,
        take: impl FnOnce(&mut Pool, Q, Option<A>, Moment<'_>) + 'static,
    ) -> Self {
        let send = async move |store: Rc<dyn Store>, hurried| {
            let answer = unless_too_late(ask(&*store, &question), hurried).await;
            let outcome = answer.as_ref().map(drop).map_err(Error::clone);
            let take_outcome: TakeOutcome = Box::new(move |pool, moment| {
                if pool.end_call(answer.is_ok(), moment) {
                    take(pool, question, answer.ok(), moment);
                }
                pool.meanwhile = Default::default();
            });
            (outcome, take_outcome)
        };
        Self(Box::new(move |store, hurried| send(store, hurried).boxed_local()))
    }

    pub(super) fn send(self, store: Rc<dyn Store>, hurried: Hurried) -> Sent {
        self.0(store, hurried)
    }
}

async fn unless_too_late<A>(
    answer: impl Future<Output = Result<A, Error>>,
    hurried: Hurried,
) -> Result<A, Error> {
    let deadline = Instant::now() + HURRIED_DEADLINE;
    let too_late = async {
        match hurried.await {
            Ok(()) => sleep_until(deadline).await,
            Err(_) => pending().await,
        }
    };
    tokio::select! {
        biased;
        answer = answer => answer,
        () = too_late => Err(Error::Unavailable(format!(
            "no answer in {HURRIED_DEADLINE:?}, while another connection works"
        ).into())),
    }
}

impl Pool {
    /// The most urgent call, unless one is under way or there is none to make.
    pub(super) fn next_call(&mut self, moment: Moment<'_>) -> Option<Call> {
        let call = self.calls.tasks(moment.now).into_iter().find_map(|task| {
            let call = self.call_for(task, moment)?;
            self.calls.begin(task);
            Some(call)
        });
        self.tell_if_members_are_wanted();
        call
    }

    fn call_for(&mut self, task: CallKind, moment: Moment<'_>) -> Option<Call> {
        let (now, lease) = (moment.now, self.mode.lease().cloned());
        let is_active = matches!(&self.mode, Mode::Active { lease, .. } if now < lease.deadline());
        let active = lease.clone().filter(|_| is_active);
        match task {
            CallKind::Release => self.release_call(now),
            CallKind::Drain => Some(drain_call(lease?.id)),
            CallKind::Resync => Some(self.resync_call(lease?, false)),
            CallKind::ResyncAfterMiss => Some(self.resync_call(lease?, true)),
            CallKind::Reweigh => self.reweigh_call(lease?.id),
            CallKind::Claim => self.claim_call(active?),
            CallKind::PublishHealth => self.health_call(active?.id, now),
            CallKind::Retire => active.and_then(|_| self.retire_call(now)),
            CallKind::FindFree => self.find_free_call(active?.id, moment),
            CallKind::Offer => self.plan_offers(active?.id, now),
            CallKind::FirstSlots => self.first_slot_call(active?.id, now),
            CallKind::Audit => self.audit_call(active?.id),
        }
    }

    /// Returns whether the outcome still matters. A failure does not once the lease is lost.
    fn end_call(&mut self, succeeded: bool, moment: Moment<'_>) -> bool {
        if succeeded {
            self.calls.succeeded();
            return true;
        }
        self.calls.failed(moment.now, |failures| self.rules.database_wait(failures, moment));
        self.mode.lease().inspect(|_| self.calls.owe_resync()).is_some()
    }

    fn health_call(&mut self, lease: LeaseId, now: Instant) -> Option<Call> {
        Some(Call::new(
            self.next_note(lease, now)?,
            async move |store, note| store.publish_health(lease, note).await,
            |_, _, _, _| {},
        ))
    }
}
