//! A replica as a process: its actors on a `LocalSet` of their own, which a freeze stops polling
//! and a crash drops.

use std::cell::RefCell;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use actix::{Addr, Handler, Message};
use futures_util::FutureExt;
use pgfleet_actors::messages::{Ask, GetStatus, Subscribe};
use pgfleet_actors::worker::limits::LimitClient;
use pgfleet_actors::{Error, Event, HealthProbe, Manager, Setup, Status, shut_down};
use tokio::sync::oneshot;
use tokio::task::{AbortHandle, LocalSet};
use tokio::time::Instant;

use super::grace::Grace;
use super::link::Link;
use super::{HOUR, until};

pub(super) struct Process {
    pub(super) id: u64,
    pub(super) name: Arc<str>,
    actors: Gate,
    lease_keeper: Gate,
    pub(super) passes: Gate,
    pub(super) grace: Grace,
}

/// While it is shut, the tasks that wait for it to open.
#[derive(Default)]
pub(super) struct Gate(Mutex<Option<Vec<Waker>>>);

impl Process {
    pub(super) fn new(id: u64, name: &str, grace: Duration) -> Self {
        let (actors, lease_keeper, passes) = Default::default();
        Self { id, name: name.into(), actors, lease_keeper, passes, grace: Grace::new(grace) }
    }
}

impl Gate {
    fn shut(&self) {
        self.0.lock().unwrap().get_or_insert_default();
    }

    fn open(&self) {
        let waiting = self.0.lock().unwrap().take();
        waiting.into_iter().flatten().for_each(Waker::wake);
    }

    pub(super) fn poll_open(&self, cx: &Context<'_>) -> Poll<()> {
        let mut gate = self.0.lock().unwrap();
        let Some(waiting) = &mut *gate else { return Poll::Ready(()) };
        waiting.push(cx.waker().clone());
        Poll::Pending
    }
}

pub struct Replica {
    pub link: Rc<Link>,
    pub health: HealthProbe,
    pub manager: Addr<Manager>,
    pub limits: LimitClient,
    process: Arc<Process>,
    task: AbortHandle,
    ended: Rc<RefCell<Option<Result<(), Error>>>>,
    pub(super) ready: Option<oneshot::Receiver<()>>,
}

impl Replica {
    /// `audit` runs after each turn that the actors take.
    pub(super) fn spawn(
        world: &LocalSet,
        setup: Setup,
        process: Arc<Process>,
        link: Rc<Link>,
        audit: impl Fn() + 'static,
    ) -> Self {
        setup.check().unwrap();
        let mut actors = LocalSet::new();
        let mut running = {
            let _entered = actors.enter();
            setup.start(link.clone())
        };
        let mut lease_thread = LocalSet::new();
        if let Some(keeper) = running.lease_keeper.take() {
            lease_thread.spawn_local(keeper.run(link.clone()));
        }
        let (ended, limits) = (Rc::<RefCell<_>>::default(), running.limits.clone());
        let (own, outcome) = (process.clone(), ended.clone());
        let task = world.spawn_local(poll_fn(move |cx| {
            if own.lease_keeper.poll_open(cx).is_ready() {
                let _ = lease_thread.poll_unpin(cx);
            }
            ready!(own.actors.poll_open(cx));
            let _ = actors.poll_unpin(cx);
            audit();
            running.ended.poll_unpin(cx).map(|ended| *outcome.borrow_mut() = ended.ok())
        }));
        let (manager, health, ready) = (running.manager, running.health, Some(running.ready));
        Self { link, health, manager, limits, process, task: task.abort_handle(), ended, ready }
    }

    pub fn name(&self) -> &str {
        &self.process.name
    }

    pub async fn send<M, T>(&self, message: M) -> Result<T, Error>
    where
        M: Message<Result = Result<T, Error>> + Send + 'static,
        T: Send,
        Manager: Handler<M>,
    {
        self.manager.send(message).await.unwrap_or(Err(Error::Stopped))
    }

    /// Sends an ask now. Dropping the future withdraws it.
    pub fn ask<R>(&self, ask: Ask<R>) -> impl Future<Output = Result<R, Error>> + use<R>
    where
        R: serde::de::DeserializeOwned + Send + 'static,
    {
        self.manager.send(ask).map(|reply| reply.unwrap_or(Err(Error::Stopped)))
    }

    /// Sends a message and waits for no answer.
    pub fn tell<M>(&self, message: M)
    where
        M: Message<Result: Send> + Send + 'static,
        Manager: Handler<M>,
    {
        self.manager.do_send(message);
    }

    /// Whether it need not know yet that the database went back in time.
    pub fn is_in_grace(&self) -> bool {
        self.process.grace.lasts()
    }

    pub async fn status(&self) -> Status {
        self.send(GetStatus).await.unwrap()
    }

    /// Returns a function that gives the events from now on, with their times.
    pub async fn record(&self) -> impl Fn() -> Vec<(Instant, Event)> + use<> {
        let mut events = self.send(Subscribe).await.unwrap();
        let seen = Arc::new(Mutex::new(Vec::new()));
        let log = seen.clone();
        tokio::spawn(async move {
            while let Some(event) = events.recv().await {
                log.lock().unwrap().push((Instant::now(), event));
            }
        });
        move || seen.lock().unwrap().clone()
    }

    /// SIGTERM.
    pub fn terminate(&self) {
        shut_down(&self.manager);
    }

    pub async fn shut_down(&self) -> Result<(), Error> {
        self.terminate();
        self.ended().await
    }

    pub fn outcome(&self) -> Option<Result<(), Error>> {
        self.ended.borrow().clone()
    }

    pub async fn ended(&self) -> Result<(), Error> {
        until("the replica ends", HOUR, || self.outcome().is_some()).await;
        self.outcome().unwrap()
    }

    /// SIGKILL.
    pub fn crash(&self) {
        self.task.abort();
    }

    /// SIGSTOP.
    pub fn freeze(&self) {
        self.stall();
        self.process.passes.shut();
    }

    /// The library's threads get no time, while the app's runtime goes on.
    pub fn stall(&self) {
        self.block_actors();
        self.process.lease_keeper.shut();
    }

    /// The actors' thread is blocked, as by a log that nobody reads. The lease's thread goes on.
    pub fn block_actors(&self) {
        self.process.actors.shut();
        self.process.grace.set_stalled(true);
    }

    /// SIGCONT.
    pub fn thaw(&self) {
        self.process.passes.open();
        self.process.lease_keeper.open();
        self.process.actors.open();
        self.process.grace.set_stalled(false);
    }
}
