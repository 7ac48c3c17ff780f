//! What happens on a replica, as a bounded stream.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::stream::{self, BoxStream, Stream, StreamExt};
use serde::Serialize;

use crate::model::StopReason;
use crate::observe::forms;
use crate::observe::subscribers::Subscriber;
use crate::{Health, ReplicaState};

/// Something that happened on this replica. A successful tick is not an event.
///
/// It serializes as one flat object, whose field `event` names the variant, such as
/// `{"event": "claimed", "kind": "sync", "key": "acme", "token": 7}`. The values of the last three
/// variants are in `state`, `health` and `missed`. Durations are numbers of seconds. A `reason` is in
/// the words of the view `history`, such as `drain` or `lease lost`. Later versions may add events,
/// fields and words, but will not change the existing ones.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// A row was claimed, and its instance starts.
    #[non_exhaustive]
    Claimed {
        /// The row's kind.
        kind: String,
        /// The row's key.
        key: String,
        /// The claim's token.
        token: i64,
    },
    /// The replica did not get a row, because the row already had all its holders or did not fit under
    /// the replica's ceiling. This is not an error.
    #[non_exhaustive]
    Declined {
        /// The row's kind.
        kind: String,
        /// The row's key.
        key: String,
        /// Declines in a row.
        streak: u32,
        /// The time until the next attempt.
        #[serde(serialize_with = "forms::seconds")]
        retry_in: Duration,
    },
    /// An instance has stopped and its worker is dropped. Its claim is released next.
    #[non_exhaustive]
    Stopped {
        /// The row's kind.
        kind: String,
        /// The row's key.
        key: String,
        /// The claim's token.
        token: i64,
        /// Why it stopped.
        reason: StopReason,
    },
    /// A pass failed, or its worker could not be built.
    #[non_exhaustive]
    Failed {
        /// The row's kind.
        kind: String,
        /// The row's key.
        key: String,
        /// Failures in a row.
        failures: u32,
        /// The error with its causes, on one line.
        error: String,
    },
    /// A pass has run far longer than its kind expects, and goes on.
    #[non_exhaustive]
    Overlong {
        /// The row's kind.
        kind: String,
        /// The row's key.
        key: String,
        /// How long it has run.
        #[serde(serialize_with = "forms::seconds")]
        elapsed: Duration,
    },
    /// The replica's state changed.
    #[serde(serialize_with = "forms::state")]
    State(ReplicaState),
    /// The replica's health changed.
    #[serde(serialize_with = "forms::health")]
    Health(Health),
    /// The subscriber fell behind, and missed this many events.
    #[serde(serialize_with = "forms::missed")]
    Lagged(u64),
}

/// A stream of a replica's events, in the order in which they happened. It ends when the fleet does.
///
/// The fleet never waits for a reader. One that falls too far behind loses the oldest events, and gets
/// [`Event::Lagged`] in their place. Each line of this table has its own buffer, so a flood of one sort of event
/// does not push out the others.
///
/// | Events | Kept for a reader that keeps reading | Kept once it has read nothing for 10 s |
/// | --- | --- | --- |
/// | `Declined` | 4,096 | 4,096 |
/// | `Claimed`, `Stopped` | 128 MiB | 4,096 |
/// | `Failed`, `Overlong` | 128 MiB, or about 60,000 of the longest errors | 4,096 |
/// | `State`, `Health` | 128 MiB | 4,096 |
pub struct Events(BoxStream<'static, Event>);

impl Events {
    pub(crate) fn new(subscriber: Arc<Subscriber>) -> Self {
        let events = stream::unfold(subscriber, |subscriber| async {
            subscriber.next().await.map(|event| (event, subscriber))
        });
        Self(events.fuse().boxed())
    }

    /// The next event, or `None` once the fleet has ended. Safe to cancel.
    pub async fn recv(&mut self) -> Option<Event> {
        self.0.next().await
    }
}

impl Stream for Events {
    type Item = Event;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Event>> {
        self.0.poll_next_unpin(cx)
    }
}

impl std::fmt::Debug for Events {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Events").finish_non_exhaustive()
    }
}
