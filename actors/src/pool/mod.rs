//! The [`PoolActor`]: diffs the listing against what runs, claims what is missing, and backs off
//! when a claim is declined.
//!
//! The actor only carries messages and keeps the timer. Its decisions are made by [`Pool`], a plain
//! value that is given the time and its random numbers, and answers with [`Action`]s and [`Call`]s.
//!
//! | Module | Job |
//! | --- | --- |
//! | [`state`] | `Pool`, and what starts and stops an instance |
//! | [`listing`] | What it makes of a listing |
//! | [`claiming`], [`giving`], [`releasing`] | Taking free rows, offering rows to others, and freeing claims |
//! | [`retiring`] | Retiring the on-demand rows that get no mail |
//! | [`resync`] | Reading its claims again after a failure |
//! | [`rows`], [`backoff`] | The listed rows, and when each that it does not hold is tried next |
//! | [`health`] | How the kinds fare here, as the peers are told it |
//! | [`counts`] | Whether a retry can be declined without a look-up |
//! | [`first_slot`] | Moving to a row's slot 0 when nobody else takes it |
//! | [`audit`] | The periodic check of the rows and the claims against the store |
//! | [`calls`], [`call_order`] | The calls to the store, and which comes next |
//! | [`outbox`], [`reporter`] | The releases and reports that are still to be stored |
//! | [`summarizer`] | The summary of the passes' timings |
//! | [`messages`] | What the Manager sends |

mod audit;
mod backoff;
mod call_order;
mod calls;
mod claiming;
mod counts;
mod first_slot;
mod giving;
mod health;
mod listing;
mod messages;
mod outbox;
mod releasing;
mod reporter;
mod resync;
mod retiring;
mod rows;
mod state;
mod summarizer;

use std::rc::Rc;

use actix::prelude::*;
use tokio::sync::oneshot;
use tokio::time::Instant;

use self::calls::Call;
pub(crate) use self::messages::{
    Await, BeginAudit, CountClaims, Describe, Listed, MayHaveClaims, Missed, Pause, Until,
    WantListed,
};
use self::state::{Action, Moment, Pool, Rules};
use crate::instance::{Instances, Notice, Notices};
use crate::replica::Replica;
use crate::replica::alarm::{Alarm, Alarmed};
use crate::replica::outage::Lane;
use crate::store::{Report, Summary};
use crate::{Event, Health};

pub(crate) struct PoolActor {
    replica: Rc<Replica>,
    pool: Pool,
    instances: Instances,
    manager: Recipient<WantListed>,
    /// Shortens the wait for the call that is under way.
    hurry: Option<oneshot::Sender<()>>,
    waiters: Vec<(Until, oneshot::Sender<()>)>,
    alarm: Alarm,
}

impl PoolActor {
    pub(crate) fn launch(replica: Rc<Replica>, manager: Recipient<WantListed>) -> Addr<Self> {
        let kinds = replica.kinds.iter().map(|(name, kind)| (name.clone(), kind.options.clone()));
        let successes =
            replica.kinds.iter().map(|(name, kind)| (name.clone(), kind.successes.clone()));
        let rules = Rules {
            config: replica.config.clone(),
            kinds: kinds.collect(),
            successes: successes.collect(),
            labels: replica.labels.clone(),
            mail: replica.mail.clone(),
            limits: replica.limits.clone(),
        };
        Self::create(|ctx| Self {
            instances: Instances::new(replica.clone(), ctx.address().recipient()),
            replica,
            pool: Pool::new(rules),
            manager,
            hurry: None,
            waiters: Vec::new(),
            alarm: Alarm::default(),
        })
    }

    /// Every message comes through here: it tells the pool, does what that decides, and sets the
    /// one timer.
    fn step(&mut self, ctx: &mut Context<Self>, tell: impl FnOnce(&mut Pool, Moment<'_>)) {
        let replica = self.replica.clone();
        let moment = Moment { now: Instant::now(), draw: &|| replica.draw() };
        tell(&mut self.pool, moment);
        let call = self.pool.next_call(moment);
        let summary = self.pool.next_summary(moment.now);
        let reports = self.pool.next_reports(moment.now);
        for action in self.pool.take_actions() {
            self.perform(action);
        }
        call.into_iter().for_each(|call| self.call(call, ctx));
        summary.into_iter().for_each(|summary| self.store_summary(summary, ctx));
        reports.into_iter().for_each(|reports| self.report(reports, ctx));
        if let Some(at) = self.pool.next_deadline(moment.now) {
            self.alarm.set(at, ctx);
        }
        let pool = &self.pool;
        for (_, waiter) in self.waiters.extract_if(.., |(until, _)| until.is_reached(pool)) {
            let _ = waiter.send(());
        }
    }

    fn perform(&mut self, action: Action) {
        let replica = &self.replica;
        let metrics = |kind: &str| replica.kinds.get(kind).map(|kind| &kind.metrics);
        match action {
            Action::Start(start) => {
                let (held, claim, details) = *start;
                let Some(kind) = replica.kinds.get(&held.kind) else { return };
                kind.metrics.won.increment(1);
                let (name, key, token) = (&*held.kind, &*held.key, claim.token.0);
                tracing::debug!(kind = name, key, token, "claimed");
                replica.emit(|| Event::Claimed { kind: name.into(), key: key.into(), token });
                let (of_kind, _) = self.pool.counts(name);
                self.instances.start(kind.clone(), of_kind, held, claim, details);
            }
            Action::Order(row, order) => self.instances.order(row, order),
            Action::Stopped(row, held, reason) => {
                self.instances.forget(row);
                let (kind, key, token) = (&*held.kind, &*held.key, held.token.0);
                tracing::debug!(kind, key, token, %reason, "stopped");
                replica.emit(|| Event::Stopped {
                    kind: kind.into(),
                    key: key.into(),
                    token,
                    reason,
                });
            }
            Action::Declined { row, streak, retry_in } => {
                let Some((kind, key)) = self.pool.name_of(row) else { return };
                metrics(kind).inspect(|metrics| metrics.declined.increment(1));
                tracing::debug!(kind, key, streak, ?retry_in, "declined");
                replica.emit(|| Event::Declined {
                    kind: kind.into(),
                    key: key.into(),
                    streak,
                    retry_in,
                });
            }
            Action::Left(row) => {
                let metrics = self.pool.name_of(row).and_then(|(kind, _)| metrics(kind));
                metrics.inspect(|metrics| metrics.left.increment(1));
            }
            Action::WantMembers(wanted) => self.manager.do_send(WantListed::Members(wanted)),
            Action::ListAgain(rows) => self.manager.do_send(WantListed::Rows(rows)),
            Action::Hurry => drop(self.hurry.take().map(|hurry| hurry.send(()))),
            Action::ReportsFail(error) => tracing::warn!(
                replica = replica.name,
                %error,
                "could not store the rows' errors, run times and answered wakes; retrying. \
                 Rows still run, but one that changes hands may tick early"
            ),
            Action::ReportsRecovered => {
                tracing::info!(replica = replica.name, "reports are stored again");
            }
        }
    }

    fn call(&mut self, call: Call, ctx: &mut Context<Self>) {
        let (hurry, hurried) = oneshot::channel();
        self.hurry = Some(hurry);
        let sent = call.send(self.replica.store.clone(), hurried);
        ctx.spawn(sent.into_actor(self).map(|(outcome, take_outcome), this, ctx| {
            let _ = this.replica.observe(Lane::Claims, outcome);
            this.step(ctx, take_outcome);
            this.publish_gauges();
        }));
    }

    fn report(&mut self, reports: Vec<Report>, ctx: &mut Context<Self>) {
        let (store, was_healthy) = (self.replica.store.clone(), self.is_healthy());
        let answered = async move { store.report(&reports).await.map(|()| reports) };
        ctx.spawn(answered.into_actor(self).map(move |answer, this, ctx| {
            if let Err(error) = &answer {
                tracing::debug!(replica = this.replica.name, %error, "a batch of reports failed");
            }
            let in_outage = !(was_healthy && this.is_healthy());
            this.step(ctx, |pool, moment| pool.take_report_answer(answer, in_outage, moment));
        }));
    }

    fn store_summary(&mut self, summary: Summary, ctx: &mut Context<Self>) {
        let store = self.replica.store.clone();
        let answered = async move { store.store_summary(&summary).await };
        ctx.spawn(answered.into_actor(self).map(|answer, this, ctx| {
            if let Err(error) = answer {
                tracing::debug!(replica = this.replica.name, %error, "a summary was not stored");
            }
            this.step(ctx, |pool, _| pool.summary_sent());
        }));
    }

    fn is_healthy(&self) -> bool {
        self.replica.health.get() == Health::Healthy
    }

    fn publish_gauges(&self) {
        for (name, kind) in &self.replica.kinds {
            let (instances, wanted) = self.pool.counts(name);
            kind.metrics.instances.set(instances as f64);
            kind.metrics.backing_off.set(wanted.saturating_sub(instances) as f64);
        }
    }
}

impl Actor for PoolActor {
    type Context = Context<Self>;
}

impl Drop for PoolActor {
    fn drop(&mut self) {
        self.replica.die("its pool's actor ended unexpectedly");
    }
}

impl Alarmed for PoolActor {
    fn alarm(&mut self) -> &mut Alarm {
        &mut self.alarm
    }

    fn ring(&mut self, ctx: &mut Context<Self>) {
        ctx.notify(RetryClaim);
    }
}

/// The next attempt of the rows that are due. One message serves them all.
struct RetryClaim;

impl Message for RetryClaim {
    type Result = ();
}

impl Handler<RetryClaim> for PoolActor {
    type Result = ();

    fn handle(&mut self, _: RetryClaim, ctx: &mut Context<Self>) {
        self.step(ctx, Pool::retry_claims);
    }
}

impl Handler<Notices> for PoolActor {
    type Result = ();

    fn handle(&mut self, Notices(notices): Notices, ctx: &mut Context<Self>) {
        self.step(ctx, |pool, moment| {
            for notice in notices {
                match notice {
                    Notice::Report { row, token, record, woken, runs } => {
                        record.iter().for_each(|record| pool.note_outcome(row, record, moment.now));
                        pool.outbox.report(token, record, woken, runs);
                    }
                    Notice::Stopped { row, reason } => pool.instance_stopped(row, reason),
                }
            }
        });
    }
}
