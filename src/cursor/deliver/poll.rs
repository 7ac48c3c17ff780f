//! One look for news that all of a replica's idle cursors on a table share.
//!
//! A look asks whether any row has been committed since the look before it. If so, the poll
//! begins a new round. A cursor notes the round before it lists its own rows. For as long as the
//! round stays the same, another listing would find nothing, so its regular ticks send none.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::queries::TableQueries;
use crate::cursor::checkpoint::snapshot::Snapshot;
use crate::cursor::executor::array;
use crate::pg::Params;
use crate::worker::step::Reader;
use crate::{BoxError, Tick};

/// A tick goes by an earlier look that is at most this part of the time since the cursor's last tick
/// old, and at most [`OLDEST_LOOK`].
const PART_OF_INTERVAL: u32 = 4;
const OLDEST_LOOK: Duration = Duration::from_secs(1);

/// After this long without a look, the rows since the last one may be too many to look through.
const LONGEST_GAP: Duration = Duration::from_secs(60);

/// Each lasts for as long as a cursor uses it.
static POLLS: LazyLock<Mutex<HashMap<Subject, Weak<NewRowsPoll>>>> = LazyLock::new(Mutex::default);

/// What cursors must agree on to share a poll.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Subject {
    /// The address of their replica's `Connections`, which outlive its workers.
    replica: usize,
    table: String,
    xid: String,
    /// How the server and the table stood when the cursors opened it.
    incarnation: String,
    layout: String,
    sequence: Option<u32>,
    /// The column that comes before `xid` in the index, if no index begins with `xid`.
    leading_column: Option<String>,
}

struct NewRowsPoll {
    subject: Subject,
    /// The values that the cursors want in the leading column, each with how many want it.
    wanted: Mutex<BTreeMap<String, usize>>,
    /// It is locked during a look, so that cursors which tick together share that one.
    last_look: tokio::sync::Mutex<Option<Look>>,
}

struct Look {
    began: Instant,
    round: Round,
    /// `None` if the look failed.
    snapshot: Option<Snapshot>,
    /// A cursor must check for itself that the sequence has not gone back.
    sequence_value: Option<i64>,
}

/// Stays the same for as long as the looks find nothing new.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Round(u64);

/// One cursor's use of a poll.
pub(crate) struct PollShare {
    poll: Arc<NewRowsPoll>,
    value: Option<String>,
    last_tick: Instant,
    /// The cursor found nothing more to deliver, in a listing that began during this round.
    pub(crate) caught_up_in: Option<Round>,
}

impl PollShare {
    /// Gives `None` if no index would let one statement look for several cursors.
    pub(crate) fn join(tick: &Tick, source: &TableQueries, incarnation: &str) -> Option<Self> {
        let (leading_column, value) = match &*source.filter {
            _ if source.has_xid_index => (None, None),
            [(column, value)] => (Some(column.clone()), Some(value.clone())),
            _ => return None,
        };
        let subject = Subject {
            replica: Arc::as_ptr(&tick.claim.connections).addr(),
            table: source.table.clone(),
            xid: source.xid.clone(),
            incarnation: incarnation.to_owned(),
            layout: source.layout.clone(),
            sequence: source.sequence,
            leading_column,
        };
        let mut polls = POLLS.lock();
        let poll = polls.get(&subject).and_then(Weak::upgrade).unwrap_or_else(|| {
            let (wanted, last_look) = Default::default();
            let poll = Arc::new(NewRowsPoll { subject: subject.clone(), wanted, last_look });
            polls.retain(|_, poll| poll.strong_count() > 0);
            polls.insert(subject, Arc::downgrade(&poll));
            poll
        });
        if let Some(value) = &value {
            *poll.wanted.lock().entry(value.clone()).or_default() += 1;
        }
        Some(Self { poll, value, last_tick: Instant::now(), caught_up_in: None })
    }

    /// This cursor's part of the work of one look.
    pub(crate) fn share(&self) -> f64 {
        1.0 / Arc::strong_count(&self.poll) as f64
    }

    /// The round as of a recent look, which it makes if need be. It gives `None` if the cursor is
    /// alone on its table. A look that fails counts as news, so each cursor lists for itself and reports
    /// its own error.
    pub(crate) async fn round(&mut self, source: &TableQueries, tick: &Tick) -> Option<Round> {
        let now = Instant::now();
        let interval = now - std::mem::replace(&mut self.last_tick, now);
        if Arc::strong_count(&self.poll) == 1 {
            return None;
        }
        let oldest = (interval / PART_OF_INTERVAL).min(OLDEST_LOOK);
        // Another cursor's look may hang, or be held back along with its pass.
        let mut last_look = timeout(OLDEST_LOOK, self.poll.last_look.lock()).await.ok()?;
        if last_look.as_ref().is_none_or(|look| look.began + oldest < now) {
            let round = Round(last_look.as_ref().map_or(0, |last| last.round.0 + 1));
            let failed =
                Look { began: Instant::now(), round, snapshot: None, sequence_value: None };
            // This stays if the look fails, or its pass is dropped.
            let last = last_look.replace(failed);
            if let Ok(look) = self.poll.look(last.as_ref(), source, tick).await {
                *last_look = Some(look);
            }
        }
        last_look.as_ref().map(|look| look.round)
    }
}

impl Drop for PollShare {
    fn drop(&mut self) {
        let Some(value) = &self.value else { return };
        let mut wanted = self.poll.wanted.lock();
        match wanted.get_mut(value) {
            Some(cursors @ 2..) => *cursors -= 1,
            _ => _ = wanted.remove(value),
        }
    }
}

impl NewRowsPoll {
    async fn look(
        &self,
        last: Option<&Look>,
        source: &TableQueries,
        tick: &Tick,
    ) -> Result<Look, BoxError> {
        let (began, mut params) = (Instant::now(), Params::default());
        let (incarnation, has_same_layout) =
            (source.incarnation(tick, &mut params), source.has_same_layout(&mut params));
        let sequence_value = source.sequence_value(&mut params).unwrap_or("NULL::bigint".into());
        let seen = last
            .filter(|last| began < last.began + LONGEST_GAP)
            .and_then(|last| last.snapshot.as_ref());
        let has_rows = seen.map_or("true".into(), |seen| self.has_rows_since(seen, &mut params));
        let sql = format!(
            "SELECT pg_current_snapshot()::text, {incarnation}, {sequence_value}, NOT {has_same_layout} OR {has_rows}"
        );
        let row = Reader::default().query_one(tick, &sql, &params).await?;
        let sequence_value = row.try_get(2)?;
        let has_news = row.try_get::<_, bool>(3)?
            || row.try_get::<_, &str>(1)? != self.subject.incarnation
            || last.is_some_and(|last| last.sequence_value != sequence_value);
        Ok(Look {
            began,
            round: Round(last.map_or(0, |last| last.round.0 + u64::from(has_news))),
            snapshot: Some(row.try_get::<_, String>(0)?.try_into()?),
            sequence_value,
        })
    }

    /// Selects whether there is a row that `seen` does not see. The `ORDER BY` keeps the planner
    /// from scanning the table in the hope of an early match.
    fn has_rows_since(&self, seen: &Snapshot, params: &mut Params) -> String {
        let Subject { table, xid, leading_column, .. } = &self.subject;
        let is_wanted = leading_column.as_ref().map_or("true".into(), |column| {
            format!("{column} = ANY ({})", params.add(array(self.wanted.lock().keys())))
        });
        let any = |condition: String| {
            format!(
                "(SELECT true FROM {table} WHERE {is_wanted} AND {condition} ORDER BY {xid} LIMIT 1) IS NOT NULL"
            )
        };
        let [begun_since, ended_since] =
            seen.unseen_conditions(xid, "pg_current_snapshot()", params);
        format!("{} OR {}", any(begun_since), any(ended_since))
    }
}
