//! The times that a row owes, given the expressions that it has had. A trigger keeps the earlier ones.
//!
//! A time before the last change is owed if the expression of that time named it and today's does too.
//! So a change neither loses a firing that was due, nor adds one in the past.

use std::iter::successors;

use jiff::{SignedDuration, Timestamp};

use super::Schedule;

const SECOND: SignedDuration = SignedDuration::from_secs(1);

/// Counting takes a search for each time, so it stops here.
pub(super) const MOST_COUNTED: u32 = 10_000;

pub(super) struct Timetable<'a> {
    pub(super) schedule: &'a Schedule,
    /// When its expression or zone was set.
    pub(super) set_at: Timestamp,
    /// The schedules before it, oldest first. Each held from its time until that of the next. The
    /// checkpoint's own comes first, from the beginning of time.
    pub(super) earlier: Vec<(Timestamp, Schedule)>,
}

impl Timetable<'_> {
    /// The first owed time after `time`.
    pub(super) fn next_after(&self, time: Timestamp) -> Option<Timestamp> {
        let in_span = |(since, until, old): (Timestamp, Timestamp, &Schedule)| {
            let mut from = time.max(since);
            while from < until {
                let next = self.schedule.next_after(from).filter(|&next| next <= until)?;
                match old.next_after(next - SECOND)? {
                    same if same == next => return Some(next),
                    later => from = later - SECOND,
                }
            }
            None
        };
        self.spans().find_map(in_span).or_else(|| self.schedule.next_after(time.max(self.set_at)))
    }

    /// The last owed time from `first`, which is one, up to `now`.
    pub(super) fn latest_between(&self, first: Timestamp, now: Timestamp) -> Timestamp {
        let in_span = |(since, until, old): (Timestamp, Timestamp, &Schedule)| {
            let mut to = now.min(until);
            loop {
                let last = self.schedule.latest_by(to).filter(|&last| last > since.max(first))?;
                to = old.latest_by(last)?;
                if to == last {
                    return Some(last);
                }
            }
        };
        let since_change = self.schedule.latest_by(now).filter(|&last| last > self.set_at);
        since_change.or_else(|| self.spans().rev().find_map(in_span)).unwrap_or(first).max(first)
    }

    /// How many times are owed from `first`, which is one, and before `end`, up to [`MOST_COUNTED`].
    pub(super) fn count_between(&self, first: Timestamp, end: Timestamp) -> u32 {
        let next = |&time: &Timestamp| self.next_after(time).filter(|&next| next < end);
        let times = successors(Some(first).filter(|&first| first < end), next);
        times.zip(1..=MOST_COUNTED).last().map_or(0, |(_, count)| count)
    }

    /// Whether the expression had no time left when it was set, and is not just an earlier one respelled.
    pub(super) fn was_set_too_late(&self) -> bool {
        let last = || self.schedule.latest_by(self.set_at);
        let mut replaced = self.earlier.iter().filter(|(since, _)| *since > Timestamp::MIN);
        self.schedule.next_after(self.set_at).is_none()
            && replaced.all(|(_, old)| old.latest_by(self.set_at) != last())
    }

    /// Each earlier schedule with the time for which it held. One that fires at other seconds of the
    /// minute is left out, as a search for a common time would try every one of them.
    fn spans(&self) -> impl DoubleEndedIterator<Item = (Timestamp, Timestamp, &Schedule)> {
        let until = |at: usize| self.earlier.get(at + 1).map_or(self.set_at, |(since, _)| *since);
        (self.earlier.iter().enumerate())
            .filter(|(_, (_, old))| old.shares_a_second_with(self.schedule))
            .map(move |(at, (since, old))| (*since, until(at), old))
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::seq::IndexedRandom;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn the_searches_agree_with_trying_every_second() {
        let crons =
            ["*/2 * * * * *", "1/2 * * * * *", "*/7 * * * * *", "* 1 * * * *", "*/2 * * * *"];
        let at = |second: i64| Timestamp::from_second(1_800_000_000 + second).unwrap();
        let names = |schedule: &Schedule, time| schedule.next_after(time - SECOND) == Some(time);
        let mut rng = StdRng::seed_from_u64(1);
        for _ in 0..100 {
            let mut changes: Vec<_> = (0..4).map(|_| at(rng.random_range(0..300))).collect();
            changes.sort();
            let mut any = |since| (since, Schedule::new(crons.choose(&mut rng).unwrap()).unwrap());
            let all: Vec<_> = changes.into_iter().map(&mut any).collect();
            let ((set_at, schedule), earlier) = all.split_last().unwrap();
            let timetable = Timetable { schedule, set_at: *set_at, earlier: earlier.to_vec() };
            let is_owed = |&time: &Timestamp| {
                let held = all.iter().rfind(|(since, _)| *since < time);
                names(schedule, time) && held.is_some_and(|(_, held)| names(held, time))
            };
            let now = at(rng.random_range(0..400));
            let owed: Vec<_> =
                (0..400).map(at).filter(|&time| time <= now).filter(is_owed).collect();

            let found =
                successors(timetable.next_after(at(-1)), |&time| timetable.next_after(time));
            assert_eq!(found.take_while(|&time| time <= now).collect::<Vec<_>>(), owed, "{all:?}");
            if let (Some(&first), Some(&last)) = (owed.first(), owed.last()) {
                assert_eq!(timetable.latest_between(first, now), last, "{all:?}");
                assert_eq!(timetable.count_between(first, last) as usize, owed.len() - 1);
            }
        }
    }
}
