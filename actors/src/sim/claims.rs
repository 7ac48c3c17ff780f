//! Making, reading and freeing claims.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::time::Instant;

use super::tables::{Change, StoredClaim, Tables};
use super::{Entry, Holding, Step};
use crate::pass::StopReason;
use crate::row::{MANAGER_KIND, Row, RowId, Token};
use crate::store::{Attempt, Claim, Granted, LeaseId, Past, Report, Standing};

/// A place on a row that a lease could take.
struct Vacancy {
    row: Row,
    slot: Option<u32>,
    holders: usize,
}

impl Tables {
    pub(super) fn honours(&self, token: Token) -> bool {
        self.claims.get(&token).is_some_and(|claim| self.rows.contains_key(&claim.holding.row))
    }

    pub(super) fn claim_manager(&mut self, id: LeaseId) -> Standing {
        self.sweep();
        let (Standing::Unclaimed, Some(lease)) = (self.standing(id), self.live(id)) else {
            return self.standing(id);
        };
        let (scope, surplus) = (lease.candidate.scope.clone(), lease.manager);
        let row = self.manager_row(&scope);
        let claims = self.claims_on.get(&(MANAGER_KIND.into(), scope.into())).into_iter().flatten();
        let revoked = claims.copied().filter(|&token| !self.honours(token));
        for token in revoked.chain(surplus).collect::<Vec<_>>() {
            self.free(token, Step::Released(StopReason::Standby));
        }
        if let Some(vacancy) = self.vacancy(row, id) {
            self.occupy(vacancy, id);
        }
        self.standing(id)
    }

    pub(super) fn claim(&mut self, attempt: &Attempt) -> Granted {
        let mut granted = Granted::default();
        if self.live(attempt.lease).is_none_or(|own| own.draining || attempt.epoch < own.epoch) {
            return granted;
        }
        let rows: BTreeSet<_> = attempt.rows.iter().collect();
        let overdue: BTreeSet<_> = attempt.overdue.iter().collect();
        let mut vacancies: Vec<_> =
            rows.into_iter().filter_map(|&row| self.vacancy(row, attempt.lease)).collect();
        vacancies.sort_by_key(|vacancy| (!overdue.contains(&vacancy.row.id), vacancy.holders));
        let mut room = attempt.room.clone();
        for vacancy in vacancies {
            if vacancy.slot.is_some() {
                let room = room.entry(vacancy.row.kind.clone()).or_default();
                if *room == 0 && !overdue.contains(&vacancy.row.id) {
                    granted.left.push(vacancy.row.id);
                    continue;
                }
                *room = room.saturating_sub(1);
            }
            let token = self.occupy(vacancy, attempt.lease);
            granted.claims.push(self.read_claim(token));
        }
        granted
    }

    fn vacancy(&self, id: RowId, lease: LeaseId) -> Option<Vacancy> {
        let row = self.rows.get(&id).map(|stored| &stored.row).filter(|row| !row.suspended)?;
        let tokens = self.claims_on.get(&(row.kind.clone(), row.key.clone()));
        let claims: Vec<_> =
            (tokens.into_iter().flatten()).map(|token| &self.claims[token].holding).collect();
        if claims.iter().any(|claim| claim.lease == lease || claim.row != id) {
            return None;
        }
        let is_free = |slot: &u32| claims.iter().all(|claim| claim.slot != Some(*slot));
        let slot = match row.target {
            Some(target) if claims.len() >= target as usize => return None,
            Some(target) => Some((0..target).find(is_free)?),
            None => None,
        };
        Some(Vacancy { row: row.clone(), slot, holders: claims.len() })
    }

    fn occupy(&mut self, Vacancy { row, slot, .. }: Vacancy, id: LeaseId) -> Token {
        let token = Token(self.next_id());
        let lease = self.leases.get_mut(&id).expect("only a live lease claims");
        match &*row.kind {
            MANAGER_KIND => lease.manager = Some(token),
            _ => drop(lease.claims.insert(token)),
        }
        let (holder, scope) = (Arc::from(&*lease.candidate.name), lease.candidate.scope.clone());
        self.claims_on.entry((row.kind.clone(), row.key.clone())).or_default().insert(token);
        let holding =
            Holding { row: row.id, kind: row.kind, key: row.key, slot, token, lease: id, holder };
        let step = Step::Claimed(row.target);
        self.history.push(Entry { at: Instant::now(), step, claim: holding.clone() });
        self.claims.insert(token, StoredClaim { holding, sequence: i64::MIN });
        self.announce(Change::Members(scope));
        token
    }

    fn read_claim(&self, token: Token) -> Claim {
        let (Holding { row, slot, .. }, now) = (&self.claims[&token].holding, Instant::now());
        let stored = self.rows.get(row);
        let record = stored.zip(*slot).and_then(|(stored, slot)| stored.slots.get(&slot));
        let past = record.map(|record| Past {
            failures: record.failures,
            since_run: record.last_run.map(|at| now - at),
            retry_in: record.retry_at.filter(|&at| at > now).map(|at| at - now),
        });
        let woken = stored.and_then(|stored| stored.woken).map(|_| self.mark());
        Claim { row: *row, slot: *slot, token, past: past.unwrap_or_default(), woken }
    }

    pub(super) fn claims_of(&self, lease: LeaseId) -> Vec<Claim> {
        let tokens = self.leases.get(&lease).into_iter().flat_map(|lease| &lease.claims);
        tokens.map(|&token| self.read_claim(token)).collect()
    }

    pub(super) fn resync(&mut self, id: LeaseId, epoch: u32) -> Vec<Claim> {
        self.leases.entry(id).and_modify(|lease| lease.epoch = lease.epoch.max(epoch));
        self.claims_of(id)
    }

    pub(super) fn report(&mut self, report: &Report) {
        let covered = report.woken.as_ref().and_then(|mark| self.position(mark));
        let claim = self.claims.get_mut(&report.token);
        let Some(claim) = claim.filter(|claim| claim.sequence < report.sequence) else { return };
        claim.sequence = report.sequence;
        let Some(stored) = self.rows.get_mut(&claim.holding.row) else { return };
        stored.woken.take_if(|at| Some(*at) <= covered);
        if let (Some(slot), Some(mut record)) = (claim.holding.slot, report.record.clone()) {
            if let Some(earlier) = stored.slots.remove(&slot) {
                record.error = record.error.or(earlier.error);
                record.last_run = record.last_run.or(earlier.last_run);
            }
            stored.slots.insert(slot, record);
        }
    }

    pub(super) fn release(&mut self, claims: &[(Token, StopReason)]) -> Vec<Token> {
        let mut locked = Vec::new();
        for &(token, reason) in claims {
            if self.locked.contains(&token) && self.claims.contains_key(&token) {
                locked.push(token);
            } else {
                self.free(token, Step::Released(reason));
            }
        }
        locked
    }

    pub(super) fn free(&mut self, token: Token, step: Step) {
        let Some(StoredClaim { holding, .. }) = self.claims.remove(&token) else { return };
        let name = (holding.kind.clone(), holding.key.clone());
        if let Some(&row) = self.names.get(&name) {
            self.announce(Change::Freed(row));
        }
        self.claims_on.entry(name).or_default().remove(&token);
        if let Some(lease) = self.leases.get_mut(&holding.lease) {
            lease.claims.remove(&token);
            lease.manager.take_if(|own| *own == token);
            let scope = lease.candidate.scope.clone();
            self.announce(Change::Members(scope));
        }
        self.history.push(Entry { at: Instant::now(), step, claim: holding });
    }
}
