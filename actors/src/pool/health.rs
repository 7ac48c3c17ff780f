//! Feeds the outcomes of passes to the planner's [`KindRecord`]s, and publishes what they come to.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use super::state::Pool;
use crate::model::{LeaseId, RowId};
use crate::planner::health::{KindRecord, Streak, peers_failure_percent};
use crate::store::{Arrival, Claim, HealthNote, KindHealth, Member, Record};
use crate::worker::HeldClaim;

/// How often the note is brought up to date, unless the peers are waiting for what it says.
const NOTE_GAP: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct OwnHealth {
    /// Only the kinds that have had a failure.
    kinds: BTreeMap<Arc<str>, KindRecord>,
    /// Only the rows that are failing.
    rows: BTreeMap<RowId, FailingRow>,
    next_note: Option<Instant>,
}

#[derive(Default)]
struct FailingRow {
    streak: Streak,
    failed_on: Vec<LeaseId>,
    /// Whether it came because it kept failing elsewhere, and has had no outcome here.
    is_being_tried: bool,
}

impl OwnHealth {
    /// Takes in a new claim. Returns whether this replica is sick in its kind, so that its first
    /// success must be reported.
    pub(super) fn claimed(&mut self, kind: &str, claim: &Claim, now: Instant) -> bool {
        if claim.past.failures > 0 {
            let inherited = if claim.past.retry_in.is_none() { claim.past.failures } else { 0 };
            let row = FailingRow {
                streak: Streak { inherited, ..Streak::default() },
                failed_on: claim.failed_on.clone(),
                is_being_tried: inherited > 0 && claim.arrival == Arrival::Failing,
            };
            self.rows.insert(claim.row, row);
        }
        self.kinds.get_mut(kind).is_some_and(|record| {
            record.claimed(claim.token, now);
            record.is_sick()
        })
    }

    /// The replicas that a row has left because it failed there, since it last succeeded.
    pub(super) fn failed_on(&self, id: RowId) -> &[LeaseId] {
        self.rows.get(&id).map_or(&[], |row| &row.failed_on)
    }

    pub(super) fn stopped(&mut self, id: RowId, held: &HeldClaim) {
        self.rows.remove(&id);
        self.kinds.get_mut(&held.kind).into_iter().for_each(|record| record.released(held.token));
    }
}

impl Pool {
    /// A kind's record, with all its successes so far.
    fn record_of(&mut self, kind: &Arc<str>, now: Instant) -> &mut KindRecord {
        let successes = self.rules.successes.get(kind).map_or(0, |count| count.swap(0, Relaxed));
        let record = self.health.kinds.entry(kind.clone()).or_insert_with(|| KindRecord::new(now));
        record.catch_up(successes, now);
        record
    }

    /// Takes in what an instance has reported of its row.
    pub(super) fn note_outcome(&mut self, id: RowId, record: &Record, now: Instant) {
        let Some(running) = self.claims.running.get(&id) else { return };
        if record.failures == 0 {
            self.note_success(id, &running.held.clone(), now);
        } else if record.retry_at.is_some() {
            // It was told to wait, as it would have been on any replica.
            self.health.rows.entry(id).and_modify(|row| row.is_being_tried = false);
            self.giving.keep(id);
        } else if record.error.is_some() {
            self.note_failure(id, &running.held.clone(), now);
        }
    }

    fn note_failure(&mut self, id: RowId, held: &HeldClaim, now: Instant) {
        let peers =
            peers_failure_percent(held.lease.id, self.giving.balancer.members(), &held.kind);
        let mut row = self.health.rows.remove(&id).unwrap_or_else(|| {
            let is_from_start = held.ticks.load(Relaxed) <= 1;
            FailingRow {
                streak: Streak { is_from_start, ..Streak::default() },
                ..FailingRow::default()
            }
        });
        (row.streak.here, row.is_being_tried) = (row.streak.here.saturating_add(1), false);
        let should_leave = self.record_of(&held.kind, now).failed(&mut row.streak, peers);
        self.health.rows.insert(id, row);
        if should_leave && self.rules.kinds.get(&held.kind).is_some_and(|kind| !kind.pinned) {
            self.giving.try_elsewhere(id);
        }
    }

    fn note_success(&mut self, id: RowId, held: &HeldClaim, now: Instant) {
        let (kind, ended) = (&held.kind, self.health.rows.remove(&id));
        if ended.is_none() && !held.made_while_sick {
            return;
        }
        let streak = ended.as_ref().map(|row| row.streak);
        let FailingRow { failed_on, is_being_tried, .. } = ended.unwrap_or_default();
        self.giving.keep(id);
        if !failed_on.is_empty() {
            self.giving.balancer.own_row_changed(kind, false);
        }
        // A member that is sick already need not be told.
        let to_tell = self.giving.balancer.members().iter().filter(|member| {
            is_being_tried
                && failed_on.contains(&member.lease)
                && member.lease != held.lease.id
                && member.health_in(kind) == KindHealth::Healthy
        });
        let to_tell: Vec<_> = to_tell.map(|member| member.lease).collect();
        let record = self.record_of(kind, now);
        let was_sick = record.is_sick();
        record.succeeded(held.token, streak);
        let mut is_urgent = was_sick != record.is_sick();
        // The first few are told at once, and any more within the next second.
        for lease in to_tell {
            is_urgent |= record.worked_after(lease).is_power_of_two();
        }
        self.health.next_note.take_if(|_| is_urgent);
    }

    /// Judges this replica in each kind in which a peer says that another of its rows worked there.
    /// `members` are newer than the balancer's.
    pub(super) fn read_notes(&mut self, me: LeaseId, members: &[Member], now: Instant) {
        let count = |members: &[Member], kind: &str| -> u64 {
            members.iter().filter_map(|peer| peer.health.worked_after.get(kind)?.get(&me)).sum()
        };
        let known = self.giving.balancer.members();
        let kinds = self.health.kinds.keys();
        let risen = kinds
            .map(|kind| (kind.clone(), count(members, kind).saturating_sub(count(known, kind))));
        for (kind, rows) in risen.filter(|&(_, rows)| rows > 0).collect::<Vec<_>>() {
            let peers = peers_failure_percent(me, members, &kind);
            self.record_of(&kind, now).worked_elsewhere(rows, peers, now);
            self.health.next_note = None;
        }
    }

    /// This replica's note, if the members show another. So one that is lost is sent again.
    pub(super) fn next_note(&mut self, me: LeaseId, now: Instant) -> Option<HealthNote> {
        if self.health.next_note.is_some_and(|at| now < at) {
            return None;
        }
        self.health.next_note = Some(now + NOTE_GAP);
        for kind in self.health.kinds.keys().cloned().collect::<Vec<_>>() {
            self.record_of(&kind, now);
        }
        let members = self.giving.balancer.members();
        let own = members.iter().find(|member| member.lease == me)?;
        let mut note = HealthNote::default();
        for (kind, record) in &mut self.health.kinds {
            let (load, held) = (own.load(kind), self.claims.count_of(kind));
            let changes = (load.arriving == 0 && load.slots <= held).then_some(load.changes);
            record.write_to(&mut note, kind, members, changes, now);
        }
        (note != own.health).then_some(note)
    }
}
