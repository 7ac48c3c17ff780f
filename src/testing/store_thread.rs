//! A store with a lease, on a thread of its own: its futures are not `Send`, and a test's must be.

use std::rc::Rc;
use std::thread::{self, JoinHandle};

use futures_util::future::LocalBoxFuture;
use pgfleet_actors::store::{Candidate, Grant, LeaseStore};
use pgfleet_actors::worker::limits::{LimitClient, LimitSetup};
use pgfleet_actors::worker::mail::{MailClient, MailSetup};
use tokio::sync::{mpsc, oneshot};
use tokio::task::LocalSet;

use crate::Error;
use crate::pg::Connector;
use crate::schema::Schema;
use crate::store::PgStore;

type Job = Box<dyn for<'a> FnOnce(&'a PgStore) -> LocalBoxFuture<'a, ()> + Send>;

pub(super) struct StoreThread {
    // Fields drop in order: closing the queue ends the thread, which is then waited for.
    jobs: mpsc::UnboundedSender<Job>,
    pub(super) mail: MailClient,
    pub(super) limits: LimitClient,
    _thread: Joined,
}

impl StoreThread {
    /// Opens the store and takes a lease, which ends when this is dropped.
    pub(super) async fn join(
        connector: Connector,
        schema: Schema,
        migrate: bool,
        candidate: Candidate,
        mail: MailSetup,
        limits: LimitSetup,
    ) -> Result<(Self, Grant), Error> {
        let (jobs, mut queue) = mpsc::unbounded_channel::<Job>();
        let (announce, joined) = oneshot::channel();
        let serve = async move || {
            let opened = async {
                let store = Rc::new(PgStore::open(connector, schema, migrate, false).await?);
                Ok((store.join(&candidate).await?, store))
            };
            let (grant, store) = match opened.await {
                Ok(opened) => opened,
                Err(error) => return drop(announce.send(Err(error))),
            };
            let lease = grant.id;
            let _ =
                announce.send(Ok((grant, mail.start(store.clone()), limits.start(store.clone()))));
            while let Some(job) = queue.recv().await {
                job(&store).await;
            }
            // The test may have stopped its server already.
            let _ = store.leave(lease).await;
        };
        let thread = thread::Builder::new().name("pgfleet-test".into()).spawn(|| {
            if let Ok(runtime) = tokio::runtime::Builder::new_current_thread().enable_all().build()
            {
                LocalSet::new().block_on(&runtime, serve());
            }
        });
        let thread = thread.map_err(|_| gone())?;
        let (grant, mail, limits) = joined.await.map_err(|_| gone())??;
        Ok((Self { jobs, mail, limits, _thread: Joined(Some(thread)) }, grant))
    }

    pub(super) async fn run<T: Send + 'static>(
        &self,
        job: impl AsyncFnOnce(&PgStore) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (reply, answer) = oneshot::channel();
        let job: Job = Box::new(|store| Box::pin(async { drop(reply.send(job(store).await)) }));
        self.jobs.send(job).map_err(|_| gone())?;
        answer.await.map_err(|_| gone())?
    }
}

fn gone() -> Error {
    Error::Died("the test instance's thread is not running".into())
}

/// Waits for a thread when dropped, so that the row is free for the test's next line.
struct Joined(Option<JoinHandle<()>>);

impl Drop for Joined {
    fn drop(&mut self) {
        let _ = self.0.take().map(JoinHandle::join);
    }
}
