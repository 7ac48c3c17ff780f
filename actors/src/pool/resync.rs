//! Reading the lease's claims again, when the pool can no longer be sure of them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::Instant;

use super::calls::Call;
use super::state::{Action, Pool};
use crate::Lease;
use crate::instance::Order;
use crate::model::StopReason;
use crate::store::Claim;

impl Pool {
    /// `after_miss` says that a listing missed something.
    pub(super) fn resync_call(&self, lease: Arc<Lease>, after_miss: bool) -> Call {
        let (epoch, known) = (self.calls.epoch().saturating_add(1), self.claims.highest_token);
        Call::new(
            lease,
            async move |store, lease| store.resync(lease.id, epoch, known).await,
            move |pool, lease, answer, moment| match answer {
                Some(claims) => pool.adopt(claims, after_miss, &lease, moment.now),
                None if after_miss => pool.calls.resync_after_miss_failed(),
                None => {}
            },
        )
    }

    /// Believes the database about which claims the lease has, but never takes up a claim for the
    /// second time: one that was released, and that a restore has revived, is released again.
    fn adopt(&mut self, claims: Vec<Claim>, after_miss: bool, lease: &Arc<Lease>, now: Instant) {
        if after_miss {
            self.calls.resynced_after_miss();
        }
        let tokens: BTreeSet<_> = claims.iter().map(|claim| claim.token).collect();
        let lost = self.claims.running.iter().filter(|(_, running)| {
            running.held.lease.id == lease.id && !tokens.contains(&running.held.token)
        });
        for id in lost.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.stop(id, StopReason::ClaimLost, Some(now));
        }
        // Tokens rise, and no attempt is made between a failed one and its resync. So a claim
        // whose answer was lost is above every token that the pool has seen.
        let highest_seen = self.claims.highest_token;
        for claim in claims {
            let (id, token, offered) = (claim.row, claim.token, claim.offered);
            match self.claims.running.get(&id).filter(|running| running.held.token == token) {
                Some(running) => self.confirm(running.held.busy.load(Relaxed), claim, after_miss),
                None if Some(token) > highest_seen => self.start(claim, lease, now),
                None => {
                    self.backoff.forget(&mut self.rows, id);
                    self.outbox.release(id, token, StopReason::ClaimLost);
                    continue;
                }
            }
            // The answer to its offer was lost.
            offered.into_iter().for_each(|reason| self.stop_for_offer(id, reason, now));
        }
    }

    /// Catches up with what the database says of a claim that runs.
    fn confirm(&mut self, is_busy: bool, claim: Claim, after_miss: bool) {
        if self.rows.get(claim.row).is_some_and(|row| row.weight != claim.weight) {
            self.claims.to_reweigh.insert(claim.row);
        }
        // Unless news was missed, this mail has had its tick.
        if claim.has_mail {
            let order = if after_miss { Order::Mail(vec![None]) } else { Order::MailWaits };
            self.actions.push(Action::Order(claim.row, order));
        }
        // A wake request stays in the database until its tick has been reported. Skip it if that
        // tick is running or its report was not stored in time, or the row would tick twice.
        let is_answered = is_busy
            || self.outbox.has_report(claim.token)
            || self.meanwhile.reported.contains(&claim.token);
        if let Some(mark) = claim.woken.filter(|_| after_miss || !is_answered) {
            self.actions.push(Action::Order(claim.row, Order::Wake(mark)));
        }
    }
}
