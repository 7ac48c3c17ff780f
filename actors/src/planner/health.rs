//! When a failing row should leave, and whether this replica is sick in a kind.
//!
//! Passes fail by chance too, so both are judged against the peers. Each replica tells the others,
//! in its [`HealthNote`], how often a kind fails there by chance, and whose failing rows have
//! worked there. A replica then judges only itself.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::RetryPolicy;
use crate::model::{LeaseId, Token};
use crate::store::{HealthNote, KindHealth, Member};

/// Fewer failures in a row than this are put down to chance.
const SHORTEST_STREAK: u32 = 3;

/// However often the peers fail, this many failures in a row are not put down to chance.
const LONGEST_STREAK: u32 = 10;

/// Between those two, a streak is put down to chance if it is more likely than this.
const TOO_UNLIKELY: f64 = 1e-6;

/// An outcome counts half as much after this time.
const HALF_LIFE: Duration = Duration::from_secs(300);

/// A rate covers at most about this many passes, so that it follows a change as quickly on a replica
/// that has run for long as on a new one.
const MOST_PASSES: f64 = 1000.0;

/// A member that tells of no failures is believed once it has renewed this often.
const RENEWALS_TO_TELL: u64 = 4;

/// The wait for each trial of a sick replica.
const TRIAL_WAITS: RetryPolicy =
    RetryPolicy::new(Duration::from_secs(60), Duration::from_secs(3600));

/// How one kind has fared on this replica. Failures that name a retry time are left out, since
/// they would have happened anywhere.
pub(crate) struct KindRecord {
    /// When the fractional counts were last aged.
    as_of: Instant,
    successes: f64,
    /// Short streaks of failures that ended by themselves.
    chance_failures: f64,
    /// The rate of those, as the peers are told it. It follows only large changes.
    failure_percent: u8,
    has_succeeded: bool,
    /// Rows that came in good order, and failed from their first pass until they had to leave.
    never_worked: f64,
    /// Rows that left because they kept failing here, and then worked on a peer.
    worked_away: f64,
    /// Failures of any rows since the last success of any.
    failures_in_a_row: u32,
    /// How many rows have failed on each other replica, and then worked here at once.
    worked_after: BTreeMap<LeaseId, u64>,
    sickness: Option<Sickness>,
}

struct Sickness {
    /// The first claim that was made while sick. Only the success of such a claim is news.
    first_claim: Option<Token>,
    trials: u32,
    next_trial: Instant,
    /// The claim of the last trial, while it stands.
    trial: Option<Token>,
}

impl Sickness {
    fn is_trial_due(&self, now: Instant) -> bool {
        self.trial.is_none() && self.next_trial <= now
    }
}

/// The failures in a row of one row that this replica holds.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Streak {
    /// Those on its earlier holders.
    pub(crate) inherited: u32,
    pub(crate) here: u32,
    /// Whether it began with the claim's first pass. It is cleared once that has been counted.
    pub(crate) is_from_start: bool,
}

/// How often the kind fails by chance on the middle one of the other members that have rows of it.
/// A member that has just joined has had too few passes to tell, and is left out.
pub(crate) fn peers_failure_percent(me: LeaseId, members: &[Member], kind: &str) -> Option<u8> {
    let peers = members.iter().filter(|member| {
        member.lease != me
            && member.load(kind).slots > 0
            && member.health_in(kind) == KindHealth::Healthy
    });
    let percent = |peer: &Member| match peer.health.failure_percent.get(kind) {
        None if peer.renewals < RENEWALS_TO_TELL => None,
        told => Some(told.copied().unwrap_or(0)),
    };
    let mut percents: Vec<_> = peers.filter_map(percent).collect();
    percents.sort_unstable();
    percents.get(percents.len() / 2).copied()
}

impl KindRecord {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            as_of: now,
            successes: 0.0,
            chance_failures: 0.0,
            failure_percent: 0,
            has_succeeded: false,
            never_worked: 0.0,
            worked_away: 0.0,
            failures_in_a_row: 0,
            worked_after: BTreeMap::new(),
            sickness: None,
        }
    }

    /// Takes in the passes that have succeeded since the last call.
    pub(crate) fn catch_up(&mut self, successes: u64, now: Instant) {
        let kept = 0.5_f64.powf((now - self.as_of).div_duration_f64(HALF_LIFE));
        self.as_of = now;
        self.successes = self.successes * kept + successes as f64;
        self.chance_failures *= kept;
        self.never_worked *= kept;
        self.worked_away *= kept;
        let excess = (self.successes / MOST_PASSES).max(1.0);
        self.successes /= excess;
        self.chance_failures /= excess;
        if successes > 0 {
            (self.has_succeeded, self.failures_in_a_row) = (true, 0);
        }
        // The two constants keep a few outcomes from making a rate.
        let percent = 100.0 * (self.chance_failures - 2.0) / (self.successes + 10.0);
        let told = f64::from(self.failure_percent);
        if !(told / 2.0..=told * 1.5).contains(&percent) {
            self.failure_percent = percent as u8;
        }
    }

    /// The fewest failures in a row that chance does not explain.
    fn telling_streak(&self, peers_percent: Option<u8>) -> u32 {
        let chance = f64::from(peers_percent.unwrap_or(self.failure_percent)) / 100.0;
        let is_telling = |&streak: &u32| chance.powf(streak.into()) <= TOO_UNLIKELY;
        let streak = (SHORTEST_STREAK..LONGEST_STREAK).find(is_telling).unwrap_or(LONGEST_STREAK);
        if self.has_succeeded { streak } else { SHORTEST_STREAK }
    }

    /// Counts the failure that `streak` ends with, and returns whether the row should leave.
    pub(crate) fn failed(&mut self, streak: &mut Streak, peers_percent: Option<u8>) -> bool {
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
        let failures = streak.inherited.saturating_add(streak.here);
        let is_telling = failures >= SHORTEST_STREAK
            && failures.max(self.failures_in_a_row) >= self.telling_streak(peers_percent);
        if is_telling && std::mem::take(&mut streak.is_from_start) {
            self.never_worked += 1.0;
        }
        is_telling || self.is_sick()
    }

    /// Notes a claim's success, and the streak that this has ended, if any.
    pub(crate) fn succeeded(&mut self, token: Token, ended: Option<Streak>) {
        if ended.is_some_and(|streak| streak.here > 0 && streak.here < SHORTEST_STREAK) {
            self.chance_failures += 1.0;
        }
        let is_news = |sickness: &mut Sickness| {
            ended.is_some() || sickness.first_claim.is_some_and(|first| first <= token)
        };
        if self.sickness.take_if(is_news).is_some() {
            (self.never_worked, self.worked_away) = (0.0, 0.0);
        }
    }

    /// A row that kept failing on `other` has worked here at its first try. Returns how many have.
    pub(crate) fn worked_after(&mut self, other: LeaseId) -> u64 {
        let rows = self.worked_after.entry(other).or_default();
        *rows += 1;
        *rows
    }

    /// So many rows that kept failing here have worked on a peer. That may be their bad luck, so this
    /// replica is sick only if the kind as a whole does clearly worse here: if it has failed twice
    /// as long as it takes a row to leave, fails four times as often, or more than one row has worked
    /// only elsewhere.
    pub(crate) fn worked_elsewhere(&mut self, rows: u64, peers_percent: Option<u8>, now: Instant) {
        self.worked_away += rows as f64;
        let never_works = self.never_worked.min(self.worked_away) > 1.0;
        let fails_always = self.failures_in_a_row >= 2 * self.telling_streak(peers_percent);
        let fails_often =
            peers_percent.is_some_and(|peers| self.failure_percent / 4 >= peers.max(4));
        if !self.is_sick() && (fails_always || fails_often || never_works) {
            let next_trial = now + TRIAL_WAITS.delay(1);
            self.sickness =
                Some(Sickness { first_claim: None, trials: 0, next_trial, trial: None });
        }
    }

    pub(crate) fn is_sick(&self) -> bool {
        self.sickness.is_some()
    }

    /// Any claim that is made while a trial is due is that trial.
    pub(crate) fn claimed(&mut self, token: Token, now: Instant) {
        let Some(sickness) = &mut self.sickness else { return };
        sickness.first_claim.get_or_insert(token);
        if sickness.is_trial_due(now) {
            sickness.trials = sickness.trials.saturating_add(1);
            sickness.next_trial = now + TRIAL_WAITS.delay(sickness.trials.saturating_add(1));
            sickness.trial = Some(token);
        }
    }

    pub(crate) fn released(&mut self, token: Token) {
        if let Some(sickness) = &mut self.sickness {
            sickness.trial.take_if(|trial| *trial == token);
        }
    }

    /// Adds the kind to this replica's note. `changes` is its count of those in the kind, or `None`
    /// while a row of the kind is on offer to it.
    pub(crate) fn write_to(
        &mut self,
        note: &mut HealthNote,
        kind: &str,
        members: &[Member],
        changes: Option<u64>,
        now: Instant,
    ) {
        self.worked_after.retain(|&lease, _| members.iter().any(|member| member.lease == lease));
        if !self.worked_after.is_empty() {
            note.worked_after.insert(kind.into(), self.worked_after.clone());
        }
        if self.failure_percent > 0 {
            note.failure_percent.insert(kind.into(), self.failure_percent);
        }
        if let Some(sickness) = &self.sickness {
            note.sick_in.insert(kind.into());
            let due = changes.filter(|_| sickness.is_trial_due(now));
            note.trial_due_at_changes.extend(due.map(|changes| (kind.into(), changes)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn working() -> KindRecord {
        let mut record = KindRecord::new(Instant::now());
        record.catch_up(1000, record.as_of);
        record
    }

    /// Fails one row until it leaves, and returns how many failures that took.
    fn fail_out(record: &mut KindRecord, peers_percent: u8) -> u32 {
        let leaves = |&here: &u32| {
            record.failed(&mut Streak { here, ..Streak::default() }, Some(peers_percent))
        };
        (1..).find(leaves).unwrap()
    }

    fn fail_by_chance(record: &mut KindRecord, times: u32) {
        (0..times).for_each(|_| {
            record.succeeded(Token(1), Some(Streak { here: 1, ..Streak::default() }))
        });
        record.catch_up(0, record.as_of);
    }

    #[test]
    fn the_more_the_peers_fail_the_longer_a_row_stays() {
        assert_eq!(
            [0, 2, 5, 20, 90].map(|peers| fail_out(&mut working(), peers)),
            [3, 4, 5, 9, 10]
        );
        assert_eq!(fail_out(&mut KindRecord::new(Instant::now()), 20), 3, "it never worked here");
    }

    #[test]
    fn one_row_that_works_elsewhere_makes_nobody_sick_but_two_in_a_row_do() {
        let mut record = working();
        for is_sick in [false, true] {
            fail_out(&mut record, 0);
            record.worked_elsewhere(1, Some(0), record.as_of);
            assert_eq!(record.is_sick(), is_sick);
        }
    }

    #[test]
    fn rows_that_fail_everywhere_do_not_turn_one_rows_bad_luck_into_sickness() {
        let mut record = working();
        for _ in 0..50 {
            record.failed(&mut Streak { inherited: 0, here: 3, is_from_start: true }, Some(0));
        }
        record.catch_up(1, record.as_of);
        record.worked_elsewhere(1, Some(0), record.as_of);
        assert!(!record.is_sick());
    }

    #[test]
    fn the_rate_follows_a_change_however_many_passes_came_before() {
        let mut record = working();
        record.catch_up(100_000_000, record.as_of);
        fail_by_chance(&mut record, 250);
        assert_eq!(record.failure_percent, 24);
    }

    #[test]
    fn failing_often_is_sickness_only_if_the_peers_do_not() {
        for (peers, is_sick) in [(20, false), (5, true)] {
            let mut record = working();
            fail_by_chance(&mut record, 300);
            record.worked_elsewhere(1, Some(peers), record.as_of);
            assert_eq!(record.is_sick(), is_sick);
        }
    }

    #[test]
    fn the_peers_are_told_only_of_large_changes_in_the_rate() {
        let mut record = working();
        let told = [2, 55, 15, 30].map(|more| {
            fail_by_chance(&mut record, more);
            record.failure_percent
        });
        assert_eq!(told, [0, 5, 5, 9]);
    }

    #[test]
    fn a_row_that_worked_all_along_does_not_end_a_sickness() {
        let mut record = working();
        (0..2).for_each(|_| _ = fail_out(&mut record, 0));
        record.worked_elsewhere(1, Some(0), record.as_of);
        record.claimed(Token(7), record.as_of);
        record.succeeded(Token(6), None);
        assert!(record.is_sick());
        record.succeeded(Token(7), None);
        assert!(!record.is_sick());
    }
}
