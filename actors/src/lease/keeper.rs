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
use crate::model::LeaseId;
use crate::store::{Candidate, Store};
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
pub(crate) struct KeeperHandle {
    jobs: mpsc::UnboundedSender<Job>,
    on_keeper_gone: Rc<dyn Fn()>,
}

impl KeeperHandle {
    /// A call that finds the keeper gone runs `on_keeper_gone`, and never returns.
    pub(crate) fn new(on_keeper_gone: impl Fn() + 'static) -> (Self, LeaseKeeper) {
        let (jobs, receiver) = mpsc::unbounded_channel();
        (Self { jobs, on_keeper_gone: Rc::new(on_keeper_gone) }, LeaseKeeper(receiver))
    }

    /// Asks for a lease once.
    pub(crate) fn take(
        &self,
        candidate: Candidate,
    ) -> impl Future<Output = Result<Arc<Lease>, Error>> + use<> {
        let sent = Sent::now();
        self.run(async move |store| {
            Ok(Arc::new(Lease::asked_for(store.join(&candidate).await?, candidate.ttl, sent)))
        })
    }

    /// Renews a lease until it is lost, or the future is dropped.
    pub(crate) fn keep(&self, renewals: Renewals) -> impl Future<Output = ()> + use<> {
        self.run(async move |store| renewals.run(&*store).await)
    }

    /// Sends one renewal beside the regular ones. It does not lengthen the holder's trust.
    pub(crate) async fn renew_once(&self, lease: Arc<Lease>) -> Result<bool, Error> {
        self.run(async move |store| attempt(&lease, store.renew(lease.id)).await).await
    }

    /// Ends a lease, and frees its claims.
    pub(crate) async fn give_back(&self, lease: LeaseId) -> Result<(), Error> {
        self.run(async move |store| store.leave(lease).await).await
    }

    /// Sends the keeper a job at once, and drops the job if the returned future is dropped.
    fn run<T, F>(&self, job: F) -> impl Future<Output = T> + use<T, F>
    where
        T: Send + 'static,
        F: AsyncFnOnce(Rc<dyn Store>) -> T + Send + 'static,
    {
        let (mut reply, answer) = oneshot::channel();
        let _ = self.jobs.send(Box::new(|store| {
            Box::pin(async move {
                tokio::select! {
                    biased;
                    () = reply.closed() => {}
                    outcome = job(store) => drop(reply.send(outcome)),
                }
            })
        }));
        let on_keeper_gone = self.on_keeper_gone.clone();
        async move {
            let Ok(outcome) = answer.await else {
                on_keeper_gone();
                return std::future::pending().await;
            };
            outcome
        }
    }
}

/// What the keeper tells the actors about a lease.
pub(crate) enum Notice {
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
pub(crate) struct Renewals {
    lease: Arc<Lease>,
    config: ManagerConfig,
    rng: SmallRng,
    health: HealthProbe,
    /// The stall limit bounds how many can wait here.
    notices: mpsc::UnboundedSender<Notice>,
}

impl Renewals {
    pub(crate) fn new(
        lease: Arc<Lease>,
        config: ManagerConfig,
        health: HealthProbe,
        seed: u64,
        notices: mpsc::UnboundedSender<Notice>,
    ) -> Self {
        Self { lease, config, rng: SmallRng::seed_from_u64(seed), health, notices }
    }

    /// Renews the lease until it is lost, or the actors have stalled.
    async fn run(mut self, store: &dyn Store) {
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
async fn attempt(
    lease: &Lease,
    renewal: impl Future<Output = Result<bool, Error>>,
) -> Result<bool, Error> {
    // Short enough to leave time for two more attempts on fresh connections.
    let patience = (lease.ttl / 6).min(Duration::from_secs(10));
    timeout(patience, renewal).await.unwrap_or_else(|_| {
        Err(Error::Unavailable(format!("no answer to a lease renewal in {patience:?}").into()))
    })
}
