//! The events that wait for each subscriber.
//!
//! The actors never wait for a reader, and can make an event for each of their rows in one turn. So
//! a subscriber has a queue for each class of event, and a full queue drops only its own oldest. The
//! reader gets the queues merged, in the order in which the events happened.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::Event;

/// How many events of each class are kept for any subscriber.
const BACKLOG: usize = 4096;

/// How far a class may grow beyond that for a subscriber that keeps reading, in bytes.
const BURST_BYTES: usize = 128 << 20;

/// A subscriber that leaves its events unread for this long has stopped reading.
const READER_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    /// These never get more than [`BACKLOG`]: they repeat for ever, and would delay all the others.
    Declines,
    Claims,
    Failures,
    Replica,
}

/// An event's class, and about how many bytes it takes.
fn classify(event: &Event) -> (Class, usize) {
    let (class, text) = match event {
        Event::Declined { kind, key, .. } => (Class::Declines, kind.len() + key.len()),
        Event::Claimed { kind, key, .. } | Event::Stopped { kind, key, .. } => {
            (Class::Claims, kind.len() + key.len())
        }
        Event::Failed { kind, key, error, .. } => {
            (Class::Failures, kind.len() + key.len() + error.len())
        }
        Event::Overlong { kind, key, .. } => (Class::Failures, kind.len() + key.len()),
        Event::State(_) | Event::Health(_) | Event::Lagged(_) => (Class::Replica, 0),
    };
    (class, size_of::<(u64, Event)>() + text)
}

/// A replica's subscribers. Their streams end when this is dropped.
#[derive(Default)]
pub(crate) struct Subscribers(RefCell<Vec<Weak<Subscriber>>>);

impl Subscribers {
    pub(crate) fn add(&self) -> Arc<Subscriber> {
        let backlog = Mutex::new(Backlog::new(Instant::now()));
        let subscriber = Arc::new(Subscriber { backlog, changed: Notify::new() });
        let mut all = self.0.borrow_mut();
        all.retain(|subscriber| subscriber.strong_count() > 0);
        all.push(Arc::downgrade(&subscriber));
        subscriber
    }

    /// Builds the event once for each subscriber.
    pub(crate) fn emit(&self, event: impl Fn() -> Event) {
        for subscriber in self.0.borrow().iter().filter_map(Weak::upgrade) {
            subscriber.backlog().push(event(), Instant::now());
            subscriber.changed.notify_one();
        }
    }
}

impl Drop for Subscribers {
    fn drop(&mut self) {
        for subscriber in self.0.get_mut().iter().filter_map(Weak::upgrade) {
            subscriber.backlog().closed = true;
            subscriber.changed.notify_one();
        }
    }
}

pub(crate) struct Subscriber {
    backlog: Mutex<Backlog>,
    changed: Notify,
}

impl Subscriber {
    fn backlog(&self) -> MutexGuard<'_, Backlog> {
        self.backlog.lock()
    }

    /// The next event, or `None` once the replica is gone and all its events have been read.
    pub(crate) async fn next(&self) -> Option<Event> {
        // A long backlog must not keep the reader's runtime from its other tasks.
        tokio::task::coop::consume_budget().await;
        loop {
            {
                let mut backlog = self.backlog();
                let event = backlog.pop();
                if event.is_some() || backlog.closed {
                    return event;
                }
            }
            self.changed.notified().await;
        }
    }
}

struct Backlog {
    /// One for each [`Class`].
    queues: [Queue; 4],
    next_number: u64,
    /// The number of the earliest event that was dropped and not yet owned up to, and how many were.
    missed: Option<(u64, u64)>,
    /// Whether the reader has asked for an event since the last one was added.
    has_read: bool,
    /// When an event was last added for a reader that had asked.
    reading_at: Instant,
    closed: bool,
}

#[derive(Default)]
struct Queue {
    /// Each event with its number in the order of all classes.
    events: VecDeque<(u64, Event)>,
    bytes: usize,
}

impl Queue {
    fn pop(&mut self) -> Option<(u64, Event)> {
        let (number, event) = self.events.pop_front()?;
        self.bytes -= classify(&event).1;
        // Gives back the memory that a burst took.
        if self.events.len() <= BACKLOG && self.events.capacity() > BACKLOG * 4 {
            self.events.shrink_to(BACKLOG * 2);
        }
        Some((number, event))
    }
}

impl Backlog {
    fn new(now: Instant) -> Self {
        let queues = Default::default();
        Self {
            queues,
            next_number: 0,
            missed: None,
            has_read: true,
            reading_at: now,
            closed: false,
        }
    }

    fn push(&mut self, event: Event, now: Instant) {
        if std::mem::take(&mut self.has_read) {
            self.reading_at = now;
        }
        let (class, bytes) = classify(&event);
        let queue = &mut self.queues[class as usize];
        queue.events.push_back((self.next_number, event));
        queue.bytes += bytes;
        self.next_number += 1;

        let is_reading = now < self.reading_at + READER_PATIENCE;
        for (index, queue) in self.queues.iter_mut().enumerate() {
            let may_grow = is_reading && index != Class::Declines as usize;
            while queue.events.len() > BACKLOG
                && (!may_grow || queue.bytes > BURST_BYTES)
                && let Some((number, _)) = queue.pop()
            {
                let (first, count) = self.missed.unwrap_or((number, 0));
                self.missed = Some((first.min(number), count + 1));
            }
        }
    }

    fn pop(&mut self) -> Option<Event> {
        self.has_read = true;
        let heads = self.queues.iter_mut().filter_map(|q| Some((q.events.front()?.0, q)));
        let (number, queue) = heads.min_by_key(|(number, _)| *number)?;
        match self.missed.take_if(|(first, _)| *first < number) {
            Some((_, count)) => Some(Event::Lagged(count)),
            None => queue.pop().map(|(_, event)| event),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Health;

    fn failed(failures: u32, error: &str) -> Event {
        Event::Failed { kind: "k".into(), key: "x".into(), failures, error: error.into() }
    }

    #[test]
    fn a_subscriber_that_stops_reading_keeps_the_newest_of_each_class_and_learns_what_it_missed() {
        let now = Instant::now();
        let mut backlog = Backlog::new(now);
        backlog.push(Event::Health(Health::Reconnecting), now);
        (0..10_000).for_each(|n| backlog.push(failed(n, ""), now));
        backlog.push(Event::Health(Health::Healthy), now + READER_PATIENCE);

        let mut expected = vec![Event::Health(Health::Reconnecting), Event::Lagged(5904)];
        expected.extend((5904..10_000).map(|n| failed(n, "")));
        expected.push(Event::Health(Health::Healthy));
        assert_eq!(std::iter::from_fn(|| backlog.pop()).collect::<Vec<_>>(), expected);
    }

    #[test]
    fn a_reader_that_never_catches_up_takes_bounded_memory() {
        let (now, error) = (Instant::now(), "x".repeat(2000));
        let mut backlog = Backlog::new(now);
        (0..70_000).for_each(|n| backlog.push(failed(n, &error), now));
        let Some(Event::Lagged(missed)) = backlog.pop() else { panic!("nothing was dropped") };
        let kept = std::iter::from_fn(|| backlog.pop()).count();
        assert_eq!(kept as u64 + missed, 70_000);
        assert!((60_000..BURST_BYTES / 2000).contains(&kept), "{kept}");
    }
}
