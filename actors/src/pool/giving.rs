//! Giving rows up: for balance, because they fail here, or on request.
//!
//! Each goes the same way. The pool records an offer to a named member, which counts in that
//! member's load from then on. Once the store has accepted it the instance is stopped, and the
//! release opens the offer.
//!
//! The store refuses a batch of offers if one of the members has had a claim, a release or an offer since the
//! giver read it, so that several givers cannot overload one recipient. A drain makes no offers: its replica is
//! no longer a member, so its rows are dealt out like any free ones.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::Instant;

use super::calls::{BATCH, Call};
use super::state::{Action, Mode, Pool, Running};
use crate::model::{Details, LeaseId, MoveTo, RowId, StopReason};
use crate::planner::View;
use crate::planner::balancer::{Balancer, Finding};
use crate::planner::give::{OwnRow, Plan};
use crate::store::{Arrival, KindLoad, Member, Offer, Offered, Offers, Store, set_loads};

#[derive(Default)]
pub(super) struct Giving {
    pub(super) balancer: Balancer,
    /// Rows that a `Move` has named, with where to.
    requested: BTreeMap<RowId, MoveTo>,
    /// Rows that have failed often enough to be tried elsewhere.
    failing: BTreeSet<RowId>,
    /// Such rows that no member could be asked to try. They wait for their next failure, or other peers.
    stranded: BTreeSet<RowId>,
    /// Who else holds this replica's rows with several slots. It serves for one plan.
    other_holders: Option<BTreeMap<RowId, Vec<LeaseId>>>,
    /// Whether there is news since the last plan.
    should_plan: bool,
    /// The last members came with an offer's answer, which a listing may have overtaken.
    members_may_be_old: bool,
    /// What the Manager was last told.
    wants_members: bool,
}

impl Giving {
    /// Forgets a row whose instance has stopped.
    pub(super) fn forget(&mut self, id: RowId) {
        self.requested.remove(&id);
        self.keep(id);
    }

    pub(super) fn try_elsewhere(&mut self, id: RowId) {
        self.failing.insert(id);
        self.should_plan = true;
    }

    /// Takes back [`try_elsewhere`](Self::try_elsewhere).
    pub(super) fn keep(&mut self, id: RowId) {
        self.failing.remove(&id);
        self.stranded.remove(&id);
    }

    pub(super) fn note_move_request(&mut self, id: RowId, details: &Details) {
        if let Some(to) = details.move_to {
            self.requested.insert(id, to);
            self.should_plan = true;
        }
    }
}

impl Pool {
    pub(super) fn stop_giving(&mut self) {
        self.giving = Giving { wants_members: self.giving.wants_members, ..Giving::default() };
    }

    pub(super) fn tell_if_members_are_wanted(&mut self) {
        let giving = &mut self.giving;
        let wanted = giving.balancer.wants_members()
            || giving.members_may_be_old
            || !giving.requested.is_empty();
        if std::mem::replace(&mut giving.wants_members, wanted) != wanted {
            self.actions.push(Action::WantMembers(wanted));
        }
    }

    /// Takes in members that were just read, and returns whether they or their loads have changed.
    pub(super) fn take_members(&mut self, members: Vec<Member>, now: Instant) -> bool {
        if let Some(me) = self.mode.lease().map(|lease| lease.id) {
            self.read_notes(me, &members, now);
        }
        self.giving.members_may_be_old = false;
        let rooms_before = self.rooms();
        let changed = self.giving.balancer.set_members(members);
        for (kind, room) in self.rooms() {
            if room > 0 && rooms_before.get(&kind) != Some(&room) {
                self.backoff.hasten_too_heavy(&self.rows, &kind, room, BATCH);
            }
        }
        self.giving.should_plan = true;
        if self.rows.profiles_changed() {
            self.giving.balancer.profiles_changed();
        }
        if let Some(lease) = self.mode.lease()
            && self.giving.balancer.observe_peers(lease.id, self.rows.census(), now)
        {
            self.claims
                .running
                .values_mut()
                .for_each(|running| running.arrival = Arrival::Ordinary);
            self.giving.failing.append(&mut self.giving.stranded);
        }
        changed
    }

    /// The same, when only the loads in some kinds were read.
    pub(super) fn take_loads(&mut self, loads: &[KindLoad], now: Instant) -> bool {
        let mut members = self.giving.balancer.members().to_vec();
        set_loads(&mut members, loads);
        let may_be_old = self.giving.members_may_be_old;
        let changed = self.take_members(members, now);
        self.giving.members_may_be_old = may_be_old;
        self.giving.balancer.renewals_are_old();
        changed
    }

    /// This replica's room in each kind that it has a ceiling on, by the latest members.
    pub(super) fn rooms(&self) -> BTreeMap<String, u64> {
        let members = self.giving.balancer.members().iter();
        let own = members.filter(|member| self.mode.has_lease(member.lease));
        own.flat_map(|own| own.ceilings.keys().map(|kind| (kind.clone(), own.room(kind)))).collect()
    }

    /// Reads who else holds these rows, before any of them is offered.
    fn holders_call(rows: Vec<RowId>) -> Call {
        let read = async |store: &dyn Store, rows: &Vec<RowId>| {
            let mut holders = BTreeMap::new();
            for page in rows.chunks(BATCH) {
                let slots = store.read_slots(page, &[]).await?;
                let leases = |id| Vec::from_iter(BTreeSet::from_iter(slots.leases_with(id)));
                holders.extend(page.iter().map(|&id| (id, leases(id))));
            }
            Ok(holders)
        };
        Call::new(rows, read, |pool, _, holders, _| {
            (pool.giving.other_holders, pool.giving.should_plan) = (holders, true);
        })
    }

    /// The next call towards giving rows up, if there are any to give.
    pub(super) fn plan_offers(&mut self, me: LeaseId, now: Instant) -> Option<Call> {
        if !std::mem::take(&mut self.giving.should_plan) {
            return None;
        }
        let (giving, running) = (&mut self.giving, &self.claims.running);
        let can_go = |id: &RowId| running.get(id).is_some_and(Running::can_be_offered);
        giving.requested.retain(|id, _| can_go(id));
        giving.failing.retain(can_go);
        let (balancer, config) = (&mut giving.balancer, &self.rules.config);
        let search = balancer.should_search(me, self.rows.census(), config, now);
        let is_steady = search && balancer.is_steady(config, now);
        let holders = giving.other_holders.take();
        if !search && giving.requested.is_empty() && giving.failing.is_empty() {
            return None;
        }

        let draft = self.draft(me, search, is_steady, holders.as_ref(), now)?;
        let has_slots =
            |&id: &RowId| self.rows.get(id).is_some_and(|row| row.profile.target > Some(1));
        if holders.is_none() && draft.offers.iter().any(|offer| has_slots(&offer.row)) {
            // Only a search for balance could choose any other rows once their holders are known.
            let Giving { requested, failing, .. } = &self.giving;
            let rows: Vec<_> = match draft.finding {
                Some(_) => self.claims.running.keys().collect(),
                None => requested.keys().chain(failing).collect(),
            };
            return Some(Self::holders_call(rows.into_iter().copied().filter(has_slots).collect()));
        }
        draft
            .finding
            .into_iter()
            .for_each(|finding| self.giving.balancer.searched(me, finding, now));
        for id in draft.nowhere_to_go {
            self.giving.failing.remove(&id);
            self.giving.stranded.insert(id);
        }
        if draft.offers.is_empty() {
            return None;
        }
        let involved: BTreeSet<_> = draft.offers.iter().map(|offer| offer.to).chain([me]).collect();
        let members = self.giving.balancer.members().iter();
        let seen = members.filter(|member| involved.contains(&member.lease));
        let offers = Offers {
            lease: me,
            epoch: self.calls.epoch(),
            seen: seen.map(|member| (member.lease, member.changes())).collect(),
            offers: draft.offers,
        };
        Some(Call::new(
            offers,
            async |store, offers| store.offer(offers).await,
            |pool, offers, answer, moment| match answer {
                Some(offered) => pool.offered(&offers, offered, moment.now),
                None => pool.giving.should_plan = true,
            },
        ))
    }

    /// Works out a plan, and changes nothing.
    fn draft(
        &self,
        me: LeaseId,
        search: bool,
        is_steady: bool,
        holders: Option<&BTreeMap<RowId, Vec<LeaseId>>>,
        now: Instant,
    ) -> Option<Draft> {
        let Giving { balancer, requested, failing, .. } = &self.giving;
        let own_row = |id: RowId| {
            let (row, running) = (self.rows.get(id)?, self.claims.running.get(&id)?);
            Some(OwnRow {
                id,
                profile: row.profile,
                weight: row.weight,
                busy: running.held.busy.load(Relaxed),
                came_failing: running.arrival == Arrival::Failing,
                failing: running.held.failures.load(Relaxed) > 0,
                holders: holders.and_then(|all| all.get(&id)).map_or(&[], Vec::as_slice),
                failed_on: self.health.failed_on(id),
            })
        };
        let members = balancer.members();
        // Earlier offers count against the batch, so that a slow recipient sets the pace.
        let open = members.iter().find(|member| member.lease == me)?.open_offers();
        let most = BATCH.saturating_sub(usize::try_from(open).unwrap_or(BATCH));
        let mut plan = Plan::new(View { me, members, census: self.rows.census() }, most)?;
        let mut draft = Draft::default();
        for (&id, &to) in requested.iter().take(BATCH) {
            own_row(id).into_iter().for_each(|row| plan.move_on_request(row, to));
        }
        for &id in failing.iter().filter(|id| !requested.contains_key(id)).take(BATCH) {
            if !own_row(id).is_some_and(|row| plan.try_elsewhere(row)) {
                draft.nowhere_to_go.push(id);
            }
        }
        if search && plan.offers.is_empty() && most > 0 {
            let movable = self.claims.running.iter().filter(|(id, running)| {
                let kind = self.rules.kinds.get(&running.held.kind);
                running.can_be_offered()
                    && running.arrival != Arrival::Moved
                    && self.health.failed_on(**id).is_empty()
                    && kind.is_some_and(|kind| !kind.pinned)
            });
            let only_reweighed = balancer.only_reweighed();
            let rows = movable.filter_map(|(&id, _)| own_row(id));
            plan.even_out(rows, &balancer.terms(&only_reweighed, now));
            draft.finding = Some(match (plan.offers.is_empty(), plan.held_back) {
                (true, false) => Finding::Nothing,
                _ if !is_steady => Finding::TooSoon,
                (true, true) => Finding::HeldBack,
                (false, _) => Finding::Offers,
            });
            if !is_steady {
                plan.offers.clear();
            }
        }
        Some(Draft { offers: plan.offers, ..draft })
    }

    /// Stops the instances whose offers the store has accepted.
    fn offered(&mut self, sent: &Offers, answer: Offered, now: Instant) {
        let Offered { accepted, members } = answer;
        if matches!(&self.mode, Mode::Active { lease, .. } if lease.id == sent.lease) {
            // With the same loads the next plan would be the same, so it waits for a listing.
            self.giving.should_plan = self.take_members(members, now);
            self.giving.members_may_be_old = true;
        }
        // If the loads had changed, the store did not look at the offers, and they are planned again.
        let Some(accepted) = accepted else { return };
        let accepted: BTreeSet<_> = accepted.into_iter().collect();
        for offer in &sent.offers {
            let id = offer.row;
            self.giving.failing.remove(&id);
            if offer.reason == StopReason::Moved {
                self.giving.requested.remove(&id);
            }
            if accepted.contains(&id) {
                self.stop_for_offer(id, offer.reason, now);
            }
        }
    }

    /// Only a request is reason to cut off a pass that will end by itself.
    pub(super) fn stop_for_offer(&mut self, id: RowId, reason: StopReason, now: Instant) {
        let kind =
            self.claims.running.get(&id).and_then(|own| self.rules.kinds.get(&own.held.kind));
        let must_end = reason == StopReason::Moved || kind.is_some_and(|kind| kind.long_running);
        self.stop(id, reason, must_end.then(|| now + self.rules.config.drain_timeout));
    }
}

impl Running {
    fn can_be_offered(&self) -> bool {
        !self.stopping && self.held.slot.is_some()
    }
}

/// A plan, with what the pool must note if it goes by it.
#[derive(Default)]
struct Draft {
    offers: Vec<Offer>,
    /// Failing rows that no other member can be asked to try.
    nowhere_to_go: Vec<RowId>,
    /// What the search for balance came to, if there was one.
    finding: Option<Finding>,
}
