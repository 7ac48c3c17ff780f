//! The change log, and the listing that reads it.

use std::collections::BTreeSet;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::tables::{StoredRow, Tables};
use crate::model::{LeaseId, Row, RowId};
use crate::store::{
    AuditPage, FreedCount, ListedAsks, Listing, MailId, Mark, Notification, Request,
};

/// No notification goes out this soon after another to the same, except for freed claims and asks.
const NOTIFY_GAP: Duration = Duration::from_millis(10);

/// A change is a lone one if no notification to all has gone out for this long.
const QUIET: Duration = Duration::from_millis(100);

/// How many rows a page of an audit covers. It is small, so that tests have several pages.
const AUDIT_PAGE: usize = 2_000;

/// The kinds in which loads have changed.
type Kinds = BTreeSet<Arc<str>>;

#[derive(Clone)]
pub(super) enum Change {
    Row(RowId),
    /// A claim was freed. It names the row's present life, or else the claim's own.
    Freed(RowId, Kinds),
    /// An attempt on this row alone has claimed it.
    Claimed(RowId, Kinds),
    Woken(RowId),
    Mail {
        row: RowId,
        id: Option<MailId>,
        is_ask: bool,
    },
    Delayed,
    Loads(Kinds),
    Members,
}

impl Tables {
    pub(super) fn mark(&self) -> Mark {
        Mark(format!("{}:{}", self.run, self.log.len()).into())
    }

    /// Where in the log a mark is, unless it is from an earlier run.
    pub(super) fn position(&self, mark: &Mark) -> Option<usize> {
        mark.0.strip_prefix(&format!("{}:", self.run))?.parse().ok()
    }

    /// What was logged after a mark. `None` if that cannot be told.
    pub(super) fn news_since(&self, mark: &Mark) -> Option<&[Change]> {
        self.log.get(self.position(mark).filter(|&since| since >= self.pruned)?..)
    }

    pub(super) fn announce(&mut self, change: Change) {
        match change {
            Change::Freed(..) => self.notify_all(Notification::Change),
            Change::Row(_) | Change::Loads(_) | Change::Members => {
                match self.notified.get(&None).map(Instant::elapsed) {
                    Some(ago) if ago < NOTIFY_GAP && !self.notified_of_lone_change => {}
                    Some(ago) if ago < QUIET => self.notify_all(Notification::Change),
                    _ => self.notify_all(Notification::LoneChange),
                }
            }
            Change::Claimed(..) => {}
            Change::Delayed => self
                .oldest_active_lease()
                .into_iter()
                .for_each(|id| self.notify_unless_just_done(id)),
            Change::Woken(row) => {
                for (lease, _) in self.claimants(row) {
                    self.notify_unless_just_done(lease);
                }
            }
            Change::Mail { row, is_ask, .. } => {
                match self.claimants(row).into_iter().find(|&(_, slot)| slot == Some(0)) {
                    Some((lease, _)) if is_ask => self.notify(Notification::Ask(lease)),
                    Some((lease, _)) => self.notify_unless_just_done(lease),
                    None if is_ask && self.is_on_demand(row) => {
                        self.notify(Notification::AskUnheld)
                    }
                    None => {}
                }
            }
        }
        self.log.push(change);
    }

    /// The leases with a claim on this life of a row, and their slots.
    fn claimants(&self, row: RowId) -> Vec<(LeaseId, Option<u32>)> {
        self.claims_on_row(row).map(|claim| (claim.holding.lease, claim.holding.slot)).collect()
    }

    fn notify_all(&mut self, notification: Notification) {
        self.notified.insert(None, Instant::now());
        self.notified_of_lone_change = notification == Notification::LoneChange;
        self.notify(notification);
    }

    fn notify_unless_just_done(&mut self, lease: LeaseId) {
        let now = Instant::now();
        if self.notified.get(&Some(lease)).is_none_or(|&at| at + NOTIFY_GAP <= now) {
            self.notified.insert(Some(lease), now);
            self.notify(Notification::ForLease(lease));
        }
    }

    pub(super) fn notify(&mut self, notification: Notification) {
        self.listeners.retain(|listener| listener.send(notification).is_ok());
    }

    /// A listing without its rows, which a later statement reads.
    pub(super) fn look(&self, request: &Request) -> Listing {
        let news = request.since.as_ref().and_then(|mark| self.news_since(mark));
        let missed = news.is_none();
        let mut members = missed || request.members;
        let [mut changed, mut freed, mut claimed, mut woken] = [const { BTreeSet::new() }; 4];
        changed.extend(&request.again);
        let (mut mailed, mut kinds) = (BTreeSet::new(), BTreeSet::new());
        for change in news.unwrap_or_default() {
            match *change {
                Change::Row(row) => drop(changed.insert(row)),
                Change::Freed(row, _) => drop(freed.insert(row)),
                Change::Claimed(row, _) => drop(claimed.insert(row)),
                Change::Woken(row) => drop(woken.insert(row)),
                Change::Mail { row, id, .. } => drop(mailed.insert((row, id))),
                Change::Delayed | Change::Loads(_) => {}
                Change::Members => members = true,
            }
            if let Change::Freed(_, of) | Change::Claimed(_, of) | Change::Loads(of) = change {
                kinds.extend(of.iter().map(|kind| &**kind));
            }
        }
        let frees = news.into_iter().flatten().filter(|change| matches!(change, Change::Freed(..)));
        let ask = |&(row, id): &(_, Option<_>)| {
            Some(((row, id?), self.ask_for(request.lease, row, id?)?))
        };
        Listing {
            mark: self.mark(),
            standing: self.standing(request.lease),
            missed,
            rows: Vec::new(),
            changed: changed.into_iter().collect(),
            freed: freed.into_iter().collect(),
            freed_count: FreedCount {
                listed: frees.count() as u64,
                total: (missed || request.count_freed).then_some(self.freed),
            },
            claimed: claimed.into_iter().collect(),
            woken: woken.into_iter().collect(),
            asks: ListedAsks {
                by_id: mailed.iter().filter_map(ask).collect(),
                read_at: Instant::now(),
            },
            mailed: mailed.into_iter().collect(),
            due_in: self.due_in(request.lease),
            members: members.then(|| self.members()),
            loads: match members || kinds.is_empty() {
                true => Vec::new(),
                false => self.loads(|kind| kinds.contains(kind)),
            },
            sessions: None,
        }
    }

    /// The rows that belong in `listing`. There are none once the lease has been swept away.
    pub(super) fn rows_for(&self, id: LeaseId, listing: &Listing) -> Vec<Row> {
        let Some(lease) = self.leases.get(&id) else { return Vec::new() };
        let candidates: Vec<_> = match listing.missed {
            true => self.rows.values().collect(),
            false => listing.changed.iter().filter_map(|id| self.rows.get(id)).collect(),
        };
        let listed = |stored: &StoredRow| {
            let details = self.claim_of(id, stored.row.id).map(|own| stored.details(own.move_to));
            Row { details, ..stored.row.clone() }
        };
        candidates.into_iter().filter(|stored| lease.lists(&stored.row)).map(listed).collect()
    }

    pub(super) fn audit(&self, id: LeaseId, after: RowId) -> AuditPage {
        let rows = self.rows.range((Excluded(after), Unbounded)).map(|(_, stored)| &stored.row);
        let page: Vec<_> = rows.take(AUDIT_PAGE).collect();
        let goes_on_after = page.get(AUDIT_PAGE - 1).map(|row| row.id);
        let is_eligible =
            |row: &&&Row| self.leases.get(&id).is_some_and(|own| own.is_eligible(row));
        let mut claims = self.claims_of(id, None);
        claims
            .retain(|claim| claim.row > after && goes_on_after.is_none_or(|end| claim.row <= end));
        claims.sort_by_key(|claim| claim.row);
        AuditPage {
            rows: page.iter().filter(is_eligible).map(|row| (row.id, row.version)).collect(),
            claims: claims.iter().map(|claim| (claim.row, claim.token)).collect(),
            has_requests: claims.iter().any(|claim| claim.woken.is_some() || claim.has_mail),
            goes_on_after,
        }
    }
}
