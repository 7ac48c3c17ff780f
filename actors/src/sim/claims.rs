//! Making, reading and freeing claims.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::time::Instant;

use super::listing::Change;
use super::tables::{StoredClaim, Tables};
use super::{Entry, Holding, Step};
use crate::pass::StopReason;
use crate::row::{MANAGER_KIND, Row, RowId, Token};
use crate::store::{Attempt, Claim, LeaseId, Past, Report, Standing};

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

    /// The first statement of an attempt: the rows that are free, and whether any of them is worth
    /// a second.
    pub(super) fn find_free(&self, attempt: &Attempt) -> (Vec<RowId>, bool) {
        let vacancies = self.vacancies(attempt, &attempt.rows).unwrap_or_default();
        let has_room = |kind: &str| attempt.room.get(kind).is_some_and(|&room| room > 0);
        let any = vacancies.iter().any(|(urgent, vacancy)| *urgent || has_room(&vacancy.row.kind));
        (vacancies.iter().map(|(_, vacancy)| vacancy.row.id).collect(), any)
    }

    /// The second statement: claims those of `free` that still are. `None` if the lease may not.
    pub(super) fn claim(&mut self, attempt: &Attempt, free: &[RowId]) -> Option<Vec<Token>> {
        let mut vacancies = self.vacancies(attempt, free)?;
        vacancies.sort_by_key(|(urgent, vacancy)| (!urgent, vacancy.holders));
        let (mut room, mut tokens) = (attempt.room.clone(), Vec::new());
        for (urgent, vacancy) in vacancies {
            if vacancy.slot.is_some() {
                let room = room.entry(vacancy.row.kind.clone()).or_default();
                if *room == 0 && !urgent {
                    continue;
                }
                *room = room.saturating_sub(1);
            }
            tokens.push(self.occupy(vacancy, attempt.lease));
        }
        Some(tokens)
    }

    /// Each comes with whether it is taken even without room. `None` if the lease may not claim.
    fn vacancies(&self, attempt: &Attempt, rows: &[RowId]) -> Option<Vec<(bool, Vacancy)>> {
        self.live(attempt.lease).filter(|own| !own.draining && own.epoch <= attempt.epoch)?;
        let overdue: BTreeSet<_> = attempt.overdue.iter().collect();
        let rows: BTreeSet<_> = rows.iter().collect();
        let vacancies = rows.into_iter().filter_map(|&row| self.vacancy(row, attempt.lease));
        let is_urgent =
            |vacancy: &Vacancy| vacancy.slot.is_none() || overdue.contains(&vacancy.row.id);
        Some(vacancies.map(|vacancy| (is_urgent(&vacancy), vacancy)).collect())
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
        let holder = Arc::from(&*lease.candidate.name);
        if slot.is_some() || &*row.kind == MANAGER_KIND {
            self.announce(Change::Members);
        }
        self.claims_on.entry((row.kind.clone(), row.key.clone())).or_default().insert(token);
        let holding =
            Holding { row: row.id, kind: row.kind, key: row.key, slot, token, lease: id, holder };
        let step = Step::Claimed(row.target);
        self.history.push(Entry { at: Instant::now(), step, claim: holding.clone() });
        self.claims.insert(token, StoredClaim { holding, sequence: i64::MIN, record: None });
        token
    }

    /// `None` if the claim is gone.
    pub(super) fn read_claim(&self, token: Token) -> Option<Claim> {
        let (claim, now) = (self.claims.get(&token)?, Instant::now());
        let Holding { row, slot, .. } = &claim.holding;
        let stored = self.rows.get(row);
        let record = stored.zip(*slot).and_then(|(stored, slot)| stored.slots.get(&slot));
        let record = record.or(claim.record.as_ref());
        let past = record.map(|record| Past {
            failures: record.failures,
            since_run: record.last_run.map(|at| now - at),
            retry_in: record.retry_at.filter(|&at| at > now).map(|at| at - now),
        });
        let woken = stored.and_then(|stored| stored.woken).map(|_| self.mark());
        Some(Claim { row: *row, slot: *slot, token, past: past.unwrap_or_default(), woken })
    }

    pub(super) fn claims_of(&self, lease: LeaseId) -> Vec<Claim> {
        let tokens = self.leases.get(&lease).into_iter().flat_map(|lease| &lease.claims);
        tokens.filter_map(|&token| self.read_claim(token)).collect()
    }

    pub(super) fn raise_epoch(&mut self, id: LeaseId, epoch: u32) {
        self.leases.entry(id).and_modify(|lease| lease.epoch = lease.epoch.max(epoch));
    }

    pub(super) fn report(&mut self, report: &Report) {
        let covered = report.woken.as_ref().and_then(|mark| self.position(mark));
        let Some(claim) = self.claims.get_mut(&report.token) else { return };
        let Some(stored) = self.rows.get_mut(&claim.holding.row) else { return };
        stored.woken.take_if(|at| Some(*at) <= covered);
        let record = report.record.clone().filter(|_| claim.sequence < report.sequence);
        let Some(mut record) = record else { return };
        claim.sequence = report.sequence;
        let slot = claim.holding.slot;
        if let Some(earlier) = slot.map_or(claim.record.take(), |slot| stored.slots.remove(&slot)) {
            record.error = record.error.or(earlier.error);
            record.last_run = record.last_run.or(earlier.last_run);
        }
        match slot {
            Some(slot) => drop(stored.slots.insert(slot, record)),
            None => claim.record = Some(record),
        }
    }

    pub(super) fn release(&mut self, claims: &[(Token, StopReason)]) -> Vec<Token> {
        let mut locked = Vec::new();
        for &(token, reason) in claims {
            if self.is_locked(token) && self.claims.contains_key(&token) {
                locked.push(token);
            } else {
                self.free(token, Step::Released(reason));
            }
        }
        self.end_transactions(&locked);
        locked
    }

    pub(super) fn free(&mut self, token: Token, step: Step) {
        let Some(StoredClaim { holding, .. }) = self.claims.remove(&token) else { return };
        let name = (holding.kind.clone(), holding.key.clone());
        self.announce(Change::Freed(self.names.get(&name).copied()));
        self.claims_on.entry(name).or_default().remove(&token);
        if let Some(lease) = self.leases.get_mut(&holding.lease) {
            lease.claims.remove(&token);
            lease.manager.take_if(|own| *own == token);
        }
        self.history.push(Entry { at: Instant::now(), step, claim: holding });
    }
}
