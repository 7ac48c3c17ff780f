//! Making, reading and freeing claims.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::time::Instant;

use super::listing::Change;
use super::tables::{StoredClaim, Tables};
use super::{Entry, Holding, Step};
use crate::model::{LeaseId, RowId, StopReason, Token};
use crate::store::{Arrival, Attempt, Claim, Past, Slots, TakenSlot};

/// A claim that a lease could make.
struct Opening {
    row: RowId,
    /// `None` if the row has no limit.
    slot: Option<u32>,
    /// How many claims the row has.
    holders: usize,
}

impl Tables {
    pub(super) fn honours(&self, token: Token) -> bool {
        self.claims.get(&token).is_some_and(|claim| self.rows.contains_key(&claim.holding.row))
    }

    /// The claims on a row, and on its earlier lives.
    pub(super) fn claims_by_name(&self, id: RowId) -> impl Iterator<Item = &StoredClaim> {
        let name = self.rows.get(&id).map(|row| (row.row.kind.clone(), row.row.key.clone()));
        let tokens = name.and_then(|name| self.claims_on.get(&name));
        tokens.into_iter().flatten().map(|token| &self.claims[token])
    }

    /// The claims on this life of a row.
    pub(super) fn claims_on_row(&self, row: RowId) -> impl Iterator<Item = &StoredClaim> {
        self.claims_by_name(row).filter(move |claim| claim.holding.row == row)
    }

    pub(super) fn claim_of(&self, lease: LeaseId, row: RowId) -> Option<&StoredClaim> {
        self.claims_on_row(row).find(|claim| claim.holding.lease == lease)
    }

    pub(super) fn read_slots(&self, rows: &[RowId], kinds: &[Arc<str>]) -> Slots {
        let taken = |&row: &RowId| {
            let claims = self.claims_on_row(row).map(move |claim| TakenSlot {
                row,
                slot: claim.holding.slot,
                holder: Some(claim.holding.lease),
                offered_to: claim.offer.map(|offer| offer.to),
            });
            let offers = self.offers.range((row, 0)..=(row, u32::MAX));
            claims.chain(offers.filter(|(_, offer)| offer.is_open()).map(
                move |(&(_, slot), offer)| TakenSlot {
                    row,
                    slot: Some(slot),
                    holder: None,
                    offered_to: Some(offer.to),
                },
            ))
        };
        let rows: BTreeSet<_> = rows.iter().copied().collect();
        let is_blocked = |&row: &RowId| self.claims_by_name(row).any(|own| own.holding.row != row);
        let loads = self.loads(|kind| kinds.iter().any(|asked| **asked == *kind));
        Slots::new(rows.iter().flat_map(taken), rows.iter().copied().filter(is_blocked), loads)
    }

    pub(super) fn claim(&mut self, attempt: &Attempt) -> Vec<Token> {
        let &Attempt { lease, epoch, .. } = attempt;
        if !self.live(lease).is_some_and(|own| !own.draining && own.epoch <= epoch) {
            return Vec::new();
        }
        if !self.leases[&lease].candidate.ceilings.is_empty() {
            self.reweigh_since(lease, &attempt.mark);
        }
        let (mut rooms, mut full, mut tokens) = (BTreeMap::new(), BTreeSet::new(), Vec::new());
        for pick in &attempt.picks {
            let mut free: Vec<_> =
                pick.rows.iter().filter_map(|&row| self.opening(row, lease)).collect();
            free.sort_by_key(|opening| opening.holders);
            for Opening { row: id, slot, .. } in free.into_iter().take(pick.count) {
                let row = &self.rows[&id].row;
                let room = rooms
                    .entry(row.kind.clone())
                    .or_insert_with(|| self.room_to_claim(lease, &row.kind));
                *room -= i128::from(row.weight);
                if *room < 0 {
                    full.insert(row.kind.clone());
                }
                if !full.contains(&row.kind) {
                    tokens.push(self.occupy(id, slot, lease));
                }
            }
        }
        let kinds = tokens.iter().map(|token| self.claims[token].holding.kind.clone()).collect();
        let mut asked = attempt.picks.iter().flat_map(|pick| &pick.rows);
        match (asked.next(), asked.next()) {
            _ if tokens.is_empty() => {}
            (Some(&only), None) => self.announce(Change::Claimed(only, kinds)),
            _ => self.announce(Change::Loads(kinds)),
        }
        tokens
    }

    fn opening(&self, id: RowId, lease: LeaseId) -> Option<Opening> {
        let row = &self.rows.get(&id)?.row;
        let claims: Vec<_> = self.claims_by_name(id).map(|claim| &claim.holding).collect();
        if row.suspended
            || !self.leases[&lease].is_eligible(row)
            || claims.iter().any(|claim| claim.lease == lease || claim.row != id)
            || row.target.is_some_and(|target| claims.len() >= target as usize)
        {
            return None;
        }
        let Some(target) = row.target else {
            return Some(Opening { row: id, slot: None, holders: claims.len() });
        };
        let free = (0..target).filter(|slot| claims.iter().all(|claim| claim.slot != Some(*slot)));
        let offered_to = |recipient| {
            free.clone().find(|&slot| self.open_offer(id, slot).map(|offer| offer.to) == recipient)
        };
        let slot = offered_to(Some(lease)).or_else(|| offered_to(None))?;
        Some(Opening { row: id, slot: Some(slot), holders: claims.len() })
    }

    fn occupy(&mut self, row: RowId, slot: Option<u32>, id: LeaseId) -> Token {
        let (token, row) = (Token(self.next_id()), self.rows[&row].row.clone());
        let arrival = match slot.and_then(|slot| self.offers.remove(&(row.id, slot))) {
            Some(offer) if offer.reason == StopReason::Failing => Arrival::Failing,
            Some(offer) if offer.reason == StopReason::Moved && offer.to == id => Arrival::Moved,
            _ => Arrival::Ordinary,
        };
        let lease = self.leases.get_mut(&id).expect("only a live lease claims");
        lease.claims.insert(token);
        lease.count_change(&row.kind);
        let holder = Arc::from(&*lease.candidate.name);
        let (kind, key) = (row.kind.clone(), row.key.clone());
        self.claims_on.entry((kind.clone(), key.clone())).or_default().insert(token);
        let holding = Holding { row: row.id, kind, key, slot, token, lease: id, holder };
        let claim = StoredClaim {
            holding: holding.clone(),
            weight: row.weight,
            arrival,
            move_to: None,
            offer: None,
            sequence: i64::MIN,
            record: None,
        };
        self.claims.insert(token, claim);
        let (step, terms) = (Step::Claimed(row.target), self.terms(id, row));
        self.history.push(Entry { at: Instant::now(), step, claim: holding, terms });
        token
    }

    /// `None` if the claim is gone. It has details only if its token is above `known`.
    pub(super) fn read_claim(&self, token: Token, known: Option<Token>) -> Option<Claim> {
        let (claim, now) = (self.claims.get(&token)?, Instant::now());
        let Holding { row, slot, .. } = &claim.holding;
        let stored = self.rows.get(row);
        let past = stored.zip(*slot).and_then(|(stored, slot)| stored.slots.get(&slot));
        let record = past.map(|past| &past.record).or(claim.record.as_ref());
        Some(Claim {
            row: *row,
            slot: *slot,
            token,
            weight: claim.weight,
            details: stored.filter(|_| Some(token) > known).map(|row| row.details(claim.move_to)),
            arrival: claim.arrival,
            failed_on: past.map_or(Vec::new(), |past| past.failed_on.clone()),
            offered: claim.offer.map(|offer| offer.reason),
            past: record.map_or(Past::default(), |record| Past {
                failures: record.failures,
                only_builds_failed: record.only_builds_failed,
                since_run: record.last_run.map(|at| now - at),
                retry_in: record.retry_at.filter(|&at| at > now).map(|at| at - now),
            }),
            woken: (stored.filter(|stored| stored.woken.is_some() || stored.fire_requests > 0))
                .map(|_| self.mark()),
            has_mail: *slot == Some(0) && self.has_mail(*row),
        })
    }

    pub(super) fn claims_of(&self, lease: LeaseId, known: Option<Token>) -> Vec<Claim> {
        let tokens = self.leases.get(&lease).into_iter().flat_map(|lease| &lease.claims);
        tokens.filter_map(|&token| self.read_claim(token, known)).collect()
    }

    pub(super) fn raise_epoch(&mut self, id: LeaseId, epoch: u32) {
        self.leases.entry(id).and_modify(|lease| lease.epoch = lease.epoch.max(epoch));
    }

    pub(super) fn release(&mut self, claims: &[(Token, StopReason)]) -> Vec<Token> {
        let mut locked = Vec::new();
        for &(token, reason) in claims {
            if self.is_locked(token) && self.claims.contains_key(&token) {
                locked.push(token);
            } else if let Some(claim) = self.free(token, Step::Released(reason)) {
                self.open_offer_of(&claim);
                if reason == StopReason::Failing {
                    self.note_failed_on(&claim.holding);
                }
            }
        }
        self.end_transactions(&locked);
        locked
    }

    /// Returns the claim, if it stood.
    pub(super) fn free(&mut self, token: Token, step: Step) -> Option<StoredClaim> {
        let claim = self.claims.remove(&token)?;
        let holding = claim.holding.clone();
        let name = (holding.kind.clone(), holding.key.clone());
        let row = self.names.get(&name).copied().unwrap_or(holding.row);
        self.announce(Change::Freed(row, [holding.kind.clone()].into()));
        self.freed += 1;
        self.end_tries(&holding, step);
        self.claims_on.entry(name).or_default().remove(&token);
        if let Some(lease) = self.leases.get_mut(&holding.lease)
            && lease.claims.remove(&token)
        {
            lease.count_change(&holding.kind);
        }
        self.history.push(Entry { at: Instant::now(), step, claim: holding, terms: None });
        Some(claim)
    }
}
