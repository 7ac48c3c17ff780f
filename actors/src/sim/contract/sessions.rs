//! The sessions that leases record, and the watcher's last look.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::sleep;

use super::{Backend, Client, clients};
use crate::store::{ObserverConnection, Request, Session, SessionState, SessionStates, Standing};

const GRACE: Duration = Duration::from_millis(1500);

impl Client {
    /// Opens a session, and records it under this number.
    async fn renew_on(&self, number: u64, grace: Option<Duration>) -> Rc<dyn Session> {
        let session = self.store.open_session().await.unwrap();
        assert!(session.is_direct() && !session.is_retired());
        assert!(session.renew(self.lease, number, grace).await.unwrap());
        session
    }

    async fn session_states(&self) -> SessionStates {
        self.store.read_sessions().await.unwrap().expect("there is no pooler")
    }

    /// Waits until the only watched session is gone, which takes a real server a moment.
    async fn sees_it_gone(&self) -> ObserverConnection {
        for _ in 0..3000 {
            let SessionStates { observer, sessions } = self.session_states().await;
            if matches!(sessions[..], [SessionState { is_open: false, .. }]) {
                return observer;
            }
            sleep(Duration::from_millis(20)).await;
        }
        panic!("the session is not gone: {:?}", self.session_states().await);
    }

    async fn ends(&self, holder: &Self, number: u64) -> bool {
        let observer = self.session_states().await.observer;
        self.store.end_lease_if_session_closed(&observer, holder.lease, number).await.unwrap()
    }
}

/// A reconcile that asks for it sees the same as a look, and from the same place.
pub async fn a_recorded_session_is_seen_open_and_then_gone(backend: &impl Backend) {
    let [holder, watcher] = clients(backend).await;
    assert_eq!(watcher.session_states().await.sessions, []);
    let session = holder.renew_on(1, Some(GRACE)).await;
    assert!(session.renew(holder.lease, 1, Some(GRACE)).await.unwrap());
    assert_eq!(watcher.members().await[0].renewals, 2);

    let open = watcher.session_states().await;
    let expected = SessionState { lease: holder.lease, number: 1, grace: GRACE, is_open: true };
    assert_eq!(open.sessions, [expected]);
    let request = Request { sessions: true, ..watcher.request() };
    assert_eq!(watcher.store.reconcile(&request).await.unwrap().sessions.as_ref(), Some(&open));
    assert_eq!(watcher.look().await.sessions, None);
    drop(session);
    assert_eq!(watcher.sees_it_gone().await, open.observer);
}

/// It never revives, and its rows are free at once.
pub async fn a_lease_ends_only_when_its_recorded_session_is_gone(backend: &impl Backend) {
    let [holder, mut watcher] = clients(backend).await;
    let row = holder.declare("a", 1).await;
    holder.claim(row).await;
    watcher.list().await;
    let session = holder.renew_on(1, Some(GRACE)).await;
    assert!(!watcher.ends(&holder, 1).await);
    drop(session);
    watcher.sees_it_gone().await;
    assert!(watcher.ends(&holder, 1).await);
    watcher.claim(row).await;
    assert!(watcher.list().await.freed.contains(&row));

    assert!(!watcher.ends(&holder, 1).await);
    let late = holder.store.open_session().await.unwrap();
    assert!(!late.renew(holder.lease, 2, Some(GRACE)).await.unwrap());
    assert_eq!(holder.look().await.standing, Standing::Expired);
}

/// The new one needs no lock that the old one had, and its own end starts a new grace.
pub async fn a_new_session_saves_the_lease(backend: &impl Backend) {
    let [holder, watcher] = clients(backend).await;
    let lingering = holder.renew_on(1, Some(GRACE)).await;
    drop(holder.renew_on(2, Some(GRACE)).await);
    watcher.sees_it_gone().await;
    let third = holder.renew_on(3, Some(GRACE)).await;
    assert!(!watcher.ends(&holder, 2).await);
    drop((lingering, third));
    watcher.sees_it_gone().await;
    assert!(!watcher.ends(&holder, 2).await);
    assert_eq!(holder.look().await.standing, Standing::Managing);
}

/// The holder has dropped the earlier one, and trusts the later.
pub async fn a_late_renewal_does_not_put_an_earlier_session_back(backend: &impl Backend) {
    let [holder, watcher] = clients(backend).await;
    let _later = holder.renew_on(2, Some(GRACE)).await;
    drop(holder.renew_on(1, Some(GRACE)).await);
    let expected = SessionState { lease: holder.lease, number: 2, grace: GRACE, is_open: true };
    assert_eq!(watcher.session_states().await.sessions, [expected]);
}

/// Such are the leases with no `crash_grace`, and those behind a pooler.
pub async fn a_lease_whose_session_is_not_watched_is_never_ended(backend: &impl Backend) {
    let [plain, pooled, watcher] = clients(backend).await;
    drop(pooled.renew_on(1, Some(GRACE)).await);
    watcher.sees_it_gone().await;
    drop(pooled.renew_on(2, None).await);
    assert_eq!(watcher.session_states().await.sessions, []);
    for (holder, number) in [(&plain, 0), (&pooled, 1), (&pooled, 2)] {
        assert!(!watcher.ends(holder, number).await);
    }
}

/// Neither another connection will do, nor another run of the server.
pub async fn a_last_look_from_elsewhere_ends_nothing(backend: &impl Backend) {
    let [holder, watcher, other] = clients(backend).await;
    drop(holder.renew_on(1, Some(GRACE)).await);
    let own = watcher.sees_it_gone().await;
    let earlier_run = ObserverConnection { server_run: "earlier".into(), ..own.clone() };
    for observer in [other.sees_it_gone().await, earlier_run] {
        assert!(
            !watcher.store.end_lease_if_session_closed(&observer, holder.lease, 1).await.unwrap()
        );
    }
    assert!(watcher.store.end_lease_if_session_closed(&own, holder.lease, 1).await.unwrap());
}
