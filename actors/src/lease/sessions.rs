//! The holder's side of `crash_grace`: the sessions on which it renews its lease.
//!
//! Another replica may end the lease once it has seen the recorded session open, then gone, and still gone a
//! whole grace later, all on one connection of its own. Ending the lease and renewing it both take its row lock,
//! so only one of them can win.
//!
//! The holder cannot know how long a session had been gone by the time that it finds out. So it keeps
//! one rule: no pass is polled while a session that may be the recorded one is known to be closed.
//!
//! | Event | What happens |
//! | --- | --- |
//! | The recorded session closes, or a reconcile finds that the server has lost it | Passes pause at once, and a new session is opened. |
//! | The server refuses a renewal on it | The next attempt goes there too. |
//! | A renewal on it hangs, or fails in another way | It stays open until a new one is confirmed, so the passes go on. |
//! | The first renewal on a new session has an unknown outcome | That session may be recorded, and is dropped, so passes pause. |
//! | A renewal on a new session is confirmed | The lease stands, and the passes carry on. |
//! | The lease is given up | The session stays open for as long as passes may run. |

use std::future::pending;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::Lease;
use super::keeper::Notice;
use crate::Error;
use crate::store::{Session, Store};

/// The least time between two renewals, unless a tenth of the grace is shorter. It bounds what
/// sessions cost that close as soon as they are made.
const GAP: Duration = Duration::from_millis(100);

pub(super) struct Sessions {
    lease: Arc<Lease>,
    grace: Duration,
    notices: mpsc::UnboundedSender<Notice>,
    /// How many have been opened, which is also the number of the last.
    opened: u64,
    /// The last one on which a renewal was confirmed, until it closes.
    recorded: Option<Numbered>,
    /// Whether the last renewal on that one was answered, so that the next goes there too.
    answers: bool,
    last_attempt: Option<Instant>,
}

#[derive(Clone)]
struct Numbered {
    number: u64,
    session: Rc<dyn Session>,
}

impl Sessions {
    pub(super) fn new(
        lease: Arc<Lease>,
        grace: Duration,
        notices: mpsc::UnboundedSender<Notice>,
    ) -> Self {
        Self {
            lease,
            grace,
            notices,
            opened: 0,
            recorded: None,
            answers: false,
            last_attempt: None,
        }
    }

    /// Waits for the next attempt at a renewal, which is at `due` unless it is needed sooner.
    pub(super) async fn wait(&mut self, mut due: Instant) {
        let Some(last) = self.last_attempt else { return };
        // While a new session can still come in time, there are many attempts.
        if self.lease.pause.since().is_some_and(|at| last < at + self.grace) {
            due = due.min(last + self.grace / 10);
        }
        let soonest = due.min(last + GAP.min(self.grace / 10));
        loop {
            tokio::select! {
                biased;
                () = closed(&self.lease, self.recorded.as_ref()) => self.note_closed(),
                () = self.lease.renewal_wanted.notified() => {}
                () = sleep_until(due) => return,
            }
            due = soonest;
        }
    }

    /// Sends one renewal. Returns `false` if the lease has ended.
    pub(super) async fn renew(&mut self, store: &dyn Store) -> Result<bool, Error> {
        self.last_attempt = Some(Instant::now());
        let (lease, recorded) = (self.lease.clone(), self.recorded.clone());
        let answer = tokio::select! {
            biased;
            () = closed(&lease, recorded.as_ref()) => None,
            answer = self.renew_on_any(store) => Some(answer),
        };
        answer.unwrap_or_else(|| {
            self.note_closed();
            Err(Error::Unavailable("the lease's connection closed".into()))
        })
    }

    async fn renew_on_any(&mut self, store: &dyn Store) -> Result<bool, Error> {
        // This stays false if the call is dropped.
        let answers = std::mem::take(&mut self.answers);
        match self.recorded.clone().filter(|own| answers && !own.session.is_retired()) {
            Some(recorded) => {
                let answer = self.renew_on(&recorded).await;
                // A refusal is an answer too, and a second connection may not be had.
                self.answers = matches!(answer, Ok(_) | Err(Error::Database { .. }));
                answer
            }
            None => self.renew_on_new(store).await,
        }
    }

    async fn renew_on(&self, Numbered { number, session }: &Numbered) -> Result<bool, Error> {
        session.renew(self.lease.id, *number, session.is_direct().then_some(self.grace)).await
    }

    async fn renew_on_new(&mut self, store: &dyn Store) -> Result<bool, Error> {
        let session = store.open_session().await?;
        if !session.is_direct() {
            let _ = self.notices.send(Notice::BehindPooler);
        }
        self.opened += 1;
        let new = Numbered { number: self.opened, session };
        // It is declared after the session, so that the passes pause before that closes.
        let mut unconfirmed = PauseOnDrop(new.session.is_direct().then(|| self.lease.clone()));
        let answer = self.renew_on(&new).await;
        // A statement that the server refused has recorded nothing.
        if matches!(answer, Ok(true) | Err(Error::Database { .. })) {
            unconfirmed.0 = None;
        }
        if answer? {
            // The answer may have waited here for long, as when the process was stopped.
            match closed(&self.lease, Some(&new)).now_or_never() {
                Some(()) if new.session.is_direct() => self.lease.pause.begin(),
                _ => self.lease.pause.end(),
            }
            (self.recorded, self.answers) = (Some(new.clone()), true);
            return Ok(true);
        }
        Ok(false)
    }

    fn note_closed(&mut self) {
        if self.recorded.take().is_some_and(|closed| closed.session.is_direct()) {
            self.lease.pause.begin();
            let _ = self.notices.send(Notice::SessionClosed);
        }
    }

    /// Keeps the session of a lease that was given up, until its passes must have stopped.
    pub(super) async fn outlast_passes(mut self) {
        while !self.lease.pause.is_on() {
            tokio::select! {
                biased;
                () = closed(&self.lease, self.recorded.as_ref()) => self.note_closed(),
                () = sleep_until(self.lease.deadline()) => return,
            }
        }
    }
}

impl Drop for Sessions {
    /// The session closes next, and no other follows it.
    fn drop(&mut self) {
        self.lease.lapse();
    }
}

/// Waits until a session, if there is one, is known to be gone.
async fn closed(lease: &Lease, own: Option<&Numbered>) {
    let Some(Numbered { number, session }) = own else { return pending().await };
    let mut found_gone = lease.session_found_gone.subscribe();
    tokio::select! {
        biased;
        () = session.closed() => {}
        _ = found_gone.wait_for(|gone| gone >= number) => {}
    }
}

struct PauseOnDrop(Option<Arc<Lease>>);

impl Drop for PauseOnDrop {
    fn drop(&mut self) {
        self.0.iter().for_each(|lease| lease.pause.begin());
    }
}
