//! The [`LeaseKeeper`], which makes every call that takes, renews or ends a replica's lease.
//!
//! It shares nothing with the actors but channels and atomics, so it can run on a thread of its
//! own. It writes no log line and records no metric, as both are the app's code and may block. It
//! sends each [`Notice`] to the actors, which do that for it.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use futures_util::stream::{self, StreamExt};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::sessions::Sessions;
use super::{Lease, Sent};
use crate::config::retry::{around, pick};
use crate::replica::Replica;
use crate::store::Store;
use crate::{Error, Health, HealthProbe, ManagerConfig};

/// How long the actors may be blocked before renewals stop, unless two TTLs are longer.
const STALL_LIMIT: Duration = Duration::from_secs(60);

type Job = Box<dyn FnOnce(Rc<dyn Store>) -> LocalBoxFuture<'static, ()> + Send>;

/// Takes, renews and ends a replica's lease, when the replica's owner [runs](Self::run) it.
pub struct LeaseKeeper(mpsc::UnboundedReceiver<Job>);

impl LeaseKeeper {
    /// Runs until the replica's Manager is dropped. `store` may be another than the actors use.
    pub async fn run(mut self, store: Rc<dyn Store>) {
        let jobs = stream::poll_fn(|cx| self.0.poll_recv(cx));
        jobs.for_each_concurrent(None, |job| job(store.clone())).await;
    }
}

/// The actors' way to the [`LeaseKeeper`].
#[derive(Clone)]
pub(crate) struct KeeperHandle(mpsc::UnboundedSender<Job>);

impl KeeperHandle {
    pub(crate) fn new() -> (Self, LeaseKeeper) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self(sender), LeaseKeeper(receiver))
    }

    /// Sends the keeper a job at once, and drops the job if the returned future is dropped. If the
    /// keeper is gone, the replica dies.
    pub(super) fn run<T, F>(
        &self,
        replica: &Rc<Replica>,
        job: F,
    ) -> impl Future<Output = T> + use<T, F>
    where
        T: Send + 'static,
        F: AsyncFnOnce(Rc<dyn Store>) -> T + Send + 'static,
    {
        let (mut reply, answer) = oneshot::channel();
        let _ = self.0.send(Box::new(|store| {
            Box::pin(async move {
                tokio::select! {
                    biased;
                    () = reply.closed() => {}
                    outcome = job(store) => drop(reply.send(outcome)),
                }
            })
        }));
        let replica = replica.clone();
        async move {
            let Ok(outcome) = answer.await else {
                replica.die("the keeper of its lease ended unexpectedly");
                return std::future::pending().await;
            };
            outcome
        }
    }
}

/// What the keeper tells the actors about a lease.
pub(super) enum Notice {
    /// The store's answer to an attempt at a renewal.
    Renewal(Result<bool, Error>),
    /// A new session leads to a pooler.
    BehindPooler,
    /// The recorded session has closed, and the passes are paused.
    SessionClosed,
    /// The lease is lost, but the job goes on until its session may close.
    GivenUp,
}

/// What the keeper needs to renew one lease.
pub(super) struct Renewals {
    lease: Arc<Lease>,
    config: ManagerConfig,
    rng: SmallRng,
    health: HealthProbe,
    /// The stall limit bounds how many can wait here.
    notices: mpsc::UnboundedSender<Notice>,
}

impl Renewals {
    pub(super) fn new(
        replica: &Replica,
        lease: Arc<Lease>,
        notices: mpsc::UnboundedSender<Notice>,
    ) -> Self {
        let rng = SmallRng::seed_from_u64(replica.draw().to_bits());
        let (config, health) = (replica.config.clone(), replica.health.clone());
        Self { lease, config, rng, health, notices }
    }

    /// Renews the lease until it is lost, or the actors have stalled.
    pub(super) async fn run(mut self, store: &dyn Store) {
        let grace = self.config.crash_grace;
        let mut sessions =
            grace.map(|grace| Sessions::new(self.lease.clone(), grace, self.notices.clone()));
        self.renew_until_lost(store, &mut sessions).await;
        if let Some(sessions) = sessions {
            let _ = self.notices.send(Notice::GivenUp);
            sessions.outlast_passes().await;
        }
    }

    async fn renew_until_lost(&mut self, store: &dyn Store, sessions: &mut Option<Sessions>) {
        let lease = self.lease.clone();
        let mut sent = lease.origin;
        loop {
            let wait = pick(&around(lease.ttl / 3, self.config.jitter_fraction), self.rng.random());
            wait_until(sent + wait.min(lease.ttl * 2 / 5), sessions).await;
            if Instant::now() >= lease.give_up_at() {
                return;
            }
            if lease.unattended_for() > STALL_LIMIT.max(lease.ttl * 2) {
                return self.health.set(Health::Stalled);
            }
            match timeout_at(lease.give_up_at(), self.renew(store, sessions)).await {
                Ok(Some(renewal)) if lease.extend(renewal) => sent = renewal.at,
                Ok(None) => return lease.lapse(),
                _ => return,
            }
        }
    }

    /// Tries until the database answers. Returns when the confirmed renewal was sent, or `None` if
    /// the lease has expired.
    async fn renew(&mut self, store: &dyn Store, sessions: &mut Option<Sessions>) -> Option<Sent> {
        let ttl = self.lease.ttl;
        let mut failures = 0_u32;
        loop {
            let sent = Sent::now();
            let answer = match sessions {
                Some(sessions) => attempt(&self.lease, sessions.renew(store)).await,
                None => attempt(&self.lease, store.renew(self.lease.id)).await,
            };
            let _ = self.notices.send(Notice::Renewal(answer.clone()));
            if let Ok(renewed) = answer {
                return renewed.then_some(sent);
            }
            failures = failures.saturating_add(1);
            let waits = self.config.database_retry.window(failures, self.config.jitter_fraction);
            wait_until(sent.at + pick(&waits, self.rng.random()).min(ttl / 20), sessions).await;
        }
    }
}

async fn wait_until(due: Instant, sessions: &mut Option<Sessions>) {
    match sessions {
        Some(sessions) => sessions.wait(due).await,
        None => sleep_until(due).await,
    }
}

/// Awaits one renewal. Returns `false` if the lease has expired.
pub(super) async fn attempt(
    lease: &Lease,
    renewal: impl Future<Output = Result<bool, Error>>,
) -> Result<bool, Error> {
    // Short enough to leave time for two more attempts on fresh connections.
    let patience = (lease.ttl / 6).min(Duration::from_secs(10));
    timeout(patience, renewal).await.unwrap_or_else(|_| {
        Err(Error::Unavailable(format!("no answer to a lease renewal in {patience:?}").into()))
    })
}
