//! The change log, and the listing that reads it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::tables::{StoredLease, StoredRow, Tables};
use crate::row::{Row, RowId};
use crate::store::{Candidate, LeaseId, Listing, Mark, Member, Request};

/// No notification goes out this soon after another, except for freed claims.
const NOTIFY_GAP: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub(super) enum Change {
    Row(RowId),
    /// A claim was freed. It names the row's present life, if there is one.
    Freed(Option<RowId>),
    Woken(RowId),
    /// The members of some scope, or the slots that they hold.
    Members,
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
    pub(super) fn mark(&self) -> Mark {
        Mark(format!("{}:{}", self.run, self.log.len()).into())
    }

    /// Where in the log a mark is, unless it is from an earlier run.
    pub(super) fn position(&self, mark: &Mark) -> Option<usize> {
        mark.0.strip_prefix(&format!("{}:", self.run))?.parse().ok()
    }

    pub(super) fn announce(&mut self, change: Change) {
        let now = Instant::now();
        if matches!(change, Change::Freed(_))
            || self.notified.is_none_or(|at| at + NOTIFY_GAP <= now)
        {
            self.notified = Some(now);
            self.listeners
                .retain(|listener| listener.try_send(()).is_ok() || !listener.is_closed());
        }
        self.log.push(change);
    }

    /// A listing without its rows, which a later statement reads.
    pub(super) fn look(&self, request: &Request) -> Listing {
        let since = request.since.as_ref().and_then(|mark| self.position(mark));
        let news = since.filter(|&since| since >= self.pruned).and_then(|at| self.log.get(at..));
        let complete = news.is_none() || request.all_rows;
        let mut members = complete || request.members;
        let [mut changed, mut freed, mut woken] = [const { BTreeSet::new() }; 3];
        for change in news.unwrap_or_default() {
            match *change {
                Change::Row(row) => drop(changed.insert(row)),
                Change::Freed(row) => freed.extend(row),
                Change::Woken(row) => drop(woken.insert(row)),
                Change::Members => {}
            }
            members |= matches!(change, Change::Freed(_) | Change::Members);
        }
        Listing {
            mark: self.mark(),
            standing: self.standing(request.lease),
            missed: news.is_none(),
            complete,
            rows: Vec::new(),
            changed: changed.into_iter().collect(),
            freed: freed.into_iter().collect(),
            woken: woken.into_iter().collect(),
            members: members.then(|| self.members(request.lease)),
        }
    }

    /// The rows that belong in `listing`. There are none once the lease has been swept away.
    pub(super) fn rows_for(&self, lease: LeaseId, listing: &Listing) -> Vec<Row> {
        let Some(lease) = self.leases.get(&lease) else { return Vec::new() };
        let candidates: Vec<_> = match listing.complete {
            true => self.rows.values().collect(),
            false => listing.changed.iter().filter_map(|id| self.rows.get(id)).collect(),
        };
        candidates.into_iter().filter(|row| lease.lists(row)).map(|row| row.row.clone()).collect()
    }

    fn members(&self, asker: LeaseId) -> Vec<Member> {
        let scope = self.leases.get(&asker).map(|lease| &lease.candidate.scope);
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
        let manages = |lease: &StoredLease| {
            let is_active = lease.is_live() && !lease.is_draining();
            is_active && lease.manager.is_some() && Some(&lease.candidate.scope) == scope
        };
        self.leases.iter().filter(|(_, lease)| manages(lease)).map(member).collect()
    }
}
