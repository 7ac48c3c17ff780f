//! The [`Manager`]: keeps the lease, reconciles, and handles the control messages.
//!
//! It sends itself `Reconcile` every `reconcile_interval`. A reconcile sweeps expired leases and old history,
//! lists what changed in the replica's chain of scopes, and hands that to the pool. The Manager also claims a
//! place under its scope's `pgfleet.manager` row, which is stored on the lease, and stands by when that is
//! declined.

mod control;
mod crash_watch;
mod lease;
mod order;
mod pacer;
mod reconcile;
mod response;
mod shutdown;
mod start;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;
use futures_util::StreamExt;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

use self::crash_watch::CrashWatch;
use self::order::PendingMessages;
use self::reconcile::Reconciler;
pub use self::shutdown::shut_down;
pub use self::start::Running;
use crate::lease::KeeperHandle;
use crate::model::StopReason;
use crate::pool::{Pause, PoolActor};
use crate::replica::Replica;
use crate::replica::alarm::Alarm;
use crate::replica::outage::Lane;
use crate::{Event, Lease, ReplicaState, RetryPolicy};

/// Polling finds everything anyway, so there is no hurry to listen again.
const LISTEN_RETRY: RetryPolicy =
    RetryPolicy::new(Duration::from_millis(250), Duration::from_secs(10));

/// The replica counts as short of connections until none has been refused for this long.
const SHORTAGE_LASTS: Duration = Duration::from_secs(10);

/// The actor that reconciles a replica's rows and handles the control messages. Its address comes
/// from `Fleet::addr`.
pub struct Manager {
    replica: Rc<Replica>,
    pool: Addr<PoolActor>,
    state: ReplicaState,
    lease: Option<Arc<Lease>>,
    keeper: KeeperHandle,
    /// The future that has the keeper renew the lease, or take a new one.
    lease_task: Option<SpawnHandle>,
    messages: PendingMessages,
    reconciler: Reconciler,
    crash_watch: CrashWatch,
    alarm: Alarm,
    /// Why and until when it drains, once it does.
    draining: Option<(StopReason, Instant)>,
    shutting_down: bool,
    is_listening: bool,
    /// Present until the first reconcile has gone through. A failure before then ends the replica,
    /// so that a fleet that cannot work says so at its start.
    ready: Option<oneshot::Sender<()>>,
}

impl Manager {
    pub(crate) fn launch(
        replica: Rc<Replica>,
        keeper: KeeperHandle,
        ready: oneshot::Sender<()>,
    ) -> Addr<Self> {
        Self::create(|ctx| Self {
            pool: PoolActor::launch(replica.clone(), ctx.address().recipient()),
            replica,
            state: ReplicaState::Joining,
            lease: None,
            keeper,
            lease_task: None,
            messages: PendingMessages::default(),
            reconciler: Reconciler::default(),
            crash_watch: CrashWatch::default(),
            alarm: Alarm::default(),
            draining: None,
            shutting_down: false,
            is_listening: false,
            ready: Some(ready),
        })
    }

    fn enter(&mut self, state: ReplicaState) {
        let state = if self.draining.is_some() { ReplicaState::Draining } else { state };
        if std::mem::replace(&mut self.state, state) != state {
            tracing::info!(replica = self.replica.name, ?state, "the replica's state changed");
            self.replica.emit(|| Event::State(state));
        }
    }

    fn announce_ready(&mut self) {
        if let Some(ready) = self.ready.take() {
            let _ = ready.send(());
        }
    }

    fn pause(&self, reason: StopReason, deadline: Instant) {
        self.pool.do_send(Pause { lease: self.lease.clone(), reason, deadline });
    }

    fn join(&mut self, ctx: &mut Context<Self>) {
        let taken = self.keeper.take(self.replica.candidate(None));
        self.lease_task =
            Some(ctx.spawn(taken.into_actor(self).map(|taken, this, ctx| match taken {
                Ok(lease) => this.hold(lease, ctx),
                Err(error) => this.replica.end(Err(error)),
            })));
    }

    fn hold(&mut self, lease: Arc<Lease>, ctx: &mut Context<Self>) {
        let kept = lease::keep(self.replica.clone(), self.keeper.clone(), lease.clone());
        self.lease_task =
            Some(ctx.spawn(kept.into_actor(self).map(|(), this, ctx| this.lose_lease(ctx))));
        self.replica.limits.set_lease(lease.clone());
        self.lease = Some(lease);
        if let Some((reason, deadline)) = self.draining {
            self.pause(reason, deadline);
        }
        self.reconciler.start_over(Instant::now());
        self.step(ctx);
    }

    fn lose_lease(&mut self, ctx: &mut Context<Self>) {
        let Some(lost) = self.lease.take() else { return };
        self.stop_lease_task(ctx);
        self.replica.end_stall();
        tracing::warn!(
            replica = self.replica.name,
            "lost the lease; stopping all passes to rejoin"
        );
        self.replica.metrics.lease_lost.increment(1);
        self.pause(StopReason::LeaseLost, lost.deadline());
        self.enter(ReplicaState::Joining);
        if !self.shutting_down {
            let taken =
                lease::replace(self.replica.clone(), self.keeper.clone(), lost.id).into_actor(self);
            self.lease_task = Some(ctx.spawn(taken.map(|lease, this, ctx| this.hold(lease, ctx))));
        }
        self.step(ctx);
    }

    fn stop_lease_task(&mut self, ctx: &mut Context<Self>) {
        if let Some(task) = self.lease_task.take() {
            ctx.cancel_future(task);
        }
    }

    /// Listens from the first call on, for as long as the Manager lives.
    fn listen(&mut self, ctx: &mut Context<Self>) {
        if std::mem::replace(&mut self.is_listening, true) {
            return;
        }
        let (replica, manager) = (self.replica.clone(), ctx.address());
        let listening = async move {
            let mut failures = 0_u32;
            while let Some(mut notifications) = replica.store.listen() {
                while let Some(notification) = notifications.next().await {
                    failures = 0;
                    manager.do_send(reconcile::Notified(notification));
                }
                failures = failures.saturating_add(1);
                sleep(replica.backoff(&LISTEN_RETRY, failures)).await;
            }
        };
        ctx.spawn(listening.into_actor(self));
    }

    /// Shows in the replica's health when the server has no room for another connection. The lease and
    /// the reconciles keep theirs, and so would never notice.
    fn watch_connections(&mut self, ctx: &mut Context<Self>) {
        let replica = self.replica.clone();
        let watching = async move {
            let next_refusal = || replica.store.next_refused_connection();
            loop {
                let _ = replica.observe(Lane::NewConnections, Err::<(), _>(next_refusal().await));
                while timeout(SHORTAGE_LASTS, next_refusal()).await.is_ok() {}
                let _ = replica.observe(Lane::NewConnections, Ok(()));
            }
        };
        ctx.spawn(watching.into_actor(self));
    }

    /// Notices when the app's runtime goes away, even if no pass is due for a day.
    fn watch_runtime(&mut self, ctx: &mut Context<Self>) {
        let (mut canary, alive) = oneshot::channel::<()>();
        self.replica.runtime.spawn(async move { canary.closed().await });
        ctx.spawn(alive.into_actor(self).map(|_, this, _| {
            this.replica.die("the runtime that runs its passes was shut down");
        }));
    }
}

impl Actor for Manager {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.watch_runtime(ctx);
        self.watch_connections(ctx);
        if self.replica.kinds.is_empty() {
            self.state = ReplicaState::ControlOnly;
            self.announce_ready();
        } else {
            self.join(ctx);
            self.listen(ctx);
        }
    }
}

impl Drop for Manager {
    fn drop(&mut self) {
        if let Some(lease) = &self.lease {
            lease.lapse();
        }
        self.replica.die("its Manager ended unexpectedly");
    }
}

impl std::fmt::Debug for Manager {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Manager").field("name", &self.replica.name).finish_non_exhaustive()
    }
}
