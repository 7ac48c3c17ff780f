//! What the actors of one replica share.

pub(crate) mod alarm;
pub(crate) mod outage;
mod setup;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::Instant;

pub use self::setup::Setup;
use crate::config::retry::{around, pick};
use crate::model::{Labels, LeaseId};
use crate::observe::metrics::{KindMetrics, ReplicaMetrics};
use crate::observe::row_log::RowLog;
use crate::observe::subscribers::Subscribers;
use crate::replica::outage::{Lane, Outage};
use crate::store::{Candidate, Store};
use crate::worker::Factory;
use crate::worker::limits::LimitClient;
use crate::worker::mail::MailClient;
use crate::{
    Error, Event, Events, Health, HealthProbe, Kind, ManagerConfig, RetryPolicy, RunnerConfig,
};

pub(crate) struct Replica {
    pub(crate) name: String,
    pub(crate) config: ManagerConfig,
    pub(crate) runner: RunnerConfig,
    pub(crate) kinds: BTreeMap<Arc<str>, Arc<Registered>>,
    pub(crate) runtime: Handle,
    pub(crate) store: Rc<dyn Store>,
    pub(crate) mail: MailClient,
    pub(crate) limits: LimitClient,
    pub(crate) health: HealthProbe,
    pub(crate) metrics: ReplicaMetrics,
    pub(crate) row_log: Rc<RowLog>,
    pub(crate) labels: Labels,
    size: u32,
    scope: String,
    rng: RefCell<SmallRng>,
    outage: RefCell<Outage>,
    warned_of_pooler: Cell<bool>,
    subscribers: Subscribers,
    ended: Cell<Option<oneshot::Sender<Result<(), Error>>>>,
}

/// A kind that this replica runs.
pub(crate) struct Registered {
    pub(crate) options: Kind,
    pub(crate) factory: Arc<dyn Factory>,
    pub(crate) permits: Option<Arc<Semaphore>>,
    pub(crate) metrics: KindMetrics,
    /// How many passes have succeeded since the pool last looked. Most send it no report.
    pub(crate) successes: Arc<AtomicU64>,
}

impl Replica {
    pub(crate) fn new(
        setup: Setup,
        store: Rc<dyn Store>,
        ended: oneshot::Sender<Result<(), Error>>,
    ) -> Self {
        let mail = setup.mail().start(store.clone());
        let limits = setup.limits().start(store.clone());
        let kinds = setup.kinds.into_iter().map(|(options, factory)| {
            let (permits, metrics) = (options.permits(), KindMetrics::register(options.name()));
            (
                options.name.clone(),
                Arc::new(Registered {
                    options,
                    factory,
                    permits,
                    metrics,
                    successes: Arc::default(),
                }),
            )
        });
        Self {
            row_log: RowLog::new(setup.name.clone()),
            name: setup.name,
            config: setup.config,
            runner: setup.runner,
            kinds: kinds.collect(),
            runtime: setup.runtime,
            store,
            mail,
            limits,
            health: HealthProbe::healthy(),
            metrics: ReplicaMetrics::register(),
            labels: setup.labels,
            size: setup.size,
            scope: setup.scope,
            rng: RefCell::new(SmallRng::seed_from_u64(setup.seed)),
            outage: RefCell::default(),
            warned_of_pooler: Cell::new(false),
            subscribers: Subscribers::default(),
            ended: Cell::new(Some(ended)),
        }
    }

    pub(crate) fn candidate(&self, replaces: Option<LeaseId>) -> Candidate {
        let kinds = || self.kinds.values().map(|kind| &kind.options);
        let names = |is_wanted: fn(&Kind) -> bool| {
            kinds().filter(|kind| is_wanted(kind)).map(|kind| kind.name().to_owned()).collect()
        };
        Candidate {
            name: self.name.clone(),
            scope: self.scope.clone(),
            kinds: names(|_| true),
            pinned: names(|kind| kind.pinned),
            on_demand: names(Kind::is_on_demand),
            labels: self.labels.clone(),
            size: self.size,
            ceilings: kinds()
                .filter_map(|kind| Some((kind.name().to_owned(), kind.max_weight?)))
                .collect(),
            ttl: self.config.instance_ttl,
            replaces,
        }
    }

    /// A random number from 0 up to 1.
    pub(crate) fn draw(&self) -> f64 {
        self.rng.borrow_mut().random()
    }

    pub(crate) fn jitter(&self, duration: Duration) -> Duration {
        pick(&around(duration, self.config.jitter_fraction), self.draw())
    }

    pub(crate) fn backoff(&self, policy: &RetryPolicy, streak: u32) -> Duration {
        pick(&policy.window(streak, self.config.jitter_fraction), self.draw())
    }

    pub(crate) fn subscribe(&self) -> Events {
        Events::new(self.subscribers.add())
    }

    /// Builds the event only if someone listens.
    pub(crate) fn emit(&self, event: impl Fn() -> Event) {
        self.subscribers.emit(event);
    }

    /// Notes how a call to the store went: one warning when an outage begins, a line when it ends.
    pub(crate) fn observe<T>(&self, lane: Lane, result: Result<T, Error>) -> Result<T, Error> {
        let (mut outage, now) = (self.outage.borrow_mut(), Instant::now());
        match &result {
            Ok(_) => {
                if let Some(lasted) = outage.succeeded(lane, now) {
                    tracing::info!(replica = self.name, ?lasted, "the database answers again");
                    self.set_health(Health::Healthy);
                }
            }
            Err(error) if outage.failed(lane, now) => {
                outage.note_cause(error);
                tracing::warn!(replica = self.name, %error, "lost the database; retrying");
                self.set_health(Health::Reconnecting);
            }
            Err(error) if outage.note_cause(error) => {
                tracing::warn!(replica = self.name, %error, "the database refuses; retrying");
            }
            Err(error) => tracing::debug!(replica = self.name, ?lane, %error, "still retrying"),
        }
        result
    }

    /// If the lease's keeper has found the actors stalled, says so, and that they run again.
    pub(crate) fn end_stall(&self) {
        if self.health.get() == Health::Stalled {
            self.emit(|| Event::Health(Health::Stalled));
            let is_reconnecting = self.outage.borrow().is_under_way();
            self.set_health(if is_reconnecting { Health::Reconnecting } else { Health::Healthy });
            tracing::warn!(
                replica = self.name,
                "the library's thread was blocked for so long that its rows were given up; \
                 check that the log is being read"
            );
        }
    }

    pub(crate) fn warn_once_of_pooler(&self) {
        if !self.warned_of_pooler.replace(true) {
            tracing::warn!(
                replica = self.name,
                "crash_grace has no effect behind a connection pooler, so after a crash this \
                 replica's rows wait for instance_ttl; connect the fleet to Postgres directly"
            );
        }
    }

    fn set_health(&self, health: Health) {
        self.health.set(health);
        self.emit(|| Event::Health(self.health.get()));
    }

    /// Tells the owner that the replica is over. Only the first call counts.
    pub(crate) fn end(&self, outcome: Result<(), Error>) {
        let Some(ended) = self.ended.take() else { return };
        self.row_log.flush();
        if let Err(error @ Error::Died(_)) = &outcome {
            tracing::error!(replica = self.name, %error, "stopping all passes");
            self.set_health(Health::Dead);
        } else {
            self.set_health(Health::Stopped);
        }
        let _ = ended.send(outcome);
    }

    /// For an actor's `Drop`. A panic kills only its own actor; this takes the others along, so
    /// that a lease is never renewed for work that nobody does.
    pub(crate) fn die(&self, cause: &str) {
        self.end(Err(Error::Died(cause.to_owned())));
    }
}
