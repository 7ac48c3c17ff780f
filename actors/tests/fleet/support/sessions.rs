//! The connections on a [`Link`] whose ends matter to `crash_grace`: the sessions that renew its
//! lease, and the one that it looks from as a witness.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use pgfleet_actors::Error;
use pgfleet_actors::model::LeaseId;
use pgfleet_actors::store::{ObserverConnection, Session, SessionStates, Store};
use tokio::sync::watch;
use tokio::time::Instant;

use super::link::{Call, Link};

/// Who sees a connection close.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Both,
    /// The replica finds out when it next uses it.
    Server,
    /// The backend lingers with its lock until the link is healed.
    Replica,
}

#[derive(Default)]
pub(super) struct Connections {
    sessions: RefCell<Vec<Weak<Ends>>>,
    pub(super) lingering: RefCell<Vec<Rc<dyn Session>>>,
    /// Rises whenever the reconcile's connection is replaced.
    pub(super) reconcile: Cell<u64>,
    /// What the store behind the link calls its own connection.
    inner: Cell<u64>,
    is_pooled: Cell<bool>,
}

/// The two ends of a session. A call on its way keeps the server's end open.
struct Ends {
    server: RefCell<Option<Rc<dyn Session>>>,
    replica_closed: watch::Sender<bool>,
    /// The lease and the number that it has been sent to record.
    key: Cell<Option<(LeaseId, u64)>>,
}

struct LinkSession {
    link: Rc<Link>,
    ends: Rc<Ends>,
    is_direct: bool,
}

impl Link {
    /// Closes the connections that are open. What becomes of new ones is up to the plan.
    pub fn reset(&self, side: Side) {
        let connections = &self.connections;
        connections.reconcile.set(connections.reconcile.get() + 1);
        for ends in connections.sessions.take().iter().filter_map(Weak::upgrade) {
            let server = ends.server.take();
            if side == Side::Replica {
                connections.lingering.borrow_mut().extend(server);
            } else if let Some(key) = ends.key.get() {
                self.app.set_unaware(key, true);
            }
            if side == Side::Server {
                connections.sessions.borrow_mut().push(Rc::downgrade(&ends));
            } else {
                ends.replica_closed.send_replace(true);
            }
        }
    }

    /// New connections lead to a pooler.
    pub fn put_pooler_in_front(&self) {
        self.connections.is_pooled.set(true);
    }

    pub(super) async fn connect(self: Rc<Self>) -> Result<Rc<dyn Session>, Error> {
        let server = self.send(Call::Connect, async |store| store.open_session().await).await?;
        let (replica_closed, key) = Default::default();
        let ends = Rc::new(Ends { server: RefCell::new(Some(server)), replica_closed, key });
        self.connections.sessions.borrow_mut().push(Rc::downgrade(&ends));
        let is_direct = !self.connections.is_pooled.get();
        Ok(Rc::new(LinkSession { link: self, ends, is_direct }))
    }

    /// Makes a look one from the connection that the link had when it was sent.
    pub(super) fn seen_from(
        &self,
        connection: u64,
        look: Option<SessionStates>,
    ) -> Option<SessionStates> {
        let mut look = look.filter(|_| !self.connections.is_pooled.get())?;
        self.connections.inner.set(std::mem::replace(&mut look.observer.connection, connection));
        Some(look)
    }

    pub(super) async fn look_a_last_time(
        self: Rc<Self>,
        observer: ObserverConnection,
        lease: LeaseId,
        number: u64,
    ) -> Result<bool, Error> {
        let link = self.clone();
        let look = async move |store: Rc<dyn Store>| {
            let Connections { reconcile, inner, .. } = &link.connections;
            let ended = observer.connection == reconcile.get()
                && (store.end_lease_if_session_closed(
                    &ObserverConnection { connection: inner.get(), ..observer },
                    lease,
                    number,
                ))
                .await?;
            if ended {
                link.app.ended_by_witness(lease);
            }
            Ok(ended)
        };
        self.send(Call::LastLook, look).await
    }
}

impl LinkSession {
    fn note_awareness(&self) {
        self.ends.key.get().into_iter().for_each(|key| self.link.app.set_unaware(key, false));
    }
}

#[async_trait(?Send)]
impl Session for LinkSession {
    fn is_direct(&self) -> bool {
        self.is_direct
    }

    fn is_retired(&self) -> bool {
        false
    }

    async fn renew(
        &self,
        lease: LeaseId,
        number: u64,
        grace: Option<Duration>,
    ) -> Result<bool, Error> {
        let (ends, sent) = (self.ends.clone(), Instant::now());
        ends.key.set(Some((lease, number)));
        let renewal = self.link.send(Call::Renew, async move |_| {
            let server = ends.server.borrow().clone();
            match server {
                Some(server) => server.renew(lease, number, grace).await.map(Some),
                None => Ok(None),
            }
        });
        let answer = tokio::select! {
            biased;
            () = self.closed() => None,
            answer = renewal => answer?,
        };
        let Some(renewed) = answer else {
            self.ends.replica_closed.send_replace(true);
            return Err(Error::Unavailable("connection reset".into()));
        };
        self.link.note_renewal(renewed.then_some((lease, sent)));
        Ok(renewed)
    }

    async fn closed(&self) {
        let _ = self.ends.replica_closed.subscribe().wait_for(|closed| *closed).await;
        self.note_awareness();
    }
}

impl Drop for LinkSession {
    fn drop(&mut self) {
        self.note_awareness();
        // A reset that comes later excuses nothing.
        self.ends.key.take();
    }
}
