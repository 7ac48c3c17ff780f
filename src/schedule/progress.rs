//! A schedule's checkpoint, and which firing comes next.

use std::ops::Range;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::timetable::{MOST_COUNTED, Timetable};
use super::{Missed, Schedule};

/// An expression and its zone, as the SQL function `_schedule_of` gives them.
type Expression = (String, String);

/// An entry of the column `earlier_expressions`.
#[derive(Deserialize)]
pub(super) struct Earlier {
    schedule: Expression,
    since: Timestamp,
}

/// A firing to run.
#[derive(Clone, Copy)]
pub(super) struct Due {
    pub(super) time: Timestamp,
    /// How many regular firings were passed over before it.
    pub(super) missed: u32,
}

/// One that is written by hand needs only `after`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Progress {
    /// Every firing up to this time is done, passed over, or `pending`.
    after: Timestamp,
    /// The firing that was begun and has not committed. It is stored before the handler runs, so
    /// that no later one can take its place.
    #[serde(skip_serializing_if = "Option::is_none")]
    pending: Option<Timestamp>,
    /// How many firings were passed over since the last regular one that ran.
    #[serde(skip_serializing_if = "Option::is_none")]
    missed: Option<u32>,
    /// The expression that held at `after`. Without one, the row's own counts from `after`.
    schedule: Option<Expression>,
    /// When the first firing that has not committed is due, after its delay, in seconds since 1970. The view `worker_state` reads
    /// it, and can check a number that was edited by hand where it could not check a text.
    #[serde(skip_serializing_if = "Option::is_none")]
    due_at: Option<i64>,
    /// The requested firing that this checkpoint records. Recording it deletes the request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) request: Option<Timestamp>,
}

impl Progress {
    /// Carries on from the stored checkpoint, or else from when the row became a schedule.
    pub(super) fn resume<'a>(
        stored: Option<Self>,
        schedule: &'a Schedule,
        set_at: Timestamp,
        earlier: &[Earlier],
    ) -> (Self, Timetable<'a>) {
        let progress = stored.unwrap_or_else(|| {
            let (after, first) = match earlier.first() {
                Some(first) => (first.since, first.schedule.clone()),
                None => (set_at, schedule.expression_and_zone()),
            };
            Self { after, schedule: Some(first), ..Self::default() }
        });
        let earlier = match &progress.schedule {
            None => vec![(Timestamp::MIN, schedule.clone())],
            // An expression that cannot be read is left out, so the one before it holds on.
            Some(own) => std::iter::once((Timestamp::MIN, own))
                .chain(earlier.iter().map(|entry| (entry.since, &entry.schedule)))
                .filter_map(|(since, (cron, zone))| {
                    Some((since, Schedule::read(cron, Some(zone)).ok()?))
                })
                .collect(),
        };
        (progress, Timetable { schedule, set_at, earlier })
    }

    /// When there is next something to do.
    pub(super) fn due_at(&self) -> Timestamp {
        self.due_at.and_then(|second| Timestamp::from_second(second).ok()).unwrap_or(Timestamp::MAX)
    }

    pub(super) fn has_pending(&self) -> bool {
        self.pending.is_some()
    }

    /// What [`choose`](Self::choose) makes of this while the next firing is on time, with the times
    /// at which it is: from when it is due, until it could be skipped or the one after it is due.
    pub(super) fn when_on_time(&self, timetable: &Timetable) -> Option<(Self, Range<Timestamp>)> {
        let schedule = timetable.schedule;
        let due = self.due_at().checked_sub(schedule.delay).ok()?;
        if self.has_pending() || self.after < timetable.set_at {
            return None;
        }
        let mut until = schedule.next_after(due).unwrap_or(Timestamp::MAX);
        if schedule.missed == Missed::Skip {
            until = until.min(due.saturating_add(schedule.grace).ok()?);
        }
        let on_time = self.due_at()..until.saturating_add(schedule.delay).ok()?;
        Some((Self { after: due, pending: Some(due), request: None, ..self.clone() }, on_time))
    }

    /// Makes the firing that should run at `now` the pending one, unless there is one already.
    pub(super) fn choose(
        &mut self,
        timetable: &Timetable,
        now: Timestamp,
        poll_rate: SignedDuration,
    ) {
        let Schedule { missed: policy, grace, delay, .. } = *timetable.schedule;
        let now = now.checked_sub(delay).unwrap_or(now);
        if !self.has_pending()
            && let Some(first) = timetable.next_after(self.after).filter(|&first| first <= now)
        {
            self.after = match policy {
                Missed::All => first,
                Missed::Latest | Missed::Skip => timetable.latest_between(first, now),
            };
            let is_late = now.duration_since(self.after) > poll_rate.saturating_add(grace);
            self.pending = Some(self.after).filter(|_| !(policy == Missed::Skip && is_late));
            let more = timetable.count_between(first, self.after) + u32::from(!self.has_pending());
            let missed = self.missed.unwrap_or(0).saturating_add(more).min(MOST_COUNTED);
            self.missed = Some(missed).filter(|&missed| missed > 0);
        }
        self.find_next(timetable);
    }

    /// Gives the pending firing, and becomes what that firing's transaction must record.
    pub(super) fn take_pending(&mut self, timetable: &Timetable) -> Option<Due> {
        let due = Due { time: self.pending.take()?, missed: self.missed.take().unwrap_or(0) };
        self.request = None;
        self.find_next(timetable);
        Some(due)
    }

    /// Sets `due_at`, and moves on to the row's own expression once no earlier one is owed a firing.
    fn find_next(&mut self, timetable: &Timetable) {
        let next = timetable.next_after(self.after);
        if next.is_none_or(|next| next > timetable.set_at) {
            self.after = self.after.max(timetable.set_at);
            self.schedule = Some(timetable.schedule.expression_and_zone());
        }
        self.due_at =
            self.pending.or(next).map(|time| time.as_second() + timetable.schedule.delay.as_secs());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(time: &str) -> Timestamp {
        time.parse().unwrap()
    }

    /// Ticks every `step` seconds after `from`, and returns the firings in the schedule's zone.
    fn firings(schedule: &Schedule, from: &str, step: i64, ticks: i64) -> Vec<String> {
        let (mut progress, timetable) = Progress::resume(None, schedule, at(from), &[]);
        let mut fired = Vec::new();
        for tick in 1..=ticks {
            let now = at(from) + SignedDuration::from_secs(step * tick);
            progress.choose(&timetable, now, SignedDuration::from_secs(1));
            while let Some(Due { time, .. }) = progress.take_pending(&timetable) {
                assert!(time <= now, "{time} fired at {now}");
                let local = time.to_zoned_datetime(schedule.zone.clone());
                fired.push(local.strftime("%d %H:%M %Z").to_string());
                progress.choose(&timetable, now, SignedDuration::from_secs(1));
            }
        }
        fired
    }

    fn new_york(cron: &str, missed: Missed) -> Schedule {
        Schedule::new(cron).unwrap().time_zone("America/New_York").unwrap().missed(missed)
    }

    #[test]
    fn a_daily_time_fires_once_on_the_days_when_clocks_change() {
        for missed in [Missed::Latest, Missed::All, Missed::Skip] {
            let two_days = |cron, from| firings(&new_york(cron, missed), from, 60, 2 * 24 * 60);
            let (spring, autumn) = ("2026-03-07T17:00Z", "2026-10-31T16:00Z");
            assert_eq!(two_days("30 1 * * *", spring), ["08 01:30 EST", "09 01:30 EDT"]);
            assert_eq!(two_days("30 2 * * *", spring), ["08 03:00 EDT", "09 02:30 EDT"]);
            assert_eq!(two_days("30 1 * * *", autumn), ["01 01:30 EDT", "02 01:30 EST"]);
            assert_eq!(two_days("30 2 * * *", autumn), ["01 02:30 EST", "02 02:30 EST"]);
            assert_eq!(two_days("30 1,2 1 * *", autumn), ["01 01:30 EDT", "01 02:30 EST"]);
        }
    }

    #[test]
    fn every_minute_carries_on_while_clocks_change() {
        for missed in [Missed::Latest, Missed::All, Missed::Skip] {
            for from in ["2026-03-08T05:00Z", "2026-11-01T04:00Z"] {
                let mut fired = firings(&new_york("* * * * *", missed), from, 30, 8 * 60);
                fired.dedup();
                assert_eq!(fired.len(), 4 * 60, "{missed:?} from {from}");
            }
        }
    }

    #[test]
    fn the_latest_firing_is_found_across_a_clock_change() {
        let after_outage =
            |cron, from| firings(&new_york(cron, Missed::Latest), from, 3 * 86400, 1);
        assert_eq!(after_outage("30 2 * * *", "2026-03-05T07:10Z"), ["08 03:00 EDT"]);
        assert_eq!(after_outage("30 1 * * *", "2026-10-29T06:40Z"), ["01 01:30 EDT"]);
    }

    #[test]
    fn missed_firings_follow_the_policy() {
        let late_by = |missed, seconds: i64| {
            let hourly = Schedule::new("@hourly").unwrap().missed(missed);
            firings(&hourly, "2026-01-01T00:00Z", 3 * 3600 + seconds, 1)
        };
        assert_eq!(late_by(Missed::All, 62), ["01 01:00 UTC", "01 02:00 UTC", "01 03:00 UTC"]);
        assert_eq!(late_by(Missed::Latest, 62), ["01 03:00 UTC"]);
        assert_eq!(late_by(Missed::Skip, 61), ["01 03:00 UTC"]);
        assert_eq!(late_by(Missed::Skip, 62), [""; 0]);
    }

    #[test]
    fn a_firing_that_is_on_time_is_the_one_that_would_be_chosen() {
        for missed in [Missed::Latest, Missed::All, Missed::Skip] {
            let hourly = Schedule::new("@hourly").unwrap().missed(missed);
            let (mut idle, hourly) = Progress::resume(None, &hourly, at("2026-01-01T00:00Z"), &[]);
            idle.choose(&hourly, hourly.set_at, SignedDuration::ZERO);
            let (begun, on_time) = idle.when_on_time(&hourly).unwrap();
            assert_eq!(on_time.start, at("2026-01-01T01:00Z"));
            for now in [on_time.start, on_time.end - SignedDuration::from_micros(1)] {
                let mut chosen = idle.clone();
                chosen.choose(&hourly, now, SignedDuration::ZERO);
                assert_eq!(chosen, begun, "{missed:?} at {now}");
            }
            assert_eq!(begun.when_on_time(&hourly), None);
        }
    }

    #[test]
    fn a_delay_moves_each_firing_and_makes_none_late() {
        for missed in [Missed::Latest, Missed::All, Missed::Skip] {
            let mut hourly = Schedule::new("@hourly").unwrap().missed(missed);
            hourly.delay = SignedDuration::from_mins(90);
            let fired = firings(&hourly, "2026-01-01T00:00Z", 30, 2 * 269);
            assert_eq!(fired, ["01 01:00 UTC", "01 02:00 UTC"], "{missed:?}");

            let (mut idle, hourly) = Progress::resume(None, &hourly, at("2026-01-01T00:00Z"), &[]);
            idle.choose(&hourly, at("2026-01-01T02:29:59Z"), SignedDuration::ZERO);
            let (begun, on_time) = idle.when_on_time(&hourly).unwrap();
            assert_eq!(on_time.start, at("2026-01-01T02:30Z"));
            idle.choose(
                &hourly,
                on_time.end - SignedDuration::from_micros(1),
                SignedDuration::ZERO,
            );
            assert_eq!((idle.pending, &idle), (Some(at("2026-01-01T01:00Z")), &begun));
        }
    }

    #[test]
    fn a_slow_poll_rate_does_not_make_a_firing_missed() {
        let daily = Schedule::new("@daily").unwrap().missed(Missed::Skip);
        let (mut progress, daily) = Progress::resume(None, &daily, at("2026-01-01T12:00Z"), &[]);
        progress.choose(&daily, at("2026-01-02T05:59Z"), SignedDuration::from_hours(6));
        assert_eq!(progress.pending, Some(at("2026-01-02T00:00Z")));
    }

    #[test]
    fn the_next_firing_that_runs_counts_those_that_were_passed_over() {
        let missed = |cron, policy, ticks: &[&str]| {
            let schedule = Schedule::new(cron).unwrap().missed(policy);
            let (mut progress, timetable) =
                Progress::resume(None, &schedule, at("2026-01-01T00:00Z"), &[]);
            let tick = |now: &&str| {
                progress.choose(&timetable, at(now), SignedDuration::ZERO);
                Some(progress.take_pending(&timetable)?.missed)
            };
            ticks.iter().filter_map(tick).collect::<Vec<_>>()
        };
        let ticks = ["2026-01-01T03:30Z", "2026-01-01T04:00Z", "2026-01-01T05:00Z"];
        assert_eq!(missed("@hourly", Missed::Latest, &ticks), [2, 0, 0]);
        assert_eq!(missed("@hourly", Missed::Skip, &ticks), [3, 0]);
        assert_eq!(missed("@hourly", Missed::All, &ticks), [0, 0, 0]);
        assert_eq!(missed("* * * * * *", Missed::Latest, &["2036-01-01T00:00Z"]), [MOST_COUNTED]);
    }

    #[test]
    fn a_catch_up_that_is_interrupted_adds_no_time_from_before_the_change() {
        let (old, new) =
            (Schedule::new("0 2 * * *").unwrap(), Schedule::new("0 2,14 * * *").unwrap());
        let (new, changed) = (new.missed(Missed::All), at("2026-01-03T15:00Z"));
        let mut stored = Progress::resume(None, &old, at("2026-01-01T12:00Z"), &[]).0;
        let one_firing = || {
            let (progress, timetable) = Progress::resume(Some(stored.clone()), &new, changed, &[]);
            stored = progress;
            stored.choose(&timetable, at("2026-01-04T15:00Z"), SignedDuration::ZERO);
            Some(stored.take_pending(&timetable)?.time.strftime("%d %H").to_string())
        };
        let fired: Vec<_> = std::iter::from_fn(one_firing).collect();
        assert_eq!(fired, ["02 02", "03 02", "04 02", "04 14"]);
    }
}
