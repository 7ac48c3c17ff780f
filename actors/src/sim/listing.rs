//! The change log, and the listing that reads it.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::Instant;

use super::tables::{StoredRow, Tables};
use crate::mail::MailId;
use crate::row::{Row, RowId};
use crate::store::{LeaseId, Listing, Mark, Notification, Request};

/// No notification goes out this soon after another to the same, except for freed claims and asks.
const NOTIFY_GAP: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub(super) enum Change {
    Row(RowId),
    /// A claim was freed. It names the row's present life, if there is one.
    Freed(Option<RowId>),
    Woken(RowId),
    Mail {
        row: RowId,
        id: Option<MailId>,
        is_ask: bool,
    },
    /// The members, or their loads.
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
            Change::Freed(_) => {
                self.notified.insert(None, Instant::now());
                self.notify(Notification::Change);
            }
            Change::Row(_) | Change::Members => self.notify_unless_just_done(None),
            Change::Woken(row) => {
                for (lease, _) in self.claimants(row) {
                    self.notify_unless_just_done(Some(lease));
                }
            }
            Change::Mail { row, is_ask, .. } => {
                match self.claimants(row).into_iter().find(|&(_, slot)| slot == Some(0)) {
                    Some((lease, _)) if is_ask => self.notify(Notification::Ask(lease)),
                    Some((lease, _)) => self.notify_unless_just_done(Some(lease)),
                    None => {}
                }
            }
        }
        self.log.push(change);
    }

    /// The leases with a claim on this life of a row, and their slots.
    fn claimants(&self, row: RowId) -> Vec<(LeaseId, Option<u32>)> {
        let claims = self.claims_by_name(row).map(|claim| &claim.holding);
        claims.filter(|claim| claim.row == row).map(|claim| (claim.lease, claim.slot)).collect()
    }

    /// Notifies one lease, or all.
    fn notify_unless_just_done(&mut self, lease: Option<LeaseId>) {
        let now = Instant::now();
        if self.notified.get(&lease).is_none_or(|&at| at + NOTIFY_GAP <= now) {
            self.notified.insert(lease, now);
            self.notify(lease.map_or(Notification::Change, Notification::ForLease));
        }
    }

    pub(super) fn notify(&mut self, notification: Notification) {
        self.listeners.retain(|listener| listener.send(notification).is_ok());
    }

    /// A listing without its rows, which a later statement reads.
    pub(super) fn look(&self, request: &Request) -> Listing {
        let news = request.since.as_ref().and_then(|mark| self.news_since(mark));
        let complete = news.is_none() || request.all_rows;
        let mut members = complete || request.members;
        let [mut changed, mut freed, mut woken] = [const { BTreeSet::new() }; 3];
        let mut mailed = BTreeSet::new();
        for change in news.unwrap_or_default() {
            match *change {
                Change::Row(row) => drop(changed.insert(row)),
                Change::Freed(row) => freed.extend(row),
                Change::Woken(row) => drop(woken.insert(row)),
                Change::Mail { row, id, .. } => drop(mailed.insert((row, id))),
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
            mailed: mailed.into_iter().collect(),
            members: members.then(|| self.members()),
            sessions: None,
        }
    }

    /// The rows that belong in `listing`. There are none once the lease has been swept away.
    pub(super) fn rows_for(&self, id: LeaseId, listing: &Listing) -> Vec<Row> {
        let Some(lease) = self.leases.get(&id) else { return Vec::new() };
        let candidates: Vec<_> = match listing.complete {
            true => self.rows.values().collect(),
            false => listing.changed.iter().filter_map(|id| self.rows.get(id)).collect(),
        };
        let listed = |stored: &StoredRow| {
            let details = self.claim_of(id, stored.row.id).map(|own| stored.details(own.move_to));
            Row { details, ..stored.row.clone() }
        };
        candidates.into_iter().filter(|stored| lease.lists(&stored.row)).map(listed).collect()
    }
}
