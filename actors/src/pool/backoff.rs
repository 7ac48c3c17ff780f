//! The rows that this replica could run and does not, and when each is tried next.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use tokio::time::Instant;

use crate::RetryPolicy;
use crate::retry::pick;
use crate::row::RowId;

/// How long a free slot is left for the replica whose share it is. Running beats even.
pub(super) const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub(super) struct Backoff {
    rows: BTreeMap<RowId, Waiting>,
    due: BTreeSet<RowId>,
    /// Rows by the time of their next attempt. An entry counts only while the row's `at` agrees.
    batches: BTreeMap<Instant, Vec<RowId>>,
    /// Since when a row has been found free, and left to another replica.
    left: BTreeMap<RowId, Instant>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Waiting {
    pub(super) streak: u32,
    pub(super) at: Option<Instant>,
}

impl Backoff {
    /// A new row is due at once; one that already waits keeps its time.
    pub(super) fn add(&mut self, row: RowId) {
        self.rows.entry(row).or_insert_with(|| {
            self.due.insert(row);
            Waiting::default()
        });
    }

    /// Drops a row with its streak and its retry.
    pub(super) fn forget(&mut self, row: RowId) {
        self.rows.remove(&row);
        self.due.remove(&row);
        self.left.remove(&row);
    }

    pub(super) fn contains(&self, row: RowId) -> bool {
        self.rows.contains_key(&row)
    }

    /// Makes a waiting row due now, even if an attempt on it is under way: that one may be too early.
    pub(super) fn hasten(&mut self, row: RowId) {
        if self.contains(row) {
            self.due.insert(row);
        }
    }

    /// News of a freed slot, which starts the patience anew.
    pub(super) fn freed(&mut self, row: RowId) {
        self.left.remove(&row);
        self.hasten(row);
    }

    /// Takes back a row that was due, so that it can be declined without an attempt.
    pub(super) fn withdraw(&mut self, row: RowId) {
        self.due.remove(&row);
    }

    pub(super) fn hasten_all(&mut self) {
        self.due.extend(self.rows.keys());
    }

    /// Makes due those rows that were left to others, and that there is now room for.
    pub(super) fn hasten_left(&mut self, has_room: impl Fn(RowId) -> bool) {
        self.due.extend(self.left.keys().filter(|&&row| has_room(row)));
    }

    /// Adds to the row's streak and schedules its next attempt.
    pub(super) fn declined(
        &mut self,
        row: RowId,
        now: Instant,
        policy: &RetryPolicy,
        jitter: f64,
        draw: impl FnOnce() -> f64,
    ) -> Option<(u32, Instant)> {
        self.left.remove(&row);
        let waiting = self.rows.get_mut(&row)?;
        waiting.streak = waiting.streak.saturating_add(1);
        let streak = waiting.streak;
        let at = self.batch_within(now, policy.window(streak, jitter), draw);
        self.schedule(row, at);
        Some((streak, at))
    }

    /// The row has a free slot that is another replica's to take.
    pub(super) fn left(&mut self, row: RowId, now: Instant) {
        if self.contains(row) {
            let since = *self.left.entry(row).or_insert(now);
            self.schedule(row, since + PATIENCE);
        }
    }

    /// Joins a batch that the jitter allows if there is one, so that the number of statements
    /// does not grow with the number of rows.
    fn batch_within(
        &self,
        now: Instant,
        window: RangeInclusive<Duration>,
        draw: impl FnOnce() -> f64,
    ) -> Instant {
        // Even with no jitter there must be some room.
        let soonest = (*window.start()).min(window.end().mul_f64(0.9));
        let existing = self.batches.range(now + soonest..=now + *window.end()).next_back();
        existing.map_or_else(|| now + pick(&window, draw()), |(&at, _)| at)
    }

    fn schedule(&mut self, row: RowId, at: Instant) {
        if let Some(waiting) = self.rows.get_mut(&row).filter(|waiting| waiting.at != Some(at)) {
            waiting.at = Some(at);
            self.batches.entry(at).or_default().push(row);
        }
    }

    pub(super) fn next_batch(&self) -> Option<Instant> {
        self.batches.keys().next().copied()
    }

    /// Makes due the rows whose time has come.
    pub(super) fn advance(&mut self, now: Instant) {
        while let Some(batch) = self.batches.first_entry().filter(|batch| *batch.key() <= now) {
            let (at, rows) = batch.remove_entry();
            for row in rows {
                if self
                    .rows
                    .get_mut(&row)
                    .and_then(|row| row.at.take_if(|own| *own == at))
                    .is_some()
                {
                    self.due.insert(row);
                }
            }
        }
    }

    pub(super) fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    /// Takes due rows for one attempt. Each must come back as declined, left, hastened or forgotten.
    ///
    /// Of more than `most` it takes a run at random, or all the replicas would race for the same one.
    pub(super) fn take(&mut self, most: usize, draw: impl FnOnce() -> f64) -> Vec<RowId> {
        let runs = self.due.len().div_ceil(most);
        let run = if runs > 1 { (draw() * runs as f64) as usize % runs } else { 0 };
        let rows: Vec<_> = self.due.iter().skip(run * most).take(most).copied().collect();
        for row in &rows {
            self.due.remove(row);
            self.rows.entry(*row).and_modify(|waiting| waiting.at = None);
        }
        rows
    }

    pub(super) fn is_overdue(&self, row: RowId, now: Instant) -> bool {
        self.left.get(&row).is_some_and(|&since| since + PATIENCE <= now)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (RowId, Waiting)> {
        self.rows.iter().map(|(&row, &waiting)| (row, waiting))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROW: RowId = RowId(1);
    const POLICY: RetryPolicy = RetryPolicy::new(Duration::from_secs(1), Duration::from_secs(30));

    fn decline(book: &mut Backoff, row: RowId, now: Instant, draw: f64) -> (u32, Instant) {
        book.declined(row, now, &POLICY, 0.1, || draw).unwrap()
    }

    fn tried(rows: &[RowId]) -> (Backoff, Instant) {
        let mut book = Backoff::default();
        rows.iter().for_each(|&row| book.add(row));
        assert_eq!(book.take(10, || 0.0), rows);
        (book, Instant::now())
    }

    #[test]
    fn a_declined_row_is_skipped_until_its_time() {
        let (mut book, now) = tried(&[ROW]);
        let (_, at) = decline(&mut book, ROW, now, 0.5);
        book.add(ROW);
        book.advance(at - Duration::from_millis(1));
        assert!(!book.has_due());
        book.advance(at);
        assert_eq!(book.take(10, || 0.0), [ROW]);
    }

    #[test]
    fn a_forgotten_row_takes_its_streak_and_its_retry_with_it() {
        let (mut book, now) = tried(&[ROW]);
        let (_, at) = decline(&mut book, ROW, now, 0.5);
        book.forget(ROW);
        book.advance(at);
        assert!(!book.has_due());
        book.add(ROW);
        assert_eq!(decline(&mut book, ROW, now, 0.5).0, 1);
    }

    #[test]
    fn news_during_an_attempt_outlives_its_decline() {
        let (mut book, now) = tried(&[ROW]);
        book.freed(ROW);
        decline(&mut book, ROW, now, 0.5);
        assert_eq!(book.take(10, || 0.0), [ROW]);
    }

    #[test]
    fn the_draw_picks_a_run_of_the_due_rows_and_leaves_the_rest_due() {
        let mut book = Backoff::default();
        (0..5).for_each(|row| book.add(RowId(row)));
        let runs = [0.5, 0.9, 0.9].map(|draw| book.take(2, || draw));
        assert_eq!(runs, [vec![RowId(2), RowId(3)], vec![RowId(4)], vec![RowId(0), RowId(1)]]);
        assert!(!book.has_due());
    }

    #[test]
    fn rows_that_fall_due_close_together_share_a_batch() {
        let (mut book, now) = tried(&[ROW, RowId(2)]);
        let first = decline(&mut book, ROW, now, 0.5);
        let second = decline(&mut book, RowId(2), now + Duration::from_millis(50), 0.9);
        assert_eq!(first, second);
    }

    #[test]
    fn a_row_left_to_others_is_overdue_two_seconds_after_it_was_first_found_free() {
        let (mut book, now) = tried(&[ROW]);
        book.left(ROW, now);
        book.left(ROW, now + Duration::from_secs(1));
        assert!(!book.is_overdue(ROW, now + Duration::from_secs(1)));
        book.advance(now + PATIENCE);
        assert!(book.has_due() && book.is_overdue(ROW, now + PATIENCE));
    }
}
