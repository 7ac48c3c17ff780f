//! Keeps the pool's shares up to date, and gives up what it holds beyond them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::Instant;

use super::shares::{Part, shares};
use super::{PoolActor, Tally};
use crate::pass::StopReason;
use crate::row::{Row, RowId};
use crate::store::{LeaseId, Member};

/// How many slots of each kind to give up.
type Quota = BTreeMap<Arc<str>, u64>;

impl Tally {
    fn part(&self, lease: LeaseId) -> Option<&Part> {
        self.parts.iter().find(|part| part.lease == lease)
    }

    fn surplus(&self) -> u64 {
        if self.kind.options.pinned { 0 } else { self.slots.saturating_sub(self.share) }
    }

    /// How many rows with several slots `me` may pass to `heir` now.
    ///
    /// Such a row is no use to a replica that holds it already. So one replica gives at a time,
    /// to one heir, and only once every earlier gift has been taken.
    fn gift(&self, me: LeaseId, heir: LeaseId) -> u64 {
        let sum = |count: fn(&Part) -> u64| self.parts.iter().map(count).sum::<u64>();
        let giver = self.parts.iter().find(|part| part.held > part.share);
        if giver.is_none_or(|part| part.lease != me) || sum(|p| p.held) != sum(|p| p.share) {
            return 0;
        }
        self.part(heir).map_or(0, |part| part.share.saturating_sub(part.held)).min(self.surplus())
    }
}

impl PoolActor {
    /// `members` is present if it was just read; only then can a surplus be given up.
    pub(super) fn balance(&mut self, members: Option<Vec<Member>>, now: Instant) {
        let Some(me) = self.lease.as_ref().map(|lease| lease.id) else { return };
        let fresh = members.is_some();
        if let Some(members) = members {
            self.settle.observe(&members, now);
            self.members = members;
        }
        self.deal(me);
        let (rows, kinds) = (&self.rows, &self.kinds);
        if kinds.values().any(|tally| tally.room() > 0) {
            let tally = |id| rows.get(&id).and_then(|row| kinds.get(&row.kind));
            self.backoff.hasten_left(|id| tally(id).is_some_and(|tally| tally.room() > 0));
        }

        let surplus = self.quota(Tally::surplus);
        if surplus.is_empty() {
            return self.settle.rest();
        }
        let config = &self.replica.config;
        let (delay, ttl) = (config.rebalance_delay, config.instance_ttl);
        // While claims or releases are under way, the shares rest on counts that are out of date.
        let counted = |tally: &Tally| tally.part(me).is_some_and(|part| part.held == tally.slots);
        if fresh
            && self.settle.allows(&self.members, now, delay, ttl)
            && self.kinds.values().all(counted)
            && !self.shed(surplus, |row| row.target == Some(1), now)
        {
            let has_gift =
                |&heir: &LeaseId| self.kinds.values().any(|tally| tally.gift(me, heir) > 0);
            self.line.heir = self.members.iter().map(|member| member.lease).find(has_gift);
        }
    }

    pub(super) fn has_surplus(&self) -> bool {
        self.kinds.values().any(|tally| tally.surplus() > 0)
    }

    fn deal(&mut self, me: LeaseId) {
        let demand = self.kinds.iter().map(|(kind, tally)| (&**kind, &tally.demand));
        let mut dealt = shares(&self.members, demand);
        let parts: Vec<_> = self.kinds.keys().map(|kind| dealt.remove(&**kind)).collect();
        for (tally, parts) in self.kinds.values_mut().zip(parts) {
            tally.parts = parts.unwrap_or_default();
            tally.share = tally.part(me).map_or(0, |part| part.share);
        }
    }

    fn quota(&self, count: impl Fn(&Tally) -> u64) -> Quota {
        let counts = self.kinds.iter().map(|(kind, tally)| (kind.clone(), count(tally)));
        counts.filter(|(_, count)| *count > 0).collect()
    }

    /// Gives up rows with several slots, among those that `heir` does not hold.
    pub(super) fn shed_for(&mut self, me: LeaseId, heir: LeaseId, its_rows: Vec<RowId>) {
        let its_rows: BTreeSet<_> = its_rows.into_iter().collect();
        let gifts = self.quota(|tally| tally.gift(me, heir));
        self.shed(gifts, |row| !its_rows.contains(&row.id), Instant::now());
    }

    /// Stops instances up to the quota, idle ones first. Returns whether it found any.
    fn shed(&mut self, mut quota: Quota, suits: impl Fn(&Row) -> bool, now: Instant) -> bool {
        let mut candidates: Vec<_> = (self.held.iter())
            .filter(|(_, held)| !held.stopping && held.hold.slot.is_some())
            .filter(|(id, _)| self.rows.get(id).is_some_and(&suits))
            .map(|(&id, held)| (id, held.hold.clone()))
            .collect();
        candidates.sort_by_cached_key(|(_, hold)| hold.busy.load(Relaxed));
        let mut any = false;
        for (id, hold) in candidates {
            let Some(count) = quota.get_mut(&hold.kind).filter(|count| **count > 0) else {
                continue;
            };
            *count -= 1;
            // Evenness is no reason to cut off a pass that will end by itself.
            let endless =
                self.kinds.get(&hold.kind).is_some_and(|tally| tally.kind.options.long_running);
            self.stop(id, StopReason::Rebalance, self.usual_deadline().filter(|_| endless));
            self.settle.shed(now);
            any = true;
        }
        any
    }
}
