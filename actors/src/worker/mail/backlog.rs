//! The bound on the messages that a replica has accepted and not yet stored, and the record of whether
//! each was sent. An error says that a message had no effect only if that record says so.

use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, TryAcquireError};
use tokio::time::{Instant, timeout_at};

use crate::Error;

/// The most memory that the waiting messages may take.
const MOST_BYTES: u32 = 256 << 20;

/// About what a message takes, apart from its text.
const OVERHEAD: usize = 2048;

pub(crate) struct Backlog {
    room: Arc<Semaphore>,
    /// When the database last answered a message.
    last_progress: Arc<Mutex<Instant>>,
}

impl Backlog {
    pub(super) fn new() -> Self {
        let room = Arc::new(Semaphore::new(MOST_BYTES as usize));
        Self { room, last_progress: Arc::new(Mutex::new(Instant::now())) }
    }

    /// A deadline that comes once no message has gone through for `patience`, within these bounds.
    pub(crate) fn deadline(
        &self,
        patience: Duration,
        earliest: Instant,
        latest: Instant,
    ) -> Deadline {
        Deadline { patience, earliest, latest, last_progress: self.last_progress.clone() }
    }

    /// Accepts a message with so many bytes of text. It waits for `patience`, and for as long as
    /// others go through, but no longer than `longest`.
    pub(crate) fn admit(
        &self,
        bytes: usize,
        patience: Duration,
        longest: Duration,
    ) -> Result<Ticket, Error> {
        // However large a declaration is, it is accepted and leaves room for others.
        let size = u32::try_from(bytes + OVERHEAD).unwrap_or(u32::MAX).min(MOST_BYTES / 16);
        let room = self.room.clone().try_acquire_many_owned(size).map_err(|error| match error {
            TryAcquireError::Closed => Error::Stopped,
            TryAcquireError::NoPermits => Error::QueueFull,
        })?;
        let now = Instant::now();
        let deadline = self.deadline(patience, now + patience, now + longest);
        let departure = Departure { deadline, is_sent: Arc::default() };
        Ok(Ticket { departure, room })
    }

    /// Accepts no more messages.
    pub(crate) fn close(&self) {
        self.room.close();
    }
}

/// A deadline that moves on for as long as messages go through.
#[derive(Clone)]
pub(crate) struct Deadline {
    patience: Duration,
    earliest: Instant,
    latest: Instant,
    last_progress: Arc<Mutex<Instant>>,
}

impl Deadline {
    pub(crate) fn at(&self) -> Instant {
        (*self.last_progress.lock() + self.patience).max(self.earliest).min(self.latest)
    }

    /// Awaits `future` until the deadline.
    pub(crate) async fn wait<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        let mut future = pin!(future);
        loop {
            match timeout_at(self.at(), &mut future).await {
                Err(_) if Instant::now() < self.at() => {}
                outcome => return outcome.ok(),
            }
        }
    }
}

/// Goes with an accepted message. Dropping it makes room for another.
pub(crate) struct Ticket {
    pub(crate) departure: Departure,
    room: OwnedSemaphorePermit,
}

impl Ticket {
    /// Notes that the database has answered this message, so that those behind it wait on.
    pub(crate) fn note_progress(&self) {
        *self.departure.deadline.last_progress.lock() = Instant::now();
    }

    /// The bytes that the message counts for.
    pub(super) fn size(&self) -> usize {
        self.room.num_permits()
    }
}

/// Whether a message is sent. Its sender and its caller share this, and the first to decide wins.
#[derive(Clone)]
pub(crate) struct Departure {
    pub(crate) deadline: Deadline,
    is_sent: Arc<OnceLock<bool>>,
}

impl Departure {
    /// Whether the message may be sent now. If so, it counts as sent.
    pub(crate) fn begin(&self) -> bool {
        *self.is_sent.get_or_init(|| Instant::now() < self.deadline.at())
    }

    /// Keeps the message from being sent. Returns `false` if it is too late for that.
    pub(crate) fn call_off(&self) -> bool {
        !*self.is_sent.get_or_init(|| false)
    }
}

/// The error for a message whose deadline passed before its turn came.
pub(crate) fn not_sent() -> Error {
    let why = "the message was not sent, as the ones before it were not confirmed in time";
    Error::Unavailable(why.into())
}
