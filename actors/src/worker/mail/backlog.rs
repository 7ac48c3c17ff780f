//! The bound on the messages that a replica has accepted and not yet stored, and the record of whether
//! each was sent. An error says that a message had no effect only if that record says so.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, TryAcquireError};
use tokio::time::Instant;

use crate::Error;

/// The most memory that the waiting messages may take.
const MOST_BYTES: u32 = 256 << 20;

/// About what a message takes, apart from its text.
const OVERHEAD: usize = 2048;

pub(crate) struct Backlog(Arc<Semaphore>);

impl Backlog {
    pub(super) fn new() -> Self {
        Self(Arc::new(Semaphore::new(MOST_BYTES as usize)))
    }

    /// Accepts a message with so many bytes of text, which must be sent within `patience`.
    pub(crate) fn admit(&self, bytes: usize, patience: Duration) -> Result<Ticket, Error> {
        // However large a declaration is, it is accepted and leaves room for others.
        let size = u32::try_from(bytes + OVERHEAD).unwrap_or(u32::MAX).min(MOST_BYTES / 16);
        let room = self.0.clone().try_acquire_many_owned(size).map_err(|error| match error {
            TryAcquireError::Closed => Error::Stopped,
            TryAcquireError::NoPermits => Error::QueueFull,
        })?;
        let departure = Departure { deadline: Instant::now() + patience, is_sent: Arc::default() };
        Ok(Ticket { departure, room })
    }

    /// Accepts no more messages.
    pub(crate) fn close(&self) {
        self.0.close();
    }
}

/// Goes with an accepted message. Dropping it makes room for another.
pub(crate) struct Ticket {
    pub(crate) departure: Departure,
    room: OwnedSemaphorePermit,
}

impl Ticket {
    /// The bytes that the message counts for.
    pub(super) fn size(&self) -> usize {
        self.room.num_permits()
    }
}

/// Whether a message is sent. Its sender and its caller share this, and the first to decide wins.
#[derive(Clone)]
pub(crate) struct Departure {
    pub(crate) deadline: Instant,
    is_sent: Arc<OnceLock<bool>>,
}

impl Departure {
    /// Whether the message may be sent now. If so, it counts as sent.
    pub(crate) fn begin(&self) -> bool {
        *self.is_sent.get_or_init(|| Instant::now() < self.deadline)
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
