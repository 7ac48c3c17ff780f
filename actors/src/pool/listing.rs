//! Brings the rows and the instances in line with a listing.

use std::sync::Arc;

use tokio::time::Instant;

use super::backoff::{Backoff, NextAttempt};
use super::calls::BATCH;
use super::state::{Action, Mode, Moment, Pool, objection};
use crate::Lease;
use crate::instance::Order;
use crate::model::{Row, RowId, StopReason, has_labels};
use crate::planner::Profile;
use crate::store::{Listing, Mark};

impl Pool {
    /// Touches only the rows that the listing names, so an idle reconcile costs the same at any size.
    pub(super) fn take_listing(&mut self, lease: Arc<Lease>, listing: Listing, moment: Moment<'_>) {
        let Listing {
            mark,
            missed,
            rows,
            changed,
            freed,
            freed_count,
            claimed,
            woken,
            mailed,
            mut asks,
            members,
            loads,
            ..
        } = listing;
        let now = moment.now;
        self.set_mode(Mode::Active { lease, mark: mark.clone() });

        let mut listed: Vec<_> = rows.iter().map(|row| row.id).collect();
        listed.sort_unstable();
        let mut gone = match missed {
            true => self.rows.iter().map(|(id, _)| id).collect(),
            false => changed.clone(),
        };
        gone.retain(|id| listed.binary_search(id).is_err());
        gone.into_iter().for_each(|id| self.drop_row(id, StopReason::Removed, now));
        let labels = &self.rules.labels;
        let eligible = rows.iter().filter(|row| has_labels(labels, &row.requires));
        self.rows.make_room(eligible.map(|row| row.id));
        rows.into_iter().for_each(|row| self.take_row(row, now));
        self.reweigh_dropped_rows(&changed, missed);

        changed.into_iter().for_each(|id| self.backoff.hasten(&self.rows, id));
        for id in freed {
            self.backoff.freed(&self.rows, id);
            self.check_first_slot_later(id, now);
        }
        if missed {
            self.check_all_first_slots_later(now);
            self.backoff.hasten_all(&self.rows);
            self.missed();
        }
        claimed.into_iter().for_each(|id| self.taken_by_another(id, moment));
        if !self.counts.take(freed_count, now) {
            self.backoff.look_all_up();
            self.meanwhile.counts_disagreed = self.calls.is_calling();
        }
        woken.into_iter().for_each(|id| self.wake(id, &mark));
        for of_row in mailed.chunk_by(|one, next| one.0 == next.0) {
            let listed = |&(row, id): &(_, Option<_>)| asks.by_id.remove(&(row, id?));
            let news = match of_row.iter().map(listed).collect() {
                // Older mail may be waiting, whose news was missed.
                _ if self.calls.lacks_news() => Order::Mail(vec![None]),
                Some(all) => Order::Asks(all, asks.read_at),
                None => Order::Mail(of_row.iter().map(|&(_, mail)| mail).collect()),
            };
            self.announce_mail(of_row[0].0, news);
        }
        let loads_changed = match members {
            Some(members) => self.take_members(members, now),
            None => !loads.is_empty() && self.take_loads(&loads, now),
        };
        if loads_changed {
            self.backoff.hasten_left(BATCH);
        }
    }

    /// A row with one slot that was left to another replica is filled now, and needs no second look-up.
    fn taken_by_another(&mut self, id: RowId, moment: Moment<'_>) {
        let has_one_slot = self.rows.get(id).is_some_and(|row| row.profile.target == Some(1));
        if has_one_slot && self.backoff.is_left(&self.rows, id) {
            self.decline(id, NextAttempt::ByCounts, moment);
        }
    }

    /// Forgets a row that this replica may no longer run.
    fn drop_row(&mut self, id: RowId, reason: StopReason, now: Instant) {
        if self.rows.get(id).is_some() {
            self.backoff.forget(&mut self.rows, id);
            self.rows.remove(id);
            self.claims.refused.remove(&id);
            self.stop(id, reason, Some(now + self.rules.config.drain_timeout));
        }
    }

    /// A row that this replica may no longer run counts against its ceiling until it has stopped,
    /// and the pool cannot see whether its weight has changed.
    fn reweigh_dropped_rows(&mut self, changed: &[RowId], missed: bool) {
        if self.rules.kinds.values().all(|kind| kind.max_weight.is_none()) {
            return;
        }
        let running = self.claims.running.keys().take_while(|_| missed);
        let is_dropped = |&id: &RowId| self.has_claim_on(id) && self.rows.get(id).is_none();
        let dropped: Vec<_> = changed.iter().chain(running).copied().filter(is_dropped).collect();
        self.claims.to_reweigh.extend(dropped);
    }

    fn take_row(&mut self, row: Row, now: Instant) {
        let Row { id, version, kind, key, scope, requires, weight, target, suspended, details } =
            row;
        if !has_labels(&self.rules.labels, &requires) {
            return self.drop_row(id, StopReason::Ineligible, now);
        }
        let Some((kind, _)) = self.rules.kinds.get_key_value(&kind) else { return };
        let profile = Profile { kind: kind.clone(), scope, requires, target, suspended };
        let running = self.claims.running.get(&id);
        let objection = running.map(|running| objection(&profile, running.held.slot));

        let known = self.rows.get(id);
        let same_profile = known.is_some_and(|known| **known.profile == profile);
        if !(same_profile && known.is_some_and(|known| (known.key, known.weight) == (&key, weight)))
        {
            if running.is_some() || self.outbox.is_releasing(id) {
                self.claims.to_reweigh.insert(id);
                self.giving.balancer.own_row_changed(&profile.kind, same_profile);
            }
            self.claims.refused.remove(&id);
        }
        self.rows.set(id, &key, profile, weight, version);
        match (objection, details) {
            (Some(Some(reason)), _) => {
                self.stop(id, reason, Some(now + self.rules.config.drain_timeout));
            }
            (Some(None), Some(details)) => {
                self.giving.note_move_request(id, &details);
                self.actions.push(Action::Order(id, Order::Update(details)));
            }
            (Some(None), None) => {}
            (None, details) => {
                self.wait_for_if_wanted(id);
                match details.filter(|_| self.calls.is_calling()) {
                    Some(details) => self.meanwhile.details.insert(id, details),
                    // Any that an earlier listing brought are older than this change.
                    None => self.meanwhile.details.remove(&id),
                };
            }
        }
    }

    fn announce_mail(&mut self, id: RowId, news: Order) {
        match self.claims.running.get(&id).map(|running| running.held.slot) {
            Some(Some(0)) => self.actions.push(Action::Order(id, news)),
            None if self.calls.is_calling() && Backoff::is_waiting(&self.rows, id) => {
                self.meanwhile.mailed.insert(id);
            }
            _ => {}
        }
    }

    fn wake(&mut self, id: RowId, mark: &Mark) {
        if self.claims.running.contains_key(&id) {
            self.actions.push(Action::Order(id, Order::Wake(mark.clone())));
        } else if self.calls.is_calling() && Backoff::is_waiting(&self.rows, id) {
            self.meanwhile.wakes.insert(id, mark.clone());
        }
    }
}
