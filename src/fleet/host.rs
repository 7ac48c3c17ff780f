//! The thread that the actors run on. It runs no pass, so no pass can starve them.

use std::rc::Rc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use actix::Addr;
use deadpool_postgres::Pool;
use parking_lot::Mutex;
use pgfleet_actors::worker::limits::LimitClient;
use pgfleet_actors::{HealthProbe, Running, Setup, shut_down};
use tokio::sync::{oneshot, watch};
use tokio::task::LocalSet;
use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, dispatcher};

use super::lease_thread::LeaseThread;
use crate::pg::Connector;
use crate::schema::Schema;
use crate::store::PgStore;
use crate::{Error, Manager};

/// How long an ending thread waits for its runtime's blocking tasks. A name look-up that hangs must
/// not hold up the end.
pub(crate) const SHUTDOWN_PATIENCE: Duration = Duration::from_millis(500);

/// What the thread needs to start a replica.
pub(crate) struct Plan {
    pub(crate) setup: Setup,
    pub(crate) connector: Connector,
    pub(crate) schema: Schema,
    pub(crate) migrate: bool,
    pub(crate) listen: bool,
    /// The passes' pool, if it is ours to close.
    pub(crate) own_pool: Option<Pool>,
}

/// The way to a running replica's actors.
pub(crate) struct Started {
    pub(crate) manager: Addr<Manager>,
    pub(crate) health: HealthProbe,
    pub(crate) limits: LimitClient,
}

pub(crate) struct Host {
    outcome: watch::Receiver<Option<Result<(), Error>>>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Host {
    /// Starts the thread, and waits until its replica runs.
    pub(crate) async fn start(plan: Plan) -> Result<(Self, Started), Error> {
        let (announce, started) = oneshot::channel();
        let (report, outcome) = watch::channel(None);
        // With no subscriber yet, the thread picks up the global one whenever that is set.
        let dispatch =
            Some(dispatcher::get_default(Dispatch::clone)).filter(|d| !d.is::<NoSubscriber>());
        let thread = thread::Builder::new().name("pgfleet".into()).spawn(move || {
            let _logging = dispatch.as_ref().map(dispatcher::set_default);
            report.send_replace(Some(run(plan, announce)));
        });
        let thread =
            thread.map_err(|error| Error::Died(format!("cannot start its thread: {error}")))?;
        let host = Self { outcome, thread: Mutex::new(Some(thread)) };
        match started.await {
            Ok(started) => Ok((host, started)),
            Err(_) => Err(host.ended().await.err().unwrap_or(Error::Stopped)),
        }
    }

    /// Waits until the replica has ended and its threads are gone.
    pub(crate) async fn ended(&self) -> Result<(), Error> {
        let mut outcome = self.outcome.clone();
        let outcome =
            outcome.wait_for(Option::is_some).await.ok().and_then(|outcome| outcome.clone());
        // Reporting was the thread's last act, so this does not block for long.
        if let Some(thread) = self.thread.lock().take() {
            let _ = thread.join();
        }
        outcome.unwrap_or_else(|| Err(Error::Died("its thread panicked".into())))
    }
}

fn run(mut plan: Plan, announce: oneshot::Sender<Started>) -> Result<(), Error> {
    // Declared first, so that even after a panic it is waited for only once the actors are gone.
    let mut lease_thread = None;
    let runtime =
        tokio::runtime::Builder::new_current_thread().thread_name("pgfleet").enable_all().build();
    let runtime =
        runtime.map_err(|error| Error::Died(format!("cannot start its runtime: {error}")))?;
    let own_pool = plan.own_pool.take();
    let outcome = runtime.block_on(async {
        let outcome = LocalSet::new().run_until(serve(plan, announce, &mut lease_thread)).await;
        // The actors are gone; this lets their connections say goodbye to the server.
        tokio::task::yield_now().await;
        outcome
    });
    own_pool.inspect(Pool::close);
    runtime.shutdown_timeout(SHUTDOWN_PATIENCE);
    outcome
}

async fn serve(
    plan: Plan,
    mut announce: oneshot::Sender<Started>,
    lease_thread: &mut Option<LeaseThread>,
) -> Result<(), Error> {
    let store = tokio::select! {
        store = PgStore::open(plan.connector, plan.schema, plan.migrate, plan.listen) => store?,
        () = announce.closed() => return Ok(()),
    };
    let store = Rc::new(store);
    let Running { manager, health, limits, lease_keeper, ready, mut ended } =
        plan.setup.start(store.clone());
    *lease_thread = lease_keeper.map(|keeper| LeaseThread::start(keeper, &store)).transpose()?;
    tokio::select! {
        outcome = &mut ended => return outcome.unwrap_or(Err(Error::Stopped)),
        Ok(()) = ready => {}
    }
    // If the caller of `start` has given up, nobody else could ever stop this replica.
    if let Err(Started { manager, .. }) = announce.send(Started { manager, health, limits }) {
        shut_down(&manager);
    }
    ended.await.unwrap_or(Err(Error::Stopped))
}
