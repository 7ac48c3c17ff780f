//! When each row that this replica could run, and does not, is tried next.
//!
//! A declined row gets a streak and a time for its next attempt: by default about 1, 2, 4, 8 and 16 s later, and
//! then every 27 to 30 s. If other rows are already due within the range that the jitter allows, the row is given
//! their time, so one `RetryClaim` serves thousands of rows. When a listing says that a row's slot was freed, the
//! row is tried at once.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use tokio::time::Instant;

use super::rows::Rows;
use super::state::Moment;
use crate::RetryPolicy;
use crate::config::retry::pick;
use crate::model::RowId;
use crate::store::OFFER_TIME;

/// How many more rows are looked up than would fill a room, in case some have been taken.
const SPARE_LOOK_UPS: usize = 100;

/// How many runs of due rows an attempt picks from. Reaching a later one takes a walk over those before it.
const RUNS_TO_PICK_FROM: usize = 64;

/// A row's part of the backoff, which [`Rows`] keeps with the row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Wait {
    /// Declines in a row.
    pub(super) streak: u32,
    list: ListId,
}

/// Names the list that has a row's next attempt. That is a quarter of the size of its time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct ListId(u32);

impl ListId {
    /// The row is held, or should not run.
    const NOT_WAITING: Self = Self(0);
    /// The row is due, or an attempt on it is under way.
    const UNSCHEDULED: Self = Self(1);

    fn next(self) -> Self {
        Self(self.0.wrapping_add(1).max(Self::UNSCHEDULED.0 + 1))
    }
}

impl Wait {
    fn is_waiting(self) -> bool {
        self.list != ListId::NOT_WAITING
    }
}

/// How a declined row's next attempt is answered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum NextAttempt {
    /// The store looks the row up.
    LookUp,
    /// The row was filled, so the [counts](super::counts) can tell that it still is.
    ByCounts,
}

/// The rows whose next attempts are at one time.
struct Batch {
    to_look_up: List,
    by_counts: List,
    /// The counts have been in doubt since it was made, so all of its rows are looked up.
    is_doubted: bool,
}

const CHUNK: usize = 4096;

/// An entry counts only while the row's own wait names this list.
struct List {
    id: ListId,
    /// In chunks, so that a million entries are never copied, and are freed as they are taken.
    chunks: Vec<Vec<RowId>>,
}

impl List {
    fn push(&mut self, id: RowId) {
        match self.chunks.last_mut().filter(|chunk| chunk.len() < CHUNK) {
            Some(chunk) => chunk.push(id),
            None => self.chunks.push(vec![id]),
        }
    }

    /// Takes out up to `most` entries, and gives the rows of those that count.
    fn take(&mut self, rows: &mut Rows, most: usize) -> Vec<RowId> {
        let mut taken = Vec::new();
        while let Some(last) = self.chunks.last_mut().filter(|_| taken.len() < most) {
            taken.extend(last.drain(last.len().saturating_sub(most - taken.len())..));
            self.chunks.pop_if(|last| last.is_empty());
        }
        taken.retain(|&id| {
            let wait = rows.wait_mut(id).filter(|wait| wait.list == self.id);
            wait.map(|wait| wait.list = ListId::UNSCHEDULED).is_some()
        });
        taken
    }
}

#[derive(Default)]
pub(super) struct Backoff {
    /// Rows to look up as soon as possible.
    due: BTreeSet<RowId>,
    batches: BTreeMap<Instant, Batch>,
    last_list: ListId,
    /// Since when a row has been found free, and left to another replica.
    left: BTreeMap<RowId, Instant>,
    /// Free rows that this replica had no room for.
    too_heavy: BTreeSet<RowId>,
}

impl Backoff {
    /// A new row is due at once; one that already waits keeps its time.
    pub(super) fn add(&mut self, rows: &mut Rows, id: RowId) {
        if let Some(wait) = rows.wait_mut(id).filter(|wait| !wait.is_waiting()) {
            wait.list = ListId::UNSCHEDULED;
            self.due.insert(id);
        }
    }

    /// Drops a row's streak and its retry.
    pub(super) fn forget(&mut self, rows: &mut Rows, id: RowId) {
        if let Some(wait) = rows.wait_mut(id) {
            *wait = Wait::default();
        }
        self.due.remove(&id);
        self.left.remove(&id);
        self.too_heavy.remove(&id);
    }

    pub(super) fn is_waiting(rows: &Rows, id: RowId) -> bool {
        rows.wait(id).is_some_and(Wait::is_waiting)
    }

    /// Makes a waiting row due now, even if an attempt on it is under way: that one may be too early.
    pub(super) fn hasten(&mut self, rows: &Rows, id: RowId) {
        if Self::is_waiting(rows, id) {
            self.due.insert(id);
        }
    }

    /// News of a freed slot. The member whose part that is gets its whole time to take it.
    pub(super) fn freed(&mut self, rows: &Rows, id: RowId) {
        self.left.remove(&id);
        self.hasten(rows, id);
    }

    /// Takes back a row that was due, so that it can be declined without an attempt, after so many
    /// declines in a row.
    pub(super) fn withdraw(&mut self, rows: &mut Rows, id: RowId, streak: u32) {
        rows.wait_mut(id).into_iter().for_each(|wait| wait.streak = streak);
        self.due.remove(&id);
    }

    pub(super) fn hasten_all(&mut self, rows: &Rows) {
        self.due.extend(rows.iter().filter(|(_, wait)| wait.is_waiting()).map(|(id, _)| id));
    }

    /// Has every row looked up at its next attempt, and leaves the time of that as it is.
    pub(super) fn look_all_up(&mut self) {
        self.batches.values_mut().for_each(|batch| batch.is_doubted = true);
    }

    /// Whether the row is left to another replica, and no attempt on it is due or under way.
    pub(super) fn is_left(&self, rows: &Rows, id: RowId) -> bool {
        self.left.contains_key(&id)
            && !self.due.contains(&id)
            && rows.wait(id).is_some_and(|wait| wait.list != ListId::UNSCHEDULED)
    }

    /// The members' loads have changed, so rows that were left to others may be this replica's part.
    pub(super) fn hasten_left(&mut self, most: usize) {
        self.due.extend(self.left.keys().take(most));
    }

    pub(super) fn is_too_heavy(&self, id: RowId) -> bool {
        self.too_heavy.contains(&id)
    }

    /// Makes due enough of the rows that this replica had no room for to fill `room` in their kind.
    pub(super) fn hasten_too_heavy(&mut self, rows: &Rows, kind: &str, room: u64, most: usize) {
        let weight_if_it_fits = |&id: &RowId| {
            let row = rows.get(id).filter(|row| &*row.profile.kind == kind)?;
            Some((id, u64::from(row.weight))).filter(|&(_, weight)| weight <= room)
        };
        let fitting: Vec<_> =
            self.too_heavy.iter().filter_map(weight_if_it_fits).take(most).collect();
        let Some(lightest) = fitting.iter().map(|&(_, weight)| weight).min() else { return };
        let wanted = (room / lightest.max(1)).min(most as u64) as usize + SPARE_LOOK_UPS;
        // Other replicas may have taken whole runs of them, so these are from all over.
        let spread = fitting.iter().step_by((fitting.len() / wanted).max(1));
        self.due.extend(spread.take(wanted).map(|&(id, _)| id));
    }

    /// Adds to the row's streak and schedules its next attempt. Returns the streak and the wait.
    pub(super) fn declined(
        &mut self,
        rows: &mut Rows,
        id: RowId,
        next: NextAttempt,
        (policy, jitter): (&RetryPolicy, f64),
        moment: Moment<'_>,
    ) -> Option<(u32, Duration)> {
        self.left.remove(&id);
        self.too_heavy.remove(&id);
        let wait = rows.wait_mut(id).filter(|wait| wait.is_waiting())?;
        wait.streak = wait.streak.saturating_add(1);
        let at = self.batch_within(policy.window(wait.streak, jitter), moment);
        self.schedule(id, wait, at, next);
        Some((wait.streak, at - moment.now))
    }

    /// Notes that a row was declined only for lack of room.
    pub(super) fn too_heavy(&mut self, id: RowId) {
        self.too_heavy.insert(id);
    }

    /// The row has a free slot that is another replica's to take. Returns whether the row waits.
    pub(super) fn left(&mut self, rows: &mut Rows, id: RowId, now: Instant) -> bool {
        self.too_heavy.remove(&id);
        let Some(wait) = rows.wait_mut(id).filter(|wait| wait.is_waiting()) else { return false };
        let since = self.left.entry(id).or_insert(now);
        // A slot that is still another's after that time has been offered anew.
        if *since + OFFER_TIME <= now {
            *since = now;
        }
        let at = *since + OFFER_TIME;
        self.schedule(id, wait, at, NextAttempt::LookUp);
        true
    }

    /// Whether the member that a row was left to has had its time. Running beats even.
    pub(super) fn is_overdue(&self, id: RowId, now: Instant) -> bool {
        self.left.get(&id).is_some_and(|&since| since + OFFER_TIME <= now)
    }

    /// Joins a batch that the jitter allows if there is one, so that the number of statements
    /// does not grow with the number of rows.
    fn batch_within(&self, window: RangeInclusive<Duration>, moment: Moment<'_>) -> Instant {
        // Even with no jitter there must be some room.
        let (now, soonest) = (moment.now, (*window.start()).min(window.end().mul_f64(0.9)));
        let existing = self.batches.range(now + soonest..=now + *window.end()).next_back();
        existing.map_or_else(|| now + pick(&window, (moment.draw)()), |(&at, _)| at)
    }

    fn schedule(&mut self, id: RowId, wait: &mut Wait, at: Instant, next: NextAttempt) {
        let mut new_list = || {
            self.last_list = self.last_list.next();
            List { id: self.last_list, chunks: Vec::new() }
        };
        let batch = self.batches.entry(at).or_insert_with(|| Batch {
            to_look_up: new_list(),
            by_counts: new_list(),
            is_doubted: false,
        });
        let list = match next {
            NextAttempt::LookUp => &mut batch.to_look_up,
            NextAttempt::ByCounts => &mut batch.by_counts,
        };
        if std::mem::replace(&mut wait.list, list.id) != list.id {
            list.push(id);
        }
    }

    pub(super) fn next_batch(&self) -> Option<Instant> {
        self.batches.keys().next().copied()
    }

    /// Goes through the rows whose time has come. Those that need a look-up become due. It returns
    /// up to `most` of the others, which must come back as declined, and leaves the rest for the next
    /// call, so that a million rows do not hold the instances up.
    pub(super) fn advance(&mut self, rows: &mut Rows, now: Instant, most: usize) -> Vec<RowId> {
        let mut filled = Vec::new();
        while let Some(mut first) = self.batches.first_entry().filter(|batch| *batch.key() <= now) {
            let Batch { to_look_up, by_counts, is_doubted } = first.get_mut();
            self.due.extend(to_look_up.take(rows, usize::MAX));
            if *is_doubted {
                self.due.extend(by_counts.take(rows, usize::MAX));
            }
            let taken = by_counts.take(rows, most - filled.len());
            filled.extend(taken.into_iter().filter(|id| !self.due.contains(id)));
            if !by_counts.chunks.is_empty() {
                break;
            }
            first.remove();
        }
        filled
    }

    pub(super) fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    /// Takes due rows for one attempt. Each must come back as declined, left, hastened or forgotten.
    ///
    /// Of more than `most` it takes one of the first runs of that length at random, or all the replicas
    /// would race for the same one. They cut their rows into the same runs, so few overlap in part.
    pub(super) fn take(&mut self, rows: &mut Rows, most: usize, moment: Moment<'_>) -> Vec<RowId> {
        let runs = self.due.len().div_ceil(most).min(RUNS_TO_PICK_FROM);
        let run = if runs > 1 { ((moment.draw)() * runs as f64) as usize } else { 0 };
        let ids: Vec<_> = self.due.iter().skip(run * most).take(most).copied().collect();
        for &id in &ids {
            self.due.remove(&id);
            if let Some(wait) = rows.wait_mut(id) {
                wait.list = ListId::UNSCHEDULED;
            }
        }
        ids
    }

    /// The rows that have been declined, each with its streak and the time of its next attempt.
    pub(super) fn streaks(&self, rows: &Rows) -> Vec<(RowId, u32, Option<Instant>)> {
        let lists = |(&at, batch): (&Instant, &Batch)| {
            [(batch.to_look_up.id, at), (batch.by_counts.id, at)]
        };
        let times: BTreeMap<_, Instant> = self.batches.iter().flat_map(lists).collect();
        let declined = rows.iter().filter(|(_, wait)| wait.streak > 0);
        declined.map(|(id, wait)| (id, wait.streak, times.get(&wait.list).copied())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pool::rows::tests::add;

    const ROW: RowId = RowId(0);
    const POLICY: RetryPolicy = RetryPolicy::new(Duration::from_secs(1), Duration::from_secs(30));

    struct Bench {
        backoff: Backoff,
        rows: Rows,
        now: Instant,
    }

    impl Bench {
        fn with_due(count: i64) -> Self {
            let (mut backoff, mut rows) = (Backoff::default(), Rows::default());
            add(&mut rows, 0..count);
            (0..count).for_each(|id| backoff.add(&mut rows, RowId(id)));
            Self { backoff, rows, now: Instant::now() }
        }

        /// So many rows, with an attempt on them under way.
        fn trying(count: i64) -> Self {
            let mut bench = Self::with_due(count);
            assert_eq!(bench.take(10, 0.0).len(), count as usize);
            bench
        }

        fn take(&mut self, most: usize, draw: f64) -> Vec<RowId> {
            self.backoff.take(&mut self.rows, most, Moment { now: self.now, draw: &|| draw })
        }

        fn decline(&mut self, id: RowId, draw: f64) -> (u32, Instant) {
            let moment = Moment { now: self.now, draw: &|| draw };
            let declined = self.backoff.declined(
                &mut self.rows,
                id,
                NextAttempt::LookUp,
                (&POLICY, 0.1),
                moment,
            );
            declined.map(|(streak, wait)| (streak, self.now + wait)).unwrap()
        }

        fn is_due_at(&mut self, at: Instant) -> bool {
            assert_eq!(self.backoff.advance(&mut self.rows, at, 10), []);
            self.backoff.has_due()
        }
    }

    #[test]
    fn a_declined_row_is_skipped_until_its_time() {
        let mut bench = Bench::trying(1);
        let (_, at) = bench.decline(ROW, 0.5);
        bench.backoff.add(&mut bench.rows, ROW);
        assert!(!bench.is_due_at(at - Duration::from_millis(1)));
        assert!(bench.is_due_at(at));
        assert_eq!(bench.take(10, 0.0), [ROW]);
    }

    #[test]
    fn a_forgotten_row_takes_its_streak_and_its_retry_with_it() {
        let mut bench = Bench::trying(1);
        let (_, at) = bench.decline(ROW, 0.5);
        bench.backoff.forget(&mut bench.rows, ROW);
        assert!(!bench.is_due_at(at));
        bench.backoff.add(&mut bench.rows, ROW);
        assert_eq!(bench.decline(ROW, 0.5).0, 1);
    }

    #[test]
    fn news_during_an_attempt_outlives_its_decline() {
        let mut bench = Bench::trying(1);
        bench.backoff.freed(&bench.rows, ROW);
        bench.decline(ROW, 0.5);
        assert_eq!(bench.take(10, 0.0), [ROW]);
    }

    #[test]
    fn the_draw_picks_a_run_of_the_due_rows_and_leaves_the_rest_due() {
        let mut bench = Bench::with_due(5);
        let runs = [0.5, 0.9, 0.9].map(|draw| bench.take(2, draw));
        assert_eq!(runs, [vec![RowId(2), RowId(3)], vec![RowId(4)], vec![RowId(0), RowId(1)]]);
        assert!(!bench.backoff.has_due());
    }

    #[test]
    fn rows_that_fall_due_close_together_share_a_batch() {
        let mut bench = Bench::trying(2);
        let first = bench.decline(ROW, 0.5);
        bench.now += Duration::from_millis(50);
        assert_eq!(first, bench.decline(RowId(1), 0.9));
    }

    #[test]
    fn a_row_left_to_others_is_overdue_two_seconds_after_it_was_first_found_free() {
        let mut bench = Bench::trying(1);
        let (now, second) = (bench.now, Duration::from_secs(1));
        bench.backoff.left(&mut bench.rows, ROW, now);
        bench.backoff.left(&mut bench.rows, ROW, now + second);
        assert!(!bench.backoff.is_overdue(ROW, now + second));
        assert!(
            bench.is_due_at(now + OFFER_TIME) && bench.backoff.is_overdue(ROW, now + OFFER_TIME)
        );
    }
}
