//! The one statement with which a kind's schedules begin the firings that are on time.
//!
//! It stands in for loading each checkpoint, reading the clock and storing the firing as pending. A
//! row that is not as its last pass left it is left out, and gets a whole pass.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use tokio::sync::oneshot;

use super::clock::{Clock, Local};
use super::progress::Progress;
use super::timetable::Timetable;
use crate::fenced::Connections;
use crate::pg::{Params, TimedPool, answered, borrow};
use crate::worker::step::Checkpoint;
use crate::{BoxError, Tick};

/// The most firings in one statement.
const BATCH: usize = 500;

const PATIENCE: Duration = Duration::from_secs(30);

pub(super) enum OnTime {
    /// `progress` is stored, with the firing as pending.
    Begun { checkpoint: Box<Checkpoint>, progress: Progress },
    /// By the database's clock, it is not due.
    NotYet,
    /// It is late, the checkpoint or the expression is another, or the statement failed.
    Otherwise,
}

/// What the SQL function `_begin_firings` reads of each.
#[derive(Serialize)]
struct Beginning {
    token: i64,
    before: Box<RawValue>,
    after: Box<RawValue>,
    set_at: Timestamp,
    due: Timestamp,
    until: Timestamp,
}

/// Gets whether the firing has begun, and the database's time.
type Request = (Beginning, oneshot::Sender<(bool, Timestamp)>);

/// Begins one kind's firings. Those that fall due during a statement go together in the next.
#[derive(Default)]
pub(super) struct Starter {
    pub(super) clock: Clock,
    /// At most one for each row. It is `None` while no task is sending them.
    waiting: Mutex<Option<VecDeque<Request>>>,
}

impl Starter {
    pub(super) async fn begin(
        self: &Arc<Self>,
        tick: &Tick,
        timetable: &Timetable<'_>,
        stored: &Progress,
    ) -> OnTime {
        let attempt = async {
            let (progress, on_time) = stored.when_on_time(timetable)?;
            let (before, after) = (to_raw_value(stored).ok()?, to_raw_value(&progress).ok()?);
            let checkpoint = Box::new(Checkpoint::just_stored(after.clone()));
            let (token, set_at) = (tick.claim.token(), timetable.set_at);
            let (due, until) = (on_time.start, on_time.end);
            let (sender, outcome) = oneshot::channel();
            self.push(tick, (Beginning { token, before, after, set_at, due, until }, sender));
            let (has_begun, now) = outcome.await.ok()?;
            match has_begun {
                true => Some(OnTime::Begun { checkpoint, progress }),
                false => (now < due).then_some(OnTime::NotYet),
            }
        };
        tokio::select! {
            biased;
            _ = tick.cancelled() => OnTime::Otherwise,
            outcome = attempt => outcome.unwrap_or(OnTime::Otherwise),
        }
    }

    /// A task sends the statements, so that a pass that is stopped interrupts no other row's.
    fn push(self: &Arc<Self>, tick: &Tick, request: Request) {
        let mut waiting = self.waiting.lock();
        if waiting.is_none() {
            let connections = &tick.claim.connections;
            connections.runtime.spawn(self.clone().send_all(connections.clone()));
        }
        waiting.get_or_insert_default().push_back(request);
    }

    async fn send_all(self: Arc<Self>, connections: Arc<Connections>) {
        while let Some(batch) = self.take_batch() {
            if self.send(&connections, batch).await.is_err() {
                // The whole passes will find the cause, and report it.
                return drop(self.waiting.lock().take());
            }
        }
    }

    fn take_batch(&self) -> Option<Vec<Request>> {
        let mut waiting = self.waiting.lock();
        waiting.take_if(|requests| requests.is_empty());
        let requests = waiting.as_mut()?;
        let batch = requests.drain(..requests.len().min(BATCH));
        Some(batch.filter(|(_, pass)| !pass.is_closed()).collect())
    }

    async fn send(&self, connections: &Connections, batch: Vec<Request>) -> Result<(), BoxError> {
        if batch.is_empty() {
            return Ok(());
        }
        let beginnings: Vec<_> = batch.iter().map(|(beginning, _)| beginning).collect();
        let mut params = Params::default();
        let firings = params.add(serde_json::to_string(&beginnings)?);
        let sql = &format!("SELECT * FROM {}._begin_firings({firings})", connections.schema);
        let (pool, params) = (TimedPool::new(&connections.pool, PATIENCE), &params);
        let sent = borrow(&pool, PATIENCE, |lent| async move {
            let asked = Local::now();
            let row = answered(lent.client().query_typed_one(sql, &params.typed()).await)?;
            lent.give_back();
            Ok(row.map(|row| (asked, row)))
        });
        let (asked, row) = sent.await??;
        let now: Timestamp = row.try_get::<_, SystemTime>("clock")?.try_into()?;
        self.clock.set(asked, now);
        let begun = BTreeSet::from_iter(row.try_get::<_, Vec<i64>>("begun")?);
        for (beginning, pass) in batch {
            let _ = pass.send((begun.contains(&beginning.token), now));
        }
        Ok(())
    }
}
