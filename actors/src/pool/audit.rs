//! The audit, which finds what the change feed did not report: rows that were changed while their
//! triggers were off, or claims that were deleted by hand.
//!
//! It compares the rows' versions with the store's, a page at a time, and then a checksum of the
//! claims. It changes nothing itself. Rows that differ are listed again, and claims that differ are
//! read again. A change that is only on its way through the feed differs too, which does no harm.

use std::collections::BTreeSet;

use super::calls::Call;
use super::state::{Action, Pool};
use crate::model::{LeaseId, RowId};
use crate::store::{ClaimsChecksum, Versions};

/// The next step of an audit.
#[derive(Clone, Copy)]
pub(super) enum Audit {
    Rows { after: RowId },
    Claims,
}

impl Pool {
    pub(super) fn begin_audit(&mut self) {
        self.audit = Some(Audit::Rows { after: RowId(i64::MIN) });
    }

    /// The audit's next call. If that fails, the audit ends, and the claims are read again anyway.
    pub(super) fn audit_call(&mut self, lease: LeaseId) -> Option<Call> {
        Some(match self.audit.take()? {
            Audit::Rows { after } => Call::Versions { lease, after },
            Audit::Claims => Call::ClaimsChecksum(lease),
        })
    }

    pub(super) fn compare_versions(&mut self, after: RowId, stored: Versions) {
        let last = stored.goes_on_after.unwrap_or(RowId(i64::MAX));
        let known = || self.rows.versions(after, last);
        if !known().eq(stored.rows.iter().copied()) {
            let (known, stored): (BTreeSet<_>, _) =
                (known().collect(), stored.rows.into_iter().collect());
            let mut differing: Vec<_> =
                known.symmetric_difference(&stored).map(|row| row.0).collect();
            differing.dedup();
            self.actions.push(Action::ListAgain(differing));
        }
        let next = stored.goes_on_after.map_or(Audit::Claims, |after| Audit::Rows { after });
        // An audit that was begun during the call starts from the first row.
        self.audit.get_or_insert(next);
    }

    pub(super) fn compare_claims(&mut self, stored: ClaimsChecksum) {
        let running = self.claims.running.values().map(|running| running.held.token);
        if stored != running.chain(self.outbox.unreleased_tokens()).collect() {
            self.calls.owe_resync();
        }
    }
}
