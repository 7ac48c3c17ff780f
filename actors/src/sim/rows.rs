//! The commands that change rows.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde_json::Value;

use super::listing::Change;
use super::tables::{StoredRow, Tables};
use crate::Error;
use crate::command::{Action, Command, Declaration, Selection};
use crate::row::{MANAGER_KIND, Row, RowId, Target};

fn limit(target: Target) -> Option<u32> {
    match target {
        Target::Replicas(replicas) => Some(replicas),
        Target::NoLimit => None,
    }
}

/// Postgres keeps whole microseconds.
fn as_stored(rate: Duration) -> Duration {
    Duration::new(rate.as_secs(), rate.subsec_micros() * 1000)
}

fn is_same_json(one: &str, other: &str) -> bool {
    serde_json::from_str::<Value>(one).ok() == serde_json::from_str(other).ok()
}

impl Tables {
    pub(super) fn apply(&mut self, command: &Command) -> Result<u64, Error> {
        command.check()?;
        let changed = match command {
            Command::Declare { rows, exactly } => {
                let declared = rows.iter().filter(|row| self.declare(row)).count();
                let keys: BTreeSet<_> = rows.iter().map(|row| &*row.key).collect();
                let mut others = exactly.as_ref().map_or(Vec::new(), |kind| self.of_kind(kind));
                others.retain(|id| !keys.contains(&*self.rows[id].row.key));
                others.iter().for_each(|&id| self.remove(id));
                declared + others.len()
            }
            Command::Act(selection, action) => {
                let named = selection.key.is_some();
                self.select(selection)?
                    .into_iter()
                    .filter(|&id| self.act(id, action, named))
                    .count()
            }
        };
        Ok(changed as u64)
    }

    /// The scope's manager row, which is created if it is missing.
    pub(super) fn manager_row(&mut self, scope: &str) -> RowId {
        self.find(MANAGER_KIND, scope).unwrap_or_else(|| self.create(MANAGER_KIND, scope, None))
    }

    fn find(&self, kind: &str, key: &str) -> Option<RowId> {
        self.names.get(&(kind.into(), key.into())).copied()
    }

    fn of_kind(&self, kind: &str) -> Vec<RowId> {
        self.names.iter().filter(|((own, _), _)| **own == *kind).map(|(_, &id)| id).collect()
    }

    fn select(&self, Selection { kind, key, must_exist }: &Selection) -> Result<Vec<RowId>, Error> {
        let Some(key) = key else { return Ok(self.of_kind(kind)) };
        match self.find(kind, key) {
            None if *must_exist => Err(Error::UnknownRow { kind: kind.clone(), key: key.clone() }),
            found => Ok(found.into_iter().collect()),
        }
    }

    fn create(&mut self, kind: &str, key: &str, target: Option<u32>) -> RowId {
        let id = self.next_row_id();
        let row = Row {
            id,
            kind: kind.into(),
            key: key.into(),
            poll_rate: Duration::from_secs(1),
            target,
            suspended: false,
            config: "{}".into(),
        };
        self.names.insert((row.kind.clone(), row.key.clone()), id);
        let slots = BTreeMap::new();
        self.rows
            .insert(id, StoredRow { row, scope: String::new(), reason: None, woken: None, slots });
        self.announce(Change::Row(id));
        id
    }

    fn remove(&mut self, id: RowId) {
        if let Some(StoredRow { row, .. }) = self.rows.remove(&id) {
            self.names.remove(&(row.kind, row.key));
            self.announce(Change::Row(id));
        }
    }

    /// Returns whether `edit` changed anything.
    fn update(&mut self, id: RowId, edit: impl FnOnce(&mut StoredRow)) -> bool {
        let Some(stored) = self.rows.get_mut(&id) else { return false };
        let columns = |s: &StoredRow| (s.row.clone(), s.scope.clone(), s.reason.clone());
        let before = columns(stored);
        edit(stored);
        let changed = columns(stored) != before;
        if changed {
            self.announce(Change::Row(id));
        }
        changed
    }

    fn declare(&mut self, declared: &Declaration) -> bool {
        let existing = self.find(&declared.kind, &declared.key);
        if existing.is_some() && declared.if_absent {
            return false;
        }
        let id = existing.unwrap_or_else(|| self.create(&declared.kind, &declared.key, Some(1)));
        let changed = self.update(id, |StoredRow { row, scope, .. }| {
            declared.scope.iter().for_each(|new| scope.clone_from(new));
            row.poll_rate = declared.poll_rate.map_or(row.poll_rate, as_stored);
            row.target = declared.target.map_or(row.target, limit);
            if let Ok(Some(config)) = &declared.config
                && !is_same_json(config, &row.config)
            {
                row.config = config.as_str().into();
            }
        });
        changed || existing.is_none()
    }

    fn act(&mut self, id: RowId, action: &Action, named: bool) -> bool {
        match action {
            Action::Remove => {
                self.remove(id);
                true
            }
            Action::Wake => {
                self.announce(Change::Woken(id));
                self.rows.entry(id).and_modify(|stored| stored.woken = Some(self.log.len()));
                true
            }
            Action::Suspend(reason) => self.update(id, |stored| {
                if !stored.row.suspended || (named && reason.is_some()) {
                    (stored.row.suspended, stored.reason) = (true, reason.clone());
                }
            }),
            Action::Resume(reason) => self.update(id, |stored| {
                if reason.is_none() || *reason == stored.reason {
                    (stored.row.suspended, stored.reason) = (false, None);
                }
            }),
            Action::SetPollRate(rate) => {
                self.update(id, |stored| stored.row.poll_rate = as_stored(*rate))
            }
            Action::SetTarget(to) => self.update(id, |stored| stored.row.target = limit(*to)),
        }
    }
}
