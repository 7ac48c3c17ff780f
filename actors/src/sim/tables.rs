//! The tables, the leases, and the change log with the listing that reads it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::sync::mpsc;
use tokio::time::Instant;

use super::{Entry, Holding, Step};
use crate::pass::StopReason;
use crate::row::{Row, RowId, Token};
use crate::store::{Candidate, Grant, LeaseId, Listing, Mark, Member, Record, Request, Standing};

/// A row's kind and key.
pub(super) type Name = (Arc<str>, Arc<str>);

#[derive(Clone, Default)]
pub(super) struct Tables {
    pub(super) rows: BTreeMap<RowId, StoredRow>,
    pub(super) names: BTreeMap<Name, RowId>,
    pub(super) leases: BTreeMap<LeaseId, StoredLease>,
    pub(super) claims: BTreeMap<Token, StoredClaim>,
    /// The claims on each name, whichever life of the row they were made on.
    pub(super) claims_on: BTreeMap<Name, BTreeSet<Token>>,
    pub(super) locked: BTreeSet<Token>,
    pub(super) history: Vec<Entry>,
    /// A [`Mark`] is the server's run and a length of this log.
    pub(super) log: Vec<Change>,
    pub(super) pruned: usize,
    pub(super) listeners: Vec<mpsc::Sender<()>>,
    /// How many ids were issued. Like the clock that is their floor in SQL, it never goes back.
    pub(super) sequence: i64,
    /// Rises with each restore.
    pub(super) run: u64,
}

#[derive(Clone)]
pub(super) struct StoredRow {
    pub(super) row: Row,
    pub(super) scope: String,
    pub(super) reason: Option<String>,
    /// The mark just after the last wake, while it stands.
    pub(super) woken: Option<usize>,
    pub(super) slots: BTreeMap<u32, Record>,
}

#[derive(Clone)]
pub(super) struct StoredLease {
    pub(super) candidate: Candidate,
    pub(super) expires: Instant,
    pub(super) renewals: u64,
    pub(super) draining: bool,
    pub(super) epoch: u32,
    pub(super) manager: Option<Token>,
    pub(super) claims: BTreeSet<Token>,
}

#[derive(Clone)]
pub(super) struct StoredClaim {
    pub(super) holding: Holding,
    /// That of the last report.
    pub(super) sequence: i64,
}

#[derive(Clone)]
pub(super) enum Change {
    Row(RowId),
    Freed(RowId),
    Woken(RowId),
    /// The members of this scope, or their claims.
    Members(String),
}

fn is_at_or_above(upper: &str, lower: &str) -> bool {
    let below = |rest: &str| rest.is_empty() || rest.starts_with('/');
    upper.is_empty() || lower.strip_prefix(upper).is_some_and(below)
}

impl StoredLease {
    fn lists(&self, stored: &StoredRow) -> bool {
        let Candidate { scope, kinds, .. } = &self.candidate;
        kinds.iter().any(|kind| **kind == *stored.row.kind)
            && (is_at_or_above(scope, &stored.scope) || is_at_or_above(&stored.scope, scope))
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

    pub(super) fn mark(&self) -> Mark {
        Mark(format!("{}:{}", self.run, self.log.len()).into())
    }

    /// Where in the log a mark is, unless it is from an earlier run.
    pub(super) fn position(&self, mark: &Mark) -> Option<usize> {
        mark.0.strip_prefix(&format!("{}:", self.run))?.parse().ok()
    }

    pub(super) fn announce(&mut self, change: Change) {
        self.log.push(change);
        self.listeners.retain(|listener| listener.try_send(()).is_ok() || !listener.is_closed());
    }

    pub(super) fn live(&self, lease: LeaseId) -> Option<&StoredLease> {
        self.leases.get(&lease).filter(|lease| Instant::now() < lease.expires)
    }

    pub(super) fn join(&mut self, candidate: &Candidate) -> Grant {
        candidate.replaces.into_iter().for_each(|lost| self.drain(lost));
        let id = LeaseId(self.next_id());
        let lease = StoredLease {
            candidate: candidate.clone(),
            expires: Instant::now() + candidate.ttl,
            renewals: 0,
            draining: false,
            epoch: 0,
            manager: None,
            claims: BTreeSet::new(),
        };
        self.leases.insert(id, lease);
        Grant { id, tag: format!("lease {}", id.0) }
    }

    pub(super) fn renew(&mut self, lease: LeaseId) -> bool {
        let now = Instant::now();
        let Some(lease) = self.leases.get_mut(&lease).filter(|lease| now < lease.expires) else {
            return false;
        };
        lease.expires = now + lease.candidate.ttl;
        lease.renewals += 1;
        true
    }

    pub(super) fn drain(&mut self, lease: LeaseId) {
        let Some(lease) = self.leases.get_mut(&lease) else { return };
        lease.draining = true;
        if let Some(token) = lease.manager {
            self.free(token, Step::Released(StopReason::Drain));
        }
    }

    pub(super) fn end(&mut self, id: LeaseId, step: Step) {
        let Some(lease) = self.leases.get(&id) else { return };
        let tokens: Vec<_> = lease.claims.iter().copied().chain(lease.manager).collect();
        tokens.into_iter().for_each(|token| self.free(token, step));
        self.leases.remove(&id);
    }

    pub(super) fn sweep(&mut self) {
        let expired = self.leases.keys().copied().filter(|&id| self.live(id).is_none());
        for id in expired.collect::<Vec<_>>() {
            self.end(id, Step::Expired);
        }
    }

    pub(super) fn standing(&self, lease: LeaseId) -> Standing {
        let is_within_target = |token: Token| {
            let Holding { row, slot, .. } = &self.claims[&token].holding;
            self.rows
                .get(row)
                .is_some_and(|stored| !stored.row.suspended && stored.row.allows(*slot))
        };
        match self.live(lease) {
            None => Standing::Expired,
            Some(lease) if lease.draining => Standing::Draining,
            Some(lease) if lease.manager.is_some_and(is_within_target) => Standing::Managing,
            Some(_) => Standing::Unclaimed,
        }
    }

    pub(super) fn reconcile(&mut self, request: &Request) -> Listing {
        self.sweep();
        let lease = self.live(request.lease);
        let since = request.since.as_ref().and_then(|mark| self.position(mark));
        let news = since.filter(|&since| since >= self.pruned).and_then(|at| self.log.get(at..));
        let complete = news.is_none() || request.all_rows;
        let mut members = complete || request.members;
        let [mut changed, mut freed, mut woken] = [const { BTreeSet::new() }; 3];
        for change in news.unwrap_or_default() {
            match change {
                Change::Row(row) => drop(changed.insert(*row)),
                Change::Freed(row) => drop(freed.insert(*row)),
                Change::Woken(row) => drop(woken.insert(*row)),
                Change::Members(scope) => {
                    members |= lease.is_some_and(|lease| lease.candidate.scope == *scope);
                }
            }
        }
        let candidates: Vec<_> = match complete {
            true => self.rows.values().collect(),
            false => changed.iter().filter_map(|id| self.rows.get(id)).collect(),
        };
        let listed = candidates.into_iter().filter(|row| lease.is_some_and(|own| own.lists(row)));
        Listing {
            mark: self.mark(),
            standing: self.standing(request.lease),
            missed: news.is_none(),
            complete,
            rows: listed.map(|stored| stored.row.clone()).collect(),
            changed: changed.into_iter().collect(),
            freed: freed.into_iter().collect(),
            woken: woken.into_iter().collect(),
            members: lease.filter(|_| members).map(|lease| self.members(&lease.candidate.scope)),
        }
    }

    fn members(&self, scope: &str) -> Vec<Member> {
        let member = |(&id, lease): (&LeaseId, &StoredLease)| {
            let mut held = BTreeMap::<&str, u64>::new();
            let claims = lease.claims.iter().map(|token| &self.claims[token].holding);
            for claim in claims.filter(|claim| claim.slot.is_some()) {
                *held.entry(&claim.kind).or_default() += 1;
            }
            Member {
                lease: id,
                renewals: lease.renewals,
                kinds: lease.candidate.kinds.clone(),
                pinned: lease.candidate.pinned.clone(),
                held: held.into_iter().map(|(kind, slots)| (kind.to_owned(), slots)).collect(),
            }
        };
        let manages =
            |lease: &StoredLease| lease.manager.is_some() && lease.candidate.scope == scope;
        self.leases.iter().filter(|(_, lease)| manages(lease)).map(member).collect()
    }
}
