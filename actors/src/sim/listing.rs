//! The change log, and the listing that reads it.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::Instant;

use super::tables::{StoredRow, Tables};
use crate::row::{Row, RowId};
use crate::store::{LeaseId, Listing, Mark, Request};

/// No notification goes out this soon after another, except for freed claims.
const NOTIFY_GAP: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub(super) enum Change {
    Row(RowId),
    /// A claim was freed. It names the row's present life, if there is one.
    Freed(Option<RowId>),
    Woken(RowId),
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
        let news = request.since.as_ref().and_then(|mark| self.news_since(mark));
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
            members: members.then(|| self.members()),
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
