//! A world for one test: a database, an app and its replicas, all on one thread and a paused clock.

mod app;
mod audit;
mod grace;
mod link;
mod link_mail;
pub mod logs;
mod process;
mod sessions;
mod settled;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use pgfleet_actors::messages::Declare;
use pgfleet_actors::model::Labels;
use pgfleet_actors::sim::{Database, Entry, Holding, Step};
use pgfleet_actors::store::command::Command;
use pgfleet_actors::{Kind, ManagerConfig, RunnerConfig, Setup};
use tokio::runtime::{Builder, Handle};
use tokio::task::LocalSet;
use tokio::time::Instant;
pub use tokio::time::sleep;

pub use self::app::{App, Note, Outcome, What};
use self::audit::Audit;
pub use self::audit::is_eligible;
pub use self::link::{Call, FINE, Fate};
use self::process::Process;
pub use self::process::Replica;
pub use self::sessions::Side;
pub use self::settled::Slack;

/// The kind that a replica runs unless a test says otherwise.
pub const KIND: &str = "sync";

pub const HOUR: Duration = secs(3600);

pub const fn secs(n: u64) -> Duration {
    Duration::from_secs(n)
}

pub const fn millis(n: u64) -> Duration {
    Duration::from_millis(n)
}

pub fn row(key: &str) -> Declare {
    Declare::new(KIND, key)
}

/// The seeds that `PGFLEET_SEED` names, as `7` or `0..10000`.
pub fn chosen_seeds() -> Option<std::ops::Range<u64>> {
    let text = std::env::var("PGFLEET_SEED").ok()?;
    let number = |n: &str| n.parse::<u64>().expect("PGFLEET_SEED is a seed or a range, as 0..200");
    Some(match text.split_once("..") {
        Some((from, to)) => number(from)..number(to),
        None => number(&text)..number(&text) + 1,
    })
}

/// Runs a test, which also fails if any promise was broken on the way. The seed varies the jitter.
pub fn world(test: impl AsyncFnOnce(&World)) {
    seeded_world(chosen_seeds().map_or(0, |seeds| seeds.start), test);
}

pub fn seeded_world<T>(seed: u64, test: impl AsyncFnOnce(&World) -> T) -> T {
    logs::capture();
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let _entered = runtime.enter();
    let (tasks, db) = (Rc::new(LocalSet::new()), Database::default());
    let (app, next_id) = (App::new(db.clone()), Cell::new(seed << 16));
    let world = World { db, app, tasks: tasks.clone(), audit: Rc::default(), next_id };
    let result = tasks.block_on(&runtime, test(&world));
    world.assert_promises();
    result
}

pub struct World {
    pub db: Database,
    pub app: App,
    tasks: Rc<LocalSet>,
    audit: Rc<RefCell<Audit>>,
    next_id: Cell<u64>,
}

/// How a replica differs from the shipped defaults.
#[derive(Clone)]
pub struct Options {
    pub scope: &'static str,
    pub labels: Labels,
    pub size: u32,
    pub kinds: Vec<Kind>,
    pub config: ManagerConfig,
    pub runner: RunnerConfig,
    pub listens: bool,
    pub runtime: Handle,
    /// How long after a fault it may take to find out that the database went back in time.
    pub grace: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            scope: "",
            labels: Labels::new(),
            size: 1,
            kinds: vec![KIND.into()],
            config: ManagerConfig::default(),
            runner: RunnerConfig::default(),
            listens: true,
            runtime: Handle::current(),
            // The longest `database_retry`, and a few round trips.
            grace: millis(5020),
        }
    }
}

impl Options {
    pub fn kinds(kinds: impl IntoIterator<Item: Into<Kind>>) -> Self {
        Self { kinds: kinds.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    pub fn scope(scope: &'static str) -> Self {
        Self { scope, ..Self::default() }
    }

    pub fn label(mut self, name: &str, value: &str) -> Self {
        self.labels.insert(name.into(), value.into());
        self
    }

    pub fn listening(listens: bool) -> Self {
        Self { listens, ..Self::default() }
    }
}

impl World {
    /// Starts a replica, which makes no call until the test next waits.
    pub fn launch(&self, name: &str, options: Options) -> Replica {
        let Options { scope, labels, size, kinds, config, runner, listens, runtime, grace } =
            options;
        let seed = self.next_id.replace(self.next_id.get() + 1);
        let process = Arc::new(Process::new(seed, name, grace));
        let kinds =
            kinds.into_iter().map(|kind| (kind, self.app.factory(process.clone()))).collect();
        let (name, scope) = (name.into(), scope.into());
        let setup = Setup { name, scope, labels, size, config, runner, kinds, runtime, seed };
        let link = link::Link::new(
            &self.db,
            Rc::downgrade(&self.tasks),
            listens,
            self.app.clone(),
            process.clone(),
        );
        let (audit, db, app) = (self.audit.clone(), self.db.clone(), self.app.clone());
        let audit =
            move || audit.borrow_mut().catch_up(&db).unwrap_or_else(|why| app.violated(why));
        Replica::spawn(&self.tasks, setup, process, link, audit)
    }

    /// Returns once the replica has had time to claim what is free.
    pub async fn start_with(&self, name: &str, options: Options) -> Replica {
        let mut replica = self.launch(name, options);
        replica.ready.take().unwrap().await.expect("the replica starts");
        sleep(millis(10)).await;
        replica
    }

    pub async fn start(&self, name: &str) -> Replica {
        self.start_with(name, Options::default()).await
    }

    /// Changes rows from outside the fleet.
    pub fn apply(&self, command: impl Into<Command>) {
        self.db.apply(command).unwrap();
    }

    /// The claims on the app's rows.
    pub fn claims(&self) -> Vec<Holding> {
        self.db.claims()
    }

    /// The only claim on a key.
    pub fn claim(&self, key: &str) -> Holding {
        let mut claims: Vec<_> = self.claims().into_iter().filter(|c| &*c.key == key).collect();
        assert_eq!(claims.len(), 1, "{claims:?}");
        claims.remove(0)
    }

    /// The names of a key's holders, in order.
    pub fn holders(&self, key: &str) -> Vec<String> {
        let claims = self.claims().into_iter().filter(|claim| &*claim.key == key);
        let mut names: Vec<_> = claims.map(|claim| claim.holder.to_string()).collect();
        names.sort();
        names
    }

    /// How many rows of a kind each holder has, by name.
    pub fn spread(&self, kind: &str) -> BTreeMap<String, usize> {
        let mut counts = BTreeMap::new();
        for claim in self.claims().iter().filter(|claim| &*claim.kind == kind) {
            *counts.entry(claim.holder.to_string()).or_default() += 1;
        }
        counts
    }

    /// The history of the app's rows from a time on.
    pub fn history(&self, since: Instant) -> Vec<Entry> {
        let wanted = |entry: &Entry| entry.at >= since;
        self.db.history(0).into_iter().filter(wanted).collect()
    }

    /// When each claim on the app's rows was made, from a time on.
    pub fn moves(&self, since: Instant) -> Vec<Instant> {
        let claims = self.history(since).into_iter().filter(|e| matches!(e.step, Step::Claimed(_)));
        claims.map(|entry| entry.at).collect()
    }

    pub fn assert_promises(&self) {
        self.app.check_lost_claims();
        if let Some(violation) = self.app.first_violation() {
            panic!("a promise was broken: {violation}");
        }
    }
}

/// Waits for a condition, and returns how long that took.
pub async fn until(what: &str, limit: Duration, mut holds: impl FnMut() -> bool) -> Duration {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < limit, "not within {limit:?}: {what}");
        sleep(millis(10)).await;
    }
    began.elapsed()
}

/// The seconds from each time to the next.
pub fn gaps(times: &[Instant]) -> Vec<f64> {
    times.windows(2).map(|pair| (pair[1] - pair[0]).as_secs_f64()).collect()
}

#[track_caller]
pub fn assert_within(time: Duration, seconds: RangeInclusive<f64>) {
    assert!(seconds.contains(&time.as_secs_f64()), "{time:?} is not within {seconds:?} s");
}

/// The first gaps are these, give or take a fraction and the few milliseconds of a call.
#[track_caller]
pub fn assert_gaps(times: &[Instant], expected: &[f64], fraction: f64) {
    let gaps = gaps(times);
    let is_near =
        |(gap, expected): (&f64, &f64)| (gap - expected).abs() <= expected * fraction + 0.005;
    let agree = gaps.len() >= expected.len() && gaps.iter().zip(expected).all(is_near);
    assert!(agree, "the gaps are {gaps:?}, not {expected:?}");
}
