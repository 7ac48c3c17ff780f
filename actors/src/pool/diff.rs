//! Brings the instances in line with what the database says: its listing, and its claims.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use actix::prelude::*;
use tokio::time::Instant;

use super::{Held, PoolActor};
use crate::instance::{InstanceActor, Order};
use crate::pass::{Hold, StopReason};
use crate::row::{Row, RowId};
use crate::store::{Claim, Listing};
use crate::{Event, Lease};

/// Why an instance on `slot` must not run `row`, if so.
fn objection(row: Option<&Row>, slot: Option<u32>) -> Option<StopReason> {
    match row {
        None => Some(StopReason::Removed),
        Some(row) if row.suspended => Some(StopReason::Suspended),
        Some(row) if !row.allows(slot) => Some(StopReason::Surplus),
        Some(_) => None,
    }
}

impl PoolActor {
    /// Touches only the rows that the listing names, so an idle reconcile costs the same at any size.
    pub(super) fn take_in(&mut self, listing: Listing) {
        let Listing { mark, missed, complete, rows, changed, freed, woken, members, .. } = listing;
        let listed: BTreeSet<_> = rows.iter().map(|row| row.id).collect();
        let unlisted = |id: &&RowId| !listed.contains(id);
        let gone: Vec<_> = match complete {
            true => self.rows.keys().filter(unlisted).copied().collect(),
            false => changed.iter().filter(unlisted).copied().collect(),
        };
        let shares_changed = members.is_some() || !gone.is_empty() || !rows.is_empty();
        gone.into_iter().for_each(|id| self.set_row(id, None));
        rows.into_iter().for_each(|row| self.set_row(row.id, Some(row)));

        changed.into_iter().for_each(|id| self.backoff.hasten(id));
        freed.into_iter().for_each(|id| self.backoff.freed(id));
        if missed {
            self.backoff.hasten_all();
            self.line.resync_at_once();
        } else if complete {
            self.line.resync();
        }
        for id in woken {
            if let Some(held) = self.held.get(&id) {
                held.instance.do_send(Order::Wake(mark.clone()));
            } else if self.line.is_busy() && self.backoff.contains(id) {
                self.early_wakes.insert(id, mark.clone());
            }
        }
        if shares_changed {
            self.balance(members, Instant::now());
        }
    }

    fn set_row(&mut self, id: RowId, row: Option<Row>) {
        if self.rows.get(&id) == row.as_ref() {
            return;
        }
        self.refused.remove(&id);
        if let Some(old) = self.rows.remove(&id).filter(Row::is_wanted)
            && let Some(tally) = self.kinds.get_mut(&old.kind)
        {
            tally.wanted -= 1;
            old.target.into_iter().for_each(|target| tally.demand.remove(target));
        }
        if let Some(mut row) = row
            && let Some(tally) = self.kinds.get_mut(&row.kind)
        {
            if row.is_wanted() {
                tally.wanted += 1;
                row.target.into_iter().for_each(|target| tally.demand.add(target));
            }
            row.kind = tally.kind.options.name.clone();
            self.rows.insert(id, row);
        }
        let row = self.rows.get(&id);
        match self.held.get(&id).map(|held| (held, objection(row, held.hold.slot))) {
            Some((_, Some(reason))) => self.stop(id, reason, self.usual_deadline()),
            Some((held, None)) => {
                row.into_iter().for_each(|row| held.instance.do_send(Order::Update(row.clone())))
            }
            None => self.consider(id),
        }
    }

    /// Puts a row that is not held among those to claim, or takes it out.
    pub(super) fn consider(&mut self, id: RowId) {
        let taken = self.held.contains_key(&id) || self.outbox.is_releasing(id);
        if !taken && self.rows.get(&id).is_some_and(Row::is_wanted) {
            self.backoff.add(id);
        } else {
            self.backoff.forget(id);
        }
    }

    /// Starts the instance for a claim, or releases the claim if things have changed meanwhile.
    pub(super) fn accept(&mut self, mut claim: Claim, lease: &Arc<Lease>, ctx: &mut Context<Self>) {
        let id = claim.row;
        self.highest_token = self.highest_token.max(Some(claim.token));
        self.backoff.forget(id);
        let row = self.rows.get(&id);
        let current = self.lease.as_ref().is_some_and(|own| own.id == lease.id);
        let taken = self.held.contains_key(&id) || self.outbox.is_releasing(id);
        let refusal = (self.paused)
            .or((!current).then_some(StopReason::LeaseLost))
            .or(taken.then_some(StopReason::ClaimLost))
            .or(objection(row, claim.slot));
        let tally = row.and_then(|row| self.kinds.get_mut(&row.kind));
        let (None, Some(row), Some(tally)) = (refusal, row, tally) else {
            if refusal == Some(StopReason::Surplus) {
                self.refused.insert(id);
            }
            return self.outbox.release(id, claim.token, refusal.unwrap_or(StopReason::Removed));
        };

        tally.instances += 1;
        tally.slots += u64::from(claim.slot.is_some());
        tally.kind.metrics.won.increment(1);
        self.claims_won += 1;
        let (kind, key, token) = (&*row.kind, &*row.key, claim.token.0);
        tracing::debug!(kind, key, token, "claimed");
        self.replica.emit(|| Event::Claimed { kind: kind.into(), key: key.into(), token });

        claim.woken = self.early_wakes.remove(&id).or(claim.woken);
        let hold = Arc::new(Hold::new(row, &claim, lease.clone()));
        let (replica, kind) = (self.replica.clone(), tally.kind.clone());
        let instance = InstanceActor::new(replica, kind, ctx.address(), row, claim, hold.clone());
        self.held.insert(id, Held { hold, instance: instance.start(), stopping: false });
    }

    /// Believes the database about which claims the lease has, but never takes up a claim for the
    /// second time: one that was released, and that a restore has revived, is released again.
    pub(super) fn adopt(
        &mut self,
        claims: Vec<Claim>,
        missed_wakes: bool,
        lease: &Arc<Lease>,
        ctx: &mut Context<Self>,
    ) {
        let tokens: BTreeSet<_> = claims.iter().map(|claim| claim.token).collect();
        let void =
            |held: &Held| held.hold.lease.id == lease.id && !tokens.contains(&held.hold.token);
        let lost: Vec<_> =
            self.held.iter().filter(|(_, held)| void(held)).map(|(&id, _)| id).collect();
        for id in lost {
            self.stop(id, StopReason::ClaimLost, Some(Instant::now()));
        }
        // Tokens rise, and no attempt is made between a failed one and its resync. So a claim
        // whose answer was lost is above every token that the pool has seen.
        let highest_seen = self.highest_token;
        for claim in claims {
            let held = self.held.get(&claim.row).filter(|held| held.hold.token == claim.token);
            let Some(held) = held else {
                if Some(claim.token) > highest_seen {
                    self.accept(claim, lease, ctx);
                } else {
                    self.backoff.forget(claim.row);
                    self.outbox.release(claim.row, claim.token, StopReason::ClaimLost);
                }
                continue;
            };
            // A wake request stays in the database until its tick has been reported. Skip it if that
            // tick is running or its report was not stored in time, or the row would tick twice.
            let in_hand = held.hold.busy.load(Relaxed)
                || self.outbox.has_report(claim.token)
                || self.reported_meanwhile.contains(&claim.token);
            if let Some(mark) = claim.woken.filter(|_| missed_wakes || !in_hand) {
                held.instance.do_send(Order::Wake(mark));
            }
        }
    }
}
