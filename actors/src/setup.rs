//! Checks a replica's settings and starts its actors.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use actix::Addr;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use crate::lease::KeeperHandle;
use crate::model::{Labels, check_labels, check_period, check_scope, check_size, check_text};
use crate::replica::Replica;
use crate::store::Store;
use crate::worker::Factory;
use crate::{Error, HealthProbe, Kind, LeaseKeeper, Manager, ManagerConfig, RunnerConfig};

/// Everything that a replica starts from.
pub struct Setup {
    /// A label for people.
    pub name: String,
    /// The scope whose chain it lists.
    pub scope: String,
    /// Text that describes it, which rows can require.
    pub labels: Labels,
    /// Its size against other replicas.
    pub size: u32,
    /// Its timings.
    pub config: ManagerConfig,
    /// How it runs under the manager row.
    pub runner: RunnerConfig,
    /// The kinds that it runs. With none, it takes no lease.
    pub kinds: Vec<(Kind, Arc<dyn Factory>)>,
    /// Where the app's code runs.
    pub runtime: Handle,
    /// Seeds all its jitter.
    pub seed: u64,
}

/// A replica whose actors have started.
pub struct Running {
    /// Where control messages go.
    pub manager: Addr<Manager>,
    /// Its health.
    pub health: HealthProbe,
    /// The owner must run this, where the actors cannot delay it. A replica with no kinds has none.
    pub lease_keeper: Option<LeaseKeeper>,
    /// Fires once it has a lease and has tried the manager row. If it cannot, it ends instead.
    pub ready: oneshot::Receiver<()>,
    /// Fires when it has shut down or died. The owner must then drop the `LocalSet`, which stops
    /// whatever is left.
    pub ended: oneshot::Receiver<Result<(), Error>>,
}

impl Setup {
    /// Refuses impossible settings, naming the cause.
    pub fn check(&self) -> Result<(), Error> {
        self.problem().map_err(Error::Invalid)
    }

    fn problem(&self) -> Result<(), String> {
        if self.name.is_empty() {
            return Err("the replica's name is empty".into());
        }
        check_text("the replica's name", &self.name, 512)?;
        check_scope(&self.scope)?;
        check_labels("the replica's labels", &self.labels)?;
        check_size(self.size)?;
        self.config.check()?;
        check_period("retry_delay", self.runner.retry_delay)?;
        let mut names = BTreeSet::new();
        for (kind, _) in &self.kinds {
            let name = kind.name();
            kind.check().map_err(|why| format!("kind {name:?}: {why}"))?;
            if !names.insert(name) {
                return Err(format!("kind {name:?} is registered twice"));
            }
        }
        Ok(())
    }

    /// Starts the actors on the current `LocalSet`. The settings must have passed [`Self::check`].
    pub fn start(self, store: Rc<dyn Store>) -> Running {
        let (ready_sender, ready) = oneshot::channel();
        let (ended_sender, ended) = oneshot::channel();
        let replica = Rc::new(Replica::new(self, store, ended_sender));
        let health = replica.health.clone();
        let (keeper, lease_keeper) = KeeperHandle::new();
        let lease_keeper = (!replica.kinds.is_empty()).then_some(lease_keeper);
        let manager = Manager::launch(replica, keeper, ready_sender);
        Running { manager, health, lease_keeper, ready, ended }
    }
}
