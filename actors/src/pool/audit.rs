//! The audit, which finds what the change feed did not report: rows that were changed while their
//! triggers were off, or claims that were deleted by hand.
//!
//! It compares the rows' versions and the claims' tokens with the store's, a page at a time. It
//! changes nothing itself. Rows that differ are listed again, and claims that differ are read
//! again. A change that is only on its way through the feed differs too, which does no harm.
//!
//! It runs every five minutes, and after a failed reconcile. On Postgres a row's version is its `xmin`. The
//! claims are also read again if a wake or mail is waiting.

use std::collections::BTreeSet;
use std::ops::Bound::{Excluded, Included};
use std::ops::RangeBounds;

use tokio::time::Instant;

use super::calls::Call;
use super::state::{Action, Pool};
use crate::model::{LeaseId, RowId};
use crate::store::AuditPage;

/// An audit that is under way.
#[derive(Clone, Copy)]
pub(super) struct Audit {
    after: RowId,
    claims_differ: bool,
}

impl Pool {
    pub(super) fn begin_audit(&mut self) {
        self.audit = Some(Audit { after: RowId(i64::MIN), claims_differ: false });
    }

    /// The audit's next call. If that fails, the audit ends, and the claims are read again anyway.
    pub(super) fn audit_call(&mut self, lease: LeaseId) -> Option<Call> {
        Some(Call::new(
            self.audit.take()?,
            async move |store, audit| store.audit(lease, audit.after).await,
            |pool, audit, page, moment| {
                page.into_iter().for_each(|page| pool.compare(audit, page, moment.now));
            },
        ))
    }

    fn compare(&mut self, audit: Audit, stored: AuditPage, now: Instant) {
        let (after, last) = (audit.after, stored.goes_on_after.unwrap_or(RowId(i64::MAX)));
        let known = || self.rows.versions(after, last);
        if !known().eq(stored.rows.iter().copied()) {
            let (known, stored): (BTreeSet<_>, _) =
                (known().collect(), stored.rows.into_iter().collect());
            let mut differing: Vec<_> =
                known.symmetric_difference(&stored).map(|row| row.0).collect();
            differing.dedup();
            self.actions.push(Action::ListAgain(differing));
        }

        let page = (Excluded(after), Included(last));
        let running = self.claims.running.range(page).map(|(&id, own)| (id, own.held.token));
        let stopped = self.outbox.unreleased_claims().filter(|(id, _)| page.contains(id));
        let mut own: Vec<_> = running.chain(stopped).collect();
        own.sort_unstable();
        let claims_differ = audit.claims_differ || stored.has_requests || own != stored.claims;
        match stored.goes_on_after {
            // An audit that was begun during the call starts from the first row.
            Some(after) => _ = self.audit.get_or_insert(Audit { after, claims_differ }),
            None => {
                if claims_differ {
                    self.calls.owe_resync();
                }
                self.check_all_first_slots_later(now);
            }
        }
    }
}
