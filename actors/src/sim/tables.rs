//! The tables, and the leases.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::Instant;

use super::fence::Lock;
use super::limits::LimitTables;
use super::listing::Change;
use super::mail::MailTables;
use super::offers::OpenedOffer;
use super::{Entry, Holding, Step};
use crate::model::{
    Details, LeaseId, MANAGER_KIND, MoveTo, Row, RowId, Token, has_labels, in_chain,
};
use crate::store::{Arrival, Candidate, Grant, HealthNote, Notification, Offer, Record, Standing};

/// A row's kind and key.
pub(super) type Name = (Arc<str>, Arc<str>);

#[derive(Clone, Default)]
pub(super) struct Tables {
    pub(super) rows: BTreeMap<RowId, StoredRow>,
    pub(super) names: BTreeMap<Name, RowId>,
    pub(super) retired: BTreeMap<Name, StoredRow>,
    pub(super) on_demand: BTreeSet<String>,
    pub(super) leases: BTreeMap<LeaseId, StoredLease>,
    pub(super) claims: BTreeMap<Token, StoredClaim>,
    /// The claims on each name, whichever life of the row they were made on.
    pub(super) claims_on: BTreeMap<Name, BTreeSet<Token>>,
    /// By row and slot.
    pub(super) offers: BTreeMap<(RowId, u32), OpenedOffer>,
    /// The open fenced transactions, by id.
    pub(super) locks: BTreeMap<i64, Lock>,
    /// The sessions that hold their locks, by lease and number.
    pub(super) open_sessions: BTreeSet<(LeaseId, u64)>,
    /// How many stores have connected.
    pub(super) connections: u64,
    /// The most claims that one sweep frees.
    pub(super) sweep_limit: Option<usize>,
    pub(super) history: Vec<Entry>,
    /// A mark is the server's run and a length of this log.
    pub(super) log: Vec<Change>,
    pub(super) pruned: usize,
    pub(super) listeners: Vec<mpsc::UnboundedSender<Notification>>,
    /// When the last notification that may be skipped went out: to all, and to each lease.
    pub(super) notified: BTreeMap<Option<LeaseId>, Instant>,
    /// Whether the last notification to all was a `LoneChange`.
    pub(super) notified_of_lone_change: bool,
    /// How many claims have been freed.
    pub(super) freed: u64,
    pub(super) mail: MailTables,
    pub(super) limits: LimitTables,
    /// How many ids were issued. Like the clock that is their floor in SQL, it never goes back.
    pub(super) sequence: i64,
    /// Rises with each restore.
    pub(super) run: u64,
}

#[derive(Clone)]
pub(super) struct StoredRow {
    /// Without its details.
    pub(super) row: Row,
    pub(super) poll_rate: Duration,
    pub(super) config: Arc<str>,
    pub(super) reason: Option<String>,
    /// The mark just after the last wake, while it stands.
    pub(super) woken: Option<usize>,
    /// How many requested firings wait. No schedule runs on this store, so none is ever recorded.
    pub(super) fire_requests: u32,
    pub(super) slots: BTreeMap<u32, StoredSlot>,
}

#[derive(Clone)]
pub(super) struct StoredSlot {
    pub(super) record: Record,
    pub(super) failed_on: Vec<LeaseId>,
}

#[derive(Clone)]
pub(super) struct StoredLease {
    pub(super) candidate: Arc<Candidate>,
    pub(super) expires: Instant,
    pub(super) renewals: u64,
    /// It was given back or swept, and some of its claims are still to be freed.
    ended: bool,
    /// The number of its recorded session, or 0.
    pub(super) session: u64,
    pub(super) crash_grace: Option<Duration>,
    /// What the history says of the claims that a sweep frees.
    pub(super) expiry_step: Step,
    pub(super) draining: bool,
    /// An operator has asked for a drain, which by itself stops no claim.
    asked_to_drain: bool,
    pub(super) epoch: u32,
    /// Present while it has a place under the manager row. A lease that got its place later has a higher one.
    active_since: Option<i64>,
    pub(super) claims: BTreeSet<Token>,
    /// By kind, how many claims, releases and offers it has been part of.
    pub(super) changes: BTreeMap<Arc<str>, u64>,
    pub(super) health: HealthNote,
}

#[derive(Clone)]
pub(super) struct StoredClaim {
    pub(super) holding: Holding,
    pub(super) weight: u32,
    pub(super) arrival: Arrival,
    /// What a `Move` has asked for.
    pub(super) move_to: Option<MoveTo>,
    pub(super) offer: Option<Offer>,
    /// That of the last report with a record.
    pub(super) sequence: i64,
    /// The record of a claim that is on no slot, which nobody inherits.
    pub(super) record: Option<Record>,
}

impl StoredRow {
    pub(super) fn details(&self, move_to: Option<MoveTo>) -> Details {
        Details { poll_rate: self.poll_rate, config: self.config.clone(), move_to }
    }
}

impl StoredLease {
    pub(super) fn is_live(&self) -> bool {
        !self.ended && Instant::now() < self.expires
    }

    pub(super) fn is_draining(&self) -> bool {
        self.draining || self.asked_to_drain
    }

    pub(super) fn is_member(&self) -> bool {
        self.is_live() && !self.is_draining() && self.active_since.is_some()
    }

    pub(super) fn lists(&self, row: &Row) -> bool {
        self.candidate.kinds.iter().any(|kind| **kind == *row.kind)
            && in_chain(&self.candidate.scope, &row.scope)
    }

    pub(super) fn is_eligible(&self, row: &Row) -> bool {
        self.lists(row) && has_labels(&self.candidate.labels, &row.requires)
    }

    pub(super) fn count_change(&mut self, kind: &Arc<str>) {
        *self.changes.entry(kind.clone()).or_default() += 1;
    }
}

impl Tables {
    /// A lease id or a token, as large as those that Postgres derives from its clock.
    pub(super) fn next_id(&mut self) -> i64 {
        self.sequence += 1;
        1_800_000_000_000_000 + self.sequence
    }

    /// Row ids are larger still, and sparse.
    pub(super) fn next_row_id(&mut self) -> RowId {
        RowId(self.next_id() * 1024)
    }

    pub(super) fn live(&self, lease: LeaseId) -> Option<&StoredLease> {
        self.leases.get(&lease).filter(|lease| lease.is_live())
    }

    pub(super) fn join(&mut self, candidate: &Candidate) -> Grant {
        candidate.replaces.into_iter().for_each(|lost| self.drain(lost));
        let id = LeaseId(self.next_id());
        let lease = StoredLease {
            candidate: Arc::new(candidate.clone()),
            expires: Instant::now() + candidate.ttl,
            renewals: 0,
            ended: false,
            session: 0,
            crash_grace: None,
            expiry_step: Step::Expired,
            draining: false,
            asked_to_drain: false,
            epoch: 0,
            active_since: None,
            claims: BTreeSet::new(),
            changes: BTreeMap::new(),
            health: HealthNote::default(),
        };
        self.leases.insert(id, lease);
        self.store_on_demand_kinds();
        Grant { id, tag: format!("lease {}", id.0) }
    }

    pub(super) fn renew(&mut self, lease: LeaseId) -> bool {
        let now = Instant::now();
        let Some(lease) = self.leases.get_mut(&lease).filter(|lease| lease.is_live()) else {
            return false;
        };
        lease.expires = now + lease.candidate.ttl;
        lease.renewals += 1;
        true
    }

    pub(super) fn drain(&mut self, lease: LeaseId) {
        let Some(lease) = self.leases.get_mut(&lease) else { return };
        lease.active_since = None;
        if !std::mem::replace(&mut lease.draining, true) {
            self.announce(Change::Members);
        }
    }

    pub(super) fn ask_to_drain(&mut self, name: &str) {
        let named = self.leases.values_mut().filter(|l| l.is_live() && l.candidate.name == name);
        if named.map(|lease| lease.asked_to_drain = true).count() > 0 {
            self.announce(Change::Members);
        }
    }

    /// Frees up to `most` of a lease's claims, skipping those that are locked, and
    /// returns how many. The lease stays, ended, for as long as it has any left.
    pub(super) fn end(&mut self, id: LeaseId, step: Step, most: usize) -> usize {
        let Some(lease) = self.leases.get_mut(&id) else { return 0 };
        let tokens = Vec::from_iter(lease.claims.iter().copied());
        if !std::mem::replace(&mut lease.ended, true) {
            self.announce(Change::Members);
            self.store_on_demand_kinds();
        }
        let unlocked: Vec<_> =
            tokens.iter().copied().filter(|&token| !self.is_locked(token)).take(most).collect();
        unlocked.iter().for_each(|&token| drop(self.free(token, step)));
        self.end_transactions(&tokens);
        if unlocked.len() == tokens.len() {
            self.leases.remove(&id);
        }
        unlocked.len()
    }

    /// Returns whether there was anything to sweep.
    pub(super) fn sweep(&mut self) -> bool {
        let over = self.leases.iter().filter(|(_, lease)| !lease.is_live());
        let over: Vec<_> = over.map(|(&id, _)| id).collect();
        let mut most = self.sweep_limit.unwrap_or(usize::MAX);
        for &id in &over {
            most -= self.end(id, self.leases[&id].expiry_step, most);
        }
        !over.is_empty()
    }

    /// Whether a lease is among the first that its scope's manager row has room for.
    fn has_manager_place(&self, lease: &StoredLease) -> bool {
        let scope = &lease.candidate.scope;
        let others = self.leases.values().filter(|one| !one.ended && one.candidate.scope == *scope);
        let own_turn = lease.active_since.unwrap_or(i64::MAX);
        let ahead = others.filter_map(|one| one.active_since).filter(|&at| at < own_turn).count();
        let row = self.find(MANAGER_KIND, scope).map(|id| &self.rows[&id].row);
        row.is_some_and(|row| !row.suspended && row.target.is_none_or(|n| n as usize > ahead))
    }

    pub(super) fn standing(&self, lease: LeaseId) -> Standing {
        match self.live(lease) {
            None => Standing::Expired,
            Some(lease) if lease.is_draining() => Standing::Draining,
            Some(lease) if lease.is_member() && self.has_manager_place(lease) => Standing::Managing,
            Some(_) => Standing::Unclaimed,
        }
    }

    pub(super) fn claim_manager(&mut self, id: LeaseId) -> Standing {
        if self.standing(id) == Standing::Unclaimed {
            self.create_manager_row(&self.leases[&id].candidate.scope.clone());
            let (has_place, now) = (self.has_manager_place(&self.leases[&id]), self.next_id());
            if let Some(lease) = self.leases.get_mut(&id).filter(|own| own.is_member() != has_place)
            {
                lease.active_since = has_place.then_some(now);
                self.announce(Change::Members);
            }
        }
        self.standing(id)
    }
}
