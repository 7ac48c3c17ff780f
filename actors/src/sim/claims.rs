//! Making, reading and freeing claims.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::time::Instant;

use super::listing::Change;
use super::tables::{StoredClaim, Tables};
use super::{Entry, Holding, Step};
use crate::model::{LeaseId, MANAGER_KIND, RowId, StopReason, Token};
use crate::store::{Arrival, Attempt, Claim, Free, Past, Standing, Vacancy};

/// The places on a row that nobody has claimed, as one lease sees them.
struct Unclaimed {
    vacancy: Vacancy,
    /// The slot that the lease would get. `None` if the row has no limit, or if every free slot is
    /// offered to another.
    slot: Option<u32>,
    claims: usize,
}

impl Unclaimed {
    fn can_be_claimed(&self) -> bool {
        self.vacancy.offered || self.vacancy.open > 0
    }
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

    /// The holder of the row's highest claimed slot, if slot 0 has no claim.
    pub(super) fn next_for_first_slot(&self, row: RowId) -> Option<LeaseId> {
        let claims =
            || self.claims_by_name(row).map(|own| &own.holding).filter(|own| own.row == row);
        let highest = claims().max_by_key(|own| own.slot)?;
        claims().all(|own| own.slot > Some(0)).then_some(highest.lease)
    }

    pub(super) fn claim_of(&self, lease: LeaseId, row: RowId) -> Option<&StoredClaim> {
        self.claims_by_name(row).find(|own| (own.holding.lease, own.holding.row) == (lease, row))
    }

    pub(super) fn claim_manager(&mut self, id: LeaseId) -> Standing {
        let (Standing::Unclaimed, Some(lease)) = (self.standing(id), self.live(id)) else {
            return self.standing(id);
        };
        let (scope, surplus) = (lease.candidate.scope.clone(), lease.manager);
        let row = self.manager_row(&scope);
        let claims = self.claims_by_name(row).map(|claim| claim.holding.token);
        let revoked = claims.filter(|&token| !self.honours(token));
        for token in revoked.chain(surplus).collect::<Vec<_>>() {
            self.free(token, Step::Released(StopReason::Standby));
        }
        if let Some(unclaimed) = self.unclaimed(row, id) {
            self.occupy(row, unclaimed.slot, id);
            self.announce(Change::Members);
        }
        self.standing(id)
    }

    pub(super) fn find_free(&self, lease: LeaseId, epoch: u32, rows: &[RowId]) -> Free {
        let rows: BTreeSet<_> = rows.iter().collect();
        let may_claim = self.may_claim(lease, epoch);
        let is_blocked = |&row: &RowId| {
            may_claim && self.claims_by_name(row).any(|claim| claim.holding.row != row)
        };
        let blocked = rows.iter().map(|&&row| row).filter(is_blocked).collect();
        let unclaimed = rows.into_iter().filter_map(|&row| self.unclaimed_for(row, lease, epoch));
        let vacancies: Vec<_> = unclaimed.map(|unclaimed| unclaimed.vacancy).collect();
        let members = if vacancies.is_empty() { Vec::new() } else { self.members() };
        Free { may_claim, vacancies, blocked, members }
    }

    pub(super) fn claim(&mut self, attempt: &Attempt) -> Vec<Token> {
        let &Attempt { lease, epoch, .. } = attempt;
        if !self.may_claim(lease, epoch) {
            return Vec::new();
        }
        if !self.leases[&lease].candidate.ceilings.is_empty() {
            self.reweigh_since(lease, &attempt.mark);
        }
        let (mut rooms, mut full, mut tokens) = (BTreeMap::new(), BTreeSet::new(), Vec::new());
        for pick in &attempt.picks {
            let mut seen = BTreeSet::new();
            let mut free: Vec<_> = (pick.rows.iter().filter(|&&row| seen.insert(row)))
                .filter_map(|&row| self.unclaimed_for(row, lease, epoch))
                .filter(Unclaimed::can_be_claimed)
                .collect();
            free.sort_by_key(|unclaimed| unclaimed.claims);
            for Unclaimed { vacancy, slot, .. } in free.into_iter().take(pick.count) {
                let row = &self.rows[&vacancy.row].row;
                let room = rooms
                    .entry(row.kind.clone())
                    .or_insert_with(|| self.room_to_claim(lease, &row.kind));
                // An offer counts in the lease's load already.
                let offer =
                    slot.filter(|_| vacancy.offered).map(|slot| &self.offers[&(row.id, slot)]);
                *room += i128::from(offer.map_or(0, |offer| offer.weight));
                *room -= i128::from(row.weight);
                if *room < 0 {
                    full.insert(row.kind.clone());
                }
                if !full.contains(&row.kind) {
                    tokens.push(self.occupy(vacancy.row, slot, lease));
                }
            }
        }
        let mut asked = attempt.picks.iter().flat_map(|pick| &pick.rows);
        match (asked.next(), asked.next()) {
            _ if tokens.is_empty() => {}
            (Some(&only), None) => self.announce(Change::Claimed(only)),
            _ => self.announce(Change::Members),
        }
        tokens
    }

    fn may_claim(&self, lease: LeaseId, epoch: u32) -> bool {
        self.live(lease).is_some_and(|own| !own.draining && own.epoch <= epoch)
    }

    fn unclaimed_for(&self, id: RowId, lease: LeaseId, epoch: u32) -> Option<Unclaimed> {
        let row = &self.rows.get(&id)?.row;
        let allowed = self.may_claim(lease, epoch) && self.leases[&lease].is_eligible(row);
        allowed.then(|| self.unclaimed(id, lease))?
    }

    fn unclaimed(&self, id: RowId, lease: LeaseId) -> Option<Unclaimed> {
        let row = self.rows.get(&id).map(|stored| &stored.row).filter(|row| !row.suspended)?;
        let claims: Vec<_> = self.claims_by_name(id).map(|claim| &claim.holding).collect();
        if claims.iter().any(|claim| claim.lease == lease || claim.row != id) {
            return None;
        }
        let Some(target) = row.target else {
            let vacancy = Vacancy { row: id, holders: Vec::new(), open: 1, offered: false };
            return Some(Unclaimed { vacancy, slot: None, claims: claims.len() });
        };
        let unfilled = (target as usize).checked_sub(claims.len()).filter(|&slots| slots > 0)?;
        let free = (0..target).filter(|slot| claims.iter().all(|claim| claim.slot != Some(*slot)));
        let recipient = |slot: u32| self.open_offer(id, slot).map(|offer| offer.to);
        let (open, offered): (Vec<_>, Vec<_>) = free.partition(|&slot| recipient(slot).is_none());
        let own = offered.iter().copied().find(|&slot| recipient(slot) == Some(lease));
        let vacancy = Vacancy {
            row: id,
            holders: self.holders(id).into_iter().filter(|&holder| holder != lease).collect(),
            open: open.len().min(unfilled) as u32,
            offered: own.is_some(),
        };
        Some(Unclaimed { vacancy, slot: own.or(open.first().copied()), claims: claims.len() })
    }

    fn occupy(&mut self, row: RowId, slot: Option<u32>, id: LeaseId) -> Token {
        let (token, row) = (Token(self.next_id()), self.rows[&row].row.clone());
        let arrival = match slot.and_then(|slot| self.offers.remove(&(row.id, slot))) {
            Some(offer) if offer.reason == StopReason::Failing => Arrival::Failing,
            Some(offer) if offer.reason == StopReason::Moved && offer.to == id => Arrival::Moved,
            _ => Arrival::Ordinary,
        };
        let lease = self.leases.get_mut(&id).expect("only a live lease claims");
        if &*row.kind == MANAGER_KIND {
            lease.manager = Some(token);
        } else {
            lease.claims.insert(token);
            lease.count_change(&row.kind);
        }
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
        self.announce(Change::Freed(self.names.get(&name).copied().unwrap_or(holding.row)));
        self.freed += 1;
        self.claims_on.entry(name).or_default().remove(&token);
        if let Some(lease) = self.leases.get_mut(&holding.lease) {
            if lease.claims.remove(&token) {
                lease.count_change(&holding.kind);
            }
            lease.manager.take_if(|own| *own == token);
        }
        self.history.push(Entry { at: Instant::now(), step, claim: holding, terms: None });
        Some(claim)
    }
}
