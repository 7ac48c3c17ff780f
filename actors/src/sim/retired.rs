//! Retired rows, and the kinds that are on demand.

use super::Database;
use super::listing::Change;
use super::tables::Tables;
use crate::model::{MANAGER_KIND, Row, RowId, Token};

impl Database {
    /// The rows that are retired, by kind and key.
    pub fn retired_rows(&self) -> Vec<Row> {
        self.tables().retired.values().map(|stored| stored.row.clone()).collect()
    }
}

impl Tables {
    pub(super) fn is_on_demand(&self, id: RowId) -> bool {
        self.rows.get(&id).is_some_and(|stored| self.on_demand.contains(&*stored.row.kind))
    }

    pub(super) fn live_or_retired(&self, kind: &str, key: &str) -> Option<RowId> {
        self.find(kind, key).or_else(|| Some(self.retired.get(&(kind.into(), key.into()))?.row.id))
    }

    /// Returns whether it did.
    pub(super) fn retire(&mut self, id: RowId) -> bool {
        let is_manager = self.rows.get(&id).is_some_and(|stored| &*stored.row.kind == MANAGER_KIND);
        if is_manager || self.is_on_demand(id) && self.has_mail(id) {
            return false;
        }
        let Some(stored) = self.remove(id) else { return false };
        self.retired.insert((stored.row.kind.clone(), stored.row.key.clone()), stored);
        true
    }

    pub(super) fn retire_idle(&mut self, claims: &[Token]) {
        for token in claims {
            let row = self.claims.get(token).map(|claim| claim.holding.row);
            if let Some(row) = row.filter(|&row| self.is_on_demand(row) && !self.is_locked(*token))
            {
                self.retire(row);
            }
        }
    }

    /// Brings the retired row of this name back as it was, if there is one. The caller announces it.
    pub(super) fn take_back(&mut self, kind: &str, key: &str) -> Option<RowId> {
        let (name, mut stored) = self.retired.remove_entry(&(kind.into(), key.into()))?;
        let id = stored.row.id;
        stored.row.version.0 += 1;
        self.names.insert(name, id);
        self.rows.insert(id, stored);
        Some(id)
    }

    /// Deletes one retired row, or those of a kind. Returns how many.
    pub(super) fn remove_retired(&mut self, kind: &str, key: Option<&str>) -> usize {
        let before = self.retired.len();
        self.retired.retain(|name, _| *name.0 != *kind || key.is_some_and(|key| *name.1 != *key));
        before - self.retired.len()
    }

    /// Declares the row or brings it back, if its kind is on demand.
    pub(super) fn summon(&mut self, kind: &str, key: &str) {
        if self.on_demand.contains(kind) && self.find(kind, key).is_none() {
            let id = self.take_back(kind, key).unwrap_or_else(|| self.create(kind, key, Some(1)));
            self.announce(Change::Row(id));
        }
    }

    /// Brings back the retired rows of on-demand kinds that have mail.
    pub(super) fn summon_rows_with_mail(&mut self) {
        let with_mail = self.retired.iter().filter(|(_, stored)| self.has_mail(stored.row.id));
        for (kind, key) in with_mail.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            self.summon(&kind, &key);
        }
    }

    /// Brings the on-demand kinds in line with the live leases.
    pub(super) fn store_on_demand_kinds(&mut self) {
        let live = || self.leases.values().filter(|lease| lease.is_live()).map(|l| &l.candidate);
        self.on_demand.retain(|kind| !live().any(|candidate| candidate.kinds.contains(kind)));
        self.on_demand.extend(live().flat_map(|candidate| candidate.on_demand.clone()));
        self.summon_rows_with_mail();
    }
}
