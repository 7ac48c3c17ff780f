//! The commands that change rows.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde_json::Value;

use super::listing::Change;
use super::tables::{StoredRow, Tables};
use crate::Error;
use crate::model::{Labels, MANAGER_KIND, Row, RowId, RowVersion, Target};
use crate::store::command::{Action, Command, Declaration, Selection};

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

const MOST_FIRE_REQUESTS: u32 = 100;

/// As the SQL function `_schedule_of` decides it.
fn is_schedule(config: &str) -> bool {
    let Ok(Value::Object(fields)) = serde_json::from_str(config) else { return false };
    fields.get("cron").is_some_and(Value::is_string)
        && fields
            .keys()
            .all(|name| ["cron", "time_zone", "missed", "grace", "data"].contains(&&**name))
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
                declared + others.into_iter().filter(|&id| self.retire(id)).count()
            }
            Command::Act(selection, action) => {
                let named = selection.key.is_some();
                let retired = match action {
                    Action::Remove => {
                        self.remove_retired(&selection.kind, selection.key.as_deref())
                    }
                    _ => 0,
                };
                let mut ids =
                    if named && retired > 0 { Vec::new() } else { self.select(selection)? };
                if let Action::Fire(_) = action {
                    ids = self.rows_to_fire(ids, named)?;
                }
                let requests = ids.iter().map(|id| self.rows[id].fire_requests as usize).sum();
                let changed = ids.into_iter().filter(|&id| self.act(id, action, named)).count();
                if let Action::WithdrawFirings = action { requests } else { changed + retired }
            }
            Command::Move { kind, key, to } => {
                let unknown = || Error::UnknownRow { kind: kind.clone(), key: key.clone() };
                let id = self.find(kind, key).ok_or_else(unknown)?;
                self.request_move(id, to.as_deref())?.into()
            }
            Command::Tell(mail) => {
                self.send_mail(mail, None).map(|_| 1).map_err(|problem| problem.into_error(mail))?
            }
            Command::Limit { name, terms } => self.set_limit(name, *terms).into(),
            Command::Rewind { .. } => {
                return Err(Error::Invalid("this store has no cursors".into()));
            }
            Command::CancelTimer { kind, key, timer } => match self.live_or_retired(kind, key) {
                Some(id) => self.end_timer(id, timer).into(),
                None if self.on_demand.contains(&**kind) => 0,
                None => return Err(Error::UnknownRow { kind: kind.clone(), key: key.clone() }),
            },
        };
        Ok(changed as u64)
    }

    /// The scope's manager row, which is created if it is missing.
    pub(super) fn create_manager_row(&mut self, scope: &str) {
        if self.find(MANAGER_KIND, scope).is_none() {
            let id = self.create(MANAGER_KIND, scope, None);
            self.announce(Change::Row(id));
        }
    }

    pub(super) fn find(&self, kind: &str, key: &str) -> Option<RowId> {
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

    fn rows_to_fire(&self, mut ids: Vec<RowId>, named: bool) -> Result<Vec<RowId>, Error> {
        if ids.is_empty() {
            return Ok(ids);
        }
        ids.retain(|id| is_schedule(&self.rows[id].config));
        if ids.is_empty() {
            let why = if named {
                "the row is not a schedule"
            } else {
                "no row of the kind is a schedule"
            };
            return Err(Error::Invalid(why.into()));
        }
        ids.retain(|id| self.rows[id].fire_requests < MOST_FIRE_REQUESTS);
        if ids.is_empty() && named {
            let why = format!("the row already has {MOST_FIRE_REQUESTS} requested firings waiting");
            return Err(Error::Invalid(why));
        }
        Ok(ids)
    }

    pub(super) fn create(&mut self, kind: &str, key: &str, target: Option<u32>) -> RowId {
        let id = self.next_row_id();
        let row = Row {
            id,
            version: RowVersion(0),
            kind: kind.into(),
            key: key.into(),
            scope: "".into(),
            requires: Labels::new(),
            weight: 1,
            target,
            suspended: false,
            details: None,
        };
        self.names.insert((row.kind.clone(), row.key.clone()), id);
        let (poll_rate, config, slots) = (Duration::from_secs(1), "{}".into(), BTreeMap::new());
        self.rows.insert(
            id,
            StoredRow {
                row,
                poll_rate,
                config,
                reason: None,
                woken: None,
                fire_requests: 0,
                slots,
            },
        );
        id
    }

    pub(super) fn remove(&mut self, id: RowId) -> Option<StoredRow> {
        let stored = self.rows.remove(&id)?;
        self.names.remove(&(stored.row.kind.clone(), stored.row.key.clone()));
        self.offers.retain(|&(row, _), _| row != id);
        self.announce(Change::Row(id));
        Some(stored)
    }

    /// Returns whether `edit` changed anything.
    fn update(&mut self, id: RowId, edit: impl FnOnce(&mut StoredRow)) -> bool {
        let Some(stored) = self.rows.get_mut(&id) else { return false };
        let columns = |s: &StoredRow| (s.row.clone(), s.details(None), s.reason.clone());
        let before = columns(stored);
        edit(stored);
        let changed = columns(stored) != before;
        if changed {
            stored.row.version.0 += 1;
            self.announce(Change::Row(id));
        }
        changed
    }

    fn declare(&mut self, declared: &Declaration) -> bool {
        let (kind, key) = (&declared.kind, &declared.key);
        let existing = self.find(kind, key);
        let known = existing.or_else(|| self.take_back(kind, key));
        let is_left_alone = known.is_some() && declared.if_absent;
        let id = known.unwrap_or_else(|| self.create(kind, key, Some(1)));
        let changed = !is_left_alone
            && self.update(id, |StoredRow { row, poll_rate, config, .. }| {
                declared.scope.iter().for_each(|scope| row.scope = scope.as_str().into());
                declared.requires.iter().for_each(|labels| row.requires.clone_from(labels));
                row.weight = declared.weight.unwrap_or(row.weight);
                row.target = declared.target.map_or(row.target, limit);
                *poll_rate = declared.poll_rate.map_or(*poll_rate, as_stored);
                if let Ok(Some(new)) = &declared.config
                    && !is_same_json(new, config)
                {
                    *config = new.as_str().into();
                }
            });
        if existing.is_none() && !changed {
            self.announce(Change::Row(id));
        }
        changed || existing.is_none()
    }

    fn act(&mut self, id: RowId, action: &Action, named: bool) -> bool {
        match action {
            Action::Remove => self.remove(id).is_some(),
            Action::Retire => self.retire(id),
            Action::Wake => {
                self.announce(Change::Woken(id));
                self.rows.entry(id).and_modify(|stored| stored.woken = Some(self.log.len()));
                true
            }
            Action::Fire(Some(key)) if !self.store_firing_key(id, key) => true,
            Action::Fire(_) => {
                self.rows.entry(id).and_modify(|stored| stored.fire_requests += 1);
                self.act(id, &Action::Wake, named)
            }
            Action::WithdrawFirings => {
                let stored = self.rows.get_mut(&id);
                stored.is_some_and(|stored| std::mem::take(&mut stored.fire_requests) > 0)
                    && self.act(id, &Action::Wake, named)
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
                self.update(id, |stored| stored.poll_rate = as_stored(*rate))
            }
            Action::SetTarget(to) => self.update(id, |stored| stored.row.target = limit(*to)),
        }
    }
}
