//! Starts a replica's actors.

use std::rc::Rc;

use actix::Addr;
use tokio::sync::oneshot;

use super::Manager;
use crate::lease::KeeperHandle;
use crate::replica::Replica;
use crate::store::Store;
use crate::worker::limits::LimitClient;
use crate::{Error, HealthProbe, LeaseKeeper, Setup};

/// A replica whose actors have started.
pub struct Running {
    /// Where control messages go.
    pub manager: Addr<Manager>,
    /// Its health.
    pub health: HealthProbe,
    /// The way to its permits.
    pub limits: LimitClient,
    /// The owner must run this, where the actors cannot delay it. A replica with no kinds has none.
    pub lease_keeper: Option<LeaseKeeper>,
    /// Fires once it has a lease and has tried the manager row. If it cannot, it ends instead.
    pub ready: oneshot::Receiver<()>,
    /// Fires when it has shut down or died. The owner must then drop the `LocalSet`, which stops
    /// whatever is left.
    pub ended: oneshot::Receiver<Result<(), Error>>,
}

impl Setup {
    /// Starts the actors on the current `LocalSet`. The settings must have passed [`Self::check`].
    pub fn start(self, store: Rc<dyn Store>) -> Running {
        let (ready_sender, ready) = oneshot::channel();
        let (ended_sender, ended) = oneshot::channel();
        let replica = Rc::new(Replica::new(self, store, ended_sender));
        let (health, limits) = (replica.health.clone(), replica.limits.clone());
        let dying = replica.clone();
        let (keeper, lease_keeper) =
            KeeperHandle::new(move || dying.die("the keeper of its lease ended unexpectedly"));
        let lease_keeper = (!replica.kinds.is_empty()).then_some(lease_keeper);
        let manager = Manager::launch(replica, keeper, ready_sender);
        Running { manager, health, limits, lease_keeper, ready, ended }
    }
}
