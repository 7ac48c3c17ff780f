//! Shared limits, as `limits.sql` keeps them.

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::Instant;

use super::store::MemoryStore;
use super::tables::Tables;
use crate::Error;
use crate::model::{LeaseId, Terms};
use crate::store::{Borrowing, BudgetName, Demand, Lent, LimitNews, LimitStore, Notification};

#[derive(Clone, Default)]
pub(super) struct LimitTables {
    /// With the version of the rate.
    limits: BTreeMap<String, (Terms, i64)>,
    budgets: BTreeMap<BudgetName, StoredBudget>,
}

#[derive(Clone, Default)]
struct StoredBudget {
    rate_version: i64,
    next_turn_at: Option<Instant>,
    paused_until: Option<Instant>,
    shares: BTreeMap<i64, Share>,
}

#[derive(Clone, Copy)]
struct Share {
    last_call: i64,
    lease: Option<LeaseId>,
    places: u32,
    wanted: u32,
    /// It is kept while it is in line.
    rank: Option<u64>,
    seen_at: Instant,
}

fn seconds_until(time: Option<Instant>, now: Instant) -> f64 {
    time.map_or(f64::MIN, |time| (time - now).as_secs_f64() - (now - time).as_secs_f64())
}

fn after(now: Instant, seconds: f64) -> Instant {
    let span = Duration::from_secs_f64(seconds.abs());
    if seconds < 0.0 { now - span } else { now + span }
}

#[async_trait(?Send)]
impl LimitStore for MemoryStore {
    async fn borrow(&self, call: &Borrowing) -> Result<Vec<Option<Lent>>, Error> {
        let mut tables = self.db.tables();
        Ok(call.requests.iter().map(|(name, demand)| tables.lend(call, name, demand)).collect())
    }
}

impl Tables {
    /// Returns whether anything changed.
    pub(super) fn set_limit(&mut self, name: &str, terms: Option<Terms>) -> bool {
        let old = self.limits.limits.remove(name);
        if let Some(terms) = terms {
            let same_rate =
                old.filter(|(old, _)| (old.rate, old.burst) == (terms.rate, terms.burst));
            let version = same_rate.map_or_else(|| self.next_id(), |(_, version)| version);
            self.limits.limits.insert(name.into(), (terms, version));
        }
        let has_changed = old.map(|(old, _)| old) != terms;
        if has_changed {
            self.notify(Notification::Limit(LimitNews::Changed));
        }
        has_changed
    }

    fn lend(&mut self, call: &Borrowing, name: &BudgetName, demand: &Demand) -> Option<Lent> {
        let Some(&(terms, version)) = self.limits.limits.get(&*name.limit) else {
            let share = self.limits.budgets.get_mut(name)?.shares.get_mut(&call.borrower);
            let share = share.filter(|share| share.last_call < call.number)?;
            (share.places, share.wanted, share.last_call) = (0, 0, call.number);
            return None;
        };
        let (now, mut budget) =
            (Instant::now(), self.limits.budgets.get(name).cloned().unwrap_or_default());
        let share = budget.shares.remove(&call.borrower);
        if share.is_some_and(|share| share.last_call >= call.number) {
            return None;
        }
        let bytes = name.limit.bytes().chain([0]).chain(name.key.bytes());
        let address =
            bytes.fold(0_i64, |hash, byte| hash.wrapping_mul(257).wrapping_add(byte.into()));
        if demand.pause > 0.0 && budget.paused_until < Some(after(now, demand.pause)) {
            budget.paused_until = Some(after(now, demand.pause));
            self.notify(Notification::Limit(LimitNews::Paused(address)));
        }
        let resumes_in = seconds_until(budget.paused_until, now);
        let mut lent = Lent {
            address,
            at_once: terms.at_once,
            paused_for: resumes_in.max(0.0),
            ..Lent::default()
        };

        let (mut most, mut in_slice, mut usual_length) = (demand.waiting, 0, 0.0);
        if let Some((rate, per)) = terms.rate {
            let per = per.as_secs_f64();
            let slack = (per / 20.0).min((per / 50.0).max(0.05));
            lent.spacing = (per + slack) / f64::from(rate);
            let saved = f64::from(terms.burst) * lent.spacing;
            usual_length = slack * 0.7 + saved;
            (lent.rate_version, lent.turn_lasts) = (Some(version), usual_length.max(demand.margin));
            if std::mem::replace(&mut budget.rate_version, version) != version {
                budget.next_turn_at = budget.next_turn_at.min(Some(after(now, lent.spacing)));
            }
            let head_start = (slack * 0.3 + saved).min(lent.turn_lasts - demand.margin);
            lent.first_turn_in =
                seconds_until(budget.next_turn_at, now).max(resumes_in).max(-head_start);
            let begun = ((-lent.first_turn_in / lent.spacing).floor() + 1.0) as u32;
            in_slice = ((0.05 / lent.spacing) as u32).clamp(1, rate);
            most = match demand.turns_left {
                0 if demand.may_wait => begun.max(in_slice),
                0 => begun,
                left => left,
            };
        }
        if resumes_in > 0.0 {
            most = 0;
        }

        let mut served = demand.waiting;
        if let Some(at_once) = terms.at_once {
            let mut own = Share {
                last_call: call.number,
                lease: call.lease,
                places: demand.in_use + demand.idle_places,
                wanted: demand.waiting.min(most).saturating_sub(demand.idle_places),
                rank: share.filter(|share| share.wanted > 0).and_then(|share| share.rank),
                seen_at: now,
            };
            let is_live = call.lease.is_some_and(|lease| self.live(lease).is_some());
            let spare = if own.wanted > 0 { demand.spare_places } else { 0 };
            let rank = self.deal_places(
                &budget,
                if is_live { at_once } else { 0 },
                (call.borrower, own),
                spare,
                &mut lent,
            );
            own.places += lent.places;
            own.wanted = own.wanted.saturating_sub(lent.places)
                * u32::from(demand.may_wait && call.lease.is_some());
            own.rank = Some(rank + u64::from(lent.places));
            (lent.is_in_line, served) =
                (own.wanted > 0, served.min(lent.places + demand.idle_places));
            budget.shares.insert(call.borrower, own);
        }
        if terms.rate.is_some() && demand.turns_left == 0 && served > 0 {
            lent.turns = most.min(served.max(in_slice.min(demand.usual_turns)));
        }
        if lent.turns > 0 {
            let length = f64::from(lent.turns) * lent.spacing + lent.turn_lasts - usual_length;
            budget.next_turn_at = Some(after(now, lent.first_turn_in + length + 1e-6));
        }
        self.limits.budgets.insert(name.clone(), budget);
        Some(lent)
    }

    /// Returns the borrower's rank.
    fn deal_places(
        &mut self,
        budget: &StoredBudget,
        at_once: u32,
        mut own: (i64, Share),
        spare: u32,
        lent: &mut Lent,
    ) -> u64 {
        let is_live = |share: &Share| share.lease.is_some_and(|lease| self.live(lease).is_some());
        let others = || {
            budget
                .shares
                .iter()
                .map(|(&id, &share)| (id, share))
                .filter(|(_, share)| is_live(share))
        };
        let free = at_once
            .saturating_sub(own.1.places + others().map(|(_, share)| share.places).sum::<u32>());
        let waits =
            |share: &Share| share.wanted > 0 && share.seen_at.elapsed() < Duration::from_secs(2);
        let line = Vec::from_iter(others().filter(|(_, share)| waits(share)));
        lent.others_wait = !line.is_empty();
        if !lent.others_wait {
            lent.places = free.min(own.1.wanted + spare);
            return 0;
        }
        let ranks = || line.iter().filter_map(|(_, share)| share.rank);
        let furthest = ranks().min().unwrap_or(0) + 2 * u64::from(at_once) + line.len() as u64;
        let rank = own.1.rank.unwrap_or(ranks().max().unwrap_or(0) + 1).min(furthest);
        own.1.rank = Some(rank);
        let mut bids = Vec::from_iter(line.into_iter().chain([own]).flat_map(|(id, share)| {
            (1..=share.wanted.min(free))
                .map(move |nth| (share.places + nth, share.rank, id, share.lease))
        }));
        bids.sort();
        for (_, _, id, lease) in bids.into_iter().take(free as usize) {
            match lease.filter(|_| id != own.0) {
                Some(heir) => {
                    self.notify(Notification::Limit(LimitNews::Place(lent.address, heir)))
                }
                None => lent.places += 1,
            }
        }
        rank
    }
}
