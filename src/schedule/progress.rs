//! A schedule's checkpoint, and which firing comes next.

use std::ops::Range;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Missed, Schedule};

/// Fields that a later version adds are ignored. Version 0.1.0 refuses any field but these three,
/// and it may run beside this one, so a new field may be written only for a row that needs it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Progress {
    /// Every firing up to this time is done, passed over, or `pending`.
    after: Timestamp,
    /// The firing that was begun and has not committed. It is stored before the handler runs, so
    /// that no later one can take its place.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) pending: Option<Timestamp>,
    /// The expression and zone that `after` counts in. One written by hand may leave them out.
    schedule: Option<(String, String)>,
}

impl Progress {
    /// Carries on from the stored checkpoint. An expression counts from when it was set.
    pub(super) fn resume(stored: Option<Self>, schedule: &Schedule, set_at: Timestamp) -> Self {
        let current = Some((schedule.expression.clone(), schedule.zone_name.clone()));
        let (after, pending) = match stored {
            None => (set_at, None),
            Some(old) if old.schedule.is_none() || old.schedule == current => {
                (old.after, old.pending)
            }
            Some(old) => (old.after.max(set_at), old.pending),
        };
        Self { after, pending, schedule: current }
    }

    /// When there is next something to do.
    pub(super) fn due_at(&self, schedule: &Schedule) -> Timestamp {
        self.pending.or_else(|| schedule.next_after(self.after)).unwrap_or(Timestamp::MAX)
    }

    /// What [`choose`](Self::choose) makes of this while the next firing is on time, with the times
    /// at which it is: from when it is due, until it could be skipped or the one after it is due.
    pub(super) fn when_on_time(&self, schedule: &Schedule) -> Option<(Self, Range<Timestamp>)> {
        let due = schedule.next_after(self.after).filter(|_| self.pending.is_none())?;
        let mut until = schedule.next_after(due).unwrap_or(Timestamp::MAX);
        if schedule.missed == Missed::Skip {
            until = until.min(due.saturating_add(schedule.grace).ok()?);
        }
        Some((Self { after: due, pending: Some(due), schedule: self.schedule.clone() }, due..until))
    }

    /// Makes the firing that should run at `now` the pending one, unless there is one already.
    pub(super) fn choose(
        &mut self,
        schedule: &Schedule,
        now: Timestamp,
        poll_rate: SignedDuration,
    ) {
        let first = self.due_at(schedule);
        if self.pending.is_some() || first > now {
            return;
        }
        self.after = match schedule.missed {
            Missed::All => first,
            Missed::Latest | Missed::Skip => schedule.latest_by(now).unwrap_or(first).max(first),
        };
        let is_late = now.duration_since(self.after) > poll_rate.saturating_add(schedule.grace);
        self.pending = Some(self.after).filter(|_| !(schedule.missed == Missed::Skip && is_late));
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
        let mut progress = Progress::resume(None, schedule, at(from));
        let mut fired = Vec::new();
        for tick in 1..=ticks {
            let now = at(from) + SignedDuration::from_secs(step * tick);
            progress.choose(schedule, now, SignedDuration::from_secs(1));
            while let Some(time) = progress.pending.take() {
                assert!(time <= now, "{time} fired at {now}");
                fired.push(
                    time.to_zoned_datetime(schedule.zone.clone())
                        .strftime("%d %H:%M %Z")
                        .to_string(),
                );
                progress.choose(schedule, now, SignedDuration::from_secs(1));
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
            let idle = Progress::resume(None, &hourly, at("2026-01-01T00:00Z"));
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
    fn a_slow_poll_rate_does_not_make_a_firing_missed() {
        let daily = Schedule::new("@daily").unwrap().missed(Missed::Skip);
        let mut progress = Progress::resume(None, &daily, at("2026-01-01T12:00Z"));
        progress.choose(&daily, at("2026-01-02T05:59Z"), SignedDuration::from_hours(6));
        assert_eq!(progress.pending, Some(at("2026-01-02T00:00Z")));
    }

    #[test]
    fn a_later_versions_fields_are_ignored_and_not_written_back() {
        let known = serde_json::json!({
            "after": "2026-01-02T00:00:00Z",
            "pending": "2026-01-02T00:00:00Z",
            "schedule": ["@daily", "UTC"],
        });
        let mut stored = known.clone();
        stored["added_later"] = serde_json::json!({"count": 3});
        let progress: Progress = serde_json::from_value(stored).unwrap();
        assert_eq!(serde_json::to_value(progress).unwrap(), known);
    }

    #[test]
    fn only_a_changed_expression_or_zone_counts_from_the_change() {
        let daily = Schedule::new("@daily").unwrap();
        let stored = Progress::resume(None, &daily, at("2026-01-01T00:00Z"));
        let due = |schedule: Schedule| {
            Progress::resume(Some(stored.clone()), &schedule, at("2026-01-05T12:30Z"))
                .due_at(&schedule)
        };
        assert_eq!(due(daily.clone().missed(Missed::All)), at("2026-01-02T00:00Z"));
        assert_eq!(due(Schedule::new("@hourly").unwrap()), at("2026-01-05T13:00Z"));
        assert_eq!(due(daily.time_zone("Asia/Tokyo").unwrap()), at("2026-01-05T15:00Z"));
    }
}
